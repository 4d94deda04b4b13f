"""The versions of an asset are its original and the results of jobs. Of superimposed ones, only one is drawn."""

import functools
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from bpy.types import Context, Mesh, Object
from mathutils import Matrix, Vector

from . import mesh_storage, native_splats
from .asset import transform_points
from .camera_list import is_camera
from .mesh_storage import is_asset

logger = logging.getLogger(__name__)

_MAX_INSTANCE_DEPTH = 8
_PROBE_COUNT = 32
_MAX_SUBSAMPLE_COUNT = 30_000  # bounds the time that an overlap test adds to a redraw while an asset moves
_MAX_DENSE_SUBSAMPLE_COUNT = 250_000  # its spacing is below _OVERLAP_TOLERANCE, even if it fills a volume
_MAX_CACHED_SUBSAMPLES = 16
_MAX_CACHED_OVERLAP_TESTS = 64
# These are fractions of the asset's size. An edit by prompt moves Gaussians slightly.
_ALIGNMENT_TOLERANCE = 0.01
_OVERLAP_TOLERANCE = 0.02
_SUBSAMPLE_OVERLAP_TOLERANCE = 0.04  # exceeds the spacing of a subsample, even if it fills a volume
_FLOAT32_TOLERANCE = 1e-6  # relative to the coordinates, for an asset of a single point


@dataclass(frozen=True, eq=False)
class AssetInstance:
    """One appearance of an asset in the scene, directly or through a collection instance."""

    asset_object: Object
    object_to_world: np.ndarray  # [4, 4]

    @property
    def point_count(self) -> int:
        return len(self.asset_object.data.vertices)


def _iterate_instances(objects: Iterable[Object], to_world: Matrix, depth: int = 0) -> Iterator[AssetInstance]:
    for obj in objects:
        if is_asset(obj):
            yield AssetInstance(obj, np.array(to_world @ obj.matrix_world))
        elif obj.instance_type == "COLLECTION" and obj.instance_collection and depth < _MAX_INSTANCE_DEPTH:
            collection = obj.instance_collection
            collection_to_world = to_world @ obj.matrix_world @ Matrix.Translation(-collection.instance_offset)
            members = (member for member in collection.all_objects if not member.hide_viewport)
            yield from _iterate_instances(members, collection_to_world, depth + 1)


def _get_lineage_keys(asset_object: Object) -> set[str]:
    """Return the keys that link an asset to its versions. `source` still links them if a version between is deleted."""
    asset_properties = asset_object.splatward
    keys = {asset_properties.identity, asset_properties.made_from, asset_properties.ancestor, asset_properties.source}
    return keys - {""}


def _is_either_a_result(first: Object, second: Object) -> bool:
    """Return whether a job made either asset. Two imports or duplicates that no job made are separate assets."""
    return bool(first.splatward.made_from or second.splatward.made_from)


def _find_versions(context: Context, asset_object: Object) -> list[Object]:
    """Return the ancestors, descendants and siblings of `asset_object` in the scene, at any depth."""
    candidates = [obj for obj in context.scene.objects if obj != asset_object and is_asset(obj)]
    keys = _get_lineage_keys(asset_object)
    relatives: list[Object] = []
    while linked := [obj for obj in candidates if obj not in relatives and keys & _get_lineage_keys(obj)]:
        relatives += linked
        keys = keys.union(*map(_get_lineage_keys, linked))
    return [obj for obj in relatives if _is_either_a_result(obj, asset_object)]


def _compute_probe_indices(point_count: int) -> np.ndarray:
    return np.linspace(0, point_count - 1, _PROBE_COUNT).astype(int)


def _read_probes(mesh: Mesh, point_count: int) -> np.ndarray:
    """Return [_PROBE_COUNT, 3] of the first `point_count` vertices, without reading the others."""
    vertices = mesh.vertices
    return np.array([vertices[index].co[:] for index in _compute_probe_indices(point_count).tolist()], np.float64)


@functools.lru_cache(maxsize=_MAX_CACHED_SUBSAMPLES)
def _read_subsample(mesh_uid: int, probe_bytes: bytes) -> np.ndarray:
    """Return a strided subsample [M, 3] of a mesh's vertices. `probe_bytes` makes the cache miss if they change."""
    positions = mesh_storage.read_positions(mesh_storage.find_mesh_by_uid(mesh_uid))
    stride = math.ceil(len(positions) / _MAX_SUBSAMPLE_COUNT)
    return positions[::stride].copy()


