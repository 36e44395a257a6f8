"""How many replicas some traffic needs, by simulating the server's queue.

Requests arrive at random (Poisson), wait in one queue, and take a fixed time. Without batching that is the M/D/c queue.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from diffpace.workers.batching import LEAST_GAIN, fair_share

MOST_LOAD = 0.95
"""Nearer to full load, latency hangs on the last digit of a generation's time."""
_REQUESTS = 60_000


class Traffic(NamedTuple):
    rate: float
    """Requests a second."""
    p95: float
    """The seconds within which 95 of 100 requests must have their answer."""
    max_batch: int
    """The server's limit on the images of a call that requests share."""
    measured_seconds: float | None = None
    """A lone request's time, to use in place of the predicted one."""


class Fleet(NamedTuple):
    replicas: int
    p95_seconds: float
    load: float
    """The traffic, as a share of the most that these replicas can serve."""


def smallest_fleet(call_seconds: Sequence[float], rate: float, p95: float) -> Fleet | None:
    """The fewest replicas that meet a p95. None if a lone request takes longer than that.

    `call_seconds` has the time of a call with one request, with two, and so on.
    """
    if call_seconds[0] > p95:
        return None
    busy_replicas = rate * min(call_seconds[count - 1] / count for count in _counts_that_pay(call_seconds))

    @cache
    def p95_with(replicas: int) -> float:
        return predict_p95(call_seconds, rate, replicas)

    too_few, step = math.ceil(busy_replicas / MOST_LOAD) - 1, 1
    while p95_with(too_few + step) > p95:
        too_few, step = too_few + step, 2 * step
    candidates = range(too_few + 1, too_few + step + 1)
    replicas = candidates[bisect_left(candidates, True, key=lambda count: p95_with(count) <= p95)]
    return Fleet(replicas, p95_with(replicas), busy_replicas / replicas)


def predict_p95(call_seconds: Sequence[float], rate: float, replicas: int) -> float:
    arrivals = np.random.default_rng(0).exponential(1 / rate, _REQUESTS).cumsum()
    return float(np.percentile(simulate(arrivals.tolist(), call_seconds, replicas), 95))


def simulate(arrivals: Sequence[float], call_seconds: Sequence[float], replicas: int) -> list[float]:
    """The latency of each request. A replica that is free takes as many of its share of the waiting ones as pays."""
    counts, latencies = _counts_that_pay(call_seconds), list[float]()
    calls, running, start = list[tuple[float, int]](), 0, 0.0  # a heap of each call's end and its number of requests
    while (first := len(latencies)) < len(arrivals):
        start = max(start, arrivals[first], calls[0][0] if len(calls) == replicas else 0)
        while calls and calls[0][0] <= start:
            running -= heapq.heappop(calls)[1]
        waiting = bisect_right(arrivals, start, first) - first
        count = counts[bisect_right(counts, min(waiting, fair_share(waiting, running, replicas))) - 1]
        seconds = call_seconds[count - 1]
        heapq.heappush(calls, (start + seconds, count))
        running += count
        for arrival in arrivals[first : first + count]:
            latencies.append(start - arrival + seconds)
    return latencies


def _counts_that_pay(call_seconds: Sequence[float]) -> list[int]:
    limit = call_seconds[0] / LEAST_GAIN
    return [count for count, seconds in enumerate(call_seconds, 1) if count == 1 or seconds / count <= limit]
