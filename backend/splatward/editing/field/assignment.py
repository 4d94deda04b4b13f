"""The assignment of hidden Gaussians to layers, by whichever classifier best predicts held-out visible ones."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import cg
from scipy.spatial import KDTree
from torch import Tensor

from ...ops.nearest import find_nearest
from ...rendering import Gaussians
from .filters import sample_indices
from .observation import Observation

logger = logging.getLogger(__name__)

_MIN_SEED_SUPPORT = 0.1
_MIN_SEED_PURITY = 0.9  # the fraction of a Gaussian's pixels that belong to one layer
_MIN_CERTAIN_SUPPORT = 0.4  # A Gaussian that is seen this well keeps the layer in which it is seen.
_MIN_CERTAIN_VISIBILITY = 0.3  # pixels of blend weight
_MAX_SEED_COUNT = 6000
_MAX_NODE_COUNT = 30_000
_GRAPH_NEIGHBOR_COUNT = 10
_COLOR_NEIGHBOR_COUNT = 8
_SEARCH_TOLERANCE = 0.5
_SOLVER_TOLERANCE = 1e-3
_MAX_SOLVER_STEPS = 200
_FOLD_COUNT = 3
_NEWTON_ITERATION_COUNT = 14
_LOGISTIC_PENALTY = 1e-6
_MAX_FEATURE = 10  # standard deviations
# A later classifier must beat an earlier one's held-out error by this factor and this margin.
_ERROR_FACTOR = 1.25
_ERROR_MARGIN = 0.02  # of the parts' weight
_MAX_REACH = 1.0  # diameters of a part's visible side, beyond which it does not continue
_EXTENT_QUANTILES = (0.01, 0.99)
_MIN_EXTENT = 1e-12
_BLOCK_SIZE = 1 << 18


@dataclass(frozen=True, eq=False)
class _Points:
    """Gaussians as the classifiers see them."""

    positions: Tensor  # [M, 3] in standard deviations of the seeds; the last axis points up
    colors: Tensor  # [M, 3] averaged over the neighbors

    def take(self, indices: Tensor | slice) -> "_Points":
        return _Points(self.positions[indices], self.colors[indices])


# Fits to points with layer ids [S] and weights [S], and returns a function from points to layer ids.
_Classifier = Callable[[_Points, Tensor, Tensor], Callable[[_Points], Tensor]]


def _get_height(points: _Points) -> Tensor:
    return points.positions[:, 2:]


def _get_position(points: _Points) -> Tensor:
    return points.positions


def _compute_height_and_color(points: _Points) -> Tensor:
    height = _get_height(points)
    return torch.cat([height, height.square(), points.colors], dim=1)


def _compute_sphere_terms(points: _Points) -> Tensor:
    return torch.cat([points.positions, points.positions.square().sum(1, keepdim=True)], dim=1)


def _fit_logistic(
    compute_features: Callable[[_Points], Tensor], seeds: _Points, layer_ids: Tensor, weights: Tensor
) -> Callable[[_Points], Tensor]:
    """Fit a logistic regression of each layer against the rest, by Newton's method."""

    def compute_terms(points: _Points) -> Tensor:
        features = compute_features(points).clamp(-_MAX_FEATURE, _MAX_FEATURE)
        return torch.nn.functional.pad(features, (0, 1), value=1).double()

    terms = compute_terms(seeds)  # [S, D]
    labels = torch.nn.functional.one_hot(layer_ids).double()  # [S, L]
    weights = (weights / weights.sum()).double()[:, None]
    coefficients = terms.new_zeros(terms.shape[1], labels.shape[1])
    for _ in range(_NEWTON_ITERATION_COUNT):
        probabilities = (terms @ coefficients).sigmoid()
        gradients = terms.T @ (weights * (probabilities - labels)) + _LOGISTIC_PENALTY * coefficients
        curvatures = weights * probabilities * (1 - probabilities)
        hessians = (terms.T * curvatures.T[:, None]) @ terms + _LOGISTIC_PENALTY * torch.eye(terms.shape[1])
        coefficients -= torch.linalg.solve(hessians, gradients.T).T
    return lambda points: (compute_terms(points) @ coefficients).argmax(1)


