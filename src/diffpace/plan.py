"""The Plan: one immutable value, with one spelling, that says how a model runs."""

import difflib
import math
import re
from dataclasses import dataclass, fields
from typing import Literal, Self

from diffpace.errors import PlanError

AXES = ("dp", "cfg", "ring", "ulysses", "tp")
"""The mesh's axes, outermost first. Neighbouring ranks share the last ones, which talk the most."""

MAX_DEVICES = 65536

_DEGREES = (*AXES, "fsdp")
_SWITCHES = ("overlap", "tuned")
_CHOICES = {
    "encoder": ("split", "whole"),
    "vae": ("split", "whole"),
    "engine": ("diffpace", "stock", "diffusers", "cache-dit"),
}
_SWITCH_WORDS = {"on": True, "true": True, "off": False, "false": False}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a model runs. ``Plan.parse("tp=2,ulysses=2")`` equals ``Plan(tp=2, ulysses=2)``."""

    dp: int = 1
    cfg: int = 1
    tp: int = 1
    ulysses: int = 1
    ring: int = 1
    fsdp: int = 1
    encoder: Literal["split", "whole"] | None = None
    """None splits the text encoders that can be split; ``"split"`` also refuses a pipeline that has none."""
    vae: Literal["split", "whole"] | None = None
    overlap: bool = True
    tuned: bool = True
    engine: Literal["diffpace", "stock", "diffusers", "cache-dit"] = "diffpace"

    def __post_init__(self) -> None:
        for field in fields(self):
            _check_value(field.name, getattr(self, field.name))
        if self.devices > MAX_DEVICES:
            raise PlanError(f"{self} needs {self.devices} devices, and the limit is {MAX_DEVICES}. Lower a degree.")
        if self.engine == "stock" and str(self) != "engine=stock":
            raise PlanError(f"{self}: stock diffusers takes no other key. Drop engine=stock to use them.")
        copies = self.devices // self.tp
        if copies % self.fsdp:
            hint = f"dp={self.fsdp}," + (f"tp={self.tp}," if self.tp > 1 else "") + f"fsdp={self.fsdp}"
            raise PlanError(
                f"fsdp={self.fsdp} adds no device: it must divide the number of ranks that hold the same weights, "
                f"which is {copies} here. Try {hint}."
            )

    @property
    def devices(self) -> int:
        return math.prod(getattr(self, axis) for axis in AXES)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read comma-separated ``key=value`` items. A bare key means on; ``single`` is the plan with no keys."""
        items = [item.strip() for item in text.lower().split(",") if item.strip()]
        if not items:
            raise PlanError("The plan is empty. Write single, or keys such as ulysses=2,tp=2.")
        values: dict[str, object] = {}
        for item in items:
            if item == "single":
                continue
            key, has_value, word = (part.strip() for part in item.partition("="))
            if key in values:
                raise PlanError(f"The plan {text!r} gives {key} twice. Keep one.")
            values[key] = _read_value(key, word if has_value else None)
        plan = cls(**values)  # type: ignore[arg-type]
        if "single" in items and plan.devices > 1:
            raise PlanError(f"The plan {text!r} says single but needs {plan.devices} devices. Write {plan}.")
        return plan

    def __str__(self) -> str:
        changed = [(f.name, getattr(self, f.name)) for f in fields(self) if getattr(self, f.name) != f.default]
        return ",".join(f"{key}={'off' if value is False else value}" for key, value in changed) or "single"


def _read_value(key: str, word: str | None) -> object:
    """The value that a word spells, or the word itself, which `_check_value` then refuses."""
    if key in _SWITCHES:
        return True if word is None else _SWITCH_WORDS.get(word, word)
    if key in _DEGREES:
        return int(word) if word and re.fullmatch(r"[0-9]{1,9}", word) else word or ""
    if key in _CHOICES:
        return word or ""
    if key in _CHOICES["engine"]:
        raise PlanError(f"Unknown plan key {key!r}. Did you mean engine={key}?")
    keys = [field.name for field in fields(Plan)]
    nearest = difflib.get_close_matches(key, [*keys, "single"], n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"The keys are {', '.join(keys)}."
    raise PlanError(f"Unknown plan key {key!r}. {hint}")


def _check_value(key: str, value: object) -> None:
    if key in _DEGREES and (type(value) is not int or value < 1):
        raise PlanError(
            f"{key} takes a whole number from 1 up, such as {key}=2, not {value!r}. Commas separate a plan's keys."
        )
    if key in _SWITCHES and not isinstance(value, bool):
        raise PlanError(f"{key} is on or off, not {value!r}.")
    if key in _CHOICES and value not in _CHOICES[key] and (value is not None or key == "engine"):
        raise PlanError(f"{key} is one of {', '.join(_CHOICES[key])}, not {value!r}.")
