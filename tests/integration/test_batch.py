"""Batches with real protections: discovery, the report, the executors, and recovery from signals."""

import csv
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import splatward
from helpers.scenes import BAD_FILES, create_ball_columns, write_ply
from helpers.servers import COMMAND, is_alive, list_workers, run_command, run_server, wait_until
from helpers.tiny_models import create_vae
from splatward.batching import executors
from splatward.batching.discovery import plan_batch
from splatward_core import Cancelled, SplatwardError, Status

FAST_SETTINGS = {"resolution": 32, "steps": 2, "draft": True}  # a full protection of two steps would be refused
FAST_FLAGS = ["--resolution=32", "--steps=2", "--draft"]
MANIFEST_NAME = ".splatward-batch.jsonl"

pytestmark = pytest.mark.usefixtures("isolated_home")


def create_catalog(directory):
    """Create two assets, a truncated file, and two files that are not assets."""
    nested_directory = directory / "statues" / "été"
    nested_directory.mkdir(parents=True)
    write_ply(directory / "=1+1.ply")
    ply_path = write_ply(directory.parent / "b.ply", create_ball_columns(seed=1))
    splatward.convert(ply_path, nested_directory / "b.spz")
    (nested_directory / "broken.PLY").write_bytes(BAD_FILES["truncated"][0])
    (nested_directory / "._b.spz").write_bytes(b"a macOS resource fork")
    (nested_directory / "notes.txt").write_text("not an asset")
    return directory


def create_balls(directory, count):
    directory.mkdir()
    for seed in range(count):
        write_ply(directory / f"{seed}.ply", create_ball_columns(seed=seed))
    return directory


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def read_report(output_directory):
    with (output_directory / "batch.csv").open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def count_checkpoints():
    return len(list(Path(os.environ["SPLATWARD_HOME"], "checkpoints").glob("[!.]*")))


@pytest.fixture
def catalog(tmp_path):
    return create_catalog(tmp_path / "scans")


# The command


@pytest.fixture(scope="module")
def finished_batch(tmp_path_factory):
    """The completed process and the output directory of one `splatward batch` of the catalog."""
    root = tmp_path_factory.mktemp("batch")
    process = run_command("batch", create_catalog(root / "scans"), "-o", root / "out", *FAST_FLAGS, home=root / "home")
    return process, root / "out"


def test_dry_run_writes_nothing(catalog, tmp_path):
    process = run_command("batch", catalog, "-o", tmp_path / "out", "--dry-run", *FAST_FLAGS)
    assert process.returncode == 0
    assert "3 to do" in process.stdout
    assert not (tmp_path / "out").exists()


@pytest.mark.network
def test_bad_file_fails_alone(finished_batch):
    process, output_directory = finished_batch
    assert process.returncode == 2
    assert "2 protected, 1 failed" in process.stdout
    assert process.stderr.count("\n") == 1
    failed_row = read_report(output_directory)[2]
    assert failed_row["status"] == "failed"
    assert "cut short" in failed_row["message"]


@pytest.mark.network
def test_outputs_mirror_the_source_tree(finished_batch):
    _, output_directory = finished_batch
    assert list_files(output_directory) == {"=1+1.ply", "statues/été/b.spz", "batch.csv", MANIFEST_NAME}
    assert splatward.info(output_directory / "=1+1.ply")["protection"] == "draft"


@pytest.mark.network
def test_report_holds_metrics_and_escaped_names(finished_batch):
    rows = read_report(finished_batch[1])
    assert [row["file"] for row in rows] == ["'=1+1.ply", "statues/été/b.spz", "statues/été/broken.PLY"]
    assert float(rows[0]["asset_psnr"]) > 25


@pytest.mark.network
def test_output_directory_reveals_no_absolute_path(finished_batch):
    _, output_directory = finished_batch
    for name in list_files(output_directory):
        assert str(output_directory.parent).encode() not in (output_directory / name).read_bytes()


