"""Elementwise work in fewer passes over memory: adaptive layer norm (AdaLN), gated residuals and GELU.

`modulated` and `gated` are one kernel each, where stock code takes three and two.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffpace.utils.patching import has_hooks

_BYTES_FOR_EACH_THREAD = 1 << 19


def modulated(norm: Any, stream: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """``norm(stream) * (1 + scale) + shift``, with a shift and scale for each sample, or for each token."""
    is_one_vector = scale.numel() == scale.shape[-1]
    if is_one_vector and stream.dtype == scale.dtype and _is_bare_layer_norm(norm):  # its kernel can scale and shift
        return F.layer_norm(stream, norm.normalized_shape, 1 + scale.flatten(), shift.flatten(), norm.eps)
    return torch.addcmul(_by_token(shift), norm(stream), 1 + _by_token(scale))


def ada_ln_zero(norm: Any, stream: Tensor, condition: Tensor) -> tuple[Tensor, ...]:
    """What `AdaLayerNormZero` and its single kind return: the normalised stream, and the rest of the modulation."""
    shift, scale, *rest = norm.linear(norm.silu(condition)).split(stream.shape[-1], dim=1)
    return modulated(norm.norm, stream, shift, scale), *rest


def gated(stream: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    return torch.addcmul(stream, _by_token(gate), update)


def within_fp16(stream: Tensor) -> Tensor:
    return stream.clip(-65504, 65504) if stream.dtype == torch.float16 else stream


def _by_token(vector: Tensor) -> Tensor:
    return vector[:, None] if vector.ndim == 2 else vector


def _is_bare_layer_norm(norm: Any) -> bool:
    return isinstance(norm, nn.LayerNorm) and norm.weight is None and not has_hooks(norm)


def cache_blocks(matrix: Tensor) -> tuple[Tensor, ...]:
    """Split a matrix into runs of rows that fit a CPU's L2 cache. It stays whole on a GPU or under the compiler.

    A chain of elementwise operators is faster run by run: each reads what the last one left in the cache, and no large
    temporary tensor needs fresh pages.
    """
    if matrix.device.type != "cpu" or torch.compiler.is_compiling() or matrix.numel() == 0:
        return (matrix,)
    rows = _BYTES_FOR_EACH_THREAD * torch.get_num_threads() // (matrix.shape[1] * matrix.element_size())
    return matrix.split(max(rows, 1)) if rows < len(matrix) else (matrix,)


def is_faster_by_sigmoid(x: Tensor) -> bool:
    """In fp32 on a CPU, and in a GPU's compiled code, where tanh slows the kernel that GELU is fused into."""
    if x.requires_grad:
        return False
    return torch.compiler.is_compiling() if x.is_cuda else x.is_cpu and x.dtype == torch.float32


def gelu_by_sigmoid(x: Tensor) -> Tensor:
    """GELU's tanh approximation, written with a sigmoid. On a CPU that takes half of PyTorch's time."""
    if x.ndim < 2 or not x.is_contiguous() or len(blocks := cache_blocks(x.flatten(0, -2))) == 1:
        return _gelu(x.float()).to(x.dtype)
    output = torch.empty_like(x)
    for block, place in zip(blocks, cache_blocks(output.flatten(0, -2)), strict=True):
        _gelu(block, out=place)
    return output


def _gelu(x: Tensor, out: Tensor | None = None) -> Tensor:
    slope = 2 * math.sqrt(2 / math.pi)
    return torch.addcmul(x.new_full((), slope), x, x, value=0.044715 * slope, out=out).mul_(x).sigmoid_().mul_(x)
