"""A child process that runs tasks one at a time and keeps their models loaded. The server and `batch` both use it.

It is a new interpreter, because CUDA does not survive a fork and `multiprocessing` would import the user's script
again. Pickles travel on its stdin and stdout, which only the parent can reach, and it exits when its stdin closes.
"""

import contextlib
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import IO, Any, NoReturn, TypeVar

from splatward_core import Cancelled, InternalError, ProgressCallback, SplatwardError, Status
from splatward_core.errors import format_internal_error
from splatward_core.logging_config import BACKEND_PACKAGES, configure_logging

MAX_WORKER_RESTARTS = 8  # in a row, without the task getting further than before
CANCEL_TIMEOUT_SECONDS = 2.0  # a task that stops within this time leaves the models loaded
PYTHON_COMMAND = (sys.executable, "-P", "-c")  # -P keeps files in the working directory from shadowing modules

# The parent handles Ctrl-C. The worker ignores it before its imports, which take long enough to be interrupted.
_WORKER_CODE = (
    f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); from {__name__} import run_worker; run_worker()"
)
_POLL_INTERVAL_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 1.0
_TRACEBACK_HINT = "The traceback is in the backend's log, or on stderr."

TaskResult = TypeVar("TaskResult")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RunRequest:
    name: str
    task: Callable[[ProgressCallback], Any]


class _CancelRequest:
    """Asks the child to stop its task at the next progress report."""


@dataclass(frozen=True)
class _TaskOutcome:
    result: Any = None
    error: SplatwardError | None = None


class _EndOfStream:
    """Follows the last message of a child that has exited."""


