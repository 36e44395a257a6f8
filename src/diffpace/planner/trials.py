"""The runs of a search. Each is on disk as soon as it ends, and one that is there already is not run again."""

import time
from pathlib import Path

import numpy as np

from diffpace.plan import Plan
from diffpace.planner.samples import assured_psnr
from diffpace.results import files, quality
from diffpace.results.cases import set_speedup
from diffpace.results.search import Phase, Search, Trial
from diffpace.runner.judging import judge, keep_files, read_case
from diffpace.runner.request import Job, Request
from diffpace.runner.session import Session

_REFERENCES = "references"


class Trials:
    def __init__(self, session: Session, search: Search, folder: Path, *, started: float, budget: float) -> None:
        self._session, self._search, self._folder = session, search, folder
        self._started, self._deadline, self._spent_before = started, started + budget, search.seconds_spent
        self._overhead = 0.0
        """What the last trial took besides its runs: starting workers, and loading."""

    def stored(self, phase: Phase, plan: Plan, *, baseline: bool = False) -> Trial | None:
        wanted = phase, str(plan), baseline
        return next((t for t in self._search.trials if (t.phase, t.case.plan, t.case.baseline) == wanted), None)

    def affords(self, seconds: float, trials: int = 1) -> bool:
        return time.monotonic() + seconds + trials * self._overhead < self._deadline

    def run(
        self,
        phase: Phase,
        plan: Plan,
        request: Request,
        predicted: float | None,
        *,
        baseline: bool = False,
        offload: bool = False,
    ) -> Trial:
        """A phase's baseline comes first, if it has one."""
        if trial := self.stored(phase, plan, baseline=baseline):
            return trial
        start = time.monotonic()
        [(job, outcome)] = self._session.outcomes(Job(task="measure", request=request, plan=str(plan), offload=offload))
        case, pictures = read_case(job, request.shapes[0], outcome, self._session.display)
        case.baseline = baseline
        trial = Trial(phase=phase, case=case, predicted_seconds=predicted)
        if pictures is not None:
            if case.status == "ok" and phase != "cropped":
                self._judge(trial, pictures)
            if phase in ("whole", "confirm"):
                keep_files(case, pictures, self._folder)
            Path(job.folder, "0", "output.npy").unlink()
            self._overhead = time.monotonic() - start - (request.warmup + request.repeat) * (case.median_seconds or 0)
        self._search.trials.append(trial)
        self.save()
        return trial

    def save(self) -> None:
        search = self._search
        search.seconds_spent = self._spent_before + time.monotonic() - self._started
        finals = [t for t in search.trials if t.phase == "whole" or (t.phase == "confirm" and not t.case.baseline)]
        search.cases = [trial.case for trial in finals]
        files.write_result(search, self._folder)

    def _judge(self, trial: Trial, pictures: np.ndarray) -> None:
        file, case = self._folder / _REFERENCES / f"{trial.phase}.npy", trial.case
        if case.baseline:
            files.write_array(pictures, file)
        baseline = next((t.case for t in self._search.trials if t.phase == trial.phase and t.case.baseline), case)
        expected = np.load(file, mmap_mode="r")
        judge(case, pictures, baseline, expected)
        set_speedup(case, baseline)
        if case.status == "ok" and case.approximate and len(pictures) > 1:
            pairs = zip(pictures, expected, strict=True)
            trial.psnr_by_image = [quality.compare(ours[None], theirs[None]).psnr for ours, theirs in pairs]
            trial.assured_psnr = assured_psnr(trial.psnr_by_image)
