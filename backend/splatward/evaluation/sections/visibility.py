"""The report's Visibility section: how much a change lowers the image quality."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d

from ...models.vgg import load_vgg
from ..context import EvaluationContext
from ..metrics.image_quality import compute_lpips, compute_ssim
from ..reference_views import compute_coverage_mask
from ..results import Metrics, ReportImages, SectionResult, load_optional_model, try_measure

_RELATIVE_PATCH_SIZE = 0.2  # of the view's longer side
_PATCH_STRIDE = 4  # pixels
_DIFFERENCE_GAIN = 4  # The caption in the template states it.
_EDIT_GRID_SIZE = 32  # cells per side of a view
_MIN_EDIT_COLOR_SHIFT = 30 / 255  # an edit moves the mean color of some cell by more than this


class _ViewPair(NamedTuple):
    split: str
    original: Tensor  # [H, W, 3]
    changed: Tensor  # [H, W, 3]
    alpha: Tensor  # [H, W, 1], of the original


def evaluate_visibility(context: EvaluationContext) -> SectionResult:
    """Measure the image quality in each split. The images are each split's first view, and the worst patch."""
    context.progress.start_stage("Measuring the visibility")
    metrics: Metrics = {}
    images = ReportImages()
    for split, reference_views in context.reference_views.items():
        changed_images = context.changed_images[split]
        ssims = list(map(compute_ssim, reference_views.images, changed_images))
        metrics[split] = asdict(context.comparisons[split].compute_image_quality()) | {
            "ssim": float(np.mean(ssims)),
            "lpips": try_measure(_measure_lpips, context, split),
        }
        images.private[f"views/{split}/original"] = reference_views.images[0]
        images.shareable[f"views/{split}/changed"] = changed_images[0]
        context.progress.check_cancelled()

    worst_view, flip_map = _find_worst_view(context)
    metrics["worst_view"] = worst_view.split
    patch = _find_worst_patch(flip_map)
    difference = worst_view.changed[patch] - worst_view.original[patch]
    images.private["worst_patch/original"] = worst_view.original[patch]
    images.private["worst_patch/difference"] = 0.5 + _DIFFERENCE_GAIN * difference
    images.shareable["worst_patch/changed"] = worst_view.changed[patch]
    return SectionResult(metrics, images)


def has_low_frequency_change(context: EvaluationContext) -> bool:
    """Return whether the mean color of a region of some view has changed clearly, as after an edit."""
    for view in _iterate_view_pairs(context):
        difference = (view.changed - view.original).permute(2, 0, 1)  # [3, H, W]
        cell_means = adaptive_avg_pool2d(difference, _EDIT_GRID_SIZE)
        if float(cell_means.abs().max()) > _MIN_EDIT_COLOR_SHIFT:
            return True
    return False


def _iterate_view_pairs(context: EvaluationContext) -> Iterator[_ViewPair]:
    for split, views in context.reference_views.items():
        for original, changed, alpha in zip(views.images, context.changed_images[split], views.alphas, strict=True):
            yield _ViewPair(split, original, changed, alpha)


def _measure_lpips(context: EvaluationContext, split: str) -> float:
    vgg = load_optional_model(load_vgg, context.settings.perceptual)
    pairs = zip(context.reference_views[split].images, context.changed_images[split], strict=True)
    distances = [compute_lpips(vgg, original, changed) for original, changed in pairs]
    return float(np.mean(distances))


def _find_worst_view(context: EvaluationContext) -> tuple[_ViewPair, Tensor]:
    """Return the view with the highest mean FLIP error on the asset, and its FLIP map [H, W]."""
    views = list(_iterate_view_pairs(context))
    flip_maps = [flip_map for comparison in context.comparisons.values() for flip_map in comparison.flip_maps]
    mean_errors = []
    for view, flip_map in zip(views, flip_maps, strict=True):
        asset_mask = compute_coverage_mask(view.alpha[..., 0]).cpu()
        mean_errors.append(float(flip_map[asset_mask].mean()))
    index = int(np.argmax(mean_errors))
    return views[index], flip_maps[index]


def _find_worst_patch(flip_map: Tensor) -> tuple[slice, slice]:
    """Return the rows and columns of the square patch with the highest mean in `flip_map` [H, W]."""
    patch_size = min(int(_RELATIVE_PATCH_SIZE * max(flip_map.shape)), *flip_map.shape)
    patch_means = avg_pool2d(flip_map[None], patch_size, _PATCH_STRIDE)[0]
    row, column = divmod(int(patch_means.argmax()), patch_means.shape[1])
    top = row * _PATCH_STRIDE
    left = column * _PATCH_STRIDE
    return slice(top, top + patch_size), slice(left, left + patch_size)
