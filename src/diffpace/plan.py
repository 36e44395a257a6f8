"""The Plan: one immutable value, with one spelling, that says how a model runs."""

import difflib
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self

from diffpace.errors import PlanError

AXES = ("dp", "cfg", "pp", "patch", "ring", "ulysses", "tp")
"""The mesh's axes, outermost first. Neighbouring ranks share the last ones, which talk the most."""

MAX_DEVICES = 65536

Format = Literal["fp8", "int8", "nf4"]

_APPROXIMATE = ("patch", "pp", "cache", "quant", "wire", "steps")
_EXCLUSIONS = (
    ("patch", "pp", "Both reuse keys from the step before"),
    ("patch", "ring", "Both bring a rank the others' keys"),
    ("pp", "ring", "A stage keeps all keys, which a ring exists to avoid"),
    ("pp", "fsdp", "A stage already holds only its own blocks"),
    ("patch", "cache", "A skipped block would leave keys that are several steps old"),
    ("pp", "cache", "A hit would leave the later stages idle"),
)


class _Kind(NamedTuple):
    """What a key takes."""

    wanted: str
    read: Callable[[str], object]
    """From the typed word, which is empty for a bare key. A ValueError leaves the word for `accepts` to refuse."""
    accepts: Callable[[Any], bool]


def _key(kind: _Kind, default: object) -> Any:
    return field(default=default, metadata={"kind": kind})


def _whole(lowest: int, default: int | None) -> Any:
    def read(word: str) -> object:
        if default is None and word in ("off", "-1"):
            return None
        return int(word) if re.fullmatch(r"[0-9]{1,9}", word) else word

    wanted = f"takes a whole number from {lowest} up"
    return _key(_Kind(wanted, read, lambda value: type(value) is int and lowest <= value < 10**9), default)


def _amount(default: float | None) -> Any:
    def read(word: str) -> object:
        return None if default is None and word in ("off", "-1") else float(word)

    def accepts(value: Any) -> bool:
        return type(value) in (int, float) and 0 <= value < math.inf

    return _key(_Kind("takes a number from 0 up, with a decimal point", read, accepts), default)


def _switch(default: bool) -> Any:
    words = {"": True, "on": True, "true": True, "off": False, "false": False}
    return _key(_Kind("is on or off", lambda word: words.get(word, word), lambda value: type(value) is bool), default)


def _choice(*choices: str, default: str | None = None, can_be_off: bool = False) -> Any:
    words: dict[str, str | None] = {"off": None} if can_be_off else {}
    if len(choices) == 1:
        words |= dict.fromkeys(("", "on"), choices[0])
    wanted = f"is one of {', '.join(choices)}" if len(choices) > 1 else f"is {choices[0]}"
    return _key(_Kind(wanted, lambda word: words.get(word, word), lambda value: value in choices), default)


