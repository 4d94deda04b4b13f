"""Sub-pixel displacements between two almost aligned feature images, by template matching."""

from typing import NamedTuple

import cv2
import numpy as np

_PATCH_RADIUS = 10  # pixels
_MAX_PATCH_COUNT = 500
_MIN_STRIDE = 4  # pixels
_MIN_FEATURE_ENERGY = 0.01  # the mean squared feature of a patch that has an edge
_MIN_CORRELATION = 0.25
_MAX_CORRELATION = 0.95  # limits the weight of a patch
_MIN_CURVATURE = 0.02  # of the correlation, per squared pixel: along a straight edge the peak has no position


class PatchMatches(NamedTuple):
    """The position of each patch of the reference in the other image. Coordinates are in pixels."""

    centers: np.ndarray  # [N, 2]
    displacements: np.ndarray  # [N, 2]
    precisions: np.ndarray  # [N, 2, 2] relative inverse covariances: an edge constrains only its normal


def _sample_patch_centers(reference: np.ndarray, valid_mask: np.ndarray, margin: int) -> np.ndarray:
    """Return the column and row [N, 2] of evenly spaced patches that have edges, at least `margin` from the border."""
    energy = cv2.blur(np.einsum("hwc,hwc->hw", reference, reference), (_PATCH_RADIUS, _PATCH_RADIUS))
    mask = ((energy > _MIN_FEATURE_ENERGY) & valid_mask)[margin:-margin, margin:-margin]
    stride = max(_MIN_STRIDE, int(np.ceil(np.sqrt(mask.sum() / _MAX_PATCH_COUNT))))
    return np.argwhere(mask[::stride, ::stride])[:, ::-1] * stride + margin


def _crop(image: np.ndarray, center: np.ndarray, radius: int) -> np.ndarray:
    x, y = center
    return image[y - radius : y + radius + 1, x - radius : x + radius + 1]


def _fit_peaks(peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset [N, 2] and the curvature [N, 2, 2] of a quadratic through each 3×3 peak in `peaks`."""
    gradients = np.stack([peaks[:, 1, 2] - peaks[:, 1, 0], peaks[:, 2, 1] - peaks[:, 0, 1]], axis=1) / 2
    xx = 2 * peaks[:, 1, 1] - peaks[:, 1, 0] - peaks[:, 1, 2]
    yy = 2 * peaks[:, 1, 1] - peaks[:, 0, 1] - peaks[:, 2, 1]
    xy = (peaks[:, 0, 2] + peaks[:, 2, 0] - peaks[:, 0, 0] - peaks[:, 2, 2]) / 4
    values, axes = np.linalg.eigh(np.stack([xx, xy, xy, yy], axis=1).reshape(-1, 2, 2))
    axis_offsets = np.einsum("nij,ni->nj", axes, gradients) / np.maximum(values, _MIN_CURVATURE)
    offsets = np.einsum("nij,nj->ni", axes, axis_offsets.clip(-1, 1))
    return offsets, np.einsum("nij,nj,nkj->nik", axes, np.maximum(values - _MIN_CURVATURE, 0), axes)


def match_patches(reference: np.ndarray, features: np.ndarray, valid_mask: np.ndarray, radius: int) -> PatchMatches:
    """Find patches of `reference` [H, W, 2] in `features` [H, W, 2], within `radius` pixels of their own position.

    Only patches that are centered in `valid_mask` [H, W] are used.
    """
    centers = []
    displacements = []
    peaks = []
    for center in _sample_patch_centers(reference, valid_mask, _PATCH_RADIUS + radius):
        window = _crop(features, center, _PATCH_RADIUS + radius)
        correlations = cv2.matchTemplate(window, _crop(reference, center, _PATCH_RADIUS), cv2.TM_CCORR_NORMED)
        _, correlation, _, location = cv2.minMaxLoc(correlations[1:-1, 1:-1])
        peak = np.add(location, 1)
        neighborhood = _crop(correlations, peak, 1)
        if correlation > _MIN_CORRELATION:
            centers.append(center + 0.5)
            displacements.append(peak - radius)
            peaks.append(neighborhood)
    peak_array = np.reshape(peaks, (-1, 3, 3))
    offsets, curvatures = _fit_peaks(peak_array)
    peak_values = np.minimum(peak_array[:, 1, 1], _MAX_CORRELATION)
    weights = peak_values**2 / (1 - peak_values**2)  # the signal-to-noise ratio
    return PatchMatches(
        np.reshape(centers, (-1, 2)), np.reshape(displacements, (-1, 2)) + offsets, curvatures * weights[:, None, None]
    )
