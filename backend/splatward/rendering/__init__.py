"""Differentiable rendering of Gaussians: with gsplat where it runs, and otherwise with a built-in rasterizer."""

from .blend_weights import BlendWeights, compute_blend_weights, compute_blend_weights_batch
from .gaussians import Gaussians
from .rasterizers import select_render_device
from .renderer import render

__all__ = [
    "BlendWeights",
    "Gaussians",
    "compute_blend_weights",
    "compute_blend_weights_batch",
    "render",
    "select_render_device",
]
