"""Renders of the original asset, with which the renders of a changed asset are compared."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..ops.metrics import compute_psnr
from ..rendering import BlendWeights, Gaussians, compute_blend_weights, render

BLACK = (0.0, 0.0, 0.0)
_COVERAGE_THRESHOLD = 0.5  # the mean alpha from which a pixel or a latent cell belongs to the asset
_MAX_CACHED_PIXEL_COUNT = 4 * 256 * 256  # of all views together, below which their blend weights are cached
_GAIN_ITERATION_COUNT = 6  # one is not enough, because amplified images are clipped to [0, 1]
_MAX_GAIN_STEP_DB = 40


def compute_coverage_mask(alpha: Tensor) -> Tensor:
    """Return where `alpha` shows the asset. For a translucent asset, the threshold is half of the maximum alpha."""
    return alpha >= min(_COVERAGE_THRESHOLD, float(alpha.max()) / 2)


def amplify_difference(references: Sequence[Tensor], images: Sequence[Tensor], gain: float) -> list[Tensor]:
    """Return `images`, with the difference of each from its reference multiplied by `gain`."""
    return [reference.lerp(image, gain).clamp(0, 1) for reference, image in zip(references, images, strict=True)]


class ReferenceViews:
    """Renders `original` from `cameras`, and compares other images of the same views with those renders."""

    @torch.no_grad()
    def __init__(self, original: Gaussians, cameras: Sequence[Camera], background: Sequence[float] = BLACK) -> None:
        self.original = original
        self.cameras = cameras
        self._background = background

        # On a CPU, most of a render's time goes into the blend weights, which depend only on the geometry.
        self._blend_weights: list[BlendWeights] | None = None
        pixel_count = sum(camera.width * camera.height for camera in cameras)
        if original.device.type == "cpu" and pixel_count < _MAX_CACHED_PIXEL_COUNT:
            self._blend_weights = [compute_blend_weights(original, camera) for camera in cameras]

        self.images: list[Tensor] = []  # [H, W, 3] for each camera
        self.alphas: list[Tensor] = []  # [H, W, 1] for each camera
        for image, alpha in self._render_views(original):
            self.images.append(image.clamp(0, 1))
            self.alphas.append(alpha)
        pixel_alphas = torch.cat([alpha.flatten() for alpha in self.alphas])  # [P], the pixels of all views
        self.is_empty = not pixel_alphas.any()
        self.asset_mask = compute_coverage_mask(pixel_alphas)  # [P]

    def has_cameras(self, cameras: Sequence[Camera]) -> bool:
        """Return whether `cameras` give the same images as those of these views."""
        return len(cameras) == len(self.cameras) and all(
            (camera.width, camera.height) == (other.width, other.height) and camera.has_same_view(other)
            for camera, other in zip(cameras, self.cameras, strict=True)
        )

    @torch.no_grad()
    def render_images(self, gaussians: Gaussians) -> list[Tensor]:
        """Render `gaussians` from each camera, clipped to [0, 1]."""
        return [image.clamp(0, 1) for image, _ in self._render_views(gaussians)]

    def compute_differences(self, images: Sequence[Tensor]) -> Tensor:
        """Return the differences [P, 3] of `images` from the original's, for the pixels of all views."""
        pairs = zip(images, self.images, strict=True)
        return torch.cat([(image - reference).flatten(0, 1) for image, reference in pairs])

    def compute_asset_psnr(self, images: Sequence[Tensor]) -> float:
        """Return the PSNR of `images` on the asset's pixels, which an empty background does not inflate."""
        return compute_psnr(self.compute_differences(images)[self.asset_mask].square())

    def compute_matching_gain(self, noise_images: Sequence[Tensor], images: Sequence[Tensor]) -> float:
        """Return the gain on the error of `noise_images` at which they have the asset PSNR of `images`."""
        target_psnr = self.compute_asset_psnr(images)
        gain = 1.0
        for _ in range(_GAIN_ITERATION_COUNT):
            psnr = self.compute_asset_psnr(amplify_difference(self.images, noise_images, gain))
            gain *= 10 ** (min(psnr - target_psnr, _MAX_GAIN_STEP_DB) / 20)
        return gain

    def render_at_matched_psnr(self, noise_baseline: Gaussians, images: Sequence[Tensor]) -> list[Tensor]:
        """Render `noise_baseline`, and scale its error so that it has the asset PSNR of `images`."""
        noise_images = self.render_images(noise_baseline)
        gain = self.compute_matching_gain(noise_images, images)
        return amplify_difference(self.images, noise_images, gain)

    def _render_views(self, gaussians: Gaussians) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the unclipped image [H, W, 3] and the alpha [H, W, 1] of each view."""
        if self._blend_weights is None or not gaussians.has_same_geometry(self.original):
            for camera in self.cameras:
                yield render(gaussians, camera, self._background)
            return
        for view in self._blend_weights:
            colors = gaussians.evaluate_sh(view.camera, view.gaussian_ids).clamp_min(0)  # [V, 3]
            image = view.blend(colors)
            yield image + (1 - view.alpha) * image.new_tensor(self._background), view.alpha
