"""The coverage that the cameras job measured. It is not saved, and applies only until the asset or a camera changes."""

import hashlib
from dataclasses import dataclass

import bpy
import numpy as np
from bpy.types import Context, Object

from . import camera_list, snapshot_cache
from .snapshot import GEOMETRY_COLUMNS, Snapshot

_LENS_PROPERTY_NAMES = (
    "type",
    "lens",
    "ortho_scale",
    "sensor_fit",
    "sensor_width",
    "sensor_height",
    "shift_x",
    "shift_y",
    "clip_start",
)


@dataclass(frozen=True, eq=False)
class Coverage:
    """What the cameras of one asset reach."""

    summary_lines: list[str]
    warnings: list[str]
    uncovered_mask: np.ndarray  # [N], for each vertex
    mesh_digest: bytes  # from `compute_mesh_digest`
    view_key: object  # from `compute_view_key`

    @property
    def uncovered_count(self) -> int:
        return int(np.count_nonzero(self.uncovered_mask))


_coverages: dict[int, Coverage] = {}  # by the object's session_uid
_tinted_coverage: Coverage | None = None


def compute_mesh_digest(snapshot: Snapshot) -> bytes:
    """Return a digest of the asset's Gaussians. The selection does not affect it."""
    digest = hashlib.sha256(snapshot.columns.to_splats(GEOMETRY_COLUMNS).rows.view(np.uint8).data)
    digest.update(snapshot.vertex_positions.data)
    return digest.digest()


def compute_view_key(context: Context, asset_object: Object) -> object:
    """Return a value that changes with the asset's transform and with its cameras. This runs at every redraw."""
    camera_keys = [
        (obj.matrix_world.copy(), [getattr(obj.data, name) for name in _LENS_PROPERTY_NAMES])
        for obj in camera_list.list_camera_objects(context, asset_object)
    ]
    asset_to_world = asset_object.matrix_world.copy()
    if not camera_keys:
        return asset_to_world, context.scene.splatward.protect.rig
    render = context.scene.render
    image_format = (render.resolution_x, render.resolution_y, render.pixel_aspect_x, render.pixel_aspect_y)
    return asset_to_world, camera_keys, image_format


def store_coverage(asset_object: Object, coverage: Coverage) -> None:
    """Replace the asset's coverage."""
    _coverages[asset_object.session_uid] = coverage


def request_coverage(context: Context, asset_object: Object) -> Coverage | None:
    """Return the asset's coverage, or None if it was not measured, no longer applies, or is still being validated."""
    coverage = _coverages.get(asset_object.session_uid)
    if coverage is None or coverage.view_key != compute_view_key(context, asset_object):
        return None
    mesh_digest = snapshot_cache.request_value(asset_object, compute_mesh_digest, GEOMETRY_COLUMNS)
    return coverage if mesh_digest == coverage.mesh_digest else None


def set_tinted_coverage(coverage: Coverage | None) -> None:
    """Tint the uncovered Gaussians of `coverage` in the viewport, or none. One asset is tinted at a time."""
    global _tinted_coverage
    _tinted_coverage = coverage


def request_tinted_coverage(context: Context, asset_object: Object) -> Coverage | None:
    """Return the result of `request_coverage` if the viewport tints it, or else None."""
    if _coverages.get(asset_object.session_uid) is not _tinted_coverage:
        return None
    return request_coverage(context, asset_object)


@bpy.app.handlers.persistent
def _clear_coverages(*_: object) -> None:
    _coverages.clear()
    set_tinted_coverage(None)


def register() -> None:
    bpy.app.handlers.load_post.append(_clear_coverages)


def unregister() -> None:
    bpy.app.handlers.load_post.remove(_clear_coverages)
    _clear_coverages()
