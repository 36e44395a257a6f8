"""Two runs, case by case: what changed, and whether that is more than noise."""

from collections import Counter
from collections.abc import Iterator
from statistics import median
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from diffpace.errors import InputError
from diffpace.results.cases import Identity, identity
from diffpace.results.schema import FORMAT, Case, Result, Status
from diffpace.results.uncertainty import ratio_interval

INVISIBLE_PSNR = 60.0
"""Above this the error is less than that of rounding to 8 bits, and it moves with the order of sums."""

_PSNR_NOISE = 0.5
_PROCESS_MEMORY_NOISE = 32 << 20
"""On a CPU the peak is the whole process's, which differs a little from one start to the next."""

Outcome = Literal["better", "same", "worse", "unsure"]


class Change(Struct, kw_only=True):
    before: float
    after: float
    change: float
    """As a fraction of `before`."""
    interval: tuple[float, float] | None = None
    outcome: Outcome


class Pair(Struct, kw_only=True):
    plan: str
    width: int | None
    height: int | None
    frames: int | None
    steps: int | None
    batch: int
    dtype: str
    offloaded: bool
    status_before: Status | None
    status_after: Status | None
    seconds: Change | None = None
    peak_memory_bytes: Change | None = None
    psnr: Change | None = None
    losses: list[Literal["speed", "memory", "quality", "status"]] = []


class Comparison(Struct, kw_only=True):
    format: int = FORMAT
    fail_above: float | None
    passed: bool | None
    """None without a limit."""
    cases: list[Pair]
    warnings: list[str]


def compare(before: Result, after: Result, fail_above: float | None = None) -> Comparison:
    on_cpu = any(device.kind == "cpu" for device in after.environment.devices)
    matches = list(_match(before.cases, after.cases))
    if not any(old and new and old.status == "ok" for old, new in matches):
        raise InputError(
            f"The runs have no timed case in common. The first has {_some(before)}; the second has {_some(after)}.\n"
            "Cases match by plan, size, steps, batch and dtype."
        )
    pairs = [_pair(old, new, fail_above or 0.0, on_cpu) for old, new in matches]
    warnings = [*_differences(before, after, matches), *_doubts(pairs, fail_above)]
    passed = None if fail_above is None else not any(pair.losses for pair in pairs)
    return Comparison(fail_above=fail_above, passed=passed, cases=pairs, warnings=warnings)


def _match(before: list[Case], after: list[Case]) -> Iterator[tuple[Case | None, Case | None]]:
    left = list(after)
    for old in before:
        exact = (new for new in left if identity(new) == identity(old))
        new = next(exact, None) or next((new for new in left if _could_be(old, new)), None)
        left = [each for each in left if each is not new]
        yield old, new
    yield from ((None, new) for new in left)


def _could_be(old: Case, new: Case) -> bool:
    """A case that never ran does not know what the pipeline would have chosen for its size and steps."""
    return all(
        ours == theirs or (ours is None and not old.seconds) or (theirs is None and not new.seconds)
        for name, ours, theirs in zip(Identity._fields, identity(old), identity(new), strict=True)
        if name != "offloaded" or (old.seconds and new.seconds)
    )


def _pair(old: Case | None, new: Case | None, limit: float, on_cpu: bool) -> Pair:
    known = old if old and (old.seconds or not new) else new
    assert known
    pair = Pair(
        **identity(known)._asdict(), status_before=old.status if old else None, status_after=new.status if new else None
    )
    if not (old and new and old.status == "ok"):
        return pair
    if new.status != "ok":
        pair.losses.append("status")
        return pair
    pair.seconds = _speed(old, new, limit)
    if old.peak_memory_bytes and new.peak_memory_bytes:
        noise = _PROCESS_MEMORY_NOISE if on_cpu else 0
        pair.peak_memory_bytes = _level(max(old.peak_memory_bytes), max(new.peak_memory_bytes), limit, noise, worse=+1)
    if old.quality and new.quality and not new.baseline:
        then, now = (min(case.quality.psnr, INVISIBLE_PSNR) for case in (old, new) if case.quality)
        pair.psnr = _level(then, now, limit, _PSNR_NOISE, worse=-1)
    for loss, change in (("speed", pair.seconds), ("memory", pair.peak_memory_bytes), ("quality", pair.psnr)):
        if change and change.outcome == "worse":
            pair.losses.append(loss)  # type: ignore[arg-type]
    return pair