class _RandomWalkClassifier:
    """Gives each point the layer that a random walk on the surface reaches first (Grady 2006).

    A walk rarely passes a narrow neck or a change of color, so a part ends there.
    """

    def __init__(self, nodes: _Points, color_weight: float) -> None:
        self._color_weight = color_weight
        features = self._compute_features(nodes)
        self._tree = KDTree(features)
        neighbor_numbers = np.arange(min(_GRAPH_NEIGHBOR_COUNT, len(features))) + 1
        _, neighbors = self._tree.query(features, neighbor_numbers, eps=_SEARCH_TOLERANCE, workers=-1)
        offsets = np.arange(len(features) + 1) * len(neighbor_numbers)
        entries = (np.ones(neighbors.size), neighbors.ravel(), offsets)
        graph = sparse.csr_matrix(entries, shape=(len(features), len(features)))
        self._laplacian = laplacian(graph + graph.T).tocsr()

    def _compute_features(self, points: _Points) -> np.ndarray:
        return torch.cat([points.positions, self._color_weight * points.colors], dim=1).numpy()

    def _find_nodes(self, points: _Points) -> np.ndarray:
        return self._tree.query(self._compute_features(points), eps=_SEARCH_TOLERANCE, workers=-1)[1]

    def __call__(self, seeds: _Points, layer_ids: Tensor, weights: Tensor) -> Callable[[_Points], Tensor]:
        seed_nodes, seed_indices = np.unique(self._find_nodes(seeds), return_index=True)
        is_free = np.ones(self._tree.n, bool)
        is_free[seed_nodes] = False
        nearest_seeds = KDTree(self._tree.data[seed_nodes]).query(self._tree.data, eps=_SEARCH_TOLERANCE)[1]
        probabilities = torch.nn.functional.one_hot(layer_ids[seed_indices[nearest_seeds]]).double().numpy()
        rows = self._laplacian[is_free]
        matrix = rows[:, is_free]
        boundary_terms = -(rows[:, ~is_free] @ probabilities[~is_free])
        for column, terms in zip(probabilities.T, boundary_terms.T, strict=True):
            # A component without seeds has no gradient, and so keeps the layer of the nearest seed.
            column[is_free] = cg(matrix, terms, column[is_free], rtol=_SOLVER_TOLERANCE, maxiter=_MAX_SOLVER_STEPS)[0]
        node_layer_ids = torch.from_numpy(probabilities.argmax(1))
        return lambda points: node_layer_ids[self._find_nodes(points)]


def _collect_votes(observations: Sequence[Observation], layer_maps: Sequence[Tensor], count: int) -> Tensor:
    """Return the weight [N, L] with which the views show each Gaussian in each layer."""
    layer_count = max(int(layer_map.max()) for layer_map in layer_maps) + 1
    votes = torch.zeros(count, layer_count)
    for observation, layer_map in zip(observations, layer_maps, strict=True):
        indicators = torch.nn.functional.one_hot(layer_map + 1, layer_count + 1)[..., 1:].float()
        view_votes = observation.view.backproject(indicators) * observation.support[:, None]
        votes.index_add_(0, observation.view.gaussian_ids, view_votes)
    return votes


def _create_points(gaussians: Gaussians, seed_ids: Tensor, node_ids: Tensor, z_up_rotation: Tensor) -> _Points:
    positions = (gaussians.means - gaussians.means[seed_ids].mean(0)) @ z_up_rotation.T
    positions /= positions[seed_ids].square().sum(1).mean().sqrt().clamp_min(_MIN_EXTENT)
    colors = gaussians.base_colors.clamp(0, 1)
    _, neighbors = find_nearest(
        positions.numpy(), positions[node_ids].numpy(), _COLOR_NEIGHBOR_COUNT, _SEARCH_TOLERANCE
    )
    node_colors = colors[node_ids]
    mean_colors = sum(node_colors[column] for column in torch.from_numpy(neighbors).T) / neighbors.shape[1]
    return _Points(positions, colors.lerp(mean_colors, 0.5))


def _validate(classifier: _Classifier, seeds: _Points, layer_ids: Tensor, weights: Tensor, fold_ids: Tensor) -> float:
    """Return the weight of the seeds that `classifier` gets wrong when their fold is held out."""
    error = 0.0
    for fold_id in range(1, _FOLD_COUNT + 1):
        is_held_out = fold_ids == fold_id
        if is_held_out.any() and not is_held_out.all():
            predict = classifier(seeds.take(~is_held_out), layer_ids[~is_held_out], weights[~is_held_out])
            error += float(weights[is_held_out] @ (predict(seeds.take(is_held_out)) != layer_ids[is_held_out]).float())
    return error


