"""From a search's trials to its answer: the best plan, and the front of speed against quality and memory."""

from diffpace.results.schema import Case
from diffpace.results.search import Goal, Point, Search, Trial

_LESS_MEMORY = 0.97
"""Peaks that are closer than this count as equal."""


def memory_of(case: Case) -> int:
    return max(case.device_memory_bytes or case.peak_memory_bytes)


def meets(goal: Goal, trial: Trial) -> bool:
    case = trial.case
    if case.status != "ok" or (goal.max_memory_bytes and memory_of(case) > goal.max_memory_bytes):
        return False
    return not case.approximate or (goal.min_psnr is not None and (trial.assured_psnr or 0) >= goal.min_psnr)


def conclude(search: Search) -> None:
    """A plan counts by its last trial, so one that failed its confirmation does not stand on its search."""
    last = {t.case.plan: t for t in search.trials if t.phase != "cropped" and not t.case.baseline}
    peaks = {each.plan: each.peak_memory_bytes for each in search.estimates}
    points = [
        Point(
            plan=plan,
            phase=trial.phase,
            approximate=case.approximate,
            predicted_seconds=trial.predicted_seconds,
            seconds=case.median_seconds,
            speedup=case.speedup,
            psnr=case.quality.psnr if case.quality else None,
            predicted_memory_bytes=peaks.get(plan),
            peak_memory_bytes=max(case.peak_memory_bytes),
            meets_goal=meets(search.goal, trial),
        )
        for plan, trial in last.items()
        if (case := trial.case).status == "ok" and case.median_seconds
    ]
    points.sort(key=lambda point: point.seconds)
    search.best = next((point.plan for point in points if point.meets_goal and point.phase != "search"), None)
    search.front = [
        point
        for index, point in enumerate(points)
        if point.plan == search.best or not any(_is_as_good(faster, point) for faster in points[:index])
    ]


def _is_as_good(faster: Point, point: Point) -> bool:
    looks_as_good = not faster.approximate or (point.approximate and (faster.psnr or 0) >= (point.psnr or 0))
    return looks_as_good and _LESS_MEMORY * faster.peak_memory_bytes <= point.peak_memory_bytes
