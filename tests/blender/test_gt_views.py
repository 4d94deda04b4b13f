"""The list of GT views, the round trip of an image through an outside editor, and the preview of an edit."""

import io
import json
import shutil
import subprocess

import bpy
import numpy as np
import pytest
from bpy_helpers import (
    activate,
    delete_first_points_in_edit_mode,
    import_asset,
    list_label_texts,
    read_image_file,
    read_pixels,
    save_and_reopen,
    set_render_size,
    set_transform,
)
from mathutils import Vector
from offscreen import draw_viewport

from helpers.scenes import ROOT

RED = (0.9, 0.1, 0.1, 1)
BLUE = (0.1, 0.1, 0.9, 1)
PAINTED_PIXELS = np.s_[22:32, 43:53]
CAMERA_POSES = {"Front": ((0, -2.2, 0), (np.pi / 2, 0, 0)), "Back": ((0, 2.2, 0), (np.pi / 2, 0, np.pi))}
CREATE_VASE_CODE = """
import sys, splatward, splatward.cli.demo
splatward.write_splats(splatward.cli.demo.create_vase(4000), sys.argv[1])
"""


@pytest.fixture(scope="module")
def vase_path(addon, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "vase.ply"
    subprocess.run(["python", "-c", CREATE_VASE_CODE, path], check=True)
    return path


@pytest.fixture(scope="module")
def blend_path(vase_path):
    """Save a .blend file in which the vase has GT views of 96×72 pixels, from the front and from the back."""
    bpy.ops.wm.read_homefile(use_empty=True)
    set_render_size((800, 600))
    for name, (location, rotation) in CAMERA_POSES.items():
        bpy.ops.object.camera_add(location=location, rotation=rotation)
        bpy.context.active_object.name = name
    import_asset(vase_path)
    for name in CAMERA_POSES:
        bpy.ops.splatward.set_gt_view(camera=name, resolution=96, add=True)
    path = vase_path.with_suffix(".blend")
    bpy.ops.wm.save_as_mainfile(filepath=str(path))
    return path


@pytest.fixture
def vase(blend_path):
    bpy.ops.wm.open_mainfile(filepath=str(blend_path))
    return bpy.context.active_object


@pytest.fixture
def list_images(addon):
    return lambda: addon.data.gt_list.list_images(bpy.context.active_object)


@pytest.fixture
def submitted_jobs(addon, core, monkeypatch):
    """Cancel each further job instead of submitting it, and list its settings and the content of its input files."""
    jobs = []

    def record_job(client, kind, settings, paths, *_):
        jobs.append({"settings": settings} | {role: path.read_bytes() for role, path in paths.items()})
        raise core.Cancelled

    monkeypatch.setattr(core.Client, "submit_job", record_job)
    return jobs


def request_edit(submitted_jobs):
    with pytest.raises(RuntimeError, match="cancelled"):
        bpy.ops.splatward.edit_asset()
    return submitted_jobs[-1]


def list_gt_positions(job):
    """Return the position of each GT image's camera, in the axes of the vase's file."""
    cameras = json.loads(job["cameras"])
    return np.array([cameras[index]["position"] for index in job["settings"].gt_views])


def paint_square(image, color):
    pixels = read_pixels(image)
    pixels[PAINTED_PIXELS] = color
    image.pixels = pixels.ravel().tolist()


def edit_outside(source_path, output_path, size=(150, 100)):
    """Resize and re-encode an image with Pillow, which drops its metadata."""
    from PIL import Image  # the add-on's wheel

    Image.open(source_path).convert("RGB").resize(size).save(output_path)
    return str(output_path)


def save_gt_image(index, path):
    bpy.ops.splatward.save_gt_image(index=index, filepath=str(path))
    return path


def test_edit_follows_each_painted_view_after_reopening(vase, list_images, export_active, tmp_path):
    for image, color in zip(list_images(), (RED, BLUE), strict=True):
        paint_square(image, color)
    set_transform(vase)
    save_and_reopen(tmp_path / "a.blend")
    bpy.ops.splatward.edit_asset()
    assert bpy.context.active_object.name == "vase edited"
    # The result's views are new renders of it, so they also show that its cameras followed the transform.
    for image, color in zip(list_images(), (RED, BLUE), strict=True):
        assert np.abs(read_pixels(image)[PAINTED_PIXELS] - color).mean() < 0.04
    with pytest.raises(RuntimeError, match="give a prompt, a GT image"):
        bpy.ops.splatward.edit_asset()


def test_unedited_view_is_not_sent(vase, list_images, submitted_jobs):
    paint_square(list_images()[0], RED)
    job = request_edit(submitted_jobs)
    assert "gt_image_2" not in job
    assert list_gt_positions(job) == pytest.approx(np.array([[0, 0, -2.2]]), abs=1e-5)


def test_set_gt_view_replaces_the_active_view_by_default(vase, list_images):
    front_image, back_image = list_images()
    bpy.ops.splatward.set_gt_view(camera="Back", resolution=32)
    assert list_images() == [front_image, vase.splatward.gt_image]
    assert vase.splatward.gt_image != back_image


def test_seventeenth_view_is_refused(vase, list_images):
    for _ in range(14):
        vase.splatward.gt_views.add().image = vase.splatward.gt_image.copy()
    with pytest.raises(RuntimeError, match="16 GT views, which is the limit"):
        bpy.ops.splatward.set_gt_view(camera="Front", add=True)


def test_removed_view_returns_with_its_paint_on_undo(vase, list_images):
    paint_square(list_images()[0], RED)
    bpy.ops.ed.undo_push(message="Paint")
    bpy.ops.splatward.clear_gt_view(index=0)
    bpy.ops.ed.undo_push(message="Remove")
    assert len(list_images()) == 1
    bpy.ops.ed.undo()
    assert np.abs(read_pixels(list_images()[0])[PAINTED_PIXELS] - RED).max() < 0.01
    assert len(list_images()) == 2


@pytest.mark.parametrize("suffix", [".jpg", ".webp"])
def test_renamed_and_resized_file_reaches_the_backend_unchanged(suffix, vase, submitted_jobs, tmp_path):
    path = tmp_path / f"download{suffix}"
    edit_outside(save_gt_image(0, tmp_path / "front.png"), path)
    bpy.ops.splatward.load_gt_image(index=0, filepath=str(path))
    expected_content = path.read_bytes()
    path.unlink()
    save_and_reopen(tmp_path / "a.blend")
    job = request_edit(submitted_jobs)
    assert job["gt_image"] == expected_content
    assert list_gt_positions(job) == pytest.approx(np.array([[0, 0, -2.2]]), abs=1e-5)


@pytest.mark.parametrize(
    ("file_name", "keeps_metadata", "expected_index"),
    [("download.png", True, 0), ("view_1 copy.jpg", False, 0), ("view_12.jpg", False, 1)],
)
def test_file_goes_to_the_view_that_its_metadata_or_name_gives_or_else_to_the_active_one(
    file_name, keeps_metadata, expected_index, vase, list_images, tmp_path
):
    saved_path = save_gt_image(0, tmp_path / "view_1.png")
    set_transform(vase)
    (shutil.copy if keeps_metadata else edit_outside)(saved_path, tmp_path / file_name)
    bpy.ops.splatward.load_gt_image(filepath=str(tmp_path / file_name))
    assert len(list_images()) == 2
    assert list_images()[expected_index].packed_file.data == (tmp_path / file_name).read_bytes()


def test_saved_image_brings_its_view_to_another_import(vase, vase_path, submitted_jobs, tmp_path):
    set_transform(vase)
    path = save_gt_image(1, tmp_path / "back.png")
    import_asset(vase_path).location.z = 3
    bpy.ops.splatward.load_gt_image(filepath=str(path))
    assert list_gt_positions(request_edit(submitted_jobs)) == pytest.approx(np.array([[0, -3, 2.2]]), abs=1e-5)


def test_saved_image_has_the_unsaved_paint(vase, list_images, tmp_path):
    image = list_images()[0]
    paint_square(image, RED)
    actual = read_image_file(save_gt_image(0, tmp_path / "front.png"))
    assert actual == pytest.approx(read_pixels(image)[::-1, :, :3])


def test_loaded_jpeg_is_saved_as_a_png(vase, tmp_path):
    from PIL import Image

    jpeg_path = edit_outside(save_gt_image(1, tmp_path / "back.png"), tmp_path / "back.jpg")
    bpy.ops.splatward.load_gt_image(filepath=jpeg_path)
    saved = Image.open(io.BytesIO(save_gt_image(1, tmp_path / "again.png").read_bytes()))
    assert saved.format == "PNG"
    assert saved.convert("RGB").tobytes() == Image.open(jpeg_path).tobytes()


def test_truncated_file_leaves_the_list_unchanged(vase, list_images, tmp_path):
    path = save_gt_image(0, tmp_path / "front.png")
    path.write_bytes(path.read_bytes()[:-1000])
    expected_images = list_images()
    with pytest.raises(RuntimeError, match=r"front\.png is damaged"):
        bpy.ops.splatward.load_gt_image(filepath=str(path))
    assert list_images() == expected_images


def test_outdated_view_is_marked_until_it_is_rendered_again(vase, list_images, draw_ui):
    delete_first_points_in_edit_mode(vase, 500)
    bpy.ops.object.mode_set(mode="OBJECT")
    assert list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_edit)).count("Asset changed") == 2
    bpy.ops.splatward.set_gt_view(camera="Front", resolution=96)
    set_transform(vase)
    bpy.ops.splatward.render_gt_view(index=0)
    assert "Asset changed" not in list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_edit))
    assert read_pixels(list_images()[0]) == pytest.approx(read_pixels(list_images()[1]), abs=0.02)


