"""Construction of a protection method and its context from the settings."""

import logging
import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from torch import Tensor

from splatward_core import ProtectSettings, Splats
from splatward_core.scene.camera_rig import CameraRig, sample_surface_points
from splatward_core.settings.protection_presets import STRENGTH_PRESETS

from ..models.sam.segmenter import load_segmenter
from ..models.vae_encoder import VaeEncoder, load_encoder
from ..models.vgg import MIN_LPIPS_RESOLUTION, load_vgg
from ..planning.proxy import SceneProxy
from ..planning.visible_surface import find_visible_surface
from ..rendering import Gaussians
from . import objectives
from .base import ProtectionContext, ProtectionMethod
from .batch_size import select_batch_size
from .camera_sampler import CameraSampler
from .methods.adlift import AdLiftMethod, Fit2DMethod, WarmAdLiftMethod
from .methods.baked import BakedConfig, BakedMethod
from .methods.baked_segmentation import BakedSegmentationMethod
from .methods.baked_v1 import BakedV1Method
from .segmentation_objective import create_segmentation_objective
from .visibility import scale_limits

logger = logging.getLogger(__name__)

# The keys are the names in the core's `METHOD_SPECS`. Each class takes a context and an optional config.
METHOD_CLASSES: dict[str, Callable[..., ProtectionMethod]] = {
    "baked": BakedMethod,
    "adlift": AdLiftMethod,
    "adlift-warm": WarmAdLiftMethod,
    "fit2d": Fit2DMethod,
}
# These replace a method's class for one objective. The keys are (method, objective).
_OBJECTIVE_VARIANTS: dict[tuple[str, str], Callable[..., ProtectionMethod]] = {
    ("baked", "segmentation"): BakedSegmentationMethod,
    # Otherwise the whole limit goes into a shift of brightness, which nears the target but adds no texture.
    ("baked", "targeted"): partial(BakedMethod, config=BakedConfig(low_frequency_weight=0.3)),
}


def create_method(context: ProtectionContext, settings: ProtectSettings) -> ProtectionMethod:
    """Return the method for `settings`, ready for its first step."""
    if context.is_v1:
        return BakedV1Method(context)
    logger.info(
        "Protecting %d Gaussians: method=%s, objective=%s, budget=%g/255, steps=%d, encoder device=%s.",
        len(context.gaussians),
        settings.method,
        settings.resolved_objective,
        settings.budget_levels,
        context.step_count,
        context.device,
    )
    variant_class = _OBJECTIVE_VARIANTS.get((settings.method, settings.resolved_objective))
    return (variant_class or METHOD_CLASSES[settings.method])(context)


def _create_objective(
    settings: ProtectSettings, encoders: list[VaeEncoder], target_image: Tensor | None, rng: np.random.Generator
) -> objectives.Objective:
    if settings.resolved_objective == "segmentation":
        return create_segmentation_objective(
            load_segmenter(settings.sam), rng, includes_clicks=not settings.method_spec.follows_paper
        )
    if settings.resolved_objective == "targeted":
        return objectives.RoundRobinObjective(
            [objectives.create_targeted_objective(encoder, target_image) for encoder in encoders]
        )
    return objectives.RoundRobinObjective(
        [objectives.create_untargeted_objective(encoder, settings.method_spec.loss_layer) for encoder in encoders]
    )


def _uses_lpips(settings: ProtectSettings) -> bool:
    has_lpips_limit = not settings.method_spec.follows_paper and settings.resolved_objective != "segmentation"
    return has_lpips_limit and settings.view_size >= MIN_LPIPS_RESOLUTION


def create_context(
    gaussians: Gaussians,
    splats: Splats,
    rig: CameraRig,
    settings: ProtectSettings,
    target_image: Tensor | None = None,
    default_seed: int | None = None,
    *,
    is_v1: bool = False,
) -> ProtectionContext:
    """Load the models that `settings` names, and return the context for protecting `gaussians`.

    `target_image` [H, W, 3] is for the targeted objective. `default_seed` applies if `settings.seed` is None. With
    `is_v1`, the context is for `BakedV1Method`.
    """
    rng = np.random.default_rng(default_seed if settings.seed is None else settings.seed)
    encoders = [load_encoder(name) for name in settings.encoder]
    vgg = load_vgg(settings.perceptual) if _uses_lpips(settings) and not is_v1 else None
    vae_scale_factor = math.lcm(*(encoder.vae_scale_factor for encoder in encoders))
    resolution, *other_resolutions = settings.training_resolutions
    camera_sampler = CameraSampler(rig.training, sample_surface_points(splats), resolution, vae_scale_factor, rng)
    if rig.required_view_count is not None:  # Unlike an object in an orbit, most of the scene is hidden in each view.
        camera_sampler.find_surface = cache(partial(find_visible_surface, SceneProxy.from_splats(splats)))
    if settings.resolved_objective == "segmentation":
        # SAM attends to the whole view, and resizes its input to a fixed size, so views are not cropped.
        camera_sampler.max_crop_size = resolution
    elif not is_v1:
        camera_sampler.other_resolutions = other_resolutions
    if vgg is not None:
        camera_sampler.max_crop_size = select_batch_size(gaussians, rig.training)
    if target_image is not None:  # It is stretched over the encoder's input, so that input must be a single view.
        camera_sampler.grid_size = 1

    budget_factor = settings.budget_levels / settings.method_spec.budgets[settings.strength]
    return ProtectionContext(
        gaussians,
        camera_sampler,
        _create_objective(settings, encoders, target_image, rng),
        budget=settings.budget_levels / 255,
        step_count=settings.compute_step_count(rig),
        rng=rng,
        device=encoders[0].device,
        limits=scale_limits(STRENGTH_PRESETS[settings.strength].limits, budget_factor),
        vgg=vgg,
        is_v1=is_v1,
    )
