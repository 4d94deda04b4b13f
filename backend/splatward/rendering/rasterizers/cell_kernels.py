"""The compiled loops that cull, project, sort and shade for `cell_backend`. They release the GIL.

A cell holds `CELL_SIZE` neighboring Gaussians field by field, so that its projection compiles to SIMD instructions. A
region is a rectangle of the image, of which each row has one 64-bit mask of the pixels that are still active.
"""

import math

import numpy as np

from ..projection import CULLING_MARGIN_PIXELS, RADIUS_IN_SIGMAS
from .compilation import compile_inline, compile_kernel
from .fragments import (
    BOX_COLUMN,
    CONIC_COLUMN,
    DEPTH_COLUMN,
    FRAGMENT_COLUMN_COUNT,
    GAUSSIAN_ID_COLUMN,
    MAX_REGION_WIDTH,
    MEAN_COLUMN,
    OPACITY_COLUMN,
    Region,
    pack_box,
    unpack_box,
)
from .intrinsics import CACHE_LINE_BYTES, count_set_bits, find_lowest_bit, prefetch_bytes, prefetch_row
from .kernel_math import (
    KernelAxis,
    Scalar,
    Vector,
    compute_dot,
    compute_pixel_range,
    compute_squared_radius,
    is_finite,
    project_gaussian,
    read_row,
    read_vector,
    shade_gaussian,
    subtract_vectors,
    unpack_camera,
)

CELL_SIZE = 64
_LOW_BITS = np.array([(1 << count) - 1 for count in range(MAX_REGION_WIDTH + 1)], np.uint64)  # masks of `count` bits

# The first row of each field of a cell [CELL_FIELD_COUNT, CELL_SIZE].
MEAN_FIELD, QUAT_FIELD, SCALE_FIELD, OPACITY_FIELD, SQUARED_RADIUS_FIELD, CELL_FIELD_COUNT = 0, 3, 7, 10, 11, 12
# The columns of a cell's bounds: the bounding box of its means, and the largest radius of a Gaussian.
_CENTER, _HALF_EXTENT, _RADIUS, BOUNDS_COLUMN_COUNT = 0, 3, 6, 7

_CELL_LINE_COUNT = CELL_FIELD_COUNT * CELL_SIZE * np.float32().itemsize // CACHE_LINE_BYTES
_MORTON_BIT_COUNT = 10  # for each axis
_SPREAD_BITS = np.array([int(f"{value:b}", 8) for value in range(1 << _MORTON_BIT_COUNT)])  # abc becomes 00a00b00c
INDEX_BIT_COUNT = 30
_SIZE_CLASS_COUNT = 8
_LOG_SIZE_CLASS_RATIO = math.log(4)
_ROUNDING_MARGIN = 1e-5  # widens a cell's bounds, relative to its distance, to cover the float32 projection's error
_MAX_INSERTION_SORT_LENGTH = 32


@compile_inline
def _count_lower_bits(bits: np.uint64, position: int) -> np.int64:
    return np.int64(count_set_bits(bits & _LOW_BITS[position]))


@compile_inline
def _create_column_mask(start: int, end: int) -> np.uint64:
    return _LOW_BITS[np.uint64(end)] & ~_LOW_BITS[np.uint64(start)]


@compile_kernel
def compute_sort_keys(
    means: np.ndarray, log_scales: np.ndarray, center: np.ndarray, radius: float, typical_log_scale: float
) -> np.ndarray:
    """Return keys [N] that hold each Gaussian's size class, its Morton code and its index, from the high bits down.

    Space is contracted around `center` [3] by `radius`, so that distant outliers don't coarsen the grid.
    """
    keys = np.empty(len(means), np.int64)
    half_resolution = 1 << (_MORTON_BIT_COUNT - 1)
    for index in range(len(means)):
        log_ratio = max(read_row(log_scales, index)) - typical_log_scale
        key = np.int64(min(log_ratio / _LOG_SIZE_CLASS_RATIO, _SIZE_CLASS_COUNT - 1)) if log_ratio > 0 else 0
        key <<= 3 * _MORTON_BIT_COUNT
        for axis in range(3):
            offset = means[index, axis] - center[axis]
            contracted = offset / (abs(offset) + radius)
            coordinate = np.int64((contracted + 1) * (half_resolution - 0.5)) if abs(contracted) <= 1 else 0
            key |= _SPREAD_BITS[coordinate] << axis
        keys[index] = (key << INDEX_BIT_COUNT) | index
    return keys


