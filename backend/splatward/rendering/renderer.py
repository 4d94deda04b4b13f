"""Rendering of one view."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from .blend_weights import compute_blend_weights
from .gaussians import Gaussians
from .projection import project_gaussians
from .rasterizers import cell_backend, gsplat_backend, select_fused_rasterizer, select_rasterizer, should_use_gsplat


def _render_without_gradients(gaussians: Gaussians, camera: Camera) -> Tensor:
    """Return the premultiplied RGBA image [H, W, 4] from a fused rasterizer."""
    if gaussians.device.type == "cpu":  # This holds only a chunk of the weights at a time.
        return cell_backend.render_rgba(gaussians, camera)
    view = compute_blend_weights(gaussians, camera)
    return torch.cat([view.render_image(), view.alpha], dim=2)


def render(gaussians: Gaussians, camera: Camera, background: Sequence[float] = (0, 0, 0)) -> tuple[Tensor, Tensor]:
    """Return the image [H, W, 3] over `background`, whose values may exceed 1, and its alpha [H, W, 1]."""
    if should_use_gsplat(gaussians.device):
        rgba = gsplat_backend.rasterize_gaussians(gaussians, gaussians.evaluate_sh(camera).clamp_min(0), camera)
    elif not gaussians.requires_grad and select_fused_rasterizer(gaussians) is not None:
        rgba = _render_without_gradients(gaussians, camera)
    else:
        projected = project_gaussians(gaussians, camera)
        colors = gaussians.evaluate_sh(camera, projected.gaussian_ids).clamp_min(0)
        rgba = select_rasterizer(gaussians.device).rasterize_colors(projected, colors, camera)
    image, alpha = rgba.split([3, 1], dim=2)
    return image + (1 - alpha) * image.new_tensor(background), alpha
