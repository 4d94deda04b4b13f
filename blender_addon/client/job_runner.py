"""Submits a job, waits for it, and passes its outputs to a handler. One job runs at a time."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import bpy
import numpy as np

from .. import core
from ..data import edit_preview
from ..data.snapshot import DeferredSnapshot, Snapshot
from ..runtime import scheduler
from ..runtime.state import JobListing, Task, runtime_state
from .connection import connect

logger = logging.getLogger(__name__)

EncodableInput = Sequence[core.Camera] | np.ndarray | bytes | Path  # a Path is a file that is sent as it is
JobInput = DeferredSnapshot | EncodableInput
JobValues = dict[str, Snapshot | EncodableInput]  # the inputs by role, once they have been read
# It gets the directory of a finished job's outputs, which is deleted afterwards, and the job's final status.
ResultHandler = Callable[[Path, core.Status], core.Coroutine[object] | None]

_INPUT_SUFFIXES = {"cameras": ".json", "mask": ".npy", "prompts": ".txt", "target": ".png", "workflow": ".json"}
_INPUT_SUFFIXES |= dict.fromkeys(core.GT_IMAGE_ROLES, "")  # The backend detects the format, which may be any.
_ASSET_SUFFIX = ".ply"
_PREVIEW_LABEL_SUFFIX = " (preview only)"
_OBJECT_MODE_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class JobRequest:
    """A job to submit."""

    kind: str  # a key of `core.JOB_SPECS`
    settings: core.Settings
    inputs: Mapping[str, JobInput]  # by role
    label: str  # the asset's name, for the panels
    input_names: Mapping[str, str] | None = None  # what messages call each role; by default the scene is `label`
    # It gets the scene on another thread, and returns further inputs that are too slow to compute in an operator.
    derive_inputs: Callable[[Snapshot], Mapping[str, EncodableInput]] | None = None
    is_preview: bool = False  # The result changes no Blender data, and can't be fetched later.

    @property
    def backend_label(self) -> str:
        """The label under which the backend lists the job."""
        return self.label + _PREVIEW_LABEL_SUFFIX if self.is_preview else self.label


def _create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="splatward-", ignore_cleanup_errors=True)


def read_inputs(request: JobRequest) -> core.Coroutine[JobValues]:
    """Replace each deferred snapshot with a snapshot. The first step must run before the operator returns."""
    inputs = request.inputs
    values: JobValues = {}
    with ExitStack() as stack:
        for value in inputs.values():
            if isinstance(value, DeferredSnapshot):
                stack.enter_context(value)
        yield 0
        for role, value in inputs.items():
            values[role] = (yield from value.read()) if isinstance(value, DeferredSnapshot) else value
    if request.derive_inputs and isinstance(scene := values["scene"], Snapshot):
        values |= yield from core.run_in_thread(partial(request.derive_inputs, scene))
    return values


def _write_input(value: Snapshot | EncodableInput, path: Path, camera_origin: core.Origin) -> None:
    if isinstance(value, Snapshot):
        core.write_splats(value.to_file_splats(), path)
    elif isinstance(value, np.ndarray):
        core.write_mask(value, path)
    elif isinstance(value, bytes):
        core.write_bytes(path, value)
    elif isinstance(value, Path):
        shutil.copyfile(value, path)
    else:
        core.write_cameras([camera.with_translation(camera_origin) for camera in value], path)


def _submit(
    client: core.Client, request: JobRequest, values: Mapping[str, Snapshot | EncodableInput]
) -> core.Coroutine[str]:
    """Write and upload the input `values`, and return the job's id."""
    # The cameras belong to the original, if the job has one beside its scene.
    camera_owner = values.get("original", values.get("scene"))
    camera_origin = camera_owner.origin if isinstance(camera_owner, Snapshot) else core.ZERO_ORIGIN
    input_names = request.input_names or {"scene": request.label}
    with _create_temporary_directory() as directory:
        paths = {role: Path(directory, role + _INPUT_SUFFIXES.get(role, _ASSET_SUFFIX)) for role in values}
        for role, value in values.items():
            yield from core.run_in_thread(partial(_write_input, value, paths[role], camera_origin))
        job_id = yield from client.submit_job(request.kind, request.settings, paths, request.backend_label, input_names)
    logger.debug("Job %s has the inputs %s.", job_id, ", ".join(paths))
    return job_id


def is_user_editing() -> bool:
    """Return whether a new active object would disrupt a transform in progress, or a mode such as Edit Mode."""
    operators = (operator for window in bpy.context.window_manager.windows for operator in window.modal_operators)
    is_transforming = any(operator.bl_idname.startswith("TRANSFORM") for operator in operators)
    return is_transforming or bpy.context.mode != "OBJECT"


