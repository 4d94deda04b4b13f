"""Propagation of edits between views through the geometry. The C³Editor paper does not use the geometry.

The GT image is back-projected onto the surfaces that its view sees. Every other surface takes the running mean of the
edits that have seen it, each of which was inpainted around what was known before it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..engine.phase import Iterations, SingleStepPhase, StateDict
from ..engine.state_loading import check_keys, load_tensors
from ..ops.image import resize_image
from ..rendering import BlendWeights, compute_blend_weights, render
from .depth import MIN_SURFACE_ALPHA
from .paint_over import PaintOverPhase, solve_color_offsets
from .state import EditState

_FULL_VISIBILITY_FRACTION = 0.25  # of a Gaussian's largest area in any view: from this, a view determines its color
_LOWPASS_RESOLUTION = 64  # cells along an image: the anchor determines the color at coarser scales
_MIN_LOWPASS_CELL_SIZE = 2  # pixels
_MIN_NORMALIZING_ALPHA = 0.5
# A pixel's confidence rises from 0 to 1 over this range of its known fraction. A pixel that is half unknown still
# shows half of the old color, so it cannot guide an edit.
_CONFIDENCE_RAMP_START = 0.6
_CONFIDENCE_RAMP_WIDTH = 0.35
_SOLVER_ITERATION_COUNT = 6


@dataclass(frozen=True)
class Anchor:
    """The part of a view's edited appearance that is already determined."""

    image: Tensor  # [H, W, 3]
    confidence: Tensor  # [H, W, 1] in [0, 1]
    gt_confidence: Tensor  # [H, W, 1] the part of `confidence` that comes from the GT image itself

    def composite_over(self, edited_image: Tensor) -> Tensor:
        """Return the anchor where it is confident, and `edited_image` [H, W, 3] elsewhere."""
        return edited_image.lerp(self.image, self.confidence)

    def correct_edit(self, edited_image: Tensor) -> Tensor:
        """Return the anchor's low frequencies with half of the edit's detail, or the anchor where the GT view sees."""
        height, width = edited_image.shape[:2]
        cell_size = max(_MIN_LOWPASS_CELL_SIZE, max(height, width) // _LOWPASS_RESOLUTION)
        difference = (self.image - edited_image) * self.confidence
        low_frequency = resize_image(difference, math.ceil(height / cell_size), math.ceil(width / cell_size))
        corrected = edited_image + resize_image(low_frequency, height, width)
        return corrected.lerp(self.image, (self.confidence + self.gt_confidence) / 2)


def _compute_visible_areas(view: BlendWeights) -> Tensor:
    """Return each Gaussian's visible area [V] in scene units, so that near and distant views are comparable."""
    return view.weight_sums[:, 0] * view.pixel_sizes.square()


class AnchorPropagator:
    """Accumulates edits in the base colors of `state`, which must already show the GT image from view `gt_view`.

    `max_areas` [M] is each Gaussian's largest visible area in any of the `cameras`.
    """

    def __init__(self, state: EditState, cameras: Sequence[Camera], gt_view: int, max_areas: Tensor) -> None:
        self.state = state
        self._cameras = cameras
        self._max_areas = max_areas
        # The color of a Gaussian outside the mask is known too, because it does not change.
        self._gt_confidence = (~state.editable_mask).float()  # [M]
        self._raise_confidence(self._gt_confidence, self._compute_view(gt_view))
        self._confidence = self._gt_confidence.clone()  # [M]
        self._accumulated_areas = torch.zeros_like(max_areas)  # [M] the total weight of the running mean

    def state_dict(self) -> StateDict:
        return {
            "colours": self.state.gaussians.base_colors,
            "known": self._confidence,
            "shown": self._accumulated_areas,
        }

    def load_state_dict(self, state: StateDict) -> None:
        check_keys(state, self.state_dict())
        # The colors are copied first, because they may share storage with the caller's Gaussians.
        self._set_base_colors(self.state.gaussians.base_colors.clone())
        load_tensors(self.state_dict(), state)

    def render_anchor(self, view_index: int) -> Anchor:
        """Return what the edits so far determine about view `view_index`."""
        view = self._compute_view(view_index)
        confidences = torch.stack([self._confidence, self._gt_confidence], dim=1)[view.gaussian_ids]  # [V, 2]
        known_fractions = view.blend(confidences) / view.alpha.clamp_min(_MIN_NORMALIZING_ALPHA)
        ramps = ((known_fractions - _CONFIDENCE_RAMP_START) / _CONFIDENCE_RAMP_WIDTH).clamp(0, 1)
        confidence, gt_confidence = ramps.split(1, dim=2)
        return Anchor(view.render_image().clamp_max(1), confidence, gt_confidence)

    def accumulate_edit(self, view_index: int, edited_image: Tensor) -> None:
        """Add `edited_image` [H, W, 3] to the running mean of the Gaussians that the GT view does not see."""
        view = self._compute_view(view_index)
        areas = _compute_visible_areas(view)
        accumulated_areas = self._accumulated_areas[view.gaussian_ids] + areas
        self._accumulated_areas[view.gaussian_ids] = accumulated_areas
        step_sizes = (1 - self._gt_confidence[view.gaussian_ids])[:, None]
        offsets = solve_color_offsets(view, edited_image, step_sizes, _SOLVER_ITERATION_COUNT)
        offsets = offsets * (areas / accumulated_areas).nan_to_num(0)[:, None]
        self._set_base_colors(self.state.gaussians.base_colors.index_add(0, view.gaussian_ids, offsets))
        self._raise_confidence(self._confidence, view)

    def _compute_view(self, view_index: int) -> BlendWeights:
        return compute_blend_weights(self.state.gaussians, self._cameras[view_index])

    def _set_base_colors(self, base_colors: Tensor) -> None:
        self.state = replace(self.state, gaussians=replace(self.state.gaussians, base_colors=base_colors))

    def _raise_confidence(self, confidence: Tensor, view: BlendWeights) -> None:
        """Raise `confidence` [M] in place to each Gaussian's visibility in `view`."""
        visibility = _compute_visible_areas(view) / (_FULL_VISIBILITY_FRACTION * self._max_areas[view.gaussian_ids])
        confidence[view.gaussian_ids] = confidence[view.gaussian_ids].maximum(visibility.nan_to_num(0).clamp_max(1))


class AnchorInitializationPhase(SingleStepPhase):
    """Back-projects `gt_image` [H, W, 3] from view `gt_view`, and creates the `propagator`."""

    name = "anchor initialization"
    propagator: AnchorPropagator

    def __init__(self, state: EditState, cameras: Sequence[Camera], gt_view: int, gt_image: Tensor) -> None:
        self._cameras = cameras
        self._gt_view = gt_view
        with torch.no_grad():
            covered_mask = render(state.gaussians, cameras[gt_view])[1][..., 0] >= MIN_SURFACE_ALPHA
        self._paint_over = PaintOverPhase(state, cameras[gt_view], gt_image, covered_mask, coarse=True)
        self.iteration_count = self._paint_over.iteration_count + len(cameras)

    def step(self, index: int) -> Iterations:
        yield from self._paint_over.iterate()
        state = self._paint_over.state
        max_areas = torch.zeros_like(state.gaussians.opacity_logits)
        for camera in self._cameras:
            view = compute_blend_weights(state.gaussians, camera)
            max_areas[view.gaussian_ids] = max_areas[view.gaussian_ids].maximum(_compute_visible_areas(view))
            yield None
        self.propagator = AnchorPropagator(state, self._cameras, self._gt_view, max_areas)
