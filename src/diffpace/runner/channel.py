"""How a command and the workers of one launch talk: a few keys in torch's TCP store."""

from typing import Literal

import msgspec
import torch.distributed as dist


class Progress(msgspec.Struct, frozen=True):
    activity: str
    done: float = 0.0
    """The fraction of the running case."""


class Failure(msgspec.Struct, frozen=True):
    kind: Literal["input", "refused", "failed", "timeout"]
    """"input" refuses the whole command, and "refused" one plan."""
    message: str
    details: str = ""


class Channel:
    def __init__(self, store: dist.Store, launch: str) -> None:
        self.launch, self.store = launch, dist.PrefixStore(f"diffpace/{launch}", store)

    def put(self, key: str, message: object) -> None:
        self.store.set(key, msgspec.json.encode(message).decode())

    def get(self, key: str) -> bytes | None:
        return self.store.get(key) if self.store.check([key]) else None

    def report_progress(self, progress: Progress) -> None:
        self.put("progress", progress)

    def progress(self) -> Progress | None:
        return msgspec.json.decode(raw, type=Progress) if (raw := self.get("progress")) else None

    def report_failure(self, failure: Failure) -> None:
        """The first failure stays. The later ones are other ranks losing their peer."""
        self.store.compare_set("failure", "", msgspec.json.encode(failure).decode())

    def failure(self) -> Failure | None:
        raw = self.get("death") or self.get("failure")
        return msgspec.json.decode(raw, type=Failure) if raw else None

    def report_death(self, failure: Failure) -> None:
        """A rank that was killed outranks any report, since its peers notice before its launcher does."""
        self.put("death", failure)
