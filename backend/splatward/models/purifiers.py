"""Diffusion models that an attacker can use to remove an adversarial perturbation from an image."""

from collections.abc import Callable

import torch
from torch import Tensor

from .editors.diffusers_adapter import DiffusersAdapter, PipelineSpec, crop_output, get_denoiser, pad_input

# Maps an image [H, W, 3] to the purified image [H, W, 3].
PurifyFn = Callable[[Tensor], Tensor]

_SEED = 0
_RGB_CHANNEL_COUNT = 3
_UPSCALER_NOISE_LEVEL = 320
_DIFFPURE_SCHEDULE_LENGTH = 100
_DIFFPURE_STEP_COUNT = 11  # The end of the schedule, from a tenth of the forward process down to timestep 0.

_UPSCALER = PipelineSpec(
    "StableDiffusionUpscalePipeline",
    "a diffusion upscaler",
    lambda config: config.in_channels == config.out_channels + _RGB_CHANNEL_COUNT,
)
_DDPM = PipelineSpec(
    "DDPMPipeline", "a DDPM", lambda config: config.in_channels == config.out_channels == _RGB_CHANNEL_COUNT
)


def load_upscaler(name: str) -> PurifyFn:
    """Load a purifier that upscales an image by diffusion and resizes it back (Hönig et al. 2025)."""
    adapter = DiffusersAdapter(_UPSCALER, name)

    def purify_image(image: Tensor) -> Tensor:
        return adapter.run_pipeline(image, "", _SEED, noise_level=_UPSCALER_NOISE_LEVEL, guidance_scale=0)

    return purify_image


def load_diffpure(name: str) -> PurifyFn:
    """Load DiffPure (Nie et al. 2022), which adds noise to an image and removes it with a pixel-space DDPM."""
    import diffusers

    pipeline = DiffusersAdapter(_DDPM, name).pipeline
    denoiser = get_denoiser(pipeline)
    scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    scheduler.set_timesteps(_DIFFPURE_SCHEDULE_LENGTH)
    timesteps = scheduler.timesteps[-_DIFFPURE_STEP_COUNT:]

    @torch.no_grad()
    def purify_image(image: Tensor) -> Tensor:
        clean_sample = 2 * pad_input(image).to(denoiser.device) - 1  # [1, 3, H, W] in [-1, 1]
        noise = torch.randn(clean_sample.shape, generator=torch.Generator().manual_seed(_SEED))
        sample = scheduler.add_noise(clean_sample, noise.to(denoiser.device), timesteps[:1])
        for timestep in timesteps:
            noise_pred = denoiser(sample.to(denoiser.dtype), timestep).sample.float()
            sample = scheduler.step(noise_pred, timestep, sample).prev_sample
        return crop_output(sample / 2 + 0.5, image)

    return purify_image
