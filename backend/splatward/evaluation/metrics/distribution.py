"""Metrics that compare two distributions, each given as feature vectors [N, D]."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

_MAX_CLUSTER_COUNT = 20
_MIN_SAMPLES_PER_CLUSTER = 4  # on average
_CLUSTERING_RUN_COUNT = 10
_PRD_POINT_COUNT = 1001
_EPSILON = 1e-10


class PrdScores(NamedTuple):
    """The maxima of two F-scores along a precision-recall curve."""

    f8: float  # mostly recall: it falls when modes of the reference are missing
    f1_8: float  # mostly precision: it falls when there are modes that the reference lacks


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the Fréchet distance between Gaussians fitted to `first` and `second`, which is FID on Inception features.

    With covariances AᵀA and BᵀB, the trace of the square root of their product is the nuclear norm of ABᵀ. This is
    exact with fewer samples than features, and needs no square root of a D × D matrix.
    """
    first = first.double()
    second = second.double()
    first_factor = _compute_covariance_factor(first)
    second_factor = _compute_covariance_factor(second)
    cross_trace = torch.linalg.matrix_norm(first_factor @ second_factor.T, "nuc")
    covariance_term = first_factor.square().sum() + second_factor.square().sum() - 2 * cross_trace
    mean_term = (first.mean(0) - second.mean(0)).square().sum()
    return max(float(mean_term + covariance_term), 0)


def compute_prd_scores(reference: Tensor, generated: Tensor) -> PrdScores:
    """Return F8 and F1/8 (Sajjadi et al., 2018, arXiv:1806.00035), with fewer clusters if there are few samples."""
    features = torch.cat([reference, generated]).double().numpy()
    max_cluster_count = min(_MAX_CLUSTER_COUNT, len(np.unique(features, axis=0)))
    cluster_count = int(np.clip(len(features) // _MIN_SAMPLES_PER_CLUSTER, 1, max_cluster_count))
    lambdas = np.tan(np.linspace(_EPSILON, np.pi / 2 - _EPSILON, _PRD_POINT_COUNT))  # precision / recall

    precision = np.zeros(_PRD_POINT_COUNT)
    for seed in range(_CLUSTERING_RUN_COUNT):
        with warnings.catch_warnings(action="ignore"):  # An empty cluster does not affect the result.
            _, labels = kmeans2(features, cluster_count, minit="++", seed=seed)
        reference_histogram = np.bincount(labels[: len(reference)], minlength=cluster_count) / len(reference)
        generated_histogram = np.bincount(labels[len(reference) :], minlength=cluster_count) / len(generated)
        run_precision = np.minimum(lambdas[:, None] * reference_histogram, generated_histogram).sum(1)
        precision += run_precision / _CLUSTERING_RUN_COUNT
    recall = precision / lambdas
    return PrdScores(_compute_max_f_score(precision, recall, 8), _compute_max_f_score(precision, recall, 1 / 8))


def compute_pca_projection(features: Tensor) -> Tensor:
    """Project `features` onto their first two principal components, and return the coordinates [N, 2]."""
    left_vectors, singular_values, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    return left_vectors[:, :2] * singular_values[:2]


def _compute_covariance_factor(features: Tensor) -> Tensor:
    """Return the matrix A [N, D] for which AᵀA is the sample covariance of `features`."""
    return (features - features.mean(0)) / (len(features) - 1) ** 0.5


def _compute_max_f_score(precision: np.ndarray, recall: np.ndarray, beta: float) -> float:
    f_scores = (1 + beta**2) * precision * recall / (beta**2 * precision + recall + _EPSILON)
    return float(f_scores.max())
