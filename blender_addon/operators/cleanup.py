"""The operators of the Tidy panel. They change the asset itself, need no backend, and can be undone."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import bpy
import numpy as np
from bpy import props
from bpy.types import Context, Object
from mathutils import Matrix

from .. import core, properties
from ..data import asset, mesh_storage, selection, versions
from ..data.asset_update import AssetUpdate
from ..data.snapshot import GEOMETRY_COLUMNS
from ..runtime import scheduler
from ..runtime.state import runtime_state
from ..viewport import cleanup_preview
from .base import AssetOperator, Operator

logger = logging.getLogger(__name__)

_WARNING_ANGLE_DEGREES = 20  # a selection that rotates the asset further may be a wall, or left from another task
_CROP_BOX_QUANTILES = (0.005, 0.995)
_CROP_BOX_SCALE = 0.55  # half of the extent, with a margin of 10%
_MIN_CROP_BOX_ASPECT = 0.01
_MIN_CROP_BOX_EXTENT = 1e-9
_CROP_BOX_SAMPLE_SIZE = 100_000


class _Outcome(NamedTuple):
    message: str
    is_warning: bool = False


def _show_outcome(coroutine: core.Coroutine[_Outcome], undo_message: str) -> core.Coroutine[None]:
    """Run `coroutine` after its operator has returned, and so record its undo step and show its outcome."""
    outcome = yield from coroutine
    runtime_state.clear_messages()
    if outcome.is_warning:
        runtime_state.warning_message = outcome.message
    else:
        runtime_state.info_message = outcome.message
    scheduler.push_undo_step(undo_message)


class _CleanupOperator(AssetOperator):
    """Subclasses implement `create_task`. A button runs the task in the background, and a script waits for it."""

    def create_task(self, context: Context, update: AssetUpdate) -> core.Coroutine[_Outcome]:
        """Return the coroutine that does the work. It outlives the operator and `context`, so it uses neither."""
        raise NotImplementedError

    def execute(self, context: Context) -> set[str]:
        status = super().execute(context)
        # A background task records its own undo step. FINISHED would record an empty one before it.
        return status if self.is_blocking else {"CANCELLED"}

    def run(self, context: Context) -> None:
        task = self.create_task(context, AssetUpdate(context, context.active_object))
        if self.is_blocking:
            outcome = core.run_blocking(task)
            self.report({"WARNING" if outcome.is_warning else "INFO"}, outcome.message)
        else:
            self.run_background_task(self.bl_label, _show_outcome(task, self.bl_label))


def _describe_change(asset_object: Object, message: str, *, had_marker: bool) -> _Outcome:
    """Return the outcome of a change of the asset's Gaussians, and hide the versions that it no longer covers."""
    logger.info("%s: %s", asset_object.name, message)
    notices = versions.hide_superimposed_versions(bpy.context, asset_object, only_if_drawn=True)
    if had_marker:
        notices.append(core.LOST_PROTECTION_NOTICE)
    return _Outcome(" ".join([message, *notices]), is_warning=had_marker)


def _has_marker(update: AssetUpdate) -> bool:
    return core.get_protection_state(mesh_storage.read_schema(update.get_mesh())) != "unprotected"


def _delete_points(update: AssetUpdate, deleted_mask: np.ndarray) -> core.Coroutine[_Outcome]:
    if not deleted_mask.any():
        return _Outcome("No Gaussian was deleted.")
    had_marker = _has_marker(update)
    asset_object = yield from update.keep_points(~deleted_mask)
    message = f"Deleted {np.count_nonzero(deleted_mask):,} of {len(deleted_mask):,} Gaussians."
    return _describe_change(asset_object, message, had_marker=had_marker)


def _compute_mask(update: AssetUpdate, compute: Callable[[core.Splats], np.ndarray]) -> core.Coroutine[np.ndarray]:
    """Return `compute` of the asset's geometry and base colors, from another thread."""
    snapshot = yield from update.read_snapshot(GEOMETRY_COLUMNS)
    return (yield from core.run_in_thread(lambda: compute(snapshot.to_splats())))


