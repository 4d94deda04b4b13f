"""The rasterizers and the blend weights, compared with gsplat's reference implementation and with each other."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from gsplat.cuda import _torch_impl as gsplat_reference

from helpers.scenes import create_ball_columns, drop_columns, write_ply
from splatward.rendering import Gaussians, compute_blend_weights, render
from splatward.rendering.projection import project_gaussians
from splatward.rendering.rasterizers import gsplat_backend, numba_backend, regions, selection, torch_backend
from splatward_core import Camera, read_splats

UP = np.array([0, -1.0, 0])
SH_C0 = 0.28209479177387814


@pytest.fixture(params=["default", "torch"])
def each_rasterizer(request, monkeypatch):
    """Run a test with each built-in rasterizer. Each works in many small parts, and the GPU's runs on the CPU."""
    if request.param == "default":
        monkeypatch.setattr(regions, "MAX_REGION_WIDTH", 19)
        monkeypatch.setattr(regions, "MAX_REGION_HEIGHT", 14)
        monkeypatch.setattr(regions, "_BUFFER_CAPACITY", 100)
    else:
        monkeypatch.setattr(selection, "numba_backend", torch_backend)
        monkeypatch.setattr(selection, "cell_backend", None)
        monkeypatch.setattr(torch_backend, "_MAX_PAIRS_PER_BATCH", 1000)


def load_ball(directory, columns=None, antialiased=False):
    comments = ["SplatRenderMode: mip"] if antialiased else []
    return Gaussians.from_splats(read_splats(write_ply(directory / "ball.ply", columns, comments=comments)))


def create_random_camera(seed, orthographic=False):
    """Return a camera with a non-square image, non-square pixels and an off-center principal point."""
    rng = np.random.default_rng(seed)
    position = rng.normal(size=3)
    position *= rng.uniform(1.1, 4) / np.linalg.norm(position)
    camera = Camera.from_look_at(position, rng.normal(0, 0.2, 3), UP, fov=rng.uniform(30, 80), size=40)
    camera = replace(camera, height=33, fy=camera.fy * 1.1, cx=camera.cx + 3)
    return replace(camera, orthographic=True, fx=15, fy=16) if orthographic else camera


def render_rgba(gaussians, camera):
    return torch.cat(render(gaussians, camera), dim=2)


def compute_reference_colors(gaussians, camera):
    if camera.orthographic:
        directions = gaussians.means.new_tensor(camera.rotation[:, 2]).expand_as(gaussians.means)
    else:
        directions = gaussians.means - gaussians.means.new_tensor(camera.position)
    coefficients = torch.cat([(gaussians.base_colors[:, None] - 0.5) / SH_C0, gaussians.sh_rest], dim=1)
    degree = math.isqrt(coefficients.shape[1]) - 1
    return (gsplat_reference._spherical_harmonics(degree, directions, coefficients) + 0.5).relu()


def render_reference_rgba(gaussians, camera):
    """Render with gsplat's own projection and SH, and blend every Gaussian over every pixel."""
    new_tensor = gaussians.means.new_tensor
    covariances, _ = gsplat_reference._quat_scale_to_covar_preci(
        gaussians.quats, gaussians.log_scales.exp(), compute_preci=False
    )
    _, means2d, depths, conics, compensations = gsplat_reference._fully_fused_projection(
        gaussians.means,
        covariances,
        new_tensor(camera.world_to_camera)[None],
        new_tensor([[[camera.fx, 0, camera.cx], [0, camera.fy, camera.cy], [0, 0, 1]]]),
        camera.width,
        camera.height,
        calc_compensations=gaussians.antialiased,
        camera_model="ortho" if camera.orthographic else "pinhole",
    )
    opacities = gaussians.opacity_logits.sigmoid()
    if gaussians.antialiased:
        opacities = opacities * compensations[0]
    order = depths[0].argsort()
    order = order[depths[0, order] > camera.near]

    dx = torch.arange(camera.width)[None, :, None] + 0.5 - means2d[0, order, 0]  # [1, W, N]
    dy = torch.arange(camera.height)[:, None, None] + 0.5 - means2d[0, order, 1]  # [H, 1, N]
    conic_xx, conic_xy, conic_yy = conics[0, order].T
    sigmas = 0.5 * (conic_xx * dx * dx + conic_yy * dy * dy) + conic_xy * dx * dy  # [H, W, N]
    alphas = (opacities[order] * (-sigmas).exp()).clamp_max(0.999)
    alphas = alphas.where(alphas >= 1 / 255, 0)
    next_transmittances = (1 - alphas).cumprod(2)
    weights = (alphas * next_transmittances / (1 - alphas)).where(next_transmittances > 1e-4, 0)
    image = weights @ compute_reference_colors(gaussians, camera)[order]
    return torch.cat([image, weights.sum(2, keepdim=True)], dim=2)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("each_rasterizer")
