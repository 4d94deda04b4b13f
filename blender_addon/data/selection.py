"""The selected part of an asset, which is Edit Mode's vertex selection."""

from typing import Literal

import bpy
import numpy as np
from bpy.types import Context, Object

from .. import core
from ..runtime.state import runtime_state
from . import asset, mesh_storage

SelectionMode = Literal["SET", "ADD", "SUBTRACT"]


def combine_masks(selection_mask: np.ndarray, part_mask: np.ndarray, mode: SelectionMode) -> np.ndarray:
    """Return the selection [N] after `part_mask` [N] is applied to it."""
    if mode == "SET":
        return part_mask
    return selection_mask | part_mask if mode == "ADD" else selection_mask & ~part_mask


def is_selection_provisional(asset_object: Object) -> bool:
    """Return whether a background job is still to change the asset's selection."""
    task = runtime_state.selection_task
    return task is not None and task.asset_uid == asset_object.session_uid


def select_points(asset_object: Object, mask: np.ndarray, mode: SelectionMode = "SET") -> None:
    """Combine `mask` [N] with the selection, and restrict edits to the selection unless it is empty."""
    asset.exit_edit_mode(asset_object)
    mask = combine_masks(mesh_storage.read_selection(asset_object.data), mask, mode)
    mesh_storage.write_selection(asset_object.data, mask)
    bpy.context.scene.splatward.edit.only_selected = bool(mask.any())


def read_selection_mask(asset_object: Object) -> np.ndarray:
    """Return the selection [N] as the mask of a job, or raise if it is empty or provisional."""
    if is_selection_provisional(asset_object):
        raise core.SplatwardError(f"The selection of {asset_object.name} is being refined: try again in a moment.")
    mask = mesh_storage.read_selection(asset_object.data)
    if not mask.any():
        raise core.SplatwardError(
            f"The mask is empty: no point of {asset_object.name} is selected, so select a part first."
        )
    return mask


def get_box(asset_object: Object, box_object: Object) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners [M, 3] of a cube or an empty, and the matrix [4, 4] from the asset's space to theirs."""
    object_to_box = np.array(box_object.matrix_world.inverted_safe(), float) @ np.array(asset_object.matrix_world)
    if box_object.type == "EMPTY":
        return box_object.empty_display_size * np.array([(-1.0, -1, -1), (1, 1, 1)]), object_to_box
    return np.array(box_object.bound_box, float), object_to_box


def compute_box_mask(context: Context, asset_object: Object, box_object: Object | None) -> np.ndarray:
    """Return a mask [N] of the points inside the oriented bounding box of a cube or an empty."""
    if box_object is None:
        raise core.SplatwardError("There is no box: add a cube or an empty around the part, and pick it in the panel.")
    context.view_layer.update()
    with asset.open_readable_mesh(asset_object) as mesh:
        mask = core.compute_box_mask(mesh_storage.read_positions(mesh), *get_box(asset_object, box_object))
    if not mask.any():
        raise core.SplatwardError(f"The mask is empty: no point of {asset_object.name} is inside {box_object.name}.")
    return mask
