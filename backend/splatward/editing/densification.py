"""Densification by splitting, which leaves the asset's appearance nearly unchanged."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..rendering import compute_blend_weights
from .state import EditState, overwrite_rows

# Three Gaussians of this scale and spacing, in units of the parent's standard deviation, sum to the parent's profile.
_CHILD_SCALE = 0.6
_CHILD_SPACING = 1.15
# The children's opacities, as fractions of the parent's.
_MIDDLE_OPACITY_FRACTION = 0.86
_SIDE_OPACITY_FRACTION = 0.40
# Alpha compounds instead of adding, so each fraction grows by this multiple of the parent's opacity.
_COMPOUNDING_CORRECTION = 0.14
# These keep the logits finite.
_MIDDLE_LOGIT_EPSILON = 1e-4
_SIDE_LOGIT_EPSILON = 1e-6

_AREA_RESOLUTION = 160  # pixels
_SPLIT_ROUND_COUNT = 8
_MAX_SPLIT_RATIO = 12  # A Gaussian that is this many times too long is haze, and would use up the budget.
_MAX_SPLIT_URGENCY = 2


def split_gaussians(state: EditState, indices: Tensor, axis_indices: Tensor) -> EditState:
    """Split each Gaussian in `indices` [R] into three along its local axis `axis_indices` [R].

    The middle child replaces its parent, and the two side children are appended.
    """
    parents = state.gaussians.take(indices)
    axis_mask = torch.nn.functional.one_hot(axis_indices, 3).to(parents.means.dtype)  # [R, 3]
    offsets = _CHILD_SPACING * torch.einsum("sar,ra->rs", parents.compute_scaled_axes(), axis_mask)  # [R, 3]
    log_scales = parents.log_scales + axis_mask * parents.means.new_tensor(_CHILD_SCALE).log()

    opacities = parents.opacity_logits.sigmoid()
    middle_opacities = opacities * (_MIDDLE_OPACITY_FRACTION + _COMPOUNDING_CORRECTION * opacities)
    side_opacities = opacities * (_SIDE_OPACITY_FRACTION + _COMPOUNDING_CORRECTION * opacities)
    middle = replace(parents, log_scales=log_scales, opacity_logits=middle_opacities.logit(_MIDDLE_LOGIT_EPSILON))
    side = replace(parents, log_scales=log_scales, opacity_logits=side_opacities.logit(_SIDE_LOGIT_EPSILON))
    sides = replace(side, means=side.means - offsets).concatenate(replace(side, means=side.means + offsets))
    state = state.with_children(indices.repeat(2), sides)
    overwrite_rows(state.gaussians, indices, middle)  # `with_children` has copied every tensor.
    return state


@torch.no_grad()
def split_visible_gaussians(
    state: EditState, cameras: Sequence[Camera], candidate_mask: Tensor, max_scale: float, max_added_count: int
) -> EditState:
    """Split the Gaussians of `candidate_mask` [N] that are longer than `max_scale`, so that they can show a texture.

    Those that cover the most pixels of `cameras` come first. `state` must not have children yet.
    """
    areas = torch.zeros_like(state.gaussians.opacity_logits)
    for camera in cameras:
        view = compute_blend_weights(state.gaussians, camera.with_resolution(_AREA_RESOLUTION))
        areas.index_add_(0, view.gaussian_ids, view.weight_sums[:, 0])
    areas *= candidate_mask & (state.gaussians.log_scales.amax(1).exp() < _MAX_SPLIT_RATIO * max_scale)
    max_count = len(areas) + max_added_count
    for rounds_left in range(_SPLIT_ROUND_COUNT, 0, -1):
        log_scales, axis_indices = state.gaussians.log_scales.max(1)
        priorities = areas * (log_scales.exp() / max_scale - 1).clamp(0, _MAX_SPLIT_URGENCY)
        split_count = min(int((priorities > 0).sum()), (max_count - len(areas)) // 2 // rounds_left)
        indices = priorities.topk(split_count).indices
        state = split_gaussians(state, indices, axis_indices[indices])
        parent_areas = areas[indices]
        areas[indices] = parent_areas / 2
        areas = torch.cat([areas, parent_areas.repeat(2) / 4])
    return state
