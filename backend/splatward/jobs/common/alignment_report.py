"""The line and the image that tell the user how a GT image was aligned with its view."""

import itertools
import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from ...editing.gt_image import GtImage
from ...editing.input_image import InputImage
from ...editing.registration import resize_array
from ...editing.view_matching import ViewMatch
from ...ops.image import to_pil_image
from .image_output import create_labeled_row

# A smaller change is not reported.
_MIN_RATIO_CHANGE = 0.001
_MIN_DEGREES = 0.05

_OUTLINE_COLOR = (0, 1, 1)
_OUTLINE_POINT_COUNT = 32  # on each side of the view
_UNUSED_COLOR = (0.15, 0.2, 0.6)
_PAINT_COLOR = (1, 0.2, 0.8)
_PAINT_OPACITY = 0.5
_EDGE_THRESHOLDS = (100, 250)  # of the Canny detector, for 8-bit pixels
_EDGE_SMOOTHING_SIGMA = 1  # pixels
_LABELS = ("returned, with the view's frame", "aligned, with the view's edges", "pink: changed, blue: not used")


def _list_changes(image: InputImage, match: ViewMatch) -> list[str]:
    """Return phrases for the warp, relative to a view that is centered in the image and just fits in it."""
    warp = match.registration.warp
    image_size = np.array(image.rgba.shape[1::-1])
    view_size = np.array([match.view.camera.width, match.view.camera.height])
    linear = warp.matrix[:, :2] * image_size[:, None] / view_size  # in pixels
    scale_x, scale_y = np.linalg.norm(linear, axis=0)
    is_stretched = abs(scale_x / scale_y - 1) > _MIN_RATIO_CHANGE
    zoom = min(scale_x, scale_y) / (image_size / view_size).min()
    shift = (warp.matrix @ (0.5, 0.5, 1) - 0.5) * image_size
    degrees = math.degrees(math.atan2(linear[1, 0] - linear[0, 1], np.trace(linear)))
    changes = [f"zoom {zoom - 1:+z.1%}", f"shift {shift[0]:+z.1f}, {shift[1]:+z.1f} px"]
    if is_stretched:
        changes.append(f"width stretched {scale_x / scale_y - 1:+.1%}")
    if abs(degrees) > _MIN_DEGREES:
        changes.append(f"rotation {degrees:+.1f}°")
    drift = match.registration.drift_distance * (warp.scale * image_size).max()
    return [*changes, f"drift {drift:.1f} px" if drift else "no drift"]


def describe_alignment(image: InputImage, match: ViewMatch, *, is_view_given: bool) -> str:
    """Return one sentence on the view that `image` shows, and on its zoom, shift and drift."""
    view_name = "the view that it was rendered from" if match.view.index is None else f"view {match.view.index}"
    if is_view_given and match.view.index is not None:  # Blender gives a number that its user never sees.
        view_name = "its view"
    if not match.registration.is_verified:
        return f"{image.name} has too few edges in common with {view_name} to be aligned, and is used as it is."
    if match.registration.is_full_frame and image.has_aspect_ratio(match.view.camera):
        return f"{image.name} is already aligned with {view_name}."
    return f"Aligned {image.name} with {view_name}: {', '.join(_list_changes(image, match))}."


def _draw_view_frame(image: InputImage, match: ViewMatch, size: tuple[int, int]) -> np.ndarray:
    """Return `image` within `size`, with the outline of the view."""
    thumbnail = ImageOps.contain(to_pil_image(image.rgb * image.alpha), size)
    steps = np.linspace(0, 1, _OUTLINE_POINT_COUNT)
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    outline = np.concatenate([start + steps[:, None] * (end - start) for start, end in itertools.pairwise(corners)])
    panel = Image.new("RGB", size, "gray")
    offset = (np.array(size) - thumbnail.size) // 2
    panel.paste(thumbnail, tuple(offset.tolist()))
    points = match.registration.warp.transform_points(outline) * (np.array(thumbnail.size) - 1) + offset
    ImageDraw.Draw(panel).line(points.ravel().tolist(), tuple(255 * level for level in _OUTLINE_COLOR))
    return np.asarray(panel) / 255


def create_alignment_row(image: InputImage, match: ViewMatch, reference: np.ndarray, gt: GtImage) -> Image.Image:
    """Return three panels of the size of the view's render `reference` [H, W, 4]: as returned, aligned, and as used."""
    height, width = reference.shape[:2]
    aligned, covered_mask = match.registration.warp.resample(image.premultiplied[..., :3], width, height)
    aligned *= covered_mask[..., None]
    smoothed = cv2.GaussianBlur(reference[..., :3], (0, 0), _EDGE_SMOOTHING_SIGMA)
    aligned[cv2.Canny((255 * smoothed).astype(np.uint8), *_EDGE_THRESHOLDS) > 0] = _OUTLINE_COLOR

    layers = (gt.image, gt.confidence, gt.paint_mask.float())
    used, confidence, paint = (np.atleast_3d(resize_array(layer.cpu().numpy(), width, height)) for layer in layers)
    used = used + _PAINT_OPACITY * paint * (_PAINT_COLOR - used)
    used = used + (1 - np.maximum(confidence, paint)) * (_UNUSED_COLOR - used)
    panels = [_draw_view_frame(image, match, (width, height)), aligned, used]
    return create_labeled_row([torch.from_numpy(panel.astype(np.float32)) for panel in panels], _LABELS)


def stack_rows(rows: Sequence[Image.Image]) -> Image.Image:
    """Return `rows` below each other."""
    stacked = Image.new("RGB", (max(row.width for row in rows), sum(row.height for row in rows)))
    top = 0
    for row in rows:
        stacked.paste(row, (0, top))
        top += row.height
    return stacked
