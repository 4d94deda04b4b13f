"""Edit Asset, its GT images and candidates, and the jobs on a selected part."""

import subprocess
import tempfile

import bpy
import numpy as np
import pytest
from bpy_helpers import (
    activate,
    delete_first_points_in_edit_mode,
    import_asset,
    list_drawn_assets,
    read_pixels,
    save_and_reopen,
    save_uncompressed,
    select_first_points,
    set_render_size,
)

from helpers.scenes import ROOT

RED = (0.9, 0.1, 0.1, 1)
PAINTED_PIXELS = np.s_[30:42, 58:70]
CREATE_DATA_CODE = """
import sys, splatward, splatward.cli.demo
from helpers import tiny_editor
tiny_editor.create_pipeline().save_pretrained(sys.argv[1])
splatward.write_splats(splatward.cli.demo.create_vase(8000), sys.argv[1] + '/vase.ply')
"""


@pytest.fixture(scope="module")
def data_directory(addon, tmp_path_factory):
    """Use the backend's Python to write `vase.ply`, and random weights of the editor's architecture."""
    directory = tmp_path_factory.mktemp("data")
    subprocess.run(["python", "-c", CREATE_DATA_CODE, directory], cwd=ROOT / "tests", check=True)
    return directory


@pytest.fixture
def vase(data_directory):
    """Import the vase, and give it a GT view of 128×96 pixels from the front."""
    bpy.ops.object.camera_add(location=(0, -2.2, 0), rotation=(np.pi / 2, 0, 0))
    bpy.context.scene.camera = bpy.context.active_object
    set_render_size((800, 600))
    asset = import_asset(data_directory / "vase.ply")
    bpy.ops.splatward.set_gt_view(resolution=128)
    return asset


def paint_red_square(image):
    """Paint on `image`, and return its new pixels."""
    pixels = read_pixels(image)
    pixels[PAINTED_PIXELS] = RED
    image.pixels = pixels.ravel().tolist()
    return pixels


def save_blank_image(path, width, height):
    image = bpy.data.images.new("blank", width, height)
    image.save(filepath=str(path))
    bpy.data.images.remove(image)
    return path


def test_saved_paint_is_applied_to_the_visible_side_only(vase, addon, export_active, tmp_path):
    original = export_active()
    expected_pixels = paint_red_square(vase.splatward.gt_image)
    save_and_reopen(tmp_path / "a.blend")
    assert bpy.ops.splatward.edit_asset() == {"FINISHED"}
    assert bpy.context.active_object.name == "vase edited"
    report = bpy.context.active_object.splatward.report
    assert "set Propagate to All" in addon.runtime.messages.format_for_ui(report)
    assert "GT view A is already aligned" in report

    edited = export_active()
    reimported = import_asset(tmp_path / "exported.ply")
    bpy.ops.splatward.set_gt_view(resolution=128)
    error = np.abs(read_pixels(reimported.splatward.gt_image) - expected_pixels)
    assert error[PAINTED_PIXELS].mean() < 0.02
    assert error.mean() < 0.002
    back_mask = original.positions[:, 2] > 0
    assert edited.rows[: len(original)][back_mask].tobytes() == original.rows[back_mask].tobytes()


def test_gt_view_follows_an_asset_that_is_moved_afterwards(vase, export_active):
    paint_red_square(vase.splatward.gt_image)
    vase.location = (5, 0, 0)
    vase.scale = (2, 2, 2)
    bpy.ops.object.transform_apply()
    vase.rotation_euler.z = np.pi
    bpy.ops.splatward.edit_asset()
    edited = export_active()
    red_mask = np.abs(edited.base_colors - RED[:3]).max(axis=1) < 0.1
    assert np.median(edited.positions[red_mask], axis=0) == pytest.approx([-5, 0.25, 0.68], abs=0.1)


def test_gt_view_is_invalid_after_the_asset_is_stretched(vase):
    vase.scale.x = 3
    with pytest.raises(RuntimeError, match="stretched or mirrored"):
        bpy.ops.splatward.edit_asset()


def test_gt_view_is_invalid_after_points_are_deleted(vase):
    delete_first_points_in_edit_mode(vase, 500)
    with pytest.raises(RuntimeError, match="points have changed"):
        bpy.ops.splatward.edit_asset()


