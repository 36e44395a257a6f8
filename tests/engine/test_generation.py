"""Noise, guidance branches, steps, and models that no family describes."""

import warnings

import diffusers
import numpy as np
import pytest
import torch
import torch.distributed as dist
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

import diffpace
from diffpace import Plan, PlanError, PlanWarning
from diffpace.engine.installation import runtime_of
from tests import models
from tests.models import error


def with_own_noise(family, plan, source):
    pipe, call = models.pipeline(family)

    def generate(seed):
        torch.manual_seed(seed)
        noise = {
            "global": {"generator": None},
            "generator": {"generator": [torch.Generator().manual_seed(seed)]},
            "latents": {"latents": torch.randn(1, 15, 64)},
        }
        return models.generate(pipe, call, **noise[source])

    first_ranks = generate(100)
    diffpace.apply(pipe, plan)
    return error(generate(100 + dist.get_rank()), first_ranks)


@pytest.mark.parametrize(
    ("family", "source"), [("flux", "global"), ("flux", "generator"), ("flux", "latents"), ("ddpm", "global")]
)
def test_ranks_with_their_own_seeds_all_make_the_first_ranks_picture(on_ranks, family, source):
    assert max(on_ranks(3, with_own_noise, family, "ulysses=3", source)) < 1e-4


def disagree():
    pipe, call = models.pipeline("flux")
    diffpace.apply(pipe, "ulysses=2")
    with pytest.raises(PlanError, match="Ranks 0 and 1 called the pipeline with different arguments"):
        models.generate(pipe, call, prompt=f"rank {dist.get_rank()}")
    return models.generate(pipe, call)


def test_different_prompts_are_refused_and_the_next_call_works(on_ranks):
    np.testing.assert_array_equal(*on_ranks(2, disagree))


def bare_denoiser_in_a_stock_pipeline():
    pipe, call = models.pipeline("flux")
    torch.manual_seed(100)
    stock = models.generate(pipe, call, generator=None)
    torch.manual_seed(100 + dist.get_rank())
    diffpace.apply(pipe.transformer, "ulysses=2")
    ours = models.generate(pipe, call, generator=None)
    with pytest.raises(PlanError, match="different noise"):
        models.generate(pipe, call, seed=dist.get_rank())
    return error(ours, stock)


def test_a_bare_denoiser_shares_the_global_seed_and_refuses_other_noise(on_ranks):
    assert max(on_ranks(2, bare_denoiser_in_a_stock_pipeline)) < 1e-4


def test_a_bare_denoiser_infers_steps_and_generations():
    model, steps = diffpace.apply(models.denoiser("flux"), "cache,cache.fn=1"), []
    for timestep, rows in ((0.9, 2), (0.9, 2), (0.5, 2), (0.1, 2), (0.9, 2), (0.5, 2), (0.4, 3), (0.3, 3)):
        model(**models.inputs("flux", rows=rows) | {"timestep": torch.full((2,), timestep)})
        steps.append(runtime_of(model).generation.step)
    assert steps == [0, 0, 1, 2, 0, 1, 0, 1]
    diffpace.reset(model)
    assert runtime_of(model).generation.step == 0


def sizes_a_b_a(family, plan):
    pipe, call = models.pipeline(family)
    diffpace.apply(pipe, plan)

    def fail(*_):
        raise KeyError("planted")

    call["num_inference_steps"] = 3
    first = models.generate(pipe, call)
    models.generate(pipe, call, height=128, width=64)
    with pytest.raises(KeyError, match="planted"):
        models.generate(pipe, call, callback_on_step_end=fail)
    assert runtime_of(pipe).generation.stage is None
    return (models.generate(pipe, call) == first).all()


@pytest.mark.parametrize(
    ("family", "plan"),
    [
        ("flux", "tp=2,ulysses=2"),
        ("wan", "cfg=2,ring=2"),
        ("flux", "cache,cache.fn=1,cache.warmup=0,cache.threshold=1,cache.taylor=1"),
        ("wan", "cfg=2,cache,cache.fn=1,cache.warmup=0,cache.threshold=1"),
        ("wan", "cfg=2,cache=forecast,cache.mask=10"),
        ("wan", "guidance.reuse=0.5"),
        ("flux", "patch=2,patch.warmup=1"),
        ("sdxl", "patch=2,patch.warmup=1"),
        ("sd3", "pp=2"),
    ],
)
@pytest.mark.thinned(at_most=3)
def test_no_state_outlives_a_call_even_one_that_raised(on_ranks, family, plan):
    assert all(on_ranks(Plan.parse(plan).devices, sizes_a_b_a, family, plan))


def guided(family, plan, changes):
    pipe, call = models.pipeline(family)
    samples = []
    pipe.transformer.proj_out.register_forward_hook(lambda _module, _args, output: samples.append(len(output)))
    stock, whole = models.generate(pipe, call | changes), sum(samples)
    samples.clear()
    diffpace.apply(pipe, plan)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = models.generate(pipe, call | changes)
    said = {str(warning.message) for warning in caught if warning.category is PlanWarning}
    return error(ours, stock), sum(samples) / whole, " ".join(said)


