"""The frame of a GT image: its view, on the pixel grid of the image, which then needs no resampling."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from splatward_core import Camera

from .input_image import MAX_RESOLUTION
from .registration import Warp

_MAX_PIXEL_ASPECT_RATIO = 1.05  # An image that is stretched further is resampled to square pixels.
_MAX_GRID_ERROR = 0.1  # pixels: a view whose borders are this close to the image's pixel grid is taken to be on it
_MAX_UNSCALED_GRID_ERROR = 0.2  # the same for a view that kept its size, so that it was probably only cropped or padded


@dataclass(frozen=True)
class GtFrame:
    """A camera whose image is the view's, to within half a pixel at the borders, and the way to get that image."""

    camera: Camera
    view_warp: Warp  # from this frame to the view's own
    image_warp: Warp  # from this frame to the returned image
    offset: tuple[int, int] | None  # of this frame in the returned image, in pixels; None if it must be resampled

    @classmethod
    def from_warp(cls, view_camera: Camera, warp: Warp, image_size: tuple[int, int]) -> Self:
        """Return the frame of an image of `image_size`, which `warp` aligns with the view of `view_camera`."""
        view_size = np.array([view_camera.width, view_camera.height])
        extent = warp.scale * image_size  # [2] of the view, in the image's pixels
        magnification = extent / view_size
        # A side of an image that was only resized is rounded, so a small one may seem to be stretched.
        is_square = magnification.max() <= _MAX_PIXEL_ASPECT_RATIO * ((extent + 1) / view_size).min()
        if not warp.is_rectangle or not is_square or round(extent.max()) > MAX_RESOLUTION:
            resolution = min(round(np.sqrt(magnification.prod()) * view_size.max()), MAX_RESOLUTION)
            size = np.maximum(np.round(view_size * resolution / view_size.max()), 1)
            full_frame = Warp.from_rectangle((0, 0), (1, 1))
            return cls(_reframe_camera(view_camera, full_frame, size), full_frame, warp, offset=None)

        borders = (warp.matrix[:, 2] * image_size) + np.stack([np.zeros(2), extent])  # [2, 2] two opposite corners
        start, end = np.round(borders)
        max_error = _MAX_UNSCALED_GRID_ERROR if np.array_equal(end - start, view_size) else _MAX_GRID_ERROR
        if np.abs(borders - (start, end)).max() < max_error:
            borders = np.stack([start, end])
        extent = borders[1] - borders[0]
        size = np.maximum(end - start, 1)
        view_warp = Warp.from_rectangle((start - borders[0]) / extent, size / extent)
        image_warp = Warp.from_rectangle(start / image_size, size / image_size)
        return cls(_reframe_camera(view_camera, view_warp, size), view_warp, image_warp, (int(start[0]), int(start[1])))

    def extract(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the returned `image` [H, W, C] in this frame [h, w, C], and the mask [h, w] of what it covers."""
        interpolation = cv2.INTER_LANCZOS4 if self.offset is None else cv2.INTER_NEAREST
        pixels, covered_mask = self.image_warp.resample(image, self.camera.width, self.camera.height, interpolation)
        return pixels.clip(0, 1), covered_mask


def _reframe_camera(camera: Camera, view_warp: Warp, size: np.ndarray) -> Camera:
    """Return the camera whose image of `size` [2] shows the rectangle `view_warp` of the image of `camera`."""
    view_size = np.array([camera.width, camera.height])
    magnification = size / (view_warp.scale * view_size)
    fx, fy = (magnification * (camera.fx, camera.fy)).tolist()
    cx, cy = (magnification * ((camera.cx, camera.cy) - view_warp.matrix[:, 2] * view_size)).tolist()
    return replace(camera, width=int(size[0]), height=int(size[1]), fx=fx, fy=fy, cx=cx, cy=cy)
