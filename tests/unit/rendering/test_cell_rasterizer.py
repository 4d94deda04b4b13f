"""The rasterizer for frozen geometry, compared with the tensor operations, which cull no cells."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from helpers.rendering import assert_weights_close, create_random_gaussians, create_random_view
from splatward.rendering import compute_blend_weights, compute_blend_weights_batch, render
from splatward.rendering.rasterizers import cell_backend, cell_index, cell_kernels, regions, selection, torch_backend
from splatward.rendering.sparse import gather_rows, multiply_sparse, scatter_rows
from splatward_core import Camera

FRONT = Camera.from_look_at(np.array([0, 0, -4.0]), np.zeros(3), np.array([0, -1.0, 0]), size=32)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """Give a small scene several regions, slabs and chunks."""
    monkeypatch.setattr(regions, "MAX_REGION_HEIGHT", 14)
    monkeypatch.setattr(cell_backend, "_MIN_SLAB_CELL_COUNT", 3)
    monkeypatch.setattr(cell_backend, "_SLAB_GROWTH", 1)
    monkeypatch.setattr(regions, "_BUFFER_CAPACITY", 100)


def compute_reference_weights(gaussians, camera, transmittance_cutoff=0.0):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(selection, "numba_backend", torch_backend)
        monkeypatch.setattr(selection, "cell_backend", None)
        return compute_blend_weights(gaussians, camera, transmittance_cutoff=transmittance_cutoff)


@pytest.mark.parametrize("seed", range(12))
def test_weights_colors_and_images_equal_the_reference(seed):
    gaussians = create_random_gaussians(3000, seed)
    camera = create_random_view(seed, width=(64, 70, 23)[seed % 3], height=25)
    cutoff = 0.1 * (seed % 2)
    expected = compute_reference_weights(gaussians, camera, cutoff)
    assert_weights_close(compute_blend_weights(gaussians, camera, transmittance_cutoff=cutoff), expected)
    if cutoff == 0:
        torch.testing.assert_close(
            render(gaussians, camera), (expected.render_image(), expected.alpha), atol=5e-3, rtol=0
        )


@pytest.mark.parametrize("depth_count", [1, 100])
def test_gaussians_of_equal_depth_blend_in_the_scene_order(depth_count):
    gaussians = create_random_gaussians(600, seed=0)
    gaussians.means[:, 2] = torch.arange(600) % depth_count / 128
    assert_weights_close(compute_blend_weights(gaussians, FRONT), compute_reference_weights(gaussians, FRONT))


def test_non_finite_gaussians_do_not_hide_the_rest_of_their_cell():
    gaussians = create_random_gaussians(300, seed=0)
    expected, _ = render(gaussians.take(torch.arange(6, 300)), FRONT)
    gaussians.means[:2, 0] = torch.tensor([torch.nan, torch.inf])
    gaussians.log_scales[2:4, 1] = torch.tensor([torch.nan, torch.inf])
    gaussians.quats[4, 0] = torch.nan
    gaussians.opacity_logits[5] = torch.nan
    torch.testing.assert_close(render(gaussians, FRONT)[0], expected)


@pytest.mark.parametrize("count", [0, 1, 64, 65])
def test_padding_of_the_last_cell_is_invisible(count):
    gaussians = create_random_gaussians(count, seed=0)
    assert_weights_close(compute_blend_weights(gaussians, FRONT), compute_reference_weights(gaussians, FRONT))


def test_geometry_that_is_changed_in_place_is_indexed_again():
    gaussians = create_random_gaussians(300, seed=0)
    first_image, _ = render(gaussians, FRONT)
    gaussians.log_scales.numpy()[:] += 0.5
    second_image, _ = render(gaussians, FRONT)
    assert not second_image.equal(first_image)
    assert second_image.equal(render(gaussians.map(torch.clone), FRONT)[0])


def test_index_is_shared_by_recolored_copies_and_freed_with_them():
    gaussians = create_random_gaussians(300, seed=0)
    index = cell_index.load_cell_index(gaussians)
    assert cell_index.load_cell_index(gaussians.with_color_offsets(torch.ones(300, 3))) is index
    del gaussians
    assert all(cached is not index for _, cached in cell_index._cached_indices.values())


def test_hidden_and_offscreen_cells_are_not_projected(monkeypatch):
    gaussians = create_random_gaussians(20_000, seed=0)
    gaussians = replace(gaussians, log_scales=torch.full((20_000, 3), -3.0), opacity_logits=torch.full((20_000,), 9.0))
    projected_counts = []
    project_cells = cell_kernels.project_cells

    def count_fragments(*arguments):
        keys = project_cells(*arguments)
        projected_counts.append(len(keys) - arguments[-1])
        return keys

    monkeypatch.setattr(cell_kernels, "project_cells", count_fragments)
    camera = FRONT.with_resolution(200).with_crop(95, 95, 10, 10)
    compute_blend_weights(gaussians, camera)
    assert (
        0
        < sum(projected_counts)
        < camera.with_crop(-10, -10, 30, 30).compute_frustum_mask(gaussians.means.numpy()).sum() / 2
    )


def test_batch_on_several_threads_equals_single_views_exactly(monkeypatch):
    gaussians = create_random_gaussians(1000, seed=1)
    cameras = [create_random_view(seed, width=70, height=20) for seed in range(3)]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    expected_views = [compute_blend_weights(gaussians, camera) for camera in cameras]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for actual, expected in zip(compute_blend_weights_batch(gaussians, cameras), expected_views, strict=True):
        assert actual.weights.equal(expected.weights)
        assert actual.render_image().equal(expected.render_image())


@pytest.mark.parametrize("channel_count", [1, 2, 3, 5])
def test_sparse_operations_equal_torch_indexing(channel_count):
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(200, channel_count, generator=generator)
    row_ids = torch.randperm(200, generator=generator)[:70]
    assert gather_rows(values, row_ids).equal(values[row_ids])

    expected = values.index_copy(0, row_ids, -values[:70])
    scatter_rows(values, row_ids, -values[:70])
    assert values.equal(expected)

    weights = torch.rand(70, generator=generator)
    matrix = torch.zeros(9, 200).index_put_((row_ids % 9, row_ids), weights)
    torch.testing.assert_close(multiply_sparse(weights, values, row_ids.int(), row_ids.int() % 9, 9), matrix @ values)
