"""FLUX.1: double blocks with a text and an image stream, then single blocks on both joined."""

from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
from diffusers.models.transformers.transformer_flux import (
    FluxAttnProcessor,
    FluxSingleTransformerBlock,
    FluxTransformerBlock,
)

from diffpace.families import components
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
from diffpace.families.flux_blocks import STREAMS, FluxProcessor, double_block, single_block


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
        Blocks("transformer_blocks.*", STREAMS, condition="temb", tuned=Tuned(FluxTransformerBlock, double_block)),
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
        "flux.1-dev": Preset(partial(build, tiny=False), hub_ids=("black-forest-labs/FLUX.1-dev",)),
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
