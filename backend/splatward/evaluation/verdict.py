"""The one rule that turns measurements into a grade, for the protect job and for the evaluate job."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from splatward_core.scene.camera_rig import MIN_COVERAGE, CameraRig
from splatward_core.scene.protection_marker import GRADES, NOT_COVERED
from splatward_core.settings.protect import FULL_RESOLUTION

from .assessment import Assessment
from .grades import (
    MIN_DAMAGE_GAIN,
    UNPROTECTED,
    WEAK,
    combine_grades,
    compute_editor_grade,
    compute_grade,
    compute_mask_grade,
)
from .metrics.latent_shift import StrengthMetrics
from .results import Metrics, is_measured

MIN_KEPT_FRACTION = 0.5  # an attack that leaves less of the protection has removed it


class Basis(Enum):
    """The finding that decided a verdict."""

    EDIT = auto()  # the change is not a protection
    COVERAGE = auto()
    EDITORS = auto()
    SAM = auto()
    TARGET = auto()  # only the shift toward a target image beats noise
    OTHER_ENCODER = auto()  # only an encoder other than the first is affected
    NO_SHIFT = auto()
    LOW_RESOLUTION = auto()  # the latent shift beats noise, below the resolution that editors use
    UNMEASURED_DAMAGE = auto()  # the latent shift beats noise, and the round trip was not measured
    LOW_DAMAGE = auto()  # the latent shift beats noise, and the damage gain is below `MIN_DAMAGE_GAIN`
    SHIFT_AND_DAMAGE = auto()


@dataclass(frozen=True)
class Verdict:
    """The overall grade on held-out views."""

    grade: str
    basis: Basis
    editor_grades: Mapping[str, str] = field(default_factory=dict)  # by the display name of each scored editor


def has_enough_coverage(rig: CameraRig) -> bool:
    """Return whether the training cameras of `rig` reach enough of the asset, as far as that was measured."""
    return rig.coverage is None or rig.coverage >= MIN_COVERAGE


def compute_row_grade(row: Metrics, split: str = "held_out") -> str:
    """Return the grade of the latent shift in a measured row of the strength section."""
    return compute_grade(StrengthMetrics(**row[split]))


def find_protected_resolution(strength: Metrics) -> int | None:
    """Return the first resolution of the strength section at which the change beats noise, or None."""
    for row in strength["resolutions"]:
        if compute_row_grade(row) != UNPROTECTED:
            return int(row["resolution"])
    return None


def get_editor_grades(editors: list[Metrics] | Metrics) -> dict[str, str]:
    """Return the grade against each editor in the editors section whose edits CLIP has scored, by its name."""
    if not isinstance(editors, list):
        return {}
    scored_rows = [row for row in editors if is_measured(row) and is_measured(row["effect"])]
    return {row["name"]: compute_editor_grade(**row["effect"]) for row in scored_rows}


def compute_verdict(
    assessment: Assessment,
    *,
    is_covered: bool,
    approaches_target: bool = False,
    editor_grades: Mapping[str, str] | None = None,
) -> Verdict:
    """Return the verdict on a protection. Coverage outranks the editors, which outrank every proxy.

    `approaches_target` says that a targeted protection moves the latents toward its target further than noise does.
    """
    if not is_covered:
        return Verdict(NOT_COVERED, Basis.COVERAGE, editor_grades or {})
    if editor_grades:  # An attacker chooses the editor.
        return Verdict(min(editor_grades.values(), key=GRADES.index), Basis.EDITORS, editor_grades)

    verdicts = [_compute_encoder_verdict(assessment)]
    if approaches_target:
        verdicts.append(Verdict(WEAK, Basis.TARGET))
    if assessment.masks is not None:
        ious, noise_ious = assessment.masks.overlap, assessment.masks.noise_overlap
        verdicts.append(Verdict(compute_mask_grade(ious.whole, noise_ious.whole), Basis.SAM))
        verdicts.append(Verdict(compute_mask_grade(ious.clicks, noise_ious.clicks), Basis.SAM))
    return max(verdicts, key=lambda verdict: GRADES.index(verdict.grade))


def _compute_encoder_verdict(assessment: Assessment) -> Verdict:
    """Grade the latent shift, which earns more than "weak" only if it damages the round trip at an editor's size."""
    shift_grades = [compute_grade(strength) for strength in assessment.strengths.values()]
    grade = combine_grades(shift_grades)
    if grade == UNPROTECTED:
        return Verdict(UNPROTECTED, Basis.NO_SHIFT)
    if shift_grades[0] == UNPROTECTED:
        return Verdict(WEAK, Basis.OTHER_ENCODER)
    if assessment.resolution < FULL_RESOLUTION:
        return Verdict(WEAK, Basis.LOW_RESOLUTION)
    if assessment.round_trip is None:
        return Verdict(WEAK, Basis.UNMEASURED_DAMAGE)
    if assessment.round_trip.metrics.damage_gain < MIN_DAMAGE_GAIN:
        return Verdict(WEAK, Basis.LOW_DAMAGE)
    return Verdict(grade, Basis.SHIFT_AND_DAMAGE)
