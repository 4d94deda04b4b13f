"""Segment Anything (Kirillov et al. 2023), which predicts masks from point and box prompts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engine import memory
from ...engine.device import configure_malloc, select_model_device, select_model_dtype
from ...ops.image import IMAGENET_STATISTICS, normalize_image, resize_image
from ..loading import load_complete_model, load_pretrained, log_model_load
from .convert_checkpoint import load_checkpoint
from .image_encoder import encode_patches, patch_attention_layers

_CROPPED_PATCH_LOGIT = -20.0  # The mask logit outside the encoded patches.
_CROP_MARGIN_PATCHES = 1
_MASK_PIXELS_PER_PATCH = 4  # The upscaling factor of the mask decoder.
_POSITIVE_LABEL = 1
_NEGATIVE_LABEL = 0

Point = tuple[float, ...]  # x, y


@dataclass(frozen=True)
class SamPrompt:
    """The points and the box that identify one object, in image pixels."""

    positive_points: tuple[Point, ...] = ()
    negative_points: tuple[Point, ...] = ()
    box: tuple[float, ...] | None = None  # left, top, right, bottom

    def to_tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Return the points [1, K, 2], their labels [1, K] and the box [1, 4]. Each is None if it is empty."""
        boxes = torch.tensor([self.box]).float() if self.box else None
        labels = [_POSITIVE_LABEL] * len(self.positive_points) + [_NEGATIVE_LABEL] * len(self.negative_points)
        if not labels:
            return None, None, boxes
        return torch.tensor([self.positive_points + self.negative_points]).float(), torch.tensor([labels]), boxes


@dataclass(frozen=True)
class ImageEmbedding:
    """The image encoder's output for an image of `height` × `width` pixels."""

    features: Tensor  # [1, C, h, w]
    height: int
    width: int
    patch_rows: slice  # the part of SAM's square patch grid that `features` covers
    patch_columns: slice


class MaskPrediction(NamedTuple):
    logits: Tensor  # [..., H, W] positive inside the mask
    scores: Tensor  # [...] SAM's estimate of each mask's IoU


