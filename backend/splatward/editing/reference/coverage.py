"""How much of the editable surface the edited views support, and which view would add the most."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..field import TrainingView, observe_view
from ..state import EditState

_FULL_SUPPORT_FRACTION = 0.5  # of the best support that any view gives a Gaussian: from this, it is covered
_TARGET_COVERAGE = 0.95
_MIN_COVERAGE_GAIN = 0.005  # a view that adds less is not worth an edit
_MIN_DIVISOR = 1e-12


class ViewSupport(NamedTuple):
    """The V editable Gaussians on the surface that one view sees. The tensors are on the CPU."""

    gaussian_ids: Tensor  # [V]
    support: Tensor  # [V] as in `Observation`
    areas: Tensor  # [V] in pixels

    @classmethod
    def from_camera(cls, state: EditState, camera: Camera) -> Self:
        """Return what an edit of the whole view of `camera` would support."""
        size = (camera.height, camera.width)
        training_view = TrainingView(camera, torch.zeros(*size, 3), torch.ones(size))
        observation = observe_view(state.gaussians, training_view, state.editable_mask)
        if observation is None:
            return cls(torch.zeros(0, dtype=torch.long), torch.zeros(0), torch.zeros(0))
        view = observation.view
        mask = observation.support > 0
        return cls(view.gaussian_ids[mask], observation.support[mask], view.weight_sums[mask, 0])


class SurfaceCoverage:
    """Measures a `support` [M] of M Gaussians against what all of the candidate `views` could give."""

    def __init__(self, views: Sequence[ViewSupport], gaussian_count: int) -> None:
        self._views = views
        self._full_support = torch.zeros(gaussian_count)
        areas = torch.zeros(gaussian_count)
        for view in views:
            self._full_support.scatter_reduce_(0, view.gaussian_ids, _FULL_SUPPORT_FRACTION * view.support, "amax")
            areas.scatter_reduce_(0, view.gaussian_ids, view.areas, "amax")
        self._area_fractions = areas / areas.sum().clamp_min(_MIN_DIVISOR)

    def normalize_support(self, support: Tensor) -> Tensor:
        """Return how far [M] each Gaussian is covered, in 0..1."""
        return (support / self._full_support.clamp_min(_MIN_DIVISOR)).clamp_max(1)

    def compute_coverage(self, support: Tensor) -> float:
        """Return the covered fraction of the surface's area."""
        return float(self._area_fractions @ self.normalize_support(support))

    def select_view(self, support: Tensor, excluded_indices: Collection[int]) -> int | None:
        """Return the index of the view with the most unsupported surface, or None if no more are needed."""
        coverage = self.compute_coverage(support)
        gains = {
            index: self.compute_coverage(self._add_view(support, index)) - coverage
            for index in range(len(self._views))
            if index not in excluded_indices
        }
        if coverage >= _TARGET_COVERAGE or max(gains.values(), default=0) < _MIN_COVERAGE_GAIN:
            return None
        return max(gains, key=gains.__getitem__)

    def count_required_views(self, support: Tensor) -> int:
        """Return the number of views that `select_view` gives if every edit is accepted."""
        indices: list[int] = []
        while (index := self.select_view(support, indices)) is not None:
            indices.append(index)
            support = self._add_view(support, index)
        return len(indices)

    def _add_view(self, support: Tensor, index: int) -> Tensor:
        view = self._views[index]
        return support.scatter_reduce(0, view.gaussian_ids, view.support, "amax")
