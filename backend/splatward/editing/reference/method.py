"""The steps of the `reference` method. Giving an editor a second image of the same view is GeM-NR's idea."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from splatward_core import Camera, EditSettings, Splats

from ...engine.loop import TrainingLoop
from ...engine.phase import Iterations, Phase, SingleStepPhase, StateDict
from ...engine.state_loading import check_shape
from ...models.editors import ImageEditor, SamplingConfig
from ...rendering import Gaussians, render
from ..field import Observation, TrainingView, compute_support, observe_view
from ..field.filters import smoothstep
from ..gt_image import GtImage
from ..paint_lifting import PaintLiftingPhase
from ..paint_over import solve_color_offsets
from ..restyle import RestylePhase, observe_gt_images
from ..state import EditState
from .alignment import align_output
from .coverage import SurfaceCoverage, ViewSupport
from .drift import ViewComparison, contradicts_gt, estimate_drift, extract_detail

logger = logging.getLogger(__name__)

_REFERENCE_INSTRUCTION = (
    "Keep the viewpoint and the shapes of the first image. The second image suggests the colors and materials."
)
_MAX_ATTEMPT_COUNT = 3  # per view
_MAX_REJECTED_VIEW_COUNT = 3  # after this many, the editor is not going to follow the GT image
_VIEW_COUNT_MARGIN = 2  # An aligned edit supports less than its whole view, so more views are needed than planned.
_MIN_RESTYLED_FRACTION = 0.5  # of the editable pixels in a GT image
_GT_CONFIDENCE_RAMP = (0.1, 0.5)  # of a Gaussian's normalized support in the GT images
_BLEND_EXPONENT = 3
_MAX_SHARPENING = 2  # a Gaussian's offset, relative to the mean detail under it
_MIN_DIVISOR = 1e-12


class AcceptedEdit(NamedTuple):
    """One view's edit, aligned with the Gaussians."""

    observation: Observation  # its `target` is the editor's image
    detail: Tensor  # [H, W, 3] what it adds to the reference


def _solve_detail_offsets(observation: Observation, detail: Tensor, fractions: Tensor) -> Tensor:
    """Return color offsets [V, 3] that add `detail` [H, W, 3] to the Gaussians in proportion to `fractions` [V]."""
    view = observation.view
    # Otherwise a free Gaussian would take the opposite color of a fixed one in front of it, to cancel that.
    detail = detail * view.blend(fractions[:, None]) / view.alpha.clamp_min(_MIN_DIVISOR)
    offsets = solve_color_offsets(view, observation.original + detail, fractions[:, None])
    # Coarse Gaussians would ring around a sharp edge, which shows from other views.
    limits = _MAX_SHARPENING * view.compute_weighted_mean(detail)
    return offsets.clamp(limits.clamp_max(0), limits.clamp_min(0))


class _ViewSupportPhase(SingleStepPhase):
    """Finds the surface that each of `cameras` sees. The result is in `views`."""

    name = "view-support"

    def __init__(self, state: EditState, cameras: Sequence[Camera]) -> None:
        self.views: list[ViewSupport] = []
        self.iteration_count = len(cameras)
        self._state = state
        self._cameras = cameras

    def step(self, index: int) -> Iterations:
        for camera in self._cameras:
            self.views.append(ViewSupport.from_camera(self._state, camera))
            yield None


class _GtFit(NamedTuple):
    """The asset with the look of the GT images, as M Gaussians."""

    state: EditState
    support: Tensor  # [M] on the CPU: how well the GT images see each Gaussian
    paint_mask: Tensor  # [M] on the CPU: whether each Gaussian carries local paint


