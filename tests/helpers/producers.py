"""Files as other programs write them, built from their specifications and not by the code under test."""

import gzip
import io
import json
import struct
import zipfile

import numpy as np

from .scenes import encode_ply

GLTF_SPLAT_EXTENSION = "KHR_gaussian_splatting"
GLTF_INT8 = 5120
GLTF_UINT8 = 5121
GLTF_FLOAT = 5126
STREAMED_POSITIONS = np.arange(15.0).reshape(5, 3)
# A camera at (0, 0, 40) that looks along -z. Training rotates y to z, translates by (1, 2, 3) and scales by 0.1.
DATASET_POSE = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 40], [0, 0, 0, 1]])
DATAPARSER_TRANSFORMS = {"transform": [[1, 0, 0, 1], [0, 0, -1, 2], [0, 1, 0, 3]], "scale": 0.1}

_GLB_JSON_OFFSET = 20
_SPZ_FRACTIONAL_BITS = 12
_GRAY_PIXEL = (128, 128, 128, 252)


def make_spz_header(count, version=2, sh_degree=0, flags=0):
    """Return the 16 bytes that start an SPZ."""
    return struct.pack("<4sIIBBBx", b"NGSP", version, count, sh_degree, _SPZ_FRACTIONAL_BITS, flags)


def _encode_spz_positions(positions):
    integers = np.rint(np.multiply(positions, 2**_SPZ_FRACTIONAL_BITS)).astype("<i4")
    return integers.view("u1").reshape(-1, 4)[:, :3].tobytes()


def make_spz(positions, alphas=255, *, flags=0, tail=b"", gzipped=True):
    """Return an SPZ of version 2 with gray, round Gaussians. `tail` follows the attributes."""
    count = len(positions)
    opacities = np.broadcast_to(np.array(alphas, "u1"), count).tobytes()
    colors_scales_and_rotations = bytes([128] * 9 * count)
    header = make_spz_header(count, flags=flags)
    data = header + _encode_spz_positions(positions) + opacities + colors_scales_and_rotations + tail
    return gzip.compress(data) if gzipped else data


def make_spz_version_1(positions):
    """Return an SPZ of version 1, whose positions are float16."""
    count = len(positions)
    return gzip.compress(make_spz_header(count, 1) + np.array(positions, "<f2").tobytes() + bytes([128] * 10 * count))


def make_spz_version_4(positions):
    """Return an SPZ of version 4, in which each attribute is a Zstandard stream."""
    import zstandard

    count = len(positions)
    streams = [_encode_spz_positions(positions), *(bytes([128] * size * count) for size in (1, 3, 3, 4))]
    frames = [zstandard.compress(stream) for stream in streams]
    table = b"".join(struct.pack("<2Q", len(frame), len(stream)) for frame, stream in zip(frames, streams, strict=True))
    return make_spz_header(count, 4) + struct.pack("<I12x", 32) + table + b"".join(frames)


def make_lod_spz():
    """Return Spark's tree of one parent and two leaves, whose opacities are 1 and 0.4."""
    child_counts_and_first_children = struct.pack("<3H3I", 2, 0, 0, 1, 0, 0)
    return make_spz([[0, 0, 0], [1, 0, 0], [2, 0, 0]], [200, 128, 51], flags=0x80, tail=child_counts_and_first_children)


def make_glb(document, binary):
    """Return a GLB with the glTF `document` and the binary chunk `binary`."""
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(binary), b"BIN\0") + binary
    return struct.pack("<4s2I", b"glTF", 2, 12 + len(chunks)) + chunks


def split_glb(data):
    """Return the glTF document and the binary chunk of a GLB."""
    json_end = _GLB_JSON_OFFSET + struct.unpack_from("<I", data, 12)[0]
    return json.loads(data[_GLB_JSON_OFFSET:json_end]), data[json_end + 8 :]


def make_spz_glb(spz, extensions, node=None):
    """Return a GLB whose one primitive has `extensions`, and whose one buffer view holds `spz`."""
    document = {
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0} | (node or {})],
        "meshes": [{"primitives": [{"mode": 0, "attributes": {}, "extensions": extensions}]}],
        "bufferViews": [{"buffer": 0, "byteLength": len(spz)}],
        "buffers": [{"byteLength": len(spz)}],
    }
    return make_glb(document, spz)


