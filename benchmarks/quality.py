"""What the approximate plans cost in quality, on trained models, beside what they save.

    python benchmarks/quality.py [cache] [stale] [ddim] [ddpm] [--chart FILE.svg]

Each image is generated alone, on one core a rank. PSNR is against stock's, over 16 prompts and seeds that no setting of
diffpace was chosen on.
"""

import argparse
import statistics
from functools import partial

import diffusers
import numpy as np
import torch
from ratios import ratio, speedups
from rounds import STOCK, measure, put_under

from diffpace.commands.cases import perceptual
from diffpace.engine.observers import observe
from diffpace.loading import peers
from diffpace.loading.build import open_pipeline
from diffpace.loading.overrides import set_scheduler
from diffpace.results.quality import compare
from diffpace.results.schema import Model
from diffpace.workers.request.outputs import pictures_of
from diffpace.workers.stats import CacheLog

IMAGES, STEPS, FIRST_SEED = 16, 28, 7000
COLOURS = ("red", "blue", "yellow", "green", "white", "purple", "orange", "black")
SHAPES = ("circle", "square", "triangle")
SCENES = [(COLOURS[i % 8], SHAPES[(i + 1) % 3], COLOURS[(i + 2 + i // 8 * 3) % 8]) for i in range(IMAGES)]
PROMPTS = ["a {} {} on a {} background".format(*scene).replace("a orange", "an orange") for scene in SCENES]

DBCACHE = [
    f"cache=dbcache,cache.fn=1,cache.taylor=2,cache.warmup=2,cache.threshold={each}"
    for each in (0.08, 0.1, "0.3,cache.max_run=5")
]
DIFFUSERS_CACHES = {
    **{f"first block {each}": partial(diffusers.FirstBlockCacheConfig, each) for each in (0.05, 0.1, 0.2)},
    **{
        f"TaylorSeer {each}": partial(
            diffusers.TaylorSeerCacheConfig, each, taylor_factors_dtype=torch.float32, use_lite_mode=True
        )
        for each in (2, 3, 5)
    },
}
CURVES = {
    "Forecast": [f"cache=forecast,cache.compute={each}" for each in (0.5, 0.36, 0.29, 0.21, 0.18, 0.14)],
    "Forecast with Spectrum": [f"cache=forecast,cache.compute={each},cache.method=spectrum" for each in (0.5, 0.29)],
    "DBCache with TaylorSeer": DBCACHE,
    "cache-dit, the same settings": [f"{row},engine=cache-dit" for row in DBCACHE],
    "diffusers' first-block cache": [row for row in DIFFUSERS_CACHES if row.startswith("first")],
    "diffusers' TaylorSeer": [row for row in DIFFUSERS_CACHES if row.startswith("Taylor")],
    "Fewer steps": [f"steps={each}" for each in (14, 10, 8, 5)],
    "Fewer steps with UniPC": [f"steps={each},steps.solver=multistep" for each in (14, 10, 8, 5)],
}


def flux_mini(plan, diffusers_cache=None):
    opened = open_pipeline(Model(name="flux-mini"), torch.float32, lambda *_: False)
    pipeline = put_under(opened.pipeline, plan)
    if diffusers_cache:
        pipeline.transformer.enable_cache(DIFFUSERS_CACHES[diffusers_cache]())

    def run(index):
        call = {"prompt": PROMPTS[index], "generator": generator(index), **opened.call}
        with observe(log := CacheLog()):
            pictures = pictures_of(pipeline(**call, num_inference_steps=STEPS, output_type="np"))
        decisions = peers.cache_decisions(pipeline, STEPS) if peers.is_peer(plan) else log.decisions
        return pictures, [decision.step for decision in decisions if decision.hit]

    return run


def generator(image):
    return torch.Generator().manual_seed(FIRST_SEED + image)


def cifar(scheduler, steps, batch, plan):
    pipeline = open_pipeline(Model(name="google/ddpm-cifar10-32"), torch.float32, lambda *_: False).pipeline
    set_scheduler(pipeline, scheduler)
    put_under(pipeline, plan)

    def run(index):
        generators = [generator(index * batch + image) for image in range(batch)]
        return pictures_of(pipeline(batch, generators, num_inference_steps=steps, output_type="pt")), []

    return run


def table(samples):
    """Prints each row beside the first, and returns its speed-up and mean PSNR."""
    points, exact = {}, next(iter(samples.values()))
    print("\n| Plan | Speed-up | Mean PSNR | Joint | Lowest | Perceptual |\n" + "| --- " * 6 + "|")
    for row, own in list(samples.items())[1:]:
        ours, expected = (np.concatenate([sample.output[0] for sample in each]) for each in (own, exact))
        scores = [compare(one[None], other[None]).psnr for one, other in zip(ours, expected, strict=True)]
        points[row] = statistics.median(speedups(exact, own)), statistics.mean(scores)
        quality = f"{points[row][1]:.1f} | {compare(ours, expected).psnr:.1f} | {min(scores):.1f}"
        speed = ratio(exact, own) if len(own) > 1 else "-"
        print(f"| `{row}` | {speed} | {quality} | {perceptual.distances(ours, expected).mean():.3f} |", flush=True)
    return points


def caches(chart):
    rows = [STOCK, *(row for curve in CURVES.values() for row in curve)]
    others = {row: (STOCK, partial(flux_mini, diffusers_cache=row)) for row in DIFFUSERS_CACHES}
    samples = measure(flux_mini, rows, IMAGES, warm_up=1, others=others)
    points = table(samples)
    print("\n| Settings | Images with cache-dit's very hits | Our speed against its |\n| --- | --- | --- |")
    for ours in DBCACHE:
        own, peer = samples[ours], samples[f"{ours},engine=cache-dit"]
        same = sum(a.output[1] == b.output[1] for a, b in zip(own, peer, strict=True))
        print(f"| `{ours}` | {same} of {IMAGES} | {ratio(peer, own)} |")
    if chart:
        draw(points, chart)


def draw(points, file):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "diffpace"}
    figure, axes = plt.subplots(figsize=(7.2, 4.6), layout="constrained")
    for name, rows in CURVES.items():
        axes.plot(*zip(*(points[row] for row in rows), strict=True), "o-", label=name)
    axes.set(xlabel="Speed-up over stock", ylabel="Mean PSNR (dB)", title=f"flux-mini, {STEPS} steps, {IMAGES} prompts")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(file, metadata={"Date": None})


def stale():
    rows = ["patch=2", "pp=2", "quant=int8", "quant=fp8", "quant=nf4", "ulysses=2,wire=fp8"]
    table(measure(flux_mini, [STOCK, *rows], IMAGES, warm_up=0))


def ddim():
    print("\ngoogle/ddpm-cifar10-32 under DDIM, 50 steps, in batches of 4")
    rows = [STOCK, *(f"cache=forecast,cache.compute={share}" for share in (0.36, 0.32))]
    rows += ["steps=18", "steps=18,steps.solver=multistep"]
    table(measure(partial(cifar, "DDIM", 50, 4), rows, IMAGES // 4, warm_up=0))


def ddpm():
    for scheduler in ("DDPM", "DDIM"):
        print(f"\ngoogle/ddpm-cifar10-32 under {scheduler}, {STEPS} steps")
        rows = ["dp=2", "patch=2"]
        table(measure(partial(cifar, scheduler, STEPS, IMAGES), rows, 1, warm_up=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="cache, stale, ddim or ddpm")
    parser.add_argument("--chart", help="where to draw the caches' speed against their quality")
    options = parser.parse_args()
    parts = {"cache": partial(caches, options.chart), "stale": stale, "ddim": ddim, "ddpm": ddpm}
    if unknown := set(options.parts) - set(parts):
        parser.error(f"There is no part {unknown.pop()}.")
    for name in options.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
