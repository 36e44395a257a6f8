"""flux-mini's transformer, and its training by flow matching on the ranks of a process group."""

import time
from typing import Any, NamedTuple

import diffusers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from muon import Muon
from scenes import SIZE, draw, pick
from text import WIDTH
from torch import Tensor, nn
from vae import latents_of

SHIFT = 3.0
WARM_UP_STEPS = 60
WITHOUT_PROMPT = 0.04
"""The share of samples that see the empty prompt, so that guidance with a negative prompt works."""


class Phase(NamedTuple):
    size: int
    batch: int
    """Samples on each rank."""
    steps: int
    rate: float
    last_rate: float


def new_transformer() -> Any:
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=12,
        num_layers=2,
        num_single_layers=10,
        num_attention_heads=4,
        attention_head_dim=24,
        axes_dims_rope=(4, 10, 10),
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
    )
    for name, parameter in transformer.named_parameters():
        if ".linear." in name or name.startswith("proj_out"):  # every block starts as the identity
            nn.init.zeros_(parameter)
    return transformer


def train(transformer: Any, phase: Phase, text: Tensor, pooled: Tensor) -> None:
    """`text` and `pooled` hold the embeddings of every prompt, and last those of the empty one."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in transformer.named_parameters():
        (matrices if parameter.ndim == 2 and "blocks" in name and "norm" not in name else others).append(parameter)
    optimizers = Muon(matrices), torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0, fused=True)
    start, losses = time.monotonic(), []
    for step in range(phase.steps):
        decay = min(1, 1.5 * (1 - step / phase.steps))
        rate = min(1, (step + 1) / WARM_UP_STEPS) * (phase.last_rate + decay * (phase.rate - phase.last_rate))
        loss = _loss(transformer, phase, text, pooled)
        transformer.zero_grad()
        loss.backward()
        _average_gradients([parameter for parameter in matrices + others if parameter.grad is not None])
        for optimizer, share in zip(optimizers, (1, 0.5), strict=True):
            for group in optimizer.param_groups:
                group["lr"] = share * rate
            optimizer.step()
        losses.append(loss.item())
        if (step + 1) % 100 == 0 and dist.get_rank() == 0:
            minutes, recent = (time.monotonic() - start) / 60, sum(losses[-100:]) / 100
            print(f"{phase.size} pixels, step {step + 1}: loss {recent:.5f} after {minutes:.1f} min", flush=True)


def _loss(transformer: Any, phase: Phase, text: Tensor, pooled: Tensor) -> Tensor:
    prompts, scenes = pick(phase.batch)
    prompts[torch.rand(phase.batch) < WITHOUT_PROMPT] = -1
    clean = F.pixel_unshuffle(latents_of(draw(scenes, phase.size)), 2).flatten(2).mT  # FLUX's 2x2 packing
    noise = torch.randn_like(clean)
    # Noise levels as the scheduler spaces them, one from each equal part of the range.
    spread = (torch.arange(phase.batch) + torch.rand(phase.batch)) / phase.batch
    sigma = SHIFT * spread / (1 + (SHIFT - 1) * spread)
    # Smaller pictures keep the positions that their tokens have in a full-size one.
    places = torch.arange(0, SIZE // 4, SIZE // phase.size, dtype=torch.float32)
    velocity = transformer(
        hidden_states=torch.lerp(clean, noise, sigma[:, None, None]),
        encoder_hidden_states=text[prompts],
        pooled_projections=pooled[prompts],
        timestep=sigma,
        img_ids=torch.cartesian_prod(torch.zeros(1), places, places),
        txt_ids=torch.zeros(text.shape[1], 3),
    ).sample
    return F.mse_loss(velocity, noise - clean)


def _average_gradients(parameters: list[Tensor]) -> None:
    gradients = [parameter.grad for parameter in parameters]
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    dist.all_reduce(flat)
    flat /= max(dist.get_world_size(), flat.norm().item() / 0.3)  # the mean, clipped
    for gradient, part in zip(gradients, flat.split([gradient.numel() for gradient in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))
