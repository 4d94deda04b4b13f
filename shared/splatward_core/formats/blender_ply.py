"""An asset saved by Blender's own Stanford PLY exporter, which writes each vertex and then each of its attributes.

x, y and z appear twice: first the vertex in Blender's world, then the center that the other columns belong to.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..scene.camera_rig import compute_z_up_rotation
from ..scene.splats import ANTIALIASED_COMMENT, POSITION_COLUMNS, RGB_COLUMNS, Splats, create_record_array
from ..scene.transform_estimation import apply_vertex_transforms

VERTEX_COLUMNS = ("blender_vertex_x", "blender_vertex_y", "blender_vertex_z")
_KIND_COLUMN = "splat_kind"  # the add-on's: 4 × (1 + its flags) + the SH degree
_KIND_STRIDE = 4
_KIND_LIMIT = 256
_ANTIALIASED_FLAG = 0b100
_DERIVED_COLUMNS = (*VERTEX_COLUMNS, *RGB_COLUMNS, "alpha", _KIND_COLUMN)
_ATTRIBUTE_PREFIX = "ply_"  # the add-on's, on every column that is not one of a Gaussian's own
_STOCK_EXPORT_NOTICE = (
    "The file is from Blender's Stanford PLY exporter, which drops the asset's comments, protection marker and map"
    " offset. File > Export > Gaussian Splats keeps them."
)


def rename_columns(lines: list[str]) -> list[str]:
    """Give distinct names to the header's columns if x, y and z appear twice, and return other headers unchanged."""
    line_indices: dict[str, list[int]] = {axis: [] for axis in POSITION_COLUMNS}
    is_vertex_element = False
    for index, line in enumerate(lines):
        words = line.split()
        if words[:1] == ["element"]:
            is_vertex_element = words[1:2] == ["vertex"]
        elif words[:1] == ["property"] and is_vertex_element and words[-1] in line_indices:
            line_indices[words[-1]].append(index)
    if any(len(indices) != 2 for indices in line_indices.values()):
        return lines
    renamed_lines = list(lines)
    for axis, new_name in zip(POSITION_COLUMNS, VERTEX_COLUMNS, strict=True):
        first_index = line_indices[axis][0]
        renamed_lines[first_index] = lines[first_index].rstrip().removesuffix(axis) + new_name
    return renamed_lines


def get_original_names(names: Iterable[str]) -> dict[str, str]:
    """Map each exported column that the asset's own file had to its name there."""
    return {name: name.removeprefix(_ATTRIBUTE_PREFIX) for name in names if name not in _DERIVED_COLUMNS}


def _is_antialiased(splats: Splats) -> bool:
    """Return whether the first row's `splat_kind` has the anti-aliasing flag."""
    kind = splats.rows[_KIND_COLUMN][0] if splats.has_columns([_KIND_COLUMN]) else 0
    if not _KIND_STRIDE <= kind < _KIND_LIMIT:
        return False
    flags = int(kind) // _KIND_STRIDE - 1
    return bool(flags & _ANTIALIASED_FLAG)


def restore_asset(splats: Splats) -> Splats:
    """Return the asset as it stood in Blender, with its own columns and with -Y up."""
    columns = {original: splats.rows[name] for name, original in get_original_names(splats.column_names).items()}
    notices = (*splats.reader_notices, _STOCK_EXPORT_NOTICE)
    restored = replace(splats, rows=create_record_array(columns), reader_notices=notices)
    if _is_antialiased(splats):
        restored = restored.with_comment(ANTIALIASED_COMMENT, "")
    world_to_file = np.eye(4)
    world_to_file[:3, :3] = compute_z_up_rotation(restored.up).T
    return apply_vertex_transforms(restored, splats.get_columns(VERTEX_COLUMNS), world_to_file)[0]
