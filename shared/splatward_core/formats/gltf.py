"""The container of a binary glTF 2.0 file: its buffer views, its accessors and its node hierarchy."""

import json
import struct
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..scene.transforms import quats_to_matrices
from .validation import (
    MAX_FLOAT32,
    DamagedDataError,
    JsonValue,
    UnsupportedDataError,
    check_byte_range,
    check_gaussian_count,
    check_indices,
    parse_json,
    unpack_struct,
)

SIGNATURE = b"glTF"

_VERSION = 2
_HEADER_LAYOUT = struct.Struct("<4xI4xI4s")  # the version, and the size and type of the first chunk
_CHUNK_HEADER_SIZE = 8
_WRITTEN_HEADER_LAYOUT = struct.Struct("<4sII")  # the signature, the version and the file's size
_CHUNK_HEADER_LAYOUT = struct.Struct("<I4s")  # the size and the type
_CHUNK_ALIGNMENT = 4
_ARRAY_BUFFER_TARGET = 34962
_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}


class MeshInstance(NamedTuple):
    mesh: JsonValue
    world_matrix: np.ndarray  # [4, 4]


def _parse_component_dtype(accessor: JsonValue) -> np.dtype:
    return np.dtype(_COMPONENT_DTYPES[accessor["componentType"].to_choice(_COMPONENT_DTYPES)])


def _parse_local_matrix(node: JsonValue) -> np.ndarray:
    """Return the transform [4, 4] from `node` to its parent."""
    if "matrix" in node:
        return node["matrix"].to_array((16,), (4, 4)).reshape(4, 4).T  # glTF is column-major
    quat_xyzw = node.get("rotation", [0, 0, 0, 1]).to_array((4,))
    rotation = quats_to_matrices(np.roll(quat_xyzw, 1)[None])[0]
    matrix = np.eye(4)
    matrix[:3, :3] = rotation * node.get("scale", [1, 1, 1]).to_array((3,))
    matrix[:3, 3] = node.get("translation", [0, 0, 0]).to_array((3,))
    return matrix


class GlbFile:
    """A GLB in memory. Each `reference` argument is a JSON field that holds an index."""

    def __init__(self, data: bytes) -> None:
        version, json_size, chunk_type = unpack_struct(_HEADER_LAYOUT, data, "the GLB header")
        if version != _VERSION:
            raise DamagedDataError(f"The version in the GLB header must be {_VERSION}, not {version}.")
        if chunk_type != b"JSON":
            raise DamagedDataError(f"The type of the first chunk must be b'JSON', not {chunk_type!r}.")
        json_end = _HEADER_LAYOUT.size + json_size
        self._document = parse_json(data[_HEADER_LAYOUT.size : json_end], "the glTF document")
        self._binary_chunk = memoryview(data)[json_end + _CHUNK_HEADER_SIZE :]

    def get_asset_extras(self) -> JsonValue:
        """Return the application-specific data of the file, which may be any JSON value."""
        return self._document.get("asset", {}).get("extras")

    def _get_entry(self, collection_name: str, reference: JsonValue) -> JsonValue:
        return self._document[collection_name].get_item(reference.to_int())

    def get_buffer_view(self, reference: JsonValue) -> memoryview:
        """Return the bytes of a buffer view, which must be in the file's own binary chunk."""
        view = self._get_entry("bufferViews", reference)
        if view.get("extensions").value or view["buffer"].to_int() or "uri" in self._document["buffers"].get_item(0):
            raise UnsupportedDataError(
                "The glTF keeps its Gaussians in another file, or compresses them with meshopt: export it as one"
                " plain .glb."
            )
        start = view.get("byteOffset", 0).to_int()
        return self._binary_chunk[start : start + view["byteLength"].to_int()]

    def _read_strided(self, location: JsonValue, dtype: np.dtype, count: int, component_count: int) -> np.ndarray:
        """Return a view [count, component_count] of the data at the `bufferView` and `byteOffset` of `location`."""
        check_gaussian_count(count, len(self._binary_chunk))
        reference = location["bufferView"]
        buffer = self.get_buffer_view(reference)
        if not count:
            return np.empty((0, component_count), dtype)
        row_size = component_count * dtype.itemsize
        stride = self._get_entry("bufferViews", reference).get("byteStride", row_size).to_int()
        offset = location.get("byteOffset", 0).to_int()
        end = offset + (count - 1) * stride + row_size
        check_byte_range(end, len(buffer), f"an accessor of buffer view {reference.value}")
        return np.ndarray((count, component_count), dtype, buffer, offset, (stride, dtype.itemsize))

    def _apply_sparse(self, values: np.ndarray, sparse: JsonValue) -> np.ndarray:
        """Return a copy of `values` [N, C] with the rows that `sparse` replaces."""
        count = sparse["count"].to_int()
        indices = self._read_strided(sparse["indices"], _parse_component_dtype(sparse["indices"]), count, 1)[:, 0]
        check_indices(indices, len(values), "indices of a sparse accessor")
        values = values.copy()
        values[indices] = self._read_strided(sparse["values"], values.dtype, count, values.shape[1])
        return values

    def read_accessor(self, reference: JsonValue) -> np.ndarray:
        """Return the values [N, C] of an accessor. Normalized integers become floats."""
        accessor = self._get_entry("accessors", reference)
        dtype = _parse_component_dtype(accessor)
        component_count = _COMPONENT_COUNTS[accessor["type"].to_choice(_COMPONENT_COUNTS)]
        values = self._read_strided(accessor, dtype, accessor["count"].to_int(), component_count)
        if accessor.get("sparse").value:
            values = self._apply_sparse(values, accessor["sparse"])
        if not accessor.get("normalized").value:
            return values
        if dtype.kind == "f":
            raise accessor["normalized"].create_error("false for float components")
        return (values / np.float32(np.iinfo(dtype).max)).clip(-1)

    def iterate_mesh_instances(self) -> Iterator[MeshInstance]:
        """Yield the default scene's mesh instances in breadth-first order, or each mesh once if there is no scene."""
        if not self._document.get("scenes").value:
            for mesh in self._document.get("meshes", []).iterate_items():
                yield MeshInstance(mesh, np.eye(4))
            return
        scene = self._get_entry("scenes", self._document.get("scene", 0))
        identity = np.eye(4)
        pending_nodes = deque((reference, identity) for reference in scene.get("nodes", []).iterate_items())
        visited_indices = set()
        while pending_nodes:
            reference, parent_matrix = pending_nodes.popleft()
            index = reference.to_int()
            if index in visited_indices:
                raise DamagedDataError(f"Node {index} is referenced twice, so the nodes are not a tree.")
            visited_indices.add(index)
            node = self._get_entry("nodes", reference)
            world_matrix = parent_matrix @ _parse_local_matrix(node)
            pending_nodes.extend((child, world_matrix) for child in node.get("children", []).iterate_items())
            if "mesh" not in node:
                continue
            magnitude = np.abs(world_matrix).max()
            if not magnitude <= MAX_FLOAT32:
                raise DamagedDataError(f"The transform of node {index} holds {magnitude}, which float32 can't hold.")
            yield MeshInstance(self._get_entry("meshes", node["mesh"]), world_matrix)


