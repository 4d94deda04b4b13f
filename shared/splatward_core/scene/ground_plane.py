"""Fitting a scan's ground plane, by RANSAC or to points that the user selected."""

import logging

import numpy as np

from ..errors import SplatwardError
from .base_plane import MAX_TILT_DEGREES, Plane
from .scene_layout import compute_scan_radius

logger = logging.getLogger(__name__)

_SAMPLE_SIZE = 4000
_INLIER_DISTANCE = 0.015  # half the thickness of a surface, as a fraction of the scan's radius
_MARGIN_FACTOR = 3  # a point that is not an inlier, but within this many inlier distances, is in the plane's margin
# These two limit the ratios of the points' singular values.
_MAX_COLLINEAR_RATIO = 1e-6  # the second to the first
_MAX_PLANAR_RATIO = 0.25  # the third to the second

_RANSAC_HYPOTHESIS_COUNT = 400
_RANSAC_REFIT_COUNT = 3
_MIN_RANSAC_SCORE = 0.05
_MIN_GROUND_COSINE = np.cos(np.radians(MAX_TILT_DEGREES))

# Limits on a selection that is used as the ground. Fractions are of the scan's points.
_MAX_CHECKED_POINTS = 200
_NEIGHBOR_COUNT = 8
_SPARSE_QUANTILE = 0.9
_MAX_SPARSITY = 4  # the selection's neighbor distance, relative to the scan's at `_SPARSE_QUANTILE`
_MIN_SURFACE_FRACTION = 0.02
_MAX_FRACTION_BELOW_SURFACE = 0.1
_MIN_BASE_FRACTION = 0.005
_MAX_FRACTION_BELOW_BASE = 0.02
_MIN_BASE_WIDTH = 0.05  # standard deviation along the narrower axis, as a fraction of the scan's radius
_MIN_LEVEL_COSINE = np.cos(np.radians(15))
_MIN_ORIENTING_HEIGHT = 0.3  # in standard deviations: a scan whose median is nearer to the plane is on neither side


class NoGroundError(SplatwardError):
    """The scan has no plane that could be its ground."""

    def __init__(self) -> None:
        super().__init__(
            "No ground was found, nor a base to stand on: turn the asset roughly upright, or select some points of"
            " its ground in Blender's Edit Mode."
        )


def _fit_plane(points: np.ndarray) -> Plane:
    """Return the total least squares plane of `points` [N, 3], or raise if they do not define one."""
    centroid = points.mean(axis=0)
    _, singular_values, principal_axes = np.linalg.svd(points - centroid, full_matrices=False)
    if len(singular_values) < 3 or singular_values[1] <= _MAX_COLLINEAR_RATIO * singular_values[0]:
        raise SplatwardError("The points lie on one line: select three or more that are spread over the ground.")
    if singular_values[2] > _MAX_PLANAR_RATIO * singular_values[1]:
        raise SplatwardError(
            f"The {len(points):,} points do not lie flat: select points on the ground, or none to detect it."
        )
    return Plane(centroid, principal_axes[2])


