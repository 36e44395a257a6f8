"""The Muon optimizer (Jordan et al., 2024) in fp32. torch's own works in bf16, which is very slow on many CPUs."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], momentum: float = 0.95) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": alike} for alike in by_shape.values()], {"lr": 0.0, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            gradients = torch.stack([matrix.grad for matrix in group["params"]])
            average = group.setdefault("average", torch.zeros_like(gradients)).lerp_(gradients, 1 - group["momentum"])
            updates = _orthogonal(gradients.lerp(average, group["momentum"]))
            rate = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5  # as large a step as AdamW's at the same rate
            for matrix, update in zip(group["params"], updates, strict=True):
                matrix.sub_(update, alpha=rate)


def _orthogonal(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations bring every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
