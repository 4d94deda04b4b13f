"""Estimating the affine transforms that moved Gaussians, from their centers alone.

Blender's Apply Transform, Join and Edit Mode change only the centers. Sequential RANSAC on the stored and the current
centers recovers the matrices, which are then applied to the covariances and the view-dependent colors too.
"""

import logging
from typing import NamedTuple

import numpy as np

from ..errors import SplatwardError
from .splats import POSITION_COLUMNS, Splats
from .transforms import transform_splats

logger = logging.getLogger(__name__)

_INLIER_TOLERANCE = 4e-6  # relative; it allows for the rounding of a few dozen float32 operations
_RANK_TOLERANCE = 1e-4  # relative to the largest singular value
_ZERO_TRANSLATION_TOLERANCE = 1e-7  # relative to the mean coordinate
_MIN_DETERMINANT = 1e-30
_MAX_SEGMENT_COUNT = 64
_RANSAC_SAMPLE_SIZE = 20_000
_RANSAC_HYPOTHESIS_COUNT = 16
_RANSAC_REFIT_COUNT = 4
_MIN_INLIER_COUNT = 12  # also the size of the neighborhood from which a hypothesis starts
_GLOBAL_SAMPLE_SIZE = 3000


class AffineSegment(NamedTuple):
    """The points that one affine transform moved."""

    matrix: np.ndarray  # [4, 4]
    mask: np.ndarray  # [N]


class PiecewiseAffine(NamedTuple):
    segments: list[AffineSegment]
    outlier_mask: np.ndarray  # [N] the finite points that are in no segment

    def take(self, row_slice: slice) -> "PiecewiseAffine":
        """Return the transforms of the points in `row_slice`, without the segments that have none of them."""
        segments = [AffineSegment(matrix, mask[row_slice]) for matrix, mask in self.segments if mask[row_slice].any()]
        return PiecewiseAffine(segments, self.outlier_mask[row_slice])


