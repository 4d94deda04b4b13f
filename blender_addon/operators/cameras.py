"""The operators on an asset's list of cameras."""

from collections.abc import Sequence
from pathlib import Path

import bpy
import numpy as np
from bpy import props
from bpy.types import Context, Object
from bpy_extras.io_utils import ImportHelper

from .. import core
from ..client import job_io, job_runner
from ..client.job_runner import JobRequest
from ..data import asset, camera_list, cameras, coverage, snapshot
from ..data.coverage import Coverage
from ..runtime import scheduler
from ..runtime.redraw import redraw_viewports
from ..runtime.state import runtime_state
from ..viewport import areas
from .base import NO_UNDO, AssetOperator, JobOperator, Operator, to_absolute_path

_FALLBACK_MESSAGE = (
    "Placed {count} evenly spaced cameras {location} the asset, which may miss parts of it. Planning cameras by"
    " coverage needs the backend. {error}"
)
_MIXED_CAMERAS_MESSAGE = "Placed {count} cameras beside the asset's own. Show Uncovered measures them together."


def _get_highlighted_index(asset_object: Object) -> int:
    index = asset_object.splatward.camera_index
    if not 0 <= index < len(asset_object.splatward.cameras):
        raise core.SplatwardError("No camera is highlighted: click one in the list.")
    return index


def _transform_cameras(sources: Sequence[core.Camera], asset_object: Object, matrix: np.ndarray) -> list[core.Camera]:
    """Apply `matrix` to the cameras `sources`, since the asset has been transformed by it since they were placed."""
    views = []
    for source in sources:
        view = source.with_transform(matrix)
        if view is None:
            raise core.SplatwardError(
                f"{asset_object.name} was stretched or mirrored, so the cameras no longer fit it: undo that."
            )
        views.append(view)
    return views


def _transform_file_cameras(path: Path, asset_object: Object, matrix: np.ndarray) -> list[core.Camera]:
    """Call `_transform_cameras` with the cameras of a file."""
    sources = [cameras.subtract_origin(camera, asset_object) for camera in core.read_cameras(path)]
    return _transform_cameras(sources, asset_object, matrix)


def _replace_rig(context: Context, asset_object: Object, views: Sequence[core.Camera]) -> None:
    camera_list.remove_rig(asset_object)
    camera_list.add_cameras(context, asset_object, views, is_rig=True)
    context.view_layer.update()


def _place_fixed_rig(asset_object: Object, rig_kind: str) -> core.Coroutine[core.CameraRig]:
    """Place the core's orbit or room rig, which needs no backend, and return it."""
    asset_uid = asset_object.session_uid
    asset.exit_edit_mode(asset_object)
    with snapshot.DeferredSnapshot(bpy.context, asset_object) as deferred_snapshot:
        yield 0
        scene = yield from deferred_snapshot.read(snapshot.GEOMETRY_COLUMNS)
    rig = yield from core.run_in_thread(lambda: core.create_automatic_rig(scene.to_splats(), rig_kind))
    if owner := asset.find_object_by_uid(asset_uid):
        object_to_file = snapshot.compute_object_to_file(bpy.context, owner)
        transform_since_start = object_to_file @ np.linalg.pinv(scene.object_to_output)
        _replace_rig(bpy.context, owner, _transform_cameras(rig.training, owner, transform_since_start))
    return rig


class _CoverageJob:
    """A cameras job, which measures `views`, or plans cameras if there are none."""

    _mesh_digest: bytes  # of the asset that the job got

    def __init__(self, context: Context, asset_object: Object, views: list[core.Camera]) -> None:
        settings = core.SceneSettings(rig=context.scene.splatward.protect.rig)
        inputs = job_io.collect_scene_inputs(context, asset_object, views)
        self.request = JobRequest("cameras", settings, inputs, asset_object.name, derive_inputs=self._hash_mesh)
        self._point_count = len(asset_object.data.vertices)

    def _hash_mesh(self, scene: snapshot.Snapshot) -> dict[str, bytes]:
        self._mesh_digest = coverage.compute_mesh_digest(scene)
        return {}

    def read_coverage(self, output_directory: Path, status: core.Status, view_key: object) -> Coverage:
        """Return the coverage in the job's outputs."""
        uncovered_mask = core.read_mask(output_directory / core.registry.UNCOVERED_FILE_NAME, self._point_count)
        warnings = job_io.list_result_notices(status)
        return Coverage(status.summary["report"], warnings, uncovered_mask, self._mesh_digest, view_key)


