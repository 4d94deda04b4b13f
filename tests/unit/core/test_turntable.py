"""Turntables loop without a seam, and frame the subject of an object, of a room and of a scan with a background."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from helpers.scenes import get_dataset_path
from splatward_core import Camera, Splats, read_splats
from splatward_core.scene.turntable import Turntable, plan_turntable


def create_shell(count, radii, gaussian_size, center=(0, 0, 0)):
    """Return opaque Gaussians on an ellipsoid."""
    directions = np.random.default_rng(count).normal(size=(count, 3))
    return Splats.from_arrays(
        positions=directions / np.linalg.norm(directions, axis=1, keepdims=True) * radii + center,
        quats=np.tile([1.0, 0, 0, 0], (count, 1)),
        log_scales=np.full((count, 3), np.log(gaussian_size)),
        opacity_logits=np.full(count, 4.0),
        base_colors=np.full((count, 3), 0.5),
        sh_rest=np.zeros((count, 0, 3)),
    )


def measure_extent(cameras, points):
    """Return the largest distance of `points` from the center of an image, where 1 is its edge."""
    return max(np.abs(camera.project(points)[0] / (camera.cx, camera.cy) - 1).max() for camera in cameras)


@pytest.mark.parametrize("seed", range(3))
def test_every_step_of_a_loop_is_the_same_rotation(seed):
    position, pivot, up = np.random.default_rng(seed).normal(size=(3, 3))
    up /= np.linalg.norm(up)
    cameras = Turntable(Camera.from_look_at(position, pivot, up), pivot, up).create_loop(5)
    step = Rotation.from_rotvec(72 * up, degrees=True).as_matrix()
    for camera, next_camera in zip(cameras, [*cameras[1:], cameras[0]], strict=True):
        assert next_camera.rotation == pytest.approx(step @ camera.rotation)
        assert next_camera.position - pivot == pytest.approx(step @ (camera.position - pivot))


@pytest.mark.parametrize(("size", "scale"), [((160, 90), 1e-3), ((90, 160), 1), ((100, 100), 1e3)])
def test_object_fills_the_image_and_stays_inside_it(size, scale):
    splats = create_shell(2000, np.array([2, 1, 0.5]) * scale, 0.03 * scale, center=(5 * scale, 0, 0))
    cameras = plan_turntable(splats, size).create_loop(30)
    assert 0.75 < measure_extent(cameras, splats.positions) < 1
    assert all(camera.compute_frustum_mask(splats.positions).all() for camera in cameras)


@pytest.mark.parametrize("background_count", [500, 3001])
def test_orbit_stays_inside_a_background_shell(background_count):
    subject = create_shell(3000, 1, 0.03)
    cameras = plan_turntable(subject.concatenate(create_shell(background_count, 8, 0.6)), (100, 100)).create_loop(8)
    assert all(np.linalg.norm(camera.position) < 8 for camera in cameras)
    assert 0.6 < measure_extent(cameras, subject.positions) < 1


@pytest.mark.dataset
@pytest.mark.parametrize(("seed", "stride"), [(0, 1), (5, 1), (2, 13)])
def test_real_room_is_recognized_in_any_row_order(seed, stride):
    splats = read_splats(get_dataset_path("apartment.sog"))
    splats = splats.take(np.random.default_rng(seed).permutation(len(splats))[::stride])
    turntable = plan_turntable(splats, (100, 100), stride=stride)
    assert turntable.camera.position == pytest.approx(turntable.pivot)


def test_camera_turns_in_place_inside_a_room():
    turntable = plan_turntable(create_shell(3000, (4, 1.5, 3), 0.08), (100, 100), "room")
    assert turntable.camera.position == pytest.approx(turntable.pivot)
    assert np.linalg.norm(turntable.pivot / (4, 1.5, 3)) < 0.9


def test_single_gaussian_is_in_view():
    splats = create_shell(1, 1, 0.1)
    camera = plan_turntable(splats, (100, 100)).camera
    assert replace(camera, near=0.1).compute_frustum_mask(splats.positions).all()
