"""The attributes of an asset's Gaussians that fingerprints are embedded in, and that registration compares."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ..scene.kd_tree import KdTree
from ..scene.splats import Splats
from ..scene.transforms import quats_to_matrices

_CENTER_SAMPLE_SIZE = 10_000


@dataclass(frozen=True, eq=False)
class Cloud:
    """Valid Gaussians without their view-dependent color."""

    positions: np.ndarray  # [N, 3] float64, in the file's coordinates
    quats: np.ndarray  # [N, 4] wxyz, not normalized
    log_scales: np.ndarray  # [N, 3]
    rgba: np.ndarray  # [N, 4] the base color and the opacity, from 0 to 1
    up: np.ndarray  # [3]

    @classmethod
    def from_splats(cls, splats: Splats) -> Self:
        """Convert the rows of `splats.valid_mask`, in their order."""
        if not splats.valid_mask.all():
            splats = splats.take(splats.valid_mask)
        log_scales, opacity_logits = splats.compute_filtered_scales_and_logits()
        opacities = 0.5 + 0.5 * np.tanh(opacity_logits / 2)
        rgba = np.column_stack([splats.base_colors, opacities]).clip(0, 1)
        return cls(splats.file_positions, splats.quats, log_scales, rgba, splats.up)

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, selection: np.ndarray | slice) -> Self:
        """Return the Gaussians in `selection`, which is an index array, a mask or a slice."""
        names = ("positions", "quats", "log_scales", "rgba")
        return replace(self, **{name: getattr(self, name)[selection] for name in names})

    def compute_axes(self, selection: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the rotations [M, 3, 3] of the Gaussians in `selection`. Each column is one of a Gaussian's axes."""
        return quats_to_matrices(self.quats[selection].astype(float))

    @cached_property
    def sorted_log_scales(self) -> np.ndarray:
        """The log scales [N, 3] in descending order, which does not depend on how a program labels the axes."""
        return -np.sort(-self.log_scales, axis=1)

    @cached_property
    def _center(self) -> np.ndarray:
        return np.median(self.positions[:: max(len(self) // _CENTER_SAMPLE_SIZE, 1)], axis=0)

    @cached_property
    def _tree(self) -> KdTree:
        return KdTree(self.positions - self._center)  # centered, since float32 can't resolve map coordinates

    def find_nearest(
        self, positions: np.ndarray, count: int, max_distances: np.ndarray | float = np.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `KdTree.find_nearest` for `positions` [Q, 3] in the file's coordinates."""
        return self._tree.find_nearest(positions - self._center, count, max_distances)
