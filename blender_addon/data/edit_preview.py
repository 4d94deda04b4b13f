"""The preview of an edit, which the viewport draws instead of its asset.

It is not Blender data, so it can't be saved, exported or given to a job. There is one at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import bpy
import numpy as np
from bpy.types import Context, Object

from .. import core
from ..runtime import scheduler
from ..runtime.redraw import redraw_viewports
from . import gt_list, snapshot_cache
from .snapshot import Placement, Snapshot

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class EditPreview:
    """The result of a draft edit."""

    snapshot: Snapshot  # in the coordinates of the job
    placement: Placement  # of the asset, when the job started
    input_key: object  # from `compute_input_key`
    _values: dict[Callable[[Snapshot], Any], Any] = field(default_factory=dict)

    def _compute_value(self, compute: Callable[[Snapshot], Any]) -> core.Coroutine[None]:
        self._values[compute] = yield from core.run_in_thread(lambda: compute(self.snapshot))
        redraw_viewports()

    def request_value(self, compute: Callable[[Snapshot], Value]) -> Value | None:
        """Return `compute` of the snapshot, or None until another thread has computed it."""
        if compute not in self._values:
            self._values[compute] = None
            scheduler.run_or_schedule_coroutine(self._compute_value(compute))
        return self._values[compute]

    def compute_preview_to_object(self, asset_object: Object) -> np.ndarray:
        """Return the matrix [4, 4] that aligns the snapshot with the asset's vertices, even after Apply Transform."""
        placement = snapshot_cache.request_placement(asset_object) or self.placement
        return placement.matrix @ np.linalg.pinv(self.placement.matrix)


_preview: EditPreview | None = None


def read_snapshot(path: Path, origin: core.Origin) -> Snapshot:
    """Read a job's result, relative to the `origin` of its asset. Another thread may call this."""
    columns = core.read_columns(path)
    columns.subtract_origin(origin)
    positions = np.stack([columns.values[name] for name in core.POSITION_COLUMNS], axis=1, dtype=np.float32)
    return Snapshot(columns, positions, np.zeros(len(positions), bool), np.eye(4), origin)


def compute_input_key(context: Context, asset_object: Object) -> object:
    """Return a value that changes with the asset, its list of GT images, and the settings that a preview shows."""
    settings = context.scene.splatward.edit
    image_uids = [image.session_uid for image in gt_list.list_images(asset_object)]
    return asset_object.session_uid, image_uids, settings.propagate, settings.only_selected


def set_preview(preview: EditPreview | None) -> None:
    """Replace the preview, or discard it."""
    global _preview
    if preview is not _preview:
        _preview = preview
        redraw_viewports()


def request_preview(context: Context) -> EditPreview | None:
    """Return the preview if it is of the active object, and the inputs that it was made from are unchanged."""
    asset_object = context.view_layer.objects.active
    if _preview is None or asset_object is None or asset_object.mode == "EDIT":
        return None
    if _preview.input_key != compute_input_key(context, asset_object):
        return None
    placement = snapshot_cache.request_placement(asset_object)
    return _preview if placement and placement.digest == _preview.placement.digest else None


@bpy.app.handlers.persistent
def _discard_preview(*_: object) -> None:
    global _preview
    _preview = None


def register() -> None:
    bpy.app.handlers.load_post.append(_discard_preview)


def unregister() -> None:
    bpy.app.handlers.load_post.remove(_discard_preview)
    _discard_preview()
