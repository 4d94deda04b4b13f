"""Short steps that many of the add-on's tests take."""

import bpy
import numpy as np

from helpers.scenes import write_ply

# The weakest protection that is quick to run. It always measures as unprotected, so its result is named "failed".
QUICK_SETTINGS = {"resolution": 32, "steps": 4, "budget": 1}


def import_asset(path):
    bpy.ops.splatward.import_splats(filepath=str(path))
    return bpy.context.active_object


def import_columns(path, columns=None, **options):
    """Write `columns` as a PLY file at `path`, and import it."""
    return import_asset(write_ply(path, columns, **options))


def activate(obj):
    bpy.context.view_layer.objects.active = obj


def set_transform(obj):
    """Give `obj` an arbitrary location and rotation, and a scale of 2."""
    obj.location = (1, -2, 0.5)
    obj.rotation_euler = (0.3, 1.1, -0.7)
    obj.scale = (2, 2, 2)


def select_first_points(asset, count):
    asset.data.vertices.foreach_set("select", np.arange(len(asset.data.vertices)) < count)


def delete_first_points_in_edit_mode(asset, count):
    """Delete `count` vertices of the active `asset`, and stay in Edit Mode."""
    select_first_points(asset, count)
    bpy.ops.object.mode_set(mode="EDIT")
    bpy.ops.mesh.delete(type="VERT")


def read_pixels(image):
    """Return the RGBA pixels [H, W, 4] of `image`, bottom row first."""
    width, height = image.size
    return np.array(image.pixels).reshape(height, width, 4)


def read_image_file(path):
    """Return the RGB pixels [H, W, 3] of an image file, top row first."""
    return read_pixels(bpy.data.images.load(str(path)))[::-1, :, :3]


def set_render_size(size):
    render = bpy.context.scene.render
    render.resolution_x, render.resolution_y = size


def save_and_reopen(path):
    bpy.ops.wm.save_as_mainfile(filepath=str(path))
    bpy.ops.wm.open_mainfile(filepath=str(path))


def save_uncompressed(path):
    """Save the .blend file, and return its content."""
    bpy.ops.wm.save_as_mainfile(filepath=str(path), compress=False)
    return path.read_bytes()


def list_drawn_assets(addon):
    instances = addon.data.versions.list_drawn_instances(bpy.context, bpy.context.visible_objects)
    return [instance.asset_object for instance in instances]


def read_job_inputs(addon, asset):
    """Return the splats and the cameras that a job on `asset` would get."""
    inputs = addon.client.job_io.collect_scene_inputs(bpy.context, asset)
    with inputs["scene"] as deferred_snapshot:
        return addon.core.run_blocking(deferred_snapshot.read()).to_splats(), inputs["cameras"]


def list_label_texts(layout):
    """Return the text of each label that was drawn in a MagicMock `layout` or in its children."""
    return [keywords["text"] for name, _, keywords in layout.mock_calls if name.endswith("label")]
