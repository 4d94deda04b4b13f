"""The operators of the Tidy panel."""

import bpy
import numpy as np
import pytest
from bpy_helpers import import_asset, import_columns, select_first_points, set_transform
from offscreen import add_camera_for, compute_psnr, draw_viewport

from helpers.scenes import create_ball_columns, get_dataset_path


def test_deleting_selected_floaters_leaves_the_rest_bit_identical(export_active, tmp_path):
    columns = create_ball_columns(3000) | {"label": np.arange(3000, dtype="u4"), "time": np.linspace(0, 1, 3000)}
    columns["x"][:5] += [8, 9, 20, 30, -40]
    mesh_name = import_columns(tmp_path / "a.ply", columns).data.name
    original = export_active()
    bpy.ops.splatward.select_floaters()
    bpy.ops.splatward.delete_selected()
    assert export_active().rows.tobytes() == original.rows[5:].tobytes()
    assert bpy.data.meshes.keys() == [mesh_name]
    with pytest.raises(RuntimeError, match="No point of a is selected"):
        bpy.ops.splatward.delete_selected()


def crop_to_positive_z():
    bpy.ops.splatward.add_crop_box()
    box = bpy.context.scene.splatward.tidy.box
    box.location = (0, 5, 0)
    box.scale = (5, 9, 9)
    box.rotation_euler.z = np.pi / 2
    bpy.ops.splatward.crop()


def test_crop_keeps_the_points_in_a_rotated_box(ball, export_active):
    original = export_active()
    crop_to_positive_z()
    assert export_active().rows.tobytes() == original.rows[original.rows["z"] > 0].tobytes()


def test_crop_is_available_while_its_box_is_active(ball, export_active):
    original = export_active()
    bpy.ops.splatward.add_crop_box()
    box = bpy.context.scene.splatward.tidy.box
    box.location = (0, 5, 0)
    box.scale = (9, 5, 9)
    bpy.context.view_layer.objects.active = box
    assert bpy.types.SPLATWARD_PT_tidy.poll(bpy.context)
    bpy.ops.splatward.crop()
    assert bpy.context.active_object == ball
    assert export_active().rows.tobytes() == original.rows[original.rows["z"] > 0].tobytes()


def test_active_box_does_not_crop_a_hidden_asset(ball):
    bpy.ops.splatward.add_crop_box()
    bpy.context.view_layer.objects.active = bpy.context.scene.splatward.tidy.box
    ball.hide_set(True)
    assert not bpy.ops.splatward.crop.poll()


def test_undo_clears_the_message_of_the_last_operation(ball, runtime_state):
    bpy.ops.ed.undo_push(message="Import")
    crop_to_positive_z()
    bpy.ops.ed.undo_push(message="Crop")
    runtime_state.info_message = "Deleted 150 of 300 Gaussians."
    bpy.ops.ed.undo()
    assert runtime_state.info_message == ""


def test_crop_does_not_change_a_linked_duplicate(ball):
    duplicate = ball.copy()
    bpy.context.scene.collection.objects.link(duplicate)
    crop_to_positive_z()
    assert len(ball.data.vertices) < 300
    assert len(duplicate.data.vertices) == 300


@pytest.mark.dataset
def test_level_restores_the_ground_of_a_tilted_scan(export_active):
    asset = import_asset(get_dataset_path("playbot.ply"))
    bpy.ops.splatward.level()
    expected_heights = export_active().positions[:, 1]
    height_range = float(np.ptp(expected_heights))
    asset.rotation_euler.rotate_axis("X", 0.4)
    asset.location.z = 3
    bpy.ops.splatward.level()
    assert export_active().positions[:, 1] == pytest.approx(expected_heights, abs=0.01 * height_range)
    assert np.mean(np.abs(expected_heights) < 0.03 * height_range) > 0.2


def test_level_rejects_selected_floaters_without_moving_the_asset(tmp_path):
    columns = create_ball_columns(3000)
    columns["x"][:5] = [8, -9, 20, 3, -14]
    columns["z"][:5] = [7, 12, -9, -15, -6]
    columns["y"][:5] = columns["z"][:5] * np.tan(np.radians(44))
    asset = import_columns(tmp_path / "a.ply", columns)
    expected_matrix = asset.matrix_world.copy()
    bpy.ops.splatward.select_floaters()
    with pytest.raises(RuntimeError, match="5 selected points are not the ground: they are floaters"):
        bpy.ops.splatward.level()
    assert asset.matrix_world == expected_matrix


