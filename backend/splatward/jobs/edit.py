"""The edit job: a restyle or a paint-over from GT images, or an edit by prompt that follows its GT image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from splatward_core import EditSettings, SplatwardError, get_protection_state
from splatward_core.scene.turntable import turn_camera

from ..editing.field import EditField
from ..editing.field.filters import resize_mask
from ..editing.field.observation import MIN_PIXEL_WEIGHT
from ..editing.gt_image import GtImage
from ..editing.paint_lifting import PaintLiftingPhase
from ..editing.pipeline import edit_with_prompt
from ..editing.restyle import RestylePhase
from ..editing.state import EditState
from ..editing.view_selection import EditScene
from ..engine.loop import TrainingLoop
from ..models.editors import identify_editor
from ..ops.metrics import compute_psnr
from ..planning.cache import inherit_plan
from ..rendering import Gaussians, render
from .common.context import JobContext, Summary
from .common.edit_inputs import load_edit_scene, load_selection_mask
from .common.editor_input import check_editor_request, load_job_editor
from .common.gt_inputs import has_embedded_cameras, load_gt_images
from .common.outputs import write_asset

_MAX_BACKGROUND_PIXEL_COUNT = 20  # more paint on the background gets a notice


class _EditOutcome(NamedTuple):
    state: EditState
    propagation: str  # "all" or "visible"
    report: list[str]


def _check_paint(gt_images: Sequence[GtImage]) -> None:
    """Raise a SplatwardError if there is no paint on the asset in any of `gt_images`."""
    if any(gt.paint_mask.any() for gt in gt_images):
        return
    gt = gt_images[0]
    reason = "its paint is all on the empty background" if gt.background_pixel_count else "it shows the view as it is"
    raise SplatwardError(
        f"There is no paint on the asset in {gt.name}: {reason}, so paint on the asset or give a prompt."
    )


def _describe_propagation(field: EditField | None, painted_count: int, settings: EditSettings) -> str:
    """Return the sentences that tell the user where the edit went."""
    if field is None:
        advice = " To restyle the whole asset, set `propagate` to all." if settings.propagate == "auto" else ""
        return f"Lifted {painted_count:,} painted pixels as local paint, which stays where it was painted.{advice}"
    look = "look and its texture" if field.get_texture_mask().any() else "look"
    is_whole = bool(field.get_changed_mask().all())
    extent = "the whole asset" if is_whole else "the restyled part"
    paint = f" {painted_count:,} pixels of local paint stay where they were painted." if painted_count else ""
    return f"Carried the {look} all round {extent}.{paint}"


@torch.no_grad()
def _describe_fit(gaussians: Gaussians, gt: GtImage, pixel_mask: Tensor) -> str:
    error = (render(gaussians, gt.camera)[0].clamp(0, 1) - gt.image)[pixel_mask]
    return f"From its view, the result matches {gt.name} at {compute_psnr(error.square()):.0f} dB."


def _run_image_edit(
    scene: EditScene, state: EditState, gt_images: Sequence[GtImage], settings: EditSettings, context: JobContext
) -> _EditOutcome:
    progress = context.progress
    loop = TrainingLoop(progress)
    restyle = RestylePhase(
        state,
        gt_images,
        scene.splats,
        is_restyle=settings.propagate == "all",
        draft=settings.draft,
        check_cancelled=progress.check_cancelled,
    )
    if settings.propagate != "visible":
        loop.run_stage("Carrying the look round the asset", [restyle])
    is_restyled = restyle.field is not None
    paint_masks = restyle.paint_masks
    if not is_restyled:
        _check_paint(gt_images)
        paint_masks = [gt.paint_mask for gt in gt_images]
        background_count = sum(gt.background_pixel_count for gt in gt_images)
        if background_count > _MAX_BACKGROUND_PIXEL_COUNT:
            progress.add_notice(
                f"{background_count:,} painted pixels are on the empty background, where there is no surface to take"
                " them."
            )
    lifting = PaintLiftingPhase(
        restyle.state, gt_images, paint_masks, restyle.observations, is_restyled=is_restyled, draft=settings.draft
    )
    loop.run_stage("Lifting the paint", [lifting])

    report = [_describe_propagation(restyle.field, sum(int(mask.sum()) for mask in paint_masks), settings)]
    for index, gt in enumerate(gt_images):
        pixel_mask = gt.paint_mask
        if is_restyled and index in restyle.observations:
            is_evidence = restyle.observations[index].weights > MIN_PIXEL_WEIGHT
            pixel_mask = resize_mask(is_evidence, pixel_mask.shape).to(pixel_mask.device)
        if pixel_mask.any():
            report.append(_describe_fit(lifting.state.gaussians, gt, pixel_mask))
    return _EditOutcome(lifting.state, "all" if is_restyled else "visible", report)


def _run_prompt_edit(
    scene: EditScene,
    state: EditState,
    gt_view: int,
    gt_images: Sequence[GtImage],
    settings: EditSettings,
    context: JobContext,
) -> _EditOutcome:
    # A GT image that equals the render only identifies the view. Following it would edit nothing.
    gt_images = [gt for gt in gt_images if gt.paint_mask.any() or gt.background_pixel_count]
    settings.check_gt_image_count(identify_editor(settings.editor), len(gt_images))
    editor = load_job_editor(settings, context)
    loop = TrainingLoop(context.progress, context.checkpoint)
    result = edit_with_prompt(editor, scene, state, gt_view, gt_images, settings, loop)
    return _EditOutcome(result.state, "all", result.report)


def run_edit_job(settings: EditSettings, context: JobContext) -> Summary:
    """Write the edited asset and a comparison image, and return the summary."""
    settings.check_inputs(has_gt_image="gt_image" in context.inputs)
    if settings.prompt.strip():
        check_editor_request(settings, context)
    uses_other_views = bool(settings.prompt.strip() or settings.uses_sam or settings.gt_views)
    scene = load_edit_scene(settings, context, needs_rig=uses_other_views or not has_embedded_cameras(context))
    gt_images = load_gt_images(scene, settings, context)
    gt_view = scene.select_gt_view()
    state = EditState.from_gaussians(scene.gaussians, load_selection_mask(scene, settings, context))

    if not settings.prompt.strip():
        outcome = _run_image_edit(scene, state, gt_images, settings, context)
    else:
        outcome = _run_prompt_edit(scene, state, gt_view, gt_images, settings, context)

    result = outcome.state.to_splats(scene.splats, scene.gaussians)
    propagation = outcome.propagation
    report = [*outcome.report, *(gt.alignment_report for gt in gt_images)]
    del outcome  # `write_asset` converts `result` to Gaussians again.
    if result is scene.splats:
        raise SplatwardError("The edit changed nothing, since none of it falls inside the mask.")
    inherit_plan(scene.splats, result, context.plan_directory)
    camera = scene.cameras[gt_view]
    far_camera = turn_camera(scene.splats, camera, [180])[0] if propagation == "all" else None
    write_asset(result, scene.gaussians, camera, context.output_directory, far_camera)
    added_count = len(result) - len(scene.splats)
    if added_count:
        report.append(f"Fine detail added {added_count:,} Gaussians to the {len(scene.splats):,}.")
    if get_protection_state(scene.splats) != "unprotected":
        report.append(
            "The asset was protected, and editing weakens the protection: edit the original, and protect it last."
        )
    view_number = gt_images[0].view_index if gt_images else gt_view  # None for a camera that the rig does not have
    return {"label": "edited", "gt_view": view_number, "propagation": propagation, "report": report}