@pytest.mark.usefixtures("in_process_worker")
def test_rerun_writes_only_the_outputs_that_are_out_of_date(catalog, tmp_path):
    create_vae(3).save_pretrained(tmp_path / "vae")
    common_settings = FAST_SETTINGS | {"encoder": [str(tmp_path / "vae")], "format": "sog"}
    output_directory = tmp_path / "out"
    first_name = "=1+1.sog"
    second_name = "statues/été/b.sog"

    def run_batch(source_directory=catalog, **settings):
        splatward.batch(source_directory, output_directory, **common_settings, **settings)
        return [row["output"].lstrip("'") for row in read_report(output_directory) if row["status"] == "protected"]

    assert run_batch() == [first_name, second_name]
    first_content = (output_directory / first_name).read_bytes()

    moved_catalog = shutil.copytree(catalog, tmp_path / "moved", copy_function=shutil.copyfile)
    assert run_batch(moved_catalog) == []
    assert (output_directory / first_name).read_bytes() == first_content
    assert read_report(output_directory)[0]["flip"]

    write_ply(catalog / "=1+1.ply", create_ball_columns(seed=9))
    assert run_batch() == [first_name]

    (output_directory / second_name).write_bytes(b"the user's file")
    assert run_batch() == [second_name]
    assert (tmp_path / "out-kept" / second_name).read_bytes() == b"the user's file"

    assert run_batch(strength="subtle") == [first_name, second_name]


# Discovery


@pytest.fixture
def colliding_sources(tmp_path):
    """A directory of empty files whose outputs would collide, with a symlink loop and a subdirectory `out`."""
    names = ["a.ply", "a.spz", "A.sog", "a_spz.ply", "b.glb", "c.compressed.ply", "d/meta.json", "d/means_l.webp"]
    for name in [*names, "out/earlier.ply"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("output_format", "expected"),
    [
        ("ply", ["A_sog.ply", "a.ply", "_a_spz.ply", "a_spz.ply", "b.ply", "c.ply", "d.ply"]),
        (None, ["A.sog", "a.ply", "a.spz", "a_spz.ply", "b.glb", "c.compressed.ply", "d.sog"]),
    ],
)
def test_each_asset_gets_a_unique_target(output_format, expected, colliding_sources):
    (colliding_sources / "out" / MANIFEST_NAME).touch()
    items = plan_batch(colliding_sources, colliding_sources / "out", output_format)
    assert [str(item.target) for item in items] == expected


@pytest.mark.parametrize(
    ("output_name", "message"),
    [
        ("out", "would not be protected"),
        ("a.ply", "is a file"),
        (".", "holds the originals"),
        ("..", "holds the originals"),
        ("loop", "holds the originals"),
    ],
)
def test_output_directory_that_overlaps_the_sources_is_refused(output_name, message, colliding_sources):
    with pytest.raises(SplatwardError, match=message):
        plan_batch(colliding_sources, colliding_sources / output_name, None)


# Signals


