"""The results of `bench` and `run` in a terminal."""

import shlex
import sys
from itertools import groupby
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from diffpace.errors import InputError
from diffpace.report.analysis import print_findings
from diffpace.results.schema import Case, Model, Result
from diffpace.traces import analyze
from diffpace.traces.units import format_bytes, format_time

_FINDINGS = 2
_STATUS_STYLES = {"refused": "yellow", "failed": "red", "timeout": "red"}


def output_console() -> Console:
    """Standard output, where names are never read as markup and a piped table is never squeezed."""
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def counted(count: int | None, thing: str) -> str:
    return f"{count} {thing}{'' if count == 1 else 's'}"


def describe_model(model: Model) -> str:
    notes = ["random weights"] * model.random_weights + [f"cropped to {counted(model.blocks, 'block')}"] * bool(
        model.blocks
    )
    return model.name + (f" ({', '.join(notes)})" if notes else "")


def print_bench(console: Console, result: Result, folder: Path) -> None:
    devices = result.environment.devices
    hardware = (
        f"{len(devices)} x {devices[0].name}" if devices[0].kind != "cpu" else f"{result.environment.cores} CPU cores"
    )
    machines = f" on each of {result.environment.machines} machines" if result.environment.machines > 1 else ""
    console.print(f"{describe_model(result.model)} on {hardware}{machines}", style="bold", soft_wrap=True)
    for cases in _by_size(result.cases):
        console.print(f"\n{_describe_size(next((case for case in cases if case.seconds), cases[0]))}")
        _print_tables(console, cases)
        for case in cases:
            _print_hits(console, case)
        print_notes(console, cases)
        for case in [case for case in cases if not case.baseline] or cases:
            if case.traces:
                _print_profile(console, case, folder)
    for warning in result.warnings:
        console.print(f"\nWarning: {warning}", style="yellow", soft_wrap=True)
    has_traces = any(case.traces for case in result.cases)
    console.print(f"\nresult.json{', images and traces' if has_traces else ' and images'}: {folder}", soft_wrap=True)


def print_run(console: Console, result: Result) -> None:
    [case] = result.cases
    if case.status == "ok":
        times = f"loaded in {_seconds(case.load_seconds)}, generated in {_seconds(case.first_run_seconds)}"
        console.print(f"{describe_model(result.model)} under {case.plan}", style="bold", soft_wrap=True)
        console.print(f"{_describe_size(case)}: {times}", soft_wrap=True)
        _print_hits(console, case)
    print_notes(console, result.cases)
    for warning in result.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    for output in case.outputs:
        console.print(output, soft_wrap=True)


def print_notes(console: Console, cases: list[Case]) -> None:
    for case in cases:
        if case.error:
            console.print(f"{case.plan} {case.status}: {case.error}", style=_STATUS_STYLES[case.status], soft_wrap=True)
        for warning in case.warnings:
            console.print(f"{case.plan}: {warning}", style="yellow", soft_wrap=True)


def _print_hits(console: Console, case: Case) -> None:
    """In the spelling of `cache.mask`, so that a pattern can be pasted into a plan."""
    if case.cache and case.cache.hits:
        computed = {call.step for call in case.cache.steps if not call.hit}
        mask = "".join(str(int(step in computed)) for step in range(case.cache.steps[-1].step + 1))
        console.print(f"{case.plan} computed the steps {mask}", soft_wrap=True)


def _print_profile(console: Console, case: Case, folder: Path) -> None:
    traces = (folder / case.traces[0]).parent
    console.print(
        f"\nIn the profile of {case.plan} (for more: diffpace analyze {shlex.quote(str(traces))})", soft_wrap=True
    )
    try:
        print_findings(console, analyze(traces).findings, _FINDINGS)
    except InputError as error:  # the timings stand all the same
        console.print(str(error), style="yellow", soft_wrap=True)


def _by_size(cases: list[Case]) -> list[list[Case]]:
    """Every size has the same plans in the same order, so a size begins where the first plan comes again."""
    first, size = (cases[0].plan, cases[0].baseline), 0

    def number(case: Case) -> int:
        nonlocal size
        size += (case.plan, case.baseline) == first
        return size

    return [list(group) for _, group in groupby(cases, number)]


def _describe_size(case: Case) -> str:
    size = [f"{case.width}x{case.height}"] * bool(case.width) + [counted(case.frames, "frame")] * bool(case.frames)
    return ", ".join([*size, *[counted(case.steps, "step")] * bool(case.steps), f"batch {case.batch}", case.dtype])


def _print_tables(console: Console, cases: list[Case]) -> None:
    """One table, or two where the terminal is too narrow for it."""
    rows = [_cells(case) for case in cases]
    answer, detail = (
        ["Time", "Speed-up", "Peak memory", "Error", "PSNR"],
        ["Load", "First run", "Encode", "Denoise", "Decode", "Sent"],
    )
    if any(case.approximate for case in cases):
        answer += ["SSIM"] + ["Hits"] * any(case.cache for case in cases)
    whole = _table(cases, rows, answer + detail)
    if console.measure(whole, options=console.options.update_width(1000)).maximum <= console.width:
        console.print(whole)
    else:
        console.print(_table(cases, rows, answer), "", _table(cases, rows, detail), sep="\n")


def _table(cases: list[Case], rows: list[dict[str, str]], columns: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Plan", overflow="fold")
    for column in columns:
        table.add_column(column, justify="right", no_wrap=True)
    best = max((case.speedup or 0 for case in cases if not case.approximate), default=0)
    for case, row in zip(cases, rows, strict=True):
        name = "stock" if case.plan == "engine=stock" else case.plan
        style = _STATUS_STYLES.get(case.status, "green" if case.speedup == best and not case.baseline else None)
        table.add_row(Text(name + " (offloaded)" * case.offloaded), *(row.get(c, "") for c in columns), style=style)
    return table


def _cells(case: Case) -> dict[str, str]:
    speedup = case.status if case.status != "ok" else f"{case.speedup:.2f}x" if case.speedup else ""
    if case.median_seconds is None:
        return {"Speed-up": speedup}
    spread = (max(case.seconds) - min(case.seconds)) / 2 / case.median_seconds
    quality = None if case.baseline else case.quality
    return {
        "Time": _seconds(case.median_seconds) + (f" ±{spread:.0%}" if len(case.seconds) > 1 else ""),
        "Speed-up": speedup,
        "Peak memory": format_bytes(max(case.peak_memory_bytes)),
        "Error": f"{quality.relative_error:.1e}" if quality else "",
        "PSNR": f"{quality.psnr:.1f}" if quality else "",
        "SSIM": f"{quality.ssim:.3f}" if quality and quality.ssim is not None else "",
        "Hits": f"{case.cache.hits}/{case.cache.calls}" if case.cache else "",
        "Load": _seconds(case.load_seconds),
        "First run": _seconds(case.first_run_seconds),
        **{stage.title(): _seconds(seconds) for stage, seconds in case.stage_seconds.items()},
        "Sent": format_bytes(sum(axis.bytes for axis in case.traffic.values())) if case.traffic else "",
    }


def _seconds(value: float | None) -> str:
    return "" if value is None else format_time(value * 1e6)
