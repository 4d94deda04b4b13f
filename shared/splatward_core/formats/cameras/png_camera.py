"""The camera of a rendered view, stored in a text chunk of its PNG file. See https://www.w3.org/TR/png-3/#11textinfo."""

import json
import struct
import zlib
from collections.abc import Iterator

from ...errors import FileFormatError, SplatwardError
from ...scene.camera import Camera
from .cameras_json import parse_camera, serialize_camera

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEADER = struct.Struct(">I4s")  # the length of the data, and the type
_CHECKSUM = struct.Struct(">I")
_TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")  # An editor that keeps the text may rewrite it as any of these.
_KEYWORD = b"splatward-camera\0"
_VERSION = 1
_MAX_TEXT_BYTES = 4096


def _iterate_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the data of each complete chunk, or nothing if `content` is not a PNG."""
    if not content.startswith(_SIGNATURE):
        return
    offset = len(_SIGNATURE)
    while offset + _CHUNK_HEADER.size <= len(content):
        length, chunk_type = _CHUNK_HEADER.unpack_from(content, offset)
        start = offset + _CHUNK_HEADER.size
        offset = start + length + _CHECKSUM.size
        if offset <= len(content):
            yield chunk_type, content[start : start + length]


def _encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return _CHUNK_HEADER.pack(len(data), chunk_type) + data + _CHECKSUM.pack(zlib.crc32(chunk_type + data))


def _is_camera_chunk(chunk_type: bytes, data: bytes) -> bool:
    return chunk_type in _TEXT_CHUNK_TYPES and data.startswith(_KEYWORD)


def _decode_text(chunk_type: bytes, data: bytes) -> bytes:
    text = data.removeprefix(_KEYWORD)
    is_compressed = chunk_type == b"zTXt"
    if is_compressed:
        text = text[1:]  # skips the compression method
    elif chunk_type == b"iTXt":
        is_compressed = text.startswith(b"\1")
        text = text[2:].split(b"\0", 2)[-1]  # skips the flag, the method, the language and the translated keyword
    if is_compressed:
        return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES)
    return text[:_MAX_TEXT_BYTES]


def embed_camera(png: bytes, camera: Camera) -> bytes:
    """Return `png` with `camera`, which must be in the asset's file coordinates, instead of any camera that it had."""
    chunks = [chunk for chunk in _iterate_chunks(png) if not _is_camera_chunk(*chunk)]
    if not chunks:
        raise FileFormatError("The image is not a PNG, so it can't hold a camera.")
    entry = serialize_camera(camera)
    del entry["img_name"]  # It can be the name of a private photograph, and users upload these images.
    text = json.dumps({"version": _VERSION, "camera": entry}).encode()
    chunks.insert(1, (b"tEXt", _KEYWORD + text))  # IHDR must be the first chunk.
    return _SIGNATURE + b"".join(_encode_chunk(*chunk) for chunk in chunks)


def read_embedded_camera(content: bytes, name: str = "The image") -> Camera | None:
    """Return the camera in the image file `content`, or None if it has none. Errors refer to the image as `name`."""
    chunk = next((chunk for chunk in _iterate_chunks(content) if _is_camera_chunk(*chunk)), None)
    if chunk is None:
        return None
    try:
        record = json.loads(_decode_text(*chunk))
        if record["version"] <= _VERSION:
            return parse_camera(record["camera"])
    except (SplatwardError, ValueError, KeyError, TypeError, RecursionError, zlib.error) as error:
        raise FileFormatError(f"{name} has a damaged camera in its metadata: save it without metadata.") from error
    raise FileFormatError(f"{name} has a camera from a newer Splatward (version {record['version']}): update this one.")
