"""Nearest-neighbor search and floater detection among coincident points."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from helpers.scenes import create_ball_columns, get_positions, write_ply
from splatward.ops import nearest
from splatward_core import find_floaters, read_splats

# 300 distinct points and 500 at the origin, shuffled.
PADDED_POSITIONS = np.pad(get_positions(create_ball_columns()), ((0, 500), (0, 0)))
POINTS = np.random.default_rng(0).permutation(PADDED_POSITIONS).astype("f4")


@pytest.mark.parametrize("count", [1, 8, 1000])
@pytest.mark.parametrize("queries", [POINTS, POINTS[::3] + 0.01], ids=["the points", "others"])
def test_the_nearest_points_are_those_of_an_exhaustive_search(queries, count):
    distances, rows = nearest.find_nearest(queries, POINTS, count)
    all_distances = cdist(queries, POINTS)
    np.testing.assert_allclose(distances, np.sort(all_distances, axis=1)[:, :count])
    np.testing.assert_allclose(distances, np.take_along_axis(all_distances, rows, axis=1))


def test_coincident_points_add_no_work_to_the_tree(monkeypatch):
    sizes = []

    class MeasuredTree(KDTree):
        def query(self, queries, **options):
            sizes.append((self.n, len(queries)))
            return super().query(queries, **options)

    monkeypatch.setattr(nearest, "KDTree", MeasuredTree)
    nearest.find_nearest(POINTS, POINTS, 8)
    assert sizes == [(300 + 8, 300 + 1)]


@pytest.fixture
def padded_scene(tmp_path):
    """A ball with one floater in row 0, and 20,000 padding rows at the position of row 1."""
    values = create_ball_columns(2000, size=0.02)
    values["x"][0], values["opacity"][:2] = 9, 3
    padded = {name: np.append(column, np.repeat(column[1], 20_000)) for name, column in values.items()}
    return read_splats(write_ply(tmp_path / "a.ply", padded))


def test_padding_rows_do_not_make_floaters_of_the_surface(padded_scene):
    assert np.flatnonzero(find_floaters(padded_scene)).tolist() == [0]


def test_padding_rows_do_not_inflate_the_floater_grid(padded_scene):
    tracemalloc.start()
    try:
        find_floaters(padded_scene)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
