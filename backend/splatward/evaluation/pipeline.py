"""Runs the report sections that apply to a change, and computes the verdict."""

import logging
from typing import NamedTuple

from splatward_core import INTACT_STATES, Marker, Splats
from splatward_core.scene.protection_marker import FAILING_GRADES, NOT_COVERED
from splatward_core.settings.protect import FULL_RESOLUTION

from .assessment import Assessment, AssessmentOptions, ProtectionAssessor
from .context import EvaluationContext
from .grades import UNPROTECTED
from .results import Metrics, ReportImages, SectionResult, mark_not_measured, try_section
from .sections.edit_quality import evaluate_edit_quality
from .sections.editors import evaluate_editors
from .sections.robustness import evaluate_robustness
from .sections.round_trip import report_round_trip
from .sections.strength import evaluate_strength
from .sections.visibility import evaluate_visibility, has_low_frequency_change
from .verdict import Basis, Verdict, compute_verdict, find_protected_resolution, get_editor_grades, has_enough_coverage

logger = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    """Everything that a report shows about a change."""

    sections: Metrics  # the metrics of each section, by its key in report.json
    images: ReportImages
    assessment: Assessment
    verdict: Verdict


def evaluate_change(context: EvaluationContext, original_splats: Splats | None, marker: Marker) -> Evaluation:
    """Evaluate the changed asset of `context`, which has `marker`, as a protection or as an edit.

    `original_splats` may be None if `context` has no prompts.
    """
    visibility = evaluate_visibility(context)
    assessment = _assess_change(context, marker)
    strength = evaluate_strength(context, assessment)
    robustness = _skip_section("There is no protection against the encoder to remove.")
    if _is_edit(context, marker.protection):
        editors = _skip_section("The change is an edit, not a protection.")
        edit_quality = evaluate_edit_quality(context)
        verdict = Verdict(UNPROTECTED, Basis.EDIT)
    else:
        resolution = find_protected_resolution(strength.metrics)
        if resolution is not None:
            robustness = try_section(evaluate_robustness, context, resolution)
        editors = _skip_section("No prompts were given.")
        if context.prompts:
            assert original_splats is not None
            editors = evaluate_editors(context, original_splats)
        edit_quality = _skip_section("The change is not an edit.")
        verdict = compute_verdict(
            assessment,
            is_covered=_was_covered(context, marker, assessment),
            # An evaluation does not have the target image, so the protect job's measurement stands.
            approaches_target=marker.conditions.objective == "targeted" and marker.grade not in FAILING_GRADES,
            editor_grades=get_editor_grades(editors.metrics),
        )
    logger.info("Verdict: %s (%s)", verdict.grade, verdict.basis.name)

    results = {
        "visibility": visibility,
        "round_trip": report_round_trip(assessment),
        "strength": strength,
        "survival": robustness,
        "editors": editors,
        "edits": edit_quality,
    }
    images = ReportImages()
    for result in results.values():
        images.update(result.images)
    return Evaluation({key: result.metrics for key, result in results.items()}, images, assessment, verdict)


def _assess_change(context: EvaluationContext, marker: Marker) -> Assessment:
    """Run the protect job's closing check, under the conditions in `marker` unless the settings give others."""
    settings = context.settings
    resolution = settings.resolution
    if resolution == FULL_RESOLUTION and marker.conditions.resolution is not None:
        resolution = marker.conditions.resolution
    uses_sam = settings.full or marker.conditions.objective == "segmentation"
    options = AssessmentOptions(resolution, settings.encoder, settings.perceptual, settings.sam if uses_sam else None)
    comparison = context.comparisons["held_out"]
    assessor = ProtectionAssessor(context.original, context.rig, options, context.progress, comparison.views)
    return assessor.assess(context.changed, context.noise_baseline, comparison)


def _was_covered(context: EvaluationContext, marker: Marker, assessment: Assessment) -> bool:
    """Return whether the protection's training cameras covered the asset. Without a grade, they are the rig's."""
    if marker.grade is not None:
        return marker.grade != NOT_COVERED
    return has_enough_coverage(context.rig) or assessment.image_quality.worst_pixel == 0


def _is_edit(context: EvaluationContext, protection_state: str) -> bool:
    if context.settings.change != "auto":
        return context.settings.change == "edit"
    return protection_state not in INTACT_STATES and has_low_frequency_change(context)


def _skip_section(reason: str) -> SectionResult:
    return SectionResult(mark_not_measured(reason))