class ReferenceEditingPhase(Phase):
    """Each step edits the view with the most unsupported surface, and adds its detail to the colors of `state`."""

    name = "reference-editing"

    def __init__(
        self,
        editor: ImageEditor,
        original: Gaussians,
        gt_fit: _GtFit,
        cameras: Sequence[Camera],
        coverage: SurfaceCoverage,
        settings: EditSettings,
        check_cancelled: Callable[[], None],
    ) -> None:
        self.state = gt_fit.state
        self.edited_indices: list[int] = []  # into `cameras`
        self.rejected_indices: list[int] = []
        self.retry_count = 0
        max_edit_count = _VIEW_COUNT_MARGIN * coverage.count_required_views(gt_fit.support)
        self.step_count = min(max_edit_count + _MAX_REJECTED_VIEW_COUNT, len(cameras))
        self._editor = editor
        self._original = original
        self._cameras = cameras
        self._coverage = coverage
        self._settings = settings
        self._check_cancelled = check_cancelled
        self._support = gt_fit.support  # [M] the best of the GT images and the accepted edits
        gt_confidence = smoothstep(coverage.normalize_support(gt_fit.support), *_GT_CONFIDENCE_RAMP)
        self._gt_confidence = gt_confidence.maximum(gt_fit.paint_mask)  # [M] at 1, no edit changes a Gaussian

    def compute_coverage(self) -> float:
        """Return the fraction of the editable surface that a GT image or an accepted edit shows well."""
        return self._coverage.compute_coverage(self._support)

    def describe_outcome(self) -> str:
        """Return the sentences for the job's report."""
        text = (
            f"Views edited: {len(self.edited_indices)}. Retries: {self.retry_count}. Views rejected:"
            f" {len(self.rejected_indices)}. The GT and edited views cover {self.compute_coverage():.0%} of the"
            " surface, and the rest has the look that is predicted from the GT image."
        )
        if len(self.rejected_indices) >= _MAX_REJECTED_VIEW_COUNT:
            text += " The editor kept contradicting the GT image: describe that image in the prompt, or change `seed`."
        return text

    def step(self, index: int) -> Iterations:
        view_index = self._coverage.select_view(self._support, self.edited_indices + self.rejected_indices)
        if view_index is None or len(self.rejected_indices) >= _MAX_REJECTED_VIEW_COUNT:
            yield None
            return
        edit = self._edit_view(self._cameras[view_index])
        if edit is None:
            self.rejected_indices.append(view_index)
            yield None
            return
        self._lift_edit(edit)
        self.edited_indices.append(view_index)
        yield edit.observation.original + edit.detail

    def state_dict(self) -> StateDict:
        return {
            "reference_colors": self.state.gaussians.base_colors,
            "reference_support": self._support,
            "reference_outcomes": [self.edited_indices, self.rejected_indices, self.retry_count],
        }

    def load_state_dict(self, state: StateDict) -> None:
        gaussians = self.state.gaussians
        check_shape(state["reference_colors"], gaussians.base_colors.shape)
        check_shape(state["reference_support"], self._support.shape)
        self._set_base_colors(state["reference_colors"].to(gaussians.device))
        self._support = state["reference_support"]
        edited_indices, rejected_indices, retry_count = state["reference_outcomes"]
        self.edited_indices = list(edited_indices)
        self.rejected_indices = list(rejected_indices)
        self.retry_count = int(retry_count)

    def _set_base_colors(self, base_colors: Tensor) -> None:
        self.state = replace(self.state, gaussians=replace(self.state.gaussians, base_colors=base_colors))

    @torch.no_grad()
    def _edit_view(self, camera: Camera) -> AcceptedEdit | None:
        """Return the first of the editor's images that agrees with the GT images, or None if none does."""
        original = render(self._original, camera)[0].clamp(0, 1)
        reference = render(self.state.gaussians, camera)[0].clamp(0, 1)
        for attempt in range(_MAX_ATTEMPT_COUNT):
            if attempt:
                self.retry_count += 1
            edit = self._review_image(self._call_editor(original, reference, attempt), camera)
            if edit is not None:
                return edit
        return None

    def _call_editor(self, original: Tensor, reference: Tensor, attempt: int) -> Tensor:
        editor = self._editor
        settings = self._settings
        prompt = settings.prompt
        if editor.uses_reference and not editor.spec.is_fine_tunable:  # InstructPix2Pix is given no second image.
            prompt = f"{prompt.strip().rstrip('.')}. {_REFERENCE_INSTRUCTION}"
        # An editor without a reference input can only see the look in the image that it edits.
        image = reference if attempt % 2 and not editor.uses_reference else original
        return editor.edit_image(
            image,
            prompt,
            settings.seed + self.retry_count + len(self.rejected_indices),  # A seed is kept until it is rejected.
            SamplingConfig.from_settings(settings, editor.spec),
            reference=reference if editor.uses_reference else None,
            on_step=self._check_cancelled,
        )

    def _review_image(self, image: Tensor, camera: Camera) -> AcceptedEdit | None:
        """Align the editor's `image` [H, W, 3] and remove its drift, or return None to reject it."""
        aligned = align_output(image, self._original, camera)
        if aligned is None:
            return None
        training_view = TrainingView(aligned.camera, aligned.image, aligned.confidence)
        observation = observe_view(self.state.gaussians, training_view, self.state.editable_mask)
        if observation is None:
            return None
        view = observation.view
        comparison = ViewComparison(
            edited=observation.target,
            reference=observation.original.clamp_max(1),
            original=render(self._original, view.camera)[0].clamp(0, 1).cpu(),
            weights=observation.weights,
            gt_fractions=view.blend(self._gt_confidence[view.gaussian_ids, None])[..., 0],
        )
        drift = estimate_drift(comparison)
        if contradicts_gt(comparison, drift):
            logger.info("The edit of view %s contradicts the GT image.", camera.name)
            return None
        return AcceptedEdit(observation, extract_detail(comparison, drift))

    def _lift_edit(self, edit: AcceptedEdit) -> None:
        """Recolor the Gaussians that `edit` sees better than the earlier views do."""
        observation = edit.observation
        ids = observation.view.gaussian_ids
        new_weights = observation.support**_BLEND_EXPONENT
        total_weights = new_weights + self._support[ids] ** _BLEND_EXPONENT
        view_support = compute_support([observation], len(self._support))
        # A view that only grazes a Gaussian says little about it, even if no other view has seen it yet.
        trust = (self._coverage.normalize_support(view_support) * (1 - self._gt_confidence))[ids]
        fractions = trust * new_weights / total_weights.clamp_min(_MIN_DIVISOR)  # [V]
        base_colors = self.state.gaussians.base_colors
        offsets = _solve_detail_offsets(observation, edit.detail, fractions).to(base_colors.device)
        self._set_base_colors(base_colors.index_add(0, ids.to(base_colors.device), offsets))
        self._support = self._support.maximum(view_support)


