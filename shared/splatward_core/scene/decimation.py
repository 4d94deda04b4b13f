"""Decimation: merging neighboring Gaussians of similar shape and color until a given number remain.

A merge matches the pair's mass, mean and covariance. Its cost is Runnalls' bound on the Kullback-Leibler divergence
("Kullback-Leibler approach to Gaussian mixture reduction", 2007), with color as a further dimension. Each round
compares the Gaussians that are close in Morton order, and merges the cheapest disjoint pairs.
"""

import logging
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..errors import SplatwardError
from .activated_splats import ActivatedSplats
from .morton import compute_morton_codes
from .protection_marker import mark_changed
from .scene_layout import compute_scan_radius
from .spherical_harmonics import count_sh_rest_coefficients
from .splats import (
    MIP_FILTER_COLUMN,
    OPACITY_COLUMN,
    POSITION_COLUMNS,
    ROTATION_COLUMNS,
    SCALE_COLUMNS,
    Splats,
    list_sh_rest_columns,
)
from .transforms import matrices_to_quats, quats_to_matrices

logger = logging.getLogger(__name__)

_WINDOW_SIZE = 5  # each Gaussian is compared with this many successors in Morton order
_CANDIDATE_FRACTION = 0.3  # of the Gaussians: those with the cheapest pairs may merge in a round
_BLOCK_SIZE = 8192

_COLOR_VARIANCE = 0.005  # the variance of color that costs one unit of log determinant
_BLUR = 0.5  # in median scales: the cost ignores differences in shape below this
_MASS_EXPONENT = 0.6  # below 1, since training leaves the largest Gaussians where its cameras were distant
_SPREAD_GAIN = 2.0  # widens a merged Gaussian along its pair's offset, or gaps would open between neighbors
_MAX_OPACITY = 0.99
_OPACITY_DISCOUNT = 0.7  # keeps the optical depth of an opaque Gaussian finite
_MIN_MASS = 1e-12
_LOG_SCALE_RANGE = (-9, 9)  # relative to the median scale
_MAX_SORTED_DISTANCE = 100  # in radii of the scan, so that a distant outlier does not coarsen the Morton grid

# The row and the column of each of a symmetric matrix's six distinct entries.
_ROWS = [0, 1, 2, 0, 0, 1]
_COLUMNS = [0, 1, 2, 1, 2, 2]
_SYMMETRIC_INDICES = [[0, 3, 4], [3, 1, 5], [4, 5, 2]]


class Decimation(NamedTuple):
    splats: Splats
    source_rows: np.ndarray  # [M] for each row, the input row that its other columns come from, in ascending order


@dataclass(frozen=True)
class _Clusters:
    """The moments of groups of merged Gaussians. The unit of length is the input's median scale."""

    masses: np.ndarray  # [N] optical depth times cross-section
    means: np.ndarray  # [3, N]
    covariances: np.ndarray  # [6, N]
    colors: np.ndarray  # [3, N]
    ids: np.ndarray  # [N] the index of one member among the valid rows

    def __len__(self) -> int:
        return len(self.masses)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        if isinstance(index, slice):
            return type(self)(*(values[..., index] for values in vars(self).values()))
        return type(self)(*(values.take(index, axis=-1) for values in vars(self).values()))

    def __setitem__(self, index: np.ndarray | slice, other: Self) -> None:
        for name, values in vars(self).items():
            values[..., index] = getattr(other, name)


def _compute_cross_sections(variances: np.ndarray) -> np.ndarray:
    """Return a measure [N] of the projected area of Gaussians with the principal `variances` [N, 3]."""
    return np.sqrt((variances * np.roll(variances, 1, axis=1)).sum(axis=1))


def _create_clusters(splats: Splats, unit_length: float) -> _Clusters:
    """Return one cluster for each of `splats`, which are all valid."""
    count = len(splats)
    clusters = _Clusters(
        np.empty(count), np.empty((3, count)), np.empty((6, count)), np.empty((3, count), np.float32), np.arange(count)
    )
    for row_slice, block in splats.iterate_blocks():
        gaussians = ActivatedSplats.from_splats(block)
        variances = np.exp(2 * (gaussians.log_scales.astype(float) - np.log(unit_length)).clip(*_LOG_SCALE_RANGE))
        axes = quats_to_matrices(gaussians.quats)
        optical_depths = -np.log1p(-_OPACITY_DISCOUNT * gaussians.opacities)
        clusters.masses[row_slice] = (optical_depths * _compute_cross_sections(variances)).clip(_MIN_MASS)
        clusters.means[:, row_slice] = block.file_positions.T / unit_length
        clusters.covariances[:, row_slice] = np.einsum("nek,nek,nk->en", axes[:, _ROWS], axes[:, _COLUMNS], variances)
    clusters.colors[:] = splats.base_colors.clip(0, 1).T
    return clusters