def make_splat_glb(**overrides):
    """Return a GLB of eight Gaussians under two nested nodes. `overrides` replace top-level fields of its document."""
    types = {"POSITION": "VEC3", "ROTATION": "VEC4", "SCALE": "VEC3", "OPACITY": "SCALAR", "SH_DEGREE_0_COEF_0": "VEC3"}
    names = ["POSITION", *(f"{GLTF_SPLAT_EXTENSION}:{name}" for name in list(types)[1:])]
    attributes = {name: index for index, name in enumerate(names)}
    accessor = {"bufferView": 0, "byteOffset": 0, "componentType": GLTF_FLOAT, "count": 8}
    binary = np.linspace(0.1, 0.9, 32, dtype="<f4").tobytes()
    document = {
        "scenes": [{"nodes": [0]}],
        "nodes": [
            {"children": [1], "scale": [2, 2, 2]},
            {"mesh": 0, "rotation": [0, 0, 0, 1], "translation": [0, 1, 0]},
        ],
        "meshes": [{"primitives": [{"attributes": attributes, "extensions": {GLTF_SPLAT_EXTENSION: {}}}]}],
        "accessors": [accessor | {"type": accessor_type} for accessor_type in types.values()],
        "bufferViews": [{"buffer": 0, "byteLength": len(binary), "byteStride": 16}],
        "buffers": [{"byteLength": len(binary)}],
    }
    return make_glb(document | overrides, binary)


def make_indexed_glb():
    """Return a GLB of an early draft, with a node matrix, indices, a sparse accessor and normalized colors.

    Its two Gaussians are at (6, 7, 8) and, by the sparse accessor, at (9, 10, 11).
    """
    binary = np.arange(12, dtype="<f4").tobytes() + bytes([2, 0, 0, 0])
    floats = {"bufferView": 0, "componentType": GLTF_FLOAT, "count": 3}
    sparse = {
        "count": 1,
        "indices": {"bufferView": 1, "byteOffset": 1, "componentType": GLTF_UINT8},
        "values": {"bufferView": 0, "byteOffset": 36},
    }
    primitive = {
        "attributes": {"POSITION": 0, "_ROTATION": 1, "_SCALE": 2, "COLOR_0": 3},
        "indices": 4,
        "extensions": {GLTF_SPLAT_EXTENSION: {"colorSpace": "srgb_rec709_display"}},
    }
    document = {
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "matrix": np.eye(4).ravel().tolist()}],
        "meshes": [{"primitives": [primitive]}],
        "accessors": [
            floats | {"type": "VEC3", "sparse": sparse},
            floats | {"type": "VEC4"},
            floats | {"type": "VEC3"},
            {"bufferView": 0, "componentType": GLTF_UINT8, "count": 3, "type": "VEC4", "normalized": True},
            {"bufferView": 1, "componentType": GLTF_UINT8, "count": 2, "type": "SCALAR"},
        ],
        "bufferViews": [{"buffer": 0, "byteLength": 48}, {"buffer": 0, "byteOffset": 48, "byteLength": 4}],
        "buffers": [{"byteLength": len(binary)}],
    }
    return make_glb(document, binary)


def make_ksplat(compression_level=1):
    """Return a .ksplat with one section of four Gaussians with SH of degree 1, in a full and a partial bucket."""
    header = struct.pack("<2B2xI8xIH14x2f", 0, 1, 1, 4, compression_level, 0, 0).ljust(4096, b"\0")
    section_header = struct.pack("<4IfH2xI4x2IH", 4, 4, 3, 2, 5, 12, 32767, 1, 1, 1).ljust(1024, b"\0")
    partial_bucket_sizes = struct.pack("<I", 1)
    bucket_centers = bytes(24)
    rows = np.full(160, 0.5, "<f2").tobytes()  # enough for the widest rows, those of level 0
    return header + section_header + partial_bucket_sizes + bucket_centers + rows


def make_zip(members, compression=zipfile.ZIP_STORED):
    """Return a zip archive of `members`, which maps names to bytes."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def read_zip(data):
    """Return the bytes of each member of a zip archive, by name."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def make_png(pixels):
    """Return a PNG of `pixels` [H, W, 3] or [H, W, 4]."""
    from PIL import Image  # in Blender, the add-on's installation provides it

    stream = io.BytesIO()
    Image.fromarray(pixels.astype("u1")).save(stream, "PNG")
    return stream.getvalue()


