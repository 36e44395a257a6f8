"""Step callbacks: one that only one rank has, and those that change tensors, settings or the model."""

import pytest
import torch
import torch.distributed as dist
from diffusers.callbacks import SDXLCFGCutoffCallback

import diffpace
from diffpace import PlanError
from tests import models
from tests.engine.test_following import lora_for
from tests.models import error


def callback_that(does):
    def callback(pipe, step, _timestep, tensors):
        match does if step == 1 else None:
            case "previews":
                pipe.vae.decode(tensors["latents"])
            case "cancels":
                pipe._interrupt = True
            case "raises":
                raise KeyError("the user's own")
            case "edits":
                tensors["latents"] = tensors["latents"] * 0.99
            case "edits by rank":
                tensors["latents"] = tensors["latents"] * (0.5 + dist.get_rank())
            case "clones":
                tensors["latents"] = tensors["latents"].clone()
            case "writes":
                tensors["latents"].data.mul_(0.8)
            case "guides":
                pipe._guidance_scale = 3.0
            case "reschedules":
                pipe.scheduler.sigmas[2] *= 0.9
            case "draws":
                torch.rand(3)
            case "adapts":
                pipe.load_lora_weights(lora_for("transformer_blocks.0.attn.to_v", pipe))
            case "scales a weight":
                pipe.transformer.transformer_blocks[1].attn.to_v.weight.data *= 1.5
        return tensors

    return callback


def with_callback(does, ranks_with_it, in_inference_mode=False):
    def build():
        pipe, call = models.pipeline("sd3")
        pipe.scheduler.register_to_config(stochastic_sampling=does == "draws")
        return pipe, call | {"num_inference_steps": 4}

    def generate(pipe, **more):
        with torch.inference_mode(in_inference_mode):
            return models.generate(pipe, call, generator=torch.manual_seed(0), **more)

    (stock, call), pipe = build(), diffpace.apply(build()[0], "ulysses=2")
    callback = {"callback_on_step_end": callback_that(does)}
    plain, expected = generate(stock), None if does == "raises" else generate(stock, **callback)
    try:
        outcome = error(generate(pipe, **callback if dist.get_rank() in ranks_with_it else {}), expected)
    except (KeyError, PlanError, RuntimeError) as raised:
        outcome = str(raised)
    if does not in ("adapts", "scales a weight"):
        assert error(generate(pipe), plain) < 1e-4  # the next call works
    return outcome


@pytest.mark.parametrize(
    ("does", "ranks"),
    [
        *(("previews", [0]), ("cancels", [0]), ("cancels", [1]), ("clones", [1]), ("draws", [1])),
        *((does, [0, 1]) for does in ("edits", "guides", "adapts")),
    ],
)
def test_every_rank_gets_stocks_picture(on_ranks, does, ranks):
    assert max(on_ranks(2, with_callback, does, ranks)) < 1e-4


def test_an_error_on_one_rank_ends_the_call_on_all(on_ranks):
    own, other = on_ranks(2, with_callback, "raises", [0])
    assert "the user's own" in own and "callback of rank 0 raised an error in step 1" in other


@pytest.mark.parametrize(
    ("does", "in_inference_mode", "what"),
    [
        *(("edits", False, "tensors"), ("writes", False, "tensors"), ("writes", True, "tensors")),
        *(("guides", False, "settings"), ("reschedules", True, "settings")),
        *(("adapts", False, "model"), ("scales a weight", True, "model")),
    ],
)
def test_a_change_on_one_rank_is_refused(on_ranks, does, in_inference_mode, what):
    for message in on_ranks(2, with_callback, does, [0], in_inference_mode):
        assert f"rank 0 changed the pipeline's {what}" in message


def test_unlike_changes_are_refused(on_ranks):
    for message in on_ranks(2, with_callback, "edits by rank", [0, 1]):
        assert "made different changes in a callback: latents" in message


def with_a_legacy_callback(factor):
    pipe, call = models.pipeline("pixart")
    stock, steps = models.generate(pipe, call, num_inference_steps=3), []
    own = {"callback": lambda step, _, latents: steps.append(step) or latents.mul_(factor), "callback_steps": 2}
    diffpace.apply(pipe, "ulysses=2")
    try:
        return error(models.generate(pipe, call, num_inference_steps=3, **{} if dist.get_rank() else own), stock), steps
    except PlanError as refusal:
        return str(refusal)


def test_a_legacy_callback_on_one_rank_may_look_but_not_write(on_ranks):
    errors, steps = zip(*on_ranks(2, with_a_legacy_callback, 1), strict=True)
    assert max(errors) < 1e-4 and steps == ([0, 2], [])
    assert all("changed the pipeline's tensors" in message for message in on_ranks(2, with_a_legacy_callback, 0.8))


def with_a_callback_class():
    pipe, call = models.pipeline("sdxl")
    call |= {"num_inference_steps": 4, "callback_on_step_end": SDXLCFGCutoffCallback(cutoff_step_ratio=0.5)}
    stock = models.generate(pipe, call)
    return error(models.generate(diffpace.apply(pipe, "cfg=2"), call), stock)


def test_a_callback_class_of_diffusers(on_ranks):
    assert max(on_ranks(2, with_a_callback_class)) < 1e-4
