"""Files that release 0.1.0 stored must open whole. `data/README.md` says how each one was made.

These tests use only the documented Python functions and the command line, so a refactoring leaves them unchanged.
"""

import gzip
import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import splatward
import stored_format_adapters as adapters

DATA = Path(__file__).parent / "data"
SCENE, CAMERAS = DATA / "scene.ply", DATA / "cameras.json"
COMMAND = [sys.executable, "-m", "splatward"]
GAUSSIAN_COUNT = 100
POSITION_COLUMNS = ("x", "y", "z")
COLOUR_COLUMNS = ("f_dc_0", "f_dc_1", "f_dc_2")
STORED_PORT = "47754"
MARKER_STATES = {"final": "protected", "draft": "draft", "changed": "changed"}
# Remaining steps in bfloat16 give up to 0.007. Another seed gives 0.07 for the edit, and over 1 for a protection.
RESUME_TOLERANCE = 0.03

PROTECT_SETTINGS = {"resolution": 32, "steps": 8, "seed": 5}
EDIT_SETTINGS = {
    "prompt": "paint it",
    # A generated GT image would depend on the editor's precision, and so would the number of Gaussians.
    "gt_image": DATA / "checkpoints" / "gt_image.png",
    "gt_view": 0,
    "resolution": 24,
    "views": 3,
    "denoising_steps": 1,
    "gt_iterations": 2,
    "view_iterations": 1,
    "update_steps": 4,
    "lora_rank": 1,
    "learning_rate": 0.01,
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATWARD_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def read_columns(path, names):
    """Return the named columns of a splat file as an array [N, len(names)]."""
    rows = splatward.read_splats(path).rows
    return np.column_stack([rows[name] for name in names])


def compute_relative_error(result_path, expected_path):
    """Return the mean colour error of a result, as a fraction of the mean change that the job makes to the scene."""
    result = read_columns(result_path, COLOUR_COLUMNS)
    expected = read_columns(expected_path, COLOUR_COLUMNS)
    assert result.shape == expected.shape
    original = read_columns(SCENE, COLOUR_COLUMNS)
    # An added Gaussian is compared with the scene's nearest one.
    offsets = read_columns(expected_path, POSITION_COLUMNS)[:, None] - read_columns(SCENE, POSITION_COLUMNS)
    nearest_indices = np.linalg.norm(offsets, axis=2).argmin(axis=1)
    return np.abs(result - expected).mean() / np.abs(expected - original[nearest_indices]).mean()


@pytest.mark.parametrize("extension", ["ply", "compressed.ply", "sog"])
@pytest.mark.parametrize("marker", MARKER_STATES)
def test_version_1_marker_keeps_its_state(marker, extension):
    info = splatward.info(DATA / "markers" / f"{marker}.{extension}")
    assert (info["protection"], info["count"], info["sh_degree"]) == (MARKER_STATES[marker], GAUSSIAN_COUNT, 1)


@pytest.mark.parametrize("extension", ["ply", "compressed.ply", "sog"])
@pytest.mark.parametrize("marker", MARKER_STATES)
def test_version_1_marker_survives_conversion(marker, extension, tmp_path):
    output_path = tmp_path / f"converted.{extension}"
    splatward.convert(DATA / "markers" / f"{marker}.ply", output_path)
    assert splatward.info(output_path)["protection"] == MARKER_STATES[marker]


def test_version_1_marker_detects_a_changed_colour(tmp_path):
    content = (DATA / "markers" / "final.ply").read_bytes()
    first_colour = read_columns(DATA / "markers" / "final.ply", COLOUR_COLUMNS)[0].astype("<f4")
    (tmp_path / "recoloured.ply").write_bytes(content.replace(first_colour.tobytes(), (first_colour + 1).tobytes()))
    assert splatward.info(tmp_path / "recoloured.ply")["protection"] == "changed"


def test_asset_with_a_version_1_marker_is_delivered(tmp_path):
    splatward.deliver(DATA / "markers" / "final.ply", tmp_path / "delivery.ply")
    assert splatward.info(tmp_path / "delivery.ply")["protection"] == "protected"


@pytest.mark.parametrize(
    ("name", "scene_up"), [("minus_y_up", (0, -1, 0)), ("plus_y_up", (0, 1, 0)), ("plus_z_up", (0, 0, 1))]
)
def test_stored_spz_is_upright(name, scene_up):
    path = DATA / "spz" / f"{name}.spz"
    heights = read_columns(path, POSITION_COLUMNS) @ splatward.info(path)["up"]
    assert heights == pytest.approx(read_columns(SCENE, POSITION_COLUMNS) @ scene_up, abs=1e-4)


@pytest.mark.parametrize("name", ["minus_y_up", "plus_y_up", "plus_z_up"])
def test_stored_spz_is_not_mirrored(name):
    positions = read_columns(DATA / "spz" / f"{name}.spz", POSITION_COLUMNS)
    transform = np.linalg.lstsq(read_columns(SCENE, POSITION_COLUMNS), positions, rcond=None)[0]
    assert np.linalg.det(transform) == pytest.approx(1, abs=1e-3)


@pytest.fixture
def batch_directories(tmp_path):
    (tmp_path / "scans").mkdir()
    shutil.copy(SCENE, tmp_path / "scans")
    return tmp_path / "scans", shutil.copytree(DATA / "batch", tmp_path / "output")


def test_batch_skips_the_asset_in_a_version_1_ledger(batch_directories):
    input_directory, output_directory = batch_directories
    summary = splatward.batch(input_directory, output_directory, resolution=64, steps=24).summary
    assert (summary["skipped"], summary["protected"], summary["failed"]) == (1, 0, 0)
    output_rows = splatward.read_splats(output_directory / "scene.ply").rows
    assert output_rows.tobytes() == splatward.read_splats(DATA / "batch" / "scene.ply").rows.tobytes()


def test_version_1_ledger_does_not_match_other_settings(batch_directories):
    summary = splatward.batch(*batch_directories, resolution=64, steps=25, dry_run=True).summary
    assert summary["skipped"] == 0


def list_key_paths(record):
    """Return the path of every key in nested dictionaries, as a set of tuples."""
    if not isinstance(record, dict):
        return set()
    return {(key, *path) for key, value in record.items() for path in {(), *list_key_paths(value)}}


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    """Evaluate the same assets again, into a directory that holds the stored report."""
    directory = tmp_path_factory.mktemp("report")
    shutil.copy(DATA / "report.json", directory)
    splatward.evaluate(SCENE, DATA / "markers" / "final.ply", directory, cameras=CAMERAS, resolution=64)
    return directory


def test_version_1_report_is_recognised_and_replaced(report_directory):
    assert list(report_directory.rglob("*.json")) == [report_directory / "report.json"]


def test_new_report_has_every_key_of_version_1(report_directory):
    stored = json.loads((DATA / "report.json").read_bytes())
    current = json.loads((report_directory / "report.json").read_bytes())
    assert list_key_paths(stored) - list_key_paths(current) == set()


class SimulatedKill(BaseException):
    """Ends a job without its cleanup, so that its checkpoint stays."""


def resume_job(job, name, home, output_path, **settings):
    """Run `job` from the stored checkpoint `name`, and return each (stage, completed step count) that it reports."""

    def kill_after_first_checkpoint(status):
        if list(home.glob("checkpoints/*")):
            raise SimulatedKill

    # A checkpoint's file name depends on the job's paths, so a first run has to create it.
    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(SimulatedKill):
        adapters.save_checkpoint_at_every_step(monkeypatch)
        job(SCENE, output_path, cameras=CAMERAS, progress=kill_after_first_checkpoint, **settings)
    (checkpoint_path,) = home.glob("checkpoints/*")
    checkpoint_path.write_bytes(gzip.decompress((DATA / "checkpoints" / f"{name}.checkpoint.gz").read_bytes()))
    statuses = []
    job(SCENE, output_path, cameras=CAMERAS, progress=statuses.append, **settings)
    return statuses


def list_reported_steps(statuses):
    """Return the step counts of the first stage that starts beyond step 1, or an empty list if no stage does."""
    for stage in dict.fromkeys(status.stage for status in statuses):
        steps = sorted({status.done for status in statuses if status.stage == stage} - {0})
        if steps and steps[0] > 1:
            return steps
    return []


@pytest.mark.parametrize("method", ["baked", "adlift"])
def test_protection_resumes_from_a_version_1_checkpoint(method, home, tmp_path):
    output_path = tmp_path / "resumed.ply"
    statuses = resume_job(splatward.protect, method, home, output_path, method=method, **PROTECT_SETTINGS)
    assert list_reported_steps(statuses) == [7, 8]
    assert compute_relative_error(output_path, DATA / "checkpoints" / f"{method}.ply") < RESUME_TOLERANCE


def test_prompt_edit_resumes_from_a_version_1_checkpoint(home, tmp_path):
    output_path = tmp_path / "resumed.ply"
    adapters.save_tiny_editor(tmp_path / "editor")
    statuses = resume_job(splatward.edit, "edit", home, output_path, editor=tmp_path / "editor", **EDIT_SETTINGS)
    assert list_reported_steps(statuses)[:2] == [4, 5]
    assert compute_relative_error(output_path, DATA / "checkpoints" / "edit.ply") < RESUME_TOLERANCE


@dataclass(frozen=True)
class RunningServer:
    server_home: Path
    client_home: Path
    port: str
    startup_output: str


def run_command(home, *arguments):
    environment = os.environ | {"SPLATWARD_HOME": str(home)}
    process = subprocess.run([*COMMAND, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def copy_home(name, parent_directory, port):
    """Copy a stored home directory, with `port` in place of the stored one, which may be in use here."""
    directory = shutil.copytree(DATA / name, parent_directory / name)
    for path in [*directory.glob("terms.json"), *directory.glob("remotes/*.json")]:
        path.write_text(path.read_text().replace(STORED_PORT, port))
    for path in directory.rglob("*"):
        os.utime(path)  # the server deletes files that are older than --keep-days
    return directory


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Start a server with no flags on the stored home directory."""
    directory, port = tmp_path_factory.mktemp("homes"), find_free_port()
    server_home = copy_home("server_home", directory, port)
    client_home = copy_home("client_home", directory, port)
    environment = os.environ | {"SPLATWARD_HOME": str(server_home)}
    with subprocess.Popen([*COMMAND, "serve"], env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            startup_output = ""
            for line in process.stdout:
                if line.startswith("SW1"):  # the pairing code is printed once the server listens
                    break
                startup_output += line
            yield RunningServer(server_home, client_home, port, startup_output)
        finally:
            process.terminate()


def get_job_directory(label):
    record_paths = DATA.glob("server_home/jobs/*/job.json")
    return next(path.parent for path in record_paths if json.loads(path.read_bytes())["label"] == label)


@pytest.fixture
def collect_job(server, monkeypatch, tmp_path):
    """Return a function that collects a stored job by its label, as the client of the stored pairing."""
    monkeypatch.setenv("SPLATWARD_HOME", str(server.client_home))
    return lambda label: splatward.collect(get_job_directory(label).name, tmp_path / "result.ply", server="studio")


def test_version_1_terms_set_the_quota_the_retention_and_the_port(server):
    assert "12.5 GB" in server.startup_output
    assert "30 days" in server.startup_output
    assert f"127.0.0.1:{server.port}" in server.startup_output


def test_version_1_client_is_listed(server):
    assert "artist-laptop" in run_command(server.server_home, "clients")


def test_version_1_pairing_is_listed(server):
    assert run_command(server.client_home, "pair").split() == ["studio", f"tcp://127.0.0.1:{server.port}"]


def test_version_2_jobs_are_listed_newest_first(server):
    rows = [line.split() for line in run_command(server.client_home, "jobs", "--server", "studio").splitlines()]
    jobs = [("recolour", "queued"), ("protect", "interrupted"), ("protect", "finished")]
    assert [(row[0], *row[-2:]) for row in rows] == [(get_job_directory(job[1]).name, *job) for job in jobs]


def test_finished_version_2_job_is_collected_with_its_summary(collect_job):
    result = collect_job("finished")
    directory = get_job_directory("finished")
    stored_summary = json.loads((directory / "job.json").read_bytes())["status"]["summary"]
    assert result.files[0].read_bytes() == (directory / "results" / "result.ply").read_bytes()
    assert result.summary["held_out"] == stored_summary["held_out"]
    assert result.summary["report"] == stored_summary["report"]


def test_interrupted_version_2_job_resumes_from_its_checkpoint(collect_job):
    result = collect_job("interrupted")
    assert "from its checkpoint" in " ".join(result.notices)
    assert compute_relative_error(result.files[0], DATA / "checkpoints" / "baked.ply") < RESUME_TOLERANCE


def test_queued_version_2_job_runs_with_its_stored_settings(collect_job):
    """The stored settings are colour=(0, 1, 0) and a box that holds the Gaussians with x > 0."""
    colours = read_columns(collect_job("queued").files[0], COLOUR_COLUMNS)
    inside_box = read_columns(SCENE, ["x"])[:, 0] > 0
    assert np.array_equal(colours[~inside_box], read_columns(SCENE, COLOUR_COLUMNS)[~inside_box])
    assert colours[inside_box].mean(axis=0).argmax() == 1
    assert colours[inside_box, 0] == pytest.approx(colours[inside_box, 2], abs=1e-4)
