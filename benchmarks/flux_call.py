"""One FLUX denoiser call under diffpace and its peers, on loopback and on a 1 Gbit/s link.

    python benchmarks/flux_call.py [--rounds 15] [--link loopback|slow|both]

Every row has processes of its own with one thread each. The rows take turns in each round, in a new order, and every
ratio is taken within a round, so that the machine's drift cancels. The slow link needs root and iproute2.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

STOCK, OURS = "engine=stock", "ulysses=2"
DIFFUSERS = "engine=diffusers,ulysses=2"
PEERS = [DIFFUSERS, "engine=cache-dit,ulysses=2,overlap=off", "engine=cache-dit,ulysses=2"]
ROWS = [STOCK, *PEERS, "ulysses=2,overlap=off", OURS, "ring=2", "tp=2"]
SLOW_LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 128kb latency 500ms"


def flux_call():
    """2 double and 4 single blocks, 8 heads of 64, 1024 image and 128 text tokens, fp32: 60 GFLOP."""
    import torch
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=4,
        num_attention_heads=8,
        attention_head_dim=64,
        axes_dims_rope=(16, 24, 24),
        joint_attention_dim=512,
    )
    positions = torch.cartesian_prod(torch.zeros(1), torch.arange(32.0), torch.arange(32.0))
    return model.eval(), {
        "hidden_states": torch.randn(1, 1024, 64),
        "encoder_hidden_states": torch.randn(1, 128, 512),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": positions,
        "txt_ids": torch.zeros(128, 3),
        "return_dict": False,
    }


def serve(row, rank, store_file, connection):
    import torch
    import torch.distributed as dist

    import diffpace
    from diffpace.runner import peers

    for stream in (1, 2):  # the peers log a great deal
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    plan = diffpace.Plan.parse(row)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo", store=dist.FileStore(store_file, plan.devices), rank=rank, world_size=plan.devices)
    model, arguments = flux_call()
    expected = model(**arguments)[0]
    if plan.engine == "diffpace":
        diffpace.apply(model, plan)
    else:
        peers.enable(model, plan, torch.device("cpu"))
    while connection.recv():
        dist.barrier()
        start = time.perf_counter()
        output = model(**arguments)[0]
        connection.send((time.perf_counter() - start, float((output - expected).norm() / expected.norm())))


def measure(rows, rounds):
    """Each row's seconds in each round, the slowest rank's."""
    from diffpace import Plan

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["diffpace.runner.worker"])
    with tempfile.TemporaryDirectory() as folder:
        ranks = {row: [] for row in rows}
        for index, row in enumerate(rows):
            for rank in range(Plan.parse(row).devices):
                ours, theirs = context.Pipe()
                context.Process(target=serve, args=(row, rank, f"{folder}/{index}", theirs), daemon=True).start()
                theirs.close()
                ranks[row].append(ours)

        def once(row):
            for connection in ranks[row]:
                connection.send(True)
            seconds, errors = zip(*(connection.recv() for connection in ranks[row]), strict=True)
            if max(errors) > 1e-5:
                sys.exit(f"{row} is {max(errors):.1e} from stock.")
            return max(seconds)

        for row in rows * 2:
            once(row)
        times, order = {row: [] for row in rows}, random.Random(0)
        for _ in range(rounds):
            for row in order.sample(rows, len(rows)):
                times[row].append(once(row))
        return times


def ratio(slower, faster):
    low, median, high = statistics.quantiles([a / b for a, b in zip(slower, faster, strict=True)], n=4)
    return f"{median:.2f}x ({low:.2f} to {high:.2f})"


def report(title, times):
    print(f"\n{title}: medians of {len(times[STOCK])} rounds, with quartiles\n")
    print("| Plan | Seconds | Speed-up over stock on one core |\n| --- | --- | --- |")
    for row, seconds in times.items():
        print(f"| `{row}` | {statistics.median(seconds):.3f} | {ratio(times[STOCK], seconds)} |")
    best = min(PEERS, key=lambda row: statistics.median(times[row]))
    print(f"\n{OURS} against diffusers' Ulysses: {ratio(times[DIFFUSERS], times[OURS])}")
    print(f"{OURS} against the best peer, {best}: {ratio(times[best], times[OURS])}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--link", choices=("loopback", "slow", "both"), default="both")
    parser.add_argument("--title", default="Loopback", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    if options.link != "slow":
        report(options.title, measure(ROWS, options.rounds))
    if options.link != "loopback":
        again = [sys.executable, __file__, "--link=loopback", f"--rounds={options.rounds}", "--title=1 Gbit/s"]
        # In a network namespace of its own, so that nothing else is slowed.
        if subprocess.run(["unshare", "--net", "sh", "-c", f'{SLOW_LINK} && exec "$@"', "sh", *again]).returncode:
            sys.exit("The slow link did not run. It needs root, unshare, and iproute2's ip and tc.")


if __name__ == "__main__":
    main()
