"""The cameras job, and the cameras and coverage that other jobs get."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import splatward
from helpers import layouts
from helpers.scenes import MAP_OFFSET, create_ball_columns, move_to_map, write_ply
from splatward.cli import main
from splatward_core import Camera, read_cameras, write_cameras


def test_jobs_use_the_written_cameras(tmp_path, capsys):
    room_path = tmp_path / "room.ply"
    cameras_path = tmp_path / "cameras.json"
    splatward.write_splats(layouts.create_subject_in_room(), room_path)
    main(["cameras", str(room_path), "-o", str(cameras_path)])
    automatic_paths = splatward.render(room_path, tmp_path / "automatic", resolution=16).files
    given_paths = splatward.render(room_path, tmp_path / "given", resolution=16, cameras=cameras_path).files
    assert f"Coverage: {len(automatic_paths)} cameras reach 9" in capsys.readouterr().out
    assert [path.read_bytes() for path in given_paths] == [path.read_bytes() for path in automatic_paths]

    outside = splatward.cameras(room_path, tmp_path / "outside.json", rig="object")
    assert outside.summary["coverage"] < 0.3
    assert any("cover only" in notice for notice in outside.notices)


def test_paint_over_that_splits_gaussians_keeps_the_cameras(scene, tmp_path):
    image_path = splatward.render(scene, tmp_path / "views", resolution=64).files[0]
    with Image.open(image_path) as image:
        ImageDraw.Draw(image).line([(24, 32), (40, 32)], fill="red", width=2)
        image.save(tmp_path / "painted.png")
    splatward.edit(scene, tmp_path / "edited.ply", gt_image=tmp_path / "painted.png", gt_view=0)
    assert len(splatward.read_splats(tmp_path / "edited.ply")) > len(splatward.read_splats(scene))
    expected = splatward.cameras(scene, tmp_path / "before.json").files[0].read_bytes()
    assert splatward.cameras(tmp_path / "edited.ply", tmp_path / "after.json").files[0].read_bytes() == expected


def test_one_camera_leaves_the_far_side_uncovered(tmp_path):
    sphere = layouts.create_sphere(np.zeros(3), 1, 3000, 0.06)
    sphere.rows["x"][0] = np.nan
    splatward.write_splats(sphere, tmp_path / "sphere.ply")
    camera = Camera.from_look_at(np.array([4.0, 0, 0]), np.zeros(3), np.array([0, 0, 1.0]))
    write_cameras([camera], tmp_path / "front.json")
    result = splatward.cameras(
        tmp_path / "sphere.ply", tmp_path / "out.json", cameras=tmp_path / "front.json", uncovered=tmp_path / "mask.npy"
    )
    mask = np.load(tmp_path / "mask.npy")
    assert 0.2 < result.summary["coverage"] < 0.6
    assert (result.summary["camera_count"], result.summary["step_count"]) == (1, 200)
    assert any("cover only" in notice for notice in result.notices)
    assert mask[sphere.rows["x"] < -0.5].mean() > 0.95
    assert mask[sphere.rows["x"] > 0.6].mean() < 0.05


def test_cameras_are_written_in_the_file_coordinates(tmp_path):
    scene_path = write_ply(tmp_path / "map.ply", move_to_map(create_ball_columns()))
    splatward.cameras(scene_path, tmp_path / "cameras.json")
    positions = np.array([camera.position for camera in read_cameras(tmp_path / "cameras.json")])
    assert np.linalg.norm(positions - MAP_OFFSET, axis=1).max() < 5


@pytest.mark.parametrize(("name", "uncovered"), [("scan.ply", None), ("cameras.json", "scan.ply")])
def test_output_with_another_extension_is_refused(scene, tmp_path, name, uncovered):
    with pytest.raises(splatward.SplatwardError, match=r"scan\.ply can't hold"):
        splatward.cameras(scene, tmp_path / name, uncovered=uncovered and tmp_path / uncovered)
