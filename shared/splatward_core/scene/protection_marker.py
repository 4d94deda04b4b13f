"""The header comment that identifies a protected file. It holds nothing that helps to undo the protection.

Version 1 is `1 draft|final CHECK`, and version 2 is `2 draft|final GRADE [NAME=VALUE ...] CHECK`. Each NAME is a field
of `GradeConditions`. CHECK is a digest, or `packed COUNT`.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ..errors import SplatwardError
from .splats import OPACITY_COLUMN, Splats

# "failed" is a full protection whose grade is one of `FAILING_GRADES`.
ProtectionState = Literal["unprotected", "protected", "draft", "failed", "changed"]
NOT_COVERED = "not covered"  # the grade of a protection whose training cameras missed much of the asset
FAILING_GRADES = (NOT_COVERED, "unprotected")
GRADES = (*FAILING_GRADES, "weak", "moderate", "strong")  # in ascending order
GRADED_OBJECTIVES = ("targeted", "segmentation")  # each is graded by a criterion of its own too
INTACT_STATES = ("protected", "draft", "failed")

COMMENT_PREFIX = "splatward protection "
_UNGRADED_VERSION = "1"
_GRADED_VERSION = "2"
_DIGEST_LENGTH = 16  # hexadecimal digits
_GRADES_BY_FIELD = {grade.replace(" ", "-"): grade for grade in GRADES}  # a field of the comment has no spaces
_CONDITION_PATTERN = re.compile(r"resolution=(?P<resolution>[0-9]{1,4})|objective=(?P<objective>[a-z]+)")
_GRADED_RESOLUTIONS = range(32, 2049)  # pixels: the range of the protect job's setting

LOST_PROTECTION_NOTICE = "The asset no longer counts as protected: make this change to the original, and protect that."

_MIN_PAIRED_ROW_COUNT = 20
_MAX_PAIR_DISTANCE = 0.05  # between an original Gaussian and its added copy, as a fraction of the asset's radius

_STATE_DESCRIPTIONS = {
    "protected": "is already protected",
    "draft": "is a protected draft",
    "changed": "was protected before",
    "failed": "holds a protection that failed",
}


@dataclass(frozen=True)
class GradeConditions:
    """What an evaluation must know to measure a stored grade again. A default protection leaves each field None."""

    resolution: int | None = None  # in pixels, unless the grade was measured at the resolution that editors use
    objective: str | None = None  # one of `GRADED_OBJECTIVES`

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


DEFAULT_CONDITIONS = GradeConditions()


@dataclass(frozen=True)
class Marker:
    """An asset's protection state. `grade` is one of `GRADES`, or None if it is not known."""

    protection: ProtectionState
    grade: str | None = None
    conditions: GradeConditions = DEFAULT_CONDITIONS

    def to_dict(self) -> dict[str, Any]:
        return {"protection": self.protection, "grade": self.grade, **self.conditions.to_dict()}

    def describe(self) -> str:
        """Return the state and its grade, as in "protected (grade: strong)"."""
        if self.protection not in INTACT_STATES:
            return self.protection
        return f"{self.protection} (grade: {self.grade or 'unknown'})"


class _ParsedComment(NamedTuple):
    marker: Marker  # as the comment claims it, unverified
    check_fields: list[str]


def create_marker(*, draft: bool, grade: str | None, conditions: GradeConditions = DEFAULT_CONDITIONS) -> Marker:
    """Return the marker of a protection that has just finished, and measured as `grade` under `conditions`."""
    if grade is None:
        conditions = DEFAULT_CONDITIONS
    if draft:
        return Marker("draft", grade, conditions)
    return Marker("failed" if grade in FAILING_GRADES else "protected", grade, conditions)


def _parse_conditions(values: Mapping[str, Any]) -> GradeConditions | None:
    """Return the conditions among `values`, or None if one of them is invalid."""
    resolution = values.get("resolution")
    objective = values.get("objective")
    is_valid_resolution = resolution is None or (isinstance(resolution, int) and resolution in _GRADED_RESOLUTIONS)
    if is_valid_resolution and objective in (*GRADED_OBJECTIVES, None):
        return GradeConditions(resolution, objective)
    return None


def parse_marker(values: Mapping[str, Any]) -> Marker | None:
    """Return the marker in a job's summary or a record, or None if it holds no valid one."""
    protection: Any = values.get("protection")
    grade = values.get("grade")
    conditions = _parse_conditions(values)
    if protection in get_args(ProtectionState) and grade in (*GRADES, None) and conditions is not None:
        return Marker(protection, grade, conditions)
    return None


def _compute_digest(splats: Splats) -> str:
    """Hash only the base colors and opacities, since moving or rotating the whole asset leaves it protected."""
    values = splats.get_columns([*splats.base_color_column_names, OPACITY_COLUMN])
    return hashlib.sha256(values.astype("<f4", copy=False).data).hexdigest()[:_DIGEST_LENGTH]


def _with_intact_marker(splats: Splats, marker: Marker, check: str) -> Splats:
    kind = "draft" if marker.protection == "draft" else "final"
    if marker.grade:
        grade_field = marker.grade.replace(" ", "-")
        condition_fields = [f"{name}={value}" for name, value in marker.conditions.to_dict().items()]
        fields = [_GRADED_VERSION, kind, grade_field, *condition_fields, check]
        return splats.with_comment(COMMENT_PREFIX, " ".join(fields))
    return splats.with_comment(COMMENT_PREFIX, f"{_UNGRADED_VERSION} {kind} {check}")


