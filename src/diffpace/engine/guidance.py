"""Guidance parallelism for pipelines that call the denoiser once for each branch. (A doubled batch is simply split.)

A call returns at once with a promise. When any promise is first used, the calls made so far are dealt to the ranks
and their results exchanged. That is right for any number of branches at any step, and every rank runs the model
equally often and in the same order, which FSDP and NCCL both need.
"""

import warnings
from collections.abc import Callable
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from diffpace.engine.collectives import Axis
from diffpace.engine.instances import map_leaves
from diffpace.errors import PlanWarning

if TYPE_CHECKING:
    from diffpace.engine.generation import Call


class Promise(Tensor):
    """Stands for a result that is not computed yet. Any use of it, even of its shape, computes it."""

    resolve: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(lambda _, x: x.resolve() if isinstance(x, Promise) else x, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Job(NamedTuple):
    number: int
    call: "Call"
    compute: Callable[[], Tensor]


class Deferred:
    """Calls of one denoiser on inputs of one shape, which have not run yet."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._waiting: list[_Job] = []
        self._results: dict[int, Tensor] = {}

    def defer(self, call: "Call", compute: Callable[[], Tensor]) -> Tensor:
        number = len(self._results) + len(self._waiting)
        self._waiting.append(_Job(number, call, compute))

        def resolve() -> Tensor:
            self.run()
            return self._results[number]

        promise = torch.empty(0).as_subclass(Promise)
        promise.resolve = resolve
        return promise

    def run(self) -> None:
        axis = self._axis
        if len(self._waiting) == 1 and not self._results:
            warn_of_no_guidance(axis)
        for turn in zip_longest(*self._deal()):
            jobs = {rank: job for rank, job in enumerate(turn) if job is not None}
            own = jobs.get(axis.index) or next(iter(jobs.values()))
            own.call.is_dealt, own.call.is_spare = True, axis.index not in jobs
            result = own.compute()
            if len(jobs) == 1 and own.call.history is None:  # every rank has just computed the same
                self._results[own.number] = result
            else:
                results = axis.stack(result)
                self._results |= {job.number: results[rank].clone() for rank, job in jobs.items()}

    def _deal(self) -> list[list[_Job]]:
        """A branch with a history stays with the rank that holds it. The others go where there is least to do."""
        queues: list[list[_Job]] = [[] for _ in range(self._axis.size)]
        waiting, self._waiting = self._waiting, []
        for job in sorted(waiting, key=lambda job: job.call.history is None or job.call.history.owner is None):
            rank, branch = queues.index(min(queues, key=len)), job.call.history
            if branch is not None:
                rank = branch.owner = rank if branch.owner is None else branch.owner
            queues[rank].append(job)
        return queues


def warn_of_no_guidance(axis: Axis) -> None:
    message = f"cfg={axis.size} gains nothing on steps without a second guidance branch: every rank does the same work."
    warnings.warn(message, PlanWarning, stacklevel=1)
