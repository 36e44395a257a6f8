"""Fast layers for any transformer: GELU, RMS and adaptive norms, and FLUX's attention."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.activations import GELU
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle, RMSNorm
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxAttnProcessor
from torch import Tensor, nn

from diffpace.families.flux import FluxProcessor
from diffpace.families.layers.elementwise import ada_ln_zero, gelu_by_sigmoid, is_faster_by_sigmoid
from diffpace.families.layers.linear import can_fuse_gelu, linear_then_gelu
from diffpace.techniques.fast_path import FastLayer, wrapping
from diffpace.techniques.parallel.processors import replace_processor
from diffpace.utils.patching import Function
from diffpace.utils.trees import Arguments


def _with_sigmoid(stock: Function) -> Function:
    def forward(module: nn.Module, input: Tensor) -> Tensor:
        return gelu_by_sigmoid(input) if is_faster_by_sigmoid(input) else stock(module, input)

    return forward


def _projection_and_gelu(_stock: Function) -> Function:
    def forward(module: Any, hidden_states: Tensor) -> Tensor:
        if can_fuse_gelu(module.proj, hidden_states):
            return linear_then_gelu(module.proj, hidden_states)
        projected = module.proj(hidden_states)
        return gelu_by_sigmoid(projected) if is_faster_by_sigmoid(projected) else module.gelu(projected)

    return forward


def _rms_norm(stock: Function) -> Function:
    def forward(norm: Any, hidden_states: Tensor) -> Tensor:
        is_usual = norm.weight.dtype == hidden_states.dtype and norm.weight.shape == hidden_states.shape[-1:]
        if not is_usual or torch.is_autocast_enabled("cuda"):
            return stock(norm, hidden_states)
        return F.rms_norm(hidden_states, norm.weight.shape, norm.weight, norm.eps)

    return forward


def _adaptive_norm(stock: Function) -> Function:
    def forward(norm: Any, x: Tensor, *args: Any, emb: Tensor | None = None, **kwargs: Any) -> tuple[Tensor, ...]:
        if emb is None or emb.ndim != 2 or x.ndim != 3:
            return stock(norm, x, *args, **kwargs) if emb is None else stock(norm, x, *args, emb=emb, **kwargs)
        return ada_ln_zero(norm, x, emb)

    return forward


def _tokens(count: int = 5) -> Tensor:
    return 2 * torch.randn(2, count, 16)


def _flux_attentions() -> list[tuple[nn.Module, Arguments]]:
    """The attention of a double and of a single block, with arguments for each."""
    sizes = {"query_dim": 16, "heads": 2, "dim_head": 8, "bias": True}
    shared = {
        "image_rotary_emb": get_1d_rotary_pos_embed(8, 8, use_real=True),
        "attention_mask": torch.randn(2, 1, 8, 8),
    }
    return [
        (
            FluxAttention(added_kv_proj_dim=16, **sizes),
            {"hidden_states": _tokens(), "encoder_hidden_states": _tokens(3), **shared},
        ),
        (FluxAttention(pre_only=True, **sizes), {"hidden_states": _tokens(8), **shared}),
    ]


FAST_TRANSFORMER_LAYERS: dict[type, FastLayer] = {
    nn.GELU: FastLayer(
        lambda layer: layer.approximate == "tanh",
        wrapping(_with_sigmoid),
        lambda: [(nn.GELU("tanh"), {"input": _tokens()})],
    ),
    GELU: FastLayer(
        lambda layer: layer.approximate == "tanh",
        wrapping(_projection_and_gelu),
        lambda: [(GELU(16, 16, "tanh"), {"hidden_states": _tokens()})],
    ),
    RMSNorm: FastLayer(
        lambda norm: norm.weight is not None and norm.bias is None,
        wrapping(_rms_norm),
        lambda: [(RMSNorm(16, eps=0.1), {"hidden_states": _tokens()})],
    ),
    AdaLayerNormZero: FastLayer(
        lambda norm: norm.emb is None,
        wrapping(_adaptive_norm),
        lambda: [(AdaLayerNormZero(16), {"x": _tokens(), "emb": torch.randn(2, 16)})],
    ),
    AdaLayerNormZeroSingle: FastLayer(
        lambda norm: True,
        wrapping(_adaptive_norm),
        lambda: [(AdaLayerNormZeroSingle(16), {"x": _tokens(), "emb": torch.randn(2, 16)})],
    ),
    FluxAttention: FastLayer(  # for its rotary embedding
        lambda attn: type(attn.processor) is FluxAttnProcessor and not getattr(attn, "fused_projections", False),
        lambda attn, patches: replace_processor(attn, FluxProcessor(), patches),
        _flux_attentions,
    ),
}
