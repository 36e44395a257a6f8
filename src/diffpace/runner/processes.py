"""One job's workers on this machine, started and watched by the process layer of torch's elastic launcher."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, Std, start_processes

from diffpace.runner import forking, stalls
from diffpace.runner.channel import Channel, Failure

GRACE_SECONDS = 5
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Seat(NamedTuple):
    """A worker's place, under the names of torchrun's variables."""

    rank: int
    local_rank: int
    world_size: int
    local_world_size: int


class Workers:
    def __init__(self, processes: PContext, first_rank: int, channel: Channel, logs: Path) -> None:
        self._processes, self._first_rank, self._channel, self._logs = processes, first_rank, channel, logs
        self.first_log = Path(processes.stderrs[0])
        self._have_ended = False

    def have_ended(self) -> bool:
        """Reports those that died."""
        if self._have_ended:
            return True
        result = self._processes.wait(timeout=0)
        for index, death in result.failures.items() if result else ():
            rank = self._first_rank + index
            if death.exitcode < 0:
                hint = ", most likely for lack of memory" if death.exitcode == -signal.SIGKILL else ""
                self._channel.report_death(Failure("failed", f"Rank {rank} was ended by {death.signal_name()}{hint}."))
            else:
                log = Path(self._processes.stderrs[index])
                details = log.read_text(errors="replace")[-4000:] if log.exists() else ""
                message = f"Rank {rank} exited with status {death.exitcode}."
                self._channel.report_failure(Failure("failed", message, details))
        self._have_ended = result is not None
        return self._have_ended

    def locate(self) -> dict[int, stalls.Whereabouts]:
        processes = {self._first_rank + index: process for index, process in self._processes.pids().items()}
        return stalls.find(self._logs, processes)


@contextmanager
def started(
    seats: list[Seat], channel: Channel, address: tuple[str, int], logs: Path, *, loopback_only: bool
) -> Iterator[Workers]:
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # failures are told once, by us
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.CRITICAL)
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if loopback_only and sys.platform == "linux" else ()
    interfaces = {name: os.environ.get(name, "lo") for name in names}
    environments = {
        index: interfaces | {name.upper(): str(value) for name, value in seat._asdict().items()}
        for index, seat in enumerate(seats)
    }
    logs.mkdir()
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    processes = start_processes(
        "diffpace",
        _enter_worker,
        args=dict.fromkeys(environments, (address, channel.launch, logs)),
        envs=environments,
        logs_specs=DefaultLogsSpecs(log_dir=str(logs), redirects=Std.ALL),
        start_method=forking.start_method(),
    )
    try:
        for number, handler in handlers.items():  # the workers watch their parent, so it may simply end
            signal.signal(number, handler)
        yield Workers(processes, seats[0].rank, channel, logs)
    finally:
        processes.close(timeout=GRACE_SECONDS)


def _enter_worker(*args: Any) -> None:
    from diffpace.runner.worker import work

    work(*args)
