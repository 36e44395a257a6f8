"""The user's own `torch.compile`, before or after `apply`."""

import warnings

import pytest
import torch

import diffpace
from diffpace import Plan, PlanWarning
from tests import models
from tests.engine.test_own_technique import CACHE
from tests.models import error


def compiled_by_the_user(plan, way, when):
    """Returns the error against the same plan uncompiled, the graphs that the user's backend got, and any warnings."""
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    def compile(pipe):
        options = {"backend": backend, "fullgraph": True, "dynamic": False}
        if way == "wrapper":
            pipe.transformer = torch.compile(pipe.transformer, **options)
        elif way == "in place":
            pipe.transformer.compile(**options)
        else:
            for block in pipe.transformer.transformer_blocks:
                block.compile(**options)

    torch.compiler.reset()
    pipe, call = models.pipeline("pixart")
    expected = models.generate(diffpace.apply(models.pipeline("pixart")[0], plan), call)
    if when == "before":
        compile(pipe)
    diffpace.apply(pipe, plan)
    if when == "after":
        compile(pipe)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PlanWarning)
        picture = models.generate(pipe, call)
    return error(picture, expected), len(graphs), {str(each.message) for each in caught if each.category is PlanWarning}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("way", ["wrapper", "in place", "blocks"])
@pytest.mark.parametrize("plan", ["single", "ulysses=2", "tp=2", CACHE])
@pytest.mark.thinned(at_most=3)
def test_the_picture_is_the_same_and_the_code_is_compiled_or_said_not_to_be(on_ranks, plan, way, when):
    for relative_error, graphs, said in on_ranks(Plan.parse(plan).devices, compiled_by_the_user, plan, way, when):
        assert relative_error < 1e-5
        if plan == CACHE and way != "blocks":  # which works between the blocks
            assert graphs == 0 and "Add compile to the plan" in said.pop()
        else:
            assert graphs in (1, 2) and not said


def bare_and_wrapped(plan):
    torch.compiler.reset()
    model, arguments = models.denoiser("pixart"), models.inputs("pixart")
    stock = model(**arguments)[0]
    wrapper = torch.compile(diffpace.apply(model, plan), backend="eager", fullgraph=plan == "single")
    return error(wrapper(**arguments)[0], stock)


@pytest.mark.parametrize("plan", ["single", "ulysses=2"])
def test_a_bare_denoiser_that_is_wrapped_afterwards(on_ranks, plan):
    assert max(on_ranks(Plan.parse(plan).devices, bare_and_wrapped, plan)) < 1e-5
