"""How a server deals out requests: to which replicas, and when several share one call.

`serve` measures what sharing gains as it runs, and `estimate --rate` predicts it.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence

from diffpace.plan import Plan

MAX_BATCH = 8
"""The default for the most images in a call that requests share."""
LEAST_GAIN = 1.1
"""Sharing makes the first request wait for the others' pictures, so it must give this many times the throughput."""

_TRIALS = 2
"""The first call of a size may compile or allocate, so a size is only given up after this many."""
_TIMINGS_KEPT = 5
_SECONDS_KEPT = 600
"""Timings are then taken anew, so that a busy moment does not decide for ever."""


def replicas_in(plan: Plan) -> int:
    """How many calls a plan runs side by side. Ranks that share FSDP's shards must run in step, so they form one."""
    return plan.dp if (plan.devices // plan.dp // plan.tp) % plan.fsdp == 0 else 1


def fair_share(waiting: int, running: int, replicas: int) -> int:
    """The most requests that a free replica takes. With more it would work long while the others soon stand idle."""
    return max((waiting + running) // replicas, 1)


class BatchTimings:
    """How long calls of one shape have taken, by their number of images, and so which numbers are worth it."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._seconds: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS_KEPT))
        self._since = time.monotonic()

    def record(self, images: int, seconds: float) -> None:
        if time.monotonic() > self._since + _SECONDS_KEPT:
            self._seconds.clear()
            self._since = time.monotonic()
        self._seconds[images].append(seconds)

    def record_failure(self, images: int, *, lacked_memory: bool) -> None:
        self.record(images, math.inf)
        if lacked_memory:
            self.most = min(self.most, images - 1)

    def choose(self, totals: Sequence[int]) -> int:
        """How many requests to run together. `totals` has the images of the first, of the first two, and so on.

        A number of images that has not been timed yet is tried if it is at most twice one that has paid.
        """
        alone = totals[0]
        if len(self._seconds[alone]) < _TRIALS:
            return 1
        limit = self._seconds_an_image(alone) / LEAST_GAIN
        paying = {images for images in list(self._seconds) if self._seconds_an_image(images) <= limit}
        reach = 2 * max({alone, *paying})

        def is_worth_it(images: int) -> bool:
            is_untried = images <= reach and len(self._seconds[images]) < _TRIALS
            return images <= self.most and (images in paying or is_untried)

        return max((count for count, images in enumerate(totals, 1) if is_worth_it(images)), default=1)

    def _seconds_an_image(self, images: int) -> float:
        return min(self._seconds[images], default=math.inf) / images
