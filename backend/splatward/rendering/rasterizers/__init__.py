"""The rasterizers. gsplat, `numba_backend` and `torch_backend` are differentiable; the two fused ones are faster."""

from .selection import select_fused_rasterizer, select_rasterizer, select_render_device, should_use_gsplat

__all__ = ["select_fused_rasterizer", "select_rasterizer", "select_render_device", "should_use_gsplat"]
