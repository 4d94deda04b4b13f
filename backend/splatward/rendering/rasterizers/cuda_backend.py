"""Blend weights on an NVIDIA GPU. A batch of views shares each launch and each host synchronization.

This module needs numba-cuda, so it is imported only after `cuda_self_test` has found that package.
"""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..gaussians import Gaussians
from ..projection import PACKED_COLUMN_COUNT
from . import cuda_kernels, torch_backend
from .intersections import ViewTensors, compute_view_tensors, find_visible_ids
from .kernel_math import MIN_TRANSMITTANCE, pack_camera

_TILE_SIZE = 16
_SMALL_TILE_SIZE = 8  # A small image has too few pixels to fill the GPU, so the length of each pixel's loop matters.
_MAX_SMALL_PIXEL_COUNT = 256 * 256
_MAX_SLOT_COUNT = 1 << 24  # A slot takes about 60 bytes.


class _TileGrid(NamedTuple):
    """The tiles of B views of one size, stacked from top to bottom."""

    view_count: int
    width: int
    height: int

    @property
    def tile_size(self) -> int:
        return _SMALL_TILE_SIZE if self.width * self.height <= _MAX_SMALL_PIXEL_COUNT else _TILE_SIZE

    @property
    def column_count(self) -> int:
        return math.ceil(self.width / self.tile_size)

    @property
    def tile_count(self) -> int:
        return self.view_count * self.column_count * math.ceil(self.height / self.tile_size)

    @property
    def pixel_count(self) -> int:
        return self.view_count * self.width * self.height


class _Candidates(NamedTuple):
    """The M pairs of a view and a Gaussian that covers one of its pixels."""

    ids: Tensor  # [M] view × N + Gaussian, ascending
    packed: Tensor  # [M, 6]
    depths: Tensor  # [M]
    tile_boxes: Tensor  # [M, 4] the first column and row, and the exclusive ends


def _project_candidates(gaussians: Gaussians, cameras: Tensor, grid: _TileGrid) -> _Candidates:
    arguments = (cameras, *gaussians.geometry, gaussians.antialiased, grid.width, grid.height)
    mask = cameras.new_empty(grid.view_count * len(gaussians), dtype=torch.uint8)
    cuda_kernels.launch_kernel(cuda_kernels.cull_candidates, len(mask), *arguments, mask)
    ids = mask.nonzero()[:, 0].contiguous()
    candidates = _Candidates(
        ids,
        packed=cameras.new_empty(len(ids), PACKED_COLUMN_COUNT),
        depths=cameras.new_empty(len(ids)),
        tile_boxes=cameras.new_empty(len(ids), 4, dtype=torch.int32),
    )
    cuda_kernels.launch_kernel(cuda_kernels.project_candidates, len(ids), *arguments, grid.tile_size, *candidates)
    return candidates


def _count_slots(candidates: _Candidates) -> int:
    left, top, right, bottom = candidates.tile_boxes.T
    return int(((right - left) * (bottom - top)).sum())


def _sort_slots(candidates: _Candidates, grid: _TileGrid) -> tuple[Tensor, Tensor]:
    """Return the index into `candidates` of each slot [S], by tile and then by depth, and each tile's first slot."""
    box_starts, box_ends = candidates.tile_boxes.chunk(2, dim=1)
    tile_ids, indices = torch_backend.enumerate_box_pixels(box_starts, box_ends, grid.column_count)
    depth_bits = candidates.depths.view(torch.int32)  # Positive floats order as their bits do.
    keys, order = (tile_ids.long() << 32).add_(depth_bits[indices]).sort(stable=True)
    first_keys = torch.arange(grid.tile_count + 1, device=keys.device) << 32
    return indices[order], torch.searchsorted(keys, first_keys)


