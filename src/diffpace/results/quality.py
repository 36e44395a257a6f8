"""How far an output is from the baseline's. Both are floats from 0 to 1, before any rounding to 8 bits."""

import math

import numpy as np
from skimage.metrics import structural_similarity

from diffpace.results.schema import Quality

MAX_PSNR = 100.0
EXACT_IN_FP32 = 1e-4
GROSS_IN_16_BITS = 0.3
"""Rounding alone moves details of a picture in 16 bits. Unrelated pictures are 0.5 or more apart."""

_SSIM_WINDOW = 7


def compare(output: np.ndarray, baseline: np.ndarray) -> Quality:
    """Both are [batch, height, width, channels], or [batch, frames, height, width, channels]."""
    squared_error = squared_baseline = 0.0
    similarities = []
    for ours, stock in zip(_pictures(output), _pictures(baseline), strict=True):  # one by one: a video is large
        ours, stock = ours.astype(np.float64), stock.astype(np.float64)
        squared_error += float(np.square(ours - stock).sum())
        squared_baseline += float(np.square(stock).sum())
        if min(stock.shape[:2]) >= _SSIM_WINDOW:
            similarities.append(structural_similarity(ours, stock, data_range=1.0, channel_axis=-1))
    return Quality(
        relative_error=math.sqrt(squared_error / max(squared_baseline, 1e-30)),
        psnr=min(MAX_PSNR, 10 * math.log10(baseline.size / squared_error)) if squared_error else MAX_PSNR,
        ssim=float(np.mean(similarities)) if similarities else None,
    )


def tolerance(dtype: str) -> float:
    """The largest relative error with which a plan still counts as exact."""
    return EXACT_IN_FP32 if dtype == "fp32" else GROSS_IN_16_BITS


def _pictures(output: np.ndarray) -> np.ndarray:
    return output.reshape(-1, *output.shape[-3:])