class SPLATWARD_OT_add_crop_box(AssetOperator):
    """Add a box around the asset. Move, rotate and scale the box, then press Crop"""

    bl_idname = "splatward.add_crop_box"
    bl_label = "Add Crop Box"

    def run(self, context: Context) -> None:
        asset_object = context.active_object
        asset.exit_edit_mode(asset_object)
        positions = asset.read_world_positions(context, asset_object)
        sample = positions[:: max(len(positions) // _CROP_BOX_SAMPLE_SIZE, 1)]
        low, high = np.quantile(sample, _CROP_BOX_QUANTILES, axis=0)
        extent = high - low
        min_extent = _MIN_CROP_BOX_ASPECT * extent.max() + _MIN_CROP_BOX_EXTENT
        box_object = bpy.data.objects.new(f"{asset_object.name} crop box", None)
        box_object.empty_display_type = "CUBE"
        box_object.show_in_front = True
        box_object.location = (low + high) / 2
        box_object.scale = _CROP_BOX_SCALE * extent.clip(min_extent)
        context.scene.collection.objects.link(box_object)
        context.scene.splatward.tidy.box = box_object
        cleanup_preview.update_target(context)
        if not self.is_blocking:  # The user's next transform is for the box. A script's next call is for the asset.
            asset.select_only(context, box_object)


class SPLATWARD_OT_crop(_CleanupOperator):
    """Delete the Gaussians whose centres are outside the crop box"""

    bl_idname = "splatward.crop"
    bl_label = "Crop"

    @classmethod
    def poll(cls, context: Context) -> bool:
        return cleanup_preview.find_crop_target(context) is not None or super().poll(context)

    def run(self, context: Context) -> None:
        if not mesh_storage.is_asset(context.active_object):
            asset.exit_edit_mode(context.active_object)
            asset.select_only(context, cleanup_preview.find_crop_target(context))
        super().run(context)

    def create_task(self, context: Context, update: AssetUpdate) -> core.Coroutine[_Outcome]:
        box_mask = selection.compute_box_mask(context, update.get_object(), context.scene.splatward.tidy.box)

        def crop() -> core.Coroutine[_Outcome]:
            outcome = yield from _delete_points(update, ~box_mask)
            bpy.context.scene.splatward.tidy.preview_crop = False
            return outcome

        return crop()


@properties.add_setting_properties(core.FloaterSettings)
class SPLATWARD_OT_select_floaters(_CleanupOperator):
    """Select haze, and the small clusters of Gaussians that are separate from the scan's surfaces"""

    bl_idname = "splatward.select_floaters"
    bl_label = "Select Floaters"

    def create_task(self, context: Context, update: AssetUpdate) -> core.Coroutine[_Outcome]:
        settings = properties.resolve_settings(core.FloaterSettings, self, context.scene.splatward.tidy)

        def select_floaters() -> core.Coroutine[_Outcome]:
            mask = yield from _compute_mask(update, lambda splats: core.find_floaters(splats, *settings.to_arguments()))
            mesh_storage.write_selection(update.get_mesh(), mask)
            return _Outcome(f"Selected {np.count_nonzero(mask):,} floaters")

        return select_floaters()


@properties.add_setting_properties(core.FilterSettings)
class SPLATWARD_OT_select_matching(_CleanupOperator):
    """Select the Gaussians that meet all of the criteria. A criterion of 0 is off"""

    bl_idname = "splatward.select_matching"
    bl_label = "Select Matching"

    mode: props.EnumProperty(
        description="How the matching Gaussians change the selection",
        items=[
            ("SET", "Select", "Replace the selection"),
            ("ADD", "Add", "Add to the selection"),
            ("SUBTRACT", "Subtract", "Remove from the selection"),
        ],
        options=properties.ARGUMENT_OPTIONS,
    )

    def create_task(self, context: Context, update: AssetUpdate) -> core.Coroutine[_Outcome]:
        settings = properties.resolve_filter_settings(self, context)
        if not settings.has_criteria:
            raise core.SplatwardError("No criterion is set: give a size, an opacity, an elongation or a colour.")
        mode = self.mode

        def find_matches(splats: core.Splats) -> np.ndarray:
            return core.FilterAttributes.from_splats(splats).compute_mask(**settings.to_dict())

        def select_matching() -> core.Coroutine[_Outcome]:
            mask = yield from _compute_mask(update, find_matches)
            selection.select_points(update.get_object(), mask, mode)
            bpy.context.scene.splatward.tidy.preview_filter = False
            return _Outcome(f"{np.count_nonzero(mask):,} of {len(mask):,} Gaussians match")

        return select_matching()


class SPLATWARD_OT_delete_selected(_CleanupOperator):
    """Delete the selected Gaussians from the active asset itself, without making a copy"""

    bl_idname = "splatward.delete_selected"
    bl_label = "Delete Selected"

    def create_task(self, context: Context, update: AssetUpdate) -> core.Coroutine[_Outcome]:
        selection_mask = mesh_storage.read_selection(update.get_mesh())
        if not selection_mask.any():
            raise core.SplatwardError(f"No point of {update.name} is selected.")

        def delete_selected() -> core.Coroutine[_Outcome]:
            outcome = yield from _delete_points(update, selection_mask)
            bpy.context.scene.splatward.edit.only_selected = False
            return outcome

        return delete_selected()


def _level_asset(update: AssetUpdate) -> core.Coroutine[_Outcome]:
    snapshot = yield from update.read_snapshot(GEOMETRY_COLUMNS)
    object_to_world = np.array(update.get_object().matrix_world)
    snapshot = replace(snapshot, object_to_output=object_to_world)
    leveling = yield from core.run_in_thread(
        lambda: core.compute_leveling(snapshot.to_splats(), np.array([0.0, 0, 1]), snapshot.selection_mask)
    )
    update.get_object().matrix_world = Matrix((leveling.matrix @ object_to_world).tolist())
    message = f"Rotated by {leveling.angle_degrees:.1f}°"
    selected_count = np.count_nonzero(snapshot.selection_mask)
    if not selected_count:
        return _Outcome(message)
    is_warning = leveling.angle_degrees > _WARNING_ANGLE_DEGREES
    return _Outcome(f"{message} to level the {selected_count:,} selected points", is_warning)


class SPLATWARD_OT_level(_CleanupOperator):
    """Rotate and move the asset so that its ground or base is level at height zero. Selected points mark the ground"""

    bl_idname = "splatward.level"
    bl_label = "Level"

    def create_task(self, context: Context, update: AssetUpdate) -> core.Coroutine[_Outcome]:
        return _level_asset(update)


def _reset_grade(context: Context) -> None:
    for spec in core.ColorGradeSettings.list_specs():
        setattr(context.scene.splatward.tidy, spec.name, spec.default)


def _grade_asset(update: AssetUpdate, color_matrix: np.ndarray) -> core.Coroutine[_Outcome]:
    had_marker = _has_marker(update)
    snapshot = yield from update.read_snapshot()
    # The stored columns are graded, and the vertices are kept, so that the geometry keeps every bit.
    splats = yield from core.run_in_thread(lambda: core.grade_colors(snapshot.columns.to_splats(), color_matrix))
    vertex_positions = snapshot.vertex_positions
    asset_object = yield from update.replace_splats(splats, np.arange(len(splats)), vertex_positions)
    _reset_grade(bpy.context)
    return _describe_change(asset_object, f"Graded {len(splats):,} Gaussians.", had_marker=had_marker)


@properties.add_setting_properties(core.ColorGradeSettings)
class SPLATWARD_OT_apply_colour(_CleanupOperator):
    """Apply the exposure, white balance and saturation to the asset, including its view-dependent colour"""

    bl_idname = "splatward.apply_colour"
    bl_label = "Apply Colour"

    def create_task(self, context: Context, update: AssetUpdate) -> core.Coroutine[_Outcome]:
        settings = properties.resolve_settings(core.ColorGradeSettings, self, context.scene.splatward.tidy)
        if not settings.get_overrides():
            raise core.SplatwardError("There is nothing to apply: change Exposure, Temperature, Tint or Saturation.")
        return _grade_asset(update, core.compute_color_matrix(**settings.to_dict()))


class SPLATWARD_OT_reset_colour(Operator):
    """Discard the previewed exposure, white balance and saturation"""

    bl_idname = "splatward.reset_colour"
    bl_label = "Reset Colour"

    def run(self, context: Context) -> None:
        _reset_grade(context)


def _decimate_asset(update: AssetUpdate, count: int) -> core.Coroutine[_Outcome]:
    had_marker = _has_marker(update)
    snapshot = yield from update.read_snapshot()
    splats, source_rows = yield from core.run_in_thread(lambda: core.decimate_splats(snapshot.to_splats(), count))
    asset_object = yield from update.replace_splats(splats, source_rows)
    message = f"Decimated {len(snapshot.columns):,} Gaussians to {len(splats):,}."
    return _describe_change(asset_object, message, had_marker=had_marker)


@properties.add_setting_properties(core.DecimateSettings)
class SPLATWARD_OT_decimate(_CleanupOperator):
    """Merge neighbouring Gaussians of similar shape and colour, until the given number remain"""

    bl_idname = "splatward.decimate"
    bl_label = "Decimate"

    def create_task(self, context: Context, update: AssetUpdate) -> core.Coroutine[_Outcome]:
        count = properties.resolve_settings(core.DecimateSettings, self, context.scene.splatward.tidy).count
        current_count = len(update.get_mesh().vertices)
        if count is None or count >= current_count:
            raise core.SplatwardError(f"{update.name} has {current_count:,} Gaussians: set Count to fewer than that.")
        return _decimate_asset(update, count)


CLASSES = (
    SPLATWARD_OT_add_crop_box,
    SPLATWARD_OT_crop,
    SPLATWARD_OT_select_floaters,
    SPLATWARD_OT_select_matching,
    SPLATWARD_OT_delete_selected,
    SPLATWARD_OT_level,
    SPLATWARD_OT_apply_colour,
    SPLATWARD_OT_reset_colour,
    SPLATWARD_OT_decimate,
)
