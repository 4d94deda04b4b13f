"""Render Image, Render Animation, Add Turntable and Render as Splats."""

import subprocess

import bpy
import numpy as np
import pytest
from bpy_extras.object_utils import world_to_camera_view
from bpy_helpers import activate, import_columns, read_pixels, select_first_points, set_render_size, set_transform
from mathutils import Vector
from offscreen import add_camera_for, compute_psnr, render_cameras

from helpers.scenes import create_ball_columns

SIZE = (64, 48)
MIN_BACKEND_PSNR = 45
MIN_CYCLES_PSNR = 27


def read_rgba(path):
    return read_pixels(bpy.data.images.load(str(path)))[::-1]


@pytest.fixture
def asset(addon, tmp_path):
    """Import a ball with view-dependent colors, and give the scene a camera and an output directory."""
    asset = import_columns(tmp_path / "ball.ply", create_ball_columns(degree=3))
    set_transform(asset)
    scene = bpy.context.scene
    scene.camera = add_camera_for(addon, asset)
    scene.render.filepath = f"{tmp_path}/output/"
    set_render_size(SIZE)
    return asset


@pytest.fixture
def render_still(runtime_state):
    def render(**arguments):
        bpy.ops.splatward.render_image(**arguments)
        return read_rgba(runtime_state.render_path)

    return render


def calibrate_camera(addon, asset):
    """Return the core's camera for the scene's, with intrinsics from Blender's own `world_to_camera_view`."""
    scene = bpy.context.scene
    bpy.context.view_layer.update()
    camera = addon.data.cameras.from_camera_object(bpy.context, scene.camera, addon.data.asset.get_file_to_world(asset))
    size = np.array([scene.render.resolution_x, scene.render.resolution_y]) * scene.render.resolution_percentage // 100
    center, corner = (
        np.array(world_to_camera_view(scene, scene.camera, scene.camera.matrix_world.normalized() @ point).xy) * size
        for point in (Vector((0, 0, -1)), Vector((1, 1, -1)))
    )
    fx, fy = corner - center
    width, height = size.tolist()
    intrinsics = {"width": width, "height": height, "fx": fx, "fy": fy, "cx": center[0], "cy": height - center[1]}
    return type(camera)(**vars(camera) | intrinsics)


def test_stills_match_the_backend_through_any_camera(asset, addon, render_still, export_active, tmp_path):
    scene = bpy.context.scene
    select_first_points(asset, 100)  # The viewport tints these.
    variants = [
        ({}, {}),
        ({"sensor_fit": "HORIZONTAL", "shift_x": 0.1, "shift_y": -0.05}, {"resolution_x": 40, "resolution_y": 70}),
        ({"sensor_fit": "AUTO"}, {"resolution_percentage": 150, "pixel_aspect_x": 1.5}),
        ({"type": "ORTHO", "ortho_scale": 6}, {}),
    ]
    images = []
    cameras = []
    for camera_properties, render_properties in variants:
        for owner, values in ((scene.camera.data, camera_properties), (scene.render, render_properties)):
            for name, value in values.items():
                setattr(owner, name, value)
        scene.camera.scale *= 1.5
        images.append(render_still()[..., :3])
        cameras.append(calibrate_camera(addon, asset))
    for image, expected_image in zip(images, render_cameras(addon, export_active(), cameras, tmp_path), strict=True):
        assert expected_image.mean() > 0.02
        assert compute_psnr(image, expected_image) > MIN_BACKEND_PSNR


@pytest.mark.parametrize(("file_format", "color_depth"), [("PNG", "8"), ("TIFF", "8")])
def test_transparent_still_has_straight_alpha(file_format, color_depth, asset, render_still):
    scene = bpy.context.scene
    scene.splatward.render.background = (0.2, 1, 0.6)
    expected = render_still()[..., :3]
    scene.render.film_transparent = True
    scene.render.image_settings.file_format = file_format
    scene.render.image_settings.color_depth = color_depth
    rgb, alpha = np.split(render_still(), [3], axis=2)
    assert alpha.min() == 0
    assert compute_psnr(rgb * alpha + (1 - alpha) * (0.2, 1, 0.6), expected) > MIN_BACKEND_PSNR


