"""A batch's output directory is for sale: it holds one protection of each asset, and nothing private."""

import csv
import gzip
import hashlib
import json
import os
import shutil
import struct
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest

import splatward
from helpers.fake_protection import FakeWorker, write_protected
from helpers.scenes import create_ball_columns, write_ply
from splatward.batching.manifest import compute_source_keys
from splatward.batching.migration import MIN_TIMES_NOISE
from splatward_core import (
    Cancelled,
    ProtectSettings,
    SplatwardError,
    get_home_directory,
    read_splats,
    write_splats,
)
from splatward_core.scene.protection_marker import mark_protected

PRIVATE_COMMENT = "source clients/confidential/raw.ply"
COLOR_TOLERANCE = 0.02  # between two formats of one protection; two fake protections differ by nearly 0.2
MANIFEST_NAME = ".splatward-batch.jsonl"
VERSION_1_SPZ = Path(__file__).parents[1] / "data/spz/minus_y_up.spz"


@pytest.fixture(autouse=True)
def worker(monkeypatch, isolated_home):
    worker = FakeWorker()
    monkeypatch.setattr("splatward.batching.runner.open_local_workers", lambda: nullcontext([worker]))
    return worker


@pytest.fixture
def source(tmp_path):
    """The only asset of a source directory. It has a private column and a private comment."""
    (tmp_path / "scans").mkdir()
    columns = create_ball_columns()
    for index in range(3):
        columns[f"f_dc_{index}"] = columns[f"f_dc_{index}"].clip(-1, 1)
    columns["diffuse_red"] = np.arange(300).astype("u1")
    return write_ply(tmp_path / "scans" / "a.ply", columns, comments=[PRIVATE_COMMENT])


