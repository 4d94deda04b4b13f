"""The 3DGS PLY reader and writer."""

import errno

import numpy as np
import pytest
from plyfile import PlyData

from helpers.scenes import (
    BAD_FILES,
    create_ball_columns,
    drop_columns,
    encode_ply,
    get_dataset_path,
    select_columns,
    write_ply,
)
from splatward_core import FileFormatError, SplatwardError, read_splats, write_splats


def rewrite_ply(path, output_directory):
    """Read the PLY at `path`, write it again, and return the new file's path."""
    output_path = output_directory / "rewritten.ply"
    write_splats(read_splats(path), output_path)
    return output_path


@pytest.mark.dataset
@pytest.mark.parametrize("name", ["playbot.ply", "koala.ply", "statue_angel.ply", "formats/yashica.ply"])
def test_real_file_is_rewritten_bit_for_bit(name, tmp_path):
    path = get_dataset_path(name)
    assert rewrite_ply(path, tmp_path).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("seed", range(12))
def test_any_bits_in_any_column_order_are_rewritten_bit_for_bit(seed, tmp_path):
    rng = np.random.default_rng(seed)
    degree = seed % 4
    columns = create_ball_columns(50, degree) | {"label": rng.integers(0, 255, 50).astype("u1")}
    columns["opacity"] = np.frombuffer(rng.bytes(200), "<f4")  # these include NaNs with payloads
    columns = {name: columns[name] for name in rng.permutation(list(columns))}
    path = write_ply(tmp_path / "a.ply", columns, comments=["made by  ünïcode"], newline="\r\n" if seed % 2 else "\n")
    assert read_splats(path).sh_degree == degree
    assert rewrite_ply(path, tmp_path).read_bytes() == path.read_bytes()


def test_extra_elements_and_zero_padded_counts_are_kept(tmp_path):
    data = encode_ply(create_ball_columns()).replace(b"vertex 300", b"vertex 0000300")
    data = data.replace(b"end_header", b"element camera 2\nproperty float focal\nend_header") + bytes(range(8))
    (tmp_path / "a.ply").write_bytes(data)
    assert rewrite_ply(tmp_path / "a.ply", tmp_path).read_bytes() == data


@pytest.mark.parametrize(
    ("form", "dtype", "newline"),
    [
        ("ascii", "f4", "\n"),
        ("ascii", "f4", "\r\n"),
        ("binary_big_endian", "f4", "\n"),
        ("binary_little_endian", "f8", "\n"),
    ],
)
def test_every_encoding_gives_the_same_values(form, dtype, newline, tmp_path):
    expected = create_ball_columns()
    columns = {name: column.astype(dtype) for name, column in expected.items()}
    path = write_ply(tmp_path / "a.ply", columns, form=form, newline=newline)
    actual = PlyData.read(rewrite_ply(path, tmp_path))["vertex"]
    for name, column in expected.items():
        np.testing.assert_array_equal(actual[name], column, err_msg=name)


def test_columns_follow_the_inria_trainers_conventions(scene):
    splats = read_splats(scene)
    columns = create_ball_columns()
    assert splats.base_colors[:, 1] == pytest.approx(0.5 + 0.28209479 * columns["f_dc_1"], abs=1e-6)
    assert np.array_equal(splats.sh_rest[:, 2, 1], columns["f_rest_5"])  # green's third coefficient of three
    assert np.array_equal(splats.quats[:, 0], columns["rot_0"])


@pytest.fixture
def rgb_splats(tmp_path):
    """An asset with 8-bit red, green and blue columns, and no SH."""
    rgb = {name: np.full(300, level, "u1") for name, level in [("red", 255), ("green", 51), ("blue", 0)]}
    return read_splats(write_ply(tmp_path / "a.ply", drop_columns(create_ball_columns(), "f_") | rgb))


def test_base_color_is_read_from_rgb_columns(rgb_splats):
    assert rgb_splats.base_colors[7] == pytest.approx([1, 0.2, 0])


def test_color_offsets_of_rgb_columns_are_truncated_and_clipped(rgb_splats):
    actual = rgb_splats.with_color_offsets(np.full((300, 3), 3.9 / 255, np.float32), rgb_splats.valid_mask)
    assert actual.rows[["red", "green", "blue"]][7].tolist() == (255, 54, 3)


def test_non_finite_values_invalidate_a_row_except_for_infinite_opacity(tmp_path):
    columns = create_ball_columns()
    columns["x"][3] = np.nan
    columns["f_rest_2"][5] = np.inf
    columns["opacity"][8:10] = (np.inf, -np.inf)
    splats = read_splats(write_ply(tmp_path / "a.ply", columns))
    assert np.flatnonzero(~splats.valid_mask).tolist() == [3, 5]
    assert splats.list_notices()[0].startswith("2 of 300")


def test_opacities_that_appear_activated_get_a_notice(tmp_path):
    columns = create_ball_columns() | {"opacity": np.linspace(0, 1, 300, dtype="f4")}
    assert "logits" in read_splats(write_ply(tmp_path / "a.ply", columns)).list_notices()[0]


@pytest.mark.parametrize(("comment", "expected"), [("x", [0, -1, 0]), ("Vertical Axis: z", [0, 0, 1])])
def test_up_axis_follows_the_vertical_axis_comment(comment, expected, tmp_path):
    assert read_splats(write_ply(tmp_path / "a.ply", comments=[comment])).up.tolist() == expected


@pytest.mark.parametrize("case", BAD_FILES)
def test_invalid_file_is_refused_with_its_name_and_the_cause(case, tmp_path):
    data, cause = BAD_FILES[case]
    (tmp_path / "scan.ply").write_bytes(data)
    with pytest.raises(FileFormatError, match=f"scan.ply .*{cause}"):
        read_splats(tmp_path / "scan.ply")


def test_mesh_is_refused_as_a_mesh(tmp_path):
    face_element = b"element face 0\nproperty list uchar int vertex_indices\nend_header"
    point_cloud = encode_ply(select_columns(create_ball_columns(), "x", "y", "z"))
    (tmp_path / "a.ply").write_bytes(point_cloud.replace(b"end_header", face_element))
    with pytest.raises(FileFormatError, match="is a mesh"):
        read_splats(tmp_path / "a.ply")


def test_failed_write_leaves_only_the_old_file(scene, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = scene.read_bytes()
    splats = read_splats(scene).take(np.arange(5))
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(SplatwardError, match="No space left"):
        write_splats(splats, scene)
    assert scene.read_bytes() == expected
    assert list(scene.parent.iterdir()) == [scene]
