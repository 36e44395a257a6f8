"""A case's images and their differences from the baseline's, small enough to embed."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from diffpace.errors import InputError
from diffpace.results.files import inside
from diffpace.results.schema import Case

MOST_IMAGES = 4
FULL_SCALE = 64
"""The difference, of 255, that gets the brightest colour. It is the same everywhere, so that plans can be compared."""

_SIDE = 512
_RAMP = np.array([(0, 0, 0), (90, 20, 110), (220, 70, 50), (255, 200, 40), (255, 255, 230)])


class Picture(NamedTuple):
    image: str
    is_small: bool
    difference: str | None = None
    largest: int = 0


def pictures(case: Case, baseline: Case | None, folder: Path) -> list[Picture | None]:
    """None for a file that is gone."""
    found: list[Picture | None] = []
    for index, name in enumerate(case.outputs[:MOST_IMAGES]):
        if (ours := _open(folder, name)) is None:
            found.append(None)
            continue
        picture = Picture(_embedded(ours), is_small=max(ours.size) < _SIDE // 2)
        theirs = _open(folder, baseline.outputs[index]) if baseline and index < len(baseline.outputs) else None
        if theirs is not None and theirs.size == ours.size:
            apart = np.abs(np.asarray(ours, np.int16) - np.asarray(theirs, np.int16)).max(axis=-1)
            picture = picture._replace(difference=_embedded(_heat(apart)), largest=int(apart.max()))
        found.append(picture)
    return found


def _open(folder: Path, name: str) -> Image.Image | None:
    """Of a video, the middle frame."""
    try:
        with Image.open(inside(folder, name)) as image:
            image.seek(getattr(image, "n_frames", 1) // 2)
            return image.convert("RGB")
    except (OSError, InputError, Image.DecompressionBombError):
        return None


def _heat(apart: np.ndarray) -> Image.Image:
    """The square root makes a difference of a few levels visible."""
    levels = np.sqrt(np.arange(256) / FULL_SCALE).clip(max=1)
    palette = np.column_stack([np.interp(levels, np.linspace(0, 1, len(_RAMP)), channel) for channel in _RAMP.T])
    return Image.fromarray(palette.astype(np.uint8)[apart])


def _embedded(image: Image.Image) -> str:
    image, content = image.copy(), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(content, "WEBP", quality=90, lossless=max(image.size) < _SIDE // 2)
    return "data:image/webp;base64," + base64.b64encode(content.getvalue()).decode()
