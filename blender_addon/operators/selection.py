"""Selecting a part of an asset, and recoloring or deleting it. Each way of selecting sets Edit Mode's selection."""

from collections.abc import Sequence
from pathlib import Path

import bpy
import numpy as np
from bpy import props
from bpy.types import Area, Context, Event, Object, Region

from .. import core, properties
from ..client import job_io, job_runner, selection_jobs
from ..client.job_runner import EncodableInput, JobRequest
from ..client.selection_jobs import ClickView
from ..data import asset, cameras, edit_preview, gt_images, selection
from ..data.gt_images import GtView
from ..data.mesh_storage import is_asset
from ..data.selection import SelectionMode
from ..data.snapshot import Placement, Snapshot
from ..properties import ARGUMENT_OPTIONS
from .base import NO_UNDO, AssetOperator, JobOperator, Operator

_MIN_DRAG_PIXELS = 8
_FINISH_EVENTS = {"ESC", "RIGHTMOUSE", "RET", "NUMPAD_ENTER"}
_CLICK_STATUS_TEXT = "Click a part, or drag around it. Shift: add. Ctrl: subtract. Esc: done."


def _create_select_request(
    context: Context, settings: core.SelectionSettings, view: core.Camera | GtView | None
) -> JobRequest:
    """Return the job that segments the active asset in `view`, or else in its own views."""
    asset_object = context.active_object
    inputs = job_io.collect_scene_inputs(context, asset_object, [] if view else None)
    edit_preview.set_preview(None)  # It would hide the selection's tint.

    def derive_cameras(scene: Snapshot) -> dict[str, EncodableInput]:
        camera = view.compute_camera(Placement.from_snapshot(scene)) if isinstance(view, GtView) else view
        return {"cameras": [camera]} if camera else {}

    return JobRequest("select", settings, inputs, asset_object.name, derive_inputs=derive_cameras)


def _replace_selection(asset_object: Object, mask: np.ndarray) -> None:
    selection_jobs.cancel_selection()
    selection.select_points(asset_object, mask)


@properties.add_setting_properties(core.SelectionSettings, exclude=["gt_view", "rig"])
class SPLATWARD_OT_select_part(JobOperator, AssetOperator):
    """Select the part of the asset that the words describe. A script may pass a click or a rectangle on the GT view"""

    bl_idname = "splatward.select_part"
    bl_label = "Select by Words"

    def _resolve_settings(self, context: Context) -> core.SelectionSettings:
        settings = properties.resolve_edit_settings(core.SelectionSettings, self, context)
        if settings.uses_sam or settings.box:
            return settings
        words = context.scene.splatward.edit.part_words
        settings = properties.resolve_edit_settings(core.SelectionSettings, self, context, words=words)
        if not settings.uses_sam:
            raise core.SplatwardError("There are no words to look for: type a description of the part.")
        return settings

    def start_job(self, context: Context, *, blocking: bool) -> None:
        asset_object = context.active_object
        settings = self._resolve_settings(context)
        view = None
        if gt_image := asset_object.splatward.gt_image:
            view = gt_images.read_view(gt_image)
        elif settings.click or settings.subtract_click or settings.rectangle:
            raise core.SplatwardError("A click or a rectangle refers to the GT view: press Set GT View first.")
        request = _create_select_request(context, settings, view)
        if not blocking:
            selection_jobs.start_selection(asset_object, request, "SET", None)
            return

        def apply_mask(output_directory: Path, status: core.Status) -> None:
            mask = core.read_mask(output_directory / core.MASK_FILE_NAME, len(asset_object.data.vertices))
            _replace_selection(asset_object, mask)

        job_runner.run_job(request, apply_mask, blocking=True)


def _find_viewport_region(context: Context, window_position: Sequence[int]) -> tuple[Area, Region] | None:
    """Return the 3D viewport and its main region that show a pixel of the window, or None if a panel covers it."""
    x, y = window_position
    for area in context.screen.areas:
        regions = [item for item in area.regions if 0 <= x - item.x < item.width and 0 <= y - item.y < item.height]
        if area.type == "VIEW_3D" and [region.type for region in regions] == ["WINDOW"]:
            return area, regions[0]
    return None


def _get_selection_mode(event: Event) -> SelectionMode:
    if event.shift:
        return "ADD"
    return "SUBTRACT" if event.ctrl else "SET"


