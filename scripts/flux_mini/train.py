"""Train flux-mini from nothing, in about an hour on two cores.

    python scripts/flux_mini/train.py FOLDER

Every draw is seeded, but another processor rounds differently and so ends with other weights.
"""

import argparse
import json
import tempfile
from pathlib import Path

import diffusers
import text
import torch
import torch.distributed as dist
from scenes import PROMPTS, SAMPLE_PROMPTS, SIZE
from transformer import SHIFT, Phase, new_transformer, train
from vae import trained_vae

RANKS = 2
"""Two single-threaded processes are far steadier than two threads."""

CALL = {"height": SIZE, "width": SIZE, "max_sequence_length": 16}
PHASES = (
    Phase(size=SIZE // 2, batch=12, steps=3600, rate=3e-3, last_rate=1.5e-3),
    Phase(size=SIZE, batch=4, steps=5200, rate=1.2e-3, last_rate=0),
)
CLIP_STEPS = 1000
VAE_STEPS = 4000


def work(rank: int, meeting: str, folder: Path, fraction: float) -> None:
    def steps(count: int) -> int:
        return max(round(count * fraction), 4)

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    torch.manual_seed(0)  # so every rank makes the same models
    clip_tokenizer, t5_tokenizer = text.clip_tokenizer(), text.t5_tokenizer()
    pipeline = diffusers.FluxPipeline(
        transformer=new_transformer(),
        text_encoder=text.trained_clip(clip_tokenizer, steps(CLIP_STEPS)),
        tokenizer=clip_tokenizer,
        text_encoder_2=text.random_t5(t5_tokenizer),
        tokenizer_2=t5_tokenizer,
        vae=None,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=SHIFT),
    )
    with torch.no_grad():
        tokens, pooled, _ = pipeline.encode_prompt([*PROMPTS, ""], max_sequence_length=CALL["max_sequence_length"])

    torch.manual_seed(1 + rank)
    for phase in PHASES:
        train(pipeline.transformer, phase._replace(steps=steps(phase.steps)), tokens, pooled)
    dist.destroy_process_group()
    if rank == 0:
        torch.manual_seed(0)
        pipeline.register_modules(vae=trained_vae(steps(VAE_STEPS)))
        pipeline.transformer.half()  # half the bytes; `from_pretrained` gives fp32 again
        pipeline.save_pretrained(folder)
        (folder / "diffpace.json").write_text(json.dumps({"call": CALL, "prompts": SAMPLE_PROMPTS}, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fraction", type=float, default=1.0, help="take this share of the steps, to try the script")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        meeting = Path(scratch, "meeting").as_uri()
        torch.multiprocessing.spawn(work, (meeting, options.folder, options.fraction), nprocs=RANKS)


if __name__ == "__main__":
    main()
