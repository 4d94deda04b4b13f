"""The Deliver panel."""

from bpy.types import Context

from ..data import snapshot_cache
from .widgets import AssetPanel, add_job_column, add_primary_row


class SPLATWARD_PT_deliver(AssetPanel):
    bl_label = "Deliver"

    def draw(self, context: Context) -> None:
        state = snapshot_cache.request_protection_state(context.active_object)
        column = add_job_column(self.layout)
        if state == "protected":
            add_primary_row(column).operator("splatward.export_delivery", icon="EXPORT")
        else:  # The button's tooltip gives the reason, and the Protect panel the remedy.
            column.enabled = False
            column.operator("splatward.export_delivery", icon="EXPORT")


CLASSES = (SPLATWARD_PT_deliver,)
