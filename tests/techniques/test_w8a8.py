"""Matmuls in 8 bits. The oracle rounds weights and inputs by hand, and multiplies in fp64."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import diffpace
from diffpace import Plan, PlanError, PlanWarning
from diffpace.families.layers import scaled_matmul
from diffpace.families.layers.quantization import quantization_of, quantize_layer
from diffpace.techniques.registry import check_machine
from tests import fake_cuda, models, zoo
from tests.models import error
from tests.techniques.test_dbcache import CACHE, run

pytestmark = pytest.mark.filterwarnings("ignore:A CPU only emulates")


def rounded(tensor, format, largest):
    scales = tensor.abs().amax(-1, keepdim=True).clamp(min=1e-20) / largest
    codes = (tensor / scales).round() if format == "int8" else (tensor / scales).to(torch.float8_e4m3fn).float()
    return codes.double() * scales


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(64, 48, True), (70, 9, False)])
def test_a_layer_multiplies_the_rounded_input_by_the_rounded_weight(format, inputs, outputs, bias):
    torch.manual_seed(0)
    layer, tokens = nn.Linear(inputs, outputs, bias), torch.randn(2, 20, inputs) * torch.logspace(-3, 3, 20)[:, None]
    tokens[0, 0], tokens[0, 1], layer.weight.data[0] = 0, 1, 1  # the largest codes, whose sums would saturate
    quantize_layer(layer.requires_grad_(False), format)
    layer.quantization.use_w8a8(layer)
    largest = 448 if format == "fp8" else scaled_matmul._LARGEST_CPU_CODE
    weight = layer.quantization.dequantize(layer.codes, layer.scales.view(torch.float32), torch.float32)
    expected = rounded(tokens, format, largest) @ weight.double().T
    expected += layer.bias if bias else 0
    assert max(error(*pair) for pair in zip(layer(tokens).unbind(1), expected.unbind(1), strict=True)) < 1e-5
    assert layer(tokens[:, :0]).shape == (2, 0, outputs)
    assert error(layer(tokens.mul_(2)), 2 * expected - (layer.bias if bias else 0)) < 1e-5  # its codes are made anew


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [5, 40])
def test_the_int8_path_of_gpus(tokens, dtype):
    codes, weight = (torch.randint(-127, 128, (rows, 32), dtype=torch.int8) for rows in (tokens, 16))
    token_scales, scales, bias = torch.rand(tokens, 1), torch.rand(16, 1), torch.randn(16).to(dtype)
    ours = scaled_matmul._on_tensor_cores(codes, token_scales, weight, scales, bias, dtype)
    assert error(ours, (codes * token_scales) @ (weight * scales).T + bias) < (1e-5 if dtype == torch.float32 else 1e-2)


def quantized_paths(plan, family="flux"):
    model = diffpace.apply(models.denoiser(family), plan)
    return {path for path, layer in model.named_modules() if quantization_of(layer)}


@pytest.mark.parametrize("family", models.TRANSFORMERS)
def test_only_attention_and_mlps_are_quantized(family):
    paths = quantized_paths("quant=int8-w8a8", family)
    assert any("to_q" in path for path in paths)
    assert all(any(word in path for word in (".attn", ".ff", "mlp", ".proj_out")) for path in paths), paths


def test_a_user_can_name_more_layers_to_leave():
    left = quantized_paths("quant=int8-w8a8") - quantized_paths("quant=int8-w8a8,quant.skip=ff.net.2+single*.1.proj_*")
    single = {f"single_transformer_blocks.1.proj_{name}" for name in ("mlp", "out")}
    assert left == {"transformer_blocks.0.ff.net.2", "transformer_blocks.1.ff.net.2", *single}
    with pytest.raises(PlanError, match="to_z matches no linear layer"):
        quantized_paths("quant=int8,quant.skip=to_z")
    assert Plan.parse("quant=fp8-w8a8,quant.encoder").quant_encoder == "fp8"


def errors_under(family, plan, format):
    """Against the quantized model on one device, and that one's against the same plan's in full precision."""
    calls, outputs = models.trajectory(family, 3), []
    lossy = ",".join(key for key in plan.split(",") if key.startswith("cache")) or "single"
    for keys in (f"{plan},quant={format}", f"{lossy},quant={format},fastpath=off", lossy):
        outputs.append(run(diffpace.apply(models.denoiser(family), keys), calls)[0])
    return error(outputs[0], outputs[1]), error(outputs[1], outputs[2]), error(outputs[0], outputs[2])


@pytest.mark.parametrize("format", ["int8-w8a8", "fp8-w8a8"])
@pytest.mark.parametrize("family", ["flux", "flux2", "wan", "qwen-image"])
@pytest.mark.parametrize(
    "plan",
    [
        *(
            "single",
            "ulysses=2,ring=2",
            "ulysses=3,overlap=always",
            "cfg=2",
            "pp=2,pp.warmup=9",
            "tp=2",
            "tp=3,overlap=always",
        ),
        *(f"ulysses=2,{CACHE},cache.threshold=1", "patch=2,cache=off"),
    ],
)
@pytest.mark.thinned(4)
def test_with_other_techniques(on_ranks, plan, family, format):
    for from_one_device, of_quantizing, of_both in on_ranks(
        Plan.parse(plan).devices, errors_under, family, plan, format
    ):
        assert 1e-4 < of_quantizing < 0.1 and of_both < 1.3 * of_quantizing
        if "tp" not in plan:  # there each rank scales its own slice of a token. Elsewhere a last bit may flip a code
            assert from_one_device < 0.5 * of_quantizing


def derived(name, plan):
    model, stock = diffpace.apply(zoo.build(name), plan), zoo.build(name)
    return max(error(model(**zoo.inputs(name, seed))[0], stock(**zoo.inputs(name, seed))[0]) for seed in (0, 1))


@pytest.mark.parametrize("plan", ["single", "ulysses=2", "tp=2"])
def test_a_model_of_no_family(on_ranks, plan):
    errors = on_ranks(Plan.parse(plan).devices, derived, "ChromaTransformer2DModel", f"{plan},quant=int8-w8a8")
    assert 1e-4 < min(errors) <= max(errors) < 0.05


@torch.no_grad()
def test_a_tensor_that_a_replay_rewrites_is_quantized_anew():
    """A CUDA graph hands back the same tensor with new values, and no write is counted."""
    model, arguments = diffpace.apply(models.denoiser("flux"), "quant=int8-w8a8"), models.inputs("flux")
    layer, tokens = model.transformer_blocks[0].attn.to_q, torch.randn(2, 5, 32)
    for _ in range(5):
        model(**arguments)
        tokens.data.copy_(torch.randn(2, 5, 32))
        assert torch.equal(layer(tokens), layer(tokens.clone()))


def test_the_layers_of_one_block_share_their_inputs_codes(monkeypatch):
    calls, quantize = [], scaled_matmul._quantized
    monkeypatch.setattr(scaled_matmul, "_quantized", lambda *given: calls.append(1) or quantize(*given))
    diffpace.apply(models.denoiser("flux"), "quant=int8-w8a8,fastpath=off")(**models.inputs("flux"))
    assert len(calls) == 2 * 8 + 2 * 2


@pytest.mark.parametrize(
    ("capability", "is_mended", "by_row"), [((8, 9), False, False), ((8, 9), True, True), ((9, 0), False, True)]
)
def test_the_row_scaled_kernel_is_avoided_where_it_ignores_the_stream(monkeypatch, capability, is_mended, by_row):
    fake_cuda.answer_diffpace(monkeypatch, "get_device_capability", capability)
    monkeypatch.setattr(scaled_matmul, "row_scaled_mm_keeps_its_stream", is_mended)
    assert (
        scaled_matmul._takes_row_scales(SimpleNamespace(is_cuda=True, is_cpu=False, device=0), torch.bfloat16) == by_row
    )


def test_q_k_and_v_are_one_matmul(monkeypatch):
    calls, multiply = [], scaled_matmul._onednn
    monkeypatch.setattr(scaled_matmul, "_onednn", lambda *operands: calls.append(1) or multiply(*operands))
    diffpace.apply(models.denoiser("flux"), "quant=int8-w8a8")(**models.inputs("flux"))
    assert len(calls) == 2 * 8 + 2 * 3


def test_a_device_that_lacks_the_format_names_the_one_it_has(monkeypatch):
    with pytest.warns(PlanWarning, match="use int8-w8a8"):
        diffpace.apply(models.denoiser("flux"), "quant=fp8-w8a8")
    fake_cuda.answer_diffpace(monkeypatch, "is_available", True)
    for capability, words in (((8, 0), "It has quant=int8-w8a8"), ((7, 5), "quant=int8 still saves memory")):
        fake_cuda.answer_diffpace(monkeypatch, "get_device_capability", capability)
        with pytest.raises(PlanError, match=words):
            check_machine(Plan.parse("quant=fp8-w8a8"))
    fake_cuda.answer_diffpace(monkeypatch, "get_device_capability", (9, 0))
    assert "add compile" in check_machine(Plan.parse("quant=fp8-w8a8"))[0]
    assert check_machine(Plan.parse("quant=fp8-w8a8,compile")) == []


@pytest.mark.gpu
@pytest.mark.parametrize("keys", ["quant=int8-w8a8", "quant=fp8-w8a8", "quant=fp8-w8a8,compile"])
def test_on_a_gpu(keys):
    if "fp8" in keys and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    model, arguments = models.denoiser("flux").cuda(), models.cast(models.inputs("flux"), "cuda")
    expected = model(**arguments)[0].detach()
    ours = diffpace.apply(model.bfloat16(), keys)(**models.cast(arguments, torch.bfloat16))[0]
    assert error(ours, expected) < 0.1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_long_sum_in_fp8_errs_much_less_than_rounding_to_fp8_does(device):
    """At the length of FLUX's longest, where a GPU's fast accumulation loses the most."""
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    torch.manual_seed(0)
    tokens, weight = torch.randn(2, 64, 15360, device=device, dtype=torch.bfloat16)
    (codes, scales), (token_codes, token_scales) = (scaled_matmul._quantized(own, "fp8") for own in (weight, tokens))
    of_codes = (token_codes.double() * token_scales) @ (codes.double() * scales).T
    ours = scaled_matmul.scaled_linear(tokens, codes.view(torch.uint8), scales, None, "fp8")
    assert error(ours, of_codes) < 0.2 * error(of_codes, tokens.double() @ weight.double().T)