def test_images_and_gradients_equal_the_gsplat_reference(seed, tmp_path):
    gaussians = load_ball(tmp_path, create_ball_columns(200, seed % 4, seed), antialiased=seed in (2, 5))
    gaussians = gaussians.map(lambda tensor: tensor.double().requires_grad_())
    camera = create_random_camera(seed, orthographic=seed >= 6)
    actual = render_rgba(gaussians, camera)
    expected = render_reference_rgba(gaussians, camera)
    assert actual[..., 3].max() > 0.9
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)

    image_grad = torch.randn(actual.shape, generator=torch.Generator().manual_seed(seed))
    parameters = [tensor for tensor in gaussians.parameters().values() if tensor.numel()]
    actual_grads = torch.autograd.grad((actual * image_grad).sum(), parameters)
    expected_grads = torch.autograd.grad((expected * image_grad).sum(), parameters)
    torch.testing.assert_close(actual_grads, expected_grads, atol=1e-4, rtol=1e-3)


def test_gradients_equal_finite_differences(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "numba_backend", torch_backend)  # Finite differences need float64.
    gaussians = load_ball(tmp_path, create_ball_columns(6, 2, size=0.4))
    parameters = [tensor.double().requires_grad_() for tensor in gaussians.parameters().values()]
    camera = Camera.from_look_at(np.array([0.5, 1, 3]), np.zeros(3), UP, size=10)
    # Random projections of the output replace one backward pass for each of its 400 values.
    projections = torch.randn(4, 10 * 10 * 4, dtype=torch.double, generator=torch.Generator().manual_seed(0))

    def render_projections(*tensors):
        return projections @ torch.cat(render(Gaussians(*tensors), camera, (0.2, 0.5, 1)), dim=2).flatten()

    assert torch.autograd.gradcheck(render_projections, parameters)


@pytest.mark.usefixtures("each_rasterizer")
def test_blend_weights_reproduce_the_render(tmp_path):
    gaussians = load_ball(tmp_path)
    camera = create_random_camera(1)
    view = compute_blend_weights(gaussians, camera)
    torch.testing.assert_close((view.render_image(), view.alpha), render(gaussians, camera))


@pytest.mark.usefixtures("each_rasterizer")
def test_backproject_is_the_transpose_of_blend(tmp_path):
    camera = create_random_camera(1)
    view = compute_blend_weights(load_ball(tmp_path), camera)
    values = torch.rand(len(view.gaussian_ids), 3)
    image = torch.rand(camera.height, camera.width, 3)
    torch.testing.assert_close((view.blend(values) * image).sum(), (values * view.backproject(image)).sum())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("each_rasterizer")
def test_transmittance_cutoff_bounds_the_lost_alpha(seed, tmp_path):
    gaussians = load_ball(tmp_path)
    gaussians = replace(gaussians, opacity_logits=gaussians.opacity_logits + 3)
    camera = create_random_camera(seed)
    full_view = compute_blend_weights(gaussians, camera)
    truncated_view = compute_blend_weights(gaussians, camera, transmittance_cutoff=0.1)
    lost_alpha = full_view.alpha - truncated_view.alpha
    assert lost_alpha.min() > -1e-6
    assert 0.05 < lost_alpha.max() <= 0.1
    assert len(truncated_view.weights) < len(full_view.weights)


