"""The plans that someone would really run on some devices of one kind, each with its estimate."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from diffpace.errors import PlanError
from diffpace.plan import Plan, variants
from diffpace.planner.estimator import Estimator
from diffpace.planner.space import divisors, layouts
from diffpace.results.search import Dropped, Estimate

_WORTH_A_KEY = 0.99
_SWITCHES = {"encoder": "whole", "vae": "whole"}
_FORECAST: dict[str, Any] = {"cache": "forecast"}
_DBCACHE: dict[str, Any] = {"cache": "dbcache"}


class Ranking:
    def __init__(self, estimator: Estimator, on_plan: Callable[[Plan], None], *, hit_rate: float = 0.5) -> None:
        """`on_plan` is told of each plan before its dry run."""
        self._estimator, self._on_plan, self._hit_rate = estimator, on_plan, hit_rate
        self.found: dict[Plan, Estimate] = {}
        self.dropped: list[Dropped] = []

    def add_layouts(self, devices: int, base: Plan, *, exact: bool = False, explains: bool = True) -> None:
        """Each that is worth a dry run. Where one does not fit, also with its weights sharded or offloaded."""
        plans, dropped = layouts(devices, base, self._estimator)
        self.dropped += [each for each in dropped if explains and each not in self.dropped]
        plans = [plan for plan in plans if not exact or plan.patch * plan.pp == 1]
        priced = [plan for plan in plans if self.price(plan, explains=explains)]
        too_large = [plan for plan in priced if not self.found[plan].fits and plan.patch * plan.pp == 1]
        if too_large and not base.offload:
            self._make_fit(min(too_large, key=lambda plan: self.found[plan].seconds))

    def refine(self, plan: Plan) -> Plan:
        """With the switches that make it faster."""
        for key, value in _SWITCHES.items() if plan.devices > 1 else ():
            if getattr(plan, key) is None:
                other = self.price(switched := replace(plan, **{key: value}), explains=False)  # type: ignore[arg-type]
                if other and other.fits and other.seconds < _WORTH_A_KEY * self.found[plan].seconds:
                    plan = switched
                else:
                    self.found.pop(switched, None)
        return plan

    def add_lossy_variants(self, plan: Plan) -> None:
        """8-bit matmuls, each cache, and the first two together."""
        formats = self._estimator.scaled_formats
        quantizes = bool(formats) and plan.compile and not plan.quant
        quantized: list[dict[str, Any]] = [{"quant": formats[0], "fsdp": 1}] if quantizes else []
        cached = [] if plan.cache else [_FORECAST, _DBCACHE, *(each | _FORECAST for each in quantized)]
        for change in (*quantized, *cached):
            for variant in variants(plan, [change]):
                self.price(variant)

    def fastest(self, plans: Iterable[Plan]) -> Plan | None:
        """Of those that fit, and that keep no stale keys."""
        usable = (plan for plan in plans if self.found[plan].fits and plan.patch * plan.pp == 1)
        return min(usable, key=lambda plan: self.found[plan].seconds, default=None)

    def price(self, plan: Plan, *, explains: bool = True) -> Estimate | None:
        if plan not in self.found:
            self._on_plan(plan)
            try:
                self.found[plan] = self._estimator.estimate(plan, crops=True, hit_rate=self._hit_rate)
            except PlanError as error:
                dropped = Dropped(plan=str(plan), reason=" ".join(str(error).split()))
                if explains and dropped not in self.dropped:
                    self.dropped.append(dropped)
        return self.found.get(plan)

    def _make_fit(self, plan: Plan) -> None:
        """More FSDP than the weights need only adds traffic."""
        for fsdp in divisors(plan.devices // plan.tp)[1:]:
            priced = [self.price(each, explains=False) for each in variants(plan, [{"fsdp": fsdp}])]
            if not any(priced) or any(each and each.fits for each in priced):
                break
        with suppress(PlanError):
            self.price(self._estimator.offloaded(plan), explains=False)


def rank_up_to(ranking: Ranking, devices: int, base: Plan, *, compiles: bool) -> None:
    """Fewer devices than were offered are tried too, since they cost less and can even be faster."""
    keys = replace(base, compile=base.compile or compiles)
    for count in reversed(divisors(devices)):
        ranking.add_layouts(count, keys, exact=count < devices, explains=count == devices)
    if not ranking.found and keys != base:  # the model has no blocks to compile
        ranking.dropped.clear()
        return rank_up_to(ranking, devices, base, compiles=False)
    by_count = [ranking.fastest([plan for plan in ranking.found if plan.devices == n]) for n in divisors(devices)]
    if not (leaders := [plan for plan in by_count if plan is not None]):
        return ranking.add_lossy_variants(keys) if keys in ranking.found else None
    fastest = ranking.fastest(leaders) or leaders[0]
    ranking.add_lossy_variants(fastest if fastest == leaders[0] else ranking.refine(fastest))
    ranking.add_lossy_variants(leaders[0])
    for plan in dict.fromkeys((fastest, leaders[0])) if keys != base else ():
        ranking.price(replace(plan, compile=False), explains=False)
    return None
