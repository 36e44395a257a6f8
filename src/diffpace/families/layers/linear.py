"""The linear seam: one linear layer whose parallel style, quantization and LoRA are separate parts.

The functions below multiply by a part of a layer's weight, which lets a block put work between the start and the end
of an exchange.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffpace.private.torch import addmm_activation
from diffpace.utils.patching import has_hooks, is_untouched


class ParallelStyle:
    """How a layer's output follows from the matmul with this rank's shard of the weight. Here they are the same."""

    communicates = False
    """Whether `combine` needs the other ranks' outputs."""
    gathers_evenly = True
    """False if the ranks' outputs are all-gathered and differ in width, so that layers cannot share an all-gather."""

    def scale_operand(self, operand: Any) -> Any:
        """Scale the input, or the bias or None, before the matmul."""
        return operand

    def combine(self, local: Tensor) -> Tensor:
        return local


class Quantization(Protocol):
    def multiply(self, layer: "Linear", input: Tensor, bias: Tensor | None) -> Tensor:
        """`F.linear` with the weight, or with this rank's shard of it."""


class Linear(nn.Linear):
    """What a layer becomes once its weight is sharded or quantized, or it may be given a LoRA."""

    parallel: ParallelStyle | None = None
    shard: tuple[int, list[range]] | None = None
    """The dimension of the weight, and the spans of it, that this rank has."""
    lora: tuple[Tensor, Tensor] | None = None
    """A and B of all the active adapters, with their scales, sharded as the weight is."""
    quantization: Quantization | None = None
    codes: Tensor
    scales: Tensor
    """Under quantization these two hold the weight. `weight` is then empty, and only tells the dtype and device."""
    delta_down: Tensor
    delta_up: Tensor
    """A and B of the LoRAs that are fused into a quantized weight, if any are."""

    @classmethod
    def adopt(cls, layer: Any) -> "Linear":
        """Turn an `nn.Linear` into one of these in place, which keeps its hooks."""
        layer.__class__ = cls
        return layer

    def forward(self, input: Tensor) -> Tensor:
        style = style_of(self)
        input, bias = style.scale_operand(input), style.scale_operand(self.bias)
        if self.quantization is None:
            output = F.linear(input, self.weight, bias)
        else:
            output = self.quantization.multiply(self, input, bias)
        if self.lora is not None:  # before the ranks' outputs are combined, so it needs no exchange of its own
            output = output + F.linear(F.linear(input, self.lora[0]), self.lora[1])
        return style.combine(output)


_REPLICATED = ParallelStyle()


def style_of(layer: nn.Module) -> ParallelStyle:
    return layer.parallel if isinstance(layer, Linear) and layer.parallel is not None else _REPLICATED


def matmul_dtype(operand: Tensor) -> torch.dtype:
    """The dtype in which a matmul takes an operand: its own, or autocast's."""
    device = "cuda" if operand.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else operand.dtype


def is_plain(layer: Any) -> bool:
    """Whether the layer is just its weight: no adapter, quantization or hook that a matmul by hand would miss."""
    is_dense = type(layer) is nn.Linear or (type(layer) is Linear and layer.quantization is None and layer.lora is None)
    return is_dense and type(layer.weight) in (nn.Parameter, Tensor) and not has_hooks(layer)


def can_fuse_gelu(layer: Any, tokens: Tensor) -> bool:
    """Whether `linear_then_gelu` may stand in for the layer and a GELU. It needs 16-bit inference on a GPU."""
    if not tokens.is_cuda or tokens.element_size() != 2 or torch.is_grad_enabled() or torch.is_autocast_enabled("cuda"):
        return False
    if not is_plain(layer) or not is_untouched(layer) or style_of(layer).communicates or layer.bias is None:
        return False
    return tokens.numel() > 0 and layer.weight.numel() > 0  # a rank may have no token, or no channel


def linear_then_gelu(layer: Any, tokens: Tensor) -> Tensor:
    """The layer and GELU's tanh approximation in one kernel: cuBLAS applies it as it writes the product."""
    rows = addmm_activation(layer.bias, tokens.reshape(-1, tokens.shape[-1]), layer.weight.T, use_gelu=True)
    return rows.view(*tokens.shape[:-1], rows.shape[-1])


def outputs_on_demand(layer: nn.Linear, tokens: Tensor) -> Callable[[slice], Tensor]:
    """A function that gives any range of the layer's outputs, computing it only then where the layer is plain."""
    if not is_plain(layer):
        whole = layer(tokens)
        return lambda span: whole[..., span]
    return lambda span: F.linear(tokens, layer.weight[span], None if layer.bias is None else layer.bias[span])


def project_joined(layer: nn.Linear, late: Callable[[], Tensor], ready: Tensor) -> Tensor:
    """``layer(cat([late(), ready], -1))``, with the matmul of `ready` done before `late` is waited for."""
    if not is_plain(layer):
        return layer(torch.cat([late(), ready], dim=-1))
    style, width = style_of(layer), layer.weight.shape[1] - ready.shape[-1]
    total = F.linear(style.scale_operand(ready.flatten(0, 1)), layer.weight[:, width:], style.scale_operand(layer.bias))
    # Out of place under autocast, which casts the operands of no in-place operation.
    accumulate = total.addmm if torch.is_autocast_enabled("cuda" if total.is_cuda else "cpu") else total.addmm_
    total = accumulate(style.scale_operand(late().flatten(0, 1)), layer.weight[:, :width].T)
    return style.combine(total.unflatten(0, ready.shape[:2]))
