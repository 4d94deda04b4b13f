"""A decoded image that the user supplied."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from splatward_core import Camera, create_aspect_ratio_error

MAX_RESOLUTION = 2048  # pixels: a larger image is downsampled to this longer side


@dataclass(frozen=True)
class InputImage:
    """An image, with what is known about its compression."""

    name: str  # the file name, for messages
    rgba: Tensor  # [H, W, 4] sRGB in [0, 1]
    jpeg_options: dict[str, object] | None  # for a JPEG, the Pillow options that compress another image the same way

    @property
    def rgb(self) -> Tensor:
        """The color channels [H, W, 3]."""
        return self.rgba[..., :3]

    @property
    def alpha(self) -> Tensor:
        """The alpha channel [H, W, 1]."""
        return self.rgba[..., 3:]

    @cached_property
    def premultiplied(self) -> np.ndarray:
        """The image on black, and its alpha [H, W, 4]."""
        return torch.cat([self.rgb * self.alpha, self.alpha], dim=2).numpy()

    def has_aspect_ratio(self, camera: Camera) -> bool:
        """Return whether the image could be a resized render of `camera`."""
        height, width = self.rgba.shape[:2]
        return camera.has_aspect_ratio(width, height)

    def check_aspect_ratio(self, camera: Camera) -> None:
        """Raise a SplatwardError unless the image has the aspect ratio of `camera`."""
        if not self.has_aspect_ratio(camera):
            height, width = self.rgba.shape[:2]
            raise create_aspect_ratio_error(self.name, width, height, camera)
