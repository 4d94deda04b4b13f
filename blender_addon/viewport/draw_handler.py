"""The viewport's draw handler. It draws splats, and falls back to points if it can't."""

import functools
import logging
from collections.abc import Callable
from typing import TypeVar, cast

import bpy
import numpy as np
from bpy.types import Context, Object, SpaceView3D

from .. import core
from ..data import coverage, edit_preview, snapshot_cache, version_tree, versions
from ..data.coverage import Coverage
from ..data.mesh_storage import APPEARANCE_COLUMNS
from ..data.snapshot import Snapshot
from ..data.versions import AssetInstance
from ..runtime.redraw import redraw_panels
from . import cleanup_preview, shaders, splat_renderer
from .overlay import Overlay
from .point_renderer import PointRenderer
from .splat_renderer import PackedInstance
from .texture_packing import PackedAsset

logger = logging.getLogger(__name__)

Drawable = TypeVar("Drawable", PackedAsset, PointRenderer)

_ATLAS_OVERFLOW_MESSAGE = "The assets exceed the GPU's maximum texture size, so they are drawn as points."

_draw_handler: object = None
_fallback_message = ""


@functools.lru_cache(maxsize=1)
def _create_tinted_copy(drawable: PackedAsset | PointRenderer, tinted: Coverage) -> PackedAsset | PointRenderer:
    return drawable.with_uncovered_tint(tinted.uncovered_mask)


def _apply_coverage(drawable: Drawable, asset_object: Object) -> Drawable:
    """Return `drawable`, or a tinted copy while Show Uncovered applies to `asset_object`."""
    tinted = coverage.request_tinted_coverage(bpy.context, asset_object)
    return cast(Drawable, _create_tinted_copy(drawable, tinted)) if tinted else drawable


def _request_packed_asset(asset_object: Object) -> PackedAsset | None:
    packed_asset = snapshot_cache.request_value(asset_object, PackedAsset.from_snapshot)
    return _apply_coverage(packed_asset, asset_object) if isinstance(packed_asset, PackedAsset) else None


@functools.lru_cache(maxsize=1)
def _estimate_original_to_result(original: PackedAsset, result: PackedAsset) -> np.ndarray | None:
    return core.estimate_global_transform(original.positions, result.positions)


def _substitute_original(
    context: Context, objects: list[Object], instances: list[PackedInstance]
) -> list[PackedInstance]:
    """Return `instances` with the active one replaced by its original, aligned to it. Return [] if there is none."""
    if context.active_object not in objects:
        return []
    original_object = version_tree.find_compared_version(context, context.active_object)
    original = _request_packed_asset(original_object) if original_object else None
    if original_object is None or original is None:
        return []
    index = objects.index(context.active_object)
    result, result_to_world, _ = instances[index]
    original_to_result = _estimate_original_to_result(original, result)
    if original_to_result is None:
        original_to_world = np.array(original_object.matrix_world)
    else:
        original_to_world = result_to_world @ original_to_result
    return [*instances[:index], PackedInstance(original, original_to_world), *instances[index + 1 :]]


def _request_preview(
    context: Context, asset_object: Object, create_drawable: Callable[[Snapshot], Drawable]
) -> tuple[Drawable, np.ndarray] | None:
    """Return the preview of an edit of `asset_object` and its matrix [4, 4] to object space, if it has one."""
    preview = edit_preview.request_preview(context) if asset_object == context.active_object else None
    drawable = preview.request_value(create_drawable) if preview else None
    return (drawable, preview.compute_preview_to_object(asset_object)) if preview and drawable else None


def _substitute_preview(
    context: Context, objects: list[Object], instances: list[PackedInstance]
) -> list[PackedInstance]:
    """Return `instances` with the active one replaced by the preview of its edit. Return [] if there is none."""
    for index, asset_object in enumerate(objects):
        if preview := _request_preview(context, asset_object, PackedAsset.from_snapshot):
            packed_preview, preview_to_object = preview
            instance = PackedInstance(packed_preview, instances[index].object_to_world @ preview_to_object)
            return [*instances[:index], instance, *instances[index + 1 :]]
    return []


