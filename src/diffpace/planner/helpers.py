"""Estimating many plans on several cores.

Each helper is a process that works through a share of its own. The command does its share, and then whatever has not
arrived, so a helper that is slow to start, or fails, costs nothing.
"""

import diffpace.runner.quiet  # noqa: F401

# isort: split
import gc
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from multiprocessing.connection import Connection

from diffpace.errors import PlanError
from diffpace.plan import Plan
from diffpace.planner.estimator import Estimator
from diffpace.results.search import Estimate
from diffpace.runner import forking, machine, sources

_MOST_PROCESSES = 3
"""Each holds the libraries and its walks, about half a GB."""
_GROUPS_A_PROCESS = 8

Outcomes = dict[Plan, Estimate | str]
"""Each plan's estimate, or why it does not suit the model."""


def estimate_all(
    estimator: Estimator, plans: list[Plan], hit_rate: float, on_progress: Callable[[float], None]
) -> Outcomes:
    groups = [list(group) for _, group in groupby(plans, lambda plan: replace(plan, fsdp=1))]  # they share walks
    processes = max(min(machine.cores(), _MOST_PROCESSES, len(groups) // _GROUPS_A_PROCESS), 1)
    if sources.is_function(estimator.request.model):  # each would load the weights
        processes = 1
    own, *others = (groups[index::processes] for index in range(processes))
    backwards = [group for index, group in enumerate(groups) if index % processes][::-1]
    outcomes: Outcomes = {}
    with ExitStack() as stack:
        stack.callback(gc.unfreeze)
        connections = [stack.enter_context(_helper(estimator, share, hit_rate)) for share in others]
        for group in own + backwards:
            for connection in connections:
                with suppress(EOFError, OSError):
                    while connection.poll():
                        outcomes |= connection.recv()
            on_progress(len(outcomes) / len(plans))
            if group[0] not in outcomes:
                outcomes |= _estimate(estimator, group, hit_rate)
    return {plan: outcomes[plan] for plan in plans}


def _estimate(estimator: Estimator, plans: list[Plan], hit_rate: float) -> Outcomes:
    outcomes: Outcomes = {}
    gc.freeze()  # or the collector would go through all the events of the earlier walks again and again
    for plan in plans:
        try:
            outcomes[plan] = estimator.estimate(plan, crops=True, hit_rate=hit_rate)
        except PlanError as error:
            outcomes[plan] = " ".join(str(error).split())
    gc.collect()
    return outcomes


@contextmanager
def _helper(estimator: Estimator, groups: list[list[Plan]], hit_rate: float) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe(duplex=False)
    build = partial(Estimator, estimator.request, estimator.hardware, nodes=estimator.nodes, limit=estimator.limit)
    context = multiprocessing.get_context(forking.start_method())
    process = context.Process(target=_help, args=(build, groups, hit_rate, theirs))  # type: ignore[attr-defined]
    with ours:
        with theirs:
            process.start()
        try:
            yield ours
        finally:
            process.kill()
            process.join()


def _help(build: Callable[[], Estimator], groups: list[list[Plan]], hit_rate: float, connection: Connection) -> None:
    """Silent, since the command meets the same warnings and errors. If that has gone, the next send ends this."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    estimator = build()
    for group in groups:
        connection.send(_estimate(estimator, group, hit_rate))
