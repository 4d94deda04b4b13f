"""The inputs and the result handlers that several jobs share."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import bpy
from bpy.types import Context, Object

from .. import core
from ..data import asset, camera_list, mesh_storage, versions
from ..data.snapshot import DeferredSnapshot
from ..runtime.addon_info import get_user_directory
from ..runtime.state import Report, runtime_state
from .job_runner import JobInput, ResultHandler

logger = logging.getLogger(__name__)

_HEADLINE_LINE_COUNT = 2
# A verdict accounts for its cameras, so the panel does not repeat these below it.
_CAMERA_NOTICE_CODES = (core.NoticeCode.CAMERA_RIG, core.NoticeCode.LOW_COVERAGE)


def collect_scene_inputs(
    context: Context, asset_object: Object, cameras: list[core.Camera] | None = None
) -> dict[str, JobInput]:
    """Return the inputs "scene" and "cameras". `cameras` defaults to the asset's list, and is omitted if empty."""
    asset.exit_edit_mode(asset_object)  # the result can be added only in Object Mode
    inputs: dict[str, JobInput] = {"scene": DeferredSnapshot(context, asset_object)}
    if cameras is None:
        cameras = camera_list.read_cameras(context, asset_object)
    if cameras:
        inputs["cameras"] = cameras
    return inputs


def read_file(blender_path: str) -> bytes:
    """Return the content of a file, whose path may be relative to the .blend file."""
    with core.open_for_reading(bpy.path.abspath(blender_path)) as stream:
        return stream.read()


def _add_result(context: Context, mesh: bpy.types.Mesh, name: str, original_uid: int | None) -> Object:
    """Add an asset for `mesh`. If its original is still in the scene, it gets that one's collections and cameras."""
    original = asset.find_object_by_uid(original_uid)
    if original is None or context.scene not in original.users_scene:
        return asset.add_asset(context, mesh, name)
    collections = [collection for collection in original.users_collection if collection.is_editable]
    result = asset.add_asset(context, mesh, name, collections)
    result.splatward.made_from = asset.ensure_unique_identity(original)
    for entry in original.splatward.cameras:
        result.splatward.cameras.add().camera = entry.camera
    return result


def list_result_notices(status: core.Status) -> list[str]:
    """Return the notices that still apply after the job has finished."""
    return [notice for notice in status.notices if core.get_notice_code(notice) != core.NoticeCode.TIME_ESTIMATE]


def _drop_camera_notices(notices: Sequence[str]) -> list[str]:
    return [notice for notice in notices if core.get_notice_code(notice) not in _CAMERA_NOTICE_CODES]


def create_asset_handler(
    name: str, original: Object | None = None, warnings: Sequence[str] = ()
) -> Callable[[Path, core.Status], core.Coroutine[Object]]:
    """Return a handler that adds and returns an object for a job's splats. By then, `original` may be deleted.

    The panel shows `warnings` and the job's notices below the job's headline.
    """
    original_uid = original.session_uid if original else None
    source_hash = original.splatward.source if original else ""
    origin = mesh_storage.read_origin(original.data) if original else None
    original_count = len(original.data.vertices) if original else 0

    def add_asset(output_directory: Path, status: core.Status) -> core.Coroutine[Object]:
        result_name = f"{name} {status.summary['label']}"
        blocks = yield from core.run_in_thread(lambda: core.read_blocks(output_directory / core.ASSET_FILE_NAME))
        mesh = yield from mesh_storage.create_mesh(blocks, result_name, origin)
        context = bpy.context
        result = _add_result(context, mesh, result_name, original_uid)
        result.splatward.source = source_hash
        context.scene.splatward.edit.only_selected = False  # the result has no selection

        notices = list_result_notices(status)
        has_fewer_gaussians = len(mesh.vertices) < original_count
        notices += versions.hide_superimposed_versions(context, result, only_if_drawn=not has_fewer_gaussians)
        result.splatward.report = "\n".join(status.summary["report"] + notices)
        result.splatward.headline = "\n".join(status.summary.get("headline", []))
        result.splatward.warnings = "\n".join([*warnings, *_drop_camera_notices(notices)])
        return result

    return add_asset


def open_report(report: Report) -> None:
    """Open the private form of `report` in the web browser."""
    path = report.directory.absolute() / core.PRIVATE_REPORT_FILE_NAME
    bpy.ops.wm.url_open(url=path.as_uri())


def get_report_directory(name: str, directory: str = "") -> Path:
    """Return `directory`, or by default a new path for a report on `name`, in the add-on's directory."""
    if directory:
        return Path(bpy.path.abspath(directory))
    directory_name = f"{time.strftime('%Y-%m-%d %H.%M.%S')} {bpy.path.clean_name(name)}"
    return get_user_directory("reports", create=True) / directory_name


def create_report_handler(asset_name: str, directory: str = "", *, open_in_browser: bool) -> ResultHandler:
    """Return a handler that saves a report in `directory`, or by default in a new one in the add-on's directory."""
    report_directory = get_report_directory(asset_name, directory)

    def save_report(output_directory: Path, status: core.Status) -> None:
        for output_name in status.files:
            file_name = Path(output_name).name
            core.write_bytes(report_directory / file_name, (output_directory / file_name).read_bytes())
        # A result that an older backend stored has no headline.
        headline = status.summary.get("headline", status.summary["report"][:_HEADLINE_LINE_COUNT])
        warnings = _drop_camera_notices(list_result_notices(status))
        runtime_state.report = Report(asset_name, report_directory, headline, warnings)
        if open_in_browser:
            try:
                open_report(runtime_state.report)
            except RuntimeError:  # the panel still shows the verdict
                logger.info("The report in %s could not be opened in a browser.", report_directory, exc_info=True)

    return save_report
