"""What a derived layout's proofs cost, in steps of the same plan, on a FLUX with its written family switched off.

python benchmarks/proofs.py
"""

import argparse
from functools import partial

import cases
from ratios import ratio
from rounds import measure

PLANS = ["ulysses=2", "tp=2"]
ROUNDS = 5


def first_steps(plan):
    """Each round is the first step of a new model. They are all built before any is timed."""
    runs = [cases.derived_steps_of(cases.flux, plan) for _ in range(ROUNDS + 1)]
    return lambda index: runs.pop()(index)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    for plan in PLANS:
        later_steps = partial(cases.derived_steps_of, cases.flux)
        samples = measure(later_steps, [plan, "first"], ROUNDS, warm_up=1, others={"first": (plan, first_steps)})
        print(f"{plan}: the first step takes {ratio(samples['first'], samples[plan])} as long as a later one")
