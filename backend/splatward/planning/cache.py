"""Stored camera plans, named by a digest of the asset's geometry. A cache that can't be used is ignored."""

import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path

from splatward_core import Camera, Splats, SplatwardError, __version__, get_home_directory
from splatward_core.files import write_private_json
from splatward_core.formats.cameras.cameras_json import parse_camera, serialize_camera
from splatward_core.formats.cameras.ply_camera import read_embedded_camera
from splatward_core.scene.camera_rig import CameraRig, create_automatic_rig
from splatward_core.scene.splats import (
    MIP_FILTER_COLUMN,
    OPACITY_COLUMN,
    ROTATION_COLUMNS,
    SCALE_COLUMNS,
)
from splatward_core.settings.registry import PLAN_FILE_SUFFIX

from .planner import CameraPlan, create_plan

logger = logging.getLogger(__name__)

RECORD_VERSION = 2  # Raise it when the record or the planner's result changes.
MAX_PLAN_COUNT = 200
_DIRECTORY_NAME = "plans"
_PRIVATE_DIRECTORY_MODE = 0o700
_SHAPE_COLUMNS = (*ROTATION_COLUMNS, *SCALE_COLUMNS, OPACITY_COLUMN, MIP_FILTER_COLUMN)


def _compute_digest(splats: Splats) -> str:
    """Return a SHA-256 of all that a plan depends on, which excludes the colors."""
    source = read_embedded_camera(splats)
    description = [RECORD_VERSION, __version__, splats.up.tolist(), source and serialize_camera(source)]
    hasher = hashlib.sha256(json.dumps(description).encode())
    hasher.update(splats.valid_mask.tobytes())
    names = [name for name in _SHAPE_COLUMNS if name in splats.column_names]
    for _, block in splats.iterate_blocks():
        hasher.update(block.positions.tobytes())
        hasher.update(block.get_columns(names).tobytes())
    return hasher.hexdigest()


def _read_plan(path: Path) -> CameraPlan:
    record = json.loads(path.read_bytes())

    def parse_cameras(key: str) -> list[Camera]:
        return [parse_camera(entry) for entry in record[key]]

    rig = CameraRig(
        parse_cameras("training"),
        parse_cameras("held_out"),
        record["kind"],
        float(record["coverage"]),
        record["required_view_count"],
    )
    return CameraPlan(rig, parse_cameras("reference"))


def _write_plan(plan: CameraPlan, path: Path) -> None:
    rig = plan.rig
    camera_lists = {"training": rig.training, "held_out": rig.held_out, "reference": plan.reference}
    record = {
        "version": RECORD_VERSION,
        "kind": rig.kind,
        "coverage": rig.coverage,
        "required_view_count": rig.required_view_count,
        **{key: [serialize_camera(camera) for camera in cameras] for key, cameras in camera_lists.items()},
    }
    for directory in (path.parent.parent, path.parent):  # The first is usually the home, which is private too.
        directory.mkdir(_PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
    write_private_json(path, record)


def _delete_oldest_plans(directory: Path) -> None:
    paths = sorted(directory.glob(f"*{PLAN_FILE_SUFFIX}"), key=lambda path: path.stat().st_mtime)
    for path in paths[:-MAX_PLAN_COUNT]:
        path.unlink(missing_ok=True)


def _get_plan_path(splats: Splats, directory: Path | None) -> Path:
    return (directory or get_home_directory() / _DIRECTORY_NAME) / f"{_compute_digest(splats)}{PLAN_FILE_SUFFIX}"


def _find_plan(path: Path) -> CameraPlan | None:
    try:
        return _read_plan(path)
    except (OSError, ValueError, LookupError, TypeError, SplatwardError) as error:
        logger.debug("No stored plan can be used: %r", error)
        return None


def _store_plan(plan: CameraPlan, path: Path) -> None:
    try:
        _write_plan(plan, path)
        _delete_oldest_plans(path.parent)
    except (OSError, SplatwardError) as error:
        logger.info("The plan is not stored: %s", error)


def load_plan(
    splats: Splats, directory: Path | None = None, check_cancelled: Callable[[], None] = lambda: None
) -> CameraPlan:
    """Return the plan that `directory`, by default in SPLATWARD_HOME, has for `splats`, or create and store it."""
    path = _get_plan_path(splats, directory)
    plan = _find_plan(path)
    if plan is None:
        plan = create_plan(splats, check_cancelled)
        _store_plan(plan, path)
    return plan


def has_plan(splats: Splats, directory: Path | None = None) -> bool:
    """Return whether `load_plan` would find a stored plan."""
    return _find_plan(_get_plan_path(splats, directory)) is not None


def inherit_plan(original: Splats, edited: Splats, directory: Path | None = None) -> None:
    """Store the plan of `original`, if there is one, for `edited`, which has the same surfaces in other Gaussians.

    A new plan would differ in some cameras, and so renumber the views that the user has painted on.
    """
    plan = _find_plan(_get_plan_path(original, directory))
    if plan is not None:
        _store_plan(plan, _get_plan_path(edited, directory))


def load_automatic_rig(
    splats: Splats, kind: str, directory: Path | None = None, check_cancelled: Callable[[], None] = lambda: None
) -> CameraRig:
    """Return the rig for the `rig` setting `kind`. Only "auto" needs a plan, and only its rig has a coverage."""
    if kind == "auto":
        return load_plan(splats, directory, check_cancelled).rig
    return create_automatic_rig(splats, kind)
