"""The workers of a batch, each of which protects one asset at a time, and the threads that drive them."""

import contextlib
import json
import logging
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from splatward_core import Cancelled, ProgressCallback, Status

from ..execution.dispatch import Result, dispatch_job
from ..execution.worker_process import PYTHON_COMMAND, WorkerProcess

POLL_INTERVAL_SECONDS = 0.1
_JOIN_TIMEOUT_SECONDS = 2.0  # enough for a cancelled worker to kill its process, or to cancel its job on a server
_LIST_DEVICES_CODE = f"from {__name__} import print_usable_devices; print_usable_devices()"

Input = TypeVar("Input")
Output = TypeVar("Output")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProtectTask:
    """The settings, the inputs by role and the output of one protection."""

    settings: Mapping[str, Any]
    inputs: Mapping[str, Path]
    output_path: Path


# A worker must call its callback regularly, because that is how a batch cancels it.
Worker = Callable[[ProtectTask, ProgressCallback], Result]


def protect_asset(task: ProtectTask, on_progress: ProgressCallback | None = None, server: str | None = None) -> Result:
    """Run `task` in this process, or on `server`."""
    return dispatch_job("protect", task.settings, task.inputs, {"result.ply": task.output_path}, server, on_progress)


def print_usable_devices() -> None:
    """Print the indices of the usable GPUs as JSON. It imports torch, so only a child process calls it."""
    from ..engine.cuda_probe import list_usable_devices

    print(json.dumps(list_usable_devices()))


def list_gpus() -> list[str]:
    """Return the usable GPUs as CUDA_VISIBLE_DEVICES names them."""
    # In its own session the child does not receive Ctrl-C, on which it would print a traceback. `run` kills it instead.
    process = subprocess.run([*PYTHON_COMMAND, _LIST_DEVICES_CODE], stdout=subprocess.PIPE, start_new_session=True)
    if process.returncode:
        logger.warning("Listing the GPUs failed with exit code %d, so one worker is used.", process.returncode)
        return []
    indices = json.loads(process.stdout.splitlines()[-1])
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices:
        return [visible_devices.split(",")[index] for index in indices]
    return [str(index) for index in indices]


def _list_worker_environments() -> list[dict[str, str]]:
    """Return the variables that give each worker one GPU and an equal number of the CPU cores."""
    environments = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in list_gpus()]
    if len(environments) > 1:
        thread_count = max(1, (os.cpu_count() or 1) // len(environments))
        for environment in environments:
            environment["OMP_NUM_THREADS"] = str(thread_count)
    return environments or [{}]


def _protect_in_process(process: WorkerProcess, task: ProtectTask, on_progress: ProgressCallback) -> Result:
    task_name = f"the protection of {task.inputs['scene'].name}"
    return process.run_task(partial(protect_asset, task), task_name, on_progress)


@contextlib.contextmanager
def open_local_workers() -> Iterator[list[Worker]]:
    """Yield one worker for each GPU. Each has its own process, so an asset that exhausts the memory fails alone."""
    with contextlib.ExitStack() as stack:
        workers: list[Worker] = []
        for environment in _list_worker_environments():
            process = stack.enter_context(contextlib.closing(WorkerProcess(environment)))
            workers.append(partial(_protect_in_process, process))
        logger.info("Using %d local workers.", len(workers))
        yield workers


@contextlib.contextmanager
def open_server_workers(server: str) -> Iterator[list[Worker]]:
    """Yield one worker, which submits its tasks to `server`."""
    yield [partial(protect_asset, server=server)]


def map_on_workers(
    function: Callable[[Input, Worker, ProgressCallback], Output],
    inputs: Sequence[Input],
    workers: Sequence[Worker],
    on_poll: Callable[[], None],
) -> Generator[Output, None, None]:
    """Call `function` on each input with an idle worker, and yield the outputs in order of completion.

    `on_poll` is called regularly. An exception, or closing the generator, cancels the calls: the callback that each
    one was given then raises `Cancelled`. A call that does not return within _JOIN_TIMEOUT_SECONDS is abandoned.
    """
    futures = [Future[Output]() for _ in inputs]
    waiting_calls = queue.SimpleQueue[tuple[Input, Future[Output]]]()
    for call in zip(inputs, futures, strict=True):
        waiting_calls.put(call)
    cancel_event = threading.Event()

    def raise_if_cancelled(status: Status) -> None:
        if cancel_event.is_set():
            raise Cancelled

    def run_calls(worker: Worker) -> None:
        while not cancel_event.is_set():
            try:
                value, future = waiting_calls.get_nowait()
            except queue.Empty:
                return
            try:
                future.set_result(function(value, worker, raise_if_cancelled))
            except BaseException as error:
                future.set_exception(error)
                return

    # The interpreter joins a ThreadPoolExecutor's threads at exit, so Ctrl-C would wait for a large file's encoding.
    threads = [threading.Thread(target=run_calls, args=(worker,), daemon=True) for worker in workers]
    for thread in threads:
        thread.start()
    try:
        pending_futures = set(futures)
        while pending_futures:
            on_poll()
            completed_futures, pending_futures = wait(pending_futures, POLL_INTERVAL_SECONDS, FIRST_COMPLETED)
            for future in completed_futures:
                yield future.result()
    finally:
        cancel_event.set()
        deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
