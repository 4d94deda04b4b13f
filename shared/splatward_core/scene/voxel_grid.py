"""A sparse voxel grid, in which each occupied voxel is one integer key."""

import itertools

import numpy as np

_GRID_SIZE = 1 << 20  # voxels along each axis
_MAX_VOXEL_COORDINATE = _GRID_SIZE // 2 - 2  # leaves a border, so that a neighbor's key never wraps around
_KEY_STRIDES = np.array([_GRID_SIZE**2, _GRID_SIZE, 1], np.int64)
# The key offsets [27] of a voxel's 26-neighborhood and of the voxel itself.
NEIGHBOR_KEY_OFFSETS = np.array(list(itertools.product((-1, 0, 1), repeat=3)), np.int64) @ _KEY_STRIDES


def compute_voxel_keys(points: np.ndarray, voxel_size: float) -> np.ndarray:
    """Return the linear index [N] of the voxel that contains each of `points` [N, 3]."""
    coordinates = np.floor(points / voxel_size).clip(-_MAX_VOXEL_COORDINATE, _MAX_VOXEL_COORDINATE)
    return (coordinates.astype(np.int64) + _GRID_SIZE // 2) @ _KEY_STRIDES


def find_voxels(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index in `sorted_keys` [V] of each of `keys`, or -1."""
    indices = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, -1)


def find_adjacent_voxels(sorted_keys: np.ndarray) -> np.ndarray:
    """Return the index pairs [2, E] of voxels that share a face, an edge or a corner, with each pair listed once."""
    pairs = []
    for offset in NEIGHBOR_KEY_OFFSETS[NEIGHBOR_KEY_OFFSETS > 0]:
        neighbor_indices = find_voxels(sorted_keys, sorted_keys + offset)
        indices = np.flatnonzero(neighbor_indices >= 0)
        pairs.append(np.stack([indices, neighbor_indices[indices]]))
    return np.concatenate(pairs, axis=1)
