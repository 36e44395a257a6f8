"""Presets of FLUX.1: dev, schnell and Kontext."""

from functools import partial
from typing import Any

import diffusers

from diffpace.families.description import Preset
from diffpace.families.presets import components


def build(*, tiny: bool, schnell: bool = False, pipeline: str = "FluxPipeline") -> Any:
    t5, clip = components.t5(tiny=tiny), components.clip("large", tiny=tiny)
    return getattr(diffusers, pipeline)(
        transformer=diffusers.FluxTransformer2DModel(
            guidance_embeds=not schnell,
            joint_attention_dim=t5.config.d_model,
            pooled_projection_dim=clip.config.hidden_size,
            **(components.TINY_FLUX if tiny else {}),
        ),
        text_encoder=clip,
        tokenizer=components.clip_tokenizer(),
        text_encoder_2=t5,
        tokenizer_2=components.t5_tokenizer(),
        vae=components.flux_vae(tiny=tiny),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            shift=1.0 if schnell else 3.0, use_dynamic_shifting=not schnell
        ),
    )


PRESETS = {
    "flux.1-dev": Preset(partial(build, tiny=False), hub_ids=("black-forest-labs/FLUX.1-dev",)),
    "flux.1-schnell": Preset(
        partial(build, tiny=False, schnell=True),
        {"num_inference_steps": 4, "guidance_scale": 0.0, "max_sequence_length": 256},
        hub_ids=("black-forest-labs/FLUX.1-schnell",),
    ),
    "flux.1-kontext": Preset(
        partial(build, tiny=False, pipeline="FluxKontextPipeline"),
        {"guidance_scale": 2.5},
        hub_ids=("black-forest-labs/FLUX.1-Kontext-dev",),
    ),
    "flux-tiny": Preset(partial(build, tiny=True), components.tiny_call(max_sequence_length=64)),
    "flux.1-schnell-tiny": Preset(
        partial(build, tiny=True, schnell=True), components.tiny_call(guidance_scale=0.0, max_sequence_length=64)
    ),
    # By default the pipeline scales both the starting image and its own to a megapixel.
    "flux.1-kontext-tiny": Preset(
        partial(build, tiny=True, pipeline="FluxKontextPipeline"),
        components.tiny_call(max_sequence_length=64, max_area=128 * 128, _auto_resize=False),
    ),
}
