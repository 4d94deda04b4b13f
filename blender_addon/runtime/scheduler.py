"""Runs coroutines on Blender's main thread from a timer, a few steps at a time, so that the UI stays responsive."""

import logging
import time
from typing import Any

import bpy

from .. import core
from .redraw import redraw_panels
from .state import runtime_state

logger = logging.getLogger(__name__)

_TIME_SLICE_SECONDS = 0.02

# Each running coroutine, and whether it is persistent.
_coroutines: dict[core.Coroutine[Any], bool] = {}


def push_undo_step(message: str) -> None:
    """Record an undo step for a change that a timer made, since no operator will record it."""
    window = next(iter(bpy.context.window_manager.windows), None)
    with bpy.context.temp_override(window=window):
        bpy.ops.ed.undo_push(message=message)


def _run_time_slice(coroutine: core.Coroutine[Any]) -> float:
    """Step `coroutine` until it waits, ends or uses up its time slice, and return the seconds until its next step."""
    deadline = time.monotonic() + _TIME_SLICE_SECONDS
    try:
        delay = next(coroutine)
        while delay == 0 and time.monotonic() < deadline:
            delay = next(coroutine)
        return delay
    except StopIteration:
        pass
    except core.Cancelled:
        logger.info("A background task was cancelled.")
    except core.SplatwardError as error:
        logger.debug("A background task failed.", exc_info=True)
        runtime_state.error_message = str(error)
    except Exception as error:  # Blender would unregister the timer, and every other task would hang.
        logger.exception("Internal error in a background task.")
        runtime_state.error_message = core.format_internal_error(error, "The traceback is in the system console.")
    del _coroutines[coroutine]
    redraw_panels()
    return 0


def run_pending() -> float | None:
    """Give each coroutine a time slice. Return the seconds until the timer's next call, or None to stop the timer."""
    delays = [_run_time_slice(coroutine) for coroutine in list(_coroutines)]
    return min(delays, default=0) if _coroutines else None


def schedule_coroutine(coroutine: core.Coroutine[Any], *, persistent: bool = False) -> None:
    """Run `coroutine` in the background. Opening another .blend file closes it, unless it is `persistent`."""
    _coroutines[coroutine] = persistent
    if not bpy.app.timers.is_registered(run_pending):
        bpy.app.timers.register(run_pending, persistent=True)


def run_or_schedule_coroutine(coroutine: core.Coroutine[Any]) -> None:
    """Run `coroutine` in the background, or to completion if Blender has no window, and so calls no timers."""
    if bpy.app.background:
        core.run_blocking(coroutine)
    else:
        schedule_coroutine(coroutine)


def start_coroutine(coroutine: core.Coroutine[Any], *, persistent: bool = False) -> None:
    """Run the first step of `coroutine` now, and schedule the rest.

    That step sees the scene as the operator does, and the `finally` blocks that it enters are certain to run.
    """
    next(coroutine, None)
    schedule_coroutine(coroutine, persistent=persistent)


def _close_coroutines(*, include_persistent: bool) -> None:
    for coroutine, is_persistent in list(_coroutines.items()):
        if include_persistent or not is_persistent:
            del _coroutines[coroutine]
            coroutine.close()


@bpy.app.handlers.persistent
def _on_load_pre(*_: object) -> None:
    """Stop waiting for the jobs of the file that is closing. They continue in the backend, which keeps the results."""
    _close_coroutines(include_persistent=False)
    runtime_state.report = None
    runtime_state.edit_outcome = None
    runtime_state.strength_preview = None
    runtime_state.clear_messages()
    runtime_state.request_poll()


@bpy.app.handlers.persistent
def _on_undo_post(*_: object) -> None:
    """Clear the message of the last successful operation, which may describe a change that was just undone."""
    runtime_state.info_message = ""


def register() -> None:
    bpy.app.handlers.load_pre.append(_on_load_pre)
    bpy.app.handlers.undo_post.append(_on_undo_post)


def unregister() -> None:
    bpy.app.handlers.load_pre.remove(_on_load_pre)
    bpy.app.handlers.undo_post.remove(_on_undo_post)
    _close_coroutines(include_persistent=True)
    if bpy.app.timers.is_registered(run_pending):
        bpy.app.timers.unregister(run_pending)
