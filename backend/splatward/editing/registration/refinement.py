"""Coarse-to-fine refinement of a warp, by robust regression on matched patches."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from .features import compute_orientation_features
from .patch_matching import PatchMatches, match_patches
from .warp import DRIFT_GRID_SIZE, Warp, evaluate_drift_basis, resize_array

REFERENCE_RESOLUTION = 512  # pixels: the longer side of the finest level


class _Pass(NamedTuple):
    resolution: int  # pixels: the longer side of its level
    radius: int  # pixels that each patch is searched over
    fits_drift: bool


_PASSES = (
    _Pass(128, radius=5, fits_drift=False),
    _Pass(128, radius=3, fits_drift=False),
    _Pass(256, radius=4, fits_drift=True),
    _Pass(256, radius=3, fits_drift=True),
    _Pass(REFERENCE_RESOLUTION, radius=3, fits_drift=True),
    _Pass(REFERENCE_RESOLUTION, radius=2, fits_drift=True),
)
_SCORE_RESOLUTION = 256  # pixels: editors redraw finer detail
_MIN_LEVEL_RESOLUTION = 96  # pixels; above it, no level is finer than the image
_MIN_PATCH_COUNT = 6

_ROBUST_ITERATION_COUNT = 4
_MIN_OUTLIER_DISTANCE = 0.7  # pixels
_OUTLIER_FACTOR = 2.5  # times the median residual
_AFFINE_RIDGE = 0.3  # keeps a thin asset from being sheared by a few wrong matches
_FINAL_AFFINE_RIDGE = 1e-3
_DRIFT_RIDGE = 0.02
# An edge against the background moves when the background or the tone curve changes, so it counts for less.
_SILHOUETTE_WEIGHT = 0.3
_FINAL_SILHOUETTE_WEIGHT = 0.02  # without a drift, a few patches of the interior determine the warp
_SILHOUETTE_WINDOW = 21  # pixels
_OPAQUE_ALPHA = 0.9
_VISIBLE_ALPHA = 0.3

# A simpler warp is preferred unless it differs by more than these distances, in pixels of the finest level.
_MIN_DRIFT = 0.5
_MIN_ROTATION = 0.2
_MIN_FRAME_CHANGE = 0.3
_DISTANCE_PERCENTILE = 90
_MIN_DRIFT_SCORE_GAIN = 1.01


@dataclass(frozen=True)
class Registration:
    """A warp, and the evidence for it."""

    warp: Warp
    score: float  # the correlation of the aligned edges over the asset: 1 if they are equal, and near 0 if unrelated
    drift_distance: float  # the 90th percentile over the asset, as a fraction of the view's longer side

    @classmethod
    def from_full_frame(cls) -> Self:
        """Return the assumption that an image is the view's whole frame. Its score of 0 shows that it is unverified."""
        return cls(Warp.from_rectangle((0, 0), (1, 1)), score=0, drift_distance=0)

    @property
    def is_verified(self) -> bool:
        """Whether the warp was measured, and not assumed."""
        return self.score > 0

    @property
    def is_full_frame(self) -> bool:
        """Whether the image is the view's whole frame, at most resized."""
        return self.warp.drift is None and np.array_equal(self.warp.matrix, np.eye(2, 3))


class _Level:
    """The view at one resolution."""

    def __init__(self, view: np.ndarray, resolution: float) -> None:
        view_size = np.array(view.shape[1::-1])
        self.size = np.maximum(np.round(view_size * min(resolution / view_size.max(), 1)), 1).astype(int)  # [2]
        view = resize_array(view, *self.size.tolist())
        self._features = compute_orientation_features(view)
        self._asset_mask = cv2.dilate((view[..., 3] > _VISIBLE_ALPHA).astype(np.uint8), np.ones((3, 3))) > 0
        self._interior_mask = cv2.erode(view[..., 3], np.ones((_SILHOUETTE_WINDOW, _SILHOUETTE_WINDOW))) > _OPAQUE_ALPHA

    def _compute_image_features(self, image: np.ndarray, warp: Warp) -> tuple[np.ndarray, np.ndarray]:
        """Return the features of `image` in this level's frame, and the mask of the asset's pixels that it covers."""
        aligned, covered_mask = warp.resample(image, *self.size.tolist())
        return compute_orientation_features(aligned) * covered_mask[..., None], covered_mask & self._asset_mask

    def match(self, image: np.ndarray, warp: Warp, radius: int) -> PatchMatches:
        """Return the displacements that remain after the affine part of `warp`."""
        centers, displacements, precisions = match_patches(
            self._features, *self._compute_image_features(image, warp), radius
        )
        drift = warp.compute_drift((centers + displacements) / self.size) * self.size
        return PatchMatches(centers, displacements + drift, precisions)

    def weight_silhouette(self, matches: PatchMatches, weight: float) -> PatchMatches:
        """Return `matches` with `weight` on the patches that include a part of the silhouette."""
        columns, rows = matches.centers.astype(int).T
        weights = np.where(self._interior_mask[rows, columns], 1, weight)
        return matches._replace(precisions=matches.precisions * weights[:, None, None])

    def compute_score(self, image: np.ndarray, warp: Warp) -> float:
        features, mask = self._compute_image_features(image, warp)
        actual, expected = features[mask], self._features[mask]
        return float((actual * expected).sum() / (np.linalg.norm(actual) * np.linalg.norm(expected) + 1))


