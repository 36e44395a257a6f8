"""Between the routes and the pool: the bounded queue, and the calls that its requests get or share.

All of it runs in the event loop's thread. Other threads only read.
"""

import asyncio
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec.structs import replace

from diffpace.errors import memory_shortage
from diffpace.results.media import Media
from diffpace.results.secrets import scrubbed_text
from diffpace.server.errors import CLIENT_LEFT, ApiError, as_api_error
from diffpace.server.log import log, warn_once, without_prompts
from diffpace.server.metrics import Metrics
from diffpace.server.requests import ServedModel
from diffpace.workers.batching import BatchTimings, fair_share
from diffpace.workers.launch.calls import Progress
from diffpace.workers.launch.model_pool import ModelPool
from diffpace.workers.launch.requests import Generated, batch_key, generate
from diffpace.workers.pool.pool import PendingCall
from diffpace.workers.request import Request

_SHAPES_TIMED = 1024
_PAUSE_SHARE, _LONGEST_PAUSE_SECONDS = 0.03, 0.1
"""After a shared call, the pause for its clients to ask again: a share of that call's time, up to a limit."""


class Update(NamedTuple):
    media: list[Media]
    is_preview: bool


class Job:
    """An accepted request."""

    def __init__(self, request: Request, previews: int, facts: dict[str, Any]) -> None:
        """`facts` are those of its line in the log, to which it adds."""
        self.request, self.previews, self.facts = request, previews, facts
        self.accepted_at, self.is_finished = time.monotonic(), False
        self.call: SharedCall | None = None
        self.batch_key = None if previews else batch_key(request)
        self.updates: asyncio.Queue[Update | ApiError] = asyncio.Queue()

    async def next_update(self) -> Update:
        """The next preview, or the result."""
        if isinstance(update := await self.updates.get(), ApiError):
            raise update
        return update


class SharedCall(PendingCall):
    """The call of one job or of several."""

    def __init__(self, jobs: list[Job]) -> None:
        super().__init__(partial(generate, [job.request for job in jobs], jobs[0].previews))
        self.jobs, self.began_at, self._loop = jobs, 0.0, asyncio.get_running_loop()

    def take_work(self) -> Callable[..., Any]:
        self.began_at = time.monotonic()
        return super().take_work()

    def on_report(self, value: Progress) -> None:
        self.progress = value._replace(preview=None)
        if value.preview is not None:
            self.in_the_loop(self.jobs[0].updates.put_nowait, Update(value.preview, is_preview=True))

    def in_the_loop(self, function: Callable[[Any], object], argument: object) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(function, argument)


