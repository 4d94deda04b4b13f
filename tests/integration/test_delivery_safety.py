"""Markers, the records of delivered files, and what `protect` and `deliver` may replace."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import splatward
from helpers.fake_protection import write_protected
from helpers.scenes import create_ball_columns, select_columns, write_ply
from helpers.servers import run_command, run_server
from splatward.batching.executors import protect_asset
from splatward.cli import main
from splatward.evaluation.grades import combine_grades
from splatward.execution import outputs
from splatward_core import SplatwardError, get_home_directory, read_splats, write_splats

pytestmark = pytest.mark.usefixtures("isolated_home")

INEFFECTIVE_SETTINGS = {"resolution": 32, "steps": 1, "budget": 1}


@pytest.fixture
def protected_path(scene, tmp_path):
    return write_protected(scene, tmp_path / "protected.ply", grade="moderate")


def read_marker(path):
    info = splatward.info(path)
    return info["protection"], info["grade"]


@pytest.mark.parametrize(
    ("encoder_grades", "sam_grade", "expected"),
    [
        (["moderate", "strong"], "unprotected", "moderate"),
        (["unprotected", "strong"], "unprotected", "weak"),
        (["unprotected"], "strong", "strong"),
        (["unprotected"], "unprotected", "unprotected"),
    ],
)
def test_grade_covers_each_encoder_and_sam(encoder_grades, sam_grade, expected):
    assert combine_grades(encoder_grades, sam_grade) == expected


def test_version_1_marker_is_protected_with_an_unknown_grade(tmp_path, capsys):
    columns = create_ball_columns()
    rows = zip(*(columns[name] for name in ("f_dc_0", "f_dc_1", "f_dc_2", "opacity")), strict=True)
    digest = hashlib.sha256(b"".join(value.tobytes() for row in rows for value in row)).hexdigest()[:16]
    path = write_ply(tmp_path / "a.ply", columns, comments=[f"splatward protection 1 final {digest}"])
    assert main(["info", str(path)]) == 0
    assert "Protection: protected (grade: unknown)" in capsys.readouterr().out


@pytest.mark.parametrize("extension", ["ply", "compressed.ply", "sog", "spz", "splat"])
def test_delivery_keeps_its_grade_through_a_conversion(extension, protected_path, tmp_path):
    result = splatward.deliver(protected_path, tmp_path / f"sold.{extension}")
    splatward.convert(shutil.copy(result.files[0], tmp_path / f"copy.{extension}"), tmp_path / "back.ply")
    assert read_marker(tmp_path / "back.ply") == ("protected", "moderate")
    assert "Grade: moderate." in result.summary["report"]


def test_failed_protection_is_delivered_only_with_anyway(scene, tmp_path):
    failed = write_protected(scene, tmp_path / "b.ply", grade="unprotected")
    with pytest.raises(SplatwardError, match="measured as unprotected"):
        splatward.deliver(failed, tmp_path / "c.sog")
    splatward.deliver(failed, tmp_path / "c.sog", anyway=True)
    assert read_marker(tmp_path / "c.sog") == ("failed", "unprotected")


def test_changed_asset_is_still_marked_after_delivery(protected_path, tmp_path):
    write_splats(read_splats(protected_path).take(slice(200)), tmp_path / "b.ply")
    splatward.deliver(tmp_path / "b.ply", tmp_path / "c.ply", anyway=True)
    assert read_marker(tmp_path / "c.ply") == ("changed", None)


@pytest.mark.parametrize("write", [splatward.deliver, splatward.convert])
@pytest.mark.parametrize("extension", ["spz", "splat"])
def test_file_without_a_marker_is_not_protected_twice(extension, write, protected_path, tmp_path):
    write(protected_path, tmp_path / f"sold.{extension}")
    with pytest.raises(SplatwardError, match=f"sold.{extension} is already protected"):
        splatward.protect(tmp_path / f"sold.{extension}", tmp_path / "twice.ply", **INEFFECTIVE_SETTINGS)


@pytest.mark.network
def test_original_that_equals_its_failed_protection_stays_unprotected(scene, tmp_path):
    splatward.convert(scene, tmp_path / "first.spz")
    original = tmp_path / "a.spz"
    splatward.convert(tmp_path / "first.spz", original)
    splatward.protect(original, tmp_path / "b.spz", **INEFFECTIVE_SETTINGS | {"seed": 0})
    assert (tmp_path / "b.spz").read_bytes() == original.read_bytes()
    assert read_marker(original) == ("unprotected", None)


def test_record_is_private_and_versioned(protected_path, tmp_path):
    (delivery_path,) = splatward.deliver(protected_path, tmp_path / "sold.spz").files
    digest = hashlib.sha256(delivery_path.read_bytes()).hexdigest()
    record_path = get_home_directory() / "deliveries" / f"{digest}.json"
    assert record_path.stat().st_mode & 0o777 == 0o600
    assert json.loads(record_path.read_text())["version"] == 1


@pytest.mark.parametrize("content", ["{", '{"version": 2}'])
def test_damaged_or_newer_record_still_recognizes_its_file(content, protected_path, tmp_path):
    splatward.deliver(protected_path, tmp_path / "sold.spz")
    next(get_home_directory().glob("deliveries/*")).write_text(content)
    assert read_marker(tmp_path / "sold.spz") == ("changed", None)


def test_concurrent_writers_lose_no_record(scene, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda index: write_protected(scene, tmp_path / f"{index}.splat"), range(16)))
    assert {read_marker(path) for path in paths} == {("protected", "strong")}


def test_delivery_needs_no_writable_home(protected_path, scene, tmp_path, monkeypatch):
    monkeypatch.setenv("SPLATWARD_HOME", str(scene / "not a directory"))
    assert len(read_splats(splatward.deliver(protected_path, tmp_path / "sold.spz").files[0])) == 300


def test_remote_delivery_is_recorded_on_the_client_alone(protected_path, tmp_path):
    with run_server(home=tmp_path / "server_home") as server:
        assert run_command("pair", server.pairing_code).returncode == 0
        splatward.deliver(protected_path, tmp_path / "sold.spz", server="remote")
        with pytest.raises(SplatwardError, match=r"sold\.spz is already protected"):
            splatward.protect(tmp_path / "sold.spz", tmp_path / "twice.ply", server="remote", **INEFFECTIVE_SETTINGS)
    assert not (tmp_path / "server_home" / "deliveries").exists()


@pytest.mark.parametrize("extension", ["ply", "compressed.ply", "sog", "spz", "splat", "glb"])
@pytest.mark.parametrize("job", [splatward.protect, splatward.deliver])
def test_unprotected_scan_at_the_output_is_refused_before_the_job_starts(
    job, extension, scene, protected_path, tmp_path
):
    output = tmp_path / f"scan.{extension}"
    splatward.convert(scene, output)
    expected_contents = output.read_bytes()
    statuses = []
    with pytest.raises(SplatwardError, match="would be lost"):
        job(protected_path, output, progress=statuses.append)
    assert output.read_bytes() == expected_contents
    assert not statuses


def test_point_cloud_at_the_output_is_refused(protected_path, tmp_path):
    with pytest.raises(SplatwardError, match="would be lost"):
        splatward.deliver(
            protected_path, write_ply(tmp_path / "cloud.ply", select_columns(create_ball_columns(), "x", "y", "z"))
        )


def test_scan_that_arrives_during_the_job_is_not_replaced(scene, protected_path, tmp_path):
    output = tmp_path / "sold.ply"
    with pytest.raises(SplatwardError, match="would be lost"):
        splatward.deliver(protected_path, output, progress=lambda status: shutil.copy(scene, output))
    assert output.read_bytes() == scene.read_bytes()


@pytest.mark.parametrize("extension", ["ply", "sog", "spz"])
@pytest.mark.parametrize("is_first_protected", [True, False])
def test_earlier_delivery_is_replaced(is_first_protected, extension, scene, protected_path, tmp_path):
    output = tmp_path / f"sold.{extension}"
    splatward.deliver(protected_path if is_first_protected else scene, output, anyway=True)
    splatward.deliver(write_protected(scene, tmp_path / "second.ply", grade="weak"), output)
    assert read_marker(output) == ("protected", "weak")


def test_original_that_equals_an_unprotected_delivery_is_not_replaced(scene, protected_path, tmp_path):
    splatward.deliver(scene, tmp_path / "sold.spz", anyway=True)
    with pytest.raises(SplatwardError, match="would be lost"):
        splatward.deliver(protected_path, shutil.copy(tmp_path / "sold.spz", tmp_path / "original.spz"))


@pytest.mark.network
@pytest.mark.parametrize("job", ["protect", "batch"])
def test_kill_before_the_move_would_leave_no_data_in_the_output_directory(job, scene, tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    input_directory = tmp_path / "scans"
    input_directory.mkdir()
    shutil.copy(scene, input_directory)
    snapshots = []
    move_file = outputs.move_file

    def record_and_move(source, target):
        snapshots.append([path.name for path in output_directory.rglob("*") if path.is_file() and path.stat().st_size])
        move_file(source, target)

    monkeypatch.setattr(outputs, "move_file", record_and_move)
    monkeypatch.setattr("splatward.batching.runner.open_local_workers", lambda: nullcontext([protect_asset]))
    if job == "batch":
        splatward.batch(input_directory, output_directory, **INEFFECTIVE_SETTINGS)
    else:
        splatward.protect(scene, output_directory / "b.ply", **INEFFECTIVE_SETTINGS)
    assert snapshots == [[]]


def test_delivery_keeps_a_tilted_up_vector(tmp_path):
    source = write_ply(tmp_path / "a.ply", comments=["Vertical axis: 0.6 -0.8 0"])
    splatward.deliver(write_protected(source, tmp_path / "b.ply"), tmp_path / "c.ply")
    assert splatward.info(tmp_path / "c.ply")["up"] == pytest.approx([0.6, -0.8, 0])
