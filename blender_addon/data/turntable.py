"""A turntable as Blender objects: a camera whose parent turns once over the scene's frame range."""

import bpy
import numpy as np
from bpy.types import Context, Object, Scene
from mathutils import Matrix

from .. import core
from . import cameras

_PIVOT_NAME = "Turntable"
_CAMERA_NAME = "Turntable Camera"
_Z_AXIS_INDEX = 2
# Blender evaluates a simple expression without Python. The frame after the last would repeat the first.
_ANGLE_EXPRESSION = "2 * pi * (frame - frame_start) / (frame_end - frame_start + 1)"


def _drive_rotation(pivot_object: Object, scene: Scene) -> None:
    """Use a driver, since keyframes would leave a seam as soon as the frame range changes."""
    driver = pivot_object.driver_add("delta_rotation_euler", _Z_AXIS_INDEX).driver
    for property_name in ("frame_start", "frame_end"):
        variable = driver.variables.new()
        variable.name = property_name
        target = variable.targets[0]
        target.id_type = "SCENE"
        target.id = scene
        target.data_path = property_name
    driver.expression = _ANGLE_EXPRESSION


def add_turntable(context: Context, turntable: core.Turntable, file_to_world: np.ndarray, display_size: float) -> None:
    """Add the objects of `turntable`, which is in the axes of a file, and make its camera the scene's."""
    scene = context.scene
    pivot_object = bpy.data.objects.new(_PIVOT_NAME, None)
    pivot_object.location = file_to_world[:3, :3] @ turntable.pivot
    pivot_object.empty_display_size = display_size
    _drive_rotation(pivot_object, scene)

    camera_object = cameras.to_camera_object(turntable.camera, file_to_world, _CAMERA_NAME, display_size)
    cameras.use_scene_image_format(camera_object)
    camera_to_pivot = Matrix.Translation(-pivot_object.location) @ camera_object.matrix_world
    camera_object.parent = pivot_object
    camera_object.matrix_basis = camera_to_pivot
    for obj in (pivot_object, camera_object):
        scene.collection.objects.link(obj)
    scene.camera = camera_object
    context.view_layer.update()
