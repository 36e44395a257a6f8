"""`apply`: the techniques, in the order in which they must be put on a model."""

import warnings
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from diffpace.engine import agreement, encoder, fsdp, tensor, vae
from diffpace.engine.attention import ParallelAttention, replace_processors, tune_blocks
from diffpace.engine.check import check_plan, divides_blocks, encoders_to_split
from diffpace.engine.guards import forbid_whole_weight_methods
from diffpace.engine.mesh import build_mesh, check_world, join_group_from_environment
from diffpace.engine.parts import Parts, parts_of
from diffpace.engine.runtime import Runtime, runtime_of
from diffpace.engine.tokens import TokenHooks
from diffpace.errors import PlanError, PlanWarning
from diffpace.plan import Plan

Target = TypeVar("Target")


def apply(target: Target, plan: Plan | str) -> Target:
    """Make a diffusers pipeline, or a bare denoiser, run under a plan. Changes it in place and returns it.

    Every rank makes this call, and afterwards the same calls of the model; every rank gets the whole result. The
    process group that exists is used, or one is made from torchrun's environment.

    Raises PlanError, before anything is changed or sent, if the plan does not suit the model or the processes.
    """
    if not isinstance(plan, Plan | str):
        raise PlanError(f"A plan is a diffpace.Plan or text such as 'ulysses=2', not a {type(plan).__name__}.")
    plan = Plan.parse(plan) if isinstance(plan, str) else plan
    if plan.engine != "diffpace":
        raise PlanError(f"engine={plan.engine} is for the diffpace command, which gives it processes of its own.")
    install(target, plan)
    return target


def reset(model: Any) -> None:
    """Start a new generation on a bare denoiser, where its timesteps and shapes would not tell."""
    runtime = runtime_of(model)
    if runtime is None:
        raise PlanError(f"This {type(model).__name__} has no plan to reset. Call diffpace.apply first.")
    runtime.reset()


def install(target: Any, plan: Plan, *, own_images: bool = False) -> None:
    """`apply` for the commands, which may deal each replica its `own_images` instead of dividing each call."""
    parts = parts_of(target)
    if any(runtime_of(each) for each in (target, *(model.module for model in parts.denoisers))):
        raise PlanError(f"This {type(target).__name__} already has a plan. Load it again to apply another.")
    remarks = check_plan(parts, plan, own_images=own_images)
    check_world(plan)
    for remark in remarks:
        warnings.warn(remark, PlanWarning, stacklevel=3)

    if plan.devices > 1:
        _take_device(target, parts)
    runtime = Runtime(parts, build_mesh(plan, own_images=own_images))
    _divide_denoisers(runtime, plan)
    _divide_the_rest(runtime, plan)
    runtime.attach()
    if parts.pipeline is None:
        agreement.share_default_generators(runtime.mesh)


def _take_device(target: Any, parts: Parts) -> None:
    """NCCL works on the current GPU, so that must be where the model is, and each rank's own."""
    gpu = next(
        (weight.device for model in parts.denoisers for weight in model.module.parameters() if weight.is_cuda), None
    )
    if not dist.is_initialized():
        device = join_group_from_environment()
        if gpu is not None:  # until now "cuda" meant the first GPU on every rank
            target.to(device)
    elif gpu is not None:
        torch.cuda.set_device(gpu)


def _divide_denoisers(runtime: Runtime, plan: Plan) -> None:
    mesh = runtime.mesh
    parallel = ParallelAttention(mesh, runtime.shards, overlap=plan.overlap)
    for model in runtime.parts.denoisers:
        module, family, seal = model.module, model.family, runtime.seals[model.name]
        if family and divides_blocks(plan):
            seal.processors = replace_processors(module, family, parallel)
            if plan.tuned:
                tune_blocks(module, family)
            if runtime.shards.count > 1:
                seal.token_hooks = TokenHooks(module, family, runtime.shards)
            if plan.tp > 1:
                seal.add_shares(tensor.divide_model(module, family, mesh.tp))
        if plan.fsdp > 1:  # last, since it spreads whatever tensor parallelism left on this rank
            fsdp.spread_weights(model, mesh, overlap=plan.overlap)
        if plan.tp * plan.fsdp > 1:
            forbid_whole_weight_methods(module)


def _divide_the_rest(runtime: Runtime, plan: Plan) -> None:
    parts, team = runtime.parts, runtime.mesh.team
    encoders = encoders_to_split(parts, plan) if team.size > 1 else {}
    for module in encoders.values():
        encoder.split_encoder(module, team)
        forbid_whole_weight_methods(module)
    if team.size > 1 and plan.vae != "whole" and vae.why_not_split(parts.vae) is None:
        vae.split_decoder(parts.vae, team, lambda: runtime.in_pipeline_call)
    if parts.pipeline is not None and plan.tp * plan.fsdp > 1:
        forbid_whole_weight_methods(parts.pipeline)
    elif encoders:  # adapters for the denoiser alone can still be loaded
        forbid_whole_weight_methods(parts.pipeline, only_saving=True)
