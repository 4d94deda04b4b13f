"""The CPU's differentiable rasterizer, which blends Gaussians that torch has projected. It computes in float32."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..projection import PACKED_COLUMN_COUNT, ProjectedGaussians
from . import block_kernels, numba_kernels
from .block_kernels import BlockEntries
from .cpu_runtime import map_on_threads, to_array
from .fragments import Region
from .intersections import Intersections
from .regions import RegionBlender, list_regions, render_regions


class _ProjectedView:
    """The projected Gaussians that overlap each row of regions, from front to back."""

    def __init__(self, projected: ProjectedGaussians, camera: Camera) -> None:
        self.camera = camera
        self.packed = to_array(projected.packed.float())
        self.regions = list_regions(camera)
        self._order = projected.argsort_by_depth()
        variances = to_array(projected.variances.float())
        self._boxes = numba_kernels.compute_boxes(self.packed, variances, self._order, camera.width, camera.height)
        _, _, box_tops, box_bottoms = self._boxes
        row_ranges = {(top, bottom) for _, _, top, bottom in self.regions}
        self._ranks_by_top = {
            top: np.flatnonzero((box_tops < bottom) & (box_bottoms > top)) for top, bottom in row_ranges
        }

    def iterate_entries(self, region: Region, transmittance_cutoff: float = 0.0) -> Iterator[BlockEntries]:
        """Yield the blend weights of `region`, whose Gaussian indices are those of the projected Gaussians."""
        _, _, top, _ = region
        fragments = numba_kernels.create_fragments(
            self.packed, self._order, self._boxes, self._ranks_by_top[top], region
        )
        return RegionBlender(region, transmittance_cutoff).blend_fragments(fragments)


class _RasterizeFunction(torch.autograd.Function):
    """Blends `colors` [V, 3] into an image. `packed` [V, 6] is passed for its gradient; `view` has its values."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, colors: Tensor, view: _ProjectedView) -> Tensor:
        ctx.view = view
        ctx.colors = color_array = to_array(colors)
        image = render_regions(view.camera, view.iterate_entries, lambda ids: color_array.take(ids, axis=0))
        output = torch.from_numpy(image)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, None]:
        view: _ProjectedView = ctx.view
        image_grad = to_array(grad_outputs[0])
        pixel_sums = np.einsum("hwc,hwc->hw", to_array(ctx.saved_tensors[0]), image_grad)[..., None]

        def backpropagate_region(region: Region) -> list[tuple[np.ndarray, np.ndarray]]:
            left, right, top, bottom = region
            block_grads = block_kernels.convert_image_to_blocks(image_grad[top:bottom, left:right])
            suffix_sums = block_kernels.convert_image_to_blocks(pixel_sums[top:bottom, left:right])[:, 0]
            return [
                numba_kernels.backpropagate_entries(entries, region, view.packed, ctx.colors, block_grads, suffix_sums)
                for entries in view.iterate_entries(region)
            ]

        # Threads never share a sum, so the result is deterministic.
        grads = np.zeros((len(ctx.colors), numba_kernels.GRADIENT_COLUMN_COUNT), np.float32)
        for chunks in map_on_threads(backpropagate_region, view.regions):
            for projected_ids, chunk_grads in chunks:
                numba_kernels.add_rows(grads, projected_ids, chunk_grads)
        packed_grad, color_grad = torch.from_numpy(grads).split(PACKED_COLUMN_COUNT, dim=1)
        return packed_grad, color_grad, None


def rasterize_colors(projected: ProjectedGaussians, colors: Tensor, camera: Camera) -> Tensor:
    """Alpha-blend the non-negative `colors` [V, 3] front to back into a premultiplied RGBA image [H, W, 4]."""
    view = _ProjectedView(projected, camera)
    return _RasterizeFunction.apply(projected.packed.float(), colors.float(), view).to(colors.dtype)


def find_intersections(projected: ProjectedGaussians, camera: Camera, transmittance_cutoff: float) -> Intersections:
    """Return the intersections of each pixel, until its transmittance is at most `transmittance_cutoff`."""
    view = _ProjectedView(projected, camera)

    def list_chunks(region: Region) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        chunks = []
        for entries in view.iterate_entries(region, transmittance_cutoff):
            pixel_ids, local_ids, weights = block_kernels.list_pixel_entries(entries, region, camera.width)
            chunks.append((pixel_ids, entries.gaussian_ids.astype(np.int32).take(local_ids), weights))
        return chunks

    # The empty chunk sets the dtypes for a view without intersections.
    chunks = [(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32))]
    for region_chunks in map_on_threads(list_chunks, view.regions):
        chunks += region_chunks
    pixel_ids, projected_ids, weights = (
        torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*chunks, strict=True)
    )
    return Intersections(pixel_ids, projected_ids, weights.to(projected.packed.dtype))
