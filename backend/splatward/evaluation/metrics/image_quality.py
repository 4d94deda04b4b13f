"""Metrics for the visibility of a change: PSNR, FLIP and SSIM. Images are [H, W, 3], in [0, 1]."""

from dataclasses import dataclass
from functools import cached_property

import flip_evaluator
import torch
from torch import Tensor

from ...models.vgg import Vgg
from ...ops.metrics import compute_psnr
from ..reference_views import ReferenceViews
from ..windows import find_changed_window

# The metrics skip the pixels that are further than a margin from any change, such as most of an empty background.
_FLIP_MARGIN = 20  # twice the radius of its filters, so the result is exact
_LPIPS_MARGIN = 32
_VGG_STRIDE = 16


@dataclass(frozen=True)
class ImageQualityMetrics:
    """How much a set of images differs from the original's. The field names are keys of reports and job summaries."""

    psnr: float  # dB, over all pixels
    asset_psnr: float  # dB, over the asset's pixels
    flip: float  # the mean over the asset's pixels
    worst_pixel: float  # the maximum absolute error, in 8-bit levels


def compute_flip_map(original: Tensor, changed: Tensor) -> Tensor:
    """Return NVIDIA's FLIP error [H, W]: the perceived difference, from 0 to 1, when the two images alternate."""
    window = find_changed_window(original, changed, _FLIP_MARGIN)
    original_array = window.crop_image(original).cpu().contiguous().numpy()
    changed_array = window.crop_image(changed).cpu().contiguous().numpy()
    error_map = flip_evaluator.evaluate(original_array, changed_array, "LDR", applyMagma=False)[0]
    errors = torch.zeros(original.shape[:2])
    window.crop_image(errors).copy_(torch.from_numpy(error_map).view(window.height, window.width))
    return errors


def compute_lpips(vgg: Vgg, original: Tensor, changed: Tensor) -> float:
    """Return the mean LPIPS over all pixels."""
    window = find_changed_window(original, changed, _LPIPS_MARGIN, _VGG_STRIDE)
    area_fraction = window.width * window.height / original[..., 0].numel()
    return area_fraction * vgg.compute_lpips(window.crop_image(original), window.crop_image(changed))


class ViewComparison:
    """Compares `images` with the original's renders in `views`."""

    def __init__(self, views: ReferenceViews, images: list[Tensor]) -> None:
        self.views = views
        self.images = images

    @cached_property
    def flip_maps(self) -> list[Tensor]:
        """The FLIP error [H, W] of each view."""
        return list(map(compute_flip_map, self.views.images, self.images))

    def compute_image_quality(self) -> ImageQualityMetrics:
        """Return the metrics of all views together."""
        differences = self.views.compute_differences(self.images)  # [P, 3]
        flip_errors = torch.cat([flip_map.flatten() for flip_map in self.flip_maps])  # [P]
        return ImageQualityMetrics(
            psnr=compute_psnr(differences.square()),
            asset_psnr=self.views.compute_asset_psnr(self.images),
            flip=float(flip_errors[self.views.asset_mask.cpu()].mean()),
            worst_pixel=255 * float(differences.abs().max()),
        )


def compute_ssim(original: Tensor, changed: Tensor) -> float:
    """Return the SSIM over all pixels, with the Gaussian window of Wang et al."""
    from torchmetrics.functional.image import structural_similarity_index_measure

    original_batch = original.permute(2, 0, 1)[None]  # [1, 3, H, W]
    changed_batch = changed.permute(2, 0, 1)[None]
    ssim = structural_similarity_index_measure(changed_batch, original_batch, data_range=1.0)
    return float(ssim)  # type: ignore[arg-type]
