"""Progress and results in a terminal. Notices and results go to stdout; the progress bar and errors go to stderr."""

import sys
import time
from typing import Any, Self

from splatward_core import Status, format_duration
from splatward_core.logging_config import escape_unprintable

from ..execution.dispatch import Result

_PROGRESS_LINE_INTERVAL_SECONDS = 30  # progress is printed as lines when stderr is not a terminal
_MAX_LISTED_FILE_COUNT = 3


def print_lines(*lines: str) -> None:
    """Print each line with its control characters escaped, since it may quote a file's contents."""
    for line in lines:
        print(escape_unprintable(line), flush=True)


def print_result(result: Result) -> None:
    """Print a job's report, and the files that it wrote."""
    print_lines(*result.summary.get("report", ()))
    if len(result.files) > _MAX_LISTED_FILE_COUNT:
        print_lines(f"Wrote {len(result.files)} files in {result.files[0].parent}")
    else:
        print_lines(f"Wrote {', '.join(map(str, result.files))}")


class ProgressBar:
    """A `ProgressCallback` that shows the current stage, and prints each notice once."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._stage = ""
        self._printed_notices: set[str] = set()
        self._last_line_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()

    def __call__(self, status: Status) -> None:
        self._print_new_notices(status)
        remaining_text = f"about {format_duration(status.seconds_left)} left" if status.seconds_left else ""
        if sys.stderr.isatty():
            self._draw_bar(status, remaining_text)
        elif status.total and time.monotonic() - self._last_line_time > _PROGRESS_LINE_INTERVAL_SECONDS:
            self._last_line_time = time.monotonic()
            print_lines(f"{status.stage}: {status.done}/{status.total} {remaining_text}")

    def _print_new_notices(self, status: Status) -> None:
        notices = [notice for notice in status.notices if notice not in self._printed_notices]
        if not notices:
            return
        if self._bar is not None:
            self._bar.clear()
        print_lines(*notices)
        self._printed_notices.update(notices)

    def _draw_bar(self, status: Status, remaining_text: str) -> None:
        from tqdm import tqdm

        if self._bar is None or status.stage != self._stage:
            self._close_bar()
            bar_format = "{desc} {bar} {n}/{total}{postfix}" if status.total else "{desc}..."
            self._bar = tqdm(
                desc=status.stage, total=status.total, bar_format=bar_format, leave=False, dynamic_ncols=True
            )
            self._stage = status.stage
        self._bar.n = status.done
        self._bar.set_postfix_str(remaining_text)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
