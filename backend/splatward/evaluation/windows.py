"""Finds the part of a view with the most of the asset's detail, since a VAE is slow on whole views."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from splatward_core import Camera

from ..ops.image import compute_luma
from .reference_views import compute_coverage_mask

_WINDOW_STRIDE = 8  # pixels
_MIN_GRADIENT = 1e-4  # of the luma, for each pixel: a flat part of the asset still outweighs the background
_MIN_RELATIVE_SCORE = 0.98  # a window with this fraction of the highest score counts as equally good


class Window(NamedTuple):
    """A rectangle of a view, in pixels."""

    left: int
    top: int
    width: int
    height: int

    def crop_camera(self, camera: Camera) -> Camera:
        return camera.with_crop(*self)

    def crop_image(self, image: Tensor) -> Tensor:
        return image[self.top : self.top + self.height, self.left : self.left + self.width]


def find_changed_window(image: Tensor, other_image: Tensor, margin: int, alignment: int = 1) -> Window:
    """Return the bounding box of the pixels at which two images [H, W, 3] differ, or all pixels if there are none.

    It is extended by `margin` pixels and then to multiples of `alignment`, as far as the images reach.
    """
    height, width = image.shape[:2]
    coordinates = (image != other_image).any(2).nonzero().cpu()  # [P, 2]
    if not len(coordinates):
        return Window(0, 0, width, height)
    top, left = ((coordinates.amin(0) - margin).clamp_min(0) // alignment * alignment).tolist()
    bottom, right = (((coordinates.amax(0) + margin) // alignment + 1) * alignment).tolist()
    return Window(left, top, min(right, width) - left, min(bottom, height) - top)


def find_filled_window(image: Tensor, alpha: Tensor, size: int) -> Window:
    """Return the window of at most `size` pixels that the asset's detail fills best, or the most central of several.

    `image` [H, W, 3] and `alpha` [H, W, 1] are a render of the asset. By alpha alone, a plain pedestal or wall wins.
    """
    height = min(alpha.shape[0], size)
    width = min(alpha.shape[1], size)
    luma = compute_luma(image)[..., 0].cpu()  # [H, W]
    vertical_gradients = luma.diff(dim=0, append=luma[-1:])
    horizontal_gradients = luma.diff(dim=1, append=luma[:, -1:])
    gradients = torch.hypot(vertical_gradients, horizontal_gradients).clamp_min(_MIN_GRADIENT)
    # The square root keeps one sharp edge, such as the silhouette, from outweighing a textured surface.
    detail = gradients.sqrt() * compute_coverage_mask(alpha[..., 0]).cpu()
    scores = avg_pool2d(detail[None], (height, width), _WINDOW_STRIDE)[0]
    candidates = torch.nonzero(scores >= _MIN_RELATIVE_SCORE * scores.max()).float()  # [K, 2]
    distances = (candidates - candidates.mean(0)).norm(dim=1)
    row, column = candidates[distances.argmin()].int().tolist()
    return Window(column * _WINDOW_STRIDE, row * _WINDOW_STRIDE, width, height)
