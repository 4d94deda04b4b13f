"""The report's Survival section: the fraction of a protection that remains after each attack on it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.device import trim_heap
from ...engine.loop import TrainingLoop
from ...models import purifiers
from ...models.vae_encoder import load_encoder
from ...rendering import Gaussians
from ..attacks import gaussian_attacks, image_attacks
from ..context import EvaluationContext
from ..grades import UNPROTECTED, compute_grade
from ..metrics.latent_shift import LatentShiftEvaluator, compute_latent_shift
from ..reference_views import amplify_difference
from ..results import Metrics, NotMeasurableError, ReportImages, SectionResult, load_optional_model, try_section
from .strength import Condition, create_latent_shift_evaluator

logger = logging.getLogger(__name__)

ImageAttack = Callable[[Tensor], Tensor]
GaussianAttack = Callable[[Gaussians], Gaussians]

_STAGE_NAME = "Attacking the protection"
_MIN_MARGIN = 1e-9  # avoids a division by zero
_LANCZOS_NOISE_SIGMA = 0.05
_UPSCALER_NOISE_SIGMA = 0.1
_REFIT_STEP_DIVISOR = 5  # of the `update_steps` setting


class RenderTriplet(NamedTuple):
    """The images [H, W, 3] of three assets in the same views."""

    original: Sequence[Tensor]
    changed: Sequence[Tensor]
    noise: Sequence[Tensor]  # of the noise baseline, which has the changed asset's PSNR before an attack


class SplitEvaluator:
    """Measures the fraction of a protection that an attack leaves, in the views of `shift_evaluator`."""

    def __init__(self, shift_evaluator: LatentShiftEvaluator, changed: Gaussians, noise_baseline: Gaussians) -> None:
        self.shift_evaluator = shift_evaluator
        changed_images = shift_evaluator.render_images(changed)
        noise_images = shift_evaluator.render_images(noise_baseline)
        self._noise_gain = shift_evaluator.compute_matching_gain(noise_images, changed_images)
        self.unattacked = self.create_triplet(shift_evaluator.images, changed_images, noise_images)
        original_latents, changed_latents, noise_latents = map(shift_evaluator.encode_images, self.unattacked)
        self._unattacked_margin = self._compute_margin(original_latents, changed_latents, noise_latents)
        self.unattacked_strength = shift_evaluator.compare_latents(changed_latents, noise_latents)

    def apply_image_attack(self, attack: ImageAttack) -> RenderTriplet:
        """Apply `attack` to each image of the three assets."""
        return RenderTriplet(*([attack(image) for image in images] for images in self.unattacked))

    def render_triplet(self, original: Gaussians, changed: Gaussians, noise_baseline: Gaussians) -> RenderTriplet:
        """Render the three assets, each of which has already been attacked."""
        return self.create_triplet(*map(self.shift_evaluator.render_images, (original, changed, noise_baseline)))

    def measure_kept_fraction(self, attacked: RenderTriplet) -> Metrics:
        """Return the fraction of the margin that remains, and the attacked asset's PSNR against the original."""
        if all(map(torch.equal, chain(*attacked), chain(*self.unattacked))):
            kept_fraction = 1.0
        else:
            margin = max(self._compute_margin(*map(self.shift_evaluator.encode_images, attacked)), 0)
            kept_fraction = min(margin / max(self._unattacked_margin, _MIN_MARGIN), 1)
        return {"kept": kept_fraction, "asset_psnr": self.shift_evaluator.compute_asset_psnr(attacked.changed)}

    def create_triplet(self, original: list[Tensor], changed: list[Tensor], noise: list[Tensor]) -> RenderTriplet:
        """Combine the renders of the three assets, and scale the noise's error as before the attack."""
        return RenderTriplet(original, changed, amplify_difference(original, noise, self._noise_gain))

    def _compute_margin(self, original_latents: Tensor, changed_latents: Tensor, noise_latents: Tensor) -> float:
        """Return the change's latent shift minus the noise's. Only this margin counts as protection.

        An attack shifts the latents by itself, and quantization amplifies any difference, so the original and the
        noise are attacked too. An attack succeeds if it gets close to the original, either attacked or unattacked.
        """
        references = (original_latents, self.shift_evaluator.latents)

        def compute_min_shift(latents: Tensor) -> float:
            return min(compute_latent_shift(latents, reference) for reference in references)

        return compute_min_shift(changed_latents) - compute_min_shift(noise_latents)