class Segmenter:
    """A frozen SAM whose masks are differentiable in the image. Only the image encoder runs in `dtype`."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype
        self._model = model.requires_grad_(False).eval().to(device)
        patch_attention_layers(model.vision_encoder.to(dtype))
        self._input_size: int = model.config.vision_config.image_size
        self._grid_size: int = self._input_size // model.config.vision_config.patch_size

    def _preprocess_image(self, image: Tensor) -> Tensor:
        """Scale `image` [H, W, 3] to fit the square input [1, 3, S, S], and pad it at the bottom or the right."""
        longest_side = max(image.shape[:2])
        height, width = (int(side * self._input_size / longest_side + 0.5) for side in image.shape[:2])
        resized_image = resize_image(image.clamp(0, 1), height, width).to(self.device)
        pixel_values = normalize_image(resized_image, IMAGENET_STATISTICS)
        padding = (0, self._input_size - width, 0, self._input_size - height)
        return torch.nn.functional.pad(pixel_values, padding).to(self._dtype)

    def _compute_patch_slice(self, start: float, end: float) -> slice:
        """Return the patches that cover the grid coordinates from `start` to `end`, with a margin."""
        first_patch = int(start) - _CROP_MARGIN_PATCHES
        last_patch = int(end) + _CROP_MARGIN_PATCHES
        return slice(max(first_patch, 0), min(last_patch + 1, self._grid_size))

    def embed_image(self, image: Tensor, crop_box: Tensor | None = None) -> ImageEmbedding:
        """Run the image encoder on `image` [H, W, 3]. This is the slow step, which all prompts on the image share.

        Encoding only the patches around `crop_box` [4] is several times faster, and changes the masks slightly.
        """
        height, width = image.shape[:2]
        patch_rows = patch_columns = slice(0, self._grid_size)
        if crop_box is not None:
            left, top, right, bottom = (crop_box * self._grid_size / max(height, width)).tolist()
            patch_rows = self._compute_patch_slice(top, bottom)
            patch_columns = self._compute_patch_slice(left, right)
        features = encode_patches(self._model.vision_encoder, self._preprocess_image(image), patch_rows, patch_columns)
        return ImageEmbedding(features.float(), height, width, patch_rows, patch_columns)

    def _decode_masks(
        self,
        embedding: ImageEmbedding,
        *,
        points: Tensor | None = None,
        labels: Tensor | None = None,
        boxes: Tensor | None = None,
        multimask_output: bool,
    ) -> MaskPrediction:
        """Predict M masks [P, M, H, W] for each of P prompts: `points` [P, K, 2], `labels` [P, K], `boxes` [P, 4]."""
        rows = embedding.patch_rows
        columns = embedding.patch_columns
        longest_side = max(embedding.height, embedding.width)
        input_scale = self._input_size / longest_side
        sparse_embeddings, dense_embeddings = self._model.prompt_encoder(
            None if points is None else points[None].to(self.device) * input_scale,
            None if labels is None else labels[None].to(self.device),
            None if boxes is None else boxes[None].to(self.device) * input_scale,
            None,
        )
        position_embeddings = self._model.get_image_wide_positional_embeddings()
        cropped_logits, scores = self._model.mask_decoder(
            embedding.features,
            position_embeddings[..., rows, columns],
            sparse_embeddings,
            dense_embeddings[..., rows, columns],
            multimask_output,
        )
        patch_padding = (columns.start, self._grid_size - columns.stop, rows.start, self._grid_size - rows.stop)
        padding = [_MASK_PIXELS_PER_PATCH * patch_count for patch_count in patch_padding]
        logits = torch.nn.functional.pad(cropped_logits[0], padding, value=_CROPPED_PATCH_LOGIT)
        logits = torch.nn.functional.interpolate(logits, (longest_side, longest_side), mode="bilinear")
        return MaskPrediction(logits[..., : embedding.height, : embedding.width], scores[0])

    def predict_mask_logits(self, embedding: ImageEmbedding, prompt: SamPrompt) -> MaskPrediction:
        """Return SAM's three candidate masks [3, H, W] for `prompt`, with their scores [3]."""
        points, labels, boxes = prompt.to_tensors()
        logits, scores = self._decode_masks(embedding, points=points, labels=labels, boxes=boxes, multimask_output=True)
        return MaskPrediction(logits[0], scores[0])

    def predict_click_logits(self, embedding: ImageEmbedding, clicks: Tensor) -> MaskPrediction:
        """Return three candidate masks [P, 3, H, W] and their scores [P, 3] for each of `clicks` [P, 2] on its own."""
        labels = torch.full((len(clicks), 1), _POSITIVE_LABEL)
        return self._decode_masks(embedding, points=clicks[:, None], labels=labels, multimask_output=True)

    def predict_box_logits(self, embedding: ImageEmbedding, boxes: Tensor) -> Tensor:
        """Return the logits [B, H, W] of one mask for each of `boxes` [B, 4], which is how editors query SAM."""
        return self._decode_masks(embedding, boxes=boxes, multimask_output=False).logits[:, 0]


def _load_sam(name: str, **options: Any) -> Any:
    from transformers import SamModel

    if Path(name).is_file():
        return load_checkpoint(Path(name))
    return load_complete_model(SamModel, name, **options)


@memory.cache_model(1)
def load_segmenter(name: str) -> Segmenter:
    """Load SAM from `name`: a Hugging Face repository, a directory or a `segment-anything` checkpoint."""
    configure_malloc()
    device = select_model_device()
    dtype = select_model_dtype(device)
    log_model_load("SAM", name, device, dtype)
    return Segmenter(load_pretrained(_load_sam, name, "a SAM", ["transformers"]), device, dtype)
