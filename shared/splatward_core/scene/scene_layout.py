"""Heuristics that describe a scan from its Gaussians alone: its surfaces, its subject, and whether it is a room."""

import math

import numpy as np

from ..errors import SplatwardError
from .splats import Splats

BOUNDS_QUANTILES = (0.005, 0.995)  # of the bounding box that ignores outliers

_SCAN_RADIUS_QUANTILE = 0.8
_SURFACE_SAMPLE_SIZE = 50_000
_SURFACE_OPACITY_LOGIT = -1.0  # a more transparent Gaussian is haze, unless most Gaussians are

# Outlier removal. The outer distance is the 90th percentile of the distances from the median point.
_OUTER_QUANTILE = 0.9
_BACKGROUND_DISTANCE_RATIO = 5  # of the outer to the median distance: above it, the scan has a distant background
_SUBJECT_RADIUS_WITH_BACKGROUND = 2  # in median distances
_SUBJECT_RADIUS = 2.5  # in outer distances
_VOXELS_PER_OUTER_DISTANCE = 4
_FLOATER_DENSITY_RATIO = 30  # a floater's voxel holds this many times fewer points than the median point's

# Room detection.
_SECTOR_COUNT = 16  # of azimuth
_MIN_WALL_SECTOR_COUNT = 13
_MIN_WALL_POINT_COUNT = 8
_MAX_WALL_ELEVATION_SINE = 0.35
_INTERIOR_RADIUS = 0.3  # in median distances
_MAX_INTERIOR_FRACTION = 0.02
_MIN_LOG_SIZE_DIFFERENCE = 0.3  # between the outer and the inner side of the walls; a smaller one is inconclusive
_BOX_ANGLE_COUNT = 30
_BOX_SAMPLE_SIZE = 5000
_BOX_QUANTILES = (0.01, 0.99)
_FLOOR_HEIGHT = 0.05  # as a fraction of the box
_MIN_FACE_OFFSET = 0.45  # from the box's center, as a fraction of the box
_MIN_FACE_FRACTION = 0.75

# Ground detection.
_BASE_HEIGHT = 0.25  # as a fraction of the bounding box
_RADIUS_QUANTILE = 0.95
_MIN_GROUND_RADIUS_RATIO = 1.4
_MIN_FLAT_GROUND_RADIUS_RATIO = 1.1  # applies to a flat scan, such as a garden, that has vegetation nearly to its edge
_MAX_FLAT_HEIGHT = 0.5  # in radii of the base


