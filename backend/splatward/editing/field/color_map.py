"""Color maps: Gaussian-process regression from a Gaussian's color to its change of color.

A map is linear in its basis functions, and a pixel is linear in the Gaussians' colors. So the basis is blended into
the views once, and each fit after that is a small weighted least-squares problem.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.image import compute_luma
from ...rendering import Gaussians
from .atlas import Atlas, compute_residual
from .filters import compute_max_norm, sample_indices

_MAX_KERNEL_INPUT = 1.25  # A scan's colors exceed 1. Beyond this, only the affine terms vary.
_KERNEL_INPUT_STEP = _MAX_KERNEL_INPUT / 255
_LUMA_KNOT_COUNT = 20
_COLOR_KNOT_COUNT = 100
_KNOT_SAMPLE_COUNT = 4000
_MIN_KNOT_SPACING = 0.01
_KMEANS_ITERATION_COUNT = 2
_KERNEL_LENGTH = 0.2  # in color units
_KERNEL_JITTER = 1e-4
_LOOKUP_TABLE_SIZE = 56
_BLOCK_SIZE = 1 << 14
_AFFINE_TERM_COUNT = 7  # the constant, the color, and its view-dependent part

_FOLD_COUNT = 4
_BLOCKS_PER_SIDE = 7  # held-out blocks across the asset
_MAX_FIT_PIXEL_COUNT = 8000
_HUBER_ITERATION_COUNT = 2
_CAUCHY_ITERATION_COUNT = 2
_MIN_ERROR_SCALE = 0.008
_ERROR_SCALE_PER_MEDIAN = 2
_AFFINE_PENALTY_PER_VARIANCE = 0.03  # Noisy evidence must not set a steep gradient toward colors that it does not show.
_VIEW_DEPENDENT_PENALTY_FACTOR = 10
_SIMPLICITY_MARGIN = 1.03  # a more flexible model must lower the held-out error by this factor
_MIN_MAX_COLOR = 1.1


class Penalties(NamedTuple):
    """The ridge penalties of the two kernels. A large one switches its kernel off."""

    luma: float
    color: float


_DISABLING_PENALTY = 1e3
AFFINE_PENALTIES = Penalties(_DISABLING_PENALTY, _DISABLING_PENALTY)
TONE_PENALTIES = Penalties(1e-4, _DISABLING_PENALTY)
_FLEXIBLE_PENALTIES = Penalties(1e-5, 1e-4)
_CANDIDATE_PENALTIES = (  # from the simplest
    AFFINE_PENALTIES,
    Penalties(1e-3, _DISABLING_PENALTY),
    Penalties(1e-5, _DISABLING_PENALTY),
    Penalties(1e-4, 1e-2),
    Penalties(1e-4, 1e-3),
    Penalties(1e-5, 1e-4),
    Penalties(1e-5, 1e-5),
    Penalties(1e-6, 1e-6),
)


def _evaluate_kernel(points: Tensor, knots: Tensor) -> Tensor:
    """Return the Matérn 3/2 kernel [M, K] between `points` [M, D] and `knots` [K, D]."""
    distances = torch.cdist(points, knots).div_(_KERNEL_LENGTH)
    return (1 + distances).mul_(distances.neg().exp_())


def _select_knots(colors: Tensor) -> Tensor:
    """Return knots [K, 3] that span `colors` [M, 3]: farthest points, moved to the means of their clusters."""
    knots = [colors[0]]
    distances = (colors - colors[0]).norm(dim=1)
    while len(knots) < _COLOR_KNOT_COUNT and distances.max() > _MIN_KNOT_SPACING:
        knots.append(colors[distances.argmax()])
        distances = distances.minimum((colors - knots[-1]).norm(dim=1))
    centers = torch.stack(knots)
    for _ in range(_KMEANS_ITERATION_COUNT):
        cluster_ids = torch.cdist(colors, centers).argmin(1)
        centers = centers.scatter_reduce(0, cluster_ids[:, None].expand(-1, 3), colors, "mean")
    return centers


@dataclass(frozen=True, eq=False)
class ColorBasis:
    """Affine terms, and Nyström features of one kernel on luma and another on RGB."""

    color_knots: Tensor  # [K, 3]
    uses_base_color: bool  # whether the kernels take the base color, rather than the view-dependent one

    @cached_property
    def _luma_knots(self) -> Tensor:
        return torch.linspace(0, _MAX_KERNEL_INPUT, _LUMA_KNOT_COUNT)[:, None]

    @cached_property
    def whitening(self) -> Tensor:
        """The matrix [D, D] after which a ridge penalty on the terms is the kernels' own norm."""
        blocks = [torch.eye(_AFFINE_TERM_COUNT)]
        for knots in (self._luma_knots, self.color_knots):
            gram = _evaluate_kernel(knots.double(), knots.double()) + _KERNEL_JITTER * torch.eye(len(knots))
            blocks.append(torch.linalg.cholesky(gram).inverse().T.float())
        return torch.block_diag(*blocks)

    def select_input(self, base_colors: Tensor, colors: Tensor) -> Tensor:
        """Return the colors [..., 3] on which the kernels are evaluated."""
        return (base_colors if self.uses_base_color else colors).clamp(0, _MAX_KERNEL_INPUT)

    def evaluate_affine_terms(self, base_colors: Tensor, colors: Tensor) -> Tensor:
        """Return the first terms [M, 7] for Gaussians with `base_colors` [M, 3] that are seen in `colors` [M, 3]."""
        colors = colors.clamp_min(0)
        return torch.cat([torch.ones_like(colors[:, :1]), colors - 0.5, colors - base_colors.clamp_min(0)], dim=1)

    def evaluate_kernel_terms(self, inputs: Tensor) -> Tensor:
        """Return the other terms [M, D - 7], for `inputs` [M, 3] from `select_input`."""
        luma_terms = _evaluate_kernel(compute_luma(inputs), self._luma_knots)
        return torch.cat([luma_terms, _evaluate_kernel(inputs, self.color_knots)], dim=1)

    def blend_terms(self, atlas: Atlas, index: int, base_colors: Tensor, editable_mask: Tensor) -> Tensor:
        """Return all terms [p, D] in observation `index`, given `base_colors` [V, 3] and `editable_mask` [V]."""
        colors = atlas.observations[index].view.colors
        affine_terms = self.evaluate_affine_terms(base_colors, colors).mul_(editable_mask[:, None])
        # The kernels are evaluated once for each distinct quantized color, of which a large scene has far fewer.
        levels = (self.select_input(base_colors, colors) / _KERNEL_INPUT_STEP).round().to(torch.uint8)
        keys = torch.nn.functional.pad(levels, (0, 1)).view(torch.int32)[:, 0]
        distinct_keys, row_ids = keys.unique(return_inverse=True)
        inputs = distinct_keys.view(torch.uint8).view(-1, 4)[:, :3] * _KERNEL_INPUT_STEP
        blocks = [self.evaluate_kernel_terms(block) for block in inputs.split(_BLOCK_SIZE)]
        table = torch.cat([*blocks, torch.zeros_like(blocks[0][:1])])  # The last row is for what is not editable.
        kernel_terms = atlas.blend(table, row_ids.where(editable_mask, len(inputs)), index)
        return torch.cat([atlas.blend(affine_terms, torch.arange(len(colors)), index), kernel_terms], dim=1)


