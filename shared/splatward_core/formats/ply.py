"""The 3DGS PLY. The header's own lines are kept, so that an unchanged asset is written back bit for bit."""

import io
import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import BinaryIO, cast

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty

from ..errors import FileFormatError
from ..scene.activated_splats import LazySplats
from ..scene.spherical_harmonics import MAX_SH_DEGREE, count_sh_rest_coefficients
from ..scene.splats import (
    POSITION_COLUMNS,
    RGB_COLUMNS,
    ROTATION_COLUMNS,
    SCALE_COLUMNS,
    SH_DC_COLUMNS,
    Splats,
    create_record_array,
    list_sh_rest_columns,
)
from . import blender_ply, compressed_ply
from .ply_elements import EXPORT_REMEDY, encode_elements, get_keyword, parse_schema, read_elements, read_header

_SH_DEGREE_COMMENT = "SH degree: "  # Brush writes it
_SH_REST_PREFIX = "f_rest_"
_KEPT_KEYWORDS = ("comment", "obj_info", "element", "property")

logger = logging.getLogger(__name__)


def _compute_stored_sh_degree(column_names: Iterable[str]) -> int:
    """Return the highest SH degree for which there are enough f_rest columns."""
    coefficient_count = sum(name.startswith(_SH_REST_PREFIX) for name in column_names) // 3
    return math.isqrt(coefficient_count + 1) - 1


def _limit_sh_degree(splats: Splats) -> Splats:
    """Drop the SH bands above `MAX_SH_DEGREE`. f_rest is channel-major, so green's and blue's columns are renamed."""
    degree = _compute_stored_sh_degree(splats.column_names)
    if degree <= MAX_SH_DEGREE:
        return splats
    kept_count = count_sh_rest_coefficients(MAX_SH_DEGREE)
    names_by_channel = np.reshape(list_sh_rest_columns(count_sh_rest_coefficients(degree)), (3, -1))
    kept_names = names_by_channel[:, :kept_count].ravel().tolist()
    new_names = dict(zip(kept_names, list_sh_rest_columns(kept_count), strict=True))
    names = [name for name in splats.column_names if name in new_names or not name.startswith(_SH_REST_PREFIX)]
    rows = create_record_array({new_names.get(name, name): splats.rows[name] for name in names})
    if f"{_SH_DEGREE_COMMENT}{degree}" in splats.comments:
        splats = splats.with_comment(_SH_DEGREE_COMMENT, str(MAX_SH_DEGREE))
    notice = f"The file has SH of degree {degree}, which is cut to {MAX_SH_DEGREE}."
    return replace(splats, rows=rows, reader_notices=(notice,))


def _check_gaussian_columns(ply: PlyData, file_name: str) -> None:
    """Check that the vertex element of `ply` has the columns of a Gaussian."""
    columns = ply["vertex"].properties if "vertex" in ply else ()
    names = {column.name for column in columns}
    if names.issuperset(blender_ply.VERTEX_COLUMNS):
        names = set(blender_ply.get_original_names(names).values())
    if names.isdisjoint(("opacity", *SCALE_COLUMNS, *ROTATION_COLUMNS)):
        content = "a mesh" if "face" in ply else "a plain point cloud"
        raise FileFormatError(
            f"{file_name} is {content} and holds no Gaussians (no opacity or scale): {EXPORT_REMEDY}."
        )
    has_only_rgb = names.issuperset(RGB_COLUMNS) and names.isdisjoint(SH_DC_COLUMNS)
    color_names = RGB_COLUMNS if has_only_rgb else SH_DC_COLUMNS
    # 2DGS stores only two scales.
    required_names = (*POSITION_COLUMNS, *color_names, "opacity", *SCALE_COLUMNS[:2], *ROTATION_COLUMNS)
    missing_names = [name for name in required_names if name not in names]
    if missing_names:
        raise FileFormatError(f"{file_name} lacks the columns {', '.join(missing_names)}: {EXPORT_REMEDY}.")
    sh_names = {name for name in names if name.startswith(_SH_REST_PREFIX)}
    coefficient_count = count_sh_rest_coefficients(_compute_stored_sh_degree(names))
    if sh_names != set(list_sh_rest_columns(coefficient_count)):
        raise FileFormatError(
            f"{file_name} has {len(sh_names)} f_rest columns, which fits no SH degree: {EXPORT_REMEDY}."
        )
    list_names = [column.name for column in columns if isinstance(column, PlyListProperty)]
    if list_names:
        raise FileFormatError(f"{file_name} stores a list, {list_names[0]}, on each Gaussian: {EXPORT_REMEDY}.")


