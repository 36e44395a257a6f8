"""Following a pipeline's scheduler, and the copies that the pipeline makes of it, for the length of one call.

Steps are told by the scheduler and not by the timestep, whose value the host would have to wait for.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from diffpace.engine.generation import Generation
from diffpace.engine.observers import current_observers

_HIDDEN = "diffpace_hidden"
"""On a tap: a list with the instance's own attribute that it has replaced, or an empty one."""


@contextmanager
def following_scheduler(generation: Generation) -> Iterator[None]:
    follower = _Follower(generation)
    if generation.scheduler is not None:
        follower.follow(generation.scheduler)
    try:
        yield
    finally:
        follower.close()


class _Follower:
    """Its taps are plain functions, which a copy of a scheduler's attributes leaves pointing at that scheduler."""

    def __init__(self, generation: Generation) -> None:
        self._generation, self._thread = generation, threading.current_thread()
        self._copies: list[weakref.ref[Any]] = []

    def follow(self, scheduler: Any) -> None:
        for name, around in ("step", self._step), ("set_timesteps", self._set_timesteps):
            if (method := getattr(scheduler, name, None)) is not None:
                _tap(scheduler, name, partial(around, scheduler, method), inspect.signature(method))
        _tap(scheduler, "__reduce_ex__", partial(self._reduce, scheduler), None)

    def close(self) -> None:
        for scheduler in (self._generation.scheduler, *(reference() for reference in self._copies)):
            attributes = getattr(scheduler, "__dict__", {})
            for name in [name for name, value in attributes.items() if _is_tap(value)]:
                if hidden := getattr(attributes.pop(name), _HIDDEN):
                    attributes[name] = hidden[0]

    @property
    def _is_in_the_loop(self) -> bool:
        """A callback may step a copy for a preview, and on one rank only."""
        return threading.current_thread() is self._thread and not self._generation.in_callback

    def _set_timesteps(self, _scheduler: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_the_loop:
            self._generation.begin_loop()
        return method(*args, **kwargs)

    def _step(self, scheduler: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        generation = self._generation
        if not self._is_in_the_loop:
            return method(*args, **kwargs)
        given = dict(zip(("model_output", "timestep"), args, strict=False)) | kwargs
        # A copy is given a part of the output, such as the sound or one frame.
        if scheduler is generation.scheduler and isinstance(prediction := given.get("model_output"), Tensor):
            generation.images = len(prediction)
            for observer in current_observers():
                observer.predicted(prediction)
        with ExitStack() as stack:
            for context in generation.around_scheduler:
                stack.enter_context(context())
            result = method(*args, **kwargs)
        generation.next_step(given.get("timestep"))
        return result

    def _reduce(self, scheduler: Any, _protocol: int) -> tuple[Any, ...]:
        """What `copy` and `deepcopy` ask for. The copy gets the stock attributes, and then taps of its own."""
        state = {name: own for name, value in vars(scheduler).items() for own in _beneath_taps(value)}
        return self._blank, (type(scheduler),), state

    def _blank(self, cls: Any) -> Any:
        twin = cls.__new__(cls)
        vars(twin)["__setstate__"] = partial(self._fill, twin)
        return twin

    def _fill(self, twin: Any, state: dict[str, Any]) -> None:
        del vars(twin)["__setstate__"]
        vars(twin).update(state)
        self._copies.append(weakref.ref(twin))
        self.follow(twin)


def _tap(owner: object, name: str, function: Callable[..., Any], signature: inspect.Signature | None) -> None:
    """Pipelines read the method's signature."""

    def tap(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(tap).update({_HIDDEN: [vars(owner)[name]] if name in vars(owner) else [], "__signature__": signature})
    vars(owner)[name] = tap


def _is_tap(value: object) -> bool:
    return inspect.isfunction(value) and _HIDDEN in vars(value)


def _beneath_taps(value: object) -> list[object]:
    """A callback that calls the pipeline again adds a second tap."""
    return [own for hidden in getattr(value, _HIDDEN) for own in _beneath_taps(hidden)] if _is_tap(value) else [value]
