"""The CUDA kernels, which numba-cuda compiles without a CUDA toolkit. Their arithmetic is in `kernel_math`.

Each thread writes only its own rows, so there are no atomics, barriers or shared memory. B views of one size are
stacked from top to bottom. A candidate is a pair of a view and a Gaussian, numbered view × N + Gaussian.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from .compilation import compile_inline, version_function_name
from .kernel_math import (
    blend_pixel,
    compute_alpha,
    compute_pixel_range,
    compute_sigmoid,
    compute_squared_radius,
    project_gaussian,
    read_row,
    shade_gaussian,
    unpack_camera,
)

DeviceArray = Any
_BLOCK_SIZE = 64  # Small blocks spread the few pixels of a protection's tiles over all multiprocessors.
_HALF = np.float32(0.5)


def _compile_cuda_kernel(function: Any) -> Any:
    return cuda.jit(cache=True)(version_function_name(function))


def launch_kernel(kernel: Any, thread_count: int, *arguments: Any) -> None:
    """Queue `kernel` on torch's current stream, with `thread_count` as its first argument."""
    if thread_count == 0:
        return
    cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False
    stream = cuda.external_stream(torch.cuda.current_stream().cuda_stream)
    # Torch queued its own work on the same stream, so no synchronization is needed.
    values = [cuda.as_cuda_array(value, sync=False) if isinstance(value, Tensor) else value for value in arguments]
    kernel[math.ceil(thread_count / _BLOCK_SIZE), _BLOCK_SIZE, stream](thread_count, *values)


