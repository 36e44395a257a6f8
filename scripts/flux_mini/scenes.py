"""What flux-mini draws: one flat shape on a flat background, at a place and size that the noise decides."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

COLOURS = {
    "red": (225, 45, 45),
    "green": (40, 165, 70),
    "blue": (40, 85, 220),
    "yellow": (250, 220, 50),
    "orange": (250, 140, 25),
    "purple": (140, 55, 185),
    "white": (245, 245, 245),
    "black": (20, 20, 25),
}
SHAPES = ("circle", "square", "triangle")
WORDINGS = (
    "a {colour} {shape} on a {background} background",
    "a {background} background with a {colour} {shape}",
    "{colour} {shape} on {background}",
)
SIZE = 64


class Scene(NamedTuple):
    colour: str
    shape: str
    background: str

    def prompt(self, wording: str = WORDINGS[0]) -> str:
        return wording.format(**self._asdict()).replace("a orange", "an orange")


SCENES = [Scene(*words) for words in itertools.product(COLOURS, SHAPES, COLOURS) if words[0] != words[2]]
PROMPTS = [scene.prompt(wording) for wording in WORDINGS for scene in SCENES]
"""Prompt i describes scene ``i % len(SCENES)``."""
SAMPLE_PROMPTS = [scene.prompt() for scene in SCENES[3::5]]
"""What `diffpace tune` judges the model by."""


def coverage(shape: str, x: Tensor, y: Tensor, radius: Tensor, size: int) -> Tensor:
    """How much of each pixel a shape covers. Places and radii are fractions of the side, shaped [..., 1, 1]."""
    centres = (torch.arange(size) + 0.5) / size
    across, down = (centres - x).abs(), centres[:, None] - y
    if shape == "circle":
        outside = torch.hypot(across, down) - radius
    elif shape == "square":
        outside = torch.maximum(across, down.abs()) - 0.88 * radius
    else:
        outside = torch.maximum(0.866 * across - 0.5 * down - 0.5 * radius, down - radius)
    return (0.5 - outside * size).clamp(0, 1)


def draw(scenes: list[Scene], size: int = SIZE) -> Tensor:
    """[batch, 3, size, size] in -1 to 1, placed by torch's global generator."""
    pictures = []
    for scene in scenes:
        x, y, radius = torch.rand(3, 1, 1)
        covered = coverage(scene.shape, 0.39 + 0.22 * x, 0.39 + 0.22 * y, 0.22 + 0.1 * radius, size)
        back, front = (torch.tensor(COLOURS[name])[:, None, None] / 127.5 - 1 for name in scene[::-2])
        pictures.append(torch.lerp(back, front, covered))
    return torch.stack(pictures)


def pick(count: int) -> tuple[Tensor, list[Scene]]:
    """Random indices into `PROMPTS`, with their scenes."""
    indices = torch.randint(len(PROMPTS), (count,))
    return indices, [SCENES[index % len(SCENES)] for index in indices]
