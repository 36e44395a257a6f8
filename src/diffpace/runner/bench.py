"""`bench`: each plan beside the baseline, with every finished case on disk at once."""

import shutil
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from diffpace.errors import InputError
from diffpace.plan import Plan
from diffpace.report.progress import Display
from diffpace.results import files, quality
from diffpace.results.cases import join_rounds, set_speedup
from diffpace.results.schema import Case, Model, Result
from diffpace.runner import machine
from diffpace.runner.channel import Failure
from diffpace.runner.request import Job, Request, Shape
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
        with files.result_folder(out) as folder:
            session.fetch_weights()
            request, result = session.request, begin_result(session, command)
            grid = _Grid(request, folder, has_baseline=compare)
            for round_ in range(rounds):
                if rounds > 1:
                    display.log(f"round {round_ + 1} of {rounds}")
                # Every other round runs backwards, so that a machine that slows down favours no plan.
                for row in range(len(rows))[:: -1 if round_ % 2 else 1]:
                    if not (sizes := grid.unfailed_sizes(row)):
                        continue
                    shapes, profiling = [request.shapes[size] for size in sizes], None if round_ else request.profiling
                    part = replace(request, shapes=shapes, profiling=profiling)
                    asked = Job(task="measure", request=part, plan=str(rows[row]), offload=offload and row == 0)
                    for size, (job, outcome) in zip(sizes, session.outcomes(asked), strict=True):
                        grid.add(size, row, *read_case(job, request.shapes[size], outcome, display))
                        result.cases = grid.cases()
                        files.write_result(result, folder)
            return result, folder


def begin_result(session: Session, command: list[str] | None) -> Result:
    request, warnings = session.request, list(session.warnings)
    inputs, batch = request.inputs, request.shapes[0].batch
    if batch < len(inputs.prompts):
        warnings.append(f"The batch holds only the first {batch} of {len(inputs.prompts)} prompts. --batch sets that.")
    return Result(
        model=request.model,
        inputs=replace(inputs, prompts=inputs.prompts[:batch]),
        environment=machine.describe_environment(session.launcher.machines),
        command=command,
        warmup=request.warmup,
        warnings=warnings,
    )


class _Grid:
    """For each size and row, its case in every round so far."""

    def __init__(self, request: Request, folder: Path, *, has_baseline: bool) -> None:
        self._model, self._folder, self._has_baseline = request.model, folder, has_baseline
        self._rounds: list[dict[int, list[Case]]] = [{} for _ in request.shapes]
        self._references: dict[int, tuple[Case, np.ndarray]] = {}

    def unfailed_sizes(self, row: int) -> list[int]:
        return [size for size, rows in enumerate(self._rounds) if row not in rows or rows[row][-1].status == "ok"]

    def add(self, size: int, row: int, case: Case, pictures: np.ndarray | None) -> None:
        """Every round's picture is checked, and the first's is kept."""
        rounds = self._rounds[size].setdefault(row, [])
        rounds.append(case)
        case.baseline = self._has_baseline and row == 0
        if pictures is None:
            return
        if case.status == "ok":
            if case.baseline:
                self._references.setdefault(size, (case, pictures))
            if size in self._references:
                _judge(case, pictures, *self._references[size])
            elif self._has_baseline:
                case.warnings.append("The baseline did not run, so this picture was not checked.")
        if case.approximate and not case.baseline and case.status == "ok":
            case.warnings += _remarks_on_quality(case, self._model)
        if len(rounds) == 1:
            _keep_files(case, pictures, self._folder)

    def cases(self) -> list[Case]:
        by_size = [[join_rounds(rounds) for rounds in rows.values()] for rows in self._rounds]
        for cases in by_size if self._has_baseline else ():
            for case in cases:
                set_speedup(case, cases[0])
        return [case for cases in by_size for case in cases]


