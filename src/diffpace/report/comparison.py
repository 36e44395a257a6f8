"""A comparison of two runs in a terminal."""

from rich.console import Console

from diffpace.report.terminal import table_of
from diffpace.report.words import Row, Section, counted, plan_name, seconds
from diffpace.results.comparison import INVISIBLE_PSNR, Comparison, Pair
from diffpace.traces.units import format_bytes

_GAINS = {"seconds": "faster", "peak_memory_bytes": "less memory", "psnr": "higher quality"}
_LOSSES = {"speed": "slower", "memory": "more memory", "quality": "lower quality"}


def print_comparison(console: Console, comparison: Comparison, before: str, after: str) -> None:
    console.print(f"Before: {before}\nAfter:  {after}", style="bold", soft_wrap=True)
    sizes: dict[str, list[Pair]] = {}
    for pair in comparison.cases:
        parts = [f"{pair.width}x{pair.height}"] * bool(pair.width) + [counted(pair.frames, "frame")] * bool(pair.frames)
        sizes.setdefault(", ".join([*parts, f"batch {pair.batch}", pair.dtype]), []).append(pair)
    for size, pairs in sizes.items():
        rows = [_row(pair, with_steps=len({pair.steps for pair in pairs}) > 1) for pair in pairs]
        styles = ["red" if pair.losses else "green" if _gains(pair) else None for pair in pairs]
        console.print(f"\n{size}")
        console.print(table_of(Section(size, rows, text=["Verdict"]), styles))
    if comparison.warnings:
        console.print()
    for warning in comparison.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    if comparison.fail_above is not None:
        limit, lost = f"{100 * comparison.fail_above:g}%", sum(bool(pair.losses) for pair in comparison.cases)
        if lost:
            console.print(f"\nFailed: {counted(lost, 'case')} with a significant loss above {limit}.", style="bold red")
        else:
            console.print(f"\nPassed: no significant loss above {limit}.", style="bold green")


def _row(pair: Pair, *, with_steps: bool) -> Row:
    time, memory, psnr = pair.seconds, pair.peak_memory_bytes, pair.psnr
    visible = psnr and min(psnr.before, psnr.after) < INVISIBLE_PSNR
    return {
        "Plan": plan_name(pair.plan, offloaded=pair.offloaded),
        "Steps": str(pair.steps) if with_steps and pair.steps else None,
        "Before": seconds(time.before) if time else None,
        "After": seconds(time.after) if time else None,
        "Change": f"{time.change:+.1%}" if time else None,
        "95% interval": "{:+.0%} to {:+.0%}".format(*time.interval) if time and time.interval else None,
        "Memory": f"{format_bytes(memory.after)} {memory.change:+.0%}" if memory else None,
        "PSNR": f"{psnr.after:.1f} {psnr.after - psnr.before:+.1f}" if psnr and visible else None,
        "Verdict": _verdict(pair),
    }


def _gains(pair: Pair) -> list[str]:
    return [word for field, word in _GAINS.items() if (change := getattr(pair, field)) and change.outcome == "better"]


def _verdict(pair: Pair) -> str:
    if pair.status_before is None or pair.status_after is None:
        return "only before" if pair.status_before else "only after"
    if not pair.seconds:
        return f"was {pair.status_before}, now {pair.status_after}"
    words = [_LOSSES[loss] for loss in pair.losses] + _gains(pair)
    return ", ".join(words) or ("within noise" if pair.seconds.outcome == "unsure" else "same")
