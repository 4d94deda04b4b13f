"""Finding a reference in a suspect that may be transformed, cropped, reordered, or part of a larger scene.

Descriptors propose correspondences, most of them wrong. The right ones agree with each other on distances and
orientations, which gives a similarity transform, and ICP refines it. No key is read, so registration can't favor one.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..scene.kd_tree import KdTree
from .cloud import Cloud
from .descriptors import SHAPE_DESCRIPTOR, Descriptor
from .embedding import Reference
from .matching import Alignment, apply_matrix, compute_scale_factor, pair_gaussians, refit_matrix

_SAMPLE_SIZE = 30_000  # of a reference's Gaussians, from which its transform is estimated
_MAX_INSTANCE_COUNT = 8  # of one reference in one suspect
_CORRESPONDENCE_COUNT = 1000
_DESCRIPTOR_NOISE = 0.02
_LOG_SCALE_TOLERANCE = 0.12
_DIRECTION_TOLERANCE = 0.1  # of the fraction of a span's variance that lies along a direction
_LENGTH_TOLERANCE = 0.02  # relative
_SEED_COUNT = 12
_MIN_SEED_INLIER_COUNT = 4
_MIN_INLIER_COUNT = 12
_CONSENSUS_REFIT_COUNT = 3
_ICP_ITERATION_COUNT = 3
_COINCIDENCE_RADII = (0.06, 0.12, 0.25)  # in spacings
_SAME_POSE_DISTANCE = 5  # in spacings
_MIN_COINCIDENCE_Z_SCORE = 4
_MIN_LENGTH = 1e-30

logger = logging.getLogger(__name__)


class _Keypoints(NamedTuple):
    """One side of M correspondences."""

    positions: np.ndarray  # [M, 3]
    log_sizes: np.ndarray  # [M] of the descriptor's spans
    distances: np.ndarray  # [M, M]
    variance_fractions: np.ndarray  # [M, M] the fraction of the first point's variance that lies toward the second


def _create_keypoints(cloud: Cloud, indices: np.ndarray, descriptor: Descriptor) -> _Keypoints:
    positions = cloud.positions[indices]
    spans = descriptor.compute_spans(cloud, indices)
    sizes = np.linalg.norm(spans, axis=(1, 2)).clip(_MIN_LENGTH)
    offsets = positions - positions[:, None]  # [M, M, 3]
    squared_distances = np.einsum("ijk,ijk->ij", offsets, offsets).clip(_MIN_LENGTH**2)
    projections = offsets @ (spans / sizes[:, None, None])
    variance_fractions = np.einsum("ijk,ijk->ij", projections, projections) / squared_distances
    return _Keypoints(positions, np.log(sizes), np.sqrt(squared_distances), variance_fractions)


def _fit_similarity(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the least-squares similarity [4, 4], which may mirror, from `source` to `target` [M, 3] (Umeyama 1991)."""
    centered_source = source - source.mean(axis=0)
    left_vectors, singular_values, right_vectors = np.linalg.svd((target - target.mean(axis=0)).T @ centered_source)
    scale_factor = singular_values.sum() / max(np.square(centered_source).sum(), _MIN_LENGTH)
    matrix = np.eye(4)
    matrix[:3, :3] = scale_factor * left_vectors @ right_vectors
    matrix[:3, 3] = target.mean(axis=0) - matrix[:3, :3] @ source.mean(axis=0)
    return matrix


def _select_rigid_subset(log_ratios: np.ndarray) -> np.ndarray:
    """Return the mask [K] of the correspondences whose mutual `log_ratios` [K, K] of distances have a common value."""
    values = np.sort(log_ratios[np.triu_indices(len(log_ratios), 1)])
    window_counts = np.searchsorted(values, values + _LENGTH_TOLERANCE) - np.arange(len(values))
    mode = values[window_counts.argmax() + window_counts.max() // 2]
    agreement_counts = (np.abs(log_ratios - mode) < _LENGTH_TOLERANCE).sum(axis=1)
    return agreement_counts > 2 * agreement_counts.max() / 3


def _find_consensus(source: _Keypoints, target: _Keypoints, tolerances: np.ndarray) -> np.ndarray | None:
    """Return the similarity [4, 4] that fits the most correspondences to within `tolerances` [M], or None."""
    log_ratios = np.log(target.distances / source.distances)
    is_compatible = np.abs(log_ratios - (target.log_sizes - source.log_sizes)[:, None]) < _LOG_SCALE_TOLERANCE
    is_compatible &= np.abs(target.variance_fractions - source.variance_fractions) < _DIRECTION_TOLERANCE
    is_compatible = is_compatible & is_compatible.T
    np.fill_diagonal(is_compatible, True)
    best_matrix = None
    best_count = _MIN_INLIER_COUNT - 1
    best_mask = np.zeros(len(tolerances), bool)
    for seed in np.argsort(-is_compatible.sum(axis=1))[:_SEED_COUNT]:
        inliers = np.flatnonzero(is_compatible[seed])
        if best_mask[seed] or len(inliers) < _MIN_SEED_INLIER_COUNT:
            continue
        inliers = inliers[_select_rigid_subset(log_ratios[np.ix_(inliers, inliers)])]
        for _ in range(_CONSENSUS_REFIT_COUNT):
            if len(inliers) < _MIN_SEED_INLIER_COUNT:
                break
            matrix = _fit_similarity(source.positions[inliers], target.positions[inliers])
            errors = np.linalg.norm(apply_matrix(matrix, source.positions) - target.positions, axis=1)
            is_inlier = errors < compute_scale_factor(matrix) * tolerances
            inliers = np.flatnonzero(is_inlier)
            if len(inliers) > best_count:
                best_matrix, best_count, best_mask = matrix, len(inliers), is_inlier
    logger.debug("%d of %d correspondences agree.", best_mask.sum(), len(tolerances))
    if best_matrix is None:
        return None
    return _fit_similarity(source.positions[best_mask], target.positions[best_mask])


def _sample_indices(reference: Reference) -> np.ndarray:
    count = len(reference.cloud)
    return np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLE_SIZE), replace=False))


