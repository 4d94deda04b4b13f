"""Colors that blend in linear light nearly as the Gaussians' own colors blend in sRGB, which they were trained for.

The sRGB curve is convex, so decoding each color would brighten every blend. Its tangent at the color of the blend
commutes with blending, and a Gaussian's neighbors give an estimate of that color.
"""

import numpy as np

from .. import core

_WINDOW_SIZE = 25  # Gaussians in Morton order
_ORDER_COUNT = 3  # each in other axes, so that the jumps of the Morton curve average out
_AREA_EXPONENT = 0.4  # of a neighbor's weight
_LOG_SCALE_RANGE = (-15, 15)
_MIN_OPACITY = 1e-3
_MIN_REFERENCE_COLOR = 0.02
_DERIVATIVE_STEP = 0.01
_MIN_GAIN = 0.5
_EPSILON = 1e-6


def _sum_windows(values: np.ndarray) -> np.ndarray:
    """Return the sum of the _WINDOW_SIZE rows around each row of `values` [N, C]."""
    padded = np.pad(values, ((_WINDOW_SIZE // 2,) * 2, (0, 0)))
    sums = np.zeros_like(values)
    for offset in range(_WINDOW_SIZE):
        sums += padded[offset : offset + len(values)]
    return sums


def _average_neighbors(values: np.ndarray, weights: np.ndarray, orders: list[np.ndarray]) -> np.ndarray:
    """Return the mean of `values` [N, C] under `weights` [N, 1], over each Gaussian's neighbors in all `orders`."""
    means = np.zeros_like(values)
    for order in orders:
        means[order] += _sum_windows((weights * values)[order]) / _sum_windows(weights[order])
    return means / len(orders)


def linearize_colors(splats: core.ActivatedSplats) -> tuple[np.ndarray, np.ndarray]:
    """Return linear base colors [N, 3], and the factors [N, 3] of the SH coefficients."""
    rotations = np.linalg.qr(np.random.default_rng(0).normal(size=(_ORDER_COUNT, 3, 3)))[0]
    orders = [np.argsort(core.compute_morton_codes(splats.positions @ rotation)) for rotation in rotations]
    log_scales = splats.log_scales.clip(*_LOG_SCALE_RANGE)
    log_areas = log_scales.sum(axis=1) - log_scales.min(axis=1)
    weights = (splats.opacities.clip(_MIN_OPACITY) * np.exp(_AREA_EXPONENT * log_areas))[:, None]

    references = _average_neighbors(splats.base_colors.clip(0), weights, orders).clip(_MIN_REFERENCE_COLOR, 1)
    upper, lower = (core.srgb_to_linear(references + step) for step in (_DERIVATIVE_STEP, -_DERIVATIVE_STEP))
    derivatives = (upper - lower) / (2 * _DERIVATIVE_STEP)
    intercepts = core.srgb_to_linear(references) - derivatives * references

    # The tangent is negative for dark colors, and emission can't be. A gain takes back what clamping them adds.
    tangent_colors = intercepts + derivatives * splats.base_colors.clip(0)
    clamped_means = _average_neighbors(tangent_colors.clip(0), weights, orders)
    gains = (_average_neighbors(tangent_colors, weights, orders) / (clamped_means + _EPSILON)).clip(_MIN_GAIN, 1)
    return gains * (intercepts + derivatives * splats.base_colors), gains * derivatives
