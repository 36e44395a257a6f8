"""`launch` and `serve` on flux-mini: their overhead, replicas, batching, predicted latency, and a soak with faults.

python benchmarks/serving.py [overhead] [replicas] [batching] [soak]
diffpace calibrate --devices 2 --threads 1 --out ours.toml && python benchmarks/serving.py capacity --hardware ours.toml
"""

import argparse
import base64
import http.client
import io
import itertools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import diffusers
import numpy as np
import psutil
import torch
from PIL import Image
from ratios import Sample, median_seconds, ratio

import diffpace.utils.quiet
from diffpace.commands.app import run_command
from diffpace.commands.loadtest.sending import arrival_times
from diffpace.loading.build import open_pipeline
from diffpace.planner.capacity import predict_p95, simulate
from diffpace.results.schema import Model
from diffpace.workers.machine import cores
from diffpace.workers.pool import cpu_affinity

PROMPT = "a red circle on a blue background"
PLAN, ROUNDS = "ulysses=2", 21
CLIENTS, STEPS = 8, 4
NEW_PROMPTS = map(f"{{}}, {PROMPT}".format, itertools.count())  # so that none is found in the encoders' cache
OPTIONS = argparse.Namespace()


def mini():
    opened = open_pipeline(Model(name="flux-mini"), torch.float32, lambda *_: False)
    opened.pipeline.set_progress_bar_config(disable=True)
    return opened.pipeline, opened.call


def timed_call(pipe, steps, **call):
    start = time.perf_counter()
    pipe(PROMPT, num_inference_steps=steps, generator=torch.Generator().manual_seed(0), **call)
    return time.perf_counter() - start


def under_torchrun():
    """Generates once for each line that the first rank is given, with the threads and cores of launch's workers."""
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    cpu_affinity.settle_in(rank, 2, threads=1)
    pipe, call = mini()
    diffpace.apply(pipe, PLAN)
    while True:
        steps = torch.tensor(int(sys.stdin.readline() or 0) if rank == 0 else 0)
        torch.distributed.broadcast(steps, 0)
        if not steps:
            return
        seconds = timed_call(pipe, int(steps), **call)
        if rank == 0:
            print(seconds, flush=True)


def overhead():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", __file__, "rank"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, **pipes) as torchrun, diffpace.launch("flux-mini", PLAN) as launched:

        def by_torchrun(steps):
            print(steps, file=torchrun.stdin, flush=True)
            return float(torchrun.stdout.readline())

        ways = {"torchrun": by_torchrun, "launch": lambda steps: timed_call(launched, steps)}
        steps = round(10 / min(way(10) for way in [*ways.values()] * 2))  # for about a second
        samples = {name: [] for name in ways}
        for index in range(ROUNDS):
            for name in sorted(ways, reverse=index % 2):
                samples[name].append(Sample(ways[name](steps), None))
    seconds = statistics.median(each.seconds for each in samples["torchrun"])
    print(f"A call of {seconds:.2f} s takes {ratio(samples['launch'], samples['torchrun'])} as long through launch")


@contextmanager
def serving(*options, threads=1):
    """Yields the server's process and port."""
    command = [sys.executable, "-m", "diffpace", "serve", "--port=0", f"--threads={threads}", "--size=64", *options]
    with tempfile.NamedTemporaryFile("w") as log, psutil.Popen(command, stderr=log) as server:
        try:
            while not (address := re.search(r"127\.0\.0\.1:(\d+)", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.2)
            yield server, int(address[1])
        finally:
            server.terminate()


def send(port, route="generations", **fields):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=180)
    connection.request("POST", f"/v1/images/{route}", json.dumps({"prompt": next(NEW_PROMPTS), **fields}))
    return connection


def ask(port, **fields):
    response = send(port, **fields).getresponse()
    return response.status, json.load(response)


