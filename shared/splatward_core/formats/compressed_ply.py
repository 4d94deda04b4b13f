"""PlayCanvas's compressed PLY: four packed words for each Gaussian, relative to the bounds of its chunk of 256."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib import recfunctions
from plyfile import PlyElement

from ..lazy_rows import LazyRows
from ..scene.activated_splats import ActivatedSplats, LazySplats
from ..scene.splats import create_record_array, list_sh_rest_columns
from .quantization import (
    MAX_UINT8,
    QUAT_BIT_WIDTHS,
    decode_smallest_three,
    dequantize,
    encode_smallest_three,
    pack_bits,
    quantize,
    unpack_bits,
)
from .validation import DamagedDataError

_CHUNK_SIZE = 256  # it divides the rows of a block, which is therefore encoded by itself
_VECTOR_BIT_WIDTHS = (11, 10, 11)
_RGBA_BIT_WIDTHS = (8, 8, 8, 8)
_MAX_QUAT_LEVEL = 1023
_WORD_COLUMNS = ("packed_position", "packed_rotation", "packed_scale", "packed_color")
# A chunk has a `min_` and a `max_` column for each of these.
_POSITION_BOUNDS = ("x", "y", "z")
_SCALE_BOUNDS = ("scale_x", "scale_y", "scale_z")
_COLOR_BOUNDS = ("r", "g", "b")
_LOG_SCALE_LIMIT = 20
_MIN_BOUNDS_EXTENT = 1e-30  # avoids a division by zero

_SH_COEFFICIENT_COUNTS = (3, 8, 15, 24)
_SH_LIMIT = 4
_SH_LEVELS_PER_UNIT = 32
_SH_ZERO_LEVEL = 128

_WORD_TYPES = ("uint32", "int32")
_BOUND_TYPES = ("float32", "float64", "int8", "uint8", "int16", "uint16", "int32", "uint32")


class _Bounds(NamedTuple):
    """The range of three values in each of C chunks."""

    minimum: np.ndarray  # [3, C]
    extent: np.ndarray  # [3, C]


def _compute_max_levels(bit_widths: tuple[int, ...]) -> np.ndarray:
    return (2 ** np.array(bit_widths) - 1).astype(np.float32)


def _check_columns(rows: np.ndarray, element_name: str, names: Iterable[str], type_names: tuple[str, ...]) -> None:
    """Check that `rows` have each of the columns `names`, with one of `type_names`."""
    for name in names:
        if name not in (rows.dtype.names or ()):
            raise DamagedDataError(f"The element {element_name!r} has no column {name!r}.")
        if rows.dtype[name].name not in type_names:
            raise DamagedDataError(
                f"The column {name!r} of the element {element_name!r} must be {type_names[0]},"
                f" not {rows.dtype[name].name}."
            )


def _read_bounds(chunks: np.ndarray, bound_names: tuple[str, ...]) -> _Bounds:
    minimum_names = [f"min_{name}" for name in bound_names]
    maximum_names = [f"max_{name}" for name in bound_names]
    _check_columns(chunks, "chunk", (*minimum_names, *maximum_names), _BOUND_TYPES)
    minimum = np.stack([chunks[name] for name in minimum_names])
    return _Bounds(minimum, np.stack([chunks[name] for name in maximum_names]) - minimum)


def _decode_bounded(
    words: np.ndarray, bit_widths: tuple[int, ...], bounds: _Bounds | None, chunk_indices: np.ndarray
) -> np.ndarray:
    """Unpack `words` [N] to fractions [N, len(bit_widths)], and map the first three to their chunks' `bounds`."""
    values = unpack_bits(words, bit_widths).T.astype(np.float32) / _compute_max_levels(bit_widths)[:, None]
    if bounds:
        values[:3] = bounds.minimum.take(chunk_indices, axis=1) + values[:3] * bounds.extent.take(chunk_indices, axis=1)
    return values.T