@compile_kernel
def finish_cells(cells: np.ndarray, bounds: np.ndarray) -> None:
    """Fill in the squared radii of `cells`, and the `bounds` of each cell's drawable Gaussians."""
    for cell_id in range(len(cells)):
        for lane in range(CELL_SIZE):
            cells[cell_id, SQUARED_RADIUS_FIELD, lane] = compute_squared_radius(cells[cell_id, OPACITY_FIELD, lane])
        max_scale = 0.0
        for axis in range(3):
            lower = math.inf
            upper = -math.inf
            for lane in range(CELL_SIZE):
                coordinate = cells[cell_id, MEAN_FIELD + axis, lane]
                scale = cells[cell_id, SCALE_FIELD + axis, lane]
                if cells[cell_id, SQUARED_RADIUS_FIELD, lane] >= 0 and is_finite(coordinate + scale):
                    lower = min(lower, coordinate)
                    upper = max(upper, coordinate)
                    max_scale = max(max_scale, scale)
            bounds[cell_id, _CENTER + axis] = (lower + upper) / 2  # NaN for an empty cell, which culls it
            bounds[cell_id, _HALF_EXTENT + axis] = (upper - lower) / 2
        bounds[cell_id, _RADIUS] = RADIUS_IN_SIGMAS * max_scale


@compile_inline
def _compute_interval(direction: Vector, offset: Vector, half_extent: Vector) -> tuple[Scalar, Scalar]:
    """Return the interval that a box at `offset` covers along `direction`."""
    center = compute_dot(direction, offset)
    radius = compute_dot((abs(direction[0]), abs(direction[1]), abs(direction[2])), half_extent)
    radius += _ROUNDING_MARGIN * (abs(offset[0]) + abs(offset[1]) + abs(offset[2]) + radius)
    return center - radius, center + radius


@compile_inline
def _bound_pixel_range(
    axis: KernelAxis, offset: Vector, half_extent: Vector, radius: float, depth_range: Vector, size: int
) -> tuple[int, int]:
    """Return the pixels along `axis` that Gaussians of at most `radius` can cover from inside a box at `offset`."""
    lower, upper = _compute_interval(axis.direction, offset, half_extent)
    lower -= axis.max_stretch * radius
    upper += axis.max_stretch * radius
    min_depth, max_depth = depth_range
    lower = axis.focal_length * min(lower / min_depth, lower / max_depth) + axis.principal_point
    upper = axis.focal_length * max(upper / min_depth, upper / max_depth) + axis.principal_point
    start, _ = compute_pixel_range(lower, CULLING_MARGIN_PIXELS, 0, size)
    _, end = compute_pixel_range(upper, CULLING_MARGIN_PIXELS, 0, size)
    return start, end


