"""The lifting of paint from one or more GT images onto the surfaces that they show, and onto no others."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from splatward_core.settings.edit import VIEW_SIZE

from ..engine.phase import Iterations, SingleStepPhase
from ..ops.image import resize_image
from .field import Observation
from .field.filters import resize_mask
from .gt_image import GtImage
from .paint_over import PaintOverPhase, recolor_under_paint
from .restyle import find_remaining_paint, observe_gt_images
from .state import EditState

_MIN_BROAD_FRACTION = 0.25  # of the asset's pixels: more paint than this is broad
_MAX_GROWTH = 0.28  # the Gaussians that broad paint, or a restyle with its paint, may add, relative to the asset's
_MIN_ADDED_COUNT = 4000  # allowed at `VIEW_SIZE` however small the asset is, which is enough for a logo
_MIN_DETAIL_QUALITY = 0.1  # Broad paint adds no Gaussians at occluding edges, where they would form a seam.
_BLEND_EXPONENT = 2
_MIN_BLEND_SUPPORT = 0.01
_MIN_RELATIVE_SUPPORT = 0.8  # of the best view's: a view that sees a surface less well leaves its detail to that one


def _blend_broad_paint(
    state: EditState, observations: dict[int, Observation], paint_masks: Sequence[Tensor]
) -> EditState:
    """Recolor the Gaussians from each view separately, and average the results by how well each view sees them."""
    gaussians = state.gaussians
    color_sums = torch.zeros_like(gaussians.base_colors)
    sh_sums = torch.zeros_like(gaussians.sh_rest)
    weight_sums = torch.zeros_like(gaussians.opacity_logits)
    for index, observation in observations.items():
        view = observation.view.to(gaussians.device)
        paint_mask = resize_mask(paint_masks[index], observation.weights.shape)
        if not paint_mask.any():
            continue
        target = torch.where(paint_mask[..., None], observation.target, observation.original)
        painted = recolor_under_paint(state, view, target.to(gaussians.device), paint_mask.to(gaussians.device))
        ids = view.gaussian_ids
        color_changes = painted.gaussians.base_colors[ids] - gaussians.base_colors[ids]
        weights = (observation.support.to(gaussians.device) + _MIN_BLEND_SUPPORT) ** _BLEND_EXPONENT
        weights = weights * color_changes.any(1)
        color_sums.index_add_(0, ids, weights[:, None] * color_changes)
        sh_sums.index_add_(0, ids, weights[:, None, None] * (painted.gaussians.sh_rest[ids] - gaussians.sh_rest[ids]))
        weight_sums.index_add_(0, ids, weights)
    weight_sums = torch.where(weight_sums > 0, weight_sums, 1)
    base_colors = gaussians.base_colors + color_sums / weight_sums[:, None]
    sh_rest = gaussians.sh_rest + sh_sums / weight_sums[:, None, None]
    return replace(state, gaussians=replace(gaussians, base_colors=base_colors, sh_rest=sh_rest))


def _remove_duplicate_paint(
    observations: dict[int, Observation], paint_masks: Sequence[Tensor], gaussian_count: int
) -> list[Tensor]:
    """Remove from each of `paint_masks` [H, W] the surfaces that another view both paints and sees better."""
    best_support = torch.zeros(gaussian_count)
    for index, observation in observations.items():
        paint_mask = resize_mask(paint_masks[index], observation.weights.shape)
        is_painted = observation.view.compute_weighted_mean(paint_mask[..., None].float())[:, 0] > 0.5
        best_support.scatter_reduce_(0, observation.view.gaussian_ids, observation.support * is_painted, "amax")
    masks = list(paint_masks)
    for index, observation in observations.items():
        margins = observation.support - _MIN_RELATIVE_SUPPORT * best_support[observation.view.gaussian_ids]
        masks[index] = masks[index] & resize_mask(
            observation.view.blend(margins[:, None])[..., 0] >= 0, masks[index].shape
        )
    return masks


class PaintLiftingPhase(SingleStepPhase):
    """Makes the asset show each of `gt_images` within its entry of `paint_masks` [H, W]. The result is in `state`.

    Broad paint goes into the colors of the existing Gaussians, and only what they can't show gets new ones. A `draft`
    works at a reduced resolution. `observations` are those of `observe_gt_images`, if the caller already has them.
    """

    name = "paint-lifting"

    def __init__(
        self,
        state: EditState,
        gt_images: Sequence[GtImage],
        paint_masks: Sequence[Tensor],
        observations: dict[int, Observation] | None,
        *,
        is_restyled: bool,
        draft: bool,
    ) -> None:
        self.state = state
        self.iteration_count = 1 + len(gt_images) * PaintOverPhase.iteration_count
        self._gt_images = gt_images
        self._paint_masks = [mask.cpu() for mask in paint_masks]
        self._observations = observations
        self._is_restyled = is_restyled
        self._draft = draft

    def step(self, index: int) -> Iterations:
        gt_images = self._gt_images
        masks = self._paint_masks
        initial_count = len(self.state.gaussians)
        is_broad = not self._is_restyled and any(gt.painted_fraction > _MIN_BROAD_FRACTION for gt in gt_images)
        if is_broad or len(gt_images) > 1:
            observations = self._observations or observe_gt_images(self.state, gt_images)
            unique_masks = _remove_duplicate_paint(observations, masks, initial_count)
            if is_broad:
                self.state = _blend_broad_paint(self.state, observations, masks)
                for gt_index, observation in observations.items():
                    remaining_mask, _ = find_remaining_paint(self.state, gt_images[gt_index], observation)
                    is_inner = ~resize_mask(observation.quality < _MIN_DETAIL_QUALITY, remaining_mask.shape)
                    unique_masks[gt_index] = unique_masks[gt_index] & remaining_mask & is_inner
            masks = unique_masks
        yield None

        allowed_count = (1 + _MAX_GROWTH) * (int(self.state.parent_indices.max()) + 1)
        painted_counts = [int(mask.sum()) for mask in masks]
        for gt, mask, painted_count in zip(gt_images, masks, painted_counts, strict=True):
            if not painted_count:
                continue
            camera, image = gt.camera, gt.image
            size = max(camera.width, camera.height)
            if self._draft and size > VIEW_SIZE:
                camera = camera.with_resolution(VIEW_SIZE)
                image = resize_image(image, camera.height, camera.width)
                mask = resize_mask(mask, image.shape[:2])
            max_added_count = None
            if is_broad or self._is_restyled:
                budget = max(allowed_count - initial_count, _MIN_ADDED_COUNT * (size / VIEW_SIZE) ** 2)
                max_added_count = int(budget * painted_count / sum(painted_counts))
            phase = PaintOverPhase(
                self.state,
                camera,
                image,
                mask.to(image.device),
                coarse=is_broad,
                draft=self._draft,
                max_added_count=max_added_count,
            )
            yield from phase.iterate()
            self.state = phase.state
