"""The controls for selecting and installing a backend, which the main panel and the preferences share."""

import bpy
from bpy.types import Context, UILayout

from .. import core
from ..client import connection, installer, machine
from ..client.installer import Installation
from ..runtime.state import Task, runtime_state
from .widgets import draw_paragraph


def draw_server_menu(layout: UILayout, icon: str = "NONE") -> None:
    """Draw the menu that selects where jobs run."""
    server_name = connection.get_server_name()
    label = "this computer" if server_name == connection.LOCAL_SERVER_NAME else server_name
    layout.menu("SPLATWARD_MT_servers", text=f"Run on: {label}", icon=icon)


def _draw_install_progress(layout: UILayout, task: Task) -> None:
    status = task.status
    text = f"{status.stage}: {status.done:,} MB" if status.total else task.title
    layout.progress(factor=status.done / max(status.total, 1), text=text)
    layout.operator("splatward.cancel_install", icon="CANCEL")


def _describe_installation(installation: Installation) -> str:
    if installation.state == "absent":
        device = "your NVIDIA GPU" if machine.has_supported_gpu() else "this machine"
        gigabytes = installer.estimate_install_bytes() / 1e9
        return f"The backend takes about {gigabytes:.1f} GB, with its models and torch for {device}."
    if installation.state == "broken":
        return "The backend is incomplete, or is of another version: press Repair."
    if not installation.has_models:
        return "The backend is installed, but its models are not."
    return f"The backend is installed, and takes {installation.size_bytes / 1e9:.1f} GB."


def _draw_machine_warning(layout: UILayout, context: Context) -> None:
    if install_error := machine.find_install_error():
        draw_paragraph(layout, context, install_error, "ERROR")
    elif machine.detect_gpus() and not machine.has_supported_gpu():
        reason = core.torch_install.explain_unsupported_gpu(machine.detect_gpus()[0])
        draw_paragraph(layout, context, f"Jobs will run on the CPU, because {reason}.", "INFO")


def draw_install_controls(layout: UILayout, context: Context) -> None:
    """Draw the state of the installed backend, and the buttons that change it."""
    if runtime_state.install_task:
        _draw_install_progress(layout, runtime_state.install_task)
        return
    installation = Installation.from_preferences()
    state = installation.state
    is_complete = state == "ready" and installation.has_models
    draw_paragraph(layout, context, _describe_installation(installation))
    if state == "ready":
        draw_paragraph(layout, context, installation.read_device_description())
    else:
        _draw_machine_warning(layout, context)
    if not is_complete and not bpy.app.online_access:
        draw_paragraph(layout, context, "Installing needs Blender's online access.", "INTERNET_OFFLINE")
        layout.prop(context.preferences.system, "use_online_access")

    row = layout.row()
    if state == "absent":
        row.operator("splatward.install_backend", icon="IMPORT")
        return
    if is_complete:
        row.operator("splatward.install_backend", text="Fetch Editing Models (5 GB)").all_models = True
    elif state == "ready":
        row.operator("splatward.install_backend", text="Fetch Models")
    row.operator("splatward.install_backend", text="Repair").repair = True
    row.operator("splatward.remove_backend", text="Remove")
