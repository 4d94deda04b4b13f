"""Tests of `delete --fill` on generated surfaces, whose continuation has a closed form."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import splatward
from helpers.scenes import write_ply
from splatward.editing.fill import fill_holes, pipeline
from splatward.engine.progress import ProgressReporter
from splatward.rendering import Gaussians, render
from splatward_core import Camera, Splats, read_splats, write_cameras, write_splats
from splatward_core.scene.protection_marker import get_protection_state, mark_protected

SPACING = 0.04
GRAY = (0.4, 0.4, 0.4)
RED = (1.0, 0.0, 0.0)
UP = np.array([0.0, 1, 0])


def create_discs(positions, normals, color=GRAY, scale=0.8 * SPACING):
    """Return opaque discs at `positions` [N, 3], whose thin axes are `normals`."""
    count = len(positions)
    normals = np.broadcast_to(normals, (count, 3))
    quats = np.column_stack([1 + normals[:, 2], -normals[:, 1], normals[:, 0], np.zeros(count)])
    log_scales = np.tile(np.log([scale, scale, SPACING / 20]), (count, 1))
    colors = np.broadcast_to(color, (count, 3))
    sh_rest = np.zeros((count, 3, 3))
    return Splats.from_arrays(positions, quats, log_scales, np.full(count, 3.0), colors, sh_rest)


def create_grid(half_size=1.0):
    """Return jittered grid points [N, 3] in the plane z = 0."""
    coordinates = np.arange(-half_size, half_size, SPACING) + SPACING / 2
    points = np.stack(np.meshgrid(coordinates, coordinates), axis=2).reshape(-1, 2)
    points += np.random.default_rng(0).uniform(-0.2, 0.2, points.shape) * SPACING
    return np.pad(points, ((0, 0), (0, 1)))


def create_floor(points=None, color=GRAY):
    return create_discs(create_grid() if points is None else points, (0, 0, 1), color)


def create_sphere(center, radius, color=GRAY):
    count = int(4 * np.pi * radius**2 / SPACING**2)
    heights = 1 - (2 * np.arange(count) + 1) / count
    angles = np.arange(count) * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - heights**2)
    normals = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])
    return create_discs(center + radius * normals, normals, color)


def create_camera(position=(0, 0, 3), target=(0, 0, 0), fov=12):
    return Camera.from_look_at(np.array(position, float), np.array(target, float), UP, fov=fov, size=32)


def select_ball(splats, center=(0, 0, 0), radius=0.3):
    return np.linalg.norm(splats.positions - center, axis=1) < radius


def select_red(splats):
    return splats.base_colors[:, 0] > 0.9


def run_fill(splats, is_deleted, camera=None):
    """Return the fill's result, and the scene after it."""
    gaussians = Gaussians.from_splats(splats)
    progress = ProgressReporter(lambda status: None, bytes)
    result = fill_holes(gaussians, is_deleted, [camera or create_camera()], progress)
    return result, Gaussians.from_splats(splats.take(~is_deleted)).concatenate(result.clones.gaussians)


def assert_shows_gray(gaussians, camera, tolerance=0.05):
    image, _ = render(gaussians, camera, background=(0, 1, 0))
    assert (image - torch.tensor(GRAY)).abs().max() < tolerance


@pytest.mark.parametrize("seed", range(3))
def test_patch_of_a_plane_gets_its_density_and_shape_at_any_pose_and_scale(seed):
    rng = np.random.default_rng(seed)
    rotation = Rotation.random(random_state=seed).as_matrix()
    unit = 100.0 ** (seed - 1)
    grid = create_grid()
    is_deleted = np.linalg.norm(grid - [*rng.uniform(-0.1, 0.1, 2), 0], axis=1) < rng.uniform(0.25, 0.35)
    normal = rotation[:, 2]
    splats = create_discs(unit * grid @ rotation.T, normal)
    splats = splats.with_columns(["scale_0", "scale_1", "scale_2"], splats.log_scales + np.log(unit))
    camera = create_camera(3 * unit * normal)

    result, filled = run_fill(splats, is_deleted, camera)

    added = result.clones.gaussians
    assert 0.8 < len(added) / is_deleted.sum() < 1.6
    assert np.median(np.abs(added.means.numpy() @ normal)) < 0.1 * SPACING * unit
    added_normals = Rotation.from_quat(added.quats.numpy(), scalar_first=True).as_matrix()[:, :, 2]
    assert np.abs(added_normals @ normal).min() > 0.98
    assert np.allclose(added.log_scales.median(0).values, splats.log_scales[0], atol=0.1)
    assert_shows_gray(filled, camera)


def compute_stripes(points):
    return 0.5 + 0.3 * np.sin(points[:, :1] * 2 * np.pi / 0.25)


