"""The base classes and the widgets that the panels share."""

import textwrap
from collections.abc import Iterable

import bpy
from bpy.types import Context, Object, UILayout

from ..data import snapshot_cache
from ..data.mesh_storage import is_asset
from ..runtime.messages import format_for_ui
from ..runtime.state import runtime_state

# These are in pixels, at a UI scale of 1.
_CHARACTER_WIDTH = 5.9
_TEXT_MARGIN = 70
_ICON_WIDTH = 25

_MIN_LINE_LENGTH = 20
_LINE_HEIGHT_SCALE = 0.8
_PRIMARY_BUTTON_SCALE = 1.5


class SidebarPanel(bpy.types.Panel):
    """A panel of the Splatward tab."""

    bl_space_type = "VIEW_3D"
    bl_region_type = "UI"
    bl_category = "Splatward"


class AssetPanel(SidebarPanel):
    """A panel that is shown only while the active object is an asset."""

    @classmethod
    def poll(cls, context: Context) -> bool:
        return is_asset(context.active_object)


def draw_paragraph(
    layout: UILayout,
    context: Context,
    text: str,
    icon: str = "NONE",
    *,
    width: float | None = None,
    is_verbatim: bool = False,
) -> None:
    """Draw `text` wrapped to `width`, by default the region's, since Blender's labels don't wrap.

    Unless it `is_verbatim`, as the user's own text is, it is rewritten to name Blender's controls.
    """
    if not is_verbatim:
        text = format_for_ui(text)
    has_icon = icon != "NONE"
    if width is None:
        width = context.region.width / (context.preferences.system.ui_scale or 1)
    text_width = width - _TEXT_MARGIN
    if has_icon:
        text_width -= _ICON_WIDTH
    line_length = max(_MIN_LINE_LENGTH, int(text_width / _CHARACTER_WIDTH))
    lines = [line for source_line in text.splitlines() for line in textwrap.wrap(source_line, line_length)]
    column = layout.column(align=True)
    column.scale_y = _LINE_HEIGHT_SCALE
    for index, line in enumerate(lines):
        column.label(text=line, icon="BLANK1" if has_icon and index > 0 else icon, translate=False)


def draw_headline(layout: UILayout, context: Context, headline: Iterable[str], warnings: Iterable[str]) -> None:
    """Draw the short form of a job's result, and each of its `warnings`."""
    draw_paragraph(layout, context, "\n".join(headline))
    for warning in warnings:
        draw_paragraph(layout, context, warning, "INFO")


def add_job_column(layout: UILayout) -> UILayout:
    """Add a column that is disabled while a job runs."""
    column = layout.column()
    column.enabled = runtime_state.job_task is None
    return column


def add_primary_row(layout: UILayout) -> UILayout:
    """Add a tall row for a panel's main button."""
    row = layout.row()
    row.scale_y = _PRIMARY_BUTTON_SCALE
    return row


def use_property_split(layout: UILayout) -> None:
    """Put the labels of properties in a column of their own, with no animation buttons."""
    layout.use_property_split = True
    layout.use_property_decorate = False


def draw_selection_row(layout: UILayout, asset_object: Object, hint: str) -> int:
    """Draw the number of selected points, or `hint` if there are none, and return that number."""
    selected_count = snapshot_cache.request_selected_count(asset_object)
    row = layout.row()
    if selected_count:
        row.label(text=f"{selected_count:,} points selected")
        row.operator("splatward.select_nothing", text="", icon="X")
    else:
        row.label(text=hint)
    return selected_count
