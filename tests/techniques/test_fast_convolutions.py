"""The fast layers of VAEs and UNets."""

import copy
from types import SimpleNamespace

import diffusers
import pytest
import torch
from diffusers.models.upsampling import Upsample2D

import diffpace
from diffpace import PlanWarning
from diffpace.families.layers import convolution
from diffpace.techniques.fast_path.convolutions import FAST_CONVOLUTIONS
from diffpace.techniques.fast_path.technique import why_layer_fails
from diffpace.workers.jobs.selftests import layers_job
from tests import models
from tests.models import error

VIDEOS = {"wan": 9, "wan2.2-ti2v-5b": 5, "qwen-image": 1, "hunyuan-video": 9, "hunyuanvideo-1.5": 9, "ltx-2": 9}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def with_vae_of(family, dtype=torch.float32):
    if family != "hunyuan-video":
        return models.pipeline(family, dtype)[0]
    pipe, _ = models.pipeline("hunyuanvideo-1.5")  # the first HunyuanVideo has no preset
    pipe.vae = diffusers.AutoencoderKLHunyuanVideo(
        block_out_channels=(8, 8, 16, 16), layers_per_block=1, norm_num_groups=4
    )
    return pipe


def vaes(family, dtype=torch.float32):
    """A stock VAE, and the same under a plan."""
    pipe = with_vae_of(family, dtype)
    stock = copy.deepcopy(models.redrawn(pipe.vae))
    return stock, diffpace.apply(pipe, "single").vae


def pixels(family, frames=None, dtype=torch.float32):
    frames = [frames or VIDEOS[family]] if family in VIDEOS else []
    return torch.randn(2, 3, *frames, 96, 128, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("stock", FAST_CONVOLUTIONS, ids=lambda stock: stock.__name__)
def test_each_layer_passes_its_proof(stock):
    assert why_layer_fails(stock) is None


@pytest.mark.parametrize(
    ("family", "frames", "most_work"),
    [
        ("flux", None, 0.95),
        ("flux2", None, 0.95),
        ("qwen-image", 1, 0.45),
        ("wan", 1, 0.45),
        ("wan", 9, 0.95),
        ("wan2.2-ti2v-5b", 5, 0.95),
        ("hunyuan-video", 1, 0.45),
        ("hunyuan-video", 9, 0.9),
        ("hunyuanvideo-1.5", 1, 0.45),
        ("hunyuanvideo-1.5", 9, 1),
        ("ltx-2", 1, 0.45),
        ("ltx-2", 9, 1),
    ],
)
def test_a_vae_equals_stock_with_less_work(family, frames, most_work):
    stock, ours = vaes(family)
    latents = stock.encode(pixels(family, frames)).latent_dist.mode()
    assert error(ours.encode(pixels(family, frames)).latent_dist.mode(), latents) < 1e-5
    with models.flop_counter() as whole:
        expected = stock.decode(latents)[0]
    with models.flop_counter() as less:
        found = ours.decode(latents)[0]
    assert error(found, expected) < 1e-5 and found.is_contiguous()
    assert less.get_total_flops() <= most_work * whole.get_total_flops()


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_in_16_bits_it_rounds_no_worse_than_stock(family):
    stock, ours = vaes(family, torch.bfloat16)
    exact = copy.deepcopy(stock).float()
    latents = exact.encode(pixels(family, 5)[:1]).latent_dist.mode().to(stock.dtype)
    expected = exact.decode(latents.float())[0]
    assert error(ours.decode(latents)[0].float(), expected) < 1.2 * error(stock.decode(latents)[0].float(), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda conv: conv.weight.data.mul_(2),
        lambda conv: setattr(conv, "padding_mode", "circular"),
        lambda conv: conv.register_forward_hook(lambda _conv, _args, output: output.flip(-1)),
    ],
    ids=["weights", "padding", "hook"],
)
def test_a_later_change_of_an_upsamplers_convolution_takes_effect(change):
    stock, ours = vaes("flux")
    latents = torch.randn(1, 16, 16, 16)
    ours.decode(latents)
    for vae in stock, ours:
        change(vae.decoder.up_blocks[-2].upsamplers[0].conv)
    assert error(ours.decode(latents)[0], stock.decode(latents)[0]) < 1e-5


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_gradients_are_stocks(family):
    gradients = []
    for vae in vaes(family):
        with torch.enable_grad():
            given = pixels(family, 1)[:1].requires_grad_()
            vae.decode(vae.encode(given).latent_dist.mode())[0].square().sum().backward()
        gradients.append(given.grad)
    assert error(*gradients) < 1e-5


