"""The formats through the renderer, the jobs and the CLI, and compared with splat-transform."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import splatward
from helpers.producers import write_dataparser_transforms, write_transforms_json
from helpers.scenes import create_ball_columns, drop_columns, get_dataset_path, write_ply
from helpers.splat_assertions import assert_same_gaussians
from splatward.cli import main
from splatward.rendering import Gaussians, render
from splatward_core import (
    WRITABLE_FORMATS,
    create_automatic_rig,
    get_protection_state,
    read_splats,
    transform_splats,
    write_splats,
)

PACKED_FORMATS = [format_name for format_name in WRITABLE_FORMATS if format_name != "ply"]
SPLAT_TRANSFORM = os.environ.get("SPLAT_TRANSFORM") or shutil.which("splat-transform")

needs_splat_transform = pytest.mark.skipif(
    not SPLAT_TRANSFORM, reason="needs splat-transform on the PATH, or in SPLAT_TRANSFORM"
)


def run_splat_transform(input_path, output_path):
    subprocess.run([SPLAT_TRANSFORM, "-q", "-g", "cpu", input_path, output_path], check=True, capture_output=True)
    return output_path


def render_image(splats, camera):
    return render(Gaussians.from_splats(splats), camera)[0].clamp(0, 1)


def compute_psnr(actual_image, expected_image):
    mean_squared_error = float((actual_image - expected_image).square().mean())
    return -10 * np.log10(max(mean_squared_error, 1e-12))


@needs_splat_transform
@pytest.mark.parametrize("degree", [0, 3])
@pytest.mark.parametrize("format_name", PACKED_FORMATS)
def test_splat_transform_reads_what_splatward_writes(format_name, degree, tmp_path):
    source_path = write_ply(tmp_path / "a.ply", create_ball_columns(700, degree), comments=["SplatRenderMode: mip"])
    packed_path = tmp_path / f"b.{format_name}"
    splatward.convert(source_path, packed_path)
    expected = read_splats(run_splat_transform(packed_path, tmp_path / "c.ply"))
    # splat-transform gives an SPZ's values as they are stored, with +Y up.
    to_stored_axes = np.diag([1.0, -1, -1, 1]) if format_name == "spz" else np.eye(4)
    if format_name == "glb":  # glTF has no field for the anti-aliasing mode
        expected = expected.with_comment("SplatRenderMode: mip", "")
    assert_same_gaussians(transform_splats(read_splats(packed_path), to_stored_axes), expected, quat_tolerance=1e-4)


@needs_splat_transform
@pytest.mark.parametrize("name", ["b.compressed.ply", "b.spz", "b.glb", "b.sog", "b/meta.json"])
def test_splatward_reads_what_splat_transform_writes(name, tmp_path):
    (tmp_path / "b").mkdir()
    source_path = write_ply(tmp_path / "a.ply", create_ball_columns(300, 0 if "sog" in name else 2))
    packed_path = run_splat_transform(source_path, tmp_path / name)
    expected = read_splats(run_splat_transform(packed_path, tmp_path / "c.ply"))
    assert_same_gaussians(read_splats(tmp_path / name.removesuffix("/meta.json")), expected)


@pytest.mark.parametrize(
    ("count", "degree", "is_2dgs"), [(2, 0, False), (257, 1, True), (900, 2, False), (1500, 3, False)]
)
@pytest.mark.parametrize("format_name", PACKED_FORMATS)
def test_round_trip_keeps_each_valid_gaussian_and_the_image(format_name, count, degree, is_2dgs, tmp_path):
    columns = create_ball_columns(count, 0 if format_name == "splat" else degree, seed=degree)
    columns |= {f"f_dc_{index}": columns[f"f_dc_{index}"].clip(-1.7, 1.7) for index in range(3)}
    columns["opacity"][0] = np.inf
    columns["rot_1"][1] = np.nan
    source = read_splats(write_ply(tmp_path / "a.ply", drop_columns(columns, "scale_2") if is_2dgs else columns))
    write_splats(source, tmp_path / f"b.{format_name}")
    actual = read_splats(tmp_path / f"b.{format_name}")
    expected = source.take(source.valid_mask)
    distances, indices = KDTree(actual.positions).query(expected.positions)
    camera = create_automatic_rig(expected).held_out[0].with_resolution(96)
    assert len(actual) == len(expected)
    assert actual.valid_mask.all()
    assert distances.max() < 2e-3
    assert np.abs(actual.base_colors[indices] - expected.base_colors).max() < 2.5 / 255
    assert compute_psnr(render_image(actual, camera), render_image(expected, camera)) > 35


@pytest.mark.parametrize("up", ["+y", "+z", "-x"])
@pytest.mark.parametrize("format_name", WRITABLE_FORMATS)
def test_convert_command_keeps_the_heights_along_the_up_axis(format_name, up, scene, tmp_path):
    output_path = tmp_path / f"b.{format_name}"
    assert main(["convert", str(scene), str(output_path), "--up", up]) == 0
    actual = read_splats(output_path)
    expected = read_splats(scene, up)
    assert np.sort(actual.positions @ actual.up) == pytest.approx(np.sort(expected.positions @ expected.up), abs=2e-3)


@pytest.mark.dataset
def test_transformed_export_gives_the_same_image_from_the_transformed_camera(tmp_path):
    splats = read_splats(get_dataset_path("playbot.ply"))
    matrix = np.eye(4)
    matrix[:3, :3] = 2 * Rotation.from_rotvec((1, -2, 0.5)).as_matrix()
    matrix[:3, 3] = (3, 1, -2)
    camera = create_automatic_rig(splats).held_out[0].with_resolution(200)
    expected_image = render_image(splats, camera)
    transformed_splats = transform_splats(splats, matrix)
    for format_name, min_psnr in {"ply": 70, "compressed.ply": 40, "sog": 36, "spz": 38}.items():
        write_splats(transformed_splats, tmp_path / f"b.{format_name}")
        actual_image = render_image(read_splats(tmp_path / f"b.{format_name}"), camera.with_transform(matrix))
        assert compute_psnr(actual_image, expected_image) > min_psnr, format_name


@pytest.mark.network
def test_job_writes_the_format_of_its_output_extension(scene, tmp_path):
    splatward.convert(scene, tmp_path / "a.sog")
    result = splatward.protect(tmp_path / "a.sog", tmp_path / "b.splat", resolution=32, steps=2)
    assert len(read_splats(tmp_path / "b.splat")) == 300
    assert "does not keep view-dependent colour" in result.notices[-1]


@pytest.mark.network
def test_result_that_its_format_cannot_hold_is_kept_as_a_ply(scene, tmp_path):
    write_splats(transform_splats(read_splats(scene), np.diag([1e-4, 1e-4, 1e-4, 1])), tmp_path / "tiny.ply")
    result = splatward.protect(tmp_path / "tiny.ply", tmp_path / "tiny.spz", resolution=32, steps=1, draft=True)
    assert result.files == [tmp_path / "tiny-1.ply"]
    assert "scale the asset up" in result.notices[-1]
    assert get_protection_state(read_splats(result.files[0])) == "draft"


@pytest.mark.parametrize("has_dataparser", [False, True])
def test_only_cameras_that_hardly_see_the_asset_get_a_notice(has_dataparser, scene, tmp_path):
    if has_dataparser:
        write_dataparser_transforms(scene.parent)
    result = splatward.render(scene, tmp_path / "views", cameras=write_transforms_json(tmp_path / "data"))
    assert any("hardly see" in notice for notice in result.notices) != has_dataparser
