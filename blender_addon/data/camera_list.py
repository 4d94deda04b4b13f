"""The list of camera objects that each asset has, from which jobs render it."""

import logging
from collections.abc import Sequence

import bpy
import numpy as np
from bpy.types import Context, Object

from .. import core
from . import asset, cameras

logger = logging.getLogger(__name__)

_COLLECTION_NAME = "Splatward Cameras"
_IS_GENERATED_KEY = "splatward_made"  # on the camera objects that the add-on created
_IS_RIG_KEY = "splatward_rig"  # true on those that the next Place Rig replaces
_DISPLAY_SIZES_PER_RIG_SPREAD = 8


def is_camera(obj: Object | None) -> bool:
    """Return whether `obj` is a camera object."""
    return obj is not None and obj.type == "CAMERA"


def list_camera_objects(context: Context, asset_object: Object) -> list[Object]:
    """Return the asset's cameras, except those that were deleted from the scene."""
    camera_objects = (entry.camera for entry in asset_object.splatward.cameras)
    return [obj for obj in camera_objects if is_camera(obj) and context.scene in obj.users_scene]


def read_cameras(context: Context, asset_object: Object) -> list[core.Camera]:
    """Return the asset's cameras in the axes of its file."""
    file_to_world = asset.get_file_to_world(asset_object)
    camera_objects = list_camera_objects(context, asset_object)
    return [cameras.from_camera_object(context, obj, file_to_world) for obj in camera_objects]


def add_entry(asset_object: Object, camera_object: Object) -> None:
    """Append `camera_object` to the list and highlight it, unless it is already listed."""
    entries = asset_object.splatward.cameras
    if all(entry.camera != camera_object for entry in entries):
        entries.add().camera = camera_object
        asset_object.splatward.camera_index = len(entries) - 1


def remove_entry(asset_object: Object, index: int) -> None:
    """Remove a camera from the list. Delete it too, if the add-on created it and nothing else uses it."""
    asset_properties = asset_object.splatward
    camera_object = asset_properties.cameras[index].camera
    asset_properties.cameras.remove(index)
    last_index = len(asset_properties.cameras) - 1
    asset_properties.camera_index = max(0, min(asset_properties.camera_index, last_index))

    if camera_object is None or _IS_GENERATED_KEY not in camera_object:
        return
    if camera_object.users > 1 or any(scene.camera == camera_object for scene in bpy.data.scenes):
        return
    camera_data = camera_object.data
    bpy.data.objects.remove(camera_object)
    if not camera_data.users:
        bpy.data.cameras.remove(camera_data)


def add_generated_camera(context: Context, asset_object: Object, camera_object: Object) -> None:
    """Link a new `camera_object` to the scene, parent it to the asset, and list it."""
    children = context.scene.collection.children
    collection = next((child for child in children if child.name.startswith(_COLLECTION_NAME)), None)
    if collection is None:
        collection = bpy.data.collections.new(_COLLECTION_NAME)
        children.link(collection)
    collection.objects.link(camera_object)
    camera_object.parent = asset_object
    camera_object.matrix_parent_inverse = asset_object.matrix_world.inverted_safe()
    camera_object[_IS_GENERATED_KEY] = True
    add_entry(asset_object, camera_object)


def add_cameras(context: Context, asset_object: Object, views: Sequence[core.Camera], *, is_rig: bool) -> None:
    """Create and list a camera object for each of `views`, which are in the axes of the asset's file."""
    file_to_world = asset.get_file_to_world(asset_object)
    spread = float(np.std([view.position for view in views], axis=0).max())
    display_size = spread / _DISPLAY_SIZES_PER_RIG_SPREAD or 1
    for view in views:
        camera_object = cameras.to_camera_object(view, file_to_world, f"{asset_object.name} {view.name}", display_size)
        camera_object[_IS_RIG_KEY] = is_rig
        add_generated_camera(context, asset_object, camera_object)
    logger.info("Added %d cameras to %s.", len(views), asset_object.name)


def remove_rig(asset_object: Object) -> None:
    """Remove the cameras that Place Rig added, and the entries whose cameras were deleted."""
    entries = asset_object.splatward.cameras
    for index in reversed(range(len(entries))):
        camera_object = entries[index].camera
        if camera_object is None or camera_object.get(_IS_RIG_KEY):
            remove_entry(asset_object, index)
