"""What an edited view shows of the Gaussians: its blend weights, its surface, and how well it sees each Gaussian."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy import ndimage
from torch import Tensor

from splatward_core.scene.camera import Camera
from splatward_core.settings.edit import VIEW_SIZE

from ...ops.image import resize_image
from ...rendering import BlendWeights, Gaussians, compute_blend_weights, render
from ...rendering.projection import compute_pixel_size
from ..depth import MIN_SURFACE_ALPHA, compute_median_depths
from .filters import (
    blur_image,
    compute_distances,
    compute_local_contrast,
    compute_local_mean,
    compute_max_norm,
    fill_from_nearest,
    smoothstep,
)

MIN_PIXEL_WEIGHT = 0.2  # a pixel with less weight is no evidence
_TRANSMITTANCE_CUTOFF = 1e-3  # changes no pixel by more than a quarter of a level
_ALPHA_RAMP = (0.4, 0.95)  # An image editor treats a translucent pixel as a dark one, so such a pixel counts less.
_EDITABLE_RAMP = (0.5, 0.95)  # of a pixel's alpha
_DEPTH_FILTER_SIZE = 5  # pixels
_OCCLUSION_STEP = 14  # pixel widths of depth within 3 × 3 pixels
_GRADIENT_SIGMA = 3  # pixels
_FEATHER_WIDTH = 5  # pixels from an occluding edge
_MIN_FEATHER = 0.05
_SURFACE_RAMP = (16, 6)  # pixel widths behind the surface, over which a Gaussian becomes part of it
_MAX_UNCHANGED_DIFFERENCE = 0.02
_DISCREPANCY_PENALTY = 1e-3
_MIN_DIVISOR = 1e-6


@dataclass(frozen=True, eq=False)
class TrainingView:
    """One view as it should look."""

    camera: Camera
    image: Tensor  # [H, W, 3] on black
    weights: Tensor  # [H, W] in 0..1: how far each pixel is evidence


@dataclass(frozen=True, eq=False)
class Observation:
    """A training view of at most `VIEW_SIZE` pixels, on the CPU. It stays valid while the geometry is unchanged."""

    view: BlendWeights
    original: Tensor  # [H, W, 3] the unedited render, which may exceed 1
    target: Tensor  # [H, W, 3]
    weights: Tensor  # [H, W] the view's weights, reduced where the pixel is translucent or not editable
    depths: Tensor  # [H, W] of the surface
    occlusion_mask: Tensor  # [H, W] the depth discontinuities
    quality: Tensor  # [H, W] in 0..1: `weights`, reduced at grazing angles and near occluding edges
    support: Tensor  # [V] in 0..1: the mean quality over each visible Gaussian, or 0 if it is far behind the surface

    def render_colors(self, gaussians: Gaussians) -> Tensor:
        """Return the image [H, W, 3] of `gaussians`, which differ from the observed ones only in color."""
        colors = gaussians.evaluate_sh(self.view.camera, self.view.gaussian_ids.to(gaussians.device))
        return self.view.blend(colors.cpu().clamp_min(0))


def _compute_facing_cosines(depths: Tensor, pixel_sizes: Tensor, smooth_mask: Tensor) -> Tensor:
    """Return the cosine [H, W] between the surface's normal and the line of sight."""
    gradients = torch.stack(torch.gradient(depths), dim=2) / pixel_sizes[..., None]
    gradients = compute_local_mean(gradients, smooth_mask, _GRADIENT_SIGMA)
    return blur_image((1 + gradients.square().sum(2)).rsqrt(), _GRADIENT_SIGMA)


