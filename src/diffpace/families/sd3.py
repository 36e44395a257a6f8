"""Stable Diffusion 3 and 3.5: joint attention without rotary embeddings; 3.5 Medium adds one over the image alone."""

from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
from diffusers.models.attention_processor import FusedJointAttnProcessor2_0, JointAttnProcessor2_0
from torch import Tensor

from diffpace.families import components
from diffpace.families.attention import Processor
from diffpace.families.description import (
    Attention,
    Blocks,
    Constant,
    Cut,
    Family,
    Gather,
    Mlp,
    Modulation,
    Preset,
    attention_weights,
    feed_forward_weights,
)


class SD3Processor(Processor):
    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Any = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        # The stock processor ignores a mask too.
        if encoder_hidden_states is not None:
            return self.joint(attn, hidden_states, encoder_hidden_states, None, None)
        exchange, tokens = self.begin(("image",)), self.parallel.spread(hidden_states, ("image",))
        self.send_all(attn, tokens, exchange)
        return tokens.project(attn.to_out[0], exchange.attend()())()


def build(*, tiny: bool, layers: int, heads: int, **more: Any) -> Any:
    clips = [components.clip(size, tiny=tiny, projection=True) for size in ("large", "giant")]
    t5, width = components.t5(tiny=tiny), 16 if tiny else 64
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            num_layers=layers,
            num_attention_heads=heads,
            attention_head_dim=width,
            caption_projection_dim=heads * width,
            joint_attention_dim=t5.config.d_model,
            pooled_projection_dim=sum(clip.config.projection_dim for clip in clips),
            **{"pos_embed_max_size": 192, **more},
        ),
        text_encoder=clips[0],
        text_encoder_2=clips[1],
        text_encoder_3=t5,
        tokenizer=components.clip_tokenizer(),
        tokenizer_2=components.clip_tokenizer(),
        tokenizer_3=components.t5_tokenizer(),
        vae=components.vae(latent_channels=16, scaling_factor=1.5305, shift_factor=0.0609, tiny=tiny),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


full, tiny = partial(build, tiny=False), partial(build, tiny=True, layers=3, heads=4, pos_embed_max_size=64)
TINY_CALL = components.tiny_call(max_sequence_length=64)

SD3 = Family(
    name="SD3 and 3.5",
    model=diffusers.SD3Transformer2DModel,
    blocks=(Blocks("transformer_blocks.*", ("text", "image"), condition="temb"),),
    attention=(
        Attention("transformer_blocks.*.attn*", SD3Processor, (JointAttnProcessor2_0, FusedJointAttnProcessor2_0)),
    ),
    tokens=(
        Cut("pos_embed", "image"),
        Cut("", "text", argument="encoder_hidden_states"),
        Cut("", "image", argument="block_controlnet_hidden_states"),
        Gather("proj_out", "image"),
    ),
    weights=(
        *attention_weights("transformer_blocks.*.attn*"),
        *feed_forward_weights("transformer_blocks.*.ff*"),
        Modulation("transformer_blocks.*.norm1*.linear"),
    ),
    mlps=(Mlp("transformer_blocks.*.ff", "image"), Mlp("transformer_blocks.*.ff_context", "text")),
    constants=(Constant("{context_embedder,time_text_embed.text_embedder,pos_embed_input}"),),
    patch=lambda config: config.patch_size,
    largest_latent=lambda config: config.pos_embed_max_size and config.pos_embed_max_size * config.patch_size,
    presets={
        "sd3-medium": Preset(
            partial(full, layers=24, heads=24), hub_ids=("stabilityai/stable-diffusion-3-medium-diffusers",)
        ),
        "sd3.5-large": Preset(
            partial(full, layers=38, heads=38, qk_norm="rms_norm"), hub_ids=("stabilityai/stable-diffusion-3.5-large",)
        ),
        "sd3-tiny": Preset(tiny, TINY_CALL),
        "sd3.5-tiny": Preset(partial(tiny, qk_norm="rms_norm", dual_attention_layers=(0,)), TINY_CALL),
    },
)

SD3_CONTROLNET = replace(
    SD3,
    name="SD3 ControlNet",
    model=diffusers.SD3ControlNetModel,
    # The ControlNets of 3.5 Large have no text stream and no patch embedding: they are handed tokens.
    tokens=(
        Cut("", "image", argument="hidden_states", tokenless_ndim=(4,)),
        Cut("pos_embed", "image", optional=True),
        Cut("pos_embed_input", "image"),
        Cut("", "text", argument="encoder_hidden_states"),
        Gather("controlnet_blocks.*", "image"),
    ),
    chained=False,
    presets={},
)
