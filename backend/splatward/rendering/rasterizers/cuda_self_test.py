"""Whether the CUDA kernels work on this machine: they must reproduce the torch rasterizer on generated scenes.

A kernel that faults makes the GPU unusable for the rest of its process, so the test first runs in a child process.
"""

import functools
import importlib.metadata
import logging
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from splatward_core import Camera, get_home_directory

from ..gaussians import Gaussians
from . import torch_backend
from .intersections import ViewTensors, compute_view_tensors

logger = logging.getLogger(__name__)

_PACKAGE_NAME = "numba-cuda"
_CHILD_CODE = f"from {__name__} import check_kernels; check_kernels()"
_CHILD_TIMEOUT_SECONDS = 180
_MAX_REASON_LENGTH = 200
_GAUSSIAN_COUNT = 20_000
_IMAGE_SIZES = ((100, 75), (300, 230))  # one for each tile size
_MAX_RELATIVE_ERROR = 1e-3  # Rounding moves a few entries across the thresholds of blending.


def _create_gaussians(count: int, coefficient_count: int, antialiased: bool) -> Gaussians:
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(count, *shape, generator=generator)

    log_scales = 0.5 * sample_normal(3) - np.log(count) / 3
    colors = (sample_normal(3), 0.3 * sample_normal(coefficient_count, 3))
    return Gaussians(sample_normal(3), sample_normal(4), log_scales, 2 * sample_normal(), *colors, antialiased)


def _create_cameras(width: int, height: int) -> list[Camera]:
    """Return a camera outside the scene, one inside it and an orthographic one."""
    up = np.array([0, 1.0, 0])
    outside = Camera.from_look_at(np.array([3, 2, -7.0]), np.zeros(3), up, size=width).with_crop(2, 3, width, height)
    inside = replace(outside, position=outside.position / 4, near=0.5)
    return [outside, inside, replace(outside, orthographic=True, fx=width / 5, fy=width / 6)]


def _summarize_view(view: ViewTensors, camera: Camera, gaussian_count: int) -> list[Tensor]:
    """Return the view's image, depth map and per-Gaussian weight sums, none of which depends on the entries' order."""
    local_ids = view.local_gaussian_ids
    summaries = []
    for values in (view.colors, view.depths[:, None]):
        image = values.new_zeros(camera.height * camera.width, values.shape[1])
        summaries.append(image.index_add_(0, view.pixel_ids, values[local_ids] * view.weights[:, None]))
    weight_sums = view.weights.new_zeros(gaussian_count).index_add_(0, view.gaussian_ids[local_ids], view.weights)
    return [*summaries, weight_sums]


@torch.no_grad()
def check_kernels(device: str = "cuda") -> None:
    """Raise an exception unless the kernels compile, run, and agree with the torch rasterizer."""
    from . import cuda_backend

    variants = [(15, False, 0.02), (0, True, 0.0)]
    for size, (coefficient_count, antialiased, cutoff) in zip(_IMAGE_SIZES, variants, strict=True):
        gaussians = _create_gaussians(_GAUSSIAN_COUNT, coefficient_count, antialiased).to(device)
        cameras = _create_cameras(*size)
        for camera, view in zip(cameras, cuda_backend.compute_views(gaussians, cameras, cutoff), strict=True):
            reference = compute_view_tensors(torch_backend.find_intersections, gaussians, camera, cutoff)
            summaries = (_summarize_view(tensors, camera, len(gaussians)) for tensors in (view, reference))
            for actual, expected in zip(*summaries, strict=True):
                error = float((actual - expected).abs().sum() / expected.abs().sum())
                if not error <= _MAX_RELATIVE_ERROR:
                    raise ArithmeticError(f"the relative error is {error:.2g}, expected at most {_MAX_RELATIVE_ERROR}")


def _get_stamp_path() -> Path:
    """Return the empty file that records a pass of these sources, on this GPU and with these libraries."""
    versions = [importlib.metadata.version(name) for name in (_PACKAGE_NAME, "numba", "torch")]
    digest = xxhash.xxh3_64(repr([torch.cuda.get_device_name(), versions]).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return get_home_directory() / "cuda-kernels" / digest.hexdigest()


def _check_in_child_process() -> None:
    stamp_path = _get_stamp_path()
    if stamp_path.exists():
        return
    logger.info("Compiling and testing the CUDA kernels. This is done once.")
    command = [sys.executable, "-P", "-c", _CHILD_CODE]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_CHILD_TIMEOUT_SECONDS
    )
    if result.returncode:
        logger.debug("The test of the CUDA kernels wrote:\n%s", result.stderr)
        raise ChildProcessError(result.stderr.strip().rpartition("\n")[2] or f"exit code {result.returncode}")
    stamp_path.parent.mkdir(parents=True, exist_ok=True)
    stamp_path.touch()


@functools.cache
def get_kernels_unavailable_reason() -> str | None:
    """Return why the CUDA kernels can't be used on the default CUDA device, or None if they passed their test."""
    try:
        _check_in_child_process()
        check_kernels()
    except importlib.metadata.PackageNotFoundError as error:
        reason = f"{error.name} is not installed"
    except Exception as error:  # numba, NVVM, the linker and the driver each raise their own exceptions.
        logger.debug("The CUDA kernels failed their test.", exc_info=True)
        first_line = str(error).strip().partition("\n")[0] or repr(error)
        reason = f"the CUDA kernels failed their test ({first_line[:_MAX_REASON_LENGTH]})"
    else:
        return None
    logger.info("Computing blend weights with plain torch, because %s.", reason)
    return reason
