"""The server's rules, without a server."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from diffpace.errors import RankError
from diffpace.recipe import Shape
from diffpace.results.media import Media
from diffpace.results.schema import Inputs
from diffpace.server.errors import ApiError, as_api_error
from diffpace.server.fields import EditFields, ImageFields
from diffpace.server.gate import Gate
from diffpace.server.metrics import Metrics
from diffpace.server.requests import ServedModel
from diffpace.server.service import Service
from diffpace.server.settings import Limits
from diffpace.server.store import Store
from diffpace.workers import batching
from diffpace.workers.batching import BatchTimings
from diffpace.workers.launch.requests import Generated, batch_key


def served(guidance_argument="guidance_scale", fixed_steps=None, **inputs):
    facts = SimpleNamespace(takes_prompt=True, guidance_argument=guidance_argument)
    return ServedModel(SimpleNamespace(limits=Limits(), adapters={}), facts, Inputs(**inputs), Shape(), fixed_steps)


def test_the_port_can_answer_before_torch_is_imported():
    code = "import sys, diffpace.commands.app, diffpace.server.listening; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8000"}, None),
        ({"host": "[::1]:8000", "origin": "http://127.0.0.1:3000"}, None),
        ({"host": "example.invalid:8000"}, 403),
        ({"host": "localhost:8000", "origin": "https://example.invalid"}, 403),
    ],
)
def test_without_a_key_only_local_pages_and_programs_are_served(headers, status):
    refusal = Gate(None, 100).refusal("/v1/models", headers)
    assert (refusal and refusal.status) == status


def caused_by(cause, error):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "status", "retry", "words"),
    [
        (KeyError("/srv/secret"), 500, "false", "raised KeyError"),
        (caused_by(MemoryError(), RankError("Rank 1 failed with MemoryError: ")), 500, "false", "ran out of memory"),
        (RankError("Rank 1 failed with OSError: /srv/secret"), 503, None, "Rank 1 failed with OSError. "),
        (RankError("No replica could restart.\n/srv/secret has changed."), 503, None, "No replica could restart. "),
        (RankError("No replica could restart.\nRank 2 has been silent: a link is down."), 503, None, "link is down. T"),
    ],
)
def test_clients_learn_the_cause_and_whether_to_retry_but_no_path(error, status, retry, words):
    response = as_api_error(error).response()
    assert (response.status_code, response.headers.get("x-should-retry")) == (status, retry)
    assert words.encode() in response.body and b"secret" not in response.body


def test_steps_that_the_plan_would_replace_are_refused():
    assert served(fixed_steps=4).request_for(ImageFields(prompt="a", steps=4), {}).shape.steps == 4
    with pytest.raises(ApiError, match="fixes steps at 4"):
        served(fixed_steps=4).request_for(ImageFields(prompt="a", steps=20), {})


@pytest.mark.parametrize(
    ("model", "fields", "expected"),
    [
        (served(guidance=5, negative_prompt="fog"), {}, (5, "fog", {})),
        (served(guidance=5, negative_prompt="fog"), {"guidance": 1}, (1, None, {})),
        (served(guidance=5, negative_prompt="fog"), {"negative_prompt": ""}, (5, "", {})),
        (served(arguments={"guidance_scale": 3, "eta": 1}), {"guidance": 2}, (2, None, {"eta": 1})),
        (served(arguments={"strength": 0.5}), {}, (None, None, {})),
        (served("true_cfg_scale", guidance=4), {"true_cfg_scale": 3}, (None, None, {"true_cfg_scale": 3})),
        (
            served("true_cfg_scale"),
            {"true_cfg_scale": 3, "guidance": 1},
            (None, None, {"true_cfg_scale": 3, "guidance_scale": 1}),
        ),
    ],
)
def test_the_recipes_defaults_give_way_to_a_request(model, fields, expected):
    inputs = model.request_for(EditFields(prompt="a", **fields), {}).inputs
    assert (inputs.guidance, inputs.negative_prompt, inputs.arguments) == expected


def sizes_chosen(timings, seconds_of, calls):
    """With eight requests always waiting."""
    chosen = []
    for _ in range(calls):
        chosen.append(timings.choose(range(1, 9)))
        timings.record(chosen[-1], seconds_of(chosen[-1]))
    return chosen


def test_batches_grow_while_they_pay_and_are_tried_again_later(monkeypatch):
    assert sizes_chosen(BatchTimings(8), lambda images: 0.6 + 0.4 * images, 6) == [1, 1, 2, 4, 8, 8]
    assert sizes_chosen(BatchTimings(3), lambda images: 1, 5) == [1, 1, 2, 3, 3]
    timings = BatchTimings(8)
    assert sizes_chosen(timings, lambda images: 0.05 + images, 7) == [1, 1, 2, 2, 1, 1, 1]
    monkeypatch.setattr(batching, "_SECONDS_KEPT", -1)
    timings.record(1, 1)
    monkeypatch.undo()
    assert sizes_chosen(timings, lambda images: 1, 3) == [1, 2, 4]
    timings.record_failure(8, lacked_memory=True)
    assert sizes_chosen(timings, lambda images: 1, 2) == [7, 7]


class HeldPool:
    """A pool of one replica, whose calls the test ends."""

    replicas, is_ready, recipe = (None,), (True,), SimpleNamespace(tuned=None)

    def __init__(self):
        self.calls = []

    def submit(self, call):
        self.calls.append(call)
        call.set_running_or_notify_cancel()
        call.take_work()
        call.began_at -= 10 / len(call.jobs)  # so sharing pays, however fast this runs
        return call

    async def end(self, error=None, index=-1):
        """Each image is filled with its request's seed."""
        call = self.calls[index]
        media = [Media(np.full((1, 1, 3), job.request.inputs.seed)) for job in call.jobs]
        call.finish(Generated(media, {}, 0, 0), error)
        await asyncio.sleep(0)


