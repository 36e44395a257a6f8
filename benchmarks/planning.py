"""How well `estimate`, `auto` and `tune` do on this machine, through the commands as a user runs them.

python benchmarks/planning.py [accuracy] [auto] [sweep] [ranking] [quality]
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import torch
from cases import WIDTH
from huggingface_hub import constants
from quality import IMAGES, flux_mini
from ratios import ratio, speedups
from rounds import again_on_the_slow_link, measure, put_under

from diffpace.loading.build import open_pipeline
from diffpace.loading.weights import materialize
from diffpace.planner.auto import Demand, settle
from diffpace.recipe import Recipe, Shape
from diffpace.results.quality import compare
from diffpace.results.schema import Model
from diffpace.workers.jobs.running import JobRunner
from diffpace.workers.pool import forking

MODELS = {  # the plans, and what makes the tiny preset's transformer as wide as those of cases.py
    "flux": (["ulysses=2", "tp=2"], {"axes_dims_rope": (16, 24, 24)}),
    "pixart": (["ulysses=2", "cfg=2"], {"cross_attention_dim": 512, "use_additional_conditions": False}),
    "sd3": (["ring=2", "tp=2"], {"caption_projection_dim": 512}),
}
SIZES = "256", "512"
AUTO_SIZES, AUTO_STEPS = {"flux": (128, 384), "pixart": (256,), "sd3": (128,)}, 2
GRID = [f"steps={steps}" for steps in (20, 14, 10, 8, 7, 6)] + [
    f"cache,cache.fn=1,cache.warmup={warmup},cache.threshold={threshold}" + f",steps={steps}" * (steps < 28)
    for steps, warmup, threshold in product((28, 14), (2, 4), (0.05, 0.08, 0.15, 0.3))
]


def diffpace(*arguments, watches_memory=False):
    """The command's JSON, its seconds, and the most GB that all its processes held together."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as printed:
        process = psutil.Popen([sys.executable, "-m", "diffpace", *arguments, "--json"], stdout=printed)
        while watches_memory and process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in (process, *process.children(recursive=True))))
            time.sleep(0.5)
        process.wait()
        printed.seek(0)
        return json.load(printed), time.perf_counter() - start, peak / 1e9


def as_plans(plans):
    return [f"--plan={plan}" for plan in plans]


def saved(family, folder):
    opened = open_pipeline(Model(name=f"random:{family}-tiny"), torch.float32, None)
    for module, source in opened.sources.items():
        materialize(module, source, torch.device("cpu"))
    tiny = opened.pipeline.transformer
    opened.pipeline.transformer = type(tiny).from_config(dict(tiny.config) | WIDTH | MODELS[family][1])
    opened.pipeline.save_pretrained(model := f"{folder}/{family}")
    Path(model, "diffpace.json").write_text(json.dumps({"call": dict(opened.call)}))
    return model


def accuracy(folder):
    models = {family: saved(family, folder) for family in MODELS}
    diffpace("calibrate", "--devices=2", "--threads=1", f"--out={folder}/machine.toml")
    errors = []
    for family, (plans, _) in MODELS.items():
        options = [models[family], *as_plans(plans), "--steps=2", "--threads=1"]
        sizes = [f"--size={size}" for size in SIZES]
        cases = diffpace("bench", *options, *sizes, "--no-baseline", "--repeat=3", f"--out={folder}/{family}-run")[0][
            "cases"
        ]
        for size in SIZES:
            found = diffpace(
                "estimate", *options, f"--size={size}", "--dtype=fp32", f"--hardware={folder}/machine.toml"
            )
            for each in found[0]["plans"]:
                [timed] = [c["median_seconds"] for c in cases if (c["plan"], c["width"]) == (each["plan"], int(size))]
                errors.append(each["seconds"] / timed - 1)
                print(f"| {family} | {size} | `{each['plan']}` | {timed:.3f} s | {errors[-1]:+.0%} |")
    print(f"Median error of {len(errors)} cases: {statistics.median(map(abs, errors)):.1%}", flush=True)


def whole_call(model, size, plan):
    opened = open_pipeline(Model(name=model), torch.float32, lambda *_: False)
    opened.pipeline.set_progress_bar_config(disable=True)
    pipeline = put_under(opened.pipeline, plan)
    call = dict(opened.call) | {"height": size, "width": size, "num_inference_steps": AUTO_STEPS, "output_type": "np"}
    return lambda index: pipeline(f"a red circle {index}", **call).images.shape


