"""The Check panel."""

from bpy.types import Context, PropertyGroup, UILayout

from .. import core, properties
from ..data import asset
from ..runtime.state import runtime_state
from .editor_widgets import draw_editor_choice, draw_editor_summary
from .widgets import AssetPanel, add_job_column, draw_headline, draw_paragraph, use_property_split


def _draw_other_editors(layout: UILayout, context: Context, group: PropertyGroup) -> None:
    """Draw which editors run the prompt besides the chosen one."""
    spec = core.editors.find_editor_spec(group.editor)
    try:
        settings = properties.resolve_settings(core.EvaluateSettings, None, group)
    except core.SplatwardError:  # The button reports it.
        return
    editor_ids = settings.select_editors(spec) if spec else ()
    if names := [core.EDITOR_DISPLAY_NAMES[name] for name in editor_ids if spec and name != spec.name]:
        text = f"It can also run these, with downloads and times of their own: {'; '.join(names)}."
        draw_paragraph(layout, context, text, "INFO")


class SPLATWARD_PT_check(AssetPanel):
    bl_label = "Check"
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: Context) -> None:
        asset_object = context.active_object
        settings = context.scene.splatward.check
        column = add_job_column(self.layout)
        original = asset.find_comparison_original(context, asset_object)
        if original is None or original != asset.find_original(context, asset_object):
            column.prop(settings, "original", text="", placeholder=original.name if original else "The original")
        if settings.prompt.strip():
            draw_editor_summary(column, context, settings)
            _draw_other_editors(column, context, settings)
        column.operator("splatward.check_protection", icon="VIEWZOOM")
        report = runtime_state.report
        if report and report.asset_name == asset_object.name:
            box = self.layout.box()
            draw_headline(box, context, report.headline, report.warnings)
            box.operator("splatward.open_report", icon="URL")
            box.operator("splatward.save_shareable_report", icon="EXPORT")


class SPLATWARD_PT_check_advanced(AssetPanel):
    bl_label = "Advanced"
    bl_parent_id = "SPLATWARD_PT_check"
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: Context) -> None:
        column = add_job_column(self.layout)
        use_property_split(column)
        settings = context.scene.splatward.check
        column.prop(settings, "original")
        column.prop(settings, "prompt")
        if settings.prompt.strip():
            draw_editor_choice(column, settings)
        for name in ("editors", "second_copy", "change", "resolution"):
            column.prop(settings, name)
        column.operator("splatward.check_protection", text="Full Check").full = True


CLASSES = (SPLATWARD_PT_check, SPLATWARD_PT_check_advanced)