def test_a_unet_upsamples_with_less_work_and_takes_odd_sizes():
    stock = models.redrawn(
        diffusers.UNet2DModel(
            block_out_channels=(32, 32), down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2
        )
    )
    ours, sample = diffpace.apply(copy.deepcopy(stock), "single"), torch.randn(1, 3, 64, 64)
    with models.flop_counter() as whole:
        expected = stock(sample, 5)[0]
    with models.flop_counter() as less:
        assert error(ours(sample, 5)[0], expected) < 1e-5
    assert less.get_total_flops() < whole.get_total_flops()
    maps = torch.randn(1, 32, 32, 32)
    assert error(*(unet.up_blocks[0].upsamplers[0](maps, (63, 64)) for unet in (ours, stock))) < 1e-5


def test_a_layer_that_diffusers_has_changed_runs_as_stock_and_says_so(monkeypatch):
    def bilinear(layer, hidden_states, output_size=None):
        return layer.conv(torch.nn.functional.interpolate(hidden_states, scale_factor=2, mode="bilinear"))

    monkeypatch.setattr(Upsample2D, "forward", bilinear)
    with pytest.warns(PlanWarning, match="The installed Upsample2D is not what"):
        stock, ours = vaes("flux")
    latents = torch.randn(1, 16, 16, 16)
    assert error(ours.decode(latents)[0], stock.decode(latents)[0]) < 1e-5


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_doctors_check_passes_and_finds_a_wrong_kernel(monkeypatch, dtype):
    job, rank = SimpleNamespace(recipe=SimpleNamespace(dtype=dtype)), SimpleNamespace(device=models.CPU)
    assert next(layers_job(job, rank)).passed
    monkeypatch.setattr("diffpace.techniques.fast_path.convolutions._over_channels", lambda maps, *_, **__: maps)
    report = next(layers_job(job, rank))
    assert not report.passed and "RMS" in report.summary


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_what_a_hook_keeps_is_not_overwritten(family):
    kept = []
    for vae in vaes(family):
        vae.encoder.mid_block.resnets[0].norm1.register_forward_hook(lambda *given: kept.append(given[2]))
        vae.encode(pixels(family, 1))
    assert error(*kept) < 1e-5


def test_a_cpu_does_not_copy_weights_that_are_larger_than_the_maps():
    maps, weight = convolution.channels_last(torch.randn(1, 32, 4, 6, 6)), torch.randn(32, 32, 3, 3, 3)
    with torch.profiler.profile(record_shapes=True) as profile:
        output = convolution.convolve(maps, weight, None)
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert copied and list(weight.shape) not in copied and convolution.is_channels_last(output)
    assert models.error(output, torch.nn.functional.conv3d(maps, weight)) < 1e-5


@pytest.mark.parametrize(("rows", "is_enabled", "expected"), [(8, True, True), (1, True, False), (8, False, False)])
def test_a_wide_strip_of_a_clip_is_convolved_by_onednn(monkeypatch, rows, is_enabled, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_enabled)
    maps, weight = convolution.channels_last(torch.randn(1, 8, 4, rows, 32)), torch.randn(8, 8, 3, 3, 3)
    with torch.profiler.profile() as profile:
        output = convolution.convolve(maps, weight, None, (1, 1))
    assert any(event.name == "aten::mkldnn_convolution" for event in profile.events()) == expected
    assert models.error(output, torch.nn.functional.conv3d(maps, weight, padding=(0, 1, 1))) < 1e-5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_convolution_that_is_widened_for_cudnn_keeps_its_values_and_layout(monkeypatch, device):
    monkeypatch.setattr(convolution, "_is_faster_widened", lambda *_: True)
    monkeypatch.setattr(convolution, "_would_miss_onednn", lambda *_: False)
    conv = torch.nn.Conv3d(8, 96, 3, padding=(0, 1, 1), device=device)
    clip = convolution.channels_last(torch.randn(2, 8, 5, 20, 24, device=device))
    ours = convolution.convolve(clip, conv.weight, conv.bias, (1, 1))
    assert error(ours, conv(clip)) < 1e-5 and ours.is_contiguous(memory_format=torch.channels_last_3d)
