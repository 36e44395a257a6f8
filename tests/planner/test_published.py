import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from diffpace import Plan


@pytest.fixture(scope="module")
def published():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "published.py")))


def test_the_published_figures_of_flux(published):
    assert abs(published.errors(published.ROWS)).mean() < 0.15
    assert published.estimate("h100", "ulysses=4").bound == "launches"
    assert published.estimate("l20", "single").bound == "compute"
    for plan, gib in published.PEAK_GIB.items():
        peak = published.estimator().estimate(Plan.parse(plan), crops=True).peak_memory_bytes
        assert peak / 2**30 == pytest.approx(gib, rel=0.05)
