"""The compiled loops that blend sorted fragments on the CPU. They release the GIL.

A region is divided into blocks of `BLOCK_SIZE` pixels, each of which is one lane of a loop that compiles to SIMD
instructions. A block entry holds the blend weights of one Gaussian in one block.
"""

from typing import NamedTuple, Self

import numpy as np

from .compilation import compile_inline, compile_kernel
from .fragments import (
    BOX_COLUMN,
    CONIC_COLUMN,
    GAUSSIAN_ID_COLUMN,
    MAX_REGION_WIDTH,
    MEAN_COLUMN,
    OPACITY_COLUMN,
    Region,
    unpack_box,
)
from .intrinsics import count_set_bits, find_lowest_bit
from .kernel_math import blend_pixel, compute_alpha

_BLOCK_WIDTH = 8
_BLOCK_HEIGHT = 4
BLOCK_SIZE = _BLOCK_WIDTH * _BLOCK_HEIGHT
_BLOCK_COLUMN_COUNT = MAX_REGION_WIDTH // _BLOCK_WIDTH
_LANE_ROWS, _LANE_COLUMNS = np.divmod(np.arange(BLOCK_SIZE), _BLOCK_WIDTH)
LANE_CENTERS_X = _LANE_COLUMNS.astype(np.float32) + 0.5
LANE_CENTERS_Y = _LANE_ROWS.astype(np.float32) + 0.5
_LANE_BITS = (1 << np.arange(BLOCK_SIZE)).astype(np.uint32)
_ZERO = np.float32(0)


class BlockEntries(NamedTuple):
    """B block entries over V Gaussians, from front to back."""

    gaussian_ids: np.ndarray  # [V] indices into the scene
    local_ids: np.ndarray  # [B] indices into `gaussian_ids`
    block_ids: np.ndarray  # [B] row-major within the region
    lane_masks: np.ndarray  # [B] one bit for each weight that is not zero
    weights: np.ndarray  # [B, BLOCK_SIZE]

    @classmethod
    def allocate(cls, capacity: int) -> Self:
        """Return uninitialized arrays for `capacity` entries."""
        gaussian_ids, local_ids, block_ids, lane_masks = np.empty((4, capacity), np.uint32)
        return cls(gaussian_ids, local_ids, block_ids, lane_masks, np.empty((capacity, BLOCK_SIZE), np.float32))


