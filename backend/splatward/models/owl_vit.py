"""OWL-ViT (Minderer et al. 2022), an open-vocabulary detector that finds a bounding box from a text query."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine import memory
from ..engine.device import select_model_device, select_model_dtype
from ..ops.image import CLIP_STATISTICS, normalize_image, resize_image
from .loading import load_pretrained, load_with_tokenizer, log_model_load


class Detection(NamedTuple):
    score: float  # from 0 to 1
    box: tuple[float, ...]  # left, top, right and bottom, in pixels


class DetectorEmbedding(NamedTuple):
    """What the detector computes from an image, whatever the query."""

    features: Tensor  # [1, P, C] of each patch
    boxes: Tensor  # [P, 4] the box that each patch predicts, as in `Detection`


class Detector:
    """An OWL-ViT model with its tokenizer. Only the image encoder runs in `dtype`."""

    def __init__(self, model: Any, tokenizer: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._model = model.requires_grad_(False).eval().to(device)
        self._tokenizer = tokenizer
        self._device = device
        self._dtype = dtype

    def embed_image(self, image: Tensor) -> DetectorEmbedding:
        """Run the image encoder on `image` [H, W, 3]. This is the slow step, which all queries share."""
        height, width = image.shape[:2]
        input_size = self._model.config.vision_config.image_size
        square = resize_image(image.clamp(0, 1), input_size, input_size, "bicubic")
        pixel_values = normalize_image(square, CLIP_STATISTICS).to(self._device)
        is_reduced = self._dtype != torch.float32
        with torch.autocast(self._device.type, self._dtype) if is_reduced else contextlib.nullcontext():
            feature_map = self._model.image_embedder(pixel_values)[0].float()
        features = feature_map.flatten(1, 2)
        centers, sizes = self._model.box_predictor(features, feature_map)[0].cpu().split(2, dim=1)  # from 0 to 1
        corners = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=1).clamp(0, 1)
        return DetectorEmbedding(features, corners * torch.tensor([width, height, width, height]))

    def embed_query(self, query: str) -> Tensor:
        """Return the text embedding [1, 1, C] of `query`."""
        max_length = self._model.config.text_config.max_position_embeddings
        tokens = self._tokenizer([f"a photo of {query}"], truncation=True, max_length=max_length, return_tensors="pt")
        clip = self._model.owlvit
        query_embedding: Tensor = clip.text_projection(clip.text_model(**tokens.to(self._device)).pooler_output)
        return query_embedding[None]

    def detect_box(self, embedding: DetectorEmbedding, query_embedding: Tensor) -> Detection:
        """Return the highest-scoring detection of a query in an image."""
        logits = self._model.class_predictor(embedding.features, query_embedding)[0]
        score, best_index = logits[0, :, 0].sigmoid().max(0)
        return Detection(float(score), tuple(embedding.boxes[int(best_index)].tolist()))


@memory.cache_model(1)
def load_detector(name: str) -> Detector:
    """Load the OWL-ViT model in the Hugging Face repository or the directory `name`."""
    device = select_model_device()
    load_model = functools.partial(load_with_tokenizer, "OwlViTForObjectDetection")
    model, tokenizer = load_pretrained(load_model, name, "an OWL-ViT detector", ["transformers"])
    dtype = select_model_dtype(device)
    log_model_load("OWL-ViT", name, device, dtype)
    return Detector(model, tokenizer, device, dtype)
