"""Camera projection, cameras.json files, and the automatic and user-supplied camera rigs."""

import json

import numpy as np
import pytest

from helpers.scenes import get_dataset_path
from splatward.cli.demo import create_vase
from splatward_core import Camera, Splats, SplatwardError, create_automatic_rig, read_cameras, write_cameras
from splatward_core.scene.camera_rig import create_rig_from_cameras

CAMERA_JSON = {"width": 100, "height": 80, "fx": 50, "fy": 50, "position": [0, 0, -2], "rotation": np.eye(3).tolist()}


def create_gray_splats(positions):
    count = len(positions)
    return Splats.from_arrays(
        positions,
        quats=np.tile([1, 0, 0, 0], (count, 1)),
        log_scales=np.full((count, 3), -3),
        opacity_logits=np.full(count, 3),
        base_colors=np.full((count, 3), 0.5),
    )


def get_camera_positions(cameras):
    return np.array([camera.position for camera in cameras])


def create_camera_on_z_axis(target_z):
    return Camera.from_look_at(np.array([0, 0, 3.0]), np.array([0, 0, target_z]), up=np.array([0, -1.0, 0]))


@pytest.fixture(scope="module")
def vase():
    return create_vase(2000)


@pytest.mark.dataset
def test_inria_cameras_face_the_scene_center():
    cameras = read_cameras(get_dataset_path("cameras/inria_cameras.json"))
    center = get_camera_positions(cameras).mean(axis=0, keepdims=True)
    center_depths = np.concatenate([camera.project(center)[1] for camera in cameras])
    assert len(cameras) == 102
    assert np.mean(center_depths > 0) > 0.9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_camera_projects_by_opencv_convention_after_a_round_trip(encoding, tmp_path):
    (tmp_path / "input.json").write_text(json.dumps([CAMERA_JSON]), encoding)
    write_cameras(read_cameras(tmp_path / "input.json"), tmp_path / "output.json")
    (camera,) = read_cameras(tmp_path / "output.json")
    pixels, depths = camera.project(np.array([[1.0, -0.4, 0]]))
    assert pixels.tolist() == [[75, 30]]
    assert depths.tolist() == [2]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "not JSON"),
        ('{"frames": []}', "not a list of cameras"),
        (json.dumps([{"width": 1}]), "has no 'height'"),
        (json.dumps([CAMERA_JSON | {"fx": 0}]), "must be positive"),
        (json.dumps([CAMERA_JSON | {"width": 10**9}]), "its size"),
        (json.dumps([CAMERA_JSON | {"rotation": np.ones((3, 3)).tolist()}]), "not a rotation"),
    ],
)
def test_invalid_cameras_file_is_rejected_with_its_cause(content, expected_message, tmp_path):
    (tmp_path / "cameras.json").write_text(content)
    with pytest.raises(SplatwardError, match=expected_message):
        read_cameras(tmp_path / "cameras.json")


def test_floaters_do_not_move_the_rig():
    splats = create_vase(5000)
    floaters = create_gray_splats(np.random.default_rng(0).normal(0, 30, (150, 3)))
    expected = get_camera_positions(create_automatic_rig(splats).training)
    actual = get_camera_positions(create_automatic_rig(splats.concatenate(floaters)).training)
    assert actual == pytest.approx(expected, abs=0.1)


def assert_four_distinct_held_out_views(rig):
    offsets = get_camera_positions(rig.training)[:, None] - get_camera_positions(rig.held_out)
    assert len(rig.held_out) == 4
    assert np.linalg.norm(offsets, axis=2).min() > 0.03


def test_automatic_held_out_views_are_not_training_views(vase):
    assert_four_distinct_held_out_views(create_automatic_rig(vase))


@pytest.mark.parametrize("camera_count", [1, 5, 40])
def test_held_out_views_of_user_cameras_are_not_training_views(vase, camera_count):
    cameras = create_automatic_rig(vase, views=camera_count).training
    assert_four_distinct_held_out_views(create_rig_from_cameras(vase, cameras))


def test_camera_that_faces_away_is_omitted(vase):
    facing_camera = create_camera_on_z_axis(target_z=0.0)
    rig = create_rig_from_cameras(vase, [create_camera_on_z_axis(target_z=9.0), facing_camera])
    assert rig.training == [facing_camera]


def test_rig_whose_cameras_all_face_away_is_rejected(vase):
    with pytest.raises(SplatwardError, match="None of the cameras"):
        create_rig_from_cameras(vase, [create_camera_on_z_axis(target_z=9.0)])
