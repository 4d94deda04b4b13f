"""Damage to a file is reported with its field and value, and a bug in a reader is never reported as damage."""

import json
import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from helpers import producers
from helpers.mutations import DELETED, embed_json, extract_json, replace_json_value
from helpers.scenes import write_ply
from splatward.cli import main
from splatward_core import FileFormatError, read_cameras, read_mask, read_splats, write_mask, write_splats
from splatward_core.formats.prompts import read_prompts

BUG_TYPES = [AttributeError, TypeError, KeyError, IndexError, ValueError]
EXIT_USER_ERROR = 2
EXIT_INTERNAL_ERROR = 70


class Injection(NamedTuple):
    input_name: str
    function_name: str  # in splatward_core.formats: one that the input's decoder calls
    read: Callable = read_splats


SCENE_INJECTIONS = [
    Injection("a.ply", "ply.list_sh_rest_columns"),
    Injection("a.ply", "ply_elements._check_data_size"),
    Injection("a.compressed.ply", "compressed_ply.unpack_bits"),
    Injection("a.sog", "sog.decode_smallest_three"),
    Injection("a.sog", "sog._decode_image"),
    Injection("a.sog", "reading.restore_origin"),
    Injection("a.spz", "spz.dequantize"),
    Injection("a.splat", "splat.dequantize"),
    Injection("a.ksplat", "ksplat.dequantize"),
    Injection("a.glb", "glb.compute_log_scales"),
    Injection("a.glb", "gltf.quats_to_matrices"),
    Injection("streamed", "streamed_sog._parse_chunk_path"),
    Injection("streamed/0_0", "sog.dequantize"),
]
OTHER_INJECTIONS = [
    Injection("cameras.json", "cameras.cameras_json.check_camera", read_cameras),
    Injection("colmap", "cameras.colmap.quats_to_matrices", read_cameras),
    Injection("nerfstudio", "cameras.transforms_json._parse_focal_length", read_cameras),
    Injection("nerfstudio", "cameras.dataparser._parse_affine_matrix", read_cameras),
    Injection("mask.npy", "mask.np.asarray", partial(read_mask, count=3)),
    Injection("prompts.txt", "prompts.EditPrompt.from_instruction", read_prompts),
]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """A directory with a valid input of each format."""
    directory = tmp_path_factory.mktemp("inputs")
    splats = read_splats(write_ply(directory / "a.ply"))
    for format_name in ("compressed.ply", "sog", "spz", "splat"):
        write_splats(splats, directory / f"a.{format_name}")
    (directory / "a.ksplat").write_bytes(producers.make_ksplat())
    (directory / "a.glb").write_bytes(producers.make_splat_glb())
    producers.write_streamed_sog(directory / "streamed")
    entry = {"width": 64, "height": 48, "fx": 60, "fy": 60, "position": [1, 2, 3], "rotation": np.eye(3).tolist()}
    (directory / "cameras.json").write_text(json.dumps([entry]))
    (directory / "colmap").mkdir()
    (directory / "colmap/cameras.txt").write_text("1 SIMPLE_PINHOLE 64 48 60 32 24")
    (directory / "colmap/images.txt").write_text("1 0 1 0 0 0 0 40 1 a.jpg")
    producers.write_transforms_json(directory / "nerfstudio")
    producers.write_dataparser_transforms(directory / "nerfstudio")
    write_mask(np.ones(3, bool), directory / "mask.npy")
    (directory / "prompts.txt").write_text("add snow")
    return directory


def inject_bug(monkeypatch, injection, bug_type):
    def raise_bug(*arguments, **keywords):
        raise bug_type("injected bug")

    monkeypatch.setattr(f"splatward_core.formats.{injection.function_name}", raise_bug)


