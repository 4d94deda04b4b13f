"""How the CPU's kernels receive tensors and threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")


def to_array(tensor: Tensor) -> np.ndarray:
    """Return a contiguous array of a CPU tensor's values, which shares its memory if it is contiguous."""
    return tensor.detach().contiguous().numpy()


def map_on_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Apply `function` to `items` on as many threads as torch uses, and return the results in order."""
    thread_count = min(torch.get_num_threads(), len(items))
    if thread_count <= 1:
        return [function(item) for item in items]
    # These are plain threads, because numba's own pool would load a second OpenMP runtime into torch's process.
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))
