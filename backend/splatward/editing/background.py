"""Separation of the asset from what else a returned image shows: padding, and a background that may be new."""

from typing import NamedTuple

import cv2
import numpy as np

from .registration import resize_array

_LEVEL = 1 / 255  # one step of an 8-bit channel
EMPTY_ALPHA = _LEVEL
_MIN_SAMPLE_COUNT = 50  # pixels of background
_SILHOUETTE_MARGIN = 3  # pixels beside the asset or padding, in which resampling and JPEG ring
_PLAIN_TOLERANCE = 8 * _LEVEL
_MAX_PLAIN_OUTLIER_FRACTION = 0.01
_MIN_PAINT_DEVIATION = 32 * _LEVEL  # JPEG rings by less
_MAX_PAINTED_FRACTION = 0.1  # of a plain background; more is a new background
_MAX_INPAINTING_RESOLUTION = 256  # pixels
_EPSILON = 1e-6

_MAX_OUTER_LINE_DEVIATION = 2 * _LEVEL
_MAX_BAR_DEVIATION = 6 * _LEVEL
_BAR_PASS_COUNT = 2  # A bar can be uniform only after the bars that it crosses are removed.

_ERASED_TOLERANCE = 4 * _LEVEL
_MIN_ERASED_CONTRAST = 0.1


class Background(NamedTuple):
    color: np.ndarray  # [H, W, 3] also where the asset hides it
    is_plain: bool  # whether it has one color, which is then known behind a translucent pixel too
    paint_count: int  # the pixels of it that were painted on


def compute_max_norm(difference: np.ndarray) -> np.ndarray:
    """Return the largest absolute channel [H, W] of `difference` [H, W, 3]."""
    red, green, blue = np.moveaxis(np.abs(difference), -1, 0)
    return np.maximum(np.maximum(red, green), blue)


def erode_image(image: np.ndarray, radius: int) -> np.ndarray:
    """Return the minimum of `image` [H, W], which may be a mask, within `radius` pixels."""
    kernel = np.ones((2 * radius + 1, 2 * radius + 1))
    return cv2.erode(image.view(np.uint8), kernel) > 0 if image.dtype == bool else cv2.erode(image, kernel)


def _count_bar_lines(lines: np.ndarray, asset_mask: np.ndarray) -> int:
    """Return how many of the first `lines` [L, N, 3] have one color, both overall and within `asset_mask` [L, N]."""
    color = np.median(lines[0], axis=0)
    for index, (line, line_mask) in enumerate(zip(lines, asset_mask, strict=True)):
        deviations = compute_max_norm(line - color)
        limit = _MAX_BAR_DEVIATION if index else _MAX_OUTER_LINE_DEVIATION
        if deviations.mean() > limit or (line_mask.any() and deviations[line_mask].mean() > _MAX_BAR_DEVIATION):
            return index
    return 0


def find_content_mask(image: np.ndarray, asset_mask: np.ndarray) -> np.ndarray:
    """Return the mask [H, W] of `image` [H, W, 3] without the uniform bars at its sides.

    `asset_mask` [H, W] is where the asset would be. A plain background beside the asset counts as a bar too.
    """
    content_mask = np.zeros(image.shape[:2], bool)
    content_window = content_mask
    for _ in range(4 * _BAR_PASS_COUNT):  # Each rotation brings another side to the top.
        line_count = _count_bar_lines(image, asset_mask)
        image, asset_mask, content_window = (
            np.rot90(array[line_count:]) for array in (image, asset_mask, content_window)
        )
    content_window[:] = True
    return content_mask


def _inpaint(image: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fill `image` [H, W, 3], which is premultiplied by `weights` [H, W], by push-pull interpolation."""
    height, width = weights.shape
    if max(height, width) == 1:
        return image / max(float(weights[0, 0]), _EPSILON)
    coarse_size = ((width + 1) // 2, (height + 1) // 2)
    coarse_weights = resize_array(weights, *coarse_size)
    gain = np.minimum(4 * coarse_weights, 1) / np.maximum(coarse_weights, _EPSILON)
    coarse = _inpaint(resize_array(image, *coarse_size) * gain[..., None], coarse_weights * gain)
    return image + (1 - weights[..., None]) * resize_array(coarse, width, height)


def estimate_background(image: np.ndarray, alpha: np.ndarray, sample_masks: list[np.ndarray]) -> Background:
    """Return the background of `image` [H, W, 3], in which the asset has `alpha` [H, W].

    It is estimated within the first of `sample_masks` [H, W] that shows enough of it.
    """
    empty_mask = erode_image(alpha < EMPTY_ALPHA, _SILHOUETTE_MARGIN)
    candidates = (empty_mask & erode_image(mask, _SILHOUETTE_MARGIN) for mask in sample_masks)
    sample_mask = next((mask for mask in candidates if mask.sum() >= _MIN_SAMPLE_COUNT), None)
    if sample_mask is None:
        return Background(np.zeros_like(image), is_plain=True, paint_count=0)
    samples = image[sample_mask]
    median = np.median(samples[:: len(samples) // _MAX_INPAINTING_RESOLUTION**2 + 1], axis=0)
    deviations = compute_max_norm(samples - median)
    outlier_mask = deviations > _PLAIN_TOLERANCE
    paint_count = int((deviations > _MIN_PAINT_DEVIATION).sum()) if outlier_mask.mean() < _MAX_PAINTED_FRACTION else 0
    if outlier_mask.mean() < _MAX_PLAIN_OUTLIER_FRACTION:
        return Background(np.broadcast_to(median, image.shape), is_plain=True, paint_count=paint_count)
    height, width = alpha.shape
    size = (min(width, _MAX_INPAINTING_RESOLUTION), min(height, _MAX_INPAINTING_RESOLUTION))
    weights = sample_mask.astype(np.float32)
    color = _inpaint(resize_array(image * weights[..., None], *size), resize_array(weights, *size))
    return Background(resize_array(color, width, height), is_plain=False, paint_count=paint_count)


def find_erased_mask(image: np.ndarray, view: np.ndarray, background: Background) -> np.ndarray:
    """Return the mask [H, W] of the parts of `view` [H, W, 4] over which a new background extends in `image`.

    An editor that isolates a subject removes its floor in this way. On black, the same color is taken for paint.
    """
    if not background.is_plain or background.color[0, 0].max() < _PLAIN_TOLERANCE:
        return np.zeros(image.shape[:2], bool)
    has_background_color = compute_max_norm(image - background.color) < _ERASED_TOLERANCE
    component_count, component_ids = cv2.connectedComponents(has_background_color.view(np.uint8), connectivity=4)
    is_outside = np.bincount(component_ids[view[..., 3] < EMPTY_ALPHA], minlength=component_count) > 0
    # Any tone curve maps the asset's black to the color that it gives the background.
    is_distinct = compute_max_norm(view[..., :3]) > _MIN_ERASED_CONTRAST
    is_distinct &= compute_max_norm(view[..., :3] - view[..., 3:] * background.color) > _MIN_ERASED_CONTRAST
    return has_background_color & is_outside[np.asarray(component_ids, int)] & is_distinct
