"""The default method: a gray perturbation of the base colors that minimizes the objective at a fixed visibility.

Each step renders a batch of tiles, computes the gradients of the objective and of the visibility, takes an RMSprop step
on the offsets, clamps them to the budget, and rescales them toward the limits of PSNR and LPIPS.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...engine.phase import Iterations, Phase, StateDict
from ...ops.knn import KnnSmoother
from ...rendering import BlendWeights, compute_blend_weights_batch
from ..base import Perturbation, ProtectionContext, ProtectionMethod
from ..color_perturbation import ColorPerturbation, backproject_gradient, compute_channel_mean
from ..objectives import compute_gradient
from ..perceptual_penalty import blur_within_asset
from ..tile_batch import TileBatch
from ..visibility import VisibilityController, measure_visibility

_TRANSMITTANCE_CUTOFF = 0.02  # the Gaussians behind it are skipped, which saves two fifths of the work
_LARGE_RESOLUTION = 384  # pixels: above it, `large_view_min_zoom` applies
_SHORT_RUN_STEP_COUNT = 8  # a shorter run raises its learning rate by the square root of the ratio
_BALANCE_EMA_DECAY = 0.8  # of the adversarial gain and the penalty cost
_LOWPASS_SIGMA = 6.0  # pixels: the blur that keeps the low frequencies
_MIN_PENALTY_COST = 1e-30
_MAX_RELATIVE_GRADIENT_RMS = 2  # caps a Gaussian's gradient RMS, relative to the mean, in the step size
FINAL_BATCH_COUNT = 4  # tile batches on which the final visibility is measured


@dataclass(frozen=True)
class BakedConfig:
    """The hyperparameters of `BakedMethod`. Color amounts are fractions of the budget."""

    min_zoom: float = 0.8
    max_zoom: float = 1.4
    large_view_min_zoom: float = 0.6  # a perturbation transfers to closer views, but not to more distant ones
    gray_background_probability: float = 0.4  # that a tile has a gray background instead of a black one
    resample_probability: float = 0.4  # that a tile loses its highest frequencies
    smoothing_probability: float = 0.15  # that a tile's colors are averaged with their neighbors', as by an attacker
    initial_amplitude: float = 0.25  # of the noise that the offsets start from
    learning_rate: float = 0.26  # at the first step of a long run
    final_lr_factor: float = 0.2  # the last learning rate, relative to the first
    ema_decay: float = 0.8  # of each Gaussian's mean squared gradient
    low_frequency_weight: float = 1.0  # scales the low frequencies of the objective's gradient


class BakedMethod(ProtectionMethod, Phase):
    """Optimizes a `ColorPerturbation` against a VAE encoder, in a single phase."""

    name = "baking within limits"

    def __init__(self, context: ProtectionContext, config: BakedConfig = BakedConfig()) -> None:
        self._context = context
        self._config = config
        self._colors = ColorPerturbation(context, config.initial_amplitude, config.ema_decay)
        self._smoother = context.smoother
        self._visibility = VisibilityController(context.limits)
        short_run_factor = max(1, (_SHORT_RUN_STEP_COUNT / context.step_count) ** 0.5)
        self._initial_learning_rate = context.budget * config.learning_rate * short_run_factor
        # These two are moving averages over the steps.
        self._adversarial_gain = 0.0
        self._penalty_cost = _MIN_PENALTY_COST
        self.step_count = context.step_count
        self.perturbation = Perturbation(color_offsets=self._colors.offsets)

    @property
    def phases(self) -> list[Phase]:
        return [self]

    def step(self, index: int) -> Iterations:
        config = self._config
        batch = self._sample_batch()
        image = batch.render(self._colors)  # [H, W, 3]
        error = image - batch.original

        smoothers = self._sample_smoothers(len(batch.views))
        smoothed_image = self._smooth_tiles(batch, image, smoothers)
        adversarial_gradient = self._compute_adversarial_gradient(batch, smoothed_image)

        penalty_gradient, rescale_factor = self._assess_visibility(batch, image)
        penalty_gradient *= self._update_penalty_weight(
            gain=-float((adversarial_gradient * (smoothed_image - batch.original)).sum()),
            cost=float((penalty_gradient * error).sum()),
        )

        learning_rate = self._initial_learning_rate * (1 - (1 - config.final_lr_factor) * index / self.step_count)
        adversarial_tiles = batch.split_tiles(adversarial_gradient)
        penalty_tiles = batch.split_tiles(penalty_gradient)
        for tile, view in enumerate(batch.views):
            gradient = self._backproject_gradients(view, smoothers[tile], adversarial_tiles[tile], penalty_tiles[tile])
            self._update_offsets(tile, view, gradient, learning_rate)

        self._colors.rescale(rescale_factor)
        yield None

    def finalize(self) -> Perturbation:
        """Measure the visibility on new views, and scale the perturbation down if it exceeds a limit."""
        self._colors.add_dither(self._context)
        distances = []
        for _ in range(min(FINAL_BATCH_COUNT, self.step_count)):
            batch = self._sample_batch()
            distances.append(torch.stack(measure_visibility(batch, batch.render(self._colors), self._context.vgg)))
        excess = float(self._visibility.compute_excesses(torch.stack(distances).mean(0).cpu()).max())
        self._colors.rescale(min(math.exp(-excess), 1))
        return self.perturbation

    def state_dict(self) -> StateDict:
        averages = {"adversarial_gain": self._adversarial_gain, "penalty_cost": self._penalty_cost}
        return self._context.state_dict() | self._colors.state_dict() | self._visibility.state_dict() | averages

    def load_state_dict(self, state: StateDict) -> None:
        self._context.load_state_dict(state)
        self._colors.load_state_dict(state)
        self._visibility.load_state_dict(state)
        self._adversarial_gain = float(state["adversarial_gain"])
        self._penalty_cost = float(state["penalty_cost"])

    def _sample_batch(self) -> TileBatch:
        context = self._context
        config = self._config
        is_large = context.camera_sampler.resolution > _LARGE_RESOLUTION
        min_zoom = config.large_view_min_zoom if is_large else config.min_zoom
        cameras = context.camera_sampler.sample_tile_cameras((min_zoom, config.max_zoom))
        views = compute_blend_weights_batch(context.gaussians, cameras, context.device, _TRANSMITTANCE_CUTOFF)
        return TileBatch(views, context.camera_sampler.grid_size)

    def _sample_smoothers(self, tile_count: int) -> list[KnnSmoother | None]:
        """Return, for each tile, the neighbor graph over which its colors are smoothed, or None."""
        tile_mask = self._context.rng.random(tile_count) < self._config.smoothing_probability
        return [self._smoother if is_smoothed else None for is_smoothed in tile_mask]

    def _smooth_tiles(self, batch: TileBatch, image: Tensor, smoothers: list[KnnSmoother | None]) -> Tensor:
        """Return `image` [H, W, 3], with each tile that has a smoother rendered again from smoothed offsets."""
        tiles = batch.split_tiles(image)
        for tile, (view, smoother) in enumerate(zip(batch.views, smoothers, strict=True)):
            if smoother is not None:
                tiles[tile] = view.render_image(smoother.smooth_values(self._colors.offsets, view.gaussian_ids))
        return batch.join_tiles(tiles)

    def _compute_adversarial_gradient(self, batch: TileBatch, image: Tensor) -> Tensor:
        """Return the objective's unit-norm gradient [H, W, 3], with augmentations that imitate an attacker."""
        config = self._config
        gray_levels, background_draws, resample_draws = self._context.rng.random((3, len(batch.views)))
        has_gray_background = background_draws < config.gray_background_probability
        background = batch.render_background(gray_levels * has_gray_background)
        resample_mask = resample_draws < config.resample_probability

        def augment_image(image: Tensor) -> Tensor:
            return batch.resample_tiles(image + background, resample_mask)

        loss_fn = self._context.objective(augment_image(batch.original), batch.alpha)
        gradient = compute_gradient(lambda image: loss_fn(augment_image(image)), image)
        if config.low_frequency_weight < 1:
            low_frequency = blur_within_asset(gradient * batch.alpha, batch.alpha, _LOWPASS_SIGMA)
            gradient = gradient - (1 - config.low_frequency_weight) * low_frequency
        return (gradient / gradient.norm()).nan_to_num(0, 0, 0)

    def _assess_visibility(self, batch: TileBatch, image: Tensor) -> tuple[Tensor, float]:
        """Return the penalty's gradient at `image` [H, W, 3], and the factor that scales the offsets to the limits."""
        image = image.detach().requires_grad_()
        visibility = measure_visibility(batch, image, self._context.vgg)
        (gradient,) = torch.autograd.grad(self._visibility.compute_penalty(visibility), image)
        return gradient, self._visibility.update_rescale_factor(visibility)

    def _update_penalty_weight(self, gain: float, cost: float) -> float:
        """Return the penalty weight at which scaling the perturbation up would gain as much as it costs.

        With this weight, a step changes the perturbation's pattern and not its amplitude.
        """
        self._adversarial_gain = _BALANCE_EMA_DECAY * self._adversarial_gain + gain
        self._penalty_cost = _BALANCE_EMA_DECAY * self._penalty_cost + cost
        return max(self._adversarial_gain, 0) / max(self._penalty_cost, _MIN_PENALTY_COST)

    def _backproject_gradients(
        self, view: BlendWeights, smoother: KnnSmoother | None, adversarial_gradient: Tensor, penalty_gradient: Tensor
    ) -> Tensor:
        """Return the gradient [V, 3] of the visible offsets, given both image gradients [h, w, 3] of one tile."""
        offsets = self._colors.get_visible_offsets(view)  # An earlier tile of the batch may have changed them.
        if smoother is None:
            return backproject_gradient(view, offsets, adversarial_gradient + penalty_gradient)
        gradient = smoother.backproject_gradient(
            backproject_gradient(view, offsets, adversarial_gradient), view.gaussian_ids
        )
        return gradient + backproject_gradient(view, offsets, penalty_gradient)

    def _compute_update(self, view: BlendWeights, gradient: Tensor, learning_rate: float) -> Tensor:
        """Return the step [V, C] to subtract from the visible offsets, given their `gradient` [V, C]."""
        gradient_rms = self._colors.update_gradient_rms(view, gradient)  # [V, 1]
        # The step is halfway between RMSprop and plain gradient descent, so barely visible Gaussians move less.
        relative_rms = (gradient_rms / gradient_rms.mean()).clamp_max(_MAX_RELATIVE_GRADIENT_RMS)
        return gradient * (learning_rate / gradient_rms * relative_rms.sqrt())

    def _update_offsets(self, tile: int, view: BlendWeights, gradient: Tensor, learning_rate: float) -> None:
        """Take one step along the gray part of `gradient` [V, 3]. LPIPS alone would allow pink and green blotches."""
        update = self._compute_update(view, compute_channel_mean(gradient), learning_rate)  # [V, 1]
        self._colors.set_visible_gray_offsets(view, self._colors.get_visible_offsets(view) - update)
