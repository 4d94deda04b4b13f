"""Interpretation of the user's GT (ground truth) image as a change to one view, however the image was saved."""

import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from splatward_core import Camera, SplatwardError
from splatward_core.settings.edit import VIEW_SIZE

from ..rendering import Gaussians, render
from .background import (
    EMPTY_ALPHA,
    Background,
    compute_max_norm,
    erode_image,
    estimate_background,
    find_content_mask,
    find_erased_mask,
)
from .depth import MIN_SURFACE_ALPHA
from .gt_frame import GtFrame
from .input_image import MAX_RESOLUTION, InputImage
from .paint_detection import detect_paint
from .registration import REFERENCE_RESOLUTION, Registration

# An image that is painted all over fits every hypothesis about equally badly. This factor then favors its own size.
_RESAMPLING_PENALTY = 1.1
_MAX_NOISE_RESIDUAL = 0.14  # the square root of 5 levels
_RESIDUAL_SAMPLE_COUNT = 50_000  # pixels
_OPAQUE_IMAGE_ALPHA = 0.999  # allows for the rounding error of resampling
_JPEG_BLOCK_SIZE = 16  # pixels, with chroma subsampling
# These are in pixels of a view at REFERENCE_RESOLUTION.
_BORDER_MARGIN = 3  # beside padding or an erased part
_SILHOUETTE_MARGIN = 1
_DRIFTED_SILHOUETTE_MARGIN = 3
_MIN_RESTYLED_FRACTION = 0.25  # With more paint, an uncertain pixel has more likely changed than not.
_GRADE_SIGMA = 3  # pixels
_MIN_GRADE = 1.5 / 255  # the median low-frequency change
# The confidence rises from 0 to 1 between these two alphas.
_UNCERTAIN_ALPHA = 0.6
_CERTAIN_ALPHA = 0.98
_MIN_CONFIDENCE = 0.02  # of an uncertain pixel on the asset, which may be all that a thin part has


@dataclass(frozen=True)
class GtImage:
    """The GT image, aligned with a render of its view."""

    name: str  # the file name, for messages
    view_index: int | None  # the view's number; None if the image brought a camera that the rig does not have
    camera: Camera  # the view's, at the image's own resolution
    image: Tensor  # [H, W, 3] on black; equal to the render where `confidence` is 0
    confidence: Tensor  # [H, W] in 0..1: how far each pixel is evidence of the asset's new appearance
    paint_mask: Tensor  # [H, W] the painted pixels on the asset
    painted_fraction: float  # of the asset's pixels that the image shows
    background_pixel_count: int  # the painted pixels that have no surface under them
    alignment_report: str = ""  # one line on how the image was aligned


class _Hypothesis(NamedTuple):
    """One explanation of a returned image: a render resolution, and a meaning of the alpha channel."""

    image: np.ndarray  # [H, W, 3] the returned image without its alpha channel
    view: np.ndarray  # [H, W, 4] the premultiplied render that it was made from, in the same frame
    is_resampled: bool


def _render_array(gaussians: Gaussians, camera: Camera) -> np.ndarray:
    return torch.cat(render(gaussians, camera), dim=2).clamp(0, 1).cpu().numpy()


def _generate_source_views(gaussians: Gaussians, view_camera: Camera, frame: GtFrame) -> Iterator[np.ndarray]:
    """Yield each smaller or larger render [H, W, 4] that the image may be made from, resampled to `frame`."""
    size = (frame.camera.width, frame.camera.height)
    for resolution in {min(max(view_camera.width, view_camera.height), MAX_RESOLUTION), VIEW_SIZE} - {max(size)}:
        source = _render_array(gaussians, view_camera.with_resolution(resolution))
        yield frame.view_warp.resample(source, *size, cv2.INTER_LANCZOS4)[0].clip(0, 1)