@pytest.mark.parametrize("transmittance_cutoff", [0, 0.1])
def test_both_rasterizers_find_the_same_intersections(transmittance_cutoff, tmp_path):
    gaussians = load_ball(tmp_path, create_ball_columns(2000, size=0.15)).map(torch.Tensor.double)
    camera = create_random_camera(2)
    projected = project_gaussians(gaussians, camera)

    def compute_dense_weights(rasterizer):
        pixel_ids, projected_ids, weights = rasterizer.find_intersections(projected, camera, transmittance_cutoff)
        matrix = weights.new_zeros(camera.height * camera.width, len(gaussians))
        return matrix.index_put_((pixel_ids, projected_ids), weights)

    actual = compute_dense_weights(numba_backend)
    torch.testing.assert_close(actual, compute_dense_weights(torch_backend), atol=1e-5, rtol=0)


@pytest.mark.usefixtures("each_rasterizer")
def test_camera_that_faces_away_renders_the_background(tmp_path):
    camera = Camera.from_look_at(np.array([0, 0, 5.0]), np.array([0, 0, 9.0]), UP, size=20)
    image, alpha = render(load_ball(tmp_path), camera, (1, 0.5, 0))
    assert not alpha.any()
    assert (image == torch.tensor([1, 0.5, 0])).all()


@pytest.mark.usefixtures("each_rasterizer")
def test_extreme_values_give_finite_images_and_gradients(tmp_path):
    columns = drop_columns(create_ball_columns(), "scale_2")
    columns["opacity"][:20] = np.inf
    columns["opacity"][20:30] = -np.inf
    columns["x"][40] = np.nan
    columns["scale_0"][41] = -np.inf
    columns["scale_1"][42] = 30
    columns["y"][43] = 1e15
    for index in range(4):
        columns[f"rot_{index}"][50] = 0
    gaussians = load_ball(tmp_path, columns).map(torch.Tensor.requires_grad_)
    image, _ = render(gaussians, create_random_camera(0))
    gradients = torch.autograd.grad(image.sum(), list(gaussians.parameters().values()))
    assert image.max() > 0.3
    assert all(tensor.isfinite().all() for tensor in (image, *gradients))


def test_mip_splatting_filter_is_applied_to_scales_and_opacity(tmp_path):
    columns = create_ball_columns(1)
    columns |= {f"scale_{axis}": np.log(np.float32([0.3])) for axis in range(3)}
    columns |= {"opacity": np.float32([0]), "filter_3D": np.float32([0.4])}
    gaussians = load_ball(tmp_path, columns)
    assert gaussians.log_scales.exp()[0].tolist() == pytest.approx([0.5] * 3)
    assert float(gaussians.opacity_logits.sigmoid()) == pytest.approx(0.5 * 0.6**3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("use_gsplat", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_cuda_images_and_gradients_match_the_cpu(seed, use_gsplat, tmp_path, monkeypatch):
    if not use_gsplat:
        monkeypatch.setattr(gsplat_backend, "get_gsplat_unavailable_reason", lambda: "no compiler")
    elif gsplat_backend.get_gsplat_unavailable_reason():
        pytest.skip(gsplat_backend.get_gsplat_unavailable_reason())
    gaussians = load_ball(tmp_path, create_ball_columns(500, 3, seed), antialiased=seed == 2)
    gaussians = gaussians.map(torch.Tensor.requires_grad_)
    camera = create_random_camera(seed, orthographic=seed == 3)
    actual = render_rgba(gaussians.to("cuda"), camera).cpu()
    expected = render_rgba(gaussians, camera)
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
    blended_image = compute_blend_weights(gaussians.to("cuda"), camera).render_image().cpu()
    torch.testing.assert_close(blended_image, expected[..., :3], atol=0.01, rtol=0)

    parameters = list(gaussians.parameters().values())
    actual_grads = torch.autograd.grad(actual.square().sum(), parameters)
    expected_grads = torch.autograd.grad(expected.square().sum(), parameters)
    for actual_grad, expected_grad in zip(actual_grads, expected_grads, strict=True):
        assert (actual_grad - expected_grad).norm() < 0.02 * expected_grad.norm()