def _write_message(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def _read_messages(stream: IO[bytes], on_message: Callable[[Any], None]) -> None:
    """Pass each message to `on_message` until the other process exits, which it may do within a message."""
    with stream, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            on_message(pickle.load(stream))


def _execute_task(request: _RunRequest, reply_stream: IO[bytes], cancel_event: threading.Event) -> _TaskOutcome:
    sent_preview_count = 0

    def report_progress(status: Status) -> None:
        nonlocal sent_preview_count
        if cancel_event.is_set():
            raise Cancelled
        if status.previews == sent_preview_count:
            status = replace(status, preview=b"")
        sent_preview_count = status.previews
        _write_message(reply_stream, status)

    logger.debug("Running %s.", request.name)
    try:
        return _TaskOutcome(result=request.task(report_progress))
    except Cancelled:
        return _TaskOutcome(error=Cancelled())
    except SplatwardError as error:
        logger.info("The worker failed in %s.", request.name, exc_info=True)
        return _TaskOutcome(error=SplatwardError(str(error)))  # the parent may be unable to import a subclass
    except Exception as error:
        logger.exception("The worker hit an internal error in %s.", request.name)
        return _TaskOutcome(error=InternalError(format_internal_error(error, _TRACEBACK_HINT)))


def run_worker() -> NoReturn:
    """Run the child's main loop."""
    configure_logging(*BACKEND_PACKAGES)
    request_stream = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    reply_stream = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # On Windows, loading a library blocks while stdin is being read.
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    # What a library prints must not corrupt the replies.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    requests = queue.SimpleQueue[_RunRequest]()
    cancel_event = threading.Event()

    def handle_request(request: _RunRequest | _CancelRequest) -> None:
        if isinstance(request, _CancelRequest):
            cancel_event.set()
        else:
            cancel_event.clear()
            requests.put(request)

    def read_requests() -> None:
        try:
            _read_messages(request_stream, handle_request)
        except Exception:
            logger.exception("The worker can't read its request.")
        os._exit(1)  # the parent has exited or was killed

    threading.Thread(target=read_requests, daemon=True).start()
    while True:
        _write_message(reply_stream, _execute_task(requests.get(), reply_stream, cancel_event))


class _ChildProcess:
    """One run of the child, with a thread that queues its replies, because Windows can't poll a pipe."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.process = subprocess.Popen(
            [*PYTHON_COMMAND, _WORKER_CODE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | dict(environment),
        )
        self.replies = queue.SimpleQueue[Status | _TaskOutcome | _EndOfStream]()
        threading.Thread(target=self._read_replies, daemon=True).start()
        logger.debug("Started a worker with pid %d.", self.process.pid)

    def _read_replies(self) -> None:
        assert self.process.stdout
        try:
            _read_messages(self.process.stdout, self.replies.put)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a kill now would replace the exit code
                self.process.wait(_EXIT_TIMEOUT_SECONDS)
        finally:
            self.replies.put(_EndOfStream())

    def send_request(self, request: _RunRequest | _CancelRequest) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # it has just exited, which `_EndOfStream` will report
            _write_message(self.process.stdin, request)

    def kill(self) -> None:
        assert self.process.stdin
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self.process.stdin.close()


@dataclass
class _ActiveTask:
    request: _RunRequest
    on_progress: ProgressCallback
    future: Future[Any] = field(default_factory=Future)
    is_sent: bool = False
    cancel_deadline: float | None = None
    restart_count: int = 0
    furthest_steps: dict[str, int] = field(default_factory=dict)  # by stage
    preview: bytes = b""


class WorkerProcess:
    """The parent's handle on a worker, which starts on demand and restarts if it dies. It is not thread-safe.

    `environment` adds variables, such as CUDA_VISIBLE_DEVICES. `on_exit` is called after the child exits or is killed.
    """

    def __init__(self, environment: Mapping[str, str] | None = None, on_exit: Callable[[], None] | None = None) -> None:
        self._environment = environment or {}
        self._on_exit = on_exit
        self._child: _ChildProcess | None = None
        self._task: _ActiveTask | None = None

    @property
    def is_cancelling(self) -> bool:
        return self._task is not None and self._task.cancel_deadline is not None

    def submit_task(
        self, task: Callable[[ProgressCallback], TaskResult], name: str, on_progress: ProgressCallback
    ) -> Future[TaskResult]:
        """Schedule the picklable `task`, and return a future that `poll` completes. `name` appears in messages.

        After a restart the task is called again, so it must resume from a checkpoint or be idempotent.
        """
        assert self._task is None, "A worker runs one task at a time."
        self._task = _ActiveTask(_RunRequest(name, task), on_progress)
        return self._task.future

    def run_task(
        self, task: Callable[[ProgressCallback], TaskResult], name: str, on_progress: ProgressCallback
    ) -> TaskResult:
        """Run `task` and return its result. `on_progress` is called regularly, and kills the child if it raises."""
        statuses = [Status("running", "Starting")]
        future = self.submit_task(task, name, statuses.append)
        try:
            while not future.done():
                del statuses[:-1]
                on_progress(statuses[-1])
                self.poll(_POLL_INTERVAL_SECONDS)
        except BaseException:
            self.close()
            raise
        return future.result()

    def cancel_task(self) -> None:
        """Ask the task to stop. `poll` kills the child if it has not stopped after CANCEL_TIMEOUT_SECONDS."""
        if self._task is None or self.is_cancelling:
            return
        self._task.cancel_deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
        if self._child:
            self._child.send_request(_CancelRequest())

    def poll(self, timeout_seconds: float = 0) -> None:
        """Start the task if necessary, and handle its replies, waiting up to `timeout_seconds` for the first.

        An OSError means that the child could not be started; the next call tries again.
        """
        task = self._task
        if task is None:
            return
        if not task.is_sent:
            if self.is_cancelling:
                self._finish_task(task, _TaskOutcome(error=Cancelled()))
                return
            self._send_task(task)
        self._handle_replies(task, timeout_seconds)
        if self._task and task.cancel_deadline is not None and time.monotonic() > task.cancel_deadline:
            self._finish_task(task, _TaskOutcome(error=Cancelled()))
            self._kill_child()

    def close(self) -> None:
        """Kill the child and abandon its task. The next task starts a new child."""
        self._task = None
        self._kill_child()

    def _send_task(self, task: _ActiveTask) -> None:
        if self._child and self._child.process.poll() is not None:
            self._kill_child()
        if self._child is None:
            self._child = _ChildProcess(self._environment)
        self._child.send_request(task.request)
        task.is_sent = True

    def _handle_replies(self, task: _ActiveTask, timeout_seconds: float) -> None:
        while self._task and self._child:
            try:
                reply = self._child.replies.get(timeout=timeout_seconds)
            except queue.Empty:
                return
            timeout_seconds = 0
            if isinstance(reply, Status):
                self._handle_status(task, reply)
            elif isinstance(reply, _TaskOutcome):
                self._finish_task(task, reply)
            else:
                self._handle_exit(task, self._child.process.poll())

    def _handle_status(self, task: _ActiveTask, status: Status) -> None:
        if status.done > task.furthest_steps.get(status.stage, -1):
            task.furthest_steps[status.stage] = status.done
            task.restart_count = 0
        task.preview = status.preview or task.preview
        task.on_progress(replace(status, preview=task.preview))

    def _handle_exit(self, task: _ActiveTask, exit_code: int | None) -> None:
        task.is_sent = False
        self._kill_child()
        name = task.request.name
        if task.restart_count < MAX_WORKER_RESTARTS:
            task.restart_count += 1
            logger.warning("The worker exited with code %s in %s, and will be restarted.", exit_code, name)
            return
        error = SplatwardError(
            f"The worker exited {MAX_WORKER_RESTARTS + 1} times without progress in {name} (last exit code"
            f" {exit_code}). It may be out of memory: close other programs, or lower the resolution."
        )
        self._finish_task(task, _TaskOutcome(error=error))

    def _finish_task(self, task: _ActiveTask, outcome: _TaskOutcome) -> None:
        self._task = None
        if task.cancel_deadline is not None:
            task.future.set_exception(Cancelled())
        elif outcome.error:
            task.future.set_exception(outcome.error)
        else:
            task.future.set_result(outcome.result)

    def _kill_child(self) -> None:
        if self._child:
            self._child.kill()
            self._child = None
            if self._on_exit:
                self._on_exit()
