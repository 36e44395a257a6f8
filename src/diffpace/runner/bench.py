"""`bench`: each plan beside the baseline, with every finished case on disk at once."""

from pathlib import Path

from msgspec.structs import replace

from diffpace.errors import InputError
from diffpace.plan import Plan
from diffpace.report.progress import Display
from diffpace.results import files
from diffpace.results.schema import Result
from diffpace.results.secrets import scrubbed
from diffpace.results.stored import open_to_resume, question_of
from diffpace.runner import machine
from diffpace.runner.grid import Grid
from diffpace.runner.judging import read_case
from diffpace.runner.request import Job, Request
from diffpace.runner.session import Session, baseline_plan, is_offloaded, lead


def bench(
    request: Request,
    plans: list[Plan],
    out: Path | None,
    display: Display,
    *,
    baseline: str | None,
    compare: bool,
    rounds: int = 1,
    resume: bool = False,
    command: list[str] | None = None,
) -> tuple[Result, Path] | None:
    """None on the ranks of torchrun that only follow."""
    first = [baseline_plan(baseline)] if compare else []
    offload = compare and is_offloaded(baseline)
    rows = first + [plan for plan in dict.fromkeys(plans) if offload or plan not in first]
    if not rows:
        raise InputError("With --no-baseline there is nothing to run. Add a --plan.")
    with lead(request, rows, display) as session:
        if session is None:
            return None
        result = begin_result(session, command)
        asked = replace(session.request, timeout=None), list(map(str, rows)), compare, offload, rounds
        result.question = question_of(asked, result.environment)
        with files.result_folder(out, resume=resume) as folder:
            grid = Grid(session.request, folder, has_baseline=compare)
            if stored := open_to_resume(folder, result):
                if not (folder / files.UNFINISHED).exists():
                    display.log("Every case has run already.")
                    return stored, folder
                grid.restore()
            session.fetch_weights()
            for round_ in range(rounds):
                if rounds > 1:
                    display.log(f"round {round_ + 1} of {rounds}")
                # Every other round runs backwards, so that a machine that slows down favours no plan.
                for row in range(len(rows))[:: -1 if round_ % 2 else 1]:
                    sizes = grid.sizes_to_run(row, round_)
                    job = _job(session.request, rows[row], sizes, round_, offload=offload and row == 0)
                    for size, (ran, outcome) in zip(sizes, session.outcomes(job), strict=True):
                        grid.add(size, row, *read_case(ran, session.request.shapes[size], outcome, display))
                        _save(grid, result, folder)
            _save(grid, result, folder)
            grid.finish()
            return result, folder


def begin_result(session: Session, command: list[str] | None) -> Result:
    request, warnings = session.request, list(session.warnings)
    inputs, batch = request.inputs, request.shapes[0].batch
    if batch < len(inputs.prompts):
        warnings.append(f"The batch holds only the first {batch} of {len(inputs.prompts)} prompts. --batch sets that.")
    result = Result(
        model=request.model,
        inputs=replace(inputs, prompts=inputs.prompts[:batch]),
        environment=machine.describe_environment(session.launcher.machines),
        command=command,
        warmup=request.warmup,
        warnings=warnings,
    )
    return scrubbed(result)


def _job(request: Request, plan: Plan, sizes: list[int], round_: int, *, offload: bool) -> Job:
    shapes, profiling = [request.shapes[size] for size in sizes], None if round_ else request.profiling
    part = replace(request, shapes=shapes, profiling=profiling)
    return Job(task="measure", request=part, plan=str(plan), offload=offload)


def _save(grid: Grid, result: Result, folder: Path) -> None:
    grid.save()
    result.cases = grid.cases()
    files.write_result(result, folder)
