"""Wan 2.1 and 2.2: self-attention over a video's tokens, then cross-attention. Its norms span all heads."""

from functools import partial
from typing import Any

import diffusers
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor

from diffpace.families import components
from diffpace.families.attention import Processor, rotation_from_tables, split_heads
from diffpace.families.description import (
    Attention,
    Blocks,
    Cut,
    Family,
    Gather,
    NormAcrossHeads,
    Preset,
    attention_weights,
    feed_forward_weights,
)

TEXT_TOKENS = 512
"""In image-to-video models the condition is the image's tokens followed by this many of the text."""


class WanProcessor(Processor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        source = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        if attn.add_k_proj is not None:
            picture, source = source[:, :-TEXT_TOKENS], source[:, -TEXT_TOKENS:]
        rotate = rotation_from_tables(rotary_emb) or (lambda tensor: tensor)
        exchange = self.begin(("video",) if encoder_hidden_states is None else (), attention_mask)
        exchange.send("v", split_heads(attn, attn.to_v(source)))
        query = rotate(split_heads(attn, attn.norm_q(attn.to_q(hidden_states))))
        exchange.send("q", query)
        exchange.send("k", rotate(split_heads(attn, attn.norm_k(attn.to_k(source)))))
        out = exchange.attend()()
        if attn.add_k_proj is not None:
            exchange = self.begin(())
            exchange.send("v", split_heads(attn, attn.add_v_proj(picture)))
            exchange.send("q", query)
            exchange.send("k", split_heads(attn, attn.norm_added_k(attn.add_k_proj(picture))))
            out = out + exchange.attend()()
        return attn.to_out[0](out)


def build(*, tiny: bool = False, **sizes: int) -> Any:
    t5 = components.t5(tiny=tiny, multilingual=True)
    return diffusers.WanPipeline(
        transformer=diffusers.WanTransformer3DModel(text_dim=t5.config.d_model, **sizes),
        text_encoder=t5,
        tokenizer=components.t5_tokenizer(),
        vae=diffusers.AutoencoderKLWan(**components.video_vae_sizes(tiny=tiny)),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    )


WAN = Family(
    name="Wan",
    model=diffusers.WanTransformer3DModel,
    blocks=(Blocks("blocks.*", ("video",)),),
    attention=(Attention("blocks.*.attn*", WanProcessor, (WanAttnProcessor,)),),
    tokens=(
        Cut("", "video", argument="timestep", ndim=(2,), tokenless_ndim=(1,)),  # Wan 2.2 has one for each token
        Cut("rope", "video", ndim=(4,)),
        Cut("blocks.0", "video", argument="hidden_states"),
        Gather("proj_out", "video"),
    ),
    weights=(
        *attention_weights("blocks.*.attn*"),
        NormAcrossHeads("blocks.*.attn*.norm_{q,k,added_k}"),
        *feed_forward_weights("blocks.*.ffn"),
    ),
    patch=lambda config: config.patch_size[1],
    presets={
        "wan2.1-1.3b": Preset(partial(build, num_layers=30, num_attention_heads=12, ffn_dim=8960)),
        "wan2.1-14b": Preset(build),
        "wan-tiny": Preset(
            partial(build, tiny=True, num_layers=2, num_attention_heads=4, attention_head_dim=12, ffn_dim=70),
            components.tiny_call(height=64, width=64, num_frames=9, max_sequence_length=64),
        ),
    },
)
