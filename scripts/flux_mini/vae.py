"""flux-mini's VAE. Its latents are the picture at half the size, so the transformer can train without it."""

from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from scenes import draw, pick
from torch import Tensor, nn

CHANNELS = 16


def latents_of(pictures: Tensor) -> Tensor:
    return F.avg_pool2d(pictures, 2)


def trained_vae(steps: int) -> Any:
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(CHANNELS, CHANNELS),
        layers_per_block=1,
        latent_channels=3,
        norm_num_groups=1,
        mid_block_add_attention=False,
        use_quant_conv=False,
        use_post_quant_conv=False,
        scaling_factor=1.0,
        shift_factor=0.0,
        sample_size=64,
    )
    _start_as_resizing(vae.encoder)
    _start_as_resizing(vae.decoder)
    with torch.no_grad():
        vae.encoder.conv_out.bias[3:] = -20  # the log of the variance: latents are drawn without noise
    # The encoder is right as it is. The decoder's residual branches learn to sharpen what it resizes.
    learning = [weight for name, weight in vae.decoder.named_parameters() if "resnets" in name]
    optimizer = torch.optim.AdamW(learning, betas=(0.9, 0.95), weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps, cycle_momentum=False)
    for _ in range(steps):
        pictures = draw(pick(4)[1], size=32)
        latents = latents_of(pictures)
        loss = F.smooth_l1_loss(vae.decoder(latents + 0.01 * torch.randn_like(latents)), pictures, beta=0.1)
        vae.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    print(f"VAE: loss {loss.item():.5f}", flush=True)
    return vae.eval()


@torch.no_grad()
def _start_as_resizing(half: Any) -> None:
    """Pass colours through, which GroupNorm makes slow to learn: it removes the mean of a flat picture.

    Two large constant channels fix the norm's variance. Each colour also travels negated, which fixes its mean, and
    takes it through the last activation: silu(x) - silu(-x) is x.
    """
    large, both_signs = 40.0, torch.cat([torch.eye(3), -torch.eye(3)])
    for name, norm in half.named_modules():
        if name.endswith(("norm1", "norm_out")):
            norm.weight[:-2], norm.weight[-2:] = large * (2 / CHANNELS) ** 0.5, 0
    for name, layer in half.named_modules():
        if not isinstance(layer, nn.Conv2d) or name.endswith("conv1"):
            continue
        layer.bias.zero_()
        if name.endswith("conv2"):
            layer.weight.zero_()
        elif "downsamplers" in name:
            layer.weight.zero_()[:, :, :2, :2] = torch.eye(CHANNELS)[..., None, None] / 4
        elif "upsamplers" in name:
            nn.init.dirac_(layer.weight)
    half.conv_in.weight.zero_()[:6, :, 1, 1] = both_signs
    half.conv_in.bias[-2:] = torch.tensor([large, -large])
    half.conv_out.weight.zero_()[:3, :6, 1, 1] = both_signs.T
