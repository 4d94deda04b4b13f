"""Fault tolerance: jobs that are killed, run out of memory, or fill the disk."""

import contextlib
import itertools
import resource
import shutil
import signal
import subprocess

import psutil
import pytest
import torch

import splatward
from helpers.fault_injection import KILL_TARGETS, run_with_kills
from helpers.scenes import create_ball_columns, write_ply
from helpers.servers import is_alive, list_workers, run_command, run_server, wait_until
from splatward.engine import memory
from splatward.engine.checkpoint import Checkpoint, Snapshot
from splatward.execution.worker_process import MAX_WORKER_RESTARTS
from splatward.server.asset_store import AssetStore
from splatward.server.job_queue import JobQueue
from splatward.server.job_record import JobInput, JobRequest
from splatward_core import ProtectSettings, SplatwardError, get_home_directory, local_server, run_blocking
from stored_format_adapters import save_checkpoint_at_every_step

FIRST_PROTECTION_STEP = ("Protecting", 1)


class SimulatedKill(BaseException):
    """No handler catches this, so it leaves the files that a kill would leave."""


@pytest.fixture(autouse=True)
def _save_at_every_step(monkeypatch, isolated_home):
    save_checkpoint_at_every_step(monkeypatch)


@pytest.fixture
def settings(tiny_encoder_directory):
    return {"resolution": 32, "encoder": tiny_encoder_directory}


def run_until_killed(job, *arguments, stage="Protecting", step, **settings):
    """Run `job`, and simulate a kill when it reports `step` of `stage`."""

    def kill_at_step(status):
        if (status.stage, status.done) == (stage, step):
            raise SimulatedKill

    with pytest.raises(SimulatedKill):
        job(*arguments, progress=kill_at_step, **settings)


def collect_reported_steps(job, *arguments, **settings):
    """Run `job`, and return the set of (stage, completed step count) that it reports."""
    statuses = []
    job(*arguments, progress=statuses.append, **settings)
    return {(status.stage, status.done) for status in statuses}


def list_checkpoints():
    return list(get_home_directory().glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("method", "kill_steps"),
    [("baked", [3, 9]), ("adlift", [5]), ("fit2d", [6]), ("adlift-warm", [3, 9])],
)
def test_resumed_protection_matches_an_uninterrupted_one(method, kill_steps, settings, scene, tmp_path):
    settings |= {"method": method, "steps": 10, "seed": 5}
    expected_path = tmp_path / "expected.ply"
    actual_path = tmp_path / "actual.ply"
    splatward.protect(scene, expected_path, **settings)
    for step in kill_steps:
        run_until_killed(splatward.protect, scene, actual_path, step=step, **settings)
    assert FIRST_PROTECTION_STEP not in collect_reported_steps(splatward.protect, scene, actual_path, **settings)
    assert actual_path.read_bytes() == expected_path.read_bytes()
    assert list_checkpoints() == []


def test_unseeded_protection_resumes_with_its_seed_unless_the_checkpoint_is_damaged(settings, scene, tmp_path):
    settings["steps"] = 6
    output_path = tmp_path / "b.ply"
    run_until_killed(splatward.protect, scene, output_path, step=3, **settings)
    (checkpoint_path,) = list_checkpoints()
    checkpoint_data = checkpoint_path.read_bytes()

    def resume_from(data):
        checkpoint_path.write_bytes(data)
        result = splatward.protect(scene, output_path, **settings)
        return output_path.read_bytes(), result.notices

    expected, _ = resume_from(checkpoint_data)
    actual, _ = resume_from(checkpoint_data)
    assert actual == expected
    restarted, notices = resume_from(checkpoint_data[:-200])
    assert restarted != expected
    assert "damaged" in " ".join(notices)


def test_checkpoint_is_ignored_after_the_input_changes(settings, scene, tmp_path):
    settings["steps"] = 4
    run_until_killed(splatward.protect, scene, tmp_path / "b.ply", step=3, **settings)
    write_ply(scene, create_ball_columns(seed=1))
    assert FIRST_PROTECTION_STEP in collect_reported_steps(splatward.protect, scene, tmp_path / "b.ply", **settings)


