"""Coverage: the fraction of what independently planned cameras show that the training cameras reach."""

import math
from collections.abc import Iterable

import numpy as np

from splatward_core import Splats

from ..ops.nearest import find_nearest
from .proxy import SceneProxy
from .visibility import View, compute_utility, sum_areas

# Training reaches a Gaussian if its views together show the same side with this fraction of the area.
_MIN_AREA_RATIO = 1 / 8


def _sum_shown_and_missed(
    proxy: SceneProxy, training_views: Iterable[View], reference_views: Iterable[View]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each Gaussian's utility [M] in `reference_views`, and the part [M] of it that training does not reach."""
    training_areas = sum_areas(proxy, training_views)
    shown = np.zeros(len(proxy))
    missed = np.zeros(len(proxy))
    for view in reference_views:
        utilities = compute_utility(view.areas) * proxy.multiplicities[view.gaussian_ids]
        is_missed = training_areas[view.gaussian_ids, view.sides] < _MIN_AREA_RATIO * view.areas
        shown[view.gaussian_ids] += utilities
        missed[view.gaussian_ids[is_missed]] += utilities[is_missed]
    return shown, missed


def compute_coverage(proxy: SceneProxy, training_views: Iterable[View], reference_views: Iterable[View]) -> float:
    """Return the fraction of what `reference_views` show that `training_views` reach, or 1 if they show nothing."""
    shown, missed = _sum_shown_and_missed(proxy, training_views, reference_views)
    return float(1 - missed.sum() / shown.sum()) if shown.any() else 1.0


def compute_uncovered_mask(
    splats: Splats, proxy: SceneProxy, training_views: Iterable[View], reference_views: Iterable[View]
) -> np.ndarray:
    """Return the mask [N] of the file's rows around which training misses most of what `reference_views` show."""
    shown, missed = _sum_shown_and_missed(proxy, training_views, reference_views)
    is_uncovered = missed[proxy.neighbor_ids].sum(axis=1) > shown[proxy.neighbor_ids].sum(axis=1) / 2
    mask = np.zeros(len(splats), bool)
    if is_uncovered.any():
        _, nearest_ids = find_nearest(splats.positions[splats.valid_mask], proxy.positions, 1)
        mask[splats.valid_mask] = is_uncovered[nearest_ids[:, 0]]
    return mask


def format_coverage(coverage: float) -> str:
    """Format `coverage` as a percentage. It is rounded down, so that one below a threshold never reads as equal."""
    return f"{math.floor(100 * coverage)}%"
