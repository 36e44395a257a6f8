"""The CUDA and NCCL paths. Run them with `pytest -m gpu`."""

import pytest


@pytest.mark.gpu
def test_one_gpu_beside_an_offloaded_baseline(bench):
    _, ours = bench("--plan", "single", "--baseline", "offload", "--dtype", "fp32", "--profile")
    assert ours["quality"]["relative_error"] < 1e-4
    assert ours["device_memory_bytes"][0] > ours["peak_memory_bytes"][0] > ours["parameter_bytes"][0]
    assert min(ours["stage_seconds"].values()) > 0


@pytest.mark.parametrize(
    ("family", "plan"),
    [
        pytest.param("flux", "ulysses=2,vae=split,compile", marks=pytest.mark.gpu(2)),
        pytest.param("wan", "tp=2", marks=pytest.mark.gpu(2)),
        pytest.param("qwen-image", "cfg=2,ring=2,fsdp=4", marks=pytest.mark.gpu(4)),
    ],
)
def test_whole_pipelines_agree_with_stock(diffpace, pytestconfig, family, plan):
    sharing = ["--share-gpu"] if pytestconfig.getoption("share_gpu") else []
    outcome = diffpace("verify", f"random:{family}-tiny", "--plan", plan, "--size", "80x48", *sharing)
    assert outcome.status == 0, outcome.out + outcome.err


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_are_checked_but_not_ranked(bench):
    _, ours = bench("--plan", "ulysses=2", "--share-gpu", "--dtype", "fp32")
    assert ours["quality"]["relative_error"] < 1e-4
    assert ours["shared_gpu"] and ours["speedup"] is None
