"""The Tidy panel and its subpanels."""

from bpy.types import Context, PropertyGroup, UILayout

from .. import core
from ..data.mesh_storage import is_asset
from ..viewport import cleanup_preview
from .widgets import AssetPanel, SidebarPanel, draw_selection_row

_CRITERION_LABELS = {
    "size_above": "Size Above (%)",
    "size_below": "Size Below (%)",
    "opacity_above": "Opacity Above",
    "opacity_below": "Opacity Below",
    "elongation_above": "Elongation Above",
}


def _draw_crop_row(layout: UILayout, settings: PropertyGroup) -> None:
    row = layout.row(align=True)
    if settings.box:
        row.prop(settings, "box", text="")
        row.prop(settings, "preview_crop", text="", icon="HIDE_OFF" if settings.preview_crop else "HIDE_ON")
        row.operator("splatward.crop")
    else:
        row.operator("splatward.add_crop_box", icon="MESH_CUBE")


class SPLATWARD_PT_tidy(SidebarPanel):
    bl_label = "Tidy"
    bl_options = {"DEFAULT_CLOSED"}

    @classmethod
    def poll(cls, context: Context) -> bool:
        """Stay visible while the user transforms the crop box."""
        return cleanup_preview.find_crop_target(context) is not None

    def draw(self, context: Context) -> None:
        settings = context.scene.splatward.tidy
        column = self.layout.column()
        column.operator("splatward.level", icon="AXIS_TOP")
        _draw_crop_row(column, settings)
        if not is_asset(context.active_object):
            column.label(text="Move, rotate and scale the box")
            return
        row = column.row(align=True)
        row.operator("splatward.select_floaters", icon="PARTICLES")
        row.popover("SPLATWARD_PT_tidy_floaters", text="", icon="PREFERENCES")
        selected_count = draw_selection_row(column, context.active_object, "Or select points in Edit Mode")
        if selected_count:
            column.operator("splatward.delete_selected", icon="TRASH")


class SPLATWARD_PT_tidy_floaters(AssetPanel):
    bl_label = "Floaters"
    bl_description = "The settings of Select Floaters"
    bl_region_type = "HEADER"  # It is a popover, and not part of the sidebar.
    bl_category = ""

    def draw(self, context: Context) -> None:
        for spec in core.FloaterSettings.list_specs():
            self.layout.prop(context.scene.splatward.tidy, spec.name)


class _TidySubpanel(AssetPanel):
    bl_parent_id = "SPLATWARD_PT_tidy"
    bl_options = {"DEFAULT_CLOSED"}


class SPLATWARD_PT_tidy_filter(_TidySubpanel):
    bl_label = "Select by Attribute"

    def draw(self, context: Context) -> None:
        settings = context.scene.splatward.tidy
        column = self.layout.column(align=True)
        for name, label in _CRITERION_LABELS.items():
            column.prop(settings, name, text=label)
        row = self.layout.row(align=True)
        row.prop(settings, "use_colour", text="Colour")
        if settings.use_colour:
            row.prop(settings, "colour", text="")
            self.layout.prop(settings, "colour_tolerance")
        match_count = cleanup_preview.request_match_count(context, context.active_object)
        text = "Preview" if match_count is None else f"Preview: {match_count:,} match"
        self.layout.prop(settings, "preview_filter", text=text)
        self.layout.row(align=True).operator_enum("splatward.select_matching", "mode")


class SPLATWARD_PT_tidy_colour(_TidySubpanel):
    bl_label = "Colour"

    def draw(self, context: Context) -> None:
        column = self.layout.column(align=True)
        for spec in core.ColorGradeSettings.list_specs():
            column.prop(context.scene.splatward.tidy, spec.name, slider=True)
        row = self.layout.row(align=True)
        row.operator("splatward.apply_colour")
        row.operator("splatward.reset_colour", text="", icon="LOOP_BACK")


class SPLATWARD_PT_tidy_decimate(_TidySubpanel):
    bl_label = "Decimate"

    def draw(self, context: Context) -> None:
        self.layout.label(text=f"{len(context.active_object.data.vertices):,} Gaussians now")
        row = self.layout.row(align=True)
        row.prop(context.scene.splatward.tidy, "count")
        row.operator("splatward.decimate")


CLASSES = (
    SPLATWARD_PT_tidy,
    SPLATWARD_PT_tidy_floaters,
    SPLATWARD_PT_tidy_filter,
    SPLATWARD_PT_tidy_colour,
    SPLATWARD_PT_tidy_decimate,
)
