"""FLUX.1: double blocks with a text and an image stream, then single blocks on both joined. FLUX.2 reuses parts."""

from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import torch
from diffusers.models.transformers.transformer_flux import (
    FluxAttnProcessor,
    FluxSingleTransformerBlock,
    FluxTransformerBlock,
)
from torch import Tensor

from diffpace.families.description import (
    Attention,
    Blocks,
    Columns,
    Constant,
    Cut,
    Family,
    FastPath,
    Gather,
    Mlp,
    Modulation,
    Rows,
    attention_weights,
    feed_forward_weights,
)
from diffpace.families.layers.elementwise import ada_ln_zero, gated, modulated, within_fp16
from diffpace.families.layers.linear import can_fuse_gelu, linear_then_gelu, project_joined
from diffpace.families.parallel import Exchange, Processor, Tokens
from diffpace.families.presets import image as presets
from diffpace.utils.patching import has_hooks

STREAMS = ("text", "image")
Rotary = tuple[Tensor, Tensor] | None


def broadcastable(mask: Tensor | None, tokens: Tensor) -> Tensor | None:
    """diffusers reads a mask of two dimensions as [batch, keys] where it can, and otherwise as [queries, keys]."""
    return mask[:, None, None] if mask is not None and mask.ndim == 2 and len(mask) == len(tokens) else mask