def compute_scan_radius(points: np.ndarray) -> float:
    """Return the radius around their median that contains `_SCAN_RADIUS_QUANTILE` of `points` [N, 3]."""
    sample = points[:: max(len(points) // _SURFACE_SAMPLE_SIZE, 1)].astype(float)
    distances = np.linalg.norm(sample - np.median(sample, axis=0), axis=1)
    return float(np.quantile(distances, _SCAN_RADIUS_QUANTILE))


def sample_surface_splats(splats: Splats) -> Splats:
    """Return a deterministic random sample of the Gaussians that are opaque enough to form surfaces."""
    indices = np.flatnonzero(splats.valid_mask)
    if not len(indices):
        raise SplatwardError(
            f"None of the scene's {len(splats):,} Gaussians has finite values: export the scene again."
        )
    opacity_logits = splats.opacity_logits[indices]
    median_logit = np.sort(opacity_logits)[len(opacity_logits) // 2]  # np.median would average -inf and +inf
    indices = indices[opacity_logits >= min(_SURFACE_OPACITY_LOGIT, median_logit)]
    return splats.take(np.random.default_rng(0).permutation(indices)[:_SURFACE_SAMPLE_SIZE])


def compute_subject_mask(points: np.ndarray) -> np.ndarray:
    """Return the mask [N] of `points` [N, 3] that are neither floaters nor a distant background."""
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    median_distance, outer_distance = np.quantile(distances, [0.5, _OUTER_QUANTILE])
    if outer_distance > _BACKGROUND_DISTANCE_RATIO * median_distance:
        subject_mask = distances <= _SUBJECT_RADIUS_WITH_BACKGROUND * median_distance
    else:
        subject_mask = distances <= _SUBJECT_RADIUS * outer_distance
    # A floater is nearly alone in its voxel of a coarse grid.
    voxel_size = max(outer_distance / _VOXELS_PER_OUTER_DISTANCE, 1e-12)
    voxels = np.floor(points[subject_mask] / voxel_size)
    _, voxel_indices, voxel_counts = np.unique(voxels, axis=0, return_inverse=True, return_counts=True)
    densities = voxel_counts[voxel_indices.ravel()]
    subject_mask[subject_mask] = densities >= np.median(densities) / _FLOATER_DENSITY_RATIO
    return subject_mask


def _list_wall_sectors(points: np.ndarray, distances: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the points near the horizon, nearest first, for each azimuth sector that has enough."""
    is_near_horizon = np.abs(points[:, 2] / distances) < _MAX_WALL_ELEVATION_SINE
    azimuths = np.arctan2(points[:, 1], points[:, 0])
    sector_ids = ((azimuths / math.pi + 1) * (_SECTOR_COUNT / 2)).astype(int) % _SECTOR_COUNT
    sectors = [np.flatnonzero((sector_ids == sector_id) & is_near_horizon) for sector_id in range(_SECTOR_COUNT)]
    return [indices[np.argsort(distances[indices])] for indices in sectors if len(indices) >= _MIN_WALL_POINT_COUNT]


def _compute_outward_size_increase(log_sizes: np.ndarray) -> float:
    """Return the median of the last quarter of `log_sizes` [M], which are nearest first, minus that of the first."""
    outer_log_sizes = log_sizes[-len(log_sizes) // 4 :]
    inner_log_sizes = log_sizes[: len(log_sizes) // 4]
    return np.median(outer_log_sizes) - np.median(inner_log_sizes)


def _compute_box_face_fraction(points: np.ndarray, angle: float) -> float:
    """Return the fraction of the points above the floor that lie on their bounding box, rotated about z by `angle`."""
    cos = math.cos(angle)
    sin = math.sin(angle)
    rotated_points = points[:_BOX_SAMPLE_SIZE] @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    box_min, box_max = np.quantile(rotated_points, _BOX_QUANTILES, axis=0)
    unit_points = (rotated_points - box_min) / (box_max - box_min).clip(1e-12)
    unit_points = unit_points[unit_points[:, 2] > _FLOOR_HEIGHT]
    if not len(unit_points):
        return 0.0
    is_on_face = (np.abs(unit_points - 0.5) > _MIN_FACE_OFFSET).any(axis=1)
    return float(np.mean(is_on_face))


def is_room(points: np.ndarray, log_sizes: np.ndarray) -> bool:
    """Return whether centered, z-up `points` [N, 3] of `log_sizes` [N] enclose a space captured from inside."""
    distances = np.linalg.norm(points, axis=1).clip(1e-12)
    sectors = _list_wall_sectors(points, distances)
    interior_fraction = np.mean(distances < _INTERIOR_RADIUS * np.median(distances))
    if len(sectors) < _MIN_WALL_SECTOR_COUNT or interior_fraction > _MAX_INTERIOR_FRACTION:
        return False
    # A hollow object is enclosed too. Training leaves small Gaussians on the side that cameras saw, large ones behind.
    size_increase = np.median([_compute_outward_size_increase(log_sizes[indices]) for indices in sectors])
    if abs(size_increase) > _MIN_LOG_SIZE_DIFFERENCE:
        return bool(size_increase > 0)
    angles = np.linspace(0, math.pi / 2, _BOX_ANGLE_COUNT, endpoint=False)
    return any(_compute_box_face_fraction(points, angle) > _MIN_FACE_FRACTION for angle in angles)


def has_ground(points: np.ndarray) -> bool:
    """Return whether centered, z-up `points` [N, 3] have a wide base, which would occlude a camera below them."""
    heights = points[:, 2]
    radii = np.hypot(points[:, 0], points[:, 1])
    is_base = heights <= np.quantile(heights, BOUNDS_QUANTILES) @ (1 - _BASE_HEIGHT, _BASE_HEIGHT)
    if is_base.all():
        return False
    base_radius = np.quantile(radii[is_base], _RADIUS_QUANTILE)
    subject_radius = np.quantile(radii[~is_base], _RADIUS_QUANTILE)
    is_flat = np.ptp(np.quantile(heights, BOUNDS_QUANTILES)) < _MAX_FLAT_HEIGHT * base_radius
    min_ratio = _MIN_FLAT_GROUND_RADIUS_RATIO if is_flat else _MIN_GROUND_RADIUS_RATIO
    return bool(base_radius > min_ratio * subject_radius)
