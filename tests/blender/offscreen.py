"""Reads back what the add-on draws with software OpenGL or Vulkan, and renders the same view with the backend."""

import subprocess

import bpy
import gpu
import numpy as np
from bpy_helpers import read_image_file, set_render_size
from mathutils import Matrix

DISPLAY_GAMMA = 2.2


def draw_viewport(addon, camera_object, size, depth=1.0):
    """Return the image [H, W, 3] that Blender's window would show over black. `depth` fills the depth buffer."""
    addon.viewport.frame_renderer.initialize_gpu()
    width, height = size
    bpy.context.preferences.themes[0].view_3d.space.gradients.high_gradient = (0, 0, 0)
    projection = camera_object.calc_matrix_camera(bpy.context.evaluated_depsgraph_get(), x=width, y=height)
    color_texture = gpu.types.GPUTexture(size, format="RGBA32F")
    depth_texture = gpu.types.GPUTexture(size, format="DEPTH32F_STENCIL8")
    framebuffer = gpu.types.GPUFrameBuffer(color_slots=color_texture, depth_slot=depth_texture)
    pixels = gpu.types.Buffer("FLOAT", 4 * width * height)
    with framebuffer.bind():
        framebuffer.clear(color=(0, 0, 0, 1), depth=depth)
        gpu.matrix.load_matrix(Matrix(camera_object.matrix_world).inverted())
        gpu.matrix.load_projection_matrix(projection)
        addon.viewport.draw_handler.draw_assets()
        framebuffer.read_color(0, 0, width, height, 4, 0, "FLOAT", data=pixels)
    linear_rgb = np.array(pixels).reshape(height, width, 4)[::-1, :, :3].clip(0, 1)
    return linear_rgb ** (1 / DISPLAY_GAMMA)


def render_cameras(addon, splats, cameras, directory):
    """Return the backend's image [H, W, 3] of `splats` for each of the core's `cameras`."""
    addon.core.write_splats(splats, directory / "render.ply")
    addon.core.write_cameras(cameras, directory / "cameras.json")
    command = ["splatward", "render", "render.ply", "--cameras", "cameras.json", "-o", "views"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return [read_image_file(path) for path in sorted((directory / "views").glob("*.png"))]


def render_with_backend(addon, splats, camera_objects, size, directory):
    """Call `render_cameras` for Blender's `camera_objects`. `splats` are in the axes of their file."""
    set_render_size(size)
    file_to_world = addon.data.asset.compute_file_to_world(splats)
    cameras = [addon.data.cameras.from_camera_object(bpy.context, obj, file_to_world) for obj in camera_objects]
    return render_cameras(addon, splats, cameras, directory)


def add_camera_for(addon, asset, index=0, **camera_properties):
    """Add a camera object at one of the held-out views of the asset's rig."""
    splats = addon.data.snapshot.read_subsample(bpy.context, asset)
    view = addon.core.create_automatic_rig(splats).held_out[index]
    camera_object = addon.data.cameras.to_camera_object(view, addon.data.asset.get_file_to_world(asset), "view", 1)
    addon.data.cameras.use_scene_image_format(camera_object)
    for name, value in camera_properties.items():
        setattr(camera_object.data, name, value)
    if camera_object.data.type == "ORTHO":
        camera_object.data.ortho_scale = 0.6 * np.linalg.norm(view.position - np.median(splats.positions, axis=0))
    bpy.context.scene.collection.objects.link(camera_object)
    bpy.context.view_layer.update()
    return camera_object


def compute_psnr(actual, expected):
    return -10 * np.log10(max(np.square(actual - expected).mean(), 1e-12))
