"""Stores splats in a .blend file, as a mesh of loose vertices with one attribute for each column of their file.

The attributes x, y and z keep the centers that the other columns belong to, whatever then moves the vertices.
Blender has only float32, so for an asset at map coordinates both are relative to an origin in the mesh's metadata.
"""

import base64
import hashlib
import json
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import bpy
import numpy as np
from bpy.types import Attribute, Mesh, Object
from numpy.typing import DTypeLike

from .. import core
from . import joined_meshes
from .attribute_views import view_attribute

logger = logging.getLogger(__name__)

# These columns are enough to draw points, and to compute the protection state.
APPEARANCE_COLUMNS = (*core.POSITION_COLUMNS, *core.SH_DC_COLUMNS, *core.RGB_COLUMNS, "opacity")
COLOR_ATTRIBUTE = "splat_colour"  # linear, with opacity as alpha; for materials only, and never read back

_METADATA_KEY = "splatward_layout"  # a custom property that holds JSON
_METADATA_VERSION = 2
_PROGRESS_KEY = "splatward_pending_blocks"  # a custom property that only an incomplete mesh has
_STEP_SECONDS = 0.03
_SCHEMA_CODE_ATTRIBUTE = "splat_kind"
_SELECTION_ATTRIBUTE = ".select_vert"
_GAUSSIAN_COLUMN = re.compile(r"[xyz]|opacity|(f_dc|f_rest|scale|rot)_\d+")
_MAX_COLUMN_NAME_LENGTH = 55  # an attribute's name must fit in 63 bytes
_HASHED_NAME_LENGTH = 16
_FLOAT64_DATA_TYPE = "INT32_2D"  # Blender has no float64 attribute, so two int32 hold the bits
_MAX_COLOR_LEVEL = 1023
_LINEAR_LEVELS = core.srgb_to_linear(np.linspace(0, 1, _MAX_COLOR_LEVEL + 1, dtype=np.float32))


class _AttributeFormat(NamedTuple):
    """The arguments that `foreach_get` and `foreach_set` need for one data type."""

    property_name: str
    component_count: int
    dtype: type


_ATTRIBUTE_FORMATS = {
    "FLOAT": _AttributeFormat("value", 1, np.float32),
    "INT": _AttributeFormat("value", 1, np.int32),
    "INT8": _AttributeFormat("value", 1, np.int32),
    "BOOLEAN": _AttributeFormat("value", 1, bool),
    "INT32_2D": _AttributeFormat("value", 2, np.int32),
    "QUATERNION": _AttributeFormat("value", 4, np.float32),
    "FLOAT2": _AttributeFormat("vector", 2, np.float32),
    "FLOAT_VECTOR": _AttributeFormat("vector", 3, np.float32),
    "FLOAT_COLOR": _AttributeFormat("color", 4, np.float32),
    "BYTE_COLOR": _AttributeFormat("color", 4, np.float32),
}


class _ColumnStorage(NamedTuple):
    """The attribute that holds a column, and the dtype that the column is converted to."""

    attribute_name: str
    data_type: str
    dtype: DTypeLike


_VERTEX_STORAGES = (
    _ColumnStorage("position", "FLOAT_VECTOR", (np.float32, 3)),
    _ColumnStorage(_SCHEMA_CODE_ATTRIBUTE, "INT", np.int32),
    _ColumnStorage(COLOR_ATTRIBUTE, "FLOAT_COLOR", (np.float32, 4)),
)


def is_asset(obj: Object | None) -> bool:
    """Return whether `obj` is a mesh object that stores splats."""
    return obj is not None and obj.type == "MESH" and _METADATA_KEY in obj.data


def find_mesh_by_uid(session_uid: int) -> Mesh | None:
    """Return the mesh with `session_uid`. Undo invalidates references, so a coroutine calls this at every step."""
    return next((mesh for mesh in bpy.data.meshes if mesh.session_uid == session_uid), None)


