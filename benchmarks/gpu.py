"""What only one large GPU can show: decoders and a video step at their real sizes, and FLUX.1-dev on a small card.

    python benchmarks/gpu.py [decoders] [sparse] [offload]

The weights are random. It needs a GPU with 80 GB, and `offload` needs 64 GB of host memory.
"""

import argparse
import gc
import time
from functools import partial

import diffusers
import torch
from ratios import Sample, median_seconds, ratio

import diffpace
from diffpace.loading import weights
from diffpace.loading.pipeline import load_recipe
from diffpace.recipe import Recipe
from diffpace.results.schema import STOCK, Model

GPU = torch.device("cuda", 0)
DECODERS = [
    ("FLUX.1, 1024 px", "flux.1-dev", torch.bfloat16, (16, 128, 128)),
    ("Qwen-Image, 1328 px", "qwen-image", torch.bfloat16, (16, 1, 166, 166)),
    ("Wan 2.1, 17 frames at 720p", "wan2.1-1.3b", torch.float32, (16, 5, 90, 160)),
    ("Wan 2.1, 17 frames at 720p", "wan2.1-1.3b", torch.bfloat16, (16, 5, 90, 160)),
]
SMALL_CARD = 16 * 2**30
CUDA_CONTEXT = 2**30
"""What is left of the small card for the driver and the libraries."""


def timed(run):
    torch.cuda.synchronize()
    start = time.perf_counter()
    output = run()
    torch.cuda.synchronize()
    return Sample(time.perf_counter() - start, output)


def in_turn(runs, rounds=3):
    """Each run's sample of each round, after one round to warm up."""
    by_round = [{row: timed(run) for row, run in runs.items()} for _ in range(1 + rounds)]
    return {row: [samples[row] for samples in by_round[1:]] for row in runs}


def error(ours, stock):
    return float((ours.float() - stock.float()).norm() / stock.float().norm())


def load(name, plan, blocks=None):
    recipe = Recipe(model=Model(name=f"random:{name}", blocks=blocks), plan=plan, dtype="bf16")
    return load_recipe(recipe, GPU).pipeline


def decoders():
    print("| Decoder | dtype | Stock | `single` | Difference |\n" + "| --- " * 5 + "|")
    for title, name, dtype, shape in DECODERS:
        latents = torch.randn(1, *shape, dtype=dtype, device=GPU)
        vaes = {plan: torch.nn.Module.to(load(name, plan, blocks=1).vae, dtype) for plan in (STOCK, "single")}
        stock, ours = in_turn({plan: partial(vae.decode, latents) for plan, vae in vaes.items()}).values()
        difference = error(ours[0].output.sample, stock[0].output.sample)
        print(f"| {title} | {dtype} | {median_seconds(stock):.3f} s | {ratio(stock, ours)} | {difference:.0e} |")


def wan_14b(plan):
    """With 4 of its 40 blocks, which are all alike."""
    with weights.meta_init(torch.bfloat16):
        model = diffusers.WanTransformer3DModel(num_layers=4)
    weights.materialize(model, weights.random_source(model, "transformer"), GPU)
    model.eval().to(GPU)
    return model if plan == STOCK else diffpace.apply(model, plan)


def sparse():
    latents, text = (
        torch.randn(shape, dtype=torch.bfloat16, device=GPU) for shape in [(1, 16, 21, 90, 160), (1, 512, 4096)]
    )
    plans = STOCK, "single", "sparse=0.2,sparse.warmup=0,sparse.dense_blocks=0"
    runs = {plan: partial(wan_14b(plan), latents, torch.tensor([900.0], device=GPU), text) for plan in plans}
    stock, dense, ours = in_turn(runs).values()
    print(f"Wan 2.1 14B on 81 frames at 720p, where stock takes {median_seconds(stock):.2f} s for 4 blocks:")
    print(f"  `single` is {ratio(stock, dense)} stock")
    print(f"  `sparse=0.2` is {ratio(stock, ours)} stock, and {ratio(dense, ours)} `single` (target 1.6x)")


def flux_images(plan):
    """Three timed images after a first one, and the most memory that PyTorch held."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    pipe = load("flux.1-dev", plan)
    pipe.set_progress_bar_config(disable=True)

    def generate():
        return pipe("a fox", generator=torch.Generator().manual_seed(0), output_type="pt").images.cpu()

    samples = in_turn({plan: generate})[plan]
    return samples, torch.cuda.max_memory_reserved() / 2**30


def offload():
    resident, whole = flux_images("single")
    torch.cuda.set_per_process_memory_fraction((SMALL_CARD - CUDA_CONTEXT) / torch.cuda.mem_get_info()[1])
    offloaded, peak = flux_images("offload")
    torch.cuda.set_per_process_memory_fraction(1.0)
    print(f"FLUX.1-dev resident: {median_seconds(resident):.2f} s in {whole:.1f} GiB")
    print(f"Offloaded: {median_seconds(offloaded):.2f} s in {peak:.1f} GiB, which is {ratio(offloaded, resident)} that")
    print(f"The pictures differ by {error(offloaded[0].output, resident[0].output):.0e}")


@torch.no_grad()
def main():
    parts = {part.__name__: part for part in (decoders, sparse, offload)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
