"""k-nearest-neighbor smoothing of per-Gaussian values."""

import torch
from torch import Tensor

from .nearest import find_nearest

_NEIGHBOR_COUNT = 8  # Includes the point itself.


class KnnSmoother:
    """A linear operator that replaces the value of each point with the mean over its nearest neighbors."""

    def __init__(self, points: Tensor, device: torch.device | None = None) -> None:
        """Index the neighbors of `points` [N, 3] on `device`, which defaults to the device of `points`."""
        positions = points.cpu().numpy()
        _, neighbor_ids = find_nearest(positions, positions, _NEIGHBOR_COUNT)
        transposed_ids = torch.from_numpy(neighbor_ids).T
        self._neighbor_ids = transposed_ids.to(device or points.device, torch.int32).contiguous()  # [K, N]

    def _select_neighbor_ids(self, point_ids: Tensor | None) -> Tensor:
        if point_ids is None:
            return self._neighbor_ids
        return self._neighbor_ids.index_select(1, point_ids)

    def smooth_values(self, values: Tensor, point_ids: Tensor | None = None) -> Tensor:
        """Return the neighborhood means [V, C] of `values` [N, C] at `point_ids` [V], or at every point."""
        neighbor_values = [values.index_select(0, ids) for ids in self._select_neighbor_ids(point_ids)]
        return torch.stack(neighbor_values).mean(0)

    def backproject_gradient(self, gradient: Tensor, point_ids: Tensor) -> Tensor:
        """Apply the transpose of `smooth_values` to `gradient` [V, C], and return the rows at `point_ids` [V]."""
        neighbor_count, point_count = self._neighbor_ids.shape
        sums = gradient.new_zeros(gradient.shape[1], point_count)  # [C, N]
        for ids in self._select_neighbor_ids(point_ids):
            for channel_sums, channel_gradient in zip(sums, gradient.T, strict=True):
                channel_sums.index_add_(0, ids, channel_gradient)
        return sums.index_select(1, point_ids).T / neighbor_count
