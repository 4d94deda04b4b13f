"""Converts the strength of a protection to one of `GRADES`."""

from collections.abc import Mapping, Sequence

from splatward_core.scene.protection_marker import GRADES

from .metrics.latent_shift import StrengthMetrics

UNPROTECTED = "unprotected"
WEAK = "weak"
# The minimum for each grade, in descending order.
MIN_TIMES_NOISE = {"strong": 3.0, "moderate": 2.0, WEAK: 1.5}
_MIN_IOU_DROP = {"strong": 0.7, "moderate": 0.5, WEAK: 0.25}
MIN_DAMAGE_GAIN = 1.5  # with a lower gain, the latent shift earns no more than "weak"
# The minimum fall of an editor's CLIP scores, in units of the original's variation between seeds.
MIN_EDITOR_DROPS = {"strong": 2.0, "moderate": 1.0, WEAK: 0.5}


def compute_grade(strength: StrengthMetrics) -> str:
    """Return the grade against one encoder. A latent shift that is not statistically significant is no protection."""
    if not strength.beyond_chance:
        return UNPROTECTED
    return _find_grade(MIN_TIMES_NOISE, strength.times_noise)


def compute_mask_grade(iou: float, noise_iou: float) -> str:
    """Return the grade against SAM, by how far its mask's IoU falls below the IoU under the noise baseline."""
    return _find_grade(_MIN_IOU_DROP, noise_iou - iou)


def compute_editor_grade(clip_d_drop: float, clip_s_drop: float) -> str:
    """Return the grade against one editor. Either score's drop can earn "weak", and a higher grade needs both."""
    grades = [_find_grade(MIN_EDITOR_DROPS, drop) for drop in (clip_d_drop, clip_s_drop)]
    lower_grade, higher_grade = sorted(grades, key=GRADES.index)
    return combine_grades([lower_grade, higher_grade])


def combine_grades(encoder_grades: Sequence[str], sam_grade: str = UNPROTECTED) -> str:
    """Return the first encoder's grade, at least weak if any other encoder is affected, or SAM's if that is higher."""
    min_grade = WEAK if any(grade != UNPROTECTED for grade in encoder_grades) else UNPROTECTED
    return max(encoder_grades[0], min_grade, sam_grade, key=GRADES.index)


def _find_grade(minimums: Mapping[str, float], value: float) -> str:
    return next((grade for grade, minimum in minimums.items() if value >= minimum), UNPROTECTED)