def auto(folder):
    """The plan that `auto` chooses against every exact plan for one or two devices, in interleaved rounds."""
    constants.HF_ASSETS_CACHE = folder  # so that nothing has been chosen or measured yet
    forking.warm_up()
    cases = [("flux-mini", 32), ("flux-mini", 128)]
    cases += [(saved(family, folder), size) for family, sizes in AUTO_SIZES.items() for size in sizes]
    for model, size in cases:
        shape, seconds = Shape(width=size, height=size, steps=AUTO_STEPS), []
        recipe = Recipe(model=Model(name=model), shapes=[shape], plan="auto", threads=1, dtype="fp32")
        for _ in range(2):
            start = time.perf_counter()
            with JobRunner() as workers:
                chosen = settle(workers, recipe, Demand(2)).recipe.plan
            seconds.append(time.perf_counter() - start)
        degrees = ["ulysses=2", "ring=2", "tp=2", *(["cfg=2"] if not Path(model).name.startswith("flux") else [])]
        plans = ["single", *degrees, *(f"{degree},encoder=whole,vae=whole" for degree in degrees[::3])]
        samples = measure(partial(whole_call, model, size), list(dict.fromkeys([*plans, chosen])), 5, warm_up=1)
        best = min(samples, key=lambda plan: statistics.median(speedups(samples[plan], samples["single"])))
        print(
            f"| {Path(model).name} | {size} | `{chosen}` | `{best}` | {ratio(samples[chosen], samples[best])} "
            f"| {ratio(samples['single'], samples[chosen])} | {seconds[0]:.1f} s | {seconds[1]:.2f} s |",
            flush=True,
        )


def sweep(folder):
    options = [saved("sd3", folder), "--size=256", "--steps=6", "--batch=2", "--threads=1"]
    diffpace("calibrate", "--devices=2", "--threads=1", f"--out={folder}/machine.toml")
    searches = {
        title: diffpace("tune", *options, *more, "--devices=2", f"--out={folder}/tune-{len(more)}")
        for title, more in (("after calibrate", [f"--hardware={folder}/machine.toml"]), ("calibrating by itself", []))
    }
    plans = sorted({each["plan"] for search, _, _ in searches.values() for each in search["estimates"]})
    result, sweeping, _ = diffpace("bench", *options, *as_plans(plans), f"--out={folder}/sweep")
    seconds = {case["plan"]: case["median_seconds"] for case in result["cases"] if case["status"] == "ok"}
    best = min(seconds, key=seconds.get)
    print(f"A sweep of {len(plans)} plans took {sweeping:.0f} s, and found {best}.")
    for title, (search, tuning, _) in searches.items():
        print(
            f"tune, {title}, took {tuning / sweeping:.2f} of that time. "
            f"In the sweep, its {search['best']} took {seconds[search['best']] / seconds[best]:.3f}x as long."
        )


def ranking(_):
    flux, wan = ["black-forest-labs/FLUX.2-dev"], ["Wan-AI/Wan2.2-T2V-A14B-Diffusers", "--size=1280x720"]
    for model, devices in ((flux, 8), (wan, 8), (flux, 256), (wan, 1024)):
        found, seconds, peak = diffpace(
            "estimate", *model, f"--devices={devices}", f"--nodes={devices // 8}", watches_memory=True
        )
        print(
            f"{model[0]}, {devices} devices: {len(found['plans'])} plans in {seconds:.0f} s, {peak:.2f} GB", flush=True
        )


def quality(folder):
    """The winners and the grid on the same images, whose seeds no search has seen."""
    winners = {}
    for floor in (30, 40):
        search, seconds, _ = diffpace("tune", f"--min-psnr={floor}", "--threads=1", f"--out={folder}/{floor}")
        winners[floor] = search["best"]
        print(f"{floor} dB: {len(search['trials'])} trials in {seconds:.0f} s chose {search['best']}", flush=True)
    samples = measure(flux_mini, ["engine=stock", *dict.fromkeys([*winners.values(), *GRID])], IMAGES, warm_up=1)
    stock = samples.pop("engine=stock")

    def psnr(plan):
        return compare(*(np.concatenate([each.output[0] for each in row]) for row in (samples[plan], stock))).psnr

    for floor, winner in winners.items():
        grid = max((p for p in GRID if psnr(p) >= floor), key=lambda p: statistics.median(speedups(stock, samples[p])))
        for who, plan in (("tune", winner), ("grid", grid)):
            print(f"| {floor} | {who} | `{plan}` | {ratio(stock, samples[plan])} | {psnr(plan):.1f} |")


def main():
    parts = {part.__name__: part for part in (accuracy, auto, sweep, ranking, quality)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--one-link", action="store_true", help="do not repeat accuracy and auto on the slow link")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)
        if name in ("accuracy", "auto") and not arguments.one_link:
            again_on_the_slow_link(name, "--one-link")


if __name__ == "__main__":
    main()
