"""Runs each job on fresh workers, on one machine or on several.

On its own, the command starts all of a job's ranks. Under torchrun each of its processes starts one: the first leads,
and the others follow its orders. Either way a crash, or a peer's patches, ends with the job.
"""

import os
import re
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from importlib.metadata import version
from pathlib import Path

import msgspec
import torch.distributed as dist

from diffpace.errors import CaseError, InputError
from diffpace.plan import Plan
from diffpace.runner import processes, pulse, stalls
from diffpace.runner.channel import Channel, Failure, Progress
from diffpace.runner.processes import Seat, Workers
from diffpace.runner.request import Job

_POLL_SECONDS = 0.05
_LIBRARIES = ("diffpace", "torch", "diffusers", "transformers")
_TORCHS_CHATTER = re.compile(r"^(USDT|STAGE):|Assuming no hooks are registered")


class Launcher:
    """Use it as a context manager. Its `scratch` folder lasts as long as it does."""

    def __init__(self) -> None:
        self.under_torchrun = dist.is_torchelastic_launched()
        self.rank, self.world = 0, 0
        self.local_world = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._launches = 0
        self._logged: set[str] = set()  # a library's warning comes again with every run
        self._stack = ExitStack()

    def __enter__(self) -> "Launcher":
        self.scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="diffpace-")))
        if self.under_torchrun:
            self._store, self.rank, self.world = next(dist.rendezvous("env://"))
            self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            if self.rank == 0:
                self._stack.callback(self._dismiss_followers)
        else:
            listener = socket.create_server(("127.0.0.1", 0))  # left to itself, the store listens on every interface
            host, port = self._address = listener.getsockname()
            self._store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
        # torchrun's store outlives a command, so each one that a rank runs gets keys of its own.
        self._command = self._store.add(f"diffpace/commands/{self.rank}", 1)
        self._pulses = pulse.Pulses(self._store)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def machines(self) -> int:
        return int(os.environ.get("GROUP_WORLD_SIZE", 1)) if self.under_torchrun else 1

    def lead_or_follow(self, **asked: object) -> bool:
        """True on the first rank, once all were asked for the same. The others run its jobs, and then return."""
        asked["versions"] = {library: version(library) for library in _LIBRARIES}
        channel, ours = self._next_channel(), {name: msgspec.json.encode(each).decode() for name, each in asked.items()}
        if self.rank > 0:
            channel.put(f"asked/{self.rank}", ours)
            self._follow()
            return False
        for rank in range(1, self.world):
            if not (answers := self._answers(channel, "asked", [rank], patience=pulse.START_SECONDS)):
                raise CaseError(f"Rank {rank} never reported. Its machine's output says why.")
            theirs = msgspec.json.decode(answers[rank])
            if name := next((name for name in ours if theirs.get(name) != ours[name]), None):
                raise InputError(
                    f"Ranks 0 and {rank} disagree on the {name}. Run the same command, with the same files and "
                    "versions, on every machine."
                )
        return True

    def run(
        self, job: Job, on_progress: Callable[[Progress], None], on_log: Callable[[str], None]
    ) -> Iterator[bytes | Failure]:
        """Yields the first rank's report on each shape as it comes, and last a Failure if there is one."""
        timeout, devices, reports = job.request.timeout, Plan.parse(job.plan).devices, 0
        if silent := self._silent(range(devices)):
            yield Failure("failed", pulse.lost(silent))
            return
        channel = self._next_channel()
        channel.put("job", job)
        with self._workers(job, channel) as workers, ExitStack() as stack:
            stack.callback(channel.put, "stop", True)
            log = stack.enter_context(workers.first_log.open("a+", errors="replace"))
            log.seek(0)
            started = time.monotonic()
            while True:
                ended = workers.have_ended()
                failure = channel.failure()
                while report := channel.get(f"report/{reports}"):
                    yield report
                    channel.put(f"taken/{reports}", True)
                    reports += 1
                    started = time.monotonic()
                for line in log.readlines():
                    if line not in self._logged and not _TORCHS_CHATTER.search(line):
                        self._logged.add(line)
                        on_log(line)
                if progress := channel.progress():
                    on_progress(progress)
                if failure:
                    time.sleep(4 * _POLL_SECONDS)  # a killed rank's launcher may not have noticed yet
                    workers.have_ended()
                    failure = channel.failure()
                elif not ended and (silent := self._silent(range(devices))):
                    failure = Failure("failed", pulse.lost(silent))
                elif not ended and timeout and time.monotonic() - started > timeout:
                    places, stacks = stalls.describe(self._locate_all(workers, channel, devices), devices)
                    failure = Failure(
                        "timeout", f"Still running after {timeout:g} s. Raise --timeout.\n{places}", stacks
                    )
                if ended or failure:
                    break
                time.sleep(_POLL_SECONDS)
        if failure:
            yield failure

    def _follow(self) -> None:
        """Run this rank's worker for each job until dismissed."""
        dismissed = threading.Event()
        if self.machines > 1:
            pulse.keep_beating(self._address, self.rank, dismissed)
        try:
            while job := self._next_order(channel := self._next_channel()):
                if self.rank < Plan.parse(job.plan).devices and not channel.get("stop"):
                    self._serve(job, channel)
            dismissed.set()
            channel.put(f"left/{self.rank}", True)
        except dist.DistError:
            raise CaseError(pulse.lost_the_first(self._address, self.rank)) from None
        finally:
            dismissed.set()

    def _next_order(self, channel: Channel) -> Job | None:
        while (order := channel.get("job")) is None:
            time.sleep(4 * _POLL_SECONDS)
        return msgspec.json.decode(order, type=Job | None)

    def _serve(self, job: Job, channel: Channel) -> None:
        with self._workers(job, channel) as workers:
            while not workers.have_ended() and not channel.get("stop"):
                if channel.get("locate") and not channel.get(f"located/{self.rank}"):
                    channel.put(f"located/{self.rank}", workers.locate()[self.rank])
                time.sleep(4 * _POLL_SECONDS)

    def _locate_all(self, workers: Workers, channel: Channel, devices: int) -> dict[int, stalls.Whereabouts]:
        channel.put("locate", True)
        found = workers.locate()
        others = self._answers(channel, "located", set(range(devices)) - set(found), patience=processes.GRACE_SECONDS)
        return found | {rank: msgspec.json.decode(answer, type=stalls.Whereabouts) for rank, answer in others.items()}

    def _answers(self, channel: Channel, key: str, ranks: Iterable[int], *, patience: float) -> dict[int, bytes]:
        """Those that come in time, from ranks that are still there."""
        answers, deadline = {}, time.monotonic() + patience
        for rank in ranks:
            while not (answer := channel.get(f"{key}/{rank}")):
                if time.monotonic() > deadline or self._silent([rank]):
                    break
                time.sleep(_POLL_SECONDS)
            if answer:
                answers[rank] = answer
        return answers

    def _silent(self, ranks: Iterable[int]) -> list[int]:
        """On one machine torchrun itself ends everything when a process dies."""
        return self._pulses.silent(rank for rank in ranks if rank > 0) if self.machines > 1 else []

    def _next_channel(self) -> Channel:
        self._launches += 1
        return Channel(self._store, f"{self._command}-{self._launches}")

    def _dismiss_followers(self) -> None:
        channel = self._next_channel()
        channel.put("job", None)
        self._answers(channel, "left", range(1, self.world), patience=120)  # the store may end with this process

    def _workers(self, job: Job, channel: Channel) -> AbstractContextManager[Workers]:
        devices = Plan.parse(job.plan).devices
        seats = [Seat(rank, rank, devices, devices) for rank in range(devices)]
        if self.under_torchrun:
            local_rank = int(os.environ["LOCAL_RANK"])
            seats = [Seat(self.rank, local_rank, devices, min(self.local_world, devices - (self.rank - local_rank)))]
        logs = self.scratch / f"logs-{self._launches}"
        return processes.started(seats, channel, self._address, logs, loopback_only=self.machines == 1)
