"""Conversion of 2D masks to a selection of Gaussians, by votes that are weighted by blend weight."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy import ndimage, sparse
from torch import Tensor

from splatward_core import Camera

from ..ops.nearest import find_nearest
from ..rendering import BlendWeights, Gaussians, compute_blend_weights
from .depth import compute_surface_mask

_VOTING_DOWNSCALE = 2  # SAM predicts its masks at a lower resolution still.
_TRANSMITTANCE_CUTOFF = 0.01
_MIN_BLEND_WEIGHT = 0.002  # Most entries are smaller, and together they hardly vote.
_MIN_OBSERVED_WEIGHT = 0.02  # pixels: a Gaussian with less total weight counts as unobserved
_MIN_BOUNDARY_WEIGHT = 3  # pixels: so does one with less that was seen only beside the masks' boundaries
_BOUNDARY_WIDTH = 2  # pixels around a mask, which SAM's outline may have missed
_BOUNDS_MARGIN_DIVISOR = 3  # the selection's bounding box is padded by its longest side divided by this
_KNN_TOLERANCE = 0.3  # the relative distance error that the approximate neighbor search may have
_FILL_NEIGHBOR_COUNT = 5  # the observed neighbors from which an unobserved Gaussian takes its vote
_GRAPH_NEIGHBOR_COUNT = 8  # the edges per Gaussian in the graph of connected components
_MAX_COMPONENT_FRACTION = 0.04  # of the selection's size: a smaller component may be merged into its surroundings
# A vote fraction between these two is ambiguous.
_MIN_AMBIGUOUS_FRACTION = 0.08
_MAX_AMBIGUOUS_FRACTION = 0.92
_AMBIGUOUS_SIZE_DIVISOR = 3  # a component is merged only if its size divided by this has an ambiguous vote


@dataclass(frozen=True)
class VotingView:
    """A view's blend weights on the CPU, reduced so that a dozen views fit in the cache."""

    weights: BlendWeights
    surface_mask: Tensor  # [V] A Gaussian that shows faintly from far behind the surface is not what a mask outlines.

    @classmethod
    def from_camera(cls, gaussians: Gaussians, camera: Camera) -> Self:
        camera = camera.with_resolution(max(camera.width, camera.height) // _VOTING_DOWNSCALE)
        view = compute_blend_weights(gaussians, camera, "cpu", _TRANSMITTANCE_CUTOFF)
        kept_ids = (view.weights >= _MIN_BLEND_WEIGHT).nonzero()[:, 0]
        view = replace(
            view,
            pixel_ids=view.pixel_ids.index_select(0, kept_ids),
            local_gaussian_ids=view.local_gaussian_ids.index_select(0, kept_ids),
            weights=view.weights.index_select(0, kept_ids),
        )
        if not len(kept_ids):
            return cls(view, torch.zeros_like(view.gaussian_ids, dtype=torch.bool))
        return cls(view, compute_surface_mask(view))

    def render_labels(self, labels: Tensor) -> Tensor:
        """Return how much [h, w, C] of each pixel comes from the Gaussians with each of the boolean `labels` [N, C]."""
        return self.weights.blend(labels[self.weights.gaussian_ids].float())

    def measure_area(self, mask: Tensor) -> float:
        """Return the visible area, in pixels, of the Gaussians in `mask` [N]."""
        return float(self.weights.weight_sums[mask[self.weights.gaussian_ids]].sum())

    def resize_masks(self, masks: Tensor) -> Tensor:
        """Return the fraction [B, h, w] of each of this view's pixels that `masks` [B, H, W] cover."""
        camera = self.weights.camera
        return torch.nn.functional.adaptive_avg_pool2d(masks.float(), (camera.height, camera.width))


class MaskVoteAccumulator:
    """Sums each Gaussian's blend weights inside the views' masks, and in total. Its tensors are on the CPU."""

    def __init__(self, gaussians: Gaussians) -> None:
        self._means = gaussians.means.cpu().numpy()  # [N, 3]
        self._inside_weights = torch.zeros(len(gaussians))  # [N]
        self._distant_weights = torch.zeros(len(gaussians))  # [N] beyond the masks' boundaries
        self._total_weights = torch.zeros(len(gaussians))  # [N]

    def add_mask(self, view: VotingView, mask: Tensor, weight: float = 1) -> None:
        """Add the votes of one view's `mask` [H, W], multiplied by `weight`."""
        coverage = view.resize_masks(mask[None])[0]
        is_near = ndimage.maximum_filter(coverage.numpy() > 0, 2 * _BOUNDARY_WIDTH + 1)
        pixel_votes = torch.stack([coverage, torch.from_numpy(~is_near).float(), torch.ones_like(coverage)], dim=2)
        votes = weight * view.surface_mask[:, None] * view.weights.backproject(pixel_votes)  # [V, 3]
        all_sums = (self._inside_weights, self._distant_weights, self._total_weights)
        for sums, column in zip(all_sums, votes.T, strict=True):
            sums.index_add_(0, view.weights.gaussian_ids, column)

    @property
    def selection_mask(self) -> Tensor:
        """Whether each Gaussian [N] has enough weight, and most of it inside the masks."""
        return (self._total_weights > _MIN_OBSERVED_WEIGHT) & (self._inside_weights > self._total_weights / 2)

    @property
    def rejection_mask(self) -> Tensor:
        """Whether each Gaussian [N] is clearly outside the masks. One on the part's silhouette stays undecided."""
        return (self._total_weights > _MIN_OBSERVED_WEIGHT) & (self._distant_weights > self._total_weights / 2)

    @property
    def selected_points(self) -> np.ndarray:
        """The means [P, 3] of the Gaussians in `selection_mask`."""
        return self._means[self.selection_mask.numpy()]

    def complete_selection(self) -> Tensor:
        """Return the selection [N] with its hidden interior and small components, which a deletion would leave."""
        selection_mask = self.selection_mask.numpy()
        is_seen_clearly = self._total_weights > _MIN_BOUNDARY_WEIGHT
        observed_mask = selection_mask | (self.rejection_mask | is_seen_clearly).numpy()
        if selection_mask.any():
            is_near = _compute_padded_bounds_mask(self._means, selection_mask)
            points = self._means[is_near]
            vote_fractions = (self._inside_weights / self._total_weights.clamp_min(1e-12)).numpy()[is_near]
            _fill_unobserved(points, vote_fractions, observed_mask[is_near])
            selection_mask[is_near] = _merge_small_components(points, vote_fractions)
        return torch.from_numpy(selection_mask)


def _compute_padded_bounds_mask(points: np.ndarray, selection_mask: np.ndarray) -> np.ndarray:
    """Return [N] whether each of `points` [N, 3] is within the padded bounding box of the selected ones."""
    lower = points[selection_mask].min(0)
    upper = points[selection_mask].max(0)
    half_extent = (upper - lower) / 2 + (upper - lower).max() / _BOUNDS_MARGIN_DIVISOR
    return (np.abs(points - (lower + upper) / 2) <= half_extent).all(1)


def _find_neighbors(queries: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
    """Return the indices [Q, K] of up to `count` nearest `points` for each of `queries`."""
    return find_nearest(queries, points, count, tolerance=_KNN_TOLERANCE)[1]


def _fill_unobserved(points: np.ndarray, vote_fractions: np.ndarray, observed_mask: np.ndarray) -> None:
    """Set each unobserved entry of `vote_fractions` [M] to the mean of its nearest observed neighbors."""
    neighbors = _find_neighbors(points[~observed_mask], points[observed_mask], _FILL_NEIGHBOR_COUNT)
    vote_fractions[~observed_mask] = vote_fractions[observed_mask][neighbors].mean(axis=1)


def _merge_small_components(points: np.ndarray, vote_fractions: np.ndarray) -> np.ndarray:
    """Return the selection [M], after each small component with an ambiguous vote takes its surroundings' label."""
    point_count = len(points)
    selection_mask = vote_fractions > 0.5
    neighbors = _find_neighbors(points, points, _GRAPH_NEIGHBOR_COUNT + 1)  # Each point is its own first neighbor.
    edge_sources = np.repeat(np.arange(point_count), neighbors.shape[1])
    edge_targets = neighbors.ravel()
    # The holes in the selection are filled first, and then its isolated fragments are removed.
    ambiguous_masks = {False: vote_fractions > _MIN_AMBIGUOUS_FRACTION, True: vote_fractions < _MAX_AMBIGUOUS_FRACTION}
    for label, is_ambiguous in ambiguous_masks.items():
        is_internal = selection_mask[edge_sources] == selection_mask[edge_targets]
        edges = (edge_sources[is_internal], edge_targets[is_internal])
        graph = sparse.coo_array((np.ones(is_internal.sum(), bool), edges), shape=(point_count, point_count))
        component_count, component_ids = sparse.csgraph.connected_components(graph, directed=False)
        sizes = np.bincount(component_ids)
        small_components = np.bincount(component_ids[edge_sources[~is_internal]], minlength=component_count) > 0
        small_components &= sizes < _MAX_COMPONENT_FRACTION * selection_mask.sum()
        small_components &= np.bincount(component_ids, is_ambiguous) >= sizes / _AMBIGUOUS_SIZE_DIVISOR
        selection_mask = selection_mask ^ (small_components[component_ids] & (selection_mask == label))
    return selection_mask
