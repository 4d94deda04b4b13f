"""Reimplementations of the AdLift paper's other baselines. docs/benchmarks.md lists the differences."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from splatward.models.vgg import load_vgg
from splatward.protection.base import ProtectionContext
from splatward.protection.objectives import LossFn
from splatward.rendering import Gaussians, compute_blend_weights, render
from splatward_core import Camera, EditSettings

_MESSAGE_BIT_COUNT = 16
_WHITENING_VIEW_COUNT = 96
_COVARIANCE_RIDGE = 0.01  # relative to the mean variance
_VGG_STAGE_COUNT = 2
_GUARDSPLAT_LEARNING_RATE = 0.006
_MARKER_LEARNING_RATE = 0.03
_FISHER_VIEW_COUNT = 24
_FISHER_QUANTILE = 0.75  # the visible Gaussians with less Fisher information than this quantile are copied
_MARKER_OPACITY_FACTOR = 0.3


def add_uniform_noise(context: ProtectionContext) -> Gaussians:
    """Return the Gaussians with a uniform random offset within the budget added to each base color."""
    offsets = context.budget * context.sample_uniform(-1, 1, len(context.gaussians), 3)
    return context.gaussians.with_color_offsets(offsets)


class Watermark:
    """A random message and a frozen decoder: random projections of whitened VGG features, pooled over the asset."""

    def __init__(self, context: ProtectionContext) -> None:
        self._vgg = load_vgg(EditSettings.perceptual)
        cameras = [context.camera_sampler.sample_camera() for _ in range(_WHITENING_VIEW_COUNT)]
        features = torch.stack([self._pool_features(*render(context.gaussians, camera)) for camera in cameras])
        self._feature_mean = features.mean(0)  # [C]
        covariance = features.T.cov()
        ridge = _COVARIANCE_RIDGE * covariance.diag().mean() * torch.eye(len(covariance))
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance + ridge)
        whitening = eigenvectors / eigenvalues.sqrt()
        self._decoder = whitening @ context.sample_uniform(-1, 1, len(covariance), _MESSAGE_BIT_COUNT)  # [C, bits]
        self._decoder /= ((features - self._feature_mean) @ self._decoder).std(0)
        self._message = context.sample_uniform(-1, 1, _MESSAGE_BIT_COUNT).sign()

    def _pool_features(self, image: Tensor, alpha: Tensor) -> Tensor:
        """Return the mean VGG features [C] of `image` [H, W, 3], weighted by `alpha` [H, W, 1]."""
        pooled_features = []
        for features in islice(self._vgg.compute_unit_features(image), _VGG_STAGE_COUNT):
            weights = functional.adaptive_avg_pool2d(alpha.detach()[None, ..., 0], features.shape[1:])
            pooled_features.append((features * weights).sum((1, 2)) / weights.sum())
        return torch.cat(pooled_features).cpu()

    def _compute_margins(self, image: Tensor, alpha: Tensor) -> Tensor:
        """Return the margin [bits] of each bit, which is positive if the bit decodes correctly."""
        return self._message * ((self._pool_features(image, alpha) - self._feature_mean) @ self._decoder)

    def create_loss(self, original: Tensor, alpha: Tensor) -> LossFn:
        """Return the logistic loss of decoding the message. This method is an `Objective`."""
        return lambda image: functional.softplus(-self._compute_margins(image, alpha)).mean()

    def measure_bit_accuracy(self, gaussians: Gaussians, cameras: Sequence[Camera]) -> float:
        margins = torch.stack([self._compute_margins(*render(gaussians, camera)) for camera in cameras])
        return float((margins > 0).float().mean())


def _optimize_with_penalty(
    context: ProtectionContext,
    create_gaussians: Callable[[], Gaussians],
    parameters: list[Tensor],
    learning_rate: float,
    fidelity_weight: float,
) -> Gaussians:
    """Minimize the objective plus the weighted squared error with Adam. As in both originals, there is no budget."""
    optimizer = torch.optim.Adam(parameters, learning_rate, eps=1e-15)
    for _ in range(context.step_count):
        camera = context.camera_sampler.sample_camera()
        original, alpha = render(context.gaussians, camera)
        image, _ = render(create_gaussians(), camera)
        mean_squared_error = (image - original).square().sum() / (3 * alpha.sum())
        loss = context.objective(original, alpha)(image) + fidelity_weight * mean_squared_error
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return create_gaussians().map(Tensor.detach)


def run_guardsplat(context: ProtectionContext, fidelity_weight: float) -> Gaussians:
    """Optimize offsets to all SH coefficients of every Gaussian, including its base color."""
    original = context.gaussians
    color_offsets = (context.sample_uniform(-1, 1, len(original), 3).to(original.device) / 100).requires_grad_()
    sh_offsets = torch.zeros_like(original.sh_rest, requires_grad=True)

    def create_gaussians() -> Gaussians:
        return replace(original.with_color_offsets(color_offsets), sh_rest=original.sh_rest + sh_offsets)

    parameters = [color_offsets, sh_offsets]
    return _optimize_with_penalty(context, create_gaussians, parameters, _GUARDSPLAT_LEARNING_RATE, fidelity_weight)


def run_gaussianmarker(context: ProtectionContext, fidelity_weight: float) -> Gaussians:
    """Optimize added copies of the Gaussians whose colors have the least Fisher information."""
    original = context.gaussians
    fisher = torch.zeros_like(original.opacity_logits)  # [N]
    for camera in context.camera_sampler.select_fixed_cameras(_FISHER_VIEW_COUNT):
        view = compute_blend_weights(original, camera)
        fisher.index_add_(0, view.gaussian_ids[view.local_gaussian_ids], view.weights.square())
    is_visible = fisher > 0
    is_uncertain = is_visible & (fisher < fisher[is_visible].quantile(_FISHER_QUANTILE))
    copies = original.take(is_uncertain.nonzero()[:, 0])
    opacities = _MARKER_OPACITY_FACTOR * copies.opacity_logits.sigmoid()
    copies = replace(copies, opacity_logits=opacities.logit(1e-6))
    parameters = [copies.base_colors.requires_grad_(), copies.opacity_logits.requires_grad_()]
    return _optimize_with_penalty(
        context, lambda: original.concatenate(copies), parameters, _MARKER_LEARNING_RATE, fidelity_weight
    )