def _merge_pairs(first: _Clusters, second: _Clusters) -> _Clusters:
    """Merge each of `first` with its counterpart in `second`. The result has the ids of `first`."""
    masses = first.masses + second.masses
    shares = second.masses / masses
    offsets = second.means - first.means
    covariances = first.covariances + shares * (second.covariances - first.covariances)
    covariances += _SPREAD_GAIN * shares * (1 - shares) * offsets[_ROWS] * offsets[_COLUMNS]
    colors = first.colors + shares * (second.colors - first.colors)
    return _Clusters(masses, first.means + shares * offsets, covariances, colors, first.ids)


def _compute_log_determinants(covariances: np.ndarray) -> np.ndarray:
    """Return the log determinants [N] of `covariances` [6, N] after a blur by `_BLUR`."""
    xx, yy, zz = covariances[:3] + _BLUR**2
    xy, xz, yz = covariances[3:]
    determinants = xx * (yy * zz - yz * yz) - xy * (xy * zz - 2 * yz * xz) - yy * xz * xz
    return np.log(determinants.clip(_BLUR**6))


def _compute_merge_costs(clusters: _Clusters) -> np.ndarray:
    """Return the cost [_WINDOW_SIZE, N] of merging each cluster with each of its successors, or infinity."""
    costs = np.full((_WINDOW_SIZE, len(clusters)), np.inf, np.float32)
    for start in range(0, len(clusters), _BLOCK_SIZE):
        block = clusters[start : start + _BLOCK_SIZE + _WINDOW_SIZE]
        entropies = block.masses * _compute_log_determinants(block.covariances)
        for offset in range(1, min(_WINDOW_SIZE + 1, len(block))):
            first = block[:-offset]
            second = block[offset:]
            merged = _merge_pairs(first, second)
            mean_entropies = (entropies[:-offset] + entropies[offset:]) / merged.masses
            shape_costs = _compute_log_determinants(merged.covariances) - mean_entropies
            color_variances = np.square(first.colors - second.colors).sum(0) * first.masses * second.masses
            color_costs = color_variances / np.square(merged.masses) / _COLOR_VARIANCE
            costs[offset - 1, start : start + len(merged)] = merged.masses**_MASS_EXPONENT * (shape_costs + color_costs)
    return costs


