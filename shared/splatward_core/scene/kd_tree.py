"""Nearest-neighbor search in numpy alone, for the code that runs in Blender, which has no scipy."""

import numpy as np

from ..lazy_rows import map_in_threads

_MAX_LEAF_SIZE = 24
_SPREAD_SAMPLE_SIZE = 16  # about this many of a node's points choose its split axis
_QUERY_BLOCK_SIZE = 2048
_MAX_LEAVES_PER_QUERY = 48  # on average over a block; this bounds the time where many points coincide
_RADIUS_MARGIN = 1.0001  # allows for the rounding of a squared distance
_MAX_COORDINATE = 1e17  # so that a squared distance is finite in float32


def _to_float32(points: np.ndarray) -> np.ndarray:
    return points.clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(np.float32)


class KdTree:
    """A balanced k-d tree over finite `points` [N, D], which is built and searched one level at a time."""

    def __init__(self, points: np.ndarray) -> None:
        point_count, dimension = points.shape
        depth = max(int(np.ceil(np.log2(point_count / _MAX_LEAF_SIZE))), 0)
        leaf_size = -(-point_count // 2**depth)
        # Copies of evenly spaced points fill the leaves. They are made infinitely distant after the last split.
        padding_indices = np.linspace(0, point_count - 1, leaf_size * 2**depth - point_count).astype(int)
        source_indices = np.concatenate([np.arange(point_count), padding_indices])
        coordinates = np.ascontiguousarray(_to_float32(points[source_indices]).T)  # [D, P]
        order = np.arange(len(source_indices))
        self._splits: list[tuple[np.ndarray, np.ndarray]] = []  # for each level, its nodes' axes and thresholds
        for level in range(depth):
            nodes = order.reshape(2**level, -1)
            half_size = nodes.shape[1] // 2
            sample = coordinates[:, nodes[:, :: max(nodes.shape[1] // _SPREAD_SAMPLE_SIZE, 1)]]
            axes = sample.var(axis=2, dtype=float).argmax(axis=0)
            values = coordinates.take(nodes + axes[:, None] * len(order))
            partition = values.argpartition(half_size, axis=1)
            self._splits.append((axes, values[np.arange(len(nodes)), partition[:, half_size]]))
            order = np.take_along_axis(nodes, partition, axis=1).ravel()
        coordinates[:, point_count:] = np.inf
        self._leaf_indices = order.reshape(-1, leaf_size)
        self._leaf_coordinates = coordinates.take(order, axis=1).reshape(dimension, -1, leaf_size)

    def find_nearest(
        self, queries: np.ndarray, count: int, max_distances: np.ndarray | float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and indices [Q, count] of the points nearest to `queries` [Q, D], in ascending order.

        Where fewer than `count` points lie within `max_distances` [Q], the distance is infinite and the index is -1.
        The result is exact unless a block of queries exceeds `_MAX_LEAVES_PER_QUERY`.
        """
        queries = _to_float32(queries)
        squared_radii = np.square(_to_float32(np.broadcast_to(max_distances, len(queries))))
        distances = np.full((len(queries), count), np.inf, np.float32)
        indices = np.full((len(queries), count), -1)
        leaves = self._find_leaves(queries)
        query_order = np.argsort(leaves)  # so that a block reads few leaves

        def search_rows(start: int) -> None:
            rows = query_order[start : start + _QUERY_BLOCK_SIZE]
            distances[rows], indices[rows] = self._search_block(queries[rows], leaves[rows], squared_radii[rows], count)

        list(map_in_threads(search_rows, range(0, len(queries), _QUERY_BLOCK_SIZE)))
        return distances, indices

    def _find_leaves(self, queries: np.ndarray) -> np.ndarray:
        """Return the leaf [Q] whose cell contains each of `queries` [Q, D]."""
        nodes = np.zeros(len(queries), int)
        row_starts = np.arange(len(queries)) * queries.shape[1]
        for axes, thresholds in self._splits:
            nodes = 2 * nodes + (queries.take(row_starts + axes[nodes]) >= thresholds[nodes])
        return nodes

    def _compute_squared_distances(self, queries: np.ndarray, leaves: np.ndarray) -> np.ndarray:
        """Return the squared distances [M, leaf size] from each of `queries` [M, D] to the points of its leaf [M]."""
        squared_distances = np.zeros((len(leaves), self._leaf_indices.shape[1]), np.float32)
        for leaf_values, query_values in zip(self._leaf_coordinates, queries.T, strict=True):
            differences = leaf_values.take(leaves, axis=0)
            differences -= query_values[:, None]
            squared_distances += np.square(differences, out=differences)
        return squared_distances

    def _list_nearby_leaves(self, queries: np.ndarray, squared_radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the query rows and leaves [M] of all pairs that no splitting plane separates by the query's radius."""
        rows = np.arange(len(queries))
        nodes = np.zeros(len(queries), int)
        priorities = np.zeros(len(queries), np.float32)  # 0 for a query's own cell, and higher for a farther one
        max_pair_count = _MAX_LEAVES_PER_QUERY * len(queries)
        for axes, thresholds in self._splits:
            offsets = queries.take(rows * queries.shape[1] + axes[nodes]) - thresholds[nodes]
            nodes = 2 * nodes + (offsets >= 0)
            crossing = np.flatnonzero(np.square(offsets) < squared_radii[rows])
            penalties = 1 + np.square(offsets[crossing]) / squared_radii[rows[crossing]]
            rows = np.concatenate([rows, rows[crossing]])
            nodes = np.concatenate([nodes, nodes[crossing] ^ 1])
            priorities = np.concatenate([priorities, priorities[crossing] + penalties])
            if len(rows) > max_pair_count:
                kept = priorities.argpartition(max_pair_count)[:max_pair_count]
                rows, nodes, priorities = rows[kept], nodes[kept], priorities[kept]
        return rows, nodes

    def _search_block(
        self, queries: np.ndarray, leaves: np.ndarray, squared_radii: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if count <= self._leaf_indices.shape[1]:
            own_leaf_distances = np.sort(self._compute_squared_distances(queries, leaves), axis=1)
            squared_radii = np.minimum(squared_radii, own_leaf_distances[:, count - 1] * _RADIUS_MARGIN)
        rows, leaves = self._list_nearby_leaves(queries, squared_radii)
        squared_distances = self._compute_squared_distances(queries[rows], leaves)
        pairs, slots = np.nonzero(squared_distances <= squared_radii[rows, None])
        squared_distances = squared_distances[pairs, slots]
        # The bits of a non-negative float sort as its value does, so one sort orders by row and then by distance.
        order = np.argsort((rows[pairs] << 32) | squared_distances.view(np.int32))
        sorted_rows = rows[pairs[order]]
        ranks = np.arange(len(order)) - np.searchsorted(sorted_rows, np.arange(len(queries)))[sorted_rows]
        is_kept = ranks < count
        kept = order[is_kept]
        distances = np.full((len(queries), count), np.inf, np.float32)
        indices = np.full((len(queries), count), -1)
        distances[sorted_rows[is_kept], ranks[is_kept]] = np.sqrt(squared_distances[kept])
        indices[sorted_rows[is_kept], ranks[is_kept]] = self._leaf_indices[leaves[pairs[kept]], slots[kept]]
        return distances, indices
