"""A spatial index of frozen geometry, through which a view skips the Gaussians that are outside it or hidden."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from ..gaussians import Gaussians
from . import cell_kernels
from .cell_kernels import CELL_FIELD_COUNT, CELL_SIZE, MEAN_FIELD, OPACITY_FIELD, QUAT_FIELD, SCALE_FIELD
from .cpu_runtime import map_on_threads, to_array

_SAMPLE_SIZE = 2000  # Gaussians from which the scene's center and size are estimated
_BLOCK_CELL_COUNT = 1024  # This many cells stay in the CPU's cache.

# For each live tensor of means, the digest of the geometry that was last rendered with it, and that geometry's index.
_cached_indices = WeakIdKeyDictionary()


def _sort_spatially(means: np.ndarray, log_scales: np.ndarray) -> np.ndarray:
    """Return an order [N] in which consecutive Gaussians are near each other, and of similar size."""
    stride = len(means) // _SAMPLE_SIZE + 1
    sampled_means = np.nan_to_num(means[::stride]).astype(float)
    center = np.median(sampled_means, axis=0)
    radius = 2 * np.median(np.abs(sampled_means - center).max(1))
    typical_log_scale = np.median(np.nan_to_num(log_scales[::stride]).astype(float).max(1))
    keys = cell_kernels.compute_sort_keys(means, log_scales, center, radius, typical_log_scale)
    keys.sort()
    keys &= (1 << cell_kernels.INDEX_BIT_COUNT) - 1
    return keys


@dataclass(frozen=True, eq=False)
class CellIndex:
    """A copy of the geometry in C cells, which takes 52 bytes for each Gaussian."""

    cells: np.ndarray  # [C, CELL_FIELD_COUNT * CELL_SIZE] with activated scales and opacities
    gaussian_ids: np.ndarray  # [C, CELL_SIZE] indices into the scene
    bounds: np.ndarray  # [C, 7]

    @classmethod
    def from_gaussians(cls, gaussians: Gaussians) -> Self:
        """Sort the Gaussians into cells. The last cell is padded with transparent ones."""
        means, quats, log_scales, opacity_logits = map(to_array, gaussians.geometry)
        cell_count = -(-len(gaussians) // CELL_SIZE)
        gaussian_ids = np.zeros(cell_count * CELL_SIZE, np.int32)
        if cell_count:
            gaussian_ids[: len(gaussians)] = _sort_spatially(means, log_scales)
        cells = np.empty((cell_count, CELL_FIELD_COUNT, CELL_SIZE), np.float32)
        bounds = np.empty((cell_count, cell_kernels.BOUNDS_COLUMN_COUNT))
        sources = {MEAN_FIELD: means, QUAT_FIELD: quats, SCALE_FIELD: log_scales}
        sources[OPACITY_FIELD] = opacity_logits.reshape(-1, 1)

        def fill_block(start: int) -> None:
            block = cells[start : start + _BLOCK_CELL_COUNT]
            block_ids = gaussian_ids[start * CELL_SIZE : (start + _BLOCK_CELL_COUNT) * CELL_SIZE]
            for first_field, values in sources.items():
                rows = values.take(block_ids, axis=0).reshape(len(block), CELL_SIZE, -1)
                block[:, first_field : first_field + values.shape[1]] = rows.transpose(0, 2, 1)
            fields = torch.from_numpy(block)
            fields[:, SCALE_FIELD:OPACITY_FIELD].exp_()
            fields[:, OPACITY_FIELD].sigmoid_()
            if start + len(block) == cell_count:
                block[-1, OPACITY_FIELD, len(gaussians) - (cell_count - 1) * CELL_SIZE :] = 0
            cell_kernels.finish_cells(block, bounds[start : start + _BLOCK_CELL_COUNT])

        map_on_threads(fill_block, range(0, cell_count, _BLOCK_CELL_COUNT))
        return cls(cells.reshape(-1, CELL_FIELD_COUNT * CELL_SIZE), gaussian_ids.reshape(-1, CELL_SIZE), bounds)


def load_cell_index(gaussians: Gaussians) -> CellIndex:
    """Return the index of the geometry of `gaussians`. It is kept for as long as their tensor of means exists."""
    # A tensor's version counter would miss writes by a fused optimizer, and writes through numpy.
    digest = [xxhash.xxh3_64_intdigest(to_array(tensor).data) for tensor in gaussians.geometry]
    cached_digest, index = _cached_indices.get(gaussians.means, (None, None))
    if cached_digest != digest:
        index = CellIndex.from_gaussians(gaussians)
        _cached_indices[gaussians.means] = (digest, index)
    return index


def release_cell_indices() -> None:
    """Free every cached index. The next render of each geometry builds its index again."""
    _cached_indices.clear()