def add_wall(asset, distance_factor):
    """Add a red wall that covers the left half of the image, at a multiple of the distance to `asset`."""
    scene = bpy.context.scene
    scene.render.engine = "BLENDER_WORKBENCH"
    scene.display.shading.light = "FLAT"
    scene.display.shading.color_type = "OBJECT"
    scene.view_settings.view_transform = "Standard"
    scene.render.dither_intensity = 0
    depth = distance_factor * (scene.camera.location - asset.location).length
    mesh = bpy.data.meshes.new("wall")
    mesh.from_pydata([(-99, -99, -depth), (0, -99, -depth), (0, 99, -depth), (-99, 99, -depth)], [], [(0, 1, 2, 3)])
    wall = bpy.data.objects.new("wall", mesh)
    wall.color = (1, 0, 0, 1)
    wall.parent = scene.camera
    scene.collection.objects.link(wall)
    return wall


def test_mesh_hides_the_asset_only_from_in_front(asset, render_still):
    bpy.context.scene.render.film_transparent = True
    alone = render_still()
    left, right = np.s_[:, :30], np.s_[:, 34:]
    front_wall = add_wall(asset, 0.3)
    image = render_still()
    assert np.abs(image[left] - (1, 0, 0, 1)).max() < 0.01
    assert np.array_equal(image[right], alone[right])

    front_wall.hide_render = True
    add_wall(asset, 3)
    expected = alone[..., :3] * alone[..., 3:] + (1 - alone[..., 3:]) * (1, 0, 0)
    assert compute_psnr(render_still()[left][..., :3], expected[left]) > 40
    assert len(bpy.data.scenes) == 1


def test_holdout_makes_the_asset_behind_it_transparent(asset, render_still):
    scene = bpy.context.scene
    add_wall(asset, 0.3).is_holdout = True
    scene.render.film_transparent = True
    scene.render.engine = "CYCLES"
    scene.cycles.samples = 1
    scene.cycles.use_denoising = False
    alpha = render_still()[..., 3]
    assert not alpha[:, :30].any()
    assert alpha[:, 34:].max() > 0.9


def test_existing_file_is_kept(asset, tmp_path, runtime_state):
    path = tmp_path / "cover.png"
    path.write_bytes(b"painted")
    bpy.context.scene.render.filepath = str(path)
    bpy.ops.splatward.render_image()
    assert path.read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "kept/cover-1.png").read_bytes() == b"painted"
    assert "kept" in runtime_state.info_message


def test_turntable_frames_the_asset_and_loops_at_any_length(asset, addon):
    scene = bpy.context.scene
    bpy.ops.splatward.add_turntable()
    positions = addon.data.asset.read_world_positions(bpy.context, asset)
    scene.frame_start, scene.frame_end = 3, 6
    locations = []
    for frame in range(3, 8):
        scene.frame_set(frame)
        locations.append(np.array(scene.camera.matrix_world.translation))
        coordinates = np.array([world_to_camera_view(scene, scene.camera, Vector(point)).xy for point in positions])
        assert 0.35 < np.abs(coordinates - 0.5).max() < 0.5
    steps = np.linalg.norm(np.diff(locations, axis=0), axis=1)
    assert locations[4] == pytest.approx(locations[0], abs=1e-4)
    assert steps == pytest.approx([steps[0]] * 4, rel=1e-4)
    assert steps[0] > 1


def test_turntable_from_the_viewport_starts_at_its_view_and_orbits_its_pivot(asset, addon, render_still):
    view = addon.viewport.areas.find_viewport_space(bpy.context).region_3d
    view.view_location = (1.5, -2, 0)
    view.view_distance = 6
    expected = render_still(use_viewport=True)
    bpy.ops.splatward.add_turntable(use_viewport=True)
    assert expected[..., :3].mean() > 0.02
    assert compute_psnr(render_still(), expected) > MIN_BACKEND_PSNR
    assert bpy.context.scene.camera.parent.location[:] == pytest.approx((1.5, -2, 0))


def test_animation_follows_the_camera_and_the_asset(asset, render_still, tmp_path):
    scene = bpy.context.scene
    bpy.ops.splatward.add_turntable(frames=3)
    for frame in (1, 3):
        asset.location.z += 0.5
        asset.keyframe_insert("location", frame=frame)
    scene.frame_step = 2
    scene.frame_set(2)
    bpy.ops.splatward.render_animation()
    assert scene.frame_current == 2
    paths = sorted((tmp_path / "output").iterdir())
    assert [path.name for path in paths] == ["0001.png", "0003.png"]
    first, last = map(read_rgba, paths)
    scene.frame_set(3)
    assert np.array_equal(last, render_still())
    assert compute_psnr(first, last) < 30


def test_cancelled_animation_keeps_whole_frames(asset, press_button, run_timers, runtime_state, tmp_path):
    press_button("render_animation")
    run_timers(until=lambda: runtime_state.job_task.status.done >= 2)
    bpy.ops.splatward.cancel_job()
    run_timers()
    paths = list((tmp_path / "output").iterdir())
    assert 2 <= len(paths) < 250
    assert all(read_rgba(path).shape == (48, 64, 4) for path in paths)
    assert bpy.context.scene.frame_current == 1


