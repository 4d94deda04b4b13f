"""Files that the add-on of release 0.1.0 stored must open whole. `../data/README.md` says how each one was made.

These tests use only operators and stored properties, so a refactoring leaves them unchanged.
"""

import json
import shutil
import sys
from pathlib import Path

import bpy
import numpy as np
import pytest

import stored_format_adapters as adapters

DATA = Path(__file__).parent.parent / "data"
PAINTED_PIXELS = np.s_[20:28, 28:36]
RED = (1, 0, 0, 1)


@pytest.fixture
def objects(addon, tmp_path):
    bpy.ops.wm.open_mainfile(filepath=shutil.copy(DATA / "blender" / "assets.blend", str(tmp_path)))
    return bpy.data.objects


def read_ply(path):
    """Return the comments and the rows of a little-endian PLY whose columns are all floats."""
    header, _, body = path.read_bytes().partition(b"end_header\n")
    lines = header.decode().splitlines()
    comments = [line.removeprefix("comment ") for line in lines if line.startswith("comment ")]
    row_type = [(line.split()[-1], "<f4") for line in lines if line.startswith("property ")]
    return comments, np.frombuffer(body, row_type)


def export_asset(asset, path):
    bpy.context.view_layer.objects.active = asset
    bpy.ops.splatward.export_splats(filepath=str(path))
    return read_ply(path)


def read_pixels(image):
    return np.array(image.pixels).reshape(image.size[1], image.size[0], 4)


def test_stored_asset_exports_the_imported_rows_exactly(objects, tmp_path):
    _, rows = export_asset(objects["scene"], tmp_path / "exported.ply")
    _, expected_rows = read_ply(DATA / "scene.ply")
    assert (rows.dtype, rows.tobytes()) == (expected_rows.dtype, expected_rows.tobytes())


def test_stored_result_exports_with_its_translation_and_its_marker(objects, tmp_path):
    comments, rows = export_asset(objects["scene protected"], tmp_path / "exported.ply")
    expected_comments, expected_rows = read_ply(DATA / "blender" / "protected.ply")
    assert comments == expected_comments
    assert rows.view("<f4") == pytest.approx(expected_rows.view("<f4"), abs=1e-6)


def test_stored_result_is_not_protected_twice(objects):
    bpy.context.view_layer.objects.active = objects["scene protected"]
    with pytest.raises(RuntimeError, match="already protected"):
        bpy.ops.splatward.protect_asset()


def test_stored_result_keeps_its_original_and_its_report(objects):
    original, result = objects["scene"].splatward, objects["scene protected"].splatward
    assert result.made_from == original.identity != ""
    assert "Strength at 64 px" in result.report


def test_stored_asset_keeps_its_cameras(objects):
    assert [entry.camera for entry in objects["scene"].splatward.cameras] == [objects["Camera"]]


def test_stored_scene_settings_keep_their_values(objects):
    settings = bpy.context.scene.splatward
    protect, edit = settings.protect, settings.edit
    assert (protect.strength, protect.method, protect.objective) == ("strong", "adlift", "targeted")
    assert (protect.steps, protect.resolution) == (77, 96)
    assert (edit.method, edit.views, edit.part_words, tuple(edit.colour)) == (
        "paper",
        12,
        "a helmet",
        (0.25, 0.5, 0.75),
    )
    assert (settings.check.prompt, settings.check.original) == ("make it bronze", objects["scene"])
    assert (settings.view.compare, settings.view.split) == ("SPLIT", 0.25)
    assert settings.tidy.box == objects["scene crop box"]


def test_stored_gt_image_is_lifted_through_its_stored_camera(objects):
    gt_pixels = read_pixels(objects["scene"].splatward.gt_image)
    assert (gt_pixels[PAINTED_PIXELS] == RED).all()
    bpy.context.view_layer.objects.active = objects["scene"]
    bpy.ops.splatward.edit_asset()
    bpy.ops.splatward.set_gt_view(camera="Camera", resolution=64)
    error = np.abs(read_pixels(bpy.context.active_object.splatward.gt_image) - gt_pixels)
    assert error[PAINTED_PIXELS].mean() < 0.05
    assert error.mean() < 0.02


@pytest.fixture
def installation_record(addon, tmp_path):
    """Install the stored record beside an interpreter stub, with this machine's paths in it, and return its path."""
    bpy.context.preferences.addons[addon.__name__].preferences.folder = str(tmp_path)
    directory = tmp_path / "splatward-backend"
    interpreter = directory / "python" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    interpreter.parent.mkdir(parents=True)
    interpreter.touch()
    record = json.loads((DATA / "blender" / "installed.json").read_bytes())
    record_path = directory / "installed.json"
    record_path.write_text(json.dumps(record | {"folder": str(directory), "base": sys.executable}))
    return record_path


def test_version_1_installation_of_the_current_wheel_is_ready(addon, installation_record):
    record = json.loads(installation_record.read_bytes())
    installation_record.write_text(json.dumps(record | {"wheel": adapters.get_wheel_digest(addon)}))
    assert adapters.read_installation(addon) == {"state": "ready", "size_bytes": 123456, "has_models": True}
