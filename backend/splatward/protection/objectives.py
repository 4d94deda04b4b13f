"""The adversarial losses against a VAE's encoder (AdLift eq. 8 and 9)."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from splatward_core.settings.protection_methods import LossLayer

from ..models.vae_encoder import VaeEncoder
from ..ops.image import resize_image
from .target_pattern import create_target_pattern

LossFn = Callable[[Tensor], Tensor]  # maps an image [H, W, 3] to a scalar to minimize
Objective = Callable[[Tensor, Tensor], LossFn]  # maps a view's original image and alpha to the loss for that view

# The exponent of each latent cell's squared distance. Below 1, a few cells cannot take the whole budget.
_INNER_LAYER_EXPONENT = 0.7
# These keep the gradient of that power finite at zero distance. The first is a fraction of the mean distance.
_RELATIVE_DISTANCE_OFFSET = 0.05
_DISTANCE_EPSILON = 1e-12


def compute_gradient(loss_fn: LossFn, image: Tensor) -> Tensor:
    """Return the gradient of `loss_fn` at `image`."""
    image = image.detach().requires_grad_()
    return torch.autograd.grad(loss_fn(image), image)[0]


def _create_distance_loss(
    encode: Callable[[Tensor], Tensor], reference: Tensor, coverage: Tensor, exponent: float = 1
) -> LossFn:
    """Return a loss that measures the distance between an image's encoding and `reference` [C, h, w].

    Cells are weighted by the asset's `coverage` [h, w], because an attacker can replace the background.
    """
    cell_weights = coverage / coverage.sum().clamp_min(1)

    def compute_loss(image: Tensor) -> Tensor:
        distances = (encode(image) - reference.to(image.device)).square().mean(0)  # [h, w]
        if exponent != 1:
            mean_distance = (distances.detach() * cell_weights).sum()
            distances = (distances + _RELATIVE_DISTANCE_OFFSET * mean_distance + _DISTANCE_EPSILON) ** exponent
        return (distances * cell_weights).sum()

    return compute_loss


def create_untargeted_objective(encoder: VaeEncoder, loss_layer: LossLayer = LossLayer.LATENTS) -> Objective:
    """Return the objective that moves a view's encoding at `loss_layer` away from the original's (eq. 8)."""
    encode: Callable[[Tensor], Tensor] = encoder
    exponent: float = 1
    if loss_layer is LossLayer.INNER:
        encode = encoder.compute_inner_features
        exponent = _INNER_LAYER_EXPONENT

    def create_loss(original: Tensor, alpha: Tensor) -> LossFn:
        compute_distance = _create_distance_loss(
            encode, encode(original.detach()), encoder.compute_latent_coverage(alpha), exponent
        )
        return lambda image: -compute_distance(image)

    return create_loss


def encode_target_pattern(encoder: VaeEncoder) -> Tensor:
    """Return the mean latent [C, 1, 1] of the default target.

    A surface meets the pattern at another offset in every view. The mean squared distance over all offsets is the
    squared distance to the mean plus a constant, so this target gives the same gradient without the sampling noise.
    """
    return encoder(create_target_pattern()).mean((1, 2), keepdim=True)


def create_targeted_objective(encoder: VaeEncoder, target_image: Tensor | None) -> Objective:
    """Return the objective that moves a view's latents toward those of `target_image` [H, W, 3] (eq. 9).

    The target is stretched over each view. If it is None, `encode_target_pattern` gives the latents.
    """

    @functools.cache
    def encode_target(height: int, width: int) -> Tensor:
        if target_image is None:
            return encode_target_pattern(encoder)
        return encoder(resize_image(target_image, height, width))

    def create_loss(original: Tensor, alpha: Tensor) -> LossFn:
        return _create_distance_loss(
            encoder, encode_target(*original.shape[:2]), encoder.compute_latent_coverage(alpha)
        )

    return create_loss


class RoundRobinObjective:
    """Uses the next of `objectives` for each view, so a step costs one gradient and no encoder's scale dominates."""

    def __init__(self, objectives: Sequence[Objective]) -> None:
        self._objectives = objectives
        self.order = list(range(len(objectives)))  # the next objective's index comes first

    def set_order(self, order: Sequence[int]) -> None:
        """Restore `order` from a checkpoint."""
        if sorted(order) != sorted(self.order):
            raise ValueError(f"order={order} is not a permutation of the {len(self.order)} objectives.")
        self.order = list(order)

    def __call__(self, original: Tensor, alpha: Tensor) -> LossFn:
        index = self.order.pop(0)
        self.order.append(index)
        return self._objectives[index](original, alpha)
