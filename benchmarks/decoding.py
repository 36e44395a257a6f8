"""VAE decoders at their real widths, with random weights, against stock on one core.

python benchmarks/decoding.py [DECODER ...] [--rounds 3] [--plan single]
"""

import argparse
import sys
from functools import partial

import diffusers
import numpy as np
import torch
from ratios import median_seconds, ratio
from rounds import STOCK, measure, put_under

FLUX = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
    "latent_channels": 16,
}
DECODERS = {
    "flux": ("FLUX.1, 256 px", partial(diffusers.AutoencoderKL, **FLUX), (16, 32, 32)),
    "qwen": ("Qwen-Image, 256 px", diffusers.AutoencoderKLQwenImage, (16, 1, 32, 32)),
    "wan": ("Wan 2.1, 9 frames of 128 px", diffusers.AutoencoderKLWan, (16, 3, 16, 16)),
    "hunyuan": ("HunyuanVideo, 9 frames of 64 px", diffusers.AutoencoderKLHunyuanVideo, (16, 3, 8, 8)),
    "ltx2": ("LTX-2, 9 frames of 128 px", diffusers.AutoencoderKLLTX2Video, (128, 2, 4, 4)),
}


class Decoding(diffusers.DiffusionPipeline):
    """A pipeline that only decodes, since a plan divides a VAE within a pipeline's call."""

    def __init__(self, vae, unet):
        self.register_modules(vae=vae, unet=unet)

    def __call__(self, latents):
        return self.vae.decode(latents)[0]


def decoder(build, shape, plan):
    torch.manual_seed(0)
    pipeline = put_under(Decoding(build().eval(), diffusers.UNet2DModel(block_out_channels=(32,) * 4)), plan)
    return lambda index: pipeline(torch.randn(1, *shape, generator=torch.Generator().manual_seed(index + 1))).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("decoders", nargs="*", metavar="DECODER", help=", ".join(DECODERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plan", action="append", help="by default single, and dp=2, which splits the rows")
    options = parser.parse_args()
    print("| Decoder | Stock | Plan | Speed-up | Error |\n" + "| --- " * 5 + "|")
    for name in options.decoders or DECODERS:
        plans = options.plan or ["single", "dp=2"]
        samples = measure(partial(decoder, *DECODERS[name][1:]), [STOCK, *plans], options.rounds, warm_up=1)
        for plan in plans:
            pairs = [(ours.output, stock.output) for ours, stock in zip(samples[plan], samples[STOCK], strict=True)]
            error = max(np.linalg.norm(ours - stock) / np.linalg.norm(stock) for ours, stock in pairs)
            stock = f"{DECODERS[name][0]} | {median_seconds(samples[STOCK]):.1f} s"
            print(f"| {stock} | `{plan}` | {ratio(samples[STOCK], samples[plan])} | {error:.0e} |", flush=True)
            if not error < 1e-4:
                sys.exit(f"{plan} does not give stock's picture.")


if __name__ == "__main__":
    main()
