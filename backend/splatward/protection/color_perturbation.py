"""Bounded offsets to the base colors of the existing Gaussians, with the state of their RMSprop optimizer.

A pixel is a blend of colors whose weights sum to at most 1, so an L∞ bound on the offsets also bounds every pixel from
every camera. The blend is linear, so one transposed product takes an image gradient back to the Gaussians.
"""

import numpy as np
import torch
from torch import Tensor

from ..engine.phase import StateDict
from ..engine.state_loading import load_tensors
from ..rendering import BlendWeights
from ..rendering.rasterizers.compilation import compile_kernel
from ..rendering.sparse import gather_rows, scatter_rows
from .base import ProtectionContext

# Each limit is a random fraction of the budget, at least this. Offsets of exactly ± the budget could be recovered from
# a scan that has only 256 values per channel.
_MIN_LIMIT_FRACTION = 0.85
# As a fraction of the budget. In such a scan, an offset that three channels shared exactly could be recovered too.
_DITHER_AMPLITUDE = 0.04
_RMS_EPSILON = 1e-12


class ColorPerturbation:
    """The `offsets` [N, 3]. A method that takes a `view` works on the V Gaussians that are visible in it."""

    def __init__(self, context: ProtectionContext, initial_amplitude: float, ema_decay: float) -> None:
        """Start from gray noise of `initial_amplitude` times the limit: the untargeted loss has no gradient at zero."""
        gaussian_count = len(context.gaussians)
        device = context.device
        self._ema_decay = ema_decay
        limit_fractions = context.sample_uniform(_MIN_LIMIT_FRACTION, 1, gaussian_count, 3)
        self._limits = (context.budget * limit_fractions).to(device)  # [N, 3]
        noise = context.sample_uniform(-initial_amplitude, initial_amplitude, gaussian_count, 1).to(device)
        self.offsets = self._limits * noise  # [N, 3]
        self._median_scales = context.gaussians.log_scales.median(1).values.exp().to(device)  # [N]
        self._mean_squared_gradients = torch.zeros_like(self.offsets[:, :1])  # [N, 1], zero until first visible

    def state_dict(self) -> StateDict:
        return {"offsets": self.offsets, "squares": self._mean_squared_gradients}

    def load_state_dict(self, state: StateDict) -> None:
        load_tensors(self.state_dict(), state)

    def get_visible_offsets(self, view: BlendWeights) -> Tensor:
        """Return a copy [V, 3] of the offsets."""
        return gather_rows(self.offsets, view.gaussian_ids)

    def set_visible_offsets(self, view: BlendWeights, visible_offsets: Tensor) -> None:
        """Store `visible_offsets` [V, 3], clamped to the budget."""
        scatter_rows(self.offsets, view.gaussian_ids, self.clamp_to_budget(view, visible_offsets))

    def set_visible_gray_offsets(self, view: BlendWeights, visible_offsets: Tensor) -> None:
        """Store the mean of the channels of `visible_offsets` [V, 3] in all three, clamped to the budget."""
        self.set_visible_offsets(view, compute_channel_mean(visible_offsets))

    def clamp_to_budget(self, view: BlendWeights, visible_offsets: Tensor) -> Tensor:
        """Return `visible_offsets` [V, 3] clamped to their limits."""
        limits = gather_rows(self._limits, view.gaussian_ids)
        return visible_offsets.clamp(-limits, limits)

    def update_gradient_rms(self, view: BlendWeights, gradient: Tensor) -> Tensor:
        """Add `gradient` [V, 3] to RMSprop's moving average, and return the RMS [V, 1] that the channels share."""
        current = compute_channel_mean(gradient.square())
        previous = gather_rows(self._mean_squared_gradients, view.gaussian_ids)
        average = torch.where(previous > 0, current.lerp(previous, self._ema_decay), current)
        scatter_rows(self._mean_squared_gradients, view.gaussian_ids, average)
        return average.sqrt() + _RMS_EPSILON

    def compute_inverse_pixel_widths(self, view: BlendWeights) -> Tensor:
        """Return [V, 1] 1 / each Gaussian's width in pixels. A wide Gaussian's offset is a low-frequency error."""
        return (view.pixel_sizes / self._median_scales.index_select(0, view.gaussian_ids))[:, None]

    def add_dither(self, context: ProtectionContext) -> None:
        """Add faint, independent noise to each channel of each offset."""
        noise = context.sample_uniform(-_DITHER_AMPLITUDE, _DITHER_AMPLITUDE, *self.offsets.shape)
        self.offsets.add_(context.budget * noise.to(self.offsets.device))
        self.offsets.clamp_(-self._limits, self._limits)

    def rescale(self, factor: float) -> None:
        """Multiply the offsets by `factor`, except those of Gaussians that no view has shown yet."""
        if self.offsets.is_cpu:  # The kernel makes one pass over the scene, where torch makes five.
            arrays = (self.offsets.numpy(), self._limits.numpy(), self._mean_squared_gradients.numpy())
            _rescale_offsets(*arrays, np.float32(factor))
            return
        self.offsets.mul_(torch.where(self._mean_squared_gradients > 0, factor, 1))
        self.offsets.clamp_(-self._limits, self._limits)


@compile_kernel
def _rescale_offsets(
    offsets: np.ndarray, limits: np.ndarray, mean_squared_gradients: np.ndarray, factor: float
) -> None:
    flat_offsets = offsets.reshape(-1)
    flat_limits = limits.reshape(-1)
    for row, mean_squared_gradient in enumerate(mean_squared_gradients.reshape(-1)):
        row_factor = factor if mean_squared_gradient > 0 else np.float32(1)
        for channel in range(3):
            index = np.uint64(3 * row + channel)
            flat_offsets[index] = min(max(row_factor * flat_offsets[index], -flat_limits[index]), flat_limits[index])


def compute_channel_mean(values: Tensor) -> Tensor:
    """Return the mean [V, 1] of the columns of `values` [V, C]. On a CPU, `mean` is several times slower for so few."""
    first, *others = values.split(1, dim=1)
    return sum(others, first) / values.shape[1]


def backproject_gradient(view: BlendWeights, visible_offsets: Tensor, image_gradient: Tensor) -> Tensor:
    """Return the gradient [V, 3] of `visible_offsets`, given `image_gradient` [H, W, 3]."""
    gradient = view.backproject(image_gradient).nan_to_num_(0, 0, 0)
    is_unclamped = view.colors + visible_offsets > 0  # The renderer clamps colors at zero, where the gradient is zero.
    return gradient.mul_(is_unclamped)
