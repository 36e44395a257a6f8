"""The proof that a model of no family treats its samples apart."""

import pytest
import torch
from torch import nn

import diffpace
from diffpace import PlanError
from tests.models import error, redrawn


class Stack(nn.Module):
    """`first(hidden_states, extra)` stands for whatever a model does before its layers."""

    def __init__(self, first, depth=2):
        super().__init__()
        self.first, self.layers = first, nn.ModuleList(nn.Linear(32, 32) for _ in range(depth))

    def forward(self, hidden_states, extra=None):
        hidden_states = self.first(hidden_states, extra)
        for layer in self.layers:
            hidden_states = torch.sin(2 * layer(hidden_states))
        return (hidden_states,)


FIRST = {
    "NaN in a part": lambda tokens, _: tokens / (len(tokens) - 1) * (len(tokens) - 1),
    "NaN everywhere": lambda tokens, _: tokens * torch.nan,
    "another kernel for a part": lambda tokens, _: tokens * (1 + (len(tokens) == 1) / 128),
    "mixing": lambda tokens, _: tokens + tokens.flip(0),
    "writes to its input": lambda tokens, _: tokens.mul_(2),
    "uses up a list": lambda tokens, extra: tokens + extra["scales"].pop(),
    "counts in an object": lambda tokens, extra: tokens + extra["cache"].calls.add_(1),
}


class Cache:
    def __init__(self):
        self.calls = torch.zeros(())


def arguments(dtype=torch.float32):
    tokens = torch.randn(2, 20, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    return tokens, {"scales": [1, 2, 3], "cache": Cache()}


def divided(first, keys="", dtype=torch.float32, depth=2):
    """The error of dp=2 against the same keys on one device, or the refusal."""
    whole, model = (redrawn(Stack(FIRST[first], depth)).to(dtype) for _ in range(2))
    expected = diffpace.apply(whole, f"dp=1{keys}")(*arguments(dtype))[0]
    try:
        return error(diffpace.apply(model, f"dp=2{keys}")(*arguments(dtype))[0], expected)
    except PlanError as refusal:
        return str(refusal)


@pytest.mark.parametrize(
    ("first", "words"), [("NaN in a part", "another result"), ("NaN everywhere", "NaN or infinity on the whole batch")]
)
def test_a_nan_proves_nothing(on_ranks, first, words):
    assert all(words in refusal for refusal in on_ranks(2, divided, first))


def test_quantized_activations_are_allowed_the_models_own_noise_and_no_mixing(on_ranks):
    settings = ",quant=fp8-w8a8", torch.bfloat16, 4
    assert all(0.05 < found < 0.2 for found in on_ranks(2, divided, "another kernel for a part", *settings))
    assert all("another result" in refusal for refusal in on_ranks(2, divided, "mixing", *settings))


@pytest.mark.parametrize("first", ["writes to its input", "uses up a list", "counts in an object"])
def test_the_trial_runs_leave_the_arguments_alone(on_ranks, first):
    assert max(on_ranks(2, divided, first)) < 1e-5