def test_stripes_continue_through_the_hole():
    grid = create_grid()
    floor = create_floor(grid, compute_stripes(grid))
    added = run_fill(floor, select_ball(floor))[0].clones.gaussians
    expected = compute_stripes(added.means.numpy())
    assert (added.base_colors.numpy() - expected).std() < 0.4 * expected.std()  # A plain color gives 1.


def test_patch_of_a_sphere_follows_its_curvature_and_turns_view_dependent_color():
    sphere = create_sphere((0, 0, 0), 0.7)
    normals = sphere.positions / 0.7
    # In the degree-1 basis (-y, z, -x), these make the red channel brightest along each normal.
    sphere = sphere.with_columns(["f_rest_0", "f_rest_1", "f_rest_2"], 0.1 * normals[:, [1, 2, 0]] * (-1, 1, -1))
    result, _ = run_fill(sphere, select_ball(sphere, (0, 0, 0.7)))
    means = result.clones.gaussians.means.numpy()
    radii = np.linalg.norm(means, axis=1)
    assert np.quantile(np.abs(radii - 0.7), 0.8) < 0.02  # A flat cap would be 0.064 too low.
    directions = 10 * result.clones.gaussians.sh_rest[:, :, 0].numpy()[:, [2, 0, 1]] * (-1, -1, 1)
    assert np.median((directions * means / radii[:, None]).sum(1)) > 0.98


def test_object_against_a_wall_leaves_a_sharp_edge():
    grid = create_grid()
    floor = create_floor(grid[grid[:, 1] > 0])
    wall = create_discs(grid[grid[:, 1] > 0][:, [0, 2, 1]], (0, 1, 0))
    room = floor.concatenate(wall)
    room = room.take(~select_ball(room))
    ball = create_sphere((0, 0, 0), 0.3, RED)
    scene = room.concatenate(ball.take((ball.positions[:, 1:] > 0).all(1)))
    camera = create_camera((0, 2, 2))
    result, filled = run_fill(scene, select_red(scene), camera)
    distances = np.abs(result.clones.gaussians.means.numpy()[:, 1:]).min(1)
    assert np.quantile(distances, 0.8) < SPACING / 2
    assert_shows_gray(filled, camera, tolerance=0.1)


@pytest.mark.parametrize("height", [0.1, 0.35], ids=["touching", "overhanging"])
def test_unscanned_footprint_of_an_object_is_filled(height):
    floor = create_floor()
    ball = create_sphere((0, 0, height), 0.35, RED)
    scene = floor.take(~select_ball(floor, radius=0.33)).concatenate(ball.take(ball.positions[:, 2] > 0))
    result, filled = run_fill(scene, select_red(scene))
    assert result.filled_count == 1
    assert_shows_gray(filled, create_camera())


def test_hole_under_a_low_ceiling_is_filled():
    floor = create_floor()
    scene = floor.concatenate(create_floor(create_grid() + np.array([0, 0, 0.5]), RED))
    camera = create_camera((0, 0, 0.45), fov=60)
    assert_shows_gray(run_fill(scene, select_ball(scene, radius=0.4), camera)[1], camera)


def test_severed_protrusion_gets_a_cap():
    grid = create_grid()
    angles = grid[:, 0] * np.pi
    normals = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(len(grid))])
    tube = create_discs(normals / np.pi + grid[:, 1:2] * (0, 0, 1), normals)
    result, filled = run_fill(tube, tube.positions[:, 2] > 0)
    means = result.clones.gaussians.means.numpy()
    assert np.median(means[:, 2]) > -1.75 * SPACING  # The tube's last ring is at -0.5 * SPACING.
    assert np.linalg.norm(means[:, :2], axis=1).max() < 1 / np.pi
    assert np.quantile(np.abs(means[:, 2]), 0.9) < 3 * SPACING
    assert_shows_gray(filled, create_camera(fov=7), tolerance=0.1)


def test_separate_holes_are_filled_up_to_the_limit(monkeypatch):
    floor = create_floor()
    centers = [(-0.5, 0, 0), (0.5, 0, 0)]
    is_deleted = select_ball(floor, centers[0], 0.2) | select_ball(floor, centers[1], 0.2)
    result, filled = run_fill(floor, is_deleted)
    assert result.filled_count == 2
    for center in centers:
        assert_shows_gray(filled, create_camera(target=center))
    monkeypatch.setattr(pipeline, "MAX_RIM_COUNT", 1)
    result, _ = run_fill(floor, is_deleted)
    assert (result.filled_count, result.skipped_count) == (1, 1)


@pytest.mark.parametrize("height", [0.0, 0.4, 3.0], ids=["on", "near", "far"])
def test_nothing_is_added_to_an_intact_floor(height):
    ball = create_sphere((0, 0, height), 0.3, RED)
    scene = create_floor().concatenate(ball.take(ball.positions[:, 2] > 0))
    assert run_fill(scene, select_red(scene))[0].filled_count == 0


