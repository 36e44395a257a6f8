import numpy as np
import pytest

from diffpace.results.quality import compare


@pytest.mark.parametrize("shape", [(2, 16, 12, 3), (1, 3, 16, 12, 3)])
def test_known_values(shape):
    grey = np.full(shape, 0.5)
    same, lighter = compare(grey, grey), compare(grey + 0.01, grey)
    assert (same.relative_error, same.psnr, same.ssim) == (0, 100, 1)
    assert (lighter.relative_error, lighter.psnr) == pytest.approx((0.02, 40))
    assert lighter.ssim == pytest.approx((2 * 0.5 * 0.51 + 1e-4) / (0.5**2 + 0.51**2 + 1e-4))


def test_a_picture_too_small_for_ssim_has_none():
    assert compare(np.ones((1, 4, 4, 3)), np.ones((1, 4, 4, 3))).ssim is None
