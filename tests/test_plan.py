import pytest
from hypothesis import given
from hypothesis import strategies as st

from diffpace import Plan, PlanError

degree = st.integers(1, 6)
split = st.sampled_from([None, "split", "whole"])


@given(degree, degree, degree, degree, degree, st.booleans(), split, split, st.booleans(), st.booleans())
def test_text_round_trips(dp, cfg, tp, ulysses, ring, fsdp, encoder, vae, overlap, tuned):
    degrees = {"dp": dp, "cfg": cfg, "tp": tp, "ulysses": ulysses, "ring": ring, "fsdp": dp * ring if fsdp else 1}
    plan = Plan(**degrees, encoder=encoder, vae=vae, overlap=overlap, tuned=tuned)
    assert Plan.parse(str(plan)) == plan
    assert plan.devices == dp * cfg * tp * ulysses * ring


@pytest.mark.parametrize(
    ("typed", "spelling"),
    [
        ("single", "single"),
        ("ulysses=1,overlap", "single"),
        (" Ulysses = 2 , TP=2, ", "tp=2,ulysses=2"),
        ("single,tuned=off", "tuned=off"),
        ("engine=cache-dit,ulysses=2", "ulysses=2,engine=cache-dit"),
    ],
)
def test_one_spelling(typed, spelling):
    assert str(Plan.parse(typed)) == spelling


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("ulyses=2", "Did you mean ulysses"),
        ("zzz=2", "The keys are dp, cfg"),
        ("stock", "engine=stock"),
        ("", "empty"),
        ("tp", "whole number"),
        ("tp=0", "whole number"),
        ("tp=-2", "whole number"),
        ("tp=2.5", "whole number"),
        ("tp=2 ulysses=2", "Commas separate"),
        ("tp=2,tp=4", "twice"),
        ("overlap=maybe", "on or off"),
        ("vae=tiled", "split, whole"),
        ("fsdp=2", "Try dp=2,fsdp=2"),
        ("tp=2,fsdp=2", "Try dp=2,tp=2,fsdp=2"),
        ("engine=stock,tp=2", "no other key"),
        ("single,tp=2", "needs 2 devices"),
        ("dp=999999", "limit"),
    ],
)
def test_refusals(typed, message):
    with pytest.raises(PlanError, match=message):
        Plan.parse(typed)


def test_the_constructor_checks_too():
    with pytest.raises(PlanError, match="whole number"):
        Plan(tp=True)
