"""Niantic's SPZ: one byte stream for each attribute, compressed with gzip up to version 3 and with Zstandard in 4."""

import gzip
import io
import logging
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..lazy_rows import LazyRows
from ..notices import Notice, NoticeCode
from ..scene.activated_splats import ActivatedSplats, LazySplats
from ..scene.origin import get_sample_rows
from ..scene.spherical_harmonics import SH_C0, count_sh_rest_coefficients
from ..scene.splats import UP_AXIS_COMMENT
from ..scene.transforms import transform_splats
from . import parallel_gzip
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
from .validation import (
    DamagedDataError,
    UnsupportedDataError,
    catch_library_errors,
    check_gaussian_count,
    unpack_struct,
)

SIGNATURE = b"NGSP"

_HEADER_LAYOUT = struct.Struct("<4sIIBBBx")
_READABLE_VERSIONS = (1, 2, 3, 4)
_ZSTANDARD_VERSION = 4
_WRITTEN_VERSION = 3  # more viewers read it than version 4
_MAX_STORED_SH_DEGREE = 4
_ANTIALIASED_FLAG = 0x01
_EXTENSIONS_FLAG = 0x02
_LOD_TREE_FLAG = 0x80  # Spark's: opacities are halved, and each row's child count and first child follow the SH

# In version 4, the extension records lie between the header and a table of the streams' sizes.
_TABLE_OFFSET_LAYOUT = struct.Struct("<I")
_TABLE_ENTRY_LAYOUT = struct.Struct("<Q8x")
_ZSTANDARD_HEADER_SIZE = 32

# Gzip comments, which other readers skip. Niantic's library warns of an extension record, so none is written.
_UNROTATED_COMMENT = b"Splatward: RUB\0"
_ROTATED_COMMENT = b"Splatward: RUB, turned from RDF\0"  # it is rotated back on reading, so that its cameras still fit

_READ_SIZE = 1 << 18  # bytes
_MAX_RECORD_BYTES = 1 << 20
_RECORD_LAYOUT = struct.Struct("<3I")  # the type, the payload's size, and the payload's first word
_RECORD_HEADER_SIZE = 8
_COORDINATE_SYSTEM_RECORD_TYPE = 0xADBE0003
# The directions of x, y and z in each system, numbered from 1: right or left, down or up, forward or back.
_COORDINATE_SYSTEMS = (
    "LDB", "RDB", "LUB", "RUB", "LDF", "RDF", "LUF", "RUF", "LFD", "RFD", "LFU", "RFU", "LBD", "RBD", "LBU", "RBU",
)  # fmt: skip
_SPZ_COORDINATE_SYSTEM = "RUB"
_PLY_COORDINATE_SYSTEM = "RDF"
_OPPOSITE_PLY_DIRECTIONS = "LUB"
_PLY_TO_SPZ_AXIS = 0  # the two systems differ by 180° about X
_UNKNOWN_UP_AXIS_NOTICE = Notice(
    "The SPZ does not state its axes, and is taken to have +Y up. If it is upside down, set `up` to -y.",
    NoticeCode.UNKNOWN_UP_AXIS,
)

_POSITION_MAGNITUDE_BITS = 22.999  # just under the 23 of a signed 24-bit integer, so that rounding can't overflow
_MAX_FRACTIONAL_BITS = 22
_INT24_DTYPE = np.dtype([("low", "<u2"), ("high", "i1")])
_MIN_POSITION_MAGNITUDE = 1e-9
_COLOR_GAIN = 0.15 / SH_C0
_LOG_SCALE_OFFSET = 10
_LOG_SCALE_LEVELS_PER_UNIT = 16
_MIN_MEDIAN_LOG_SCALE = -9
_MAX_QUAT_LEVEL = 511
_QUAT_SIGN_BIT = 512
_SH_ZERO_LEVEL = 128
_MAX_OPAQUE_LEAF_OPACITY = 128.5 / MAX_UINT8  # a tree stores an opacity of 1 as level 128, slightly over a half

logger = logging.getLogger(__name__)


