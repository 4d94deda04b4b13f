"""The views in which to search a scene for something that may be anywhere in it."""

import math
from collections.abc import Sequence

import numpy as np

from splatward_core import Camera, Splats

from .proxy import SceneProxy
from .visibility import compute_views

_MAX_CANDIDATE_COUNT = 144  # of more cameras, an evenly spaced subset is considered
_MIN_SHOWN_AREA = 0.03  # pixels, in one view
_SUFFICIENT_FRACTION = 0.7  # of what all candidates show: cameras that show this much need no others
_TARGET_FRACTION = 0.95  # otherwise, cameras are added until they show this much


def _compute_shown_masks(proxy: SceneProxy, cameras: Sequence[Camera]) -> np.ndarray:
    """Return whether each of `cameras` shows each Gaussian of `proxy`, as [C, M]."""
    masks = np.zeros((len(cameras), len(proxy)), bool)
    for mask, view in zip(masks, compute_views(proxy, cameras), strict=True):
        mask[view.gaussian_ids] = view.areas > _MIN_SHOWN_AREA
    return masks


def extend_cameras(
    splats: Splats, cameras: Sequence[Camera], candidates: Sequence[Camera], max_count: int
) -> list[Camera]:
    """Return `cameras`, followed by the `candidates` that show most of what they miss, up to `max_count` in all."""
    selected = list(cameras)
    candidates = [camera for camera in candidates if camera not in selected]
    if not candidates:
        return selected
    candidates = candidates[:: math.ceil(len(candidates) / _MAX_CANDIDATE_COUNT)]
    proxy = SceneProxy.from_splats(splats)
    candidate_masks = _compute_shown_masks(proxy, candidates)
    is_shown = _compute_shown_masks(proxy, selected).any(axis=0)
    total = proxy.multiplicities @ (is_shown | candidate_masks.any(axis=0))
    if proxy.multiplicities @ is_shown >= _SUFFICIENT_FRACTION * total:
        return selected
    while len(selected) < max_count and proxy.multiplicities @ is_shown < _TARGET_FRACTION * total:
        index = int(np.argmax(candidate_masks @ (proxy.multiplicities * ~is_shown)))
        selected.append(candidates[index])
        is_shown |= candidate_masks[index]
    return selected