class Service:
    def __init__(self, pool: ModelPool, model: ServedModel, metrics: Metrics, max_batch: int) -> None:
        self.pool, self.model, self.settings, self.metrics = pool, model, model.settings, metrics
        self.is_draining, self.started_at = False, int(time.time())
        self.outage: str | None = None
        """A sentence, while a machine is lost."""
        self._arriving, self._waiting, self._calls = 0, list[Job](), set[SharedCall]()
        self._pause: asyncio.TimerHandle | None = None
        self._awaited_jobs = 0
        self._timings = lru_cache(_SHAPES_TIMED)(lambda batch_key: BatchTimings(max_batch))
        metrics.add_gauge("queued", "Requests that wait", lambda: len(self._waiting) + self._in_calls(running=False))
        metrics.add_gauge("running", "Requests that run", lambda: self._in_calls(running=True))
        metrics.add_gauge("ready_replicas", "Replicas that have their model", lambda: sum(pool.is_ready))
        metrics.add_gauge("restarts", "Of replicas, after a rank failed", lambda: pool.restarts)

    @property
    def is_idle(self) -> bool:
        """Whether no client waits. A call that was cancelled may still be in its last step."""
        return not (self._arriving or self._waiting or any(not call.wants_to_stop for call in list(self._calls)))

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """Holds a place while a request's body is read, so that the queue's limit also bounds the uploads in memory."""
        if self.is_draining:
            raise ApiError(503, "The server is shutting down.", code="shutting_down")
        if self.outage and not any(self.pool.is_ready):
            raise ApiError(503, self.outage, code="machine_lost")
        if self._arriving + len(self._waiting) + len(self._calls) >= self.settings.limits.queue + len(
            self.pool.replicas
        ):
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def accept(self, request: Request, facts: dict[str, Any], previews: int = 0) -> Job:
        """Call it while the request has its `place_in_queue`."""
        facts |= {"n": request.shape.batch, "steps": request.shape.steps, "pictures": len(request.pictures) or None}
        tuned = self.pool.recipe.tuned
        if tuned and (mismatch := tuned.call_mismatch(request.shape, request.inputs.guidance)):
            warn_once(mismatch)
        self._waiting.append(job := Job(request, previews, facts))
        if self._pause is None or len(self._waiting) >= self._awaited_jobs:
            self._start_calls()
        return job

    def cancel(self, job: Job) -> None:
        """A call that is shared goes on for as long as one of its jobs is wanted."""
        if job.is_finished:
            return
        if (call := job.call) is None:
            self._waiting.remove(job)
        self._finish(job, as_api_error(CancelledError()))
        if call is not None and all(mate.is_finished for mate in call.jobs):
            call.cancel()

    def abandon(self) -> None:
        """From the main thread, before the pool closes: answer each unfinished job with an error."""

        def refuse_all(_: object) -> None:
            jobs, self._waiting = [*self._waiting, *(job for call in self._calls for job in call.jobs)], []
            for job in jobs:
                if not job.is_finished:
                    self._finish(job, ApiError(503, "The server has shut down.", code="shutting_down"))

        self.is_draining = True
        for call in list(self._calls)[:1]:  # jobs wait only while there is a call
            call.in_the_loop(refuse_all, None)

    def _in_calls(self, *, running: bool) -> int:
        return sum(len(call.jobs) for call in self._calls if call.running() == running)

    def _start_calls(self) -> None:
        """Give each free replica the oldest job with its mates."""
        if self._pause is not None:
            self._pause.cancel()
            self._pause = None
        while self._waiting and len(self._calls) < len(self.pool.replicas):
            jobs = self._waiting[:1]
            if key := jobs[0].batch_key:
                running, ready = sum(len(call.jobs) for call in self._calls), max(sum(self.pool.is_ready), 1)
                share = fair_share(len(self._waiting), running, ready)
                mates = [job for job in self._waiting if job.batch_key == key][:share]
                jobs = mates[: self._timings(key).choose([*accumulate(job.request.shape.batch for job in mates)])]
            self._calls.add(call := SharedCall(jobs))
            for job in jobs:
                job.call = call
                self._waiting.remove(job)
            self.pool.submit(call).add_done_callback(partial(call.in_the_loop, self._on_call_ended))

    def _on_call_ended(self, call: SharedCall) -> None:
        error = CancelledError() if call.cancelled() else call.exception()
        try:
            if error is None:
                self._deal_out(call, call.result())
            else:
                self._fail_or_repeat(call, error)
        finally:
            was_full = len(self._calls) == len(self.pool.replicas)
            self._calls.remove(call)
            if error is None and was_full and max(len(self._waiting), 1) < len(call.jobs):
                self._pause_for_clients_of(call)
            else:
                self._start_calls()

    def _pause_for_clients_of(self, call: SharedCall) -> None:
        """Wait briefly for the clients of a shared call, since many ask again as soon as they have their pictures.

        Otherwise the first of them would run alone while the others wait for it, round after round.
        """
        seconds = min(_PAUSE_SHARE * (time.monotonic() - call.began_at), _LONGEST_PAUSE_SECONDS)
        self._awaited_jobs = min(len(self._waiting) + len(call.jobs), self.settings.limits.max_batch)
        self._pause = asyncio.get_running_loop().call_later(seconds, self._start_calls)

    def _deal_out(self, call: SharedCall, generated: Generated) -> None:
        metrics, now, media = self.metrics, time.monotonic(), iter(generated.media)
        if key := call.jobs[0].batch_key:
            self._timings(key).record(len(generated.media), now - call.began_at)
        metrics.batch_requests.observe(len(call.jobs))
        metrics.cache_calls.labels("hit").inc(generated.cache_hits)
        metrics.cache_calls.labels("miss").inc(generated.cache_misses)
        for stage, seconds in generated.stage_seconds.items():
            metrics.stage_seconds.labels(stage).observe(seconds)
        for job in call.jobs:
            own = [next(media) for _ in job.request.image_numbers]
            if not job.is_finished:
                waited = call.began_at - job.accepted_at
                metrics.queue_seconds.observe(waited)
                metrics.generation_seconds.observe(now - job.accepted_at)
                job.facts |= {"size": "{}x{}".format(*own[0].size), "waited": waited, "batch": len(call.jobs)}
                self._finish(job, Update(own, is_preview=False))

    def _fail_or_repeat(self, call: SharedCall, error: BaseException) -> None:
        """After a shared call has failed, each job gets a call of its own, so that one cannot fail the others."""
        status, wanted = as_api_error(error).status, [job for job in call.jobs if not job.is_finished]
        if status >= 500:
            details = "".join(traceback.format_exception(error)).rstrip()
            for job in call.jobs:
                details = without_prompts(details, job.request.inputs)
            names = ", ".join(job.facts["id"] for job in call.jobs)
            log.error("The call of %s failed.\n%s", names, scrubbed_text(details))
        if len(call.jobs) == 1 or status == CLIENT_LEFT:
            for job in wanted:
                self._finish(job, as_api_error(error))
            return
        images = sum(job.request.shape.batch for job in call.jobs)
        self._timings(call.jobs[0].batch_key).record_failure(images, lacked_memory=bool(memory_shortage(error)))
        for job in wanted:
            job.call = job.batch_key = None
        self._waiting[:0] = wanted

    def _finish(self, job: Job, result: Update | ApiError) -> None:
        outcome = "done"
        if isinstance(result, ApiError):
            outcome = {400: "refused", CLIENT_LEFT: "cancelled"}.get(result.status, "failed")
            job.facts["error"] = without_prompts(str(result), job.request.inputs)
        self.metrics.generations.labels(outcome).inc()
        job.is_finished, job.call, job.request = True, None, replace(job.request, image=None, mask=None)
        job.updates.put_nowait(result)
