"""CPU instructions for which numba has no function. LLVM provides each on every architecture."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .compilation import compile_inline

CACHE_LINE_BYTES = 64
_PREFETCH_DISTANCE = 48  # rows
_PREFETCH_OPTIONS = (0, 3, 1)  # for reading; into every level of the cache; as data


@intrinsic
def count_set_bits(typing_context: Any, value: Any) -> Any:
    """Return the population count of the integer `value`."""
    return value(value), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@compile_inline
def find_lowest_bit(bits: np.uint64) -> np.int64:
    """Return the position of the lowest set bit of `bits`."""
    return np.int64(count_set_bits(~bits & (bits - np.uint64(1))))


@intrinsic
def prefetch_bytes(typing_context: Any, array: Any, byte_offset: Any) -> Any:
    """Start loading the cache line at `byte_offset` of `array`. An offset outside the array is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer_type = ir.IntType(8).as_pointer()
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(builder.bitcast(data, pointer_type), [arguments[1]])
        options = [ir.IntType(32)(option) for option in _PREFETCH_OPTIONS]
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, *(option.type for option in options)])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type), [address, *options])

    return types.void(array, types.intp), generate_code


@compile_inline
def prefetch_row(values: np.ndarray, row_ids: np.ndarray, index: int, byte_offset: int) -> None:
    """Prefetch one cache line of the row of `values` that a loop over `row_ids` reaches soon after `index`."""
    row_id = row_ids[np.uint64(min(index + _PREFETCH_DISTANCE, len(row_ids) - 1))]
    prefetch_bytes(values, row_id * values.strides[0] + byte_offset)
