"""What the commands share: the checks before any work, and running one plan's job until each shape has an outcome."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from msgspec.structs import replace

from diffpace.errors import InputError
from diffpace.plan import Plan
from diffpace.report.progress import Display
from diffpace.runner import launch, machine
from diffpace.runner.channel import Failure
from diffpace.runner.request import Job, Request

STOCK = Plan(engine="stock")
OFFLOAD = "offload"


class Session:
    def __init__(self, launcher: launch.Launcher, request: Request, plans: list[Plan], display: Display) -> None:
        from diffpace.runner import preflight, sources  # slow imports, while the workers' server does its own

        self.launcher, self.display = launcher, display
        self._jobs = 0
        request = replace(request, dtype=request.dtype or machine.default_dtype())
        self.warnings = preflight.check_devices(plans, request.threads, launcher)
        with display.task("checking the model"):
            self.findings = preflight.check_request(request, plans)
        is_random = request.model.name.startswith(sources.PRESET) or request.model.controlnet == "random"
        model = replace(request.model, pipeline=self.findings.pipeline, random_weights=is_random)
        self.request = replace(request, model=model)

    def fetch_weights(self) -> None:
        """Apart from loading, so that the first plan's load time holds no download."""
        from diffpace.runner import sources

        if not self.request.model.name.startswith(sources.PRESET) and not sources.is_function(self.request.model):
            sources.locate(self.request.model, weights=True)

    def outcomes(
        self, task: Literal["measure", "record"], plan: Plan, *, offload: bool = False, **changes: Any
    ) -> Iterator[tuple[Job, bytes | Failure]]:
        """A report or a Failure for each shape. After a failure, fresh workers take the remaining shapes."""
        from diffpace.runner import peers

        request, uneven = replace(self.request, **changes), False
        refusal = peers.why_not(plan, on_gpu=machine.gpus() > 0) if peers.is_peer(plan) else None
        while request.shapes:
            self._jobs += 1
            folder = str(self.launcher.scratch / f"job-{self._jobs}")
            job = Job(task=task, request=request, plan=str(plan), offload=offload, uneven=uneven, folder=folder)
            with self.display.task(str(plan)) as update:
                run = self.launcher.run(
                    job, lambda progress: update(progress.activity, progress.done), self.display.log
                )
                for outcome in [Failure("refused", refusal)] if refusal else run:
                    if isinstance(outcome, Failure) and outcome.kind == "input":
                        raise InputError(outcome.message)
                    peer_refused = isinstance(outcome, Failure) and outcome.kind == "refused" and not refusal
                    uneven = peer_refused and peers.is_peer(plan) and plan.ulysses > 1 and not job.uneven
                    if request.shapes and not uneven:
                        request = replace(request, shapes=request.shapes[1:])
                        yield job, outcome


@contextmanager
def lead(request: Request, plans: list[Plan], display: Display) -> Iterator[Session | None]:
    """The session, or None on the ranks of torchrun but the first, once they have done as they were told."""
    launch.warm_up()
    with launch.Launcher() as launcher:
        if launcher.rank > 0:
            launcher.follow()
            yield None
        else:
            yield Session(launcher, request, plans, display)


def baseline_plan(spelling: str | None) -> Plan:
    return STOCK if spelling is None or spelling.strip().lower() in (OFFLOAD, "stock") else Plan.parse(spelling)


def is_offloaded(spelling: str | None) -> bool:
    return spelling is not None and spelling.strip().lower() == OFFLOAD
