"""GaussianSplats3D's .ksplat: sections of Gaussians, whose positions may be offsets from their buckets' centers."""

import struct
from typing import NamedTuple

import numpy as np

from ..scene.activated_splats import ActivatedSplats, LazySplats, concatenate_splats
from .quantization import MAX_UINT8, compute_log_scales, dequantize
from .validation import DamagedDataError, check_gaussian_count, check_indices, unpack_array, unpack_struct

_FILE_HEADER_SIZE = 4096
_SECTION_HEADER_SIZE = 1024
_FILE_HEADER_LAYOUT = struct.Struct("<2B2xI8xIH14x2f")
_SECTION_HEADER_LAYOUT = struct.Struct("<4IfH2xI4x2IH")
_BUCKET_SIZE_DTYPE = np.dtype("<u4")
_SH_BAND_SIZES = (3, 5, 7)
# These replace a header field that is zero.
_DEFAULT_SH_LIMIT = 1.5
_DEFAULT_POSITION_RANGE = 32767


class _FileHeader(NamedTuple):
    major_version: int
    minor_version: int
    section_count: int
    gaussian_count: int
    compression_level: int
    sh_minimum: float
    sh_maximum: float


class _SectionHeader(NamedTuple):
    gaussian_count: int
    capacity: int  # rows that the section occupies
    bucket_size: int  # Gaussians in a full bucket
    bucket_count: int
    bucket_width: float
    bytes_per_bucket: int
    position_range: int  # quantization levels from a bucket's center to its edge
    full_bucket_count: int
    partial_bucket_count: int
    sh_degree: int


class _AttributeTypes(NamedTuple):
    position: str
    scale_and_rotation: str
    sh: str


_TYPES_BY_COMPRESSION_LEVEL = (
    _AttributeTypes("<f4", "<f4", "<f4"),
    _AttributeTypes("<u2", "<f2", "<f2"),
    _AttributeTypes("<u2", "<f2", "u1"),
)


def _parse_file_header(data: bytes) -> _FileHeader:
    header = _FileHeader(*unpack_struct(_FILE_HEADER_LAYOUT, data, "the header"))
    if header.major_version != 0 or header.minor_version < 1:
        raise DamagedDataError(f"The header's version must be 0.1, not {header.major_version}.{header.minor_version}.")
    if header.compression_level >= len(_TYPES_BY_COMPRESSION_LEVEL):
        raise DamagedDataError(f"The header's compression level must be 0, 1 or 2, not {header.compression_level}.")
    if not header.section_count:
        raise DamagedDataError("The header's section count must be positive, not 0.")
    check_gaussian_count(header.gaussian_count, len(data))
    return header


def _parse_section_header(data: bytes, index: int) -> _SectionHeader:
    offset = _FILE_HEADER_SIZE + index * _SECTION_HEADER_SIZE
    section = _SectionHeader(*unpack_struct(_SECTION_HEADER_LAYOUT, data, f"the header of section {index}", offset))
    if section.sh_degree > len(_SH_BAND_SIZES):
        raise DamagedDataError(f"The SH degree of section {index} must be from 0 to 3, not {section.sh_degree}.")
    if section.gaussian_count > section.capacity:
        raise DamagedDataError(
            f"Section {index} counts {section.gaussian_count:,} Gaussians, and its capacity is {section.capacity:,}."
        )
    return section


def _create_row_dtype(compression_level: int, sh_degree: int) -> np.dtype:
    types = _TYPES_BY_COMPRESSION_LEVEL[compression_level]
    return np.dtype(
        [
            ("position", types.position, (3,)),
            ("scale", types.scale_and_rotation, (3,)),
            ("rotation", types.scale_and_rotation, (4,)),
            ("rgba", "u1", (4,)),
            *((f"sh_band_{band}", types.sh, (3, _SH_BAND_SIZES[band])) for band in range(sh_degree)),
        ]
    )


def _decode_bucket_positions(data: bytes, offset: int, section: _SectionHeader, levels: np.ndarray) -> np.ndarray:
    """Return the positions [N, 3] of the quantized offsets `levels` [N, 3], in the section that starts at `offset`."""
    partial_sizes = unpack_array(_BUCKET_SIZE_DTYPE, section.partial_bucket_count, data, "the bucket sizes", offset)
    centers = unpack_array("<f4", 3 * section.bucket_count, data, "the bucket centers", offset + partial_sizes.nbytes)
    full_sizes = np.full(min(section.full_bucket_count, section.bucket_count), section.bucket_size)
    bucket_ends = np.concatenate([full_sizes, partial_sizes]).cumsum()
    bucket_indices = np.searchsorted(bucket_ends, np.arange(len(levels)), "right")
    check_indices(bucket_indices, section.bucket_count, "bucket indices")
    position_range = section.position_range or _DEFAULT_POSITION_RANGE
    step_size = np.float32(section.bucket_width / 2 / position_range)
    return centers.reshape(-1, 3)[bucket_indices] + (levels - position_range) * step_size


def _decode_sh_rest(rows: np.ndarray, header: _FileHeader, sh_degree: int) -> np.ndarray:
    """Return the SH coefficients [N, K, 3] of `rows`."""
    bands = [np.empty((len(rows), 3, 0), np.float32), *(rows[f"sh_band_{band}"] for band in range(sh_degree))]
    sh_rest: np.ndarray = np.concatenate(bands, axis=2, dtype=np.float32).transpose(0, 2, 1)
    if _TYPES_BY_COMPRESSION_LEVEL[header.compression_level].sh != "u1":
        return sh_rest
    minimum = header.sh_minimum or -_DEFAULT_SH_LIMIT
    maximum = header.sh_maximum or _DEFAULT_SH_LIMIT
    return minimum + sh_rest / MAX_UINT8 * (maximum - minimum)


def _decode_section(data: bytes, header: _FileHeader, index: int, offset: int) -> tuple[ActivatedSplats, int]:
    """Return the Gaussians of the section that starts at `offset`, and the offset of the next section."""
    section = _parse_section_header(data, index)
    row_dtype = _create_row_dtype(header.compression_level, section.sh_degree)
    rows_offset = offset + _BUCKET_SIZE_DTYPE.itemsize * section.partial_bucket_count
    rows_offset += section.bytes_per_bucket * section.bucket_count
    rows = unpack_array(row_dtype, section.gaussian_count, data, f"the rows of section {index}", rows_offset)
    positions = rows["position"].astype(np.float32)
    if header.compression_level and len(rows):
        positions = _decode_bucket_positions(data, offset, section, positions)
    rgba = dequantize(rows["rgba"])
    cloud = ActivatedSplats(
        positions=positions,
        quats=rows["rotation"].astype(np.float32),
        log_scales=compute_log_scales(rows["scale"]),
        opacities=rgba[:, 3],
        base_colors=rgba[:, :3],
        sh_rest=_decode_sh_rest(rows, header, section.sh_degree),
    )
    return cloud, rows_offset + section.capacity * row_dtype.itemsize


def decode(data: bytes) -> LazySplats:
    """Decode a .ksplat file, and concatenate its sections."""
    header = _parse_file_header(data)
    offset = _FILE_HEADER_SIZE + header.section_count * _SECTION_HEADER_SIZE
    clouds = []
    for index in range(header.section_count):
        cloud, offset = _decode_section(data, header, index, offset)
        clouds.append(cloud)
    return concatenate_splats(clouds).to_lazy_rows()
