"""Matmuls in 8 bits (W8A8). The weight has a scale for each output channel, and the input one for each token.

A GPU multiplies with `torch._scaled_mm` (fp8) or `torch._int_mm` (int8), and a CPU with oneDNN (int8).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from diffpace.families.layers.elementwise import cache_blocks
from diffpace.families.layers.linear import matmul_dtype
from diffpace.private.torch import (
    cpu_has_vnni,
    int_mm,
    onednn_int8_linear,
    onednn_prepack,
    row_scaled_mm_keeps_its_stream,
    scaled_mm,
    writes_to,
)

BYTE_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
_LARGEST_CODE = {"fp8": 448, "int8": 127}
_LARGEST_CPU_CODE = 127 if cpu_has_vnni() else 63
"""Without VNNI, oneDNN adds pairs of products in 16 bits. Those saturate unless the input has only 7."""
_ALIGNMENT = 16
"""The GPU kernels take only channels in multiples of this, and `torch._int_mm` only more tokens than this."""
_QUANTIZED, _PREPACKED = "diffpace_quantized", "diffpace_prepacked"
_ADA = (8, 9)
_sharing: ContextVar[object] = ContextVar("sharing", default=None)


def scaled_linear(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, format: str) -> Tensor:
    """`F.linear` for a weight of `codes` [out, in], as bytes, and fp32 `scales` [out, 1]."""
    dtype = matmul_dtype(input)
    if input.numel() == 0 or codes.numel() == 0:  # a rank may have no token, or no head
        return F.linear(input, input.new_empty(codes.shape), bias)
    tokens, token_scales = _quantized_once(input, format)
    if tokens.dtype == torch.uint8:
        multiply = _onednn_op if torch.compiler.is_compiling() else _onednn
        output = _scaled(multiply(tokens, codes, scales), token_scales, bias)
    else:
        output = _on_tensor_cores(tokens, token_scales, codes.view(tokens.dtype), scales, bias, dtype)
    return output.to(dtype).view(*input.shape[:-1], len(codes))


def forget_prepacked(memory: Tensor) -> None:
    """Drop oneDNN's copy of the weights in some memory. Call it when other weights are copied there."""
    vars(memory.untyped_storage()).pop(_PREPACKED, None)


@contextmanager
def sharing_codes() -> Iterator[None]:
    """Within it, layers that read the same tensor, as q, k and v do, quantize it once.

    Keep it to one call of a block: a CUDA graph's replay gives the same tensor new values, and counts no write.
    """
    token = _sharing.set(object())
    try:
        yield
    finally:
        _sharing.reset(token)


def _quantized_once(input: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """`_quantized`, memoized under `sharing_codes`. The codes are kept on the input, and so are freed with it."""
    if torch.compiler.is_compiling() or (scope := _sharing.get()) is None or (writes := writes_to(input)) is None:
        return _quantized(input, format)
    key, known = (format, writes, scope), vars(input).get(_QUANTIZED)
    if known is None or known[0] != key:
        known = vars(input)[_QUANTIZED] = key, _quantized(input, format)
    return known[1]


def _quantized(input: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The codes as [tokens, channels], and their fp32 scales as [tokens, 1]."""
    tokens = input.flatten(0, -2) if input.ndim > 1 else input[None]
    if len(blocks := cache_blocks(tokens)) == 1:
        return _quantized_rows(tokens, format)
    codes, scales = zip(*(_quantized_rows(block, format) for block in blocks), strict=True)
    return torch.cat(codes), torch.cat(scales)


def _quantized_rows(tokens: Tensor, format: str) -> tuple[Tensor, Tensor]:
    for_onednn = format == "int8" and tokens.device.type == "cpu"
    largest = _LARGEST_CPU_CODE if for_onednn else _LARGEST_CODE[format]
    scales = tokens.abs().amax(-1, keepdim=True).float().clamp_(min=1e-20).div_(largest)
    scaled = tokens / scales
    if for_onednn:  # it takes unsigned codes around a zero point. The cast rounds down
        return scaled.add_(largest + 1.5).to(torch.uint8, memory_format=torch.contiguous_format), scales
    scaled = scaled.round_() if format == "int8" else scaled.clamp_(-largest, largest)
    return scaled.to(BYTE_TYPES[format], memory_format=torch.contiguous_format), scales


def _on_tensor_cores(
    tokens: Tensor, token_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    is_int8, (outputs, inputs) = tokens.dtype == torch.int8, weight.shape
    if outputs % _ALIGNMENT or inputs % _ALIGNMENT or (is_int8 and tokens.shape[0] <= _ALIGNMENT):
        product = F.linear((tokens.float() * token_scales).to(dtype), (weight.float() * scales).to(dtype))
        return product if bias is None else product + bias
    if is_int8:
        return _scaled(int_mm(tokens, weight.T) * scales.T, token_scales, bias)
    if _takes_row_scales(tokens, dtype):
        bias = None if bias is None else bias.to(dtype)
        # Fast accumulation errs by a tenth of what rounding to fp8 does, and saves a fifth of the time on an H100.
        return scaled_mm(tokens, weight.T, token_scales, scales.view(1, -1), bias, out_dtype=dtype, use_fast_accum=True)
    one = scales.new_ones(())
    return _scaled(scaled_mm(tokens, weight.T, one, one, out_dtype=torch.float32).mul_(scales.T), token_scales, bias)


def _takes_row_scales(tokens: Tensor, dtype: torch.dtype) -> bool:
    """Only in bf16 on a GPU does every version of the kernel take a scale for each row."""
    if dtype != torch.bfloat16 or tokens.is_cpu:
        return False
    return (
        row_scaled_mm_keeps_its_stream or not tokens.is_cuda or torch.cuda.get_device_capability(tokens.device) != _ADA
    )


def _scaled(product: Tensor, token_scales: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return product.mul_(token_scales)
    return torch.addcmul(bias, product, token_scales, out=None if torch.compiler.is_compiling() else product)


def _onednn(tokens: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """oneDNN wants the weight in a layout of its own, which is made once and kept with the codes' memory."""
    prepacked = vars(codes.untyped_storage()).setdefault(_PREPACKED, {})
    place, writes = (codes.storage_offset(), codes.shape), writes_to(codes)
    if place not in prepacked or prepacked[place][0] != writes:
        prepacked[place] = writes, onednn_prepack(codes.view(torch.int8)), torch.zeros(len(codes), dtype=torch.int32)
    _, weight, zero_points = prepacked[place]
    return onednn_int8_linear(tokens.contiguous(), _LARGEST_CPU_CODE + 1, weight, scales.flatten(), zero_points)


_onednn_op = torch.library.custom_op("diffpace::onednn_int8_linear", _onednn, mutates_args=())


@_onednn_op.register_fake
def _fake_onednn(tokens: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return scales.new_empty(tokens.shape[0], codes.shape[0])
