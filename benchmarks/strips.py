"""Whether the default splits a small decoding only where that is faster, on two CPU ranks.

python benchmarks/strips.py [--rounds 7] [--slow-link]
"""

import argparse
from functools import partial

import diffusers
from decoding import FLUX, decoder
from ratios import median_seconds, ratio
from rounds import again_on_the_slow_link, measure

WHOLE, SPLIT, DEFAULT = "dp=2,vae=whole", "dp=2,vae=split", "dp=2"


def picture_vae(widths):
    return partial(diffusers.AutoencoderKL, **FLUX | {"block_out_channels": widths})


CASES = [
    *((f"32 wide, {8 * side} px", picture_vae((32,) * 4), (16, side, side)) for side in (6, 18, 28, 56)),
    *((f"128 wide, {8 * side} px", picture_vae((32, 64, 128, 128)), (16, side, side)) for side in (10, 32)),
    *((f"FLUX.1, {8 * side} px", partial(diffusers.AutoencoderKL, **FLUX), (16, side, side)) for side in (6, 14)),
    *((f"Wan 2.1, 5 frames of {8 * side} px", diffusers.AutoencoderKLWan, (16, 2, side, side)) for side in (6, 10)),
]


def table(rounds):
    print("| Decoder | Whole | Split | Default |\n" + "| --- " * 4 + "|")
    for title, build, shape in CASES:
        samples = measure(partial(decoder, build, shape), [WHOLE, SPLIT, DEFAULT], rounds)
        ratios = " | ".join(ratio(samples[WHOLE], samples[plan]) for plan in (SPLIT, DEFAULT))
        print(f"| {title} | {median_seconds(samples[WHOLE]):.3f} s | {ratios} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--slow-link", action="store_true", help="over gloo at 1 Gbit/s. Needs root")
    options = parser.parse_args()
    if options.slow_link:
        again_on_the_slow_link(f"--rounds={options.rounds}")
    else:
        table(options.rounds)


if __name__ == "__main__":
    main()