@pytest.mark.parametrize(("file_format", "color_depth"), [("PNG", "16"), ("JPEG", "8"), ("OPEN_EXR", "32")])
def test_loaded_gt_image_can_be_painted_on(file_format, color_depth, vase, export_active, tmp_path):
    scene = bpy.context.scene
    scene.view_settings.view_transform = "Standard"
    scene.render.dither_intensity = 0
    scene.render.image_settings.file_format = file_format
    scene.render.image_settings.color_depth = color_depth
    path = str(tmp_path / f"gt{scene.render.file_extension}")
    vase.splatward.gt_image.save_render(path)
    bpy.ops.splatward.load_gt_image(filepath=path)
    paint_red_square(vase.splatward.gt_image)
    original = export_active()
    bpy.ops.splatward.edit_asset()
    changed_mask = (export_active().base_colors[: len(original)] != original.base_colors).any(axis=1)
    assert 5 < changed_mask.sum() < 200


def test_blend_does_not_hold_the_path_of_a_rendered_gt_image(data_directory, request, tmp_path, monkeypatch):
    temporary_directory = tmp_path / "private-user-name"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    request.getfixturevalue("vase")
    assert b"private-user-name" not in save_uncompressed(tmp_path / "a.blend")


def test_blend_does_not_hold_the_path_of_a_loaded_gt_image(vase, tmp_path):
    (tmp_path / "private-user-name").mkdir()
    path = save_blank_image(tmp_path / "private-user-name" / "painted.png", 128, 96)
    bpy.ops.splatward.load_gt_image(filepath=str(path))
    assert b"private-user-name" not in save_uncompressed(tmp_path / "a.blend")


def test_replaced_gt_image_stays_in_the_blend_only_if_it_was_painted(vase):
    painted_image = vase.splatward.gt_image
    paint_red_square(painted_image)
    painted_image.pack()
    bpy.ops.splatward.set_gt_view(resolution=32)
    unpainted_image = vase.splatward.gt_image
    bpy.ops.splatward.clear_gt_view()
    assert painted_image.use_fake_user
    assert not unpainted_image.use_fake_user


def test_damaged_gt_image_is_rejected(vase, tmp_path):
    (tmp_path / "damaged.png").write_bytes(b"not an image")
    with pytest.raises(RuntimeError, match="is damaged, or is not an image"):
        bpy.ops.splatward.load_gt_image(filepath=str(tmp_path / "damaged.png"))
    assert list(bpy.data.images) == [vase.splatward.gt_image]


@pytest.fixture
def prompt_settings(data_directory):
    """Set the Edit panel up for the tiny editor, and return its settings."""
    settings = bpy.context.scene.splatward.edit
    settings.prompt = "paint it"
    settings.editor = str(data_directory)
    settings.resolution = 24
    return settings


def test_more_candidates_differ_from_the_existing_ones(vase, prompt_settings):
    bpy.ops.splatward.clear_gt_view()
    bpy.ops.splatward.make_candidates(count=2)
    bpy.ops.splatward.make_candidates(count=2, more=True)
    assert len({candidate.image.packed_file.data for candidate in vase.splatward.candidates}) == 4


def test_candidate_is_seen_from_one_of_the_planned_cameras(vase, prompt_settings, addon):
    bpy.ops.splatward.clear_gt_view()
    vase.location.x = 2
    bpy.ops.splatward.make_candidates(count=1)
    image = vase.splatward.candidates[0].image
    placement = addon.core.run_blocking(addon.data.snapshot.Placement.read(bpy.context, vase))
    actual = addon.data.gt_images.read_view(image).compute_camera(placement)
    bpy.ops.splatward.place_rig()
    positions = np.array([view.position for view in addon.data.camera_list.read_cameras(bpy.context, vase)])
    assert np.linalg.norm(positions - actual.position, axis=1).min() < 1e-3


def test_edit_from_a_candidate_changes_only_the_selection(vase, prompt_settings, addon, export_active):
    bpy.ops.splatward.clear_gt_view()
    bpy.ops.splatward.make_candidates(count=2)
    bpy.ops.splatward.use_candidate(index=1)
    expected_content = vase.splatward.candidates[1].image.packed_file.data
    assert addon.data.packed_images.create_encoder(vase.splatward.gt_image)() == expected_content

    original = export_active()
    top_mask = original.positions[:, 1] < 0
    vase.data.vertices.foreach_set("select", top_mask)
    prompt_settings.only_selected = True
    bpy.ops.splatward.edit_asset(views=3, gt_iterations=1, view_iterations=1, update_steps=3)
    edited = export_active().take(np.arange(len(original)))
    assert edited.rows[~top_mask].tobytes() == original.rows[~top_mask].tobytes()
    assert (edited.base_colors != original.base_colors)[top_mask].any(axis=1).mean() > 0.8


