"""What `doctor` runs, the most informative first: the default path, each kind of plan, speed, and then combinations."""

from dataclasses import dataclass
from typing import Literal

from diffpace.families.layers import attention
from diffpace.families.layers.attention import PYTORCH_KERNELS
from diffpace.plan import Plan
from diffpace.results.report.words import plan_name
from diffpace.results.schema import STOCK
from diffpace.workers.jobs.recording import LEAST_REPLAYED_STEPS

VERIFIED_BLOCKS, VERIFIED_STEPS = 2, LEAST_REPLAYED_STEPS
"""Plans are verified at the model's real width and size, with this few blocks of each list and steps."""

_HITTING_CACHE = "cache=dbcache,cache.fn=1,cache.warmup=1,cache.threshold=1,cache.max_run=1"
_FORECAST = "cache=forecast,cache.mask=11010"
_STALE_PATCHES = "patch=2,patch.warmup=1"


@dataclass(frozen=True)
class SelfTest:
    name: str
    task: Literal["attention", "sparse", "layers", "collectives"]
    plan: str


@dataclass(frozen=True)
class Verification:
    plan: str
    baseline: str = STOCK
    batch: int = 1
    lossy_limit: float = 0.0
    """For a plan that rounds to fewer bits: the relative error allowed in one step. An unrelated tensor has 1.4."""

    @property
    def name(self) -> str:
        name = self.plan if self.baseline == STOCK else f"{self.plan} against {self.baseline}"
        return name.replace(_HITTING_CACHE, "cache").replace(_FORECAST, "cache=forecast")


@dataclass(frozen=True)
class Timing:
    plan: str

    @property
    def name(self) -> str:
        return plan_name(self.plan)


Check = SelfTest | Verification | Timing


def checklist(gpus: int) -> list[Check]:
    kernels = [*PYTORCH_KERNELS, *filter(attention.is_installed, attention.LIBRARIES)]
    kernels = kernels if gpus else ["flash"]
    checks: list[Check] = [
        SelfTest("attention, by default", "attention", "single"),
        Verification("single"),
        SelfTest("fast layers of VAEs", "layers", "single"),
        SelfTest("collectives on 2 ranks", "collectives", "dp=2"),
        Verification("ulysses=2"),
        Verification("compile"),
        *(SelfTest(f"attention={name}", "attention", f"attention={name}") for name in kernels),
        Verification("tp=2"),
        Verification("ring=2,vae=split"),
        Verification("cfg=2", batch=2),
        Verification("dp=2,fsdp=2", batch=2),
        Verification(f"ulysses=2,{_HITTING_CACHE}", _HITTING_CACHE),
        Verification(f"ulysses=2,{_FORECAST}", _FORECAST),
        Verification(f"patch=2,patch.warmup={VERIFIED_STEPS}"),
        Verification(f"pp=2,pp.warmup={VERIFIED_STEPS}"),
        Verification("quant=fp8", lossy_limit=0.3),
        Timing(STOCK),
        Timing("single"),
        Timing("compile"),
        Timing("compile,engine=diffusers"),
        Verification("quant=fp8-w8a8,compile" if gpus else "quant=int8-w8a8", lossy_limit=0.3),
        *([Timing("compile,quant=fp8-w8a8")] if gpus else []),
        Verification("ulysses=2,compile", batch=2),
        Verification("ring=2,compile"),
        Verification("tp=2,compile"),
        Verification(f"compile,{_HITTING_CACHE}", _HITTING_CACHE),
        Verification("offload,offload.resident=0"),
        SelfTest("sparse=0.2", "sparse", "sparse=0.2"),
        Verification("graphs"),
        Verification("quant=int8-w8a8,graphs", "quant=int8-w8a8"),
        Verification("ulysses=2,compile,graphs"),
        Verification(f"tp=2,graphs,{_HITTING_CACHE}", _HITTING_CACHE),
        *([Timing("compile,graphs")] if gpus else []),
        Verification("quant=int8-w8a8,compile" if gpus else "quant=int8-w8a8", lossy_limit=0.3),
        Verification("ulysses=2,overlap=always"),
        Verification("tp=2,overlap=always"),
        Verification("tp=2,overlap=off"),
        Verification("ulysses=2,wire=fp8", lossy_limit=0.3),
        Verification("quant=int8", lossy_limit=0.3),
        Verification("tp=2,quant=nf4", "quant=nf4"),
        SelfTest("collectives on 4 ranks", "collectives", "dp=4"),
        Verification("ulysses=4"),
        Verification("ulysses=2,ring=2"),
        Verification("tp=2,ulysses=2,fsdp=2"),
        # Stale keys change the picture, so these are held against the same patches on fewer ranks.
        Verification(f"tp=2,{_STALE_PATCHES}", _STALE_PATCHES),
        Verification("tp=2,pp=2", "pp=2"),
        # Each takes minutes on a GPU: pinning a whole model's weights, and compiling with cache-dit's settings.
        *([Timing("offload")] if gpus else []),
        Timing("compile,engine=cache-dit"),
    ]
    if gpus > 1:
        everywhere = f"ulysses={gpus}"
        checks += [Verification(everywhere), Timing(everywhere)]
        checks += [
            Timing(f"{everywhere},compile"),
            Timing(f"{everywhere},compile,graphs"),
            Timing(f"{everywhere},compile,engine=cache-dit"),
        ]
    return list(dict.fromkeys(checks))


def time_limit(check: Check) -> float:
    """The seconds after which one of its runs counts as hung."""
    if isinstance(check, Timing):
        return 600
    return 300 if Plan.parse(check.plan).compile else 120