def _decode_quats(words: np.ndarray) -> np.ndarray:
    fields = unpack_bits(words, QUAT_BIT_WIDTHS)
    return decode_smallest_three(fields[:, 0], 2 * dequantize(fields[:, 1:], _MAX_QUAT_LEVEL) - 1)


def _get_sh_levels(sh_rows: np.ndarray | None, row_count: int) -> np.ndarray:
    """Return the levels [row_count, 3K] of the optional `sh` element."""
    if sh_rows is None:
        return np.empty((row_count, 0), np.uint8)
    if len(sh_rows) != row_count:
        raise DamagedDataError(f"The element 'sh' has {len(sh_rows):,} rows, and 'vertex' has {row_count:,}.")
    column_count = len(sh_rows.dtype.names or ())
    coefficient_count = column_count // 3
    if not coefficient_count or not row_count:
        return np.empty((row_count, 0), np.uint8)
    if coefficient_count not in _SH_COEFFICIENT_COUNTS:
        raise DamagedDataError(f"The element 'sh' has {column_count} columns, which fits no SH degree.")
    names = list_sh_rest_columns(coefficient_count)
    _check_columns(sh_rows, "sh", names, ("uint8",))
    return recfunctions.structured_to_unstructured(np.asarray(sh_rows)[names])


