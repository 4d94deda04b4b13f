"""Whether a scan was captured from inside, and which views then show only the back of its walls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from .occupancy import OccupancyGrid
from .proxy import SceneProxy
from .selection import rank_views
from .visibility import View, sum_areas

_COMPARED_VIEW_COUNT = 16
# The utility of the best enclosed views over that of the best open ones.
_MIN_UTILITY_RATIO = 0.3  # below it, the enclosed space is a cavity of an object
_DECISIVE_UTILITY_RATIO = 1.3
_MIN_LOG_SIZE_DIFFERENCE = 0.3  # between the Gaussians that two sets of views show; a smaller one is inconclusive
_MIN_BOX_FRACTION = 0.6
_MAX_WALL_NORMAL_SINE = 0.2
_MIN_FLOOR_NORMAL_SINE = 0.98
_MAX_SHARED_FRACTION = 0.2  # of an open view, that may show the interior's Gaussians


def _concatenate_views(views: Sequence[View]) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gaussians of `views`, and their shares of all that is shown, which sum to 1."""
    fractions = np.concatenate([view.image_fractions for view in views])
    return np.concatenate([view.gaussian_ids for view in views]), fractions / fractions.sum()


def _compute_mean_log_size(proxy: SceneProxy, views: Sequence[View]) -> float:
    gaussian_ids, shares = _concatenate_views(views)
    return float((shares * proxy.log_sizes[gaussian_ids]).sum())


def _compute_box_fraction(proxy: SceneProxy, grid: OccupancyGrid, views: Sequence[View]) -> float:
    """Return the fraction of `views` that shows level surfaces, and walls at right angles to each other."""
    gaussian_ids, shares = _concatenate_views(views)
    x, y, z = grid.rotation @ proxy.normals[gaussian_ids].T
    is_wall = np.abs(z) < _MAX_WALL_NORMAL_SINE
    # At four times their azimuths, the normals of perpendicular walls add up, and those of a curved wall cancel.
    wall_fraction = abs((shares * np.exp(4j * np.arctan2(y, x)))[is_wall].sum())
    return float(wall_fraction + shares[np.abs(z) > _MIN_FLOOR_NORMAL_SINE].sum())


def is_interior(
    proxy: SceneProxy, grid: OccupancyGrid, enclosed_views: Sequence[View], open_views: Sequence[View]
) -> bool:
    """Return whether the asset is meant to be seen from `enclosed_views`, and is not just a hollow object."""
    if not enclosed_views or not open_views:
        return bool(enclosed_views)
    enclosed_views, enclosed_gains = zip(*rank_views(proxy, enclosed_views, _COMPARED_VIEW_COUNT), strict=True)
    open_views, open_gains = zip(*rank_views(proxy, open_views, _COMPARED_VIEW_COUNT), strict=True)
    utility_ratio = sum(enclosed_gains) / sum(open_gains)
    if not _MIN_UTILITY_RATIO < utility_ratio < _DECISIVE_UTILITY_RATIO:
        return utility_ratio >= _DECISIVE_UTILITY_RATIO
    # Training leaves small Gaussians on the side that cameras saw, and large ones behind them.
    size_increase = _compute_mean_log_size(proxy, open_views) - _compute_mean_log_size(proxy, enclosed_views)
    if abs(size_increase) > _MIN_LOG_SIZE_DIFFERENCE:
        return size_increase > 0
    return _compute_box_fraction(proxy, grid, enclosed_views) > _MIN_BOX_FRACTION


@dataclass(frozen=True, eq=False)
class Interior:
    """What the enclosed views of a scan show."""

    proxy: SceneProxy
    gaussian_mask: np.ndarray  # [M]
    mean_log_size: float

    @classmethod
    def from_views(cls, proxy: SceneProxy, enclosed_views: Sequence[View]) -> Self:
        gaussian_mask = sum_areas(proxy, enclosed_views).sum(axis=1) > 0
        return cls(proxy, gaussian_mask, _compute_mean_log_size(proxy, enclosed_views))

    def is_seen_from_behind(self, open_view: View) -> bool:
        """Return whether `open_view` shows the back of the walls, and not a captured exterior such as a garden."""
        gaussian_ids, shares = _concatenate_views([open_view])
        if shares[self.gaussian_mask[gaussian_ids]].sum() > _MAX_SHARED_FRACTION:
            return True
        return _compute_mean_log_size(self.proxy, [open_view]) > self.mean_log_size + _MIN_LOG_SIZE_DIFFERENCE
