"""The plan `auto`: the exact plan that the planner predicts to be the fastest, chosen with no trial run."""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace as changed
from PIL import Image
from torch import nn

from diffpace.errors import InputError, PlanError, Setting, for_the_command_line
from diffpace.loading.build import LoadedModel, from_function
from diffpace.loading.pipeline import load_skeleton
from diffpace.loading.signatures import parameters_of, picture_argument
from diffpace.loading.weights import DTYPES
from diffpace.plan import Plan, with_keys
from diffpace.planner.calibration import hardware_here, kept_file
from diffpace.planner.estimator import Estimator
from diffpace.planner.ranking import Ranking, divisors
from diffpace.profiling.hardware import Hardware
from diffpace.recipe import Recipe, Shape
from diffpace.results import files
from diffpace.results.report.words import counted, seconds
from diffpace.results.search import Estimate
from diffpace.workers import machine
from diffpace.workers.jobs.running import JobRunner
from diffpace.workers.preflight import CheckedRecipe, check_devices, check_recipe
from diffpace.workers.request import Request
from diffpace.workers.request.generating import prepare_call

SESSION_CALLS = 100
"""The calls that a script or a notebook is taken to make."""
ENDLESS_CALLS = 1_000_000
"""Those of a server, and of a bench, which times warm workers."""

_WORTH_MORE_DEVICES = 1.1
"""More devices must be predicted to be this many times as fast, since a prediction errs by about as much."""
_CPU_SKEW_SECONDS = 0.0003
"""What a CPU rank waits for the slowest at each exchange. The probes of the link, which compute nothing, miss it."""
_COMPILE_SECONDS = 90
"""What compiling a model's blocks for a GPU is assumed to take."""
_MOST_COMPILE_GAIN = 0.5
_BLANK_SIDE = 1024


class Demand(NamedTuple):
    """What a plan is chosen for."""

    devices: int | None
    """None is all that are here."""
    calls: int = 1
    spare_devices: Literal["idle", "replicas", "follow"] = "idle"
    """What becomes of those that a call does not use. To `follow` is to repeat the work of the others."""
    seeks_throughput: bool = False
    """The time for all the calls counts, and not that of one."""


class Choice(msgspec.Struct):
    plan: str
    reason: str

    @property
    def sentence(self) -> str:
        return f"auto chose {self.plan}: {self.reason}"


def settle(workers: JobRunner, recipe: Recipe, demand: Demand, build: Callable[[], Any] | None = None) -> CheckedRecipe:
    """Check a recipe under its own plan, with a real one in the place of `auto`."""
    checked, [plan] = settle_plans(workers, recipe, [Plan.parse(recipe.plan)], demand, build)
    return replace(checked, recipe=checked.recipe.under(plan))


def settle_plans(
    workers: JobRunner, recipe: Recipe, plans: list[Plan], demand: Demand, build: Callable[[], Any] | None = None
) -> tuple[CheckedRecipe, list[Plan]]:
    """Check a recipe under some plans, and replace each `auto`. `build` is the function that the model names."""
    checked = check_recipe(recipe, plans)
    if not any(plan.auto for plan in plans):
        return checked, plans
    recipe, devices = checked.recipe, demand.devices or machine.default_devices()
    if recipe.share_gpu:
        raise InputError("auto chooses by time, which means nothing under ", Setting("share_gpu"), ". Name a plan.")
    check_devices([Plan(dp=devices)], recipe.threads)
    if build is not None:
        loaded = from_function(
            build, recipe.model.name, None if recipe.dtype_is_default else DTYPES[recipe.dtype or "fp32"]
        )
    else:
        loaded = checked.skeleton or load_skeleton(recipe)
    recipe, demand = changed(recipe, dtype=loaded.dtype_name), demand._replace(devices=devices)
    choices = {plan: choose_here(workers, recipe.under(plan), loaded, demand) for plan in plans if plan.auto}
    plans = [Plan.parse(choices[plan].plan) if plan.auto else plan for plan in plans]
    assumed = [*checked.assumed, *(choice.sentence for choice in choices.values())]
    return replace(checked, assumed=assumed, warnings=check_devices(plans, recipe.threads)), plans


