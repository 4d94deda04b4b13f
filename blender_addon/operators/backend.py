"""Installing, starting and removing a local backend, and pairing with one on another machine."""

import platform
from collections.abc import Callable

import bpy
from bpy import props
from bpy.types import Context, Event, OperatorProperties

from .. import core
from ..client import connection
from ..client.connection import LOCAL_SERVER_NAME
from ..client.installer import Installation
from ..properties import ARGUMENT_OPTIONS
from ..runtime import scheduler
from ..runtime.state import Task, runtime_state
from .base import NO_UNDO, ConfirmedOperator, Operator

_PAIR_DIALOG_WIDTH = 420


def _run_install_task(title: str, create_steps: Callable[[Task], core.Coroutine[None]], *, blocking: bool) -> None:
    """Stop the installed backend, and then run a coroutine that changes it as `runtime_state.install_task`."""
    if runtime_state.install_task:
        raise core.SplatwardError(f"{runtime_state.install_task.title} is still running: wait for it, or cancel it.")

    def run_steps() -> core.Coroutine[None]:
        task = Task(title, core.Status("running", "Starting"))
        runtime_state.install_task = task
        try:
            yield 0
            yield from core.local_server.stop_launched_server()
            yield from create_steps(task)
        finally:
            runtime_state.install_task = None
            runtime_state.request_poll()

    runtime_state.error_message = ""
    if blocking:
        core.run_blocking(run_steps())
    else:
        scheduler.start_coroutine(run_steps(), persistent=True)


class SPLATWARD_OT_install_backend(Operator):
    """Download the backend and its models into a directory of their own. Nothing is added to Blender's Python"""

    bl_idname = "splatward.install_backend"
    bl_label = "Install Backend"
    bl_options = NO_UNDO

    repair: props.BoolProperty(
        description="Reinstall the backend's Python environment, and keep the downloaded models",
        options=ARGUMENT_OPTIONS,
    )
    all_models: props.BoolProperty(
        description="Also download the models for editing: SAM, OWL-ViT and InstructPix2Pix", options=ARGUMENT_OPTIONS
    )

    @classmethod
    def description(cls, context: Context, arguments: OperatorProperties) -> str:
        for name in ("repair", "all_models"):
            if getattr(arguments, name):
                return arguments.bl_rna.properties[name].description
        return ""

    def run(self, context: Context) -> None:
        if not bpy.app.online_access:
            raise core.SplatwardError("Installing downloads files: allow Online Access, under Preferences > System.")
        installation = Installation.from_preferences()
        # The operator's properties are freed when it returns.
        reinstall = self.repair
        all_models = self.all_models

        def install(task: Task) -> core.Coroutine[None]:
            yield from installation.install(task, reinstall=reinstall, all_models=all_models)
            runtime_state.info_message = f"The backend is installed. {installation.read_device_description()}"

        _run_install_task("Installing the backend", install, blocking=self.is_blocking)


class SPLATWARD_OT_remove_backend(ConfirmedOperator):
    """Delete the installed backend, and the models in its directory"""

    bl_idname = "splatward.remove_backend"
    bl_label = "Remove Backend"

    def run(self, context: Context) -> None:
        installation = Installation.from_preferences()
        _run_install_task("Removing the backend", lambda task: installation.remove(), blocking=self.is_blocking)


class SPLATWARD_OT_cancel_install(Operator):
    """Cancel the installation of the backend. Repair completes it later"""

    bl_idname = "splatward.cancel_install"
    bl_label = "Cancel"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        if runtime_state.install_task:
            runtime_state.install_task.is_cancelled = True


class SPLATWARD_OT_start_backend(Operator):
    """Start the backend, and list the results that it holds"""

    bl_idname = "splatward.start_backend"
    bl_label = "Start Backend"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        runtime_state.error_message = ""
        scheduler.schedule_coroutine(connection.refresh_backend_status(start=True))


def _pair(code: str, address: str) -> core.Coroutine[None]:
    server_name = yield from core.pairing.pair_server(code, platform.node(), address=address)
    connection.select_server(server_name)
    runtime_state.info_message = f"Paired. Jobs now run on {server_name}."


class SPLATWARD_OT_pair(Operator):
    """Pair with a backend on another machine, such as a rented GPU server, and run jobs there"""

    bl_idname = "splatward.pair"
    bl_label = "Pair with Another Machine"
    bl_options = NO_UNDO

    code: props.StringProperty(
        name="Code",
        description="The pairing code that `splatward serve` printed on the other machine",
        options={"SKIP_SAVE"},
    )
    address: props.StringProperty(
        name="Address",
        description="The other machine's host and port, if they differ from those in the pairing code",
        options={"SKIP_SAVE"},
    )

    def invoke(self, context: Context, event: Event) -> set[str]:
        return context.window_manager.invoke_props_dialog(self, width=_PAIR_DIALOG_WIDTH, confirm_text="Pair")

    def draw(self, context: Context) -> None:
        self.layout.label(text="Run `splatward serve --host 0.0.0.0` there, and paste its code.")
        self.layout.label(text="Whoever runs that machine can read the assets that you send.", icon="INFO")
        self.layout.prop(self, "code")
        self.layout.prop(self, "address", placeholder="Optional")
        if not bpy.app.online_access:
            self.layout.prop(context.preferences.system, "use_online_access")

    def run(self, context: Context) -> None:
        connection.check_online_access()
        self.run_background_task("Pairing", _pair(self.code, self.address), persistent=True)


class SPLATWARD_OT_run_on(Operator):
    """Run later jobs on this backend"""

    bl_idname = "splatward.run_on"
    bl_label = "Run On"
    bl_options = NO_UNDO

    server: props.StringProperty(
        description="The name of a paired backend, or `local` for this computer",
        default=LOCAL_SERVER_NAME,
        options=ARGUMENT_OPTIONS,
    )

    def run(self, context: Context) -> None:
        if self.server != LOCAL_SERVER_NAME:
            core.pairing.load_endpoint(self.server)  # this raises if the name is not paired
        connection.select_server(self.server)


class SPLATWARD_OT_unpair(ConfirmedOperator):
    """Delete this computer's key for the paired backend. That backend deletes your data when it expires"""

    bl_idname = "splatward.unpair"
    bl_label = "Unpair"

    def run(self, context: Context) -> None:
        core.pairing.unpair_server(connection.get_server_name())
        connection.select_server(LOCAL_SERVER_NAME)


def _delete_backend_data() -> core.Coroutine[None]:
    with (yield from connection.connect()) as client:
        yield from client.delete_data()
    runtime_state.backend_jobs = []
    runtime_state.info_message = "The backend has deleted all your assets, jobs and results."


class SPLATWARD_OT_forget_everything(ConfirmedOperator):
    """Delete all your assets, jobs and results from the backend now. The scene is not affected"""

    bl_idname = "splatward.forget_everything"
    bl_label = "Delete All from Backend"

    def run(self, context: Context) -> None:
        self.run_background_task("Deleting", _delete_backend_data(), persistent=True)


CLASSES = (
    SPLATWARD_OT_install_backend,
    SPLATWARD_OT_remove_backend,
    SPLATWARD_OT_cancel_install,
    SPLATWARD_OT_start_backend,
    SPLATWARD_OT_pair,
    SPLATWARD_OT_run_on,
    SPLATWARD_OT_unpair,
    SPLATWARD_OT_forget_everything,
)
