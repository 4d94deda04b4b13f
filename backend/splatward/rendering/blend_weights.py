"""A view as a sparse matrix. With the geometry fixed, the pixels are linear in the Gaussians' colors."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from .gaussians import Gaussians
from .projection import compute_pixel_size
from .rasterizers import select_fused_rasterizer, select_rasterizer
from .rasterizers.intersections import compute_view_tensors
from .sparse import multiply_sparse


@dataclass(frozen=True, eq=False)
class BlendWeights:
    """The matrix [H * W, V] of alpha × transmittance, as E nonzero entries over the V visible Gaussians.

    No weight is negative, and the weights of a pixel sum to at most 1. They work on any device, without gsplat.
    """

    camera: Camera
    gaussian_ids: Tensor  # [V] the scene's index of each visible Gaussian, ascending
    colors: Tensor  # [V, 3] the view-dependent colors, before the clamp at zero
    depths: Tensor  # [V]
    pixel_ids: Tensor  # [E] row-major
    local_gaussian_ids: Tensor  # [E] indices into `gaussian_ids`
    weights: Tensor  # [E]

    @property
    def pixel_sizes(self) -> Tensor:
        """The width [V] of a pixel at the depth of each Gaussian, in scene units."""
        return compute_pixel_size(self.camera, self.depths)

    @cached_property
    def weight_sums(self) -> Tensor:
        """The sum [V, 1] of each Gaussian's weights, which is its visible area in pixels."""
        return self.backproject(self.weights.new_ones(self.camera.height, self.camera.width, 1))

    @cached_property
    def alpha(self) -> Tensor:
        """The sum [H, W, 1] of each pixel's weights."""
        return self.blend(torch.ones_like(self.colors[:, :1]))

    def to(self, device: torch.device | str) -> Self:
        """Return the weights on `device`."""
        names = (field.name for field in fields(self) if field.name != "camera")
        return replace(self, **{name: getattr(self, name).to(device) for name in names})

    def blend(self, values: Tensor) -> Tensor:
        """Blend per-Gaussian `values` [V, C] into an image [H, W, C], differentiably."""
        return _BlendFunction.apply(values, self)

    def backproject(self, image: Tensor) -> Tensor:
        """Apply the transpose of `blend` to `image` [H, W, C], and return per-Gaussian sums [V, C]."""
        return multiply_sparse(
            self.weights, image.flatten(0, 1), self.pixel_ids, self.local_gaussian_ids, len(self.gaussian_ids)
        )

    def compute_weighted_mean(self, image: Tensor) -> Tensor:
        """Return the mean [V, C] of `image` [H, W, C] under each Gaussian, weighted by its blend weights."""
        return self.backproject(image) / self.weight_sums

    def render_image(self, offsets: Tensor | float = 0.0) -> Tensor:
        """Return the image [H, W, 3] on black, with `offsets` [V, 3] added to the base colors."""
        return self.blend((self.colors + offsets).clamp_min(0))


class _BlendFunction(torch.autograd.Function):
    """The product of `BlendWeights.blend`. Unlike plain autograd, it saves no [E, C] tensor for the backward pass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, view: BlendWeights) -> Tensor:
        ctx.view = view
        camera = view.camera
        pixel_count = camera.height * camera.width
        pixels = multiply_sparse(view.weights, values, view.local_gaussian_ids, view.pixel_ids, pixel_count)
        return pixels.reshape(camera.height, camera.width, -1)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        return ctx.view.backproject(grad_outputs[0]), None


@torch.no_grad()
def compute_blend_weights_batch(
    gaussians: Gaussians,
    cameras: Sequence[Camera],
    device: torch.device | str | None = None,
    transmittance_cutoff: float = 0.0,
) -> list[BlendWeights]:
    """Compute each view's weights on the Gaussians' device, and move them to `device` if it is given.

    A pixel stops early once its transmittance is at most `transmittance_cutoff`, so its alpha loses at most that much.
    The views share the CPU's threads, or the GPU's launches.
    """
    fused_rasterizer = select_fused_rasterizer(gaussians)
    if fused_rasterizer is None:
        find_intersections = select_rasterizer(gaussians.device).find_intersections
        views = [
            compute_view_tensors(find_intersections, gaussians, camera, transmittance_cutoff) for camera in cameras
        ]
    else:
        views = fused_rasterizer.compute_views(gaussians, cameras, transmittance_cutoff)
    pairs = zip(cameras, views, strict=True)
    return [BlendWeights(camera, *tensors).to(device or gaussians.device) for camera, tensors in pairs]


def compute_blend_weights(
    gaussians: Gaussians, camera: Camera, device: torch.device | str | None = None, transmittance_cutoff: float = 0.0
) -> BlendWeights:
    """Compute the weights of one view, as `compute_blend_weights_batch` does."""
    return compute_blend_weights_batch(gaussians, [camera], device, transmittance_cutoff)[0]
