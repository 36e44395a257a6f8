"""The models that the benchmarks time: real architectures, small enough for one core, in fp32."""

import diffusers
import torch
import transformers
from rounds import put_under

from diffpace.families import components

WIDTH = {"num_attention_heads": 8, "attention_head_dim": 64}


def flux(side=32):
    """2 double and 4 single blocks on 1024 image and 128 text tokens: 60 GFLOP."""
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(
        num_layers=2, num_single_layers=4, axes_dims_rope=(16, 24, 24), joint_attention_dim=512, **WIDTH
    )
    places = torch.arange(float(side))
    return model.eval(), {
        "hidden_states": torch.randn(1, side * side, 64),
        "encoder_hidden_states": torch.randn(1, 128, 512),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.9]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), places, places),
        "txt_ids": torch.zeros(128, 3),
    }


def wan():
    """5 blocks on 1024 video tokens, with cross-attention to 128 text tokens: 51 GFLOP."""
    torch.manual_seed(0)
    model = diffusers.WanTransformer3DModel(num_layers=5, text_dim=512, ffn_dim=2048, **WIDTH)
    return model.eval(), {
        "hidden_states": torch.randn(1, 16, 4, 32, 32),
        "encoder_hidden_states": torch.randn(1, 128, 512),
        "timestep": torch.tensor([900.0]),
    }


def steps_of(build, plan):
    """Each round is the next step of one generation: new noise and a lower timestep, with the same prompt."""
    model, arguments = build()
    put_under(model, plan)

    def run(index):
        fading = 0.99 ** (index + 2)
        step = {name: arguments[name] * fading for name in ("hidden_states", "timestep")}
        return model(**arguments | step, return_dict=False)[0].numpy()

    return run


def _text_encoder(encoder, config):
    """A fifth of a step's FLOPs."""
    sizes = dict(num_layers=12, d_model=512, num_heads=8, d_kv=64, d_ff=2048, vocab_size=128)
    return encoder(config(feed_forward_proj="gated-gelu", **sizes)).eval()


def flux_pipeline():
    """512x512 pixels. The VAE has an eighth of the real one's channels, as the transformer has a sixth."""
    transformer = flux()[0]
    clip = transformers.CLIPTextConfig(hidden_size=768, num_hidden_layers=1, num_attention_heads=12, eos_token_id=1)
    sizes = components.vae_sizes(tiny=False) | {"block_out_channels": (16, 32, 64, 64), "norm_num_groups": 8}
    pipeline = diffusers.FluxPipeline(
        transformer=transformer,
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=components.clip_tokenizer(),
        text_encoder_2=_text_encoder(transformers.T5EncoderModel, transformers.T5Config),
        tokenizer_2=components.t5_tokenizer(),
        vae=diffusers.AutoencoderKL(latent_channels=16, shift_factor=0.1, **sizes).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
    return pipeline, {"height": 512, "width": 512}


def wan_pipeline():
    """13 frames of 256x256 pixels, with guidance."""
    pipeline = diffusers.WanPipeline(
        transformer=wan()[0],
        text_encoder=_text_encoder(transformers.UMT5EncoderModel, transformers.UMT5Config),
        tokenizer=components.t5_tokenizer(),
        vae=diffusers.AutoencoderKLWan(base_dim=8).eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
    return pipeline, {"height": 256, "width": 256, "num_frames": 13}


def images_of(build, plan):
    """Each round goes from a prompt to a picture in 4 steps."""
    pipeline, size = build()
    put_under(pipeline, plan)

    def run(index):
        settings = {"num_inference_steps": 4, "max_sequence_length": 128, "output_type": "np", **size}
        return pipeline(prompt=f"fox {index}", generator=torch.Generator().manual_seed(index + 2), **settings)[0]

    return run
