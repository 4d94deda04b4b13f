"""An asset's cameras project as Blender's do, and the operators on their list."""

import bpy
import numpy as np
import pytest
from bpy_extras.object_utils import world_to_camera_view
from bpy_helpers import activate, import_columns, read_job_inputs, set_render_size
from mathutils import Matrix, Vector
from offscreen import render_cameras

from helpers.scenes import create_ball_columns

MARKER_LOCATION = (1, -1, 0.5)
LENSES = [
    {},
    {"sensor_fit": "HORIZONTAL", "shift_x": 0.1, "shift_y": -0.06, "lens": 35},
    {"sensor_fit": "VERTICAL", "shift_x": -0.08, "shift_y": 0.12, "lens": 28},
    {"sensor_fit": "AUTO", "shift_x": 0.05, "shift_y": 0.1, "lens": 30, "sensor_width": 24},
    {"type": "ORTHO", "ortho_scale": 9, "shift_x": 0.1, "shift_y": 0.05},
]


def add_user_camera(asset, **camera_properties):
    """Add a rolled camera that looks at MARKER_LOCATION, and list it on `asset`."""
    bpy.ops.object.camera_add(location=(7, -6, 4))
    camera = bpy.context.active_object
    camera.rotation_euler = (Vector(MARKER_LOCATION) - camera.location).to_track_quat("-Z", "Y").to_euler()
    camera.rotation_euler.rotate_axis("Z", 0.4)
    for name, value in camera_properties.items():
        setattr(camera.data, name, value)
    activate(asset)
    bpy.ops.splatward.use_selected_cameras()
    return camera


def import_marker(path):
    """Import an asset in which only the first Gaussian is visible, as a white dot."""
    columns = create_ball_columns(50, degree=0, size=0.03)
    columns["opacity"][:] = -20
    columns["opacity"][0] = 5
    for axis in range(3):
        columns[f"f_dc_{axis}"][0] = 1.7
        columns[f"scale_{axis}"][0] = np.log(0.04)
    return import_columns(path, columns)


def compute_centroid(image):
    """Return the intensity-weighted (x, y) of `image` [H, W, 3], in pixels from its bottom left corner."""
    intensity = image[::-1, :, 0]
    pixel_centers = np.indices(intensity.shape)[::-1].reshape(2, -1) + 0.5
    return pixel_centers @ intensity.ravel() / intensity.sum()


def project(camera, splats):
    return camera.project(splats.positions)[0]


@pytest.mark.parametrize(
    ("size", "scale", "is_applied"),
    [((200, 140), (1.5,) * 3, False), ((130, 190), (0.7, 2, -1.2), False), ((200, 140), (2, 1, 1), True)],
)
def test_marker_renders_within_half_a_pixel_of_blenders_projection(size, scale, is_applied, addon, tmp_path):
    marker = import_marker(tmp_path / "a.ply")
    marker.location = MARKER_LOCATION
    marker.rotation_euler = (0.5, -0.9, 2.0)
    marker.scale = scale
    if is_applied:
        bpy.ops.object.transform_apply()
    set_render_size(size)
    camera_objects = [add_user_camera(marker, **lens) for lens in LENSES]

    images = render_cameras(addon, *read_job_inputs(addon, marker), tmp_path)
    world_position = marker.matrix_world @ marker.data.vertices[0].co
    for camera_object, image in zip(camera_objects, images, strict=True):
        expected_pixel = np.array(world_to_camera_view(bpy.context.scene, camera_object, world_position)[:2]) * size
        assert np.linalg.norm(compute_centroid(image) - expected_pixel) < 0.5, camera_object.name


def test_imported_cameras_keep_their_view_of_a_moved_asset(ball, addon, core, scene, tmp_path):
    (tmp_path / "cameras.txt").write_text("1 PINHOLE 200 100 150 120 90 60")
    (tmp_path / "images.txt").write_text("1 0.9 0.1 -0.3 0.2 0.1 0.2 4 1 a.jpg\n")
    ball.location = (1, 2, 3)
    ball.rotation_euler.z = 1
    bpy.ops.splatward.import_cameras(filepath=str(tmp_path / "images.txt"))
    bpy.ops.splatward.place_rig()  # this must not replace them
    splats, cameras = read_job_inputs(addon, ball)
    expected_pixels = project(core.read_cameras(tmp_path)[0], core.read_splats(scene))
    assert project(cameras[0], splats) == pytest.approx(expected_pixels, abs=0.05)


def test_place_rig_replaces_the_earlier_rig(ball):
    bpy.ops.splatward.place_rig()
    bpy.ops.splatward.place_rig()
    assert len(ball.splatward.cameras) == 24
    assert len(bpy.data.cameras) == 24


def test_placed_rig_is_the_automatic_rig_and_follows_the_asset(ball, addon, core):
    ball.location = (3, 2, 1)
    bpy.ops.splatward.place_rig()
    splats, cameras = read_job_inputs(addon, ball)
    expected_pixels = project(core.create_automatic_rig(splats).training[5], splats)
    assert project(cameras[5], splats) == pytest.approx(expected_pixels, abs=0.05)

    ball.location = (0, 9, 0)
    ball.rotation_euler.z = 1
    splats, cameras = read_job_inputs(addon, ball)
    assert project(cameras[5], splats) == pytest.approx(expected_pixels, abs=0.05)


@pytest.fixture
def viewport_space(addon):
    return addon.viewport.areas.find_viewport_space(bpy.context)


def test_add_view_creates_a_camera_at_the_viewports_pose(ball, viewport_space):
    expected_pose = Matrix.Translation((3, -4, 2)) @ Matrix.Rotation(1.1, 4, "X")
    viewport_space.region_3d.view_matrix = expected_pose.inverted()
    bpy.ops.splatward.add_view()
    bpy.context.view_layer.update()
    actual_pose = ball.splatward.cameras[0].camera.matrix_world
    assert np.array(actual_pose) == pytest.approx(np.array(expected_pose), abs=1e-3)


def test_look_through_does_not_change_the_scenes_camera(ball, viewport_space):
    bpy.ops.splatward.add_view()
    bpy.ops.splatward.look_through()
    assert viewport_space.camera == ball.splatward.cameras[0].camera
    assert viewport_space.region_3d.view_perspective == "CAMERA"
    assert bpy.context.scene.camera is None


def test_remove_camera_deletes_a_generated_camera(ball):
    bpy.ops.splatward.add_view()
    bpy.ops.splatward.look_through()
    bpy.ops.splatward.remove_camera()
    assert not ball.splatward.cameras
    assert not bpy.data.cameras


def test_remove_camera_keeps_the_users_camera_in_the_scene(ball):
    camera = add_user_camera(ball)
    assert [entry.camera for entry in ball.splatward.cameras] == [camera]
    bpy.ops.splatward.remove_camera()
    assert not ball.splatward.cameras
    assert camera.name in bpy.context.scene.objects