def test_active_camera_sets_a_view_of_the_asset_that_it_faces(vase, vase_path, list_images):
    import_asset(vase_path).location.x = 3
    bpy.ops.object.select_all(action="DESELECT")
    activate(bpy.data.objects["Front"])
    assert bpy.types.SPLATWARD_PT_edit.poll(bpy.context)
    bpy.ops.splatward.set_gt_view(resolution=96, add=True)
    assert bpy.context.active_object == vase
    assert read_pixels(list_images()[2]) == pytest.approx(read_pixels(list_images()[0]))


def test_look_through_puts_the_eye_where_the_camera_is_after_the_same_move(vase, list_images, addon):
    front_to_vase = vase.matrix_world.inverted() @ bpy.data.objects["Front"].matrix_world
    set_transform(vase)
    bpy.context.view_layer.update()
    expected_position, expected_rotation, _ = (vase.matrix_world @ front_to_vase).decompose()
    bpy.ops.object.transform_apply()
    bpy.ops.splatward.look_through_gt_view(index=0)
    view = addon.viewport.areas.find_viewport_space(bpy.context).region_3d
    position = view.view_location + view.view_rotation @ Vector((0, 0, view.view_distance))
    assert position[:] == pytest.approx(expected_position[:], abs=1e-3)
    assert abs(view.view_rotation.dot(expected_rotation)) == pytest.approx(1, abs=1e-6)
    assert vase.splatward.gt_image == list_images()[0]


