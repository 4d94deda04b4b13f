"""The deliver job: write a protected asset in the recipient's format, and measure how much protection that keeps."""

import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from splatward_core import (
    INTACT_STATES,
    DeliverSettings,
    EvaluateSettings,
    Marker,
    Splats,
    SplatwardError,
    compute_z_up_rotation,
    get_output_format,
    list_dropped_attributes,
    read_splats,
    transform_splats,
    write_splats,
)
from splatward_core.formats import UNQUANTIZED_FORMATS, get_lost_origin
from splatward_core.formats.delivery_records import MARKERLESS_FORMATS
from splatward_core.scene.delivery import prepare_for_delivery
from splatward_core.scene.protection_marker import get_marker, get_packed_marker, with_marker
from splatward_core.scene.transform_estimation import estimate_global_transform
from splatward_core.settings.registry import DELIVERY_FILE_PREFIX

from ..evaluation.context import EvaluationContext
from ..evaluation.grades import compute_grade
from ..evaluation.sections.robustness import SplitEvaluator
from ..evaluation.sections.strength import Condition, create_latent_shift_evaluator, list_resolutions
from ..models.vae_encoder import load_encoder
from ..rendering import Gaussians, select_render_device
from ..report.summary import describe_grade
from .common.context import JobContext, Summary
from .common.inputs import load_scene
from .common.original import OriginalAsset

logger = logging.getLogger(__name__)


class _Retention(NamedTuple):
    fraction: float | None  # of the protection that the delivered file keeps, or None if that is not measured
    description: str


def read_in_original_frame(path: Path, written_splats: Splats, transform: np.ndarray) -> Gaussians:
    """Read the file that `written_splats` were written to, and return its Gaussians in the original's coordinates.

    `transform` [4, 4] maps the original to `written_splats`. A format that can't store the up axis or the origin has
    also rotated or translated them.
    """
    splats = read_splats(path)
    format_transform = np.eye(4)
    format_transform[:3, :3] = compute_z_up_rotation(written_splats.up).T @ compute_z_up_rotation(splats.up)
    lost_origin = get_lost_origin(written_splats, get_output_format(path))
    format_transform[:3, 3] = np.subtract(lost_origin, written_splats.origin)
    aligned_splats = transform_splats(splats, np.linalg.inv(transform) @ format_transform)
    return Gaussians.from_splats(aligned_splats, select_render_device())


def _round_trip_asset(splats: Splats, transform: np.ndarray, file_name: str) -> Gaussians:
    """Return `splats` with the quantization that they would get if they were delivered as `file_name`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, file_name)
        transformed_splats = transform_splats(splats, transform)
        write_splats(transformed_splats, path)
        return read_in_original_frame(path, transformed_splats, transform)


def _measure_retention(
    delivery_path: Path, marker: Marker, settings: DeliverSettings, context: JobContext
) -> _Retention:
    """Measure the delivered file at the highest resolution at which the protection is clearly better than noise."""
    original, original_splats = OriginalAsset.load("original", settings.rig, context)
    protected = original.load_changed_copy(context.inputs["scene"], context.progress)
    context.progress.start_stage("Measuring what the format keeps")
    evaluate_settings = EvaluateSettings(encoder=settings.encoder)
    evaluation = EvaluationContext(
        original.gaussians,
        protected.gaussians,
        None,
        original.rig,
        original.surface_points,
        [],
        evaluate_settings,
        context.progress,
    )
    encoder_name = settings.encoder[0]
    for resolution in list_resolutions(evaluate_settings.resolution, marker.conditions.resolution):
        condition = Condition(resolution, encoder_name)
        evaluator = create_latent_shift_evaluator(evaluation, "held_out", condition, load_encoder(encoder_name))
        strength = evaluator.measure_strength(evaluator.render_images(protected.gaussians), evaluation.noise_baseline)
        if compute_grade(strength) != "unprotected":
            break
    else:
        return _Retention(
            None,
            "How much protection it keeps was not measured, because the latent shift has no clear margin over noise.",
        )

    transform = estimate_global_transform(original.positions, protected.splats.positions)
    if transform is None:
        transform = np.eye(4)
    noise_splats = evaluation.noise_baseline.to_splats(original_splats.take(original_splats.valid_mask))
    packed_original = _round_trip_asset(original_splats, transform, delivery_path.name)
    delivered = read_in_original_frame(delivery_path, protected.splats.take(protected.splats.valid_mask), transform)
    packed_noise = _round_trip_asset(noise_splats, transform, delivery_path.name)
    split_evaluator = SplitEvaluator(evaluator, protected.gaussians, evaluation.noise_baseline)
    metrics = split_evaluator.measure_kept_fraction(
        split_evaluator.render_triplet(packed_original, delivered, packed_noise)
    )
    return _Retention(
        metrics["kept"],
        f"A .{settings.format} keeps {metrics['kept']:.0%} of the protection at {resolution} px, and matches the"
        f" original at {metrics['asset_psnr']:.0f} dB.",
    )


def _get_retention(delivery_path: Path, marker: Marker, settings: DeliverSettings, context: JobContext) -> _Retention:
    """Return how much protection the delivered file keeps, which is measured only for a lossy format."""
    if marker.protection not in ("protected", "draft"):
        return _Retention(None, "The file is not marked as protected.")
    if settings.format in UNQUANTIZED_FORMATS:
        return _Retention(1.0, f"A .{settings.format} keeps all of the protection.")
    if "original" not in context.inputs:
        return _Retention(None, f"To learn how much protection a .{settings.format} keeps, also give the original.")
    try:
        return _measure_retention(delivery_path, marker, settings, context)
    except SplatwardError as error:  # The delivered file is valid without the measurement.
        logger.debug("The delivery was not measured.", exc_info=True)
        return _Retention(None, f"How much protection it keeps was not measured. {error}")


def run_deliver_job(settings: DeliverSettings, context: JobContext) -> Summary:
    """Write the asset's Gaussians alone in `settings.format`, and return the summary."""
    scene_path = context.inputs["scene"]
    splats = load_scene(scene_path, context.progress)
    delivery = prepare_for_delivery(splats, scene_path.name, credit=settings.credit, anyway=settings.anyway)
    marker = get_marker(delivery)
    delivery_path = context.output_directory / f"{DELIVERY_FILE_PREFIX}{settings.format}"
    context.progress.start_stage(f"Writing a .{settings.format}")
    if settings.format in MARKERLESS_FORMATS:
        # The client records the marker from the summary. Written with its marker, a server would record it too.
        write_splats(with_marker(delivery, Marker("unprotected")), delivery_path)
    else:
        write_splats(delivery, delivery_path)

    retention = _get_retention(delivery_path, marker, settings, context)
    report = [retention.description]
    if marker.protection in INTACT_STATES:
        report.append(describe_grade(marker))
    report += list_dropped_attributes(delivery, settings.format)
    report.append("The file holds only the Gaussians, without the asset's extra columns or comments.")
    written_marker = marker if settings.format == "ply" else get_packed_marker(delivery)
    return {"kept": retention.fraction, **written_marker.to_dict(), "report": report}
