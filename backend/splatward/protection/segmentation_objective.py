"""The loss against SAM: AdLift's eq. 10 on box prompts, and a loss on the masks of clicks."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..models.sam.mask_proposals import compute_bounding_box, propose_part_masks, sample_clicks
from ..models.sam.segmenter import ImageEmbedding, Segmenter
from .objectives import LossFn, Objective

_EmbeddingLoss = Callable[[ImageEmbedding], Tensor]

_PART_CLICK_COUNT = 4  # random clicks with which SAM proposes parts in each view
_MAX_PART_COUNT = 3
_PARTS_WEIGHT = 0.5  # of all parts together, relative to the whole asset
_BOX_JITTER = 0.004  # the standard deviation of each side of a box prompt, as a fraction of the view's size
_DICE_WEIGHT = 1.0  # λ_Dice in eq. 10
_CLICK_COUNT = 6  # for each view
_CLICK_TEMPERATURE = 3  # divides the logits, so that a confident pixel still has a gradient
_CLICK_WEIGHT = 100  # makes the click loss's gradient one to three times as large as the box loss's
_BACKGROUND_LEVELS = (0.0, 0.5, 0.5)  # The gray is that of `select`.


def _compute_dice(probabilities: Tensor, masks: Tensor) -> Tensor:
    """Return the Dice coefficient [...] of `probabilities` and `masks` [..., H, W]."""
    return 2 * (probabilities * masks).sum((-2, -1)) / (probabilities + masks).sum((-2, -1)).clamp_min(1)


def _create_box_loss(
    segmenter: Segmenter, original: ImageEmbedding, asset_mask: Tensor, rng: np.random.Generator
) -> _EmbeddingLoss:
    """Return the loss that empties the masks of boxes around the asset and some of its parts (eq. 10).

    The Dice loss against an empty target is constant, so the Dice coefficient with the true mask replaces it.
    """
    part_masks = propose_part_masks(segmenter, original, asset_mask, _PART_CLICK_COUNT, rng)[:_MAX_PART_COUNT]
    masks = torch.stack([asset_mask, *part_masks]).float()  # [B, H, W]
    boxes = torch.stack([compute_bounding_box(mask) for mask in masks])  # [B, 4]
    boxes += torch.from_numpy(rng.normal(0, _BOX_JITTER * max(asset_mask.shape), boxes.shape))
    part_weights = [_PARTS_WEIGHT / len(part_masks) for _ in part_masks]
    mask_weights = masks.new_tensor([1, *part_weights])  # [B]

    def compute_loss(embedding: ImageEmbedding) -> Tensor:
        logits = segmenter.predict_box_logits(embedding, boxes)  # [B, H, W]
        cross_entropy = (torch.nn.functional.softplus(logits) * masks).sum((1, 2)) / masks.sum((1, 2))
        return (mask_weights * (cross_entropy + _DICE_WEIGHT * _compute_dice(logits.sigmoid(), masks))).sum()

    return compute_loss


def _create_click_loss(
    segmenter: Segmenter, original: ImageEmbedding, asset_mask: Tensor, rng: np.random.Generator
) -> _EmbeddingLoss:
    """Return the loss that shrinks or grows each candidate mask of random clicks, within the asset."""
    clicks = sample_clicks(asset_mask, _CLICK_COUNT, rng)
    masks = ((segmenter.predict_click_logits(original, clicks).logits > 0) & asset_mask).float()  # [P, 3, H, W]

    def compute_loss(embedding: ImageEmbedding) -> Tensor:
        logits = segmenter.predict_click_logits(embedding, clicks).logits
        return _CLICK_WEIGHT * _compute_dice((logits / _CLICK_TEMPERATURE).sigmoid() * asset_mask, masks).mean()

    return compute_loss


def create_segmentation_objective(
    segmenter: Segmenter, rng: np.random.Generator, *, includes_clicks: bool = False
) -> Objective:
    """Return the objective of the paper, on black. With `includes_clicks`, it adds clicks and gray backgrounds."""

    def create_loss(original: Tensor, alpha: Tensor) -> LossFn:
        asset_mask = (alpha[..., 0] >= alpha.max() / 2).to(segmenter.device)  # [H, W]
        asset_box = compute_bounding_box(asset_mask)
        background = (1 - alpha) * (rng.choice(_BACKGROUND_LEVELS).item() if includes_clicks else 0)
        original_embedding = segmenter.embed_image(original.detach() + background, asset_box)
        losses = [_create_box_loss(segmenter, original_embedding, asset_mask, rng)]
        if includes_clicks:
            losses.append(_create_click_loss(segmenter, original_embedding, asset_mask, rng))

        def compute_loss(image: Tensor) -> Tensor:
            embedding = segmenter.embed_image(image + background, asset_box)
            return torch.stack([loss(embedding) for loss in losses]).sum()

        return compute_loss

    return create_loss
