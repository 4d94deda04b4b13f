"""Floater detection and ground plane fitting."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from splatward.cli.demo import create_vase
from splatward_core import Splats, SplatwardError, find_floaters, fit_ground_plane

SMALL_SCALE = 0.004
ROOM_POINT_COUNT = 14_000
FIRST_CEILING_INDEX = 3000


def create_splats(positions, scales):
    """Return opaque, axis-aligned Gaussians. `scales` is broadcast to [N, 3]."""
    count = len(positions)
    return Splats.from_arrays(
        positions,
        quats=np.tile([1, 0, 0, 0], (count, 1)),
        log_scales=np.log(np.broadcast_to(scales, (count, 3))),
        opacity_logits=np.full(count, 2),
        base_colors=np.full((count, 3), 0.5),
    )


def create_vase_on_sparse_grid(grid_scales):
    """Return a vase and a planar grid of 144 Gaussians that are 0.5 apart and have `grid_scales`."""
    vase = create_splats(create_vase(20_000).positions, SMALL_SCALE)
    grid_points = np.mgrid[-3:3:0.5, 0:1, -3:3:0.5].reshape(3, -1).T
    return vase.concatenate(create_splats(grid_points, grid_scales))


def test_sparse_surface_of_large_gaussians_has_no_floaters():
    assert not find_floaters(create_vase_on_sparse_grid((0.25, SMALL_SCALE, 0.25))).any()


def test_sparse_grid_of_small_gaussians_is_floaters():
    assert find_floaters(create_vase_on_sparse_grid(SMALL_SCALE)).sum() > 120


@pytest.mark.parametrize(("seed", "count", "scale"), [(0, 800, 1), (1, 20_000, 1e-3), (2, 60_000, 500)])
def test_floaters_are_the_outliers_and_small_clusters_at_any_scale(seed, count, scale):
    rng = np.random.default_rng(seed)
    first_object = create_vase(count).positions
    second_object = np.add(first_object, (9, 0, 0))
    outliers = rng.normal(size=(count // 100, 3))
    outliers *= rng.uniform(4, 400, (len(outliers), 1)) / np.linalg.norm(outliers, axis=1, keepdims=True)
    small_cluster = rng.normal((0, 0, 3), 0.01, (count // 300, 3))
    points = np.concatenate([first_object, second_object, outliers, small_cluster, [[np.nan, 0, 0]]])
    floater_mask = find_floaters(create_splats((points + 7) * scale, SMALL_SCALE * scale))
    assert not floater_mask[: 2 * count].any()
    assert floater_mask[2 * count :].mean() > 0.97


def create_tilted_room(seed):
    """Return the points of a room whose wall is its largest plane, and the rotation that was applied to them."""
    rng = np.random.default_rng(seed)
    floor, ceiling, wall, clutter = (rng.uniform(-1, 1, (count, 3)) for count in (3000, 3000, 6000, 2000))
    floor[:, 2] = -1
    ceiling[:, 2] = 1
    wall[:, 0] = 1
    tilt = Rotation.from_rotvec(rng.uniform(-0.35, 0.35, 3))
    points = np.concatenate([floor, ceiling, wall, clutter]) + rng.normal(0, 0.003, (ROOM_POINT_COUNT, 3))
    return tilt.apply(points), tilt


@pytest.mark.parametrize("seed", range(4))
def test_detected_ground_of_a_tilted_room_is_its_floor(seed):
    points, tilt = create_tilted_room(seed)
    plane = fit_ground_plane(points, np.zeros(len(points), bool))
    assert plane.normal == pytest.approx(tilt.apply([0, 0, 1]), abs=0.01)
    assert plane.point @ plane.normal == pytest.approx(-1, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_normal_of_a_selected_ceiling_points_into_the_room(seed):
    points, tilt = create_tilted_room(seed)
    selection = np.zeros(len(points), bool)
    selection[FIRST_CEILING_INDEX : FIRST_CEILING_INDEX + 50] = True
    assert fit_ground_plane(points, selection).normal == pytest.approx(tilt.apply([0, 0, -1]), abs=0.01)


@pytest.mark.parametrize(
    ("selected_count", "expected_message"), [(0, "No ground was found"), (9, "do not lie flat"), (2, "one line")]
)
def test_points_without_a_plane_are_rejected(selected_count, expected_message):
    points = np.random.default_rng(0).normal(size=(5000, 3))
    with pytest.raises(SplatwardError, match=expected_message):
        fit_ground_plane(points, np.arange(len(points)) < selected_count)


def append_selection(scan, selected):
    """Return the arguments of `fit_ground_plane` for `scan` [N, 3] with `selected` [M, 3] appended and selected."""
    points = np.concatenate([scan, selected])
    return points, np.arange(len(points)) >= len(scan)


def create_upright_vase():
    """Return the centers of a vase with no ground, whose base is a ring of radius 0.163 at z = -0.5."""
    return create_vase(5000).positions[:, [0, 2, 1]] * (1, 1, -1)


def create_planar_points(center, tilt_degrees, radius):
    """Return five points on a circle around `center`, tilted about the x axis."""
    angles = np.arange(5) * 2 * np.pi / 5
    circle = radius * np.column_stack([np.cos(angles), np.sin(angles), np.zeros(5)])
    return Rotation.from_euler("x", tilt_degrees, degrees=True).apply(circle) + center


@pytest.mark.parametrize(
    ("center", "tilt_degrees", "radius", "expected_reason"),
    [
        pytest.param((0, 0, 0), 44, 3, "floaters", id="floaters around the scan"),
        pytest.param((0, 2, 2), 44, 0.02, "floaters", id="one cluster of floaters"),
        pytest.param((0, 0, -0.5), 0, 3, "floaters", id="floaters in the plane of the base"),
        pytest.param((0, 0, 0), 44, 0.3, "cuts through", id="a section of the scan"),
        pytest.param((0, 0, -0.6), 0, 0.15, "neither a surface", id="floaters just below the scan"),
    ],
)
def test_implausible_selection_is_rejected_as_the_ground(center, tilt_degrees, radius, expected_reason):
    points, selection = append_selection(create_upright_vase(), create_planar_points(center, tilt_degrees, radius))
    with pytest.raises(SplatwardError, match=f"5 selected points are not the ground: .*{expected_reason}"):
        fit_ground_plane(points, selection)


def test_base_of_a_scan_without_ground_is_accepted():
    points, selection = append_selection(create_upright_vase(), create_planar_points((0, 0, -0.5), 0, 0.163))
    tilt = Rotation.from_euler("y", 70, degrees=True)
    assert fit_ground_plane(tilt.apply(points), selection).normal == pytest.approx(tilt.apply([0, 0, 1]), abs=1e-6)


def create_room_with_panel(tilt_degrees):
    """Return the points of a filled room with a flat panel at its center, and the panel as the selection."""
    rng = np.random.default_rng(0)
    panel = rng.uniform(-0.4, 0.4, (500, 3)) * (1, 1, 0)
    panel = Rotation.from_euler("x", tilt_degrees, degrees=True).apply(panel)
    return append_selection(rng.uniform(-1, 1, (4000, 3)), panel)


def test_nearly_level_table_top_is_accepted_as_the_ground():
    expected_normal = Rotation.from_euler("x", 5, degrees=True).apply([0, 0, 1])
    assert fit_ground_plane(*create_room_with_panel(5)).normal == pytest.approx(expected_normal, abs=1e-6)


def test_sloping_panel_inside_a_room_is_rejected_as_the_ground():
    with pytest.raises(SplatwardError, match="cuts through the scan"):
        fit_ground_plane(*create_room_with_panel(44))


def test_selected_point_without_a_finite_position_is_rejected():
    points, selection = append_selection(create_upright_vase(), np.full((3, 3), np.nan))
    with pytest.raises(SplatwardError, match="no finite position"):
        fit_ground_plane(points, selection)
