"""Assets, which are the objects that store splats: adding them, their coordinate spaces and their identities."""

import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import bpy
import numpy as np
from bpy.types import Collection, Context, Mesh, Object
from mathutils import Matrix

from .. import core
from . import mesh_storage, render_modifier
from .mesh_storage import is_asset

logger = logging.getLogger(__name__)

_IDENTITY_BYTES = 8


def compute_file_to_world(splats: core.Splats) -> np.ndarray:
    """Return the 4×4 rotation from the axes of the file of `splats` to Blender's, in which z is up."""
    file_to_world = np.eye(4)
    file_to_world[:3, :3] = core.compute_z_up_rotation(splats.up)
    return file_to_world


def get_file_to_world(asset_object: Object) -> np.ndarray:
    """Return `compute_file_to_world` for the file that `asset_object` came from."""
    return compute_file_to_world(mesh_storage.read_schema(asset_object.data))


def transform_points(points: np.ndarray, matrix: np.ndarray | Matrix) -> np.ndarray:
    """Apply an affine 4×4 `matrix` to `points` [N, 3], in their dtype."""
    affine = np.array(matrix, points.dtype)
    return points @ affine[:3, :3].T + affine[:3, 3]


def _create_identity() -> str:
    return secrets.token_hex(_IDENTITY_BYTES)


def exit_edit_mode(obj: Object) -> None:
    """Switch to Object Mode if `obj` is in Edit Mode."""
    if obj.mode == "EDIT":
        bpy.ops.object.mode_set(mode="OBJECT")


def select_only(context: Context, obj: Object) -> None:
    """Make `obj` the active object, and the only selected one."""
    for other in list(context.view_layer.objects.selected):
        other.select_set(False)
    obj.select_set(True)
    context.view_layer.objects.active = obj


def add_asset(context: Context, mesh: Mesh, name: str, collections: Sequence[Collection] = ()) -> Object:
    """Add an upright, selected and active object for `mesh` to `collections`, or to the active collection."""
    if context.mode != "OBJECT":
        bpy.ops.object.mode_set(mode="OBJECT")
    asset_object = bpy.data.objects.new(name, mesh)
    asset_object.matrix_world = Matrix(get_file_to_world(asset_object).tolist())
    # The draw handler draws the asset. Blender's outline of each point would cover its colors.
    asset_object.display_type = "BOUNDS"
    asset_object.splatward.identity = _create_identity()
    render_modifier.add_modifier(asset_object)

    if not collections:
        collections = [context.collection if context.collection.is_editable else context.scene.collection]
    for collection in collections:
        collection.objects.link(asset_object)
    context.view_layer.update()
    if asset_object.name in context.view_layer.objects:
        select_only(context, asset_object)
    logger.info("Added the asset %s, with %d Gaussians.", asset_object.name, len(mesh.vertices))
    return asset_object


@contextmanager
def open_readable_mesh(asset_object: Object) -> Iterator[Mesh]:
    """Yield the object's mesh. In Edit Mode, where its attributes can't be read, yield a temporary copy."""
    if not asset_object.data.is_editmode:
        yield asset_object.data
        return
    asset_object.update_from_editmode()
    mesh_copy = asset_object.data.copy()
    try:
        yield mesh_copy
    finally:
        bpy.data.meshes.remove(mesh_copy)


def read_world_positions(context: Context, asset_object: Object) -> np.ndarray:
    """Return the centers [N, 3] of the Gaussians in world space."""
    context.view_layer.update()
    with open_readable_mesh(asset_object) as mesh:
        positions = mesh_storage.read_positions(mesh)
    if not len(positions):
        raise core.SplatwardError(f"{asset_object.name} has no points left.")
    return transform_points(positions, asset_object.matrix_world)


def find_object_by_uid(session_uid: int | None) -> Object | None:
    """Return the object with `session_uid` if it is in a scene. During a job it may be renamed, deleted or undone."""
    return next((obj for obj in bpy.data.objects if obj.session_uid == session_uid and obj.users_scene), None)


def ensure_unique_identity(asset_object: Object) -> str:
    """Return the asset's identity. Duplicates inherit one, so all of them but the oldest get a new one first."""
    identity = asset_object.splatward.identity
    holders = [obj for obj in bpy.data.objects if obj.splatward.identity == identity]
    if asset_object.is_editable and (len(holders) > 1 or not identity):
        oldest = min(holders, key=lambda obj: obj.session_uid)
        for obj in holders:
            keeps_identity = identity and obj == oldest
            if obj.is_editable and is_asset(obj) and not keeps_identity:
                obj.splatward.identity = _create_identity()
    return asset_object.splatward.identity


def has_protection_marker(asset_object: Object) -> bool:
    """Return whether the asset has been protected, even if it has changed since. This reads none of its points."""
    return core.get_protection_state(mesh_storage.read_schema(asset_object.data)) != "unprotected"


def find_original(context: Context, asset_object: Object) -> Object | None:
    """Return the asset in the scene that a job made `asset_object` from."""
    identity = asset_object.splatward.made_from
    if not identity:
        return None
    return next((obj for obj in context.scene.objects if is_asset(obj) and obj.splatward.identity == identity), None)


def find_results(context: Context, asset_object: Object) -> list[Object]:
    """Return the objects in the scene that jobs made from `asset_object`."""
    identity = asset_object.splatward.identity
    return [obj for obj in context.scene.objects if identity and obj.splatward.made_from == identity]


def find_comparison_original(context: Context, asset_object: Object) -> Object | None:
    """Return what Check Protection compares with: the panel's choice, another selected asset, or the original."""
    candidates = [
        context.scene.splatward.check.original,
        *context.view_layer.objects.selected,
        find_original(context, asset_object),
    ]
    return next((obj for obj in candidates if is_asset(obj) and obj != asset_object), None)
