"""Meta init: building modules on the meta device, and then materializing only this rank's shard of each weight."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from diffpace.errors import InputError
from diffpace.families.layers.quantization import QuantizedWeight, quantization_of, quantize
from diffpace.plan import Format
from diffpace.private import diffusers as private_diffusers
from diffpace.private import transformers as private_transformers
from diffpace.recipe import Dtype
from diffpace.techniques.offload.host_memory import release_pages, return_freed_memory
from diffpace.techniques.offload.technique import Offload
from diffpace.techniques.parallel.sharded_layers import own_shard

DTYPES: dict[Dtype, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU = torch.device("cpu")
_LARGE = 1 << 20
"""From this many values, a random weight is made on the device. The host draws a smaller one in a few milliseconds."""
_TENSORS_A_TRIM = 16
"""Fusing or quantizing a weight leaves holes between the shards in the heap, which add up to the whole model."""

Source = Callable[[str], Tensor | None]
"""The whole value of a parameter or buffer, by name, if the source has one.

A checkpoint's also has `mapped`, which gives the same values as a tensor that offloading can stream from the file.
"""


@contextmanager
def meta_init(dtype: torch.dtype) -> Iterator[None]:
    """Build modules as `from_pretrained` does, but with their parameters on the meta device."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with init_empty_weights(include_buffers=False):
            yield
    finally:
        torch.set_default_dtype(default)


def tie_and_cast(module: Any, dtype: torch.dtype) -> None:
    """Tie the weights of a module on the meta device, and give each the dtype that `from_pretrained` would."""
    if isinstance(module, PreTrainedModel):
        module.tie_weights()
        in_fp32 = private_transformers.modules_kept_in_fp32(module, dtype)
    else:
        in_fp32 = private_diffusers.modules_kept_in_fp32(module)
    for name, tensor in module.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if set(in_fp32) & set(name.split(".")) else dtype)
    module.eval()


def materialize(module: nn.Module, source: Source, device: torch.device, offload: Offload | None = None) -> None:
    """Load one weight at a time, so that the peak is this rank's shards and one whole tensor."""
    if isinstance(source, RandomWeights):
        source = replace(source, device=device)
    loaded: dict[Tensor, Tensor] = {}  # by the meta tensor, which tied weights share
    tensors = module.state_dict(keep_vars=True)
    offloaded = offload.weights() if offload else set()

    def off_the_device(value: Tensor) -> nn.Parameter:
        assert offload is not None
        return nn.Parameter(offload.files.keep(value) if device.type == "cpu" else value.cpu(), requires_grad=False)

    for count, (name, meta_tensor) in enumerate(tensors.items(), 1):
        if count % _TENSORS_A_TRIM == 0:
            return_freed_memory()
        path, _, leaf = name.rpartition(".")
        layer = module.get_submodule(path)
        try:
            if leaf != "bias" and (quantization := quantization_of(layer)):
                if leaf == "weight":
                    _load_quantized(layer, quantization, path, source, device)
                value = getattr(layer, leaf)
                loaded[meta_tensor] = off_the_device(value.data) if meta_tensor in offloaded else value
            elif meta_tensor in offloaded and (whole := getattr(source, "mapped", source)(name)) is not None:
                shard = own_shard(layer, leaf, whole)
                is_as_stored = shard is whole and whole.dtype == meta_tensor.dtype
                loaded[meta_tensor] = off_the_device(whole if is_as_stored else _place(shard, meta_tensor, _CPU))
                release_pages(whole)
            elif meta_tensor not in loaded and (whole := source(name)) is not None:
                value = _place(own_shard(layer, leaf, whole), meta_tensor, device)
                is_weight = isinstance(meta_tensor, nn.Parameter)
                loaded[meta_tensor] = nn.Parameter(value, requires_grad=False) if is_weight else value
        except ValueError as error:
            raise InputError(f"The checkpoint's {name} does not fit {type(module).__name__}: {error}.") from error
    module.load_state_dict({name: loaded.get(tensor, tensor) for name, tensor in tensors.items()}, assign=True)