def _load_rows(element: PlyElement, stream: BinaryIO, *, memory_map: bool) -> np.ndarray:
    """Return the little-endian rows of `element`."""
    dtype = element.dtype("<")
    if memory_map and element.data.dtype == dtype:
        return element.data
    if isinstance(element.data, np.memmap) and element.data.dtype == dtype:
        # Copying from the memory map would make the file resident too, and so double the peak memory.
        rows = np.empty(len(element.data), dtype)
        stream.seek(element.data.offset)
        if cast(io.BufferedIOBase, stream).readinto(rows.view(np.uint8).data) == rows.nbytes:
            return rows
        raise FileFormatError("The file was truncated while it was read: try again.")
    rows = element.data.view(np.ndarray).astype(dtype, copy=False)
    # The copy releases the file, which may then change. numpy copies bytes faster than it copies fields.
    return np.array(rows.view(np.uint8)).view(dtype)


def read_ply(stream: BinaryIO, file_name: str, *, memory_map: bool = False) -> Splats | LazySplats:
    """Read a PLY of Gaussians, which may have no rows. A compressed PLY gives `LazySplats`.

    `file_name` is for error messages. With `memory_map`, the rows may be left in the file.
    """
    header = read_header(stream, file_name)
    lines = blender_ply.rename_columns(header.lines)
    schema = parse_schema(lines)
    is_compressed = "chunk" in schema.ply and "vertex" in schema.ply
    if not is_compressed:
        _check_gaussian_columns(schema.ply, file_name)
    elements = read_elements(stream, lines, schema, file_name)
    element_names = [element.name for element in elements]
    logger.debug("%s has the PLY elements %s.", file_name, element_names)
    if is_compressed:
        comments = [line.strip()[len("comment ") :] for line in lines if get_keyword(line) == "comment"]
        return compressed_ply.decode({element.name: element.data for element in elements}, comments)
    vertex_index = element_names.index("vertex")
    splats = Splats(
        rows=_load_rows(elements[vertex_index], stream, memory_map=memory_map),
        header=tuple(line for line in lines if get_keyword(line) in _KEPT_KEYWORDS),
        newline=header.newline,
        leading_elements=encode_elements(elements[:vertex_index]),
        trailing_elements=encode_elements(elements[vertex_index + 1 :]),
    )
    if len(splats) and splats.has_columns(blender_ply.VERTEX_COLUMNS):
        splats = blender_ply.restore_asset(splats)
    return _limit_sh_degree(splats)


def _create_header_lines(splats: Splats, row_count: int) -> list[str]:
    """Return the header lines that were read, with those of the vertex element rewritten only if they are stale."""
    element_line = f"element vertex {row_count}"
    _, *property_lines = PlyElement.describe(splats.rows, "vertex").header.splitlines()
    lines = list(splats.header)
    start = next((index for index, line in enumerate(lines) if line.split()[:2] == ["element", "vertex"]), None)
    if start is None:
        return [*lines, element_line, *property_lines]
    if int(lines[start].split()[2]) != row_count:
        lines[start] = element_line
    vertex_lines = list(takewhile(lambda line: get_keyword(line) != "element", lines[start + 1 :]))
    stored_dtype = parse_schema(["format ascii 1.0", element_line, *vertex_lines]).ply["vertex"].dtype("<")
    if stored_dtype != splats.rows.dtype:
        comment_lines = [line for line in vertex_lines if get_keyword(line) != "property"]
        lines[start + 1 : start + 1 + len(vertex_lines)] = comment_lines + property_lines
    return lines


def write_ply_blocks(schema: Splats, row_count: int, blocks: Iterable[np.ndarray], stream: BinaryIO) -> None:
    """Write a binary little-endian PLY with the `row_count` rows of `blocks`, and with everything else of `schema`."""
    lines = ["ply", "format binary_little_endian 1.0", *_create_header_lines(schema, row_count), "end_header", ""]
    stream.write(schema.newline.join(lines).encode("utf-8", "surrogateescape"))
    stream.write(schema.leading_elements)
    for rows in blocks:
        stream.write(np.ascontiguousarray(rows).view(np.uint8).data)
    stream.write(schema.trailing_elements)
