"""What the views show beyond an edit field's color maps: lifted where it is seen, and continued where it is not."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from scipy import ndimage
from torch import Tensor

from ...rendering import Gaussians
from .atlas import compute_residual
from .edit_field import EditField
from .filters import (
    compute_local_contrast,
    compute_local_mean,
    compute_max_norm,
    dilate_mask,
    resize_mask,
    sample_indices,
    smoothstep,
)
from .observation import MIN_PIXEL_WEIGHT, Observation
from .texture import Quilt, TextureExemplar, create_quilt

# Each threshold is a constant plus a fraction of the local contrast, since resampling and misalignment grow with that.
_STRONG_THRESHOLD = (0.15, 0.5)
_WEAK_THRESHOLD = (0.04, 0.25)
_NOISE_THRESHOLD = (2 / 255, 0.04)
_MIN_STRONG_PIXEL_COUNT = 6  # in a connected component that counts as paint
_NOISE_SIGMA = 2  # pixels
_NOISE_WINDOW = 7  # pixels
_NOISE_RAMP = (1, 2.5)  # in units of the threshold
_PAINT_MARGIN = 2  # pixels

_REFERENCE_COLOR_COUNT = 1000
_COMMON_COLOR_COUNT = 3  # of the reference colors
_MIN_RARE_COLOR_DISTANCE = 0.2
_MIN_RARE_RESIDUAL_DISTANCE = 0.1
_MIN_REFERENCE_DISTANCE = 0.4  # of the textured region's width
_BLOCK_SIZE = 1 << 12

_LIFTING_ITERATION_COUNT = 8
_SUPPORT_RAMP = (0.02, 0.2)  # over which the lifted residual replaces the continued one
_BLEND_EXPONENT = 3
_MIN_BLEND_WEIGHT = 1e-12
_SMOOTH_CENTER_COUNT = 128
_SMOOTH_SIGMA = 0.3  # of the visible Gaussians' RMS distance from their centroid
_SMOOTH_COLOR_SIGMA = 0.25
_SMOOTH_DECAY = 0.002  # the fraction of the evidence below which the smooth part fades to zero
_MAX_DISTANCE = 100  # sigmas: keeps the squared distances of far floaters finite
_MIN_KERNEL_EXPONENT = -40  # avoids denormal numbers, which are slow
_MIN_OFFSET = 1 / 255


def _get_threshold(threshold: tuple[float, float], contrast: Tensor) -> Tensor:
    return threshold[0] + threshold[1] * contrast


def find_mismatch(target: Tensor, image: Tensor, mask: Tensor, seed_mask: Tensor) -> Tensor:
    """Return the regions of `mask` [H, W] where `target` and `image` [H, W, 3] differ, strongly in `seed_mask`."""
    magnitudes = compute_max_norm(target - image.clamp_max(1))
    contrast = compute_local_contrast(image.clamp_max(1))
    is_weak = mask & (magnitudes > _get_threshold(_WEAK_THRESHOLD, contrast))
    is_strong = mask & seed_mask & (magnitudes > _get_threshold(_STRONG_THRESHOLD, contrast))
    component_ids, component_count = ndimage.label(is_weak.numpy(), torch.ones(3, 3).numpy())
    component_ids = torch.from_numpy(component_ids).long()
    strong_counts = component_ids[is_strong].bincount(minlength=component_count + 1)
    return (strong_counts >= _MIN_STRONG_PIXEL_COUNT)[component_ids]


def find_rare_colors(observation: Observation, restyled: Gaussians, region: Tensor) -> Tensor:
    """Return the pixels [h, w] of a textured `region` that are unlike its distant parts, as a logo is.

    A pixel is alike if it has either their color, or their difference from the render of `restyled`.
    """
    region = region & (observation.weights > MIN_PIXEL_WEIGHT)
    is_rare = torch.zeros_like(region)
    reference_indices = sample_indices(region[region], _REFERENCE_COLOR_COUNT)
    if len(reference_indices) < _COMMON_COLOR_COUNT:
        return is_rare
    colors = observation.target[region]
    residuals = colors - observation.render_colors(restyled)[region]
    coordinates = region.nonzero() / (_MIN_REFERENCE_DISTANCE * len(colors) ** 0.5)
    features = (coordinates, colors / _MIN_RARE_COLOR_DISTANCE, residuals / _MIN_RARE_RESIDUAL_DISTANCE)
    candidate_indices = (compute_max_norm(residuals) > _WEAK_THRESHOLD[0]).nonzero()[:, 0]
    counts = torch.full((len(colors),), _COMMON_COLOR_COUNT)
    for indices in candidate_indices.split(_BLOCK_SIZE):
        is_near, has_color, has_residual = (
            torch.cdist(item[indices], item[reference_indices]) < 1 for item in features
        )
        counts[indices] = (~is_near & (has_color | has_residual)).sum(1)
    is_rare[region] = counts < _COMMON_COLOR_COUNT
    return is_rare


def _compute_view_residual(observation: Observation, restyled: Gaussians, is_textured: Tensor, mask: Tensor) -> Tensor:
    """Return the residual [h, w, 3] within `mask` [h, w] that the `restyled` Gaussians leave.

    Outside of a texture, a residual at the level of noise is dropped, or it would blur the asset.
    """
    image = observation.render_colors(restyled)
    residual = compute_residual(observation.target, image)
    magnitudes = compute_max_norm(compute_local_mean(residual, observation.weights * mask, _NOISE_SIGMA))
    noise = _get_threshold(_NOISE_THRESHOLD, compute_local_contrast(image.clamp_max(1), _NOISE_WINDOW))
    gains = torch.where(is_textured, 1, smoothstep(magnitudes / noise, *_NOISE_RAMP))
    return residual * (gains * mask)[..., None]


def _lift_residual(observation: Observation, residual: Tensor, pixel_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return offsets [V, 3] that reproduce `residual` [h, w, 3], and each Gaussian's mean of `pixel_weights`."""
    view = observation.view
    pixel_weights = pixel_weights[..., None]
    weight_sums = view.backproject(pixel_weights)
    step_sizes = (observation.support[:, None] > 0) / weight_sums.clamp_min(_MIN_BLEND_WEIGHT)
    offsets = torch.zeros_like(view.colors)
    for _ in range(_LIFTING_ITERATION_COUNT):
        offsets += step_sizes * view.backproject(pixel_weights * (residual - view.blend(offsets)))
    return offsets, (weight_sums / view.weight_sums)[:, 0]