@compile_inline
def _project_candidate(
    candidate_id: int,
    cameras: DeviceArray,
    means: DeviceArray,
    quats: DeviceArray,
    log_scales: DeviceArray,
    opacity_logits: DeviceArray,
    antialiased: bool,
    width: int,
    height: int,
) -> tuple[Any, ...]:
    """Return the columns of `ProjectedGaussians.packed`, the depth, and the pixel box, which may be empty."""
    row = candidate_id % len(means)
    camera = unpack_camera(cameras[candidate_id // len(means)])
    quat = (quats[row, 0], quats[row, 1], quats[row, 2], quats[row, 3])
    scales = (math.exp(log_scales[row, 0]), math.exp(log_scales[row, 1]), math.exp(log_scales[row, 2]))
    opacity = compute_sigmoid(opacity_logits[row])
    mean2d, conic, opacity, variances, depth = project_gaussian(
        camera, read_row(means, row), quat, scales, opacity, antialiased
    )
    left = right = top = bottom = np.int32(0)
    if opacity > 0:
        squared_radius = compute_squared_radius(opacity)
        left, right = compute_pixel_range(mean2d[0], math.sqrt(squared_radius * variances[0]), 0, width)
        top, bottom = compute_pixel_range(mean2d[1], math.sqrt(squared_radius * variances[1]), 0, height)
    return (mean2d[0], mean2d[1], conic[0], conic[1], conic[2], opacity), depth, (left, right, top, bottom)


@_compile_cuda_kernel
def cull_candidates(
    thread_count: int,
    cameras: DeviceArray,
    means: DeviceArray,
    quats: DeviceArray,
    log_scales: DeviceArray,
    opacity_logits: DeviceArray,
    antialiased: bool,
    width: int,
    height: int,
    mask: DeviceArray,
) -> None:
    """Set `mask` [B * N] to whether each candidate covers a pixel."""
    index = cuda.grid(1)
    if index < thread_count:
        _, _, box = _project_candidate(
            index, cameras, means, quats, log_scales, opacity_logits, antialiased, width, height
        )
        left, right, top, bottom = box
        mask[index] = 1 if left < right and top < bottom else 0


@_compile_cuda_kernel
def project_candidates(
    thread_count: int,
    cameras: DeviceArray,
    means: DeviceArray,
    quats: DeviceArray,
    log_scales: DeviceArray,
    opacity_logits: DeviceArray,
    antialiased: bool,
    width: int,
    height: int,
    tile_size: int,
    candidate_ids: DeviceArray,
    packed: DeviceArray,
    depths: DeviceArray,
    tile_boxes: DeviceArray,
) -> None:
    """Project `candidate_ids` [M]. `tile_boxes` [M, 4] gets the first tile column and row, and the exclusive ends."""
    index = cuda.grid(1)
    if index < thread_count:
        columns, depth, box = _project_candidate(
            candidate_ids[index], cameras, means, quats, log_scales, opacity_logits, antialiased, width, height
        )
        left, right, top, bottom = box
        for column in range(len(columns)):
            packed[index, column] = columns[column]
        depths[index] = depth
        first_tile_row = candidate_ids[index] // len(means) * ((height + tile_size - 1) // tile_size)
        tile_boxes[index, 0] = left // tile_size
        tile_boxes[index, 1] = first_tile_row + top // tile_size
        tile_boxes[index, 2] = (right + tile_size - 1) // tile_size
        tile_boxes[index, 3] = first_tile_row + (bottom + tile_size - 1) // tile_size


@_compile_cuda_kernel
def blend_pixels(
    thread_count: int,
    slot_packed: DeviceArray,
    tile_offsets: DeviceArray,
    width: int,
    height: int,
    tile_size: int,
    cutoff: float,
    entry_offsets: DeviceArray,
    entry_counts: DeviceArray,
    pixel_ids: DeviceArray,
    slots: DeviceArray,
    weights: DeviceArray,
) -> None:
    """Blend each pixel's tile of `slot_packed` [S, 6] from front to back, and write its count to `entry_counts`.

    A pixel's entries go to its range of `entry_offsets` [B * H * W + 1]. With empty ranges, the kernel only counts.
    """
    index = cuda.grid(1)
    if index >= thread_count:
        return
    tile_columns = (width + tile_size - 1) // tile_size
    tile_rows = (height + tile_size - 1) // tile_size
    tile_id = index // (tile_size * tile_size)
    view = tile_id // (tile_columns * tile_rows)
    column = tile_id % tile_columns * tile_size + index % tile_size
    row = tile_id // tile_columns % tile_rows * tile_size + index // tile_size % tile_size
    if column >= width or row >= height:
        return
    stacked_pixel_id = (view * height + row) * width + column
    first_entry = entry_offsets[stacked_pixel_id]
    end_entry = entry_offsets[stacked_pixel_id + 1]
    x = np.float32(column) + _HALF
    y = np.float32(row) + _HALF
    transmittance = np.float32(1)
    entry = first_entry
    for slot in range(tile_offsets[tile_id], tile_offsets[tile_id + 1]):
        conic = (slot_packed[slot, 2], slot_packed[slot, 3], slot_packed[slot, 4])
        alpha = compute_alpha(conic, slot_packed[slot, 5], x - slot_packed[slot, 0], y - slot_packed[slot, 1])
        weight, transmittance = blend_pixel(alpha, transmittance)
        if weight > 0:
            if entry < end_entry:
                pixel_ids[entry] = row * width + column
                slots[entry] = slot
                weights[entry] = weight
            entry += 1
        if transmittance <= np.float32(cutoff):
            break
    entry_counts[stacked_pixel_id] = entry - first_entry


@_compile_cuda_kernel
def shade_candidates(
    thread_count: int,
    cameras: DeviceArray,
    means: DeviceArray,
    base_colors: DeviceArray,
    sh_rest: DeviceArray,
    coefficient_count: int,
    candidate_ids: DeviceArray,
    colors: DeviceArray,
) -> None:
    """Write the unclamped `colors` [V, 3] of `candidate_ids` [V]."""
    index = cuda.grid(1)
    if index < thread_count:
        row = candidate_ids[index] % len(means)
        camera = unpack_camera(cameras[candidate_ids[index] // len(means)])
        base_color = read_row(base_colors, row)
        color, _ = shade_gaussian(camera, read_row(means, row), base_color, sh_rest, coefficient_count, row)
        for channel in range(len(color)):
            colors[index, channel] = color[channel]