def _read_world_subsample(asset_object: Object) -> np.ndarray:
    """Return a strided subsample [M, 3] of the vertices in world space."""
    positions = mesh_storage.read_positions(asset_object.data)
    stride = max(math.ceil(len(positions) / _MAX_DENSE_SUBSAMPLE_COUNT), 1)
    return transform_points(positions[::stride], asset_object.matrix_world)


def _compute_extent(probes: np.ndarray) -> float:
    low, high = np.quantile(probes, [0.1, 0.9], axis=0)
    return float(np.max(high - low))


def _is_mostly_covered(smaller: np.ndarray, larger: np.ndarray, relative_tolerance: float) -> bool:
    """Return whether most of the points `smaller` [M, 3] coincide with one of the points `larger` [N, 3]."""
    smaller = smaller[np.isfinite(smaller.sum(axis=1))]
    larger = larger[np.isfinite(larger.sum(axis=1))]
    if not len(smaller) or not len(larger):
        return False
    probes = smaller[_compute_probe_indices(len(smaller))]
    # A subsample of `larger` may be sparse in comparison with a small part of it.
    extent = max(_compute_extent(probes), _compute_extent(larger[_compute_probe_indices(len(larger))]))
    tolerance = relative_tolerance * extent + _FLOAT32_TOLERANCE * np.abs(probes).max()
    larger_x = np.ascontiguousarray(larger[:, 0])
    match_count = 0
    for probe in probes:
        slab = larger[np.abs(larger_x - probe[0]) <= tolerance]
        if (np.linalg.norm(slab - probe, axis=1) <= tolerance).any():
            match_count += 1
    return match_count > _PROBE_COUNT / 2


@functools.lru_cache(maxsize=_MAX_CACHED_OVERLAP_TESTS)
def _is_covered_by_mesh(point_bytes: bytes, mesh_uid: int, probe_bytes: bytes, matrix_bytes: bytes) -> bool:
    """Test world-space points against a mesh's subsample. The arrays are float64 bytes, so that they can be cached."""
    points = np.frombuffer(point_bytes).reshape(-1, 3)
    object_to_world = np.frombuffer(matrix_bytes).reshape(4, 4)
    subsample = transform_points(_read_subsample(mesh_uid, probe_bytes), object_to_world)
    return _is_mostly_covered(points, subsample, _SUBSAMPLE_OVERLAP_TOLERANCE)


def _are_superimposed_versions(first: AssetInstance, second: AssetInstance) -> bool:
    """Return whether two instances are versions of one asset in one position. This runs at every redraw.

    Bounding boxes can't tell, because a result's box has other axes than its original's.
    """
    share_lineage = _get_lineage_keys(first.asset_object) & _get_lineage_keys(second.asset_object)
    if not share_lineage or not _is_either_a_result(first.asset_object, second.asset_object):
        return False
    smaller, larger = sorted((first, second), key=lambda instance: instance.point_count)
    smaller_probes, larger_probes = (
        transform_points(_read_probes(instance.asset_object.data, smaller.point_count), instance.object_to_world)
        for instance in (smaller, larger)
    )
    median_distance = np.median(np.linalg.norm(smaller_probes - larger_probes, axis=1))
    if median_distance < _ALIGNMENT_TOLERANCE * max(first.asset_object.dimensions):
        return True
    if smaller.point_count == larger.point_count:
        return False
    # Deleting points shifts the indices of the others, so match them by position.
    mesh = larger.asset_object.data
    probe_bytes = _read_probes(mesh, larger.point_count).tobytes()
    matrix_bytes = larger.object_to_world.astype(np.float64).tobytes()
    return _is_covered_by_mesh(smaller_probes.tobytes(), mesh.session_uid, probe_bytes, matrix_bytes)


def _is_drawn_by_blender(context: Context, asset_object: Object) -> bool:
    return asset_object.data.is_editmode or native_splats.is_copy_shown(context, asset_object)


def list_front_instances(context: Context, visible_objects: Iterable[Object]) -> list[AssetInstance]:
    """Return the assets' instances, oldest first. Of superimposed versions, only the active or the newest is listed."""
    active_object = context.view_layer.objects.active
    remaining = [instance for instance in _iterate_instances(visible_objects, Matrix()) if instance.point_count]
    remaining.sort(key=lambda instance: (instance.asset_object == active_object, instance.asset_object.session_uid))
    drawn = []
    while remaining:
        front = remaining.pop()
        drawn.append(front)
        # Covering is transitive, since a protected edit may be linked to the original only through the edit.
        stack = [front]
        while stack:
            covering = stack.pop()
            covered = [instance for instance in remaining if _are_superimposed_versions(instance, covering)]
            remaining = [instance for instance in remaining if instance not in covered]
            stack += covered
    return sorted(drawn, key=lambda instance: instance.asset_object.session_uid)


