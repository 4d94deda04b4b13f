"""The copy of an asset that EEVEE and Cycles render: Blender's own splats from 5.3, and billboards before it.

The copy is not an asset, so no export and no job can receive it.
"""

import contextlib
import logging
from dataclasses import replace

import bpy
import numpy as np
from bpy.types import Context, Object, Scene

from .. import core
from . import asset, billboards, render_modifier
from .snapshot import DeferredSnapshot

logger = logging.getLogger(__name__)

_HAS_NATIVE_SPLATS = bpy.app.version >= (5, 3)

_IS_COPY_KEY = "splatward_native"
_RENDERED_SHADING_TYPES = ("MATERIAL", "RENDERED")
_MAX_TRANSPARENT_BOUNCES = 1024  # the most that Cycles allows


def is_copy(obj: Object) -> bool:
    """Return whether `create_copy` created `obj`."""
    return _IS_COPY_KEY in obj


def find_copy(context: Context, asset_object: Object) -> Object | None:
    """Return the native copy of `asset_object`."""
    return next((obj for obj in context.scene.objects if is_copy(obj) and obj.parent == asset_object), None)


def is_copy_shown(context: Context, asset_object: Object) -> bool:
    """Return whether the current viewport draws the asset's native copy, as it does in its rendered modes."""
    shading = getattr(context.space_data, "shading", None)
    if shading is None or shading.type not in _RENDERED_SHADING_TYPES:
        return False
    copy_object = find_copy(context, asset_object)
    return copy_object is not None and copy_object.visible_get()


def set_engine_visibility(context: Context, asset_object: Object, *, is_visible: bool) -> None:
    """Show or hide an asset in EEVEE and Cycles, which ignore what the viewport hides."""
    if copy_object := find_copy(context, asset_object):
        copy_object.hide_render = not is_visible
    for modifier in filter(render_modifier.is_render_modifier, asset_object.modifiers):
        modifier.show_render = is_visible


def _create_point_cloud(splats: core.ActivatedSplats, name: str) -> "bpy.types.PointCloud":
    point_cloud = bpy.data.pointclouds.new(name)
    point_cloud.resize(len(splats))
    point_cloud.type = "GAUSSIAN_SPLAT"

    def write_attribute(attribute_name: str, data_type: str, values: np.ndarray) -> None:
        attributes = point_cloud.attributes
        attribute = attributes.get(attribute_name) or attributes.new(attribute_name, data_type, "POINT")
        property_name = "value" if data_type == "QUATERNION" else "vector"
        attribute.data.foreach_set(property_name, np.ascontiguousarray(values, np.float32).ravel())

    sh_dc = (splats.base_colors - 0.5) / core.SH_C0
    write_attribute("position", "FLOAT_VECTOR", splats.positions)
    write_attribute("scale", "FLOAT_VECTOR", np.exp(splats.log_scales))
    write_attribute("rotation", "QUATERNION", splats.quats)
    write_attribute("radiance:base", "FLOAT4", np.column_stack([sh_dc, splats.opacities]))
    for index in range(splats.sh_rest.shape[1]):
        write_attribute(f"radiance:sh_{index}", "FLOAT_VECTOR", splats.sh_rest[:, index])
    return point_cloud


def remove_copy(context: Context, asset_object: Object) -> None:
    """Delete the asset's native copy if it has one, so that it renders as points again."""
    copy_object = find_copy(context, asset_object)
    if copy_object is None:
        return
    geometry = copy_object.data
    bpy.data.objects.remove(copy_object)
    if not geometry.users:
        bpy.data.batch_remove([geometry])
    asset_object.hide_render = False


def _create_copy_object(asset_object: Object) -> core.Coroutine[Object]:
    name = f"{asset_object.name} splats"
    with DeferredSnapshot(bpy.context, asset_object) as deferred_snapshot:
        snapshot = replace((yield from deferred_snapshot.read()), object_to_output=np.eye(4))
    splats = yield from core.run_in_thread(lambda: core.ActivatedSplats.from_splats(snapshot.to_splats()))
    if not len(splats):
        raise core.SplatwardError(f"{name} would be empty, since no Gaussian has finite values.")
    if _HAS_NATIVE_SPLATS:
        return bpy.data.objects.new(name, _create_point_cloud(splats, name))
    return billboards.create_object((yield from billboards.create_mesh(splats, name)), splats)


def create_copy(asset_object: Object) -> core.Coroutine[Object]:
    """Create or replace the copy that is rendered in place of the asset. Return the asset, which undo may replace."""
    asset_uid = asset_object.session_uid
    copy_object = yield from _create_copy_object(asset_object)
    asset_object = asset.find_object_by_uid(asset_uid)
    if asset_object is None:
        bpy.data.batch_remove([copy_object.data, copy_object])
        raise core.Cancelled
    context = bpy.context
    remove_copy(context, asset_object)
    copy_object.name = copy_object.data.name = f"{asset_object.name} splats"
    copy_object.parent = asset_object
    copy_object.hide_select = True  # Apply Transform would corrupt it
    copy_object[_IS_COPY_KEY] = True
    asset_object.hide_render = True
    editable_collections = (collection for collection in asset_object.users_collection if collection.is_editable)
    next(editable_collections, context.scene.collection).objects.link(copy_object)
    logger.info("Created %s.", copy_object.name)
    return asset_object


def adjust_scene(scene: Scene) -> list[str]:
    """Change the settings under which a copy would render wrongly, and return a phrase for each change."""
    changes = []
    view_settings = scene.view_settings
    if view_settings.view_transform != "Standard":
        with contextlib.suppress(TypeError):  # A custom OCIO configuration may lack it.
            old_transform = view_settings.view_transform
            view_settings.view_transform = "Standard"
            changes.append(f"the view transform from {old_transform} to Standard")
    cycles = getattr(scene, "cycles", None)
    if cycles and not _HAS_NATIVE_SPLATS and cycles.transparent_max_bounces < _MAX_TRANSPARENT_BOUNCES:
        changes.append(
            f"Cycles' transparent bounces from {cycles.transparent_max_bounces} to {_MAX_TRANSPARENT_BOUNCES}"
        )
        cycles.transparent_max_bounces = _MAX_TRANSPARENT_BOUNCES
    return changes