def test_edit_resumes_in_each_stage(scene, editor_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("splatward.editing.gaussian_fitting.DENSIFICATION_INTERVAL", 3)
    settings = {"prompt": "paint it", "editor": editor_directory, "resolution": 24, "views": 3, "denoising_steps": 1}
    settings |= {"gt_iterations": 3, "view_iterations": 1, "update_steps": 9}
    expected_path = tmp_path / "expected.ply"
    actual_path = tmp_path / "actual.ply"
    splatward.edit(scene, expected_path, **settings)
    for step in (2, 6, 9):
        run_until_killed(splatward.edit, scene, actual_path, stage="Editing the views", step=step, **settings)
    run_until_killed(splatward.edit, scene, actual_path, stage="Updating the Gaussians", step=5, **settings)
    reported_steps = collect_reported_steps(splatward.edit, scene, actual_path, **settings)
    assert ("Editing the views", 1) not in reported_steps
    assert ("Updating the Gaussians", 1) not in reported_steps
    assert actual_path.read_bytes() == expected_path.read_bytes()


def test_job_survives_kills_of_the_worker_the_server_and_the_client(settings, scene, tmp_path):
    settings["steps"] = 200
    kills, _ = run_with_kills(scene, tmp_path, kill_count=3, seed=1, settings=settings)
    assert {target for target, _ in kills} == set(KILL_TARGETS)


def test_job_fails_after_the_worker_restart_limit(scene, tmp_path):
    (tmp_path / "jobs").mkdir()
    killed_process_ids = set()

    def kill_worker_and_check_job():
        queue.poll_jobs()
        for worker in list_workers(psutil.Process()):
            worker.kill()
            killed_process_ids.add(worker.pid)
        return job.status.finished

    with contextlib.closing(JobQueue(tmp_path / "jobs", AssetStore(tmp_path))) as queue:
        job = queue.submit_job("ann", JobRequest("protect", "a", ProtectSettings(), {"scene": JobInput(scene, "a")}))
        wait_until(kill_worker_and_check_job)
    assert f"exited 9 times without progress in job {job.id} (last exit code -9)" in job.status.error
    assert len(killed_process_ids) == MAX_WORKER_RESTARTS + 1


def test_worker_exits_when_the_server_is_killed(scene):
    with run_server() as server, run_blocking(local_server.connect_to_server()) as client:
        run_blocking(client.submit_job("protect", ProtectSettings(), {"scene": scene}, "a"))
        wait_until(lambda: list_workers(server))
        (worker,) = list_workers(server)
        server.kill()
        wait_until(lambda: not is_alive(worker))


def inject_out_of_memory_errors(monkeypatch, should_fail):
    """Make each backward pass after the first four run out of memory while `should_fail()` is true."""
    compute_gradient = torch.autograd.grad
    call_indices = itertools.count()

    def compute_gradient_or_fail(*arguments, **options):
        if next(call_indices) > 3 and should_fail():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return compute_gradient(*arguments, **options)

    monkeypatch.setattr(torch.autograd, "grad", compute_gradient_or_fail)


def test_job_resumes_in_low_memory_mode_with_the_same_result(settings, scene, tmp_path, monkeypatch):
    settings |= {"steps": 6, "seed": 3}
    expected = splatward.protect(scene, tmp_path / "expected.ply", **settings)
    inject_out_of_memory_errors(monkeypatch, should_fail=lambda: not memory.is_low_memory_mode())
    actual = splatward.protect(scene, tmp_path / "actual.ply", **settings)
    assert actual.files[0].read_bytes() == expected.files[0].read_bytes()
    assert "low-memory mode" in " ".join(actual.notices)
    assert "from its checkpoint" in " ".join(actual.notices)


def test_job_fails_if_every_memory_mode_runs_out(settings, scene, tmp_path, monkeypatch):
    inject_out_of_memory_errors(monkeypatch, should_fail=lambda: True)
    with pytest.raises(SplatwardError, match="ran out of memory even in the low-memory modes"):
        splatward.protect(scene, tmp_path / "b.ply", steps=6, seed=3, **settings)


def measure_saved_activation_bytes(encoder):
    """Return the size of the tensors other than weights that one forward pass saves for the backward pass."""
    sizes_by_address = {}

    def record_tensor(tensor):
        sizes_by_address[tensor.data_ptr()] = tensor.nbytes
        return tensor

    image = torch.rand(64, 64, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        encoder(image)
    weight_addresses = {parameter.data_ptr() for parameter in encoder._vae.parameters()}
    return sum(size for address, size in sizes_by_address.items() if address not in weight_addresses)


def test_low_memory_mode_saves_under_a_third_of_the_activations(encoder):
    default_bytes = measure_saved_activation_bytes(encoder)
    with memory.use_memory_mode(memory.MemoryMode.LOW_MEMORY):
        assert measure_saved_activation_bytes(encoder) < default_bytes / 3


@pytest.fixture
def small_disk(tmp_path):
    """Mount a 24 MB file system, and return its directory."""
    mount_directory = tmp_path / "disk"
    mount_directory.mkdir()
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=24m", "none", mount_directory]
    if not shutil.which("mount") or subprocess.run(mount_command).returncode:
        pytest.skip("a small disk can't be mounted")
    yield mount_directory
    subprocess.run(["umount", "-l", mount_directory], check=True)


def fill_disk(directory, free_bytes=0):
    """Write a file that leaves `free_bytes` on the disk, and return its path."""
    filler_path = directory / "filler"
    filler_path.write_bytes(bytes(shutil.disk_usage(directory).free - free_bytes))
    return filler_path


def test_full_disk_is_reported_and_keeps_the_earlier_output_and_the_checkpoint(settings, scene, small_disk):
    settings["steps"] = 4
    output_path = small_disk / "b.ply"
    output_path.write_bytes(b"the earlier result")
    filler_path = fill_disk(small_disk, free_bytes=8192)
    with pytest.raises(SplatwardError, match="the disk is full"):
        splatward.protect(scene, output_path, **settings)
    assert output_path.read_bytes() == b"the earlier result"
    assert set(small_disk.iterdir()) == {output_path, filler_path}
    filler_path.unlink()
    assert FIRST_PROTECTION_STEP not in collect_reported_steps(splatward.protect, scene, output_path, **settings)


def test_server_reports_a_full_disk_and_recovers(scene, small_disk, tmp_path):
    with run_server(home=small_disk) as server:
        assert run_command("pair", server.pairing_code).returncode == 0
        filler_path = fill_disk(small_disk)
        with pytest.raises(SplatwardError, match="disk is full"):
            splatward.render(scene, tmp_path / "views", server="remote", resolution=8)
        filler_path.unlink()
        assert len(splatward.render(scene, tmp_path / "views", server="remote", resolution=8).files) == 24


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` fail with an OSError."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, previous_handler)


def test_failed_checkpoint_write_does_not_stop_the_job(tmp_path):
    notices = []
    checkpoint = Checkpoint(tmp_path / "checkpoint", notices.append)
    with limit_file_size(10**6):
        checkpoint.save(Snapshot(["phase"], 1, {"values": torch.zeros(10**6)}))
    assert "could not be saved" in notices[0]
    assert not list(tmp_path.iterdir())
