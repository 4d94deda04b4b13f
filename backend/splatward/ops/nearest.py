"""Nearest-neighbor search that stays O(N log N) when positions coincide."""

import numpy as np
from scipy.spatial import KDTree

from splatward_core.scene.duplicates import find_duplicates


def find_nearest(
    queries: np.ndarray, points: np.ndarray, count: int, tolerance: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and rows [Q, min(count, N)] of the `points` [N, 3] nearest to `queries` [Q, 3].

    Each distance is at most 1 + `tolerance` times the exact one.
    """
    first_rows, ranks = find_duplicates(points)
    # A KD-tree can't split coincident points and scans them all, yet no result holds more than `count` of them.
    tree_rows = np.flatnonzero(ranks < count)
    tree = KDTree(points[tree_rows], balanced_tree=False, compact_nodes=False)
    if queries is not points:
        first_rows, ranks = find_duplicates(queries)
    is_distinct = ranks == 0
    neighbor_numbers = np.arange(min(count, len(points))) + 1
    distances, indices = tree.query(queries[is_distinct], k=neighbor_numbers, eps=tolerance, workers=-1)
    if len(tree_rows) < len(points):
        indices = tree_rows[indices]
    if is_distinct.all():
        return distances, indices
    result_rows = (np.cumsum(is_distinct) - 1)[first_rows]
    return distances[result_rows], indices[result_rows]
