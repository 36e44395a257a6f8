"""Column- and row-parallel linear layers: which features each rank keeps, and how the ranks' outputs are combined."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from diffpace.distributed.collectives import Axis
from diffpace.distributed.partitioning import partition, shard_sizes, take
from diffpace.errors import PlanError
from diffpace.families.description import Columns, Family, FeatureKind, Modulation, NormAcrossHeads, Rows, Weights
from diffpace.families.layers.linear import Linear, ParallelStyle, matmul_dtype
from diffpace.families.layers.quantization import quantization_of
from diffpace.families.paths import find
from diffpace.utils.patching import Function, Patches, is_wrapped

Heads = tuple[int, int]
"""The number of heads, and the channels in each."""

_SPANS = "diffpace_spans"
FP16_HEADROOM = 16
"""One rank's partial sum can overflow fp16 where the whole sum does not, since a single matmul accumulates in fp32.
So in fp16 the partial sums are computed and added this many times smaller. A power of two adds no rounding."""


def scaled_up(total: Tensor) -> Tensor:
    """The layer's output, from the sum of the ranks' partial sums."""
    return total * FP16_HEADROOM if total.dtype == torch.float16 else total


class ColumnParallel(ParallelStyle):
    """Each rank computes some of the output features, and keeps them for a row-parallel layer."""


class GatheredColumnParallel(ParallelStyle):
    """Column parallel with an all-gather of the output. It suits AdaLN's modulation: large weights, a small output."""

    communicates = True

    def __init__(self, axis: Axis, whole_features: int) -> None:
        self._axis, self._widths = axis, shard_sizes(whole_features, axis.size)
        self.gathers_evenly = whole_features % axis.size == 0

    def combine(self, local: Tensor) -> Tensor:
        return self._axis.concatenate(local, -1, self._widths)


class RowParallel(ParallelStyle):
    """Each rank has some of the input features, and the ranks' partial sums are all-reduced."""

    communicates = True

    def __init__(self, axis: Axis) -> None:
        self._axis = axis

    def scale_operand(self, operand: Any) -> Any:
        return operand / FP16_HEADROOM if operand is not None and matmul_dtype(operand) == torch.float16 else operand

    def combine(self, local: Tensor) -> Tensor:
        return scaled_up(self._axis.all_reduce(local))


