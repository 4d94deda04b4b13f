"""Selections that answer at once: each click is outlined in one view first, and then refined in the background."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from bpy.types import Object

from .. import core
from ..data import asset, mesh_storage, selection
from ..data.selection import SelectionMode
from ..runtime import scheduler
from ..runtime.redraw import redraw_panels
from ..runtime.state import SelectionTask, runtime_state
from . import job_runner
from .job_runner import JobRequest, JobValues

_POLL_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class ClickView:
    """The viewport in which the user clicked."""

    camera: core.Camera
    object_to_world: np.ndarray  # [4, 4] of the asset

    def matches(self, other: "ClickView") -> bool:
        """Return whether a pixel shows the same point of the asset in both views."""
        has_same_camera = self.camera.width == other.camera.width and self.camera.has_same_view(other.camera)
        return has_same_camera and np.array_equal(self.object_to_world, other.object_to_world)


@dataclass(eq=False)
class _Step:
    """One change to the selection, which takes two jobs."""

    request: JobRequest
    settings: core.SelectionSettings
    mode: SelectionMode
    view: ClickView | None
    values: JobValues | None = None  # the inputs, from when they have been read until the step is refined
    mask: np.ndarray | None = None  # [N] the part
    is_outlined: bool = False
    is_refined: bool = False

    @property
    def subtracts_from_selection(self) -> bool:
        """Whether the job gets the selection so far, and returns what remains of it."""
        return self.mode == "SUBTRACT" and bool(self.settings.subtract_click)


@dataclass(eq=False)
class _Session:
    """The consecutive selections on one asset. It ends when anything else changes the asset's selection."""

    asset_uid: int
    initial_mask: np.ndarray  # [N] the selection before the first step
    written_mask: np.ndarray  # [N] the selection as the session last saw or wrote it
    steps: list[_Step] = field(default_factory=list)
    follow_up: Callable[[Object], None] | None = None  # waits for the final selection, as Recolour does

    def find_unchanged_asset(self) -> Object | None:
        """Return the asset, unless it is deleted or its selection has changed. Edit Mode's changes show after it."""
        asset_object = asset.find_object_by_uid(self.asset_uid)
        if asset_object is None or asset_object.data.is_editmode:
            return asset_object
        is_unchanged = np.array_equal(mesh_storage.read_selection(asset_object.data), self.written_mask)
        return asset_object if is_unchanged else None

    def find_pending_step(self) -> _Step | None:
        """Return the step whose job runs next. Every outline precedes every refinement."""
        pending_steps = [step for step in self.steps if not step.is_refined]
        return min(pending_steps, key=lambda step: step.is_outlined, default=None)

    def combine_steps(self, steps: list[_Step]) -> np.ndarray:
        """Return the selection [N] after `steps`."""
        mask = self.initial_mask
        for step in steps:
            if step.mask is not None:
                mask = selection.combine_masks(mask, step.mask, step.mode)
        return mask


_session: _Session | None = None


def cancel_selection() -> None:
    """Stop the selection's jobs, and leave the selection as it is."""
    global _session
    _session = None
    if runtime_state.selection_task:
        runtime_state.selection_task.is_cancelled = True
        runtime_state.selection_task = None
    redraw_panels()


def _get_current_asset(session: _Session) -> Object:
    """Return the session's asset, or raise `Cancelled` if the session must not write to it any more."""
    asset_object = session.find_unchanged_asset()
    if _session is not session or asset_object is None:
        raise core.Cancelled
    return asset_object


def _fail_step(session: _Session, step: _Step, error: core.SplatwardError) -> None:
    """Report `error`, and end `step`. If it has no outline, the selection is as it would be without it."""
    runtime_state.error_message = str(error)
    session.follow_up = None
    step.is_refined = True
    step.values = None
    if not step.is_outlined and step in session.steps:
        session.steps.remove(step)


def _run_step_job(session: _Session, step: _Step, values: JobValues, task: SelectionTask) -> core.Coroutine[None]:
    """Run the next job of `step`, and store its mask in the step."""
    is_refinement = step.is_outlined
    mask_before = session.combine_steps(session.steps[: session.steps.index(step)])
    if step.subtracts_from_selection:
        values = values | {"mask": mask_before}

    def is_obsolete() -> bool:
        # An outline is never interrupted: it may be loading the model, and the backend would then restart its worker.
        return is_refinement and (session.find_pending_step() is not step or not session.find_unchanged_asset())

    def store_mask(output_directory: Path, status: core.Status) -> None:
        mask = core.read_mask(output_directory / core.MASK_FILE_NAME, len(mask_before))
        step.mask = mask_before & ~mask if step.subtracts_from_selection else mask
        step.is_outlined = True
        if step.mode == "SET":
            del session.steps[: session.steps.index(step)]

    task.title = "Refining the selection" if is_refinement else "Selecting"
    task.is_obsolete = is_obsolete
    request = replace(step.request, settings=replace(step.settings, track=is_refinement))
    try:
        yield from job_runner.run_side_job(request, values, task, store_mask)
    except core.Cancelled:
        if not is_obsolete():
            raise
    except core.SplatwardError as error:
        _fail_step(session, step, error)
    else:
        if is_refinement or not step.settings.track:
            step.is_refined = True
            step.values = None  # a snapshot is as large as its asset
    finally:
        task.is_obsolete = lambda: False


