"""The compiled loops with which `numba_backend` creates fragments and backpropagates. They release the GIL."""

import math

import numpy as np

from ..projection import PACKED_COLUMN_COUNT
from .block_kernels import BLOCK_SIZE, LANE_CENTERS_X, LANE_CENTERS_Y, BlockEntries, get_block_origin
from .compilation import compile_kernel
from .fragments import (
    BOX_COLUMN,
    CONIC_COLUMN,
    FRAGMENT_COLUMN_COUNT,
    GAUSSIAN_ID_COLUMN,
    MEAN_COLUMN,
    OPACITY_COLUMN,
    Region,
    pack_box,
)
from .kernel_math import MAX_ALPHA, compute_alpha, compute_pixel_range, compute_squared_radius, is_drawable, read_row

GRADIENT_COLUMN_COUNT = PACKED_COLUMN_COUNT + 3  # the columns of `ProjectedGaussians.packed`, and then the color
_ZERO, _HALF, _ONE = map(np.float32, (0, 0.5, 1))


@compile_kernel
def compute_boxes(packed: np.ndarray, variances: np.ndarray, order: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return the sides [4, V] of the Gaussians' pixel boxes in `order` [V], which are empty if not drawable."""
    boxes = np.zeros((4, len(order)), np.int32)
    for rank, index in enumerate(order):
        mean_x, mean_y, conic_xx, conic_xy, conic_yy, opacity = packed[index]
        if not is_drawable((mean_x, mean_y), (conic_xx, conic_xy, conic_yy), opacity):
            continue
        squared_radius = compute_squared_radius(opacity)
        left, right = compute_pixel_range(mean_x, math.sqrt(squared_radius * variances[index, 0]), 0, width)
        top, bottom = compute_pixel_range(mean_y, math.sqrt(squared_radius * variances[index, 1]), 0, height)
        if left < right and top < bottom:
            for side, value in enumerate((left, right, top, bottom)):
                boxes[side, rank] = value
    return boxes


@compile_kernel
def create_fragments(
    packed: np.ndarray, order: np.ndarray, boxes: np.ndarray, ranks: np.ndarray, region: Region
) -> np.ndarray:
    """Return the fragments, without depths, of those Gaussians at `ranks` in `order` that overlap `region`."""
    region_left, region_right, region_top, region_bottom = region
    overlapping_ranks = np.empty(len(ranks) + 1, np.int64)
    count = 0
    for rank in ranks:
        overlapping_ranks[count] = rank
        count += (boxes[0, rank] < region_right) & (boxes[1, rank] > region_left)
    fragments = np.empty((count, FRAGMENT_COLUMN_COUNT), np.float32)
    integer_fragments = fragments.view(np.int32)
    for row, rank in enumerate(overlapping_ranks[:count]):
        for column in range(PACKED_COLUMN_COUNT):
            fragments[row, column] = packed[order[rank], column]
        integer_fragments[row, GAUSSIAN_ID_COLUMN] = order[rank]
        integer_fragments[row, BOX_COLUMN] = pack_box(
            max(boxes[0, rank], region_left) - region_left,
            min(boxes[1, rank], region_right) - region_left,
            max(boxes[2, rank], region_top) - region_top,
            min(boxes[3, rank], region_bottom) - region_top,
        )
    return fragments


@compile_kernel
def backpropagate_entries(
    entries: BlockEntries,
    region: Region,
    packed: np.ndarray,
    colors: np.ndarray,
    block_grads: np.ndarray,
    suffix_sums: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices [V] of the Gaussians in `entries`, and their gradients [V, GRADIENT_COLUMN_COUNT].

    `block_grads` [blocks, 4, BLOCK_SIZE] is the RGBA image's gradient. `suffix_sums` [blocks, BLOCK_SIZE] holds each
    pixel's sum of weight × weight_grad over the Gaussians that are still to come, and is updated.
    """
    gaussian_ids, local_ids, block_ids, _, weights = entries
    grads = np.zeros((len(gaussian_ids), GRADIENT_COLUMN_COUNT), np.float32)
    for entry in range(len(weights)):
        local_id = local_ids[entry]
        block_id = block_ids[entry]
        gaussian_id = gaussian_ids[local_id]
        block_left, block_top = get_block_origin(region, block_id)
        mean_x = packed[gaussian_id, MEAN_COLUMN] - np.float32(block_left)
        mean_y = packed[gaussian_id, MEAN_COLUMN + 1] - np.float32(block_top)
        conic_xx = packed[gaussian_id, CONIC_COLUMN]
        conic_xy = packed[gaussian_id, CONIC_COLUMN + 1]
        conic_yy = packed[gaussian_id, CONIC_COLUMN + 2]
        opacity = packed[gaussian_id, OPACITY_COLUMN]
        red, green, blue = read_row(colors, gaussian_id)

        red_grad = green_grad = blue_grad = _ZERO
        # These are the moments in dx and dy of the gradient of log(alpha).
        moment = moment_x = moment_y = moment_xx = moment_xy = moment_yy = _ZERO
        for lane in range(BLOCK_SIZE):
            weight = weights[entry, lane]
            weighted_red = weight * block_grads[block_id, 0, lane]
            weighted_green = weight * block_grads[block_id, 1, lane]
            weighted_blue = weight * block_grads[block_id, 2, lane]
            red_grad += weighted_red
            green_grad += weighted_green
            blue_grad += weighted_blue
            term = red * weighted_red + green * weighted_green + blue * weighted_blue
            term += weight * block_grads[block_id, 3, lane]
            suffix_sum = suffix_sums[block_id, lane] - term
            suffix_sums[block_id, lane] = suffix_sum

            dx = LANE_CENTERS_X[lane] - mean_x
            dy = LANE_CENTERS_Y[lane] - mean_y
            alpha = compute_alpha((conic_xx, conic_xy, conic_yy), opacity, dx, dy)
            has_gradient = (weight > _ZERO) & (alpha < np.float32(MAX_ALPHA))  # A clamped alpha has none.
            log_alpha_grad = term - suffix_sum * alpha / (_ONE - alpha) if has_gradient else _ZERO
            moment += log_alpha_grad
            moment_x += log_alpha_grad * dx
            moment_y += log_alpha_grad * dy
            moment_xx += log_alpha_grad * dx * dx
            moment_xy += log_alpha_grad * dx * dy
            moment_yy += log_alpha_grad * dy * dy

        mean_grads = (conic_xx * moment_x + conic_xy * moment_y, conic_xy * moment_x + conic_yy * moment_y)
        conic_grads = (-_HALF * moment_xx, -moment_xy, -_HALF * moment_yy)
        for column, grad in enumerate((*mean_grads, *conic_grads, moment / opacity, red_grad, green_grad, blue_grad)):
            grads[local_id, column] += grad
    return gaussian_ids.copy(), grads


@compile_kernel
def add_rows(values: np.ndarray, row_ids: np.ndarray, rows: np.ndarray) -> None:
    """Add `rows` [V, C] to the rows of `values` [N, C] at `row_ids` [V]."""
    for index, row_id in enumerate(row_ids):
        for column in range(GRADIENT_COLUMN_COUNT):
            values[row_id, column] += rows[index, column]
