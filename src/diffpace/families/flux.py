"""FLUX.1: double blocks with a text and an image stream, then single blocks on both joined."""

from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import torch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxSingleTransformerBlock
from torch import Tensor

from diffpace.families import components
from diffpace.families.attention import Processor
from diffpace.families.description import (
    Attention,
    Blocks,
    Columns,
    Constant,
    Cut,
    Family,
    Gather,
    Mlp,
    Modulation,
    Preset,
    Rows,
    Tuned,
    attention_weights,
    feed_forward_weights,
)
from diffpace.families.linear import project_joined
from diffpace.families.parallel import Exchange, Tokens
from diffpace.private.torch import has_hooks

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
        return exchange.attend()()


def single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rotary = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """The MLP does not depend on attention, so its two products hide the exchanges in and out."""
    attn, processor = block.attn, block.attn.processor
    if type(processor) is not FluxProcessor or (has_hooks(attn) and not processor.parallel.spreads):
        return block.stock_forward(hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs)
    joined = rejoined(encoder_hidden_states, hidden_states)
    normed, gate = block.norm(joined, emb=temb)
    mask = broadcastable((joint_attention_kwargs or {}).get("attention_mask"), joined)
    exchange, tokens = processor.begin(STREAMS, mask, covered=True), processor.parallel.spread(normed, STREAMS)
    mlp = tokens.start(lambda part: block.act_mlp(block.proj_mlp(part)))
    processor.send_all(attn, tokens, exchange, processor.rotation(image_rotary_emb))
    joined = torch.addcmul(joined, gate[:, None], attend_beside_mlp(block.proj_out, tokens, exchange, mlp.finish()))
    if joined.dtype == torch.float16:
        joined = joined.clip(-65504, 65504)
    text = encoder_hidden_states.shape[1]
    return joined[:, :text], joined[:, text:]


def attend_beside_mlp(layer: Any, tokens: Tokens, exchange: Exchange, mlp: list[Tensor]) -> Tensor:
    """The output of a layer that takes attention's result and, for each part of the tokens, the MLP's."""
    attended = exchange.attend()
    return tokens.sum(lambda index: project_joined(layer, lambda: tokens.pick(attended(), index), mlp[index]))()


def rejoined(text: Tensor, image: Tensor) -> Tensor:
    """The streams side by side: without a copy where they still lie so, as the block before left them."""
    if (
        not torch.compiler.is_compiling()
        and text.untyped_storage() is image.untyped_storage()
        and text.stride() == image.stride()
        and text.storage_offset() + text.shape[1] * text.stride(1) == image.storage_offset()
    ):
        return text.as_strided((len(text), text.shape[1] + image.shape[1], text.shape[2]), text.stride())
    return torch.cat([text, image], dim=1)


def build(*, tiny: bool) -> Any:
    t5, clip = components.t5(tiny=tiny), components.clip("large", tiny=tiny)
    small = dict(
        num_layers=2, num_single_layers=2, num_attention_heads=4, attention_head_dim=16, axes_dims_rope=(4, 6, 6)
    )
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            guidance_embeds=True,
            joint_attention_dim=t5.config.d_model,
            pooled_projection_dim=clip.config.hidden_size,
            **(small if tiny else {}),
        ),
        text_encoder=clip,
        tokenizer=components.clip_tokenizer(),
        text_encoder_2=t5,
        tokenizer_2=components.t5_tokenizer(),
        vae=components.vae(latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159, tiny=tiny),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )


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
        Blocks("transformer_blocks.*", STREAMS, condition="temb"),
        Blocks(
            "single_transformer_blocks.*",
            STREAMS,
            condition="temb",
            tuned=Tuned(FluxSingleTransformerBlock, single_block),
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
    presets={
        "flux.1-dev": Preset(partial(build, tiny=False)),
        "flux-tiny": Preset(partial(build, tiny=True), components.tiny_call(max_sequence_length=64)),
    },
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
