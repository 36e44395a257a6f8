"""Under pp the model runs once for each patch. A cropped walk lets one patch stand for the like ones after it."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from torch import Tensor

from diffpace.engine.generation import Call
from diffpace.engine.stages import Stages
from diffpace.planner.walker import Walker


def with_fewer_patches(stages: Stages, walker: Walker, call: Call, forward: Callable[[], Any]) -> Any:
    counts = [1]  # the first patch tells the lengths of the streams

    def one_patch() -> Any:
        slab = call.slab
        assert slab is not None
        if slab.number == 1:
            counts[:] = _stand_ins(list(zip(*(stages.shards.sizes((name,)) for name in call.lengths), strict=True)))
        if (times := counts[slab.number]) <= 1:
            return forward() if times else None

        def join(output: Tensor, tokens: list[int]) -> Tensor:
            recorded = len(walker.events)
            for _ in range(times - 1):  # the last patch joins the outputs of all
                slab.join(output, tokens)
            del walker.events[recorded:]
            return slab.join(output, tokens)

        call.slab = slab._replace(join=join)
        with walker.block("patch", times):
            return forward()

    return stages(call, one_patch)


def _stand_ins(sizes: list[object]) -> list[int]:
    """The ends of a run of like patches are walked for themselves: each posts the receive of the next."""
    counts: list[int] = []
    for _, run in groupby(sizes):
        between = len(list(run)) - 2
        counts += [1, between, *[0] * (between - 1), 1] if between > 1 else [1] * (between + 2)
    return counts