@dataclass(frozen=True, eq=False)
class ColorMap:
    """A change of color as a function of color."""

    basis: ColorBasis
    coefficients: Tensor  # [D, 3] of the whitened terms

    @cached_property
    def _term_coefficients(self) -> Tensor:
        return self.basis.whitening @ self.coefficients

    @cached_property
    def _lookup_table(self) -> Tensor:
        """The kernels' sum [1, 3, B, G, R] on a grid, which is far faster to sample than the kernels are."""
        levels = torch.linspace(0, _MAX_KERNEL_INPUT, _LOOKUP_TABLE_SIZE)
        blocks = torch.cartesian_prod(levels, levels, levels).flip(1).split(_BLOCK_SIZE)
        coefficients = self._term_coefficients[_AFFINE_TERM_COUNT:]
        values = torch.cat([self.basis.evaluate_kernel_terms(block) @ coefficients for block in blocks])
        return values.T.reshape(1, 3, *[_LOOKUP_TABLE_SIZE] * 3)

    def map_colors(self, base_colors: Tensor, colors: Tensor) -> Tensor:
        """Return the new colors [M, 3] of Gaussians with `base_colors` [M, 3] that are seen in `colors` [M, 3]."""
        grid = self.basis.select_input(base_colors, colors) * (2 / _MAX_KERNEL_INPUT) - 1
        samples = torch.nn.functional.grid_sample(self._lookup_table, grid[None, None, None], align_corners=True)
        affine_terms = self.basis.evaluate_affine_terms(base_colors, colors)
        change = samples[0, :, 0, 0].T + affine_terms @ self._term_coefficients[:_AFFINE_TERM_COUNT]
        max_colors = colors.amax(1, keepdim=True).clamp_min(_MIN_MAX_COLOR)
        return (colors.clamp_min(0) + change).minimum(max_colors)


