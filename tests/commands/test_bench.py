"""`bench` and `run`, as a user runs them."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
from PIL import Image

import diffpace as package
from tests import models


def pixels(path):
    return np.asarray(Image.open(path)).astype(int)


def test_the_main_job(diffpace):
    command = "--plan ulysses=2 --plan tp=2 --size 64 --size 80x48 --steps 2 --repeat 2 --profile --out first"
    outcome = diffpace("bench", "random:flux-tiny", *command.split())
    assert outcome.status == 0
    assert all(word in outcome.out for word in ("random weights", "80x48, 2 steps", "stock", "ulysses=2", "Speed-up"))
    assert outcome.out.count("In the profile of") == 4
    result = json.loads(Path("first/result.json").read_text())
    assert (result["format"], result["model"]["random_weights"]) == (1, True)
    assert {"torch", "diffusers", "diffpace"} <= set(result["environment"]["versions"])
    cases = result["cases"]
    sizes, plans = [(64, 64), (80, 48)], ["engine=stock", "ulysses=2", "tp=2"]
    assert [(c["width"], c["height"], c["plan"]) for c in cases] == [(*size, p) for size in sizes for p in plans]

    for index, case in enumerate(cases):
        stock, ranks = cases[index // 3 * 3], 2 if index % 3 else 1
        assert (case["status"], case["steps"], case["batch"], len(case["seconds"])) == ("ok", 2, 1, 2)
        assert case["median_seconds"] == statistics.median(case["seconds"])
        assert case["first_run_seconds"] not in case["seconds"]
        assert case["speedup"] == stock["median_seconds"] / case["median_seconds"]
        assert list(case["stage_seconds"]) == ["encode", "denoise", "decode"]
        assert min(case["stage_seconds"].values()) > 0
        assert sum(case["stage_seconds"].values()) <= case["median_seconds"]
        assert len(case["peak_memory_bytes"]) == len(case["parameter_bytes"]) == len(case["traces"]) == ranks
        assert case["quality"]["relative_error"] < 1e-4
        assert set(case["traffic"]) == ({case["plan"].partition("=")[0], "world"} if ranks > 1 else set())
        ours, theirs = (pixels(Path("first", each["outputs"][0])) for each in (case, stock))
        assert ours.shape == (case["height"], case["width"], 3)
        assert np.abs(ours - theirs).max() <= 1 < theirs.std()
    assert cases[2]["parameter_bytes"][0] < 0.7 * cases[0]["parameter_bytes"][0]


def test_the_analysis_of_a_trace_counts_what_the_engine_counted(bench):
    [case] = bench("--plan", "tp=2,ulysses=2", "--size", 48, "--no-baseline", "--profile", "--out", "out")
    dimensions = package.analyze(Path("out", case["traces"][0])).dimensions
    assert set(case["traffic"]) == {"tp", "ulysses", "world"}
    assert {name: {"calls": axis.calls, "bytes": axis.bytes} for name, axis in dimensions.items()} == case["traffic"]


@pytest.mark.parametrize("family", ["flux", "flux2"])
@pytest.mark.thinned(at_most=1)
def test_a_saved_pipeline_runs_from_its_folder(bench, saved, family):
    plans = ["ulysses=2", "tp=2", "ulysses=3", "tp=2,ulysses=2"]
    cases = bench(saved(family), *(f"--plan={plan}" for plan in plans), "--size", "80x48")
    assert [case["plan"] for case in cases[1:]] == plans
    assert all(case["quality"]["relative_error"] < 1e-4 for case in cases)


@pytest.mark.parametrize(("family", "batch"), [("flux", 4), ("flux", 3), ("ddpm", 4)])
def test_dp_gives_the_baselines_images(bench, family, batch):
    prompts = ["--prompt", "a fox", "--prompt", "an owl", "--size", 32] if family == "flux" else []
    stock, ours = bench(f"random:{family}-tiny", "--plan", "dp=2", "--batch", batch, *prompts, "--out", "out")
    assert ours["quality"]["relative_error"] < 1e-4
    assert len({pixels(Path("out", path)).tobytes() for path in stock["outputs"]}) == len(ours["outputs"]) == batch
    assert ("dp" in ours["traffic"]) == (batch % 2 == 1)  # replicas with images of their own send nothing


def test_a_pipeline_without_an_image_processor_in_bf16(bench):
    stock, ours = bench("random:ddpm-tiny", "--plan", "tp=2", "--dtype", "bf16")
    assert (stock["width"], ours["dtype"], ours["quality"]["psnr"] > 25) == (32, "bf16", True)


def test_run_makes_the_stock_pipelines_picture(diffpace, saved):
    options = ["--prompt", "a [red] fox", "--size", "48x80", "--steps", 2, "--seed", 7, "--batch", 2, "--guidance", 2]
    outcome = diffpace("run", saved("flux"), "--plan", "tp=2", *options, "--out", "new/fox.png")
    assert outcome.status == 0
    pipe, call = models.pipeline("flux")
    for index in range(2):
        stock = models.generate(pipe, call, 7 + index, prompt="a [red] fox", guidance_scale=2, max_sequence_length=512)
        assert np.abs(pixels(f"new/fox-{index}.png") - stock[0] * 255).max() < 0.51


@pytest.mark.parametrize("ending", ["png", "webp", "gif", "mp4"])
def test_run_writes_a_video(diffpace, ending):
    outcome = diffpace("run", "random:wan-tiny", "--frames", 5, "--size", 32, "--out", f"clip.{ending}", "--json")
    assert outcome.json["cases"][0]["frames"] == len(imageio.imread(f"clip.{ending}", index=...)) == 5


def test_a_plan_that_is_not_exact_fails_its_case(bench, function_model):
    model = function_model("pipe.transformer.proj_out.bias.data += 0.01 * (dist.get_world_size() > 1)")
    stock, ours = bench(model, "--plan", "ulysses=2", status=1)
    assert (stock["status"], ours["status"], ours["speedup"]) == ("ok", "failed", None)
    assert "should be exact" in ours["error"]


def test_one_ruined_image_fails_an_exact_plan_in_bf16(bench, function_model):
    model = function_model(
        "grey = lambda _m, _a, pixels: pixels.index_fill(0, torch.tensor([3]), 0) if len(pixels) == 4 else None",
        "if dist.get_world_size() > 1: pipe.vae.decoder.register_forward_hook(grey)",
    )
    options = "--plan=single", "--plan=ulysses=2,vae=whole", "--dtype=bf16", "--batch=4", "--size=16"
    stock, right, ruined = bench(model, *options, "--arg=max_sequence_length=8", status=1)
    assert 0 < stock["rounding"]["call"] < 0.1 and 0 < stock["rounding"]["picture"] < 0.03
    assert (right["status"], ruined["status"], ruined["quality"]["worst"]["image"]) == ("ok", "failed", 3)
    assert ruined["quality"]["relative_error"] < 0.3 and "image 3 is" in ruined["error"]


def test_another_plan_or_an_offloaded_stock_as_the_baseline(bench):
    first, second = bench("--plan", "ring=2", "--baseline", "tp=2", "--size", 32)
    assert (first["plan"], first["baseline"], second["quality"]["relative_error"] < 1e-4) == ("tp=2", True, True)
    first, second = bench("--plan", "ring=2", "--baseline", "offload", "--size", 32)
    assert (first["offloaded"], second["speedup"], second["quality"]["relative_error"] < 1e-4) == (True, None, True)


def test_peers_are_rows_and_what_they_lack_is_refused(bench):
    plans = {
        "ulysses=2,engine=diffusers": "ok",
        "tp=2,engine=diffusers": "ok",
        "ulysses=2,engine=cache-dit": "ok",
        "tp=2,engine=cache-dit": "ok",
        "ring=2,engine=diffusers": "refused",
        "dp=2,engine=cache-dit": "refused",
        "tp=3,engine=diffusers": "refused",
    }
    cases = bench(*(f"--plan={plan}" for plan in plans), "--size", 64)[1:]
    assert {case["plan"]: case["status"] for case in cases} == plans
    assert all(case["error"] if case["status"] == "refused" else case["quality"]["psnr"] > 80 for case in cases)


def test_a_peer_gets_its_mode_for_uneven_shapes(bench, function_model):
    model = function_model(
        "cls, config = type(pipe.transformer), pipe.transformer.config",
        "pipe.transformer = models.redrawn(cls.from_config(config, num_attention_heads=3))",
    )
    _, heads, _, tokens = bench(model, "--plan", "engine=diffusers,ulysses=2", "--size", 32, "--size", 48)
    assert (heads["status"], tokens["status"]) == ("ok", "refused")  # that mode gathers unequal sizes; gloo cannot
    assert "uneven" in heads["warnings"][0]


def test_warnings_reach_the_result(diffpace):
    ranks = len(os.sched_getaffinity(0)) + 1
    result = diffpace("run", "--plan", "cfg=2", "--threads", ranks, "--size", 32, "--steps", 1, "--json").json
    assert "mean little" in result["warnings"][0]
    assert "gains nothing" in result["cases"][0]["warnings"][0]


def torchrun(ranks, *arguments):
    launcher = ["torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run([sys.executable, "-m", *launcher, *arguments], capture_output=True, text=True, timeout=300)


def test_the_python_example_under_torchrun(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "own_family.py"
    finished = torchrun(2, str(example))
    assert finished.returncode == 0, finished.stderr
    assert float(finished.stdout.split()[-1]) < 1e-5


@pytest.mark.parametrize(
    ("command", "allowed"), [(["run"], True), (["bench", "--repeat", 1, "--warmup", 0], False)], ids=["run", "bench"]
)
def test_tf32_is_stocks_setting_except_while_comparing(diffpace, function_model, tmp_path, command, allowed):
    note = "lambda *_: print(torch.backends.cudnn.allow_tf32, file=open({!r}, 'w'))".format(str(tmp_path / "tf32"))
    model = function_model(f"pipe.vae.decoder.register_forward_pre_hook({note})")
    assert diffpace(command[0], model, *command[1:], "--steps", 1).status == 0
    assert (tmp_path / "tf32").read_text() == f"{allowed}\n"