SKIP_LAYERS = {"skip_guidance_layers": [1], "skip_layer_guidance_start": 0, "skip_layer_guidance_stop": 0.5}


@pytest.mark.parametrize(
    ("family", "plan", "changes", "share", "words"),
    [
        ("sd3", "cfg=2", {}, 1 / 2, ""),
        ("sd3", "cfg=2", {"prompt": ["a fox", "an owl"], "num_images_per_prompt": 2}, 1 / 2, ""),
        ("sd3", "dp=2,cfg=2", {"prompt": ["a fox", "an owl"], "num_images_per_prompt": 2}, 1 / 4, ""),
        ("sd3", "cfg=2", {"num_inference_steps": 4, **SKIP_LAYERS}, 5 / 9, "gains nothing"),  # a third branch, once
        ("wan", "cfg=2", {}, 1 / 2, ""),
        ("wan", "cfg=3", {}, 1 / 2, ""),
        ("qwen-image", "cfg=2", {}, 1 / 2, ""),
        ("flux", "cfg=2", {"true_cfg_scale": 4.0, "negative_prompt": "dull"}, 1 / 2, ""),
        ("flux", "cfg=2", {}, 1, "cfg=2 gains nothing"),
        ("sd3", "cfg=2", {"guidance_scale": 1.0}, 1, "cfg=2 gains nothing"),
        ("sd3", "cfg=3", {}, 1, "one batch that 3 does not divide"),
        ("flux", "dp=2", {}, 1, "leaves ranks without work"),
    ],
)
def test_guidance_branches_are_shared_or_it_is_said(on_ranks, family, plan, changes, share, words):
    for relative_error, work, said in on_ranks(Plan.parse(plan).devices, guided, family, plan, changes):
        assert relative_error < 1e-4
        assert work == pytest.approx(share)
        assert words in said and bool(words) == bool(said)


def two_denoisers():
    pipe, call = models.pipeline("wan")
    second = models.redrawn(diffusers.WanTransformer3DModel.from_config(pipe.transformer.config))
    pipe = diffusers.WanPipeline(**pipe.components | {"transformer_2": second}, boundary_ratio=0.9)
    stock = models.generate(pipe, call)
    ours = models.generate(diffpace.apply(pipe, "cfg=2,tp=2"), call)
    assert second.blocks[0].attn1.to_q.out_features == 24
    return error(ours, stock)


def test_a_pipeline_with_two_denoisers(on_ranks):
    assert max(on_ranks(4, two_denoisers)) < 1e-4


def undescribed_pipeline(plan):
    config = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 4, "out_channels": 8}
    transformer = models.redrawn(diffusers.DiTTransformer2DModel(**config))
    pipe = diffusers.DiTPipeline(transformer, models.pipeline("sd")[0].vae, diffusers.DDIMScheduler())
    call = {"class_labels": [1, 2, 3], "num_inference_steps": 2, "output_type": "np"}
    stock = models.generate(pipe, call)
    return error(models.generate(diffpace.apply(pipe, plan), call), stock)


@pytest.mark.parametrize("plan", ["dp=2", "dp=4", "dp=2,cfg=2"])
def test_dp_on_a_pipeline_of_no_family(on_ranks, plan):
    assert max(on_ranks(Plan.parse(plan).devices, undescribed_pipeline, plan)) < 1e-4


class MixesSamples(torch.nn.Module):
    def forward(self, sample):
        return sample - sample.mean(0)


def mixing_model():
    with pytest.raises(PlanError, match="another result when its batch is divided"):
        diffpace.apply(MixesSamples(), "dp=2")(torch.arange(8.0).view(4, 2))


def test_dp_refuses_a_model_whose_samples_depend_on_each_other(on_ranks):
    on_ranks(2, mixing_model)


def perturbed_attention_guidance():
    pipe, call = models.pipeline("sdxl")
    pipe = diffusers.AutoPipelineForText2Image.from_pipe(pipe, enable_pag=True)
    with pytest.raises(PlanError, match="mixes samples"):
        models.generate(diffpace.apply(pipe, "cfg=2"), call, num_images_per_prompt=2, pag_scale=3.0)


def test_a_processor_that_mixes_samples_is_refused(on_ranks):
    on_ranks(2, perturbed_attention_guidance)


def with_ip_adapter(plan):
    model, arguments = models.denoiser("flux"), models.inputs("flux")
    model.transformer_blocks[0].attn.set_processor(models.redrawn(FluxIPAdapterAttnProcessor(32, 12)))
    arguments["joint_attention_kwargs"] = {"ip_hidden_states": [arguments["encoder_hidden_states"][:, :4]]}
    stock = model(**arguments)[0]
    return error(diffpace.apply(model, plan)(**arguments)[0], stock)


@pytest.mark.parametrize("plan", ["cfg=2", "dp=2,fsdp=2"])
def test_an_ip_adapter_is_right_where_it_is_not_refused(on_ranks, plan):
    assert max(on_ranks(2, with_ip_adapter, plan)) < 1e-5
