"""The report's Strength section: the latent shift under several viewing conditions, and the effect on SAM."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splatward_core import EvaluateSettings
from splatward_core.scene.camera import Camera
from splatward_core.scene.camera_rig import compute_focus_point

from ...models.loading import get_model_display_name
from ...models.sam.segmenter import load_segmenter
from ...models.vae_encoder import VaeEncoder, load_encoder
from ..assessment import Assessment
from ..context import FULL_CHECK_REASON, EvaluationContext
from ..metrics.latent_shift import LatentShiftEvaluator
from ..metrics.mask_iou import MaskIouEvaluator
from ..reference_views import BLACK
from ..results import (
    Metrics,
    NotMeasurableError,
    ReportImages,
    SectionResult,
    load_optional_model,
    try_measure,
    try_section,
)

logger = logging.getLogger(__name__)

_MIN_RESOLUTION = 32  # pixels
_NEAR_DISTANCE = 0.7
_FAR_DISTANCE = 1.5
_WHITE = (1.0, 1.0, 1.0)
_GRAY = (0.5, 0.5, 0.5)
_SAM_PASS_COUNT = 3  # per view: the original, the changed asset and the noise baseline
_UNMASKED_BRIGHTNESS = 0.25
_PART_COLORS = ((1, 0.2, 0.2), (0.2, 1, 0.2), (0.3, 0.4, 1), (1, 1, 0.2), (1, 0.2, 1))


@dataclass(frozen=True)
class Condition:
    """How an attacker renders and encodes the asset."""

    resolution: int
    encoder: str
    distance: float = 1.0  # relative to that of the rig's cameras
    background: tuple[float, float, float] = BLACK


class _ConditionRow(NamedTuple):
    group: str  # the key of its list in report.json
    id: str
    name: str
    condition: Condition


def evaluate_strength(context: EvaluationContext, assessment: Assessment) -> SectionResult:
    """Measure the latent shift under each condition, and SAM's IoU. What `assessment` holds is not measured again."""
    rows = _list_conditions(context.settings, assessment.resolution)
    context.progress.start_stage("Measuring the strength", len(rows))
    metrics: Metrics = {"resolutions": [], "distances": [], "backgrounds": [], "encoders": []}
    for row in rows:
        split_metrics = try_measure(_measure_condition, context, row.condition, assessment)
        logger.debug("Strength under condition %s: %s", row.id, split_metrics)
        header = {"id": row.id, "name": row.name, "resolution": row.condition.resolution}
        metrics[row.group].append(header | split_metrics)
        context.progress.advance()
    sam_result = try_section(_evaluate_sam, context, assessment)
    metrics["sam"] = sam_result.metrics
    return SectionResult(metrics, sam_result.images)


def create_latent_shift_evaluator(
    context: EvaluationContext, split: str, condition: Condition, encoder: VaeEncoder
) -> LatentShiftEvaluator:
    """Return an evaluator for the cropped views of `split` under `condition`."""
    cameras = []
    for camera in context.cameras[split]:
        camera = _scale_camera_distance(context, camera, condition.distance)
        camera = camera.with_resolution(condition.resolution, encoder.vae_scale_factor)
        cameras.append(context.crop_camera(camera))
    return LatentShiftEvaluator(
        context.original, cameras, encoder, context.progress.check_cancelled, condition.background
    )


