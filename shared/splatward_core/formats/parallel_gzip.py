"""A gzip encoder (RFC 1952) that deflates its input in chunks on several threads, as pigz does."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ..lazy_rows import map_in_threads

SIGNATURE = b"\x1f\x8b"
HEADER_SIZE = 10

_HEADER_LAYOUT = struct.Struct("<2sBB4xxB")  # the signature, the method, the flags and the operating system
_TRAILER_LAYOUT = struct.Struct("<II")  # the CRC-32 and the size, modulo 2^32
_COMMENT_FLAG = 0x10
_UNKNOWN_SYSTEM = 255
_FINAL_BLOCK = b"\x03\x00"  # an empty deflate block, with the flag that ends the stream
_COMPRESSION_LEVEL = 2
_WINDOW_SIZE = 1 << zlib.MAX_WBITS
_MIN_CHUNK_SIZE = 1 << 18  # bytes: each chunk starts a new Huffman table
_PROBE_SIZE = 1 << 13  # bytes at each end of a chunk, from which its strategy is selected


class _Chunk(NamedTuple):
    data: bytes
    window: bytes  # the input that precedes it, to which its matches may refer


def _deflate(data: bytes, window: bytes, strategy: int) -> bytes:
    """Return raw deflate blocks that end at a byte boundary, so that the next chunk's can follow."""
    compressor = zlib.compressobj(_COMPRESSION_LEVEL, wbits=-zlib.MAX_WBITS, strategy=strategy, zdict=window)
    return compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)


def _measure_probes(chunk: _Chunk, strategy: int) -> int:
    """Return the deflated size of the two ends of `chunk`."""
    head = _deflate(chunk.data[:_PROBE_SIZE], chunk.window, strategy)
    tail = _deflate(chunk.data[-_PROBE_SIZE:], chunk.data[-_PROBE_SIZE - _WINDOW_SIZE : -_PROBE_SIZE], strategy)
    return len(head) + len(tail)


def _deflate_chunk(chunk: _Chunk) -> bytes:
    """Deflate `chunk`. The search for matches takes two thirds of the time, so it is skipped where it saves nothing."""
    strategy = min((zlib.Z_HUFFMAN_ONLY, zlib.Z_DEFAULT_STRATEGY), key=partial(_measure_probes, chunk))
    return _deflate(chunk.data, chunk.window, strategy)


def _iterate_chunks(sections: Sequence[Sequence[bytes]]) -> Iterator[_Chunk]:
    window = b""
    for parts in sections:
        data = b""
        for index, part in enumerate(parts):
            data += part
            if data and (len(data) >= _MIN_CHUNK_SIZE or index == len(parts) - 1):
                yield _Chunk(data, window)
                window = (window + data[-_WINDOW_SIZE:])[-_WINDOW_SIZE:]
                data = b""


def compress(sections: Sequence[Sequence[bytes]], comment: bytes) -> Iterator[bytes]:
    """Yield the consecutive parts of a gzip file with one member.

    Args:
        sections: The input. Each section is a sequence of parts with similar statistics, and no chunk spans two.
        comment: The header's comment, with its terminating null byte.
    """
    yield _HEADER_LAYOUT.pack(SIGNATURE, zlib.DEFLATED, _COMMENT_FLAG, _UNKNOWN_SYSTEM) + comment
    checksum = 0
    size = 0
    for data, deflated in map_in_threads(lambda chunk: (chunk.data, _deflate_chunk(chunk)), _iterate_chunks(sections)):
        checksum = zlib.crc32(data, checksum)
        size += len(data)
        yield deflated
    yield _FINAL_BLOCK + _TRAILER_LAYOUT.pack(checksum, size % 2**32)
