"""`estimate --rate --p95`: the queue's simulation against theory, and the answer."""

import math
from pathlib import Path

import pytest
from scipy.optimize import brentq

from diffpace.planner.capacity import predict_p95, simulate, smallest_fleet
from diffpace.results.report import estimates
from tests.planner.test_renting import made_up


@pytest.mark.parametrize("load", [0.2, 0.5, 0.8])
def test_one_replica_follows_erlangs_formula_for_a_fixed_time(load):
    def share_waiting_at_most(wait):
        terms = (
            (load * (k - wait)) ** k / math.factorial(k) * math.exp(load * (wait - k)) for k in range(int(wait) + 1)
        )
        return (1 - load) * sum(terms)

    expected = 1 + brentq(lambda wait: share_waiting_at_most(wait) - 0.95, 0, 12)
    assert predict_p95([3], load / 3, 1) == pytest.approx(3 * expected, rel=0.05)


def test_replicas_share_a_queue_and_take_batches_only_where_they_pay():
    arrivals = [0, 0.5, 0.5, 0.5]
    assert simulate(arrivals, [2], 2) == [2, 2, 3.5, 4]
    assert simulate(arrivals, [2, 3], 1) == [2, 4.5, 4.5, 6.5]
    assert simulate([0] * 4, [2, 3, 4, 5], 2) == [3, 3, 3, 3]
    assert simulate(arrivals, [2, 3.9], 1) == simulate(arrivals, [2], 1) == [2, 3.5, 5.5, 7.5]


def test_the_fleet_is_the_smallest_that_meets_the_p95():
    assert smallest_fleet([7], 2, 6) is None
    for limit in (5, 5.5, 9):
        fleet = smallest_fleet([5], 2, limit)
        assert (
            fleet.p95_seconds <= limit < predict_p95([5], 2, fleet.replicas - 1) and fleet.load == 10 / fleet.replicas
        )
    assert smallest_fleet([1], 0.97, 1e6).replicas == 2  # one would be too near its full load


def test_the_cheapest_fleet_need_not_be_of_the_fastest_or_the_thriftiest_plan():
    found = made_up(None)
    found.rate, found.p95 = 2, 10
    fast, close = (next(plan for plan in found.plans if plan.plan == name) for name in ("fast", "close"))
    fast.plan, fast.devices, fast.replicas, fast.cost_per_hour, fast.replicas_if_slow = "ulysses=8", 8, 5, 40, 6
    close.plan, close.replicas, close.cost_per_hour, close.p95_seconds = "compile", 24, 24, 9.8
    answer = estimates.answer(found)
    assert answer.headline.endswith(
        "24 replicas of 1 x x, with a p95 of 9.80 s and $24.00 an hour: --plan dp=24,compile"
    )
    assert "no number of replicas is enough" in answer.details[0]
    fast.replicas = close.replicas = None
    assert estimates.answer(found).bad


def test_a_measured_time_and_batching_reach_the_answer(diffpace):
    options = "random:pixart-tiny", "--blocks=1", "--plan=single", "--price=2", "--measured=1s", "--rate=3", "--p95=3s"
    [alone] = diffpace("estimate", *options, "--max-batch=1", "--json").json["plans"]
    assert (alone["replicas"], alone["cost_per_hour"], alone["load"], alone["batching_gain"]) == (4, 8, 0.75, None)
    assert alone["p95_seconds"] == predict_p95([1], 3, 4)
    [sharing] = diffpace("estimate", *options, "--json", "--out=fleet.html").json["plans"]
    assert sharing["replicas"] == 1 and sharing["batching_gain"] > 4  # so small a model is bound by launches
    assert "1 replica of 1 x h100" in Path("fleet.html").read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--devices=2", "--rate=2"], "both --rate and --p95"),
        (["--devices=2", "--rate=2", "--p95=6", "--max-latency=5"], "Keep --p95"),
        (["--devices=2", "--rate=2", "--p95=6", "--measured=5"], "Give one --plan"),
        (["--plan=dp=2", "--rate=2", "--p95=6"], "Leave dp out"),
    ],
)
def test_refusals(diffpace, options, words):
    outcome = diffpace("estimate", *options)
    assert outcome.status == 2 and words in " ".join(outcome.err.split())
