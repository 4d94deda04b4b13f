"""Changes an asset itself from a background task, during which the user may edit, delete or undo it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import bpy
import numpy as np
from bpy.types import Context, Mesh, Object

from .. import core
from . import asset, mesh_storage, native_splats, snapshot_cache
from .snapshot import Snapshot


class AssetUpdate:
    """Reads an asset and replaces its mesh, in short steps. Each step raises if anything else has changed the asset."""

    def __init__(self, context: Context, asset_object: Object) -> None:
        if asset_object.library or asset_object.data.library:
            raise core.SplatwardError(
                f"{asset_object.name} is linked from another file: change it there, or make it local."
            )
        asset.exit_edit_mode(asset_object)
        context.view_layer.update()
        self.name = asset_object.name
        self._object_uid = asset_object.session_uid
        self._cache_token = snapshot_cache.get_cache_token(asset_object.data)

    def _create_interruption_error(self) -> core.SplatwardError:
        return core.SplatwardError(f"{self.name} was changed, deleted or undone during the operation: try again.")

    def get_object(self) -> Object:
        """Return the asset, which is as it was when the update began."""
        asset_object = asset.find_object_by_uid(self._object_uid)
        if asset_object is None or asset_object.data.is_editmode:
            raise self._create_interruption_error()
        if snapshot_cache.get_cache_token(asset_object.data) is not self._cache_token:
            raise self._create_interruption_error()
        return asset_object

    def get_mesh(self) -> Mesh:
        return self.get_object().data

    def read_snapshot(self, column_names: Collection[str] | None = None) -> core.Coroutine[Snapshot]:
        """Return the asset in object space."""
        return Snapshot.read(self.get_mesh, column_names)

    def _get_new_mesh(self, mesh_uid: int) -> Mesh:
        self.get_object()  # An undo may have restored the new mesh with fewer attributes.
        mesh = mesh_storage.find_mesh_by_uid(mesh_uid)
        if mesh is None:
            raise self._create_interruption_error()
        return mesh

    @contextmanager
    def _remove_if_unused(self, mesh_uid: int) -> Iterator[None]:
        try:
            yield
        finally:
            mesh = mesh_storage.find_mesh_by_uid(mesh_uid)
            if mesh and not mesh.users:
                bpy.data.meshes.remove(mesh)

    def _replace_mesh(self, mesh_uid: int, source_rows: np.ndarray) -> core.Coroutine[Object]:
        """Complete a new mesh from the asset's `source_rows` [M], and give it to the asset, which is returned.

        Other objects that use the old mesh keep it.
        """
        with self._remove_if_unused(mesh_uid):
            yield from mesh_storage.copy_points(self.get_mesh, lambda: self._get_new_mesh(mesh_uid), source_rows)
            asset_object = self.get_object()
            old_mesh = asset_object.data
            asset_object.data = self._get_new_mesh(mesh_uid)
        if not old_mesh.users:
            mesh_name = old_mesh.name
            bpy.data.meshes.remove(old_mesh)
            asset_object.data.name = mesh_name
        if native_splats.find_copy(bpy.context, asset_object):
            return (yield from native_splats.create_copy(asset_object))
        return asset_object

    def keep_points(self, keep_mask: np.ndarray) -> core.Coroutine[Object]:
        """Delete the points outside `keep_mask` [N]. Deleting them in Edit Mode takes many times as long."""
        if not keep_mask.any():
            raise core.SplatwardError(f"That would delete all of {self.name}: delete the object instead.")
        rows = np.flatnonzero(keep_mask)
        mesh = bpy.data.meshes.new(self.get_mesh().name)
        mesh.vertices.add(len(rows))
        mesh_storage.write_positions(mesh, mesh_storage.read_positions(self.get_mesh()).take(rows, axis=0))
        return (yield from self._replace_mesh(mesh.session_uid, rows))

    def replace_splats(
        self, splats: core.Splats, source_rows: np.ndarray, vertex_positions: np.ndarray | None = None
    ) -> core.Coroutine[Object]:
        """Store `splats`, which come from the asset's `source_rows` [M]. By default the vertices are their centers."""
        mesh = yield from mesh_storage.create_mesh(splats.to_lazy_rows(), self.get_mesh().name, core.ZERO_ORIGIN)
        mesh_uid = mesh.session_uid
        with self._remove_if_unused(mesh_uid):
            mesh_storage.copy_origin(self.get_mesh(), mesh)
            if vertex_positions is not None:
                mesh_storage.write_positions(mesh, vertex_positions)
            return (yield from self._replace_mesh(mesh_uid, source_rows))