def described_weights(model: nn.Module, family: Family) -> Iterator[tuple[str, Any, Weights, Heads]]:
    """Each described module's path, itself, its description, and the heads of the attention nearest to it."""
    attention = {path: attn for kind in family.attention for path, attn in find(model, kind.module).items()}
    holders = _holders(attention)
    for kind in family.weights:
        for path, module in find(model, kind.module).items():
            nearest = _nearest(holders, path)
            heads = (0, 0) if nearest is None else (nearest.heads, nearest.inner_dim // nearest.heads)
            yield path, module, kind, heads


def _holders(by_path: dict[str, Any]) -> dict[str, Any]:
    """Maps the path of every ancestor of these modules to the first of them beneath it."""
    return {holder: item for path, item in reversed(by_path.items()) for holder in _ancestry(path)}


def _nearest(holders: dict[str, Any], path: str) -> Any:
    return next((holders[holder] for holder in _ancestry(path) if holder in holders), None)


def _ancestry(path: str) -> list[str]:
    """The path itself, then its parent's, down to the model's."""
    steps = path.split(".")
    return [".".join(steps[:length]) for length in range(len(steps), -1, -1)]


def check_weights(model: nn.Module, family: Family) -> None:
    """Refuse widths that do not fit. A gated MLP described as a plain one would run, with gates on the wrong ranks."""
    widths: dict[type, dict[str, tuple[str, int]]] = {Columns: {}, Rows: {}}
    for path, module, kind, heads in described_weights(model, family):
        check_shardable(path, module, kind, heads)
        if isinstance(kind, Columns | Rows) and "mlp" in kind.parts:
            widths[type(kind)][path] = path, _mlp_width(_width(module, kind), kind.parts, heads)
    consumers = _holders(widths[Rows])
    for path, width in widths[Columns].values():
        consumer, taken = _nearest(consumers, path) or ("no layer", 0)
        if taken != width:
            raise PlanError(
                f"As its family describes them, {path} makes an MLP {width} wide and {consumer} takes one of {taken}. "
                "Use ulysses, or register a description for this activation."
            )


def _width(linear: nn.Linear, kind: Columns | Rows) -> int:
    return linear.out_features if isinstance(kind, Columns) else linear.in_features


def _mlp_width(width: int, parts: tuple[FeatureKind, ...], heads: Heads) -> int:
    return (width - parts.count("heads") * heads[0] * heads[1]) // max(parts.count("mlp"), 1)


def check_shardable(path: str, module: Any, kind: Weights, heads: Heads) -> None:
    """Refuse a layer that is not just a weight of the described width."""
    if isinstance(kind, NormAcrossHeads):
        if is_wrapped(module):
            raise PlanError(f"{path} is offloaded or wrapped, so it cannot sum over the ranks. Use ulysses.")
        return
    if hasattr(module, "base_layer"):
        raise PlanError(
            f"{path} has a LoRA adapter, which tensor parallelism cannot divide. "
            "Load it after diffpace.apply, or call pipe.fuse_lora() and pipe.unload_lora_weights() first."
        )
    is_whole = type(module) is nn.Linear or (type(module) is Linear and module.parallel is None)
    if not is_whole or type(module.weight) is not nn.Parameter or is_wrapped(module):
        raise PlanError(
            f"{path} is offloaded, wrapped or quantized by another library, so tensor parallelism cannot divide it. "
            "Use ulysses, or the plain checkpoint with quant."
        )
    if not isinstance(kind, Modulation):
        width = _width(module, kind)
        mlp = _mlp_width(width, kind.parts, heads)
        if mlp < 0 or width != sum(mlp if part == "mlp" else heads[0] * heads[1] for part in kind.parts):
            raise PlanError(
                f"{path} is {width} wide, which does not fit its description: "
                f"{' + '.join(kind.parts)}, with {heads[0]} heads of {heads[1]}."
            )


def shard_layer(module: Any, kind: Weights, heads: Heads, axis: Axis) -> None:
    """Keep only this rank's shard of a layer's weight, and give the layer its parallel style."""
    if isinstance(kind, NormAcrossHeads):
        channels = heads[0] * heads[1]
        keep_shard(module, "weight", 0, feature_spans(channels, ("heads",), heads, axis))
        module.whole_channels, module.axis = channels, axis
        Patches().wrap_forward(module, _rms_norm_across_ranks)
        return

    layer = Linear.adopt(module)
    if isinstance(kind, Rows):
        layer.parallel = RowParallel(axis)
        layer.shard = 1, feature_spans(layer.in_features, kind.parts, heads, axis)
        keep_shard(layer, "weight", *layer.shard)
        if axis.index > 0:
            layer.register_parameter("bias", None)  # the sum must hold it once
    else:
        if isinstance(kind, Columns):
            layer.parallel, spans = ColumnParallel(), feature_spans(layer.out_features, kind.parts, heads, axis)
        else:
            layer.parallel = GatheredColumnParallel(axis, layer.out_features)
            spans = [partition(layer.out_features, axis.size)[axis.index]]
        layer.shard = 0, spans
        for name in ("weight", "bias"):
            keep_shard(layer, name, *layer.shard)
    if layer.quantization is None:
        layer.out_features, layer.in_features = layer.weight.shape


def keep_shard(module: Any, name: str, dim: int, spans: list[range]) -> None:
    """Replace a parameter by some spans of it, and remember which for `own_shard`."""
    if name == "weight" and (quantization := quantization_of(module)):
        quantization.keep_shard(module, dim, spans)
    elif (whole := getattr(module, name)) is not None:
        vars(module).setdefault(_SPANS, {})[name] = (dim, spans, whole.shape)
        shard = take(whole.detach(), dim, spans).clone(memory_format=torch.contiguous_format)
        setattr(module, name, nn.Parameter(shard, requires_grad=False))


def own_shard(module: nn.Module, name: str, whole: Tensor) -> Tensor:
    """What this rank keeps of a parameter's whole value, such as one in a checkpoint."""
    dim, spans, shape = vars(module).get(_SPANS, {}).get(name, (0, None, getattr(module, name).shape))
    if whole.shape != shape:
        raise ValueError(f"it has the shape {tuple(whole.shape)}, where the model's config gives {tuple(shape)}")
    return whole if spans is None else take(whole, dim, spans)


def feature_spans(
    width: int, parts: tuple[FeatureKind, ...], heads: Heads, axis: Axis, rank: int | None = None
) -> list[range]:
    """The channels of this rank, or of another, in each of the parts that are concatenated in `width`."""
    (count, head_dim), ranks = heads, axis.size
    mlp = _mlp_width(width, parts, heads)
    # Whole multiples of 8 keep a GPU's fast 16-bit kernels when the ranks do not divide the width.
    mlp_unit = 8 if mlp % 8 == 0 and mlp >= 8 * ranks and mlp % ranks else 1
    spans, start = [], 0
    for part in parts:
        units, unit = (count, head_dim) if part == "heads" else (mlp // mlp_unit, mlp_unit)
        shard = partition(units, ranks)[axis.index if rank is None else rank]
        spans.append(range(start + shard.start * unit, start + shard.stop * unit))
        start += units * unit
    return spans


def _rms_norm_across_ranks(_stock: Function) -> Function:
    def forward(norm: Any, tokens: Tensor) -> Tensor:
        return rms_norm_of_shard(tokens, norm.weight, norm.eps, norm.whole_channels, norm.axis)

    return forward


def rms_norm_of_shard(tokens: Tensor, weight: Tensor | float, eps: float, channels: int, axis: Axis) -> Tensor:
    """An RMS norm over all `channels`, of which `tokens` and `weight` have only this rank's part."""
    values = tokens.float()
    mean_square = axis.all_reduce(values.square().sum(-1, keepdim=True)) / channels
    return (values * torch.rsqrt(mean_square + eps) * weight).to(tokens.dtype)
