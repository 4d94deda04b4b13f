"""A selection mask as a NumPy .npy file, with one boolean for each Gaussian of its scene."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from ..errors import FileFormatError
from ..files import PathLike, open_atomic, open_for_reading

# The header of a .npy is a Python literal, so numpy raises the errors of Python's parser too.
_NPY_ERRORS = (ValueError, OverflowError, TypeError, IndexError, SyntaxError, TokenError, RecursionError, MemoryError)
_NUMERIC_DTYPE_KINDS = "buif"
_SELECTION_THRESHOLD = 0.5


def read_mask(path: PathLike, count: int) -> np.ndarray:
    """Read the boolean mask [count] of a scene with `count` Gaussians."""
    name = Path(path).name
    with open_for_reading(path):
        try:
            values = np.lib.format.open_memmap(path, "r")  # mapped, so that a false shape allocates nothing
        except _NPY_ERRORS as error:
            raise FileFormatError(f"{name} is not a mask: give a .npy that `select` wrote, or an image.") from error
    if values.dtype.kind not in _NUMERIC_DTYPE_KINDS:
        raise FileFormatError(f"{name} is not a mask: its dtype must be boolean or numeric, not {values.dtype!s:.80}.")
    if values.shape != (count,):
        raise FileFormatError(
            f"{name} is the mask of another scene: its shape is {list(values.shape)}, and this scene needs one value"
            f" for each of {count:,} Gaussians."
        )
    return np.asarray(values > _SELECTION_THRESHOLD)


def write_mask(mask: np.ndarray, path: PathLike) -> None:
    """Write `mask` [N] atomically, as booleans."""
    with open_atomic(path) as stream:
        np.save(stream, mask.astype(bool))
