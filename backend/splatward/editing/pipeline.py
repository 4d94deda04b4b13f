"""The prompt edit: choose the views and a GT image, and run the method that makes the edited views agree."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from splatward_core import Camera
from splatward_core.settings.edit import DGE_DENOISING_STEPS, EditSettings

from ..engine.loop import TrainingLoop
from ..models.editors import FineTunableEditor, ImageEditor, SamplingConfig
from ..models.editors.instruct_pix2pix import InstructPix2PixEditor
from ..models.vgg import load_vgg
from ..ops.image import resize_image
from ..ops.metrics import compute_psnr
from ..rendering import Gaussians, compute_blend_weights, render
from .anchor_propagation import AnchorInitializationPhase, AnchorPropagator
from .c3editor import EditViews, open_fine_tuner
from .dge import DgePhase, MultiViewSampler, unify_image_sizes
from .gaussian_fitting import GaussianFittingPhase
from .gt_image import GtImage
from .independent import IndependentEditingPhase
from .reference import align_gt_output, edit_with_reference
from .state import EditState
from .view_selection import EditScene

logger = logging.getLogger(__name__)

_MIN_NORMALIZING_ALPHA = 0.1


@dataclass(frozen=True)
class PromptEditResult:
    """The outcome of `edit_with_prompt`."""

    state: EditState
    report: list[str]


def apply_edit_mask(state: EditState, camera: Camera, original: Tensor, edited_image: Tensor) -> Tensor:
    """Return `edited_image` [H, W, 3] on black, with `original` wherever no editable Gaussian is visible."""
    view = compute_blend_weights(state.gaussians, camera)
    background_mask = view.alpha[..., 0] < 1 / 255
    if background_mask.any():
        # An editor also tints the background, and the Gaussians at the silhouette would grow into a halo to match it.
        background = edited_image[background_mask].median(0).values
        edited_image = edited_image - (1 - view.alpha) * background
    editable_weights = view.blend(state.editable_mask[view.gaussian_ids, None].float())  # [H, W, 1]
    editable_fractions = editable_weights / view.alpha.clamp_min(_MIN_NORMALIZING_ALPHA)
    return original.lerp(edited_image, editable_fractions)


def create_anchor_phase(state: EditState, views: EditViews) -> AnchorInitializationPhase:
    """Return the phase that back-projects the masked GT image."""
    gt_image = apply_edit_mask(state, views.cameras[views.gt_view], views.originals[views.gt_view], views.gt_image)
    return AnchorInitializationPhase(state, views.cameras, views.gt_view, gt_image)


def create_fitting_targets(
    state: EditState, views: EditViews, edited_images: Sequence[Tensor], propagator: AnchorPropagator | None
) -> list[Tensor]:
    """Return the images [H, W, 3] to fit the Gaussians to: the edits, corrected by their anchors and masked."""
    targets = []
    for index, image in enumerate(edited_images):
        if propagator is not None:
            image = views.gt_image if index == views.gt_view else propagator.render_anchor(index).correct_edit(image)
        targets.append(apply_edit_mask(state, views.cameras[index], views.originals[index], image).clamp(0, 1))
    return targets


@torch.no_grad()
def _render_views(gaussians: Gaussians, cameras: Sequence[Camera]) -> list[Tensor]:
    return [render(gaussians, camera)[0].clamp(0, 1) for camera in cameras]


def _measure_gt_psnr(initial_state: EditState, state: EditState, camera: Camera, gt_image: Tensor) -> float:
    """Return the PSNR between the render of `state` and the masked `gt_image` [H, W, 3]."""
    original, edited = (_render_views(item.gaussians, [camera])[0] for item in (initial_state, state))
    return compute_psnr((edited - apply_edit_mask(initial_state, camera, original, gt_image)).square())


def _edit_every_view(
    editor: ImageEditor,
    edit_view: Callable[[Tensor], Tensor],
    initial_state: EditState,
    views: EditViews,
    settings: EditSettings,
    loop: TrainingLoop,
) -> EditState:
    """Run `anchored`, `paper` or `independent`, and fit the Gaussians to the edited views."""
    perceptual = load_vgg(settings.perceptual)
    propagator = None
    if settings.method == "anchored":
        anchor_phase = create_anchor_phase(initial_state, views)
        loop.run_stage("Carrying the GT image through the geometry", [anchor_phase])
        propagator = anchor_phase.propagator

    if isinstance(editor, FineTunableEditor):
        with open_fine_tuner(editor, perceptual, views, settings, propagator) as tuner:
            loop.run_stage("Editing the views", tuner.create_phases())
        edited_images = tuner.edited_images
    else:
        editing = IndependentEditingPhase(views, edit_view)
        loop.run_stage("Editing the views", [editing])
        edited_images = editing.edited_images
    targets = create_fitting_targets(initial_state, views, edited_images, propagator)

    state = initial_state if propagator is None else propagator.state
    rng = np.random.default_rng(settings.seed)
    fitting = GaussianFittingPhase(state, views.cameras, targets, perceptual, settings.update_steps, rng)
    loop.run_stage("Updating the Gaussians", [fitting])
    return fitting.state


def _edit_with_dge(
    editor: ImageEditor,
    scene: EditScene,
    initial_state: EditState,
    cameras: Sequence[Camera],
    settings: EditSettings,
    loop: TrainingLoop,
) -> EditState:
    assert isinstance(editor, InstructPix2PixEditor)  # `select_method` has refused any other.
    cameras = unify_image_sizes(cameras)
    originals = _render_views(scene.gaussians, cameras)

    def create_target(index: int, edited_image: Tensor) -> Tensor:
        return apply_edit_mask(initial_state, cameras[index], originals[index], edited_image).clamp(0, 1)

    config = SamplingConfig.from_settings(settings, replace(editor.spec, denoising_steps=DGE_DENOISING_STEPS))
    sampler = MultiViewSampler(editor, cameras, originals, scene.splats.up, settings.prompt, config)
    phase = DgePhase(sampler, initial_state, cameras, create_target, load_vgg(settings.perceptual), settings)
    loop.run_stage("Editing with DGE", [phase])
    return phase.state


def edit_with_prompt(
    editor: ImageEditor,
    scene: EditScene,
    initial_state: EditState,
    gt_view: int,
    gt_images: Sequence[GtImage],
    settings: EditSettings,
    loop: TrainingLoop,
) -> PromptEditResult:
    """Edit the asset so that every view follows `gt_images`. If there is none, the editor generates one.

    The number of `gt_images` must have passed `EditSettings.check_gt_image_count`.
    """
    settings = replace(settings, method=settings.select_method(editor.spec))
    config = SamplingConfig.from_settings(settings, editor.spec)

    def edit_view(image: Tensor) -> Tensor:
        return editor.edit_image(image, settings.prompt, settings.seed, config, on_step=loop.check_cancelled)

    cameras = scene.sample_farthest_cameras(gt_view, settings.views, cover_all_sides=True)  # The GT view is the first.
    if gt_images:
        cameras[0] = gt_images[0].camera  # It has the image's own crop.
    cameras = [camera.with_resolution(settings.resolution) for camera in cameras]
    logger.info("Editing %d views at %d px with method=%s.", len(cameras), settings.resolution, settings.method)
    if settings.method == "dge":
        state = _edit_with_dge(editor, scene, initial_state, cameras, settings, loop)
        return PromptEditResult(state, [f"Edited from {len(cameras)} views with DGE."])
    gt_image = gt_images[0].image if gt_images else edit_view(_render_views(scene.gaussians, cameras[:1])[0])

    if settings.method == "reference":
        gt_images = gt_images or [align_gt_output(gt_image, scene.gaussians, cameras[0])]
        editing = edit_with_reference(editor, scene.splats, initial_state, gt_images, cameras[1:], settings, loop)
        gt_psnr = min(_measure_gt_psnr(initial_state, editing.state, gt.camera, gt.image) for gt in gt_images)
        subject = "The GT view matches its image at" if len(gt_images) == 1 else "Each GT view matches at least at"
        return PromptEditResult(editing.state, [editing.describe_outcome(), f"{subject} {gt_psnr:.0f} dB."])

    gt_image = resize_image(gt_image, cameras[0].height, cameras[0].width)
    views = EditViews(cameras, _render_views(scene.gaussians, cameras), gt_view=0, gt_image=gt_image)
    state = _edit_every_view(editor, edit_view, initial_state, views, settings, loop)
    gt_psnr = _measure_gt_psnr(initial_state, state, cameras[0], gt_image)
    summary = f"Edited from {len(cameras)} views. The GT view matches its image at {gt_psnr:.0f} dB."
    return PromptEditResult(state, [summary])
