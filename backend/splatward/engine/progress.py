"""Status reports from a running job. The callback that receives them may raise `Cancelled` to stop the job."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from splatward_core import Notice, NoticeCode, ProgressCallback, Status, format_duration

if TYPE_CHECKING:  # A job reports its first stage before torch is imported, which takes seconds.
    from torch import Tensor

logger = logging.getLogger(__name__)

_MIN_PREVIEW_INTERVAL_SECONDS = 3.0
_MAX_PREVIEW_TIME_FRACTION = 0.05  # the interval grows if previews would take more of the run time than this
_ESTIMATE_STEP_COUNT = 6  # a stage without an expected duration announces one after this many steps
_EXPECTED_TIME_WEIGHT = 3  # the expected time of a step counts as this many timed steps
_MIN_ANNOUNCED_SECONDS = 60


class ProgressReporter:
    """Holds a job's `Status`, and passes each change to `callback`. `encode_preview` converts an image to a PNG."""

    def __init__(self, callback: ProgressCallback, encode_preview: Callable[["Tensor"], bytes]) -> None:
        self.status = Status("running")
        self._callback = callback
        self._encode_preview = encode_preview
        self._timer_start = 0.0
        self._timed_step_count = 0  # the steps of the current stage that this run has executed
        self._expected_step_seconds: float | None = None
        self._seconds_after: float | None = 0.0
        self._is_duration_announced = False
        self._next_preview_time = time.monotonic()

    def _report(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._callback(self.status)

    def start_stage(
        self, name: str, total: int = 0, *, seconds: float | None = None, seconds_after: float | None = 0
    ) -> None:
        """Start a stage of `total` steps that is expected to take `seconds`, with `seconds_after` of work after it.

        If `seconds_after` is None, that work is unknown, and so the stage reports no remaining time.
        """
        logger.info("Stage: %s", name)
        self._timer_start = time.monotonic()
        self._timed_step_count = 0
        self._expected_step_seconds = seconds / total if seconds and total else None
        self._seconds_after = seconds_after
        self._is_duration_announced = False
        self._report(stage=name, done=0, total=total, seconds_left=self._add_seconds_after(seconds))

    def _add_seconds_after(self, seconds: float | None) -> float | None:
        return None if seconds is None or self._seconds_after is None else seconds + self._seconds_after

    def _report_steps(self, step_count: int, step_seconds: float | None) -> None:
        done = self.status.done + step_count
        seconds = None if step_seconds is None else step_seconds * max(self.status.total - done, 0)
        self._report(done=done, seconds_left=self._add_seconds_after(seconds))

    def skip(self, step_count: int) -> None:
        """Count `step_count` steps that an earlier run completed. They do not enter the time of a step."""
        if step_count:
            self._report_steps(step_count, self._expected_step_seconds)

    def advance(self) -> None:
        """Count one completed step, and update the estimate of the remaining time."""
        self._timed_step_count += 1
        elapsed_seconds = time.monotonic() - self._timer_start
        if self._timed_step_count == 1:  # The first step also warms caches, so later estimates exclude it.
            self._timer_start = time.monotonic()
            self._report_steps(1, self._expected_step_seconds or elapsed_seconds)
            return
        step_count = self._timed_step_count - 1
        if self._expected_step_seconds:
            elapsed_seconds += _EXPECTED_TIME_WEIGHT * self._expected_step_seconds
            step_count += _EXPECTED_TIME_WEIGHT
        self._report_steps(1, elapsed_seconds / step_count)

    def announce_duration(self, advice: str = "") -> None:
        """Add one notice with the remaining time of a long stage. Call this before its steps and after each.

        The notice comes at once if the stage was started with `seconds`, and otherwise after a few steps.
        """
        has_estimate = self._expected_step_seconds is not None or self._timed_step_count >= _ESTIMATE_STEP_COUNT
        if self._is_duration_announced or not has_estimate:
            return
        self._is_duration_announced = True
        seconds_left = self.status.seconds_left or 0
        if seconds_left > _MIN_ANNOUNCED_SECONDS:
            notice = f"{self.status.stage} will take about {format_duration(seconds_left)} on this machine. {advice}"
            self.add_notice(Notice(notice.strip(), NoticeCode.TIME_ESTIMATE))

    def check_cancelled(self) -> None:
        """Report the unchanged status, so that the callback can raise `Cancelled`."""
        self._report()

    def add_notice(self, text: str) -> None:
        """Add a message for the user, unless an earlier attempt at the job has already added it."""
        if text not in self.status.notices:
            self._report(notices=[*self.status.notices, text])

    def update_preview(self, get_image: Callable[[], "Tensor"]) -> None:
        """Publish the image [H, W, 3] from `get_image`, which is called only if a preview is due."""
        start_time = time.monotonic()
        if start_time < self._next_preview_time:
            return
        self._report(preview=self._encode_preview(get_image()), previews=self.status.previews + 1)
        preview_seconds = time.monotonic() - start_time
        interval_seconds = max(_MIN_PREVIEW_INTERVAL_SECONDS, preview_seconds / _MAX_PREVIEW_TIME_FRACTION)
        self._next_preview_time = start_time + interval_seconds
