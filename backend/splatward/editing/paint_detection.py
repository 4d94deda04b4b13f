"""Separation of the user's paint from the changes that saving, resizing and compression make to an image."""

import cv2
import numpy as np

from .background import compute_max_norm

_LEVEL = 1 / 255  # one step of an 8-bit channel
_MAX_ROUNDING_ERROR = 2.5 * _LEVEL
_CONTRAST_WINDOW = 9  # pixels
_CONTRAST_OFFSET = 16 * _LEVEL  # gives flat regions a nonzero noise threshold
_MIN_DETAIL_CONTRAST = 20 * _LEVEL  # including the offset
_MAX_NEAR_MISS_RATIO = 0.25  # in a lossless image: nearly unchanged over exactly unchanged pixels of detail
_MIN_UNCHANGED_FRACTION = 0.1  # in a lossless image: of the asset's pixels

_LOWPASS_SIGMA = 2.5  # pixels
# The noise level is a fraction of the local contrast. The median noise of JPEG at quality 50 is below the maximum.
_MIN_NOISE_LEVEL = 0.004
_MAX_NOISE_LEVEL = 0.3
# Each threshold is a multiple of the noise level, capped at a fraction of the local contrast.
_PIXEL_NOISE_FACTOR = 12
_MAX_PIXEL_CONTRAST_FRACTION = 0.9
_LOWPASS_NOISE_FACTOR = 3
_MAX_LOWPASS_CONTRAST_FRACTION = 0.25
# These are added to the pixel threshold for the strong test, and to half of it for the weak test.
_STRONG_MARGIN = 12 * _LEVEL
_WEAK_MARGIN = 2 * _LEVEL
_RINGING_WINDOW = 17  # pixels
_MAX_RINGING_FRACTION = 0.2  # of the largest difference in that window
_MIN_STRONG_PIXEL_COUNT = 3  # in a connected component that counts as paint


def _is_lossless(magnitude: np.ndarray, contrast: np.ndarray, asset_mask: np.ndarray) -> bool:
    """Return whether detail is either exactly unchanged or painted over. Noise leaves many nearly unchanged pixels."""
    detail_magnitudes = magnitude[asset_mask & (contrast > _MIN_DETAIL_CONTRAST)]
    unchanged_count, near_miss_count = np.histogram(detail_magnitudes, [0, _LEVEL / 2, _MAX_ROUNDING_ERROR])[0]
    unchanged_fraction = np.mean(magnitude[asset_mask] < _LEVEL / 2)
    return near_miss_count <= _MAX_NEAR_MISS_RATIO * unchanged_count and unchanged_fraction > _MIN_UNCHANGED_FRACTION


def _apply_hysteresis(weak_mask: np.ndarray, strong_mask: np.ndarray) -> np.ndarray:
    """Return the connected components of `weak_mask` that contain enough strong pixels, with small gaps closed."""
    component_count, component_ids = cv2.connectedComponents(weak_mask.view(np.uint8))
    strong_counts = np.bincount(component_ids[strong_mask & weak_mask], minlength=component_count)
    mask = (strong_counts >= _MIN_STRONG_PIXEL_COUNT)[np.asarray(component_ids, int)]
    return (
        cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))) > 0
    )


def detect_paint(image: np.ndarray, unpainted: np.ndarray, asset_mask: np.ndarray, *, is_lossy: bool) -> np.ndarray:
    """Return the mask [H, W] of paint in `image` [H, W, 3], given its `unpainted` version and `asset_mask` [H, W].

    JPEG and resampling noise is high-frequency and grows with the local contrast. Paint is either low-frequency or
    stronger than that noise. The noise level is estimated from the image, because a PNG may once have been a JPEG.
    """
    difference = image - unpainted
    magnitude = compute_max_norm(difference)
    local_range = cv2.morphologyEx(unpainted, cv2.MORPH_GRADIENT, np.ones((_CONTRAST_WINDOW, _CONTRAST_WINDOW)))
    contrast = compute_max_norm(local_range) + _CONTRAST_OFFSET
    if not is_lossy and _is_lossless(magnitude, contrast, asset_mask):
        return magnitude > _MAX_ROUNDING_ERROR

    low_frequency = cv2.GaussianBlur(difference, (0, 0), _LOWPASS_SIGMA)
    lowpass_magnitude = compute_max_norm(low_frequency)
    relative_noise = compute_max_norm(difference - low_frequency) / contrast
    noise_level = min(max(float(np.median(relative_noise[asset_mask])), _MIN_NOISE_LEVEL), _MAX_NOISE_LEVEL)
    pixel_fraction = min(_PIXEL_NOISE_FACTOR * noise_level, _MAX_PIXEL_CONTRAST_FRACTION)
    pixel_threshold = _MAX_ROUNDING_ERROR + pixel_fraction * contrast
    lowpass_fraction = min(_LOWPASS_NOISE_FACTOR * noise_level, _MAX_LOWPASS_CONTRAST_FRACTION)
    lowpass_threshold = 2 * _MAX_ROUNDING_ERROR + lowpass_fraction * contrast

    strong_mask = magnitude > pixel_threshold + _STRONG_MARGIN
    strong_mask |= lowpass_magnitude > lowpass_threshold + 2 * _MAX_ROUNDING_ERROR
    weak_mask = magnitude > pixel_threshold / 2 + _WEAK_MARGIN
    weak_mask |= (lowpass_magnitude > lowpass_threshold) & (magnitude > lowpass_magnitude / 2)
    # A stroke's faint edge passes this test. The JPEG ringing around a strong stroke is much weaker, and does not.
    weak_mask &= magnitude > _MAX_RINGING_FRACTION * cv2.dilate(magnitude, np.ones((_RINGING_WINDOW, _RINGING_WINDOW)))
    return _apply_hysteresis(weak_mask, strong_mask)