def count_blocks(height: int) -> int:
    """Return the number of blocks in a region of `height` pixels."""
    return -(-height // _BLOCK_HEIGHT) * _BLOCK_COLUMN_COUNT


def convert_image_to_blocks(image: np.ndarray) -> np.ndarray:
    """Convert a region's `image` [H, W, C] to blocks [blocks, C, BLOCK_SIZE], in which the other lanes are zero."""
    height, width, channel_count = image.shape
    grid = np.zeros(
        (-(-height // _BLOCK_HEIGHT), _BLOCK_HEIGHT, _BLOCK_COLUMN_COUNT, _BLOCK_WIDTH, channel_count), np.float32
    )
    grid.reshape(-1, MAX_REGION_WIDTH, channel_count)[:height, :width] = image
    return grid.transpose(0, 2, 4, 1, 3).copy().reshape(-1, channel_count, BLOCK_SIZE)


def convert_blocks_to_image(blocks: np.ndarray) -> np.ndarray:
    """Convert `blocks` [blocks, C, BLOCK_SIZE] to an image [H, MAX_REGION_WIDTH, C], which includes the padding."""
    channel_count = blocks.shape[1]
    grid = blocks.reshape(-1, _BLOCK_COLUMN_COUNT, channel_count, _BLOCK_HEIGHT, _BLOCK_WIDTH)
    return grid.transpose(0, 3, 1, 4, 2).reshape(-1, MAX_REGION_WIDTH, channel_count)


@compile_inline
def get_block_origin(region: Region, block_id: int) -> tuple[np.int64, np.int64]:
    """Return the column and the row, in the image, of a block's first pixel."""
    region_left, _, region_top, _ = region
    block_row, block_column = divmod(np.int64(block_id), _BLOCK_COLUMN_COUNT)
    return region_left + block_column * _BLOCK_WIDTH, region_top + block_row * _BLOCK_HEIGHT


@compile_kernel
def find_active_bits(transmittances: np.ndarray, height: int) -> np.ndarray:
    """Return each row's mask [H] of the pixels whose transmittance is not zero."""
    active_bits = np.empty(height, np.uint64)
    for row in range(height):
        first_block_id = row // _BLOCK_HEIGHT * _BLOCK_COLUMN_COUNT
        first_lane = row % _BLOCK_HEIGHT * _BLOCK_WIDTH
        bits = np.uint64(0)
        for column in range(MAX_REGION_WIDTH):
            transmittance = transmittances[first_block_id + column // _BLOCK_WIDTH, first_lane + column % _BLOCK_WIDTH]
            bits |= np.uint64(transmittance > 0) << np.uint64(column)
        active_bits[row] = bits
    return active_bits


@compile_inline
def _blend_block(
    fragment: tuple[np.float32, ...],
    cutoff: np.float32,
    transmittances: np.ndarray,
    block_id: np.uint64,
    weights: np.ndarray,
    entry: np.uint64,
) -> tuple[np.uint32, np.uint32]:
    """Write the weights of one entry, and return the masks of the lanes that have a weight, and that stay active."""
    mean_x, mean_y, conic_xx, conic_xy, conic_yy, opacity = fragment  # The mean is relative to the block.
    weight_mask = np.uint32(0)
    active_mask = np.uint32(0)
    for lane in range(BLOCK_SIZE):
        dx = LANE_CENTERS_X[lane] - mean_x
        dy = LANE_CENTERS_Y[lane] - mean_y
        alpha = compute_alpha((conic_xx, conic_xy, conic_yy), opacity, dx, dy)
        weight, transmittance = blend_pixel(alpha, transmittances[block_id, lane])
        weights[entry, lane] = weight
        transmittances[block_id, lane] = transmittance if transmittance > cutoff else _ZERO
        weight_mask = np.uint32(weight_mask | _LANE_BITS[lane] * np.uint32(weight > _ZERO))
        active_mask = np.uint32(active_mask | _LANE_BITS[lane] * np.uint32(transmittance > cutoff))
    return weight_mask, active_mask


@compile_kernel
def blend_fragments(
    fragments: np.ndarray, region: Region, cutoff: np.float32, transmittances: np.ndarray, output: BlockEntries
) -> tuple[int, int, int]:
    """Blend the sorted `fragments` into the region's `transmittances` [blocks, BLOCK_SIZE], until `output` is full.

    A transmittance of at most `cutoff` becomes zero. The result counts the fragments used, the visible Gaussians and
    the entries.
    """
    region_left, _, region_top, _ = region
    gaussian_ids, local_ids, block_ids, lane_masks, weights = output
    integer_fragments = fragments.view(np.int32)
    is_active = np.ones(len(transmittances), np.bool_)
    visible_count = 0
    entry_count = 0
    for index in range(len(fragments)):
        if entry_count + len(transmittances) > len(weights):
            return index, visible_count, entry_count
        left, right, top, bottom = unpack_box(integer_fragments[index, BOX_COLUMN])
        first_entry = entry_count
        for block_row in range(top // _BLOCK_HEIGHT, (bottom - 1) // _BLOCK_HEIGHT + 1):
            for block_column in range(left // _BLOCK_WIDTH, (right - 1) // _BLOCK_WIDTH + 1):
                block_id = np.uint64(block_row * _BLOCK_COLUMN_COUNT + block_column)
                if not is_active[block_id]:
                    continue
                fragment = (
                    fragments[index, MEAN_COLUMN] - np.float32(region_left + block_column * _BLOCK_WIDTH),
                    fragments[index, MEAN_COLUMN + 1] - np.float32(region_top + block_row * _BLOCK_HEIGHT),
                    fragments[index, CONIC_COLUMN],
                    fragments[index, CONIC_COLUMN + 1],
                    fragments[index, CONIC_COLUMN + 2],
                    fragments[index, OPACITY_COLUMN],
                )
                entry = np.uint64(entry_count)  # An empty entry is overwritten, which avoids a mispredicted branch.
                lane_mask, active_mask = _blend_block(fragment, cutoff, transmittances, block_id, weights, entry)
                is_active[block_id] = active_mask != 0
                local_ids[entry] = visible_count
                block_ids[entry] = block_id
                lane_masks[entry] = lane_mask
                entry_count += lane_mask != 0
        gaussian_ids[visible_count] = integer_fragments[index, GAUSSIAN_ID_COLUMN]
        visible_count += entry_count > first_entry
    return len(fragments), visible_count, entry_count


@compile_kernel
def accumulate_rgba(entries: BlockEntries, colors: np.ndarray, blocks: np.ndarray) -> None:
    """Add `colors` [V, 3], clamped at zero, and alpha to `blocks` [blocks, 4, BLOCK_SIZE], times their weights."""
    _, local_ids, block_ids, _, weights = entries
    for entry in range(len(weights)):
        block_id = block_ids[entry]
        red = max(colors[local_ids[entry], 0], _ZERO)
        green = max(colors[local_ids[entry], 1], _ZERO)
        blue = max(colors[local_ids[entry], 2], _ZERO)
        for lane in range(BLOCK_SIZE):
            weight = weights[entry, lane]
            blocks[block_id, 0, lane] += weight * red
            blocks[block_id, 1, lane] += weight * green
            blocks[block_id, 2, lane] += weight * blue
            blocks[block_id, 3, lane] += weight


@compile_kernel
def list_pixel_entries(
    entries: BlockEntries, region: Region, image_width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pixel index, the local Gaussian index and the weight [E] of each weight that is not zero."""
    _, block_local_ids, block_ids, lane_masks, block_weights = entries
    count = np.int64(0)
    for lane_mask in lane_masks:
        count += np.int64(count_set_bits(lane_mask))
    pixel_ids = np.empty(count, np.int32)
    local_ids = np.empty(count, np.int32)
    weights = np.empty(count, np.float32)
    lane_offsets = _LANE_ROWS * image_width + _LANE_COLUMNS
    index = np.uint64(0)
    for entry in range(len(lane_masks)):
        block_left, block_top = get_block_origin(region, block_ids[entry])
        first_pixel = block_top * image_width + block_left
        local_id = block_local_ids[entry]
        bits = np.uint64(lane_masks[entry])
        while bits:
            lane = np.uint64(find_lowest_bit(bits))
            bits &= bits - np.uint64(1)
            pixel_ids[index] = first_pixel + lane_offsets[lane]
            local_ids[index] = local_id
            weights[index] = block_weights[entry, lane]
            index += np.uint64(1)
    return pixel_ids, local_ids, weights