@pytest.fixture
def top_mask(vase, export_active):
    """Select the top of the vase with a rotated box, and return the mask that the selection should equal."""
    bpy.ops.mesh.primitive_cube_add(location=(0, 0, 1.2), rotation=(0, 0, 0.6))
    bpy.context.scene.splatward.edit.part_box = bpy.context.active_object
    activate(vase)
    bpy.ops.splatward.select_box()
    return export_active().positions[:, 1] < -0.2


def test_recolour_changes_only_the_part_in_the_box(top_mask, export_active):
    original = export_active()
    bpy.ops.splatward.recolour_part(colour=(0, 1, 0))
    recolored = export_active()
    assert recolored.rows[~top_mask].tobytes() == original.rows[~top_mask].tobytes()
    assert np.median(np.abs(recolored.base_colors[top_mask, ::2])) < 0.01


def test_delete_from_edit_mode_makes_a_copy_without_the_part(vase, top_mask, export_active):
    original = export_active()
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.splatward.delete_part()
    assert export_active().rows.tobytes() == original.rows[~top_mask].tobytes()
    assert len(vase.data.vertices) == len(original)
    assert vase.hide_get()


@pytest.mark.parametrize(("panel_value", "arguments"), [(True, {}), (False, {"fill": True})])
def test_fill_hole_reaches_the_delete_job(panel_value, arguments, ball, addon, monkeypatch):
    requests = []
    monkeypatch.setattr(addon.client.job_runner, "run_job", lambda request, *_, **__: requests.append(request))
    select_first_points(ball, 10)
    bpy.context.scene.splatward.edit.fill = panel_value
    bpy.ops.splatward.delete_part(**arguments)
    assert requests[0].settings.fill


def test_only_the_result_is_drawn_after_an_edit_and_a_delete(vase, addon):
    paint_red_square(vase.splatward.gt_image)
    bpy.ops.splatward.edit_asset()
    select_first_points(bpy.context.active_object, 100)
    bpy.ops.splatward.delete_part()
    assert list_drawn_assets(addon) == [bpy.context.active_object]
    assert "Hid vase, vase edited," in bpy.context.active_object.splatward.report


def test_edit_without_a_prompt_or_a_gt_image_is_reported(ball):
    with pytest.raises(RuntimeError, match="give a prompt, a GT image"):
        bpy.ops.splatward.edit_asset()
    assert len(bpy.data.objects) == 1


def test_recolour_without_a_selection_is_reported(ball):
    with pytest.raises(RuntimeError, match="mask is empty"):
        bpy.ops.splatward.recolour_part()
    assert len(bpy.data.objects) == 1


def test_directory_without_an_editor_is_reported(ball, tmp_path):
    with pytest.raises(RuntimeError, match="does not hold an image editor"):
        bpy.ops.splatward.edit_asset(prompt="make it bronze", editor=str(tmp_path))
    assert len(bpy.data.objects) == 1


@pytest.fixture
def image_editor():
    area = bpy.context.screen.areas[0]
    area.type = "IMAGE_EDITOR"
    return area.spaces.active


@pytest.mark.parametrize("action", ["load", "set view", "clear view"])
def test_image_editor_follows_the_replaced_gt_image(action, vase, image_editor, tmp_path):
    bpy.ops.splatward.paint_gt_image()
    old_image = image_editor.image
    if action == "load":
        bpy.ops.splatward.load_gt_image(filepath=str(save_blank_image(tmp_path / "painted.png", 128, 96)))
    elif action == "set view":
        bpy.ops.splatward.set_gt_view(resolution=32)
    else:
        bpy.ops.splatward.clear_gt_view()
    assert image_editor.image == vase.splatward.gt_image
    assert image_editor.image != old_image


def test_image_editor_moves_on_to_the_image_of_the_result(vase, image_editor):
    bpy.ops.splatward.paint_gt_image()
    paint_red_square(image_editor.image)
    bpy.ops.splatward.edit_asset()
    assert image_editor.image == bpy.context.active_object.splatward.gt_views[0].image


def test_image_editor_keeps_an_unrelated_image(vase, image_editor):
    reference_image = bpy.data.images.new("reference", 8, 8)
    image_editor.image = reference_image
    bpy.ops.splatward.set_gt_view(resolution=32)
    assert image_editor.image == reference_image
