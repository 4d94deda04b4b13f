"""The base classes of Splatward's operators."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import bpy
from bpy import props
from bpy.types import Context, Event, Object
from bpy_extras.io_utils import ExportHelper

from .. import core, properties
from ..data import asset, edit_preview
from ..data.mesh_storage import is_asset
from ..runtime import scheduler
from ..runtime.messages import format_for_ui
from ..runtime.state import runtime_state

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

NO_UNDO: set[str] = set()  # the `bl_options` of an operator that does not change the .blend file
SPLAT_EXTENSIONS = [f".{format_name}" for format_name in core.READABLE_FORMATS if "." not in format_name]
SPLAT_FILE_GLOB = ";".join(f"*{extension}" for extension in (*SPLAT_EXTENSIONS, ".json", ".zip"))

_FORMAT_SPEC = next(spec for spec in core.DeliverSettings.list_specs() if spec.name == "format")


def to_absolute_path(blender_path: str) -> Path:
    """Resolve a path that may be relative to the .blend file."""
    return Path(bpy.path.abspath(blender_path))


def prepare_asset(context: Context) -> Object:
    """Return the active asset in Object Mode, with current matrices for it and its cameras."""
    asset.exit_edit_mode(context.active_object)
    context.view_layer.update()
    return context.active_object


class Operator(bpy.types.Operator):
    """Subclasses implement `run`. A `SplatwardError` becomes an error report, which a script gets as RuntimeError."""

    # With REGISTER, each change in the redo panel would run a whole job again.
    bl_options = {"UNDO"}

    def run(self, context: Context) -> None:
        raise NotImplementedError

    def execute(self, context: Context) -> set[str]:
        return self.call_and_report(lambda: self.run(context))

    def call_and_report(self, function: Callable[[], None]) -> set[str]:
        """Call `function`, report its `SplatwardError` if it raises one, and return the operator's status."""
        try:
            function()
        except core.SplatwardError as error:
            logger.debug("%s failed.", self.bl_idname, exc_info=True)
            self.report_message("ERROR", str(error))
            return {"CANCELLED"}
        return {"FINISHED"}

    def report_message(self, severity: str, message: str) -> None:
        """Report a message of the core or the backend. A script gets its keywords, and a button's user the controls."""
        self.report({severity}, message if self.is_blocking else format_for_ui(message))

    @property
    def is_blocking(self) -> bool:
        """Whether a script called the operator and waits for it. A button or a file browser does not wait."""
        return bpy.app.background or not self.options.is_invoke

    def run_background_task(
        self, title: str, coroutine: core.Coroutine[Result], *, persistent: bool = False
    ) -> Result | None:
        """Return the result of `coroutine` if `is_blocking`. Otherwise schedule it, and list `title` in the panel."""
        if self.is_blocking:
            return core.run_blocking(coroutine)

        def run_listed() -> core.Coroutine[Result]:
            runtime_state.background_tasks.append(title)
            try:
                return (yield from coroutine)
            finally:
                runtime_state.background_tasks.remove(title)

        runtime_state.error_message = ""
        scheduler.start_coroutine(run_listed(), persistent=persistent)
        return None


class ConfirmedOperator(Operator):
    """An operator whose button asks for confirmation, because it can't be undone."""

    bl_options = NO_UNDO

    def invoke(self, context: Context, event: Event) -> set[str]:
        return context.window_manager.invoke_confirm(self, event)


class AssetOperator(Operator):
    """An operator on the active asset."""

    @classmethod
    def poll(cls, context: Context) -> bool:
        cls.poll_message_set("Select an object that Splatward imported. For a collection instance, make it real first")
        return is_asset(context.active_object)


class JobOperator(Operator):
    """Subclasses implement `start_job`. The job runs in the background from a button, and blocks from a script."""

    # The arrival of the result is the undo step. One at the start would store the job's temporary copy of the mesh.
    bl_options = NO_UNDO

    def start_job(self, context: Context, *, blocking: bool) -> None:
        raise NotImplementedError

    def run(self, context: Context) -> None:
        self.start_job(context, blocking=True)

    def invoke(self, context: Context, event: Event) -> set[str]:
        return self.call_and_report(lambda: self.start_job(context, blocking=False))


class ExportOperator(AssetOperator, ExportHelper):
    """Writes the active asset. The file extension gives the format, and the file browser keeps its menu in sync."""

    bl_options = NO_UNDO
    filename_ext = ".ply"

    filter_glob: props.StringProperty(default="*.ply;*.sog;*.spz;*.splat;*.glb", options={"HIDDEN"})
    format: properties.create_property(_FORMAT_SPEC, {"SKIP_SAVE"})

    def invoke(self, context: Context, event: Event) -> set[str]:
        self._previous_format = self.format
        file_name = f"{bpy.path.clean_name(context.active_object.name)}.{self.format}"
        self.properties.filepath = str(Path(self.filepath).parent / file_name)
        return ExportHelper.invoke(self, context, event)

    def check(self, context: Context) -> bool:
        """Update the extension or the menu after the other has changed, and return whether to redraw."""
        old_values = (self.filepath, self.format)
        extension = next((name for name in core.WRITABLE_FORMATS if self.filepath.lower().endswith(f".{name}")), "")
        has_menu_changed = self.format != getattr(self, "_previous_format", self.format)
        if extension and not has_menu_changed:
            self.properties.format = extension
        elif Path(self.filepath).name:
            stem = self.filepath[: -len(extension) - 1] if extension else self.filepath
            self.properties.filepath = f"{stem}.{self.format}"
        self._previous_format = self.format
        return (self.filepath, self.format) != old_values

    def get_output_path(self, context: Context) -> Path:
        """Return the path to write. Raise if its format is not writable, or if the asset was imported from it."""
        path = to_absolute_path(self.filepath)
        core.get_output_format(path)
        core.check_path(path)
        asset_object = context.active_object
        if path.is_file() and core.hash_path(path) == asset_object.splatward.source:
            raise core.SplatwardError(
                f"{path.name} is the original that {asset_object.name} came from: choose another file name."
            )
        if edit_preview.request_preview(context):
            edit_preview.set_preview(None)
            self.report({"WARNING"}, f"{path.name} does not have the previewed edit: press Edit Asset to make that.")
        return path
