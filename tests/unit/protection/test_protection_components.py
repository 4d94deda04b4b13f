"""The components of the protection methods that need no model weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from splatward.ops.knn import KnnSmoother
from splatward.protection.camera_sampler import CameraSampler
from splatward.protection.methods.adlift import apply_pgd_step
from splatward.protection.perceptual_penalty import compute_excess_chroma, compute_perceptual_penalty
from splatward.protection.target_pattern import create_target_pattern
from splatward.protection.visibility import Visibility, VisibilityController, scale_limits
from splatward.rendering import Gaussians
from splatward_core import create_automatic_rig, read_splats
from splatward_core.settings.protection_presets import VisibilityLimits

VAE_SCALE_FACTOR = 8
IMAGE_SIZE = 32
OPAQUE_ALPHA = torch.ones(IMAGE_SIZE, IMAGE_SIZE, 1)
ROW_SIGNS = (-1) ** torch.arange(IMAGE_SIZE)[:, None, None]  # [H, 1, 1]
PURE_CHROMA = torch.tensor([0.587, -0.299, 0]).expand(IMAGE_SIZE, IMAGE_SIZE, 3)  # its luma is 0


def test_large_views_are_sampled_as_crops_that_show_the_asset(scene):
    splats = read_splats(scene)
    off_center_cameras = [replace(camera, width=1920, cx=1500) for camera in create_automatic_rig(splats).training]
    sampler = CameraSampler(off_center_cameras, splats.positions, 2048, VAE_SCALE_FACTOR, np.random.default_rng(0))
    for _ in range(50):
        camera = sampler.sample_camera()
        assert (camera.width, camera.height) == (256, 256)
        assert camera.compute_frustum_mask(splats.positions).any()


def test_views_are_sampled_at_each_resolution(scene):
    splats = read_splats(scene)
    cameras = create_automatic_rig(splats).training
    rng = np.random.default_rng(0)
    sampler = CameraSampler(cameras, splats.positions, 512, VAE_SCALE_FACTOR, rng, other_resolutions=[1024])
    tiles = [tile for _ in range(10) for tile in sampler.sample_tile_cameras((1, 1))]
    assert {round(tile.fx / cameras[0].with_resolution(512).fx, 3) for tile in tiles} == {1, 2}
    assert {(tile.width, tile.height) for tile in tiles} == {(128, 128)}


@pytest.mark.parametrize(("unit_lpips", "expected_amplitude"), [(0.01, 1), (0.1 * 2**1.3, 0.5)], ids=["PSNR", "LPIPS"])
def test_controller_converges_to_the_tighter_limit(unit_lpips, expected_amplitude):
    controller = VisibilityController(VisibilityLimits(min_psnr=40, max_lpips=0.1))
    amplitude = 0.2
    for _ in range(100):  # An amplitude of 1 has 40 dB.
        visibility = Visibility(torch.tensor(unit_lpips * amplitude**1.3), torch.tensor(1e-4 * amplitude**2))
        amplitude *= controller.update_rescale_factor(visibility)
    assert amplitude == pytest.approx(expected_amplitude, rel=0.01)


def test_twice_the_amplitude_is_six_decibels_less():
    assert scale_limits(VisibilityLimits(min_psnr=40, max_lpips=0.1), 2).min_psnr == pytest.approx(33.98, abs=0.01)


def test_target_pattern_is_sparse_white_on_black():
    pattern = create_target_pattern()
    assert pattern.unique().tolist() == [0, 1]
    assert 0.2 < pattern.mean() < 0.35


def test_pgd_descends_until_it_reaches_the_budget_or_the_color_range():
    original = torch.tensor([[[0.5, 0.5, 0.99]]])
    gradient = torch.tensor([3, -1e-4, -1])
    image = original
    for _ in range(9):
        image = apply_pgd_step(image, original, lambda pixels: (pixels * gradient).sum(), 0.1, 0.05)
    assert image.flatten().tolist() == pytest.approx([0.4, 0.6, 1])


def test_low_frequency_chroma_costs_more_than_a_checkerboard_of_the_same_psnr():
    uniform_error = torch.tensor([1.0, -1, 1]).expand(IMAGE_SIZE, IMAGE_SIZE, 3)
    checkerboard_error = uniform_error * ROW_SIGNS * ROW_SIGNS.transpose(0, 1)
    value_count = uniform_error.numel()
    assert compute_perceptual_penalty(checkerboard_error, 1.5, 3, 10) == pytest.approx(value_count, rel=0.01)
    assert compute_perceptual_penalty(uniform_error, 1.5, 3, 10) > 8 * value_count


@pytest.mark.parametrize(
    "error",
    [torch.ones_like(PURE_CHROMA), PURE_CHROMA * ROW_SIGNS, PURE_CHROMA / 10],
    ids=["luma", "high frequency", "below the limit"],
)
def test_harmless_error_has_no_excess_chroma(error):
    assert compute_excess_chroma(error, OPAQUE_ALPHA, 2, 0.2).abs().max() < 1e-6


def test_subtracting_the_excess_chroma_leaves_the_limit():
    chroma_limit = 0.2
    remainder = PURE_CHROMA - compute_excess_chroma(PURE_CHROMA, OPAQUE_ALPHA, 2, chroma_limit)
    assert remainder.norm(dim=2).numpy() == pytest.approx(chroma_limit, abs=1e-5)


def test_gradient_backprojection_is_the_adjoint_of_smoothing(scene):
    means = Gaussians.from_splats(read_splats(scene)).means
    smoother = KnnSmoother(means)
    values, gradient = torch.rand(2, len(means), 3)
    expected = (smoother.smooth_values(values) * gradient).sum()
    actual = (values * smoother.backproject_gradient(gradient, torch.arange(len(means)))).sum()
    torch.testing.assert_close(actual, expected)
