"""Presets of SD3 and 3.5."""

from functools import partial
from typing import Any

import diffusers

from diffpace.families.description import Preset
from diffpace.families.presets import components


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


PRESETS = {
    "sd3-medium": Preset(
        partial(full, layers=24, heads=24), hub_ids=("stabilityai/stable-diffusion-3-medium-diffusers",)
    ),
    "sd3.5-large": Preset(
        partial(full, layers=38, heads=38, qk_norm="rms_norm"),
        {"guidance_scale": 3.5},
        hub_ids=("stabilityai/stable-diffusion-3.5-large",),
    ),
    "sd3-tiny": Preset(tiny, TINY_CALL),
    "sd3.5-tiny": Preset(partial(tiny, qk_norm="rms_norm", dual_attention_layers=(0,)), TINY_CALL),
}
