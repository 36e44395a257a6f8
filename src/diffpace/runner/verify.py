"""`verify`: the baseline and a plan from the same noise, and the first place where they part."""

from typing import Any

import msgspec

from diffpace.errors import CaseError, InputError
from diffpace.plan import Plan
from diffpace.report.progress import Display
from diffpace.results.schema import Verdict
from diffpace.results.sketches import Recording, agrees, compare_recordings
from diffpace.runner.channel import Failure
from diffpace.runner.recording import Notes, read_recording, records_blocks
from diffpace.runner.request import Dtype, Job, Request
from diffpace.runner.session import Session, baseline_plan, is_offloaded, lead


def verify(request: Request, plan: Plan, display: Display, *, baseline: str | None) -> Verdict | None:
    """None on the ranks of torchrun that only follow."""
    reference, offload = baseline_plan(baseline), is_offloaded(baseline)
    with lead(request, [reference, plan], display) as session:
        if session is None:
            return None
        session.fetch_weights()
        dtype = session.request.dtype or "fp32"
        found, notes = _record(session, plan, dtype)
        expected, rounded = _record(session, reference, dtype, offload=offload)
        in_fp32 = None
        if dtype != "fp32":
            in_fp32, _ = _record(session, reference, "fp32", offload=offload, timesteps=rounded.timesteps)

    if not (records_blocks(plan) and records_blocks(reference)):
        modules = {place.module for place in found}
        expected = {place: sketch for place, sketch in expected.items() if place.module in modules}
    if not plan.is_exact and reference.is_exact:
        notes.warnings.append(
            "This plan is approximate, so it is meant to differ. diffpace bench measures by how much."
        )
    differences = compare_recordings(expected, found, in_fp32)
    return Verdict(
        model=session.request.model,
        plan=str(plan),
        baseline=str(reference),
        dtype=dtype,
        agrees=all(map(agrees, differences)),
        first_difference=next((each for each in differences if not agrees(each)), None),
        closest_call=max(
            filter(agrees, differences), key=lambda d: (d.relative_error or 0) / d.tolerance, default=None
        ),
        steps=len({each.step for each in differences} - {None}),
        compared=len(differences),
        warnings=notes.warnings,
    )


def _record(session: Session, plan: Plan, dtype: Dtype, **options: Any) -> tuple[Recording, Notes]:
    request = msgspec.structs.replace(session.request, dtype=dtype)
    [(job, outcome)] = session.outcomes(Job(task="record", request=request, plan=str(plan), **options))
    if isinstance(outcome, Failure):
        if outcome.kind == "refused":
            raise InputError(outcome.message)
        session.display.log(outcome.details)
        hint = "\nIf it does not fit on one device, add --baseline offload." if plan.engine == "stock" else ""
        raise CaseError(f"{plan} did not finish in {dtype}. {outcome.message}{hint}")
    return read_recording(job), msgspec.json.decode(outcome, type=Notes)
