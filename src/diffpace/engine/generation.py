"""A Generation owns all the state of one pipeline call. Nothing outlives it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from diffpace.engine.collectives import mark
from diffpace.engine.guidance import Branches


class Observer:
    """Told of a generation's progress while `observe` holds. Each method is called outside the matching trace mark."""

    def stage_begins(self, stage: str) -> None: ...

    def step_begins(self, step: int) -> None: ...


_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextmanager
def observe(*observers: Observer) -> Iterator[None]:
    token = _observers.set(_observers.get() + observers)
    try:
        yield
    finally:
        _observers.reset(token)


@dataclass
class Call:
    """One call of a denoiser, as this rank runs it."""

    branch: int
    """How many calls the same model had earlier in this step."""
    rows: range | None = None
    """This rank's samples, where the batch is divided."""
    lengths: dict[str, int] = field(default_factory=dict)
    """The whole length of each stream that has been cut."""


class Generation:
    def __init__(self) -> None:
        self.step = 0
        self.stage: str | None = None
        self.call: Call | None = None
        self.inputs_checked = False
        self.deferred: dict[str, Branches] = {}
        """Calls that guidance parallelism has put off, which must run before the step ends."""
        self._calls_in_step: dict[str, int] = {}
        self._in_step = False
        self._stage_mark, self._step_mark = ExitStack(), ExitStack()

    def enter_stage(self, stage: str) -> None:
        if stage == self.stage:
            return
        self.leave_step()
        self._stage_mark.close()
        self.stage = stage
        for observer in _observers.get():
            observer.stage_begins(stage)
        self._stage_mark.enter_context(mark("stage", name=stage))

    def begin_call(self, model: str) -> Call:
        """A step begins with its first call."""
        if not self._in_step:
            self._in_step = True
            for observer in _observers.get():
                observer.step_begins(self.step)
            self._step_mark.enter_context(mark("step", index=self.step))
        branch = self._calls_in_step.get(model, 0)
        self._calls_in_step[model] = branch + 1
        return Call(branch)

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        outer, self.call = self.call, call
        try:
            yield
        finally:
            self.call = outer

    def leave_step(self) -> None:
        self._in_step = False
        self._step_mark.close()

    def next_step(self) -> None:
        """Does nothing if no model has been called since the last step, as when a step has two schedulers."""
        if self._calls_in_step:
            for branches in self.deferred.values():
                branches.run()
            self.deferred.clear()
            self.leave_step()
            self._calls_in_step.clear()
            self.step += 1

    def close(self) -> None:
        self.deferred.clear()
        self.leave_step()
        self._stage_mark.close()