def _create_folds(positions: Tensor, part_mask: Tensor) -> Tensor:
    """Cut `positions` [S, 3] into upright slices through `part_mask` [S], which imitates continuing around the part.

    The slices are numbered from 1. The points on either side of them are never held out.
    """
    horizontal = positions[:, :2] - positions[part_mask, :2].mean(0)
    widest_axis = torch.linalg.eigh(horizontal[part_mask].T @ horizontal[part_mask])[1][:, -1]
    coordinates = horizontal @ widest_axis
    boundaries = coordinates[part_mask].quantile(torch.linspace(*_EXTENT_QUANTILES, _FOLD_COUNT + 1))
    return torch.bucketize(coordinates, boundaries)


def _limit_reach(layer_ids: Tensor, positions: Tensor, seeds: _Points, seed_layer_ids: Tensor, default_id: int) -> None:
    """Move the Gaussians that are far from the visible side of their layer to the layer `default_id`, in place."""
    for layer_id in seed_layer_ids.unique():
        corners = seeds.positions[seed_layer_ids == layer_id].quantile(torch.tensor(_EXTENT_QUANTILES), dim=0)
        distances = (positions - corners.mean(0)).norm(dim=1)
        layer_ids[(layer_ids == layer_id) & (distances > _MAX_REACH * corners.diff(dim=0).norm())] = default_id


def assign_layers(
    gaussians: Gaussians,
    observations: Sequence[Observation],
    layer_maps: Sequence[Tensor],
    support: Tensor,
    z_up_rotation: Tensor,
) -> tuple[Tensor, float]:
    """Return each Gaussian's layer [N], given each observation's layer ids [h, w], which are -1 where unknown.

    The second result is the classifier's held-out error, relative to the size of the parts.
    """
    votes = _collect_votes(observations, layer_maps, len(gaussians))
    vote_sums = votes.sum(1)
    top_votes, seen_ids = votes.max(1)
    is_seed = (support > _MIN_SEED_SUPPORT) & (top_votes > _MIN_SEED_PURITY * vote_sums)
    default_id = int(votes.sum(0).argmax())
    # The square root balances the few large Gaussians of a floor against the many small ones of an object.
    weights = vote_sums.sqrt() * is_seed
    seed_ids = sample_indices(weights, _MAX_SEED_COUNT)
    if len(seen_ids[seed_ids].unique()) < 2:
        return torch.where(vote_sums > 0, seen_ids, default_id), 0

    node_ids = torch.cat([seed_ids, sample_indices(gaussians.opacity_logits.sigmoid(), _MAX_NODE_COUNT)]).unique()
    points = _create_points(gaussians, seed_ids, node_ids, z_up_rotation)
    seeds = points.take(seed_ids)
    seed_layer_ids = seen_ids[seed_ids]
    seed_weights = weights[seed_ids].sqrt()
    training_data = (seeds, seed_layer_ids, seed_weights)
    classifiers: dict[str, _Classifier] = {  # from the simplest
        "height": partial(_fit_logistic, _get_height),
        "connectivity": _RandomWalkClassifier(points.take(node_ids), color_weight=0.3),
        "connectivity and color": _RandomWalkClassifier(points.take(node_ids), color_weight=1.5),
        "plane": partial(_fit_logistic, _get_position),
        "height and color": partial(_fit_logistic, _compute_height_and_color),
        "sphere": partial(_fit_logistic, _compute_sphere_terms),
    }
    part_mask = seed_layer_ids != seed_layer_ids.mode().values
    fold_ids = _create_folds(seeds.positions, part_mask)
    part_weight = float(seed_weights[part_mask].sum())
    errors = {name: _validate(item, *training_data, fold_ids) / part_weight for name, item in classifiers.items()}
    max_error = _ERROR_FACTOR * min(errors.values()) + _ERROR_MARGIN
    name = next(name for name, error in errors.items() if error <= max_error)
    logger.info("Hidden Gaussians join layers by %s. The held-out errors are %s.", name, errors)

    predict = classifiers[name](*training_data)
    starts = range(0, len(gaussians), _BLOCK_SIZE)
    layer_ids = torch.cat([predict(points.take(slice(start, start + _BLOCK_SIZE))) for start in starts])
    _limit_reach(layer_ids, points.positions, seeds, seed_layer_ids, default_id)
    is_certain = is_seed & (support > _MIN_CERTAIN_SUPPORT) & (vote_sums > _MIN_CERTAIN_VISIBILITY)
    return torch.where(is_certain, seen_ids, layer_ids), errors[name]