def test_single_gt_image_of_a_released_file_makes_the_round_trip(list_images, submitted_jobs, tmp_path):
    bpy.ops.wm.open_mainfile(filepath=shutil.copy(ROOT / "tests/data/blender/assets.blend", str(tmp_path)))
    activate(bpy.data.objects["scene"])
    assert list_images() == [bpy.context.active_object.splatward.gt_image]
    path = save_gt_image(0, tmp_path / "released.png")
    bpy.ops.splatward.load_gt_image(filepath=str(path))
    assert len(list_images()) == 1
    assert request_edit(submitted_jobs)["gt_image"] == path.read_bytes()


def test_gt_image_of_a_released_file_stays_in_the_edit_beside_a_new_view(list_images, addon, tmp_path):
    bpy.ops.wm.open_mainfile(filepath=shutil.copy(ROOT / "tests/data/blender/assets.blend", str(tmp_path)))
    asset = bpy.data.objects["scene"]
    activate(asset)
    released_image = asset.splatward.gt_image
    bpy.ops.splatward.set_gt_view(camera="Camera", resolution=32, add=True)
    assert len(list_images()) == 2
    assert addon.data.gt_list.list_edited_images(asset) == [released_image]


def test_preview_is_in_no_object_export_or_earlier_result(vase, list_images, addon, core, export_active):
    original = export_active()
    paint_square(list_images()[0], RED)
    expected_counts = (len(bpy.data.objects), len(bpy.data.meshes), len(bpy.data.images))
    core.run_blocking(addon.client.connection.refresh_backend_status())
    expected_jobs = addon.client.job_runner.list_fetchable_jobs()
    bpy.ops.splatward.preview_edit()
    assert addon.data.edit_preview.request_preview(bpy.context)
    assert (len(bpy.data.objects), len(bpy.data.meshes), len(bpy.data.images)) == expected_counts
    assert export_active().rows.tobytes() == original.rows.tobytes()
    assert addon.data.edit_preview.request_preview(bpy.context) is None
    core.run_blocking(addon.client.connection.refresh_backend_status())
    assert addon.client.job_runner.list_fetchable_jobs() == expected_jobs


