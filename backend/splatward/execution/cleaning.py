"""The steps of the clean command, in their order. They run in this process, and need no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

import splatward_core as core
from splatward_core import SettingsError, Splats, SplatwardError
from splatward_core.settings.clean import CLEAN_SETTINGS_CLASSES, CleanSettings


@dataclass(frozen=True)
class CleanPlan:
    """The settings of every step, in the order of `CLEAN_SETTINGS_CLASSES`."""

    steps: CleanSettings
    floaters: core.FloaterSettings
    filter: core.FilterSettings
    grade: core.ColorGradeSettings
    decimation: core.DecimateSettings

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Return the plan with `values`. Raise if one is invalid or has no effect, or if there is no step."""
        groups: list[Any] = []
        known_names = []
        for settings_class in CLEAN_SETTINGS_CLASSES:
            names = [spec.name for spec in settings_class.list_specs()]
            groups.append(settings_class.from_dict({name: values[name] for name in names if name in values}))
            known_names += names
        for name in values.keys() - known_names:
            raise SettingsError(f"There is no setting {name!r}: the settings are {', '.join(known_names)}.")
        plan = cls(*groups)
        if not any(group.get_overrides() for group in groups):
            raise SettingsError("There is nothing to do: give a step, such as --floaters, --level or --count.")
        for name in plan.floaters.get_overrides():
            if not plan.steps.floaters:
                raise SettingsError(f"The setting {name} has no effect without `floaters` (--floaters).")
        if "colour_tolerance" in plan.filter.get_overrides() and plan.filter.colour is None:
            raise SettingsError("The setting colour_tolerance has no effect without `colour` (--colour).")
        return plan


def _delete_rows(splats: Splats, deleted_mask: np.ndarray, description: str, report: list[str]) -> Splats:
    """Return `splats` without `deleted_mask` [N], and add a sentence that ends with `description` to `report`."""
    if deleted_mask.all():
        raise SplatwardError(f"All {len(splats):,} Gaussians are {description}, so nothing would be left.")
    report.append(f"Deleted {np.count_nonzero(deleted_mask):,} of {len(splats):,} Gaussians, {description}.")
    return core.mark_changed(splats.take(~deleted_mask)) if deleted_mask.any() else splats


def clean_splats(splats: Splats, plan: CleanPlan) -> tuple[Splats, list[str]]:
    """Return `splats` after the steps of `plan`, and a sentence about each step."""
    report: list[str] = []
    splats = splats.with_local_origin()
    if plan.steps.crop:
        box_mask = core.compute_box_mask(splats.file_positions, np.reshape(plan.steps.crop, (2, 3)))
        splats = _delete_rows(splats, ~box_mask, "outside the box", report)
    if plan.steps.floaters:
        floater_mask = core.find_floaters(splats, *plan.floaters.to_arguments())
        splats = _delete_rows(splats, floater_mask, "floaters and haze", report)
    if plan.filter.has_criteria:
        match_mask = core.FilterAttributes.from_splats(splats).compute_mask(**plan.filter.to_dict())
        splats = _delete_rows(splats, match_mask, "matches of the criteria", report)
    if plan.steps.level:
        leveling = core.compute_leveling(splats, splats.up)
        splats = core.transform_splats(splats, leveling.matrix)
        report.append(f"Rotated by {leveling.angle_degrees:.1f}°.")
    if plan.grade.get_overrides():
        splats = core.grade_colors(splats, core.compute_color_matrix(**plan.grade.to_dict()))
        report.append(f"Graded {len(splats):,} Gaussians.")
    if plan.decimation.count:
        input_count = len(splats)
        splats = core.decimate_splats(splats, plan.decimation.count).splats
        if len(splats) < input_count:
            report.append(f"Decimated {input_count:,} Gaussians to {len(splats):,}.")
        else:
            report.append(f"Decimated nothing, since there are only {input_count:,} Gaussians.")
    return splats, report
