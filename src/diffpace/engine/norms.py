"""A group norm in two halves, so that ranks can pool their statistics in between."""

import torch
from torch import Tensor, nn


def group_moments(norm: nn.GroupNorm, maps: Tensor) -> Tensor:
    """[variance or mean, batch, group], in fp32."""
    groups = maps.unflatten(1, (norm.num_groups, -1)).float()
    return torch.stack(torch.var_mean(groups, dim=tuple(range(2, groups.ndim)), correction=0))


def normalised(norm: nn.GroupNorm, maps: Tensor, variance: Tensor, mean: Tensor) -> Tensor:
    scale = torch.rsqrt(variance + norm.eps)[..., None] * norm.weight.view(norm.num_groups, -1)
    shift = norm.bias.view(norm.num_groups, -1) - mean[..., None] * scale
    scale, shift = (each.view(len(maps), -1, *[1] * (maps.ndim - 2)) for each in (scale, shift))
    if torch.compiler.is_compiling():
        return torch.addcmul(shift, maps, scale).to(maps.dtype)
    return torch.addcmul(shift, maps, scale, out=maps.new_empty(maps.shape))


def weighted_mean(values: Tensor, weights: list[int]) -> Tensor:
    """With the weights as plain numbers, since copying them to a GPU would make the host wait."""
    if min(weights) == max(weights):
        return values.mean(0)
    return torch.stack([value * weight for value, weight in zip(values, weights, strict=True)]).sum(0) / sum(weights)
