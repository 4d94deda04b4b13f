"""The `baked` method for the segmentation objective.

SAM is robust to high-frequency noise. It is misled by patches that resemble an object from every direction, so this
variant uses whole views, momentum and a larger RMS error.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...engine.phase import Iterations, Phase, StateDict
from ...engine.state_loading import load_tensors
from ...rendering import BlendWeights, compute_blend_weights
from ..base import Perturbation, ProtectionContext, ProtectionMethod
from ..color_perturbation import ColorPerturbation, backproject_gradient
from ..objectives import compute_gradient
from ..perceptual_penalty import clamp_chroma, compute_excess_chroma, compute_perceptual_penalty


@dataclass(frozen=True)
class BakedSegmentationConfig:
    """The hyperparameters of `BakedSegmentationMethod`. Color amounts are fractions of the budget."""

    initial_amplitude: float = 0.1  # of the noise that the offsets start from
    max_learning_rate: float = 0.45
    # The first learning rate is this over the square root of the step count. SAM's gradient is mostly noise from view
    # to view, which a longer run should average.
    lr_scale: float = 4
    final_lr_factor: float = 0.3  # the last learning rate, relative to the first
    ema_decay: float = 0.9  # of each Gaussian's mean squared gradient
    momentum: float = 0.8
    target_rms: float = 0.3  # the RMS error on the asset's pixels
    min_penalty_weight: float = 0.002
    max_penalty_weight: float = 0.02
    penalty_adaptation_exponent: float = 0.2  # of the ratio of the RMS error to its target, applied at each step
    luma_weight: float = 1.5  # of the low-frequency luma error
    chroma_weight: float = 4  # of the low-frequency chroma error
    max_low_frequency_chroma: float = 0.5  # a third of it is also allowed to each Gaussian, however wide
    lowpass_sigma: float = 0.015  # as a fraction of the resolution
    max_chroma_width: float = 0.05  # as a fraction of the resolution: a wider Gaussian gets a lower chroma limit
    max_resolution: int = 160  # pixels: the two lengths above stop growing at this resolution


class BakedSegmentationMethod(ProtectionMethod, Phase):
    """Optimizes a `ColorPerturbation` against SAM, in a single phase."""

    name = "painting decoys"  # stored in checkpoints

    def __init__(self, context: ProtectionContext, config: BakedSegmentationConfig = BakedSegmentationConfig()) -> None:
        self._context = context
        self._config = config
        self._colors = ColorPerturbation(context, config.initial_amplitude, config.ema_decay)
        resolution = min(context.camera_sampler.resolution, config.max_resolution)
        self._lowpass_sigma = config.lowpass_sigma * resolution
        self._max_chroma_width = config.max_chroma_width * resolution
        self._mean_gradients = torch.zeros_like(self._colors.offsets)  # [N, 3]
        # The weight starts at the geometric mean of its bounds.
        self._penalty_weight = torch.tensor([config.min_penalty_weight, config.max_penalty_weight]).prod().sqrt()
        relative_learning_rate = min(config.max_learning_rate, config.lr_scale / context.step_count**0.5)
        self._initial_learning_rate = context.budget * relative_learning_rate
        self.step_count = context.step_count
        self.perturbation = Perturbation(color_offsets=self._colors.offsets)

    @property
    def phases(self) -> list[Phase]:
        return [self]

    def step(self, index: int) -> Iterations:
        context = self._context
        config = self._config
        view = compute_blend_weights(context.gaussians, context.camera_sampler.sample_camera(), context.device)
        offsets = self._colors.get_visible_offsets(view)  # [V, 3]
        original = view.render_image()
        image = view.render_image(offsets)
        error = (image - original) / context.budget
        value_count = 3 * view.alpha.sum().clamp_min(1)

        adversarial_gradient = compute_gradient(context.objective(original, view.alpha), image)
        adversarial_gradient = adversarial_gradient / adversarial_gradient.norm()
        penalty_gradient = self._penalty_weight * self._compute_penalty_gradient(error) / value_count.sqrt()
        gradient = backproject_gradient(view, offsets, adversarial_gradient + penalty_gradient)
        mean_gradient = gradient.lerp(self._mean_gradients[view.gaussian_ids], config.momentum)
        self._mean_gradients[view.gaussian_ids] = mean_gradient

        learning_rate = self._initial_learning_rate * (1 - (1 - config.final_lr_factor) * index / self.step_count)
        offsets = offsets - learning_rate * mean_gradient / self._colors.update_gradient_rms(view, gradient)
        offsets = self._colors.clamp_to_budget(view, offsets)
        self._colors.set_visible_offsets(view, self._limit_chroma(view, offsets, original))

        rms_error = float(error.norm() / value_count.sqrt())
        self._penalty_weight.mul_((rms_error / config.target_rms) ** config.penalty_adaptation_exponent)
        self._penalty_weight.clamp_(config.min_penalty_weight, config.max_penalty_weight)
        yield None

    def state_dict(self) -> StateDict:
        return self._context.state_dict() | self._colors.state_dict() | self._get_optimizer_tensors()

    def load_state_dict(self, state: StateDict) -> None:
        self._context.load_state_dict(state)
        self._colors.load_state_dict(state)
        load_tensors(self._get_optimizer_tensors(), state)

    def _get_optimizer_tensors(self) -> dict[str, Tensor]:
        return {"slopes": self._mean_gradients, "penalty": self._penalty_weight}

    def _compute_penalty_gradient(self, error: Tensor) -> Tensor:
        penalty_fn = partial(
            compute_perceptual_penalty,
            lowpass_sigma=self._lowpass_sigma,
            luma_weight=self._config.luma_weight,
            chroma_weight=self._config.chroma_weight,
        )
        return compute_gradient(penalty_fn, error)

    def _limit_chroma(self, view: BlendWeights, offsets: Tensor, original: Tensor) -> Tensor:
        """Limit the chroma of `offsets` [V, 3], first per Gaussian and then in the low frequencies of the render."""
        budget = self._context.budget
        max_chroma = self._config.max_low_frequency_chroma
        width_factors = (self._max_chroma_width * self._colors.compute_inverse_pixel_widths(view)).square()
        offsets = clamp_chroma(offsets, budget * width_factors.clamp_min(max_chroma / 3))
        error = view.render_image(offsets) - original
        excess_sigma = self._lowpass_sigma * 2 / 3  # a narrower blur than the penalty's
        excess_chroma = compute_excess_chroma(error, view.alpha, excess_sigma, max_chroma * budget)
        return offsets - view.compute_weighted_mean(excess_chroma)
