"""Run the CUDA kernels on numba's simulator, against the torch rasterizer.

Run it as a script, with NUMBA_ENABLE_CUDASIM=1 and NUMBA_DISABLE_JIT=1, which numba reads only on import.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from numba import cuda

from helpers.rendering import create_random_gaussians, create_random_view
from splatward.rendering.rasterizers import cuda_backend, cuda_kernels, cuda_self_test, torch_backend
from splatward.rendering.rasterizers.intersections import compute_view_tensors


def check_views(gaussians, cameras):
    """Assert that each view has the reference's Gaussians, colors and depths, and as many entries."""
    views = cuda_backend.compute_views(gaussians, cameras, 0.1)
    for view, camera in zip(views, cameras, strict=True):
        expected = compute_view_tensors(torch_backend.find_intersections, gaussians, camera, 0.1)
        torch.testing.assert_close(view[:3], expected[:3])
        torch.testing.assert_close(view.weights.sort().values, expected.weights.sort().values)
    return views


def main():
    torch.cuda.current_stream = lambda: SimpleNamespace(cuda_stream=0)
    cuda.external_stream = lambda pointer: pointer
    cuda.as_cuda_array = lambda tensor, sync: tensor.numpy()
    cuda_backend._MAX_SMALL_PIXEL_COUNT = 100
    cuda_self_test._GAUSSIAN_COUNT = 40
    cuda_self_test._IMAGE_SIZES = ((11, 9), (18, 7))
    cuda_self_test.check_kernels("cpu")

    gaussians = create_random_gaussians(30, seed=2)
    camera = create_random_view(0, width=8, height=6)
    facing_away = replace(camera, position=-camera.position)
    views = check_views(gaussians, [facing_away, camera, facing_away.with_resolution(4)])
    assert [len(view.weights) > 0 for view in views] == [False, True, False]
    check_views(create_random_gaussians(0, seed=0), [camera])

    compute_alpha = cuda_kernels.compute_alpha
    cuda_kernels.compute_alpha = lambda *arguments: 0.99 * compute_alpha(*arguments)
    with pytest.raises(ArithmeticError, match="relative error"):
        cuda_self_test.check_kernels("cpu")

    cuda_backend._MAX_SLOT_COUNT = 1  # The result is right only if the faulty kernel is not used.
    check_views(gaussians, [camera])


if __name__ == "__main__":
    main()
