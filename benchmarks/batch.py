"""`batch` on flux-mini: its speed against a loop over stock, a run that is killed, and the start on a million rows.

python benchmarks/batch.py [speed] [kills] [million] [--rows 2000]
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from ratios import Sample, ratio
from serving import mini

STEPS, KILLS = 4, 3
COLOURS = "red", "green", "blue", "yellow", "white"
PROMPTS = [
    f"a {colour} {shape} on a {background} background"
    for colour, background in itertools.permutations(COLOURS, 2)
    for shape in ("circle", "square", "triangle")
]
OPTIONS = argparse.Namespace()


def write_rows(folder, count):
    """No two prompts are the same, so the encoders' cache gains nothing."""
    rows = [(f"row{number}", f"{PROMPTS[number % len(PROMPTS)]} {number}", 7 * number) for number in range(count)]
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "prompt", "seed"), *rows])
    return rows


def start_batch(folder, out="out"):
    options = "--prompts=rows.csv", f"--out={out}", f"--steps={STEPS}", "--plan=auto", "--devices=2", "--json"
    command = [sys.executable, "-m", "diffpace", "batch", *options]
    return psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def stock_pictures(rows):
    pipe, call = mini()
    for name, prompt, seed in rows:
        changes = {"num_inference_steps": STEPS, "output_type": "pil"}
        yield name, pipe(prompt, generator=torch.Generator().manual_seed(seed), **call | changes).images[0]


def speed(folder):
    """Neither side's start is counted."""
    rows, stock, ours = write_rows(folder, 300), [], []
    torch.set_num_threads(1)
    for index in range(3):
        pictures = stock_pictures(rows[:61])
        next(pictures)
        start = time.perf_counter()
        for name, picture in pictures:
            picture.save(folder / f"{name}.png")
        stock.append(Sample((time.perf_counter() - start) / 60, None))
        summary = json.loads(start_batch(folder, f"out{index}").communicate()[0])
        ours.append(Sample(1 / summary["rows_per_second"], None))
    print(f"Under {summary['plan']} batch makes {summary['rows_per_second']:.1f} rows a second:", end=" ")
    print(f"{ratio(stock, ours)} a loop over stock on one core", flush=True)


def lines_in(folder):
    file = folder / "out" / "metadata.jsonl"
    return file.read_bytes().splitlines() if file.exists() else []


def kills(folder):
    rows, made_before, memory = write_rows(folder, OPTIONS.rows), {}, {}
    for kill in range(1, KILLS + 1):
        process = start_batch(folder)
        while len(lines_in(folder)) < kill * len(rows) // 10:
            time.sleep(0.05)
        for victim in (*process.children(recursive=True), process):
            victim.kill()
        process.wait()
        names = [json.loads(line)["file_name"] for line in lines_in(folder) if line.endswith(b"}")]
        made_before = {name: (folder / "out" / name).stat().st_mtime_ns for name in names} | made_before
    process = start_batch(folder)
    while process.poll() is None:
        with suppress(psutil.Error):
            held = sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))
            memory[len(lines_in(folder)) * 10 // len(rows)] = held >> 20
        time.sleep(2)
    redone = sum((folder / "out" / name).stat().st_mtime_ns != date for name, date in made_before.items())
    files, ids = len(list(folder.glob("out/*.png"))), {json.loads(line)["id"] for line in lines_in(folder)}
    print(f"After {KILLS} kills: {files} files, {len(lines_in(folder))} lines, {len(ids)} ids, {redone} redone.")
    print(f"MiB of all processes, by the tenths of the rows that were done: {memory}", flush=True)
    torch.set_num_threads(psutil.cpu_count())
    worst = max(
        abs(np.asarray(Image.open(folder / "out" / f"{name}.png"), int) - np.asarray(picture)).max()
        for name, picture in stock_pictures(rows)
    )
    print(f"No pixel of any picture is further than {worst} of 255 from stock's.")


def million(folder):
    write_rows(folder, 1_000_000)
    start, process = time.perf_counter(), start_batch(folder)
    while not lines_in(folder) and process.poll() is None:
        time.sleep(0.1)
    print(f"The first of a million rows is written after {time.perf_counter() - start:.0f} s,", end=" ")
    print(f"and the command holds {process.memory_info().rss >> 20} MiB.")
    process.terminate()
    process.wait()


def main():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    parts = {part.__name__: part for part in (speed, kills, million)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--rows", type=int, default=2000, help="of the run that is killed")
    for name in parser.parse_args(namespace=OPTIONS).parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
