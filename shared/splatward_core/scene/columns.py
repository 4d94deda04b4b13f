"""An asset in struct-of-arrays layout, which is how Blender reads and writes attributes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np

from ..lazy_rows import LazyRows, run_on_row_slices
from .origin import Origin
from .splats import POSITION_COLUMNS, Splats, create_record_array, has_only_float32_fields

_TILE_ROWS = 512  # this many rows stay in the CPU cache while they are transposed
_MAX_ALIGNMENT = 8  # bytes, of a float64


def copy_to_columns(rows: np.ndarray, columns: Mapping[str, np.ndarray], row_slice: slice) -> None:
    """Copy each field of the records `rows` to `row_slice` of the column with its name."""
    names = rows.dtype.names or ()
    if not has_only_float32_fields(rows.dtype):
        for name in names:
            columns[name][row_slice] = rows[name]
        return
    values = np.ascontiguousarray(rows).view("<f4").reshape(len(rows), len(names))
    transposed = np.empty(values.shape[::-1], values.dtype)
    for start in range(0, len(rows), _TILE_ROWS):
        transposed[:, start : start + _TILE_ROWS] = values[start : start + _TILE_ROWS].T
    for name, column_values in zip(names, transposed, strict=True):
        columns[name][row_slice] = column_values


@dataclass(frozen=True, eq=False)
class Columns:
    """The content of a `Splats`, with each column in an array of its own."""

    values: dict[str, np.ndarray]
    schema: Splats  # it has no rows, and holds the columns' types and the rest of the file's content

    @classmethod
    def allocate(cls, schema: Splats, row_count: int) -> Self:
        """Return uninitialized columns. They share one allocation, since a heap would retain many small ones."""
        dtypes = {name: schema.rows.dtype[name] for name in schema.column_names}
        aligned_count = row_count + -row_count % _MAX_ALIGNMENT
        offsets = list(accumulate((aligned_count * dtype.itemsize for dtype in dtypes.values()), initial=0))
        buffer = np.empty(offsets[-1], np.uint8)
        pairs = zip(dtypes.items(), offsets[:-1], strict=True)
        return cls(
            {name: np.frombuffer(buffer.data, dtype, row_count, offset) for (name, dtype), offset in pairs}, schema
        )

    @classmethod
    def from_blocks(cls, blocks: LazyRows[Splats]) -> Self:
        """Transpose the rows of `blocks` into columns."""
        columns = cls.allocate(blocks.read_first().to_schema(), len(blocks))
        run_on_row_slices(lambda rows: copy_to_columns(blocks.read(rows).rows, columns.values, rows), len(blocks))
        return columns

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def select_columns(self, names: tuple[str, ...]) -> Self:
        """Return those of the named columns that exist, without copying them."""
        return replace(self, values={name: values for name, values in self.values.items() if name in names})

    def to_splats(self, only: tuple[str, ...] | None = None, rows: np.ndarray | slice = slice(None)) -> Splats:
        """Interleave the given `rows` of the columns named in `only`, which by default is all of them."""
        source = self if only is None else self.select_columns(only)
        columns = {name: values[rows] for name, values in source.values.items()}
        return replace(self.schema, rows=create_record_array(columns))

    def subtract_origin(self, origin: Origin) -> None:
        """Make the position columns relative to `origin`, in place."""
        for name, coordinate in zip(POSITION_COLUMNS, origin, strict=True):
            if coordinate:
                self.values[name] = self.values[name].astype(float) - coordinate
