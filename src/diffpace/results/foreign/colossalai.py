"""The log of ColossalAI's benchmark, written and read."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from diffpace.errors import InputError
from diffpace.plan import Plan
from diffpace.results.cases import Identity, identity
from diffpace.results.foreign.records import Record, is_approximate, result_of
from diffpace.results.schema import STOCK, Case, Inputs, Model, Result

_OUR_MODE = "diffpace:"


def to_colossalai(result: Result, cases: Sequence[Case]) -> str:
    """Their modes are diffusers and colossalai. Each plan of ours is a mode of its own, not to be taken for those."""
    records = []
    for case in cases:
        mode = "diffusers" if case.plan == STOCK else _OUR_MODE + case.plan
        average = fmean(case.seconds)
        record = {
            "mode": mode,
            "model": result.model.name,
            "batch_size": case.batch,
            "patched_parallel_size": int(next(iter(re.findall(r"(?:^|,)patch=([0-9]+)", case.plan)), 1)),
            "num_inference_steps": case.steps,
            "height": case.height,
            "width": case.width,
            "dtype": case.dtype,
            "profile": False,  # a trace is always from a run of its own
            "n_warm_up_steps": result.warmup,
            "n_repeat_times": len(case.seconds),
            "avg_generation_time": average,
            "log_message": f"[{mode}] {average:.3f} s on average at {case.width}x{case.height}"
            + ", with random weights" * result.model.random_weights,
        }
        records.append(json.dumps(record, indent=2) + "\n")
    return "".join(records)


def read_colossalai(records: list[Record], path: Path) -> Result:
    """The log is appended to, so a setting may come again. Each of its averages is then one timing."""
    models = [*dict.fromkeys(record.text("model") or "unknown" for record in records)]
    if len(models) > 1:
        raise InputError(f"{path} holds runs of {models[0]} and of {models[1]}. Give each model its own file.")
    profiled = [record for record in records if (record.text("profile") or "").lower() == "true"]
    warnings = ["The log holds one average for each run of the benchmark, so a spread shows only where it was rerun."]
    if len(profiled) == len(records):
        warnings.append("These times were taken under the profiler, which slows a run.")
    elif profiled:
        warnings.append(f"Left out {len(profiled)} of {len(records)} entries, which were timed under the profiler.")
        records = [record for record in records if record not in profiled]
    cases: dict[Identity, Case] = {}
    for record in records:
        if (average := record.number("avg_generation_time", 0)) is None:
            raise InputError(f"{record.place} has no avg_generation_time.")
        plan, devices = _colossalai_plan(record)
        case = Case(
            plan=plan,
            width=record.count("width"),
            height=record.count("height"),
            steps=record.count("num_inference_steps"),
            batch=record.count("batch_size") or 1,
            dtype=record.dtype(),
            devices=devices,
            baseline=plan == STOCK,
            approximate=is_approximate(plan),
        )
        cases.setdefault(identity(case), case).seconds.append(average)
    groups: dict[tuple, list[Case]] = {}
    for case in sorted(cases.values(), key=lambda case: not case.baseline):
        steps = None if "steps=" in case.plan else case.steps  # such a plan is set against the full count of steps
        shape = case.width, case.height, case.batch, case.dtype
        key = next((key for key in groups if steps is None and key[:-1] == shape), (*shape, steps))
        groups.setdefault(key, []).append(case)
    result = result_of("ColossalAI", Model(name=models[0]), Inputs(), "", [*groups.values()], warnings)
    result.warmup = records[0].count("n_warm_up_steps", 0)
    return result


def _colossalai_plan(record: Record) -> tuple[str, int]:
    mode, patches = (record.text("mode") or "").lower(), record.count("patched_parallel_size") or 1
    if mode == "diffusers":
        return STOCK, 1
    if mode == "colossalai":
        return (f"patch={patches}" if patches > 1 else "single"), patches
    if mode.startswith(_OUR_MODE):
        plan = Plan.parse(mode.removeprefix(_OUR_MODE))
        return str(plan), plan.devices
    raise InputError(f"{record.place}: mode should be colossalai or diffusers, not {record.values.get('mode')!r}.")
