"""Pairing a reference's Gaussians with a suspect's under an approximate transform, and refining that transform."""

from dataclasses import dataclass, replace

import numpy as np

from .cloud import Cloud
from .embedding import Reference

_CANDIDATE_COUNT = 4
_MAX_DISTANCE = 4  # in spacings, as are the next two
_CLOSE_DISTANCE = 0.5
_DISTANCE_FLOOR = 0.15  # about the fingerprint's own displacement
_SHAPE_ERROR_FLOOR = 0.03  # about the quantization error of a packed format
_SAME_SHAPE_ERROR = 0.1
_REFIT_COUNT = 4
_MAX_FITTED_PAIR_COUNT = 200_000
_RIDGE_WEIGHT = 1e-6  # leaves the transform unchanged along a direction that the points do not span
_BLOCK_SIZE = 1 << 16
_MIN_SQUARED_ERROR = 1e-60


@dataclass(frozen=True, eq=False)
class Alignment:
    """An affine transform from a reference to a suspect, and M pairs of their Gaussians. None is in two pairs."""

    matrix: np.ndarray  # [4, 4]
    reference_indices: np.ndarray  # [M]
    suspect_indices: np.ndarray  # [M]
    shape_errors: np.ndarray  # [M] the distance between the two Gaussians' log scales and opacities
    is_confirmed: np.ndarray  # [M] whether the two are close or have one shape, and so are hardly paired by chance


def apply_matrix(matrix: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return `positions` [N, 3] after the affine `matrix` [4, 4]."""
    return positions @ matrix[:3, :3].T + matrix[:3, 3]


def compute_scale_factor(matrix: np.ndarray) -> float:
    """Return the mean factor by which the affine `matrix` [4, 4] scales lengths."""
    return float(np.cbrt(abs(np.linalg.det(matrix[:3, :3]))))


def _choose_partners(
    reference: Reference, suspect: Cloud, matrix: np.ndarray, indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best suspect index [M] for the reference's `indices` [M], and its cost, distance and shape error."""
    scale_factor = compute_scale_factor(matrix)
    spacings = scale_factor * reference.spacings[indices].astype(float)
    positions = apply_matrix(matrix, reference.cloud.positions[indices])
    distances, candidates = suspect.find_nearest(positions, _CANDIDATE_COUNT, _MAX_DISTANCE * spacings)  # [M, K]
    distances = distances / spacings[:, None]
    expected_log_scales = reference.cloud.sorted_log_scales[indices] + np.float32(np.log(scale_factor))
    scale_errors = suspect.sorted_log_scales[candidates] - expected_log_scales[:, None]
    opacity_errors = suspect.rgba[candidates, 3] - reference.cloud.rgba[indices, 3:]
    shape_errors = np.sqrt(np.einsum("mki,mki->mk", scale_errors, scale_errors) + np.square(opacity_errors))
    # As a product, the cost lets either a position or a shape identify a Gaussian after the other has been changed.
    costs = np.hypot(distances, _DISTANCE_FLOOR) * np.hypot(shape_errors, _SHAPE_ERROR_FLOOR)
    best = (np.arange(len(indices)), costs.argmin(axis=1))
    return candidates[best], np.stack([costs[best], distances[best], shape_errors[best]])


def pair_gaussians(reference: Reference, suspect: Cloud, matrix: np.ndarray, indices: np.ndarray) -> Alignment:
    """Pair the reference's Gaussians at `indices` [N] with the suspect's that lie near them after `matrix` [4, 4]."""
    blocks = [
        _choose_partners(reference, suspect, matrix, indices[start : start + _BLOCK_SIZE])
        for start in range(0, len(indices), _BLOCK_SIZE)
    ]
    partners = np.concatenate([block_partners for block_partners, _ in blocks])
    costs, distances, shape_errors = np.concatenate([measures for _, measures in blocks], axis=1)
    order = np.argsort(costs)[: np.count_nonzero(np.isfinite(costs))]
    rows = np.sort(order[np.unique(partners[order], return_index=True)[1]])  # each partner's cheapest pair
    is_confirmed = (distances[rows] < _CLOSE_DISTANCE) | (shape_errors[rows] < _SAME_SHAPE_ERROR)
    return Alignment(matrix, indices[rows], partners[rows], shape_errors[rows], is_confirmed)


def refit_matrix(reference: Reference, suspect: Cloud, alignment: Alignment) -> Alignment:
    """Fit the transform to the pairs by iteratively reweighted least squares, with a Cauchy loss."""
    pair_count = len(alignment.reference_indices)
    if not pair_count:
        return alignment
    rows = slice(None, None, -(-pair_count // _MAX_FITTED_PAIR_COUNT))
    reference_indices = alignment.reference_indices[rows]
    source = reference.cloud.positions[reference_indices]
    target = suspect.positions[alignment.suspect_indices[rows]]
    matrix = alignment.matrix.copy()
    offset_sizes = compute_scale_factor(matrix) * np.linalg.norm(reference.amplitudes[reference_indices], axis=1)
    # Without a common floor, a few Gaussians with negligible amplitudes would decide the fit.
    squared_floors = np.square(np.maximum(offset_sizes, np.median(offset_sizes)), dtype=float) + _MIN_SQUARED_ERROR
    for _ in range(_REFIT_COUNT):
        errors = target - apply_matrix(matrix, source)
        weights = 1 / (np.einsum("mi,mi->m", errors, errors) + squared_floors)
        weights /= weights.sum()
        center = weights @ source
        weighted_source = (source - center) * weights[:, None]
        covariance = weighted_source.T @ (source - center)
        ridge = _RIDGE_WEIGHT * np.trace(covariance) + _MIN_SQUARED_ERROR
        correction = np.linalg.solve(covariance + ridge * np.eye(3), weighted_source.T @ errors).T
        matrix[:3, :3] += correction
        matrix[:3, 3] += weights @ errors - correction @ center
    if np.linalg.matrix_rank(matrix[:3, :3]) < 3:  # the pairs are degenerate
        return alignment
    return replace(alignment, matrix=matrix)
