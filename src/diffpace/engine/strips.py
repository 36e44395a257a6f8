"""Displaced patches for a UNet: each rank has a horizontal strip of every feature map.

A convolution borrows rows (halos) from its neighbours, and a group norm borrows their statistics, both a step old.
Strips are cut at multiples of the deepest level's stride, so that every downsampling halves them alike.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffpace.engine import opaque
from diffpace.engine.collectives import Axis
from diffpace.engine.displaced import Displaced, swap
from diffpace.engine.generation import Call
from diffpace.engine.instances import extend, map_leaves, positional_names
from diffpace.engine.norms import group_moments, normalised, variance_of, weighted_mean
from diffpace.engine.parts import Denoiser
from diffpace.engine.shares import shares, take
from diffpace.engine.tokens import Shards
from diffpace.errors import PlanError
from diffpace.families.description import Strips
from diffpace.families.paths import find
from diffpace.plan import Plan

_OWNER = "diffpace_strips"


def _striped_layers(model: nn.Module, description: Strips) -> dict[str, Any]:
    """The layers that work on strips and look beyond a row."""
    whole = {layer for pattern in description.cut for each in find(model, pattern).values() for layer in each.modules()}
    return {
        path: layer
        for path, layer in model.named_modules()
        if layer not in whole
        and (isinstance(layer, nn.GroupNorm) or (isinstance(layer, nn.Conv2d) and layer.kernel_size[0] > 1))
    }


def why_no_strips(model: nn.Module, description: Strips) -> str | None:
    if reason := description.why_not(model):
        return reason
    for path, layer in _striped_layers(model, description).items():
        if "forward" in vars(layer) and _OWNER not in vars(layer):
            return f"{path} is offloaded or wrapped"
        if isinstance(layer, nn.Conv2d) and layer.padding_mode != "zeros":
            return f"{path} has {layer.padding_mode} padding"
    return None


class DisplacedStrips(Displaced):
    def __init__(
        self, plan: Plan, model: Denoiser, axis: Axis, shards: Shards, in_pipeline: Callable[[], bool]
    ) -> None:
        super().__init__(plan, axis, shards)
        assert model.family is not None and model.family.strips is not None
        self._model, self._description, self._in_pipeline = model, model.family.strips, in_pipeline
        self._levels = 1 + len(find(model.module, self._description.downsamplers))
        self.rows: dict[int, list[int]] = {}
        """Each rank's rows at each level, by the level's number of columns. Empty outside a call."""
        self._hooks: list[Any] = []

    def __call__(self, call: Call, forward: Callable[[], Any]) -> Any:
        assert call.history is not None
        if call.history.state is None:
            self._adopt()
        opaque.stand_for("strips", self)
        try:
            return super().__call__(call, forward)
        finally:
            self.rows = {}

    def tokens_by_rank(self, streams: tuple[str, ...], own: int) -> list[int]:
        for columns, rows in self.rows.items():
            if rows[self._axis.index] * columns == own:
                return [count * columns for count in rows]
        raise PlanError(f"{self._model.title} made a feature map of {own} pixels, which is no level's strip.")

    def _adopt(self) -> None:
        """At the start of each generation, since a LoRA brings convolutions of its own and wraps the others."""
        model, description = self._model.module, self._description
        if reason := why_no_strips(model, description):
            raise PlanError(f"patch cannot cut {self._model.title} into strips: {reason}. Use cfg or dp.")
        layer: Any
        for layer in _striped_layers(model, description).values():
            if _OWNER not in vars(layer):
                vars(layer)[_OWNER] = self
                extend(layer, _striped)
        while self._hooks:
            self._hooks.pop().remove()
        names = positional_names(type(model).forward)
        self._hooks.append(model.register_forward_pre_hook(partial(self._begin, names), with_kwargs=True))
        for patterns, hook in ((description.cut, self._cut), (description.gather, self._gather)):
            for module in (module for pattern in patterns for module in find(model, pattern).values()):
                self._hooks.append(module.register_forward_hook(lambda _module, _args, output, hook=hook: hook(output)))

    def _begin(
        self, names: list[str], _: nn.Module, args: tuple[Any, ...], kwargs: Any
    ) -> tuple[tuple[()], Any] | None:
        if self._shards.call is None:
            return None
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if arguments.get("attention_mask") is not None:
            raise PlanError(f"Under patch, {self._model.title} takes no attention_mask. Use ulysses.")
        height, width = arguments[names[0]].shape[-2:]
        stride, ranks = 2 ** (self._levels - 1), self._axis.size
        if height < stride * ranks or width < stride:
            raise PlanError(
                f"patch={ranks} needs a latent of at least {stride * ranks} rows and {stride} columns on "
                f"{self._model.title}, not {height} and {width}. Ask for a larger image, or lower patch."
            )
        rows = [len(share) * stride for share in shares(height // stride, ranks)]
        rows[-1] += height % stride
        self.rows = {-(-width >> level): [-(-count >> level) for count in rows] for level in range(self._levels)}
        for name in self._description.residuals:
            arguments[name] = map_leaves(lambda _, leaf: self._cut(leaf), arguments.get(name))
        return (), arguments

    def _cut(self, whole: Any) -> Any:
        """Lets pass what is a strip already, or has one value for all pixels."""
        if not self.rows or not isinstance(whole, Tensor) or whole.shape[-2:] == (1, 1):
            return whole
        rows, index = self.rows.get(whole.shape[-1], [0] * self._axis.size), self._axis.index
        if whole.shape[-2] == rows[index]:
            return whole
        if whole.shape[-2] != sum(rows):
            raise PlanError(f"A feature map of the shape {tuple(whole.shape)} fits no level of {self._model.title}.")
        return take(whole, -2, [range(sum(rows[:index]), sum(rows[: index + 1]))])

    def _gather(self, strip: Tensor) -> Tensor:
        """A ControlNet's residuals go to a UNet with the same strips, so in a pipeline they stay as they are."""
        pools = getattr(self._model.module.config, "global_pool_conditions", False)
        if not self.rows or (self._model.is_controlnet and self._in_pipeline() and not pools):
            return strip
        return self._axis.concatenate(strip, -2, self.rows[strip.shape[-1]])

    def swap(self, tensor: Tensor, copy: bool = False) -> Tensor:
        if torch.compiler.is_compiling():  # compiled code may write over what it is given, and over what it gave
            return opaque.start("strips", "swap", [tensor], (True,), (self._axis.size, *tensor.shape))()
        assert self._shards.call is not None
        return swap(self._shards.call, tensor.clone()).clone() if copy else swap(self._shards.call, tensor)

    def with_halos(self, strip: Tensor, above: int, below: int, padding: int) -> Tensor:
        """The strip between its neighbours' rows, or `padding` rows of zeros at the image's edge.

        With no padding, the model has put `below` rows of zeros under the strip itself, as some downsamplers do.
        """
        index, last = self._axis.index, self._axis.size - 1
        own = strip if padding else strip[..., :-below, :]
        edges = self.swap(torch.cat([own[..., :below, :], own[..., own.shape[-2] - above :, :]], -2))
        zeros = strip.new_zeros(*strip.shape[:2], padding, strip.shape[-1])
        top = edges[index - 1, ..., below:, :] if index > 0 else zeros
        return torch.cat([top, *((own, edges[index + 1, ..., :below, :]) if index < last else (strip, zeros))], -2)

    def moments(self, own: Tensor, pixels: int) -> Tensor:
        """Last step's mean and mean square over the whole map, moved as far as this strip's have moved since."""
        previous = self.swap(own)
        return weighted_mean(previous, self.tokens_by_rank((), pixels)) + own - previous[self._axis.index]


def _convolve(conv: Any, strip: Tensor) -> Tensor:
    above, beside = conv.padding
    padded = getattr(conv, _OWNER).with_halos(strip, above, conv.kernel_size[0] - conv.stride[0] - above, above)
    return F.conv2d(padded, conv.weight, conv.bias, conv.stride, (0, beside), conv.dilation, conv.groups)


def _group_norm(norm: Any, strip: Tensor) -> Tensor:
    own = group_moments(norm, strip)
    whole = getattr(norm, _OWNER).moments(own, strip[0, 0].numel())
    variance = variance_of(whole)
    return normalised(norm, strip, torch.where(variance < 0, variance_of(own), variance), whole[0])


def _striped(cls: Any) -> dict[str, Any]:
    on_strip = _group_norm if issubclass(cls, nn.GroupNorm) else _convolve

    def forward(layer: nn.Module, input: Tensor) -> Tensor:
        owner = getattr(layer, _OWNER, None)  # peft makes an adapter's layers from the class of the one it adapts
        return on_strip(layer, input) if owner and owner.rows else cls.forward(layer, input)

    return {"forward": forward}
