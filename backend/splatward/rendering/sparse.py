"""Sparse operations on per-Gaussian rows. Each has a kernel for the CPU, and uses torch on other devices."""

import numpy as np
from torch import Tensor

from .rasterizers.compilation import compile_inline, compile_kernel
from .rasterizers.cpu_runtime import to_array
from .rasterizers.intrinsics import prefetch_row


@compile_kernel
def accumulate_sparse_product(
    values: np.ndarray, input_ids: np.ndarray, output_ids: np.ndarray, weights: np.ndarray, output: np.ndarray
) -> None:
    """Add to `output` [M, C] the product of a sparse matrix [M, N] and `values` [N, C]."""
    channel_count = values.shape[1]
    for entry in range(len(weights)):
        prefetch_row(values, input_ids, entry, 0)
        prefetch_row(output, output_ids, entry, 0)
        input_id = np.uint32(input_ids[entry])  # An unsigned index needs no check for wraparound.
        output_id = np.uint32(output_ids[entry])
        weight = weights[entry]
        if channel_count == 3:  # The loop below is vectorized, which is several times slower on so few channels.
            output[output_id, 0] += weight * values[input_id, 0]
            output[output_id, 1] += weight * values[input_id, 1]
            output[output_id, 2] += weight * values[input_id, 2]
        elif channel_count == 1:
            output[output_id, 0] += weight * values[input_id, 0]
        else:
            for channel in range(channel_count):
                output[output_id, channel] += weight * values[input_id, channel]


@compile_inline
def _copy_row(source: np.ndarray, source_row: int, target: np.ndarray, target_row: int) -> None:
    target[target_row, 0] = source[source_row, 0]
    if source.shape[1] == 3:
        target[target_row, 1] = source[source_row, 1]
        target[target_row, 2] = source[source_row, 2]


@compile_kernel
def _gather_rows(values: np.ndarray, row_ids: np.ndarray, rows: np.ndarray) -> None:
    for index in range(len(row_ids)):
        prefetch_row(values, row_ids, index, 0)
        _copy_row(values, np.uint64(row_ids[index]), rows, index)


@compile_kernel
def _scatter_rows(values: np.ndarray, row_ids: np.ndarray, rows: np.ndarray) -> None:
    for index in range(len(row_ids)):
        prefetch_row(values, row_ids, index, 0)
        _copy_row(rows, index, values, np.uint64(row_ids[index]))


def _has_row_kernel(values: Tensor) -> bool:
    return values.is_cpu and values.is_contiguous() and not values.requires_grad and values.shape[1] in (1, 3)


def gather_rows(values: Tensor, row_ids: Tensor) -> Tensor:
    """Return a copy [V, C] of the rows of `values` [N, C] at `row_ids` [V], which must be in range."""
    if not _has_row_kernel(values):
        return values.index_select(0, row_ids)
    rows = values.new_empty(len(row_ids), values.shape[1])
    _gather_rows(values.numpy(), to_array(row_ids), rows.numpy())
    return rows


def scatter_rows(values: Tensor, row_ids: Tensor, rows: Tensor) -> None:
    """Overwrite the rows of `values` [N, C] at `row_ids` [V], which must be in range, with `rows` [V, C]."""
    if _has_row_kernel(values):
        _scatter_rows(values.numpy(), to_array(row_ids), to_array(rows.expand(len(row_ids), values.shape[1])))
    else:
        values.index_copy_(0, row_ids, rows)


def multiply_sparse(
    weights: Tensor, values: Tensor, input_ids: Tensor, output_ids: Tensor, output_count: int
) -> Tensor:
    """Multiply `values` [N, C] by the matrix [output_count, N] that has `weights` at (`output_ids`, `input_ids`)."""
    output = values.new_zeros(output_count, values.shape[1])
    if values.is_cpu:  # The kernel makes one pass over the entries, where torch makes three.
        accumulate_sparse_product(*map(to_array, (values, input_ids, output_ids, weights, output)))
        return output
    weighted_values = values.index_select(0, input_ids).mul_(weights[:, None])  # [E, C]
    return output.index_add_(0, output_ids, weighted_values)