def _get_comment_fields(splats: Splats) -> list[str] | None:
    """Return the fields of the first marker comment after its prefix, or None if there is no such comment."""
    for text in splats.comments:
        if text.startswith(COMMENT_PREFIX):
            return text.removeprefix(COMMENT_PREFIX).split()
    return None


def _split_conditions(fields: list[str]) -> tuple[GradeConditions | None, list[str]]:
    """Return the conditions in a comment's `fields`, or None if one is invalid, and the remaining fields."""
    values: dict[str, Any] = {}
    remaining_fields = []
    for field in fields:
        match = _CONDITION_PATTERN.fullmatch(field)
        if match is None:
            remaining_fields.append(field)
        elif match["resolution"]:
            values["resolution"] = int(match["resolution"])
        else:
            values["objective"] = match["objective"]
    return _parse_conditions(values), remaining_fields


def _parse_comment(splats: Splats) -> _ParsedComment:
    """Parse the marker comment. One that is malformed, or of an unknown version, reads as "changed"."""
    match _get_comment_fields(splats):
        case None:
            return _ParsedComment(Marker("unprotected"), [])
        case [version, "draft" | "final" as kind, *check] if version == _UNGRADED_VERSION:
            return _ParsedComment(create_marker(draft=kind == "draft", grade=None), check)
        case [version, "draft" | "final" as kind, grade_field, *fields] if version == _GRADED_VERSION:
            conditions, check = _split_conditions(fields)
            if grade_field in _GRADES_BY_FIELD and conditions is not None:
                marker = create_marker(
                    draft=kind == "draft", grade=_GRADES_BY_FIELD[grade_field], conditions=conditions
                )
                return _ParsedComment(marker, check)
    return _ParsedComment(Marker("changed"), [])


def with_marker(splats: Splats, marker: Marker) -> Splats:
    """Return `splats` with a comment that records `marker` for their current colors."""
    if marker.protection in INTACT_STATES:
        return _with_intact_marker(splats, marker, _compute_digest(splats))
    text = f"{_UNGRADED_VERSION} changed" if marker.protection == "changed" else None
    return splats.with_comment(COMMENT_PREFIX, text)


def mark_protected(splats: Splats, *, draft: bool, grade: str | None = None) -> Splats:
    """Record a protection that has just finished."""
    return with_marker(splats, create_marker(draft=draft, grade=grade))


def mark_changed(splats: Splats) -> Splats:
    """Record a change that the digest does not cover. An unprotected asset stays as it is."""
    if _get_comment_fields(splats) is None:
        return splats
    return with_marker(splats, Marker("changed"))


def contains_original_gaussians(splats: Splats) -> bool:
    """Return whether the second half of the rows lies on the first half, in order, as AdLift's added Gaussians do."""
    positions = splats.file_positions[splats.valid_mask]
    if len(positions) % 2 or len(positions) < _MIN_PAIRED_ROW_COUNT:
        return False
    first_half, second_half = np.split(positions, 2)
    pair_distance = np.median(np.linalg.norm(first_half - second_half, axis=1))
    radius = np.median(np.linalg.norm(first_half - np.median(first_half, axis=0), axis=1))
    return bool(pair_distance < _MAX_PAIR_DISTANCE * radius)


def get_packed_marker(splats: Splats) -> Marker:
    """Return the marker that `splats` have after conversion to a packed format.

    Packing reorders the Gaussians, which defeats `contains_original_gaussians`, so such an asset becomes "changed".
    """
    marker = get_marker(splats)
    if marker.protection in INTACT_STATES and contains_original_gaussians(splats):
        return Marker("changed")
    return marker


def mark_for_packing(splats: Splats) -> Splats:
    """Replace the digest with the Gaussian count, since a packed format quantizes the values that are hashed."""
    marker = get_packed_marker(splats)
    if marker.protection not in INTACT_STATES:
        return mark_changed(splats)
    return _with_intact_marker(splats, marker, f"packed {splats.valid_mask.sum()}")


def mark_after_unpacking(splats: Splats) -> Splats:
    """Replace a packed marker's Gaussian count with a digest, if that count still matches."""
    marker, check_fields = _parse_comment(splats)
    if check_fields == ["packed", str(len(splats))]:
        return with_marker(splats, marker)
    return splats


def get_marker(splats: Splats) -> Marker:
    """Return the asset's marker, which is "changed" unless its digest matches."""
    marker, check_fields = _parse_comment(splats)
    if marker.protection in INTACT_STATES and check_fields != [_compute_digest(splats)]:
        return Marker("changed")
    return marker


def get_stored_grade(splats: Splats) -> str | None:
    """Return the grade in the comment without checking the digest, so `splats` need hold no rows."""
    return _parse_comment(splats).marker.grade


def get_protection_state(splats: Splats) -> ProtectionState:
    return get_marker(splats).protection


def check_not_protected(state: ProtectionState, name: str) -> None:
    """Prevent an accidental second protection, whose perturbation and budget would add to the first one's."""
    if state != "unprotected":
        raise SplatwardError(
            f"{name} {_STATE_DESCRIPTIONS[state]}, and a second protection would add more visible noise: protect the"
            " original instead, or turn on `again` (--again)."
        )
