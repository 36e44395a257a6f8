"""What goes wrong on machines with GPUs, brought about here without one."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import errors as hub_errors

from diffpace import Plan
from diffpace.loading import peers, sources, weights
from diffpace.results.schema import Model
from diffpace.workers import machine, preflight
from diffpace.workers.pool.processes import Placement
from tests import fake_cuda, models

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)."


@pytest.fixture
def old_driver(monkeypatch):
    def fail():
        raise RuntimeError(OLD_DRIVER)

    fake_cuda.answer_diffpace(monkeypatch, "device_count", 2)
    monkeypatch.setattr(torch.cuda, "init", fail)


def test_env_tells_of_a_driver_that_is_too_old(diffpace, old_driver):
    outcome = diffpace("env")
    assert outcome.status == 0 and OLD_DRIVER in outcome.out


def test_bench_does_not_fall_back_to_the_cpu_unasked(diffpace, old_driver):
    outcome = diffpace("bench")
    assert outcome.status == 2 and OLD_DRIVER in outcome.err


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, "bf16"), (False, "fp16")])
def test_the_default_dtype_is_one_that_the_gpu_has(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(machine, "gpus", lambda: 1)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or has_bf16
    )
    assert machine.default_dtype() == dtype


def test_a_rank_that_aborts_shows_its_last_words(diffpace, function_model):
    last_words = "os.write(2, b'Watchdog caught collective operation timeout'), os.abort()"
    model = function_model(
        "import resource", "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))", f"if dist.get_rank() == 1: {last_words}"
    )
    outcome = diffpace("run", model, "--plan", "ulysses=2")
    assert "Rank 1 was ended by SIGABRT" in outcome.out
    assert "Watchdog caught collective operation timeout" in outcome.err


@pytest.mark.parametrize(("options", "minutes"), [((), 30), (("--timeout", "1h"), 120)])
def test_the_store_waits_as_long_as_the_group(diffpace, function_model, options, minutes):
    model = function_model(
        "store = dist.distributed_c10d._get_default_store()",
        "while hasattr(store, 'underlying_store'): store = store.underlying_store",
        "group = dist.group.WORLD._get_backend(torch.device('cpu')).options._timeout",
        "raise RuntimeError(f'{store.timeout.total_seconds() / 60:g} and {group.total_seconds() / 60:g} minutes')",
    )
    assert f"{minutes} and {minutes} minutes" in diffpace("run", model, *options).out


def test_share_gpu_needs_a_gpu(diffpace):
    outcome = diffpace("verify", "--plan", "ulysses=2", "--share-gpu")
    assert outcome.status == 2 and "--share-gpu needs a GPU" in outcome.err


def test_ranks_that_share_a_gpu_claim_separate_hosts_and_stay_on_loopback(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    environments = [
        Placement(rank=rank, world_size=4, local_rank=rank, local_world_size=4, share_gpu=True).environment()
        for rank in range(4)
    ]
    assert len({each["NCCL_HOSTID"] for each in environments}) == 4
    for each in environments:
        assert (each["CUDA_VISIBLE_DEVICES"], each["NCCL_SOCKET_IFNAME"], each["NCCL_IB_DISABLE"]) == ("3", "lo", "1")


def test_a_bench_on_a_shared_gpu_gives_no_speed_up(diffpace, monkeypatch):
    """The command is told of one GPU. Its workers find none, and run on gloo."""
    options = "--plan", "ulysses=2", "--steps", 2, "--warmup", 0, "--repeat", 2
    monkeypatch.setattr(preflight, "machine", type("Machine", (), vars(machine) | {"gpus": lambda: 1}))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=1 << 40))
    assert "give run, bench or verify --share-gpu" in diffpace("bench", *options).err
    outcome = diffpace("bench", *options, "--share-gpu", "--out", "shared")
    assert outcome.status == 0 and "the timings mean nothing" in outcome.out and "Speed-up" not in outcome.out
    _, ours = json.loads(Path("shared/result.json").read_text())["cases"]
    assert ours["shared_gpu"] and ours["speedup"] is None and ours["quality"]["relative_error"] < 1e-4


def test_a_hub_model_that_lacks_an_unused_file_opens_offline(monkeypatch, saved):
    def offline(*_, **__):
        raise hub_errors.IncompleteSnapshotError("1 file(s) are missing (comfy.json)", str(saved("flux")))

    monkeypatch.setattr(sources, "snapshot_download", offline)
    assert sources.locate(Model(name="owner/model")) == saved("flux")


def test_a_tokenizer_that_has_only_its_sentencepiece_model(tmp_path):
    """It is read with protobuf, which transformers does not install."""
    special = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    lines = iter(["a red fox", "two owls at night"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=tmp_path / "spiece", vocab_size=20, minloglevel=2, **special
    )
    tokenizer = transformers.T5Tokenizer.from_pretrained(tmp_path)
    assert tokenizer.decode(tokenizer("a red fox").input_ids, skip_special_tokens=True) == "a red fox"


def test_the_ring_of_diffusers_gets_a_backend_with_a_log_sum_exp(monkeypatch):
    model = models.denoiser("flux")
    monkeypatch.setattr(type(model), "enable_parallelism", lambda *_, **__: None)
    peers.enable(model, Plan(ring=2, engine="diffusers"), torch.device("cuda"))
    assert {processor._attention_backend.value for processor in model.attn_processors.values()} == {"_native_cudnn"}


def test_cache_dit_is_compiled_with_its_own_settings(monkeypatch):
    import cache_dit

    asked = []
    monkeypatch.setattr(cache_dit, "set_compile_configs", lambda **settings: asked.append(settings))
    for engine in ("diffusers", "cache-dit"):
        peers.enable(models.denoiser("flux"), Plan(compile=True, engine=engine), torch.device("cpu"))
    assert asked == [{"ulysses_anything": False}]


def test_large_random_weights_are_as_good_as_drawn_one_by_one():
    weight = weights.uniform(torch.Size((1024, 1024)), 7, None)
    drawn = torch.rand(1024, 1024, generator=torch.Generator().manual_seed(0)) - 0.5
    assert weight.abs().max() <= 0.5
    assert models.error(torch.linalg.svdvals(weight), torch.linalg.svdvals(drawn)) < 0.01
    assert abs((weight * weights.uniform(weight.shape, 8, None)).mean()) < 1e-3


def test_large_random_weights_are_made_on_the_device():
    assert weights.uniform(torch.Size((12288, 3072)), 7, torch.device("meta")).is_meta


@pytest.mark.gpu
def test_random_weights_have_the_same_bits_on_a_gpu():
    draw = weights.random_source(torch.nn.Linear(3072, 1024), "salt")
    on_gpu = weights.RandomWeights(draw.salt, draw.shapes, draw.embeddings, torch.device("cuda"))("weight")
    assert on_gpu.is_cuda and torch.equal(on_gpu.cpu(), draw("weight"))


BINS = (
    "import diffusers.pipelines.pixart_alpha.pipeline_pixart_sigma as pixart",
    "pipe.transformer.register_to_config(sample_size=32)",
    "pixart.ASPECT_RATIO_256_BIN = {'1.0': [96.0, 96.0]}",
)


def test_pixart_runs_at_the_size_asked_for_or_says_that_it_did_not(bench, function_model):
    options = function_model(*BINS, family="pixart-sigma"), "--size", 48, "--arg", "clean_caption=false"
    assert [case["warnings"] for case in bench(*options)] == [[]]
    [binned] = bench(*options, "--arg", "use_resolution_binning=true")
    assert any("ran at 96x96 and resized the picture to 48x48" in warning for warning in binned["warnings"])
