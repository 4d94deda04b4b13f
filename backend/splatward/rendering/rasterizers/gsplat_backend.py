"""Rasterization with gsplat's CUDA kernels."""

import functools
import importlib.util
import logging

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ...engine.cuda_probe import is_cuda_usable
from ..gaussians import Gaussians

logger = logging.getLogger(__name__)

_MAX_REASON_LENGTH = 200
_IDENTITY_QUAT = (1, 0, 0, 0)


def _load_cuda_extension() -> str | None:
    """Import gsplat's CUDA extension, which may compile it. Return why that fails, or None if it succeeds."""
    if not is_cuda_usable():
        return "there is no usable CUDA device"
    if importlib.util.find_spec("gsplat") is None:
        return "gsplat is not installed"
    try:
        from gsplat.cuda._backend import _C
    except Exception as error:  # The build fails through ninja, nvcc, MSVC or torch, each with its own exception.
        logger.debug("gsplat failed to build.", exc_info=True)
        first_line = str(error).partition("\n")[0]
        return f"gsplat failed to build ({first_line[:_MAX_REASON_LENGTH]})"
    if _C is None:
        return "gsplat needs the CUDA compiler, nvcc, which was not found"
    return None


@functools.cache
def get_gsplat_unavailable_reason() -> str | None:
    """Return why gsplat can't be used, or None if it can. The first call may compile it, so no later render fails."""
    reason = _load_cuda_extension()
    if reason is None:
        logger.info("Rendering with gsplat.")
    else:
        logger.info("Rendering with a built-in rasterizer, because %s.", reason)
    return reason


def rasterize_gaussians(gaussians: Gaussians, colors: Tensor, camera: Camera) -> Tensor:
    """Project the Gaussians, and blend their `colors` [N, 3] into a premultiplied RGBA image [H, W, 4]."""
    import gsplat

    new_tensor = gaussians.means.new_tensor
    is_zero_quat = (gaussians.quats == 0).all(dim=1, keepdim=True)  # [N, 1] gsplat would normalize these to NaN.
    images, alphas, _ = gsplat.rasterization(
        gaussians.means,
        gaussians.quats + is_zero_quat * new_tensor(_IDENTITY_QUAT),
        gaussians.log_scales.exp(),
        gaussians.opacity_logits.sigmoid(),
        colors,
        viewmats=new_tensor(camera.world_to_camera)[None],
        Ks=new_tensor([[[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]]]),
        width=camera.width,
        height=camera.height,
        near_plane=camera.near,
        rasterize_mode="antialiased" if gaussians.antialiased else "classic",
        camera_model="ortho" if camera.orthographic else "pinhole",
    )
    return torch.cat([images[0], alphas[0]], dim=2)
