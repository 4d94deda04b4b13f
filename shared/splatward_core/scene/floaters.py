"""Floater detection: the small connected components of a voxel grid over the scan, and haze."""

import logging
from dataclasses import replace

import numpy as np

from .activated_splats import ActivatedSplats
from .duplicates import find_duplicates
from .haze import find_haze
from .scene_layout import compute_scan_radius
from .splats import Splats
from .transforms import rotate_vectors
from .voxel_grid import NEIGHBOR_KEY_OFFSETS, compute_voxel_keys, find_adjacent_voxels, find_voxels

logger = logging.getLogger(__name__)

_SAMPLE_STRIDE = 7
_SURFACE_OPACITY = 0.12  # a more transparent Gaussian forms no surface, unless most Gaussians are
_MIN_MEDIAN_OCCUPANCY = 3  # Gaussians in the median Gaussian's voxel; with fewer, surfaces would be disconnected
_VOXEL_GROWTH_FACTOR = 1.4
_MAX_VOXEL_GROWTH_STEPS = 40
# A component of this many Gaussians may be an object, such as a lamp on an unseen cord, and so needs a wider gap.
_MIN_OBJECT_SIZE = 500
_OBJECT_GAP_FACTOR = 4

_EXTENT_SIGMAS = 3  # a Gaussian's extent along an axis, in standard deviations
_MIN_LARGE_GAUSSIAN_VOXELS = 2
_MAX_SAMPLES_PER_GAUSSIAN = 2000
_MAX_TOTAL_SAMPLES = 500_000


def _voxelize_points(points: np.ndarray, voxel_size: float) -> tuple[float, np.ndarray, np.ndarray]:
    """Grow `voxel_size` until surfaces are connected, and return it with the sorted voxel keys and point counts."""
    for _ in range(_MAX_VOXEL_GROWTH_STEPS):
        keys, counts = np.unique(compute_voxel_keys(points, voxel_size), return_counts=True)
        median_occupancy = np.median(np.repeat(counts, counts))
        if median_occupancy >= min(_MIN_MEDIAN_OCCUPANCY, len(points)):
            break
        voxel_size *= _VOXEL_GROWTH_FACTOR
    return voxel_size, keys, counts


def _label_connected_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return the smallest node index [node_count] in each node's component, given `edges` [2, E].

    This is a vectorized union-find, which alternates hooking and pointer jumping (Shiloach and Vishkin, 1982).
    """
    parents = np.arange(node_count)
    while True:
        edges = parents[edges]
        edges = edges[:, edges[0] != edges[1]]
        if not edges.size:
            return parents
        np.minimum.at(parents, edges.max(0), edges.min(0))
        grandparents = parents[parents]
        while not np.array_equal(parents, grandparents):
            parents = grandparents
            grandparents = parents[parents]


def _sample_large_gaussians(splats: ActivatedSplats, voxel_size: float) -> np.ndarray:
    """Return random points [M, 3] inside the Gaussians that cover several voxels.

    An untextured surface consists of a few such Gaussians, whose centers alone are not connected.
    """
    scales = np.exp(splats.log_scales)
    voxel_counts = (_EXTENT_SIGMAS * scales / voxel_size).clip(1).prod(axis=1)
    is_large = voxel_counts > _MIN_LARGE_GAUSSIAN_VOXELS
    sample_counts = np.where(is_large, voxel_counts.clip(max=_MAX_SAMPLES_PER_GAUSSIAN), 0).astype(int)
    indices = np.repeat(np.arange(len(splats)), sample_counts)
    rng = np.random.default_rng(0)
    if len(indices) >= _MAX_TOTAL_SAMPLES:
        indices = rng.choice(indices, _MAX_TOTAL_SAMPLES)
    offsets = scales[indices] * rng.uniform(-_EXTENT_SIGMAS / 2, _EXTENT_SIGMAS / 2, (len(indices), 3))
    return splats.positions[indices] + rotate_vectors(splats.quats[indices], offsets)


def _find_islands(
    positions: np.ndarray, surface: ActivatedSplats, voxel_size: float, min_component_size: float
) -> np.ndarray:
    """Return the mask [N] of `positions` [N, 3] that are not beside a large connected component of `surface`."""
    voxel_size, center_keys, center_counts = _voxelize_points(surface.positions, voxel_size)
    extent_keys = compute_voxel_keys(_sample_large_gaussians(surface, voxel_size), voxel_size)
    occupied_keys = np.union1d(center_keys, extent_keys)
    labels = _label_connected_components(find_adjacent_voxels(occupied_keys), len(occupied_keys))
    center_labels = labels[np.searchsorted(occupied_keys, center_keys)]
    component_sizes = np.bincount(center_labels, weights=center_counts, minlength=len(occupied_keys))

    min_component_size = min(min_component_size, component_sizes.max())
    retained_keys = occupied_keys[component_sizes[labels] >= min_component_size]
    keys, voxel_ids = np.unique(compute_voxel_keys(positions, voxel_size), return_inverse=True)
    is_beside_retained = np.zeros(len(keys), bool)
    for offset in NEIGHBOR_KEY_OFFSETS:
        is_beside_retained |= find_voxels(retained_keys, keys + offset) >= 0
    return ~is_beside_retained[voxel_ids]


def find_floaters(
    splats: Splats, gap_fraction: float = 0.02, max_component_fraction: float = 0.01, haze_level: float = 1
) -> np.ndarray:
    """Return the mask [N] of floaters, haze and invalid rows.

    A floater belongs to a connected component that has under `max_component_fraction` of the surface Gaussians, and
    that is separated from the others by about `gap_fraction` of the scan's diameter or more. `haze_level` scales the
    density up to which `find_haze` finds haze.
    """
    floater_mask = ~splats.valid_mask
    if floater_mask.all():
        return floater_mask
    gaussians = ActivatedSplats.from_splats(splats.with_local_origin(), with_sh_rest=False)
    # Padding rows share one position. If each counted, they would shrink the voxels and outnumber the surfaces.
    _, duplicate_ranks = find_duplicates(gaussians.positions)
    is_distinct = duplicate_ranks == 0
    distinct_positions = gaussians.positions[is_distinct]
    radius = compute_scan_radius(distinct_positions)
    positions = gaussians.positions - np.median(distinct_positions[::_SAMPLE_STRIDE], axis=0)
    gaussians = replace(gaussians, positions=positions)
    # Faint Gaussians would connect everything, so only the others form components.
    is_surface = is_distinct & (
        gaussians.opacities >= min(_SURFACE_OPACITY, np.median(gaussians.opacities[is_distinct]))
    )

    is_floater = find_haze(gaussians, is_surface, radius, haze_level)
    surface = gaussians.take(np.flatnonzero(is_surface))
    voxel_size = max(2 * gap_fraction * radius, 1e-12)
    max_island_size = max_component_fraction * len(surface)
    is_floater |= _find_islands(positions, surface, voxel_size, min(max_island_size, _MIN_OBJECT_SIZE))
    if max_island_size > _MIN_OBJECT_SIZE:
        is_floater |= _find_islands(positions, surface, _OBJECT_GAP_FACTOR * voxel_size, max_island_size)
    floater_mask[splats.valid_mask] = is_floater
    logger.debug("Found %d floaters in %d rows.", floater_mask.sum(), len(splats))
    return floater_mask
