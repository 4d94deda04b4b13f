"""Proposals of an asset's parts from SAM, and measures of binary masks."""

import numpy as np
import torch
from torch import Tensor

from .segmenter import ImageEmbedding, Segmenter

# The bounds on a part's area, as fractions of the asset's area.
_MIN_AREA_FRACTION = 0.01
_MAX_AREA_FRACTION = 0.7
_NMS_IOU_THRESHOLD = 0.5


def compute_iou(masks: Tensor, other_masks: Tensor) -> Tensor:
    """Return the intersection over union [...] of boolean masks [..., H, W]. It is 1 for two empty masks."""
    intersection = (masks & other_masks).sum((-2, -1))
    union = (masks | other_masks).sum((-2, -1))
    return torch.where(union > 0, intersection / union, 1)


def compute_bounding_box(mask: Tensor) -> Tensor:
    """Return the left, top, right and bottom edges [4] of the non-empty `mask` [H, W], on the CPU."""
    coordinates = mask.nonzero().flip(1)  # [P, 2] x and y
    return torch.cat([coordinates.amin(0), coordinates.amax(0) + 1]).float().cpu()


def sample_clicks(mask: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Return the centers [count, 2] of random pixels of the non-empty `mask` [H, W], as x and y on the CPU."""
    coordinates = mask.nonzero().flip(1).cpu()
    return coordinates[rng.integers(len(coordinates), size=count)] + 0.5


@torch.no_grad()
def propose_part_masks(
    segmenter: Segmenter, embedding: ImageEmbedding, asset_mask: Tensor, click_count: int, rng: np.random.Generator
) -> list[Tensor]:
    """Return distinct masks [H, W] from random clicks within `asset_mask` [H, W], in descending order of score."""
    asset_area = asset_mask.sum()
    prediction = segmenter.predict_click_logits(embedding, sample_clicks(asset_mask, click_count, rng))
    logits = prediction.logits.flatten(0, 1)
    scores = prediction.scores.flatten()
    part_masks: list[Tensor] = []
    for mask in logits[scores.argsort(descending=True)] > 0:
        has_part_size = _MIN_AREA_FRACTION < mask.sum() / asset_area < _MAX_AREA_FRACTION
        if has_part_size and all(compute_iou(mask, part_mask) < _NMS_IOU_THRESHOLD for part_mask in part_masks):
            part_masks.append(mask)
    return part_masks
