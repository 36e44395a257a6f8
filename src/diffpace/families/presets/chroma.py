"""Presets of Chroma: FLUX.1-schnell without CLIP, with one small network in place of the blocks' modulation."""

from functools import partial
from typing import Any

import diffusers

from diffpace.families.description import Preset
from diffpace.families.presets import components

_TINY_SIZES = components.TINY_FLUX | dict(approximator_hidden_dim=32, approximator_layers=1)


def build(*, tiny: bool) -> Any:
    t5 = components.t5(tiny=tiny)
    return diffusers.ChromaPipeline(
        transformer=diffusers.ChromaTransformer2DModel(
            joint_attention_dim=t5.config.d_model, **(_TINY_SIZES if tiny else {})
        ),
        text_encoder=t5,
        tokenizer=components.t5_tokenizer(),
        vae=components.flux_vae(tiny=tiny),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


PRESETS = {
    "chroma": Preset(
        partial(build, tiny=False),
        {"num_inference_steps": 40, "guidance_scale": 3.0},
        hub_ids=("lodestones/Chroma1-HD",),
    ),
    "chroma-tiny": Preset(partial(build, tiny=True), components.tiny_call(max_sequence_length=64)),
}
