"""Descriptions of Gaussians that a similarity transform does not change, from which correspondences are guessed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .cloud import Cloud

_MAX_LOG_ASPECT_RATIO = 6  # a thinner axis is invisible, so formats and trainers store it arbitrarily
_COLOR_WEIGHT = 4  # makes the quantization error of a color or an opacity as large as that of a log scale
_NEIGHBOR_COUNT = 6
_DISTANCE_WEIGHT = 2
_BLOCK_SIZE = 1 << 16
_MIN_RADIUS = 1e-30


class Descriptor(NamedTuple):
    """Two functions of a cloud and the indices [M] of some of its Gaussians."""

    name: str
    compute_values: Callable[[Cloud, np.ndarray], np.ndarray]  # [M, D], which are invariant
    compute_spans: Callable[[Cloud, np.ndarray], np.ndarray]  # [M, 3, K] columns that rotate and scale with the cloud


def _compute_aspect_ratios(cloud: Cloud, indices: np.ndarray) -> np.ndarray:
    """Return the logarithms [..., 2] of the longest axis over each of the others."""
    log_scales = cloud.sorted_log_scales[indices]
    return (log_scales[..., :1] - log_scales[..., 1:]).clip(max=_MAX_LOG_ASPECT_RATIO)


def _compute_shape_values(cloud: Cloud, indices: np.ndarray) -> np.ndarray:
    return np.column_stack([_compute_aspect_ratios(cloud, indices), _COLOR_WEIGHT * cloud.rgba[indices, 3]])


def _compute_color_values(cloud: Cloud, indices: np.ndarray) -> np.ndarray:
    return np.column_stack([_compute_aspect_ratios(cloud, indices)[:, 0], _COLOR_WEIGHT * cloud.rgba[indices, :3]])


def _compute_scaled_axes(cloud: Cloud, indices: np.ndarray) -> np.ndarray:
    return cloud.compute_axes(indices) * np.exp(cloud.log_scales[indices, None].astype(float))


def _find_neighbors(cloud: Cloud, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices [M, K] of each Gaussian's nearest neighbors, and the offsets [M, 3, K] to them."""
    neighbor_indices = cloud.find_nearest(cloud.positions[indices], _NEIGHBOR_COUNT + 1)[1][:, 1:]
    offsets = cloud.positions[neighbor_indices] - cloud.positions[indices, None]
    return neighbor_indices, offsets.transpose(0, 2, 1)


def _compute_neighbor_offsets(cloud: Cloud, indices: np.ndarray) -> np.ndarray:
    return _find_neighbors(cloud, indices)[1]


def _compute_neighborhood_block(cloud: Cloud, indices: np.ndarray) -> np.ndarray:
    neighbor_indices, offsets = _find_neighbors(cloud, indices)
    distances = np.linalg.norm(offsets, axis=1)  # [M, K]
    centroid_distances = np.linalg.norm(offsets.mean(axis=2), axis=1)
    radii = distances.mean(axis=1, keepdims=True).clip(_MIN_RADIUS)
    log_sizes = cloud.sorted_log_scales[:, 0]
    return np.column_stack(
        [
            _DISTANCE_WEIGHT * np.column_stack([distances[:, :-1], centroid_distances]) / radii,
            _compute_aspect_ratios(cloud, indices),
            _compute_aspect_ratios(cloud, neighbor_indices).mean(axis=1),
            log_sizes[neighbor_indices].mean(axis=1) - log_sizes[indices],
        ]
    ).astype(np.float32)


def _compute_neighborhood_values(cloud: Cloud, indices: np.ndarray) -> np.ndarray:
    blocks = (indices[start : start + _BLOCK_SIZE] for start in range(0, len(indices), _BLOCK_SIZE))
    return np.concatenate([_compute_neighborhood_block(cloud, block) for block in blocks])


# A Gaussian's own attributes survive any crop. The first survives a recoloring, and the second a change of opacity.
SHAPE_DESCRIPTOR = Descriptor("shape", _compute_shape_values, _compute_scaled_axes)
COLOR_DESCRIPTOR = Descriptor("color", _compute_color_values, _compute_scaled_axes)
# This one is slow, but needs no color, opacity or rotation.
NEIGHBORHOOD_DESCRIPTOR = Descriptor("neighborhood", _compute_neighborhood_values, _compute_neighbor_offsets)

QUICK_DESCRIPTORS = (SHAPE_DESCRIPTOR, COLOR_DESCRIPTOR)
ALL_DESCRIPTORS = (*QUICK_DESCRIPTORS, NEIGHBORHOOD_DESCRIPTOR)
