"""Data parallelism: each rank runs some samples of a denoiser call, and all get the whole result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffpace.engine.collectives import Axis
from diffpace.engine.generation import Call
from diffpace.engine.instances import leaves, map_leaves
from diffpace.engine.parts import Denoiser
from diffpace.engine.shares import shares
from diffpace.errors import PlanError

Arguments = dict[str, Any]
Run = Callable[[Arguments], Any]


def sample_of(model: Denoiser, arguments: Arguments) -> Tensor:
    """The noisy input, whose first dimension is the batch."""
    sample = arguments.get(model.argument_names[0]) if model.argument_names else None
    if not isinstance(sample, Tensor) or sample.ndim == 0:
        raise PlanError(
            f"The first argument of {model.title} is not a batch in one tensor, so its calls cannot be divided. "
            "The diffpace command can still deal whole images to replicas under dp."
        )
    return sample


def split_batch(axis: Axis, model: Denoiser, call: Call, run: Run, arguments: Arguments) -> Any:
    batch = len(sample_of(model, arguments))
    if axis.size == 1 or batch == 1:
        return run(arguments)
    every_share = shares(batch, axis.size)
    share = every_share[axis.index]
    rows = share or range(1)  # a rank with no sample still takes part in the model's own collectives
    call.repeats_a_sample |= not share
    call.rows = (call.rows or range(batch))[rows.start : rows.stop]
    unbatched = model.family.unbatched if model.family else {}
    lists = model.family.batched_lists if model.family else ()

    def cut(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.shape[:1] == (batch,) and leaf.ndim not in unbatched.get(name, ()):
            return leaf[rows.start : rows.stop]
        return leaf

    def join(name: str, leaf: Any) -> Any:
        if leaf is None:
            return None
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (len(rows),):
            raise PlanError(
                f"{model.title} returned {name or 'a value'} without a batch axis, so {axis.name} cannot join it."
            )
        return axis.concatenate(leaf[: len(share)], 0, [len(each) for each in every_share])

    local = map_leaves(cut, arguments)
    for name in lists:
        if len(local.get(name) or ()) == batch and isinstance(local[name], list):
            local[name] = local[name][rows.start : rows.stop]
    return map_leaves(join, run(local))


def prove_split(model: Denoiser, divided: Any, whole: Any) -> None:
    """That an undescribed model or processor treats samples apart is a guess, so a new shape also runs whole once."""
    for ours, stock in zip(leaves(divided), leaves(whole), strict=True):
        if not isinstance(stock, Tensor) or stock.is_meta:
            continue
        # On a GPU the batch size picks the kernel, and fp32 convolutions use TF32.
        tolerance = 5e-2 if stock.element_size() < 4 else 5e-3 if stock.is_cuda else 1e-4
        if ours.shape != stock.shape or torch.dist(ours.float(), stock.float()) > tolerance * stock.float().norm():
            raise PlanError(
                f"{model.title} gives another result when its batch is divided. "
                "An attention processor mixes samples, or its family must name `unbatched` arguments. Use single."
            )