def replicas():
    with ExitStack() as stack, ThreadPoolExecutor(4) as clients:
        ports = {
            plan: stack.enter_context(serving(f"--plan={plan}", "--max-batch=1"))[1] for plan in ("single", "dp=2")
        }
        samples = {plan: [] for plan in ports}
        for index in range(7):
            for plan in sorted(ports, reverse=index % 2):
                start = time.perf_counter()
                assert set(clients.map(lambda _, port=ports[plan]: ask(port, steps=8)[0], range(8))) == {200}
                samples[plan].append(Sample(time.perf_counter() - start, None))
    print(f"Two replicas serve {ratio(samples['single'], samples['dp=2'])} as many requests as one")


def batching():
    """Eight clients, each of which asks again as soon as it has its picture, and then one client alone.

    The server has all the cores and the model's own steps, as by default.
    """

    def client(port, requests):
        assert {ask(port)[0] for _ in range(requests)} == {200}

    def timed(port, clients, requests):
        start = time.perf_counter()
        list(threads.map(client, [port] * clients, [requests] * clients))
        return Sample(time.perf_counter() - start, None)

    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as threads:
        ports = {most: stack.enter_context(serving(f"--max-batch={most}", threads=cores()))[1] for most in (1, 8)}
        timed(ports[1], 1, 1)
        timed(ports[8], CLIENTS, 2)  # in which it finds the sizes that pay
        many, lone = {most: [] for most in ports}, {most: [] for most in ports}
        for samples, clients, requests, rounds in ((many, CLIENTS, 2, 3), (lone, 1, 1, 11)):
            for index in range(rounds):
                for most in sorted(ports, reverse=index % 2):
                    samples[most].append(timed(ports[most], clients, requests))
    print(f"With batching, {CLIENTS} clients get {ratio(many[1], many[8])} the pictures a second")
    print(f"A lone request of {median_seconds(lone[1]):.3f} s takes {ratio(lone[8], lone[1])} as long")


def capacity():
    """`estimate --rate`'s p95 against `loadtest`'s. A load is the rate times a lone request's time, a replica."""

    def command(*arguments):
        with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as errors:
            status = run_command([*arguments, "--json"])
        return json.loads(printed.getvalue()) if status == 0 else sys.exit(printed.getvalue() + errors.getvalue())

    def estimate(*options):
        call = f"--hardware={OPTIONS.hardware}", "--plan=single", "--threads=1", f"--steps={STEPS}"
        return command("estimate", *call, *options)["plans"][0]

    def lone_seconds(port):
        start = time.perf_counter()
        ask(port, steps=STEPS, response_format="b64_json")
        return time.perf_counter() - start

    most, plan = OPTIONS.max_batch, estimate("--rate=1", "--p95=1h", f"--max-batch={OPTIONS.max_batch}")
    gain = plan["batching_gain"]
    lengths = np.linspace(1, most / gain, most) if gain else np.ones(1)
    print(f"Predicted: {plan['seconds']:.3f} s for a lone request, and a gain from batching of {gain or 1:.2f}x")
    print(
        "replicas, load, requests, lone s, p95: loadtest's, predicted, with --measured, and that on the same arrivals"
    )
    for replicas in (1, 2):
        with serving(f"--plan=dp={replicas}", f"--max-batch={most}") as (_, port):
            for load in (0.5, 0.8):
                seconds = statistics.median(lone_seconds(port) for _ in range(11))
                rate, duration = round(load * replicas / seconds, 3), OPTIONS.seconds
                test = command(
                    "loadtest", f"127.0.0.1:{port}", f"--rate={rate}", f"--duration={duration}", f"--steps={STEPS}"
                )
                p95s = [
                    test["p95_seconds"],
                    *(predict_p95((lengths * own).tolist(), rate, replicas) for own in (plan["seconds"], seconds)),
                    np.percentile(simulate(arrival_times(rate, duration, 0), lengths * seconds, replicas), 95),
                ]
                figures = " ".join(f"{p95:.3f} ({p95 / p95s[0] - 1:+.0%})" for p95 in p95s[1:])
                print(f"{replicas} {load:.0%} {test['completed']} {seconds:.3f} {p95s[0]:.3f} {figures}", flush=True)


