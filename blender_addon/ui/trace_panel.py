"""The Trace panel."""

from bpy.types import Context, UILayout

from ..runtime.state import runtime_state
from .widgets import SidebarPanel, draw_headline, draw_paragraph

_MAX_LISTED_DELIVERIES = 50


def _draw_deliveries(layout: UILayout, context: Context, lines: list[str]) -> None:
    for line in lines[:_MAX_LISTED_DELIVERIES] or ["Nothing has been delivered to a recipient yet."]:
        draw_paragraph(layout, context, line, is_verbatim=True)
    if len(lines) > _MAX_LISTED_DELIVERIES:
        draw_paragraph(
            layout, context, f"These are {_MAX_LISTED_DELIVERIES} of the {len(lines):,} in the registry.", "INFO"
        )


class SPLATWARD_PT_trace(SidebarPanel):
    bl_label = "Trace"
    bl_order = 3
    bl_options = {"DEFAULT_CLOSED"}

    def draw(self, context: Context) -> None:
        layout = self.layout
        layout.operator("splatward.trace_file", icon="VIEWZOOM")
        if report := runtime_state.trace_report:
            box = layout.box()
            draw_headline(box, context, report.sentences, report.warnings)
            box.operator("splatward.open_evidence", icon="URL")
        column = layout.column(align=True)
        column.operator("splatward.list_recipients", icon="COMMUNITY")
        column.operator("splatward.open_registry", icon="FILE_FOLDER")
        if runtime_state.delivery_lines is not None:
            _draw_deliveries(layout.box(), context, runtime_state.delivery_lines)


CLASSES = (SPLATWARD_PT_trace,)
