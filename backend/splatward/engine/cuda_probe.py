"""Whether CUDA works. `torch.cuda.is_available()` is also true for a GPU that this torch has no kernel for."""

import functools
import logging
import warnings

import torch

from . import memory

logger = logging.getLogger(__name__)

# The test operation squares a 2×2 matrix of nines, and sums the result.
_EXPECTED_RESULT = 4 * 2 * 9 * 9


def _run_test_operation(device: torch.device) -> float:
    """Run cuDNN, cuBLAS and torch's own kernels on `device`, and return their result."""
    ones = torch.ones(1, 1, 4, 4, device=device)
    convolved = torch.nn.functional.conv2d(ones, ones[..., :3, :3])
    return (convolved @ convolved).sum().item()


@functools.cache
def find_cuda_error(device_index: int = 0) -> str | None:
    """Return why a real operation fails on this CUDA device, or None if it succeeds."""
    try:
        # Torch's own warning about a missing kernel is a page long, and callers report the error in one line.
        with warnings.catch_warnings(action="ignore"):
            result = _run_test_operation(torch.device("cuda", device_index))
    except Exception as error:  # Torch's lazy initialization wraps errors in a class that is no RuntimeError.
        logger.debug("The test operation failed on CUDA device %d.", device_index, exc_info=True)
        if memory.is_out_of_memory_error(error):
            return None  # The GPU is only full, which each job handles for itself.
        return str(error).strip().partition("\n")[0] or repr(error)
    if result != _EXPECTED_RESULT:
        return f"a test operation gave {result}, expected {_EXPECTED_RESULT}"
    return None


def is_cuda_usable() -> bool:
    """Return whether the default CUDA device exists and runs this torch's kernels."""
    return torch.cuda.is_available() and find_cuda_error() is None


def describe_cpu_fallback() -> str | None:
    """Return a notice if a CUDA device exists but fails, or None otherwise."""
    if not torch.cuda.is_available() or is_cuda_usable():
        return None
    return f"The job runs on the CPU, because the GPU failed ({find_cuda_error()}). `splatward doctor` has the remedy."


def list_usable_devices() -> list[int]:
    """Return the index of each CUDA device that runs this torch's kernels."""
    return [index for index in range(torch.cuda.device_count()) if find_cuda_error(index) is None]
