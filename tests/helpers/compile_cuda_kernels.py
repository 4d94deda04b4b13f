"""Compile each CUDA kernel to PTX, with the argument types that `cuda_backend` passes. This needs no GPU.

Run it as a script, with numba-cuda installed. It prints each kernel's name and its count of float64 instructions.
"""

import re
from types import SimpleNamespace

import numba
import torch
from numba import cuda

from helpers.rendering import create_random_gaussians, create_random_view
from splatward.rendering.rasterizers import cuda_backend, cuda_kernels

COMPUTE_CAPABILITY = (7, 5)
compiled_kernels = set()


def compile_kernel(kernel, thread_count, *arguments):
    """Compile `kernel` instead of launching it. Outputs are filled so that the host code reaches the next kernel."""
    values = [value.numpy() if isinstance(value, torch.Tensor) else value for value in (thread_count, *arguments)]
    if kernel not in compiled_kernels:
        compiled_kernels.add(kernel)
        signature = tuple(map(numba.typeof, values))
        ptx, _ = cuda.compile_ptx(kernel.py_func, signature, cc=COMPUTE_CAPABILITY)
        print(kernel.py_func.__name__, len(re.findall(r"\.f64\b", ptx)))
    if kernel is cuda_kernels.cull_candidates:
        values[-1][:] = 1
    if kernel is cuda_kernels.project_candidates:
        values[-1][:] = (0, 0, 1, 1)


if __name__ == "__main__":
    cuda.dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=COMPUTE_CAPABILITY)
    cuda_kernels.launch_kernel = compile_kernel
    cuda_backend.compute_views(create_random_gaussians(2, seed=3), [create_random_view(0, 4, 4)], 0.0)
