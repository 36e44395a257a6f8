"""Tensor parallelism for text encoders, over all the ranks that share a prompt."""

from typing import Any

from torch import nn

from diffpace.engine.collectives import Axis
from diffpace.engine.shares import shares
from diffpace.engine.tensor import check_divisible, divide, keep_spans
from diffpace.errors import PlanError
from diffpace.families.description import Columns, Rows
from diffpace.families.encoders import TextEncoder, describe_encoder
from diffpace.families.paths import find


def why_not_split(model: nn.Module) -> str | None:
    encoder = describe_encoder(model)
    if encoder is None:
        return f"{type(model).__name__} is not one that diffpace can divide."
    try:
        for pattern in (f"{encoder.attention}.{{{','.join(encoder.qkvo)}}}", *(kind.module for kind in encoder.mlp)):
            layers = find(model, pattern)
            if not layers:
                return f"{type(model).__name__} has no layer at {pattern}."
            for path, layer in layers.items():
                check_divisible(path, layer, Columns(path), (0, 0))
    except PlanError as error:
        return str(error)
    return None


def split_encoder(model: nn.Module, axis: Axis) -> None:
    encoder = describe_encoder(model)
    assert encoder is not None
    for kind in encoder.mlp:
        for layer in find(model, kind.module).values():
            divide(layer, kind, (0, 0), axis)
    for attn in find(model, encoder.attention).values():
        _split_attention(attn, encoder, axis)


def _split_attention(attn: Any, encoder: TextEncoder, axis: Axis) -> None:
    """A key head goes to one rank, with all the query heads that use it."""
    *inputs, output = (getattr(attn, name) for name in encoder.qkvo)
    groups = inputs[1].out_features // getattr(attn, encoder.head_width)
    if groups < axis.size:  # transformers cannot run a rank with no head; the MLPs hold most weights anyway
        return
    for layer in inputs:
        divide(layer, Columns("", ("heads",)), (groups, layer.out_features // groups), axis)
    divide(output, Rows("", ("heads",)), (groups, output.in_features // groups), axis)
    share = shares(groups, axis.size)[axis.index]
    if encoder.head_count:
        setattr(attn, encoder.head_count, len(share))
    if encoder.head_bias and hasattr(attn, encoder.head_bias):
        keep_spans(getattr(attn, encoder.head_bias), "weight", 1, [share])