def _match_pairs(costs: np.ndarray, max_pair_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices [P] of both members of disjoint, cheap pairs, given the `costs` of `_compute_merge_costs`."""
    best_costs = costs.min(axis=0)
    first = np.argpartition(best_costs[:-1], max_pair_count - 1)[:max_pair_count]
    first = first[np.argsort(best_costs[first])]
    second = first + costs[:, first].argmin(axis=0) + 1
    # A pair is accepted if no cheaper one shares a member. The cheapest always is, so each round makes progress.
    ranks = np.arange(len(first))
    best_ranks = np.full(len(best_costs), len(first))
    np.minimum.at(best_ranks, second, ranks)
    best_ranks[first] = np.minimum(best_ranks[first], ranks)
    is_accepted = (best_ranks[first] == ranks) & (best_ranks[second] == ranks)
    return first[is_accepted], second[is_accepted]


def _reduce_clusters(clusters: _Clusters, count: int) -> tuple[_Clusters, np.ndarray]:
    """Merge `clusters` until `count` remain. Return those, and the id [N] of the one that each input has joined."""
    rng = np.random.default_rng(0)
    parents = np.arange(len(clusters))
    center = np.median(clusters.means, axis=1)
    max_distance = _MAX_SORTED_DISTANCE * compute_scan_radius(clusters.means.T)
    remaining = np.arange(len(clusters))
    while len(remaining) > count:
        # A new rotation in each round brings together the neighbors that the last Morton curve separated.
        rotation = quats_to_matrices(rng.normal(size=(1, 4)))[0]
        points = (clusters.means.take(remaining, axis=1).T - center).clip(-max_distance, max_distance) @ rotation
        clusters = clusters[remaining[np.argsort(compute_morton_codes(points))]]
        candidate_count = max(int(_CANDIDATE_FRACTION * len(clusters)), 1)
        first, second = _match_pairs(_compute_merge_costs(clusters), candidate_count)
        first = first[: len(clusters) - count]
        second = second[: len(first)]
        is_first_heavier = clusters.masses[first] >= clusters.masses[second]
        kept = np.where(is_first_heavier, first, second)
        absorbed = np.where(is_first_heavier, second, first)
        clusters[kept] = _merge_pairs(clusters[kept], clusters[absorbed])
        parents[clusters.ids[absorbed]] = clusters.ids[kept]
        remaining = np.delete(np.arange(len(clusters)), absorbed)
        logger.debug("Merged %d pairs, which leaves %d Gaussians.", len(kept), len(remaining))
    while not np.array_equal(parents, parents[parents]):
        parents = parents[parents]
    return clusters[remaining[np.argsort(clusters.ids[remaining])]], parents


def _compute_geometry_columns(clusters: _Clusters, unit_length: float) -> dict[str, np.ndarray]:
    """Return the position, rotation, scale and opacity columns of the Gaussians that `clusters` describe."""
    variances, axes = np.linalg.eigh(clusters.covariances[_SYMMETRIC_INDICES, :].transpose(2, 0, 1))
    # The shortest axis comes last, since 2DGS stores only the first two scales.
    variances = variances[:, ::-1].clip(np.exp(2 * _LOG_SCALE_RANGE[0]))
    axes = axes[:, :, ::-1] * np.sign(np.linalg.det(axes[:, :, ::-1]))[:, None, None]
    opacities = -np.expm1(-clusters.masses / _compute_cross_sections(variances)) / _OPACITY_DISCOUNT
    opacities = opacities.clip(_MIN_MASS, _MAX_OPACITY)
    return {
        **dict(zip(POSITION_COLUMNS, clusters.means * unit_length, strict=True)),
        **dict(zip(ROTATION_COLUMNS, matrices_to_quats(axes).T, strict=True)),
        **dict(zip(SCALE_COLUMNS, np.log(np.sqrt(variances) * unit_length).T, strict=True)),
        OPACITY_COLUMN: np.log(opacities / (1 - opacities)),
        MIP_FILTER_COLUMN: np.zeros(len(clusters)),  # the scales and the opacity already include the filter
    }


def _average_colors(
    splats: Splats, result: Splats, labels: np.ndarray, weights: np.ndarray, merged_mask: np.ndarray
) -> Splats:
    """Set the SH in `merged_mask` of `result` to the weighted mean of the rows of `splats` with that label."""

    def compute_means(values: np.ndarray) -> np.ndarray:
        return np.bincount(labels, weights * values, len(result))[merged_mask]

    base_colors = np.stack([compute_means(channel) for channel in splats.base_colors.T], axis=1)
    result = result.with_base_colors(base_colors, merged_mask)
    for name in list_sh_rest_columns(count_sh_rest_coefficients(splats.sh_degree)):
        result.rows[name][merged_mask] = compute_means(splats.rows[name])
    return result


def decimate_splats(splats: Splats, count: int) -> Decimation:
    """Reduce `splats` to `count` Gaussians. Invalid rows are dropped, and a row that is not merged keeps every bit.

    Merging averages a protection away, so the result's marker is "changed". An asset of at most `count` rows is
    returned as it is.
    """
    if count < 1:
        raise SplatwardError(f"count={count} would leave no Gaussians: give 1 or more.")
    if len(splats) <= count:
        return Decimation(splats, np.arange(len(splats)))
    valid_rows = np.flatnonzero(splats.valid_mask)
    if not len(valid_rows):
        raise SplatwardError(f"None of the {len(splats):,} Gaussians has finite values: export the scene again.")
    if len(valid_rows) < len(splats):
        splats = splats.take(valid_rows)
    unit_length = float(np.exp(np.median(splats.compute_filtered_scales_and_logits()[0][:, :2].max(axis=1))))
    clusters = _create_clusters(splats, unit_length)
    input_masses = clusters.masses.copy()
    clusters, root_ids = _reduce_clusters(clusters, count)

    labels = np.searchsorted(clusters.ids, root_ids)
    merged_mask = np.bincount(labels) > 1
    weights = input_masses / clusters.masses[labels]
    result = _average_colors(splats, splats.take(clusters.ids), labels, weights, merged_mask)
    for row_slice, block in result.iterate_blocks():
        indices = np.flatnonzero(merged_mask[row_slice])
        for name, values in _compute_geometry_columns(clusters[row_slice][indices], unit_length).items():
            if name in block.column_names:
                block.rows[name][indices] = values
    return Decimation(mark_changed(result), valid_rows[clusters.ids])
