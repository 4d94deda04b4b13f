"""InstructPix2Pix (Brooks et al., 2023) with a differentiable sampler. The diffusers pipeline disables gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from splatward_core.errors import ModelLoadError
from splatward_core.settings.editors import EDITOR_SPECS, INSTRUCT_PIX2PIX

from ...engine import memory
from ...ops.image import resize_image
from ..cuda_graphs import CudaGraphRunner
from .base import SamplingConfig, StepCallback

_LORA_TARGET_MODULES = ["to_q", "to_k", "to_v", "to_out.0"]  # the attention projections
_GRADIENT_CHECKPOINTING_PIXEL_COUNT = 128 * 128  # for a larger image, activations are recomputed instead of stored
# A GPU with this much memory per pixel can hold the activations of one UNet call, which CUDA graphs require.
_CUDA_GRAPH_BYTES_PER_PIXEL = 20e9 / 512**2
_REFERENCE_STRENGTH = 0.6  # the final fraction of the denoising steps that is run from a reference image

UNetFn = Callable[[Tensor, Tensor, Tensor], Tensor]  # maps the model input, a timestep and prompt embeddings to noise


def load_pipeline(name: str, **options: Any) -> Any:
    """Load and validate the diffusers pipeline `name`, with an Euler ancestral scheduler."""
    import diffusers

    pipeline = diffusers.StableDiffusionInstructPix2PixPipeline.from_pretrained(
        name, safety_checker=None, feature_extractor=None, requires_safety_checker=False, **options
    )
    is_image_conditioned = pipeline.unet.config.in_channels == 2 * pipeline.vae.config.latent_channels
    if not is_image_conditioned or pipeline.unet.config.addition_embed_type:
        raise ModelLoadError("it is not an InstructPix2Pix model of the Stable Diffusion 1 family")
    pipeline.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(pipeline.scheduler.config)
    return pipeline


def _do_classifier_free_guidance(config: SamplingConfig) -> bool:
    """Return whether guidance applies, by the same rule as the diffusers pipeline."""
    return config.guidance_scale > 1 and config.image_guidance_scale >= 1


def _apply_guidance(noise_pred: Tensor, config: SamplingConfig) -> Tensor:
    """Combine the guidance branches of `noise_pred` [B × N, 4, h, w] into [N, 4, h, w] (eq. 3)."""
    if not _do_classifier_free_guidance(config):
        return noise_pred
    noise_pred_text, noise_pred_image, noise_pred_uncond = noise_pred.chunk(3)
    return (
        noise_pred_uncond
        + config.guidance_scale * (noise_pred_text - noise_pred_image)
        + config.image_guidance_scale * (noise_pred_image - noise_pred_uncond)
    )


def _expand_image_latents(image_latents: Tensor, config: SamplingConfig) -> Tensor:
    """Return `image_latents` [N, 4, h, w] for each guidance branch, of which the last has no source image."""
    if not _do_classifier_free_guidance(config):
        return image_latents
    return torch.cat([image_latents, image_latents, torch.zeros_like(image_latents)])


def _freeze_and_move(network: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> Any:
    network.requires_grad_(False).eval()
    return torch.nn.Module.to(network, device, dtype)


class InstructPix2PixEditor:
    """The `FineTunableEditor` for InstructPix2Pix models of the Stable Diffusion 1 family."""

    spec = EDITOR_SPECS[INSTRUCT_PIX2PIX]
    uses_reference = True

    def __init__(self, pipeline: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.unet = _freeze_and_move(pipeline.unet, device, dtype)
        self._vae = _freeze_and_move(pipeline.vae, device, dtype)
        self._vae_scale_factor: int = pipeline.vae_scale_factor
        self._tokenizer = pipeline.tokenizer
        self._text_encoder = pipeline.text_encoder  # It runs once per job, so it stays on the CPU.
        self._scheduler = pipeline.scheduler
        self._graph_runner: CudaGraphRunner | None = None  # set while LoRA adapters are attached

    @torch.no_grad()
    def edit_image(
        self,
        image: Tensor,
        prompt: str,
        seed: int,
        config: SamplingConfig,
        *,
        reference: Tensor | None = None,
        on_step: StepCallback | None = None,
    ) -> Tensor:
        """Return the edit [H, W, 3] of `image` [H, W, 3]. `ImageEditor.edit_image` describes the arguments."""
        edited_image = self.sample(
            self.encode_image(image),
            self.encode_prompt(prompt, config),
            image.shape,
            config,
            torch.Generator().manual_seed(seed),
            init_image=reference,
            strength=1.0 if reference is None else _REFERENCE_STRENGTH,
            on_step=on_step,
        )
        return edited_image.clamp(0, 1).to(image.device)

    @torch.no_grad()
    def encode_prompt(self, prompt: str, config: SamplingConfig) -> Tensor:
        """Return the embeddings [1, T, D], or with guidance [3, T, D]: the prompt, then the empty prompt twice."""
        prompts = [prompt, "", ""] if _do_classifier_free_guidance(config) else [prompt]
        tokens = self._tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt")
        return self._text_encoder(tokens.input_ids)[0].to(self.device, self.dtype)

    @torch.no_grad()
    def encode_image(self, image: Tensor) -> Tensor:
        """Return the unscaled latents [1, 4, h, w] of `image` [H, W, 3], edge-padded to the VAE's scale factor."""
        height, width = image.shape[:2]
        pixels = (2 * image.clamp(0, 1) - 1).permute(2, 0, 1)[None].to(self.device)  # [1, 3, H, W]
        padding = (0, -width % self._vae_scale_factor, 0, -height % self._vae_scale_factor)
        pixels = torch.nn.functional.pad(pixels, padding, mode="replicate")
        return self._vae.encode(pixels.to(self.dtype)).latent_dist.mode()

    def sample(
        self,
        image_latents: Tensor,
        prompt_embeds: Tensor,
        image_shape: Sequence[int],
        config: SamplingConfig,
        generator: torch.Generator,
        *,
        inpaint_image: Tensor | None = None,
        inpaint_mask: Tensor | None = None,
        init_image: Tensor | None = None,
        strength: float = 1.0,
        on_step: StepCallback | None = None,
    ) -> Tensor:
        """Denoise one edited image [H, W, 3]. `FineTunableEditor.sample` describes the arguments."""
        height, width = image_shape[:2]
        unet = self._prepare_unet(height * width)
        first_step = self._prepare_timesteps(config.num_inference_steps, strength)
        latents = self._prepare_latents(image_latents.shape, generator, init_image, first_step)  # [1, 4, h, w]
        inpaint = self._prepare_inpainting(inpaint_image, inpaint_mask, generator)
        image_latents = _expand_image_latents(image_latents, config)

        timesteps = self._scheduler.timesteps[first_step:]
        sigmas = self._scheduler.sigmas[first_step:-1]  # The last sigma is the zero after the final step.
        for timestep, sigma in zip(timesteps, sigmas, strict=True):
            latents = inpaint(latents, sigma)
            noise_pred = self._predict_noise(unet, latents, timestep, image_latents, prompt_embeds, config)
            latents = self._scheduler.step(noise_pred, timestep, latents, generator=generator).prev_sample
            if on_step is not None:
                on_step()
        return self.decode_latents(latents, height, width)

    def create_ddim_scheduler(self, num_inference_steps: int) -> Any:
        """Return a DDIM scheduler for this model, whose first step is at the highest noise level."""
        import diffusers

        scheduler = diffusers.DDIMScheduler.from_config(
            self._scheduler.config, clip_sample=False, set_alpha_to_one=False, timestep_spacing="trailing"
        )
        scheduler.set_timesteps(num_inference_steps, device=self.device)
        return scheduler

    def predict_batch_noise(
        self, latents: Tensor, timestep: Tensor, image_latents: Tensor, prompt_embeds: Tensor, config: SamplingConfig
    ) -> Tensor:
        """Return the guided noise prediction for DDIM `latents` [N, 4, h, w], from one UNet batch [branches × N]."""
        branch_latents = latents.to(self.dtype).repeat(len(prompt_embeds), 1, 1, 1)
        model_input = torch.cat([branch_latents, _expand_image_latents(image_latents, config)], dim=1)
        noise_pred = self.unet(model_input, timestep, prompt_embeds.repeat_interleave(len(latents), dim=0)).sample
        return _apply_guidance(noise_pred.float(), config)

    @contextmanager
    def attach_lora_adapters(self, names: Sequence[str], rank: int, seed: int) -> Iterator[dict[str, list[Tensor]]]:
        """Add one active, frozen LoRA adapter per name to the UNet, and remove them when the context exits."""
        from peft import LoraConfig, LoraModel

        config = LoraConfig(r=rank, lora_alpha=rank, init_lora_weights="gaussian", target_modules=_LORA_TARGET_MODULES)
        with torch.random.fork_rng(devices=[]):  # peft draws from the global generator
            torch.default_generator.manual_seed(seed)
            lora_model = LoraModel(self.unet, dict.fromkeys(names, config), names[0])
            for name in names[1:]:
                lora_model.inject_adapter(self.unet, name)
        try:
            lora_model.set_adapter(list(names))
            self.unet.requires_grad_(False)  # `set_adapter` makes every adapter trainable
            adapters = {}
            for name in names:
                adapters[name] = [parameter for key, parameter in self.unet.named_parameters() if f".{name}." in key]
                for parameter in adapters[name]:
                    parameter.data = parameter.data.float()  # Updates of 1e-4 are rounded away in 16 bits.
            self._graph_runner = CudaGraphRunner(self.unet)
            yield adapters
        finally:
            self._graph_runner = None
            lora_model.unload()

    def _has_memory_for_cuda_graphs(self, pixel_count: int) -> bool:
        if self.device.type != "cuda" or memory.is_low_memory_mode():
            return False
        return torch.cuda.get_device_properties(self.device).total_memory >= _CUDA_GRAPH_BYTES_PER_PIXEL * pixel_count

    def _prepare_unet(self, pixel_count: int) -> UNetFn:
        """Choose between CUDA graphs, gradient checkpointing and plain calls, and return the UNet's callable."""
        if self._graph_runner is not None and self._has_memory_for_cuda_graphs(pixel_count):
            self._set_gradient_checkpointing(False)
            return self._graph_runner
        self._set_gradient_checkpointing(
            pixel_count > _GRADIENT_CHECKPOINTING_PIXEL_COUNT or memory.is_low_memory_mode()
        )
        return lambda *inputs: self.unet(*inputs).sample

    def _set_gradient_checkpointing(self, is_enabled: bool) -> None:
        for network in (self.unet, self._vae):
            if network.is_gradient_checkpointing == is_enabled:
                continue
            if is_enabled:
                network.enable_gradient_checkpointing()
            else:
                network.disable_gradient_checkpointing()

    def _prepare_timesteps(self, num_inference_steps: int, strength: float) -> int:
        """Reset the scheduler, and return the index of the first step to run. At least one step is run."""
        self._scheduler.set_timesteps(num_inference_steps, device=self.device)
        return min(int((1 - strength) * num_inference_steps), num_inference_steps - 1)

    def _sample_noise(self, shape: torch.Size, generator: torch.Generator) -> Tensor:
        return torch.randn(shape, generator=generator).to(self.device)

    def encode_scaled_latents(self, image: Tensor) -> Tensor:
        """Return the latents [1, 4, h, w] of `image` [H, W, 3] at the scale of the denoising process."""
        return self.encode_image(image).float() * self._vae.config.scaling_factor

    def _prepare_latents(
        self, shape: torch.Size, generator: torch.Generator, init_image: Tensor | None, first_step: int
    ) -> Tensor:
        """Return pure noise, or the latents of `init_image` at the noise level of `first_step`."""
        scheduler = self._scheduler
        noise = self._sample_noise(shape, generator) * scheduler.init_noise_sigma
        if init_image is None:
            return noise
        noise = noise * scheduler.sigmas[first_step] / scheduler.init_noise_sigma
        return self.encode_scaled_latents(init_image) + noise

    def _prepare_inpainting(
        self, image: Tensor | None, mask: Tensor | None, generator: torch.Generator
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function of the latents and sigma that blends in `image`, noised to sigma, within `mask`."""
        if image is None or mask is None:
            return lambda latents, sigma: latents
        clean_latents = self.encode_scaled_latents(image)
        latent_mask = resize_image(mask.to(self.device), *clean_latents.shape[2:])[..., 0]  # [h, w]

        def inpaint(latents: Tensor, sigma: Tensor) -> Tensor:
            noisy_latents = clean_latents + sigma * self._sample_noise(clean_latents.shape, generator)
            return latents.lerp(noisy_latents, latent_mask)

        return inpaint

    def _predict_noise(
        self,
        unet: UNetFn,
        latents: Tensor,
        timestep: Tensor,
        image_latents: Tensor,
        prompt_embeds: Tensor,
        config: SamplingConfig,
    ) -> Tensor:
        """Return the noise prediction [1, 4, h, w], with classifier-free guidance on both conditions (eq. 3)."""
        scaled_latents = self._scheduler.scale_model_input(latents, timestep).to(self.dtype).expand_as(image_latents)
        batch_size = 1 if memory.is_low_memory_mode() else len(image_latents)
        batches = (tensor.split(batch_size) for tensor in (scaled_latents, image_latents, prompt_embeds))
        predictions = []
        for latents_batch, image_batch, prompt_batch in zip(*batches, strict=True):
            model_input = torch.cat([latents_batch, image_batch], dim=1)  # [B, 8, h, w]
            predictions.append(unet(model_input, timestep, prompt_batch))
        return _apply_guidance(torch.cat(predictions).float(), config)

    def decode_latents(self, latents: Tensor, height: int, width: int) -> Tensor:
        """Return the image [height, width, 3], without the padding that `encode_image` added."""
        latents = (latents / self._vae.config.scaling_factor).to(self.dtype)
        pixels = self._vae.decode(latents).sample[0].float().permute(1, 2, 0)
        return pixels[:height, :width] / 2 + 0.5