def read_case(job: Job, shape: Shape, outcome: bytes | Failure, display: Display) -> tuple[Case, np.ndarray | None]:
    plan = Plan.parse(job.plan)
    if isinstance(outcome, Failure):
        display.log(outcome.details)
        asked = msgspec.structs.asdict(shape) | {"dtype": job.request.dtype, "devices": plan.devices}
        asked |= {"steps": plan.steps or shape.steps, "approximate": not plan.is_exact}
        return Case(plan=job.plan, status=outcome.kind, error=outcome.message, **asked), None  # type: ignore[arg-type]
    case = msgspec.json.decode(outcome, type=Case)
    case.offloaded, case.approximate = job.offload, not plan.is_exact
    case.warnings += _remarks_on_settings(case, plan)
    pictures = np.load(case.outputs.pop(), mmap_mode="r")
    if job.uneven:
        case.warnings.append(
            "The ranks do not divide the tokens or heads, so the peer ran in its mode for uneven ones."
        )
    if shape.width and (case.width, case.height) != (shape.width, shape.height):
        case.warnings.append(f"The pipeline was asked for {shape.width}x{shape.height} and chose another size.")
    if not np.isfinite(pictures).all():
        case.status, case.error = "failed", "The output holds NaN. In fp16 that is usually overflow: try --dtype bf16."
    return case, pictures


def _remarks_on_settings(case: Case, plan: Plan) -> list[str]:
    """Settings that do not suit the number of steps."""
    remarks, steps = [], case.steps or 0
    if case.cache and case.cache.hits == 0 and plan.cache_threshold > 0:
        remarks.append("The cache never hit. Lower cache.warmup, or raise cache.threshold.")
    if plan.cache_mask and steps and len(plan.cache_mask) != steps:
        rest = "; those past its end count as 0" if len(plan.cache_mask) < steps else ""
        remarks.append(f"cache.mask has {len(plan.cache_mask)} entries for {steps} steps{rest}.")
    for key, degree, warmup in (("patch", plan.patch, plan.patch_warmup), ("pp", plan.pp, plan.pp_warmup)):
        if degree > 1 and 0 < steps <= warmup:
            remarks.append(f"Every step was an exact warm-up step, which hides no exchange. Lower {key}.warmup.")
    return remarks


def _remarks_on_quality(case: Case, model: Model) -> list[str]:
    if case.quality is None:
        return ["This plan is approximate, and without a baseline its cost in quality is unknown."]
    if model.random_weights:
        return ["The weights are random, so this approximate plan's quality says nothing about the real model's."]
    return []


def _judge(case: Case, pictures: np.ndarray, baseline: Case, expected: np.ndarray) -> None:
    if pictures.shape != expected.shape:
        case.status = "failed"
        case.error = f"The output's shape is {pictures.shape}; the baseline's is {expected.shape}."
        return
    case.quality = quality.compare(pictures, expected)
    limit = quality.tolerance(case.dtype)
    if case.quality.relative_error > limit and not (case.approximate or baseline.approximate):
        case.status = "failed"
        case.error = (
            f"This plan should be exact, but its output is {case.quality.relative_error:.2g} from the baseline's "
            f"(the limit in {case.dtype} is {limit:g}). diffpace verify finds where they part."
        )


def _keep_files(case: Case, pictures: np.ndarray, folder: Path) -> None:
    """Move a case's files from the scratch folder to the result's, under a name that no other case has."""
    name = stem = files.name_for(case)
    for attempt in range(2, 1000):
        paths = files.numbered(Path("images", f"{name}.png"), len(pictures))
        if not (folder / paths[0]).exists():
            break
        name = f"{stem}.{attempt}"
    for picture, path in zip(pictures, paths, strict=True):
        files.write_picture(picture, folder / path)
    case.outputs = [path.as_posix() for path in paths]
    for index, trace in enumerate(case.traces):
        path = Path("traces", name, Path(trace).name)
        files.make_folder(folder / path.parent)
        shutil.move(trace, folder / path)
        case.traces[index] = path.as_posix()


def exit_status(result: Result) -> int:
    """What a peer cannot do is a finding. What diffpace refuses is the user's input."""
    if any(case.status in ("failed", "timeout") for case in result.cases):
        return 1
    refused = [case for case in result.cases if case.status == "refused"]
    ours = any(case.baseline or Plan.parse(case.plan).engine == "diffpace" for case in refused)
    return 2 if ours or len(refused) == len(result.cases) else 0
