"""The Run On menu, and the entries in Blender's Import, Export, Render and View menus."""

import bpy
from bpy.types import Context, Menu

from .. import core
from ..client import connection
from ..client.connection import LOCAL_SERVER_NAME


class SPLATWARD_MT_servers(Menu):
    """Choose the backend that runs jobs, or pair with one on another machine"""

    bl_label = "Run On"

    def draw(self, context: Context) -> None:
        layout = self.layout
        selected_name = connection.get_server_name()
        for name in (LOCAL_SERVER_NAME, *core.pairing.list_server_names()):
            text = "This Computer" if name == LOCAL_SERVER_NAME else name
            icon = "RADIOBUT_ON" if name == selected_name else "RADIOBUT_OFF"
            layout.operator("splatward.run_on", text=text, icon=icon, translate=False).server = name
        layout.separator()
        layout.operator_context = "INVOKE_DEFAULT"
        layout.operator("splatward.pair", text="Pair with Another Machine...", icon="URL")
        if selected_name != LOCAL_SERVER_NAME:
            layout.operator("splatward.unpair", text=f"Unpair {selected_name}", icon="X", translate=False)


def _draw_import_entries(menu: Menu, context: Context) -> None:
    menu.layout.operator("splatward.import_splats", text="Gaussian Splats (.ply, .sog, .spz, ...)")


def _draw_export_entries(menu: Menu, context: Context) -> None:
    menu.layout.operator("splatward.export_splats", text="Gaussian Splats (.ply, .sog, .spz, .splat, .glb)")
    menu.layout.operator("splatward.export_delivery", text="Gaussian Splats for Delivery")


def _draw_render_entries(menu: Menu, context: Context) -> None:
    menu.layout.separator()
    menu.layout.operator("splatward.render_image", text="Render Image with Splatward", icon="RENDER_STILL")
    menu.layout.operator("splatward.render_animation", text="Render Animation with Splatward", icon="RENDER_ANIMATION")


def _draw_view_entries(menu: Menu, context: Context) -> None:
    """Blender's Viewport Render Image calls no draw handler, so it can't show assets."""
    menu.layout.separator()
    menu.layout.operator("splatward.render_image", text="Viewport Render with Splats").use_viewport = True


CLASSES = (SPLATWARD_MT_servers,)


def register() -> None:
    bpy.types.TOPBAR_MT_file_import.append(_draw_import_entries)
    bpy.types.TOPBAR_MT_file_export.append(_draw_export_entries)
    bpy.types.TOPBAR_MT_render.append(_draw_render_entries)
    bpy.types.VIEW3D_MT_view.append(_draw_view_entries)


def unregister() -> None:
    bpy.types.TOPBAR_MT_file_import.remove(_draw_import_entries)
    bpy.types.TOPBAR_MT_file_export.remove(_draw_export_entries)
    bpy.types.TOPBAR_MT_render.remove(_draw_render_entries)
    bpy.types.VIEW3D_MT_view.remove(_draw_view_entries)
