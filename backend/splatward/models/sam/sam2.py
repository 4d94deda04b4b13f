"""SAM 2 (Ravi et al. 2024) on single images, at a reduced input size. Selections use it, and need no gradients."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine import memory
from ...engine.device import configure_malloc, select_model_device, select_model_dtype
from ...ops.image import IMAGENET_STATISTICS, normalize_image, resize_image
from ..loading import load_complete_model, load_pretrained, log_model_load
from .segmenter import MaskPrediction, SamPrompt, Segmenter, load_segmenter

# The attention windows tile this size without padding. It is 8 times faster than the 1024 px of the training.
INPUT_SIZE = 448
_MODEL_TYPES = ("sam2", "sam2_video")


class Sam2Embedding(NamedTuple):
    """The image encoder's output for an image of `height` × `width` pixels."""

    feature_maps: list[Tensor]  # [1, C, h, w] each, from fine to coarse
    height: int
    width: int


class Sam2Segmenter:
    """A frozen SAM 2 with the prompting interface of `Segmenter`. Only the image encoder runs in `dtype`."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._model = model.requires_grad_(False).eval().to(device)
        model.vision_encoder.to(dtype)
        grid_size = INPUT_SIZE // model.config.prompt_encoder_config.patch_size
        model.prompt_encoder.input_image_size = INPUT_SIZE
        model.prompt_encoder.image_embedding_size = (grid_size, grid_size)
        self._position_embeddings = model.get_image_wide_positional_embeddings()

    def embed_image(self, image: Tensor) -> Sam2Embedding:
        """Run the image encoder on `image` [H, W, 3], which is stretched to a square as in the training."""
        square = resize_image(image.clamp(0, 1), INPUT_SIZE, INPUT_SIZE).to(self._device)
        output = self._model.vision_encoder(normalize_image(square, IMAGENET_STATISTICS))
        fine, medium, coarse = (feature_map.float() for feature_map in output.fpn_hidden_states)
        decoder = self._model.mask_decoder
        coarse = coarse + self._model.no_memory_embedding.view(1, -1, 1, 1)
        return Sam2Embedding([decoder.conv_s0(fine), decoder.conv_s1(medium), coarse], *image.shape[:2])

    def predict_mask_logits(self, embedding: Sam2Embedding, prompt: SamPrompt) -> MaskPrediction:
        """Return the three candidate masks [3, H, W] for `prompt`, with their scores [3]."""
        scale = torch.tensor([INPUT_SIZE / embedding.width, INPUT_SIZE / embedding.height], device=self._device)
        points, labels, boxes = (item if item is None else item[None].to(self._device) for item in prompt.to_tensors())
        sparse_embeddings, dense_embeddings = self._model.prompt_encoder(
            None if points is None else points * scale, labels, None if boxes is None else boxes * scale.repeat(2), None
        )
        *fine_maps, coarse_map = embedding.feature_maps
        logits, scores, *_ = self._model.mask_decoder(
            coarse_map,
            self._position_embeddings,
            sparse_embeddings,
            dense_embeddings,
            multimask_output=True,
            high_resolution_features=fine_maps,
        )
        logits = torch.nn.functional.interpolate(logits[0], (embedding.height, embedding.width), mode="bilinear")
        return MaskPrediction(logits[0], scores[0, 0])


def _load_if_sam2(name: str, **options: Any) -> Any:
    """Return the SAM 2 model `name`, or None if its config is of another architecture."""
    import transformers

    if Path(name).is_file():
        return None
    if transformers.AutoConfig.from_pretrained(name, **options).model_type not in _MODEL_TYPES:
        return None
    return load_complete_model(transformers.Sam2Model, name, **options)


@memory.cache_model(1)
def load_any_segmenter(name: str) -> Sam2Segmenter | Segmenter:
    """Load `name`, which is either a SAM 2 in transformers' format or anything that `load_segmenter` accepts."""
    model = load_pretrained(_load_if_sam2, name, "a SAM", ["transformers"])
    if model is None:
        return load_segmenter(name)
    configure_malloc()
    device = select_model_device()
    dtype = select_model_dtype(device)
    log_model_load("SAM 2", name, device, dtype)
    return Sam2Segmenter(model, device, dtype)