class _RobustProblem:
    """Ridge regression of `targets - originals` [R, 3] on `terms` [R, D], by iteratively reweighted least squares."""

    def __init__(self, terms: Tensor, originals: Tensor, targets: Tensor) -> None:
        self._terms = terms
        self._originals = originals
        self._targets = targets
        self._error_scale = _MIN_ERROR_SCALE

    def _compute_residuals(self, changes: Tensor) -> Tensor:
        return compute_residual(self._targets, self._originals + changes)

    def _accumulate(self, weights: Tensor, changes: Tensor) -> None:
        """Store each fold's normal equations. A clipped target stands for the current prediction `changes` [R, 3]."""
        columns = torch.cat([self._terms, changes + self._compute_residuals(changes)], dim=1).double()
        columns *= (weights / weights.sum()).sqrt()[:, None]
        folds = (columns[self._fold_ids == fold_id] for fold_id in range(_FOLD_COUNT))
        self._moments = torch.stack([fold[:, :-3].T @ fold for fold in folds])  # [F, D, D + 3]

    def reweight(self, weights: Tensor, fold_ids: Tensor, penalties: Penalties) -> None:
        """Lower `weights` [R] at outliers: first by Huber's loss, which is convex, and then by Cauchy's."""
        self._fold_ids = fold_ids
        self._accumulate(weights, torch.zeros_like(self._targets))
        for iteration in range(_HUBER_ITERATION_COUNT + _CAUCHY_ITERATION_COUNT):
            changes = self._terms @ self.solve(penalties)
            errors = compute_max_norm(self._compute_residuals(changes))
            self._error_scale = max(_MIN_ERROR_SCALE, _ERROR_SCALE_PER_MEDIAN * float(errors.median()))
            relative_errors = errors / self._error_scale
            is_huber = iteration < _HUBER_ITERATION_COUNT
            divisors = relative_errors.clamp_min(1) if is_huber else 1 + (relative_errors / 2).square()
            self._accumulate(weights / divisors, changes)

    def _solve_moments(self, moments: Tensor, penalties: Penalties) -> Tensor:
        diagonal = moments.new_full((self._terms.shape[1],), penalties.color)
        diagonal[: _AFFINE_TERM_COUNT + _LUMA_KNOT_COUNT] = penalties.luma
        diagonal[:_AFFINE_TERM_COUNT] = _AFFINE_PENALTY_PER_VARIANCE * self._error_scale**2
        diagonal[_AFFINE_TERM_COUNT - 3 : _AFFINE_TERM_COUNT] *= _VIEW_DEPENDENT_PENALTY_FACTOR
        return torch.linalg.solve(moments[..., :-3] + diagonal.diag(), moments[..., -3:]).float()

    def solve(self, penalties: Penalties) -> Tensor:
        """Return the coefficients [D, 3] that fit all rows."""
        return self._solve_moments(self._moments.sum(0), penalties)

    def predict_held_out(self, penalties: Penalties, terms: Tensor, fold_ids: Tensor) -> Tensor:
        """Predict the change [M, 3] at each row of `terms` [M, D] from the folds other than its `fold_ids` [M]."""
        coefficients = self._solve_moments(self._moments.sum(0) - self._moments, penalties)  # [F, D, 3]
        changes = (terms @ coefficients.permute(1, 0, 2).flatten(1)).view(-1, _FOLD_COUNT, 3)
        return changes[torch.arange(len(terms)), fold_ids]

    def validate(self, penalties: Penalties) -> float:
        """Return the mean absolute error on held-out blocks."""
        changes = self.predict_held_out(penalties, self._terms, self._fold_ids)
        return float(self._compute_residuals(changes).abs().mean())