@compile_kernel
def cull_cells(
    bounds: np.ndarray, packed_camera: np.ndarray, width: int, height: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices [C], pixel boxes [C, 4] and minimum depths [C] of the cells that may overlap the image."""
    camera = unpack_camera(packed_camera)
    cell_ids = np.empty(len(bounds), np.int32)
    boxes = np.empty((len(bounds), 4), np.int32)
    min_depths = np.empty(len(bounds), np.float32)
    count = 0
    for cell_id in range(len(bounds)):
        offset = subtract_vectors(read_vector(bounds[cell_id], _CENTER), camera.position)
        half_extent = read_vector(bounds[cell_id], _HALF_EXTENT)
        min_depth, max_depth = _compute_interval(camera.forward, offset, half_extent)
        if not max_depth > camera.near:
            continue
        min_depth = max(min_depth, camera.near)
        depth_range = (1.0, 1.0) if camera.orthographic else (min_depth, max_depth)
        radius = bounds[cell_id, _RADIUS]
        left, right = _bound_pixel_range(camera.horizontal, offset, half_extent, radius, depth_range, width)
        top, bottom = _bound_pixel_range(camera.vertical, offset, half_extent, radius, depth_range, height)
        if left < right and top < bottom:
            cell_ids[count] = cell_id
            for side, value in enumerate((left, right, top, bottom)):
                boxes[count, side] = value
            min_depths[count] = min_depth
            count += 1
    return cell_ids[:count], boxes[:count], min_depths[:count]


@compile_inline
def _has_active_pixel(row_unions: np.ndarray, left: int, right: int, top: int, bottom: int) -> bool:
    return row_unions[np.uint64(bottom - top), np.uint64(top)] & _create_column_mask(left, right) != 0


@compile_kernel
def _project_cell(
    cell: np.ndarray,
    packed_camera: np.ndarray,
    antialiased: bool,
    region: Region,
    values: np.ndarray,
    boxes: np.ndarray,
) -> None:
    """Write the fragment columns of one flattened `cell` to `values`, and their packed boxes to `boxes`."""
    camera = unpack_camera(packed_camera)
    region_left, region_right, region_top, region_bottom = region
    for lane in range(CELL_SIZE):
        mean = _read_fields(cell, MEAN_FIELD, lane)
        x, y, z = _read_fields(cell, QUAT_FIELD + 1, lane)
        quat = (cell[QUAT_FIELD * CELL_SIZE + lane], x, y, z)
        scales = _read_fields(cell, SCALE_FIELD, lane)
        opacity = cell[OPACITY_FIELD * CELL_SIZE + lane]
        squared_radius = cell[SQUARED_RADIUS_FIELD * CELL_SIZE + lane]  # an upper bound, with antialiasing
        mean2d, conic, opacity, variances, depth = project_gaussian(camera, mean, quat, scales, opacity, antialiased)
        radius_x = math.sqrt(squared_radius * variances[0])
        radius_y = math.sqrt(squared_radius * variances[1])
        left, right = compute_pixel_range(mean2d[0], radius_x, region_left, region_right)
        top, bottom = compute_pixel_range(mean2d[1], radius_y, region_top, region_bottom)
        box = pack_box(left - region_left, right - region_left, top - region_top, bottom - region_top)
        boxes[lane] = box if opacity > 0 else 0
        values[MEAN_COLUMN * CELL_SIZE + lane] = mean2d[0]
        values[(MEAN_COLUMN + 1) * CELL_SIZE + lane] = mean2d[1]
        values[CONIC_COLUMN * CELL_SIZE + lane] = conic[0]
        values[(CONIC_COLUMN + 1) * CELL_SIZE + lane] = conic[1]
        values[(CONIC_COLUMN + 2) * CELL_SIZE + lane] = conic[2]
        values[OPACITY_COLUMN * CELL_SIZE + lane] = opacity
        values[DEPTH_COLUMN * CELL_SIZE + lane] = depth


@compile_inline
def _read_fields(cell: np.ndarray, field: int, lane: int) -> Vector:
    index = field * CELL_SIZE + lane
    return cell[index], cell[index + CELL_SIZE], cell[index + 2 * CELL_SIZE]


@compile_kernel
def project_cells(
    cells: np.ndarray,
    cell_gaussian_ids: np.ndarray,
    cell_ids: np.ndarray,
    cell_boxes: np.ndarray,
    packed_camera: np.ndarray,
    antialiased: bool,
    region: Region,
    active_bits: np.ndarray,
    fragments: np.ndarray,
    fragment_count: int,
) -> np.ndarray:
    """Append to `fragments` the Gaussians of the given cells that overlap an active pixel, and return the sort keys.

    `fragments` has `fragment_count` rows in use. A key holds the bits of a fragment's depth, and then its row.
    """
    region_left, region_right, region_top, region_bottom = region
    height = len(active_bits)
    row_unions = np.zeros((height + 1, height + 1), np.uint64)  # [count, top] the union of `count` rows from `top`
    for count in range(1, height + 1):
        for top in range(height + 1 - count):
            row_unions[count, top] = row_unions[count - 1, top] | active_bits[np.uint64(top + count - 1)]
    integer_fragments = fragments.view(np.int32)
    values = np.empty(BOX_COLUMN * CELL_SIZE, np.float32)
    boxes = np.empty(CELL_SIZE, np.int32)
    lanes = np.empty(CELL_SIZE, np.uint32)
    active_cell_ids = np.empty(len(cell_ids) + 1, np.int32)  # The last element is only prefetched.
    active_count = 0
    for index, cell_id in enumerate(cell_ids):
        left = max(cell_boxes[index, 0], region_left) - region_left
        right = min(cell_boxes[index, 1], region_right) - region_left
        top = max(cell_boxes[index, 2], region_top) - region_top
        bottom = min(cell_boxes[index, 3], region_bottom) - region_top
        active_cell_ids[active_count] = cell_id
        active_count += _has_active_pixel(row_unions, left, right, top, bottom)
    for index in range(active_count):
        cell_id = active_cell_ids[index]
        next_cell_id = active_cell_ids[index + 1]
        _project_cell(cells[cell_id], packed_camera, antialiased, region, values, boxes)
        lane_count = 0
        for lane in range(CELL_SIZE):
            # The next cell has fewer cache lines than this loop has iterations, so its loads overlap with this work.
            if lane < _CELL_LINE_COUNT:
                prefetch_bytes(cells, (next_cell_id * _CELL_LINE_COUNT + lane) * CACHE_LINE_BYTES)
            prefetch_bytes(cell_gaussian_ids, (next_cell_id * CELL_SIZE + lane) * cell_gaussian_ids.itemsize)
            left, right, top, bottom = unpack_box(boxes[lane])
            lanes[np.uint64(lane_count)] = lane
            lane_count += _has_active_pixel(row_unions, left, right, top, bottom)
        for lane_index in range(lane_count):
            active_lane = lanes[lane_index]
            row = np.uint64(fragment_count + lane_index)
            for column in range(BOX_COLUMN):
                fragments[row, column] = values[column * CELL_SIZE + active_lane]
            integer_fragments[row, BOX_COLUMN] = boxes[active_lane]
            integer_fragments[row, GAUSSIAN_ID_COLUMN] = cell_gaussian_ids[cell_id, active_lane]
        fragment_count += lane_count
    keys = np.empty(fragment_count, np.int64)
    for index in range(fragment_count):
        # Positive floats order as their bits do.
        keys[index] = (np.int64(integer_fragments[index, DEPTH_COLUMN]) << 32) | index
    return keys


@compile_kernel
def reorder_fragments(fragments: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the fragments in the order of the sorted `keys`, with those of equal depth in the scene's order.

    The second result is false if too many have the same depth, in which case their order is unspecified.
    """
    source = fragments.view(np.int32)
    result = np.empty((len(keys), FRAGMENT_COLUMN_COUNT), np.int32)
    is_ordered = True
    for rank in range(1, len(keys)):
        key = keys[rank]
        position = rank
        while is_ordered and position > 0 and keys[position - 1] >> 32 == key >> 32:
            if source[np.uint32(keys[position - 1]), GAUSSIAN_ID_COLUMN] < source[np.uint32(key), GAUSSIAN_ID_COLUMN]:
                break
            keys[position] = keys[position - 1]
            position -= 1
            is_ordered = rank - position < _MAX_INSERTION_SORT_LENGTH
        keys[position] = key
    rows = keys.astype(np.uint32)
    for rank, row in enumerate(rows):
        prefetch_row(source, rows, rank, 0)
        prefetch_row(source, rows, rank, source.strides[0] - 1)
        for column in range(FRAGMENT_COLUMN_COUNT):
            result[rank, column] = source[row, column]
    return result.view(np.float32), is_ordered


@compile_kernel
def rank_gaussians(gaussian_ids: np.ndarray, gaussian_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return what `np.unique(gaussian_ids, return_inverse=True)` does, from a bitmap instead of a sort."""
    words = np.zeros(gaussian_count // 64 + 1, np.uint64)
    for gaussian_id in gaussian_ids:
        words[gaussian_id >> 6] |= np.uint64(1) << np.uint64(gaussian_id & 63)
    first_ranks = np.empty(len(words), np.int32)
    unique_ids = np.empty(len(gaussian_ids), np.int64)
    count = 0
    for word_index, word in enumerate(words):
        first_ranks[word_index] = count
        while word:
            unique_ids[count] = 64 * word_index + find_lowest_bit(word)
            word &= word - np.uint64(1)
            count += 1
    ranks = np.empty(len(gaussian_ids), np.int32)
    for index, gaussian_id in enumerate(gaussian_ids):
        ranks[index] = first_ranks[gaussian_id >> 6] + _count_lower_bits(words[gaussian_id >> 6], gaussian_id & 63)
    return unique_ids[:count], ranks


@compile_kernel
def shade_gaussians(
    means: np.ndarray, base_colors: np.ndarray, sh_rest: np.ndarray, gaussian_ids: np.ndarray, packed_camera: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the unclamped colors [V, 3] and the depths [V] of the Gaussians at `gaussian_ids` [V]."""
    camera = unpack_camera(packed_camera)
    colors = np.empty((len(gaussian_ids), 3), np.float32)
    depths = np.empty(len(gaussian_ids), np.float32)
    for index in range(len(gaussian_ids)):
        prefetch_row(means, gaussian_ids, index, 0)
        prefetch_row(base_colors, gaussian_ids, index, 0)
        for byte_offset in range(0, sh_rest.shape[1] * sh_rest.strides[1], CACHE_LINE_BYTES):
            prefetch_row(sh_rest, gaussian_ids, index, byte_offset)
        gaussian_id = np.uint64(gaussian_ids[index])
        mean = read_row(means, gaussian_id)
        base_color = read_row(base_colors, gaussian_id)
        color, depths[index] = shade_gaussian(camera, mean, base_color, sh_rest, sh_rest.shape[1], gaussian_id)
        colors[index, 0], colors[index, 1], colors[index, 2] = color
    return colors, depths
