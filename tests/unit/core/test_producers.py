"""The variants of each format that trainers, viewers and converters write."""

import gzip
import json
import shutil
import struct
import zipfile
from functools import partial

import numpy as np
import pytest

import splatward
from helpers.producers import (
    STREAMED_POSITIONS,
    make_indexed_glb,
    make_lod_spz,
    make_sog_files,
    make_spz,
    make_spz_glb,
    make_spz_version_1,
    make_spz_version_4,
    make_stock_blender_ply,
    make_zip,
    write_sog_chunk,
    write_streamed_sog,
)
from helpers.scenes import create_ball_columns, get_positions, select_columns, write_ply
from helpers.splat_assertions import collect_notices
from splatward.batching.discovery import plan_batch
from splatward.cli import main
from splatward_core import WRITABLE_FORMATS, FileFormatError, create_automatic_rig, read_splats
from splatward_core.formats import list_input_files
from splatward_core.formats.spz import decode_as_stored
from splatward_core.scene.activated_splats import ActivatedSplats

TILTED_COMMENT = "Vertical axis: 0.48 0.6 0.64"
TILTED_UP = np.array([0.48, 0.6, -0.64])


@pytest.mark.parametrize(
    ("comment_vector", "expected"),
    [
        ("0.02 0.9998 0", [0, 1, 0]),
        ("0 0 -1", [0, 0, 1]),
        ("[2e0, 0, 0]", [1, 0, 0]),
        ("0.48 0.6 0.64", TILTED_UP),
        ("0 0 0", [0, -1, 0]),
        ("1 NaN 0", [0, -1, 0]),
    ],
)
def test_brush_states_the_up_vector_with_z_negated(comment_vector, expected, tmp_path):
    splats = read_splats(write_ply(tmp_path / "a.ply", comments=[f"Vertical axis: {comment_vector}"]))
    assert splats.up == pytest.approx(expected)


def test_cameras_are_level_about_a_tilted_up_vector(tmp_path):
    rig = create_automatic_rig(read_splats(write_ply(tmp_path / "a.ply", comments=[TILTED_COMMENT])))
    rotations = np.array([camera.rotation for camera in rig.training])
    right_axes = rotations[:, :, 0]
    down_axes = rotations[:, :, 1]
    assert np.abs(right_axes @ TILTED_UP).max() < 1e-9
    assert (down_axes @ TILTED_UP).max() < 0


@pytest.mark.parametrize("format_name", WRITABLE_FORMATS)
def test_a_tilted_asset_keeps_its_heights_in_every_format(format_name, tmp_path):
    splatward.convert(write_ply(tmp_path / "a.ply", comments=[TILTED_COMMENT]), tmp_path / f"b.{format_name}")
    splats = read_splats(tmp_path / f"b.{format_name}")
    expected_heights = np.sort(get_positions(create_ball_columns()) @ TILTED_UP)
    assert np.sort(splats.positions @ splats.up) == pytest.approx(expected_heights, abs=3e-3)


@pytest.mark.parametrize("degree", [4, 5])
def test_higher_sh_bands_of_a_ply_are_dropped_from_each_channel(degree, tmp_path):
    columns = create_ball_columns(degree=degree)
    splatward.convert(write_ply(tmp_path / "a.ply", columns, comments=[f"SH degree: {degree}"]), tmp_path / "b.ply")
    stored_sh = np.stack(list(select_columns(columns, "f_rest").values()), axis=1).reshape(300, 3, -1)
    splats = read_splats(tmp_path / "b.ply")
    assert np.array_equal(splats.sh_rest, stored_sh[:, :, :15].transpose(0, 2, 1))
    assert splats.comments == ["SH degree: 3"]


def test_dropping_sh_bands_gives_a_notice(tmp_path):
    path = write_ply(tmp_path / "a.ply", create_ball_columns(degree=4))
    assert collect_notices(path) == ["The file has SH of degree 4, which is cut to 3."]


@pytest.mark.parametrize("unit", [0.01, 1, 1000])
@pytest.mark.parametrize("is_linear", [False, True])
def test_only_scales_stored_as_lengths_get_a_notice(is_linear, unit, tmp_path):
    columns = create_ball_columns(size=0.03 * unit)
    columns |= {axis: columns[axis] * np.float32(unit) for axis in "xyz"}
    if is_linear:
        columns |= {name: np.exp(column) for name, column in select_columns(columns, "scale").items()}
    path = write_ply(tmp_path / "a.ply", columns)
    for notices in (read_splats(path).list_notices(), collect_notices(path)):
        assert any("instead of their logs" in notice for notice in notices) == is_linear


