"""Presets of Qwen-Image and Qwen-Image-Edit."""

from functools import partial
from typing import Any

import diffusers

from diffpace.families.description import Preset
from diffpace.families.presets import components

_TINY_SIZES = dict(num_attention_heads=4, attention_head_dim=16, axes_dims_rope=(4, 6, 6))


def _components(*, tiny: bool, **sizes: int) -> dict[str, Any]:
    encoder = components.qwen_vl(tiny=tiny)
    return dict(
        transformer=diffusers.QwenImageTransformer2DModel(
            joint_attention_dim=encoder.config.text_config.hidden_size, **(_TINY_SIZES if tiny else {}), **sizes
        ),
        text_encoder=encoder,
        tokenizer=components.byte_tokenizer(),
        vae=diffusers.AutoencoderKLQwenImage(**components.video_vae_sizes(tiny=tiny)),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )


def build(*, tiny: bool, **sizes: int) -> Any:
    return diffusers.QwenImagePipeline(**_components(tiny=tiny, **sizes))


def build_edit(*, tiny: bool, **sizes: int) -> Any:
    """The pipeline scales the starting image to a megapixel, so even the tiny one has 4,096 tokens of it."""
    parts = _components(tiny=tiny, **sizes)
    processor = components.qwen_vl_processor(parts["text_encoder"], tiny=tiny)
    pipeline = diffusers.QwenImageEditPipeline(processor=processor, **parts)
    # The pipeline drops its system message by the count of its tokens, which here are characters.
    pipeline.prompt_template_encode_start_idx = pipeline.prompt_template_encode.index("<|vision_start|>")
    return pipeline


GUIDED: dict[str, Any] = {"negative_prompt": " "}
"""Without a negative prompt the pipelines do not guide."""
CALL = GUIDED | {"height": 1328, "width": 1328}

PRESETS = {
    "qwen-image": Preset(partial(build, tiny=False), CALL, hub_ids=("Qwen/Qwen-Image",)),
    "qwen-image-edit": Preset(partial(build_edit, tiny=False), GUIDED, hub_ids=("Qwen/Qwen-Image-Edit",)),
    "qwen-image-tiny": Preset(partial(build, tiny=True, num_layers=2), components.tiny_call()),
    "qwen-image-edit-tiny": Preset(partial(build_edit, tiny=True, num_layers=3), components.tiny_call()),
}
