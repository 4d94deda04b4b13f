"""Files at map coordinates, with a tilted up vector or in several parts, and Blender's own PLY exporter."""

import json

import bpy
import numpy as np
import pytest
from bpy_helpers import import_asset, import_columns, save_and_reopen, set_transform

from helpers.producers import write_streamed_sog
from helpers.scenes import MAP_OFFSET, create_ball_columns, get_positions, move_to_map

LOCAL_POSITIONS = get_positions(create_ball_columns())


def get_world_positions(asset):
    bpy.context.view_layer.update()
    return np.array([asset.matrix_world @ vertex.co for vertex in asset.data.vertices])


def to_blender_axes(positions):
    return positions[:, [0, 2, 1]] * (1, 1, -1)


@pytest.fixture
def map_asset(tmp_path):
    return import_columns(tmp_path / "map.ply", move_to_map(create_ball_columns()))


def test_an_asset_at_map_coordinates_is_shown_at_the_origin_with_a_notice(map_asset):
    assert get_world_positions(map_asset) == pytest.approx(to_blender_axes(LOCAL_POSITIONS), abs=1e-6)
    assert "(500000, -100, 5000000)" in map_asset.splatward.report


def test_a_saved_blend_exports_the_offset_and_the_translation(map_asset, export_active, tmp_path):
    map_asset.location.x = 2
    save_and_reopen(tmp_path / "a.blend")
    assert get_positions(export_active().rows) - MAP_OFFSET - (2, 0, 0) == pytest.approx(LOCAL_POSITIONS, abs=1e-6)


def test_tiles_of_one_scan_line_up(map_asset, tmp_path):
    shift = np.array([30, 0, 0])
    tile = import_columns(tmp_path / "tile.ply", move_to_map(create_ball_columns(), MAP_OFFSET + shift))
    assert get_world_positions(tile) - shift == pytest.approx(get_world_positions(map_asset), abs=1e-5)


@pytest.mark.network
def test_a_job_with_imported_cameras_returns_its_result_on_the_original(map_asset, core, export_active, tmp_path):
    camera = core.Camera.from_look_at(MAP_OFFSET + np.array([0, 0, 3.25]), MAP_OFFSET, np.array([0.0, -1, 0]))
    core.write_cameras([camera], tmp_path / "cameras.json")
    bpy.ops.splatward.import_cameras(filepath=str(tmp_path / "cameras.json"))
    camera_position = map_asset.splatward.cameras[0].camera.matrix_world.translation
    assert tuple(camera_position) == pytest.approx((0, 3.25, 0), abs=1e-5)
    bpy.ops.splatward.protect_asset(resolution=32, steps=1)
    assert bpy.context.active_object != map_asset
    assert get_world_positions(bpy.context.active_object) == pytest.approx(get_world_positions(map_asset), abs=1e-6)
    assert get_positions(export_active().rows) - MAP_OFFSET == pytest.approx(LOCAL_POSITIONS, abs=1e-6)


def test_an_asset_with_version_1_metadata_has_no_offset(ball, export_active):
    metadata = json.loads(ball.data["splatward_layout"]) | {"version": 1}
    del metadata["origin"]
    ball.data["splatward_layout"] = json.dumps(metadata)
    assert np.array_equal(get_positions(export_active().rows), LOCAL_POSITIONS)


def test_a_tilted_up_vector_stands_upright_and_exports_unchanged(export_active, tmp_path):
    asset = import_columns(tmp_path / "a.ply", comments=["Vertical axis: 0.48 0.6 0.64"])
    assert get_world_positions(asset)[:, 2] == pytest.approx(LOCAL_POSITIONS @ (0.48, 0.6, -0.64), abs=1e-6)
    export_active()
    assert (tmp_path / "exported.ply").read_bytes() == (tmp_path / "a.ply").read_bytes()


def test_a_streamed_sog_is_named_for_its_directory(tmp_path):
    asset = import_asset(write_streamed_sog(tmp_path / "street") / "lod-meta.json")
    assert (asset.name, len(asset.data.vertices)) == ("street", 5)


@pytest.mark.parametrize("ascii_format", [False, True])
def test_blenders_own_ply_export_is_read_with_the_objects_transform(ascii_format, core, export_active, tmp_path):
    asset = import_columns(tmp_path / "a.ply", comments=["SplatRenderMode: mip"])
    set_transform(asset)
    expected = core.ActivatedSplats.from_splats(export_active())
    bpy.ops.wm.ply_export(filepath=str(tmp_path / "stock.ply"), ascii_format=ascii_format)
    actual = core.ActivatedSplats.from_splats(core.read_splats(tmp_path / "stock.ply"))
    for name in ("positions", "quats", "log_scales", "opacities", "base_colors", "sh_rest", "antialiased"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=1e-4), name
