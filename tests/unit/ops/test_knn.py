"""k-nearest-neighbor smoothing, compared with an exhaustive search."""

import torch

from splatward.ops.knn import KnnSmoother


def test_smoothed_value_is_the_mean_over_the_eight_nearest_points():
    points, values = torch.rand(2, 50, 3, dtype=torch.double, generator=torch.Generator().manual_seed(0))
    neighbor_ids = torch.cdist(points, points).argsort(1)[:, :8]
    torch.testing.assert_close(KnnSmoother(points).smooth_values(values), values[neighbor_ids].mean(1))