class SuspectIndex:
    """Registers references to one suspect, whose search trees it builds once."""

    def __init__(self, suspect: Cloud) -> None:
        self._suspect = suspect
        self._trees: dict[Descriptor, KdTree] = {}

    def align_sample(self, reference: Reference, descriptors: Sequence[Descriptor]) -> Alignment | None:
        """Return the alignment of up to `_SAMPLE_SIZE` of the reference's Gaussians, or None if it is not found."""
        sample = _sample_indices(reference)
        matrix = self._estimate_matrix(reference, sample, descriptors)
        if matrix is None:
            return None
        for _ in range(_ICP_ITERATION_COUNT):
            alignment = refit_matrix(reference, self._suspect, pair_gaussians(reference, self._suspect, matrix, sample))
            matrix = alignment.matrix
        return alignment

    def find_alignments(self, reference: Reference, descriptors: Sequence[Descriptor]) -> list[Alignment]:
        """Return an alignment for each instance of `reference`. The `descriptors` are tried in order."""
        alignments: list[Alignment] = []
        index = self
        remaining_indices = np.arange(len(self._suspect))
        while len(alignments) < _MAX_INSTANCE_COUNT:
            alignment = index.align_sample(reference, descriptors)
            if alignment is None or any(_is_same_pose(reference, alignment, other) for other in alignments):
                break
            alignment = pair_gaussians(reference, index._suspect, alignment.matrix, np.arange(len(reference.cloud)))
            alignment = refit_matrix(reference, index._suspect, alignment)
            alignments.append(replace(alignment, suspect_indices=remaining_indices[alignment.suspect_indices]))
            remaining_indices = np.delete(remaining_indices, alignment.suspect_indices[alignment.is_confirmed])
            if len(remaining_indices) < _MIN_INLIER_COUNT:
                break
            index = SuspectIndex(self._suspect.take(remaining_indices))
            descriptors = [SHAPE_DESCRIPTOR]  # the quickest, since most suspects hold no further instance
        return alignments

    def _estimate_matrix(
        self, reference: Reference, sample: np.ndarray, descriptors: Sequence[Descriptor]
    ) -> np.ndarray | None:
        if self._is_unmoved(reference, sample):
            return np.eye(4)
        for descriptor in descriptors:
            reference_indices, suspect_indices = self._propose_correspondences(reference, sample, descriptor)
            if len(reference_indices) < _MIN_INLIER_COUNT:
                continue
            source = _create_keypoints(reference.cloud, reference_indices, descriptor)
            target = _create_keypoints(self._suspect, suspect_indices, descriptor)
            spacings = reference.spacings[reference_indices]
            matrix = _find_consensus(source, target, np.maximum(spacings, np.median(spacings)))
            if matrix is not None:
                logger.debug("Registered reference %s by %s.", reference.identifier, descriptor.name)
                return matrix
        return None

    def _is_unmoved(self, reference: Reference, sample: np.ndarray) -> bool:
        """Return whether the suspect has more Gaussians at the reference's own positions than chance explains."""
        spacings = reference.spacings[sample]
        distances = self._suspect.find_nearest(reference.cloud.positions[sample], 1, spacings)[0][:, 0]
        # By chance, at least as many lie in the shell between one radius and two as within one.
        radii = np.reshape(_COINCIDENCE_RADII, (-1, 1)) * spacings
        inner_counts = (distances < radii).sum(axis=1)
        total_counts = (distances < 2 * radii).sum(axis=1)
        return bool((2 * inner_counts - total_counts > _MIN_COINCIDENCE_Z_SCORE * np.sqrt(total_counts)).any())

    def _propose_correspondences(
        self, reference: Reference, sample: np.ndarray, descriptor: Descriptor
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the reference's and the suspect's indices [M] of the most distinctive matches, by the ratio test."""
        if descriptor not in self._trees:
            self._trees[descriptor] = KdTree(descriptor.compute_values(self._suspect, np.arange(len(self._suspect))))
        values = descriptor.compute_values(reference.cloud, sample)
        distances, candidates = self._trees[descriptor].find_nearest(values, 2)
        ratios = (distances[:, 0] + _DESCRIPTOR_NOISE) / (distances[:, 1] + _DESCRIPTOR_NOISE)
        order = np.argsort(ratios, kind="stable")
        first_ranks = np.sort(np.unique(candidates[order, 0], return_index=True)[1])
        rows = order[first_ranks[:_CORRESPONDENCE_COUNT]]
        return sample[rows], candidates[rows, 0]


def _is_same_pose(reference: Reference, alignment: Alignment, other: Alignment) -> bool:
    """Return whether both transforms move the Gaussians that `alignment` pairs to nearly the same positions."""
    positions = reference.cloud.positions[alignment.reference_indices]
    distances = np.linalg.norm(apply_matrix(alignment.matrix - other.matrix, positions), axis=1)
    spacings = compute_scale_factor(alignment.matrix) * reference.spacings[alignment.reference_indices]
    return bool(2 * np.count_nonzero(distances < _SAME_POSE_DISTANCE * spacings) >= len(distances))