def _compute_neighbor_distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the distance from some of `queries` [M, 3] to their `_NEIGHBOR_COUNT`th nearest of `points` [N, 3]."""
    queries = queries[:: max(len(queries) // _MAX_CHECKED_POINTS, 1)]
    distances = np.linalg.norm(queries[:, None] - points, axis=2)
    return np.sort(distances, axis=1)[:, min(_NEIGHBOR_COUNT, len(points) - 1)]


def _get_rejection_reason(plane: Plane, selected_points: np.ndarray, scan_points: np.ndarray) -> str | None:
    """Return why the `plane` of `selected_points` [M, 3] is not the ground of `scan_points` [N, 3], or None.

    The ground is either a surface of the scan, or the base that the whole scan stands on, such as three feet.
    """
    sparse_distance = np.quantile(_compute_neighbor_distances(scan_points, scan_points), _SPARSE_QUANTILE)
    if np.median(_compute_neighbor_distances(selected_points, scan_points)) > _MAX_SPARSITY * sparse_distance:
        return "they are floaters, away from the scan's surfaces"

    radius = compute_scan_radius(scan_points)
    inlier_distance = _INLIER_DISTANCE * radius
    margin_distance = _MARGIN_FACTOR * inlier_distance
    heights = plane.compute_heights(scan_points)
    inlier_fraction = np.mean(np.abs(heights) < inlier_distance)
    margin_fraction = np.mean(np.abs(heights) < margin_distance) - inlier_fraction
    # The scan may be upside down, so the side with fewer points counts as below.
    below_fraction = min(np.mean(heights < -margin_distance), np.mean(heights > margin_distance))

    if inlier_fraction - margin_fraction / 2 >= _MIN_SURFACE_FRACTION:
        # A table top has much of a room below it, and is still level.
        if below_fraction <= _MAX_FRACTION_BELOW_SURFACE or abs(plane.normal[2]) > _MIN_LEVEL_COSINE:
            return None
    elif below_fraction <= _MAX_FRACTION_BELOW_BASE:
        singular_values = np.linalg.svd(selected_points - plane.point, compute_uv=False)
        width = singular_values[1] / np.sqrt(len(selected_points))
        is_base = width >= _MIN_BASE_WIDTH * radius and inlier_fraction + margin_fraction >= _MIN_BASE_FRACTION
        return None if is_base else "their plane is neither a surface of the scan nor its base"
    return f"their plane cuts through the scan, with {below_fraction:.0%} of it below"


def _fit_selected_plane(selected_points: np.ndarray, scan_points: np.ndarray) -> Plane:
    """Fit a plane to `selected_points` [M, 3], check it against `scan_points` [N, 3], and orient it toward them."""
    plane = _fit_plane(selected_points)
    reason = _get_rejection_reason(plane, selected_points, scan_points)
    if reason:
        raise SplatwardError(
            f"The {len(selected_points):,} selected points are not the ground: {reason}. Select points that are spread"
            " over the ground, or none to detect it."
        )
    # The ground is overhead in a scan that is upside down, so the normal points to the side with most of the scan.
    median_height = np.median(plane.compute_heights(scan_points)) / max(np.std(scan_points @ plane.normal), 1e-30)
    orientation = median_height if abs(median_height) > _MIN_ORIENTING_HEIGHT else plane.normal[2]
    return Plane(plane.point, plane.normal * np.copysign(1, orientation))


def _fit_ransac_plane(points: np.ndarray, rng: "np.random.Generator") -> Plane:
    """Find the lowest of the large, roughly level planes in `points` [N, 3] by RANSAC, and refit it to its inliers."""
    inlier_distance = _INLIER_DISTANCE * compute_scan_radius(points)
    first, second, third = points[rng.integers(len(points), size=(3, _RANSAC_HYPOTHESIS_COUNT))]
    normals = np.cross(second - first, third - first)  # [hypotheses, 3]
    normals *= np.sign(normals[:, 2:]) / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-30)
    heights = normals @ points.T - (normals * first).sum(1, keepdims=True)  # [hypotheses, N]
    inlier_masks = np.abs(heights) < inlier_distance
    inlier_fractions = inlier_masks.mean(1)
    margin_fractions = (np.abs(heights) < _MARGIN_FACTOR * inlier_distance).mean(1) - inlier_fractions
    below_fractions = (heights < -inlier_distance).mean(1)
    # A slice through a volume has as many inliers as each side of its margin, and a ceiling has the scene below it.
    scores = (inlier_fractions - margin_fractions / 2) * (1 - below_fractions / 2)
    scores = np.where(normals[:, 2] > _MIN_GROUND_COSINE, scores, 0)
    logger.debug("The best RANSAC ground plane has score %.3f, and the minimum is %g", scores.max(), _MIN_RANSAC_SCORE)
    if scores.max() < _MIN_RANSAC_SCORE:
        raise NoGroundError

    plane = _fit_plane(points[inlier_masks[scores.argmax()]])
    for _ in range(_RANSAC_REFIT_COUNT):
        inlier_mask = np.abs(plane.compute_heights(points)) < inlier_distance
        plane = _fit_plane(points[inlier_mask])
    if abs(plane.normal[2]) < _MIN_GROUND_COSINE:  # The refit has moved to a wall.
        raise NoGroundError
    return Plane(plane.point, plane.normal * np.copysign(1, plane.normal[2]))


def fit_ground_plane(points: np.ndarray, selection_mask: np.ndarray) -> Plane:
    """Return the ground of `points` [N, 3], with its normal pointing up.

    It is fitted to the points in `selection_mask` [N]. If none are selected, it is detected, and z must be roughly up.
    """
    rng = np.random.default_rng(0)
    sample_points = points[rng.permutation(len(points))[:_SAMPLE_SIZE]].astype(float)
    sample_points = sample_points[np.isfinite(sample_points).all(axis=1)]
    selected_points = points[selection_mask].astype(float)
    if not len(sample_points) or not np.isfinite(selected_points).all():
        raise SplatwardError("Some points have no finite position: use Select Floaters and Delete Selected first.")
    if len(selected_points):
        return _fit_selected_plane(selected_points, sample_points)
    return _fit_ransac_plane(sample_points, rng)
