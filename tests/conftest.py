import multiprocessing
import os

import pytest

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        import torch

        for item in needing_gpu:
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))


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
