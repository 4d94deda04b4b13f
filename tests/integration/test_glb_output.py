"""Written GLB files, compared with the KHR_gaussian_splatting specification and checked by the Khronos validator."""

import json
import os
import subprocess

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.special import expit

import splatward
from helpers.producers import GLTF_FLOAT, GLTF_SPLAT_EXTENSION, make_glb, split_glb
from helpers.scenes import create_ball_columns, write_ply
from helpers.splat_assertions import assert_same_gaussians
from splatward_core import FileFormatError, Splats, read_splats, write_splats
from splatward_core.formats import glb
from splatward_core.scene.protection_marker import mark_protected

GLTF_VALIDATOR = os.environ.get("GLTF_VALIDATOR")
VALIDATOR_SCRIPT = """
const data = new Uint8Array(require("fs").readFileSync(0));
require(process.argv[1]).validateBytes(data).then((report) => console.log(JSON.stringify(report.issues.messages)));
"""


def run_validator(data):
    """Return the code and the last segment of the JSON pointer of each of the validator's messages."""
    command = ["node", "-e", VALIDATOR_SCRIPT, GLTF_VALIDATOR]
    messages = json.loads(subprocess.run(command, input=data, check=True, capture_output=True).stdout)
    return {(message["code"], message.get("pointer", "").rpartition("/")[2]) for message in messages}


def get_primitive(document):
    return document["meshes"][0]["primitives"][0]


def read_attributes(path):
    """Return each attribute [N, C] of a GLB by its name without the extension's prefix."""
    document, binary = split_glb(path.read_bytes())
    attributes = {}
    for name, index in get_primitive(document)["attributes"].items():
        accessor = document["accessors"][index]
        view = document["bufferViews"][accessor["bufferView"]]
        data = binary[view["byteOffset"] :][: view["byteLength"]]
        values = np.frombuffer(data, "<f4" if accessor["componentType"] == GLTF_FLOAT else "u1")
        attributes[name.rpartition(":")[2]] = values.reshape(accessor["count"], -1)
    return attributes


def compute_covariances(quats_xyzw, scales):
    axes = Rotation.from_quat(quats_xyzw).as_matrix() * scales[:, None]
    return axes @ axes.transpose(0, 2, 1)


def evaluate_first_band(coefficients, direction):
    """Return the specification's Color_SH1, without its constant factor, for `coefficients` [3, N, 3]."""
    x, y, z = direction
    return -y * coefficients[0] + z * coefficients[1] - x * coefficients[2]


@pytest.mark.skipif(
    not GLTF_VALIDATOR, reason="needs the directory of the npm package gltf-validator in GLTF_VALIDATOR"
)
@pytest.mark.parametrize("degree", [0, 3])
def test_khronos_validator_reports_only_that_it_lacks_the_extension(degree, tmp_path):
    columns = create_ball_columns(301, degree)
    columns["opacity"][0] = np.inf
    columns["x"][1] = np.nan
    splatward.convert(write_ply(tmp_path / "a.ply", columns, comments=["Credit: Zoë"]), tmp_path / "b.glb", up="+z")
    data = (tmp_path / "b.glb").read_bytes()
    document, binary = split_glb(data)
    attributes = get_primitive(document)["attributes"]
    extension_names = [name for name in attributes if name.startswith(f"{GLTF_SPLAT_EXTENSION}:")]
    expected = {("UNSUPPORTED_EXTENSION", "0")}
    assert len(extension_names) == 3 + (degree + 1) ** 2
    assert run_validator(data) == expected | {("MESH_PRIMITIVE_INVALID_ATTRIBUTE", name) for name in extension_names}
    # Under application-specific names, the validator checks those attributes' accessors and data too.
    attributes.update({f"_{name}": attributes.pop(name) for name in extension_names})
    assert run_validator(make_glb(document, binary)) == expected