class _SmoothField:
    """Kernel regression over position and color, which carries the residual's lowest frequencies across occlusions."""

    def __init__(self, gaussians: Gaussians, weights: Tensor) -> None:
        """Place the kernels on the `gaussians` that have `weights` [N]."""
        center_ids = sample_indices(weights, _SMOOTH_CENTER_COUNT)
        centroid = gaussians.means[center_ids].mean(0)
        radius = (gaussians.means[center_ids] - centroid).square().sum(1).mean().sqrt().clamp_min(_MIN_BLEND_WEIGHT)
        positions = ((gaussians.means - centroid) / (_SMOOTH_SIGMA * radius)).clamp(-_MAX_DISTANCE, _MAX_DISTANCE)
        self._features = torch.cat([positions, gaussians.base_colors.clamp(0, 1) / _SMOOTH_COLOR_SIGMA], dim=1)
        self._centers = self._features[center_ids]

    def _evaluate_kernels(self, ids: Tensor) -> Tensor:
        return (
            torch.cdist(self._features[ids], self._centers).square_().mul_(-0.5).clamp_min_(_MIN_KERNEL_EXPONENT).exp_()
        )

    def fit(self, ids: Tensor, values: Tensor, weights: Tensor) -> Tensor:
        """Return each kernel's weighted sums [C, 4] of `values` [M, 3] and of ones, at the Gaussians `ids` [M]."""
        columns = torch.nn.functional.pad(values, (0, 1), value=1) * (weights / weights.sum())[:, None]
        blocks = zip(ids.split(_BLOCK_SIZE), columns.split(_BLOCK_SIZE), strict=True)
        return torch.stack([self._evaluate_kernels(block_ids).T @ block for block_ids, block in blocks]).sum(0)

    def predict(self, sums: Tensor, ids: Tensor) -> Tensor:
        """Return the values [M, 3] at the Gaussians `ids` [M], given a result of `fit`."""
        totals = torch.cat([self._evaluate_kernels(block_ids) @ sums for block_ids in ids.split(_BLOCK_SIZE)])
        return totals[:, :3] / (totals[:, 3:] + _SMOOTH_DECAY)


class _LiftedView(NamedTuple):
    """One view's residual on the V Gaussians that it sees."""

    observation: Observation
    layer_map: Tensor  # [h, w] with -1 at paint
    support: Tensor  # [V]
    smooth_sums: Tensor  # [C, 4] the low band, from `_SmoothField.fit`
    details: Tensor  # [V, 3] the high band

    def create_exemplar(self, restyled: Gaussians, smooth_offsets: Tensor) -> TextureExemplar:
        """Return the view's texture, with all views' low band `smooth_offsets` [N, 3] in place of its own."""
        view = self.observation.view
        colors = restyled.evaluate_sh(view.camera, view.gaussian_ids).clamp(0, 1)
        changes = self.details + smooth_offsets[view.gaussian_ids]
        return TextureExemplar(self.observation, view.blend(colors), view.blend(changes), self.layer_map)


