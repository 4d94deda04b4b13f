"""Trace a File, and the operators on the registry of fingerprints. They run in Blender, and need no backend."""

import json
import logging
from pathlib import Path

import bpy
from bpy import props
from bpy.types import Context
from bpy_extras.io_utils import ImportHelper

from .. import core
from ..client import job_io
from ..properties import ARGUMENT_OPTIONS
from ..runtime.state import TraceReport, runtime_state
from .base import NO_UNDO, SPLAT_FILE_GLOB, Operator, to_absolute_path

logger = logging.getLogger(__name__)

_PAGE_FILE_NAME = "evidence.html"
_SUMMARY_FILE_NAME = "trace.json"


def _write_trace(suspect_path: Path, directory: Path) -> TraceReport:
    summary = core.trace_file(suspect_path, directory / _PAGE_FILE_NAME)
    core.write_bytes(directory / _SUMMARY_FILE_NAME, json.dumps(summary).encode())
    return TraceReport(directory / _PAGE_FILE_NAME, summary["report"], summary["notices"])


def _open_path(path: Path) -> None:
    bpy.ops.wm.url_open(url=path.absolute().as_uri())


class SPLATWARD_OT_trace_file(Operator, ImportHelper):
    """Find which recipient's copy a leaked splat file derives from, and show the evidence in your browser"""

    bl_idname = "splatward.trace_file"
    bl_label = "Trace a File"
    bl_options = NO_UNDO

    filter_glob: props.StringProperty(default=SPLAT_FILE_GLOB, options={"HIDDEN"})
    # The file browser would fill in a property called `directory`.
    output_directory: props.StringProperty(
        description="The directory to save evidence.html and trace.json in", options=ARGUMENT_OPTIONS
    )

    def run(self, context: Context) -> None:
        suspect_path = to_absolute_path(self.filepath)
        directory = job_io.get_report_directory(suspect_path.stem, self.output_directory)
        open_in_browser = not self.is_blocking

        def trace_file() -> core.Coroutine[None]:
            # The result is not an operator's report, which would put the recipient's name in Blender's log.
            report = yield from core.run_in_thread(lambda: _write_trace(suspect_path, directory))
            runtime_state.trace_report = report
            if open_in_browser:
                try:
                    _open_path(report.page_path)
                except RuntimeError:  # the panel still shows the verdict
                    logger.info("%s could not be opened in a browser.", report.page_path, exc_info=True)

        runtime_state.trace_report = None
        self.run_background_task(f"Tracing {suspect_path.name}", trace_file(), persistent=True)


class SPLATWARD_OT_open_evidence(Operator):
    """Open the page of evidence of the latest trace in your browser"""

    bl_idname = "splatward.open_evidence"
    bl_label = "Open Evidence"
    bl_options = NO_UNDO

    @classmethod
    def poll(cls, context: Context) -> bool:
        cls.poll_message_set("Run Trace a File first")
        return runtime_state.trace_report is not None

    def run(self, context: Context) -> None:
        if runtime_state.trace_report:
            _open_path(runtime_state.trace_report.page_path)


class SPLATWARD_OT_list_recipients(Operator):
    """List who has received a file with a fingerprint, newest first"""

    bl_idname = "splatward.list_recipients"
    bl_label = "List Recipients"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        registry = core.Registry()
        lines = [delivery.describe() for delivery in reversed(registry.list_deliveries())]
        runtime_state.delivery_lines = lines
        runtime_state.warning_message = "\n".join(registry.notices)


class SPLATWARD_OT_open_registry(Operator):
    """Open the private directory that tracing needs. Keep a backup of it, and copy it to any new computer"""

    bl_idname = "splatward.open_registry"
    bl_label = "Open Registry"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        directory = core.Registry().directory
        if not directory.is_dir():
            raise core.SplatwardError(f"{directory} does not exist yet: the first delivery to a recipient creates it.")
        bpy.ops.wm.path_open(filepath=str(directory))


CLASSES = (
    SPLATWARD_OT_trace_file,
    SPLATWARD_OT_open_evidence,
    SPLATWARD_OT_list_recipients,
    SPLATWARD_OT_open_registry,
)
