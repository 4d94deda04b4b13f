"""The add-on's preferences. Blender stores them by name, so the names may not change."""

from bpy import props
from bpy.types import AddonPreferences, Context

from ..runtime import log_level
from ..runtime.addon_info import ADDON_ID
from ..runtime.state import runtime_state
from .backend_widgets import draw_install_controls, draw_server_menu
from .widgets import draw_paragraph

_LOG_LEVEL_ITEMS = [
    (log_level.DEFAULT_LEVEL, "Default", "Use SPLATWARD_LOG_LEVEL. If it is not set, the add-on logs only warnings"),
    ("INFO", "Info", "Log each import, export, job and installation step"),
    ("DEBUG", "Debug", "Log details and the traceback of every error, on the system console"),
]


def _on_log_level_update(preferences: AddonPreferences, context: Context) -> None:
    log_level.apply_log_level()


class SplatwardPreferences(AddonPreferences):
    bl_idname = ADDON_ID

    folder: props.StringProperty(
        name="Install In",
        description="The directory to install the backend in. If empty, a directory in your user profile is used",
        subtype="DIR_PATH",
    )
    weights: props.StringProperty(
        name="Models In",
        description="The Hugging Face cache directory for model weights. If empty, they go in the backend's directory",
        subtype="DIR_PATH",
    )
    backend: props.StringProperty(
        name="Own Backend",
        description="A `splatward` program that you set up, or its directory, to use in place of the installed backend",
        subtype="FILE_PATH",
    )
    server: props.StringProperty(
        name="Run On", description="The name of the paired backend that runs jobs. If empty, this computer runs them"
    )
    log_level: props.EnumProperty(
        name="Log Level",
        description=(
            "How much the add-on logs to the system console. A backend that the add-on starts later logs to its"
            " backend.log at this level too"
        ),
        items=_LOG_LEVEL_ITEMS,
        update=_on_log_level_update,
    )

    def draw(self, context: Context) -> None:
        layout = self.layout
        draw_server_menu(layout)
        draw_install_controls(layout, context)
        if runtime_state.error_message:
            draw_paragraph(layout, context, runtime_state.error_message, "ERROR")
        column = layout.column()
        column.enabled = runtime_state.install_task is None
        for name in ("folder", "weights", "backend"):
            column.prop(self, name)
        layout.prop(self, "log_level")


CLASSES = (SplatwardPreferences,)
