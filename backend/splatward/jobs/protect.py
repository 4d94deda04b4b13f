"""The protect job: optimize a perturbation, measure it on held-out views, and write the marked asset."""

import copy
import logging
from dataclasses import asdict, fields, replace

import torch
from torch import Tensor

from splatward_core import (
    Camera,
    Marker,
    ProtectSettings,
    Splats,
    check_not_protected,
    get_protection_state,
    write_splats,
)
from splatward_core.scene.camera_rig import CameraRig
from splatward_core.scene.protection_marker import with_marker
from splatward_core.settings.registry import ASSET_FILE_NAME

from ..engine.loop import MIN_PROBED_ITERATION_COUNT, TrainingLoop
from ..evaluation.assessment import Assessment, AssessmentOptions, ProtectionAssessor
from ..evaluation.grades import UNPROTECTED, compute_grade
from ..evaluation.metrics.latent_shift import StrengthMetrics
from ..evaluation.metrics.round_trip import DamageMetrics
from ..evaluation.metrics.target_shift import measure_target_shift
from ..evaluation.noise_baseline import create_noise_baseline
from ..evaluation.verdict import Verdict, compute_verdict, has_enough_coverage
from ..models.vae_encoder import load_encoder
from ..ops.image import resize_image
from ..protection.base import Perturbation, ProtectionContext
from ..protection.camera_sampler import CameraSampler
from ..protection.methods.baked_v1 import BakedV1Method, create_checkerboard
from ..protection.objectives import encode_target_pattern
from ..protection.registry import create_context, create_method
from ..rendering import Gaussians, render, select_render_device
from ..report.summary import format_headline, format_protection_report, list_uncovered_editors
from .common.context import JobContext, Summary
from .common.inputs import load_rig, load_scene
from .common.marker import create_protection_marker, get_graded_resolution
from .common.original import check_asset_is_visible
from .common.outputs import write_comparison
from .common.target_image import load_target_image

logger = logging.getLogger(__name__)

_PREVIEW_SIZE = 256
_TARGET_PASS_COUNT = (
    2  # an encoder runs on the views of the protected asset and the noise baseline, and on a user's target
)


def _create_assessor(
    original: Gaussians, rig: CameraRig, settings: ProtectSettings, context: JobContext
) -> ProtectionAssessor:
    """Prepare the closing check. It loads and runs each model now, so that none of them fails after the training."""
    sam = settings.sam if settings.resolved_objective == "segmentation" else None
    options = AssessmentOptions(get_graded_resolution(settings), settings.encoder, settings.perceptual, sam)
    assessor = ProtectionAssessor(original, rig, options, context.progress)
    check_asset_is_visible(assessor.views, context.inputs)
    if assessor.is_missing_damage_model:
        reason = assessor.missing_reasons["round_trip"]
        context.progress.add_notice(f"The round-trip damage will not be measured. {reason}")
    return assessor


def _measure_target_shifts(
    assessor: ProtectionAssessor, protected: Gaussians, noise_baseline: Gaussians, target_image: Tensor | None
) -> list[StrengthMetrics]:
    """Return the shift toward the target for each encoder, which can be shorter than noise's in a random direction."""
    shifts = []
    for name, evaluator in assessor.latent_evaluators.items():
        if target_image is None:
            target_latents = encode_target_pattern(load_encoder(name)).flatten(1).to(evaluator.latents.device)
        else:
            targets = [resize_image(target_image, *image.shape[:2]).to(image.device) for image in assessor.views.images]
            target_latents = evaluator.encode_images(assessor.crop_windows(targets))
        images = evaluator.render_images(protected)
        shifts.append(measure_target_shift(evaluator, images, noise_baseline, target_latents))
    return shifts


def _estimate_seconds(context: ProtectionContext, settings: ProtectSettings, loop: TrainingLoop) -> float | None:
    """Time a discarded copy of the method, unless the run is short. The random state of `context` is restored."""
    if context.step_count < MIN_PROBED_ITERATION_COUNT:
        return None
    state = copy.deepcopy(context.state_dict())
    seconds = loop.estimate_seconds(lambda: create_method(context, settings).phases)
    context.load_state_dict(state)
    return seconds


def _optimize_perturbation(
    context: ProtectionContext, settings: ProtectSettings, camera: Camera, seconds_after: float, loop: TrainingLoop
) -> Perturbation:
    """Run the protection method, with previews from `camera`."""
    seconds = _estimate_seconds(context, settings, loop)
    method = create_method(context, settings)

    @torch.no_grad()
    def render_preview() -> Tensor:
        return render(method.perturbation.apply_to(context.gaussians), camera.with_resolution(_PREVIEW_SIZE))[0]

    loop.run_stage(
        "Protecting",
        method.phases,
        render_preview=render_preview,
        seconds=seconds,
        seconds_after=seconds_after,
        duration_advice="" if settings.draft else "For a quick look first, make a draft (--draft).",
    )
    return method.finalize()