def _collect_result(
    client: core.Client, job_id: str, task: Task, handle_result: ResultHandler, *, wait_for_object_mode: bool
) -> core.Coroutine[None]:
    """Wait for a job and handle its outputs. With `wait_for_object_mode`, that is an undo step of its own."""
    status = yield from client.wait_for_job(job_id)
    with _create_temporary_directory() as directory:
        yield from client.download_outputs(job_id, status, Path(directory))
        while wait_for_object_mode and is_user_editing():
            task.update_status(core.Status("running", "Done: go back to Object Mode to receive it"))
            yield _OBJECT_MODE_POLL_SECONDS
        if handler_steps := handle_result(Path(directory), status):
            yield from handler_steps
    if wait_for_object_mode:
        scheduler.push_undo_step(task.title)
    yield from client.mark_collected(job_id)
    logger.info("Received the outputs of job %s: %s.", job_id, ", ".join(status.files))


def _format_job_title(kind: str, label: str) -> str:
    """Return the name that the panels give a job."""
    return f"{kind.title()} {label}"


def run_task(
    title: str, create_steps: Callable[[Task], core.Coroutine[None]], *, blocking: bool, persistent: bool = False
) -> None:
    """Run a coroutine as `runtime_state.job_task`."""
    if runtime_state.job_task is not None:
        raise core.SplatwardError(f"{runtime_state.job_task.title} is still running: wait for it, or cancel it.")

    def run_steps() -> core.Coroutine[None]:
        task = Task(title, core.Status(stage="Starting the backend"))
        runtime_state.job_task = task
        try:
            yield from create_steps(task)
        finally:
            runtime_state.job_task = None
            runtime_state.request_poll()

    runtime_state.clear_messages()
    edit_preview.set_preview(None)  # A job works on the asset itself, so the viewport must show that.
    if blocking:
        core.run_blocking(run_steps())
    else:
        scheduler.start_coroutine(run_steps(), persistent=persistent)


def run_job(
    request: JobRequest,
    handle_result: ResultHandler,
    *,
    blocking: bool,
    fallback: Callable[[core.SplatwardError], core.Coroutine[None]] | None = None,
) -> None:
    """Run a job, in the background unless `blocking`. An export continues even if another .blend file is opened.

    If no backend can be reached, `fallback` is run with the error instead of the job.
    """
    is_export = core.JOB_SPECS[request.kind].is_export
    wait_for_object_mode = not (blocking or is_export or request.is_preview)

    def submit_and_collect(task: Task) -> core.Coroutine[None]:
        task.awaits_estimate = request.kind == "protect"
        values = yield from read_inputs(request)
        try:
            client = yield from connect()
        except core.SplatwardError as error:
            if fallback is None or task.is_cancelled:
                raise
            yield from fallback(error)
            if not blocking:
                scheduler.push_undo_step(task.title)
            return
        with client:
            client.on_progress = task.update_status
            task.update_status(core.Status("running", "Sending the asset"))
            job_id = yield from _submit(client, request, values)
            values.clear()  # a snapshot is as large as its asset
            yield from _collect_result(client, job_id, task, handle_result, wait_for_object_mode=wait_for_object_mode)

    title = _format_job_title("preview" if request.is_preview else request.kind, request.label)
    run_task(title, submit_and_collect, blocking=blocking, persistent=is_export)


def run_side_job(
    request: JobRequest, values: JobValues, task: Task, handle_result: ResultHandler
) -> core.Coroutine[None]:
    """Run a job on the result of `read_inputs`. It reports to `task`, disables no panel, and is no undo step."""
    with (yield from connect()) as client:
        client.on_progress = task.update_status
        job_id = yield from _submit(client, request, values)
        yield from _collect_result(client, job_id, task, handle_result, wait_for_object_mode=False)


def run_follow_up_job(request: JobRequest, handle_result: ResultHandler) -> core.Coroutine[None]:
    """Run a job from the handler of another one, as part of its task and of its undo step."""
    task = runtime_state.job_task
    assert task is not None
    values = yield from read_inputs(request)
    yield from run_side_job(request, values, task, handle_result)


def list_fetchable_jobs() -> list[JobListing]:
    """Return the backend's jobs that have given or will give an asset or a report, newest first."""
    fetchable_kinds = {name for name, spec in core.JOB_SPECS.items() if spec.is_fetchable}
    return [
        job
        for job in runtime_state.backend_jobs
        if job["kind"] in fetchable_kinds
        and job["state"] not in ("failed", "cancelled")
        and not job["label"].endswith(_PREVIEW_LABEL_SUFFIX)
    ]


def fetch_job(job: JobListing, handle_result: ResultHandler, *, blocking: bool) -> None:
    """Wait for a job that was submitted earlier, and handle its outputs."""

    def collect(task: Task) -> core.Coroutine[None]:
        with (yield from connect()) as client:
            client.on_progress = task.update_status
            yield from _collect_result(client, job["job"], task, handle_result, wait_for_object_mode=not blocking)

    run_task(_format_job_title(job["kind"], job["label"]), collect, blocking=blocking)
