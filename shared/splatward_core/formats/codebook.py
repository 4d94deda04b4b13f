"""The scalar and vector quantization of the SOG encoder."""

from typing import NamedTuple

import numpy as np

SCALAR_CODEBOOK_SIZE = 256

_SCALAR_SAMPLE_SIZE = 200_000
_QUANTILE_COUNT = 2048  # from which the density of the values is estimated
_ENTRIES_PER_GROUP = 256  # on average, in each cluster of the first k-means level
_SAMPLES_PER_CENTROID = 32
_K_MEANS_ITERATION_COUNT = 2
_BLOCK_SIZE = 512  # rows whose distances fit in the CPU cache


class Codebook(NamedTuple):
    """The result of quantization: `entries[indices]` approximates the input."""

    entries: np.ndarray
    indices: np.ndarray


def _compute_companded_entries(sorted_values: np.ndarray) -> np.ndarray:
    """Return entries as dense as the cube root of the values' density, which minimizes the squared error."""
    quantile_indices = np.linspace(0, len(sorted_values) - 1, _QUANTILE_COUNT).astype(int)
    quantiles = sorted_values[quantile_indices]
    interval_weights = np.diff(quantiles) ** (2 / 3)
    cumulative_weights = np.concatenate([[0], np.cumsum(interval_weights)])
    entry_weights = np.linspace(0, cumulative_weights[-1], SCALAR_CODEBOOK_SIZE)
    return np.interp(entry_weights, cumulative_weights, quantiles)


def create_scalar_codebook(values: np.ndarray) -> Codebook:
    """Return 256 float32 entries, and the uint8 index of the nearest entry to each of `values`."""
    stride = max(values.size // _SCALAR_SAMPLE_SIZE, 1) | 1
    sample = np.sort(values.ravel()[::stride]).astype(float)
    sample[0] = values.min()
    sample[-1] = values.max()
    entries = np.unique(sample)
    if len(entries) > SCALAR_CODEBOOK_SIZE:
        entries = _compute_companded_entries(sample)
    entries = np.pad(entries, (0, SCALAR_CODEBOOK_SIZE - len(entries)), "edge").astype(np.float32)
    midpoints = (entries[1:] + entries[:-1]) / 2
    return Codebook(entries, np.searchsorted(midpoints, values).astype(np.uint8))


def _find_nearest_centroids(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the index [N] of the nearest of `centroids` [K, D] to each of `vectors` [N, D]."""
    half_squared_norms = np.square(centroids).sum(1) / 2
    index_blocks = []
    for start in range(0, len(vectors), _BLOCK_SIZE):
        scores = vectors[start : start + _BLOCK_SIZE] @ centroids.T
        scores -= half_squared_norms
        index_blocks.append(scores.argmax(1))
    return np.concatenate(index_blocks)


def _run_k_means(vectors: np.ndarray, cluster_count: int, rng: "np.random.Generator") -> Codebook:
    """Fit up to `cluster_count` centroids to a random sample of `vectors` [N, D], and assign every vector to one."""
    if len(vectors) <= cluster_count:
        return Codebook(vectors, np.arange(len(vectors)))
    sample = vectors[rng.permutation(len(vectors))[: _SAMPLES_PER_CENTROID * cluster_count]]
    centroids = sample[:cluster_count].copy()
    for _ in range(_K_MEANS_ITERATION_COUNT):
        labels = _find_nearest_centroids(sample, centroids)
        used_labels, starts, sizes = np.unique(np.sort(labels), return_index=True, return_counts=True)
        cluster_sums = np.add.reduceat(sample[np.argsort(labels)], starts)
        centroids[used_labels] = cluster_sums / sizes[:, None]
    return Codebook(centroids, _find_nearest_centroids(vectors, centroids))


def create_vector_codebook(vectors: np.ndarray, max_size: int) -> Codebook:
    """Return up to `max_size` entries [K, D], and the uint32 index [N] of a near entry to each of `vectors` [N, D].

    K-means runs on two levels, which keeps each search short.
    """
    rng = np.random.default_rng(0)
    group_labels = _run_k_means(vectors, max(max_size // _ENTRIES_PER_GROUP, 1), rng).indices
    group_sizes = np.bincount(group_labels)
    groups = np.split(np.argsort(group_labels, kind="stable"), group_sizes.cumsum()[:-1])
    # Each group gets one entry, and a fraction of the others that is proportional to its size.
    shared_entry_count = max_size - len(group_sizes)
    indices = np.empty(len(vectors), np.uint32)
    entry_blocks = []
    entry_count = 0
    for members in filter(len, groups):
        cluster_count = 1 + shared_entry_count * len(members) // len(vectors)
        group_codebook = _run_k_means(vectors[members], cluster_count, rng)
        indices[members] = group_codebook.indices + entry_count
        entry_blocks.append(group_codebook.entries)
        entry_count += len(group_codebook.entries)
    return Codebook(np.concatenate(entry_blocks), indices)
