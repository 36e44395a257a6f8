"""The CUDA branches, on fake tensors: no mixed devices, no value read by the host, and no graph break."""

import functools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from diffpace import Plan, PlanError
from diffpace.distributed.mesh import build_mesh
from diffpace.engine.generation import Generation
from diffpace.engine.parts import parts_of
from diffpace.engine.runtime import Runtime
from diffpace.families.layers import linear
from diffpace.techniques.installing import install_on
from diffpace.techniques.registry import check_plan
from diffpace.techniques.sparse import kernel
from diffpace.utils import patching
from tests import fake_cuda, models
from tests.models import TRANSFORMERS, UNETS
from tests.pool import Pools

pytestmark = pytest.mark.skipif(
    torch.backends.cuda.is_built(), reason="a CUDA build of torch asks the driver which attention kernel to use"
)

CACHE = "cache,cache.fn=1,cache.warmup=1,cache.threshold=1,cache.max_run=1,cache.taylor=1"
PLANS = [
    *("single", "dp=2", "cfg=2", "ulysses=2", "ring=2", "tp=2", "tp=2,overlap=off", "dp=2,fsdp=2"),
    *(
        "patch=2,patch.warmup=1",
        "pp=2",
        CACHE,
        "quant=int8",
        "quant=fp8-w8a8",
        "tp=2,quant=int8-w8a8",
        "ulysses=3",
        "tp=2,ulysses=2,overlap=always",
        "ulysses=2,ring=2,wire=fp8",
        "tp=2,ring=2,attention=cudnn",
    ),
]
CASES = [
    (family, plan)
    for family in (*TRANSFORMERS, *UNETS)
    for plan in PLANS
    if family in TRANSFORMERS or not plan.startswith(("pp", "cache"))
]


@pytest.fixture(scope="module")
def apart(fork_server):
    """Calls a function in a process of its own, which may have another process group and a patched torch."""
    with Pools() as pools:
        yield lambda function, *args: pools.run(1, function, *args)[0]


@contextmanager
def under_plan(target, plan):
    """`apply` and a move to the GPU, without the checks that compare values between the ranks."""
    parts, runtime = parts_of(target), Runtime(plan, build_mesh(plan, own_images=False))
    check_plan(parts, plan)
    if plan.fsdp == 1:
        install_on(parts, runtime)
    with fake_cuda.fake_tensors():
        for module in (*(each.module for each in parts.denoisers), *parts.encoders.values(), parts.vae):
            if module is not None:
                fake_cuda.move_to_gpu(module)
        if plan.fsdp > 1:  # which moves the weights itself, and so must find them fake
            install_on(parts, runtime)
        runtime.begin_generation(Generation(pipeline=object()))
        runtime.generation.inputs_checked = True
        yield runtime