def _get_column_storage(column_name: str, dtype: np.dtype) -> _ColumnStorage:
    is_gaussian_column = _GAUSSIAN_COLUMN.fullmatch(column_name)
    # The prefix keeps other columns apart from Blender's own attributes.
    if is_gaussian_column:
        attribute_name = column_name
    elif len(column_name) <= _MAX_COLUMN_NAME_LENGTH:
        attribute_name = f"ply_{column_name}"
    else:
        attribute_name = f"ply_{hashlib.sha256(column_name.encode()).hexdigest()[:_HASHED_NAME_LENGTH]}"

    if dtype.kind != "f":
        return _ColumnStorage(attribute_name, "INT", np.int32)
    if dtype.itemsize == 8 and not is_gaussian_column:
        return _ColumnStorage(attribute_name, _FLOAT64_DATA_TYPE, np.float64)
    return _ColumnStorage(attribute_name, "FLOAT", np.float32)


def _to_buffer(values: np.ndarray, data_type: str) -> np.ndarray:
    """Return the flat view of `values` that `foreach_get` and `foreach_set` take."""
    buffer = values.ravel()
    return buffer.view(np.int32) if data_type == _FLOAT64_DATA_TYPE else buffer


def _write_attribute(mesh: Mesh, name: str, data_type: str, values: np.ndarray) -> None:
    attribute = mesh.attributes.get(name) or mesh.attributes.new(name, data_type, "POINT")
    attribute.data.foreach_set(_ATTRIBUTE_FORMATS[data_type].property_name, _to_buffer(values, data_type))


def _read_attribute(attribute: Attribute) -> np.ndarray:
    """Return the values [N, components] of `attribute`."""
    property_name, component_count, dtype = _ATTRIBUTE_FORMATS[attribute.data_type]
    values: np.ndarray = np.empty((len(attribute.data), component_count), dtype)
    attribute.data.foreach_get(property_name, values.ravel())
    return values


def _get_required_attribute(mesh: Mesh, name: str, data_type: str) -> Attribute:
    attribute = mesh.attributes.get(name)
    if attribute is None or attribute.domain != "POINT" or attribute.data_type != data_type:
        raise core.SplatwardError(f"{mesh.name} has lost its attribute {name}: undo that, or import the file again.")
    return attribute


def _activate_color_attribute(mesh: Mesh) -> None:
    mesh.color_attributes.active_color_name = COLOR_ATTRIBUTE
    mesh.color_attributes.default_color_name = COLOR_ATTRIBUTE


def _write_metadata(mesh: Mesh, schema: core.Splats, origin: core.Origin) -> None:
    metadata = {
        "version": _METADATA_VERSION,
        "columns": schema.rows.dtype.descr,
        "header": schema.header,
        "newline": schema.newline,
        "origin": origin,
        "before": base64.b64encode(schema.leading_elements).decode(),
        "after": base64.b64encode(schema.trailing_elements).decode(),
    }
    mesh[_METADATA_KEY] = json.dumps(metadata)


def read_schema(mesh: Mesh) -> core.Splats:
    """Return the asset with no rows: the dtypes of its columns, and everything else that its file held."""
    metadata = json.loads(mesh[_METADATA_KEY])
    if metadata["version"] > _METADATA_VERSION:
        raise core.SplatwardError(f"{mesh.name} was saved by a newer Splatward: update the add-on.")
    rows = np.empty(0, [tuple(column) for column in metadata["columns"]])
    leading_elements = base64.b64decode(metadata["before"])
    trailing_elements = base64.b64decode(metadata["after"])
    return core.Splats(rows, tuple(metadata["header"]), metadata["newline"], leading_elements, trailing_elements)


def read_origin(mesh: Mesh) -> core.Origin:
    """Return the point in the file's coordinates that `mesh` is relative to. Version 1 of the metadata has none."""
    return core.to_origin(json.loads(mesh[_METADATA_KEY]).get("origin", core.ZERO_ORIGIN))