def test_a_shared_call_outlives_a_leaver_and_after_a_failure_each_request_runs_alone(caplog):
    async def scenario():
        pool, model = HeldPool(), served()
        service = Service(pool, model, Metrics(), 2)
        fields = [ImageFields(prompt=f"wish {seed}", seed=seed) for seed in range(6)]
        jobs = [service.accept(model.request_for(asked, {}), {"id": str(asked.seed)}) for asked in fields]
        await pool.end()
        await pool.end()
        service.cancel(jobs[2])
        assert not pool.calls[-1].wants_to_stop
        await pool.end()
        await pool.end(RuntimeError("Cannot draw 'wish 4' or 'wish 5'"))
        await pool.end(RuntimeError("Cannot draw 'wish 4'"))
        await pool.end()
        assert service.is_idle
        assert [[jobs.index(job) for job in call.jobs] for call in pool.calls] == [[0], [1], [2, 3], [4, 5], [4], [5]]
        return await asyncio.gather(*(job.next_update() for job in jobs), return_exceptions=True)

    results = [getattr(result, "status", None) or result.media[0].pixels.max() for result in asyncio.run(scenario())]
    assert results == [0, 1, 499, 3, 500, 5]
    assert "Cannot draw '<prompt>' or '<prompt>'" in caplog.text and "wish 4" not in caplog.text


def test_clients_that_ask_again_after_a_shared_call_share_the_next():
    async def scenario():
        pool, model = HeldPool(), served()
        service = Service(pool, model, Metrics(), 8)

        def ask(count):
            for _ in range(count):
                service.accept(model.request_for(ImageFields(prompt="a"), {}), {"id": ""})

        ask(5)
        for _ in range(3):
            await pool.end()
        ask(2)
        await pool.end()
        ask(1)
        await asyncio.sleep(0.15)  # the others never come
        return [len(call.jobs) for call in pool.calls]

    assert asyncio.run(scenario()) == [1, 1, 2, 3, 1]


def test_a_replica_leaves_the_others_their_share_of_the_waiting_requests():
    async def scenario():
        pool, model = HeldPool(), served()
        pool.replicas, pool.is_ready = (None, None), (True, True)
        service, request = Service(pool, model, Metrics(), 8), model.request_for(ImageFields(prompt="a"), {})
        timings = service._timings(batch_key(request))
        for images in 1, 1, 8:
            timings.record(images, 1)
        for _ in range(8):
            service.accept(request, {"id": ""})
        await pool.end(index=0)
        await pool.end(index=1)
        return [len(call.jobs) for call in pool.calls]

    assert asyncio.run(scenario()) == [1, 1, 3, 3]


def test_the_store_drops_files_at_their_time_and_earlier_only_when_told_to(tmp_path):
    async def scenario():
        store, removed = Store(tmp_path, 0.05, 250_000), []
        for name in "abc":
            (tmp_path / name).write_bytes(bytes(100_000))
            store.add(name, [tmp_path / name], on_removed=lambda name=name: removed.append(name))
        assert store.is_full and not removed
        store.make_room()
        assert removed == ["a"] and sorted(file.name for file in tmp_path.iterdir()) == ["b", "c"]
        await asyncio.sleep(0.1)
        assert removed == ["a", "b", "c"] and not store.used_bytes and not list(tmp_path.iterdir())

    asyncio.run(scenario())
