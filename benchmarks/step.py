"""What makes one step fast: 8-bit matmuls, fewer exchanges, and code that is compiled once.

python benchmarks/step.py [w8a8] [mini] [compiled] [race] [compilations]
"""

import argparse
import tempfile
from functools import partial

import cases
import diffusers
import numpy as np
import torch
from planning import diffpace as run_diffpace
from quality import DBCACHE, IMAGES, flux_mini
from ratios import median_seconds, ratio
from rounds import STOCK, measure
from torch._dynamo.utils import counters

import diffpace
from diffpace.results.quality import compare

FLOOR = 35


def at_real_width():
    """One block of each kind of FLUX.1, on 1024 image and 128 text tokens."""
    arguments = cases.flux()[1]
    return diffusers.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, joint_attention_dim=512
    ).eval(), arguments


def joint_psnr(samples, row):
    return compare(*(np.concatenate([sample.output[0] for sample in samples[own]]) for own in (row, STOCK))).psnr


def w8a8():
    row = "quant=int8-w8a8"
    samples = measure(partial(cases.steps_of, at_real_width), [STOCK, row], rounds=5, warm_up=1)
    print(f"`{row}` at FLUX.1's width, against stock: {ratio(*samples.values())} (target 1.4x)", flush=True)


def mini():
    """Whole generations, in which a step is so short that the number of exchanges decides."""
    rows = ["single", "ulysses=2", "ulysses=2,overlap=always", "ring=2", "tp=2"]
    samples = measure(flux_mini, [STOCK, *rows], rounds=7, warm_up=1)
    for row in rows:
        print(f"flux-mini under `{row}`, against stock on one core: {ratio(samples[STOCK], samples[row])}", flush=True)


def compiled():
    """On a model this small a compiled step is mostly the host's work, as a large one is on a fast GPU."""
    rows = ["engine=diffusers,compile", "compile", "ulysses=2,compile"]
    samples = measure(flux_mini, rows, rounds=7, warm_up=1)
    for row in rows[1:]:
        print(f"flux-mini under `{row}`, against stock compiled: {ratio(samples[rows[0]], samples[row])}", flush=True)


def race():
    """What `tune` finds for two cores, against cache-dit's fastest plan whose images jointly reach the floor."""
    with tempfile.TemporaryDirectory() as folder:
        search, seconds, _ = run_diffpace(
            "tune", f"--min-psnr={FLOOR}", "--devices=2", "--threads=1", f"--out={folder}"
        )
    print(f"tune took {seconds:.0f} s.")
    ours = [search["best"], f"{search['best']},compile"]  # on a CPU it compiles only if it is told to
    theirs = [
        f"{keys}{each},engine=cache-dit" for keys in ("", "compile,", "ulysses=2,overlap=off,") for each in DBCACHE[1:]
    ]
    samples = measure(flux_mini, [STOCK, *ours, *theirs], IMAGES, warm_up=1)
    for row in (*ours, *theirs):
        print(f"| `{row}` | {ratio(samples[STOCK], samples[row])} | {joint_psnr(samples, row):.1f} dB |")
    reaching = [row for row in theirs if joint_psnr(samples, row) >= FLOOR]
    rival = min(reaching, key=lambda row: median_seconds(samples[row]))
    for row in ours:
        print(f"`{row}` against `{rival}`: {ratio(samples[rival], samples[row])} (target 2.5x)", flush=True)


def compilations():
    """With Inductor. Run it twice to see the second process start from the cache."""
    (stock, _), model = cases.flux(), diffpace.apply(cases.flux()[0], "compile")
    for side, text in [*((side, 32) for side in (8, 10, 12, 14, 16)), *((8, text) for text in (9, 17, 40, 64, 77))]:
        arguments = cases.flux(side)[1]
        arguments["encoder_hidden_states"], arguments["txt_ids"] = torch.randn(1, text, 512), torch.zeros(text, 3)
        with torch.no_grad():
            np.testing.assert_allclose(model(**arguments)[0], stock(**arguments)[0], atol=1e-4)
    graphs, reused = counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_hit"]
    print(f"Five sizes and five prompt lengths: {graphs} compilations for 2 kinds of block, {reused} from the cache")


def main():
    parts = {part.__name__: part for part in (w8a8, mini, compiled, race, compilations)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
