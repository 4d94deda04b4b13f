"""The caption that marks the viewport while it shows the preview of an edit, a crop or a color grade."""

import blf
import bpy
from bpy.types import SpaceView3D

from ..data import edit_preview
from . import cleanup_preview

_TEXT = "Preview only: press {buttons} to keep it"
_FONT_ID = 0
_COLOR = (1.0, 0.75, 0.2, 1.0)
_OUTLINE_COLOR = (0.0, 0.0, 0.0, 1.0)
_OUTLINE_BLUR = 3
# These are in pixels, at a UI scale of 1.
_FONT_SIZE = 16
_LEFT_MARGIN = 20
_BOTTOM_MARGIN = 48  # above the header of Blender's Adjust Last Operation panel

_draw_handler: object = None


def _draw_caption() -> None:
    has_edit_preview = edit_preview.request_preview(bpy.context) is not None
    buttons = ["Edit Asset"] if has_edit_preview else cleanup_preview.list_unapplied_buttons(bpy.context)
    if not buttons:
        return
    ui_scale = bpy.context.preferences.system.ui_scale
    blf.size(_FONT_ID, _FONT_SIZE * ui_scale)
    blf.position(_FONT_ID, _LEFT_MARGIN * ui_scale, _BOTTOM_MARGIN * ui_scale, 0)
    blf.color(_FONT_ID, *_COLOR)
    blf.enable(_FONT_ID, blf.SHADOW)
    blf.shadow(_FONT_ID, _OUTLINE_BLUR, *_OUTLINE_COLOR)
    blf.draw(_FONT_ID, _TEXT.format(buttons=" and ".join(buttons)))
    blf.disable(_FONT_ID, blf.SHADOW)


def register() -> None:
    global _draw_handler
    _draw_handler = SpaceView3D.draw_handler_add(_draw_caption, (), "WINDOW", "POST_PIXEL")


def unregister() -> None:
    SpaceView3D.draw_handler_remove(_draw_handler, "WINDOW")
