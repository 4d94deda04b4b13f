"""The rasterizer for any GPU, built from tensor operations on pairs of a pixel and a Gaussian.

It finds the same intersections as `numba_backend`. It can't stop early at one pixel, so it takes the Gaussians in
batches from front to back, and between batches drops those that cover only inactive pixels. It uses no float64,
which MPS lacks.
"""

from typing import Any

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..projection import ProjectedGaussians
from .intersections import Intersections
from .kernel_math import MAX_ALPHA, MIN_ALPHA, MIN_TRANSMITTANCE

_MAX_PAIRS_PER_BATCH = 1 << 23  # A pair takes about 80 bytes.
_FIXED_POINT_SCALE = 2.0**38  # of the largest term. It leaves 25 bits of an int64 for the terms of one pixel.


def _compute_bounding_boxes(projected: ProjectedGaussians, camera: Camera) -> tuple[Tensor, Tensor]:
    """Return the first column and row [V, 2] that each Gaussian may cover, and the exclusive ends [V, 2]."""
    means2d = projected.means2d
    radii = (2 * (projected.opacities[:, None] / MIN_ALPHA).log() * projected.variances).sqrt()  # [V, 2]
    is_valid = (projected.packed.sum(1, keepdim=True) + radii).isfinite() & (projected.conics[:, :1] > 0)
    image_size = means2d.new_tensor([camera.width, camera.height])

    def clip_to_image(bounds: Tensor) -> Tensor:
        return bounds.clamp_min(0).minimum(image_size).where(is_valid, 0).int()

    return clip_to_image((means2d - 0.5 - radii).ceil()), clip_to_image((means2d + 0.5 + radii).floor())


def _count_pixels_in_boxes(mask: Tensor, box_starts: Tensor, box_ends: Tensor) -> Tensor:
    """Return how many pixels of `mask` [H, W] each box contains [V], from a summed-area table."""
    table = torch.nn.functional.pad(mask.cumsum(0).cumsum(1), (1, 0, 1, 0))
    left, top = box_starts.T
    right, bottom = box_ends.T
    return table[bottom, right] - table[top, right] - table[bottom, left] + table[top, left]


