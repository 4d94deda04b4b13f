"""Adds color tags to an MP4 file (ISO/IEC 14496-12). Without them, players guess the YCbCr matrix from the size."""

import io
import struct
from pathlib import Path
from typing import BinaryIO

_HEADER = struct.Struct(">I4s")  # a box's size and type
_LARGE_SIZE = struct.Struct(">Q")  # follows a header whose size is 1
# The boxes that enclose an H.264 sample entry, each with the bytes between its header and its children.
_BOX_PATH = ((b"moov", 0), (b"trak", 0), (b"mdia", 0), (b"minf", 0), (b"stbl", 0), (b"stsd", 8), (b"avc1", 78))
# The codes of ITU-T H.273: BT.709 primaries, the sRGB transfer function and the BT.601 matrix, in limited range.
_BT601_COLOR_BOX = _HEADER.pack(19, b"colr") + b"nclx" + struct.pack(">HHHB", 1, 13, 6, 0)


def _find_box(stream: BinaryIO, box_type: bytes, start: int, end: int) -> tuple[int, int] | None:
    """Return the offset and the size of the first box of `box_type` between `start` and `end`."""
    while start + _HEADER.size <= end:
        stream.seek(start)
        size, current_type = _HEADER.unpack(stream.read(_HEADER.size))
        if current_type == box_type:
            return start, size
        if size == 1:
            (size,) = _LARGE_SIZE.unpack(stream.read(_LARGE_SIZE.size))
        start += max(size, _HEADER.size)
    return None


def tag_as_bt601(path: Path) -> None:
    """Declare that the H.264 video at `path` holds sRGB colors under the BT.601 matrix.

    Nothing changes if it has tags, or if its index precedes its frames, whose offsets the new box would shift.
    """
    with path.open("r+b") as stream:
        file_size = stream.seek(0, io.SEEK_END)
        start = 0
        end = file_size
        boxes = []
        for box_type, field_size in _BOX_PATH:
            box = _find_box(stream, box_type, start, end)
            if box is None:
                return
            boxes.append(box)
            start = box[0] + _HEADER.size + field_size
            end = sum(box)
        if sum(boxes[0]) != file_size or _find_box(stream, b"colr", start, end):
            return
        stream.seek(end)
        remainder = stream.read()
        stream.seek(end)
        stream.write(_BT601_COLOR_BOX + remainder)
        for (offset, size), (box_type, _) in zip(boxes, _BOX_PATH, strict=True):
            stream.seek(offset)
            stream.write(_HEADER.pack(size + len(_BT601_COLOR_BOX), box_type))
