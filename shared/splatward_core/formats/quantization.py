"""The quantization and bit packing that several formats share."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

MAX_UINT8 = 255
MAX_UINT16 = 65535
QUAT_BIT_WIDTHS = (2, 10, 10, 10)  # a `SmallestThree` in one 32-bit word

_WORD_BITS = 32
_MAX_SMALLER_COMPONENT = np.float32(0.5**0.5)  # of a unit quaternion
_MIN_SCALE = 1e-13


class SmallestThree(NamedTuple):
    """Unit quaternions without their largest component, which is made positive and follows from the others."""

    largest_indices: np.ndarray  # [N]
    components: np.ndarray  # [N, 3], scaled to the range from -1 to 1


def quantize(values: np.ndarray, max_level: int = MAX_UINT8) -> np.ndarray:
    """Map `values` from 0 to 1 to the nearest integers from 0 to `max_level`."""
    levels = values * max_level
    levels += 0.5
    levels.clip(0, max_level, out=levels)
    return levels.astype(np.uint8 if max_level <= MAX_UINT8 else np.uint32)


def dequantize(levels: np.ndarray, max_level: int = MAX_UINT8) -> np.ndarray:
    """Return `levels` / `max_level` as float32."""
    return np.divide(levels, max_level, dtype=np.float32)


def encode_smallest_three(quats: np.ndarray) -> SmallestThree:
    """Drop the largest component of each of the unit `quats` [N, 4]."""
    columns = np.ascontiguousarray(quats.T)  # [4, N], so that each operation is vectorized
    magnitudes = np.abs(columns)
    is_smaller = magnitudes[:3] < magnitudes.max(axis=0)
    # Row k is true where the first of the largest components comes after component k.
    precedes_largest = np.stack([is_smaller[: index + 1].all(axis=0) for index in range(3)])
    largest_indices = precedes_largest.sum(axis=0, dtype=np.uint8)
    signs = np.sign(np.take_along_axis(columns, largest_indices[None], axis=0))
    components = columns[:3] * precedes_largest + columns[1:] * ~precedes_largest  # np.where branches, and is slower
    return SmallestThree(largest_indices, (components * signs / _MAX_SMALLER_COMPONENT).T)


def decode_smallest_three(largest_indices: np.ndarray, components: np.ndarray) -> np.ndarray:
    """Return the unit quaternions [N, 4] of the fields of a `SmallestThree`."""
    columns = np.multiply(components.T, _MAX_SMALLER_COMPONENT, order="C")  # [3, N]
    largest_components = np.sqrt((1 - np.square(columns).sum(axis=0)).clip(0))
    quats = np.zeros((4, len(components)), columns.dtype)
    indices = np.arange(4, dtype=largest_indices.dtype)[:, None]
    quats[:3] += columns * (indices[:3] < largest_indices)
    quats[1:] += columns * (indices[1:] > largest_indices)
    quats += largest_components * (indices == largest_indices)
    return quats.T


def pack_bits(fields: Iterable[np.ndarray], bit_widths: tuple[int, ...]) -> np.ndarray:
    """Pack `fields`, each [N], into 32-bit words [N], with the first field in the highest bits."""
    words = np.zeros(1, "<u4")
    for values, bit_width in zip(fields, bit_widths, strict=True):
        words = (words << bit_width) | values.astype("<u4")
    return words


def unpack_bits(words: np.ndarray, bit_widths: tuple[int, ...]) -> np.ndarray:
    """Unpack 32-bit `words` [N] into fields [N, len(bit_widths)], with the first field from the highest bits."""
    shifts = (_WORD_BITS - np.cumsum(bit_widths)).astype(np.uint32)
    masks = (1 << np.array(bit_widths, np.uint32)) - 1
    fields = (np.ascontiguousarray(words) >> shifts[:, None]) & masks[:, None]  # each field is contiguous
    return fields.T


def compute_log_scales(scales: np.ndarray) -> np.ndarray:
    """Return the logarithms of linear `scales`, which quantization may have rounded to zero."""
    return np.log(np.abs(scales.astype(np.float32)).clip(_MIN_SCALE))