class _Header(NamedTuple):
    signature: bytes
    version: int
    gaussian_count: int
    sh_degree: int
    fractional_bits: int  # of the fixed-point positions
    flags: int


class _Contents(NamedTuple):
    header: _Header
    streams: Mapping[str, bytes | memoryview]  # by the names of `_compute_stream_sizes`
    extension_records: bytes


class _EncodedBlock(NamedTuple):
    positions: np.ndarray  # [N, 3]: their fixed point depends on the other blocks
    magnitude: float  # of the largest coordinate
    streams: list[bytes]  # those that follow the positions


class StoredSpz(NamedTuple):
    """An SPZ's Gaussians in the axes that they are stored in."""

    clouds: LazySplats
    coordinate_system: str | None  # such as "RUB", if an extension record states it


def _parse_header(data: bytes, file_size: int) -> _Header:
    header = _Header(*unpack_struct(_HEADER_LAYOUT, data, "the SPZ header"))
    logger.debug("The SPZ has %s.", header)
    if header.signature != SIGNATURE:
        raise DamagedDataError(f"The SPZ header must start with {SIGNATURE!r}, not {header.signature!r}.")
    if header.sh_degree > _MAX_STORED_SH_DEGREE:
        raise DamagedDataError(f"The header's SH degree must be from 0 to 4, not {header.sh_degree}.")
    if header.version not in _READABLE_VERSIONS:
        raise UnsupportedDataError(f"The SPZ has version {header.version}, and Splatward reads versions 1 to 4.")
    known_flags = _ANTIALIASED_FLAG | _EXTENSIONS_FLAG
    if header.version < _ZSTANDARD_VERSION:
        known_flags |= _LOD_TREE_FLAG
    unknown_flags = [f"0x{1 << bit:02x}" for bit in range(8) if header.flags & ~known_flags & (1 << bit)]
    if unknown_flags:
        raise UnsupportedDataError(
            f"The SPZ has the unknown flag {' and '.join(unknown_flags)}, which may change its values: export a PLY."
        )
    check_gaussian_count(header.gaussian_count, file_size)
    return header


def _compute_stream_sizes(header: _Header) -> dict[str, int]:
    """Return the size in bytes of each attribute's stream, in the file's order."""
    row_sizes = {
        "positions": 6 if header.version == 1 else 9,
        "opacities": 1,
        "colors": 3,
        "scales": 3,
        "rotations": 3 if header.version < 3 else 4,
        "sh": 3 * count_sh_rest_coefficients(header.sh_degree),
    }
    if header.flags & _LOD_TREE_FLAG:
        row_sizes |= {"child_counts": 2, "first_children": 4}
    return {name: row_size * header.gaussian_count for name, row_size in row_sizes.items()}


def _read_bytes(source: io.BufferedIOBase, size: int) -> bytes:
    with catch_library_errors("the gzip stream", gzip.BadGzipFile, zlib.error, EOFError):
        return source.read(size)


def _read_stream(source: io.BufferedIOBase, size: int) -> memoryview:
    """Read up to `size` bytes. A single read would hold two more copies of them."""
    buffer = np.empty(size, np.uint8).data
    offset = 0
    while data := _read_bytes(source, min(size - offset, _READ_SIZE)):
        buffer[offset : offset + len(data)] = data
        offset += len(data)
    return buffer[:offset]


def _decompress_zstandard(data: bytes, size: int) -> bytes:
    try:
        import zstandard
    except ImportError:  # Blender comes with it, unless a Linux distribution built that Blender
        raise UnsupportedDataError("An SPZ of version 4 needs the system's python3-zstandard package.") from None
    with catch_library_errors("a Zstandard stream", zstandard.ZstdError):
        return zstandard.ZstdDecompressor().stream_reader(data).read(size)


