"""The marker that a protect job's settings and grade give. It needs no torch, so that a batch can import it."""

from splatward_core import Marker, ProtectSettings
from splatward_core.scene.protection_marker import GRADED_OBJECTIVES, GradeConditions, create_marker
from splatward_core.settings.protect import FULL_RESOLUTION


def get_graded_resolution(settings: ProtectSettings) -> int:
    """Return the resolution that the user chose, or else the one that editors use, even for a draft."""
    return settings.resolution or FULL_RESOLUTION


def create_protection_marker(settings: ProtectSettings, grade: str | None) -> Marker:
    """Return the marker of a protection that was made with `settings`, and measured as `grade`."""
    resolution = get_graded_resolution(settings)
    conditions = GradeConditions(
        resolution=None if resolution == FULL_RESOLUTION else resolution,
        objective=settings.resolved_objective if settings.resolved_objective in GRADED_OBJECTIVES else None,
    )
    return create_marker(draft=settings.draft, grade=grade, conditions=conditions)
