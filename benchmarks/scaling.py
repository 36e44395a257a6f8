"""How time and memory grow with ten times the tokens, and how `ring` divides a rank's activations.

python benchmarks/scaling.py
"""

import cases
import torch
from rounds import STOCK, measure, put_under
from torch.profiler import ProfilerActivity, profile

SIDES = (32, 102)


def gigaflops(side, width=512, blocks=6):
    tokens = side * side + 128
    return blocks * (24 * tokens * width**2 + 4 * tokens**2 * width) / 1e9


def peak_bytes(run):
    """Of the tensors that a call allocates, from the profiler's record of each allocation."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(
        torch.tensor([event.nbytes() for event in sorted(events, key=lambda each: each.start_ns())]).cumsum(0).max()
    )


def case(plan):
    model = put_under(cases.flux()[0], plan)
    calls = [cases.flux(side)[1] for side in SIDES]

    def run(index):
        return peak_bytes(lambda: model(**calls[max(index, 0)]))

    return run


def main():
    samples = measure(case, [STOCK, "single", "ulysses=2", "ring=2", "ring=4"], len(SIDES), warm_up=1)
    tokens, work = (SIDES[1] ** 2 + 128) / (SIDES[0] ** 2 + 128), gigaflops(SIDES[1]) / gigaflops(SIDES[0])
    print(f"From {SIDES[0] ** 2} to {SIDES[1] ** 2} image tokens: {tokens:.1f}x all tokens, {work:.1f}x the FLOPs\n")
    print("| Plan | Time grows | Activations grow | Rank 0's activations, large | Of stock's |\n|" + " --- |" * 5)
    for row, (small, large) in samples.items():
        longer, peak = large.seconds / small.seconds, large.output
        share = peak / samples[STOCK][1].output
        print(f"| `{row}` | {longer:.1f}x | {peak / small.output:.1f}x | {peak / 1e6:.0f} MB | {share:.0%} |")


if __name__ == "__main__":
    main()