def _read_zstandard_contents(data: bytes, header: _Header) -> _Contents:
    (table_offset,) = unpack_struct(_TABLE_OFFSET_LAYOUT, data, "the SPZ header", _HEADER_LAYOUT.size)
    sizes = _compute_stream_sizes(header)
    stored_names = [name for name, size in sizes.items() if size]
    streams = dict.fromkeys(sizes, b"")
    offset = table_offset + _TABLE_ENTRY_LAYOUT.size * len(stored_names)
    for index, name in enumerate(stored_names):
        entry_offset = table_offset + _TABLE_ENTRY_LAYOUT.size * index
        (compressed_size,) = unpack_struct(_TABLE_ENTRY_LAYOUT, data, "the table of streams", entry_offset)
        streams[name] = _decompress_zstandard(data[offset : offset + compressed_size], sizes[name])
        offset += compressed_size
    return _Contents(header, streams, data[_ZSTANDARD_HEADER_SIZE:table_offset])


def _read_contents(data: bytes) -> _Contents:
    """Decompress an SPZ, and check that each of its streams is complete."""
    is_gzipped = data.startswith(parallel_gzip.SIGNATURE)
    source = gzip.GzipFile(fileobj=io.BytesIO(data)) if is_gzipped else io.BytesIO(data)
    header = _parse_header(_read_bytes(source, _HEADER_LAYOUT.size), len(data))
    sizes = _compute_stream_sizes(header)
    if header.version < _ZSTANDARD_VERSION:
        streams = {name: _read_stream(source, size) for name, size in sizes.items()}
        contents = _Contents(header, streams, _read_bytes(source, _MAX_RECORD_BYTES))
    elif is_gzipped:
        raise UnsupportedDataError("The SPZ has version 4 and is inside a gzip file: decompress it once.")
    else:
        contents = _read_zstandard_contents(data, header)
    for name, stream in contents.streams.items():
        if len(stream) != sizes[name]:
            raise DamagedDataError(f"The stream {name!r} must have {sizes[name]:,} bytes, not {len(stream):,}.")
    return contents


def _find_coordinate_system(records: bytes) -> str | None:
    """Return the coordinate system that Adobe's extension record states, or None."""
    offset = 0
    while offset + _RECORD_LAYOUT.size <= len(records):
        record_type, payload_size, system_number = _RECORD_LAYOUT.unpack_from(records, offset)
        if record_type == _COORDINATE_SYSTEM_RECORD_TYPE and 1 <= system_number <= len(_COORDINATE_SYSTEMS):
            return _COORDINATE_SYSTEMS[system_number - 1]
        offset += _RECORD_HEADER_SIZE + payload_size
    return None


def _decode_positions(stream: np.ndarray, header: _Header) -> np.ndarray:
    if header.version == 1:
        return stream.view("<f2").astype(np.float32).reshape(-1, 3)
    fields = stream.view(_INT24_DTYPE)
    integers = (fields["high"].astype(np.int32) << 16) | fields["low"]
    return integers.astype(np.float32).reshape(-1, 3) * 2.0**-header.fractional_bits


