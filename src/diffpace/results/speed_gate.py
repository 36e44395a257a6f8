"""Whether each case of a second run is slower than in the first, and not just run on a slower machine."""

from typing import Literal, NamedTuple, TypeGuard

from msgspec import Struct

from diffpace.results import slowdown
from diffpace.results.cases import by_size, is_timed, met_other_load
from diffpace.results.matching import Match
from diffpace.results.schema import Case, Result
from diffpace.results.slowdown import Slowdown

Outcome = Literal["better", "same", "worse", "unsure"]

_MOST_DRIFT = 0.6
"""A machine whose speed changes between rounds can also be this much slower for a whole run."""


class Speed(Struct, kw_only=True):
    """The change of a case's time that the gate goes by, as a fraction."""

    change: float
    bounds: tuple[float, float] | None
    against_baseline: bool
    outcome: Outcome


class _Timed(NamedTuple):
    """A case that has times that count in both runs."""

    old: Case
    new: Case


def judge_speeds(matches: list[Match], before: Result, after: Result, limit: float) -> list[Speed | None]:
    """For each match. None where a side has no times that count."""
    first_of_size = {id(case): cases[0] for run in (before, after) for cases in by_size(run.cases) for case in cases}
    timed = {place: _Timed(old, new) for place, (old, new) in enumerate(matches) if _counts(old) and _counts(new)}
    speeds = {place: _judged(slowdown.beyond_drift(*pair), limit) for place, pair in timed.items()}
    for place, baseline in timed.items():
        if all(case.baseline and not case.offloaded for case in baseline):
            plans = {
                other: pair
                for other, pair in timed.items()
                if other != place
                and all(first_of_size[id(case)] is own for case, own in zip(pair, baseline, strict=True))
            }
            speeds[place] = _of_baseline(baseline, list(plans.values()), limit)
            speeds |= {other: _of_plan(pair, baseline, speeds[place], limit) for other, pair in plans.items()}
    return [speeds.get(place) for place in range(len(matches))]


def _counts(case: Case | None) -> TypeGuard[Case]:
    return case is not None and is_timed(case) and not case.shared_gpu and not met_other_load(case)


def _of_baseline(baseline: _Timed, plans: list[_Timed], limit: float) -> Speed:
    """It is slower if drift cannot explain it, or if every plan kept its time, which shows that the machine did."""
    plainly = _judged(slowdown.alone(*baseline), limit)
    if plans and plainly.outcome == "worse" and all(_kept_its_time(plan, baseline, limit) for plan in plans):
        return plainly
    speed = _judged(slowdown.beyond_drift(*baseline), limit)
    is_unsteady = any(slowdown.differs_between_rounds(case) for pair in (baseline, *plans) for case in pair)
    if plans and is_unsteady and speed.outcome == "worse" and speed.change < _MOST_DRIFT:
        speed.outcome = "unsure"
    return speed


def _kept_its_time(plan: _Timed, baseline: _Timed, limit: float) -> bool:
    baseline_over_plan = slowdown.against_baselines(baseline.old, plan.old, baseline.new, plan.new)
    return _outcome(baseline_over_plan, limit) == "worse" and _outcome(slowdown.alone(*plan), limit) != "better"


def _of_plan(plan: _Timed, baseline: _Timed, of_baseline: Speed, limit: float) -> Speed:
    """A baseline that is itself slower would hide a slower plan, and flatter an unchanged one."""
    relative = slowdown.against_baselines(plan.old, baseline.old, plan.new, baseline.new)
    if of_baseline.outcome == "worse" and _outcome(relative, limit) != "worse":
        return _judged(slowdown.alone(*plan), limit)
    return _judged(relative, limit, against_baseline=True)


def _judged(found: Slowdown, limit: float, *, against_baseline: bool = False) -> Speed:
    outcome = _outcome(found, limit)
    return Speed(change=found.estimate, bounds=found.bounds, against_baseline=against_baseline, outcome=outcome)


def _outcome(found: Slowdown, limit: float) -> Outcome:
    if abs(found.estimate) <= limit:
        return "same"
    if found.bounds and found.bounds[0] > limit:
        return "worse"
    if found.bounds and found.bounds[1] < -limit:
        return "better"
    return "unsure"
