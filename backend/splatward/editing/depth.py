"""Depth maps of the surface that a view sees, and tests of which Gaussians belong to that surface."""

from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..rendering import BlendWeights, Gaussians, compute_blend_weights
from ..rendering.projection import compute_pixel_size
from ..rendering.rasterizers.compilation import compile_kernel
from ..rendering.rasterizers.cpu_runtime import to_array

MIN_SURFACE_ALPHA = 0.3  # a pixel with less alpha has no surface
MEDIAN_QUANTILE = 0.5  # of a pixel's alpha: the depth at which it is reached is the surface's
_FRONT_QUANTILE = 0.05  # of a pixel's alpha: the depth at which it is reached is the surface's outer boundary
_SURFACE_THICKNESS = 10.0  # pixel widths on either side of a surface that count as part of it
_SHELL_QUANTILE = 0.1  # of a pixel's alpha: the depth at which it is reached is a translucent shell's
_MIN_SHELL_WIDTH = 5  # pixels: a narrower region is the soft edge of a nearer surface
_ROUGHNESS_SIGMA = 3  # pixels
_MAX_ROUGHNESS = 4  # pixel widths: limits what a depth discontinuity adds to a region's mean
_MIN_REFLECTION_ROUGHNESS = 1  # pixel widths
_MAX_SHELL_GAP = 0.15  # between a shell and its reflection, relative to the depth
_MAX_SHELL_ROUGHNESS_RATIO = 0.7  # relative to the median depth's roughness
_MEDIAN_FILTER_SIZE = 7  # pixels
_SMOOTHING_SIGMA = 5  # pixels
_OUTER_MARGIN = 1.5  # pixel widths between the outer boundary and the outer depth map
# A Gaussian is on the far side if it contributes this many times more from behind. The ratio is well above 1, because
# a single layer contributes equally from both sides.
_MAX_BACK_TO_FRONT_RATIO = 4
_BACK_VIEW_DOWNSCALE = 3
_MIN_BACK_VIEW_RESOLUTION = 8  # pixels


def unproject(camera: Camera, pixel_coordinates: Tensor, depths: Tensor) -> Tensor:
    """Return the world positions [P, 3] at `pixel_coordinates` [P, 2] and `depths` [P]."""
    principal_point = depths.new_tensor([camera.cx, camera.cy])
    focal_lengths = depths.new_tensor([camera.fx, camera.fy])
    xy = (pixel_coordinates - principal_point) / focal_lengths
    if not camera.orthographic:
        xy = xy * depths[:, None]
    camera_points = torch.cat([xy, depths[:, None]], dim=1)
    return camera_points @ depths.new_tensor(camera.rotation.T) + depths.new_tensor(camera.position)