class ColorRegression:
    """Fits color maps to any region of an atlas."""

    def __init__(self, atlas: Atlas, gaussians: Gaussians, editable_mask: Tensor) -> None:
        self._atlas = atlas
        self._originals = atlas.gather(atlas.original)  # [P, 3]
        self._targets = atlas.gather(atlas.target)  # [P, 3]
        self._weights = atlas.gather(atlas.weights)  # [P]
        block_size = max(1, round(atlas.view_area**0.5 / _BLOCKS_PER_SIDE))
        block_rows, block_columns = (torch.arange(size) // block_size for size in atlas.mask.shape)
        self._fold_ids = atlas.gather((2 * block_rows[:, None] + block_columns) % _FOLD_COUNT)  # [P]

        views = [observation.view for observation in atlas.observations]
        areas = torch.cat([view.weight_sums[:, 0] * editable_mask[view.gaussian_ids] for view in views])
        colors = torch.cat([view.colors for view in views])[sample_indices(areas.sqrt(), _KNOT_SAMPLE_COUNT)]
        knots = _select_knots(colors.clamp(0, _MAX_KERNEL_INPUT))
        self._terms: dict[ColorBasis, Tensor] = {}  # [P, D] for each basis, whitened
        for uses_base_color in (False, True) if gaussians.sh_rest.any() else (False,):
            basis = ColorBasis(knots, uses_base_color)
            rows = [
                basis.blend_terms(atlas, index, gaussians.base_colors[ids], editable_mask[ids])
                for index, ids in enumerate(view.gaussian_ids for view in views)
            ]
            self._terms[basis] = torch.cat(rows) @ basis.whitening

    def predict_change(self, color_map: ColorMap | None) -> Tensor:
        """Return the change [H, W, 3] that `color_map` makes to the atlas. None is the identity."""
        if color_map is None:
            return torch.zeros_like(self._atlas.original)
        return self._atlas.scatter(self._terms[color_map.basis] @ color_map.coefficients)

    def _create_problem(
        self, basis: ColorBasis, region: Tensor, penalties: Penalties, term_count: int | None = None
    ) -> _RobustProblem:
        rows = sample_indices(self._atlas.gather(region), _MAX_FIT_PIXEL_COUNT)
        problem = _RobustProblem(self._terms[basis][rows, :term_count], self._originals[rows], self._targets[rows])
        problem.reweight(self._weights[rows], self._fold_ids[rows], penalties)
        return problem

    def fit(self, region: Tensor, penalties: Penalties) -> ColorMap:
        """Fit a map with the given `penalties` to the pixels of `region` [H, W]."""
        basis = next(iter(self._terms))
        term_count = self._terms[basis].shape[1]
        # The RGB kernel has most of the terms, so leaving it out when it is switched off saves most of the time.
        used_count = _AFFINE_TERM_COUNT + _LUMA_KNOT_COUNT if penalties.color >= _DISABLING_PENALTY else term_count
        coefficients = self._create_problem(basis, region, penalties, used_count).solve(penalties)
        return ColorMap(basis, torch.nn.functional.pad(coefficients, (0, 0, 0, term_count - used_count)))

    def fit_validated(self, region: Tensor) -> tuple[ColorMap, Tensor]:
        """Fit the simplest map that predicts held-out blocks of `region` [H, W] well.

        The second result is each pixel's change [H, W, 3] according to a fit that left out its block.
        """
        candidates = []
        for basis in self._terms:
            problem = self._create_problem(basis, region, _FLEXIBLE_PENALTIES)
            candidates += [(problem.validate(choice), basis, problem, choice) for choice in _CANDIDATE_PENALTIES]
        max_error = _SIMPLICITY_MARGIN * min(error for error, *_ in candidates)
        _, basis, problem, penalties = next(candidate for candidate in candidates if candidate[0] <= max_error)
        held_out_change = problem.predict_held_out(penalties, self._terms[basis], self._fold_ids)
        return ColorMap(basis, problem.solve(penalties)), self._atlas.scatter(held_out_change)
