"""diffpace beside stock diffusers and its peers, on loopback and on a 1 Gbit/s link that stands in for PCIe.

    python benchmarks/speed.py [CASE ...] [--rounds 15] [--compile]

Every exact row's output is checked against stock's in every round. The slow link needs root and iproute2.
"""

import argparse
import sys
from functools import partial

import cases
import numpy as np
from ratios import median_seconds, ratio
from rounds import STOCK, again_on_the_slow_link, measure

from diffpace import Plan

PATCH = "patch=2,patch.warmup=1"
BOTH_WHOLE = "dp=2"
"""On one sample both ranks do all the work. Twice this row's speed-up is the most that two cores can give."""

OURS = [
    "single",
    BOTH_WHOLE,
    "ulysses=2",
    "ulysses=2,overlap=off",
    "ulysses=2,overlap=always",
    "tp=2",
    "tp=2,overlap=always",
]
CACHE_DIT = [f"engine=cache-dit,{keys}" for keys in ("ulysses=2,overlap=off", "tp=2")]
# In the pipelines cache-dit splits neither encoder nor VAE: both made it slower, and its split VAE is not exact.
CASES = {
    "flux": (
        partial(cases.steps_of, cases.flux),
        [*OURS, PATCH, *CACHE_DIT, "engine=cache-dit,ulysses=2", "engine=diffusers,ulysses=2", "engine=diffusers,tp=2"],
    ),
    "pixart": (partial(cases.steps_of, cases.pixart), [*OURS, *CACHE_DIT]),  # diffusers cannot divide it
    "flux-derived": (
        partial(cases.derived_steps_of, cases.flux),
        ["ulysses=2", "ulysses=2,overlap=off", "engine=diffusers,ulysses=2"],
    ),
    "flux-pipeline": (
        partial(cases.images_of, cases.flux_pipeline),
        ["ulysses=2", "engine=diffusers,ulysses=2", "engine=cache-dit,ulysses=2"],
    ),
    "pixart-pipeline": (partial(cases.images_of, cases.pixart_pipeline), ["cfg=2", CACHE_DIT[0]]),
}
BEST_PLANS = {
    "single",
    "ulysses=2",
    "cfg=2",
    CACHE_DIT[0],
    "engine=cache-dit,ulysses=2",
    "engine=diffusers,ulysses=2",
}


def check(samples):
    for row, own in samples.items():
        for ours, stock in zip(own, samples[STOCK], strict=True):
            error = np.linalg.norm(ours.output - stock.output) / np.linalg.norm(stock.output)
            if Plan.parse(row).is_exact and not error < 1e-4:
                sys.exit(f"{row} is {error:.1e} from stock.")


def report(title, samples, *, is_slow, is_pipeline, is_derived):
    print(f"\n{title}: medians of {len(samples[STOCK])} rounds, with quartiles\n")
    print("| Plan | Seconds | Speed-up over stock on one core |\n| --- | --- | --- |")
    for row, own in samples.items():
        print(f"| `{row}` | {median_seconds(own):.3f} | {ratio(samples[STOCK], own)} |")

    def best(*, peer, tp=False):
        plans = {row: Plan.parse(row) for row in samples if row != STOCK}
        rows = [row for row, plan in plans.items() if (plan.engine != "diffpace") == peer and plan.is_exact]
        rows = [row for row in rows if peer or plans[row].overlap is True]  # ours at its defaults
        return min((row for row in rows if not tp or plans[row].tp > 1), key=lambda row: median_seconds(samples[row]))

    targets = [(best(peer=False), best(peer=True), 1.2 if is_pipeline or is_slow else 1.1)]
    if is_derived:
        targets = [(best(peer=False), best(peer=True), 1)]
    elif is_slow and "tp=2" in samples:
        targets.append((best(peer=False, tp=True), best(peer=True, tp=True), 1.2))
        targets += [(PATCH, "ulysses=2,overlap=off", 1)] * (PATCH in samples)
    elif "single" in samples:
        targets = [("single", STOCK, 1.08), (best(peer=False), STOCK, 1.95), *targets]
    print("\n| Ours | Against | Ratio | Target |\n| --- | --- | --- | --- |")
    for ours, theirs, target in targets:
        print(f"| `{ours}` | `{theirs}` | {ratio(samples[theirs], samples[ours])} | {target}x |", flush=True)


def compiled(case, plan):
    """Stock is compiled as its peers are, a block at a time."""
    return case(Plan.parse("engine=diffusers,compile" if plan.engine == "stock" else f"{plan},compile"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--link", choices=("loopback", "slow", "both"), default="both")
    parser.add_argument("--compile", action="store_true", help="compile the blocks of every row")
    parser.add_argument("--brief", action="store_true", help="only each side's best plans, as with --compile")
    parser.add_argument("--is-slow", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"There is no case {unknown.pop()}.")
    for name in options.cases or CASES if options.link != "slow" else ():
        case, rows = CASES[name]
        is_pipeline = name.endswith("pipeline")
        case = partial(compiled, case) if options.compile else case
        rows = [row for row in rows if not options.is_slow or row not in ("single", BOTH_WHOLE)]
        rows = [row for row in rows if not (options.compile or options.brief) or row in BEST_PLANS]
        samples = measure(case, [STOCK, *rows], options.rounds, warm_up=1 if is_pipeline else 2)
        check(samples)
        title = f"{name}, {'1 Gbit/s' if options.is_slow else 'loopback'}{', compiled' * options.compile}"
        report(title, samples, is_slow=options.is_slow, is_pipeline=is_pipeline, is_derived=name.endswith("derived"))
    if options.link != "loopback":
        again_on_the_slow_link(*sys.argv[1:], "--link=loopback", "--is-slow")


if __name__ == "__main__":
    main()
