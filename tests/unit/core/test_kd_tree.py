"""The core's nearest-neighbor search agrees with scipy's."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from splatward_core.scene.kd_tree import KdTree


@pytest.mark.parametrize("point_count", [1, 3, 24, 25, 1000, 3333])
@pytest.mark.parametrize("max_distance", [0.2, np.inf])
def test_neighbors_equal_those_of_scipy(point_count, max_distance):
    rng = np.random.default_rng(point_count)
    points = rng.standard_t(3, (point_count, 3))
    queries = rng.normal(size=(300, 3))
    distances, indices = KdTree(points).find_nearest(queries, 4, max_distance)
    expected_distances, expected_indices = KDTree(points).query(queries, 4, distance_upper_bound=max_distance)
    np.testing.assert_allclose(distances, expected_distances, rtol=1e-4)
    np.testing.assert_array_equal(indices, np.where(expected_indices == point_count, -1, expected_indices))


def test_coincident_points_are_found_at_distance_zero():
    points = np.concatenate([np.zeros((20_000, 3)), np.random.default_rng(0).normal(size=(100, 3))])
    distances, indices = KdTree(points).find_nearest(points[-3000:], 1)
    assert not distances.any()
    np.testing.assert_array_equal(points[indices[:, 0]], points[-3000:])
