"""The test of a key against a suspect, whose false-match probability has a proven bound.

The suspect gives one weight w to each of the reference's signs, without reading a key. The score of a key with signs s
is z = Σ w s / ‖w‖. The signs of a key that had no part in the suspect are independent coin flips, so by Hoeffding's
inequality its score reaches z with a probability of at most exp(-z² / 2), whatever the weights are. The noise model
below therefore affects only how sensitive the test is.
"""

import math

import numpy as np

from .cloud import Cloud
from .embedding import Reference, derive_sign_bits
from .matching import Alignment, apply_matrix

# The noise is a mixture of normal distributions with these standard deviations, in units of the amplitude.
_NOISE_LEVELS = np.geomspace(0.2, 20_000, 11, dtype=np.float32)
_SHAPE_ERROR_QUANTILES = (0.01, 0.03, 0.1, 0.25, 0.5, 0.75)  # the limits of the groups that have a mixture each
_EM_SAMPLE_SIZE = 4000
_EM_ITERATION_COUNT = 20
_MIN_RELATIVE_AMPLITUDE = 1e-3
_MAX_RESIDUAL = 1e5  # in amplitudes
_MIN_AMPLITUDE = 1e-30
_MIN_LIKELIHOOD = 1e-20
_BLOCK_SIZE = 8192


def _evaluate_components(residuals: np.ndarray, amplitudes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each mixture component's relative likelihood [C, M], and the expected signs [C, 3, M] under it.

    `residuals` and `amplitudes` [3, M] are in units of each Gaussian's largest amplitude. At each level, one component
    is isotropic, as quantization and training are, and one has the Gaussian's own shape.
    """
    levels = _NOISE_LEVELS[:, None, None]
    variances = np.square(np.concatenate([levels * np.ones_like(amplitudes), levels * amplitudes]))  # [C, 3, M]
    log_odds = np.abs(residuals) * amplitudes / variances
    odds_ratios = np.exp(-2 * log_odds)
    log_densities = np.log((1 + odds_ratios) / np.sqrt(variances))
    log_densities -= np.square(np.abs(residuals) - amplitudes) / (2 * variances)
    log_likelihoods = log_densities.sum(axis=1)
    expected_signs = np.sign(residuals) * (1 - odds_ratios) / (1 + odds_ratios)
    return np.exp(log_likelihoods - log_likelihoods.max(axis=0)) + _MIN_LIKELIHOOD, expected_signs


def _estimate_signs(residuals: np.ndarray, amplitudes: np.ndarray) -> np.ndarray:
    """Return the posterior means [3, M] of the signs, under a mixture that is fitted by expectation-maximization."""
    sample = slice(None, None, -(-residuals.shape[1] // _EM_SAMPLE_SIZE))
    likelihoods, _ = _evaluate_components(residuals[:, sample], amplitudes[:, sample])
    priors = np.ones((len(likelihoods), 1), np.float32)
    for _ in range(_EM_ITERATION_COUNT):
        posteriors = priors * likelihoods
        priors = (posteriors / posteriors.sum(axis=0)).mean(axis=1, keepdims=True).clip(1 / _EM_SAMPLE_SIZE**2)
    signs = np.empty_like(residuals)
    for start in range(0, residuals.shape[1], _BLOCK_SIZE):
        columns = slice(start, start + _BLOCK_SIZE)
        likelihoods, expected_signs = _evaluate_components(residuals[:, columns], amplitudes[:, columns])
        posteriors = priors * likelihoods
        signs[:, columns] = np.einsum("cm,cam->am", posteriors / posteriors.sum(axis=0), expected_signs)
    return signs


def compute_weights(reference: Reference, suspect: Cloud, alignment: Alignment) -> np.ndarray:
    """Return the weights [N, 3] of the reference's signs. Their norm is 1, or 0 if no paired Gaussian has moved."""
    weights = np.zeros(reference.amplitudes.shape, np.float32)
    if not len(alignment.shape_errors):
        return weights
    inverse_matrix = np.linalg.inv(alignment.matrix)
    # A Gaussian whose shape has changed little has usually moved little too.
    groups = np.searchsorted(np.quantile(alignment.shape_errors, _SHAPE_ERROR_QUANTILES), alignment.shape_errors)
    for group in np.unique(groups):
        indices = alignment.reference_indices[groups == group]
        positions = apply_matrix(inverse_matrix, suspect.positions[alignment.suspect_indices[groups == group]])
        offsets = positions - reference.cloud.positions[indices]
        units = reference.amplitudes[indices].max(axis=1).clip(_MIN_AMPLITUDE)
        residuals = np.einsum("mij,mi->jm", reference.cloud.compute_axes(indices), offsets) / units
        residuals = np.ascontiguousarray(residuals.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL), np.float32)
        amplitudes = np.ascontiguousarray(reference.amplitudes[indices].T / units).clip(_MIN_RELATIVE_AMPLITUDE)
        weights[indices] = _estimate_signs(residuals, amplitudes).T
    weights = np.nan_to_num(weights, copy=False)
    norm = math.sqrt(np.square(weights, dtype=float).sum())
    return (weights / np.float64(norm)).astype(np.float32) if norm else weights


def compute_z_scores(weights: np.ndarray, reference: Reference, keys: list[bytes]) -> np.ndarray:
    """Return the score [K] of each of `keys`, for the `weights` [N, 3] from `compute_weights`."""
    flat_weights = weights.ravel()
    weight_sum = flat_weights.sum(dtype=float)
    # The signs are 2 × bits - 1.
    return np.array([2 * float(flat_weights @ derive_sign_bits(key, reference).ravel()) - weight_sum for key in keys])


def compute_log10_probability(z_score: float, test_count: int) -> float:
    """Return the base-10 logarithm of a bound on the probability that any of `test_count` wrong keys has `z_score`."""
    return min(math.log10(test_count) - max(z_score, 0) ** 2 / (2 * math.log(10)), 0)


def compute_min_z_score(probability: float, test_count: int) -> float:
    """Return the score at which the bound of `compute_log10_probability` equals `probability`."""
    return math.sqrt(2 * math.log(test_count / probability))