def _decode_sh_rest(levels: np.ndarray) -> np.ndarray:
    """Return the SH coefficients [N, K, 3] of `levels` [N, 3K]."""
    # A level decodes to the center of its interval, except that the first and the last decode to the limits.
    values = dequantize(levels, _SH_LEVELS_PER_UNIT)
    values += 0.5 / _SH_LEVELS_PER_UNIT - _SH_LIMIT
    if levels.min(initial=1) == 0 or levels.max(initial=0) == MAX_UINT8:
        values[levels == 0] = -_SH_LIMIT
        values[levels == MAX_UINT8] = _SH_LIMIT
    return values.reshape(len(levels), 3, levels.shape[1] // 3).transpose(0, 2, 1)


def decode(elements: dict[str, np.ndarray], comments: list[str]) -> LazySplats:
    """Decode the rows of a PLY's `elements`, which include "chunk" and "vertex"."""
    chunks = elements["chunk"]
    rows = np.asarray(elements["vertex"])
    if len(chunks) * _CHUNK_SIZE < len(rows):
        raise DamagedDataError(f"The element 'chunk' has {len(chunks):,} rows, too few for {len(rows):,} Gaussians.")
    _check_columns(rows, "vertex", _WORD_COLUMNS, _WORD_TYPES)
    position_bounds = _read_bounds(chunks, _POSITION_BOUNDS)
    scale_bounds = _read_bounds(chunks, _SCALE_BOUNDS)
    has_color_bounds = "min_r" in (chunks.dtype.names or ())  # early files have none
    color_bounds = _read_bounds(chunks, _COLOR_BOUNDS) if has_color_bounds else None
    sh_levels = _get_sh_levels(elements.get("sh"), len(rows))

    def decode_rows(row_slice: slice) -> ActivatedSplats:
        words = rows[row_slice]
        chunk_indices = np.arange(*row_slice.indices(len(rows))) // _CHUNK_SIZE
        rgba = _decode_bounded(words["packed_color"], _RGBA_BIT_WIDTHS, color_bounds, chunk_indices)
        return ActivatedSplats(
            positions=_decode_bounded(words["packed_position"], _VECTOR_BIT_WIDTHS, position_bounds, chunk_indices),
            quats=_decode_quats(words["packed_rotation"]),
            log_scales=_decode_bounded(words["packed_scale"], _VECTOR_BIT_WIDTHS, scale_bounds, chunk_indices),
            opacities=rgba[:, 3],
            base_colors=rgba[:, :3],
            sh_rest=_decode_sh_rest(sh_levels[row_slice]),
            comments=comments,
        )

    return LazyRows(len(rows), decode_rows)


def _normalize_by_chunk(values: np.ndarray, bound_names: tuple[str, ...]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return `values` [N, 3] as fractions [3, N] of their chunks' bounds, and the chunk columns with those bounds."""
    padding = np.repeat(values[-1:], -len(values) % _CHUNK_SIZE, axis=0)
    chunks = np.ascontiguousarray(np.concatenate([values, padding]).T).reshape(3, -1, _CHUNK_SIZE)
    minimum = chunks.min(axis=2)
    maximum = chunks.max(axis=2)
    columns = {f"min_{name}": column for name, column in zip(bound_names, minimum, strict=True)}
    columns |= {f"max_{name}": column for name, column in zip(bound_names, maximum, strict=True)}
    extent = (maximum - minimum).clip(_MIN_BOUNDS_EXTENT)
    fractions = (chunks - minimum[..., None]) / extent[..., None]
    return fractions.reshape(3, -1)[:, : len(values)], columns


def _encode_vectors(fractions: np.ndarray) -> np.ndarray:
    """Return the words [N] of `fractions` [3, N]."""
    return pack_bits(np.rint(fractions * _compute_max_levels(_VECTOR_BIT_WIDTHS)[:, None]), _VECTOR_BIT_WIDTHS)


def _encode_quats(quats: np.ndarray) -> np.ndarray:
    largest_indices, components = encode_smallest_three(quats)
    levels = quantize((components + 1) / 2, _MAX_QUAT_LEVEL)
    return pack_bits([largest_indices, *levels.T], QUAT_BIT_WIDTHS)


def _encode_sh_rest(sh_rest: np.ndarray) -> np.ndarray:
    """Return the rows of the `sh` element for `sh_rest` [N, K, 3]."""
    levels = sh_rest.transpose(0, 2, 1) * _SH_LEVELS_PER_UNIT
    levels += _SH_ZERO_LEVEL
    levels = levels.clip(0, MAX_UINT8, out=levels).astype(np.uint8, order="C")
    row_dtype = [(name, "u1") for name in list_sh_rest_columns(sh_rest.shape[1])]
    return levels.reshape(len(sh_rest), -1).view(row_dtype)[:, 0]


def _encode_elements(cloud: ActivatedSplats) -> dict[str, np.ndarray]:
    log_scales = cloud.log_scales.clip(-_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT)
    position_fractions, position_bounds = _normalize_by_chunk(cloud.positions, _POSITION_BOUNDS)
    scale_fractions, scale_bounds = _normalize_by_chunk(log_scales, _SCALE_BOUNDS)
    color_fractions, color_bounds = _normalize_by_chunk(cloud.base_colors, _COLOR_BOUNDS)
    words = {
        "packed_position": _encode_vectors(position_fractions),
        "packed_rotation": _encode_quats(cloud.quats),
        "packed_scale": _encode_vectors(scale_fractions),
        "packed_color": pack_bits([*quantize(color_fractions), quantize(cloud.opacities)], _RGBA_BIT_WIDTHS),
    }
    elements = {
        "chunk": create_record_array(position_bounds | scale_bounds | color_bounds),
        "vertex": create_record_array(words),
    }
    if cloud.sh_degree:
        elements["sh"] = _encode_sh_rest(cloud.sh_rest)
    return elements


def _encode_header(blocks: list[dict[str, np.ndarray]], comments: list[str]) -> bytes:
    lines = ["ply", "format binary_little_endian 1.0", *(f"comment {comment}" for comment in dict.fromkeys(comments))]
    for name, rows in blocks[0].items():
        _, *property_lines = PlyElement.describe(rows, name).header.splitlines()
        lines += [f"element {name} {sum(len(block[name]) for block in blocks)}", *property_lines]
    return "\n".join([*lines, "end_header", ""]).encode(errors="surrogateescape")


def encode(clouds: LazySplats) -> Iterator[bytes | memoryview]:
    """Yield the consecutive parts of a compressed PLY. In spatial order, each chunk's bounds are tight."""
    blocks = list(clouds.map(_encode_elements))
    yield _encode_header(blocks, clouds.read_first().list_header_comments())
    for name in blocks[0]:
        yield from (block[name].view(np.uint8).data for block in blocks)
