"""Formats metrics and grades as sentences, for job summaries and for report.json."""

from collections.abc import Collection, Sequence

import numpy as np

from splatward_core import Marker, ProtectSettings
from splatward_core.scene.camera_rig import MIN_COVERAGE
from splatward_core.scene.delivery import COVERAGE_REMEDY
from splatward_core.scene.protection_marker import NOT_COVERED
from splatward_core.settings.editor_families import EDITOR_FAMILIES, select_editor_families
from splatward_core.settings.protect import FULL_RESOLUTION

from ..evaluation.assessment import Assessment
from ..evaluation.grades import MIN_DAMAGE_GAIN, MIN_TIMES_NOISE, UNPROTECTED, WEAK, compute_grade
from ..evaluation.metrics.latent_shift import StrengthMetrics
from ..evaluation.metrics.mask_iou import MaskComparison
from ..evaluation.metrics.round_trip import DamageMetrics
from ..evaluation.pipeline import Evaluation
from ..evaluation.results import Metrics, is_measured
from ..evaluation.verdict import MIN_KEPT_FRACTION, Basis, Verdict, compute_row_grade
from ..models.loading import get_model_display_name
from ..planning.coverage import format_coverage

# The minimum asset PSNR in dB for each description, in descending order.
_VISIBILITY_LEVELS = (
    (38.0, "hard to see"),
    (32.0, "visible close up"),
    (27.0, "visible"),
    (0.0, "plain to see"),
)
_MIN_VISIBLE_ERROR = 0.5  # 8-bit levels
_GUARD_DIGIT_COUNT = 4  # absorbs floating-point error, such as that of 0.29 * 100 = 28.999…
_CONDITION_GROUPS = ("resolutions", "distances", "backgrounds", "encoders")

# The reason for a verdict. The fields are `grade`, `resolution` and `editors`.
_REASONS = {
    Basis.EDIT: "The change is an edit, and not a protection.",
    Basis.COVERAGE: "It is not covered: the cameras that it was trained on missed much of the asset.",
    Basis.EDITORS: "It is {grade} against the editor that it affects least ({editors}).",
    Basis.SAM: "It is {grade} because it misleads SAM, with which editors find the part to edit.",
    Basis.TARGET: "It is weak: when it was made, it moved an editor's encoding toward its target further than noise"
    " did, but that does not show that edits suffer.",
    Basis.OTHER_ENCODER: "It is weak: it beats noise against another encoder, but not against the first.",
    Basis.NO_SHIFT: "It is unprotected: at {resolution} px, an editor's encoder does not clearly tell it from noise.",
    Basis.LOW_RESOLUTION: "It is weak: it beats noise at {resolution} px, but editors work at"
    f" {FULL_RESOLUTION} px or more.",
    Basis.UNMEASURED_DAMAGE: "It is weak: it shifts an editor's encoding, but a higher grade needs the damage gain,"
    " which was not measured.",
    Basis.LOW_DAMAGE: "It is weak: it shifts an editor's encoding, but a higher grade needs a damage gain of"
    f" {MIN_DAMAGE_GAIN}.",
    Basis.SHIFT_AND_DAMAGE: "It is {grade} by its latent shift, and it damages the image that an editor starts from.",
}


def round_down(value: float, digit_count: int) -> float:
    """Round `value` down to `digit_count` decimals, so that it never shows the threshold of the next higher grade."""
    scale = 10**digit_count
    return float(np.floor(np.round(value * scale, _GUARD_DIGIT_COUNT)) / scale)


def describe_grade(marker: Marker) -> str:
    """Describe the grade that `marker` records."""
    if marker.protection == "failed":
        return f"Grade: {marker.grade}. The protection failed, so the file is not fit to sell."
    if marker.grade is None:
        return "Grade: unknown, since the marker holds none."
    return f"Grade: {marker.grade}."


def describe_visibility(asset_psnr: float, worst_pixel: float) -> str:
    """Describe how visible a change is, given its PSNR on the asset and its maximum error in 8-bit levels."""
    if worst_pixel < _MIN_VISIBLE_ERROR:
        return "Visibility: the renders are the same as the original's."
    description = next(description for min_psnr, description in _VISIBILITY_LEVELS if asset_psnr >= min_psnr)
    return (
        f"Visibility: the change is {description} ({round_down(asset_psnr, 0):.0f} dB on the asset;"
        f" the worst pixel moved {worst_pixel:.0f} levels of 255)."
    )


