"""The first panel: the backend's state, Import and Export, messages and job progress."""

from bpy.types import Context, UILayout

from .. import core
from ..client import connection
from ..runtime.state import ConnectionState, Task, runtime_state
from ..viewport import draw_handler
from .backend_widgets import draw_install_controls, draw_server_menu
from .preview_icons import load_preview
from .widgets import SidebarPanel, draw_paragraph

_PREVIEW_SCALE = 8
_USABLE_STATES = (ConnectionState.UNKNOWN, ConnectionState.CONNECTED, ConnectionState.STOPPED)  # a job may start it
_CONNECTION_TEXTS = {ConnectionState.NOT_INSTALLED: "Not found", ConnectionState.UNREACHABLE: "Not answering"}


def _draw_backend(layout: UILayout, context: Context) -> None:
    state = runtime_state.connection_state
    icon = "LINKED" if state is ConnectionState.CONNECTED else "UNLINKED"
    draw_server_menu(layout, icon)
    if state not in _USABLE_STATES:
        text = runtime_state.connection_error if state is ConnectionState.FAILED else _CONNECTION_TEXTS[state]
        draw_paragraph(layout, context, f"Backend: {text}", icon)
    if state is ConnectionState.NOT_INSTALLED or runtime_state.install_task:
        draw_install_controls(layout.box(), context)


def _draw_messages(layout: UILayout, context: Context) -> None:
    if fallback_message := draw_handler.get_fallback_message():
        draw_paragraph(layout.box(), context, fallback_message, "ERROR")
    for title in runtime_state.background_tasks:
        layout.label(text=title, icon="TIME", translate=False)
    if runtime_state.info_message:
        draw_paragraph(layout.box(), context, runtime_state.info_message, "CHECKMARK")
    if runtime_state.warning_message:
        draw_paragraph(layout.box(), context, runtime_state.warning_message, "ERROR")
    if runtime_state.error_message:
        box = layout.box()
        box.alert = True
        draw_paragraph(box, context, runtime_state.error_message, "ERROR")


def _describe_progress(task: Task) -> str:
    if task.is_cancelled:
        return "Cancelling"
    status = task.status
    return f"{status.stage} {status.done}/{status.total}" if status.total else status.stage


def draw_job_progress(layout: UILayout, context: Context, task: Task) -> None:
    status = task.status
    box = layout.box()
    box.label(text=task.title, icon="TIME", translate=False)
    box.progress(factor=status.done / max(status.total, 1), text=_describe_progress(task))
    if status.seconds_left:
        box.label(text=f"About {core.format_duration(status.seconds_left)} left")
    elif task.awaits_estimate:
        box.label(text="Estimating the duration")
    if status.preview:
        box.template_icon(load_preview(status.preview).icon_id, scale=_PREVIEW_SCALE)
    box.operator("splatward.cancel_job", icon="CANCEL")
    for notice in status.notices:
        draw_paragraph(box, context, notice, "INFO")


class SPLATWARD_PT_main(SidebarPanel):
    bl_label = "Splatward"

    def draw(self, context: Context) -> None:
        connection.poll_backend_status()
        layout = self.layout
        _draw_backend(layout, context)
        row = layout.row(align=True)
        row.operator("splatward.import_splats", text="Import", icon="IMPORT")
        row.operator("splatward.export_splats", text="Export", icon="EXPORT")
        _draw_messages(layout, context)
        if runtime_state.job_task:
            draw_job_progress(layout, context, runtime_state.job_task)


CLASSES = (SPLATWARD_PT_main,)
