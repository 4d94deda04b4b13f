"""Finds the 3D viewport that an operator acts on, and opens an image editor beside it."""

import bpy
from bpy.types import Area, Context, Image, Object, SpaceImageEditor, SpaceView3D

from .. import core
from ..data.camera_list import is_camera
from ..data.cameras import get_main_region

# The smaller half of a split is the new area, so with this factor the viewport keeps its sidebar.
_AREA_SPLIT_FACTOR = 0.38


def find_viewport_area(context: Context) -> Area:
    """Return the 3D viewport that the operator was called from, or else the largest one."""
    if context.area and context.area.type == "VIEW_3D":
        return context.area
    areas = [area for area in getattr(context.screen, "areas", ()) if area.type == "VIEW_3D"]
    if not areas:
        raise core.SplatwardError("There is no 3D viewport: open one.")
    return max(areas, key=lambda area: area.width * area.height)


def find_viewport_space(context: Context) -> SpaceView3D:
    """Return the space of `find_viewport_area`."""
    return find_viewport_area(context).spaces.active


def get_view_camera(space: SpaceView3D) -> Object | None:
    """Return the camera object that a viewport is looking through."""
    is_camera_view = space.region_3d.view_perspective == "CAMERA"
    return space.camera if is_camera_view and is_camera(space.camera) else None


def look_through_scene_camera() -> None:
    """Switch the largest 3D viewport to the scene's camera. A timer may call this."""
    window = bpy.context.window_manager.windows[0]
    with bpy.context.temp_override(window=window, screen=window.screen):
        find_viewport_space(bpy.context).region_3d.view_perspective = "CAMERA"


def _open_image_editor(context: Context) -> Area:
    """Return the screen's image editor. If it has none, split the viewport to create one."""
    area = next((area for area in context.screen.areas if area.type == "IMAGE_EDITOR"), None)
    if area is None:
        with context.temp_override(area=find_viewport_area(context)):
            bpy.ops.screen.area_split(direction="VERTICAL", factor=_AREA_SPLIT_FACTOR)
        area = context.screen.areas[-1]
        area.type = "IMAGE_EDITOR"
    return area


def show_image(context: Context, image: Image) -> SpaceImageEditor:
    """Show all of `image` in an image editor, and return that editor."""
    area = _open_image_editor(context)
    area.spaces.active.image = image
    if not bpy.app.background:
        with context.temp_override(area=area, region=get_main_region(area)):
            bpy.ops.image.view_all(fit_view=True)
    return area.spaces.active
