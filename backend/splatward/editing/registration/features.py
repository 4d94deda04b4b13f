"""Edge orientation features, which a change of color, contrast or polarity leaves almost unchanged.

See Fitch et al., "Orientation Correlation" (2002), and Di Zenzo, "A note on the gradient of a multi-image" (1986).
"""

import cv2
import numpy as np

_SMOOTHING_SIGMA = 0.8  # pixels
_SOBEL_SCALE = 1 / 8  # gives a change per pixel
_NOISE_GRADIENT = 0.012  # per pixel: a weaker gradient gives a feature that is shorter than 0.5
_MEAN_SIGMA = 4  # pixels


def _sum_channels(image: np.ndarray) -> np.ndarray:
    return cv2.transform(image, np.ones((1, image.shape[2]), np.float32))


def compute_orientation_features(image: np.ndarray) -> np.ndarray:
    """Return the cosine and sine [H, W, 2] of twice the gradient's angle in `image` [H, W, 4], less their local mean.

    Doubling the angle makes an edge equal to its inverse. Without the local mean, two unrelated images do not correlate
    just because both have mostly vertical edges.
    """
    smoothed = cv2.GaussianBlur(image, (0, 0), _SMOOTHING_SIGMA)
    dx = cv2.Sobel(smoothed, cv2.CV_32F, 1, 0, scale=_SOBEL_SCALE)
    dy = cv2.Sobel(smoothed, cv2.CV_32F, 0, 1, scale=_SOBEL_SCALE)
    xx, yy, xy = _sum_channels(dx * dx), _sum_channels(dy * dy), _sum_channels(dx * dy)
    energy = xx + yy + _NOISE_GRADIENT**2
    features = cv2.merge([(xx - yy) / energy, 2 * xy / energy])
    return features - cv2.GaussianBlur(features, (0, 0), _MEAN_SIGMA)