def start_batch(*arguments):
    """Start `splatward batch` in its own process group, as a terminal does."""
    return psutil.Popen(
        [*COMMAND, "batch", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell job ignores SIGINT
    )


@pytest.mark.network
@pytest.mark.usefixtures("in_process_worker")
def test_sigkill_leaves_only_finished_outputs_and_a_rerun_completes(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATWARD_CHECKPOINT_SECONDS", "0")
    source_directory = create_balls(tmp_path / "scans", 2)
    output_directory = tmp_path / "out"
    first_output = output_directory / "0.ply"
    with start_batch(source_directory, "-o", output_directory, "--resolution=32", "--steps=8", "--draft") as process:
        wait_until(lambda: first_output.exists() or process.poll() is not None, timeout=180)
        wait_until(count_checkpoints)
        (worker,) = list_workers(process)
        process.kill()
    wait_until(lambda: not is_alive(worker))
    nonempty_files = {name for name in list_files(output_directory) if (output_directory / name).stat().st_size}
    assert nonempty_files == {"0.ply", MANIFEST_NAME}

    summary = splatward.batch(source_directory, output_directory, resolution=32, steps=8, draft=True).summary
    assert (summary["skipped"], summary["protected"]) == (1, 1)
    assert list_files(output_directory) == {"0.ply", "1.ply", "batch.csv", MANIFEST_NAME}


@pytest.mark.network
def test_ctrl_c_stops_the_batch_and_its_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATWARD_CHECKPOINT_SECONDS", "0")
    source_directory = create_balls(tmp_path / "scans", 2)
    with start_batch(source_directory, "-o", tmp_path / "out", "--resolution=32", "--steps=1000000") as process:
        try:
            wait_until(lambda: count_checkpoints() or process.poll() is not None, timeout=180)
            (worker,) = list_workers(process)
            os.killpg(process.pid, signal.SIGINT)
            stderr = process.communicate(timeout=60)[1]
        finally:
            if process.poll() is None:
                process.kill()
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert not is_alive(worker)
    assert list_files(tmp_path / "out") == {"batch.csv"}


def test_cancellation_does_not_wait_for_a_blocked_call(monkeypatch):
    monkeypatch.setattr(executors, "_JOIN_TIMEOUT_SECONDS", 0)
    callbacks = []
    release_event = threading.Event()

    def block_until_released(value, worker, on_progress):
        callbacks.append(on_progress)
        release_event.wait()

    def interrupt_once_started():
        if callbacks:
            raise KeyboardInterrupt

    try:
        with pytest.raises(KeyboardInterrupt):
            list(executors.map_on_workers(block_until_released, [1, 2], [None], interrupt_once_started))
    finally:
        release_event.set()
    (on_progress,) = callbacks
    with pytest.raises(Cancelled):
        on_progress(Status())


# Executors


def test_each_gpu_gets_its_own_process_which_is_restarted_if_it_dies(monkeypatch, tmp_path):
    monkeypatch.setattr(executors, "list_gpus", lambda: ["2", "5"])
    task = executors.ProtectTask({}, {"scene": tmp_path / "missing.ply"}, tmp_path / "b.ply")
    killed_processes = []

    def kill_first_process(status):
        if not killed_processes:
            killed_processes.extend(list_workers(psutil.Process()))
            for process in killed_processes:
                process.kill()

    with executors.open_local_workers() as workers:
        for worker in workers:
            with pytest.raises(SplatwardError, match="does not exist"):  # only a live process can report this
                worker(task, kill_first_process)
        actual_gpus = [process.environ()["CUDA_VISIBLE_DEVICES"] for process in list_workers(psutil.Process())]
    assert len(killed_processes) == 1
    assert sorted(actual_gpus) == ["2", "5"]


@pytest.mark.network
def test_batch_runs_on_a_server(catalog, tmp_path):
    with run_server():
        result = splatward.batch(catalog, tmp_path / "out", server="local", **FAST_SETTINGS)
    assert result.summary["protected"] == 2


@pytest.mark.slow
@pytest.mark.network
def test_ray_batch_writes_each_asset_once_if_a_node_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on the loopback interface
    monkeypatch.setenv("SPLATWARD_CHECKPOINT_SECONDS", "0")
    cluster_utils = pytest.importorskip("ray.cluster_utils")
    asset_count = 4
    source_directory = create_balls(tmp_path / "scans", asset_count)
    output_directory = tmp_path / "out"
    node_options = {"num_cpus": 1, "object_store_memory": 100 << 20}
    system_config = {
        "health_check_period_ms": 500,
        "health_check_initial_delay_ms": 0,
        "health_check_failure_threshold": 3,
    }
    head_options = node_options | {"include_dashboard": False, "_system_config": system_config}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=head_options)
    try:
        second_node = cluster.add_node(**node_options)
        raylet = psutil.Process(second_node.all_processes["raylet"][0].process.pid)
        flags = ["--ray", cluster.address, "--resolution=32", "--steps=25", "--draft"]
        command = [*COMMAND, "batch", source_directory, "-o", output_directory, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            wait_until(lambda: count_checkpoints() >= 2 or process.poll() is not None, timeout=120)
            node_processes = raylet.children(recursive=True)
            busy_workers = [child for child in node_processes if "_protect_on_node" in " ".join(child.cmdline())]
            assert busy_workers
            assert len(list(output_directory.glob("*.ply"))) < asset_count
            for node_process in (raylet, *busy_workers):
                node_process.kill()
            stdout = process.communicate(timeout=180)[0]
    finally:
        cluster.shutdown()
    assert process.returncode == 0
    assert f"{asset_count} protected" in stdout
    assert len((output_directory / MANIFEST_NAME).read_text().strip().splitlines()) == asset_count
    for seed in range(asset_count):
        assert splatward.info(output_directory / f"{seed}.ply")["protection"] == "draft"


def test_missing_ray_package_is_reported_with_the_install_command(catalog, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SplatwardError, match=r"pip install \"\.\[ray\]\""):
        splatward.batch(catalog, tmp_path / "out", ray="auto")