def test_a_spark_lod_tree_is_read_as_its_leaves_at_full_opacity(tmp_path):
    (tmp_path / "a.spz").write_bytes(make_lod_spz())
    splats = read_splats(tmp_path / "a.spz")
    assert splats.positions.tolist() == [[1, 0, 0], [2, 0, 0]]
    assert ActivatedSplats.from_splats(splats).opacities == pytest.approx([1, 0.4], abs=1e-5)
    assert not any("above 1" in notice for notice in splats.list_notices())


def test_an_unknown_spz_flag_is_refused_by_name(tmp_path):
    (tmp_path / "a.spz").write_bytes(make_spz([[1, 2, 3]], flags=0x41))
    with pytest.raises(FileFormatError, match="unknown flag 0x40,"):
        read_splats(tmp_path / "a.spz")


@pytest.mark.parametrize(
    "make_file", [partial(make_spz, gzipped=False), make_spz_version_1, make_spz_version_4], ids=["raw", "v1", "v4"]
)
def test_each_spz_container_is_read(make_file, tmp_path):
    (tmp_path / "a.spz").write_bytes(make_file([[1, 2, -3]]))
    assert read_splats(tmp_path / "a.spz").positions.tolist() == [[1, 2, -3]]


def test_a_sog_of_version_1_is_interpolated_between_its_bounds(tmp_path):
    (tmp_path / "a.sog").write_bytes(make_zip(make_sog_files(STREAMED_POSITIONS, version=1)))
    splats = read_splats(tmp_path / "a.sog")
    assert splats.positions == pytest.approx(STREAMED_POSITIONS, abs=1e-3)
    assert splats.log_scales == pytest.approx(-4 + 2 * 128 / 255, abs=1e-5)
    assert splats.opacity_logits == pytest.approx(-1 + 2 * 252 / 255, abs=1e-5)


def test_a_glb_is_read_through_its_indices_and_sparse_accessors(tmp_path):
    (tmp_path / "a.glb").write_bytes(make_indexed_glb())
    assert read_splats(tmp_path / "a.glb").positions.tolist() == [[-6, -7, 8], [-9, -10, 11]]


@pytest.mark.parametrize(("up", "axis"), [("-y", [0, -1, 0]), ("+y", [0, 1, 0]), ("+z", [0, 0, 1])])
def test_a_written_spz_has_positive_y_up(up, axis, scene, tmp_path):
    splatward.convert(scene, tmp_path / "b.spz", up=up)
    data = gzip.decompress((tmp_path / "b.spz").read_bytes())
    fractional_bits = data[13]
    y_offsets = range(19, 19 + 9 * 300, 9)  # after the 16-byte header, a position is three 24-bit integers
    stored_y = [int.from_bytes(data[offset : offset + 3], "little", signed=True) for offset in y_offsets]
    expected_heights = get_positions(create_ball_columns()) @ axis
    assert np.divide(stored_y, 2**fractional_bits) == pytest.approx(expected_heights, abs=1e-5)


@pytest.mark.parametrize(("up", "axis"), [("-y", [0, -1, 0]), ("+y", [0, 1, 0])])
def test_an_spz_round_trip_keeps_the_assets_own_coordinates(up, axis, scene, tmp_path):
    splatward.convert(scene, tmp_path / "b.spz", up=up)
    splats = read_splats(tmp_path / "b.spz")
    assert splats.positions == pytest.approx(get_positions(create_ball_columns()), abs=1e-5)
    assert splats.up.tolist() == axis
    assert not splats.list_notices()


def test_a_written_spz_has_the_sh_signs_of_its_axes(scene, tmp_path):
    splatward.convert(scene, tmp_path / "b.spz")
    actual = decode_as_stored((tmp_path / "b.spz").read_bytes()).clouds.read_all()
    # The first band's basis functions are proportional to y, z and x.
    assert actual.sh_rest == pytest.approx(read_splats(scene).sh_rest * np.array([[-1], [-1], [1]]), abs=0.005)


def test_an_spz_that_states_a_plys_axes_is_read_as_stored(tmp_path):
    (tmp_path / "a.spz").write_bytes(make_spz([[1, 2, 3]], flags=2, tail=struct.pack("<3I", 0xADBE0003, 4, 6)))
    splats = read_splats(tmp_path / "a.spz")
    assert splats.positions.tolist() == [[1, 2, 3]]
    assert splats.up.tolist() == [0, -1, 0]


@pytest.mark.parametrize(
    "extensions",
    [
        {"KHR_spz_gaussian_splats_compression": {"bufferView": 0}},
        {"KHR_gaussian_splatting": {"extensions": {"KHR_gaussian_splatting_compression_spz": {"bufferView": 0}}}},
        {"KHR_gaussian_splatting": {"extensions": {"KHR_gaussian_splatting_compression_spz_2": {"bufferView": 0}}}},
    ],
)
def test_each_draft_of_spz_in_glb_is_read(extensions, tmp_path):
    (tmp_path / "a.glb").write_bytes(make_spz_glb(make_spz([[1, 2, 3]]), extensions))
    assert read_splats(tmp_path / "a.glb").positions.tolist() == [[-1, -2, 3]]


