"""The Cameras panel."""

from bpy.types import Context, PropertyGroup, UILayout, UIList

from ..data import camera_list, coverage
from .widgets import AssetPanel, add_job_column, draw_headline, draw_paragraph


class SPLATWARD_UL_cameras(UIList):
    def draw_item(
        self,
        context: Context,
        layout: UILayout,
        data: PropertyGroup,
        item: PropertyGroup,
        icon: int,
        active_data: PropertyGroup,
        active_property: str,
    ) -> None:
        if item.camera in camera_list.list_camera_objects(context, data.id_data):
            layout.label(text=item.camera.name, icon="CAMERA_DATA", translate=False)
        else:
            layout.label(text="(deleted)", icon="ERROR", translate=False)


def _draw_coverage(layout: UILayout, context: Context) -> None:
    tinted = coverage.request_tinted_coverage(context, context.active_object)
    if tinted:
        layout.operator("splatward.hide_uncovered", icon="HIDE_OFF", depress=True)
    else:
        add_job_column(layout).operator("splatward.show_uncovered", icon="HIDE_ON")
    if measured := coverage.request_coverage(context, context.active_object):
        box = layout.box()
        draw_headline(box, context, measured.summary_lines, measured.warnings)
        if tinted:
            draw_paragraph(box, context, f"{tinted.uncovered_count:,} uncovered Gaussians are tinted cyan.")


class SPLATWARD_PT_cameras(AssetPanel):
    bl_label = "Cameras"
    bl_order = 2
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: Context) -> None:
        layout = self.layout
        asset_properties = context.active_object.splatward
        if asset_properties.cameras:
            row = layout.row()
            row.template_list(
                "SPLATWARD_UL_cameras", "", asset_properties, "cameras", asset_properties, "camera_index", rows=3
            )
            button_column = row.column(align=True)
            button_column.operator("splatward.look_through", text="", icon="VIEW_CAMERA")
            button_column.operator("splatward.remove_camera", text="", icon="REMOVE")
        else:
            draw_paragraph(layout, context, "With no cameras listed, jobs place their own.")
        row = add_job_column(layout).row(align=True)
        row.operator("splatward.place_rig", icon="SPHERE")
        row.prop(context.scene.splatward.protect, "rig", text="")
        _draw_coverage(layout, context)
        layout.operator("splatward.import_cameras", icon="IMPORT")
        layout.operator("splatward.add_view", icon="ADD")
        layout.operator("splatward.use_selected_cameras", icon="RESTRICT_SELECT_OFF")


CLASSES = (SPLATWARD_UL_cameras, SPLATWARD_PT_cameras)
