"""What a scene renders, and temporary copies of it, which change render settings without touching the user's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import bpy
import numpy as np
from bpy.types import Context, ImageFormatSettings, LayerCollection, Object, Scene

from .. import core
from . import cameras, native_splats, versions
from .mesh_storage import is_asset
from .versions import AssetInstance

_COPY_NAME = "Splatward Render"
_TYPES_WITHOUT_GEOMETRY = ("ARMATURE", "CAMERA", "EMPTY", "LATTICE", "LIGHT", "LIGHT_PROBE", "SPEAKER")
_RENDER_POLL_SECONDS = 0.05


class RenderView(NamedTuple):
    """A camera at the scene's output size, in OpenGL's conventions."""

    width: int
    height: int
    world_to_view: np.ndarray  # [4, 4]
    projection: np.ndarray  # [4, 4]


def get_output_size(scene: Scene) -> tuple[int, int]:
    """Return the width and the height of the scene's renders, in pixels."""
    render = scene.render
    width = render.resolution_x * render.resolution_percentage // 100
    height = render.resolution_y * render.resolution_percentage // 100
    return max(width, 1), max(height, 1)


def compute_render_view(context: Context, camera_object: Object | None) -> RenderView:
    """Return the view that Blender's engines render through `camera_object`."""
    if camera_object is None or camera_object.type != "CAMERA":
        raise core.SplatwardError("The scene has no camera: press Add Turntable, or add a camera.")
    cameras.check_camera_type(camera_object)
    render = context.scene.render
    width, height = get_output_size(context.scene)
    projection = camera_object.calc_matrix_camera(
        context.evaluated_depsgraph_get(),
        x=width,
        y=height,
        scale_x=render.pixel_aspect_x,
        scale_y=render.pixel_aspect_y,
    )
    world_to_view = camera_object.matrix_world.normalized().inverted_safe()  # Blender ignores a camera's scale.
    return RenderView(width, height, np.array(world_to_view), np.array(projection))


def _iterate_enabled_objects(layer_collection: LayerCollection) -> Iterator[Object]:
    """Yield the objects of the collections that are enabled in renders."""
    if layer_collection.exclude or layer_collection.collection.hide_render:
        return
    yield from layer_collection.collection.objects
    for child in layer_collection.children:
        yield from _iterate_enabled_objects(child)


def _is_enabled_in_renders(context: Context, obj: Object) -> bool:
    """Return whether `obj` is enabled in renders, or is an asset that is disabled only because it has a copy."""
    return not obj.hide_render or (is_asset(obj) and native_splats.find_copy(context, obj) is not None)


def list_rendered_assets(context: Context) -> list[AssetInstance]:
    """Return the assets that the viewport shows, unless they are disabled in renders."""
    objects = dict.fromkeys(_iterate_enabled_objects(context.view_layer.layer_collection))
    visible_objects = [obj for obj in objects if obj.visible_get() and _is_enabled_in_renders(context, obj)]
    instances = versions.list_front_instances(context, visible_objects)
    return [instance for instance in instances if _is_enabled_in_renders(context, instance.asset_object)]


def _iterate_members(obj: Object) -> Iterator[Object]:
    """Yield `obj`, and every object in the collection that it instances."""
    yield obj
    if obj.instance_type == "COLLECTION" and obj.instance_collection:
        for member in obj.instance_collection.all_objects:
            yield from _iterate_members(member)


def _shows_gaussians(obj: Object) -> bool:
    return is_asset(obj) or native_splats.is_copy(obj)


def list_other_objects(context: Context) -> list[Object]:
    """Return the objects that the scene's engine renders, without the assets. Return [] if none has geometry."""
    enabled_objects = dict.fromkeys(_iterate_enabled_objects(context.view_layer.layer_collection))
    objects = [obj for obj in enabled_objects if not obj.hide_render and not _shows_gaussians(obj)]
    has_geometry = any(
        member.type not in _TYPES_WITHOUT_GEOMETRY and not member.hide_render and not _shows_gaussians(member)
        for obj in objects
        for member in _iterate_members(obj)
    )
    return objects if has_geometry else []


