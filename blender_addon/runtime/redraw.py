"""Redraw requests, for changes that Blender does not know of."""

from collections.abc import Iterator

import bpy
from bpy.types import Area


def _iterate_areas(area_type: str) -> Iterator[Area]:
    for window in bpy.context.window_manager.windows:
        for area in window.screen.areas:
            if area.type == area_type:
                yield area


def redraw_panels() -> None:
    """Request a redraw of the preferences and of the 3D viewports' sidebars."""
    for area in _iterate_areas("PREFERENCES"):
        area.tag_redraw()
    for area in _iterate_areas("VIEW_3D"):
        for region in area.regions:
            if region.type == "UI":
                region.tag_redraw()


def redraw_viewports() -> None:
    """Request a redraw of every region of the 3D viewports."""
    for area in _iterate_areas("VIEW_3D"):
        area.tag_redraw()
