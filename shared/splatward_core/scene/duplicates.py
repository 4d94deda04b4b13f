"""Finding rows that share a position, such as an exporter's padding."""

import numpy as np

_HASH_FACTORS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


def find_duplicates(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each of float32 `points` [N, 3] the first row at its position, and how many rows there precede it."""
    # Sorting one hash is several times faster than sorting by three coordinates. A collision only splits a group.
    bits = np.add(points, 0, dtype=np.float32, order="C").view(np.uint32)  # adding zero turns -0.0 into 0.0
    order = np.argsort(bits.astype(np.uint64) @ _HASH_FACTORS, kind="stable")
    sorted_bits = bits[order]
    starts_group = np.ones(len(points), bool)
    starts_group[1:] = (sorted_bits[1:] != sorted_bits[:-1]).any(axis=1)
    indices = np.arange(len(points))
    group_starts = np.maximum.accumulate(np.where(starts_group, indices, 0))
    first_rows = np.empty_like(order)
    first_rows[order] = order[group_starts]
    ranks = np.empty_like(order)
    ranks[order] = indices - group_starts
    return first_rows, ranks
