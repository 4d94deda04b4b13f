"""The Render panel."""

from bpy.types import Context, UILayout

from ..data import native_splats, render_output, render_scene
from ..data.mesh_storage import is_asset
from ..operators.render import TASK_TITLES
from ..runtime.state import runtime_state
from .main_panel import draw_job_progress
from .widgets import SidebarPanel, add_job_column, add_primary_row, draw_paragraph, use_property_split


def _draw_output_settings(layout: UILayout, context: Context) -> None:
    scene = context.scene
    render = scene.render
    use_property_split(layout)
    layout.prop(scene, "camera")
    size_column = layout.column(align=True)
    size_column.prop(render, "resolution_x", text="Width")
    size_column.prop(render, "resolution_y", text="Height")
    layout.prop(scene, "frame_end", text="Last Frame")
    layout.prop(render, "film_transparent")
    layout.prop(scene.splatward.render, "background")
    layout.prop(render, "filepath", text="Output")


def _draw_notes(layout: UILayout, context: Context) -> None:
    render = context.scene.render
    if render.resolution_percentage != 100:
        width, height = render_scene.get_output_size(context.scene)
        draw_paragraph(layout, context, f"At {render.resolution_percentage}%, the size is {width}×{height}.", "INFO")
    if render_output.is_transparent(context.scene):
        draw_paragraph(layout, context, "An MP4 can't be transparent, so it gets the background.", "INFO")
    elif render.film_transparent:
        draw_paragraph(layout, context, "Transparency needs a file format with RGBA.", "ERROR")
        layout.row().prop(render.image_settings, "color_mode", expand=True)


def _draw_native_splat_controls(layout: UILayout, context: Context) -> None:
    layout.label(text="For EEVEE and Cycles (F12)")
    if native_splats.find_copy(context, context.active_object) is None:
        layout.operator("splatward.make_native", icon="OUTLINER_OB_POINTCLOUD")
        return
    row = layout.row(align=True)
    row.operator("splatward.make_native", text="Update Render Splats", icon="FILE_REFRESH")
    row.operator("splatward.remove_native", text="", icon="X")
    if context.scene.view_settings.view_transform != "Standard":
        draw_paragraph(layout, context, "Splats keep their colours only under the Standard view transform.", "INFO")
        layout.prop(context.scene.view_settings, "view_transform", text="")


class SPLATWARD_PT_render(SidebarPanel):
    bl_label = "Render"
    bl_options = {"DEFAULT_CLOSED"}

    @classmethod
    def poll(cls, context: Context) -> bool:
        """Stay visible while the user has a camera or a light selected."""
        return any(map(is_asset, context.view_layer.objects))

    def draw(self, context: Context) -> None:
        if (task := runtime_state.job_task) and task.title in TASK_TITLES:  # The first panel may be out of view.
            draw_job_progress(self.layout, context, task)
        column = add_job_column(self.layout)
        row = column.row(align=True)
        row.operator("splatward.add_turntable", icon="CON_ROTLIKE")
        row.operator("splatward.add_turntable", text="From View").use_viewport = True
        _draw_output_settings(column.column(), context)
        _draw_notes(column, context)
        add_primary_row(column).operator("splatward.render_image", icon="RENDER_STILL")
        row = column.row(align=True)
        row.operator("splatward.render_animation", text="Animation", icon="RENDER_ANIMATION")
        row.operator("splatward.render_animation", text="MP4 Video", icon="FILE_MOVIE").as_mp4 = True
        if runtime_state.render_path:
            column.operator("splatward.open_render", icon="FILEBROWSER")
        if is_asset(context.active_object):
            column.separator()
            _draw_native_splat_controls(column, context)


CLASSES = (SPLATWARD_PT_render,)