def test_mp4_has_the_frames_and_leaves_the_scenes_format(asset, render_still, tmp_path):
    scene = bpy.context.scene
    set_render_size((95, 63))
    scene.splatward.render.background = (0.9, 0.2, 0.1)
    bpy.ops.splatward.add_turntable(frames=3)
    bpy.ops.splatward.render_animation(as_mp4=True)
    assert (scene.render.image_settings.file_format, len(bpy.data.scenes)) == ("PNG", 1)
    script = (
        "import av, numpy; video = av.open('output/0001-0003.mp4'); codec = video.streams.video[0].codec_context;"
        "print(codec.name, codec.pix_fmt); numpy.save('frames', [f.to_ndarray(format='rgb24') for f in video.decode()])"
    )
    assert subprocess.check_output(["python", "-c", script], cwd=tmp_path, text=True).split() == ["h264", "yuv420p"]
    frames = np.load(tmp_path / "frames.npy") / 255
    assert frames.shape == (3, 64, 96, 3)
    assert frames[0, 1, 1] == pytest.approx((0.9, 0.2, 0.1), abs=0.02)
    assert compute_psnr(frames[0, :63, :95], render_still()[..., :3]) > 26


@pytest.mark.parametrize(
    ("get_owner", "name", "value", "message"),
    [
        (lambda scene: scene, "camera", None, "no camera"),
        (lambda scene: scene.camera.data, "type", "PANO", "panoramic"),
        (lambda scene: scene.render, "filepath", "//renders/", "save that first"),
        (lambda scene: scene.render, "resolution_percentage", 30000, "lower the resolution"),
        (lambda scene: scene.objects["ball"], "hide_render", True, "No asset"),
    ],
)
def test_scene_that_cannot_be_rendered_is_refused(get_owner, name, value, message, asset):
    setattr(get_owner(bpy.context.scene), name, value)
    with pytest.raises(RuntimeError, match=message):
        bpy.ops.splatward.render_image()


@pytest.mark.skipif(bpy.app.version >= (5, 3), reason="needs the billboards")
@pytest.mark.parametrize("camera_type", ["PERSP", "ORTHO"])
def test_cycles_renders_the_billboards_like_a_splat_renderer(camera_type, render_still, runtime_state, tmp_path):
    scene = bpy.context.scene
    columns = create_ball_columns(degree=3)
    for channel, axis in enumerate("xyz"):  # As in a scan, neighbors have similar colors.
        columns[f"f_dc_{channel}"] = columns[axis]
    set_transform(import_columns(tmp_path / "ball.ply", columns))
    set_render_size((64, 64))
    scene.render.filepath = f"{tmp_path}/"
    bpy.ops.object.transform_apply()
    bpy.ops.splatward.make_native()
    assert "from AgX to Standard" in runtime_state.info_message
    bpy.ops.splatward.add_turntable(frames=3)
    scene.camera.data.type = camera_type
    scene.frame_set(2)
    scene.render.film_transparent = True
    expected = render_still()

    scene.render.engine = "CYCLES"
    scene.cycles.samples = 32
    scene.cycles.use_denoising = False
    scene.render.filepath = str(tmp_path / "cycles.png")
    bpy.ops.render.render(write_still=True)
    actual = read_rgba(tmp_path / "cycles.png")
    mask = expected[..., 3] > 0.5
    assert compute_psnr(actual[mask], expected[mask]) > MIN_CYCLES_PSNR


def test_engines_render_only_the_version_that_was_made_native(asset, addon):
    result = addon.data.asset.add_asset(bpy.context, asset.data.copy(), "result")
    result.matrix_world = asset.matrix_world
    result.splatward.made_from = asset.splatward.identity
    bpy.ops.splatward.make_native()
    assert not asset.modifiers[0].show_render
    activate(asset)
    bpy.ops.splatward.make_native()
    assert [obj.parent for obj in bpy.context.scene.objects if obj.type == "MESH" and not obj.hide_render] == [asset]


def test_render_as_splats_leaves_the_export_unchanged(asset, export_active):
    expected_bytes = export_active().rows.tobytes()
    bpy.ops.splatward.make_native()
    activate(asset)
    assert export_active().rows.tobytes() == expected_bytes
    bpy.ops.splatward.remove_native()
    assert (len(bpy.data.meshes), asset.hide_render) == (1, False)
