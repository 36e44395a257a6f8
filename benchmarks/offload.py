"""What `offload` saves and costs on a CPU, where it streams a 4 GB checkpoint from its file.

    python benchmarks/offload.py

The model is FLUX.1 at half its width, with 6 + 14 blocks, in fp32. A run is one step on 1,024 image tokens, on one
core. Needs Linux, 5 GB of disk for a while, and 12 GB of memory.
"""

import tempfile
from functools import partial

import diffusers
import torch
from memory import CPU, on_fresh_ranks, recipe
from ratios import median_seconds, ratio
from rounds import STOCK, measure

from diffpace.loading import weights
from diffpace.loading.pipeline import load_recipe
from diffpace.recipe import Recipe
from diffpace.results.schema import Model
from diffpace.workers import memory

OFFLOADED = "offload,offload.resident=0"
RESIDENT = STOCK, "single"
"""`single` holds more than stock: it packs copies of the weights that it fuses, beside the mapped file."""


def write_checkpoint(folder):
    pipe = load_recipe(recipe("random:flux-tiny", "engine=stock"), CPU).pipeline
    sizes = {"num_layers": 6, "num_single_layers": 14, "num_attention_heads": 12, "attention_head_dim": 128}
    with weights.meta_init(torch.float32):
        model = diffusers.FluxTransformer2DModel.from_config(
            pipe.transformer.config, axes_dims_rope=(16, 56, 56), **sizes
        )
    weights.materialize(model, weights.random_source(model, "transformer"), CPU)
    diffusers.FluxPipeline(**pipe.components | {"transformer": model}).save_pretrained(folder)
    return memory.parameter_bytes(model)


def one_step(folder, plan):
    """Each run gives its latents, and the process's peak since before it loaded."""
    memory.reset_peak(CPU)
    pipe = load_recipe(Recipe(model=Model(name=folder), plan=str(plan)), CPU).pipeline
    side = 32 * 2 * pipe.vae_scale_factor
    call = {"height": side, "width": side, "num_inference_steps": 1, "max_sequence_length": 64, "output_type": "latent"}
    return lambda _: (
        pipe("a fox", generator=torch.Generator().manual_seed(0), **call)[0].numpy(),
        memory.peak_bytes(CPU),
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        [size] = on_fresh_ranks(1, write_checkpoint, folder)
        samples = measure(partial(one_step, folder), [*RESIDENT, OFFLOADED], rounds=5, warm_up=1)
    ours, peak = samples[OFFLOADED][-1].output
    print(f"A checkpoint of {size / 1e9:.1f} GB. Offloaded, the process peaks at {peak / 1e9:.2f} GB.")
    for row in RESIDENT:
        expected, whole = samples[row][-1].output
        print(f"Against `{row}`, whose output differs by {abs(ours - expected).max():.1e} at most:")
        print(f"  Peak memory: {peak / whole:.0%} of {whole / 1e9:.2f} GB (target 40%)")
        print(
            f"  Time: {ratio(samples[OFFLOADED], samples[row])} of {median_seconds(samples[row]):.1f} s (target 1.15x)"
        )


if __name__ == "__main__":
    main()
