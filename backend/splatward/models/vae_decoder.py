"""The decoder of an editor's VAE, which shows the image that an editor starts from."""

from typing import Any

import torch
from torch import Tensor

from ..engine.device import select_model_device, select_model_dtype
from ..ops.convolution import optimize_convolutions
from .loading import load_pretrained, log_model_load
from .vae_encoder import is_video_model, load_vae


class VaeDecoder:
    """A frozen VAE decoder, for the latents that `VaeEncoder` returns."""

    def __init__(self, vae: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        vae.encoder = torch.nn.Identity()
        self._vae = torch.nn.Module.to(vae.requires_grad_(False).eval(), device, dtype)
        self._is_video_model = is_video_model(vae)
        if not self._is_video_model:
            optimize_convolutions(vae, device, dtype)

    @torch.no_grad()
    def __call__(self, latents: Tensor) -> Tensor:
        """Return the image [H, W, 3] in [0, 1] of the unscaled `latents` [C, h, w]."""
        batch = latents[None].to(self._device, self._dtype)
        if self._is_video_model:
            batch = batch[:, :, None]
        pixels = self._vae.decode(batch, return_dict=False)[0][0]
        if self._is_video_model:
            pixels = pixels[:, 0]
        image = (pixels.float().permute(1, 2, 0) + 1) / 2
        return image.clamp(0, 1).to(latents.device)


def load_decoder(name: str) -> VaeDecoder:
    """Load the decoder of the VAE `name`. It is not cached, so that it holds no memory during a training run."""
    device = select_model_device()
    dtype = select_model_dtype(device)
    log_model_load("VAE decoder", name, device, dtype)
    return VaeDecoder(load_pretrained(load_vae, name, "a VAE", ["diffusers", "transformers"]), device, dtype)