def copy_origin(source: Mesh, target: Mesh) -> None:
    """Declare that `target` is relative to the origin of `source`. No vertex moves."""
    _write_metadata(target, read_schema(target), read_origin(source))


def _choose_origin(blocks: core.LazyRows[core.Splats], schema: core.Splats) -> core.Coroutine[core.Origin]:
    """Return the origin that doubles need before they become float32. The tiles of one scan share it, to line up."""
    if not schema.has_double_positions:
        return core.ZERO_ORIGIN
    sample = yield from core.run_in_thread(lambda: blocks.read(core.get_sample_rows(len(blocks))))
    origins_in_use = [read_origin(mesh) for mesh in bpy.data.meshes if _METADATA_KEY in mesh and mesh.users]
    return sample.with_local_origin([core.ZERO_ORIGIN, *origins_in_use]).origin


def _compute_vertex_colors(srgb: np.ndarray, opacity_logits: np.ndarray) -> np.ndarray:
    """Return the linear RGBA colors [N, 4] of `srgb` [N, 3] and `opacity_logits` [N]."""
    levels = (srgb.clip(0, 1) * _MAX_COLOR_LEVEL + 0.5).astype(np.intp)
    opacities = 0.5 + 0.5 * np.tanh(opacity_logits / 2)  # a sigmoid that can't overflow
    opacities[np.isnan(opacities)] = 0
    return np.stack([*_LINEAR_LEVELS.take(levels, mode="clip").T, opacities], axis=1)


class _MeshWriter:
    """Writes blocks of rows to the attributes of a new mesh."""

    def __init__(
        self, blocks: core.LazyRows[core.Splats], schema: core.Splats, origin: core.Origin, srgb: np.ndarray | None
    ) -> None:
        """`srgb` [N, 3] replaces the blocks' base colors in the color attribute."""
        self._pending_slices = deque(core.list_row_slices(len(blocks)))
        self._blocks = blocks
        self._origin = origin
        self._srgb = srgb
        self._schema_code = joined_meshes.compute_schema_code(schema)
        self._column_storages = {
            name: _get_column_storage(name, schema.rows.dtype[name]) for name in schema.column_names
        }
        self._storages = [*_VERTEX_STORAGES, *self._column_storages.values()]
        self._pending_storages = deque(self._storages)
        self._staged_arrays: dict[_ColumnStorage, np.ndarray] = {}  # of the attributes that have no view

    @property
    def pending_count(self) -> int:
        """The number of attributes still to add, and of blocks still to write."""
        return len(self._pending_storages) + len(self._pending_slices)

    def add_vertices(self, mesh: Mesh) -> None:
        """Give the empty `mesh` its vertices."""
        mesh.vertices.add(len(self._blocks))
        _write_attribute(mesh, _SELECTION_ATTRIBUTE, "BOOLEAN", np.zeros(len(self._blocks), bool))

    def run_step(self, mesh: Mesh) -> None:
        """Add the next attribute, which Blender fills with zeros, or else write the next blocks."""
        if not self._pending_storages:
            self._write_next_blocks(mesh)
            return
        storage = self._pending_storages.popleft()
        if storage.attribute_name not in mesh.attributes:
            mesh.attributes.new(storage.attribute_name, storage.data_type, "POINT")

    def _get_array(self, mesh: Mesh, storage: _ColumnStorage) -> np.ndarray:
        if storage not in self._staged_arrays:
            view = view_attribute(mesh.attributes[storage.attribute_name], np.dtype(storage.dtype))
            if view is not None:
                return view
            self._staged_arrays[storage] = np.empty(len(self._blocks), storage.dtype)
        return self._staged_arrays[storage]

    def _write_block(self, arrays: dict[str, np.ndarray], row_slice: slice) -> None:
        block = self._blocks.read(row_slice)
        if self._origin != core.ZERO_ORIGIN:
            block = block.with_file_positions(block.file_positions - self._origin)
        columns = {name: arrays[storage.attribute_name] for name, storage in self._column_storages.items()}
        core.copy_to_columns(block.rows, columns, row_slice)
        positions = block.positions
        positions[~np.isfinite(positions)] = 0
        srgb = block.base_colors if self._srgb is None else self._srgb[row_slice]
        arrays["position"][row_slice] = positions
        arrays[COLOR_ATTRIBUTE][row_slice] = _compute_vertex_colors(srgb, block.opacity_logits)
        arrays[_SCHEMA_CODE_ATTRIBUTE][row_slice] = self._schema_code

    def _pop_slices(self, deadline: float) -> Iterator[slice]:
        yield self._pending_slices.popleft()
        while self._pending_slices and time.monotonic() < deadline:
            yield self._pending_slices.popleft()

    def _write_next_blocks(self, mesh: Mesh) -> None:
        """Write blocks on several threads for about `_STEP_SECONDS`, and return once those threads have ended."""
        arrays = {storage.attribute_name: self._get_array(mesh, storage) for storage in self._storages}
        row_slices = self._pop_slices(time.monotonic() + _STEP_SECONDS)
        with np.errstate(all="ignore"):
            list(core.map_in_threads(partial(self._write_block, arrays), row_slices))
        if not self._pending_slices:
            for storage, values in self._staged_arrays.items():
                _write_attribute(mesh, storage.attribute_name, storage.data_type, values)