class SPLATWARD_OT_place_rig(JobOperator, AssetOperator):
    """Place the cameras that jobs use when the asset has none. This replaces an earlier rig"""

    bl_idname = "splatward.place_rig"
    bl_label = "Place Rig"

    def run(self, context: Context) -> None:
        super().run(context)
        if runtime_state.warning_message:
            self.report_message("WARNING", runtime_state.warning_message)

    def start_job(self, context: Context, *, blocking: bool) -> None:
        asset_object = context.active_object
        rig_kind = context.scene.splatward.protect.rig

        def place_chosen_rig() -> core.Coroutine[None]:
            yield from _place_fixed_rig(asset_object, rig_kind)
            if not blocking:
                scheduler.push_undo_step(SPLATWARD_OT_place_rig.bl_label)

        if rig_kind != "auto":
            runtime_state.clear_messages()
            self.run_background_task("Placing cameras", place_chosen_rig())
            return
        job = _CoverageJob(context, asset_object, [])
        asset_uid = asset_object.session_uid
        file_to_object = np.linalg.pinv(snapshot.compute_object_to_file(context, asset_object))

        def place_planned_rig(output_directory: Path, status: core.Status) -> None:
            owner = asset.find_object_by_uid(asset_uid)
            if owner is None:
                return
            transform_since_start = snapshot.compute_object_to_file(bpy.context, owner) @ file_to_object
            cameras_path = output_directory / core.registry.CAMERAS_FILE_NAME
            views = _transform_file_cameras(cameras_path, owner, transform_since_start)
            _replace_rig(bpy.context, owner, views)
            if len(camera_list.list_camera_objects(bpy.context, owner)) > len(views):
                runtime_state.info_message = _MIXED_CAMERAS_MESSAGE.format(count=len(views))
                return
            view_key = coverage.compute_view_key(bpy.context, owner)
            coverage.store_coverage(owner, job.read_coverage(output_directory, status, view_key))

        def place_fallback_rig(error: core.SplatwardError) -> core.Coroutine[None]:
            if owner := asset.find_object_by_uid(asset_uid):
                rig = yield from _place_fixed_rig(owner, rig_kind)
                runtime_state.warning_message = _FALLBACK_MESSAGE.format(
                    count=len(rig.training), location="inside" if rig.kind == "room" else "around", error=error
                )

        job_runner.run_job(job.request, place_planned_rig, blocking=blocking, fallback=place_fallback_rig)


class SPLATWARD_OT_show_uncovered(JobOperator, AssetOperator):
    """Tint the Gaussians that the asset's cameras miss, and that a protection would therefore leave unprotected"""

    bl_idname = "splatward.show_uncovered"
    bl_label = "Show Uncovered"

    def start_job(self, context: Context, *, blocking: bool) -> None:
        asset_object = context.active_object
        asset.exit_edit_mode(asset_object)
        context.view_layer.update()
        if measured := coverage.request_coverage(context, asset_object):
            coverage.set_tinted_coverage(measured)
            redraw_viewports()
            return
        job = _CoverageJob(context, asset_object, camera_list.read_cameras(context, asset_object))
        asset_uid = asset_object.session_uid
        view_key = coverage.compute_view_key(context, asset_object)

        def tint_uncovered(output_directory: Path, status: core.Status) -> None:
            if owner := asset.find_object_by_uid(asset_uid):
                measured = job.read_coverage(output_directory, status, view_key)
                coverage.store_coverage(owner, measured)
                coverage.set_tinted_coverage(measured)
                redraw_viewports()

        job_runner.run_job(job.request, tint_uncovered, blocking=blocking)


