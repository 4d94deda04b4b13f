"""Reads an asset back as splats, with every transform that the user has applied to it."""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Self

import bpy
import numpy as np
from bpy.types import Context, Mesh, Object

from .. import core
from . import asset, mesh_storage, render_modifier
from .mesh_storage import APPEARANCE_COLUMNS

logger = logging.getLogger(__name__)

GEOMETRY_COLUMNS = (*APPEARANCE_COLUMNS, *core.SCALE_COLUMNS, *core.ROTATION_COLUMNS)
PLACEMENT_COLUMNS = (*core.POSITION_COLUMNS, *core.SH_DC_COLUMNS, "opacity")
MAX_IMMEDIATE_GAUSSIANS = 100_000  # a larger asset is read over several timer steps

_SUBSAMPLE_COUNT = 50_000
_BLOCK_ROW_COUNT = 16_384
_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class Snapshot:
    """A copy of an asset's arrays. It refers to no Blender data, so another thread may use it."""

    columns: core.Columns
    vertex_positions: np.ndarray  # [N, 3] in object space
    selection_mask: np.ndarray  # [N]
    object_to_output: np.ndarray  # [4, 4]
    origin: core.Origin  # what the centers are relative to, in the file's coordinates

    @classmethod
    def read(cls, get_mesh: Callable[[], Mesh], column_names: Collection[str] | None = None) -> core.Coroutine[Self]:
        """Read a snapshot in object space, one column at each step."""
        columns = yield from mesh_storage.read_columns(get_mesh, column_names)
        mesh = get_mesh()
        return cls(
            columns=columns,
            vertex_positions=mesh_storage.read_positions(mesh),
            selection_mask=mesh_storage.read_selection(mesh),
            object_to_output=np.eye(4),
            origin=mesh_storage.read_origin(mesh),
        )

    @classmethod
    def from_asset(cls, asset_object: Object, column_names: Collection[str] | None = None) -> Self:
        """Read a snapshot in object space, and block until it is complete."""
        with asset.open_readable_mesh(asset_object) as mesh:
            return core.run_blocking(cls.read(lambda: mesh, column_names))

    def to_splats(self) -> core.Splats:
        """Return the splats, with every transform since their import applied."""
        splats, is_single_transform = core.apply_vertex_transforms(
            self.columns.to_splats(), self.vertex_positions, self.object_to_output
        )
        return splats if is_single_transform else core.mark_changed(splats)

    def iterate_blocks(self) -> Iterator[tuple[slice, core.Splats]]:
        """Yield the rows of `to_splats` in blocks, each with its row slice, so that no whole copy is allocated."""
        stored_positions = self.columns.to_splats(core.POSITION_COLUMNS).positions
        transforms = core.estimate_piecewise_affine(stored_positions, self.vertex_positions)
        del stored_positions
        row_count = len(self.vertex_positions)
        # Without SH columns, all rows together determine whether red, green and blue range up to 1 or to 255.
        block_row_count = _BLOCK_ROW_COUNT if self.columns.schema.has_columns(core.SH_DC_COLUMNS) else row_count
        for start in range(0, row_count, block_row_count):
            row_slice = slice(start, start + block_row_count)
            block, _ = core.apply_vertex_transforms(
                self.columns.to_splats(rows=row_slice),
                self.vertex_positions[row_slice],
                self.object_to_output,
                transforms.take(row_slice),
            )
            yield row_slice, block

    def to_file_splats(self) -> core.Splats:
        """Return `to_splats` with the origin added back, as a file holds them."""
        splats = self.to_splats()
        if self.origin == core.ZERO_ORIGIN:
            return splats
        return splats.with_file_positions(splats.file_positions + self.origin)

    def compute_protection_state(self) -> core.ProtectionState:
        """Return the state that an export would have. This needs only APPEARANCE_COLUMNS."""
        if core.get_protection_state(self.columns.schema) == "unprotected":
            return "unprotected"
        stored_splats = self.columns.to_splats(APPEARANCE_COLUMNS)
        pieces, outlier_mask = core.estimate_piecewise_affine(stored_splats.positions, self.vertex_positions)
        if len(pieces) != 1 or outlier_mask.any():
            return "changed"
        return core.get_protection_state(stored_splats)


def _check_exportable(asset_object: Object) -> None:
    """Raise if anything but transforms and vertex moves affects the asset's shape."""
    name = asset_object.name
    for modifier in asset_object.modifiers:
        if modifier.show_viewport and not render_modifier.is_render_modifier(modifier):
            raise core.SplatwardError(
                f"{name} has the modifier {modifier.name}, which Gaussians can't follow: apply or remove it."
            )
    if asset_object.data.shape_keys:
        raise core.SplatwardError(f"{name} has shape keys, which Gaussians can't follow: apply or remove them.")
    if asset_object.data.is_editmode:
        asset_object.update_from_editmode()
    if len(asset_object.data.edges):
        raise core.SplatwardError(f"{name} has edges, which splats don't: separate the mesh that was joined to it.")


def compute_object_to_file(context: Context, asset_object: Object) -> np.ndarray:
    """Return the asset's current 4×4 transform in the axes of its file, or raise if it can't be exported."""
    context.view_layer.update()
    _check_exportable(asset_object)
    return _get_object_to_file(asset_object)