def small_denoiser(family):
    """With the head size that the fastest kernels take, and as few blocks as the plans allow."""
    sizes = {"attention_head_dim": 64}
    sizes |= {
        "flux": {"axes_dims_rope": (16, 24, 24), "num_layers": 1, "num_single_layers": 1},
        "flux2": {"axes_dims_rope": (16,) * 4, "num_layers": 1, "num_single_layers": 1},
        "qwen-image": {"axes_dims_rope": (16, 24, 24)},
        "pixart": {"cross_attention_dim": 192},
        "sd3": {"caption_projection_dim": 192},
        "sd3.5": {"caption_projection_dim": 192},
        "sdxl": {"attention_head_dim": 3, "block_out_channels": (192,), "transformer_layers_per_block": 1}
        | {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",), "mid_block_type": None},
        "ddpm": {"block_out_channels": (192,), "down_block_types": ("AttnDownBlock2D",)}
        | {"up_block_types": ("UpBlock2D",), "mid_block_type": None},
    }.get(family, {})
    return models.denoiser(family, heads=3, **sizes)


def three_steps(family, plan):
    """Returns the outputs' descriptions, stock's on a CPU, the graph breaks and the number of graphs."""
    plan, model, arguments = Plan.parse(plan), small_denoiser(family), models.inputs(family)
    expected = tuple(model(**arguments)[0].shape), torch.bfloat16, "cuda:0"
    model, arguments = torch.nn.Module.to(model, torch.bfloat16), models.cast(arguments, torch.bfloat16)
    torch.compiler.reset()
    counters.clear()
    patching.decorated.cache_clear()
    with fake_cuda.fake_gpus(plan.devices) as patch:
        trace = functools.partial(torch.compile, backend="eager")
        patch.setattr(torch, "compile", lambda function, options, **more: trace(function, **more))
        with under_plan(model, plan) as runtime:
            arguments, found = fake_cuda.on_gpu(arguments), []
            for _ in range(3):
                output = model(**arguments)[0]
                found.append((tuple(output.shape), output.dtype, str(output.device)))
                runtime.generation.next_step()
    return found, expected, list(counters["graph_break"]), counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(("family", "plan"), CASES)
@pytest.mark.thinned(5)
def test_eager(apart, family, plan):
    found, expected, _, _ = apart(three_steps, family, plan)
    assert found == [expected] * 3


@pytest.mark.parametrize(("family", "plan"), CASES)
@pytest.mark.thinned(at_most=5)
def test_traced(apart, family, plan):
    found, expected, breaks, graphs = apart(three_steps, family, f"{plan},compile")
    assert found == [expected] * 3
    assert breaks == [] and graphs > 0


def gelus_within_matmuls(plan):
    with mock.patch.object(linear, "addmm_activation", wraps=linear.addmm_activation) as fused:
        three_steps("flux", plan)
    return fused.call_count


@pytest.mark.parametrize(("plan", "a_step"), [("single", 3), ("tp=2,overlap=off", 3), ("quant=fp8-w8a8", 0)])
def test_gelu_is_applied_within_every_plain_matmul(apart, plan, a_step):
    assert apart(gelus_within_matmuls, plan) == 3 * a_step


def sparse_steps(family, plan):
    with (
        mock.patch.object(kernel, "BLOCK", 4),
        mock.patch.object(kernel, "attend_sparsely", wraps=kernel.attend_sparsely) as attend,
    ):
        return *three_steps(family, f"{plan},sparse=0.3,sparse.min_tokens=0,sparse.dense_blocks=0")[
            :2
        ], attend.call_count


@pytest.mark.parametrize(("family", "plan"), [("wan", "single"), ("wan", "ulysses=2"), ("qwen-image", "tp=2")])
def test_sparse_attention(apart, family, plan):
    found, expected, sparse_calls = apart(sparse_steps, family, plan)
    assert found == [expected] * 3 and sparse_calls >= 3


def encode_and_decode(family):
    pipe = models.pipeline(family, torch.bfloat16)[0]
    encoder = list(parts_of(pipe).encoders.values())[-1]
    channels = pipe.vae.config.get("z_dim") or pipe.vae.config.latent_channels
    latents = torch.zeros(1, channels, *([] if family == "flux" else [2]), 9, 6, dtype=torch.bfloat16)
    tokens = torch.ones(1, 7, dtype=torch.long)
    expected = [(tuple(each.shape), "cuda:0") for each in (encoder(tokens)[0], pipe.vae.decode(latents)[0])]
    with fake_cuda.fake_gpus(2), under_plan(pipe, Plan(ulysses=2, encoder="split", vae="split")) as runtime:
        found = encoder(fake_cuda.on_gpu(tokens))[0], pipe.vae.decode(fake_cuda.on_gpu(latents))[0]
        return [(tuple(each.shape), str(each.device)) for each in found], expected, runtime.mesh.replica.calls


@pytest.mark.parametrize("family", ["flux", "wan", "hunyuanvideo-1.5", "ltx-2"])
def test_a_split_text_encoder_and_vae(apart, family):
    found, expected, collectives = apart(encode_and_decode, family)
    assert found == expected and collectives > 10


def send_from_another_gpu():
    with fake_cuda.fake_gpus(2):
        axis = build_mesh(Plan(tp=2), own_images=False).tp
        with fake_cuda.fake_tensors(), pytest.raises(PlanError) as refusal:
            for device in ("cuda:0", "cuda:1"):
                axis.all_reduce(torch.empty(3, device=device))
        return str(refusal.value), axis.calls


def test_a_model_that_computes_on_another_gpu_is_refused_before_anything_is_sent(apart):
    message, sent = apart(send_from_another_gpu)
    assert "has cuda:0, but the model computes on cuda:1" in message and "gpu_id=0" in message
    assert sent == 1
