"""The encoder of an editor's VAE, through which a latent-diffusion editor receives every image."""

import functools
import logging
import re
from typing import Any

import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import Tensor

from splatward_core.errors import ModelLoadError

from ..engine import memory
from ..engine.device import configure_malloc, select_model_device, select_model_dtype
from ..ops.convolution import optimize_convolutions
from ..ops.group_norm import optimize_group_norms
from .loading import WRONG_KIND_REASON, load_complete_model, load_pretrained, log_model_load

logger = logging.getLogger(__name__)

_PROBE_IMAGE_SIZE = 64  # A multiple of every VAE's scale factor.
# Each VAE family defines its own residual block, and they share no base class.
_RESIDUAL_BLOCK_CLASS_PATTERN = re.compile(r"\w*Res(net|idual)?Block\w*")


def is_video_model(vae: torch.nn.Module) -> bool:
    """Return whether `vae` is a video model, which takes an image as one frame, as Qwen-Image's does."""
    return any(isinstance(module, torch.nn.Conv3d) for module in vae.modules())


class VaeEncoder:
    """A frozen, differentiable VAE encoder. Shapes use h and w for H and W divided by `vae_scale_factor`."""

    def __init__(self, vae: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        vae.decoder = torch.nn.Identity()  # The decoder has most of the weights.
        self._vae = torch.nn.Module.to(vae.requires_grad_(False).eval(), device, dtype)
        self._is_video_model = is_video_model(vae)
        if not self._is_video_model:
            optimize_convolutions(vae, device, dtype)
        if device.type == "cpu":
            optimize_group_norms(vae)
        for module in vae.modules():
            if _RESIDUAL_BLOCK_CLASS_PATTERN.fullmatch(type(module).__name__):
                module.forward = functools.partial(memory.call_with_activation_checkpointing, module.forward)
        probe_latents = self(torch.zeros(_PROBE_IMAGE_SIZE, _PROBE_IMAGE_SIZE, 3))
        self.vae_scale_factor: int = _PROBE_IMAGE_SIZE // probe_latents.shape[-1]

    def _preprocess_image(self, image: Tensor) -> Tensor:
        """Clip `image` [H, W, 3] as an image file would, and return a batch [1, 3, H, W] in [-1, 1]."""
        pixels = (2 * image.clamp(0, 1) - 1).to(self.device, self.dtype)
        return pixels.contiguous()[None].permute(0, 3, 1, 2)

    def __call__(self, image: Tensor) -> Tensor:
        """Return the unscaled mean latents [C, h, w] of `image` [H, W, 3]."""
        batch = self._preprocess_image(image)
        if self._is_video_model:
            batch = batch[:, :, None]
        (output,) = self._vae.encode(batch, return_dict=False)  # the latents, or their distribution
        latents = output[0] if isinstance(output, Tensor) else output.mode()[0]
        if self._is_video_model:
            latents = latents[:, 0]
        return latents.float().to(image.device)

    @functools.cached_property
    def _has_inner_layer(self) -> bool:
        """Whether the encoder has Stable Diffusion's architecture, which FLUX shares."""
        from diffusers.models.autoencoders.vae import Encoder

        if isinstance(self._vae.encoder, Encoder):
            return True
        logger.warning("%s has no supported inner layer, so the loss uses its latents.", type(self._vae).__name__)
        return False

    def compute_inner_features(self, image: Tensor) -> Tensor:
        """Return the first activations [C, h, w] at latent resolution, or the latents of an unsupported architecture.

        The final latents change sharply with small input changes, so their gradients transfer poorly between views.
        These activations change smoothly.
        """
        if not self._has_inner_layer:
            return self(image)
        hidden = self._vae.encoder.conv_in(self._preprocess_image(image))
        for block in self._vae.encoder.down_blocks[:-1]:
            hidden = block(hidden)
        return hidden[0].float().to(image.device)

    def compute_latent_coverage(self, alpha: Tensor) -> Tensor:
        """Return the mean [h, w] of `alpha` [H, W, 1] over the pixels of each latent."""
        return torch.nn.functional.avg_pool2d(alpha.permute(2, 0, 1), self.vae_scale_factor)[0]


def load_vae(name: str, **options: Any) -> Any:
    """Load a standalone VAE, or the `vae` component of a pipeline."""
    import diffusers

    try:
        config = diffusers.AutoencoderKL.load_config(name, **options)
    except OSError as error:
        if isinstance(error.__context__, LocalEntryNotFoundError) and not options.get("local_files_only"):
            raise  # The hub is unreachable, and a second request would wait for the same timeout.
        options["subfolder"] = "vae"
        config = diffusers.AutoencoderKL.load_config(name, **options)
    class_name = str(config.get("_class_name"))
    if not class_name.startswith("Autoencoder"):
        raise ModelLoadError(WRONG_KIND_REASON)
    if not hasattr(diffusers, class_name):
        raise ModelLoadError(f"diffusers {diffusers.__version__} has no class {class_name}")
    return load_complete_model(getattr(diffusers, class_name), name, **options)


@memory.cache_model(4)
def load_encoder(name: str) -> VaeEncoder:
    """Load the VAE, or the VAE of the pipeline, in the Hugging Face repository or the directory `name`."""
    configure_malloc()
    device = select_model_device()
    dtype = select_model_dtype(device)
    log_model_load("VAE", name, device, dtype)
    return VaeEncoder(load_pretrained(load_vae, name, "a VAE", ["diffusers", "transformers"]), device, dtype)
