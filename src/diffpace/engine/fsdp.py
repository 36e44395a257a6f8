"""FSDP2: each rank holds a slice of every weight, and a block's are gathered just before it runs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import fully_shard

from diffpace.engine.collectives import Axis
from diffpace.engine.mesh import Mesh
from diffpace.engine.parts import Denoiser


class _CountedAllGather:
    """Sends FSDP's gathers through the axis. On a GPU, FSDP calls this on a stream of its own, which the wait is on."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        self._axis.all_gather_into(output_tensor, input_tensor)()


def spread_weights(model: Denoiser, mesh: Mesh, *, overlap: bool, may_skip: range) -> None:
    """`may_skip` are the blocks that a cache skips on a hit."""
    model.module.requires_grad_(False)  # trainable parameters would have to share one dtype
    blocks = list(model.blocks().values())
    unit: Any
    for unit in [*(block for block, _ in blocks), model.module]:
        fully_shard(unit, mesh=mesh.fsdp_mesh, reshard_after_forward=True)
        unit.set_custom_all_gather(_CountedAllGather(mesh.fsdp))
    # Only a transformer's blocks are sure to run in the order in which they are listed.
    in_order: list[Any] = [block for block, kind in blocks if kind.streams and overlap]
    for index, (block, following) in enumerate(pairwise(in_order)):
        if (index in may_skip) == (index + 1 in may_skip):
            block.set_modules_to_forward_prefetch([following])


def lend_weights(block: Any) -> None:
    """Take part in the gather of a block that this rank skips and another runs."""
    block.unshard()
    block.reshard()


def recover(model: Denoiser) -> None:
    """After an error FSDP still takes a forward pass to be running. Older versions of torch cannot reset that."""
    if reset := getattr(model.module, "reset_iter_state", None):
        reset()
