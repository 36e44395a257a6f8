import itertools

import pytest

from tests.sampling import sample


@pytest.mark.parametrize(("families", "plans", "one_in"), [(9, 28, 4), (4, 6, 2), (3, 6, 5), (2, 8, 8)])
def test_every_plan_and_family_is_kept_even_where_the_step_divides_their_count(families, plans, one_in):
    cases = {f"{f}-{p}": {"family": f, "plan": p} for f, p in itertools.product(range(families), range(plans))}
    kept = [cases[name] for name in sample(cases, one_in)]
    assert {case["family"] for case in kept} == set(range(families))
    assert {case["plan"] for case in kept} == set(range(plans))
    assert len(kept) == max(-(-len(cases) // one_in), families, plans)


def test_seeds_are_sampled_alike_in_any_order():
    cases = {str(seed): {"seed": seed} for seed in range(30)}
    assert len(sample(cases, 3)) == 10
    assert sample(cases, 3) == sample(dict(reversed(cases.items())), 3)


def test_a_sample_that_is_cut_short_repeats_no_value():
    cases = {f"{f}-{p}": {"family": f, "plan": p} for f, p in itertools.product(range(5), range(6))}
    kept = [cases[name] for name in sample(cases, at_most=3)]
    assert len(kept) == len({case["family"] for case in kept}) == len({case["plan"] for case in kept}) == 3


def test_each_commit_has_a_sample_of_its_own():
    cases = {str(number): {"number": number} for number in range(30)}
    samples = [sample(cases, at_most=2, one_in=2, salt=f"commit {number}") for number in range(100)]
    assert set().union(*samples) == set(cases)
    assert sample(cases, at_most=2, one_in=2, salt="commit 0") == samples[0]
