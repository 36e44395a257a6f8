"""FLUX.1: double blocks with a text and an image stream, then single blocks on both joined."""

from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import torch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch import Tensor

from diffpace.families import components
from diffpace.families.attention import SEND_ORDER, Exchange, Processor, project, rotation_from_tables
from diffpace.families.description import (
    Attention,
    Blocks,
    Columns,
    Cut,
    Family,
    Gather,
    Modulation,
    Preset,
    Rows,
    attention_weights,
    feed_forward_weights,
)
from diffpace.families.linear import project_joined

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
        if encoder_hidden_states is None:
            return self.send_joined(attn, hidden_states, attention_mask, image_rotary_emb, covered=False).attend()()
        mask, rotate = broadcastable(attention_mask, hidden_states), rotation_from_tables(image_rotary_emb)
        return self.joint(attn, hidden_states, encoder_hidden_states, mask, rotate)

    def send_joined(self, attn: Any, tokens: Tensor, mask: Tensor | None, rotary: Rotary, covered: bool) -> Exchange:
        exchange = self.begin(STREAMS, broadcastable(mask, tokens), covered=covered)
        rotate = rotation_from_tables(rotary)
        for role in SEND_ORDER:
            heads = project(attn, role, tokens)
            exchange.send(role, rotate(heads) if rotate and role != "v" else heads)
        return exchange


def single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Rotary = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """The MLP does not depend on attention, so its two products hide the exchanges in and out."""
    tokens = torch.cat([encoder_hidden_states, hidden_states], dim=1)
    normed, gate = block.norm(tokens, emb=temb)
    mask = (joint_attention_kwargs or {}).get("attention_mask")
    exchange = block.attn.processor.send_joined(block.attn, normed, mask, image_rotary_emb, covered=True)
    mlp = block.act_mlp(block.proj_mlp(normed))
    tokens = torch.addcmul(tokens, gate[:, None], project_joined(block.proj_out, exchange.attend(), mlp))
    if tokens.dtype == torch.float16:
        tokens = tokens.clip(-65504, 65504)
    text = encoder_hidden_states.shape[1]
    return tokens[:, :text], tokens[:, text:]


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
    Cut("", "image", argument="img_ids", dim=-2, ndim=(2, 3)),
    Cut("", "text", argument="txt_ids", dim=-2, ndim=(2, 3)),
)
UNBATCHED = {"img_ids": (2, 3), "txt_ids": (2, 3), "attention_mask": (1, 3)}

FLUX = Family(
    name="FLUX.1",
    model=diffusers.FluxTransformer2DModel,
    blocks=(
        Blocks("transformer_blocks.*", STREAMS),
        Blocks("single_transformer_blocks.*", STREAMS, tuned=single_block),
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
        Cut("*transformer_blocks.*", STREAMS, argument="image_rotary_emb", dim=0, ndim=(2,)),
        Gather("controlnet*_blocks.*", "image"),
    ),
    chained=False,
    presets={},
)
