"""The observations side by side in one reduced image, so that the analysis treats any number of views alike."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .filters import compute_local_contrast, compute_local_mean, compute_max_norm
from .observation import MIN_PIXEL_WEIGHT, Observation

_MAX_UNPOOLED_SIZE = 320  # pixels: a larger view is reduced by half, which also averages out compression noise
_GAP = 8  # pixels around each view
NOISE_SIGMA = 1.2  # pixels: this blur removes what resampling and compression leave
# A blurred difference is noise below a constant plus a fraction of the local contrast.
_MIN_CHANGE = 2 / 255
_NOISE_PER_CONTRAST = 0.04
_CONTRAST_WINDOW = 5  # pixels
_WHITE_LEVEL = 0.985  # a brighter target may have been clipped


def compute_residual(target: Tensor, image: Tensor) -> Tensor:
    """Return `target - image` [..., 3], or zero where `image` exceeds a target that is clipped at white."""
    residual = target - image
    return torch.where(target > _WHITE_LEVEL, residual.clamp_min(0), residual)


class Atlas:
    """Images [H, W, ...] of all observations. `mask` marks the P pixels that are evidence."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        self.observations = observations
        longest_side = max(max(observation.weights.shape) for observation in observations)
        self._stride = 1 if longest_side <= _MAX_UNPOOLED_SIZE else 2
        self._windows = []
        left = _GAP
        for observation in observations:
            height, width = (-(-size // self._stride) for size in observation.weights.shape)
            self._windows.append((slice(_GAP, _GAP + height), slice(left, left + width)))
            left += width + _GAP
        self._shape = (max(rows.stop for rows, _ in self._windows) + _GAP, left)

        self.original = self.pack([observation.original for observation in observations])
        self.target = self.pack([observation.target for observation in observations])
        self.weights = self.pack([observation.weights for observation in observations])
        self.occlusion_mask = self.pack([observation.occlusion_mask for observation in observations]) > 0
        self.mask = self.weights > MIN_PIXEL_WEIGHT
        self.area = int(self.mask.sum())
        self.view_area = self.area / len(observations)  # the mean over the views
        contrast = compute_local_contrast(self.original.clamp_max(1), _CONTRAST_WINDOW)
        self.noise = _MIN_CHANGE + _NOISE_PER_CONTRAST * contrast  # [H, W] the threshold for `measure_difference`

    def _arrange(self, pooled_images: Sequence[Tensor]) -> Tensor:
        atlas_image = torch.zeros(*self._shape, pooled_images[0].shape[2])
        for window, image in zip(self._windows, pooled_images, strict=True):
            atlas_image[window] = image
        return atlas_image

    def pack(self, images: Sequence[Tensor]) -> Tensor:
        """Reduce and arrange one image [h, w] or [h, w, C] of each observation."""
        channels_first = (torch.atleast_3d(image).float().permute(2, 0, 1) for image in images)
        pooled = (torch.nn.functional.avg_pool2d(image, self._stride, ceil_mode=True) for image in channels_first)
        atlas_image = self._arrange([image.permute(1, 2, 0) for image in pooled])
        return atlas_image if images[0].ndim == 3 else atlas_image[..., 0]

    def unpack(self, image: Tensor, index: int) -> Tensor:
        """Return the part of `image` [H, W, ...] that shows observation `index`, at that observation's size."""
        height, width = self.observations[index].weights.shape
        enlarged = image[self._windows[index]].repeat_interleave(self._stride, 0).repeat_interleave(self._stride, 1)
        return enlarged[:height, :width]

    def blend(self, table: Tensor, row_ids: Tensor, index: int) -> Tensor:
        """Blend `table` [R, C] at `row_ids` [V] in observation `index`, into that one's rows [p, C] of the P pixels."""
        view = self.observations[index].view
        mask = self.mask[self._windows[index]]
        height, width = mask.shape
        pooled_ids = self.unpack(torch.arange(self.mask.numel()).view(self._shape), index)
        rows, columns = self._windows[index]
        pooled_ids = (pooled_ids // self._shape[1] - rows.start) * width + pooled_ids % self._shape[1] - columns.start
        pooled_ids = pooled_ids.flatten()
        pooled_view = replace(
            view,
            camera=view.camera.with_crop(0, 0, width, height),
            pixel_ids=pooled_ids.to(view.pixel_ids.dtype).index_select(0, view.pixel_ids),
            local_gaussian_ids=row_ids.int().index_select(0, view.local_gaussian_ids),
        )
        return pooled_view.blend(table)[mask] / pooled_ids.bincount().view(height, width, 1)[mask]

    def gather(self, image: Tensor) -> Tensor:
        """Return the evidence pixels [P, ...] of `image` [H, W, ...], one observation after another."""
        return torch.cat([image[window][self.mask[window]] for window in self._windows])

    def scatter(self, rows: Tensor) -> Tensor:
        """Invert `gather` for `rows` [P, C]. The other pixels are zero."""
        image = rows.new_zeros(self.mask.numel(), rows.shape[1])
        image[self.gather(torch.arange(self.mask.numel()).view(self._shape))] = rows
        return image.view(*self._shape, -1)

    def measure_difference(self, difference: Tensor) -> Tensor:
        """Return the magnitude [H, W] of `difference` [H, W, 3] without its high-frequency noise."""
        return compute_max_norm(compute_local_mean(difference, self.mask, NOISE_SIGMA)) * self.mask

    def compute_residual(self, change: Tensor | float = 0.0) -> Tensor:
        """Return what remains [H, W, 3] of the edit after the original has been given `change` [H, W, 3]."""
        return compute_residual(self.target, self.original + change) * self.mask[..., None]
