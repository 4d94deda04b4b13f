"""Validation of the values that come from a file.

A decoder checks each type, shape, count and index before it uses it, and catches a library's errors only around the
call to that library. Any other exception is a bug, and is never reported as a damaged file.
"""

import json
import os
import reprlib
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ..errors import FileFormatError
from ..scene.splats import MAX_GAUSSIANS

MAX_FLOAT32 = float(np.finfo(np.float32).max)
PILLOW_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error)  # apart from DecompressionBombError

_MAX_INTEGER = 2**32 - 1
_MAX_EXCESS_GAUSSIAN_COUNT = 100_000  # a packed file may declare this many more Gaussians than it has bytes

Choice = TypeVar("Choice", int, str)


class DamagedDataError(FileFormatError):
    """Data violates its format. The message does not name the file, which `explain_file_errors` adds."""


class UnsupportedDataError(FileFormatError):
    """Data is valid but not supported. The message gives the remedy, and does not name the file."""


@contextmanager
def explain_file_errors(
    file_name: str, problem: str = "is cut short or damaged", remedy: str = "Copy or export it again."
) -> Iterator[None]:
    """Add `file_name` to a decoder's errors, and also `problem` and `remedy` to a `DamagedDataError`."""
    try:
        with np.errstate(all="ignore"):  # a file may hold NaN and infinite values
            yield
    except DamagedDataError as error:
        raise FileFormatError(f"{file_name} {problem}. {error} {remedy}") from error
    except UnsupportedDataError as error:
        raise FileFormatError(f"{file_name} can't be read. {error}") from error


@contextmanager
def catch_library_errors(description: str, *error_types: type[Exception]) -> Iterator[None]:
    """Report `error_types` as damage to the data in `description`. The block must hold only the library's call."""
    try:
        yield
    except error_types as error:
        detail = str(error).rstrip(".") or type(error).__name__
        raise DamagedDataError(f"Decoding {description} failed ({detail:.200}).") from error


def is_file(path: Path) -> bool:
    """Return whether `path` is a file. Unlike pathlib's test, it doesn't raise for an overlong or forbidden path."""
    return os.path.isfile(path)  # noqa: PTH113


def is_directory(path: Path) -> bool:
    """Return whether `path` is a directory, without raising for an overlong or forbidden path."""
    return os.path.isdir(path)  # noqa: PTH112


def check_gaussian_count(count: int, file_size: int) -> None:
    """Check a declared `count` before anything is allocated. Real files use at least ten bytes for a Gaussian."""
    if count > MAX_GAUSSIANS:
        raise UnsupportedDataError(f"The file claims {count:,} Gaussians, and the limit is {MAX_GAUSSIANS:,}.")
    if count > _MAX_EXCESS_GAUSSIAN_COUNT + file_size:
        raise DamagedDataError(f"The file claims {count:,} Gaussians in {file_size:,} bytes.")


def check_byte_range(end: int, size: int, description: str) -> None:
    """Check that the data in `description`, which ends at byte `end`, is inside a buffer of `size` bytes."""
    if end > size:
        raise DamagedDataError(f"Reading {description} needs {end:,} bytes, and there are only {size:,}.")


def check_indices(indices: np.ndarray, count: int, description: str) -> None:
    """Check that `indices` are integers from 0 to `count` - 1."""
    if indices.dtype.kind not in "iu":
        raise DamagedDataError(f"The {description} must be integers, not {indices.dtype}.")
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not 0 <= index < count:
            raise DamagedDataError(f"The {description} include {index:,}, and there are {count:,} entries.")


def unpack_struct(layout: struct.Struct, data: bytes, description: str, offset: int = 0) -> tuple[Any, ...]:
    """Unpack `layout` from `data` at `offset`."""
    check_byte_range(offset + layout.size, len(data), description)
    return layout.unpack_from(data, offset)


def unpack_array(dtype: DTypeLike, count: int, data: bytes, description: str, offset: int) -> np.ndarray:
    """Return a view of `count` items of `dtype` in `data` at `offset`."""
    check_byte_range(offset + count * np.dtype(dtype).itemsize, len(data), description)
    return np.frombuffer(data, dtype, count, offset)


def parse_integer(text: str, description: str) -> int:
    """Parse the field of a text file that `description` names."""
    try:
        return int(text)
    except ValueError:
        raise DamagedDataError(f"The {description} must be an integer, not {reprlib.repr(text)}.") from None