def _describe_accessor(parts: list[np.ndarray], view_index: int) -> dict[str, Any]:
    """Return the accessor of the concatenation of `parts`, each [N, C]. Integers are normalized."""
    values = parts[0]
    accessor: dict[str, Any] = {
        "bufferView": view_index,
        "componentType": next(code for code, dtype in _COMPONENT_DTYPES.items() if values.dtype == dtype),
        "count": sum(map(len, parts)),
        "type": next(name for name, count in _COMPONENT_COUNTS.items() if count == values.shape[1]),
    }
    if values.dtype.kind != "f":
        accessor["normalized"] = True
    return accessor


def encode_primitive(
    blocks: Sequence[Mapping[str, np.ndarray]], primitive: Mapping[str, Any], asset: Mapping[str, Any]
) -> list[bytes | memoryview]:
    """Return the consecutive parts of a GLB that has one node, with one primitive.

    Args:
        blocks: For each block of vertices, the C-contiguous values [N, C] of each attribute, by its name. The size of a
            row must be a multiple of 4 bytes.
        primitive: The primitive's other fields, which include its `extensions`.
        asset: The fields of the file's `asset`, apart from its version.
    """
    attributes = {name: [block[name] for block in blocks] for name in blocks[0]}
    accessors = []
    views: list[dict[str, int]] = []
    binary_size = 0
    for name, parts in attributes.items():
        accessors.append(_describe_accessor(parts, len(views)))
        if name == "POSITION":
            accessors[-1]["min"] = [float(min(part[:, axis].min() for part in parts)) for axis in range(3)]
            accessors[-1]["max"] = [float(max(part[:, axis].max() for part in parts)) for axis in range(3)]
        view_size = sum(part.nbytes for part in parts)
        views.append({"buffer": 0, "byteOffset": binary_size, "byteLength": view_size, "target": _ARRAY_BUFFER_TARGET})
        binary_size += view_size
    accessor_indices = {name: index for index, name in enumerate(attributes)}
    document = {
        "asset": {"version": "2.0", **asset},
        "extensionsUsed": list(primitive["extensions"]),
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": accessor_indices, **primitive}]}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": binary_size}],
    }
    json_data = json.dumps(document, separators=(",", ":")).encode()
    json_data += b" " * (-len(json_data) % _CHUNK_ALIGNMENT)
    file_size = _HEADER_LAYOUT.size + len(json_data) + _CHUNK_HEADER_SIZE + binary_size
    return [
        _WRITTEN_HEADER_LAYOUT.pack(SIGNATURE, _VERSION, file_size),
        _CHUNK_HEADER_LAYOUT.pack(len(json_data), b"JSON"),
        json_data,
        _CHUNK_HEADER_LAYOUT.pack(binary_size, b"BIN\0"),
        *(part.data for parts in attributes.values() for part in parts),
    ]