SplitTriplets = dict[str, RenderTriplet]


class Attack(NamedTuple):
    """One row of the section."""

    id: str
    name: str
    run: Callable[[], SplitTriplets]  # may raise `NotMeasurableError`


class RobustnessBenchmark:
    """Lists the attacks, and measures them in every split at `resolution`, against the first encoder."""

    def __init__(self, context: EvaluationContext, resolution: int) -> None:
        self._context = context
        condition = Condition(resolution, context.settings.encoder[0])
        encoder = load_encoder(condition.encoder)
        self._evaluators = {}
        for split in context.cameras:
            shift_evaluator = create_latent_shift_evaluator(context, split, condition, encoder)
            self._evaluators[split] = SplitEvaluator(shift_evaluator, context.changed, context.noise_baseline)

    def require_margin(self) -> None:
        """Raise `NotMeasurableError` unless the change beats noise in these views, which are not the verdict's."""
        if compute_grade(self._evaluators["held_out"].unattacked_strength) == UNPROTECTED:
            raise NotMeasurableError("Its margin over noise is too small in the views that would be attacked.")

    def list_image_attacks(self) -> list[Attack]:
        """Return the attacks in 2D, in the order of the report's rows."""
        settings = self._context.settings

        def create_attack(attack_id: str, name: str, attack: ImageAttack) -> Attack:
            return Attack(attack_id, name, partial(self._attack_images, attack))

        attacks = []
        for quality in (85, 50) if settings.full else (85,):
            compress = partial(image_attacks.compress_jpeg, quality=quality)
            attacks.append(create_attack(f"jpeg_{quality}", f"JPEG at quality {quality}", compress))
        upscale = partial(self._purify_images, purifiers.load_upscaler, settings.upscaler, _UPSCALER_NOISE_SIGMA)
        purify = partial(self._purify_images, purifiers.load_diffpure, settings.purifier, noise_sigma=0)
        return [
            *attacks,
            create_attack("resize", "Resizing to half and back", image_attacks.downsample_and_upsample),
            create_attack("blur", "A blur of 1 pixel", image_attacks.blur_image),
            create_attack("noise_lanczos", "Noise, halving and Lanczos upscaling", _add_noise_and_resample),
            Attack("noise_diffusion_upscaler", "Noise, then a diffusion upscaler", upscale),
            Attack("diffusion_purification", "Diffusion purification", purify),
        ]

    def list_gaussian_attacks(self) -> list[Attack]:
        """Return the attacks in 3D, in the order of the report's rows."""

        def create_attack(attack_id: str, name: str, attack: GaussianAttack) -> Attack:
            return Attack(attack_id, name, partial(self._attack_assets, attack))

        strip = partial(gaussian_attacks.strip_added_gaussians, original=self._context.original)
        return [
            create_attack("quantize_colors", "8-bit colour", gaussian_attacks.quantize_colors),
            create_attack("drop_sh", "Dropping view-dependent colour (SH)", gaussian_attacks.drop_sh),
            create_attack("decimate", "Decimating to half", gaussian_attacks.decimate_gaussians),
            create_attack("strip_added", "Stripping added rows", strip),
            Attack("average_copies", "Averaging two copies", self._average_copies),
            create_attack("smooth_colors", "Smoothing colours among neighbours", self._smooth_colors),
            Attack("refit", "A refit from renders", self._refit_assets),
        ]

    def measure_attack(self, attack: Attack) -> SectionResult:
        """Run `attack`, and return its metrics in each split and its result in the first held-out view."""
        trim_heap()  # An attack may copy the asset.
        triplets = attack.run()
        metrics = {
            split: evaluator.measure_kept_fraction(triplets[split]) for split, evaluator in self._evaluators.items()
        }
        logger.debug("Robustness against attack %s: %s", attack.id, metrics)
        attacked_image = triplets["held_out"].changed[0]  # It is private, because it may be free of the protection.
        return SectionResult(metrics, ReportImages(private={f"attacks/{attack.id}": attacked_image}))

    def _attack_images(self, attack: ImageAttack) -> SplitTriplets:
        return {split: evaluator.apply_image_attack(attack) for split, evaluator in self._evaluators.items()}

    def _purify_images(self, load: Callable[[str], ImageAttack], model_name: str, noise_sigma: float) -> SplitTriplets:
        self._context.require_full_check()
        purify = load_optional_model(load, model_name)
        return self._attack_images(lambda image: purify(image_attacks.add_noise(image, noise_sigma)))

    def _render_splits(self, gaussians: Gaussians) -> dict[str, list[Tensor]]:
        return {split: item.shift_evaluator.render_images(gaussians) for split, item in self._evaluators.items()}

    def _render_assets(self, assets: Iterable[Gaussians]) -> SplitTriplets:
        """Render the three `assets`. If they are generated lazily, only one of them is in memory at a time."""
        original, changed, noise = map(self._render_splits, assets)
        return {
            split: evaluator.create_triplet(original[split], changed[split], noise[split])
            for split, evaluator in self._evaluators.items()
        }

    def _attack_assets(self, attack: GaussianAttack) -> SplitTriplets:
        context = self._context
        return self._render_assets(map(attack, (context.original, context.changed, context.noise_baseline)))

    def _average_copies(self) -> SplitTriplets:
        context = self._context
        if context.second_copy is None:
            raise NotMeasurableError("This needs a second copy, protected separately.")
        changed = gaussian_attacks.average_copies(context.changed, context.second_copy)
        second_noise_baseline = context.create_noise_baseline(context.second_copy)
        noise = gaussian_attacks.average_copies(context.noise_baseline, second_noise_baseline)
        return self._render_assets((context.original, changed, noise))

    def _create_smoother(self, gaussians: Gaussians) -> gaussian_attacks.ColorSmoother:
        cameras = [camera for evaluator in self._evaluators.values() for camera in evaluator.shift_evaluator.cameras]
        return gaussian_attacks.ColorSmoother(gaussians, cameras)

    @cached_property
    def _original_smoother(self) -> gaussian_attacks.ColorSmoother:
        return self._create_smoother(self._context.original)

    def _smooth_colors(self, gaussians: Gaussians) -> Gaussians:
        has_same_geometry = gaussians.has_same_geometry(self._context.original)
        smoother = self._original_smoother if has_same_geometry else self._create_smoother(gaussians)
        return smoother.smooth_colors(gaussians)

    def _refit_assets(self) -> SplitTriplets:
        context = self._context
        context.require_full_check()
        refit = partial(
            gaussian_attacks.refit_gaussians,
            cameras=context.attacker_cameras,
            step_count=context.settings.update_steps // _REFIT_STEP_DIVISOR,
            loop=TrainingLoop(context.progress),
        )
        return self._attack_assets(refit)


def evaluate_robustness(context: EvaluationContext, resolution: int) -> SectionResult:
    """Run every attack at `resolution`, where the protection beats noise."""
    context.progress.start_stage(_STAGE_NAME)
    benchmark = RobustnessBenchmark(context, resolution)
    benchmark.require_margin()
    groups = {"in_2d": benchmark.list_image_attacks(), "in_3d": benchmark.list_gaussian_attacks()}
    context.progress.start_stage(_STAGE_NAME, sum(len(attacks) for attacks in groups.values()))
    metrics: Metrics = {"resolution": resolution}
    images = ReportImages()
    for group, attacks in groups.items():
        metrics[group] = []
        for attack in attacks:
            result = try_section(benchmark.measure_attack, attack)
            metrics[group].append({"id": attack.id, "name": attack.name} | result.metrics)
            images.update(result.images)
            context.progress.advance()
    return SectionResult(metrics, images)


def _add_noise_and_resample(image: Tensor) -> Tensor:
    return image_attacks.downsample_and_upsample(image_attacks.add_noise(image, _LANCZOS_NOISE_SIGMA))