def _blend_pixels(
    slot_packed: Tensor, tile_offsets: Tensor, grid: _TileGrid, transmittance_cutoff: float
) -> tuple[list[int], Tensor, Tensor, Tensor]:
    """Return each view's first entry and the end of the last, and the entries' pixel IDs, slots and weights [E]."""
    entry_offsets = tile_offsets.new_zeros(grid.pixel_count + 1)
    entry_counts = tile_offsets.new_zeros(grid.pixel_count)
    cutoff = max(transmittance_cutoff, MIN_TRANSMITTANCE)

    def launch_blending(capacity: int) -> list[Tensor]:
        dtypes = (torch.int32, torch.int32, torch.float32)
        entries = [slot_packed.new_zeros(capacity, dtype=dtype) for dtype in dtypes]
        if capacity and len(slot_packed):
            thread_count = grid.tile_count * grid.tile_size**2
            inputs = (slot_packed, tile_offsets, grid.width, grid.height, grid.tile_size, cutoff, entry_offsets)
            cuda_kernels.launch_kernel(cuda_kernels.blend_pixels, thread_count, *inputs, entry_counts, *entries)
        return entries

    launch_blending(capacity=1)  # Every pixel's range is still empty, so this only counts.
    entry_offsets[1:] = entry_counts.cumsum(0)
    view_offsets = entry_offsets[:: grid.width * grid.height].tolist()
    pixel_ids, slots, weights = launch_blending(view_offsets[-1])
    return view_offsets, pixel_ids, slots, weights


def _shade_candidates(gaussians: Gaussians, cameras: Tensor, candidate_ids: Tensor) -> Tensor:
    colors = cameras.new_empty(len(candidate_ids), 3)
    coefficient_count = gaussians.sh_rest.shape[1]
    # An empty tensor has no device pointer to pass, and the kernel reads none of this one.
    sh_rest = gaussians.sh_rest if coefficient_count else cameras.new_empty(1, 1, 3)
    inputs = (cameras, gaussians.means, gaussians.base_colors, sh_rest, coefficient_count, candidate_ids)
    cuda_kernels.launch_kernel(cuda_kernels.shade_candidates, len(colors), *inputs, colors)
    return colors


def _compute_batch(gaussians: Gaussians, cameras: Sequence[Camera], transmittance_cutoff: float) -> list[ViewTensors]:
    """Return the blend weights of `cameras`, which have the same image size."""
    grid = _TileGrid(len(cameras), cameras[0].width, cameras[0].height)
    packed_cameras = torch.from_numpy(np.stack([pack_camera(camera) for camera in cameras])).to(gaussians.device)
    candidates = _project_candidates(gaussians, packed_cameras, grid)
    if _count_slots(candidates) > _MAX_SLOT_COUNT:  # The torch rasterizer bounds its memory for any scene.
        del candidates
        find_intersections = torch_backend.find_intersections
        return [compute_view_tensors(find_intersections, gaussians, camera, transmittance_cutoff) for camera in cameras]
    slot_indices, tile_offsets = _sort_slots(candidates, grid)
    slot_packed = candidates.packed.index_select(0, slot_indices)
    entry_offsets, pixel_ids, slots, weights = _blend_pixels(slot_packed, tile_offsets, grid, transmittance_cutoff)

    visible_indices, local_ids = find_visible_ids(slot_indices.index_select(0, slots), len(candidates.ids))
    visible_ids = candidates.ids[visible_indices]
    colors = _shade_candidates(gaussians, packed_cameras, visible_ids)
    depths = candidates.depths[visible_indices]
    first_ids = torch.arange(len(cameras) + 1, device=gaussians.device) * len(gaussians)
    row_offsets = torch.searchsorted(visible_ids, first_ids).tolist()
    views = []
    for view, bounds in enumerate(zip(pairwise(row_offsets), pairwise(entry_offsets), strict=True)):
        rows, entries = (slice(*pair) for pair in bounds)
        gaussian_ids = visible_ids[rows] - view * len(gaussians)
        view_local_ids = local_ids[entries] - rows.start
        views.append(
            ViewTensors(gaussian_ids, colors[rows], depths[rows], pixel_ids[entries], view_local_ids, weights[entries])
        )
    return views


def compute_views(gaussians: Gaussians, cameras: Sequence[Camera], transmittance_cutoff: float) -> list[ViewTensors]:
    """Return each view's blend weights, in which a pixel stops at a transmittance of `transmittance_cutoff`."""
    gaussians = gaussians.map(lambda tensor: tensor.detach().contiguous())
    views = []
    for _, batch in groupby(cameras, lambda camera: (camera.width, camera.height)):
        views += _compute_batch(gaussians, list(batch), transmittance_cutoff)
    return views