def create_mesh(
    blocks: core.LazyRows[core.Splats], name: str, origin: core.Origin | None = None
) -> core.Coroutine[Mesh]:
    """Create a mesh, a few blocks at each step, so that the asset is never in memory twice."""
    schema = blocks.read_first().to_schema()
    if origin is None:
        origin = yield from _choose_origin(blocks, schema)
    srgb = None
    if not schema.has_columns(core.SH_DC_COLUMNS):  # the range of RGB columns is inferred from all rows
        srgb = yield from core.run_in_thread(lambda: blocks.read_all().base_colors)
    writer = _MeshWriter(blocks, schema, origin, srgb)
    mesh = bpy.data.meshes.new(name)
    mesh_uid = mesh.session_uid
    try:
        writer.add_vertices(mesh)
        while writer.pending_count:
            mesh[_PROGRESS_KEY] = writer.pending_count
            yield 0
            mesh = find_mesh_by_uid(mesh_uid)
            # An undo may have deleted the mesh, or restored it with fewer attributes or blocks.
            if mesh is None or mesh.get(_PROGRESS_KEY) != writer.pending_count:
                raise core.SplatwardError(f"Undo interrupted the loading of {name}: import or fetch it again.")
            writer.run_step(mesh)
    except BaseException:
        if incomplete_mesh := find_mesh_by_uid(mesh_uid):
            bpy.data.meshes.remove(incomplete_mesh)
        raise
    del mesh[_PROGRESS_KEY]
    _activate_color_attribute(mesh)
    _write_metadata(mesh, schema, origin)
    mesh.update()
    logger.debug("Created the mesh %s with %d points and %d columns.", name, len(blocks), len(schema.column_names))
    return mesh


def _read_schema_codes(mesh: Mesh, schema: core.Splats) -> np.ndarray:
    if _SCHEMA_CODE_ATTRIBUTE not in mesh.attributes:
        return np.full(len(mesh.vertices), joined_meshes.compute_schema_code(schema))
    return _read_attribute(_get_required_attribute(mesh, _SCHEMA_CODE_ATTRIBUTE, "INT"))[:, 0]


@contextmanager
def _open_temporary_copy(mesh: Mesh) -> Iterator[Mesh]:
    """Yield a copy that shares the arrays of `mesh`, or `mesh` itself if no object uses it.

    Even reading an attribute gives a mesh its own array, while the undo history and the evaluated mesh keep the one
    that they shared. So reading the asset's own mesh would double its memory.
    """
    owner = next((obj for obj in bpy.data.objects if obj.data == mesh), None)
    if owner is None:
        yield mesh
        return
    try:
        yield owner.to_mesh()
    finally:
        owner.to_mesh_clear()


