"""Conversion in blocks of rows: it agrees with conversion in one block, and its memory does not hold the asset."""

import gzip
import os
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pytest

from helpers.scenes import create_ball_columns, drop_columns, write_ply
from splatward_core import WRITABLE_FORMATS, FileFormatError, lazy_rows, read_blocks, read_splats, write_splats
from splatward_core.formats import convert_file, parallel_gzip
from splatward_core.formats.quantization import decode_smallest_three, encode_smallest_three

PACKED_FORMATS = [format_name for format_name in WRITABLE_FORMATS if format_name != "ply"]
SMALL_BLOCK_ROWS = 256


@pytest.mark.parametrize("at_map_coordinates", [False, True])
@pytest.mark.parametrize("format_name", PACKED_FORMATS)
def test_block_size_changes_no_value_or_notice(format_name, at_map_coordinates, monkeypatch, tmp_path):
    columns = create_ball_columns(3000, degree=1)
    columns["f_rest_4"][[0, 255, 256, 2999]] = np.nan
    columns["opacity"][300] = np.inf
    if at_map_coordinates:
        columns["x"] = columns["x"].astype(float) + 5e6
    source_path = write_ply(tmp_path / "a.ply", columns)
    write_splats(read_splats(source_path), tmp_path / f"expected.{format_name}")
    expected = read_splats(tmp_path / f"expected.{format_name}", "+z")
    write_splats(expected, tmp_path / "expected_rows.ply")
    monkeypatch.setattr(lazy_rows, "BLOCK_ROWS", SMALL_BLOCK_ROWS)
    write_notices = convert_file(source_path, tmp_path / f"actual.{format_name}")
    read_notices = convert_file(tmp_path / f"actual.{format_name}", tmp_path / "actual_rows.ply", "+z")
    assert (tmp_path / "actual_rows.ply").read_bytes() == (tmp_path / "expected_rows.ply").read_bytes()
    assert read_splats(tmp_path / f"actual.{format_name}").rows.tobytes() == expected.rows.tobytes()
    assert write_notices[0].startswith("4 of 3,000 Gaussians")
    assert read_notices == expected.list_notices()


def test_streamed_conversion_counts_invalid_rows_of_every_block(monkeypatch, tmp_path):
    convert_file(write_ply(tmp_path / "a.ply", create_ball_columns(1000)), tmp_path / "b.splat")
    rows = np.fromfile(tmp_path / "b.splat", "<f4").reshape(1000, 8)
    rows[[3, 999], 0] = np.nan
    rows.tofile(tmp_path / "b.splat")
    monkeypatch.setattr(lazy_rows, "BLOCK_ROWS", SMALL_BLOCK_ROWS)
    assert convert_file(tmp_path / "b.splat", tmp_path / "c.ply")[0].startswith("2 of 1,000 Gaussians")


def test_conversion_to_ply_does_not_hold_the_rows(monkeypatch, tmp_path):
    source_path = write_ply(tmp_path / "a.ply", create_ball_columns(100_000, degree=3))
    convert_file(source_path, tmp_path / "b.compressed.ply")
    monkeypatch.setattr(lazy_rows, "BLOCK_ROWS", 4 * SMALL_BLOCK_ROWS)
    tracemalloc.start()
    try:
        convert_file(tmp_path / "b.compressed.ply", tmp_path / "c.ply")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < source_path.stat().st_size / 2


def test_range_of_rgb_columns_is_inferred_from_all_blocks(monkeypatch, tmp_path):
    levels = np.repeat(np.float32([1, 200]), SMALL_BLOCK_ROWS)  # alone, the first block would be white
    columns = drop_columns(create_ball_columns(len(levels)), "f_dc") | dict.fromkeys(("red", "green", "blue"), levels)
    monkeypatch.setattr(lazy_rows, "BLOCK_ROWS", SMALL_BLOCK_ROWS)
    convert_file(write_ply(tmp_path / "a.ply", columns), tmp_path / "b.splat")
    assert 255 * read_splats(tmp_path / "b.splat").base_colors[:, 0] == pytest.approx(levels, abs=1e-3)


@pytest.mark.parametrize("row_slice", [slice(None), slice(5, 9), slice(None, None, 7), slice(3, 39_000, 17_000)])
def test_block_of_a_ply_has_the_rows_of_its_slice(row_slice, tmp_path):
    path = write_ply(tmp_path / "a.ply", create_ball_columns(40_000, degree=0))
    assert read_blocks(path).read(row_slice).rows.tobytes() == read_splats(path).rows[row_slice].tobytes()


def test_ply_that_is_truncated_while_its_blocks_are_read_is_refused(scene):
    blocks = read_blocks(scene)
    os.truncate(scene, scene.stat().st_size - 1)
    with pytest.raises(FileFormatError, match="changed while it was being read"):
        blocks.read_first()


def test_error_in_a_thread_reaches_the_consumer_after_the_earlier_results():
    results = lazy_rows.map_in_threads(lambda divisor: 6 // divisor, [1, 2, 0, *range(1, 50)])
    assert [next(results), next(results)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize("part_size", [1, 50_000, 300_000])
def test_parallel_gzip_is_one_member_and_as_small_as_zlib_makes_it(part_size):
    rng = np.random.default_rng(0)
    noise = [rng.binomial(255, 0.5, part_size).astype(np.uint8).tobytes() for _ in range(3)]
    repeats = [noise[0][:20_000]] * 40
    data = b"".join(parallel_gzip.compress([noise, [b""], repeats], b"comment\0"))
    expected = b"".join(noise + repeats)
    assert zlib.decompress(data, wbits=31) == expected
    assert len(data) < 1.02 * len(gzip.compress(expected, compresslevel=1)) + 64


def test_smallest_three_drops_the_first_of_the_largest_components():
    quats = np.random.default_rng(0).integers(-2, 3, (500, 4)).astype(np.float32)
    quats = quats[quats.any(axis=1)]
    quats /= np.linalg.norm(quats, axis=1, keepdims=True)
    encoded = encode_smallest_three(quats)
    assert encoded.largest_indices.tolist() == np.abs(quats).argmax(axis=1).tolist()
    assert np.abs((decode_smallest_three(*encoded) * quats).sum(axis=1)) == pytest.approx(1, abs=1e-6)


def test_starting_the_command_line_imports_no_library_that_convert_does_not_need():
    script = "import sys, splatward.cli; print(*{'zmq', 'PIL', 'filelock', 'torch'}.intersection(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout == "\n"
