"""Draws assets as colored points, which is faster than drawing splats."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import bpy
import gpu
import numpy as np
from gpu.types import GPUBatch, GPUShader
from gpu_extras.batch import batch_for_shader
from mathutils import Matrix

from ..data.snapshot import Snapshot
from .overlay import HIDDEN_MARK, TINT_COLOR, TINT_WEIGHT, TINTED_MARK, Overlay
from .texture_packing import apply_selection_tint, apply_uncovered_tint

_POINT_SIZE_PIXELS = 4
_MIN_OPACITY_LOGIT = -3.0  # drawn as solid points, faint Gaussians would hide the surfaces
_HAS_POINT_SHADER = bpy.app.version >= (4, 5)


def _get_shader() -> GPUShader:
    return gpu.shader.from_builtin("POINT_FLAT_COLOR" if _HAS_POINT_SHADER else "FLAT_COLOR")


@dataclass(frozen=True, eq=False)
class PointRenderer:
    """The points of one asset."""

    positions: np.ndarray  # [N, 3] in object space
    colors: np.ndarray  # [N, 4]
    visible_mask: np.ndarray  # for each vertex, whether it is one of the N points

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        """Select and color the points. This needs only APPEARANCE_COLUMNS."""
        splats = snapshot.columns.to_splats()
        visible_mask = splats.opacity_logits > _MIN_OPACITY_LOGIT
        rgb = np.nan_to_num(splats.base_colors[visible_mask]).clip(0, 1)
        selection_mask = snapshot.selection_mask[visible_mask]
        rgb[selection_mask] = apply_selection_tint(rgb[selection_mask])
        rgba = np.pad(rgb, ((0, 0), (0, 1)), constant_values=1)
        return cls(snapshot.vertex_positions[visible_mask], rgba, visible_mask)

    def with_uncovered_tint(self, uncovered_mask: np.ndarray) -> Self:
        """Return a copy in which the vertices of `uncovered_mask` are tinted."""
        colors = self.colors.copy()
        row_mask = uncovered_mask[self.visible_mask]
        colors[row_mask, :3] = apply_uncovered_tint(colors[row_mask, :3])
        return replace(self, colors=colors)

    def with_overlay(self, overlay: Overlay) -> Self:
        """Return a copy with the color grade and the marks of `overlay`."""
        colors = self.colors.copy()
        colors[:, :3] = (colors[:, :3] @ overlay.color_matrix.T.astype(np.float32)).clip(0, 1)
        if overlay.marks is None:
            return replace(self, colors=colors)
        marks = overlay.marks.values[self.visible_mask]
        colors[marks == TINTED_MARK, :3] += TINT_WEIGHT * (TINT_COLOR - colors[marks == TINTED_MARK, :3])
        return replace(self, positions=self.positions[marks != HIDDEN_MARK], colors=colors[marks != HIDDEN_MARK])

    @cached_property
    def _batch(self) -> GPUBatch:
        return batch_for_shader(_get_shader(), "POINTS", {"pos": self.positions, "color": self.colors})

    def draw(self, object_to_world: np.ndarray) -> None:
        """Draw into the active framebuffer, with a depth test."""
        if not len(self.positions):
            return
        shader = _get_shader()
        point_size = _POINT_SIZE_PIXELS * (bpy.context.preferences.system.ui_scale or 1)
        gpu.state.depth_test_set("LESS_EQUAL")
        gpu.state.depth_mask_set(True)
        gpu.state.point_size_set(point_size)
        with gpu.matrix.push_pop():
            gpu.matrix.multiply_matrix(Matrix(object_to_world.tolist()))
            if _HAS_POINT_SHADER:
                shader.uniform_float("size", point_size)
            self._batch.draw(shader)
        gpu.state.depth_mask_set(False)
        gpu.state.depth_test_set("NONE")
