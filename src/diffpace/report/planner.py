"""The results of `estimate` and `tune` in a terminal."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from diffpace.report.bench import print_notes
from diffpace.report.words import counted, describe_model
from diffpace.results.search import Dropped, Estimate, Estimates, Point, Search
from diffpace.traces.units import format_bytes, format_time

_MOST_ROWS = 20
_MOST_REASONS = 6
_BOUNDS = {"compute": "compute", "memory": "memory bandwidth", "link": "the link", "launches": "launches"}


def print_estimates(console: Console, found: Estimates) -> None:
    machines = f", on {found.nodes} machines" if found.nodes > 1 else ""
    room = f"{format_bytes(found.memory_bytes)} usable"
    size = [f"{found.width}x{found.height}", *[counted(found.frames, "frame")] * bool(found.frames)]
    console.print(f"{describe_model(found.model)} on {found.hardware} ({room}){machines}", style="bold", soft_wrap=True)
    console.print(
        ", ".join([*size, counted(found.steps, "step"), f"batch {found.batch}", found.dtype]) + "; estimated\n"
    )

    best = next((each for each in found.plans if each.fits and not each.approximate), None)
    shown = found.plans
    if len(shown) > _MOST_ROWS:
        shown = [each for each in shown if each.fits] or sorted(shown, key=lambda each: each.peak_memory_bytes)
        shown = [each for index, each in enumerate(shown) if index < _MOST_ROWS or each is best]
    answer, detail = ["Time", "Peak memory", "Fits", "Bound by"], ["Encode", "Denoise", "Decode", "TFLOP", "Sent"]
    for columns in [answer + detail] if console.width >= 120 else [answer, detail]:
        table = _table(columns)
        for each in shown:
            cells, style = _estimate_cells(each), "green" if each is best else None if each.fits else "yellow"
            table.add_row(each.plan + " ~" * each.approximate, *(cells[column] for column in columns), style=style)
        console.print(table, "", sep="\n")

    notes = dict.fromkeys(
        note if note.startswith("On ") or each.plan in note else f"{each.plan}: {note}"
        for each in shown
        for note in each.assumptions
    )
    if any(each.approximate for each in shown):
        notes["~ changes the picture. diffpace bench or tune measures by how much."] = None
    if hidden := [each for each in found.plans if each not in shown]:
        too_large = sum(not each.fits for each in hidden)
        notes[f"--json lists {counted(len(hidden), 'more plan')}, of which {too_large} would not fit."] = None
    for note in [*notes, *_reasons(found.dropped), *found.warnings]:
        console.print(note, soft_wrap=True)
    if best:
        console.print(f"The fastest exact plan that fits: --plan {best.plan}", style="bold", soft_wrap=True)
    elif not any(each.fits for each in found.plans):
        console.print("No plan fits. Try more devices, a smaller size, or quant=fp8,quant.encoder.", style="yellow")


def _estimate_cells(estimate: Estimate) -> dict[str, str]:
    return {
        "Time": _seconds(estimate.seconds),
        "Peak memory": format_bytes(estimate.peak_memory_bytes),
        "Fits": "yes" if estimate.fits else "no",
        "Bound by": _BOUNDS[estimate.bound],
        **{stage.title(): _seconds(seconds) for stage, seconds in estimate.stage_seconds.items()},
        "TFLOP": f"{estimate.flops / 1e12:.{0 if estimate.flops > 1e14 else 3}f}",
        "Sent": format_bytes(sum(axis.bytes for axis in estimate.traffic.values())) if estimate.traffic else "",
    }


def _reasons(dropped: list[Dropped]) -> list[str]:
    """Reasons that differ only in their advice stand once."""
    groups: dict[str, list[Dropped]] = {}
    for each in dropped:
        groups.setdefault(each.reason.partition(". ")[0], []).append(each)
    largest = sorted(groups.values(), key=len, reverse=True)
    lines = [
        f"Dropped {first.plan}{f' and {len(more)} more' if more else ''}: {first.reason}"
        for first, *more in largest[:_MOST_REASONS]
    ]
    rest = sum(map(len, largest[_MOST_REASONS:]))
    return lines + [f"--json says why {rest} more were dropped."] * bool(rest)


def print_search(console: Console, search: Search, folder: Path) -> None:
    goal = search.goal
    floor = "exact plans" if goal.min_psnr is None else f"at least {goal.min_psnr:g} dB"
    title = f"{describe_model(search.model)} on {counted(goal.devices, 'device')}: {goal.objective}, {floor}"
    console.print(title, style="bold", soft_wrap=True)
    trials = f"{counted(len(search.estimates), 'plan')} estimated and {counted(len(search.trials), 'trial')}"
    console.print(f"{trials} in {_seconds(search.seconds_spent)}. The front of speed, quality and memory:\n")
    columns = ["Predicted", "Measured", "Speed-up", "PSNR", "Memory predicted", "Memory", ""]
    table = _table(columns)
    for point in search.front:
        table.add_row(point.plan, *_point_cells(point), style="green" if point.plan == search.best else None)
    console.print(table, "", sep="\n")
    print_notes(console, [trial.case for trial in search.trials if trial.case.status != "ok"])
    for line in [*_reasons(search.dropped), *(f"Warning: {warning}" for warning in search.warnings)]:
        console.print(line, soft_wrap=True)
    console.print(f"The search is in {folder}\n", soft_wrap=True)
    if search.best is None:
        console.print("No plan met the goal.", style="red")
        return
    best = next(point for point in search.front if point.plan == search.best)
    gain = f", {best.speedup:.2f}x the baseline's speed" if best.speedup else ""
    quality = f", at {best.psnr:.1f} dB on prompts and seeds that it was not searched on" if best.approximate else ""
    console.print(f"The best plan takes {_seconds(best.seconds)}{gain}{quality}:", style="bold", soft_wrap=True)
    console.print(f'  --plan {shlex.quote(search.best)}\n  diffpace.apply(pipe, "{search.best}")', soft_wrap=True)


def _point_cells(point: Point) -> list[str]:
    return [
        _seconds(point.predicted_seconds),
        _seconds(point.seconds),
        f"{point.speedup:.2f}x" if point.speedup else "",
        "exact" if not point.approximate else f"{point.psnr:.1f}" if point.psnr else "",
        format_bytes(point.predicted_memory_bytes) if point.predicted_memory_bytes else "",
        format_bytes(point.peak_memory_bytes),
        "misses the goal" if not point.meets_goal else "unconfirmed" if point.phase == "search" else "",
    ]


def _table(columns: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Plan", overflow="fold")
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    return table


def _seconds(value: float | None) -> str:
    return "" if value is None else format_time(value * 1e6)
