"""Small inputs for tests of editing."""

import torch

from splatward.cli.demo import create_vase
from splatward.editing.c3editor import (
    EditViews,
)
from splatward.rendering import Gaussians, render
from splatward_core import create_automatic_rig

RED_TINT = torch.tensor([1, 0.3, 0.2])


def extract_pixel_features(image):
    """Stand in for a perceptual network, so that the perceptual distance is the mean squared error."""
    return image.flatten() / image.numel() ** 0.5


def create_views(count, resolution=16):
    """Return `count` views of the demo vase. The GT image is view 1, tinted red."""
    splats = create_vase(2000)
    gaussians = Gaussians.from_splats(splats)
    cameras = [camera.with_resolution(resolution) for camera in create_automatic_rig(splats, views=count).training]
    originals = [render(gaussians, camera)[0].clamp(0, 1) for camera in cameras]
    return EditViews(cameras, originals, gt_view=1, gt_image=originals[1] * RED_TINT)
