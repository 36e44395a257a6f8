"""One matrix product for several linear layers that read the same input.

The layers stay as they are. Their weights are moved side by side in memory, and checked to be there at each use, so
that moving the model or adding an adapter only costs the fusion or another move.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffpace.engine.collectives import Axis
from diffpace.engine.generation import Call
from diffpace.engine.instances import extend
from diffpace.engine.parts import Denoiser
from diffpace.families.description import Modulation
from diffpace.families.linear import LinearShare, is_plain
from diffpace.families.paths import find

_CONDITION = "diffpace_condition"
_GROUP_BYTES = 1 << 28
"""Moving a group's weights holds them twice for a moment."""


def fused(layers: Sequence[Any]) -> tuple[Tensor, Tensor | None] | None:
    if not all(map(is_plain, layers)):
        return None
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers if layer.bias is not None]
    if len(biases) not in (0, len(layers)) or len({(each.dtype, each.device, each.shape[1]) for each in weights}) > 1:
        return None
    return _side_by_side(weights), _side_by_side(biases) if biases else None


def _side_by_side(parameters: list[Tensor]) -> Tensor:
    first, end = parameters[0], parameters[0].storage_offset()
    for each in parameters:
        if (
            each.untyped_storage() is not first.untyped_storage()
            or each.storage_offset() != end
            or not each.is_contiguous()
        ):
            return _move_together(parameters)
        end += each.numel()
    return first.as_strided((sum(each.shape[0] for each in parameters), *first.shape[1:]), first.stride())


def _move_together(parameters: list[Tensor]) -> Tensor:
    with torch.inference_mode(parameters[0].is_inference()), torch.no_grad():
        joined = torch.cat(parameters)
        for each, place in zip(parameters, joined.split([len(each) for each in parameters]), strict=True):
            each.data = place
    if joined.is_cuda and joined.ndim > 1:  # the allocator would keep the old blocks, which fit nothing that follows
        torch.cuda.empty_cache()
    return joined


class _Modulating(LinearShare):
    """The first of a group to be called computes the outputs of all."""

    group: "_Group"

    def forward(self, input: Tensor) -> Tensor:
        output = None if torch.compiler.is_compiling() else self.group.output(self, input)
        return super().forward(input) if output is None else output


class _Group:
    def __init__(self, layers: list[Any], axis: Axis, current_call: Callable[[], Call | None]) -> None:
        self._layers, self._axis, self._current_call = layers, axis, current_call

    def output(self, layer: nn.Module, input: Tensor) -> Tensor | None:
        call = self._current_call()
        if call is None or not call.fuses or call.condition is None:
            return None
        condition, shape, outputs = call.scratch.get(self, (None, None, {}))
        if condition is not call.condition:
            condition, shape, outputs = call.scratch[self] = call.condition, input.shape, self._products(input)
        return outputs.pop(layer, None) if input.shape == shape else None

    def _products(self, input: Tensor) -> dict[nn.Module, Tensor]:
        if (joined := fused(self._layers)) is None:
            return {}
        by_rank = self._axis.stack(F.linear(input, *joined)).movedim(0, -2)  # [batch, rank, outputs]
        pieces = by_rank.split([layer.out_features for layer in self._layers], dim=-1)
        return {layer: piece.flatten(-2) for layer, piece in zip(self._layers, pieces, strict=True)}


def fuse_modulation(model: Denoiser, axis: Axis, breaks: set[int], current_call: Callable[[], Call | None]) -> None:
    """Groups neighbouring blocks' layers, which under tensor parallelism then share one gather too.

    No group runs on past the start of a block in `breaks`, since what follows may be skipped, or past an empty one.
    """
    assert model.family is not None
    patterns = [kind.module for kind in model.family.weights if isinstance(kind, Modulation)]
    described = {layer for pattern in patterns for layer in find(model.module, pattern).values()}
    groups: list[list[Any]] = [[]]
    layer: Any
    for index, (block, kind) in enumerate(model.blocks().values()):
        groups += [[]] if index in breaks or next(block.children(), None) is None else []
        if kind.condition is None:
            continue
        vars(block)[_CONDITION] = kind.condition, current_call
        extend(block, _noting_condition)
        for layer in block.modules():
            if layer in described and is_plain(layer) and _is_even(layer, axis):
                groups += [[]] if sum(each.weight.nbytes for each in (*groups[-1], layer)) > _GROUP_BYTES else []
                groups[-1].append(layer)
    for layers in groups:
        group = _Group(layers, axis, current_call)
        for layer in layers if len(layers) > 1 else ():
            layer.__class__, layer.group = _Modulating, group


def _noting_condition(cls: Any) -> dict[str, Any]:
    @wraps(cls.forward)
    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """After the block's hooks, which may give it a condition of its own."""
        name, current_call = vars(block)[_CONDITION]
        if (call := current_call()) is not None:
            call.condition = kwargs.get(name)
        return cls.forward(block, *args, **kwargs)

    return {"forward": forward}


def _is_even(layer: Any, axis: Axis) -> bool:
    return axis.size == 1 or layer.whole_outputs % axis.size == 0