@contextmanager
def hide_instanced_assets(objects: Iterable[Object]) -> Iterator[None]:
    """Disable in renders the assets that `objects` instance, since a scene can't unlink those."""
    members = {member for obj in objects for member in _iterate_members(obj)}
    hidden_uids = {member.session_uid for member in members if _shows_gaussians(member) and not member.hide_render}

    def set_hidden(is_hidden: bool) -> None:
        for obj in bpy.data.objects:
            if obj.session_uid in hidden_uids:
                obj.hide_render = is_hidden

    set_hidden(True)
    try:
        yield
    finally:
        set_hidden(False)


def find_scene_by_uid(session_uid: int) -> Scene | None:
    """Return the scene with `session_uid`. Undo invalidates references, so a coroutine calls this after a yield."""
    return next((scene for scene in bpy.data.scenes if scene.session_uid == session_uid), None)


@contextmanager
def open_scene_copy(scene: Scene, objects: Iterable[Object] = ()) -> Iterator[Scene]:
    """Yield a scene with the settings of `scene`, only `objects`, and no post-processing. It is deleted on exit."""
    scene_copy = scene.copy()
    copy_uid = scene_copy.session_uid
    try:
        scene_copy.name = _COPY_NAME
        scene_copy.use_fake_user = False
        root = scene_copy.collection
        for child in list(root.children):
            root.children.unlink(child)
        for obj in list(root.objects):
            root.objects.unlink(obj)
        for obj in objects:
            root.objects.link(obj)
        scene_copy.sequence_editor_clear()
        render = scene_copy.render
        render.use_compositing = False
        render.use_border = False
        render.use_multiview = False
        render.use_stamp = False
        yield scene_copy
    finally:
        # A render that still runs uses the scene. That happens only while its file is closing.
        if (current_copy := find_scene_by_uid(copy_uid)) and not bpy.app.is_job_running("RENDER"):
            bpy.data.scenes.remove(current_copy)


def set_file_format(image_settings: ImageFormatSettings, file_format: str) -> None:
    """Select `file_format`. From Blender 5.0, its media type must be selected first."""
    if hasattr(image_settings, "media_type"):
        image_settings.media_type = "VIDEO" if file_format == "FFMPEG" else "IMAGE"
    image_settings.file_format = file_format


def reset_color_management(scene: Scene) -> None:
    """Make `scene` write sRGB values unchanged."""
    scene.render.image_settings.color_management = "FOLLOW_SCENE"
    scene.render.dither_intensity = 0
    scene.display_settings.display_device = "sRGB"
    scene.sequencer_colorspace_settings.name = "sRGB"
    view_settings = scene.view_settings
    view_settings.view_transform = "Standard"
    view_settings.look = "None"
    view_settings.exposure = 0
    view_settings.gamma = 1
    view_settings.use_curve_mapping = False
    if hasattr(view_settings, "use_white_balance"):  # from Blender 4.3
        view_settings.use_white_balance = False


def run_blender_render(scene: Scene, *, blocking: bool, animation: bool = False) -> core.Coroutine[None]:
    """Render `scene` to its output path. Unless `blocking`, that is a background job of Blender's, with no window."""
    arguments = {"scene": scene.name, "animation": animation, "write_still": not animation}
    view_preferences = bpy.context.preferences.view
    display_type = view_preferences.render_display_type
    try:
        if blocking or bpy.app.background:
            bpy.ops.render.render(**arguments)
            return
        view_preferences.render_display_type = "NONE"
        with bpy.context.temp_override(window=bpy.context.window_manager.windows[0]):
            bpy.ops.render.render("INVOKE_DEFAULT", **arguments)
    except RuntimeError as error:  # This is how an operator's error report reaches a script.
        raise core.SplatwardError(f"Blender could not render: {str(error).strip()}") from error
    finally:
        view_preferences.render_display_type = display_type
    yield _RENDER_POLL_SECONDS
    while bpy.app.is_job_running("RENDER"):
        yield _RENDER_POLL_SECONDS
    yield _RENDER_POLL_SECONDS  # The operator's modal handler ends after its job.