class SPLATWARD_OT_hide_uncovered(Operator):
    """Remove the tint from the Gaussians that the asset's cameras miss"""

    bl_idname = "splatward.hide_uncovered"
    bl_label = "Hide Uncovered"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        coverage.set_tinted_coverage(None)
        redraw_viewports()


class SPLATWARD_OT_import_cameras(AssetOperator, ImportHelper):
    """Add the cameras that the asset was trained from, from a cameras.json, a transforms.json or a COLMAP model"""

    bl_idname = "splatward.import_cameras"
    bl_label = "Import Cameras"

    filter_glob: props.StringProperty(default="*.json;*.bin;*.txt", options={"HIDDEN"})

    def run(self, context: Context) -> None:
        asset_object = context.active_object
        matrix, _ = snapshot.estimate_placement_matrix(context, asset_object)
        views = _transform_file_cameras(to_absolute_path(self.filepath), asset_object, matrix)
        for notice in core.get_camera_notices(snapshot.read_subsample(context, asset_object), views):
            self.report_message("WARNING", notice)
        camera_list.add_cameras(context, asset_object, views, is_rig=False)


class SPLATWARD_OT_add_view(AssetOperator):
    """Add the viewport's current view to the asset's cameras"""

    bl_idname = "splatward.add_view"
    bl_label = "Add Current View"

    def run(self, context: Context) -> None:
        asset_object = context.active_object
        space = areas.find_viewport_space(context)
        if camera_object := areas.get_view_camera(space):
            camera_list.add_entry(asset_object, camera_object)
            return
        context.view_layer.update()
        camera_object = cameras.create_viewport_camera_object(space, f"{asset_object.name} view")
        camera_list.add_generated_camera(context, asset_object, camera_object)


class SPLATWARD_OT_use_selected_cameras(AssetOperator):
    """Add the selected cameras to the active asset's cameras. Select the cameras first, and the asset last"""

    bl_idname = "splatward.use_selected_cameras"
    bl_label = "Use Selected Cameras"

    def run(self, context: Context) -> None:
        camera_objects = list(filter(camera_list.is_camera, context.selected_objects))
        if not camera_objects:
            raise core.SplatwardError("No camera is selected: select the cameras, then Shift-click the asset.")
        for camera_object in camera_objects:
            camera_list.add_entry(context.active_object, camera_object)


class SPLATWARD_OT_look_through(AssetOperator):
    """Look through the camera that is highlighted in the list, without changing the scene's camera"""

    bl_idname = "splatward.look_through"
    bl_label = "Look Through"
    bl_options = NO_UNDO

    def run(self, context: Context) -> None:
        asset_object = context.active_object
        space = areas.find_viewport_space(context)
        camera_object = asset_object.splatward.cameras[_get_highlighted_index(asset_object)].camera
        if camera_object not in camera_list.list_camera_objects(context, asset_object):
            raise core.SplatwardError("The highlighted camera has been deleted: remove it from the list.")
        space.use_local_camera = True
        space.camera = camera_object
        space.region_3d.view_perspective = "CAMERA"


class SPLATWARD_OT_remove_camera(AssetOperator):
    """Remove the highlighted camera from the asset's list. A camera that Splatward created is also deleted"""

    bl_idname = "splatward.remove_camera"
    bl_label = "Remove Camera"

    def run(self, context: Context) -> None:
        camera_list.remove_entry(context.active_object, _get_highlighted_index(context.active_object))


CLASSES = (
    SPLATWARD_OT_place_rig,
    SPLATWARD_OT_show_uncovered,
    SPLATWARD_OT_hide_uncovered,
    SPLATWARD_OT_import_cameras,
    SPLATWARD_OT_add_view,
    SPLATWARD_OT_use_selected_cameras,
    SPLATWARD_OT_look_through,
    SPLATWARD_OT_remove_camera,
)
