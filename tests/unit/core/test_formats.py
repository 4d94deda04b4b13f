"""The packed formats, compared with files that other programs wrote and with the assets that were encoded."""

import gzip
import shutil
import struct
import zipfile

import numpy as np
import pytest

from helpers.producers import (
    GLTF_FLOAT,
    GLTF_INT8,
    GLTF_SPLAT_EXTENSION,
    GLTF_UINT8,
    make_glb,
    make_splat_glb,
    make_spz_header,
    make_zip,
    read_zip,
)
from helpers.scenes import create_ball_columns, get_dataset_path, write_ply
from helpers.splat_assertions import assert_same_gaussians, collect_notices
from splatward_core import (
    ActivatedSplats,
    FileFormatError,
    get_protection_state,
    read_columns,
    read_splats,
    transform_splats,
    write_splats,
)
from splatward_core.scene.protection_marker import mark_protected

SAMPLE_NAMES = [
    "yashica.compressed.ply",
    "yashica.glb",
    "yashica.ksplat",
    "yashica.splat",
    "yashica_8192.sog",
    "yashica_v3.sog",
    "yashica_scaniverse.spz",
    "yashica_v3.spz",
    "yashica_v4.spz",
]
FORMATS_WITH_COMMENTS = ["compressed.ply", "sog", "glb"]


def convert(input_path, output_path):
    write_splats(read_splats(input_path), output_path)
    return output_path


@pytest.mark.dataset
@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_sample_is_read_as_splat_transform_reads_it(name):
    actual = read_splats(get_dataset_path(f"formats/{name}")).take(np.arange(64))
    expected = read_splats(get_dataset_path(f"formats/{name}.first64.ply"))
    # The author of .splat puts a quaternion's zero at level 128, and splat-transform at 127.5.
    assert_same_gaussians(actual, expected, quat_tolerance=1e-4 if name.endswith(".splat") else 1e-5)


@pytest.fixture
def protected_splats(tmp_path):
    return mark_protected(read_splats(write_ply(tmp_path / "a.ply", comments=["© Zoë"])), draft=False)


@pytest.mark.parametrize("format_name", FORMATS_WITH_COMMENTS)
def test_marker_and_comments_survive_packing(format_name, protected_splats, tmp_path):
    write_splats(protected_splats, tmp_path / f"b.{format_name}")
    actual = read_splats(convert(tmp_path / f"b.{format_name}", tmp_path / "c.ply"))
    assert get_protection_state(actual) == "protected"
    assert "© Zoë" in actual.comments


@pytest.mark.parametrize("format_name", FORMATS_WITH_COMMENTS)
def test_protected_asset_that_lost_a_row_is_packed_as_changed(format_name, protected_splats, tmp_path):
    write_splats(protected_splats.take(np.arange(299)), tmp_path / f"b.{format_name}")
    assert get_protection_state(read_splats(tmp_path / f"b.{format_name}")) == "changed"


def test_spz_that_states_other_axes_is_converted_to_ply_axes(scene, tmp_path):
    source_path = convert(scene, tmp_path / "b.spz")
    payload = bytearray(gzip.decompress(source_path.read_bytes()))
    payload[14] = 2  # the flag of extension records
    payload += struct.pack("<3I", 0xADBE0003, 4, 8)  # right, up, forward
    (tmp_path / "unity.spz").write_bytes(gzip.compress(payload))
    expected = transform_splats(read_splats(source_path), np.diag([1.0, 1, -1, 1]))
    assert_same_gaussians(read_splats(tmp_path / "unity.spz"), expected)


def test_spz_that_states_no_axes_has_positive_y_up_with_a_notice(scene, tmp_path):
    payload = gzip.decompress(convert(scene, tmp_path / "b.spz").read_bytes())
    (tmp_path / "no_comment.spz").write_bytes(gzip.compress(payload))
    splats = read_splats(tmp_path / "no_comment.spz")
    assert splats.up.tolist() == [0, 1, 0]
    assert "upside down" in splats.list_notices()[0]