def _decode_quats(stream: np.ndarray, version: int) -> np.ndarray:
    """Return wxyz quaternions [N, 4]. The file stores xyz up to version 2, and the smallest three of xyzw after it."""
    if version < 3:
        xyz = stream.reshape(-1, 3) / np.float32(MAX_UINT8 / 2) - 1
        w = np.sqrt((1 - np.square(xyz).sum(1)).clip(0))
        return np.column_stack([w, xyz])
    fields = unpack_bits(stream.view("<u4"), QUAT_BIT_WIDTHS)
    components = dequantize(fields[:, 1:] & _MAX_QUAT_LEVEL, _MAX_QUAT_LEVEL)
    components *= 1 - dequantize(fields[:, 1:] & _QUAT_SIGN_BIT, _QUAT_SIGN_BIT // 2)  # 1 or -1
    return decode_smallest_three(fields[:, 0], components)[:, [3, 0, 1, 2]]


def _select_leaves(tree: ActivatedSplats, child_counts: np.ndarray) -> ActivatedSplats:
    """Return the finest level of a level-of-detail tree, at its true opacity."""
    leaves = tree.take(np.flatnonzero(child_counts == 0))
    opacities = 2 * leaves.opacities
    opacities = np.where(leaves.opacities < _MAX_OPAQUE_LEAF_OPACITY, np.minimum(opacities, 1), opacities)
    notice = f"The SPZ is a level-of-detail tree: its {len(leaves):,} leaves are read, without their parents."
    return replace(leaves, opacities=opacities, reader_notices=(notice,))


def _decode_streams(streams: dict[str, np.ndarray], header: _Header) -> ActivatedSplats:
    """Decode the flat uint8 `streams` of some rows."""
    sh_shape = (len(streams["opacities"]), count_sh_rest_coefficients(header.sh_degree), 3)
    sh_rest = dequantize(streams["sh"].reshape(sh_shape), _SH_ZERO_LEVEL)
    sh_rest -= 1
    return ActivatedSplats(
        positions=_decode_positions(streams["positions"], header),
        quats=_decode_quats(streams["rotations"], header.version),
        log_scales=dequantize(streams["scales"].reshape(-1, 3), _LOG_SCALE_LEVELS_PER_UNIT) - _LOG_SCALE_OFFSET,
        opacities=dequantize(streams["opacities"]),
        base_colors=0.5 + (dequantize(streams["colors"].reshape(-1, 3)) - 0.5) / _COLOR_GAIN,
        sh_rest=sh_rest,
        antialiased=bool(header.flags & _ANTIALIASED_FLAG),
    )


def decode_as_stored(data: bytes) -> StoredSpz:
    """Decode an SPZ without converting its axes."""
    header, streams, extension_records = _read_contents(data)
    count = header.gaussian_count
    tables = {
        name: np.frombuffer(stream, np.uint8).reshape(count, len(stream) // max(count, 1))
        for name, stream in streams.items()
    }

    def decode_rows(row_slice: slice) -> ActivatedSplats:
        return _decode_streams({name: table[row_slice].ravel() for name, table in tables.items()}, header)

    clouds = LazyRows(count, decode_rows)
    if header.flags & _LOD_TREE_FLAG:
        clouds = _select_leaves(clouds.read_all(), np.frombuffer(streams["child_counts"], "<u2")).to_lazy_rows()
    return StoredSpz(clouds, _find_coordinate_system(extension_records) if header.flags & _EXTENSIONS_FLAG else None)


def _convert_to_ply_axes(cloud: ActivatedSplats, coordinate_system: str) -> ActivatedSplats:
    matrix = np.diag([0.0, 0, 0, 1])
    for axis, direction in enumerate(coordinate_system):
        if direction in _PLY_COORDINATE_SYSTEM:
            matrix[_PLY_COORDINATE_SYSTEM.index(direction), axis] = 1
        else:
            matrix[_OPPOSITE_PLY_DIRECTIONS.index(direction), axis] = -1
    splats = cloud.to_splats()
    converted_cloud = ActivatedSplats.from_splats(transform_splats(splats, matrix))
    return replace(converted_cloud, reader_notices=splats.reader_notices)


def decode(data: bytes) -> LazySplats:
    """Decode an SPZ. Producers disagree on the axes, so the values are converted only if the file states its axes."""
    clouds, coordinate_system = decode_as_stored(data)
    if data.startswith(_ROTATED_COMMENT, parallel_gzip.HEADER_SIZE):
        return clouds.map(lambda cloud: cloud.rotate_180_degrees(_PLY_TO_SPZ_AXIS))
    if data.startswith(_UNROTATED_COMMENT, parallel_gzip.HEADER_SIZE):
        coordinate_system = _SPZ_COORDINATE_SYSTEM
    if coordinate_system is None:
        clouds = clouds.map(
            lambda cloud: replace(cloud, reader_notices=(*cloud.reader_notices, _UNKNOWN_UP_AXIS_NOTICE))
        )
        coordinate_system = _SPZ_COORDINATE_SYSTEM
    if coordinate_system == _SPZ_COORDINATE_SYSTEM:
        return clouds.map(lambda cloud: replace(cloud, comments=[f"{UP_AXIS_COMMENT}+y"]))
    if coordinate_system == _PLY_COORDINATE_SYSTEM:
        return clouds
    return _convert_to_ply_axes(clouds.read_all(), coordinate_system).to_lazy_rows()


def _select_fractional_bits(magnitude: float) -> int:
    """Return the most fractional bits with which a coordinate of `magnitude` fits in a signed 24-bit integer."""
    spare_bits = _POSITION_MAGNITUDE_BITS - np.log2(max(magnitude, _MIN_POSITION_MAGNITUDE))
    if spare_bits < 0:
        raise UnsupportedDataError(
            f"A coordinate of {magnitude:.3g} is outside the range of SPZ: move the asset to the origin, and crop it."
        )
    return int(min(spare_bits, _MAX_FRACTIONAL_BITS))


def _check_scales_are_resolvable(log_scales: np.ndarray) -> None:
    """Check the `log_scales` [M, 3] of a sample of the Gaussians."""
    median_log_scale = np.median(log_scales.max(axis=1))
    if median_log_scale < _MIN_MEDIAN_LOG_SCALE:
        raise UnsupportedDataError(
            f"The median Gaussian's scale is {np.exp(median_log_scale):.2g}, and SPZ needs at least"
            f" {np.exp(_MIN_MEDIAN_LOG_SCALE):.2g}: scale the asset up."
        )


def _encode_positions(positions: np.ndarray, fractional_bits: int) -> bytes:
    """Return `positions` [N, 3] in 24-bit fixed point."""
    integers = np.rint(positions * 2.0**fractional_bits).astype(np.int32).ravel()
    fields = np.empty(len(integers), _INT24_DTYPE)
    fields["low"] = integers  # the cast keeps the low 16 bits
    fields["high"] = integers >> 16
    return fields.view(np.uint8).tobytes()


def _encode_quats(quats: np.ndarray) -> np.ndarray:
    largest_indices, components = encode_smallest_three(quats[:, [1, 2, 3, 0]])
    levels = quantize(np.abs(components), _MAX_QUAT_LEVEL)
    sign_bits = (components < 0).astype(np.uint32)
    levels |= sign_bits * _QUAT_SIGN_BIT
    return pack_bits([largest_indices, *levels.T], QUAT_BIT_WIDTHS)


def _encode_sh_rest(sh_rest: np.ndarray) -> np.ndarray:
    levels = sh_rest * np.float32(_SH_ZERO_LEVEL)
    levels += _SH_ZERO_LEVEL + 0.5
    return levels.clip(0, MAX_UINT8, out=levels).astype(np.uint8)


def _encode_block(cloud: ActivatedSplats) -> _EncodedBlock:
    streams = [
        quantize(cloud.opacities),
        quantize((cloud.base_colors - 0.5) * _COLOR_GAIN + 0.5),
        quantize((cloud.log_scales + _LOG_SCALE_OFFSET) * (_LOG_SCALE_LEVELS_PER_UNIT / MAX_UINT8)),
        _encode_quats(cloud.quats),
        _encode_sh_rest(cloud.sh_rest),
    ]
    magnitude = float(np.abs(cloud.positions).max())
    return _EncodedBlock(cloud.positions, magnitude, [np.ascontiguousarray(stream).tobytes() for stream in streams])


def encode(clouds: LazySplats, *, is_y_up: bool = False) -> Iterator[bytes]:
    """Return the consecutive parts of an SPZ, whose axes have +Y up. Unless `is_y_up`, `clouds` have -Y up."""
    if not is_y_up:
        clouds = clouds.map(lambda cloud: cloud.rotate_180_degrees(_PLY_TO_SPZ_AXIS))
    blocks = list(clouds.map(_encode_block))
    fractional_bits = _select_fractional_bits(max(block.magnitude for block in blocks))
    sample = clouds.read(get_sample_rows(len(clouds)))
    _check_scales_are_resolvable(sample.log_scales)
    flags = _ANTIALIASED_FLAG if sample.antialiased else 0
    header = _HEADER_LAYOUT.pack(SIGNATURE, _WRITTEN_VERSION, len(clouds), sample.sh_degree, fractional_bits, flags)
    sections = [
        [header, *(_encode_positions(block.positions, fractional_bits) for block in blocks)],
        *zip(*(block.streams for block in blocks), strict=True),
    ]
    return parallel_gzip.compress(sections, _UNROTATED_COMMENT if is_y_up else _ROTATED_COMMENT)
