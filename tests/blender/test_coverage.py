"""Place Rig with and without a backend, and Show Uncovered."""

import bpy
import numpy as np
import pytest
from bpy_helpers import activate, import_columns, list_label_texts, read_job_inputs, select_first_points
from offscreen import draw_viewport

from helpers.scenes import create_ball_columns

SIZE = (64, 48)


def add_camera_for_asset(asset):
    """List a camera on `asset` that looks at the origin along the y axis."""
    bpy.ops.object.camera_add(location=(0, -5, 0), rotation=(np.pi / 2, 0, 0))
    camera_object = bpy.context.active_object
    activate(asset)
    bpy.ops.splatward.use_selected_cameras()
    return camera_object


@pytest.fixture
def camera(ball):
    return add_camera_for_asset(ball)


@pytest.fixture
def list_coverage_texts(draw_ui):
    def list_texts():
        bpy.context.view_layer.update()
        return [text for text in list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_cameras)) if "Coverage" in text]

    return list_texts


def test_rig_is_the_jobs_and_follows_a_move_during_the_job(
    ball, addon, core, press_button, run_timers, list_coverage_texts, monkeypatch
):
    job_cameras = []
    read_cameras = core.read_cameras
    monkeypatch.setattr(core, "read_cameras", lambda path: job_cameras.extend(read_cameras(path)) or job_cameras)
    original = addon.data.snapshot.take_snapshot(bpy.context, ball).to_splats()
    press_button("place_rig")
    ball.location = (4, 0, 1)
    ball.rotation_euler.z = 1
    run_timers()
    splats, cameras = read_job_inputs(addon, ball)
    for actual, expected in zip(cameras, job_cameras, strict=True):
        assert actual.project(splats.positions)[0] == pytest.approx(expected.project(original.positions)[0], abs=0.05)
    assert f"{len(cameras)} cameras" in list_coverage_texts()[0]


def test_place_rig_without_a_backend_places_an_orbit_and_says_so(
    ball, isolated_home, monkeypatch, tmp_path, draw_ui, list_coverage_texts
):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bpy.ops.splatward.place_rig() == {"FINISHED"}
    assert len(ball.splatward.cameras) == 24
    texts = list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_main))
    assert any(text.startswith("Placed 24 evenly spaced cameras around the asset") for text in texts)
    assert list_coverage_texts() == []


def test_coverage_of_the_rig_is_not_shown_for_a_list_with_other_cameras(camera, list_coverage_texts):
    bpy.ops.splatward.place_rig()
    assert list_coverage_texts() == []


@pytest.mark.parametrize("mode", ["SPLATS", "POINTS"])
def test_show_uncovered_tints_only_the_rows_of_the_mask(mode, addon, core, export_active, monkeypatch, tmp_path):
    columns = create_ball_columns(size=0.03)
    columns["opacity"][:5] = np.nan  # neither renderer draws these rows, so its indices differ from the mask's
    asset = import_columns(tmp_path / "a.ply", columns)
    camera_object = add_camera_for_asset(asset)
    is_right = addon.data.asset.read_world_positions(bpy.context, asset)[:, 0] > 0.3
    monkeypatch.setattr(core, "read_mask", lambda path, count: is_right)
    bpy.context.scene.splatward.view.mode = mode
    select_first_points(asset, 10)
    expected_rows = export_active().rows.tobytes()

    untinted = draw_viewport(addon, camera_object, SIZE)
    bpy.ops.splatward.show_uncovered()
    red_loss = (untinted - draw_viewport(addon, camera_object, SIZE))[..., 0]
    left_loss, right_loss = np.split(red_loss, 2, axis=1)
    assert not left_loss.any()
    assert right_loss.max() > 0.2
    assert np.flatnonzero(addon.data.mesh_storage.read_selection(asset.data)).tolist() == list(range(10))
    assert export_active().rows.tobytes() == expected_rows
    bpy.ops.splatward.hide_uncovered()
    assert np.array_equal(draw_viewport(addon, camera_object, SIZE), untinted)


@pytest.mark.parametrize("change", ["selection", "camera pose", "lens", "camera list", "transform", "vertex"])
def test_tint_survives_only_a_change_of_the_selection(change, ball, camera, addon, list_coverage_texts):
    bpy.ops.splatward.show_uncovered()
    assert addon.data.coverage.request_tinted_coverage(bpy.context, ball)
    if change == "selection":
        addon.data.selection.select_points(ball, np.arange(300) < 10)
    elif change == "camera pose":
        camera.location.x += 1
    elif change == "lens":
        camera.data.lens = 20
    elif change == "camera list":
        bpy.ops.splatward.remove_camera()
    elif change == "transform":
        ball.rotation_euler.z += 1
    else:
        ball.data.vertices[0].co.x += 1
    is_kept = change == "selection"
    assert bool(list_coverage_texts()) == is_kept
    assert bool(addon.data.coverage.request_tinted_coverage(bpy.context, ball)) == is_kept
