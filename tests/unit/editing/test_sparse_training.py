"""Sparse gradients and optimizer state give the results of dense autograd and of torch's Adam."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers.scenes import create_ball_columns, write_ply
from splatward.editing import sparse_training
from splatward.editing.sparse_training import ActiveSet, Adam
from splatward.editing.state import EditState
from splatward.rendering import Gaussians, render
from splatward_core import Camera, create_automatic_rig, read_splats


@pytest.fixture
def splats(tmp_path):
    columns = create_ball_columns(count=400, degree=1, size=0.3)
    columns["opacity"][:] = 5
    return read_splats(write_ply(tmp_path / "ball.ply", columns))


@pytest.mark.parametrize("function_name", ["compute_sparse_gradient", "_compute_dense_gradient"])
def test_sparse_gradient_lists_every_nonzero_row_of_the_dense_one(function_name, splats, monkeypatch):
    monkeypatch.setattr(sparse_training, "_BLOCK_SIZE", 50)
    editable_mask = torch.arange(len(splats)) % 5 > 0
    camera = create_automatic_rig(splats).training[0].with_resolution(32)
    weights = torch.randn(camera.height, camera.width, 3, generator=torch.Generator().manual_seed(0))
    leaves = Gaussians.from_splats(splats).map(torch.Tensor.requires_grad_)
    (render(leaves, camera)[0] * weights).sum().backward()

    compute_gradient = getattr(sparse_training, function_name)
    actual = compute_gradient(
        Gaussians.from_splats(splats), editable_mask, camera, lambda image: (image * weights).sum()
    )

    assert 0 < len(actual.gaussian_ids) < len(splats)
    for name, rows in actual.gradients.parameters().items():
        expected = getattr(leaves, name).grad
        expected[~editable_mask] = 0
        scattered = torch.zeros_like(expected).index_copy(0, actual.gaussian_ids, rows)
        torch.testing.assert_close(scattered, expected, rtol=1e-3, atol=1e-4)


def test_view_without_the_asset_has_no_gradient(splats):
    camera = Camera.from_look_at(np.array([0, 0, 5.0]), np.array([0, 0, 9.0]), np.array([0, 1.0, 0]), size=16)
    editable_mask = torch.ones(len(splats), dtype=torch.bool)
    actual = sparse_training.compute_sparse_gradient(Gaussians.from_splats(splats), editable_mask, camera, torch.sum)
    assert len(actual.gaussian_ids) == len(actual.gradients) == 0
    assert not actual.image.any()


@pytest.mark.parametrize("seed", range(5))
def test_adam_on_the_active_rows_equals_dense_adam(seed):
    generator = torch.Generator().manual_seed(seed)
    actual = torch.randn(50, 3, generator=generator)
    expected = actual.clone().requires_grad_()
    dense_optimizer = torch.optim.Adam([expected], lr=0.1, betas=(0.8, 0.99), eps=1e-15)
    optimizer = Adam(actual, len(actual), (0.8, 0.99), 1e-15)
    active_set = ActiveSet(torch.arange(50) % 20 == 0)

    for _ in range(6):
        row_ids = torch.randperm(50, generator=generator)[:8]
        rows = torch.randn(8, 3, generator=generator)
        expected.grad = torch.zeros(50, 3).index_copy(0, row_ids, rows)
        dense_optimizer.step()
        slots = active_set.add(row_ids)
        values = actual[active_set.gaussian_ids]
        optimizer.step(values, torch.zeros_like(values).index_copy(0, slots, rows), 0.1)
        actual[active_set.gaussian_ids] = values

    torch.testing.assert_close(actual, expected.detach())


def test_edited_rows_do_not_depend_on_the_block_size(splats, monkeypatch):
    original = Gaussians.from_splats(splats)
    indices = torch.arange(0, len(original), 3)
    part = original.take(indices)
    state = EditState.from_gaussians(original).with_rows(indices, replace(part, base_colors=part.base_colors / 2))
    state = state.with_children(indices, replace(part, means=part.means + 1))
    monkeypatch.setattr("splatward.editing.state._BLOCK_SIZE", 7)

    actual = state.to_splats(splats, original)

    np.testing.assert_allclose(actual.base_colors, state.gaussians.base_colors, atol=1e-6)
    np.testing.assert_array_equal(actual.positions, state.gaussians.means)
    np.testing.assert_array_equal(actual.rows[1 : len(splats) : 3], splats.rows[1::3])
