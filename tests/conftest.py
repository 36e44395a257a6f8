import multiprocessing
import os
from collections import Counter

import pytest

import diffpace.runner.quiet  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the large matrices")


def pytest_collection_modifyitems(config, items):
    """Keeps every n-th case of a `thinned` test. Choose an n that divides no parameter's count of values."""
    seen, kept = Counter(), []
    for item in items:
        marker = None if config.getoption("all") else item.get_closest_marker("thinned")
        seen[item.function] += 1
        if marker is None or seen[item.function] % marker.args[0] == 1:
            kept.append(item)
    items[:] = kept


def pytest_configure(config):
    """`pytest -m gpu` runs the tests that need GPUs. All the others run on gloo, whatever the machine has."""
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads would starve the tests beside them
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.device_count() < (needed := marker.args[0] if marker.args else 1):
            pytest.skip(f"needs {needed} GPU(s) and pytest -m gpu")


@pytest.fixture(scope="session")
def fork_server():
    """One clean process does the slow imports for all the pools' workers and all the commands' workers."""
    from multiprocessing import forkserver

    multiprocessing.set_forkserver_preload(["diffpace.runner.worker", "tests.models"])
    forkserver.ensure_running()


@pytest.fixture(scope="session")
def on_ranks(fork_server, tmp_path_factory):
    """``on_ranks(n, function, *args)`` calls a module-level function on n ranks and returns what each returned."""
    from tests.pool import Pool

    pools = {}

    def run(size, function, /, *args, **kwargs):
        if size not in pools:
            pools[size] = Pool(size, tmp_path_factory.mktemp("pool") / "store")
        try:
            return pools[size].run(function, args, kwargs)
        except BaseException:
            pools.pop(size).close()
            raise

    yield run
    for pool in pools.values():
        pool.close()
