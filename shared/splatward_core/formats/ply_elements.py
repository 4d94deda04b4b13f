"""The PLY container: its header lines and its elements, whose sizes are checked before plyfile reads them."""

import codecs
import io
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from plyfile import PlyData, PlyElement, PlyParseError

from ..errors import FileFormatError
from ..scene.splats import MAX_GAUSSIANS
from .validation import DamagedDataError, catch_library_errors, parse_integer

MAX_HEADER_BYTES = 1 << 20
EXPORT_REMEDY = "export it from your splat trainer as a 3DGS PLY"

_MAX_SIGNATURE_BYTES = 16
_STRUCTURE_KEYWORDS = ("format", "element", "property")
_PLYFILE_ERRORS = (PlyParseError, ValueError, OverflowError)  # the last two come from numpy's conversions


class PlyHeader(NamedTuple):
    lines: list[str]  # those between "ply" and "end_header"
    newline: str


class PlySchema(NamedTuple):
    """What a header declares."""

    ply: PlyData  # its elements, with no rows
    row_counts: list[int]  # of each element


class _HeaderReplacingStream:
    """An open PLY whose header has been read, which plyfile sees with a plain ASCII header in front of its data."""

    def __init__(self, header: bytes, stream: BinaryIO, data_size: int) -> None:
        self._header = io.BytesIO(header)
        self._stream = stream
        self._data_size = data_size

    def read(self, size: int = -1) -> bytes:
        # A list property declares its own length, and Python allocates the whole size that is requested.
        return self._header.read(size) or self._stream.read(min(size, self._data_size))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def get_keyword(line: str) -> str:
    """Return the first word of a header line, or "" if it is blank."""
    words = line.split(maxsplit=1)
    return words[0] if words else ""


def read_header(stream: BinaryIO, file_name: str) -> PlyHeader:
    """Read the header, and leave `stream` at the start of the data."""
    signature_line = stream.readline(_MAX_SIGNATURE_BYTES)
    if not signature_line:
        raise FileFormatError(f"{file_name} is empty: copy or export it again.")
    if signature_line.removeprefix(codecs.BOM_UTF8).strip() != b"ply":
        raise FileFormatError(f"{file_name} is not a PLY file, nor of another splat format: {EXPORT_REMEDY}.")
    lines = []
    while (line := stream.readline(MAX_HEADER_BYTES)).strip() != b"end_header":
        if not line or stream.tell() > MAX_HEADER_BYTES:
            raise DamagedDataError(f"The header has no end_header line in its first {stream.tell():,} bytes.")
        lines.append(line.rstrip(b"\r\n").decode("utf-8", "surrogateescape"))
    return PlyHeader(lines, "\r\n" if signature_line.endswith(b"\r\n") else "\n")


def _encode_ascii_header(lines: list[str]) -> bytes:
    """Return a header with only the lines that plyfile needs, since it refuses a comment that is not ASCII."""
    structure_lines = [line for line in lines if get_keyword(line) in _STRUCTURE_KEYWORDS]
    return "\n".join(["ply", *structure_lines, "end_header", ""]).encode("ascii", "replace")


def parse_schema(lines: list[str]) -> PlySchema:
    """Parse header `lines` without reading any row."""
    row_counts = []
    lines_without_rows = []
    for line in lines:
        if get_keyword(line) == "element":
            count_text = line.split()[-1]
            row_count = parse_integer(count_text, f"row count in the header line {line!r:.80}")
            if row_count < 0:
                raise DamagedDataError(f"The row count in the header line {line!r:.80} is negative.")
            row_counts.append(row_count)
            line = line.rstrip().removesuffix(count_text) + "0"
        lines_without_rows.append(line)
    stream = io.BytesIO(_encode_ascii_header(lines_without_rows))
    with catch_library_errors("the header", *_PLYFILE_ERRORS):
        ply = PlyData.read(stream, mmap=False)
    return PlySchema(ply, row_counts)


def _check_data_size(schema: PlySchema, data_size: int, file_name: str) -> None:
    """Check that `data_size` bytes can hold the declared rows."""
    min_size = 0
    for element, row_count in zip(schema.ply, schema.row_counts, strict=True):
        if row_count > MAX_GAUSSIANS:
            raise FileFormatError(f"{file_name} claims {row_count:,} rows, and the limit is {MAX_GAUSSIANS:,}.")
        dtypes = [np.dtype(column.dtype()) for column in element.properties]
        # A list, or a number in text, takes at least one byte.
        min_row_size = sum(1 if schema.ply.text or dtype.hasobject else dtype.itemsize for dtype in dtypes)
        min_size += row_count * max(min_row_size, 1)
    if min_size > data_size:
        raise FileFormatError(
            f"{file_name} is cut short: it has {data_size:,} bytes of data where its header needs {min_size:,},"
            " so copy or export it again."
        )


def _read_text_elements(schema: PlySchema, stream: BinaryIO) -> list[PlyElement]:
    """Read an ASCII PLY. numpy parses the vertex element, about fifty times faster than plyfile would."""
    nonblank_lines = filter(bytes.strip, stream)
    elements = []
    for element, row_count in zip(schema.ply, schema.row_counts, strict=True):
        row_lines = islice(nonblank_lines, row_count)
        description = f"the element {element.name!r:.80}"
        if element.name == "vertex" and row_count:
            dtype = element.dtype("<")
            with catch_library_errors(description, ValueError, OverflowError):
                element.data = np.loadtxt(row_lines, dtype, ndmin=1)
            if len(element.data) < row_count:
                raise DamagedDataError(f"The element 'vertex' ends after {len(element.data):,} of {row_count:,} rows.")
            elements.append(element)
        else:
            header_lines = ["format ascii 1.0", f"element {element.name} {row_count}", *map(str, element.properties)]
            element_stream = io.BytesIO(b"".join([_encode_ascii_header(header_lines), *row_lines]))
            with catch_library_errors(description, *_PLYFILE_ERRORS):
                elements += PlyData.read(element_stream).elements
    return elements


def read_elements(stream: BinaryIO, lines: list[str], schema: PlySchema, file_name: str) -> list[PlyElement]:
    """Read the elements that follow the header `lines`. The rows of a binary PLY are memory-mapped if possible."""
    data_offset = stream.tell()
    data_size = stream.seek(0, io.SEEK_END) - data_offset
    stream.seek(data_offset)
    _check_data_size(schema, data_size, file_name)
    if schema.ply.text:
        return _read_text_elements(schema, stream)
    ply_stream = _HeaderReplacingStream(_encode_ascii_header(lines), stream, data_size)
    with catch_library_errors("the binary data", *_PLYFILE_ERRORS):
        return list(PlyData.read(ply_stream, mmap="r"))


def encode_elements(elements: list[PlyElement]) -> bytes:
    """Return the rows of `elements` as little-endian bytes, without a header."""
    stream = io.BytesIO()
    PlyData(elements, byte_order="<").write(stream)
    return stream.getvalue().partition(b"end_header\n")[2]