@pytest.mark.parametrize("up", ["-y", "+y", "+z", "-x"])
def test_attributes_follow_the_specification_with_positive_y_up(up, tmp_path):
    source = read_splats(write_ply(tmp_path / "a.ply", create_ball_columns(degree=1)), up)
    write_splats(source, tmp_path / "b.glb")
    actual = read_attributes(tmp_path / "b.glb")
    rotation = Rotation.align_vectors(actual["POSITION"], source.positions)[0].as_matrix()
    covariances = compute_covariances(np.roll(source.quats, -1, axis=1), np.exp(source.log_scales))
    direction = np.array([0.48, 0.6, 0.64])
    first_band = [actual[f"SH_DEGREE_1_COEF_{index}"] for index in range(3)]
    assert rotation @ source.up == pytest.approx([0, 1, 0], abs=1e-6)
    assert actual["POSITION"] == pytest.approx(source.positions @ rotation.T, abs=1e-5)
    assert np.linalg.norm(actual["ROTATION"], axis=1) == pytest.approx(1, abs=1e-6)
    assert compute_covariances(actual["ROTATION"], actual["SCALE"]) == pytest.approx(
        rotation @ covariances @ rotation.T, abs=1e-7
    )
    assert actual["OPACITY"][:, 0] == pytest.approx(expit(source.opacity_logits), abs=1e-6)
    assert 0.5 + 0.2820947917738781 * actual["SH_DEGREE_0_COEF_0"] == pytest.approx(source.base_colors, abs=1e-6)
    assert evaluate_first_band(first_band, rotation @ direction) == pytest.approx(
        evaluate_first_band(source.sh_rest.transpose(1, 0, 2), direction), abs=1e-5
    )


def test_fallback_color_is_linear_and_clamped(tmp_path):
    base_colors = np.array([[0.5, 1.5, -0.5]])
    splats = Splats.from_arrays(np.zeros((1, 3)), np.eye(4)[:1], np.zeros((1, 3)), np.array([np.inf]), base_colors)
    write_splats(splats, tmp_path / "a.glb")
    assert read_attributes(tmp_path / "a.glb")["COLOR_0"].tolist() == [[55, 255, 0, 255]]  # sRGB 0.5 is 0.214


@pytest.mark.parametrize("up_text", ["y", "+y", "+z", "0.6 0.8 0"])
def test_round_trip_restores_the_axes_of_the_asset(up_text, tmp_path):
    comments = [f"Vertical axis: {up_text}", "SplatRenderMode: mip"]
    source = read_splats(write_ply(tmp_path / "a.ply", create_ball_columns(degree=3), comments=comments))
    write_splats(source, tmp_path / "b.glb")
    actual = read_splats(tmp_path / "b.glb")
    assert actual.comments == comments
    assert_same_gaussians(actual, source)


def test_delivery_holds_the_credit_and_nothing_of_the_original(tmp_path):
    columns = create_ball_columns() | {"original_red": np.full(300, 123.25, "f4")}
    source = read_splats(write_ply(tmp_path / "a.ply", columns, comments=["from /confidential/scan.ply"]))
    write_splats(mark_protected(source, draft=False, grade="strong"), tmp_path / "confidential.ply")
    result = splatward.deliver(tmp_path / "confidential.ply", tmp_path / "sold.glb", credit='Zoë "Z", CC BY')
    data = (tmp_path / "sold.glb").read_bytes()
    assert split_glb(data)[0]["asset"]["copyright"] == 'Zoë "Z", CC BY'
    assert b"confidential" not in data
    assert np.float32(123.25).tobytes() not in data
    assert result.summary["kept"] == 1


@pytest.mark.parametrize("extras", ["text", [1], {"other": 1}])
def test_extras_of_another_program_are_ignored(extras, scene, tmp_path):
    splatward.convert(scene, tmp_path / "b.glb")
    document, binary = split_glb((tmp_path / "b.glb").read_bytes())
    document["asset"]["extras"] = extras
    (tmp_path / "c.glb").write_bytes(make_glb(document, binary))
    assert read_splats(tmp_path / "c.glb").comments == []


def test_asset_over_the_size_limit_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(glb, "_MAX_BINARY_SIZE", 299 * 240)
    with pytest.raises(FileFormatError, match=r"300 Gaussians, and a GLB's 4 GiB hold 299 with SH of degree 3"):
        splatward.convert(write_ply(tmp_path / "a.ply", create_ball_columns(degree=3)), tmp_path / "b.glb")
    assert not (tmp_path / "b.glb").exists()
