"""Long-lived workers that the parallel tests share, since starting them costs more than most tests."""

import gc
import multiprocessing
import os
import threading
import time
import traceback
import warnings
from datetime import timedelta
from itertools import count
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from tqdm.auto import tqdm

from diffpace.workers.processes import shared_gpu_environment
from tests import nccl_rules

TIMEOUT = 300


def serve(rank, size, store_file, gpus, connection):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    gc.freeze()  # each full collection would look through the libraries' objects
    tqdm.set_lock(threading.RLock())  # its own is a named semaphore, which a killed process leaks
    if gpus == "shared":
        os.environ.update(shared_gpu_environment(rank))
    if gpus:
        torch.cuda.set_device(0 if gpus == "shared" else rank)
        torch.backends.cudnn.allow_tf32 = False
    backend, store = "cpu:gloo,cuda:nccl" if gpus else "gloo", dist.FileStore(store_file, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=TIMEOUT))
    while True:
        try:
            function, args, kwargs = connection.recv()
        except EOFError:
            return
        try:
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                nccl_rules.started.clear()
                connection.send((True, function(*args, **kwargs), list(nccl_rules.started)))
        except BaseException:  # pytest's own failures are not Exceptions
            connection.send((False, traceback.format_exc(), []))


class Pool:
    def __init__(self, size, store_file, gpus=None):
        """`gpus` is "own" or "shared", or None for gloo alone."""
        context = multiprocessing.get_context("spawn" if gpus else "forkserver")
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, size, str(store_file), gpus, theirs), daemon=True)
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)

    def run(self, function, args, kwargs):
        """Each rank's return value. The first error fails the test at once, since the other ranks may hang."""
        for connection in self.connections:
            connection.send((function, args, kwargs))
        results, started, deadline = {}, {}, time.monotonic() + TIMEOUT
        while waiting := [connection for connection in self.connections if connection not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                pytest.fail(f"Ranks {[self.connections.index(each) for each in waiting]} hang.")
            for connection in ready:
                succeeded, results[connection], started[connection] = connection.recv()
                if not succeeded:
                    pytest.fail(f"Rank {self.connections.index(connection)}:\n{results[connection]}", pytrace=False)
        nccl_rules.check_order([started[connection] for connection in self.connections])
        return [results[connection] for connection in self.connections]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


class Pools:
    """A pool of each size that is asked for. One whose ranks have failed is replaced."""

    def __init__(self, folder, gpus=None):
        self._folder, self._gpus, self._pools, self._numbers = folder, gpus, {}, count()

    def run(self, size, function, /, *args, **kwargs):
        if size not in self._pools:
            self._pools[size] = Pool(size, self._folder / f"store{next(self._numbers)}", self._gpus)
        try:
            return self._pools[size].run(function, args, kwargs)
        except BaseException:
            self._pools.pop(size).close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pool in self._pools.values():
            pool.close()