def test_floaters_do_not_close_an_opening():
    floor = create_floor()
    floaters = create_discs(np.random.default_rng(0).uniform(-0.5, 0.5, (40, 3)), (0, 0, 1), RED, scale=0.01)
    scene = floor.take(~select_ball(floor)).concatenate(floaters)
    assert run_fill(scene, select_red(scene))[0].filled_count == 0


def test_cut_at_the_border_does_not_extend_the_surface():
    floor = create_floor()
    result, _ = run_fill(floor, floor.positions[:, 0] > 0)
    assert (result.clones.gaussians.means[:, 0] < SPACING).all()


@pytest.mark.parametrize("positions", [np.zeros((50, 3)), np.arange(50)[:, None] * np.ones(3)], ids=["point", "line"])
def test_degenerate_scene_has_nothing_to_fill(positions):
    assert run_fill(create_floor(positions), np.arange(50) % 2 == 0)[0].filled_count == 0


def test_unselected_gaussian_of_the_deleted_color_is_covered():
    grid = create_grid()
    is_label = np.linalg.norm(grid, axis=1) < 0.3
    residue = create_discs(np.array([[0.25, 0, 0.01]]), (0, 0, 1), RED, scale=0.1)
    scene = create_floor(grid, np.where(is_label[:, None], RED, GRAY)).concatenate(residue)
    result, filled = run_fill(scene, np.append(is_label, False))
    assert result.residue_count == 1
    for position in [(0, 0, 3), (2, 0, 2), (-2, 0, 2)]:
        image, _ = render(filled, create_camera(position, (0.25, 0, 0)))
        assert (image[..., 0] - image[..., 1]).max() < 0.2  # The residue alone gives 0.95.


def test_remaining_half_of_a_painted_stripe_is_not_covered():
    grid = create_grid()
    is_stripe = (np.abs(grid[:, 1]) < 0.12) & (grid[:, 0] > 0)
    floor = create_floor(grid, np.where(is_stripe[:, None], RED, GRAY))
    _, filled = run_fill(floor, select_ball(floor))
    image, _ = render(filled, create_camera(target=(0.36, 0, 0), fov=2))
    assert (image.mean((0, 1)) - torch.tensor(RED)).abs().max() < 0.1


def delete_with_fill(directory, scene_path, is_deleted, output_name="filled.ply", offset=(0, 0, 0)):
    np.save(directory / "mask.npy", is_deleted)
    write_cameras([replace(create_camera(), position=np.add((0, 0, 3.0), offset))], directory / "cameras.json")
    inputs = {"mask": directory / "mask.npy", "cameras": directory / "cameras.json"}
    result = splatward.delete(scene_path, directory / output_name, fill=True, gt_view=0, **inputs)
    return read_splats(directory / output_name), result.summary["report"]


def test_job_keeps_other_rows_and_gives_new_ones_their_extra_columns_reproducibly(tmp_path):
    floor = create_floor(create_grid(0.6))
    is_deleted = select_ball(floor, radius=0.2)
    offset = (500_000.0, 4_000_000.0, 100.0)
    columns = {name: floor.rows[name].copy() for name in floor.column_names}
    columns |= dict(zip("xyz", (floor.file_positions + offset).T, strict=True))
    columns["segment"] = np.where(is_deleted, 9, 7).astype("u1")
    columns["x"][0] = np.nan
    columns["segment"][0] = 9
    scene_path = write_ply(tmp_path / "scene.ply", columns)

    filled, report = delete_with_fill(tmp_path, scene_path, is_deleted, offset=offset)

    expected = read_splats(scene_path).rows[~is_deleted]
    assert filled.rows[: len(expected)].tobytes() == expected.tobytes()
    added = filled.take(np.arange(len(expected), len(filled)))
    assert set(added.rows["segment"]) == {7}
    assert np.linalg.norm(added.file_positions - offset, axis=1).max() < 0.3
    assert report[1] == f"Filled 1 hole with {len(added)} new Gaussians."
    repeated, _ = delete_with_fill(tmp_path, scene_path, is_deleted, "repeated.ply", offset)
    assert repeated.rows.tobytes() == filled.rows.tobytes()


def test_filled_protected_asset_is_marked_as_changed(tmp_path):
    floor = create_floor(create_grid(0.6))
    write_splats(mark_protected(floor, draft=False), tmp_path / "scene.ply")
    filled, _ = delete_with_fill(tmp_path, tmp_path / "scene.ply", select_ball(floor, radius=0.2))
    assert get_protection_state(filled) == "changed"


def test_job_reports_that_nothing_was_filled(tmp_path):
    scene = create_floor(create_grid(0.3)).concatenate(create_sphere((0, 0, 1), 0.1, RED))
    write_splats(scene, tmp_path / "scene.ply")
    filled, report = delete_with_fill(tmp_path, tmp_path / "scene.ply", select_red(scene))
    assert filled.rows.tobytes() == scene.rows[~select_red(scene)].tobytes()
    assert report[1].startswith("Nothing was filled")