def _get_background_color(context: Context) -> tuple[float, ...]:
    """Return the viewport's background in sRGB."""
    shading = getattr(context.space_data, "shading", None)
    if shading is None or shading.background_type == "THEME":
        return tuple(context.preferences.themes[0].view_3d.space.gradients.high_gradient)
    world = context.scene.world
    linear_color = world.color if shading.background_type == "WORLD" and world else shading.background_color
    return tuple(linear_color.from_scene_linear_to_srgb())


def _try_draw_splats(context: Context, asset_instances: list[AssetInstance]) -> str:
    """Draw the assets as splats and return "", or return why that is impossible."""
    try:
        # Both are compiled first, so that a failure changes no GPU state.
        shaders.get_shader(shaders.SPLAT_SHADER)
        shaders.get_shader(shaders.COMPOSITE_SHADER)
    except shaders.ShaderCompileError as error:
        return f"{error}, so assets are drawn as points. The system console has the compiler's log."

    objects = []
    instances = []
    for instance in asset_instances:
        if packed_asset := _request_packed_asset(instance.asset_object):
            objects.append(instance.asset_object)
            overlay = cleanup_preview.request_overlay(context, instance.asset_object)
            instances.append(PackedInstance(packed_asset, instance.object_to_world, overlay))
    view = context.scene.splatward.view
    if preview_instances := _substitute_preview(context, objects, instances):
        original_instances = [] if view.compare == "OFF" else instances
        instances = preview_instances
    else:
        original_instances = [] if view.compare == "OFF" else _substitute_original(context, objects, instances)
    if not splat_renderer.fits_in_atlas(instances + original_instances):
        return _ATLAS_OVERFLOW_MESSAGE

    comparison = view.compare if original_instances else "OFF"
    if comparison == "TOGGLE":
        if view.show_original:
            instances = original_instances
        original_instances = []
    if instances:
        splat_renderer.draw_splats(
            instances,
            original_instances,
            background=_get_background_color(context),
            split=view.split if comparison == "SPLIT" else 0,
            gain=view.gain if comparison == "DIFFERENCE" else 0,
            viewport_id=context.region.as_pointer() if context.region else 0,
        )
    return ""


@functools.lru_cache(maxsize=1)
def _create_overlaid_points(renderer: PointRenderer, overlay: Overlay) -> PointRenderer:
    return renderer.with_overlay(overlay)


def _draw_points(asset_instances: list[AssetInstance]) -> None:
    for instance in asset_instances:
        if preview := _request_preview(bpy.context, instance.asset_object, PointRenderer.from_snapshot):
            preview_renderer, preview_to_object = preview
            preview_renderer.draw(instance.object_to_world @ preview_to_object)
            continue
        renderer = snapshot_cache.request_value(instance.asset_object, PointRenderer.from_snapshot, APPEARANCE_COLUMNS)
        if isinstance(renderer, PointRenderer):
            renderer = _apply_coverage(renderer, instance.asset_object)
            if overlay := cleanup_preview.request_overlay(bpy.context, instance.asset_object):
                renderer = _create_overlaid_points(renderer, overlay)
            renderer.draw(instance.object_to_world)


def get_fallback_message() -> str:
    """Return why the last redraw used points although splats were chosen, or "" if it did not."""
    return _fallback_message


def _set_fallback_message(message: str) -> None:
    global _fallback_message
    if message == _fallback_message:
        return
    if message:
        logger.info("%s", message)
    _fallback_message = message
    redraw_panels()


def draw_assets() -> None:
    """Draw the visible assets into the active framebuffer."""
    context = bpy.context
    asset_instances = versions.list_drawn_instances(context, context.visible_objects)
    if not any(coverage.request_tinted_coverage(context, instance.asset_object) for instance in asset_instances):
        _create_tinted_copy.cache_clear()  # the copy is as large as its asset
    use_splats = bool(asset_instances) and context.scene.splatward.view.mode == "SPLATS"
    _set_fallback_message(_try_draw_splats(context, asset_instances) if use_splats else "")
    if _fallback_message or not use_splats:
        splat_renderer.release_textures()
        _draw_points(asset_instances)


def register() -> None:
    global _draw_handler
    _draw_handler = SpaceView3D.draw_handler_add(draw_assets, (), "WINDOW", "POST_VIEW")


def unregister() -> None:
    SpaceView3D.draw_handler_remove(_draw_handler, "WINDOW")
    _create_tinted_copy.cache_clear()
    _create_overlaid_points.cache_clear()
    cleanup_preview.release_caches()
    splat_renderer.release_textures()
