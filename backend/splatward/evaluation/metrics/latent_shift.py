"""The strength of a protection: how far it moves the VAE latents of the asset's renders, compared with noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ...models.vae_encoder import VaeEncoder
from ...rendering import Gaussians
from ..reference_views import BLACK, ReferenceViews, compute_coverage_mask

# Relative to the variance of the latents. A smaller shift is rounding error, however it compares with the noise's.
_MIN_RELATIVE_SHIFT = 0.004
_MIN_SHIFT = 1e-9  # avoids a division by zero
SIGNIFICANCE_Z_SCORE = 3


@dataclass(frozen=True)
class StrengthMetrics:
    """The latent shift of a change and of its noise baseline. The field names are keys of reports and job summaries."""

    latent_shift: float  # the mean squared difference of the unscaled latents, over the asset's cells
    noise_shift: float  # the same for the noise baseline, at equal PSNR
    times_noise: float  # the ratio of the two, or the ratio of their median cells if that is smaller
    beyond_chance: bool  # whether the change beats the noise significantly, over the cells


def compute_latent_shift(latents: Tensor, reference_latents: Tensor) -> float:
    """Return the mean squared difference between two tensors of latents."""
    return float((latents - reference_latents).square().mean())


def is_significantly_greater(shifts: Tensor, noise_shifts: Tensor) -> bool:
    """Return whether a sign test finds `shifts` [L] above `noise_shifts` [L] in more than half of the cells."""
    win_fraction = (shifts > noise_shifts).float().mean()
    standard_error = 0.5 / len(shifts) ** 0.5
    return bool(win_fraction > 0.5 + SIGNIFICANCE_Z_SCORE * standard_error)


class LatentShiftEvaluator(ReferenceViews):
    """Adds the latents of the original's renders to `ReferenceViews`. It calls `on_step` after each encoded image."""

    def __init__(
        self,
        original: Gaussians,
        cameras: Sequence[Camera],
        encoder: VaeEncoder,
        on_step: Callable[[], None] = lambda: None,
        background: Sequence[float] = BLACK,
    ) -> None:
        super().__init__(original, cameras, background)
        self._encoder = encoder
        self._on_step = on_step
        cell_alphas = torch.cat([encoder.compute_latent_coverage(alpha).flatten() for alpha in self.alphas])
        self._cell_mask = compute_coverage_mask(cell_alphas)
        self.latent_maps = self.encode_latent_maps(self.images)
        self.latents = self._select_cells(self.latent_maps)  # [C, L], for the L latent cells that the asset covers

    @torch.no_grad()
    def encode_latent_maps(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Return the latents [C, h, w] of each of `images`."""
        latent_maps = []
        for image in images:
            latent_maps.append(self._encoder(image))
            self._on_step()
        return latent_maps

    def encode_images(self, images: Sequence[Tensor]) -> Tensor:
        """Return the latents [C, L] of the asset's cells in `images`. The original's renders are not encoded again."""
        if all(map(torch.equal, images, self.images)):
            return self.latents
        return self._select_cells(self.encode_latent_maps(images))

    def measure_latent_shift(self, images: Sequence[Tensor]) -> float:
        """Return the latent shift of `images` from the original's renders."""
        return compute_latent_shift(self.encode_images(images), self.latents)

    def measure_strength(self, images: Sequence[Tensor], noise_baseline: Gaussians) -> StrengthMetrics:
        """Compare the latent shift of `images` with that of `noise_baseline` at equal PSNR."""
        latents = self.encode_images(images)
        noise_latents = latents  # If nothing has changed, noise of equal PSNR changes nothing either.
        if not latents.equal(self.latents):
            noise_latents = self.encode_images(self.render_at_matched_psnr(noise_baseline, images))
        return self.compare_latents(latents, noise_latents)

    def compare_latents(self, latents: Tensor, noise_latents: Tensor) -> StrengthMetrics:
        """Compare the shifts of a change's `latents` [C, L] and of its noise baseline's, from `encode_images`."""
        shifts = (latents - self.latents).square().mean(0)  # [L]
        noise_shifts = (noise_latents - self.latents).square().mean(0)
        min_noise_shift = max(_MIN_RELATIVE_SHIFT * float(self.latents.var()), _MIN_SHIFT)
        mean_ratio = shifts.mean() / noise_shifts.mean().clamp_min(min_noise_shift)
        # A few cells can dominate a mean, so by chance one noise sample's mean can be nearly twice another's.
        median_ratio = shifts.median() / noise_shifts.median().clamp_min(_MIN_SHIFT)
        return StrengthMetrics(
            latent_shift=float(shifts.mean()),
            noise_shift=float(noise_shifts.mean()),
            times_noise=float(min(mean_ratio, median_ratio)),
            beyond_chance=is_significantly_greater(shifts, noise_shifts),
        )

    def _select_cells(self, latent_maps: Sequence[Tensor]) -> Tensor:
        return torch.cat([latents.flatten(1) for latents in latent_maps], dim=1)[:, self._cell_mask]
