"""A colorless sample of an asset's Gaussians that occludes as the asset does, so that a view's cost is bounded."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from splatward_core import Splats
from splatward_core.scene.origin import MAX_LOG_SCALE, MIN_LOG_SCALE
from splatward_core.scene.scene_layout import BOUNDS_QUANTILES

from ..ops.nearest import find_nearest
from ..rendering import Gaussians

_MAX_GAUSSIAN_COUNT = 40_000
_SAMPLE_SEED = 0
_MAX_SIZE_QUANTILE = 0.999  # a larger Gaussian is sampled as if it had this quantile's size
_SIZE_SAMPLE_COUNT = 100_000
_SURFACE_OPACITY_LOGIT = -1.0  # a more transparent Gaussian is haze, unless most Gaussians are
_SURFACE_SAMPLE_COUNT = 4000
_NEIGHBOR_COUNT = 12  # includes the Gaussian itself


def _compute_log_sizes(log_scales: np.ndarray) -> np.ndarray:
    """Return the mean [N] of each Gaussian's two largest `log_scales` [N, 3]."""
    x, y, z = log_scales.clip(MIN_LOG_SCALE, MAX_LOG_SCALE).T
    return (x + y + z - np.minimum(np.minimum(x, y), z)) / 2


def _compute_probabilities(log_sizes: np.ndarray) -> np.ndarray:
    """Return each Gaussian's probability [N] of being sampled. Half of the sample is uniform, and half is by size."""
    count = len(log_sizes)
    if count <= _MAX_GAUSSIAN_COUNT:
        return np.ones(count)
    max_log_size = np.quantile(log_sizes[:: max(count // _SIZE_SAMPLE_COUNT, 1)], _MAX_SIZE_QUANTILE)
    sizes = np.exp(np.minimum(log_sizes - max_log_size, 0), dtype=float)
    return np.minimum(_MAX_GAUSSIAN_COUNT / 2 * (1 / count + sizes / sizes.sum()), 1)


def _enlarge_log_scales(log_scales: np.ndarray, area_factors: np.ndarray) -> np.ndarray:
    """Multiply each Gaussian's area by `area_factors` [M]. The middle axis grows first, and a disc stays thin."""
    axis_order = np.argsort(log_scales, axis=1, kind="stable")
    thinnest, middle, longest = np.take_along_axis(log_scales, axis_order, axis=1).T
    log_areas = middle + longest + np.log(area_factors)
    longest = np.maximum(longest, log_areas / 2)
    new_middle = log_areas - longest
    roundness = np.exp(thinnest - middle)
    thinnest = thinnest + roundness * (new_middle - middle)
    enlarged = np.empty_like(log_scales)
    np.put_along_axis(enlarged, axis_order, np.stack([thinnest, new_middle, longest], axis=1), axis=1)
    return enlarged


def _fit_normals(neighbors: np.ndarray) -> np.ndarray:
    """Return the normal [M, 3] of the plane that fits each set of `neighbors` [M, K, 3]."""
    offsets = neighbors - neighbors.mean(axis=1, keepdims=True)
    _, eigenvectors = np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets)
    return eigenvectors[:, :, 0]


@dataclass(frozen=True, eq=False)
class SceneProxy:
    """M sampled Gaussians in random order, each enlarged to the area of those that it represents."""

    gaussians: Gaussians
    rows: np.ndarray  # [M] in the file
    multiplicities: np.ndarray  # [M] the number of the asset's Gaussians that each represents
    log_sizes: np.ndarray  # [M] before the enlargement
    neighbor_ids: np.ndarray  # [M, K] the nearest Gaussians of each
    normals: np.ndarray  # [M, 3] unit vectors, of arbitrary sign
    up: np.ndarray  # [3]
    asset_count: int  # the number of valid Gaussians in the asset

    @classmethod
    def from_splats(cls, splats: Splats) -> Self:
        """Sample the valid Gaussians of `splats`, of which there is at least one."""
        valid_rows = np.flatnonzero(splats.valid_mask)
        # A row's priority depends only on its index, so appended rows and a change of pose keep the sample.
        priorities = np.random.default_rng(_SAMPLE_SEED).random(len(splats))[valid_rows]
        log_sizes = _compute_log_sizes(splats.log_scales[valid_rows])
        probabilities = _compute_probabilities(log_sizes)
        indices = np.flatnonzero(priorities < probabilities)
        indices = indices[np.argsort(priorities[indices])]
        multiplicities = 1 / probabilities[indices]
        sample = Gaussians.from_splats(splats.take(valid_rows[indices]))
        gaussians = Gaussians(
            sample.means,
            sample.quats,
            torch.from_numpy(_enlarge_log_scales(sample.log_scales.numpy(), multiplicities)),
            sample.opacity_logits,
            base_colors=torch.zeros(len(sample), 3),
            sh_rest=torch.zeros(len(sample), 0, 3),
        )
        positions = sample.means.numpy().astype(float)
        _, neighbor_ids = find_nearest(positions, positions, _NEIGHBOR_COUNT)
        return cls(
            gaussians,
            rows=valid_rows[indices],
            multiplicities=multiplicities,
            log_sizes=log_sizes[indices],
            neighbor_ids=neighbor_ids,
            normals=_fit_normals(positions[neighbor_ids]),
            up=splats.up,
            asset_count=len(valid_rows),
        )

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def positions(self) -> np.ndarray:
        """The float64 positions [M, 3]."""
        return self.gaussians.means.numpy().astype(float)

    @cached_property
    def opaque_ids(self) -> np.ndarray:
        """The indices of the Gaussians that are opaque enough to form surfaces."""
        logits = self.gaussians.opacity_logits.numpy()
        return np.flatnonzero(logits >= min(_SURFACE_OPACITY_LOGIT, np.median(logits)))

    @property
    def surface_ids(self) -> np.ndarray:
        """The first `opaque_ids`, which are a uniform sample of the asset's opaque Gaussians."""
        return self.opaque_ids[:_SURFACE_SAMPLE_COUNT]

    @cached_property
    def height_range(self) -> np.ndarray:
        """The heights [2] of the asset's lowest and highest surfaces along `up`, ignoring floaters."""
        return np.quantile(self.positions[self.surface_ids] @ self.up, BOUNDS_QUANTILES)
