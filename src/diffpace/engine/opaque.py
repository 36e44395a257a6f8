"""Calls that the compiler must neither trace nor reorder: collectives, and whatever keeps state between steps.

In a compiled block such a call is two operators, one that starts it and one that waits, with a ticket between them.
The method itself runs as plain Python, so it is counted and marked as ever. Each operator also takes the ticket of the
one before, so that every rank's code keeps them all, in the written order. (PyTorch's own ordering of side effects
would keep the code out of its cache.)
"""

import ast
import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_targets: WeakValueDictionary[str, Any] = WeakValueDictionary()
_pending: dict[int, Callable[[], Tensor]] = {}
_tickets = itertools.count()


class _Order:
    def __init__(self) -> None:
        self.last = torch.zeros(1, dtype=torch.int64, device="cpu")


_order = _Order()


def stand_for(name: str, target: object) -> None:
    """Compiled code names its targets, so that it serves any model with the same shapes, in this run or the next."""
    _targets[name] = target


def start(target: str, method: str, tensors: list[Tensor], settings: Any, shape: Sequence[int]) -> Callable[[], Tensor]:
    """``method(*tensors, *settings)`` of a target, which gives a new tensor of that shape, or a function that does."""
    ticket = _order.last = torch.ops.diffpace.start(_order.last, target, method, tensors, repr(settings))
    finished: list[Tensor] = []

    def wait() -> Tensor:
        if not finished:  # given the inputs again, so that their memory is not reused while they travel
            result, _order.last = torch.ops.diffpace.finish(_order.last, ticket, tensors, list(shape))
            finished.append(result)
        return finished[0]

    return wait


@lru_cache(maxsize=4096)
def _settings(spelling: str) -> tuple[Any, ...]:
    return ast.literal_eval(spelling)


def _start(_after: Tensor, target: str, method: str, tensors: list[Tensor], settings: str) -> Tensor:
    result, ticket = getattr(_targets[target], method)(*tensors, *_settings(settings)), next(_tickets)
    _pending[ticket] = result if callable(result) else lambda: result
    return torch.tensor([ticket], device="cpu")


def _finish(_after: Tensor, ticket: Tensor, _inputs: list[Tensor], shape: list[int]) -> tuple[Tensor, Tensor]:
    return _pending.pop(ticket.tolist()[0])().contiguous().view(shape), ticket.clone()


_library = torch.library.Library("diffpace", "DEF")
_library.define("start(Tensor after, str target, str method, Tensor[] tensors, str settings) -> Tensor")
_library.define("finish(Tensor after, Tensor ticket, Tensor[] tensors, SymInt[] shape) -> (Tensor, Tensor)")
for _name, _real, _fake in (
    ("start", _start, lambda after, *_: torch.empty_like(after)),
    ("finish", _finish, lambda after, _, tensors, shape: (tensors[0].new_empty(shape), torch.empty_like(after))),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"diffpace::{_name}", _fake, lib=_library)