def parse_floats(texts: list[str], description: str) -> list[float]:
    """Parse the fields of a text file that `description` names."""
    try:
        return [float(text) for text in texts]
    except ValueError:
        raise DamagedDataError(f"The {description} must be numbers, not {reprlib.repr(texts)}.") from None


def parse_json(data: bytes, source: str) -> "JsonValue":
    """Parse a JSON document. `source` names it in error messages."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedDataError(f"The content of {source} is not JSON ({error!s:.200}).") from error
    return JsonValue(value, source)


class JsonValue:
    """A value of a JSON document. Its methods check its type, and their errors name the field and the value."""

    __slots__ = ("_key", "_parent", "value")

    def __init__(self, value: Any, key: str | int, parent: "JsonValue | None" = None) -> None:
        """`key` is the field name or the list index in `parent`. Without a parent, it names the document."""
        self.value = value
        self._key = key
        self._parent = parent

    def _describe(self) -> str:
        path = ""
        node = self
        while node._parent is not None:
            segment = f"[{node._key}]" if isinstance(node._key, int) else f".{node._key:.80}"
            path = segment + path
            node = node._parent
        return f"The field {path.removeprefix('.')!r:.200} of {node._key}" if path else f"The JSON of {node._key}"

    def create_error(self, requirement: str) -> DamagedDataError:
        """Return the error that the value must be `requirement`."""
        return DamagedDataError(f"{self._describe()} must be {requirement}, not {reprlib.repr(self.value):.200}.")

    def __contains__(self, key: str) -> bool:
        """Return whether this object has the field `key`. A null field counts as absent."""
        return self.to_dict().get(key) is not None

    def __getitem__(self, key: str) -> "JsonValue":
        """Return the required field `key` of this object."""
        if key not in self.to_dict():
            raise DamagedDataError(f"{self._describe()} has no {key!r} field.")
        return JsonValue(self.value[key], key, self)

    def get(self, key: str, default: Any = None) -> "JsonValue":
        """Return the optional field `key` of this object, which holds `default` if it is absent or null."""
        return JsonValue(self.value[key] if key in self else default, key, self)

    def get_item(self, index: int) -> "JsonValue":
        """Return the item of this list at the non-negative `index`."""
        if not isinstance(self.value, list) or index >= len(self.value):
            raise self.create_error(f"a list with an item at index {index:,}")
        return JsonValue(self.value[index], index, self)

    def iterate_items(self) -> Iterator["JsonValue"]:
        """Return an iterator over the items of this list."""
        if not isinstance(self.value, list):
            raise self.create_error("a list")
        return (JsonValue(item, index, self) for index, item in enumerate(self.value))

    def to_dict(self) -> dict[str, Any]:
        if not isinstance(self.value, dict):
            raise self.create_error("an object")
        return self.value

    def to_str(self) -> str:
        if not isinstance(self.value, str):
            raise self.create_error("a string")
        return self.value

    def to_int(self) -> int:
        """Return a count, an offset or an index. Some exporters write these as 80.0."""
        if type(self.value) not in (int, float) or not 0 <= self.value <= _MAX_INTEGER or self.value % 1:
            raise self.create_error(f"an integer from 0 to {_MAX_INTEGER:,}")
        return int(self.value)

    def to_float(self) -> float:
        """Return a number in the range of float32, which may be written as a string."""
        if type(self.value) not in (int, float, str):
            raise self.create_error("a number")
        try:
            number = float(self.value)
        except (ValueError, OverflowError):
            raise self.create_error("a finite number") from None
        if not abs(number) <= MAX_FLOAT32:
            raise self.create_error("a finite number in the range of float32")
        return number

    def to_choice(self, choices: Collection[Choice]) -> Choice:
        if type(self.value) not in (int, float, str) or self.value not in choices:
            raise self.create_error(f"one of {', '.join(map(str, choices))}")
        return self.value

    def to_array(self, *shapes: tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
        """Return an array with one of `shapes`, or with none, a vector of any length.

        A null becomes NaN, because JavaScript writes each non-finite number as null.
        """
        try:
            array = np.array(self.value, dtype)
        except (TypeError, ValueError, OverflowError):
            array = None
        if array is None or not (array.shape in shapes if shapes else array.ndim == 1):
            raise self.create_error(f"an array of numbers with shape {list(shapes[0]) if shapes else '[N]'}")
        return array