def _reduce_target(gaussians: Gaussians, training_view: TrainingView, original: Tensor, mask: Tensor) -> Tensor:
    """Return the view's image [h, w, 3] as if it had been made from the smaller render `original` [h, w, 3].

    A smaller render is not a resized larger one, since each Gaussian covers at least a pixel. Whatever the image has of
    that discrepancy is regressed out, separately for the unchanged and the changed pixels of `mask` [h, w].
    """
    image = training_view.image.cpu()
    if image.shape == original.shape:
        return image.clamp(0, 1)
    height, width = mask.shape
    large_render = render(gaussians, training_view.camera)[0].cpu().clamp_max(1)
    target, resized_render = (resize_image(item, height, width, "bicubic") for item in (image, large_render))
    original = original.clamp_max(1)
    terms = torch.cat([resized_render - original, original, torch.ones_like(original[..., :1])], dim=2)  # [h, w, 7]
    is_changed = compute_max_norm(blur_image(target - resized_render, 1)) > _MAX_UNCHANGED_DIFFERENCE
    for group in (is_changed, ~is_changed):
        rows = terms[group & mask].double()
        gram = rows.T @ rows + _DISCREPANCY_PENALTY * torch.eye(rows.shape[1])
        coefficients = torch.linalg.solve(gram, rows.T @ target[group & mask].double()).float()
        target[group] -= terms[group][:, :3] @ coefficients[:3]
    return target.clamp(0, 1)


@torch.no_grad()
def observe_view(gaussians: Gaussians, training_view: TrainingView, editable_mask: Tensor) -> Observation | None:
    """Analyze `training_view`, or return None if it holds no evidence about the Gaussians in `editable_mask` [N]."""
    camera = training_view.camera
    camera = camera.with_resolution(min(max(camera.width, camera.height), VIEW_SIZE))
    view = compute_blend_weights(gaussians, camera, "cpu", _TRANSMITTANCE_CUTOFF)
    if not len(view.gaussian_ids):
        return None
    alpha = view.alpha[..., 0]
    is_editable = editable_mask.cpu()[view.gaussian_ids]
    editable_fractions = view.blend(is_editable[:, None].float())[..., 0] / alpha.clamp_min(_MIN_DIVISOR)
    weights = resize_image(training_view.weights.cpu().float()[..., None], camera.height, camera.width)[..., 0]
    weights = weights * smoothstep(alpha, *_ALPHA_RAMP) * smoothstep(editable_fractions, *_EDITABLE_RAMP)
    evidence_mask = weights > MIN_PIXEL_WEIGHT
    if not evidence_mask.any():
        return None

    depths = fill_from_nearest(compute_median_depths(view), alpha >= MIN_SURFACE_ALPHA)
    depths = torch.from_numpy(ndimage.median_filter(depths.numpy(), _DEPTH_FILTER_SIZE))
    pixel_sizes = compute_pixel_size(camera, depths)
    occlusion_mask = compute_local_contrast(depths[..., None]) > _OCCLUSION_STEP * pixel_sizes
    smooth_mask = evidence_mask & ~occlusion_mask
    edge_distances = compute_distances(torch.nn.functional.pad(~smooth_mask, (1, 1, 1, 1), value=True))[1:-1, 1:-1]
    feather = smoothstep(edge_distances, 0, _FEATHER_WIDTH).clamp_min(_MIN_FEATHER)
    quality = weights * feather * _compute_facing_cosines(depths, pixel_sizes, smooth_mask)

    mean_quality, surface_depths = view.compute_weighted_mean(torch.stack([quality, depths], dim=2)).T
    nearness = smoothstep((view.depths - surface_depths) / view.pixel_sizes, *_SURFACE_RAMP)
    original = view.render_image()
    return Observation(
        view=view,
        original=original,
        target=_reduce_target(gaussians, training_view, original, evidence_mask),
        weights=weights,
        depths=depths,
        occlusion_mask=occlusion_mask,
        quality=quality,
        support=mean_quality * nearness * is_editable,
    )


def compute_support(observations: Sequence[Observation], gaussian_count: int) -> Tensor:
    """Return how well [N] the best of `observations` sees each Gaussian: 0 if it is hidden, and 1 if seen face-on."""
    support = torch.zeros(gaussian_count)
    for observation in observations:
        support.scatter_reduce_(0, observation.view.gaussian_ids, observation.support, "amax")
    return support