def list_resolutions(resolution: int, graded_resolution: int | None = None) -> list[int]:
    """Return `resolution`, its half and its quarter unless they are too small to measure, and `graded_resolution`."""
    lower_resolutions = [resolution // 2, resolution // 4]
    resolutions = [resolution, *(lower for lower in lower_resolutions if lower >= _MIN_RESOLUTION)]
    if graded_resolution is not None and graded_resolution not in resolutions:
        resolutions.append(graded_resolution)
    return resolutions


def _list_conditions(settings: EvaluateSettings, graded_resolution: int) -> list[_ConditionRow]:
    """Return the main condition, followed by those that differ from it in one field."""
    main_encoder, *other_encoders = settings.encoder
    main = Condition(settings.resolution, main_encoder)
    rows = []

    def add_row(group: str, row_id: str, name: str, **changes: Any) -> None:
        rows.append(_ConditionRow(group, row_id, name, replace(main, **changes)))

    resolutions = list_resolutions(settings.resolution, graded_resolution)
    if settings.full:
        resolutions.append(2 * settings.resolution)
    for resolution in dict.fromkeys(resolutions):
        add_row("resolutions", f"resolution_{resolution}", f"At {resolution} px", resolution=resolution)
    add_row("distances", "distance_near", "From nearer", distance=_NEAR_DISTANCE)
    add_row("distances", "distance_far", "From further", distance=_FAR_DISTANCE)
    add_row("backgrounds", "background_white", "On white", background=_WHITE)
    if settings.full:
        add_row("backgrounds", "background_gray", "On grey", background=_GRAY)
    # An id has the encoder's number, because its name may be a private path and its display name need not be unique.
    for number, encoder in enumerate(dict.fromkeys(other_encoders), start=1):
        name = f"Against {get_model_display_name(encoder)}"
        add_row("encoders", f"encoder_{number}", name, encoder=encoder)
    return rows


def _scale_camera_distance(context: EvaluationContext, camera: Camera, factor: float) -> Camera:
    """Multiply the distance of `camera` from the asset by `factor`, or imitate that by zooming."""
    focus_point = compute_focus_point(camera, context.surface_points)
    if context.rig.kind != "object" or focus_point is None:  # A camera that moved back might end up inside a wall.
        return camera.with_zoom(1 / factor)
    return replace(camera, position=focus_point + (camera.position - focus_point) * factor)


def _measure_condition(context: EvaluationContext, condition: Condition, assessment: Assessment) -> Metrics:
    encoder = load_optional_model(load_encoder, condition.encoder)
    is_assessed = condition == Condition(assessment.resolution, condition.encoder)
    metrics = {}
    for split in context.cameras:
        if split == "held_out" and is_assessed and condition.encoder in assessment.strengths:
            strength = assessment.strengths[condition.encoder]
        else:
            evaluator = create_latent_shift_evaluator(context, split, condition, encoder)
            strength = evaluator.measure_strength(evaluator.render_images(context.changed), context.noise_baseline)
        metrics[split] = asdict(strength)
    return metrics


def _evaluate_sam(context: EvaluationContext, assessment: Assessment) -> SectionResult:
    """Report the assessment's masks on the held-out views, and measure the same on the training views."""
    if assessment.masks is None:
        raise NotMeasurableError(assessment.missing_reasons.get("sam", FULL_CHECK_REASON))
    training_views = context.reference_views["training"]
    context.progress.start_stage("Segmenting with SAM", _SAM_PASS_COUNT * len(training_views.cameras))
    evaluator = MaskIouEvaluator(load_segmenter(context.settings.sam), training_views, context.progress.advance)
    comparisons = {
        "held_out": assessment.masks,
        "training": evaluator.compare_with_noise(context.changed_images["training"], context.noise_baseline),
    }
    metrics = {}
    for split, comparison in comparisons.items():
        metrics[split] = {"overlap": asdict(comparison.overlap), "noise_overlap": asdict(comparison.noise_overlap)}
    original_image, changed_image = assessment.first_view
    images = ReportImages(
        private={"masks/held_out/original": _overlay_masks(original_image, assessment.masks.original_masks)},
        shareable={"masks/held_out/changed": _overlay_masks(changed_image, assessment.masks.changed_masks)},
    )
    return SectionResult(metrics, images)


def _overlay_masks(image: Tensor, masks: Tensor) -> Tensor:
    """Darken `image` [H, W, 3] outside the first of `masks` [1 + parts, H, W], and tint it inside each of the rest."""
    asset_mask, *part_masks = masks[..., None].to(image.device)
    image = image * (_UNMASKED_BRIGHTNESS + (1 - _UNMASKED_BRIGHTNESS) * asset_mask)
    for part_mask, color in zip(part_masks, _PART_COLORS, strict=False):
        tinted_image = (image + image.new_tensor(color)) / 2
        image = torch.where(part_mask, tinted_image, image)
    return image