def test_interleaved_quantized_glb_is_read_with_its_node_transforms(tmp_path):
    rows = np.array([((1, 2, 3), (0, 0, 0, 127), (0.1, 0.2, 0.3), 51, (0, 1, 0))], "3f4,4i1,3f4,u4,3f4")
    layouts = {
        "POSITION": (0, GLTF_FLOAT, "VEC3"),
        f"{GLTF_SPLAT_EXTENSION}:ROTATION": (12, GLTF_INT8, "VEC4"),
        f"{GLTF_SPLAT_EXTENSION}:SCALE": (16, GLTF_FLOAT, "VEC3"),
        f"{GLTF_SPLAT_EXTENSION}:OPACITY": (28, GLTF_UINT8, "SCALAR"),
        f"{GLTF_SPLAT_EXTENSION}:SH_DEGREE_0_COEF_0": (32, GLTF_FLOAT, "VEC3"),
    }
    attributes = {name: index for index, name in enumerate(layouts)}
    document = {
        "scenes": [{"nodes": [0, 2]}],
        "nodes": [{"translation": [10, 0, 0], "children": [1]}, {"scale": [2, 2, 2], "mesh": 0}, {"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": attributes, "mode": 0, "extensions": {GLTF_SPLAT_EXTENSION: {}}}]}],
        "buffers": [{"byteLength": 44}],
        "bufferViews": [{"buffer": 0, "byteLength": 44, "byteStride": 44}],
        "accessors": [
            {
                "bufferView": 0,
                "byteOffset": offset,
                "componentType": component_type,
                "type": accessor_type,
                "count": 1,
                "normalized": component_type != GLTF_FLOAT,
            }
            for offset, component_type, accessor_type in layouts.values()
        ],
    }
    (tmp_path / "a.glb").write_bytes(make_glb(document, rows.tobytes()))
    cloud = ActivatedSplats.from_splats(read_splats(tmp_path / "a.glb"))
    assert cloud.positions.tolist() == [[-1, -2, 3], [-12, -4, 6]]
    assert cloud.opacities == pytest.approx([0.2, 0.2])
    assert np.exp(cloud.log_scales[1]) == pytest.approx([0.2, 0.4, 0.6])
    assert cloud.base_colors[0, 1] == pytest.approx(0.78209, abs=1e-5)


def test_glb_with_only_meshes_is_refused(tmp_path):
    (tmp_path / "mesh.glb").write_bytes(make_splat_glb(meshes=[{"primitives": [{"attributes": {}}]}]))
    with pytest.raises(FileFormatError, match="no Gaussians in it"):
        read_splats(tmp_path / "mesh.glb")


@pytest.fixture
def unbundled_sog(scene, tmp_path):
    """The directory extracted/scan, which holds the files of b.sog."""
    with zipfile.ZipFile(convert(scene, tmp_path / "b.sog")) as archive:
        archive.extractall(tmp_path / "extracted/scan")
    return tmp_path / "extracted/scan"


@pytest.mark.parametrize("name", ["extracted/scan", "extracted/scan/meta.json", "zipped.zip", "b.PLY"])
def test_sog_is_detected_from_its_content(name, unbundled_sog, tmp_path):
    shutil.make_archive(tmp_path / "zipped", "zip", unbundled_sog.parent)
    shutil.copy(tmp_path / "b.sog", tmp_path / "b.PLY")
    assert read_splats(tmp_path / name).rows.tobytes() == read_splats(tmp_path / "b.sog").rows.tobytes()


def test_missing_image_of_a_sog_is_named(unbundled_sog):
    (unbundled_sog / "quats.webp").unlink()
    with pytest.raises(FileFormatError, match=r"needs the file 'quats\.webp'"):
        read_splats(unbundled_sog)


def test_spz_that_claims_more_gaussians_than_bytes_is_refused(tmp_path):
    (tmp_path / "a.spz").write_bytes(gzip.compress(make_spz_header(90_000_000, 3, sh_degree=3) + bytes(10**6)))
    with pytest.raises(FileFormatError, match="claims 90,000,000 Gaussians in"):
        read_splats(tmp_path / "a.spz")


def test_sog_that_claims_more_gaussians_than_bytes_is_refused(scene, tmp_path):
    members = read_zip(convert(scene, tmp_path / "b.sog").read_bytes())
    members["meta.json"] = members["meta.json"].replace(b'"count": 300', b'"count": 90000000')
    (tmp_path / "a.sog").write_bytes(make_zip(members))
    with pytest.raises(FileFormatError, match="claims 90,000,000 Gaussians in"):
        read_splats(tmp_path / "a.sog")


@pytest.mark.parametrize("form", ["binary_little_endian", "binary_big_endian", "ascii"])
@pytest.mark.parametrize("extra_columns", [{}, {"label": np.arange(5000, dtype="i4")}])
def test_read_columns_agrees_with_read_splats(form, extra_columns, tmp_path):
    columns = create_ball_columns(5000) | extra_columns
    columns["x"][3] = np.nan
    columns["opacity"][4] = np.inf
    columns["scale_1"][5] = 200
    columns["scale_0"][6] = -np.inf
    path = write_ply(tmp_path / "a.ply", columns, form=form)
    actual = read_columns(path)
    expected = read_splats(path)
    assert actual.to_splats().rows.tobytes() == expected.rows.tobytes()
    assert collect_notices(path) == expected.list_notices()
    assert collect_notices(path)[0].startswith("2 of 5,000")
