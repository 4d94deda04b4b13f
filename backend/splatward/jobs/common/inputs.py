"""The inputs that every job shares: an asset and its cameras."""

import logging
from pathlib import Path

import numpy as np

from splatward_core import Camera, Notice, NoticeCode, Splats, read_cameras, read_splats
from splatward_core.scene.camera_rig import (
    MIN_COVERAGE,
    CameraRig,
    are_same_cameras,
    create_automatic_rig,
    create_rig_from_cameras,
    get_camera_notices,
)

from ...engine.progress import ProgressReporter
from ...planning.cache import load_automatic_rig, load_plan
from ...planning.coverage import format_coverage
from ...planning.planner import CameraPlan, measure_rig
from .context import JobContext

logger = logging.getLogger(__name__)

_PLANNING_STAGE = "Planning the cameras"
_RIG_NOTICES = {
    "object": "Cameras were placed around the asset. If it is a room, set `rig` to room.",
    "room": "The scene looks like a room, so cameras were placed inside it. If it is not, set `rig` to object.",
    "planned": "An orbit would not cover the scene, so {count} cameras were planned by what they show.",
}
_COVERAGE_REMEDY = "unless that is intended, add cameras, or give none and leave `rig` at auto"
_AUTOMATIC_COVERAGE_REMEDY = "give the capture's own cameras, or protect the scene in parts"


def load_scene(path: Path, progress: ProgressReporter) -> Splats:
    """Read an asset. At map coordinates it gets a local origin, which the job's cameras and tensors are relative to."""
    progress.start_stage("Reading the scene")
    splats = read_splats(path).with_local_origin()
    logger.info("Read %d Gaussians of SH degree %d from %s.", len(splats), splats.sh_degree, path.name)
    for notice in splats.list_notices():
        progress.add_notice(notice)
    return splats


def load_camera_plan(splats: Splats, context: JobContext) -> CameraPlan:
    """Return the asset's cached plan, or plan its cameras."""
    context.progress.start_stage(_PLANNING_STAGE)
    return load_plan(splats, context.plan_directory, context.progress.check_cancelled)


def _announce_rig(rig: CameraRig, progress: ProgressReporter) -> None:
    progress.add_notice(Notice(_RIG_NOTICES[rig.kind].format(count=len(rig.training)), NoticeCode.CAMERA_RIG))


def _read_local_cameras(splats: Splats, context: JobContext) -> list[Camera]:
    """Read the "cameras" input, relative to the origin of `splats`."""
    scene_path = context.inputs.get("original", context.inputs["scene"])
    cameras = read_cameras(context.inputs["cameras"], scene_path)
    cameras = [camera.with_translation(-np.array(splats.origin)) for camera in cameras]
    for notice in get_camera_notices(splats, cameras):
        context.progress.add_notice(notice)
    return cameras


def load_cameras(splats: Splats, rig_kind: str, context: JobContext) -> list[Camera]:
    """Return the user's cameras, or automatic ones. Their indices are the view numbers of `render` and `gt_view`."""
    if "cameras" in context.inputs:
        return _read_local_cameras(splats, context)
    context.progress.start_stage(_PLANNING_STAGE)
    rig = load_automatic_rig(splats, rig_kind, context.plan_directory, context.progress.check_cancelled)
    if rig_kind == "auto":
        _announce_rig(rig, context.progress)
    return rig.training


def _load_given_rig(splats: Splats, plan: CameraPlan, context: JobContext) -> CameraRig:
    cameras = _read_local_cameras(splats, context)
    rig = create_rig_from_cameras(splats, cameras)
    unused_count = len(set(cameras) - {*rig.training, *rig.held_out})
    if unused_count:
        context.progress.add_notice(
            f"{unused_count} of the {len(cameras)} cameras do not see the asset, and are left out."
        )
    # A planned camera may be the only one to show its surface, so none is held out when the user passes them back.
    if plan.rig.kind == "planned" and are_same_cameras(cameras, plan.rig.training):
        return plan.rig
    return measure_rig(splats, rig, plan)


def load_rig(splats: Splats, rig_kind: str, context: JobContext, plan: CameraPlan | None = None) -> CameraRig:
    """Return training and held-out cameras, with their coverage: the user's that see the asset, or automatic ones.

    A caller that already has the result of `load_camera_plan` passes it as `plan`.
    """
    plan = plan or load_camera_plan(splats, context)
    if "cameras" in context.inputs:
        rig = _load_given_rig(splats, plan, context)
    elif rig_kind == "auto":
        rig = plan.rig
        _announce_rig(rig, context.progress)
    else:
        rig = measure_rig(splats, create_automatic_rig(splats, rig_kind), plan)
    if rig.coverage is not None and rig.coverage < MIN_COVERAGE:
        is_automatic = rig_kind == "auto" and "cameras" not in context.inputs
        remedy = _AUTOMATIC_COVERAGE_REMEDY if is_automatic else _COVERAGE_REMEDY
        text = (
            f"The cameras cover only {format_coverage(rig.coverage)} of the asset, and a protection leaves the rest"
            f" unprotected: {remedy}."
        )
        context.progress.add_notice(Notice(text, NoticeCode.LOW_COVERAGE))
    return rig
