"""Speed-ups from timings that were taken in the same rounds."""

import statistics
from typing import NamedTuple


class Sample(NamedTuple):
    seconds: float
    """The slowest rank's."""
    output: object


def speedups(slower, faster):
    return [a.seconds / b.seconds for a, b in zip(slower, faster, strict=True)]


def ratio(slower, faster):
    """The median, with its quartiles."""
    low, median, high = statistics.quantiles(speedups(slower, faster), n=4)
    return f"{median:.2f}x ({low:.2f} to {high:.2f})"


def median_seconds(samples):
    return statistics.median(sample.seconds for sample in samples)
