"""Exact decoding in horizontal strips, one a rank.

Rows are the last dimension but one, for images and videos alike. A 3x3 convolution borrows a row from each
neighbour, a group norm shares its statistics, and attention, at the lowest resolution, gathers all rows.
"""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from torch import Tensor, nn

from diffpace.engine.collectives import Axis
from diffpace.engine.instances import override
from diffpace.engine.norms import group_moments, normalised, variance_of, weighted_mean
from diffpace.engine.shares import shares, take
from diffpace.families.decoders import describe_decoder
from diffpace.families.paths import find

ROWS = -2


def why_not_split(vae: nn.Module | None) -> str | None:
    if vae is None:
        return "The pipeline has no VAE."
    if describe_decoder(vae) is None:
        return f"{type(vae).__name__} is not a VAE that diffpace can divide."
    if any(isinstance(module, nn.GroupNorm) and "forward" in vars(module) for module in vae.modules()):
        return "The VAE's norms are offloaded or wrapped, so they cannot share their statistics."
    return None


def split_decoder(vae: Any, axis: Axis, all_ranks_are_here: Callable[[], bool]) -> None:
    description = describe_decoder(vae)
    assert description is not None
    strips = _Strips(axis, all_ranks_are_here)
    vae.decoder.register_forward_pre_hook(strips.begin)
    vae.decoder.register_forward_hook(strips.end, always_call=True)
    for attention in find(vae.decoder, description.attention).values():
        attention.register_forward_pre_hook(strips.before_attention, with_kwargs=True)
        attention.register_forward_hook(lambda *hooked: None if strips.is_divided else strips.resume(*hooked))
    for module in vae.decoder.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d) and module.kernel_size[ROWS] == 3:
            module.register_forward_pre_hook(strips.add_halos)
            module.register_forward_hook(strips.drop_halos)
        elif isinstance(module, nn.GroupNorm):
            override(module, forward=lambda norm, strip: strips.group_norm(norm, strip))


class _Strips:
    def __init__(self, axis: Axis, all_ranks_are_here: Callable[[], bool]) -> None:
        self._axis = axis
        self._all_ranks_are_here = all_ranks_are_here
        self._latent_rows: list[range] = []  # each rank's; empty while the decoder runs whole
        self.is_divided = False
        self._above, self._below = axis.index > 0, axis.index < axis.size - 1

    def begin(self, decoder: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        rows = args[0].shape[ROWS]
        wraps_round = any(
            vars(module).get("padding_mode") == "circular" for module in decoder.modules()
        )  # for textures
        splits = self._all_ranks_are_here() and rows >= self._axis.size and not wraps_round
        self._latent_rows = shares(rows, self._axis.size) if splits else []
        return self.resume(decoder, (), args[0]), *args[1:]

    def end(self, _: nn.Module, _args: Any, strip: Tensor | None) -> Tensor | None:
        whole = None if strip is None else self.suspend(_, (strip,))[0]  # None after an error
        self._latent_rows, self.is_divided = [], False
        return whole

    def suspend(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.is_divided:
            return args
        self.is_divided = False
        return self._whole(args[0]), *args[1:]

    def resume(self, _: nn.Module, _args: Any, whole: Tensor) -> Tensor:
        if not self._latent_rows:
            return whole
        self.is_divided = True
        own, scale = self._latent_rows[self._axis.index], whole.shape[ROWS] // self._latent_rows[-1].stop
        return take(whole, ROWS, [range(own.start * scale, own.stop * scale)])

    def before_attention(self, attn: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[tuple[Any, ...], Any]:
        """diffusers' plain attention can take this strip's queries with all strips' keys. Any other runs whole."""
        if not self.is_divided or type(getattr(attn, "processor", None)) is not AttnProcessor2_0 or attn.spatial_norm:
            return self.suspend(attn, args), kwargs
        normed = args[0] if attn.group_norm is None else attn.group_norm(args[0])
        return args, kwargs | {"encoder_hidden_states": self._whole(normed).flatten(2).transpose(1, 2)}

    def _whole(self, strip: Tensor) -> Tensor:
        scale = strip.shape[ROWS] // len(self._latent_rows[self._axis.index])
        return self._axis.concatenate(strip, ROWS, [len(rows) * scale for rows in self._latent_rows])

    def add_halos(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A causal video convolution has a second input, the frames before, which needs halos as well."""
        return tuple(self._with_halos(arg) if self.is_divided and isinstance(arg, Tensor) else arg for arg in args)

    def _with_halos(self, strip: Tensor) -> Tensor:
        edges = self._axis.stack(torch.stack([strip[..., :1, :], strip[..., -1:, :]]))  # [rank, top or bottom, ...]
        above = [edges[self._axis.index - 1, 1]] if self._above else []
        below = [edges[self._axis.index + 1, 0]] if self._below else []
        return torch.cat([*above, strip, *below], ROWS)

    def drop_halos(self, _: nn.Module, _args: Any, output: Tensor) -> Tensor:
        """The convolution padded the halos with zeros, so their own output rows are wrong."""
        return take(output, ROWS, [range(self._above, output.shape[ROWS] - self._below)]) if self.is_divided else output

    def group_norm(self, norm: nn.GroupNorm, strip: Tensor) -> Tensor:
        if not self.is_divided:
            return nn.GroupNorm.forward(norm, strip)
        moments = weighted_mean(self._axis.stack(group_moments(norm, strip)), [len(each) for each in self._latent_rows])
        return normalised(norm, strip, variance_of(moments), moments[0])
