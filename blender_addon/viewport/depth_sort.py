"""Sorts the Gaussians of several assets together, from back to front, for alpha blending."""

from collections.abc import Sequence

import bpy
import numpy as np
from gpu.types import GPUTexture

from .. import core
from ..runtime import scheduler
from ..runtime.redraw import redraw_viewports
from .texture_packing import TEXTURE_WIDTH, PackedAsset, create_texture

# More Gaussians are sorted on another thread, and are drawn in their previous order until that ends.
_MAX_BLOCKING_SORT_COUNT = 200_000
_INDEX_BITS = 32


def sort_back_to_front(assets: Sequence[PackedAsset], depth_planes: np.ndarray) -> np.ndarray:
    """Return texels [rows, TEXTURE_WIDTH, 2] that hold each Gaussian's index in its asset, and the asset's index."""
    depths = np.concatenate(
        [asset.positions @ plane[:3] + plane[3] for asset, plane in zip(assets, depth_planes, strict=True)]
    )
    # Non-negative floats have the order of their bits, and one sort of integers is far faster than an argsort.
    depths -= depths.min(initial=0)
    keys = depths.view(np.int32).astype(np.int64) << _INDEX_BITS | np.arange(len(depths))
    keys.sort()
    sorted_indices = (keys[::-1] & (2**_INDEX_BITS - 1)).astype(np.int32)

    texels = np.zeros((len(sorted_indices) // TEXTURE_WIDTH + 1, TEXTURE_WIDTH, 2), np.float32)
    entries = texels.reshape(-1, 2)[: len(sorted_indices)]
    if len(assets) == 1:
        entries[:, 0] = sorted_indices
    else:
        first_indices = np.cumsum([0, *(len(asset.positions) for asset in assets)])
        asset_indices = np.searchsorted(first_indices, sorted_indices, "right") - 1
        entries[:, 0] = sorted_indices - first_indices[asset_indices]
        entries[:, 1] = asset_indices
    return texels


class DepthSorter:
    """Keeps the sort order of some assets current, for one viewport."""

    def __init__(self, assets: Sequence[PackedAsset]) -> None:
        self.gaussian_count = sum(len(asset.positions) for asset in assets)
        self._assets = assets
        self._depth_planes = np.zeros(0)
        self._pending_texels: np.ndarray | None = None  # only a draw handler may upload them
        self._texture: GPUTexture | None = None
        self._is_sorting = False

    def _sort_in_thread(self, depth_planes: np.ndarray) -> core.Coroutine[None]:
        try:
            self._pending_texels = yield from core.run_in_thread(lambda: sort_back_to_front(self._assets, depth_planes))
        finally:
            self._is_sorting = False
        redraw_viewports()

    def update_texture(self, depth_planes: np.ndarray) -> GPUTexture:
        """Return the latest order. Each row of `depth_planes` [assets, 4] maps an asset's positions to depths."""
        depth_planes = depth_planes.copy()
        depth_planes[:, 3] -= depth_planes[0, 3]  # so that panning and zooming need no new sort
        if not self._is_sorting and not np.array_equal(depth_planes, self._depth_planes):
            self._depth_planes = depth_planes
            if self._texture is None or self.gaussian_count <= _MAX_BLOCKING_SORT_COUNT or bpy.app.background:
                self._pending_texels = sort_back_to_front(self._assets, depth_planes)
            else:
                self._is_sorting = True
                scheduler.schedule_coroutine(self._sort_in_thread(depth_planes), persistent=True)
        if self._pending_texels is not None:
            self._texture = create_texture(self._pending_texels)
            self._pending_texels = None
        return self._texture
