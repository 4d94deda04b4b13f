"""A height field that continues the surface around a hole: planes that meet in sharp edges, or a thin-plate spline."""

from collections.abc import Callable
from itertools import combinations

import numpy as np
from scipy.interpolate import RBFInterpolator

HeightField = Callable[[np.ndarray], np.ndarray]  # maps pixels [N, 2] to heights [N]

_MAX_PLANE_COUNT = 3
_PLANE_CANDIDATE_COUNT = 200
_PLANE_TOLERANCE = 1.5  # pixels
_MIN_INLIER_COSINE = np.cos(np.radians(20))
_MAX_CREASE_COSINE = np.cos(np.radians(40))
_MIN_PLANE_SHARE = 0.08  # of the points
_MIN_PLANAR_SHARE = 0.65  # of the points, which the planes must explain together
_MIN_CREASE_GAIN = 0.08  # of the points, which a further plane must add
MIN_NORMAL_HEIGHT = 0.25  # a surface whose unit normal has less height is too steep for a height field
_MAX_SPLINE_POINTS = 350
_SMOOTHING = 60.0
_ROBUST_ITERATIONS = 4
_MIN_RESIDUAL_SCALE = 1.0  # pixels


def _evaluate_planes(planes: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return the heights [N, P] of `planes` [P, 3], each a gradient and an intercept, at `pixels` [N, 2]."""
    return pixels @ planes[:, :2].T + planes[:, 2]


def _detect_planes(points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the dominant planes [P, 3] of `points` [N, 3], by consensus on position and on `normals` [N, 3]."""
    planes: list[np.ndarray] = []
    is_free = np.ones(len(points), bool)
    is_candidate = normals[:, 2] > MIN_NORMAL_HEIGHT
    while len(planes) < _MAX_PLANE_COUNT and is_candidate.any():
        ids = np.flatnonzero(is_candidate)
        ids = ids[:: max(1, len(ids) // _PLANE_CANDIDATE_COUNT)]
        distances = np.abs(points @ normals[ids].T - (points[ids] * normals[ids]).sum(1))  # [N, C]
        inliers = is_free[:, None] & (distances < _PLANE_TOLERANCE) & (normals @ normals[ids].T > _MIN_INLIER_COSINE)
        is_inlier = inliers[:, inliers.sum(0).argmax()]
        if is_inlier.mean() < _MIN_PLANE_SHARE:
            break
        design = np.column_stack([points[is_inlier, :2], np.ones(is_inlier.sum())])
        planes.append(np.linalg.lstsq(design, points[is_inlier, 2], rcond=None)[0])
        is_free &= ~is_inlier
        is_candidate &= normals @ normals[is_inlier].mean(0) < _MAX_CREASE_COSINE
    return np.reshape(planes, (-1, 3))


def _fit_envelope(points: np.ndarray, normals: np.ndarray) -> tuple[HeightField, np.ndarray] | None:
    """Return the convex or concave envelope of planes that explains `points` [N, 3], and its inliers [N], if any."""
    detected_planes = _detect_planes(points, normals)
    best_score = _MIN_PLANAR_SHARE
    best = None
    for count in range(1, len(detected_planes) + 1):
        for subset in combinations(detected_planes, count):
            planes = np.array(subset)
            heights = _evaluate_planes(planes, points[:, :2])
            tolerances = _PLANE_TOLERANCE * np.sqrt(1 + (planes[:, :2] ** 2).sum(1))
            for sign in (1, -1):
                plane_ids = (sign * heights).argmax(1)
                is_inlier = np.abs(heights[np.arange(len(points)), plane_ids] - points[:, 2]) < tolerances[plane_ids]
                score = is_inlier.mean() - _MIN_CREASE_GAIN * (count - 1)
                if score > best_score:
                    best_score = score
                    best = planes, sign, is_inlier
    if best is None:
        return None
    planes, sign, is_inlier = best
    return lambda pixels: sign * (sign * _evaluate_planes(planes, pixels)).max(1), is_inlier


def _fit_spline(points: np.ndarray, smoothing: float) -> HeightField:
    """Fit a thin-plate spline to `points` [N, 3], with iterative reweighting against outliers."""
    points = points[np.random.default_rng(0).permutation(len(points))[:_MAX_SPLINE_POINTS]]
    residuals = points[:, 2] - np.median(points[:, 2])
    for _ in range(_ROBUST_ITERATIONS):
        scale = max(_MIN_RESIDUAL_SCALE, 3 * np.median(np.abs(residuals)))
        spline = RBFInterpolator(points[:, :2], points[:, 2], smoothing=smoothing * (1 + (residuals / scale) ** 2) ** 2)
        residuals = points[:, 2] - spline(points[:, :2])
    return spline


def fit_height_field(points: np.ndarray, normals: np.ndarray, is_on_rim: np.ndarray) -> HeightField | None:
    """Fit the surfels `points` [N, 3] around a hole. The result is None if they span no area in the chart."""
    # The wall of a severed protrusion is parallel to the height axis, so only its rim constrains the cap.
    is_used = is_on_rim | (normals[:, 2] > MIN_NORMAL_HEIGHT)
    points = points[is_used]
    if len(points) < 3 or np.linalg.eigvalsh(np.cov(points[:, :2].T))[0] < 1:
        return None
    envelope = _fit_envelope(points, normals[is_used])
    if envelope is None:
        return _fit_spline(points, _SMOOTHING)
    get_base_heights, is_inlier = envelope
    inliers = points[is_inlier]
    residuals = np.column_stack([inliers[:, :2], inliers[:, 2] - get_base_heights(inliers[:, :2])])
    get_residuals = _fit_spline(residuals, 100 * _SMOOTHING)
    return lambda pixels: get_base_heights(pixels) + get_residuals(pixels)