def _fit_affine(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the affine matrix [4, 4] that maps `source` [N, 3] to `target` [N, 3] with the least squared error."""
    source_centroid = source.mean(axis=0)
    target_centroid = target.mean(axis=0)
    left_vectors, singular_values, axes = np.linalg.svd(source - source_centroid, full_matrices=len(source) < 3)
    rank = int((singular_values > _RANK_TOLERANCE * singular_values[0]).sum())
    mapped_axes = axes.copy()  # a principal axis that the points do not constrain maps to itself
    mapped_axes[:rank] = left_vectors[:, :rank].T @ (target - target_centroid) / singular_values[:rank, None]
    if rank == 2:  # the normal of a planar source maps to the normal of the target
        normal = np.cross(mapped_axes[0], mapped_axes[1]) * np.linalg.det(axes)
        mapped_axes[2] = normal / max(np.sqrt(np.linalg.norm(normal)), 1e-30)
    matrix = np.eye(4)
    matrix[:3, :3] = mapped_axes.T @ axes
    translation = target_centroid - matrix[:3, :3] @ source_centroid
    is_rounding_error = np.abs(translation) < _ZERO_TRANSLATION_TOLERANCE * np.abs(target).mean()
    matrix[:3, 3] = np.where(is_rounding_error, 0, translation)
    return matrix


def _compute_inlier_mask(matrix: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the mask [N] of `source` [N, 3] that `matrix` maps to `target` [N, 3], to within rounding error."""
    linear = matrix[:3, :3]
    translation = matrix[:3, 3]
    residuals = np.abs(source @ linear.T + translation - target).sum(axis=1)
    magnitudes = np.abs(source).sum(axis=1) * np.abs(linear).max() + np.abs(translation).sum()
    return residuals <= _INLIER_TOLERANCE * (magnitudes + magnitudes.mean())


def _fit_ransac_affine(source: np.ndarray, target: np.ndarray, rng: "np.random.Generator") -> np.ndarray | None:
    """Return the matrix [4, 4] with the most inliers, or None if the points moved independently.

    This is locally optimized RANSAC, in which each hypothesis starts from the neighborhood of a random point.
    """
    sample_indices = rng.permutation(len(source))[:_RANSAC_SAMPLE_SIZE]
    source = source[sample_indices]
    target = target[sample_indices]
    matrix = _fit_affine(source, target)
    if _compute_inlier_mask(matrix, source, target).all():
        return matrix
    best_matrix = None
    best_inlier_count = _MIN_INLIER_COUNT - 1
    correspondences = np.concatenate([source, target], axis=1)  # [M, 6]
    for seed_correspondence in correspondences[:_RANSAC_HYPOTHESIS_COUNT]:
        squared_distances = np.square(correspondences - seed_correspondence).sum(axis=1)
        inlier_indices = np.argsort(squared_distances)[:_MIN_INLIER_COUNT]
        # A fit to a small neighborhood is imprecise, and each refit extends the inliers further.
        for _ in range(_RANSAC_REFIT_COUNT):
            if len(inlier_indices) < _MIN_INLIER_COUNT:
                break
            matrix = _fit_affine(source[inlier_indices], target[inlier_indices])
            inlier_indices = np.flatnonzero(_compute_inlier_mask(matrix, source, target))
        if len(inlier_indices) > best_inlier_count:
            best_matrix = matrix
            best_inlier_count = len(inlier_indices)
    return best_matrix


def estimate_piecewise_affine(source: np.ndarray, target: np.ndarray) -> PiecewiseAffine:
    """Segment the points by the affine transform that maps them from `source` [N, 3] to `target` [N, 3]."""
    unassigned_mask = np.isfinite(source).all(axis=1) & np.isfinite(target).all(axis=1)
    moved_mask = (source != target).any(axis=1) & unassigned_mask
    if not moved_mask.any():
        return PiecewiseAffine([AffineSegment(np.eye(4), unassigned_mask)], np.zeros_like(unassigned_mask))
    segments: list[AffineSegment] = []
    rng = np.random.default_rng(0)
    while unassigned_mask.any() and len(segments) < _MAX_SEGMENT_COUNT:
        remaining_source = source[unassigned_mask].astype(float)
        remaining_target = target[unassigned_mask].astype(float)
        matrix = _fit_ransac_affine(remaining_source, remaining_target, rng)
        if matrix is None or abs(np.linalg.det(matrix[:3, :3])) < _MIN_DETERMINANT:
            break
        segment_mask = unassigned_mask.copy()
        segment_mask[unassigned_mask] = _compute_inlier_mask(matrix, remaining_source, remaining_target)
        segments.append(AffineSegment(matrix, segment_mask))
        unassigned_mask &= ~segment_mask
    logger.debug("Found %d affine segments and %d outliers", len(segments), np.count_nonzero(unassigned_mask))
    return PiecewiseAffine(segments, unassigned_mask)


def estimate_global_transform(source: np.ndarray, target: np.ndarray) -> np.ndarray | None:
    """Return the matrix [4, 4] that maps most of `source` [N, 3] to the first N rows of `target`, or None."""
    indices = np.arange(0, len(source), max(len(source) // _GLOBAL_SAMPLE_SIZE, 1))
    if len(target) < len(source) or len(indices) < 2 * _MIN_INLIER_COUNT:
        return None
    for segment in estimate_piecewise_affine(source[indices], target[indices]).segments:
        if segment.mask.mean() > 0.5:
            return segment.matrix
    return None


def apply_vertex_transforms(
    splats: Splats, vertex_positions: np.ndarray, matrix: np.ndarray, transforms: PiecewiseAffine | None = None
) -> tuple[Splats, bool]:
    """Transform the Gaussians as their centers moved to `vertex_positions` [N, 3], and then by `matrix` [4, 4].

    The second result is whether a single affine transform moved all of them. If `splats` are one block of an asset,
    `transforms` is their part of the estimate for the whole asset.
    """
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
        raise SplatwardError("The asset is scaled to zero along an axis: set a nonzero scale on X, Y and Z.")
    segments, outlier_mask = transforms or estimate_piecewise_affine(splats.positions, vertex_positions)
    is_single_transform = len(segments) == 1 and not outlier_mask.any()
    if outlier_mask.any():
        splats = splats.with_columns(POSITION_COLUMNS, vertex_positions[outlier_mask], outlier_mask)
        segments = [*segments, AffineSegment(np.eye(4), outlier_mask)]
    for segment in segments:
        splats = transform_splats(splats, matrix @ segment.matrix, segment.mask)
    return splats, is_single_transform