@compile_kernel
def _find_crossings(
    pixel_ids: np.ndarray, gaussian_ids: np.ndarray, weights: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return the Gaussian [P] at which each pixel's weights, which are from front to back, sum to `thresholds` [P].

    An empty pixel gets the last Gaussian of the nearest pixel before it that has any.
    """
    remainders = thresholds.copy()
    crossing_ids = np.full(len(thresholds), -1, np.int64)
    last_ids = np.zeros(len(thresholds), np.int32)
    for entry in range(len(weights)):
        pixel_id = pixel_ids[entry]
        last_ids[pixel_id] = gaussian_ids[entry]
        if remainders[pixel_id] > 0:
            remainders[pixel_id] -= weights[entry]
            crossing_ids[pixel_id] = gaussian_ids[entry]
    fallback_id = 0
    for pixel_id in range(len(thresholds)):
        if crossing_ids[pixel_id] < 0:
            crossing_ids[pixel_id] = fallback_id
        else:
            fallback_id = last_ids[pixel_id]
    return crossing_ids


def find_quantile_gaussians(view: BlendWeights, *quantiles: float) -> list[Tensor]:
    """Return, for each quantile, the Gaussian [H, W] at which each pixel reaches that fraction of its alpha.

    The values are indices into the view's visible Gaussians.
    """
    entries = [to_array(tensor.cpu()) for tensor in (view.pixel_ids, view.local_gaussian_ids, view.weights)]
    alpha = to_array(view.alpha.flatten().cpu())
    index_maps = [torch.from_numpy(_find_crossings(*entries, quantile * alpha)) for quantile in quantiles]
    return [index_map.view(view.camera.height, -1).to(view.weights.device) for index_map in index_maps]


def find_surface_gaussians(view: BlendWeights) -> Tensor:
    """Return the index [H, W], among the view's visible Gaussians, of the one at each pixel's median depth."""
    return find_quantile_gaussians(view, MEDIAN_QUANTILE)[0]


def compute_median_depths(view: BlendWeights) -> Tensor:
    """Return the depth map [H, W] of the surface."""
    return view.depths[find_surface_gaussians(view)]


def compute_shell_depths(view: BlendWeights) -> Tensor:
    """Return the median depths [H, W], or those of a translucent shell wherever that is the smoother surface.

    A scan shows gloss as a faint shell with the reflection behind it, so the median is inside the asset. Under a
    floater, the median is the smoother of the two.
    """
    depths = view.depths[torch.stack(find_quantile_gaussians(view, _SHELL_QUANTILE, MEDIAN_QUANTILE))].cpu()
    pixel_sizes = compute_pixel_size(view.camera, depths[1]).numpy()
    shell_depths, median_depths = depths.numpy()
    gaps = median_depths - shell_depths
    is_apart = (gaps > _SURFACE_THICKNESS * pixel_sizes) & (view.alpha[..., 0].cpu().numpy() >= MIN_SURFACE_ALPHA)
    region_ids, _ = ndimage.label(ndimage.grey_opening(is_apart, _MIN_SHELL_WIDTH))
    areas = np.bincount(region_ids.ravel()).clip(1)

    def compute_region_means(image: np.ndarray) -> np.ndarray:
        return (np.bincount(region_ids.ravel(), image.ravel()) / areas)[region_ids]

    shell_roughness, median_roughness = (
        compute_region_means(
            (abs(item - ndimage.gaussian_filter(item, _ROUGHNESS_SIGMA)) / pixel_sizes).clip(0, _MAX_ROUGHNESS)
        )
        for item in (shell_depths, median_depths)
    )
    is_shell = (region_ids > 0) & (compute_region_means(gaps / median_depths) < _MAX_SHELL_GAP)
    is_shell &= median_roughness > np.maximum(shell_roughness / _MAX_SHELL_ROUGHNESS_RATIO, _MIN_REFLECTION_ROUGHNESS)
    is_shell = ndimage.maximum_filter(is_shell, _MIN_SHELL_WIDTH) & is_apart
    return torch.from_numpy(np.where(is_shell, shell_depths, median_depths)).to(view.depths.device)


def compute_outer_depths(view: BlendWeights) -> Tensor:
    """Return a smooth depth map [H, W] just in front of the surface. Floaters further out are ignored."""
    is_uncovered = view.alpha[..., 0].cpu().numpy() < MIN_SURFACE_ALPHA
    nearest_covered = tuple(ndimage.distance_transform_edt(is_uncovered, return_distances=False, return_indices=True))
    (front_indices,) = find_quantile_gaussians(view, _FRONT_QUANTILE)
    front_depths = view.depths[front_indices].cpu().numpy()[nearest_covered]
    depths = compute_shell_depths(view).cpu().numpy()[nearest_covered]
    depths = ndimage.median_filter(depths, _MEDIAN_FILTER_SIZE)
    pixel_sizes = compute_pixel_size(view.camera, torch.from_numpy(depths)).numpy()

    # The blur removes the bumps of single Gaussians, and is suppressed at the much larger steps between surfaces.
    blur_change = ndimage.gaussian_filter(depths, _SMOOTHING_SIGMA) - depths
    relative_change = blur_change / (_SURFACE_THICKNESS / 2 * pixel_sizes)
    depths = depths + blur_change / (1 + relative_change**4)

    front_offsets = ((depths - front_depths) / pixel_sizes).clip(0, _SURFACE_THICKNESS)  # in pixel widths
    front_offsets = ndimage.gaussian_filter(front_offsets, 2 * _SMOOTHING_SIGMA)
    outer_depths = depths - (front_offsets + _OUTER_MARGIN) * pixel_sizes
    return torch.from_numpy(outer_depths).to(view.depths.device)


def compute_surface_mask(view: BlendWeights, depths: Tensor | None = None) -> Tensor:
    """Return [V] whether each visible Gaussian is not far behind `depths` [H, W], which default to the median."""
    depths = compute_median_depths(view) if depths is None else depths
    surface_depths = view.compute_weighted_mean(depths[..., None])[:, 0]
    return view.depths - surface_depths < _SURFACE_THICKNESS * view.pixel_sizes


def compute_near_side_mask(
    gaussians: Gaussians, view: BlendWeights, pixel_mask: Tensor, depths: Tensor | None = None
) -> Tensor:
    """Return [V] whether each visible Gaussian is on the camera-facing surface around `pixel_mask` [H, W].

    A thin or translucent part also shows its far side faintly. That side contributes more to a view from behind.
    `depths` [H, W] are as in `compute_surface_mask`.
    """
    camera = view.camera
    pivot_depth = float(compute_median_depths(view)[pixel_mask].median())
    pivot = camera.position + camera.rotation[:, 2] * pivot_depth
    back_camera = replace(camera, cx=camera.width - camera.cx).with_orbit(pivot, 180)
    back_resolution = max(_MIN_BACK_VIEW_RESOLUTION, max(camera.width, camera.height) // _BACK_VIEW_DOWNSCALE)
    back_view = compute_blend_weights(gaussians, back_camera.with_resolution(back_resolution))

    back_weights = back_view.weight_sums.new_zeros(len(gaussians)).index_copy(
        0, back_view.gaussian_ids, back_view.weight_sums[:, 0]
    )
    back_weights = (
        back_weights[view.gaussian_ids] * (camera.fx / back_view.camera.fx) ** 2
    )  # in the front view's pixels
    return compute_surface_mask(view, depths) & (back_weights < _MAX_BACK_TO_FRONT_RATIO * view.weight_sums[:, 0])
