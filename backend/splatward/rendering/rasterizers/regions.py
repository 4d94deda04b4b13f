"""The regions into which the CPU's rasterizers divide an image, and the blending of one region."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from splatward_core.scene.camera import Camera

from . import block_kernels
from .block_kernels import BlockEntries
from .cpu_runtime import map_on_threads
from .fragments import MAX_REGION_HEIGHT, MAX_REGION_WIDTH, Region
from .kernel_math import MIN_TRANSMITTANCE

_BUFFER_CAPACITY = 2048  # block entries; it must exceed the blocks of a region


def _split_range(size: int, max_length: int) -> list[tuple[int, int]]:
    """Divide [0, size) into as few ranges of at most `max_length` as possible, of nearly equal length."""
    count = math.ceil(size / max_length)
    return list(pairwise(index * size // count for index in range(count + 1)))


def list_regions(camera: Camera) -> list[Region]:
    """Return the regions of the image of `camera`, in row-major order."""
    return [
        (left, right, top, bottom)
        for top, bottom in _split_range(camera.height, MAX_REGION_HEIGHT)
        for left, right in _split_range(camera.width, MAX_REGION_WIDTH)
    ]


class RegionBlender:
    """Blends fragments into `region`, where a pixel stops at a transmittance of `transmittance_cutoff`."""

    def __init__(self, region: Region, transmittance_cutoff: float = 0.0) -> None:
        left, right, top, bottom = region
        self._region = region
        self._cutoff = np.float32(max(transmittance_cutoff, MIN_TRANSMITTANCE))
        pixels = np.ones((bottom - top, right - left, 1), np.float32)
        self._transmittances = block_kernels.convert_image_to_blocks(pixels)[:, 0]
        self._buffer = BlockEntries.allocate(_BUFFER_CAPACITY)

    def find_active_bits(self) -> np.ndarray:
        """Return each row's mask [H] of the pixels that have not stopped."""
        _, _, top, bottom = self._region
        return block_kernels.find_active_bits(self._transmittances, bottom - top)

    def blend_fragments(self, fragments: np.ndarray) -> Iterator[BlockEntries]:
        """Yield the weights of the sorted `fragments`, behind those so far. Each result overwrites the previous one."""
        buffer = self._buffer
        while len(fragments):
            fragment_count, visible_count, entry_count = block_kernels.blend_fragments(
                fragments, self._region, self._cutoff, self._transmittances, buffer
            )
            fragments = fragments[fragment_count:]
            yield BlockEntries(buffer.gaussian_ids[:visible_count], *(array[:entry_count] for array in buffer[1:]))


def render_regions(
    camera: Camera,
    iterate_entries: Callable[[Region], Iterator[BlockEntries]],
    get_colors: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return the premultiplied RGBA image [H, W, 4]. `get_colors` maps Gaussian indices [V] to colors [V, 3]."""
    image = np.zeros((camera.height, camera.width, 4), np.float32)

    def render_region(region: Region) -> None:
        left, right, top, bottom = region
        blocks = np.zeros((block_kernels.count_blocks(bottom - top), 4, block_kernels.BLOCK_SIZE), np.float32)
        for entries in iterate_entries(region):
            block_kernels.accumulate_rgba(entries, get_colors(entries.gaussian_ids), blocks)
        image[top:bottom, left:right] = block_kernels.convert_blocks_to_image(blocks)[: bottom - top, : right - left]

    map_on_threads(render_region, list_regions(camera))
    return image