@pytest.mark.parametrize("name", ["scan", "scan/lod-meta.json", "scan.zip"])
def test_a_streamed_sog_is_read_as_its_finest_level(name, tmp_path):
    shutil.make_archive(tmp_path / "scan", "zip", write_streamed_sog(tmp_path / "scan"))
    assert read_splats(tmp_path / name).positions == pytest.approx(STREAMED_POSITIONS, abs=1e-3)


def test_a_streamed_sog_may_have_bundled_chunks(tmp_path):
    directory = write_streamed_sog(tmp_path / "scan", filenames=["0_0/meta.json", "1_0/meta.json", "0_1.sog"])
    with zipfile.ZipFile(directory / "0_1.sog", "w") as archive:
        for path in (directory / "0_1").iterdir():
            archive.write(path, path.name)
    assert read_splats(directory).positions == pytest.approx(STREAMED_POSITIONS, abs=1e-3)


def test_one_chunk_of_a_streamed_sog_gets_a_notice(tmp_path):
    assert "one chunk of a streamed SOG" in read_splats(write_streamed_sog(tmp_path / "scan") / "0_0").list_notices()[0]


def test_a_streamed_sogs_environment_gets_a_notice(tmp_path):
    directory = write_streamed_sog(tmp_path / "scan", environment="env/meta.json")
    assert "environment" in read_splats(directory).list_notices()[0]


def test_a_batch_treats_a_streamed_sog_as_one_asset(tmp_path):
    write_streamed_sog(tmp_path / "scans/street")
    assert [item.target.name for item in plan_batch(tmp_path / "scans", tmp_path / "sold", None)] == ["street.sog"]


def test_a_streamed_sogs_files_include_its_chunks(tmp_path):
    directory = write_streamed_sog(tmp_path / "scan")
    assert directory / "0_1/means_u.png" in list_input_files(directory / "lod-meta.json")


@pytest.mark.parametrize("name", ["../other/meta.json", "..\\other\\meta.json", "{}/other/meta.json", "link/meta.json"])
def test_a_chunk_outside_a_streamed_sog_is_refused(name, tmp_path):
    write_sog_chunk(tmp_path / "other", STREAMED_POSITIONS[:3])
    directory = write_streamed_sog(tmp_path / "scan", filenames=[name.format(tmp_path), "", "0_1/meta.json"])
    (directory / "link").symlink_to(tmp_path / "other")
    with pytest.raises(FileFormatError, match="outside its directory"):
        read_splats(directory)


def test_a_streamed_sog_that_lists_one_chunk_thousands_of_times_is_refused(tmp_path):
    tree = {"children": [{"lods": {"0": {"file": index, "count": 3}}} for index in range(2000)]}
    directory = write_streamed_sog(tmp_path / "scan", filenames=["0_0/meta.json"] * 2000, tree=tree)
    with pytest.raises(FileFormatError, match=r"claims [\d,]+ Gaussians in"):
        read_splats(directory)


@pytest.mark.parametrize("form", ["binary_little_endian", "ascii"])
def test_blenders_stock_export_gives_the_assets_own_columns(form, scene, tmp_path):
    vertices = get_positions(create_ball_columns())[:, [0, 2, 1]] * (1, 1, -1)
    (tmp_path / "a.ply").write_bytes(make_stock_blender_ply(create_ball_columns(), vertices, form))
    splatward.convert(tmp_path / "a.ply", tmp_path / "b.ply")
    assert (tmp_path / "b.ply").read_bytes() == scene.read_bytes()


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.lcc", b'{"version": "5.0"}', "LCC"),
        ("a.LCC2", b"{}", "LCC"),
        ("a.usdz", b"PK\x03\x04" + bytes(40), "USDZ"),
        ("a.gltf", json.dumps({"asset": {"version": "2.0"}}).encode(), "glTF"),
    ],
)
def test_an_unsupported_format_is_named(name, data, expected, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(FileFormatError, match=f"{expected}.* does not read"):
        read_splats(tmp_path / name)


def test_the_directory_of_an_lcc_scene_is_named(tmp_path):
    (tmp_path / "meta.lcc").write_text("{}")
    with pytest.raises(FileFormatError, match="LCC"):
        read_splats(tmp_path)


def test_info_prints_a_tilted_up_vector(tmp_path, capsys):
    assert main(["info", str(write_ply(tmp_path / "a.ply", comments=[TILTED_COMMENT]))]) == 0
    assert "Up: (0.48, 0.6, -0.64)" in capsys.readouterr().out
