"""The viewport draws what the backend renders."""

from typing import NamedTuple

import bpy
import numpy as np
import pytest
from bpy_helpers import import_asset, import_columns, read_image_file, select_first_points
from offscreen import add_camera_for, compute_psnr, draw_viewport, render_with_backend

from helpers.scenes import create_ball_columns, get_dataset_path

SIZE = (160, 120)
LENSES = [{}, {"lens": 9, "shift_x": 0.1}, {"lens": 120}, {"type": "ORTHO"}]
MIN_BACKEND_PSNR = 45


@pytest.mark.dataset
@pytest.mark.parametrize("name", ["playbot.ply", "skull.sog", "formats/yashica_scaniverse.spz"])
def test_viewport_matches_the_backend_through_any_lens(name, addon, export_active, tmp_path):
    asset = import_asset(get_dataset_path(name))
    cameras = [add_camera_for(addon, asset, index, **lens) for index, lens in enumerate(LENSES)]
    expected_images = render_with_backend(addon, export_active(), cameras, SIZE, tmp_path)
    for camera, expected_image in zip(cameras, expected_images, strict=True):
        assert expected_image.any()
        assert compute_psnr(draw_viewport(addon, camera, SIZE), expected_image) > MIN_BACKEND_PSNR


def test_intersecting_transformed_assets_are_sorted_together(addon, export_active, tmp_path):
    parts = []
    for seed, scale in enumerate([(1, 1, 1), (-1.3, 0.8, 1), (0.7, 0.7, 0.7)]):
        asset = import_columns(tmp_path / "a.ply", create_ball_columns(degree=3, seed=seed))
        asset.location.x = seed / 3
        asset.rotation_euler.z = seed
        asset.scale = scale
        if seed == 2:
            bpy.ops.object.transform_apply()
        parts.append(export_active())
    camera = add_camera_for(addon, asset, lens=20)
    splats = parts[0].concatenate(parts[1]).concatenate(parts[2])
    (expected_image,) = render_with_backend(addon, splats, [camera], SIZE, tmp_path)
    assert compute_psnr(draw_viewport(addon, camera, SIZE), expected_image) > MIN_BACKEND_PSNR


def test_texels_do_not_depend_on_the_block_size(addon, tmp_path, monkeypatch):
    columns = create_ball_columns(degree=2)
    columns["opacity"][[5, 70]] = np.nan
    asset = import_columns(tmp_path / "a.ply", columns)
    for vertex in asset.data.vertices[100:200]:
        vertex.co = (-vertex.co.y, vertex.co.x, 2 * vertex.co.z)
    asset.data.vertices[250].co.x += 1
    snapshot = addon.data.snapshot.Snapshot.from_asset(asset)
    pack = addon.viewport.texture_packing.PackedAsset.from_snapshot
    expected = pack(snapshot)
    monkeypatch.setattr(addon.data.snapshot, "_BLOCK_ROW_COUNT", 7)

    actual = pack(snapshot)

    splats = snapshot.to_splats()
    np.testing.assert_allclose(actual.texels, expected.texels, atol=1e-5)
    np.testing.assert_allclose(actual.positions, splats.positions[splats.valid_mask], atol=1e-6)


def test_snapshot_does_not_copy_the_arrays_that_the_mesh_shares(ball, addon):
    def get_address():
        return ball.data.attributes["opacity"].data[0].as_pointer()

    address = get_address()
    sharing_mesh = ball.data.copy()
    addon.data.snapshot.Snapshot.from_asset(ball)
    bpy.data.meshes.remove(sharing_mesh)

    assert get_address() == address


def test_wall_through_the_asset_occludes_the_gaussians_behind_it(ball, addon, export_active, tmp_path):
    camera = add_camera_for(addon, ball)
    splats = export_active()
    view = addon.data.cameras.from_camera_object(bpy.context, camera, addon.data.asset.get_file_to_world(ball))
    wall_distance = np.linalg.norm(view.position)
    near = camera.data.clip_start
    far = camera.data.clip_end
    wall_depth = (1 / near - 1 / wall_distance) / (1 / near - 1 / far)
    front_splats = splats.take(view.project(splats.positions)[1] < wall_distance)
    (expected_image,) = render_with_backend(addon, front_splats, [camera], SIZE, tmp_path)
    assert compute_psnr(draw_viewport(addon, camera, SIZE, depth=wall_depth), expected_image) > MIN_BACKEND_PSNR
    assert compute_psnr(draw_viewport(addon, camera, SIZE), expected_image) < 30


