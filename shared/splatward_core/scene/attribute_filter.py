"""Selecting Gaussians by their own attributes: size, opacity, elongation, color and position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from .scene_layout import compute_scan_radius
from .splats import Splats


@dataclass(frozen=True, eq=False)
class FilterAttributes:
    """The values that a filter compares. They are computed once, so that each change of a threshold is quick."""

    valid_mask: np.ndarray  # [N]
    positions: np.ndarray  # [N, 3]
    sizes: np.ndarray  # [N] the largest standard deviation, as a percentage of the asset's diameter
    opacities: np.ndarray  # [N]
    elongations: np.ndarray  # [N] the ratio of the two largest standard deviations, which is 1 for a disc
    colors: np.ndarray  # [3, N] from 0 to 1

    @classmethod
    def from_splats(cls, splats: Splats) -> Self:
        """Compute the attributes with which `splats` are rendered."""
        positions = splats.with_local_origin().positions[splats.valid_mask]
        diameter = 2 * compute_scan_radius(positions) if len(positions) else 0
        with np.errstate(all="ignore"):
            log_scales, opacity_logits = splats.compute_filtered_scales_and_logits()
            log_scales.sort(axis=1)
            return cls(
                valid_mask=splats.valid_mask,
                positions=splats.positions,
                sizes=100 * np.exp(log_scales[:, 2]) / diameter,
                opacities=0.5 + 0.5 * np.tanh(opacity_logits / 2),
                elongations=np.exp(log_scales[:, 2] - log_scales[:, 1]),
                colors=np.ascontiguousarray(splats.base_colors.clip(0, 1).T),
            )

    def compute_mask(
        self,
        *,
        size_above: float | None = None,
        size_below: float | None = None,
        opacity_above: float | None = None,
        opacity_below: float | None = None,
        elongation_above: float | None = None,
        colour: Sequence[float] | None = None,
        colour_tolerance: float = 0,
    ) -> np.ndarray:
        """Return the mask [N] of the valid rows that meet every given criterion, as `FilterSettings` describes them."""
        mask = self.valid_mask.copy()
        ranges = (
            (self.sizes, size_above, size_below),
            (self.opacities, opacity_above, opacity_below),
            (self.elongations, elongation_above, None),
        )
        for values, lower_bound, upper_bound in ranges:
            if lower_bound is not None:
                mask &= values > lower_bound
            if upper_bound is not None:
                mask &= values < upper_bound
        if colour is not None:
            for channel, expected_value in zip(self.colors, colour, strict=True):
                mask &= np.abs(channel - expected_value) <= colour_tolerance
        return mask


def compute_box_mask(points: np.ndarray, corners: np.ndarray, points_to_box: np.ndarray | None = None) -> np.ndarray:
    """Return the mask [N] of `points` [N, 3] that `points_to_box` [4, 4] maps within the bounds of `corners` [M, 3]."""
    matrix = np.eye(4) if points_to_box is None else points_to_box
    mask = np.ones(len(points), bool)
    for row, minimum, maximum in zip(matrix.astype(points.dtype), corners.min(0), corners.max(0), strict=False):
        with np.errstate(invalid="ignore", over="ignore"):
            coordinates = points @ row[:3] + row[3]
        mask &= (coordinates >= minimum) & (coordinates <= maximum)
    return mask