def _lift_views(
    field: EditField,
    restyled: Gaussians,
    smooth_field: _SmoothField,
    observations: Sequence[Observation],
    paint_masks: Sequence[Tensor],
) -> Iterator[_LiftedView]:
    is_changed_layer = torch.tensor([not layer.is_unchanged for layer in field.layers])
    is_textured_layer = torch.tensor([layer.has_texture for layer in field.layers])
    is_changed = field.get_changed_mask()
    for observation, layer_map, paint_mask in zip(observations, field.layer_maps, paint_masks, strict=True):
        view = observation.view
        ids = view.gaussian_ids
        mask = is_changed_layer[layer_map] & ~dilate_mask(resize_mask(paint_mask, layer_map.shape), _PAINT_MARGIN)
        residual = _compute_view_residual(observation, restyled, is_textured_layer[layer_map], mask)
        offsets, coverage = _lift_residual(observation, residual, observation.weights * mask)
        support = observation.support * coverage * is_changed[ids]
        if support.any():
            sums = smooth_field.fit(ids, offsets, support * view.weight_sums[:, 0])
            details = offsets - smooth_field.predict(sums, ids)
            yield _LiftedView(observation, torch.where(mask, layer_map, -1), support, sums, details)


def _blend_details(lifted_views: Sequence[_LiftedView], gaussian_count: int) -> tuple[Tensor, Tensor]:
    """Return the high band [N, 3] from the views that see each Gaussian best, and how far [N] it can be trusted."""
    detail_sums = torch.zeros(gaussian_count, 3)
    weight_sums = torch.zeros(gaussian_count)
    support = torch.zeros(gaussian_count)
    for lifted in lifted_views:
        ids = lifted.observation.view.gaussian_ids
        weights = lifted.support**_BLEND_EXPONENT
        detail_sums.index_add_(0, ids, weights[:, None] * lifted.details)
        weight_sums.index_add_(0, ids, weights)
        support.scatter_reduce_(0, ids, lifted.support, "amax")
    return detail_sums / weight_sums[:, None].clamp_min(_MIN_BLEND_WEIGHT), smoothstep(support, *_SUPPORT_RAMP)


def compute_residual_offsets(
    field: EditField,
    restyled: Gaussians,
    observations: Sequence[Observation],
    paint_masks: Sequence[Tensor],
    up: Tensor,
    quilts: dict[int, Quilt | None] | None = None,
) -> Tensor:
    """Return the color offsets [N, 3] that add the rest of the observations' look to `restyled`, from `field.apply`.

    The views are blended in two frequency bands (Burt and Adelson 1983). The low band is one smooth function of all
    views, so a difference in exposure leaves no seam. The high band comes from the views that see a Gaussian best, and
    is synthesized where none does. The pixels of `paint_masks` [H, W] are left out. All tensors are on the CPU.

    `quilts` caches each layer's texture layout, so that a call after densification places the texture identically.
    """
    quilts = {} if quilts is None else quilts
    smooth_offsets = torch.zeros(len(restyled), 3)
    changed_ids = field.get_changed_mask().nonzero()[:, 0]
    if not field.support[changed_ids].any():
        return smooth_offsets
    smooth_field = _SmoothField(restyled, field.support * field.get_changed_mask())
    lifted_views = list(_lift_views(field, restyled, smooth_field, observations, paint_masks))
    if not lifted_views:
        return smooth_offsets
    mean_sums = torch.stack([lifted.smooth_sums for lifted in lifted_views]).mean(0)
    smooth_offsets[changed_ids] = smooth_field.predict(mean_sums, changed_ids)
    details, visibility = _blend_details(lifted_views, len(restyled))
    offsets = smooth_offsets + visibility[:, None] * details

    for layer_id, layer in enumerate(field.layers):
        if layer.has_texture:
            exemplars = [lifted.create_exemplar(restyled, smooth_offsets) for lifted in lifted_views]
            ids = (field.layer_ids == layer_id).nonzero()[:, 0]
            seen_changes = smooth_offsets[ids] + details[ids]
            members = restyled.take(ids)
            if layer_id not in quilts:
                quilts[layer_id] = create_quilt(members, seen_changes, visibility[ids], exemplars, layer_id, up)
            if (quilt := quilts[layer_id]) is None:
                continue
            changes = quilt.sample_changes(members, seen_changes, visibility[ids])
            # The two are nearly independent, so these weights keep the contrast constant across the transition.
            offsets[ids] += (1 - visibility[ids, None].square()).sqrt() * (changes - smooth_offsets[ids])

    base_colors = restyled.base_colors
    offsets = offsets.clamp(-base_colors.clamp_min(0), (1 - base_colors).clamp_min(0))
    return offsets * smoothstep(compute_max_norm(offsets), _MIN_OFFSET, 2 * _MIN_OFFSET)[:, None]