class SPLATWARD_OT_click_part(AssetOperator):
    """Select parts by clicking them in the viewport, or by dragging around them. Shift adds, Ctrl subtracts"""

    bl_idname = "splatward.click_part"
    bl_label = "Click a Part"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        raise core.SplatwardError("click_part waits for the mouse: from a script, use select_part(click=(x, y)).")

    def invoke(self, context: Context, event: Event) -> set[str]:
        self._press_position: tuple[int, int] | None = None
        context.window_manager.modal_handler_add(self)
        context.window.cursor_modal_set("EYEDROPPER")
        context.workspace.status_text_set(_CLICK_STATUS_TEXT)
        return {"RUNNING_MODAL"}

    def cancel(self, context: Context) -> None:
        context.window.cursor_modal_restore()
        context.workspace.status_text_set(None)

    def modal(self, context: Context, event: Event) -> set[str]:
        position = (event.mouse_x, event.mouse_y)
        is_press = event.value == "PRESS"
        if is_press and event.type in _FINISH_EVENTS:
            self.cancel(context)
            return {"FINISHED"}
        if event.type != "LEFTMOUSE" or event.alt:  # Alt orbits where a three-button mouse is emulated.
            return {"PASS_THROUGH"}
        if is_press:
            if not _find_viewport_region(context, position) or not is_asset(context.active_object):
                self.cancel(context)
                return {"FINISHED", "PASS_THROUGH"}
            self._press_position = position
        elif event.value == "RELEASE" and (press_position := self._press_position):
            self._press_position = None
            self.call_and_report(lambda: self._select(context, press_position, event))
        return {"RUNNING_MODAL"}

    def _select(self, context: Context, press_position: tuple[int, int], release_event: Event) -> None:
        viewport = _find_viewport_region(context, press_position)
        if viewport is None:
            return
        area, region = viewport
        window_positions = np.array([press_position, (release_event.mouse_x, release_event.mouse_y)])
        top_left = (region.x, region.y + region.height - 1)
        pixels = (window_positions - top_left) * (1, -1)  # [2, 2]; y points up in a window and down in an image
        camera = cameras.from_region(area, region, asset.get_file_to_world(context.active_object))
        select_at_pixels(context, camera, pixels, _get_selection_mode(release_event))


def select_at_pixels(context: Context, camera: core.Camera, pixels: np.ndarray, mode: SelectionMode) -> None:
    """Start the selection for a press and a release of the mouse at `pixels` [2, 2] of `camera`."""
    if np.ptp(pixels, axis=0).min() > _MIN_DRAG_PIXELS:
        prompt = {"rectangle": pixels.ravel().tolist()}
    else:
        prompt = {"subtract_click" if mode == "SUBTRACT" else "click": pixels[0].tolist()}
    settings = properties.resolve_edit_settings(core.SelectionSettings, None, context, **prompt)
    asset_object = context.active_object
    request = _create_select_request(context, settings, camera)
    selection_jobs.start_selection(asset_object, request, mode, ClickView(camera, np.array(asset_object.matrix_world)))


class SPLATWARD_OT_stop_refining(Operator):
    """Stop refining the selection, and keep it as it is now"""

    bl_idname = "splatward.stop_refining"
    bl_label = "Stop Refining"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        selection_jobs.cancel_selection()


class SPLATWARD_OT_select_box(AssetOperator):
    """Select the asset's points that are inside the box object, which may be rotated"""

    bl_idname = "splatward.select_box"
    bl_label = "Select in Box"

    def run(self, context: Context) -> None:
        mask = selection.compute_box_mask(context, context.active_object, context.scene.splatward.edit.part_box)
        _replace_selection(context.active_object, mask)


class SPLATWARD_OT_select_nothing(AssetOperator):
    """Deselect every point of the asset"""

    bl_idname = "splatward.select_nothing"
    bl_label = "Select Nothing"

    def run(self, context: Context) -> None:
        asset_object = context.active_object
        asset.exit_edit_mode(asset_object)
        _replace_selection(asset_object, np.zeros(len(asset_object.data.vertices), bool))


def _run_job_on_selection(context: Context, kind: str, settings: core.Settings, *, blocking: bool) -> None:
    """Run a job on the active asset's selection. A button's job starts once the selection is refined."""

    def start_job(asset_object: Object) -> None:
        inputs = job_io.collect_scene_inputs(bpy.context, asset_object, cameras=[])
        inputs["mask"] = selection.read_selection_mask(asset_object)
        request = JobRequest(kind, settings, inputs, asset_object.name)
        job_runner.run_job(request, job_io.create_asset_handler(asset_object.name, asset_object), blocking=blocking)

    if blocking:
        start_job(context.active_object)
    else:
        selection_jobs.call_when_refined(context.active_object, start_job)


class SPLATWARD_OT_recolour_part(JobOperator, AssetOperator):
    """Make a copy of the asset in which the selected points have the chosen colour, and keep their highlights"""

    bl_idname = "splatward.recolour_part"
    bl_label = "Recolour"

    colour: props.FloatVectorProperty(
        description="The new colour, in sRGB from 0 to 1. By default it is the Part panel's", options=ARGUMENT_OPTIONS
    )

    def start_job(self, context: Context, *, blocking: bool) -> None:
        settings = properties.resolve_edit_settings(core.RecolorSettings, self, context)
        _run_job_on_selection(context, "recolour", settings, blocking=blocking)


class SPLATWARD_OT_delete_part(JobOperator, AssetOperator):
    """Make a copy of the asset without the selected points"""

    bl_idname = "splatward.delete_part"
    bl_label = "Delete"

    fill: props.BoolProperty(
        description="Close the hole that the points leave. By default it is the Part panel's Fill Hole",
        options=ARGUMENT_OPTIONS,
    )

    def start_job(self, context: Context, *, blocking: bool) -> None:
        settings = properties.resolve_edit_settings(core.DeleteSettings, self, context)
        _run_job_on_selection(context, "delete", settings, blocking=blocking)


CLASSES = (
    SPLATWARD_OT_select_part,
    SPLATWARD_OT_click_part,
    SPLATWARD_OT_stop_refining,
    SPLATWARD_OT_select_box,
    SPLATWARD_OT_select_nothing,
    SPLATWARD_OT_recolour_part,
    SPLATWARD_OT_delete_part,
)