def make_sog_files(positions, version=2):
    """Return the files of a SOG with gray, round Gaussians, by name. Version 1 has bounds in place of codebooks."""
    count = len(positions)
    log_positions = np.sign(positions) * np.log1p(np.abs(positions))
    minimum = log_positions.min(0)
    maximum = log_positions.max(0)
    levels = np.rint((log_positions - minimum) / (maximum - minimum).clip(1e-30) * 65535).astype(int)
    pixels = {"means_l.png": levels & 255, "means_u.png": levels >> 8, "gray.png": np.full((count, 4), _GRAY_PIXEL)}
    means = {"mins": minimum.tolist(), "maxs": maximum.tolist(), "files": ["means_l.png", "means_u.png"]}
    meta = {"means": means, "quats": {"files": ["gray.png"]}}
    if version == 1:
        means["shape"] = [count, 3]
        meta["scales"] = {"mins": [-4] * 3, "maxs": [-2] * 3, "files": ["gray.png"]}
        meta["sh0"] = {"mins": [-1] * 4, "maxs": [1] * 4, "files": ["gray.png"]}
    else:
        meta |= {"version": version, "count": count}
        meta |= {attribute: {"codebook": [-3] * 256, "files": ["gray.png"]} for attribute in ("scales", "sh0")}
    files = {name: make_png(values[None]) for name, values in pixels.items()}
    return files | {"meta.json": json.dumps(meta).encode()}


def write_sog_chunk(directory, positions):
    """Write an unbundled SOG of version 2 with gray, round Gaussians."""
    directory.mkdir(parents=True)
    for name, data in make_sog_files(positions).items():
        (directory / name).write_bytes(data)


def write_streamed_sog(directory, **overrides):
    """Write a streamed SOG whose finest level is `STREAMED_POSITIONS`, in two chunks, and return `directory`."""
    chunks = {"0_0": STREAMED_POSITIONS[:3], "1_0": -STREAMED_POSITIONS[:2], "0_1": STREAMED_POSITIONS[3:]}
    for name, positions in chunks.items():
        write_sog_chunk(directory / name, positions)
    leaves = [
        {"lods": {"0": {"file": 0, "offset": 0, "count": 1}, "1": {"file": 1, "offset": 0, "count": 2}}},
        {"lods": {"0": {"file": 0, "offset": 1, "count": 2}}},
    ]
    tree = {"children": [{"children": leaves}, {"lods": {"0": {"file": 2, "offset": 0, "count": 2}}}]}
    meta = {"version": 1, "lodLevels": 2, "filenames": [f"{name}/meta.json" for name in chunks], "tree": tree}
    (directory / "lod-meta.json").write_text(json.dumps(meta | overrides))
    return directory


def make_stock_blender_ply(columns, vertices, form="binary_little_endian"):
    """Return what Blender's Stanford PLY exporter writes for an asset whose vertices are at `vertices` [N, 3]."""
    count = len(vertices)
    exported = {f"first_{axis}": column.astype("f4") for axis, column in zip("xyz", vertices.T, strict=True)}
    exported |= {name: np.full(count, 9, "u1") for name in ("red", "green", "blue", "alpha")}
    exported |= {f"ply_{name}" if name.startswith("n") else name: column for name, column in columns.items()}
    exported["splat_kind"] = np.full(count, 17, "f4")
    return encode_ply(exported, form=form).replace(b" first_", b" ")


def write_transforms_json(directory, pose=DATASET_POSE, **overrides):
    """Write nerfstudio's transforms.json with one frame at `pose`, and return its path."""
    directory.mkdir(exist_ok=True)
    transforms = {"w": 64, "h": 48, "fl_x": 60, "frames": [{"transform_matrix": pose.tolist()}]}
    path = directory / "transforms.json"
    path.write_text(json.dumps(transforms | overrides))
    return path


def write_dataparser_transforms(directory):
    """Write `DATAPARSER_TRANSFORMS` as nerfstudio does."""
    (directory / "dataparser_transforms.json").write_text(json.dumps(DATAPARSER_TRANSFORMS))
