"""Timing plans side by side on a machine whose speed drifts.

Every row has a replica of its own, as in `bench`, with one thread for each rank. The rows take turns in
each round, in a new order, and every ratio is taken within a round, so that the drift cancels.
"""

import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

from ratios import Sample

import diffpace.utils.quiet
from diffpace.utils.timing import being_timed

STOCK = "engine=stock"
SLOW_LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 128kb latency 500ms"

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def put_under(target, plan):
    import torch

    from diffpace.loading import peers

    if plan.engine == "diffpace":
        diffpace.apply(target, plan)
    else:
        peers.enable(target, plan, torch.device("cpu"))
    return target


def set_up(case, plan, rank):
    import torch

    torch.set_grad_enabled(False)
    rank.kept["run"] = case(diffpace.Plan.parse(plan))


def timed(index, rank):
    rank.barrier()
    start = time.perf_counter()
    with being_timed():
        output = rank.kept["run"](index)
    return time.perf_counter() - start, output


def measure(case, rows, rounds, warm_up=2, others=None):
    """Each row's sample of each round. ``case(plan)`` gives a function from a round's number to its output.

    A row is a plan's text, or a name for which `others` has a plan's text and a case.
    """
    from diffpace.workers.pool import forking
    from diffpace.workers.pool.cluster import Cluster
    from diffpace.workers.pool.messages import ReplicaSettings
    from diffpace.workers.pool.replica import Replica

    def once(row, index):
        by_rank = replicas[row].call(partial(timed, index), every_rank=True)
        return Sample(max(seconds for seconds, _ in by_rank), by_rank[0][1])

    forking.warm_up()
    replicas = {}
    with Cluster(forks=True) as cluster, ExitStack() as exits:
        for row in rows:
            plan, own_case = (others or {}).get(row, (row, case))
            replica = replicas[row] = Replica(
                cluster, ReplicaSettings(ranks=diffpace.Plan.parse(plan).devices, threads=1)
            )
            exits.callback(replica.stop)
            replica.start()
            replica.call(partial(set_up, own_case, plan))
            for index in range(-warm_up, 0):
                once(row, index)
        samples, order = {row: [] for row in rows}, random.Random(0)
        for index in range(rounds):
            for row in order.sample(rows, len(rows)):
                samples[row].append(once(row, index))
        return samples


def again_on_the_slow_link(*arguments):
    """Runs this script in a network namespace of its own, so that nothing else is slowed."""
    again = ["env", "DIFFPACE_SHARED_MEMORY=0", sys.executable, sys.argv[0], *arguments]
    if subprocess.run(["unshare", "--net", "sh", "-c", f'{SLOW_LINK} && exec "$@"', "sh", *again]).returncode:
        sys.exit("The slow link did not run. It needs root, unshare, and iproute2's ip and tc.")
