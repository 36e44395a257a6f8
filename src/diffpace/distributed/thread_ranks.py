"""Two ranks as threads of one process, with no process group. A family's proof runs the real engine on them."""

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from diffpace.distributed.collectives import Axis, Pending
from diffpace.distributed.links import Link
from diffpace.distributed.mesh import Mesh, assemble_mesh
from diffpace.plan import Plan

T = TypeVar("T")

_CPU = torch.device("cpu")
_LONGEST_WAIT = 120
"""Seconds. Only ranks that wait for each other take so long."""


class _PeerEnded(Exception):
    pass


class _Mailbox:
    """A rank runs only while it holds `turn`, which it gives up to wait for a message. So the ranks never race."""

    def __init__(self) -> None:
        self.turn, self.has_a_rank_ended = threading.Condition(), False
        self._messages: dict[Hashable, Tensor] = {}

    def put(self, label: Hashable, tensor: Tensor) -> None:
        self._messages[label] = tensor.clone()
        self.turn.notify()

    def take(self, label: Hashable) -> Tensor:
        self.turn.wait_for(lambda: label in self._messages or self.has_a_rank_ended, _LONGEST_WAIT)
        if label not in self._messages:
            raise _PeerEnded("the ranks made different exchanges")
        return self._messages.pop(label)


class _ThreadAxis(Axis):
    def __init__(self, name: str, index: int, mailbox: _Mailbox) -> None:
        super().__init__(name, device=_CPU)
        self.ranks, self.size, self.index, self.link = [0, 1], 2, index, Link(math.inf, is_between_gpus=False)
        self._mailbox = mailbox
        self._numbers: dict[Hashable, itertools.count[int]] = defaultdict(itertools.count)

    def register_for_compiled_code(self) -> None:
        """Nothing is compiled here, and the name may belong to a real axis."""

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        return self.all_gather(tensor)[source]

    def all_to_all(self, flat: Tensor, send: list[int], receive: list[int]) -> Pending:
        chunks = flat.split(send)
        arrived = torch.cat(self._swap(chunks[self.index], chunks[1 - self.index]))
        return lambda: arrived

    def _start(self, op: str, sent: Tensor, result: Tensor, launch: Any, **more: int) -> Pending:
        if op == "recv":
            label = self._label("transfer", 1 - self.index)
            return cache(lambda: result.copy_(self._mailbox.take(label).view(result.shape)))
        if op == "send" and sent is result:
            self._mailbox.put(self._label("transfer", self.index), sent)
        else:
            by_rank = torch.stack(self._swap(sent, sent))
            result.copy_({"all_reduce": by_rank.sum(0), "all_gather": by_rank}[op].view(result.shape))
        return lambda: result

    def _swap(self, kept: Tensor, given: Tensor) -> list[Tensor]:
        """What this rank keeps and what the other gives, in rank order."""
        self._mailbox.put(self._label("collective", self.index), given)
        pair = [kept, self._mailbox.take(self._label("collective", 1 - self.index))]
        return pair[::-1] if self.index else pair

    def _label(self, kind: str, sender: int) -> Hashable:
        """That of a sender's next message. Both ranks count alike."""
        return self.name, kind, sender, next(self._numbers[kind, sender])


def on_thread_ranks(plan: Plan, function: Callable[[Mesh], T]) -> list[T]:
    """What the function returns on each rank of a plan for one or two devices. Raises the first rank's own error."""
    mailbox = _Mailbox()

    def run(rank: int) -> T:
        mesh = assemble_mesh(plan, _CPU, lambda name, _: _ThreadAxis(name, rank, mailbox), own_images=False)
        with mailbox.turn, torch.no_grad():
            try:
                return function(mesh)
            finally:
                mailbox.has_a_rank_ended = True
                mailbox.turn.notify()

    with ThreadPoolExecutor(plan.devices) as threads:
        outcomes = [threads.submit(run, rank) for rank in range(plan.devices)]
    for outcome in outcomes:
        if (error := outcome.exception()) and not isinstance(error, _PeerEnded):
            raise error
    return [outcome.result() for outcome in outcomes]
