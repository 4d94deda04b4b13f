"""How much a change damages the VAE round trip of the asset's renders, which is the image that an editor starts from.

A latent shift rewards any visible change of texture, which the VAE encodes faithfully. So the latents are decoded, and
the damage is compared with that of noise which is equally visible by LPIPS.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...models.vae_decoder import VaeDecoder
from ...models.vgg import LPIPS_AMPLITUDE_EXPONENT, Vgg, compute_lpips_map
from ...rendering import Gaussians
from ..reference_views import amplify_difference
from .latent_shift import LatentShiftEvaluator

_MIN_LPIPS = 1e-6  # avoids a division by zero
_MAX_MATCHING_STEP_COUNT = 6
_MATCHING_TOLERANCE = 0.02  # of the logarithm of the ratio of the noise's LPIPS to the change's
# The bounds on the estimate of `LPIPS_AMPLITUDE_EXPONENT` for one noise sample.
_MIN_EXPONENT = 0.3
_MAX_EXPONENT = 2.0


@dataclass(frozen=True)
class DamageMetrics:
    """LPIPS distances over the asset's pixels. The field names are keys of reports and job summaries."""

    asset_lpips: float  # between the original and the changed render
    round_trip_damage: float  # between the round trips of those two
    noise_lpips: float  # between the original and the noise baseline, which is scaled to match `asset_lpips`
    noise_damage: float  # between the round trips of those two
    damage_gain: float  # `round_trip_damage` divided by `noise_damage`


@dataclass(frozen=True)
class RoundTrip:
    """The damage of a change, and the images [H, W, 3] of each view on which it was measured."""

    metrics: DamageMetrics
    original_images: Sequence[Tensor]
    changed_images: Sequence[Tensor]
    original_round_trips: Sequence[Tensor]
    changed_round_trips: Sequence[Tensor]


class AssetLpips:
    """Measures LPIPS from the images `references`, averaged over `asset_mask` [P], the pixels of all of them."""

    @torch.no_grad()
    def __init__(self, vgg: Vgg, references: Sequence[Tensor], asset_mask: Tensor) -> None:
        self._vgg = vgg
        self._asset_mask = asset_mask.cpu()
        self._reference_features = [list(vgg.compute_unit_features(image)) for image in references]

    @torch.no_grad()
    def measure_distance(self, images: Sequence[Tensor]) -> float:
        """Return the LPIPS distance of `images` from the references."""
        distances = []
        for image, reference_features in zip(images, self._reference_features, strict=True):
            features = self._vgg.compute_unit_features(image)
            distances.append(compute_lpips_map(reference_features, features, image.shape[:2]).flatten())
        return float(torch.cat(distances).cpu()[self._asset_mask].mean())


def match_lpips(
    lpips: AssetLpips, references: Sequence[Tensor], noise_images: Sequence[Tensor], target_lpips: float
) -> tuple[list[Tensor], float]:
    """Scale the error of `noise_images` to `target_lpips` by the secant method. Return them, and their LPIPS."""
    log_gain = 0.0
    exponent = LPIPS_AMPLITUDE_EXPONENT
    images = list(noise_images)
    distance = max(lpips.measure_distance(images), _MIN_LPIPS)
    for _ in range(_MAX_MATCHING_STEP_COUNT):
        log_error = math.log(max(target_lpips, _MIN_LPIPS) / distance)
        if abs(log_error) < _MATCHING_TOLERANCE:
            break
        log_step = log_error / exponent
        log_gain += log_step
        images = amplify_difference(references, noise_images, math.exp(log_gain))
        previous_distance = distance
        distance = max(lpips.measure_distance(images), _MIN_LPIPS)
        exponent = math.log(distance / previous_distance) / log_step
        exponent = min(max(exponent, _MIN_EXPONENT), _MAX_EXPONENT)
    return images, distance


class RoundTripEvaluator:
    """Decodes the original's latents in `views`. It calls `on_step` after each decoded image.

    It keeps no model, so that a protect job can hold it during training.
    """

    def __init__(
        self, views: LatentShiftEvaluator, decoder: VaeDecoder, on_step: Callable[[], None] = lambda: None
    ) -> None:
        self._views = views
        self._on_step = on_step
        self._original_round_trips = self._decode(decoder, views.latent_maps)

    def measure_damage(self, changed: Gaussians, noise_baseline: Gaussians, decoder: VaeDecoder, vgg: Vgg) -> RoundTrip:
        """Compare the round-trip damage of `changed` with that of `noise_baseline` at equal LPIPS."""
        views = self._views
        images = views.render_images(changed)
        if all(map(torch.equal, images, views.images)):
            metrics = DamageMetrics(asset_lpips=0, round_trip_damage=0, noise_lpips=0, noise_damage=0, damage_gain=0)
            return RoundTrip(metrics, views.images, images, self._original_round_trips, self._original_round_trips)

        render_lpips = AssetLpips(vgg, views.images, views.asset_mask)
        asset_lpips = render_lpips.measure_distance(images)
        noise_images = views.render_images(noise_baseline)
        noise_images, noise_lpips = match_lpips(render_lpips, views.images, noise_images, asset_lpips)

        round_trips = self._decode(decoder, views.encode_latent_maps(images))
        noise_round_trips = self._decode(decoder, views.encode_latent_maps(noise_images))
        round_trip_lpips = AssetLpips(vgg, self._original_round_trips, views.asset_mask)
        damage = round_trip_lpips.measure_distance(round_trips)
        noise_damage = round_trip_lpips.measure_distance(noise_round_trips)
        metrics = DamageMetrics(asset_lpips, damage, noise_lpips, noise_damage, damage / max(noise_damage, _MIN_LPIPS))
        return RoundTrip(metrics, views.images, images, self._original_round_trips, round_trips)

    def _decode(self, decoder: VaeDecoder, latent_maps: Sequence[Tensor]) -> list[Tensor]:
        images = []
        for latents in latent_maps:
            images.append(decoder(latents))
            self._on_step()
        return images
