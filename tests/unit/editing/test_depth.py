"""The Gaussians at quantiles of a pixel's alpha, compared with a search of each pixel's own weights."""

import pytest
import torch

from helpers.scenes import write_ply
from splatward.editing.depth import find_quantile_gaussians
from splatward.rendering import Gaussians, compute_blend_weights
from splatward_core import create_automatic_rig, read_splats


@pytest.mark.parametrize("quantile", [0.05, 0.5, 0.9])
def test_quantile_gaussian_is_the_first_to_reach_that_fraction_of_alpha(quantile, tmp_path):
    splats = read_splats(write_ply(tmp_path / "ball.ply"))
    camera = create_automatic_rig(splats).training[0].with_resolution(24)
    view = compute_blend_weights(Gaussians.from_splats(splats), camera)

    (actual,) = find_quantile_gaussians(view, quantile)

    assert 0 <= actual.min() <= actual.max() < len(view.gaussian_ids)
    for pixel_id in view.pixel_ids.unique():
        entries = (view.pixel_ids == pixel_id).nonzero()[:, 0]
        entries = entries[view.depths[view.local_gaussian_ids[entries]].argsort()]
        sums = view.weights[entries].cumsum(0)
        expected = view.local_gaussian_ids[entries[torch.searchsorted(sums, quantile * sums[-1])]]
        assert actual.flatten()[pixel_id] == expected
