"""The CPU rasterizer for frozen geometry, which culls by cell before it projects.

Each region of the image takes its cells from front to back, in slabs. A cell or a Gaussian that covers only pixels that
earlier slabs have made opaque is dropped before it is sorted. The result is that of `numba_backend`, up to rounding.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..gaussians import Gaussians
from . import block_kernels, cell_kernels
from .block_kernels import BlockEntries
from .cell_index import CellIndex, load_cell_index
from .cell_kernels import CELL_SIZE
from .cpu_runtime import map_on_threads, to_array
from .fragments import (
    DEPTH_COLUMN,
    FRAGMENT_COLUMN_COUNT,
    GAUSSIAN_ID_COLUMN,
    Region,
)
from .intersections import ViewTensors
from .kernel_math import pack_camera
from .regions import RegionBlender, list_regions, render_regions

_MIN_SLAB_CELL_COUNT = 384
_SLAB_GROWTH = 4  # the ratio of a slab's Gaussians to the pending fragments


class _Chunk(NamedTuple):
    """E entries of a view's blend weights, over V Gaussians."""

    gaussian_ids: np.ndarray  # [V] indices into the scene
    pixel_ids: np.ndarray  # [E]
    local_ids: np.ndarray  # [E] indices into `gaussian_ids`
    weights: np.ndarray  # [E]


_EMPTY_CHUNK = _Chunk(*(np.empty(0, dtype) for dtype in (np.int32, np.int32, np.int32, np.float32)))