def _solve_robustly(basis: np.ndarray, matches: PatchMatches, ridge: float) -> np.ndarray:
    """Return the coefficients [K, 2] for which `basis` [N, K] predicts the displacements, under a Cauchy loss."""
    _, displacements, precisions = matches
    traces = np.trace(precisions, axis1=1, axis2=2) + np.finfo(np.float32).eps
    weights = np.ones(len(basis))
    for _ in range(_ROBUST_ITERATION_COUNT):
        weighted = precisions * weights[:, None, None]
        blocks = [[(basis.T * weighted[:, row, column]) @ basis for column in range(2)] for row in range(2)]
        normal_matrix = np.block(blocks) + ridge * np.eye(2 * basis.shape[1])
        right_side = np.einsum("nij,nj->in", weighted, displacements) @ basis
        coefficients = np.linalg.solve(normal_matrix, right_side.ravel()).reshape(2, -1).T
        residuals = displacements - basis @ coefficients
        distances = np.sqrt(np.abs(np.einsum("ni,nij,nj->n", residuals, precisions, residuals)) / traces)
        outlier_distance = max(_MIN_OUTLIER_DISTANCE, _OUTLIER_FACTOR * float(np.median(distances)))
        weights = 1 / (1 + (distances / outlier_distance) ** 2)
    return coefficients


def _update_warp(warp: Warp, matches: PatchMatches, size: np.ndarray, ridge: float, *, fits_drift: bool) -> Warp:
    """Return the warp that explains `matches`, which are relative to the affine part of `warp` at a level of `size`."""
    points = matches.centers / size
    centroid = points.mean(axis=0)
    affine_basis = np.column_stack([points - centroid, np.ones(len(points))])
    coefficients = _solve_robustly(affine_basis, matches, ridge)
    correction = np.eye(3)
    correction[:2] += (coefficients / size).T
    correction[:2, 2] -= (centroid @ coefficients[:2]) / size
    if not fits_drift:
        return Warp(warp.matrix @ correction)
    column_basis, row_basis = map(evaluate_drift_basis, points.T)
    drift_basis = (row_basis[:, :, None] * column_basis[:, None, :]).reshape(len(points), -1)
    residual_matches = matches._replace(displacements=matches.displacements - affine_basis @ coefficients)
    drift = _solve_robustly(drift_basis, residual_matches, _DRIFT_RIDGE) / size
    return Warp(warp.matrix @ correction, drift.reshape(DRIFT_GRID_SIZE, DRIFT_GRID_SIZE, 2))


def _measure_distance(first: Warp, second: Warp, points: np.ndarray, size: np.ndarray) -> float:
    """Return how far two warps are apart at most of `points` [N, 2], in pixels of a view of `size`."""
    differences = (first.transform_points(points) - second.transform_points(points)) / first.scale * size
    return float(np.percentile(np.linalg.norm(differences, axis=1), _DISTANCE_PERCENTILE))


def _simplify_affine_warp(warp: Warp, points: np.ndarray, size: np.ndarray) -> Warp:
    """Return the whole frame or a rectangle if that is equal to `warp` within the measurement error, else `warp`."""
    full_frame = Warp.from_rectangle((0, 0), (1, 1))
    if _measure_distance(warp, full_frame, points, size) < _MIN_FRAME_CHANGE:
        return full_frame
    centroid = points.mean(axis=0, keepdims=True)
    scale = np.diag(warp.matrix)
    rectangle = Warp.from_rectangle((warp.transform_points(centroid) - scale * centroid)[0], scale)
    return rectangle if _measure_distance(warp, rectangle, points, size) < _MIN_ROTATION else warp


def refine_warp(image: np.ndarray, view: np.ndarray, warp: Warp) -> Registration:
    """Refine `warp`, which aligns `image` [H, W, 4] with `view` [h, w, 4] to within 3% of the view's size."""
    max_resolution = max((warp.scale * image.shape[1::-1]).max(), _MIN_LEVEL_RESOLUTION)
    resolutions = {_SCORE_RESOLUTION, *(resolution for resolution, _, _ in _PASSES)}
    levels = {resolution: _Level(view, min(resolution, max_resolution)) for resolution in resolutions}
    reduced_size = np.minimum(np.ceil(levels[REFERENCE_RESOLUTION].size / warp.scale), image.shape[1::-1])
    image = resize_array(image, *reduced_size.astype(int).tolist())
    last_fit = None
    for resolution, radius, fits_drift in _PASSES:
        level = levels[resolution]
        matches = level.match(image, warp, radius)
        if len(matches.centers) >= _MIN_PATCH_COUNT:
            last_fit = (level, warp, matches)
            weighted_matches = level.weight_silhouette(matches, _SILHOUETTE_WEIGHT)
            warp = _update_warp(warp, weighted_matches, level.size, _AFFINE_RIDGE, fits_drift=fits_drift)
    score_level = levels[_SCORE_RESOLUTION]
    score = score_level.compute_score(image, warp)
    if last_fit is None:
        return Registration(warp, score, drift_distance=0)

    level, matched_warp, matches = last_fit
    points = matches.centers / level.size
    weighted_matches = level.weight_silhouette(matches, _FINAL_SILHOUETTE_WEIGHT)
    affine_warp = _update_warp(matched_warp, weighted_matches, level.size, _FINAL_AFFINE_RIDGE, fits_drift=False)
    drift_distance = _measure_distance(warp, affine_warp, points, level.size)
    affine_warp = _simplify_affine_warp(affine_warp, points, level.size)
    affine_score = score_level.compute_score(image, affine_warp)
    if drift_distance > _MIN_DRIFT and score > _MIN_DRIFT_SCORE_GAIN * affine_score:
        return Registration(warp, score, drift_distance / level.size.max())
    return Registration(affine_warp, affine_score, drift_distance=0)
