"""Greedy selection of the views that together show the most Gaussians."""

import heapq
from collections.abc import Sequence

import numpy as np

from .proxy import SceneProxy
from .visibility import View, compute_utility

_MAX_BLUR = 0.06


def drop_blurred_views(views: Sequence[View]) -> list[View]:
    """Return `views` without those that show fog or single Gaussians. At least the sharper half remains."""
    if not views:
        return []
    max_blur = max(_MAX_BLUR, np.median([view.blur for view in views]))
    return [view for view in views if view.blur <= max_blur]


def rank_views(proxy: SceneProxy, views: Sequence[View], count: int) -> list[tuple[View, float]]:
    """Return up to `count` of `views`, each the one that adds the most utility to those before it, with that gain."""
    ranking: list[tuple[View, float]] = []
    areas = np.zeros(len(proxy))

    def compute_gain(view: View) -> float:
        previous_areas = areas[view.gaussian_ids]
        gains = compute_utility(previous_areas + view.areas) - compute_utility(previous_areas)
        return float((gains * proxy.multiplicities[view.gaussian_ids]).sum())

    # A gain can only fall, so a stale one is an upper bound, and only the best is computed again.
    heap = [(-compute_gain(view), index) for index, view in enumerate(views)]
    heapq.heapify(heap)
    while heap and len(ranking) < count:
        _, index = heapq.heappop(heap)
        view = views[index]
        gain = compute_gain(view)
        if heap and gain < -heap[0][0]:
            heapq.heappush(heap, (-gain, index))
            continue
        areas[view.gaussian_ids] += view.areas
        ranking.append((view, gain))
    return ranking