def enumerate_box_pixels(box_starts: Tensor, box_ends: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the pixel ID [E] and the box index [E] of every pixel of every box."""
    box_sizes = box_ends - box_starts
    areas = box_sizes[:, 0] * box_sizes[:, 1]
    box_ids = torch.repeat_interleave(areas)
    first_pair_ids = (areas.cumsum(0) - areas).int()
    offsets = torch.arange(len(box_ids), device=box_ids.device, dtype=box_ids.dtype) - first_pair_ids[box_ids]
    box_widths = box_sizes[:, 0][box_ids]
    first_pixel_ids = box_starts[:, 1] * width + box_starts[:, 0]
    return first_pixel_ids[box_ids] + offsets // box_widths * width + offsets % box_widths, box_ids


def _compute_alphas(packed: Tensor, pixel_ids: Tensor, packed_ids: Tensor, width: int) -> Tensor:
    """Return the alpha [E] of each pair of a pixel and a row of `packed` [V, 6]."""
    mean_x, mean_y, conic_xx, conic_xy, conic_yy, opacity = (
        column.index_select(0, packed_ids) for column in packed.T.contiguous()
    )
    dx = pixel_ids % width + 0.5 - mean_x
    dy = pixel_ids // width + 0.5 - mean_y
    falloff = (-0.5 * (conic_xx * dx * dx + conic_yy * dy * dy) - conic_xy * dx * dy).clamp_max(0).exp()
    return (opacity * falloff).clamp_max(MAX_ALPHA)


def _sum_ranges(values: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Return the sums [E] of `values` [E] from each of `starts` to before each of `ends`.

    One prefix sum spans all pixels, so float32 would lose its low digits. In fixed point, differences are exact.
    """
    if not len(values):
        return values.clone()
    max_magnitude = values.abs().max().clamp_min(torch.finfo(values.dtype).tiny)
    terms = (values / max_magnitude * _FIXED_POINT_SCALE).round().long()
    prefix_sums = torch.cat([terms.new_zeros(1), terms.cumsum(0)])
    sums = prefix_sums.index_select(0, ends) - prefix_sums.index_select(0, starts)
    return sums.to(values.dtype) / _FIXED_POINT_SCALE * max_magnitude


class _SumInFrontFunction(torch.autograd.Function):
    """For each pair, sums the `values` [E] of the earlier pairs of the same pixel. `pixel_ids` [E] must be sorted."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, pixel_ids: Tensor) -> Tensor:
        ctx.save_for_backward(pixel_ids)
        pair_ids = torch.arange(len(values), device=values.device)
        return _sum_ranges(values, torch.searchsorted(pixel_ids, pixel_ids), pair_ids)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        (pixel_ids,) = ctx.saved_tensors
        next_pair_ids = torch.arange(1, len(pixel_ids) + 1, device=pixel_ids.device)
        return _sum_ranges(grad_outputs[0], next_pair_ids, torch.searchsorted(pixel_ids, pixel_ids, right=True)), None


def _compute_transmittances(alphas: Tensor, pixel_ids: Tensor) -> Tensor:
    """Return the transmittance [E] in front of each pair. The pairs must be sorted by pixel, and then by depth."""
    return _SumInFrontFunction.apply((-alphas).log1p(), pixel_ids).exp()


@torch.no_grad()
def find_intersections(projected: ProjectedGaussians, camera: Camera, transmittance_cutoff: float) -> Intersections:
    """Return the intersections of each pixel, until its transmittance is at most `transmittance_cutoff`."""
    box_starts, box_ends = _compute_bounding_boxes(projected, camera)
    pending_ids = projected.depths.argsort(stable=True).int()
    cutoff = max(MIN_TRANSMITTANCE, transmittance_cutoff)
    pixel_transmittances = projected.packed.new_ones(camera.height * camera.width)
    # The empty chunk sets the dtypes for a view without intersections.
    chunks = [Intersections(pending_ids[:0], pending_ids[:0], pixel_transmittances[:0])]
    while len(pending_ids):
        is_active = pixel_transmittances > cutoff  # [H * W]
        active_mask = is_active.view(camera.height, -1)
        active_counts = _count_pixels_in_boxes(active_mask, box_starts[pending_ids], box_ends[pending_ids])
        pending_ids = pending_ids[active_counts > 0]
        cumulative_areas = (box_ends - box_starts)[pending_ids].prod(1).cumsum(0)
        batch_size = max(int((cumulative_areas <= _MAX_PAIRS_PER_BATCH).sum()), 1)
        batch_ids = pending_ids[:batch_size]
        pending_ids = pending_ids[batch_size:]

        pixel_ids, box_ids = enumerate_box_pixels(box_starts[batch_ids], box_ends[batch_ids], camera.width)
        alphas = _compute_alphas(projected.packed[batch_ids], pixel_ids, box_ids, camera.width)
        pair_ids = ((alphas >= MIN_ALPHA) & is_active[pixel_ids]).nonzero()[:, 0]
        pixel_ids, order = pixel_ids[pair_ids].sort(stable=True)
        pair_ids = pair_ids[order]
        alphas = alphas[pair_ids]
        box_ids = box_ids[pair_ids]

        transmittances = pixel_transmittances[pixel_ids] * _compute_transmittances(alphas, pixel_ids)
        next_transmittances = transmittances * (1 - alphas)
        pixel_transmittances.scatter_reduce_(0, pixel_ids.long(), next_transmittances, "amin")
        pair_ids = ((transmittances > cutoff) & (next_transmittances > MIN_TRANSMITTANCE)).nonzero()[:, 0]
        weights = (alphas * transmittances)[pair_ids]
        chunks.append(Intersections(pixel_ids[pair_ids], batch_ids[box_ids[pair_ids]], weights))
    return Intersections(*(torch.cat(tensors) for tensors in zip(*chunks, strict=True)))


def rasterize_colors(projected: ProjectedGaussians, colors: Tensor, camera: Camera) -> Tensor:
    """Alpha-blend `colors` [V, 3] front to back into a premultiplied RGBA image [H, W, 4]."""
    features = torch.nn.functional.pad(colors, (0, 1), value=1)  # [V, 4] A channel of ones blends to alpha.
    pixel_ids, projected_ids, weights = find_intersections(projected, camera, 0)
    if projected.packed.requires_grad:  # Recompute the weights from the intersections alone, for autograd to record.
        pixel_ids, order = pixel_ids.sort(stable=True)
        projected_ids = projected_ids[order]
        alphas = _compute_alphas(projected.packed, pixel_ids, projected_ids, camera.width)
        weights = alphas * _compute_transmittances(alphas, pixel_ids)
    image = features.new_zeros(camera.height * camera.width, features.shape[1])
    weighted_features = features.index_select(0, projected_ids) * weights[:, None]  # [E, 4]
    return image.index_add(0, pixel_ids, weighted_features).view(camera.height, camera.width, -1)
