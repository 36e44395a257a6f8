"""Guidance parallelism for pipelines that call the denoiser once for each branch. (A doubled batch is simply split.)

A call returns at once with a promise. When any promise is first used, the calls made so far are dealt to the ranks
and their results exchanged. That is right for any number of branches at any step, and every rank runs the model
equally often and in the same order, which FSDP and NCCL both need.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffpace.engine.collectives import Axis
from diffpace.engine.instances import map_leaves
from diffpace.errors import PlanWarning


class Promise(Tensor):
    """Stands for a result that is not computed yet. Any use of it, even of its shape, computes it."""

    resolve: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(lambda _, x: x.resolve() if isinstance(x, Promise) else x, (args, kwargs or {}))
        return func(*args, **kwargs)


class Branches:
    """Calls of one denoiser on inputs of one shape, which have not run yet."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._waiting: list[Callable[[], Tensor]] = []
        self._results: list[Tensor] = []

    def defer(self, compute: Callable[[], Tensor]) -> Tensor:
        index = len(self._results) + len(self._waiting)
        self._waiting.append(compute)

        def resolve() -> Tensor:
            self.run()
            return self._results[index]

        promise = torch.empty(0).as_subclass(Promise)
        promise.resolve = resolve
        return promise

    def run(self) -> None:
        axis = self._axis
        if len(self._waiting) == 1 and not self._results:
            warn_of_no_guidance(axis)
        while self._waiting:
            dealt, self._waiting = self._waiting[: axis.size], self._waiting[axis.size :]
            own = dealt[axis.index % len(dealt)]()
            self._results += [own] if len(dealt) == 1 else [each.clone() for each in axis.stack(own)[: len(dealt)]]


def warn_of_no_guidance(axis: Axis) -> None:
    message = f"cfg={axis.size} gains nothing on steps without a second guidance branch: every rank does the same work."
    warnings.warn(message, PlanWarning, stacklevel=1)
