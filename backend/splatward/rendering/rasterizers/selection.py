"""Selection of the render device, and of the rasterizer for a device."""

import os
from types import ModuleType

import torch

from splatward_core import SplatwardError

from ...engine import memory
from ...engine.cuda_probe import is_cuda_usable
from ..gaussians import Gaussians
from . import cell_backend, cuda_self_test, gsplat_backend, numba_backend, torch_backend

RENDERER_VARIABLE = "SPLATWARD_RENDERER"


def is_torch_renderer_requested() -> bool:
    """Return whether the environment selects the torch rasterizer for a GPU, of NVIDIA or of Apple."""
    value = os.environ.get(RENDERER_VARIABLE) or "auto"
    if value not in ("auto", "torch"):
        raise SplatwardError(f"The environment variable {RENDERER_VARIABLE} is {value!r}: set it to auto or torch.")
    return value == "torch"


def select_render_device(*, needs_float64: bool = False) -> torch.device:
    """Return the device for a job's Gaussians. In a low-memory mode, the GPU is left to the networks.

    MPS is opt-in, because it has not been compared with a Mac's CPU, and it can't serve a job that `needs_float64`.
    """
    allows_mps = is_torch_renderer_requested() and not needs_float64
    if memory.is_low_memory_mode():
        return torch.device("cpu")
    if is_cuda_usable():
        return torch.device("cuda")
    return torch.device("mps" if allows_mps and torch.backends.mps.is_available() else "cpu")


def should_use_gsplat(device: torch.device) -> bool:
    """Return whether gsplat renders the images on `device`."""
    if device.type != "cuda" or is_torch_renderer_requested():
        return False
    return gsplat_backend.get_gsplat_unavailable_reason() is None


def should_use_cuda_kernels(device: torch.device) -> bool:
    """Return whether the built-in CUDA kernels compute the blend weights on `device`."""
    # The kernels are tested and launched on the first device. A worker sees only its own GPU.
    if device.type != "cuda" or device.index or is_torch_renderer_requested():
        return False
    return cuda_self_test.get_kernels_unavailable_reason() is None


def select_rasterizer(device: torch.device) -> ModuleType:
    """Return the built-in rasterizer for `device`. Each defines `rasterize_colors` and `find_intersections`."""
    if device.type == "cpu":
        return numba_backend
    return torch_backend


def select_fused_rasterizer(gaussians: Gaussians) -> ModuleType | None:
    """Return the rasterizer that projects and blends `gaussians` without autograd, or None if there is none for them.

    Each defines `compute_views`.
    """
    if any(tensor.dtype != torch.float32 for tensor in gaussians.parameters().values()):
        return None
    # Geometry that is being trained would need a new cell index for every view.
    if gaussians.device.type == "cpu" and not any(tensor.requires_grad for tensor in gaussians.geometry):
        return cell_backend
    if should_use_cuda_kernels(gaussians.device):
        from . import cuda_backend

        return cuda_backend
    return None
