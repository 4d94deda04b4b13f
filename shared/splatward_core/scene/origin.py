"""A local origin for assets at map coordinates, where float32 is too coarse to resolve a Gaussian's position."""

from collections.abc import Iterable

import numpy as np

Origin = tuple[float, float, float]

ZERO_ORIGIN: Origin = (0.0, 0.0, 0.0)
# Log scales are clamped to this range, in which variances neither underflow nor overflow in float32.
MIN_LOG_SCALE = -40
MAX_LOG_SCALE = 15

_SAMPLE_SIZE = 10_000
_MAX_ROUNDING_ERROR = 0.01  # of the median Gaussian's largest scale
_MIN_DISTANCE = 4  # in asset radii: nearer than this, a local origin gains under two bits


def to_origin(coordinates: Iterable[float]) -> Origin:
    """Convert three coordinates to an `Origin`."""
    x, y, z = (float(value) + 0.0 for value in coordinates)  # adding zero turns -0.0 into 0.0
    return x, y, z


def format_origin(origin: Origin) -> str:
    """Format an origin for a message, without an exponent."""
    return "(" + ", ".join(np.format_float_positional(value, trim="-") for value in origin) + ")"


def get_sample_rows(row_count: int) -> slice:
    """Return the rows that `find_origin` reads, so that a caller need not load the others."""
    return slice(None, None, max(row_count // _SAMPLE_SIZE, 1))


def find_origin(positions: np.ndarray, log_scales: np.ndarray, candidates: Iterable[Origin] = (ZERO_ORIGIN,)) -> Origin:
    """Return the first candidate from which float32 resolves `positions` [N, 3], or else a round point among them."""
    rows = get_sample_rows(len(positions))
    positions = positions[rows].astype(float)
    log_sizes = log_scales[rows].max(axis=1)
    is_valid = (np.abs(positions) < np.finfo(np.float32).max).all(axis=1) & ~np.isnan(log_sizes)
    if not is_valid.any():
        return ZERO_ORIGIN
    # Padding rows share one position, and would dominate the medians.
    positions, distinct_rows = np.unique(positions[is_valid], axis=0, return_index=True)
    log_sizes = log_sizes[is_valid][distinct_rows].clip(MIN_LOG_SCALE, MAX_LOG_SCALE)
    gaussian_size = np.exp(np.median(log_sizes))
    center = np.median(positions, axis=0)
    radius = max(np.median(np.linalg.norm(positions - center, axis=1)), gaussian_size)
    max_distance = max(_MAX_ROUNDING_ERROR * gaussian_size / np.finfo(np.float32).eps, _MIN_DISTANCE * radius)
    for candidate in candidates:
        if np.abs(center - candidate).max() <= max_distance:
            return candidate
    decimal_count = -round(np.log10(radius))
    return to_origin(center.round(decimal_count))
