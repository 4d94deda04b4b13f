"""CLIP (Radford et al. 2021), which embeds images and captions as unit vectors in one space."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..engine import memory
from ..engine.device import select_model_device
from ..ops.image import CLIP_STATISTICS, normalize_image, resize_image
from .loading import load_pretrained, load_with_tokenizer, log_model_load


def _crop_center_square(image: Tensor) -> Tensor:
    height, width = image.shape[:2]
    size = min(height, width)
    top = (height - size) // 2
    left = (width - size) // 2
    return image[top : top + size, left : left + size]


class Clip:
    """The image and text encoders of a CLIP model. Embeddings are returned on the CPU."""

    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:
        self._model = model.eval().to(device)
        self._tokenizer = tokenizer
        self._device = device

    @torch.no_grad()
    def encode_image(self, image: Tensor) -> Tensor:
        """Return the embedding [D] of the central square of `image` [H, W, 3]."""
        input_size = self._model.config.vision_config.image_size
        square = resize_image(_crop_center_square(image), input_size, input_size, "bicubic").clamp(0, 1)
        pixel_values = normalize_image(square, CLIP_STATISTICS).to(self._device)
        pooled_output = self._model.vision_model(pixel_values).pooler_output
        return torch.nn.functional.normalize(self._model.visual_projection(pooled_output))[0].cpu()

    @torch.no_grad()
    def encode_text(self, text: str) -> Tensor:
        """Return the embedding [D] of `text`, truncated to the model's context length."""
        max_length = self._model.config.text_config.max_position_embeddings
        tokens = self._tokenizer([text], truncation=True, max_length=max_length, return_tensors="pt").to(self._device)
        pooled_output = self._model.text_model(tokens.input_ids).pooler_output
        return torch.nn.functional.normalize(self._model.text_projection(pooled_output))[0].cpu()


@memory.cache_model(1)
def load_clip(name: str) -> Clip:
    """Load the CLIP model in the Hugging Face repository or the directory `name`."""
    device = select_model_device()
    load_model = functools.partial(load_with_tokenizer, "CLIPModel")
    model, tokenizer = load_pretrained(load_model, name, "a CLIP", ["transformers"])
    log_model_load("CLIP", name, device, model.dtype)
    return Clip(model, tokenizer, device)
