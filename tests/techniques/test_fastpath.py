"""What `fastpath` does, in `single` too: less work, and never a result that has gone stale."""

import copy

import diffusers
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch.utils._python_dispatch import TorchDispatchMode

import diffpace
from diffpace.engine.observers import Observer, observe
from tests import models
from tests.engine.test_guards import with_lora
from tests.models import TRANSFORMERS, error

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def flops(model, call):
    with models.flop_counter() as counter:
        model(**call)
    return counter.get_total_flops()


@pytest.mark.parametrize("family", [*TRANSFORMERS, "sdxl"])
def test_the_second_step_does_less(family):
    stock, (first, second) = models.denoiser(family), models.trajectory(family, 2, batch=1)
    ours, plain = (diffpace.apply(models.denoiser(family), plan) for plan in ("single", "fastpath=off"))
    assert flops(ours, first) > flops(ours, second)
    assert flops(plain, first) == flops(plain, second) == flops(stock, second)
    assert torch.equal(plain(**second)[0], stock(**second)[0])


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("family", [*TRANSFORMERS, "sdxl"])
def test_nothing_is_reused_once_an_input_or_a_weight_has_changed(family, inference):
    stock, ours = models.denoiser(family), diffpace.apply(models.denoiser(family), "single")

    def next_step():
        call["timestep"] = call["timestep"] * 0.99
        return error(ours(**call)[0], stock(**call)[0])

    with torch.inference_mode(inference):
        call = models.inputs(family)
        next_step()
        for name, value in list(call.items()):
            if isinstance(value, torch.Tensor) and name != "timestep":
                value.copy_(value.flip(-1) if value.dtype == torch.bool else value * 2 // 3)
                assert next_step() < 1e-5, name
    for model in (stock, ours):
        for weight in model.parameters():
            weight.mul_(0.9)
    assert next_step() < 1e-5


def test_a_write_that_nothing_counts_is_safe_between_images():
    stock, ours, call = models.denoiser("wan"), diffpace.apply(models.denoiser("wan"), "single"), models.inputs("wan")
    ours(**call)
    for weight in (*stock.parameters(), *ours.parameters()):
        weight.data *= 0.9  # as fusing a LoRA does
    assert error(ours(**call)[0], stock(**call)[0]) < 1e-5


@pytest.mark.parametrize("mask", [[[1, 1, 0, 0], [1, 0, 0, 0]], [[1, 1, 1, 0]] * 2, [[0, 1, 0, 0], [0, 0, 0, 0]]])
def test_padding_is_left_out(mask):
    stock, ours = models.denoiser("pixart"), diffpace.apply(models.denoiser("pixart"), "single")
    call, seen = models.inputs("pixart", text=4) | {"encoder_attention_mask": torch.tensor(mask)}, []
    ours.transformer_blocks[0].attn2.to_k.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    assert error(ours(**call)[0], stock(**call)[0]) < 1e-5
    assert seen == [sum(mask[0]) if any(mask[1]) else 4]  # a prompt with no token attends to all its padding


def replace_processors(model):
    model.set_attn_processor(FluxAttnProcessor())


def hook_attention(model):
    model.single_transformer_blocks[0].attn.register_forward_hook(lambda _module, _args, output: 2 * output)
    model.transformer_blocks[0].attn.to_k.register_forward_hook(lambda _module, _args, output: -output)


def hook_the_mlps(model):
    first, second = model.single_transformer_blocks[:2]
    for module in (first.act_mlp, second.proj_mlp, model.transformer_blocks[0].ff.net[0].proj):
        module.register_forward_hook(lambda _module, _args, output: -output)


def hook_a_condition(model):
    def double(_, args, kwargs):
        return args, kwargs | {"temb": 2 * kwargs["temb"]}

    model.transformer_blocks[1].register_forward_pre_hook(double, with_kwargs=True)


def scale_an_adapter(model):
    with_lora(model)(**models.inputs("flux"))
    model.set_adapters("default", 0.3)


def offload(model):
    apply_group_offloading(model, "cpu", "cpu", num_blocks_per_group=1)


@pytest.mark.parametrize(
    "change",
    [
        replace_processors,
        hook_attention,
        hook_the_mlps,
        hook_a_condition,
        scale_an_adapter,
        offload,
        lambda model: model.double().float(),
    ],
)
def test_single_stays_right_whatever_is_done_afterwards(change):
    stock, ours, call = (
        models.denoiser("flux"),
        diffpace.apply(models.denoiser("flux"), "single"),
        models.inputs("flux"),
    )
    ours(**call)
    for model in (stock, ours):
        change(model)
    call["timestep"] = call["timestep"] / 2
    assert error(ours(**call)[0], stock(**call)[0]) < 1e-5


def test_a_model_on_the_fast_path_is_saved_and_copied_as_stock(tmp_path):
    model, call = diffpace.apply(models.denoiser("flux"), "single"), models.inputs("flux")
    expected = model(**call)[0]
    model.save_pretrained(tmp_path)
    for other in (diffusers.FluxTransformer2DModel.from_pretrained(tmp_path), copy.deepcopy(model)):
        assert error(other(**call)[0], expected) < 1e-5


class Operators(TorchDispatchMode, Observer):
    """The names of the operators of each step."""

    def __init__(self):
        super().__init__()
        self.steps = [[]]

    def step_begins(self, step):
        self.steps.append([])

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.steps[-1].append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def test_single_blocks_share_one_stream_and_modulation_is_one_product():
    counts = []
    for layers in (2, 6):
        model, call = diffpace.apply(models.denoiser("flux", num_single_layers=layers), "single"), models.inputs("flux")
        model(**call)
        with Operators() as operators:
            model(**call)
        counts.append([operators.steps[0].count(name) for name in ("cat", "mm", "addmm", "addmm_")])
    more = [after - before for before, after in zip(*counts, strict=True)]
    assert more[0] == 0
    assert sum(more[1:]) == 4 * 4  # q, k and v together, the MLP, and the output in two parts


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_the_denoiser_reads_no_value_after_the_first_step(family):
    pipe, call = models.pipeline(family)
    diffpace.apply(pipe, "single")
    operators, reads = Operators(), []
    pipe.transformer.register_forward_pre_hook(lambda *_: operators.steps[-1].clear())
    pipe.transformer.register_forward_hook(
        lambda *_: reads.append(
            sum(name in ("_local_scalar_dense", "nonzero", "equal") for name in operators.steps[-1])
        )
    )
    with operators, observe(operators):
        models.generate(pipe, call)
    assert not any(reads[len(reads) // 2 :])


@pytest.mark.gpu
@pytest.mark.parametrize(("change", "fused"), [(lambda _: None, 6), (hook_the_mlps, 3)], ids=["plain", "hooked"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gpu_applies_gelu_within_the_matmul_unless_a_hook_would_be_missed(change, fused, dtype):
    exact, stock, ours = (models.denoiser("flux").to("cuda", own) for own in (torch.float32, dtype, dtype))
    diffpace.apply(ours, "single")
    for model in (exact, stock, ours):
        change(model)
    call = models.cast(models.inputs("flux"), "cuda")
    expected, call = exact(**call)[0], models.cast(call, dtype)
    with Operators() as operators:
        output = ours(**call)[0]
    assert operators.steps[0].count("_addmm_activation") == fused
    assert error(output, expected) <= 2 * error(stock(**call)[0], expected)
