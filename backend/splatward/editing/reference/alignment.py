"""The alignment of an editor's output with the view that it was given."""

import logging

import torch
from torch import Tensor

from splatward_core import Camera, SplatwardError

from ...rendering import Gaussians
from ..gt_image import GtImage, analyze_gt_image
from ..input_image import InputImage
from ..view_matching import MIN_REGISTERED_SIZE, View, ViewMatcher

logger = logging.getLogger(__name__)


def _create_input_image(image: Tensor) -> InputImage:
    rgba = torch.nn.functional.pad(image.cpu(), (0, 1), value=1)
    return InputImage("the editor's image", rgba, jpeg_options=None)


def align_output(image: Tensor, gaussians: Gaussians, camera: Camera) -> GtImage | None:
    """Register `image` [H, W, 3] with the unedited `gaussians`, or return None if it does not show that view."""
    input_image = _create_input_image(image)
    try:
        if max(image.shape[:2]) < MIN_REGISTERED_SIZE:
            return analyze_gt_image(input_image, gaussians, camera)
        matcher = ViewMatcher(gaussians, [], check_cancelled=lambda: None)
        match = matcher.find_match(input_image, [View(camera, index=None)])
        return None if match is None else analyze_gt_image(input_image, gaussians, camera, match.registration)
    except SplatwardError as error:  # The image is mirrored, or shows only background.
        logger.info("The editor's image can't be aligned: %s", error)
        return None


def align_gt_output(image: Tensor, gaussians: Gaussians, camera: Camera) -> GtImage:
    """Return a generated GT `image` [H, W, 3]. If it can't be registered, it counts as the view's whole frame."""
    return align_output(image, gaussians, camera) or analyze_gt_image(_create_input_image(image), gaussians, camera)