@pytest.mark.parametrize("mode", ["SPLATS", "POINTS"])
def test_preview_is_drawn_on_its_moved_asset_until_its_image_is_removed(mode, vase, list_images, addon):
    bpy.context.scene.splatward.view.mode = mode
    paint_square(list_images()[0], RED)
    vase.location.x = 4
    bpy.ops.splatward.preview_edit()
    vase.location.x = 0
    vase.rotation_euler.z = np.pi  # The paint now faces the other camera.
    bpy.ops.object.transform_apply()

    def compute_redness():
        image = draw_viewport(addon, bpy.data.objects["Back"], (96, 72))
        return np.median(image[::-1][PAINTED_PIXELS] @ (1, -1, 0))

    assert compute_redness() > 0.4
    bpy.ops.splatward.clear_gt_view(index=0)
    assert compute_redness() < 0.2


@pytest.mark.parametrize(("depth", "expected_size"), [(10, (22, 12)), (-10, (100, 100))])
def test_viewport_image_is_cropped_only_to_bounds_in_front_of_it(depth, expected_size, addon, core):
    camera = core.Camera("view", 100, 100, fx=100, fy=100, cx=50, cy=50, rotation=np.eye(3), position=np.zeros(3))
    cropped = addon.data.cameras.crop_to_points(camera, np.array([[1, 1, 10], [3, 2, depth]]))
    assert (cropped.width, cropped.height) == expected_size


def test_load_button_starts_a_preview(vase, addon, run_timers, draw_ui, monkeypatch, tmp_path, list_images):
    paint_square(list_images()[0], RED)
    path = save_gt_image(0, tmp_path / "front.png")
    monkeypatch.setattr(addon.operators.base.Operator, "is_blocking", False)
    bpy.ops.splatward.load_gt_image(index=0, filepath=str(path))
    run_timers()
    assert "Auto chose Visible: local paint." in list_label_texts(draw_ui(bpy.types.SPLATWARD_PT_edit))


def test_preview_without_an_edited_image_is_reported(vase):
    with pytest.raises(RuntimeError, match="no edited GT image"):
        bpy.ops.splatward.preview_edit()