def _apply_to_splats(splats: Splats, perturbation: Perturbation) -> Splats:
    if perturbation.color_offsets is not None:
        splats = splats.with_color_offsets(perturbation.color_offsets.cpu().numpy(), splats.valid_mask)
    if perturbation.added_gaussians is not None:
        splats = splats.concatenate(perturbation.added_gaussians.to_splats(splats.take(splats.valid_mask)))
    return splats


def _create_summary(
    assessment: Assessment,
    target_shifts: list[StrengthMetrics],
    verdict: Verdict,
    marker: Marker,
    rig: CameraRig,
    settings: ProtectSettings,
) -> Summary:
    metrics = asdict(assessment.image_quality) | asdict(assessment.strengths[settings.encoder[0]])
    if assessment.round_trip is None:
        metrics |= dict.fromkeys(field.name for field in fields(DamageMetrics))
    else:
        metrics |= asdict(assessment.round_trip.metrics)
    if assessment.masks is not None:
        metrics["mask_overlap"] = asdict(assessment.masks.overlap)
    if target_shifts:
        metrics["target_shift"] = asdict(target_shifts[0])
    return {
        "label": marker.protection,
        **marker.to_dict(),
        "coverage": rig.coverage,
        "uncovered_editors": list_uncovered_editors(settings),
        "headline": format_headline(verdict),
        "report": format_protection_report(assessment, target_shifts, verdict, rig.coverage, settings, marker),
        "held_out": metrics | {"views": assessment.view_count, "resolution": assessment.resolution},
    }


def run_protect_job(settings: ProtectSettings, context: JobContext) -> Summary:
    """Write the protected asset and a comparison image, and return the summary."""
    loop = TrainingLoop(context.progress, context.checkpoint)
    target_image = load_target_image(settings, context)
    snapshot = context.checkpoint.pending_snapshot
    is_v1 = snapshot is not None and snapshot.phase_names == [BakedV1Method.name]
    if is_v1 and settings.resolved_objective == "targeted" and target_image is None:
        target_image = create_checkerboard(min(settings.view_size, CameraSampler.max_crop_size))
    splats = load_scene(context.inputs["scene"], context.progress)
    if not settings.again:
        check_not_protected(get_protection_state(splats), context.inputs["scene"].name)
    rig = load_rig(splats, settings.rig, context)
    gaussians = Gaussians.from_splats(splats, select_render_device())
    context.progress.start_stage("Loading the models, which are fetched on first use")
    protection_context = create_context(
        gaussians, splats, rig, settings, target_image, default_seed=context.checkpoint.seed, is_v1=is_v1
    )
    assessor = _create_assessor(gaussians, rig, settings, context)

    perturbation = _optimize_perturbation(
        protection_context, settings, rig.held_out[0], assessor.estimated_seconds, loop
    )
    result = _apply_to_splats(splats, perturbation)

    # The Gaussians are rebuilt from `result`, so that the measurement includes the file's rounding.
    same_rows = len(result) == len(splats)
    if same_rows:  # Only the colors differ, so the other tensors are shared.
        base_colors = torch.from_numpy(result.base_colors[splats.valid_mask]).to(gaussians.device)
        protected = replace(gaussians, base_colors=base_colors)
    else:
        protected = Gaussians.from_splats(result, gaussians.device)
    noise_baseline = create_noise_baseline(gaussians, protected, same_rows=same_rows)
    assessment = assessor.assess(protected, noise_baseline)
    target_shifts = []
    if settings.resolved_objective == "targeted":
        pass_count = _TARGET_PASS_COUNT + int(target_image is not None)
        step_count = pass_count * len(assessment.strengths) * assessment.view_count
        context.progress.start_stage("Measuring the shift toward the target", step_count)
        target_shifts = _measure_target_shifts(assessor, protected, noise_baseline, target_image)
    approaches_target = any(compute_grade(shift) != UNPROTECTED for shift in target_shifts)
    verdict = compute_verdict(assessment, is_covered=has_enough_coverage(rig), approaches_target=approaches_target)
    logger.info("The protection's grade is %s (%s).", verdict.grade, verdict.basis.name)

    marker = create_protection_marker(settings, verdict.grade)
    write_splats(with_marker(result, marker), context.output_directory / ASSET_FILE_NAME)
    write_comparison(gaussians, protected, rig.held_out[0], context.output_directory)
    return _create_summary(assessment, target_shifts, verdict, marker, rig, settings)
