"""Processing a large table in blocks of rows, on several threads.

A block's temporary arrays stay in the CPU cache and are reused by the allocator, whereas the operating system has to
map and clear each page of a whole table's. numpy and zlib release the GIL, so the threads run in parallel.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar

import numpy as np

Item = TypeVar("Item")
Result = TypeVar("Result")
Block = TypeVar("Block")

BLOCK_ROWS = 16384  # of SH degree 3, just under the 4 MiB from which numpy requests huge pages

_THREAD_COUNT = min(os.cpu_count() or 1, 4)  # more would mostly wait for the GIL
_RETAINED_BYTES = 32 << 20  # enough for the temporary arrays of one thread
_MAX_PENDING_COUNT = 2 * _THREAD_COUNT


@cache
def _raise_trim_threshold() -> None:
    """Make glibc keep `_RETAINED_BYTES` of free memory, so that each block does not map its arrays again.

    It keeps twice the size of the largest allocation that was freed so far. No page of this one is touched.
    """
    np.empty(_RETAINED_BYTES // 2, np.uint8)


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order. Only a few results are computed ahead of the consumer."""
    error_handling: dict[str, Any] = dict(np.geterr())  # a new thread does not inherit it

    def process_item(item: Item) -> Result:
        with np.errstate(**error_handling):
            return function(item)

    _raise_trim_threshold()
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for item in items:
            pending.append(pool.submit(process_item, item))
            if len(pending) > _MAX_PENDING_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def list_row_slices(row_count: int) -> list[slice]:
    """Return the rows of each block of a table."""
    return [slice(start, min(start + BLOCK_ROWS, row_count)) for start in range(0, row_count, BLOCK_ROWS)]


def map_row_slices(function: Callable[[slice], Result], row_count: int) -> Iterator[Result]:
    """Call `function` with the row slice of each block, as `map_in_threads` does."""
    row_slices = list_row_slices(row_count)
    return map_in_threads(function, row_slices) if len(row_slices) > 1 else map(function, row_slices)


def run_on_row_slices(function: Callable[[slice], None], row_count: int) -> None:
    """Call `function` with the row slice of each block, and wait until every call has returned."""
    for _ in map_row_slices(function, row_count):
        pass


@dataclass(frozen=True)
class LazyRows(Generic[Block]):
    """A table whose rows are computed each time that they are read. Iterating yields its blocks, in order."""

    row_count: int
    read: Callable[[slice], Block]  # any thread may call it, and the slice may have a step

    def __len__(self) -> int:
        return self.row_count

    def __iter__(self) -> Iterator[Block]:
        return map_row_slices(self.read, self.row_count)

    def map(self, function: Callable[[Block], Result]) -> "LazyRows[Result]":
        """Return the table whose blocks are `function` of these."""
        return LazyRows(self.row_count, lambda row_slice: function(self.read(row_slice)))

    def read_all(self) -> Block:
        """Return every row as one block."""
        return self.read(slice(None))

    def read_first(self) -> Block:
        """Return a block of the first row, which has the metadata that all blocks share."""
        return self.read(slice(1))
