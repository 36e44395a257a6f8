"""Presets of Wan 2.1 and 2.2."""

from functools import partial
from typing import Any

import diffusers

from diffpace.families.description import Preset
from diffpace.families.presets import components

_TINY_SIZES = dict(num_attention_heads=4, attention_head_dim=12, ffn_dim=70)
_TINY_CALL = components.tiny_call(height=64, width=64, num_frames=9, max_sequence_length=64)


def _scheduler(shift: float) -> Any:
    return diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)


def build(*, tiny: bool = False, boundary_ratio: float | None = None, **sizes: int) -> Any:
    """With a `boundary_ratio`, a second transformer takes the timesteps below that share of the range."""
    t5 = components.t5(tiny=tiny, multilingual=True)
    transformer = partial(diffusers.WanTransformer3DModel, text_dim=t5.config.d_model, **sizes)
    return diffusers.WanPipeline(
        transformer=transformer(),
        transformer_2=None if boundary_ratio is None else transformer(),
        boundary_ratio=boundary_ratio,
        text_encoder=t5,
        tokenizer=components.t5_tokenizer(),
        vae=diffusers.AutoencoderKLWan(**components.video_vae_sizes(tiny=tiny)),
        scheduler=_scheduler(3.0),
    )


def build_ti2v(*, tiny: bool = False, **sizes: int) -> Any:
    """Each token has a timestep of its own, and the VAE compresses each side by 16."""
    t5, channels = components.t5(tiny=tiny, multilingual=True), 48
    widths = (
        dict(base_dim=8, decoder_base_dim=8, num_res_blocks=1) if tiny else dict(base_dim=160, decoder_base_dim=256)
    )
    return diffusers.WanPipeline(
        transformer=diffusers.WanTransformer3DModel(
            text_dim=t5.config.d_model, in_channels=channels, out_channels=channels, **sizes
        ),
        expand_timesteps=True,
        text_encoder=t5,
        tokenizer=components.t5_tokenizer(),
        vae=diffusers.AutoencoderKLWan(
            z_dim=channels,
            latents_mean=[0.0] * channels,
            latents_std=[1.0] * channels,
            is_residual=True,
            patch_size=2,
            in_channels=12,
            out_channels=12,
            scale_factor_spatial=16,
            **widths,
        ),
        scheduler=_scheduler(5.0),
    )


PRESETS = {
    "wan2.1-1.3b": Preset(
        partial(build, num_layers=30, num_attention_heads=12, ffn_dim=8960),
        hub_ids=("Wan-AI/Wan2.1-T2V-1.3B-Diffusers",),
    ),
    "wan2.1-14b": Preset(build, hub_ids=("Wan-AI/Wan2.1-T2V-14B-Diffusers",)),
    "wan2.2-t2v-a14b": Preset(
        partial(build, boundary_ratio=0.875),
        {"num_inference_steps": 40, "guidance_scale": 4.0, "guidance_scale_2": 3.0, "height": 720, "width": 1280},
        hub_ids=("Wan-AI/Wan2.2-T2V-A14B-Diffusers",),
    ),
    "wan2.2-ti2v-5b": Preset(
        partial(build_ti2v, num_layers=30, num_attention_heads=24, ffn_dim=14336),
        {"height": 704, "width": 1280, "num_frames": 121},
        hub_ids=("Wan-AI/Wan2.2-TI2V-5B-Diffusers",),
    ),
    "wan-tiny": Preset(partial(build, tiny=True, num_layers=2, **_TINY_SIZES), _TINY_CALL),
    "wan2.2-t2v-a14b-tiny": Preset(
        partial(build, tiny=True, boundary_ratio=0.875, num_layers=3, **_TINY_SIZES), _TINY_CALL
    ),
    "wan2.2-ti2v-5b-tiny": Preset(
        partial(build_ti2v, tiny=True, num_layers=3, **_TINY_SIZES), _TINY_CALL | {"height": 128, "width": 128}
    ),
}
