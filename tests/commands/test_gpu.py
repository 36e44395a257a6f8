"""The CUDA and NCCL paths. Run them with `pytest -m gpu`."""

import pytest


@pytest.mark.gpu
def test_one_gpu_beside_an_offloaded_baseline(bench):
    _, ours = bench("--plan", "single", "--baseline", "offload", "--dtype", "fp32", "--profile")
    assert ours["quality"]["relative_error"] < 1e-4
    assert ours["device_memory_bytes"][0] > ours["peak_memory_bytes"][0] > ours["parameter_bytes"][0]
    assert min(ours["stage_seconds"].values()) > 0


@pytest.mark.gpu(2)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("plan", ["ulysses=2", "ring=2", "tp=2", "cfg=2,fsdp=2"])
@pytest.mark.parametrize("family", ["flux", "wan", "qwen-image"])
def test_two_gpus_agree_with_stock(diffpace, family, plan, dtype):
    outcome = diffpace("verify", f"random:{family}-tiny", "--plan", plan, "--size", "80x48", "--dtype", dtype)
    assert outcome.status == 0, outcome.out + outcome.err
