"""How much a change alters the masks of SAM, which editors use to find the part to edit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.sam.mask_proposals import compute_bounding_box, compute_iou, propose_part_masks, sample_clicks
from ...models.sam.segmenter import ImageEmbedding, Segmenter
from ...rendering import Gaussians
from ..reference_views import ReferenceViews, compute_coverage_mask

_CLICK_COUNT = 10  # point prompts per view, whose masks are compared and from which parts are proposed
_MAX_PART_COUNT = 5  # per view
_MIN_STABLE_IOU = 0.8  # between a part's mask from a click and its mask from its bounding box


@dataclass(frozen=True)
class MaskIouMetrics:
    """The mean IoU of SAM's masks with those of the same prompts on the original. The fields are stored keys."""

    parts: float | None  # None if SAM finds no parts in the original
    whole: float
    clicks: float  # over all three candidates of each click, since their ranking changes by chance


class ViewMasks(NamedTuple):
    """SAM's masks in one view."""

    boxes: Tensor  # [1 + parts, H, W]
    clicks: Tensor  # [P, 3, H, W], within the asset


@dataclass(frozen=True)
class MaskComparison:
    """SAM's IoU on a changed asset and on its noise baseline, and its masks [1 + parts, H, W] in the first view."""

    overlap: MaskIouMetrics
    noise_overlap: MaskIouMetrics
    original_masks: Tensor
    changed_masks: Tensor


class MaskIouEvaluator:
    """Finds prompts and their masks in the original's renders. It calls `on_step` after each segmented image."""

    @torch.no_grad()
    def __init__(
        self, segmenter: Segmenter, reference_views: ReferenceViews, on_step: Callable[[], None] = lambda: None
    ) -> None:
        self._segmenter = segmenter
        self._reference_views = reference_views
        self._on_step = on_step
        self.boxes: list[Tensor] = []  # [1 + parts, 4] for each view; the first box is around the whole asset
        self._asset_masks: list[Tensor] = []  # [H, W] for each view
        self.masks: list[ViewMasks] = []
        for image, alpha in zip(reference_views.images, reference_views.alphas, strict=True):
            asset_mask = compute_coverage_mask(alpha[..., 0])
            embedding = segmenter.embed_image(image)
            boxes = torch.stack([compute_bounding_box(asset_mask), *self._find_part_boxes(embedding, asset_mask)])
            self.boxes.append(boxes)
            self._asset_masks.append(asset_mask)
            self.masks.append(self._predict_view_masks(embedding, boxes, asset_mask))
            on_step()

    @torch.no_grad()
    def predict_masks(self, images: Sequence[Tensor]) -> list[ViewMasks]:
        """Return SAM's masks in each of `images`, for the original's prompts in that view."""
        masks = []
        for image, boxes, asset_mask in zip(images, self.boxes, self._asset_masks, strict=True):
            masks.append(self._predict_view_masks(self._segmenter.embed_image(image), boxes, asset_mask))
            self._on_step()
        return masks

    def measure_iou(self, masks: Sequence[ViewMasks]) -> MaskIouMetrics:
        """Compare `masks`, from `predict_masks`, with the original's."""
        pairs = list(zip(masks, self.masks, strict=True))
        view_ious = [compute_iou(view.boxes, reference.boxes) for view, reference in pairs]
        click_ious = torch.cat([compute_iou(view.clicks, reference.clicks) for view, reference in pairs])
        part_ious = torch.cat([ious[1:] for ious in view_ious])
        return MaskIouMetrics(
            parts=float(part_ious.mean()) if len(part_ious) else None,
            whole=float(np.mean([ious[0].item() for ious in view_ious])),
            clicks=float(click_ious.mean()),
        )

    def compare_with_noise(self, images: Sequence[Tensor], noise_baseline: Gaussians) -> MaskComparison:
        """Measure the IoU in `images`, and in renders of `noise_baseline` at equal PSNR."""
        masks = self.predict_masks(images)
        noise_masks = self.predict_masks(self._reference_views.render_at_matched_psnr(noise_baseline, images))
        return MaskComparison(
            self.measure_iou(masks), self.measure_iou(noise_masks), self.masks[0].boxes, masks[0].boxes
        )

    def _predict_view_masks(self, embedding: ImageEmbedding, boxes: Tensor, asset_mask: Tensor) -> ViewMasks:
        clicks = sample_clicks(asset_mask, _CLICK_COUNT, np.random.default_rng(0))
        logits = self._segmenter.predict_click_logits(embedding, clicks).logits
        return ViewMasks(self._predict_box_masks(embedding, boxes), (logits > 0) & asset_mask.to(logits.device))

    def _predict_box_masks(self, embedding: ImageEmbedding, boxes: Tensor) -> Tensor:
        return self._segmenter.predict_box_logits(embedding, boxes) > 0

    def _find_part_boxes(self, embedding: ImageEmbedding, asset_mask: Tensor) -> list[Tensor]:
        """Return the boxes of the parts that SAM finds both by a click and by a box. Other masks change by chance."""
        rng = np.random.default_rng(0)
        boxes = []
        for part_mask in propose_part_masks(self._segmenter, embedding, asset_mask, _CLICK_COUNT, rng):
            box = compute_bounding_box(part_mask)
            box_mask = self._predict_box_masks(embedding, box[None])[0]
            if compute_iou(part_mask, box_mask) > _MIN_STABLE_IOU:
                boxes.append(box)
        return boxes[:_MAX_PART_COUNT]
