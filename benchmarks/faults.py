"""How long a fault on one rank keeps a bench going: from the fault until the command has ended, report and all.

python benchmarks/faults.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FAULTS = {
    "raises": "1 / 0",
    "is killed": "os.kill(os.getpid(), signal.SIGKILL)",
    "runs out of memory": "torch.empty(2**60, dtype=torch.uint8)",
}
MODEL = """
import os, signal
from pathlib import Path
import diffpace, diffusers, torch

def fail(*_):
    if os.environ["RANK"] == "1":
        Path("fault").touch()
        {}

def build():
    pipe = diffusers.FluxPipeline.from_pretrained(Path(diffpace.__file__).with_name("flux-mini"))
    pipe.transformer.transformer_blocks[1].register_forward_pre_hook(fail)
    return pipe
"""


def main():
    options = ["--plan=ulysses=2", "--size=64", "--arg=max_sequence_length=16", "--no-baseline", "--json"]
    for name, fault in FAULTS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.py").write_text(MODEL.format(fault))
            command = [sys.executable, "-m", "diffpace", "bench", "model.py:build", *options]
            printed = subprocess.run(command, cwd=folder, capture_output=True, check=False).stdout
            seconds = time.time() - Path(folder, "fault").stat().st_mtime
        print(f"| A rank {name} | {seconds:.1f} s | {json.loads(printed)['cases'][0]['error'][:60]} |", flush=True)


if __name__ == "__main__":
    main()
