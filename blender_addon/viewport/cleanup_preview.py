"""The live previews of the Tidy panel: its filter, its crop box and its color grade. They change no Blender data."""

import functools
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from bpy.types import Context, Object

from .. import core, properties
from ..data import asset, selection, snapshot_cache
from ..data.mesh_storage import is_asset
from ..data.snapshot import GEOMETRY_COLUMNS, Snapshot
from .overlay import HIDDEN_MARK, TINTED_MARK, Marks, Overlay

# The asset that was active last. While the user moves the crop box, the box is the active object.
_target_uid: int | None = None


class _CropBox(NamedTuple):
    """A box as bytes, which can be part of a cache key."""

    corners: bytes
    object_to_box: bytes


def _compute_attributes(snapshot: Snapshot) -> core.FilterAttributes:
    return core.FilterAttributes.from_splats(snapshot.to_splats())


def _request_attributes(asset_object: Object) -> core.FilterAttributes | None:
    attributes = snapshot_cache.request_value(asset_object, _compute_attributes, GEOMETRY_COLUMNS)
    return attributes if isinstance(attributes, core.FilterAttributes) else None


def _get_previewed_filter(context: Context) -> core.FilterSettings | None:
    """Return the panel's filter, or None if it is not previewed, has no criteria, or has a value out of range."""
    if context.scene.splatward.tidy.preview_filter:
        with suppress(core.SettingsError):
            settings = properties.resolve_filter_settings(None, context)
            return settings if settings.has_criteria else None
    return None


def _get_previewed_box(context: Context, asset_object: Object) -> _CropBox | None:
    settings = context.scene.splatward.tidy
    if not settings.preview_crop or settings.box is None:
        return None
    corners, object_to_box = selection.get_box(asset_object, settings.box)
    return _CropBox(corners.tobytes(), object_to_box.tobytes())


def _get_previewed_grade(context: Context) -> core.ColorGradeSettings:
    """Return the panel's color grade, or the neutral one if it has a value out of range."""
    with suppress(core.SettingsError):
        return properties.resolve_settings(core.ColorGradeSettings, None, context.scene.splatward.tidy)
    return core.ColorGradeSettings()


@functools.lru_cache(maxsize=1)
def _compute_filter_mask(attributes: core.FilterAttributes, settings: core.FilterSettings) -> np.ndarray:
    return attributes.compute_mask(**settings.to_dict())


@functools.lru_cache(maxsize=1)
def _compute_marks(
    attributes: core.FilterAttributes, settings: core.FilterSettings | None, box: _CropBox | None
) -> Marks:
    values = np.zeros(len(attributes.valid_mask), np.uint8)
    if settings:
        values += _compute_filter_mask(attributes, settings) * np.uint8(TINTED_MARK)
    if box:
        corners = np.frombuffer(box.corners).reshape(-1, 3)
        is_inside = core.compute_box_mask(attributes.positions, corners, np.frombuffer(box.object_to_box).reshape(4, 4))
        np.maximum(values, ~is_inside * np.uint8(HIDDEN_MARK), out=values)
    return Marks(values, attributes.valid_mask)


def request_match_count(context: Context, asset_object: Object) -> int | None:
    """Return how many Gaussians the previewed filter matches, or None if there is none or it is not ready."""
    settings = _get_previewed_filter(context)
    attributes = _request_attributes(asset_object) if settings else None
    return int(np.count_nonzero(_compute_filter_mask(attributes, settings))) if attributes else None


def update_target(context: Context) -> None:
    """Make the active object the target of the previews, if it is an asset."""
    global _target_uid
    if is_asset(context.active_object):
        _target_uid = context.active_object.session_uid


def find_crop_target(context: Context) -> Object | None:
    """Return the active asset or, while the crop box is active, the visible asset on which the crop is previewed."""
    active_object = context.active_object
    if is_asset(active_object):
        return active_object
    if active_object is None or active_object != context.scene.splatward.tidy.box or _target_uid is None:
        return None
    target = asset.find_object_by_uid(_target_uid)
    return target if target is not None and target.visible_get() else None


def request_overlay(context: Context, asset_object: Object) -> Overlay | None:
    """Return the previews to draw on `asset_object`, or None if it has none."""
    update_target(context)
    if asset_object.session_uid != _target_uid:
        return None
    settings = _get_previewed_filter(context)
    box = _get_previewed_box(context, asset_object)
    attributes = _request_attributes(asset_object) if settings or box else None
    marks = _compute_marks(attributes, settings, box) if attributes else None
    if marks is None:
        release_caches()
    grade = _get_previewed_grade(context)
    return Overlay(grade, marks) if marks or grade.get_overrides() else None


def list_unapplied_buttons(context: Context) -> list[str]:
    """Return the label of each button whose previewed result is not yet part of the asset."""
    settings = context.scene.splatward.tidy
    is_previewed = {
        "Crop": settings.preview_crop and settings.box is not None,
        "Apply Colour": _get_previewed_grade(context).get_overrides(),
    }
    return [label for label, is_shown in is_previewed.items() if is_shown]


def release_caches() -> None:
    """Free the masks, and the attributes that they were computed from."""
    _compute_filter_mask.cache_clear()
    _compute_marks.cache_clear()