class Comparison(NamedTuple):
    camera: bpy.types.Object
    original_image: np.ndarray
    superimposed_image: np.ndarray
    result_image: np.ndarray


@pytest.fixture
def comparison(ball, addon):
    """Recolor half of the ball, and then rename the original and move it out of view."""
    camera = add_camera_for(addon, ball)
    original_image = draw_viewport(addon, camera, SIZE)
    select_first_points(ball, 150)
    bpy.ops.splatward.recolour_part(colour=(0.6, 0.4, 0.4))
    addon.data.mesh_storage.write_selection(ball.data, np.zeros(300, bool))
    superimposed_image = draw_viewport(addon, camera, SIZE)
    ball.location.x = 1000
    ball.name = "renamed"
    return Comparison(camera, original_image, superimposed_image, draw_viewport(addon, camera, SIZE))


def test_result_is_drawn_without_its_superimposed_original(comparison):
    assert compute_psnr(comparison.superimposed_image, comparison.result_image) > 60
    assert compute_psnr(comparison.original_image, comparison.result_image) < 35


def test_toggle_draws_the_original_in_place_of_the_result(comparison, addon):
    view = bpy.context.scene.splatward.view
    view.compare = "TOGGLE"
    view.show_original = True
    assert compute_psnr(draw_viewport(addon, comparison.camera, SIZE), comparison.original_image) > 50


def test_split_draws_the_original_on_the_left(comparison, addon):
    bpy.context.scene.splatward.view.compare = "SPLIT"
    image = draw_viewport(addon, comparison.camera, SIZE)
    assert compute_psnr(image[:, :80], comparison.original_image[:, :80]) > 50
    assert compute_psnr(image[:, 81:], comparison.result_image[:, 81:]) > 50


def test_difference_is_multiplied_by_the_gain(comparison, addon):
    view = bpy.context.scene.splatward.view
    view.compare = "DIFFERENCE"
    view.gain = 1
    gain_1_image = draw_viewport(addon, comparison.camera, SIZE)
    view.gain = 2
    gain_2_image = draw_viewport(addon, comparison.camera, SIZE)
    unclipped_mask = (gain_2_image > 0.01) & (gain_2_image < 0.99)
    expected_difference = comparison.result_image - comparison.original_image
    assert (gain_2_image - gain_1_image)[unclipped_mask] == pytest.approx(expected_difference[unclipped_mask], abs=0.01)


def test_points_mode_draws_separate_points(ball, addon):
    bpy.context.scene.splatward.view.mode = "POINTS"
    coverage = draw_viewport(addon, add_camera_for(addon, ball), SIZE).any(axis=2).mean()
    assert 0.02 < coverage < 0.3


@pytest.mark.dataset
@pytest.mark.skipif(bpy.app.version < (5, 3), reason="needs Blender's own splats")
def test_cycles_renders_the_native_copy_with_the_assets_transform(addon, export_active, tmp_path):
    asset = import_asset(get_dataset_path("playbot.ply"))
    scene = bpy.context.scene
    asset.rotation_euler.z = 1
    bpy.ops.object.transform_apply()
    scene.camera = add_camera_for(addon, asset)
    asset.location.x = 0.1
    bpy.ops.splatward.make_native()
    (expected_image,) = render_with_backend(addon, export_active(), [scene.camera], SIZE, tmp_path)

    scene.render.engine = "CYCLES"
    scene.cycles.samples = 32
    scene.cycles.use_denoising = False
    scene.view_settings.view_transform = "Standard"
    scene.render.filepath = str(tmp_path / "cycles.png")
    bpy.ops.render.render(write_still=True)
    black_image_psnr = compute_psnr(np.zeros_like(expected_image), expected_image)
    assert compute_psnr(read_image_file(scene.render.filepath), expected_image) > max(24, black_image_psnr + 5)

    bpy.ops.splatward.remove_native()
    assert not bpy.data.pointclouds
    assert not asset.hide_render
