"""Error metrics that both editing and evaluation use."""

import math

from torch import Tensor

_MIN_MEAN_SQUARED_ERROR = 1e-10  # caps the PSNR at 100 dB, because JSON has no infinity


def compute_psnr(squared_error: Tensor) -> float:
    """Return the PSNR in dB, at most 100, given the squared errors of values whose range is [0, 1]."""
    return -10 * math.log10(max(float(squared_error.mean()), _MIN_MEAN_SQUARED_ERROR))