def choose_here(workers: JobRunner, recipe: Recipe, loaded: LoadedModel, demand: Demand) -> Choice:
    """Choose for this machine's devices. The answer is kept, so that the same question is answered at once."""
    devices, torchrun = demand.devices or 1, machine.torchrun()
    if demand.spare_devices != "idle" and not machine.gpus():  # no rank will have the others' cores
        recipe = changed(recipe, threads=recipe.threads or max(machine.cores() // devices, 1))
    hardware = hardware_here(workers, recipe, devices)
    nodes = math.ceil(devices / torchrun.ranks_here) if torchrun else 1
    shape = max(recipe.shapes or [Shape()], key=_amount_of_work)
    recipe = changed(recipe, shapes=[shape], inputs=changed(recipe.inputs, seed=0), timeout=None, tuned=None)
    compiles = hardware.kind == "cuda" and _can_compile()
    # The prompts' own lengths change too little to be worth another choice.
    asked = changed(recipe, inputs=changed(recipe.inputs, prompts=[]))
    versions = [version(name) for name in ("diffpace", "torch", "diffusers")]
    file = kept_file([asked, demand, hardware, nodes, compiles, versions, _outline(loaded)], ".json")
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Choice)
    try:
        estimator = _estimator(recipe, hardware, loaded, nodes, devices, workers.scratch)
    except InputError as error:
        if recipe.shapes[0] != Shape():  # the call itself may be at fault, and then that is the thing to say
            prepare_call(loaded, Request(recipe.inputs, recipe.shapes[0]), checks=False)
        raise PlanError(f"auto cannot price this pipeline, so name a plan. {for_the_command_line(error)}") from error
    choice = choose(estimator, Plan.parse(recipe.plan), demand, may_compile=compiles)
    with suppress(InputError):  # the home folder is read-only
        files.replace_file(file, msgspec.json.encode(choice))
    return choice


def choose(estimator: Estimator, keys: Plan, demand: Demand, *, may_compile: bool) -> Choice:
    """The best plan with the given keys on an estimator's hardware."""
    best = _Chooser(estimator, keys, demand).best()
    saving = 0.0
    could_pay = _MOST_COMPILE_GAIN * best.seconds_for_all > _COMPILE_SECONDS
    if may_compile and could_pay and not keys.gives("compile"):
        with suppress(PlanError):  # the model has no blocks to compile
            compiled = _Chooser(estimator, replace(keys, compile=True), demand).best()
            if (saving := best.seconds_for_all - compiled.seconds_for_all) > _COMPILE_SECONDS:
                best = compiled
    reasons = best.reasons
    if may_compile and not keys.gives("compile"):
        verdict = "pays" if saving > _COMPILE_SECONDS else "would not pay"
        work = "in the long run" if demand.calls >= ENDLESS_CALLS else f"within {counted(demand.calls, 'call')}"
        reasons.append(f"Compiling {verdict} for itself {work}.")
    return Choice(str(best.plan), " ".join(reasons))


class _Best(NamedTuple):
    plan: Plan
    seconds_for_all: float
    reasons: list[str]


class _Chooser:
    """Prices the layouts for each number of devices, and takes more devices only where they clearly gain."""

    def __init__(self, estimator: Estimator, keys: Plan, demand: Demand) -> None:
        self._keys, self._demand, self._hardware = keys, demand, estimator.hardware
        self._devices = demand.devices or 1
        self._ranking = Ranking(estimator, lambda _: None)
        # Replicas take calls of their own, so one is priced, and a dp that is given says how many there are.
        self._has_replicas = demand.spare_devices == "replicas"
        self._own_keys = replace(keys, dp=1) if self._has_replicas else keys

    def best(self) -> _Best:
        leaders = list(self._leaders())
        if not leaders:
            raise self._refusal()
        best = leaders[0]
        for leader in leaders[1:]:
            if _WORTH_MORE_DEVICES * self._cost(leader) < self._cost(best):
                best = leader
        plan = Plan.parse(best.plan)
        if self._has_replicas:
            plan = replace(plan, dp=plan.dp * self._replicas(best))
        elif self._demand.spare_devices == "follow" and plan.devices < self._devices:
            whole = {key: plan[key] or "whole" for key in ("encoder", "vae")}
            plan = with_keys(plan, {"dp": plan.dp * self._devices // plan.devices, **whole})
        all_calls = best.seconds * math.ceil(self._demand.calls / self._replicas(best))
        return _Best(plan, all_calls, list(self._reasons(best, leaders)))

    def _leaders(self) -> Iterator[Estimate]:
        """For each number of devices, from one up, the fastest plan that fits."""
        ranking, most = self._ranking, self._devices // (self._keys.dp if self._has_replicas else 1)
        powers = [] if self._demand.spare_devices == "follow" else [2**power for power in range(most.bit_length())]
        counts = sorted({*divisors(most), *powers, *([self._own_keys.devices] if powers else [])})
        by_count = []
        for count in [count for count in counts if count <= most]:
            ranking.add_layouts(count, self._own_keys, exact=True)
            by_count.append([plan for plan, found in ranking.found.items() if plan.devices == count and found.fits])
        can_stay_resident = any(not plan.offload for plans in by_count for plan in plans)
        for plans in by_count:
            if plans := [plan for plan in plans if not (plan.offload and can_stay_resident)]:
                yield ranking.found[ranking.refine(min(plans, key=lambda plan: self._cost(ranking.found[plan])))]

    def _replicas(self, estimate: Estimate) -> int:
        if not self._has_replicas:
            return 1
        if self._keys.gives("dp"):
            return self._keys.dp
        return min(self._devices // estimate.devices, self._demand.calls)

    def _cost(self, estimate: Estimate) -> float:
        rounds = math.ceil(self._demand.calls / self._replicas(estimate)) if self._demand.seeks_throughput else 1
        exchanges = sum(axis.calls for axis in estimate.traffic.values()) if self._hardware.kind == "cpu" else 0
        return (estimate.seconds + exchanges * _CPU_SKEW_SECONDS) * rounds

    def _reasons(self, best: Estimate, leaders: list[Estimate]) -> Iterator[str]:
        plan, (fewest, most) = Plan.parse(best.plan), (leaders[0], leaders[-1])
        replicas = f", with {self._replicas(best)} side by side" if self._replicas(best) > 1 else ""
        where = f"{best.devices} x {self._hardware.name}{replicas}"
        yield f"a call is predicted to take {seconds(best.seconds)} on {where}."
        if best is not fewest:
            yield f"On {fewest.devices} it would take {seconds(fewest.seconds)}."
        if best is not most:
            verdict = "give fewer calls a second" if self._demand.seeks_throughput else "not be clearly faster"
            yield f"{most.devices} devices for a call would {verdict}: {seconds(most.seconds)} under {most.plan}."
        if fewest.devices > self._own_keys.devices:
            yield "On fewer it does not fit."
        if added := [key for key in ("fsdp", "offload") if plan.gives(key) and not self._keys.gives(key)]:
            yield f"Without {added[0]} it does not fit."

    def _refusal(self) -> PlanError:
        ranking, where = self._ranking, f"{self._devices} x {self._hardware.name}"
        if not ranking.found:
            reason = ranking.dropped[-1].reason if ranking.dropped else "Its keys need more devices."
            return PlanError(f"No plan suits {self._keys} on {where}. {reason}")
        least = min(ranking.found.values(), key=lambda estimate: estimate.peak_memory_bytes)
        return PlanError(
            f"No plan for {self._keys} is predicted to fit on {where}. The smallest, {least.plan}, needs "
            f"{least.peak_memory_bytes / 2**30:.3g} GiB a device. Add quant=int8, ask for less, or name a plan."
        )


def _estimator(
    recipe: Recipe, hardware: Hardware, loaded: LoadedModel, nodes: int, devices: int, scratch: Path
) -> Estimator:
    """An estimator whose dry run has worked. A pipeline that needs a picture, and is given none, gets a blank one."""
    [shape], inputs, blank = recipe.shapes, recipe.inputs, str(scratch / "blank.png")
    Image.new("RGB", (shape.width or _BLANK_SIDE, shape.height or _BLANK_SIDE), "white").save(blank)
    accepted, attempts = parameters_of(loaded.pipeline), [inputs]
    if hasattr(loaded.pipeline, "controlnet") and not inputs.control_image:
        attempts.append(inputs := changed(inputs, control_image=blank))
    if picture_argument(loaded.pipeline) and not inputs.image:
        attempts.append(changed(inputs, image=blank, mask=blank if "mask_image" in accepted else None))
    for attempt in attempts:
        try:
            estimator = Estimator(
                changed(recipe, inputs=attempt), hardware, nodes=nodes, devices=devices, loaded=loaded
            )
            if estimator.script.steps:
                break
        except InputError:
            if attempt is attempts[-1]:
                raise
    return estimator


def _amount_of_work(shape: Shape) -> int:
    return (shape.width or _BLANK_SIDE) * (shape.height or _BLANK_SIDE) * (shape.frames or 1) * shape.batch


def _can_compile() -> bool:
    """Inductor needs Triton, and Triton a C compiler."""
    return find_spec("triton") is not None and any(map(shutil.which, ("cc", "gcc", "clang")))


def _outline(loaded: LoadedModel) -> list[object]:
    """All of a model that its price depends on, since the files behind a name can change."""
    outline: list[object] = [type(loaded.pipeline).__name__, repr(loaded.call)]
    for name, part in sorted(loaded.pipeline.components.items()):
        weights = (
            [(tuple(weight.shape), str(weight.dtype)) for weight in part.parameters()]
            if isinstance(part, nn.Module)
            else None
        )
        outline.append((name, type(part).__name__, weights))
    return outline