def _generate_flattened_images(rgba: np.ndarray, view: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `rgba` as [H, W, 3] under each meaning that its alpha channel may have."""
    rgb, alpha = rgba[..., :3], rgba[..., 3:]
    if alpha.min() < _OPAQUE_IMAGE_ALPHA:
        yield view[..., :3] * (1 - alpha) + rgb * alpha  # a paint layer over the view
        yield rgb * alpha  # the asset's silhouette
    yield rgb


def _compute_residual(hypothesis: _Hypothesis, covered_mask: np.ndarray) -> float:
    """Return a robust distance between the image and the view, which the best hypothesis minimizes."""
    rows, columns = (indices[:: len(indices) // _RESIDUAL_SAMPLE_COUNT + 1] for indices in covered_mask.nonzero())
    pixels = hypothesis.image[rows, columns]  # [P, 3]
    colors, alpha = np.split(hypothesis.view[rows, columns], [3], axis=1)
    is_empty = alpha[:, 0] < EMPTY_ALPHA
    background = np.median(pixels[is_empty], axis=0) if is_empty.any() else 0
    distances = np.sqrt(np.abs(pixels - colors - (1 - alpha) * background))
    residual = float(distances[~is_empty].sum() / max(distances[~is_empty].size, 1))
    return residual * _RESAMPLING_PENALTY if hypothesis.is_resampled and residual > _MAX_NOISE_RESIDUAL else residual


def _simulate_saving(pixels: np.ndarray, image: InputImage, frame: GtFrame) -> np.ndarray:
    """Quantize and compress `pixels` [H, W, 3] in the way that `image` is known to have been."""
    levels = (255 * pixels.clip(0, 1)).round().astype(np.uint8)
    if image.jpeg_options:
        left, top = np.mod(frame.offset or (0, 0), _JPEG_BLOCK_SIZE)
        stream = io.BytesIO()
        Image.fromarray(np.pad(levels, ((top, 0), (left, 0), (0, 0)), "edge")).save(
            stream, "JPEG", **image.jpeg_options
        )
        levels = np.asarray(Image.open(stream))[top:, left:]
    return levels / np.float32(255)


def _scale_margin(margin: int, frame: GtFrame) -> int:
    return max(margin, round(margin * max(frame.camera.width, frame.camera.height) / REFERENCE_RESOLUTION))


def _find_content_mask(image: InputImage, frame: GtFrame, asset_mask: np.ndarray) -> np.ndarray:
    """Return the mask [H, W] of the pixels of `frame` that are neither cropped away nor padding."""
    height, width = image.rgba.shape[:2]
    columns, rows = (frame.image_warp.compute_grid(*asset_mask.shape[::-1])[asset_mask] * (width, height)).T
    is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    image_asset_mask = np.zeros((height, width), bool)
    image_asset_mask[rows[is_inside].astype(int), columns[is_inside].astype(int)] = True
    content_mask = find_content_mask(image.premultiplied[..., :3], image_asset_mask)
    content, covered_mask = frame.image_warp.resample(
        content_mask.astype(np.float32), frame.camera.width, frame.camera.height
    )
    return covered_mask & (content > 0.5)


def _remove_border(mask: np.ndarray, alpha: np.ndarray, margin: int) -> np.ndarray:
    """Return `mask` [H, W] without the pixels within `margin` of where it cuts off the asset, which has `alpha`."""
    is_solid = erode_image(alpha, 1) >= _UNCERTAIN_ALPHA
    return mask & erode_image(mask | ~is_solid, margin)


def _compute_confidence(alpha: np.ndarray, margin: int) -> np.ndarray:
    """Return the confidence [H, W] of a silhouette `alpha` [H, W] whose position is uncertain by `margin` pixels."""
    opacity = (erode_image(alpha, margin) - _UNCERTAIN_ALPHA) / (_CERTAIN_ALPHA - _UNCERTAIN_ALPHA)
    return opacity.clip(_MIN_CONFIDENCE, 1) * (alpha >= MIN_SURFACE_ALPHA)


def _select_hypothesis(
    rgba: np.ndarray, covered_mask: np.ndarray, rendered: np.ndarray, source_views: Iterable[np.ndarray]
) -> _Hypothesis:
    """Explain `rgba` [H, W, 4] by the frame's own render, or by one of the resampled `source_views`."""
    hypotheses = (
        _Hypothesis(flattened, view, is_resampled=view is not rendered)
        for view in itertools.chain([rendered], source_views)
        for flattened in _generate_flattened_images(rgba, view)
    )
    return min(hypotheses, key=lambda hypothesis: _compute_residual(hypothesis, covered_mask))


def _remove_background_error(
    difference: np.ndarray, alpha: np.ndarray, background: Background, margin: int
) -> np.ndarray:
    """Shrink `difference` [H, W, 3] by as much as the background can explain, where the asset has `alpha` [H, W].

    The background shows beside an edge that is misplaced by up to `margin` pixels, and through a translucent pixel.
    """
    min_alpha = erode_image(alpha, margin)
    max_alpha = -erode_image(-alpha, margin) if background.is_plain else 1
    uncertainty = (max_alpha - min_alpha)[..., None]
    return difference - difference.clip(-uncertainty, uncertainty)


def _is_graded(difference: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether `difference` [H, W, 3] shifts most of `mask` [H, W], even by too little to count as paint."""
    low_frequency = cv2.GaussianBlur(difference, (0, 0), _GRADE_SIGMA)
    return bool(np.median(compute_max_norm(low_frequency)[mask]) > _MIN_GRADE)


@torch.no_grad()
def analyze_gt_image(
    image: InputImage, gaussians: Gaussians, camera: Camera, registration: Registration | None = None
) -> GtImage:
    """Remove the background of `image`, and detect its paint. Without a `registration`, it is the whole view."""
    registration = registration or Registration.from_full_frame()
    frame = GtFrame.from_warp(camera, registration.warp, (image.rgba.shape[1], image.rgba.shape[0]))
    rgba, covered_mask = frame.extract(image.rgba.numpy())
    rendered = _render_array(gaussians, frame.camera)
    asset_mask = rendered[..., 3] >= MIN_SURFACE_ALPHA
    if not (asset_mask & covered_mask).any():
        raise SplatwardError("The GT view does not see the asset: choose another.")
    source_views = _generate_source_views(gaussians, camera, frame)
    pixels, view, is_resampled = _select_hypothesis(rgba, covered_mask, rendered, source_views)
    alpha = np.ascontiguousarray(view[..., 3])

    shown_mask = covered_mask if registration.is_full_frame else _find_content_mask(image, frame, asset_mask)
    background = estimate_background(pixels, alpha, [shown_mask, covered_mask])
    shown_mask = shown_mask & ~find_erased_mask(pixels, view, background)
    if registration.is_verified:  # Otherwise the image may be a paint layer, whose transparent pixels are unchanged.
        shown_mask &= rgba[..., 3] > EMPTY_ALPHA
    shown_mask = _remove_border(shown_mask, alpha, _scale_margin(_BORDER_MARGIN, frame)) & asset_mask
    if not shown_mask.any():
        raise SplatwardError(f"{image.name} shows only background where the asset is: start from the view's image.")

    unpainted = _simulate_saving(view[..., :3] + (1 - alpha[..., None]) * background.color, image, frame)
    difference = (pixels - unpainted) * shown_mask[..., None]
    margin = _scale_margin(_SILHOUETTE_MARGIN if registration.warp.drift is None else _DRIFTED_SILHOUETTE_MARGIN, frame)
    is_lossy = is_resampled or frame.offset is None or bool(image.jpeg_options)
    certain_difference = difference
    if is_lossy or not registration.is_full_frame or not background.is_plain:
        certain_difference = _remove_background_error(difference, alpha, background, margin)
    paint_mask = detect_paint(unpainted + certain_difference, unpainted, shown_mask, is_lossy=is_lossy) & shown_mask
    painted_fraction = float(paint_mask[shown_mask].mean())
    if painted_fraction < _MIN_RESTYLED_FRACTION and not _is_graded(difference, shown_mask):
        difference = certain_difference

    # Outside the paint, the difference has little compression noise, and no blur from a smaller render.
    paint = pixels - (1 - alpha[..., None]) * background.color
    image_on_black = np.where(paint_mask[..., None], paint, rendered[..., :3] + difference).clip(0, 1)
    return GtImage(
        name=image.name,
        view_index=None,
        camera=frame.camera,
        image=torch.from_numpy(image_on_black).to(gaussians.device),
        confidence=torch.from_numpy(_compute_confidence(alpha, margin) * shown_mask).to(gaussians.device),
        paint_mask=torch.from_numpy(paint_mask).to(gaussians.device),
        painted_fraction=painted_fraction,
        background_pixel_count=background.paint_count,
    )