_MASK = _Kind(
    "takes a 1 for each step that must be computed and a 0 for the others, such as 1110100",
    str,
    lambda value: isinstance(value, str) and re.fullmatch("[01]+", value) is not None,
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """How a model runs. ``Plan.parse("tp=2,cache=dbcache,cache.fn=1")`` is ``Plan(tp=2, cache="dbcache", cache_fn=1)``.

    docs/plans.md describes each key.
    """

    dp: int = _whole(1, 1)
    cfg: int = _whole(1, 1)
    tp: int = _whole(1, 1)
    ulysses: int = _whole(1, 1)
    ring: int = _whole(1, 1)
    patch: int = _whole(1, 1)
    patch_warmup: int = _whole(1, 5)
    pp: int = _whole(1, 1)
    pp_warmup: int = _whole(1, 1)
    pp_patches: int | None = _whole(1, None)
    """None is one for each stage."""
    fsdp: int = _whole(1, 1)
    encoder: Literal["split", "whole"] | None = _choice("split", "whole")
    """None splits the text encoders that can be split; ``"split"`` also refuses a pipeline that has none."""
    vae: Literal["split", "whole"] | None = _choice("split", "whole")
    overlap: bool = _switch(True)
    tuned: bool = _switch(True)
    compile: bool = _switch(False)
    attention: str | None = _choice("flash", "cudnn", "efficient", "flash-attn", "flash-attn-3", "sage")
    """None is the fastest exact kernel that is present."""
    cache: Literal["dbcache"] | None = _choice("dbcache", can_be_off=True)
    cache_fn: int = _whole(1, 8)
    cache_bn: int = _whole(0, 0)
    cache_threshold: float = _amount(0.08)
    cache_warmup: int = _whole(0, 8)
    cache_warmup_interval: int = _whole(1, 1)
    cache_max_hits: int | None = _whole(0, None)
    cache_max_run: int | None = _whole(0, None)
    cache_max_total_distance: float | None = _amount(None)
    cache_mask: str | None = _key(_MASK, None)
    cache_policy: Literal["dynamic", "static"] = _choice("dynamic", "static", default="dynamic")
    cache_taylor: int = _whole(0, 0)
    quant: Format | None = _choice("fp8", "int8", "nf4", can_be_off=True)
    quant_encoder: Format | None = _choice("fp8", "int8", "nf4", can_be_off=True)
    wire: Literal["fp8"] | None = _choice("fp8", can_be_off=True)
    steps: int | None = _whole(1, None)
    engine: Literal["diffpace", "stock", "diffusers", "cache-dit"] = _choice(
        "diffpace", "stock", "diffusers", "cache-dit", default="diffpace"
    )

    def __post_init__(self) -> None:
        for key, each in _FIELDS.items():
            kind, value = each.metadata["kind"], getattr(self, each.name)
            if not kind.accepts(value) and not (value is None and each.default is None):
                hint = " Commas separate a plan's keys." if "=" in str(value) else ""
                raise PlanError(f"{key} {kind.wanted}, not {value!r}.{hint}")
        self._check_degrees()
        self._check_company()

    @property
    def devices(self) -> int:
        return math.prod(getattr(self, axis) for axis in AXES)

    @property
    def is_exact(self) -> bool:
        """Whether the output is stock's, to rounding."""
        return self.attention != "sage" and not any(key.partition(".")[0] in _APPROXIMATE for key in self._given())

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read comma-separated ``key=value`` items. A bare key means on; ``single`` is the plan with no keys."""
        items = [item.strip() for item in text.lower().split(",") if item.strip()]
        if not items:
            raise PlanError("The plan is empty. Write single, or keys such as ulysses=2,tp=2.")
        values: dict[str, Any] = {}
        for item in items:
            if item == "single":
                continue
            key, has_value, word = (part.strip() for part in item.partition("="))
            if key not in _FIELDS:
                raise PlanError(f"Unknown plan key {key!r}. {_hint(key)}")
            if (name := _FIELDS[key].name) in values:
                raise PlanError(f"The plan {text!r} gives {key} twice. Keep one.")
            values[name] = word
            if word or not has_value:
                with suppress(ValueError):
                    values[name] = _FIELDS[key].metadata["kind"].read(word)
        if values.get("quant_encoder") in ("", "on") and values.get("quant"):
            values["quant_encoder"] = values["quant"]
        plan = cls(**values)
        if "single" in items and plan.devices > 1:
            raise PlanError(f"The plan {text!r} says single but needs {plan.devices} devices. Write {plan}.")
        return plan

    def __str__(self) -> str:
        return ",".join(_spell(key, value) for key, value in self._given().items()) or "single"

    def __repr__(self) -> str:
        return f"Plan({', '.join(f'{_FIELDS[key].name}={value!r}' for key, value in self._given().items())})"

    def _given(self) -> dict[str, Any]:
        """The keys that are not at their defaults."""
        return {key: value for key, each in _FIELDS.items() if (value := getattr(self, each.name)) != each.default}

    def _check_degrees(self) -> None:
        if self.devices > MAX_DEVICES:
            raise PlanError(f"{self} needs {self.devices} devices, and the limit is {MAX_DEVICES}. Lower a degree.")
        copies = self.devices // self.tp
        if copies % self.fsdp:
            hint = f"dp={self.fsdp}," + (f"tp={self.tp}," if self.tp > 1 else "") + f"fsdp={self.fsdp}"
            raise PlanError(
                f"fsdp={self.fsdp} adds no device: it must divide the number of ranks that hold the same weights, "
                f"which is {copies} here. Try {hint}."
            )

    def _check_company(self) -> None:
        """Keys that would do nothing without another, or that contradict one."""
        given = self._given()
        if self.engine == "stock" and len(given) > 1:
            raise PlanError(f"{self}: stock diffusers takes no other key. Drop engine=stock to use them.")
        for key in given:
            owner = key.partition(".")[0]
            if owner not in given and owner != "quant":
                raise PlanError(f"{key} does nothing alone. Add {owner}={'dbcache' if owner == 'cache' else 2}.")
        for one, other, reason in _EXCLUSIONS:
            if one in given and other in given:
                raise PlanError(f"{one} and {other} do not combine. {reason}. Keep one.")
        if self.quant and self.fsdp > 1:
            raise PlanError("fsdp cannot spread quantized weights. Use tp with quant, or fsdp without it.")
        if self.wire and self.ulysses * self.ring * self.patch == 1:
            raise PlanError("wire compresses the exchanges of ulysses, ring and patch. Add one of them.")
        if self.cache_policy == "static" and self.cache_mask is None:
            raise PlanError("cache.policy=static follows a mask. Add one, such as cache.mask=1110100.")


_FIELDS = {each.name.replace("_", ".", 1): each for each in fields(Plan)}
KEYS = tuple(_FIELDS)


def _spell(key: str, value: object) -> str:
    if isinstance(value, bool):
        return key if value else f"{key}=off"
    return f"{key}={repr(value + 0.0).removesuffix('.0') if isinstance(value, float) else value}"


def _hint(key: str) -> str:
    if key.isdecimal():
        return "A comma separates keys, so write a fraction with a point, as in 0.08."
    for name in ("engine", "cache", "quant"):
        if _FIELDS[name].metadata["kind"].accepts(key):
            return f"Did you mean {name}={key}?"
    nearest = [name for name in KEYS if name.partition(".")[2] == key]
    nearest = nearest or difflib.get_close_matches(key, [*KEYS, "single"], n=1, cutoff=0.5)
    return f"Did you mean {' or '.join(nearest)}?" if nearest else f"The keys are {', '.join(KEYS)}."