def soak():
    stock, call = mini()
    photo = Image.radial_gradient("L").convert("RGB").resize((32, 32))
    photo.save(png := io.BytesIO(), "png")
    editor = diffusers.FluxImg2ImgPipeline(**stock.components)
    editor.set_progress_bar_config(disable=True)
    editor.latent_channels = None  # flux-mini has three, so stock would take a picture for its latents

    def stocks(prompt, seed, side, is_edit):
        changes = {"width": side, "height": side, "num_inference_steps": 2, "output_type": "np"}
        changes |= {"image": photo, "strength": 1.0} if is_edit else {}
        output = (editor if is_edit else stock)(prompt, generator=torch.Generator().manual_seed(seed), **call | changes)
        return (output.images[0] * 255).round()

    prompts = PROMPT, "a green square on a white background"
    cases = [
        *itertools.product(prompts, range(5), (32, 48), [False]),
        *itertools.product(prompts, range(2), [32], [True]),
    ]
    expected, resident, lock = {case: stocks(*case) for case in cases}, {}, threading.Lock()
    requests = OPTIONS.requests

    def upload(content):
        return {"route": "edits", "image": "data:image/png;base64," + base64.b64encode(content).decode()}

    mistakes = [
        {"size": "33x33"},
        {"steps": -1},
        {"lora": "x"},
        {"n": 99},
        upload(b"text"),
        upload(png.getvalue()[:99]),
    ]
    large = upload(png.getvalue() + bytes(4 << 20))

    def one(number):
        draw = random.Random(number)
        case, kind = draw.choice(cases), draw.random()
        with lock:
            if number in (requests // 5, requests // 3):
                server.children()[number == requests // 3].kill()
            if number in (requests // 6, requests // 2, requests - 1):
                resident[number] = [process.memory_info().rss >> 20 for process in (server, *server.children())]
        prompt, seed, side, is_edit = case
        fields = {"prompt": prompt, "seed": seed, "size": f"{side}x{side}", "steps": 2}
        if kind < 0.1:
            connection = send(port, **fields | draw.choice([{}, {"steps": 100}, large]))
            time.sleep(draw.random() / 4)
            connection.close()
            return "left early"
        if kind < 0.2:
            status, body = ask(port, **fields | draw.choice(mistakes))
            return "refused, as it should be" if status == 400 and body["error"]["message"] else f"WRONG: {status}"
        status, body = ask(port, **fields, **upload(png.getvalue()) | {"strength": 1} if is_edit else {})
        if status != 200:
            return f"{status}: {body['error']['message']}"
        picture = np.asarray(Image.open(io.BytesIO(base64.b64decode(body["data"][0]["b64_json"]))), float)
        return "the right picture" if abs(picture - expected[case]).max() <= 1 else "WRONG picture"

    with serving(f"--plan={PLAN}") as (server, port), ThreadPoolExecutor(CLIENTS) as clients:
        outcomes = Counter(clients.map(one, range(requests)))  # a request that hangs raises a timeout
        (connection := http.client.HTTPConnection("127.0.0.1", port)).request("GET", "/metrics")
        metrics = connection.getresponse().read().decode()
    for outcome, count in outcomes.most_common():
        print(f"{count:4} {outcome}")
    print(*re.findall(r"(?m)^diffpace_(?:restarts|batch_requests_sum|batch_requests_count) .*", metrics), sep="\n")
    print(f"MiB of the server and its ranks, by request: {resident}")


def main():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if sys.argv[1:] == ["rank"]:
        return under_torchrun()
    parts = {part.__name__: part for part in (overhead, replicas, batching, capacity, soak)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--hardware", help="capacity: this machine's file. Without it, that part is left out")
    parser.add_argument("--seconds", type=float, default=300, help="capacity: of each load test")
    parser.add_argument("--max-batch", type=int, default=8, help="capacity: the server's")
    parser.add_argument("--requests", type=int, default=2000, help="soak")
    parser.parse_args(namespace=OPTIONS)
    for name in OPTIONS.parts or [name for name in parts if name != "capacity" or OPTIONS.hardware]:
        parts[name]()
    return None


if __name__ == "__main__":
    main()