@pytest.fixture
def output_directory(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def quarantine_directory(tmp_path):
    return tmp_path / "out-kept"


@pytest.fixture
def run_batch(source, output_directory):
    """A function that runs a batch, and returns the first row of its report."""

    def run(**options):
        splatward.batch(source.parent, output_directory, **options)
        return read_report(output_directory)[0]

    return run


def read_report(output_directory):
    with (output_directory / "batch.csv").open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def list_outputs(directory):
    names = {path.relative_to(directory).as_posix() for path in directory.rglob("*")}
    return names - {"batch.csv", MANIFEST_NAME}


def compute_color_difference(first_path, second_path):
    """Return the largest color difference between Gaussians at the same position."""
    first = read_splats(first_path)
    second = read_splats(second_path)
    nearest_indices = np.linalg.norm(first.positions[:, None] - second.positions, axis=2).argmin(axis=1)
    return np.abs(first.base_colors - second.base_colors[nearest_indices]).max()


def read_spz_positions(path):
    """Decode an SPZ's positions as its specification says, ignoring extensions as other viewers do."""
    data = gzip.decompress(path.read_bytes())
    count, fractional_bits = struct.unpack_from("<8xIxB", data)
    integers = [
        int.from_bytes(data[start : start + 3], "little", signed=True) for start in range(16, 16 + 9 * count, 3)
    ]
    return np.reshape(integers, (count, 3)) / 2**fractional_bits


def append_manifest_line(output_directory, record):
    with (output_directory / MANIFEST_NAME).open("a") as stream:
        stream.write("\n" + json.dumps(record))


def add_version_1_entry(source, output, metrics=None, **settings):
    record = {
        "version": 1,
        "target": output.name,
        "result": hashlib.sha256(output.read_bytes()).hexdigest(),
        "order": compute_source_keys(ProtectSettings(**settings), {"scene": source}).cache_key,
        "figures": metrics or {"flip": 0.5},
    }
    append_manifest_line(output.parent, record)


def write_version_1_output(source, output, metrics=None, **settings):
    write_protected(source, output, grade=None)
    shutil.rmtree(get_home_directory(), ignore_errors=True)  # version 1 kept no delivery records
    add_version_1_entry(source, output, metrics, **settings)
    return output


# Private data and unknown files


@pytest.mark.parametrize("draft", [False, True])
@pytest.mark.parametrize("output_format", ["ply", "compressed.ply", "sog", "glb"])
def test_output_has_no_private_column_or_comment(output_format, draft, run_batch, output_directory):
    row = run_batch(format=output_format, draft=draft)
    info = splatward.info(output_directory / f"a.{output_format}")
    assert "diffuse_red" not in info["columns"]
    assert PRIVATE_COMMENT not in info["comments"]
    assert info["protection"] == row["protection"] == ("draft" if draft else "protected")
    assert info["grade"] == row["grade"] == "strong"


def test_unknown_file_at_the_target_is_quarantined(source, output_directory, quarantine_directory):
    for content in (source.read_bytes(), b"a second file"):
        (output_directory / "a.ply").write_bytes(content)
        assert "out-kept/a" in splatward.batch(source.parent, output_directory).notices[0]
    assert list_outputs(output_directory) == {"a.ply"}
    assert (quarantine_directory / "a.ply").read_bytes() == source.read_bytes()
    assert (quarantine_directory / "a-1.ply").read_bytes() == b"a second file"


def test_file_that_cannot_be_quarantined_is_not_replaced(run_batch, output_directory, quarantine_directory):
    quarantine_directory.touch()
    (output_directory / "a.ply").write_bytes(b"the user's file")
    assert run_batch()["status"] == "failed"
    assert (output_directory / "a.ply").read_bytes() == b"the user's file"


def test_quarantined_file_among_the_sources_is_not_an_asset(source):
    output_directory = source.parent / "out"
    splatward.batch(source.parent, output_directory)
    shutil.copy(source, output_directory)
    splatward.batch(source.parent, output_directory)
    assert splatward.batch(source.parent, output_directory).summary["report"] == ["Of 1 assets: 1 already done."]


def test_original_that_replaced_an_output_in_another_format_is_reported(run_batch, source, output_directory):
    run_batch(format="ply")
    shutil.copy(source, output_directory / "a.ply")
    notices = splatward.batch(source.parent, output_directory, format="spz").notices
    assert "a.ply is in the output directory, and is not protected" in notices[0]


def test_partial_file_of_a_killed_batch_is_deleted(run_batch, output_directory):
    (output_directory / ".splatward-0123456789ab.partial").write_bytes(b"ply")
    run_batch()
    assert list_outputs(output_directory) == {"a.ply"}


def test_original_that_a_source_links_to_is_not_moved(run_batch, source, output_directory):
    content = source.read_bytes()
    source.symlink_to(source.rename(output_directory / "a.ply"))
    assert run_batch()["status"] == "failed"
    assert source.read_bytes() == content


def test_output_directory_that_contains_the_home_directory_is_refused(run_batch, output_directory, monkeypatch):
    monkeypatch.setenv("SPLATWARD_HOME", str(output_directory / "home"))
    with pytest.raises(SplatwardError, match="keeps private files"):
        run_batch()


def test_report_does_not_reveal_the_home_directory(run_batch, monkeypatch, tmp_path):
    def fail_with_staging_path(self, task, on_progress):
        raise SplatwardError(f"{task.output_path} can't be written.")

    monkeypatch.setattr(FakeWorker, "__call__", fail_with_staging_path)
    message = run_batch()["message"]
    assert "protected.ply can't be written" in message
    assert str(tmp_path) not in message


@pytest.mark.parametrize(
    ("name", "format_name"), [("a.usdz", "USDZ"), ("a.gltf", "glTF"), ("site/meta.lcc", "LCC"), ("a.LCC2", "LCC")]
)
def test_unsupported_format_fails_by_name(name, format_name, source, output_directory, worker):
    (source.parent / name).parent.mkdir(exist_ok=True)
    (source.parent / name).write_bytes(b"{}")
    splatward.batch(source.parent, output_directory, format="spz")
    (row,) = (row for row in read_report(output_directory) if row["status"] == "failed")
    assert row["file"] == name
    assert format_name in row["message"]
    assert list_outputs(output_directory) == {"a.spz"}
    assert worker.call_count == 1


def test_manifest_line_with_invalid_metrics_is_ignored(run_batch, source, output_directory):
    write_version_1_output(source, output_directory / "a.ply", {"flip": "not a number"})
    assert run_batch()["status"] == "protected"


def test_manifest_of_a_later_release_is_refused(run_batch, output_directory):
    append_manifest_line(output_directory, {"version": 99})
    with pytest.raises(SplatwardError, match="later release"):
        run_batch()


# One protection for each asset


def test_second_format_gets_the_same_protection(run_batch, output_directory, worker):
    run_batch()
    run_batch(format="compressed.ply")
    assert worker.call_count == 1
    assert compute_color_difference(output_directory / "a.ply", output_directory / "a.compressed.ply") < COLOR_TOLERANCE


def test_second_output_directory_gets_the_same_protection(run_batch, source, output_directory, tmp_path):
    run_batch()
    splatward.batch(source.parent, tmp_path / "second")
    assert (tmp_path / "second/a.ply").read_bytes() == (output_directory / "a.ply").read_bytes()


def test_ply_after_a_lossy_format_is_lossless(run_batch, source, output_directory):
    run_batch(format="splat")
    run_batch(format="ply")
    assert np.array_equal(read_splats(output_directory / "a.ply").sh_rest, read_splats(source).sh_rest)
    assert compute_color_difference(output_directory / "a.ply", output_directory / "a.splat") < COLOR_TOLERANCE


def test_output_is_converted_if_the_store_is_missing(run_batch, output_directory, worker):
    run_batch(format="splat")
    shutil.rmtree(get_home_directory())
    assert "does not keep view-dependent colour" in run_batch(format="ply")["message"]
    assert worker.call_count == 1
    assert splatward.info(output_directory / "a.ply")["grade"] == "strong"


def test_output_is_converted_if_the_stored_protection_is_damaged(run_batch, output_directory):
    run_batch()
    (stored_path,) = get_home_directory().glob("protections/*")
    stored_path.write_bytes(stored_path.read_bytes()[:100])
    run_batch(format="spz")
    assert compute_color_difference(output_directory / "a.ply", output_directory / "a.spz") < COLOR_TOLERANCE


def test_deleted_output_is_restored_with_its_protection(run_batch, output_directory):
    run_batch()
    expected = (output_directory / "a.ply").read_bytes()
    (output_directory / "a.ply").unlink()
    run_batch()
    assert (output_directory / "a.ply").read_bytes() == expected


def test_store_deletes_old_partial_files_but_no_protection(run_batch):
    run_batch()
    (stored_path,) = get_home_directory().glob("protections/*")
    partial_path = stored_path.with_name(".splatward-0123456789ab.partial")
    partial_path.touch()
    for path in (stored_path, partial_path):
        os.utime(path, (0, 0))
    run_batch(strength="subtle")
    assert stored_path.exists()
    assert not partial_path.exists()


def test_batch_warns_but_works_without_a_writable_home(run_batch, source, output_directory, worker, monkeypatch):
    monkeypatch.setenv("SPLATWARD_HOME", str(source / "not a directory"))
    assert "could not be stored" in run_batch()["message"]
    run_batch(format="spz")
    assert worker.call_count == 1
    assert list_outputs(output_directory) == {"a.ply", "a.spz"}


@pytest.mark.parametrize("change", ["settings", "source"])
def test_new_protection_replaces_the_old_one_in_every_format(change, run_batch, source, output_directory, worker):
    run_batch(format="spz")
    if change == "source":
        write_splats(read_splats(source).take(np.arange(290)), source)
    run_batch(format="ply", strength="subtle" if change == "settings" else "balanced")
    assert worker.call_count == 2
    assert compute_color_difference(output_directory / "a.ply", output_directory / "a.spz") < COLOR_TOLERANCE


def test_renamed_source_keeps_its_protection(run_batch, source, output_directory):
    run_batch()
    source.rename(source.with_name("b.ply"))
    run_batch()
    assert (output_directory / "b.ply").read_bytes() == (output_directory / "a.ply").read_bytes()


def test_old_output_of_a_renamed_source_is_quarantined_if_the_settings_change(
    run_batch, source, output_directory, quarantine_directory
):
    run_batch()
    run_batch(format="spz")
    source.rename(source.with_name("b.ply"))
    run_batch(strength="subtle")
    assert list_outputs(output_directory) == {"b.ply"}
    assert list_outputs(quarantine_directory) == {"a.ply", "a.spz"}


def test_two_copies_of_a_source_share_each_new_protection(run_batch, source, output_directory, quarantine_directory):
    shutil.copy(source, source.with_name("b.ply"))
    run_batch()
    run_batch(strength="subtle")
    assert (output_directory / "b.ply").read_bytes() == (output_directory / "a.ply").read_bytes()
    assert not quarantine_directory.exists()


def test_output_of_a_deleted_source_stays(run_batch, source, output_directory):
    run_batch()
    source.unlink()
    write_ply(source.with_name("b.ply"), create_ball_columns(seed=1))
    run_batch(strength="subtle")
    assert list_outputs(output_directory) == {"a.ply", "b.ply"}


def test_stored_protection_is_not_applied_to_a_source_that_changes_during_the_batch(
    run_batch, source, output_directory, monkeypatch, worker
):
    @contextmanager
    def change_source_and_open_workers():
        write_ply(source, create_ball_columns(seed=1))
        yield [worker]

    run_batch()
    monkeypatch.setattr("splatward.batching.runner.open_local_workers", change_source_and_open_workers)
    assert "changed while the batch was running" in run_batch(format="spz")["message"]
    assert list_outputs(output_directory) == {"a.ply"}


def test_batch_that_is_cancelled_during_encoding_writes_no_output(source, output_directory, monkeypatch):
    def map_with_cancellation(function, items, workers, on_poll):
        def raise_cancelled(status):
            raise Cancelled

        yield function(items[0], workers[0], raise_cancelled)

    monkeypatch.setattr("splatward.batching.runner.map_on_workers", map_with_cancellation)
    splatward.batch(source.parent, output_directory)
    assert list_outputs(output_directory) == set()


# Refusals


def test_failed_protection_is_refused_without_a_second_training_run(run_batch, output_directory, worker):
    worker.grade = "unprotected"
    for _ in range(2):
        row = run_batch()
        assert row["status"] == "failed"
        assert row["grade"] == "unprotected"
        assert "--anyway" in row["message"]
    assert worker.call_count == 1
    assert list_outputs(output_directory) == set()


def test_anyway_writes_the_protection_that_was_refused(run_batch, output_directory, worker):
    worker.grade = "unprotected"
    run_batch()
    assert run_batch(anyway=True)["protection"] == "failed"
    assert splatward.info(output_directory / "a.ply")["protection"] == "failed"
    assert worker.call_count == 1


@pytest.mark.parametrize("draft", [False, True])
def test_uncovered_protection_is_written_only_with_anyway(draft, run_batch, output_directory, worker):
    worker.grade = "not covered"
    run_batch(draft=draft)
    assert not (output_directory / "a.ply").exists()
    assert "with automatic cameras" in (output_directory / "batch.csv").read_text("utf-8")
    run_batch(draft=draft, anyway=True)
    assert splatward.info(output_directory / "a.ply")["grade"] == "not covered"


def test_draft_is_written_whatever_its_grade(run_batch, output_directory, worker):
    worker.grade = "unprotected"
    run_batch(draft=True)
    assert splatward.info(output_directory / "a.ply")["protection"] == "draft"


@pytest.mark.parametrize("draft", [False, True])
def test_method_that_keeps_the_original_is_refused_before_training(draft, run_batch, output_directory, worker):
    assert "holds the original whole" in run_batch(method="adlift", draft=draft)["message"]
    assert worker.call_count == 0
    assert list_outputs(output_directory) == set()


# Output directories of manifest version 1


@pytest.mark.parametrize("output_format", ["ply", "compressed.ply"])
def test_version_1_output_is_stripped_and_keeps_its_protection(
    output_format, run_batch, source, output_directory, worker, tmp_path
):
    output = write_version_1_output(source, output_directory / f"a.{output_format}")
    backup = shutil.copy(output, tmp_path)
    row = run_batch(format=output_format)
    assert (row["status"], row["grade"], row["flip"]) == ("skipped", "unknown", "0.5")
    assert worker.call_count == 0
    assert b"diffuse_red" not in output.read_bytes()
    assert b"confidential" not in output.read_bytes()
    assert compute_color_difference(output, backup) < COLOR_TOLERANCE


def test_version_1_output_without_a_source_is_stripped(run_batch, source, output_directory):
    deleted_source = write_ply(source.with_name("deleted.ply"), create_ball_columns(seed=1), comments=[PRIVATE_COMMENT])
    output = write_version_1_output(deleted_source, output_directory / "deleted.ply")
    deleted_source.unlink()
    run_batch(strength="subtle")
    assert b"confidential" not in output.read_bytes()


@pytest.mark.parametrize("output_format", ["ply", "compressed.ply", "sog", "spz", "splat"])
def test_version_1_output_of_a_renamed_source_is_quarantined_if_the_settings_change(
    output_format, run_batch, source, output_directory, quarantine_directory
):
    write_version_1_output(source, output_directory / f"old.{output_format}")
    run_batch(strength="subtle")
    assert list_outputs(output_directory) == {"a.ply"}
    assert list_outputs(quarantine_directory) == {f"old.{output_format}"}


def test_version_1_output_of_a_color_variant_stays(run_batch, output_directory, tmp_path):
    variant = write_ply(tmp_path / "red.ply", create_ball_columns() | {"f_dc_0": np.full(300, 1.5, "f4")})
    write_version_1_output(variant, output_directory / "red.ply")
    run_batch()
    assert list_outputs(output_directory) == {"a.ply", "red.ply"}


def test_version_1_formats_get_the_protection_of_the_most_exact_one(run_batch, source, output_directory, worker):
    expected_colors = read_splats(write_version_1_output(source, output_directory / "a.ply")).base_colors
    write_version_1_output(source, output_directory / "a.spz")
    run_batch(format="spz")
    assert worker.call_count == 0
    assert np.array_equal(read_splats(output_directory / "a.ply").base_colors, expected_colors)
    assert compute_color_difference(output_directory / "a.ply", output_directory / "a.spz") < COLOR_TOLERANCE


def test_version_1_outputs_of_two_copies_get_one_protection(run_batch, source, output_directory, worker):
    shutil.copy(source, source.with_name("b.ply"))
    for name in ("a.ply", "b.ply"):
        write_version_1_output(source, output_directory / name)
    run_batch()
    assert worker.call_count == 0
    assert compute_color_difference(output_directory / "a.ply", output_directory / "b.ply") == 0


def test_version_1_spz_is_recognized_after_a_rerun(run_batch, source, output_directory):
    write_version_1_output(source, output_directory / "a.spz")
    run_batch(format="spz")
    assert splatward.info(output_directory / "a.spz")["protection"] == "protected"


def test_version_1_spz_is_converted_to_the_specified_axes_once(run_batch, source, output_directory, worker):
    output = Path(shutil.copyfile(VERSION_1_SPZ, output_directory / "a.spz"))
    add_version_1_entry(source, output)
    for _ in range(2):
        assert run_batch(format="spz")["status"] == "skipped"
        assert read_spz_positions(output) == pytest.approx(read_spz_positions(VERSION_1_SPZ) * [1, -1, -1])
    assert worker.call_count == 0
    assert np.array_equal(read_splats(output).base_colors, read_splats(VERSION_1_SPZ).base_colors)


@pytest.mark.parametrize("output_format", ["ply", "sog", "spz"])
def test_version_1_output_that_measured_like_noise_is_marked_as_failed(
    output_format, run_batch, source, output_directory
):
    output = write_version_1_output(source, output_directory / f"a.{output_format}", {"times_noise": 1.1})
    for _ in range(2):
        row = run_batch(format=output_format)
        assert (row["protection"], row["grade"]) == ("failed", "unprotected")
        assert "do not sell it" in row["message"]
        assert splatward.info(output)["protection"] == "failed"


def test_version_1_output_that_measured_like_noise_is_not_converted(run_batch, source, output_directory):
    write_version_1_output(source, output_directory / "a.ply", {"times_noise": 1.1})
    assert run_batch(format="spz")["status"] == "failed"
    assert list_outputs(output_directory) == set()


def test_version_1_output_that_renders_as_its_original_is_refused(
    run_batch, source, output_directory, quarantine_directory
):
    write_version_1_output(source, output_directory / "a.ply", {"times_noise": 0.004, "worst_pixel": 0.3})
    assert run_batch()["status"] == "failed"
    assert list_outputs(output_directory) == set()
    assert splatward.info(quarantine_directory / "a.ply")["protection"] == "failed"


@pytest.mark.parametrize(
    ("times_noise", "settings"), [(1.6, {}), (1.1, {"objective": "segmentation"}), (1.1, {"encoder": ("a/b", "c/d")})]
)
def test_version_1_output_stays_protected_unless_its_metrics_prove_a_failure(
    times_noise, settings, run_batch, source, output_directory
):
    output = write_version_1_output(source, output_directory / "a.ply", {"times_noise": times_noise}, **settings)
    assert run_batch(**settings)["protection"] == "protected"
    assert splatward.info(output)["protection"] == "protected"


def test_failure_threshold_of_version_1_metrics_equals_that_of_the_grades():
    from splatward.evaluation.grades import compute_grade
    from splatward.evaluation.metrics.latent_shift import StrengthMetrics

    assert compute_grade(StrengthMetrics(1, 1, MIN_TIMES_NOISE, True)) == "weak"
    assert compute_grade(StrengthMetrics(1, 1, MIN_TIMES_NOISE - 0.001, True)) == "unprotected"


def test_version_1_output_that_contains_its_original_is_quarantined(
    run_batch, source, output_directory, quarantine_directory
):
    original = read_splats(source)
    write_splats(mark_protected(original.concatenate(original), draft=False), output_directory / "a.ply")
    add_version_1_entry(source, output_directory / "a.ply", method="adlift")
    run_batch(method="adlift")
    assert list_outputs(output_directory) == set()
    assert len(read_splats(quarantine_directory / "a.ply")) == 600


def test_version_1_backup_directory_is_quarantined(run_batch, source, output_directory, quarantine_directory):
    write_version_1_output(source, output_directory / "a.ply")
    (output_directory / "kept").mkdir()
    shutil.copy(source, output_directory / "kept/a-1.ply")
    run_batch()
    assert list_outputs(output_directory) == {"a.ply"}
    assert (quarantine_directory / "kept/a-1.ply").read_bytes() == source.read_bytes()


def test_version_1_staging_directory_is_deleted(run_batch, output_directory):
    results_directory = output_directory / ".splatward-0123456789abcdef" / "results"
    results_directory.mkdir(parents=True)
    (results_directory / "comparison.png").touch()
    run_batch()
    assert list_outputs(output_directory) == {"a.ply"}