def describe_strength(condition: str, strength: StrengthMetrics) -> str:
    """Describe the latent shift on held-out views under `condition`, which is a phrase such as "at 512 px"."""
    min_times_noise = MIN_TIMES_NOISE[WEAK]
    if strength.times_noise >= min_times_noise and not strength.beyond_chance:
        return f"Strength {condition}: it beats noise of equal PSNR on too little of the asset to rule out chance."
    ratio = round_down(strength.times_noise, 1)
    sentence = f"Strength {condition}: it moves an editor's encoding {ratio:.1f} times as far as noise of equal PSNR"
    if compute_grade(strength) == UNPROTECTED:
        return f"{sentence}, and {min_times_noise} is the least that counts."
    return f"{sentence}."


def describe_damage(damage: DamageMetrics) -> str:
    """Describe the round-trip damage, and compare it with that of noise."""
    return (
        f"Damage gain: {round_down(damage.damage_gain, 2):.2f}. The change has an LPIPS of {damage.asset_lpips:.3f} on"
        f" the asset, and of {damage.round_trip_damage:.3f} in the image that an editor starts from, where equally"
        f" visible noise has {damage.noise_damage:.3f}."
    )


def format_headline(verdict: Verdict) -> list[str]:
    """Return the verdict and its evidence, as two lines that each fit one row of Blender's sidebar."""
    editor_count = len(verdict.editor_grades)
    evidence = "No real editor was run."
    if editor_count:
        evidence = f"Tested on {editor_count} real editor{'s' if editor_count > 1 else ''}."
    return [f"Verdict: {verdict.grade}.", evidence]


def describe_scope(assessment: Assessment, verdict: Verdict) -> str:
    """Say in one sentence what was and was not measured."""
    editor_count = len(verdict.editor_grades)
    if verdict.basis is Basis.EDIT:
        return "Measured as an edit; no editor was run against it."
    if editor_count:
        editors = next(iter(verdict.editor_grades)) if editor_count == 1 else f"{editor_count} editors"
        return f"Measured on edits by {editors}; no other editor was tested."
    models = "an editor's encoder" if assessment.round_trip is None else "what an editor starts from"
    if assessment.masks is not None:
        models += " and on SAM"
    return f"Measured on {models}, at {assessment.resolution} px, but not on real edits."


def list_other_editors(encoders: Collection[str]) -> list[str]:
    """Return the display name of each editor family whose VAE is not among `encoders`."""
    selected_families = select_editor_families(encoders)
    return [family.display_name for name, family in EDITOR_FAMILIES.items() if name not in selected_families]


def list_uncovered_editors(settings: ProtectSettings) -> list[str]:
    """Return the display name of each editor family that a protection with `settings` is not trained against."""
    return list_other_editors([] if settings.resolved_objective == "segmentation" else settings.encoder)


def format_protection_report(
    assessment: Assessment,
    target_shifts: Sequence[StrengthMetrics],
    verdict: Verdict,
    coverage: float | None,
    settings: ProtectSettings,
    marker: Marker,
) -> list[str]:
    """Return the protect job's report: the grade, the measurements behind it, and advice."""
    lines = []
    if settings.draft:
        lines.append("This is a draft, made to try the workflow: protect in full before selling.")
    lines.append(describe_grade(marker))
    lines.append(describe_scope(assessment, verdict))
    lines += _describe_assessment(assessment, verdict, coverage)
    if target_shifts:
        lines.append(_describe_target_shift(target_shifts[0]))
    if uncovered_editors := list_uncovered_editors(settings):
        lines.append(f"Not made for these editors: {', '.join(uncovered_editors)}. The setting `encoder` adds them.")
    if settings.method_spec.adds_gaussians:
        lines.append("The original Gaussians are still in this file: deleting the added ones removes the protection.")
    if verdict.grade == NOT_COVERED:
        lines.append(f"To cover it, {COVERAGE_REMEDY}.")
    elif marker.protection == "failed":
        lines.append("Protect the original with more steps, a higher resolution or a higher strength.")
    elif not settings.draft:
        lines.append("Protect once and sell that one file: two differently protected copies can be averaged.")
    return lines


def format_evaluation_summary(evaluation: Evaluation, coverage: float | None, marker: Marker) -> list[str]:
    """Return the "summary" of report.json. The shareable page shows it, so it must not mention any attack."""
    assessment = evaluation.assessment
    verdict = evaluation.verdict
    if verdict.basis is Basis.EDIT:
        return [_REASONS[Basis.EDIT], _describe_image_quality(assessment)]
    lines = _describe_assessment(assessment, verdict, coverage)
    lines += describe_other_conditions(evaluation.sections["strength"], assessment)
    if verdict.basis is Basis.NO_SHIFT and assessment.masks is None and marker.grade is None:
        lines.append("A protection that is aimed at SAM alone would not show here: SAM was not run.")
    if marker.grade not in (None, verdict.grade):
        cause = "no editor" if verdict.basis is Basis.EDITORS else "other files, cameras or settings"
        lines.append(f"The marker's grade, {marker.grade}, was measured with {cause}.")
    return lines