@pytest.mark.parametrize("bug_type", BUG_TYPES)
@pytest.mark.parametrize("injection", SCENE_INJECTIONS + OTHER_INJECTIONS, ids=lambda case: case.function_name)
def test_bug_in_a_reader_propagates_unchanged(injection, bug_type, input_directory, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(bug_type, match="injected bug"):
        inject_bug(patch, injection, bug_type)
        injection.read(input_directory / injection.input_name)


@pytest.mark.parametrize("bug_type", BUG_TYPES)
def test_cli_reports_a_bug_in_a_decoder_as_an_internal_error(bug_type, input_directory, monkeypatch, capsys):
    inject_bug(monkeypatch, Injection("a.spz", "spz.dequantize"), bug_type)
    assert main(["info", str(input_directory / "a.spz")]) == EXIT_INTERNAL_ERROR
    stderr = capsys.readouterr().err
    assert f"internal error: {bug_type.__name__}('injected bug')" in stderr
    assert "damaged" not in stderr


def test_cli_reports_a_truncated_file_as_damaged(input_directory, tmp_path, capsys):
    (tmp_path / "a.spz").write_bytes((input_directory / "a.spz").read_bytes()[:500])
    assert main(["info", str(tmp_path / "a.spz")]) == EXIT_USER_ERROR
    assert "a.spz is cut short or damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "json_path", "replacement", "message"),
    [
        ("a.sog", ["count"], "many", r"The field 'count' of meta\.json must be an integer .*, not 'many'\."),
        ("a.sog", ["count"], 1000, "image has 300 pixels, too few for 1,000 Gaussians"),
        ("a.sog", ["means", "mins"], [0], r"'means\.mins' .* shape \[3\], not \[0\]"),
        ("a.sog", ["scales"], DELETED, r"meta\.json has no 'scales' field"),
        ("a.sog", ["scales", "codebook"], [0, 1], "codebook indices include 255, and there are 2 entries"),
        ("a.sog", ["quats", "files", 0], 5, r"'quats\.files\[0\]' .* must be a string, not 5"),
        ("a.sog", ["quats", "files", 0], "b.webp", r"has no member 'b\.webp'"),
        ("a.sog", ["comments"], ["splatward origin 1 2"], "origin comment must have 3 coordinates, not 2"),
        ("a.glb", ["nodes", 1, "mesh"], -1, r"'nodes\[1\]\.mesh' .* must be an integer from 0 .*, not -1"),
        ("a.glb", ["nodes", 1, "mesh"], 4, "'meshes' .* must be a list with an item at index 4"),
        ("a.glb", ["nodes", 0, "children"], [0], "Node 0 is referenced twice"),
        ("a.glb", ["nodes", 0, "scale", 0], float("nan"), "transform of node 1 holds nan"),
        ("a.glb", ["accessors", 0, "componentType"], 1, r"'accessors\[0\]\.componentType' .* one of 5120, .*, not 1"),
        ("a.glb", ["accessors", 0, "type"], "VEC2", "'POSITION' must have 3 components, not 2"),
        ("a.glb", ["accessors", 0, "count"], 9, "needs 140 bytes, and there are only 128"),
        ("a.glb", ["accessors", 1, "count"], 7, "'ROTATION' must have 8 rows, not 7"),
    ],
)
def test_invalid_json_value_is_named(name, json_path, replacement, message, input_directory, tmp_path):
    data = (input_directory / name).read_bytes()
    document = replace_json_value(extract_json(name, data), json_path, replacement)
    (tmp_path / name).write_bytes(embed_json(name, data, document))
    with pytest.raises(FileFormatError, match=f"^{name} is cut short or damaged.*{message}"):
        read_splats(tmp_path / name)


@pytest.mark.parametrize(
    "header",
    ["{'descr': (), 'fortran_order': False, 'shape': (3,)}", "1" + "+1" * 4000, "-" * 9000 + "1"],
    ids=["empty dtype", "long sum", "deep negation"],
)
def test_mask_with_an_invalid_header_is_refused(header, tmp_path):
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode())
    with pytest.raises(FileFormatError, match=r"a\.npy is not a mask"):
        read_mask(tmp_path / "a.npy", 3)


@pytest.mark.parametrize(
    ("name", "valid_bytes", "invalid_bytes", "message"),
    [
        ("a.ply", b"vertex 300", b"vertex many", "row count .* must be an integer, not 'many'"),
        ("a.compressed.ply", b"uint packed_scale", b"float packed_scale", "'packed_scale' .* uint32, not float32"),
        ("a.compressed.ply", b"max_y", b"top_y", "'chunk' has no column 'max_y'"),
        ("a.ksplat", struct.pack("<2IH", 1, 1, 1), struct.pack("<2IH", 1, 1, 9), "SH degree of section 0 .*, not 9"),
    ],
)
def test_invalid_header_field_is_named(name, valid_bytes, invalid_bytes, message, input_directory, tmp_path):
    (tmp_path / name).write_bytes((input_directory / name).read_bytes().replace(valid_bytes, invalid_bytes))
    with pytest.raises(FileFormatError, match=f"^{name} is cut short or damaged.*{message}"):
        read_splats(tmp_path / name)