def list_drawn_instances(context: Context, visible_objects: Iterable[Object]) -> list[AssetInstance]:
    """Return what the draw handler draws. An asset that Blender draws itself still covers its other versions."""
    instances = list_front_instances(context, visible_objects)
    return [instance for instance in instances if not _is_drawn_by_blender(context, instance.asset_object)]


def _compute_axis_cosine(camera_object: Object, asset_object: Object) -> float:
    """Return the cosine of the angle between the camera's axis and the direction to the asset."""
    probes = _read_probes(asset_object.data, len(asset_object.data.vertices))
    center = np.median(transform_points(probes, asset_object.matrix_world), axis=0)
    direction = camera_object.matrix_world.normalized().inverted_safe() @ Vector(center)
    return -direction.normalized().z


def find_subject(context: Context) -> Object | None:
    """Return the active asset. For an active camera, return the selected or else drawn asset nearest to its axis."""
    active_object = context.active_object
    if not is_camera(active_object):
        return active_object if is_asset(active_object) else None
    visible_assets = [
        obj for obj in context.view_layer.objects if is_asset(obj) and obj.visible_get() and len(obj.data.vertices)
    ]
    selected_assets = [obj for obj in visible_assets if obj.select_get()]
    drawn_assets = [instance.asset_object for instance in list_drawn_instances(context, visible_assets)]
    candidates = selected_assets or drawn_assets or visible_assets
    return max(candidates, key=functools.partial(_compute_axis_cosine, active_object), default=None)


def _is_coincident(first: Object, second: Object) -> bool:
    """Return whether two versions are in one position, even if their points are in another order."""
    instances = list(_iterate_instances((first, second), Matrix()))
    if all(instance.point_count for instance in instances) and _are_superimposed_versions(*instances):
        return True
    smaller, larger = sorted((first, second), key=lambda obj: len(obj.data.vertices))
    return _is_mostly_covered(_read_world_subsample(smaller), _read_world_subsample(larger), _OVERLAP_TOLERANCE)


def set_hidden(context: Context, asset_object: Object, *, is_hidden: bool) -> None:
    """Hide or show an asset in the viewport and in renders, with its native copy."""
    native_splats.set_engine_visibility(context, asset_object, is_visible=not is_hidden)
    for obj in (asset_object, native_splats.find_copy(context, asset_object)):
        if obj and obj.name in context.view_layer.objects:
            obj.hide_set(is_hidden)


def render_in_place_of_versions(context: Context, asset_object: Object) -> None:
    """Make EEVEE and Cycles render `asset_object`, and none of the versions that coincide with it."""
    native_splats.set_engine_visibility(context, asset_object, is_visible=True)
    for version in _find_versions(context, asset_object):
        if _is_coincident(version, asset_object):
            native_splats.set_engine_visibility(context, version, is_visible=False)


def hide_superimposed_versions(context: Context, asset_object: Object, *, only_if_drawn: bool) -> list[str]:
    """Hide the visible versions that coincide with the active `asset_object`, and return a notice if there are any.

    With `only_if_drawn`, they stay visible if the viewport already draws `asset_object` in place of all of them.
    """
    context.view_layer.update()
    # A timer may have no screen, and so no context.visible_objects.
    visible_objects = [obj for obj in context.view_layer.objects if obj.visible_get()]
    drawn_objects = {instance.asset_object for instance in list_drawn_instances(context, visible_objects)}
    versions = [obj for obj in _find_versions(context, asset_object) if obj.visible_get()]
    if not versions or (only_if_drawn and drawn_objects.isdisjoint(versions)):
        return []

    superimposed = [version for version in versions if _is_coincident(version, asset_object)]
    if not superimposed or (only_if_drawn and drawn_objects.isdisjoint(superimposed)):
        return []

    for version in superimposed:
        set_hidden(context, version, is_hidden=True)
    names = ", ".join(sorted(version.name for version in superimposed))
    logger.info("Hid the superimposed versions of %s: %s.", asset_object.name, names)
    return [f"Hid {names}, which would be drawn over {asset_object.name}."]