def test_level_warns_when_a_selection_rotates_the_asset_far(tmp_path, capfd):
    columns = create_ball_columns(3000)
    columns["y"][:1000] = 1
    asset = import_columns(tmp_path / "a.ply", columns)
    asset.rotation_euler.x += np.radians(40)
    select_first_points(asset, 1000)
    bpy.ops.splatward.level()
    assert "Warning: Rotated by 40.0° to level the 1,000 selected points" in capfd.readouterr().out


VIEW_SIZE = (64, 48)


def test_select_matching_combines_the_panel_criteria_with_the_selection(ball, addon, export_active):
    is_faint = export_active().rows["opacity"] < 0
    select_first_points(ball, 100)
    bpy.context.scene.splatward.tidy.opacity_below = 0.5
    bpy.ops.splatward.select_matching(mode="SUBTRACT")
    expected_mask = (np.arange(300) < 100) & ~is_faint
    assert addon.data.mesh_storage.read_selection(ball.data).tolist() == expected_mask.tolist()


@pytest.mark.parametrize("mode", ["SPLATS", "POINTS"])
def test_previews_of_a_crop_and_a_grade_match_their_result(mode, ball, addon):
    bpy.context.scene.splatward.view.mode = mode
    camera = add_camera_for(addon, ball)
    original_image = draw_viewport(addon, camera, VIEW_SIZE)
    tidy = bpy.context.scene.splatward.tidy
    tidy.exposure = -1
    tidy.temperature = 0.3
    bpy.ops.splatward.add_crop_box()
    tidy.box.location.z += 1
    bpy.context.view_layer.update()
    preview_image = draw_viewport(addon, camera, VIEW_SIZE)
    bpy.ops.splatward.crop()
    bpy.ops.splatward.apply_colour()
    assert compute_psnr(preview_image, original_image) < 25
    assert compute_psnr(preview_image, draw_viewport(addon, camera, VIEW_SIZE)) > (50 if mode == "SPLATS" else 35)


def test_filter_preview_tints_only_while_something_matches(ball, addon):
    camera = add_camera_for(addon, ball)
    original_image = draw_viewport(addon, camera, VIEW_SIZE)
    tidy = bpy.context.scene.splatward.tidy
    tidy.size_above = 0.001
    red, green, _ = draw_viewport(addon, camera, VIEW_SIZE).mean(axis=(0, 1))
    assert green > 2 * red
    tidy.size_above = 99
    assert compute_psnr(draw_viewport(addon, camera, VIEW_SIZE), original_image) > 60


def test_apply_colour_keeps_the_geometry_and_the_other_attributes(ball, export_active):
    set_transform(ball)
    bpy.ops.object.transform_apply()
    ball.data.attributes.new("weight", "FLOAT", "POINT").data[7].value = 3
    original = export_active()
    bpy.ops.splatward.apply_colour(exposure=2.2)
    graded = export_active()
    assert graded.base_colors == pytest.approx(2 * original.base_colors, abs=1e-5)
    assert graded.sh_rest == pytest.approx(2 * original.sh_rest, abs=1e-5)
    for name in ("x", "scale_1", "rot_2", "opacity"):
        assert graded.rows[name].tobytes() == original.rows[name].tobytes()
    assert ball.data.attributes["weight"].data[7].value == 3


def test_decimate_keeps_an_asset_at_its_map_coordinates(export_active, tmp_path):
    columns = create_ball_columns()
    columns["x"] = columns["x"].astype(float) + 5e6
    import_columns(tmp_path / "a.ply", columns)
    bpy.ops.splatward.decimate(count=100)
    assert export_active().file_positions[:, 0] == pytest.approx(np.full(100, 5e6), abs=1)
    with pytest.raises(RuntimeError, match="has 100 Gaussians"):
        bpy.ops.splatward.decimate(count=100)


def test_update_fails_cleanly_if_the_asset_changes_meanwhile(ball, addon, core, export_active):
    splats = export_active()
    update = addon.data.asset_update.AssetUpdate(bpy.context, ball)
    task = update.replace_splats(splats.take(np.arange(10)), np.arange(10))
    while len(bpy.data.meshes) == 1:
        next(task)
    ball.data.vertices[0].co.x += 1
    bpy.context.view_layer.update()
    with pytest.raises(core.SplatwardError, match="was changed"):
        core.run_blocking(task)
    assert [len(mesh.vertices) for mesh in bpy.data.meshes] == [300]
