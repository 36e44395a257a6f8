"""What all the parts under one plan share: the mesh, the running call, and each thread's generation."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from diffpace.distributed.mesh import Mesh
from diffpace.engine.bare import BareCalls
from diffpace.engine.call import Call
from diffpace.engine.generation import Generation
from diffpace.plan import Plan

_PROCESS_GROUP_LOCK = threading.RLock()
"""Plans for several devices share their process groups, on which two threads' collectives must not interleave."""


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.generation = Generation()
        self.bare_calls = BareCalls()


class Runtime:
    """It holds no module, so copying one part of a pipeline copies no other."""

    def __init__(self, plan: Plan, mesh: Mesh) -> None:
        self.plan, self.mesh = plan, mesh
        self.call: Call | None = None
        """The denoiser call whose `forward` is running. It is a plain attribute, so that Dynamo can read it."""
        has_groups = any(axis.group is not None for axis in mesh.axes)
        self._lock = _PROCESS_GROUP_LOCK if has_groups else threading.RLock()
        self._thread = _PerThread()

    def __deepcopy__(self, _memo: object) -> "Runtime":
        return Runtime(self.plan, self.mesh)

    @property
    def generation(self) -> Generation:
        """This thread's."""
        return self._thread.generation

    @property
    def bare_calls(self) -> BareCalls:
        return self._thread.bare_calls

    def begin_generation(self, generation: Generation | None = None) -> None:
        self.generation.close()
        self._thread.generation = generation or Generation()

    def reset(self) -> None:
        self.bare_calls.forget()
        self.begin_generation()

    @contextmanager
    def setting_generation_aside(self) -> Iterator[None]:
        outer, self._thread.generation = self.generation, Generation()
        try:
            yield
        finally:
            self._thread.generation = outer

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Threads take turns on the model. Yields whether this one had to wait."""
        has_queued = not self._lock.acquire(blocking=False)
        if has_queued:
            self._lock.acquire()
        try:
            yield has_queued
        finally:
            self._lock.release()

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        outer, self.call = self.call, call
        try:
            yield
        finally:
            self.call = outer
