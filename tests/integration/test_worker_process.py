"""Tests of the worker process that the server and `batch` share."""

import contextlib
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from helpers.servers import is_alive, list_workers, wait_until
from splatward.execution.worker_process import WorkerProcess
from splatward_core import Cancelled, InternalError, Status

UNGUARDED_BATCH_SCRIPT = """
import sys
import splatward

print("started", flush=True)
splatward.batch(sys.argv[1], sys.argv[2], resolution=32, steps=900_000)
"""


def get_process_id(on_progress):
    print("A library's output must not corrupt the replies.", flush=True)
    return os.getpid()


def raise_chained_error(on_progress):
    raise KeyError("injected bug") from ValueError("root cause")


def report_forever(on_progress):
    while True:
        on_progress(Status("running"))


def block_forever(on_progress):
    on_progress(Status("running"))
    psutil.Process().suspend()


def exit_after_each_step(counter_path, step_count, on_progress):
    with counter_path.open("ab") as stream:
        stream.write(b".")
    step = counter_path.stat().st_size
    on_progress(Status("running", done=step))
    if step < step_count:
        os._exit(1)
    return step


def ignore_status(status):
    pass


@pytest.fixture
def worker():
    """Return a worker that can import this module."""
    search_path = [
        str(Path(__file__).parent),
        str(Path(__file__).parents[1]),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    with contextlib.closing(WorkerProcess({"PYTHONPATH": os.pathsep.join(search_path)})) as process:
        yield process


def test_bug_in_a_task_is_an_internal_error_with_a_logged_traceback(worker, capfd):
    with pytest.raises(InternalError, match=r"internal error: KeyError\('injected bug'\)"):
        worker.run_task(raise_chained_error, "the test", ignore_status)
    assert "ValueError: root cause" in capfd.readouterr().err


@pytest.mark.parametrize(("task", "expected_to_survive"), [(report_forever, True), (block_forever, False)])
def test_cancellation_kills_only_an_unresponsive_worker(worker, task, expected_to_survive):
    first_process_id = worker.run_task(get_process_id, "the test", ignore_status)
    future = worker.submit_task(task, "the test", lambda status: worker.cancel_task())
    while not future.done():
        worker.poll(0.1)
    assert isinstance(future.exception(), Cancelled)
    assert psutil.pid_exists(first_process_id) == expected_to_survive


def test_progress_resets_the_restart_limit(worker, tmp_path, monkeypatch):
    monkeypatch.setattr("splatward.execution.worker_process.MAX_WORKER_RESTARTS", 1)
    task = partial(exit_after_each_step, tmp_path / "counter", 3)
    assert worker.run_task(task, "the test", ignore_status) == 3


def test_batch_runs_from_an_unguarded_script_and_its_worker_dies_with_it(isolated_home, scene, tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATWARD_CHECKPOINT_SECONDS", "0")
    input_directory = tmp_path / "scans"
    input_directory.mkdir()
    scene.rename(input_directory / scene.name)
    script_path = tmp_path / "script.py"
    script_path.write_text(UNGUARDED_BATCH_SCRIPT)
    command = [sys.executable, script_path, input_directory, tmp_path / "out"]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as batch:
        try:
            wait_until(lambda: list(tmp_path.glob("home/checkpoints/*")) or batch.poll() is not None, timeout=300)
            (worker_process,) = list_workers(batch)
        finally:
            batch.kill()
        wait_until(lambda: not is_alive(worker_process))
        assert batch.stdout.read().count("started") == 1
