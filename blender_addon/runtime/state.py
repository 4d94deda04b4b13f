"""The state that the panels show and that is not saved in the .blend file."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from .. import core
from .redraw import redraw_panels

JobListing = dict[str, Any]  # an entry of `Client.list_jobs`


class ConnectionState(Enum):
    """The outcome of the latest attempt to reach the backend."""

    UNKNOWN = auto()
    CONNECTED = auto()
    STOPPED = auto()  # the local backend is installed, and the next job will start it
    NOT_INSTALLED = auto()
    UNREACHABLE = auto()  # a paired backend does not answer
    FAILED = auto()  # `RuntimeState.connection_error` has the reason


@dataclass
class Task:
    """A job or an installation, which has a progress bar and a Cancel button."""

    title: str
    status: core.Status
    is_cancelled: bool = False
    awaits_estimate: bool = False  # the job will estimate its duration, and has not done so yet

    def update_status(self, status: core.Status) -> None:
        """Show `status` in the panels. Raise `Cancelled` if the user has pressed Cancel."""
        if self.is_cancelled:
            raise core.Cancelled
        if status != self.status:
            self.status = status
            if status.seconds_left:
                self.awaits_estimate = False
            redraw_panels()


@dataclass(kw_only=True)
class SelectionTask(Task):
    """The background work on an asset's selection, which is provisional until that ends."""

    asset_uid: int  # the `session_uid` of the object
    is_obsolete: Callable[[], bool] = lambda: False  # whether to cancel the current job, though the task may continue

    def update_status(self, status: core.Status) -> None:
        if self.is_obsolete():
            raise core.Cancelled
        super().update_status(status)


@dataclass(frozen=True)
class Report:
    """The latest report of Check Protection. Its directory is a local path, so it stays out of the .blend file."""

    asset_name: str
    directory: Path
    headline: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class EditOutcome:
    """What the latest edit or preview reported about its GT images."""

    object_uid: int  # the session_uid of the result, or of the previewed asset
    is_preview: bool
    is_automatic: bool  # whether the job chose `propagation`
    propagation: str  # the mode that was used; empty for an edit by prompt
    alignment_png: bytes  # empty if the job aligned no image
    notices: list[str]


@dataclass(frozen=True)
class TraceReport:
    """The result of the latest Trace a File. It names recipients, so it stays out of the .blend file."""

    page_path: Path
    sentences: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class StrengthPreview:
    """The latest result of Preview Strengths."""

    asset_uid: int  # the `session_uid` of the previewed object
    images: dict[str, bytes]  # the content of a PNG file for "original" and for each strength


@dataclass
class RuntimeState:
    """The running tasks, the latest messages, and what is known about the backend."""

    job_task: Task | None = None
    selection_task: SelectionTask | None = None
    install_task: Task | None = None
    background_tasks: list[str] = field(default_factory=list)  # titles of work with no progress bar, such as an import
    error_message: str = ""
    warning_message: str = ""
    info_message: str = ""
    report: Report | None = None
    edit_outcome: EditOutcome | None = None
    trace_report: TraceReport | None = None
    delivery_lines: list[str] | None = None  # the result of List Recipients
    strength_preview: StrengthPreview | None = None
    render_path: Path | None = None  # the file or the directory of the latest render
    connection_state: ConnectionState = ConnectionState.UNKNOWN
    connection_error: str = ""
    backend_jobs: list[JobListing] = field(default_factory=list)
    next_poll_time: float = -math.inf  # on the clock of time.monotonic()

    def clear_messages(self) -> None:
        self.error_message = ""
        self.warning_message = ""
        self.info_message = ""

    def request_poll(self) -> None:
        """Make the main panel's next redraw refresh `connection_state` and `backend_jobs`."""
        self.next_poll_time = -math.inf


runtime_state = RuntimeState()