class FluxProcessor(Processor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Rotary = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        mask, rotate = broadcastable(attention_mask, hidden_states), self.rotation(image_rotary_emb)
        if encoder_hidden_states is not None:
            return self.joint(attn, hidden_states, encoder_hidden_states, mask, rotate)
        exchange = self.begin(STREAMS, mask)
        self.send_all(attn, Tokens(hidden_states), exchange, rotate)
        return exchange.result()


def double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rotary = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """The double block's fast path, which makes half as many passes over the streams as stock."""
    if type(block.attn.processor) is not FluxProcessor or has_hooks(block.norm2) or has_hooks(block.norm2_context):
        return block.stock_forward(hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs)
    image, *image_modulation = adaptive_norm(block.norm1, hidden_states, temb)
    text, *text_modulation = adaptive_norm(block.norm1_context, encoder_hidden_states, temb)
    image, text = block.attn(image, text, image_rotary_emb=image_rotary_emb, **joint_attention_kwargs or {})
    image = after_attention(hidden_states, image, block.norm2, block.ff, *image_modulation)
    text = after_attention(encoder_hidden_states, text, block.norm2_context, block.ff_context, *text_modulation)
    return within_fp16(text), image


def after_attention(stream: Tensor, attended: Tensor, norm: Any, mlp: Any, *modulation: Tensor) -> Tensor:
    """The second half of a double block, for one stream: add attention's output, and then the MLP's."""
    gate, shift, scale, mlp_gate = modulation
    stream = gated(stream, gate, attended)
    return gated(stream, mlp_gate, mlp(modulated(norm, stream, shift, scale)))


def adaptive_norm(norm: Any, stream: Tensor, temb: Tensor) -> tuple[Tensor, ...]:
    """`ada_ln_zero`, unless the norm has hooks that must run."""
    return norm(stream, emb=temb) if has_hooks(norm) or has_hooks(norm.norm) else ada_ln_zero(norm, stream, temb)


def single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rotary = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """The single block's fast path. Its MLP needs no attention, so the MLP's two matmuls overlap the exchanges."""
    attn, processor = block.attn, block.attn.processor
    if type(processor) is not FluxProcessor or (has_hooks(attn) and not processor.parallel.is_sequence_parallel):
        return block.stock_forward(hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs)
    joined = rejoined(encoder_hidden_states, hidden_states)
    normed, gate = adaptive_norm(block.norm, joined, temb)
    mask = broadcastable((joint_attention_kwargs or {}).get("attention_mask"), joined)
    exchange = processor.begin(STREAMS, mask, has_other_work=True)
    tokens = processor.parallel.spread(normed, STREAMS)
    mlp = tokens.start(partial(mlp_activations, block))
    processor.send_all(attn, tokens, exchange, processor.rotation(image_rotary_emb))
    joined = within_fp16(gated(joined, gate, attend_beside_mlp(block.proj_out, tokens, exchange, mlp.finish())))
    text, image = joined[:, : encoder_hidden_states.shape[1]], joined[:, encoder_hidden_states.shape[1] :]
    if torch.compiler.is_compiling():  # the compiler writes each stream straight to its own memory
        return text.clone(memory_format=torch.contiguous_format), image.clone(memory_format=torch.contiguous_format)
    return text, image


def mlp_activations(block: Any, tokens: Tensor) -> Tensor:
    """The first half of a single block's MLP."""
    activation = block.act_mlp
    is_stock = type(activation) is torch.nn.GELU and activation.approximate == "tanh" and not has_hooks(activation)
    if is_stock and can_fuse_gelu(block.proj_mlp, tokens):
        return linear_then_gelu(block.proj_mlp, tokens)
    return activation(block.proj_mlp(tokens))


def attend_beside_mlp(layer: Any, tokens: Tokens, exchange: Exchange, mlp: list[Tensor]) -> Tensor:
    """The output of a layer that takes attention's result and, for each part of the tokens, the MLP's."""
    attended = exchange.attend()
    wait = tokens.sum(lambda index: project_joined(layer, lambda: tokens.pick(attended(), index), mlp[index]))
    return wait()


def rejoined(text: Tensor, image: Tensor) -> Tensor:
    """Concatenate the streams. No copy is made if they are still the two halves of the last block's output."""
    if (
        not torch.compiler.is_compiling()
        and text.untyped_storage() is image.untyped_storage()
        and text.stride() == image.stride()
        and text.storage_offset() + text.shape[1] * text.stride(1) == image.storage_offset()
    ):
        return text.as_strided((len(text), text.shape[1] + image.shape[1], text.shape[2]), text.stride())
    return torch.cat([text, image], dim=1)


INPUTS = (
    Cut("", "image", argument="hidden_states"),
    Cut("", "text", argument="encoder_hidden_states"),
    Cut("", "image", argument="img_ids", dim=-2, ndim=(2, 3), positions=True),
    Cut("", "text", argument="txt_ids", dim=-2, ndim=(2, 3), positions=True),
)
MLPS = Mlp("transformer_blocks.*.ff", "image"), Mlp("transformer_blocks.*.ff_context", "text")
UNBATCHED = {"img_ids": (2, 3), "txt_ids": (2, 3), "attention_mask": (1, 3)}

FLUX = Family(
    name="FLUX.1",
    model=diffusers.FluxTransformer2DModel,
    blocks=(
        Blocks(
            "transformer_blocks.*", STREAMS, condition="temb", fast_path=FastPath(FluxTransformerBlock, double_block)
        ),
        Blocks(
            "single_transformer_blocks.*",
            STREAMS,
            condition="temb",
            fast_path=FastPath(FluxSingleTransformerBlock, single_block),
        ),
    ),
    attention=(Attention("*transformer_blocks.*.attn", FluxProcessor, (FluxAttnProcessor,)),),
    tokens=(
        *INPUTS,
        Cut("", "image", argument="controlnet_block_samples"),
        Cut("", "image", argument="controlnet_single_block_samples"),
        Gather("proj_out", "image"),
    ),
    weights=(
        *attention_weights("*transformer_blocks.*.attn"),
        *feed_forward_weights("transformer_blocks.*.ff*"),
        Columns("single_transformer_blocks.*.proj_mlp"),
        Rows("single_transformer_blocks.*.proj_out", ("heads", "mlp")),
        Modulation("*transformer_blocks.*.norm*.linear"),
    ),
    mlps=MLPS,
    constants=(
        Constant("{context_embedder,time_text_embed.text_embedder,input_hint_block}"),
        Constant("pos_embed", ("txt_ids", "img_ids")),
    ),
    unbatched=UNBATCHED,
    patch=lambda config: 2,  # the pipeline packs 2x2 latents into a token
    presets=presets.FLUX,
)

FLUX_CONTROLNET = replace(
    FLUX,
    name="FLUX.1 ControlNet",
    model=diffusers.FluxControlNetModel,
    # The union models put a token in front of the text, so the text is cut after that, with its rotary table.
    tokens=(
        Cut("x_embedder", "image"),
        Cut("controlnet_x_embedder", "image"),
        Cut("transformer_blocks.0", "text", argument="encoder_hidden_states"),
        Cut("*transformer_blocks.*", STREAMS, argument="image_rotary_emb", dim=0, ndim=(2,), positions=True),
        Gather("controlnet*_blocks.*", "image"),
    ),
    chained=False,
    presets={},
)
