"""Morton (Z-order) codes, which order points so that neighbors in the sequence are neighbors in space."""

import numpy as np

from ..lazy_rows import run_on_row_slices

_BITS_PER_AXIS = 21  # three axes fit in a uint64
_CHUNK_BITS = 7  # a coordinate is interleaved in chunks of this many bits, by table lookup
_CHUNK_MASK = (1 << _CHUNK_BITS) - 1
# Entry i is i with two zero bits inserted between each pair of its bits.
_DILATED_CHUNKS = np.array(
    [sum(((chunk >> bit) & 1) << (3 * bit) for bit in range(_CHUNK_BITS)) for chunk in range(1 << _CHUNK_BITS)],
    np.uint64,
)


def compute_morton_codes(positions: np.ndarray) -> np.ndarray:
    """Return the uint64 codes [N] of `positions` [N, 3], quantized within their bounding cube."""
    minimum = np.array([coordinates.min() for coordinates in positions.T], float)
    maximum = np.array([coordinates.max() for coordinates in positions.T], float)
    cube_size = max((maximum - minimum).max(), 1e-30)
    codes = np.zeros(len(positions), np.uint64)

    def encode_rows(row_slice: slice) -> None:
        for axis, coordinates in enumerate(positions[row_slice].T):
            cells = ((coordinates.astype(float) - minimum[axis]) / cube_size * (2**_BITS_PER_AXIS - 1)).astype(np.intp)
            for first_bit in range(0, _BITS_PER_AXIS, _CHUNK_BITS):
                dilated_chunks = _DILATED_CHUNKS << np.uint64(3 * first_bit + axis)
                codes[row_slice] |= dilated_chunks.take((cells >> first_bit) & _CHUNK_MASK)

    run_on_row_slices(encode_rows, len(positions))
    return codes
