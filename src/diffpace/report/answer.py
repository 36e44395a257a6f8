"""What a run comes to, in a sentence or two. The page and the Markdown lead with it."""

from statistics import fmean
from typing import NamedTuple

from diffpace.report.words import case_name, counted, describe_size, plan_name, seconds
from diffpace.results.cases import by_size
from diffpace.results.schema import Case, Result
from diffpace.results.search import Search
from diffpace.traces.schema import Analysis
from diffpace.traces.units import format_bytes, format_time


class Answer(NamedTuple):
    headline: str
    details: list[str]
    figures: dict[str, str]
    bad: bool = False


def answer(result: Result) -> Answer:
    return _tuned(result) if isinstance(result, Search) else _benched(result)


def fastest(cases: list[Case]) -> Case | None:
    return min((case for case in cases if case.status == "ok"), key=lambda case: case.median_seconds or 0, default=None)


def _benched(result: Result) -> Answer:
    """The largest size decides, since that is where a plan matters."""
    sizes = [cases for cases in by_size(result.cases) if fastest(cases)]
    sizes.sort(key=lambda cases: -max((c.width or 0) * (c.height or 0) for c in cases))
    broken = [case for case in result.cases if case.status in ("failed", "timeout")]
    if not sizes:
        return Answer("No case ran to its end", [f"{case_name(c)}: {c.error}" for c in result.cases[:1]], {}, bad=True)
    (best, headline), *others = _verdicts(sizes[0])
    details = [f"{sentence}." for _, sentence in others]
    if len(sizes) > 1:
        details.append(f"That is at {describe_size(sizes[0])}.")
        details += [f"At {describe_size(cases)}: {_verdicts(cases)[0][1]}." for cases in sizes[1:4]]
    if broken:
        names = ", ".join([*dict.fromkeys(map(case_name, broken))][:3])
        failure = f"{len(broken)} of {counted(len(result.cases), 'case')} failed: {names}"
        return Answer(failure, [f"Of the rest, {headline}.", *details], {}, bad=True)
    return Answer(headline, details, _figures(best))


def _verdicts(cases: list[Case]) -> list[tuple[Case, str]]:
    """On the fastest exact plan, and on the fastest approximate one. A plan is never praised without its price."""
    verdicts, baseline = [], case_name(cases[0])
    for approximate in (False, True):
        rivals = [case for case in cases if not case.baseline and case.approximate == approximate]
        if (case := fastest(rivals)) is None:
            continue
        sentence = f"{case_name(case)} {_standing(case, baseline)}"
        if approximate:
            sentence += (
                f", at {case.quality.psnr:.1f} dB PSNR" if case.quality else ", at an unmeasured cost in quality"
            )
        verdicts.append((case, sentence))
    return verdicts or [(cases[0], f"{baseline} takes {seconds(cases[0].median_seconds)}")]


def _standing(case: Case, baseline: str) -> str:
    if case.speedup is None:
        return f"takes {seconds(case.median_seconds)}"
    low, high = case.speedup_interval or (case.speedup, case.speedup)
    if low <= 1 <= high:
        return f"is not clearly {'faster' if case.speedup >= 1 else 'slower'} than {baseline} ({case.speedup:.2f}x)"
    if case.speedup < 1:
        return f"is slower than {baseline} ({case.speedup:.2f}x)"
    return f"is {case.speedup:.2f}x as fast as {baseline}"


def _figures(case: Case) -> dict[str, str]:
    figures = {f"median of {counted(len(case.seconds), 'run')}": seconds(case.median_seconds) or ""}
    if case.speedup and not case.baseline:
        interval = case.speedup_interval and "95% interval {:.2f} to {:.2f}".format(*case.speedup_interval)
        figures[f"speed-up, {interval or 'from one timing each'}"] = f"{case.speedup:.2f}x"
    if case.peak_memory_bytes:
        figures["peak memory of a rank"] = format_bytes(max(case.peak_memory_bytes))
    if case.quality and case.approximate:
        figures["PSNR against the baseline"] = f"{case.quality.psnr:.1f} dB"
    elif case.quality and not case.baseline:
        figures["relative error against the baseline"] = f"{case.quality.relative_error:.1e}"
    return figures


def _tuned(search: Search) -> Answer:
    goal = search.goal
    limits = [f"at least {goal.min_psnr:g} dB PSNR" if goal.min_psnr else "exact plans only"]
    limits += [f"at most {format_bytes(goal.max_memory_bytes)} a rank"] if goal.max_memory_bytes else []
    details = [
        f"The search was for {goal.objective} on {counted(goal.devices, 'device')}, with {' and '.join(limits)}. "
        f"It ran {counted(len(search.trials), 'trial')} in {seconds(search.seconds_spent)}."
    ]
    if not search.finished:
        details.append("It has not finished. The same command takes it up again.")
    if search.best is None:
        return Answer("No plan met the goal" if search.finished else "No plan has met the goal yet", details, {}, True)
    case = next((case for case in reversed(search.cases) if case.plan == search.best and case.status == "ok"), None)
    if case is None or case.baseline:
        return Answer(f"The best plan is {plan_name(search.best)}", details, _figures(case) if case else {})
    standing = _standing(case, case_name(search.cases[0]))
    price = f", at {case.quality.psnr:.1f} dB PSNR" if case.approximate and case.quality else ""
    return Answer(f"The best plan {standing}{price}", details, _figures(case))


def answer_of_analysis(analysis: Analysis) -> Answer:
    ranks = analysis.ranks
    span = fmean(rank.span_us for rank in ranks) or 1
    figures = {"the longest rank's span": format_time(max(rank.span_us for rank in ranks))}
    parts = {"computing": "compute_us", "communication not hidden": "exposed_comm_us", "idle": "idle_us"}
    for name, field in parts.items():
        if None not in (times := [getattr(rank, field) for rank in ranks]) and any(times):
            figures[name] = f"{fmean(times) / span:.0%}"
    if not analysis.findings:
        return Answer("Nothing stands out", [], figures)
    first = analysis.findings[0]
    return Answer(
        f"{first.title}: up to {format_time(first.saving_us)} to save", [first.evidence, first.advice], figures
    )


def describe_ranks(analysis: Analysis) -> str:
    devices = " and ".join(sorted({rank.device.upper() for rank in analysis.ranks}))
    longest = format_time(max(rank.span_us for rank in analysis.ranks))
    return f"{counted(len(analysis.ranks), 'rank')} on {devices}, {longest}"