@torch.no_grad()
def _is_mostly_painted(state: EditState, gt: GtImage) -> bool:
    """Return whether `gt` changes most of the editable surface that it shows."""
    gaussians = state.gaussians
    mask_colors = state.editable_mask[:, None].float().expand(-1, 3)
    mask_gaussians = replace(gaussians, base_colors=mask_colors, sh_rest=gaussians.sh_rest[:, :0])
    weights = render(mask_gaussians, gt.camera)[0][..., 0] * gt.confidence
    return bool(weights[gt.paint_mask].sum() > _MIN_RESTYLED_FRACTION * weights.sum())


def _fit_gt_images(state: EditState, gt_images: Sequence[GtImage], splats: Splats, loop: TrainingLoop) -> _GtFit:
    """Fit the edit field to `gt_images`, and lift their local paint."""
    is_restyle = any(_is_mostly_painted(state, gt) for gt in gt_images)
    restyle = RestylePhase(
        state, gt_images, splats, is_restyle=is_restyle, draft=False, check_cancelled=loop.check_cancelled
    )
    loop.run_stage("Carrying the look round the asset", [restyle])
    is_restyled = restyle.field is not None
    paint_masks = restyle.paint_masks if is_restyled else [gt.paint_mask for gt in gt_images]
    lifting = PaintLiftingPhase(
        restyle.state, gt_images, paint_masks, restyle.observations, is_restyled=is_restyled, draft=False
    )
    loop.run_stage("Lifting the paint", [lifting])

    restyled_colors = restyle.state.gaussians.base_colors
    painted_colors = lifting.state.gaussians.base_colors
    paint_mask = torch.ones(len(painted_colors), dtype=torch.bool)
    paint_mask[: len(restyled_colors)] = (painted_colors[: len(restyled_colors)] != restyled_colors).any(1).cpu()
    observations = observe_gt_images(lifting.state, gt_images, loop.check_cancelled)
    return _GtFit(lifting.state, compute_support(list(observations.values()), len(paint_mask)), paint_mask)


def edit_with_reference(
    editor: ImageEditor,
    splats: Splats,
    initial_state: EditState,
    gt_images: Sequence[GtImage],
    cameras: Sequence[Camera],
    settings: EditSettings,
    loop: TrainingLoop,
) -> ReferenceEditingPhase:
    """Give the asset the look of `gt_images`, edit as many of `cameras` as needed, and return the finished phase."""
    gt_fit = _fit_gt_images(initial_state, gt_images, splats, loop)
    support_phase = _ViewSupportPhase(gt_fit.state, cameras)
    loop.run_stage("Finding the surface that the GT image does not show", [support_phase])
    coverage = SurfaceCoverage(support_phase.views, len(gt_fit.support))
    editing = ReferenceEditingPhase(
        editor, initial_state.gaussians, gt_fit, cameras, coverage, settings, loop.check_cancelled
    )
    loop.run_stage("Editing the views", [editing])
    return editing