def describe_other_conditions(strength: Metrics, assessment: Assessment) -> list[str]:
    """Name the rows of the strength section whose latent shift leads to another conclusion than the assessment's."""
    beats_noise = compute_grade(next(iter(assessment.strengths.values()))) != UNPROTECTED
    rows = [row for group in _CONDITION_GROUPS for row in strength[group] if is_measured(row)]
    names = [row["name"] for row in rows if (compute_row_grade(row) != UNPROTECTED) != beats_noise]
    conditions = [name[0].lower() + name[1:] for name in names]
    if not conditions:
        return []
    if beats_noise:
        return [f"Its latent shift does not clearly beat noise {', or '.join(conditions)}."]
    return [f"Its latent shift beats noise only {', and '.join(conditions)}, and an attacker chooses the conditions."]


def describe_unmeasured_editors(evaluation: Evaluation) -> list[str]:
    """Return the sentence, if any, that names the editor families whose VAEs a protection was not run against."""
    names = list_other_editors(evaluation.assessment.strengths)
    if not names or evaluation.verdict.basis is Basis.EDIT:
        return []
    return [f"Not measured against the VAEs of these editors: {', '.join(names)}."]


def format_weaknesses(robustness: Metrics) -> list[str]:
    """Return the "weaknesses" of report.json, which name the attacks that remove the protection."""
    if not is_measured(robustness):
        return []
    rows = [row for row in robustness["in_2d"] + robustness["in_3d"] if is_measured(row)]
    outcomes = sorted((row["held_out"]["kept"], row["name"]) for row in rows)
    removals = [f"{name} ({round_down(kept, 2):.0%} left)" for kept, name in outcomes if kept < MIN_KEPT_FRACTION]
    attacks = f"the {len(rows)} treatments that were tried"
    if not removals:
        return [f"Survival: each of {attacks} leaves more than half of it."]
    return [f"Survival: most of it is removed by {len(removals)} of {attacks}. {'; '.join(removals)}."]


def _describe_assessment(assessment: Assessment, verdict: Verdict, coverage: float | None) -> list[str]:
    """Return the reason for `verdict`, followed by a sentence for each measurement."""
    editors = "; ".join(f"{name}: {grade}" for name, grade in verdict.editor_grades.items())
    lines = [_REASONS[verdict.basis].format(grade=verdict.grade, resolution=assessment.resolution, editors=editors)]
    # An evaluation may have other cameras than the protection had, and their coverage says nothing about it.
    if coverage is not None and (coverage < MIN_COVERAGE) == (verdict.basis is Basis.COVERAGE):
        lines.append(
            f"Coverage: the cameras reach {format_coverage(coverage)} of what other cameras show, and"
            f" {MIN_COVERAGE:.0%} is required."
        )
    lines.append(_describe_image_quality(assessment))
    if assessment.round_trip is not None:
        lines.append(describe_damage(assessment.round_trip.metrics))
    for encoder_name, strength in assessment.strengths.items():
        condition = f"at {assessment.resolution} px"
        if len(assessment.strengths) > 1:
            condition += f" against {get_model_display_name(encoder_name)}"
        lines.append(describe_strength(condition, strength))
    if assessment.masks is not None:
        lines.append(_describe_masks(assessment.masks))
    return lines


def _describe_image_quality(assessment: Assessment) -> str:
    return describe_visibility(assessment.image_quality.asset_psnr, assessment.image_quality.worst_pixel)


def _describe_target_shift(shift: StrengthMetrics) -> str:
    return (
        f"Target: the encoding's squared distance to the target falls by {shift.latent_shift:.2f}, and by"
        f" {shift.noise_shift:.2f} under noise of equal PSNR. A targeted protection can pass by this measure alone."
    )


def _describe_masks(masks: MaskComparison) -> str:
    sentence = (
        f"SAM's mask of the whole asset keeps {masks.overlap.whole:.0%} of its overlap, where under noise it keeps"
        f" {masks.noise_overlap.whole:.0%}. Its masks from clicks keep {masks.overlap.clicks:.0%}, and under noise"
        f" {masks.noise_overlap.clicks:.0%}."
    )
    if masks.overlap.parts is None:
        return sentence
    return f"{sentence} Its masks of parts keep {masks.overlap.parts:.0%}."