def _read_column(mesh: Mesh, column_name: str, output: np.ndarray) -> None:
    storage = _get_column_storage(column_name, output.dtype)
    attribute = _get_required_attribute(mesh, storage.attribute_name, storage.data_type)
    stored_values = output if output.dtype == storage.dtype else np.empty(len(output), storage.dtype)
    attribute.data.foreach_get("value", _to_buffer(stored_values, storage.data_type))
    if stored_values is not output:
        output[:] = stored_values


def read_columns(
    get_mesh: Callable[[], Mesh], column_names: Collection[str] | None = None
) -> core.Coroutine[core.Columns]:
    """Read the stored columns, or those in `column_names`, one at each step. The mesh must not be in Edit Mode."""
    mesh = get_mesh()
    if not len(mesh.vertices):
        raise core.SplatwardError(f"{mesh.name} has no points left.")
    schema = read_schema(mesh)
    schema_codes = _read_schema_codes(mesh, schema)
    schema = joined_meshes.widen_schema(schema, schema_codes, mesh.name)
    selected_names = [name for name in schema.column_names if column_names is None or name in column_names]
    dtype = np.dtype([(name, schema.rows.dtype[name]) for name in selected_names])
    columns = core.Columns.allocate(replace(schema, rows=np.empty(0, dtype)), len(schema_codes))
    for name, column in columns.values.items():
        with _open_temporary_copy(get_mesh()) as mesh_copy:
            _read_column(mesh_copy, name, column)
        yield 0
    if column_names is None:
        joined_meshes.reorder_sh_columns(columns.values, schema_codes)
    return columns


def copy_points(
    get_source: Callable[[], Mesh], get_target: Callable[[], Mesh], rows: np.ndarray
) -> core.Coroutine[None]:
    """Copy the selection of the source's `rows` [M], and each attribute that the target lacks, one at each step."""
    for name in [attribute.name for attribute in get_source().attributes]:
        attribute = get_source().attributes[name]
        is_copyable = attribute.domain == "POINT" and attribute.data_type in _ATTRIBUTE_FORMATS
        if is_copyable and name != "position" and name not in get_target().attributes:
            _write_attribute(get_target(), name, attribute.data_type, _read_attribute(attribute).take(rows, axis=0))
            yield 0
    source = get_source()
    target = get_target()
    write_selection(target, read_selection(source)[rows])
    _activate_color_attribute(target)
    for key, value in source.items():
        if key not in target:
            target[key] = value
    for material in source.materials:
        target.materials.append(material)


def write_positions(mesh: Mesh, positions: np.ndarray) -> None:
    """Set the vertex positions to `positions` [N, 3], in object space."""
    _write_attribute(mesh, "position", "FLOAT_VECTOR", positions)


def read_positions(mesh: Mesh) -> np.ndarray:
    """Return the vertex positions [N, 3] in object space. In Edit Mode, they lack the edits that are not flushed."""
    positions = np.empty((len(mesh.vertices), 3), np.float32)
    if mesh.is_editmode:  # where attributes are empty; this is slower
        mesh.vertices.foreach_get("co", positions.ravel())
    elif len(positions):
        mesh.attributes["position"].data.foreach_get("vector", positions.ravel())
    return positions


def read_selection(mesh: Mesh) -> np.ndarray:
    """Return Edit Mode's vertex selection [N]."""
    if _SELECTION_ATTRIBUTE not in mesh.attributes:
        return np.zeros(len(mesh.vertices), bool)
    return _read_attribute(mesh.attributes[_SELECTION_ATTRIBUTE])[:, 0]


def write_selection(mesh: Mesh, selection_mask: np.ndarray) -> None:
    """Set Edit Mode's vertex selection to `selection_mask` [N]."""
    _write_attribute(mesh, _SELECTION_ATTRIBUTE, "BOOLEAN", selection_mask)
    mesh.update()
