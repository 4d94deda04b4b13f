"""The outputs of the jobs that change an asset."""

from pathlib import Path

import torch

from splatward_core import Camera, Splats, write_bytes, write_splats
from splatward_core.settings.registry import ASSET_FILE_NAME, COMPARISON_FILE_NAME

from ...rendering import Gaussians, render
from .image_output import create_comparison_image, encode_png

_COMPARISON_SIZE = 512  # the longer side of each view, in pixels


@torch.no_grad()
def write_comparison(
    before: Gaussians, after: Gaussians, camera: Camera, output_directory: Path, far_camera: Camera | None = None
) -> None:
    """Write the image that shows both assets from `camera`, and their difference. `far_camera` adds a second row."""
    cameras = [item.with_resolution(_COMPARISON_SIZE) for item in (camera, far_camera) if item is not None]
    before_image, after_image = (torch.cat([render(asset, item)[0] for item in cameras]) for asset in (before, after))
    image = create_comparison_image(before_image, after_image)
    write_bytes(output_directory / COMPARISON_FILE_NAME, encode_png(image))


def write_asset(
    result: Splats, before: Gaussians, camera: Camera, output_directory: Path, far_camera: Camera | None = None
) -> None:
    """Write the changed asset `result`, and its comparison with `before`."""
    write_splats(result, output_directory / ASSET_FILE_NAME)
    write_comparison(before, Gaussians.from_splats(result, before.device), camera, output_directory, far_camera)