def take_snapshot(context: Context, asset_object: Object, column_names: Collection[str] | None = None) -> Snapshot:
    """Read the asset at its position in the scene, in the axes of its file."""
    object_to_file = compute_object_to_file(context, asset_object)
    return replace(Snapshot.from_asset(asset_object, column_names), object_to_output=object_to_file)


def read_subsample(context: Context, asset_object: Object) -> core.Splats:
    """Return enough of the asset's Gaussians to place cameras by, in the axes of its file."""
    snapshot = take_snapshot(context, asset_object, GEOMETRY_COLUMNS)
    stride = max(len(snapshot.vertex_positions) // _SUBSAMPLE_COUNT, 1)
    rows = slice(None, None, stride)
    stored_splats = snapshot.columns.to_splats(GEOMETRY_COLUMNS, rows)
    return core.apply_vertex_transforms(stored_splats, snapshot.vertex_positions[rows], snapshot.object_to_output)[0]


class DeferredSnapshot:
    """`take_snapshot` for a background task: it gives the asset as it was when the operator ran.

    Enter it before the operator returns. For a large asset, that copies the mesh, which shares the asset's memory until
    either changes. `read` reads the copy, and leaving the context deletes it.
    """

    def __init__(self, context: Context, asset_object: Object) -> None:
        self._name = asset_object.name
        self._mesh = asset_object.data
        self._object_to_file = compute_object_to_file(context, asset_object)
        self._snapshot: Snapshot | None = None
        self._copy_uid = -1
        if len(self._mesh.vertices) <= MAX_IMMEDIATE_GAUSSIANS:
            self._snapshot = Snapshot.from_asset(asset_object)

    def __enter__(self) -> Self:
        if self._snapshot is None:
            logger.debug("Copying the mesh of %s, to read it in the background.", self._name)
            self._copy_uid = self._mesh.copy().session_uid
        return self

    def __exit__(self, *_: object) -> None:
        if mesh_copy := mesh_storage.find_mesh_by_uid(self._copy_uid):
            bpy.data.meshes.remove(mesh_copy)

    def _get_copy(self) -> Mesh:
        mesh_copy = mesh_storage.find_mesh_by_uid(self._copy_uid)
        if mesh_copy is None:
            raise core.SplatwardError(f"Undo or opening a file interrupted the reading of {self._name}: try again.")
        return mesh_copy

    def read(self, column_names: Collection[str] | None = None) -> core.Coroutine[Snapshot]:
        """Return the snapshot, with at least `column_names`, in the axes of the asset's file."""
        snapshot = self._snapshot or (yield from Snapshot.read(self._get_copy, column_names))
        return replace(snapshot, object_to_output=self._object_to_file)


@dataclass(frozen=True)
class Placement:
    """Everything that a render of an asset depends on, apart from the camera."""

    matrix: np.ndarray  # [4, 4] from the stored centers to their current positions, in the file's axes
    digest: str  # of the rest

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        """Split `snapshot`, in its output space, into one affine transform and a digest. It needs PLACEMENT_COLUMNS."""
        stored_splats = snapshot.columns.to_splats(PLACEMENT_COLUMNS)
        pieces, outlier_mask = core.estimate_piecewise_affine(stored_splats.positions, snapshot.vertex_positions)
        digest = hashlib.sha256(stored_splats.rows.view(np.uint8).data)
        if len(pieces) != 1 or outlier_mask.any():
            digest.update(snapshot.vertex_positions.data)
        stored_to_object = pieces[0][0] if pieces else np.eye(4)
        return cls(snapshot.object_to_output @ stored_to_object, digest.hexdigest()[:_DIGEST_LENGTH])

    @classmethod
    def read(cls, context: Context, asset_object: Object) -> core.Coroutine[Self]:
        """Compute the asset's current placement in the background."""
        with DeferredSnapshot(context, asset_object) as deferred_snapshot:
            snapshot = yield from deferred_snapshot.read(PLACEMENT_COLUMNS)
        return (yield from core.run_in_thread(lambda: cls.from_snapshot(snapshot)))


def _get_object_to_file(asset_object: Object) -> np.ndarray:
    return asset.get_file_to_world(asset_object).T @ np.array(asset_object.matrix_world)


def estimate_placement_matrix(context: Context, asset_object: Object) -> tuple[np.ndarray, np.ndarray]:
    """Return `Placement.matrix` from a subsample, which is quick, and that subsample's centers [M, 3] in its space."""
    context.view_layer.update()
    snapshot = Snapshot.from_asset(asset_object, core.POSITION_COLUMNS)
    rows = slice(None, None, max(len(snapshot.vertex_positions) // _SUBSAMPLE_COUNT, 1))
    vertex_positions = snapshot.vertex_positions[rows]
    stored_to_object = core.estimate_global_transform(snapshot.columns.to_splats(rows=rows).positions, vertex_positions)
    object_to_file = _get_object_to_file(asset_object)
    matrix = object_to_file if stored_to_object is None else object_to_file @ stored_to_object
    return matrix, asset.transform_points(vertex_positions, object_to_file)
