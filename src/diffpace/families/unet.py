"""The UNets: SD 1.5, SD 2, SDXL, their ControlNets and unconditional ones. Only their attention blocks are divided."""

from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
from diffusers.models.attention_processor import AttnProcessor2_0, FusedAttnProcessor2_0
from torch import Tensor

from diffpace.families import components
from diffpace.families.attention import SEND_ORDER, Processor, project
from diffpace.families.description import (
    Attention,
    Blocks,
    Constant,
    Cut,
    Family,
    Gather,
    Preset,
    Strips,
    attention_weights,
    feed_forward_weights,
)
from diffpace.families.paths import find

STOCK = (AttnProcessor2_0, FusedAttnProcessor2_0)


class BasicProcessor(Processor):
    """Self-attention over the image, or cross-attention to a text that every rank has whole."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        temb: Tensor | None = None,
    ) -> Tensor:
        tokens = hidden_states if attn.spatial_norm is None else attn.spatial_norm(hidden_states, temb)
        is_map = tokens.ndim == 4  # [batch, channels, height, width], whole on every rank
        if is_map:
            tokens = tokens.flatten(2).transpose(1, 2)
        if attn.group_norm is not None:
            tokens = attn.group_norm(tokens.transpose(1, 2)).transpose(1, 2)
        if is_map:
            tokens = self.parallel.cut(tokens, "image")
        out = self.attend(attn, tokens, encoder_hidden_states, attention_mask)
        if is_map:
            out = self.parallel.gather(out, "image").transpose(1, 2).reshape(hidden_states.shape)
        if attn.residual_connection:
            out = out + hidden_states
        return out if attn.rescale_output_factor == 1 else out / attn.rescale_output_factor

    def attend(self, attn: Any, shard: Tensor, text: Tensor | None, mask: Tensor | None) -> Tensor:
        if mask is not None:
            keys = self.parallel.length("image", shard) if text is None else text.shape[1]
            if mask.ndim == 3 and (len(mask), mask.shape[2]) == (len(shard), keys):
                mask = mask[:, None]  # stock copies it for each head
            else:
                mask = attn.prepare_attention_mask(mask, keys, len(shard)).unflatten(0, (len(shard), attn.heads))
        exchange, tokens = self.begin(("image",) if text is None else (), mask), self.parallel.spread(shard, ("image",))
        if text is None:
            self.send_all(attn, tokens, exchange)
        else:
            query = tokens.start(lambda part: [project(attn, "q", part)])
            layers = [each for each in (attn.to_k, attn.to_v, attn.norm_k, attn.norm_cross) if each is not None]
            key, value = self.parallel.once(attn, partial(_keys_and_values, attn), text, layers=layers)
            for role, tensor in zip(SEND_ORDER, (value, query.whole()[0], key), strict=True):
                exchange.send(role, tensor)
        return tokens.project(attn.to_out[0], exchange.attend()())()


def _keys_and_values(attn: Any, text: Tensor) -> tuple[Tensor, Tensor]:
    text = attn.norm_encoder_hidden_states(text) if attn.norm_cross else text
    return project(attn, "k", text), project(attn, "v", text)


def _scheduler(**more: Any) -> Any:
    return diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", steps_offset=1, **more
    )


def build_sd(*, version: int, tiny: bool) -> Any:
    clip = components.clip("large" if version == 1 else "huge", tiny=tiny)
    # In these configs `attention_head_dim` is the number of heads.
    config: dict[str, Any] = dict(sample_size=64, attention_head_dim=8)
    if version == 2:
        config = dict(sample_size=96, attention_head_dim=(5, 10, 20, 20), use_linear_projection=True)
    if tiny:
        config |= dict(block_out_channels=(16, 40, 40, 40), attention_head_dim=(2, 5, 4, 4), **_TINY)
    return diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(cross_attention_dim=clip.config.hidden_size, **config),
        text_encoder=clip,
        tokenizer=components.clip_tokenizer(),
        vae=components.vae(latent_channels=4, scaling_factor=0.18215, tiny=tiny),
        scheduler=_scheduler(prediction_type="epsilon" if version == 1 else "v_prediction"),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def build_sdxl(*, tiny: bool, spacing: str = "leading") -> Any:
    clips = components.clip("large", tiny=tiny), components.clip("giant", tiny=tiny, projection=True)
    config: dict[str, Any] = dict(
        block_out_channels=(320, 640, 1280), transformer_layers_per_block=(1, 2, 10), attention_head_dim=(5, 10, 20)
    )
    if tiny:
        config = dict(block_out_channels=(16, 40, 64), transformer_layers_per_block=(1, 1, 2), **_TINY)
        config["attention_head_dim"] = (2, 5, 4)
    return diffusers.StableDiffusionXLPipeline(
        unet=diffusers.UNet2DConditionModel(
            sample_size=128,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=sum(clip.config.hidden_size for clip in clips),
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=6 * 256 + clips[1].config.projection_dim,
            **config,
        ),
        text_encoder=clips[0],
        text_encoder_2=clips[1],
        tokenizer=components.clip_tokenizer(),
        tokenizer_2=components.clip_tokenizer(),
        vae=components.vae(latent_channels=4, scaling_factor=0.13025, tiny=tiny),
        scheduler=_scheduler(timestep_spacing=spacing),
        add_watermarker=False,
    )


def build_ddpm(*, tiny: bool) -> Any:
    config: dict[str, Any] = dict(block_out_channels=(128, 256, 256, 256), attention_head_dim=None)
    if tiny:
        config = dict(block_out_channels=(16, 24, 24, 24), attention_head_dim=8, **_TINY)
    unet = diffusers.UNet2DModel(
        sample_size=32,
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        **config,
    )
    return diffusers.DDPMPipeline(unet=unet, scheduler=diffusers.DDPMScheduler())


_TINY: dict[str, Any] = dict(layers_per_block=1, norm_num_groups=4)

_LOCAL_BLOCKS = {
    *(f"{attention}{way}Block2D" for attention in ("", "Attn", "CrossAttn") for way in ("Down", "Up")),
    *("UNetMidBlock2D", "UNetMidBlock2DCrossAttn"),
}


def why_no_strips(model: Any) -> str | None:
    block: Any
    for path, block in find(model, "{down_blocks.*,mid_block,up_blocks.*}").items():
        if type(block).__name__ not in _LOCAL_BLOCKS:
            return f"{path} is a {type(block).__name__}"
        if any(type(resnet).__name__ != "ResnetBlock2D" for resnet in block.resnets):
            return f"{path} has conditional norms"
        if getattr(block, "s1", None):
            return "FreeU filters whole feature maps"
    return None


STRIPS = Strips(
    cut=("conv_in",), gather=("conv_out",), downsamplers="down_blocks.*.downsamplers", why_not=why_no_strips
)
_RESIDUALS = (
    "down_block_additional_residuals",
    "mid_block_additional_residual",
    "down_intrablock_additional_residuals",
)

UNET = Family(
    name="SD 1.5, SD 2 and SDXL",
    model=diffusers.UNet2DConditionModel,
    blocks=(Blocks("**.{resnets,attentions}.*"),),
    attention=(Attention("**.transformer_blocks.*.attn*", BasicProcessor, STOCK),),
    tokens=(
        Cut("**.transformer_blocks.0", "image", argument="hidden_states", opens=True),
        Gather("**.transformer_blocks.-1", "image"),
    ),
    weights=(
        *attention_weights("**.transformer_blocks.*.attn*"),
        *feed_forward_weights("**.transformer_blocks.*.ff", gated=True),
    ),
    constants=(Constant("controlnet_cond_embedding"),),
    unbatched={"ip_adapter_masks": (4,)},
    attention_only=True,
    strips=replace(STRIPS, residuals=_RESIDUALS),
    presets={
        "sd1.5": Preset(partial(build_sd, version=1, tiny=False)),
        "sd2.1": Preset(partial(build_sd, version=2, tiny=False), hub_ids=("stabilityai/stable-diffusion-2-1",)),
        "sdxl": Preset(partial(build_sdxl, tiny=False), hub_ids=("stabilityai/stable-diffusion-xl-base-1.0",)),
        "sdxl-lightning": Preset(
            partial(build_sdxl, tiny=False, spacing="trailing"), {"num_inference_steps": 4, "guidance_scale": 0.0}
        ),
        "sd-tiny": Preset(partial(build_sd, version=1, tiny=True), components.tiny_call()),
        "sd2-tiny": Preset(partial(build_sd, version=2, tiny=True), components.tiny_call()),
        "sdxl-tiny": Preset(partial(build_sdxl, tiny=True), components.tiny_call()),
    },
)

UNET_CONTROLNET = replace(
    UNET,
    name="UNet ControlNet",
    model=diffusers.ControlNetModel,
    strips=replace(
        STRIPS, cut=("conv_in", "controlnet_cond_embedding"), gather=("controlnet_{down_blocks.*,mid_block}",)
    ),
    presets={},
)

UNCONDITIONAL_UNET = Family(
    name="Unconditional UNets",
    model=diffusers.UNet2DModel,
    blocks=UNET.blocks,
    attention=(Attention("**.attentions.*", BasicProcessor, STOCK),),  # which cuts and gathers a feature map itself
    weights=attention_weights("**.attentions.*"),
    attention_only=True,
    strips=STRIPS,
    presets={
        "ddpm-cifar10": Preset(partial(build_ddpm, tiny=False)),
        "ddpm-tiny": Preset(partial(build_ddpm, tiny=True), {"num_inference_steps": 4}),
    },
)
