"""Damaged files and messages, and small files that claim a huge size."""

import gzip
import io
import json
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import Image

from helpers.fuzz_targets import create_camera_targets, create_scene_targets
from helpers.mutations import ONE_REPLACEMENT_PER_TYPE, iterate_json_mutations
from helpers.producers import make_splat_glb, make_spz_header, make_zip, read_zip
from helpers.scenes import ROOT, create_ball_columns, encode_ply, get_dataset_path, write_ply
from splatward_core import FileFormatError, SplatwardError, read_splats, write_splats

HUGE_SIZE = 100_000_000
MANY_INSTANCES = {"scenes": [{"nodes": list(range(5000))}], "nodes": [{"mesh": 0}] * 5000}
# Their JSON repeats that of other targets, so only the fuzzer's --sweep covers it.
REDUNDANT_JSON_TARGETS = ("map.sog", "version_3.sog", "streamed.sog", "0_0/meta.json", "first_draft.glb")


@pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer's memory limit needs Linux")
def test_fuzzer_finds_no_crash_or_hang():
    command = [sys.executable, "-m", "helpers.fuzzing", "3000", "1"]
    process = subprocess.run(command, cwd=ROOT / "tests", stdout=subprocess.PIPE, check=True)
    summary = json.loads(process.stdout)["random"]
    assert summary["failures"] == {}
    assert summary["read"] > 300
    assert summary["refused"] > 300


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("create_targets", [create_scene_targets, create_camera_targets])
def test_json_value_of_any_type_is_read_or_refused(create_targets, tmp_path):
    refused_count = 0
    for target in create_targets(tmp_path):
        if target.name.endswith(REDUNDANT_JSON_TARGETS):
            continue
        for _, data in iterate_json_mutations(target.name, target.data, ONE_REPLACEMENT_PER_TYPE):
            try:
                target.read(data)
            except SplatwardError:
                refused_count += 1
    assert refused_count > 300


@pytest.fixture(
    params=[
        *(f"b.{format_name}" for format_name in ("compressed.ply", "sog", "spz", "splat")),
        *(pytest.param(f"yashica{suffix}", marks=pytest.mark.dataset) for suffix in (".ksplat", ".glb", "_v4.spz")),
    ]
)
def packed_path(request, scene, tmp_path):
    """A valid file of each packed format."""
    if request.param.startswith("yashica"):
        return get_dataset_path(f"formats/{request.param}")
    write_splats(read_splats(scene), tmp_path / request.param)
    return tmp_path / request.param


def test_truncated_packed_file_is_refused(packed_path, tmp_path):
    data = packed_path.read_bytes()
    path = tmp_path / f"damaged-{packed_path.name}"
    path.write_bytes(data[: len(data) // 2 + 1])
    with pytest.raises(FileFormatError, match=f"{path.name} is cut short"):
        read_splats(path)


def test_corrupted_packed_file_is_read_or_refused_by_name(packed_path, tmp_path):
    rng = np.random.default_rng(0)
    valid_data = packed_path.read_bytes()
    path = tmp_path / f"damaged-{packed_path.name}"
    for _ in range(120):
        data = bytearray(valid_data)
        max_offset = min(len(data), rng.choice([48, 1500, 4200, 10**9]))
        for offset in rng.integers(max_offset, size=3):
            data[offset] = rng.integers(256)
        path.write_bytes(data)
        try:
            assert len(read_splats(path).list_notices()) < 5
        except FileFormatError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian"])
def test_corrupted_ply_is_rewritten_or_refused(form, tmp_path):
    rng = np.random.default_rng(0)
    valid_data = encode_ply(create_ball_columns(4, degree=0), form=form)
    refused_count = 0
    for _ in range(400):
        data = bytearray(valid_data)
        for offset in rng.integers(0, len(data), 2):
            data[offset : offset + rng.integers(3)] = rng.choice([b"", b" ", b"\n", b"9", b"-", b"\xff", b"x"])
        (tmp_path / "a.ply").write_bytes(data)
        try:
            write_splats(read_splats(tmp_path / "a.ply"), tmp_path / "b.ply")
        except FileFormatError:
            refused_count += 1
    assert 100 < refused_count < 400


def make_sog(directory, quats_image, compression=zipfile.ZIP_DEFLATED, count=300):
    """Return a SOG of 300 Gaussians that declares `count`, and has `quats_image` in place of quats.webp."""
    write_splats(read_splats(write_ply(directory / "a.ply")), directory / "a.sog")
    members = read_zip((directory / "a.sog").read_bytes())
    members["meta.json"] = json.dumps(json.loads(members["meta.json"]) | {"count": count})
    members["quats.webp"] = quats_image
    return make_zip(members, compression)


def understate_member_size(archive):
    return archive.replace(struct.pack("<I", HUGE_SIZE), struct.pack("<I", 999))


def make_blank_png(side):
    stream = io.BytesIO()
    Image.new("1", (side, side)).save(stream, "PNG")
    return stream.getvalue()


def make_ply_with_face(list_length):
    face_element = b"element face 1\nproperty list uint double corners\nend_header\n"
    data = encode_ply(create_ball_columns(6)).replace(b"end_header\n", face_element)
    return data + struct.pack("<I", list_length) + bytes(8)


# Each function takes a scratch directory, and returns a small file that claims or decompresses to a huge size.
OVERSIZED_FILES = {
    "row_count.ply": lambda _: encode_ply(create_ball_columns(6)).replace(b"vertex 6", b"vertex %d" % (HUGE_SIZE - 1)),
    "list_length.ply": lambda _: make_ply_with_face(2**31),
    "zeros.spz": lambda _: gzip.compress(make_spz_header(5_000_000, 3) + bytes(HUGE_SIZE)),
    "member.sog": lambda directory: make_sog(directory, bytes(HUGE_SIZE)),
    "understated.sog": lambda directory: understate_member_size(make_sog(directory, bytes(HUGE_SIZE))),
    "bzip2.sog": lambda directory: understate_member_size(make_sog(directory, bytes(HUGE_SIZE), zipfile.ZIP_BZIP2)),
    "image.sog": lambda directory: make_sog(directory, make_blank_png(9000)),
    "padding.sog": lambda directory: make_sog(directory, make_blank_png(7000) + bytes(16 * 10**6), count=16 * 10**6),
    "instances.glb": lambda _: make_splat_glb(**MANY_INSTANCES),
    "meshes.glb": lambda _: make_splat_glb(**MANY_INSTANCES, meshes=[{"primitives": [{}] * 5000}]),
}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_oversized_file_is_refused_before_its_size_is_allocated(name, tmp_path):
    data = OVERSIZED_FILES[name](tmp_path)
    assert len(data) < 200_000
    (tmp_path / name).write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(FileFormatError, match=r"damaged|cut short"):
            read_splats(tmp_path / name)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < HUGE_SIZE / 2