def _speed(old: Case, new: Case, limit: float) -> Change:
    """A change counts if the medians differ by more than the limit, and its interval leaves out no change at all."""
    then, now = median(old.seconds), median(new.seconds)
    ends = ratio_interval(new, old)
    change, interval = now / then - 1, ends and (ends[0] - 1, ends[1] - 1)
    outcome: Outcome = "same"
    if abs(change) > limit:
        is_significant = interval and not interval[0] <= 0 <= interval[1]
        outcome = "unsure" if not is_significant else "worse" if change > 0 else "better"
    return Change(before=then, after=now, change=change, interval=interval, outcome=outcome)


def _level(then: float, now: float, limit: float, noise: float, *, worse: int) -> Change:
    """For what is measured once, and hardly varies."""
    change = (now - then) / (abs(then) or 1)
    outcome: Outcome = "same"
    if abs(change) > limit and abs(now - then) > noise:
        outcome = "worse" if change * worse > 0 else "better"
    return Change(before=then, after=now, change=change, outcome=outcome)


def _some(result: Result) -> str:
    timed = [case for case in result.cases if case.status == "ok"]
    names = [f"{c.plan} at {c.width}x{c.height}, {c.steps} steps, batch {c.batch}, {c.dtype}" for c in timed[:1]]
    return "".join(names) + (f" and {len(timed) - 1} more" if len(timed) > 1 else "") or "none"


def _differences(before: Result, after: Result, matches: list[tuple[Case | None, Case | None]]) -> Iterator[str]:
    """What else, besides the code under test, could explain a change."""
    circumstances = _circumstances(after)
    for kind, then in _circumstances(before).items():
        now, changes = circumstances[kind], []
        for name in then | now:
            unknown = (name not in then and before.source) or (name not in now and after.source)
            if then.get(name) != now.get(name) and not unknown:
                old, new = (str(side.get(name, "none")) for side in (then, now))
                changes.append(f"{name} was {old}, now {new}" if len(old + new) < 200 else f"{name} changed")
        if changes:
            yield f"The {kind} differ: {'; '.join(changes)}."
    for source in dict.fromkeys(filter(None, (before.source, after.source))):
        yield f"{source}'s file names no machine and holds no memory or quality. Check that the machines are alike."
    threads = {(old.threads, new.threads) for old, new in matches if old and new and old.threads and new.threads}
    for old_threads, new_threads in sorted(each for each in threads if each[0] != each[1]):
        yield f"The environments differ: threads was {old_threads}, now {new_threads}."


def _circumstances(result: Result) -> dict[str, dict[str, Any]]:
    environment = result.environment
    devices = Counter(device.name for device in environment.devices)
    machine = {
        "devices": " and ".join(f"{count} x {name}" for name, count in devices.items()),
        "cores": environment.cores,
        "machines": environment.machines if devices else None,
        "platform": environment.platform,
        "backend": environment.backend,
        "topology": environment.topology,
    }
    kinds: dict[str, dict[str, Any]] = {
        "environments": machine | environment.versions,
        "models": asdict(result.model),
        "inputs": {} if result.source else asdict(result.inputs) | {"seed": str(result.inputs.seed)},
    }
    return {kind: {name: value for name, value in values.items() if value} for kind, values in kinds.items()}


def _doubts(pairs: list[Pair], limit: float | None) -> Iterator[str]:
    if gone := sum(pair.status_after is None for pair in pairs):
        yield f"The second run lacks {gone} of the first's cases, so they were not judged."
    for pair in pairs:
        if limit is not None and (time := pair.seconds) and time.outcome == "unsure" and time.change > 0:
            cause = "within the noise of its runs" if time.interval else "from one timing on each side"
            yield (
                f"{pair.plan} at {pair.width}x{pair.height} looks {time.change:.0%} slower, but that is {cause}, "
                "so it fails no gate. Raise --repeat or --rounds."
            )