def _write_selection(session: _Session, task: SelectionTask) -> core.Coroutine[None]:
    """Make the steps' combined mask the asset's selection, as an undo step."""
    while job_runner.is_user_editing():
        task.update_status(core.Status("running", "Go back to Object Mode to receive it"))
        yield _POLL_INTERVAL_SECONDS
    asset_object = _get_current_asset(session)
    mask = session.combine_steps(session.steps)
    if not np.array_equal(mask, session.written_mask):
        session.written_mask = mask
        selection.select_points(asset_object, mask)
        scheduler.push_undo_step("Select Part")


def _run_session(session: _Session) -> core.Coroutine[None]:
    """Run the jobs of `session` until every step is refined, and then its follow-up."""
    task = SelectionTask("Selecting", core.Status(stage="Starting the backend"), asset_uid=session.asset_uid)
    runtime_state.selection_task = task
    try:
        yield 0
        while step := session.find_pending_step():
            _get_current_asset(session)
            if step.values is None:
                yield _POLL_INTERVAL_SECONDS
                continue
            yield from _run_step_job(session, step, step.values, task)
            yield from _write_selection(session, task)
        asset_object = _get_current_asset(session)
    except BaseException:
        if _session is session:
            cancel_selection()
        raise
    runtime_state.selection_task = None
    if len(session.steps) > 1:  # No later click can merge with them.
        session.initial_mask = session.written_mask
        session.steps.clear()
    follow_up, session.follow_up = session.follow_up, None
    if follow_up:
        follow_up(asset_object)


def _read_step_inputs(session: _Session, step: _Step) -> core.Coroutine[None]:
    try:
        step.values = yield from job_runner.read_inputs(step.request)
    except core.SplatwardError as error:
        _fail_step(session, step, error)


def _merge_click(previous: _Step, step: _Step) -> _Step:
    """Return `step` with the clicks of `previous`, if it continues them. The backend then reuses their views."""
    is_same_view = previous.view and step.view and previous.view.matches(step.view)
    if not is_same_view or previous.mode != "SET" or step.mode == "SET" or step.settings.rectangle:
        return step
    clicks = previous.settings.clicks + step.settings.clicks
    subtract_clicks = previous.settings.subtract_clicks + step.settings.subtract_clicks
    is_add_after_subtract = step.mode == "ADD" and subtract_clicks  # One job subtracts last.
    if is_add_after_subtract or len(clicks + subtract_clicks) > core.MAX_CLICK_COUNT:
        return step
    rectangle = previous.settings.rectangle
    settings = replace(step.settings, click=clicks or None, subtract_click=subtract_clicks or None, rectangle=rectangle)
    return replace(step, settings=settings, mode="SET")


def _open_session(asset_object: Object) -> _Session:
    """Return the session of the asset's current selection, or start one."""
    global _session
    if _session is None or _session.find_unchanged_asset() != asset_object:
        cancel_selection()
        mask = mesh_storage.read_selection(asset_object.data)
        _session = _Session(asset_object.session_uid, mask, mask)
    return _session


def start_selection(asset_object: Object, request: JobRequest, mode: SelectionMode, view: ClickView | None) -> None:
    """Apply the select job `request` to the asset's selection in the background, after the earlier ones."""
    assert isinstance(request.settings, core.SelectionSettings)
    session = _open_session(asset_object)
    if not session.written_mask.any() and not session.find_pending_step():
        if mode == "SUBTRACT":
            raise core.SplatwardError("No point is selected, so there is nothing to subtract from: click a part first.")
        mode = "SET"
    step = _Step(request, request.settings, mode, view)
    if session.steps:
        step = _merge_click(session.steps[-1], step)
    session.steps.append(step)
    session.follow_up = None  # It was meant for the selection as it was.
    runtime_state.clear_messages()
    scheduler.start_coroutine(_read_step_inputs(session, step))
    if runtime_state.selection_task is None:
        scheduler.start_coroutine(_run_session(session))


def call_when_refined(asset_object: Object, function: Callable[[Object], None]) -> None:
    """Call `function` with the asset once its selection is final. It is dropped if the selection is changed first."""
    if _session and selection.is_selection_provisional(asset_object):
        _session.follow_up = function
    else:
        function(asset_object)


def has_follow_up() -> bool:
    """Return whether a job waits for the selection."""
    return _session is not None and _session.follow_up is not None
