"""How far an output is from the baseline's. Both are floats from 0 to 1, before any rounding to 8 bits."""

import math
from collections.abc import Iterator

import numpy as np
from skimage import metrics  # which loads a function, and SciPy with it, only when it is first used

from diffpace.results.schema import Quality, Worst

MAX_PSNR = 100.0
EXACT_IN_FP32 = 1e-4

_SSIM_WINDOW = 7


def compare(output: np.ndarray, baseline: np.ndarray) -> Quality:
    """Measure an output against the baseline's. Both are [batch, height, width, channels], or with frames second."""
    errors, power = _mean_squares(output, baseline)
    image, *frame = map(int, np.unravel_index(errors.argmax(), errors.shape))
    return Quality(
        relative_error=math.sqrt(errors.mean() / power),
        psnr=_psnr(errors.mean()),
        ssim=_ssim(output, baseline),
        worst=Worst(
            image=image,
            frame=frame[0] if frame else None,
            relative_error=math.sqrt(errors.max() / power),
            psnr=_psnr(errors.max()),
        ),
    )


def relative_errors(output: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """The error of each image or frame, relative to the whole baseline so that a dark frame does not stand out."""
    errors, power = _mean_squares(output, baseline)
    return np.sqrt(errors / power)


def _mean_squares(output: np.ndarray, baseline: np.ndarray) -> tuple[np.ndarray, float]:
    """The mean square of each image's or frame's error, and that of the whole baseline."""
    errors, powers = [], []
    for ours, stock in _pairs(output, baseline):
        errors.append(np.square(ours - stock).mean())
        powers.append(np.square(stock).mean())
    return np.reshape(errors, baseline.shape[:-3]), max(float(np.mean(powers)), 1e-30)


def _psnr(mean_squared_error: float) -> float:
    return min(MAX_PSNR, -10 * math.log10(mean_squared_error)) if mean_squared_error else MAX_PSNR


def _ssim(output: np.ndarray, baseline: np.ndarray) -> float | None:
    if min(baseline.shape[-3:-1]) < _SSIM_WINDOW:
        return None
    by_image = [
        metrics.structural_similarity(*pair, data_range=1.0, channel_axis=-1) for pair in _pairs(output, baseline)
    ]
    return float(np.mean(by_image))


def _pairs(output: np.ndarray, baseline: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the outputs an image or a frame at a time, since a video is large."""
    for index in np.ndindex(baseline.shape[:-3]):
        yield output[index].astype(np.float64), baseline[index].astype(np.float64)