def _load_quantized(layer: Any, quantization: QuantizedWeight, path: str, source: Source, device: torch.device) -> None:
    codes, scales, rows, columns = source(f"{path}.codes"), source(f"{path}.scales"), *quantization.whole_shape
    if codes is None or scales is None:
        weight = source(f"{path}.weight")
        assert weight is not None
        if weight.shape != quantization.whole_shape:
            raise ValueError(
                f"it has the shape {tuple(weight.shape)}, where the model's config gives {(rows, columns)}"
            )
        codes, scales = quantize(weight.to(device, layer.weight.dtype), cast(Format, quantization.format))
    elif quantization.format == "nf4" and codes.numel() != -(-rows * columns // 2):
        raise ValueError(f"it has {2 * codes.numel()} weights, where the model's config gives {rows * columns}")
    quantization.store(layer, codes.to(device), scales.to(device))
    layer.weight = nn.Parameter(torch.empty_like(layer.weight, device=device), requires_grad=False)


def _place(part: Tensor, like: Tensor, device: torch.device) -> Tensor:
    if not isinstance(like, DTensor):
        part = part.to(like.dtype) if part.is_cuda else part  # a copy to the host would leave the cast to the CPU
        return torch.empty(part.shape, dtype=like.dtype, device=device).copy_(part)
    rows = -(-len(part) // like.device_mesh.size())  # FSDP cuts as torch.chunk does
    start = like.device_mesh.get_local_rank() * rows
    local = _place(part[start : start + rows], like.to_local(), device)
    return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def random_source(module: nn.Module, salt: str) -> Source:
    """Seeded random weights for a module. Call it before the module is sharded."""
    shapes = {name: weight.shape for name, weight in module.named_parameters()}
    embeddings = (f"{path}.weight" for path, child in module.named_modules() if isinstance(child, nn.Embedding))
    return RandomWeights(salt, shapes, frozenset(embeddings))


@dataclass(frozen=True)
class RandomWeights:
    """The source for `random:` models, whose weights keep activations near unit size.

    A weight depends only on its name, so every rank, plan and device gets the same.
    """

    salt: str
    shapes: dict[str, torch.Size]
    embeddings: frozenset[str]
    device: torch.device | None = None

    def __call__(self, name: str) -> Tensor | None:
        if (shape := self.shapes.get(name)) is None:
            return None
        values = uniform(shape, zlib.crc32(f"{self.salt}.{name}".encode()), self.device)
        if name in self.embeddings:
            return values.mul_(2)
        if (inputs := math.prod(shape[1:])) == 1:  # a bias, or a norm's gain
            return values.mul_(0.2).add_(0 if name.endswith("bias") else 1)
        # T5 leaves the scaling of attention scores to its query weights.
        return values.mul_(math.sqrt(12 / inputs) / (8 if name.endswith("SelfAttention.q.weight") else 1))


def uniform(shape: torch.Size, seed: int, device: torch.device | None) -> Tensor:
    """fp32 values from -0.5 to 0.5, with the same bits on every device.

    torch's own generators would not do: they differ between a CPU and a GPU, and between GPUs of different sizes. So a
    large weight is a multiplicative hash: the product, modulo 2^32, of a random odd number for its row and one for its
    column.
    """
    generator = np.random.Generator(np.random.SFC64(seed))
    if shape.numel() < _LARGE:
        return torch.from_numpy(generator.random(tuple(shape), dtype=np.float32)).sub_(0.5)
    rows, columns = (
        torch.from_numpy(generator.integers(-(2**31), 2**31, count, dtype=np.int32) | 1).to(device)
        for count in (shape[0], shape[1:].numel())
    )
    return (rows[:, None] * columns).float().mul_(2**-32).view(shape)
