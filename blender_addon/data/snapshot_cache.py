"""Values that are computed from an asset's mesh on another thread, and cached until the mesh changes."""

import logging
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import bpy
from bpy.types import Context, Depsgraph, Mesh, Object, Scene

from .. import core
from ..runtime import scheduler
from ..runtime.redraw import redraw_viewports
from . import mesh_storage
from .mesh_storage import APPEARANCE_COLUMNS
from .snapshot import PLACEMENT_COLUMNS, Placement, Snapshot, take_snapshot

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

_MINIMAL_COLUMNS = ("x",)  # for a value that needs no column

# By the mesh's session_uid, then by the function. An entry is None while it is being computed.
_cache: dict[int, dict[Callable[[Snapshot], Any], Any]] = {}


def _compute_entry(
    mesh_uid: int, vertex_count: int, compute: Callable[[Snapshot], Any], column_names: Collection[str] | None
) -> core.Coroutine[None]:
    entries = _cache.get(mesh_uid, {})

    def get_unchanged_mesh() -> Mesh:
        mesh = mesh_storage.find_mesh_by_uid(mesh_uid)
        is_invalidated = _cache.get(mesh_uid) is not entries
        if is_invalidated or mesh is None or mesh.is_editmode or len(mesh.vertices) != vertex_count:
            raise core.Cancelled
        return mesh

    try:
        snapshot = yield from Snapshot.read(get_unchanged_mesh, column_names)
        entries[compute] = yield from core.run_in_thread(lambda: compute(snapshot))
    except core.Cancelled:
        entries.pop(compute, None)  # the next redraw requests it again
    except core.SplatwardError as error:
        logger.debug("%s failed for mesh %d.", compute.__qualname__, mesh_uid, exc_info=True)
        entries[compute] = error
    redraw_viewports()


def request_value(
    asset_object: Object, compute: Callable[[Snapshot], Value], column_names: Collection[str] | None = None
) -> Value | core.SplatwardError | None:
    """Return `compute` of the asset's snapshot, or its error. Return None until it is ready, and in Edit Mode."""
    mesh = asset_object.data
    entries = _cache.setdefault(mesh.session_uid, {})
    if compute not in entries and not mesh.is_editmode:
        entries[compute] = None
        scheduler.run_or_schedule_coroutine(_compute_entry(mesh.session_uid, len(mesh.vertices), compute, column_names))
    return entries.get(compute)


def get_cache_token(mesh: Mesh) -> object:
    """Return an object whose identity changes when `mesh` does, and after an undo."""
    return _cache.setdefault(mesh.session_uid, {})


def request_protection_state(asset_object: Object) -> core.ProtectionState | core.SplatwardError | None:
    """Return the asset's protection state, as `request_value` does."""
    return request_value(asset_object, Snapshot.compute_protection_state, APPEARANCE_COLUMNS)


def get_protection_state(context: Context, asset_object: Object) -> core.ProtectionState:
    """Return the asset's protection state. Unless the panel has already requested it, this blocks to compute it."""
    context.view_layer.update()
    cached_state = _cache.get(asset_object.data.session_uid, {}).get(Snapshot.compute_protection_state)
    if isinstance(cached_state, str) and not bpy.app.background:
        return cast(core.ProtectionState, cached_state)
    return take_snapshot(context, asset_object, APPEARANCE_COLUMNS).compute_protection_state()


def request_placement(asset_object: Object) -> Placement | None:
    """Return the asset's placement in object space, or None until it has been computed."""
    placement = request_value(asset_object, Placement.from_snapshot, PLACEMENT_COLUMNS)
    return placement if isinstance(placement, Placement) else None


def _read_grade(snapshot: Snapshot) -> str:
    return core.get_stored_grade(snapshot.columns.schema) or "unknown"


def request_grade(asset_object: Object) -> str | None:
    """Return the grade in the asset's marker, "unknown" if it holds none, or None until that has been read."""
    grade = request_value(asset_object, _read_grade, _MINIMAL_COLUMNS)
    return grade if isinstance(grade, str) else None


def get_grade(asset_object: Object) -> str:
    """Return what `request_grade` gives, and block to read it."""
    return _read_grade(Snapshot.from_asset(asset_object, _MINIMAL_COLUMNS))


def _count_selected(snapshot: Snapshot) -> int:
    return int(snapshot.selection_mask.sum())


def request_selected_count(asset_object: Object) -> int:
    """Return the number of selected points, or 0 until they have been counted."""
    if asset_object.mode == "EDIT":
        return asset_object.data.total_vert_sel
    count = request_value(asset_object, _count_selected, _MINIMAL_COLUMNS)
    return count if isinstance(count, int) else 0


@bpy.app.handlers.persistent
def _evict_changed_meshes(scene: Scene, depsgraph: Depsgraph) -> None:
    if not _cache:
        return
    for update in depsgraph.updates:
        updated_id = update.id.original
        mesh = updated_id.data if isinstance(updated_id, Object) else updated_id
        if update.is_updated_geometry and isinstance(mesh, Mesh):
            _cache.pop(mesh.session_uid, None)
    used_mesh_uids = {mesh.session_uid for mesh in bpy.data.meshes if mesh.users}
    for mesh_uid in _cache.keys() - used_mesh_uids:
        del _cache[mesh_uid]


@bpy.app.handlers.persistent
def _clear_cache(*_: object) -> None:
    _cache.clear()


_HANDLERS = (
    (bpy.app.handlers.depsgraph_update_post, _evict_changed_meshes),
    (bpy.app.handlers.load_post, _clear_cache),
    (bpy.app.handlers.undo_post, _clear_cache),
    (bpy.app.handlers.redo_post, _clear_cache),
)


def register() -> None:
    for handler_list, handler in _HANDLERS:
        handler_list.append(handler)


def unregister() -> None:
    for handler_list, handler in _HANDLERS:
        handler_list.remove(handler)
    _clear_cache()