def _sort_fragments(fragments: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the fragments that have `keys` from front to back. Those of equal depth are in the scene's order."""
    keys.sort()
    fragments, is_ordered = cell_kernels.reorder_fragments(fragments, keys)
    if is_ordered:
        return fragments
    return fragments[np.lexsort((fragments.view(np.int32)[:, GAUSSIAN_ID_COLUMN], fragments[:, DEPTH_COLUMN]))]


class _CulledView:
    """The cells that may be in one camera's image, from front to back."""

    def __init__(self, gaussians: Gaussians, index: CellIndex, camera: Camera) -> None:
        self._index = index
        self._antialiased = gaussians.antialiased
        self._width = camera.width
        self._packed_camera = pack_camera(camera)
        self._shading_arrays = tuple(map(to_array, (gaussians.means, gaussians.base_colors, gaussians.sh_rest)))
        cell_ids, boxes, depths = cell_kernels.cull_cells(
            index.bounds, self._packed_camera, camera.width, camera.height
        )
        order = depths.argsort()
        self._cell_ids = cell_ids[order]
        self._boxes = boxes[order]
        self._min_depths = depths[order]
        self.regions = list_regions(camera)

    def shade_gaussians(self, gaussian_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the unclamped colors [V, 3] and the depths [V] at the int64 `gaussian_ids` [V]."""
        return cell_kernels.shade_gaussians(*self._shading_arrays, gaussian_ids, self._packed_camera)

    def compute_colors(self, gaussian_ids: np.ndarray) -> np.ndarray:
        """Return the unclamped colors [V, 3] at `gaussian_ids` [V]."""
        return self.shade_gaussians(gaussian_ids.astype(np.int64))[0]

    def _iterate_slabs(self, region: Region, blender: RegionBlender) -> Iterator[np.ndarray]:
        """Yield the fragments of `region` from front to back. The caller passes each slab to `blender`."""
        left, right, top, bottom = region
        box_lefts, box_rights, box_tops, box_bottoms = self._boxes.T
        ranks = np.flatnonzero((box_lefts < right) & (box_rights > left) & (box_tops < bottom) & (box_bottoms > top))
        pending = np.empty((0, FRAGMENT_COLUMN_COUNT), np.float32)
        while len(ranks) and (active_bits := blender.find_active_bits()).any():
            # Each slab sorts the pending fragments again, so it grows with them to keep the total work linear.
            slab_ranks = ranks[: max(_MIN_SLAB_CELL_COUNT, _SLAB_GROWTH * len(pending) // CELL_SIZE)]
            ranks = ranks[len(slab_ranks) :]
            fragments = np.empty((len(pending) + CELL_SIZE * len(slab_ranks), FRAGMENT_COLUMN_COUNT), np.float32)
            fragments[: len(pending)] = pending
            keys = cell_kernels.project_cells(
                self._index.cells,
                self._index.gaussian_ids,
                self._cell_ids[slab_ranks],
                self._boxes[slab_ranks],
                self._packed_camera,
                self._antialiased,
                region,
                active_bits,
                fragments,
                len(pending),
            )
            fragments = _sort_fragments(fragments, keys)
            next_depth = self._min_depths[ranks[0]] if len(ranks) else np.float32(np.inf)
            ready_count = keys.searchsorted(int(next_depth.view(np.int32)) << 32)
            pending = fragments[ready_count:]
            yield fragments[:ready_count]

    def iterate_entries(self, region: Region, transmittance_cutoff: float = 0.0) -> Iterator[BlockEntries]:
        """Yield the blend weights of `region` from front to back. Each result overwrites the one before it."""
        blender = RegionBlender(region, transmittance_cutoff)
        for fragments in self._iterate_slabs(region, blender):
            yield from blender.blend_fragments(fragments)

    def list_chunks(self, region: Region, transmittance_cutoff: float) -> list[_Chunk]:
        """Return the blend weights of `region` from front to back, by pixel."""
        chunks = []
        for entries in self.iterate_entries(region, transmittance_cutoff):
            pixel_entries = block_kernels.list_pixel_entries(entries, region, self._width)
            chunks.append(_Chunk(entries.gaussian_ids.astype(np.int32), *pixel_entries))
        return chunks


def _merge_chunks(view: _CulledView, chunks: list[_Chunk], gaussian_count: int) -> ViewTensors:
    """Join `chunks`, in which a Gaussian may occur once for each region."""
    chunks = [_EMPTY_CHUNK, *chunks]  # It sets the dtypes for a view without entries.
    chunk_ids, pixel_ids, _, weights = zip(*chunks, strict=True)
    gaussian_ids, ranks = cell_kernels.rank_gaussians(np.concatenate(chunk_ids), gaussian_count)
    chunk_ranks = np.split(ranks, np.cumsum([len(ids) for ids in chunk_ids[:-1]], dtype=int))
    local_ids = [ranks.take(chunk.local_ids) for ranks, chunk in zip(chunk_ranks, chunks, strict=True)]
    arrays = (gaussian_ids, *view.shade_gaussians(gaussian_ids), *map(np.concatenate, (pixel_ids, local_ids, weights)))
    return ViewTensors(*map(torch.from_numpy, arrays))


def compute_views(gaussians: Gaussians, cameras: Sequence[Camera], transmittance_cutoff: float) -> list[ViewTensors]:
    """Return each view's blend weights, in which a pixel stops at a transmittance of `transmittance_cutoff`."""
    index = load_cell_index(gaussians)
    views = [_CulledView(gaussians, index, camera) for camera in cameras]

    def list_chunks(task: tuple[_CulledView, Region]) -> list[_Chunk]:
        view, region = task
        return view.list_chunks(region, transmittance_cutoff)

    tasks = [(view, region) for view in views for region in view.regions]
    view_chunks: dict[_CulledView, list[_Chunk]] = {view: [] for view in views}
    for (view, _), chunks in zip(tasks, map_on_threads(list_chunks, tasks), strict=True):
        view_chunks[view] += chunks
    return map_on_threads(lambda view: _merge_chunks(view, view_chunks.pop(view), len(gaussians)), views)


def find_visible_gaussians(gaussians: Gaussians, camera: Camera) -> Tensor:
    """Return the ascending indices [V] of the Gaussians that have a blend weight. The geometry's index is not kept."""
    view = _CulledView(gaussians, CellIndex.from_gaussians(gaussians), camera)
    is_visible = np.zeros(len(gaussians), bool)

    def mark_region(region: Region) -> None:
        for entries in view.iterate_entries(region):
            is_visible[entries.gaussian_ids] = True

    map_on_threads(mark_region, view.regions)
    return torch.from_numpy(np.flatnonzero(is_visible))


def render_rgba(gaussians: Gaussians, camera: Camera) -> Tensor:
    """Return the premultiplied RGBA image [H, W, 4], without gradients."""
    view = _CulledView(gaussians, load_cell_index(gaussians), camera)
    return torch.from_numpy(render_regions(camera, view.iterate_entries, view.compute_colors))
