"""Aligns a changed asset with its original, matches their Gaussians, and detects unrelated scenes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from splatward_core import (
    SH_DC_COLUMNS,
    Splats,
    count_sh_rest_coefficients,
    estimate_global_transform,
    transform_splats,
)

from ..ops.image import compute_luma
from ..ops.nearest import find_nearest
from ..rendering import Gaussians
from .reference_views import ReferenceViews

logger = logging.getLogger(__name__)

_IDENTITY_TOLERANCE = 1e-6
_MAX_RELATIVE_DISPLACEMENT = 0.05  # of rows that are in the same order, relative to the asset's median radius
_MIN_EDGE_SIMILARITY = 0.8  # the cosine similarity of the luma gradients of two renders of one scene
_SAMPLE_COUNT = 3000  # the approximate number of means that are tested for coincidence
_NEIGHBOR_COUNT = 8
_MAX_COINCIDENT_DISTANCE_RATIO = 0.15  # of the distances to the nearest and to the farthest of the neighbors
_MIN_COINCIDENT_FRACTION = 0.2


def align_to_original(original_positions: np.ndarray, changed: Splats) -> Splats:
    """Undo a translation, rotation or scaling of the whole of `changed`. If there is none, return `changed` itself."""
    matrix = estimate_global_transform(original_positions, changed.positions)
    if matrix is None or np.allclose(matrix, np.eye(4), atol=_IDENTITY_TOLERANCE):
        return changed
    return transform_splats(changed, np.linalg.inv(matrix))


def convert_with_shared_tensors(changed: Splats, original: Gaussians) -> Gaussians:
    """Return `Gaussians.from_splats(changed)`, in which each tensor that equals the original's is the original's.

    A protection usually changes only the base colors, which are a twentieth of an asset with SH of degree 3.
    """
    sh_shape = (changed.valid_mask.sum(), count_sh_rest_coefficients(changed.sh_degree), 3)
    if sh_shape != original.sh_rest.shape or not changed.has_columns(SH_DC_COLUMNS):
        return Gaussians.from_splats(changed, original.device)
    original_parameters = original.parameters()
    parameters = dict(original_parameters)
    start = 0
    for _, block in changed.iterate_blocks():
        block_gaussians = Gaussians.from_splats(block, original.device)
        row_slice = slice(start, start + len(block_gaussians))
        for name, values in block_gaussians.parameters().items():
            if not values.equal(parameters[name][row_slice]):
                if parameters[name] is original_parameters[name]:
                    parameters[name] = parameters[name].clone()
                parameters[name][row_slice] = values
        start = row_slice.stop
    return replace(original, antialiased=changed.antialiased, **parameters)


def take_corresponding(original: Gaussians, changed: Gaussians) -> Gaussians:
    """Return the Gaussian of `changed` that corresponds to each of `original`. It copies only if it must reorder."""
    if _has_same_order(original, changed):
        return changed.map(lambda tensor: tensor[: len(original)])
    _, indices = find_nearest(original.means.cpu().numpy(), changed.means.cpu().numpy(), 1)
    return changed.take(torch.from_numpy(indices[:, 0]).to(changed.device))


def is_same_scene(reference_views: ReferenceViews, changed: Gaussians) -> bool:
    """Return whether `changed` is a version of the original in `reference_views`.

    A retrained asset has new Gaussians but the same edges in its renders. An edited one keeps many of its means.
    """
    original = reference_views.original
    if _has_same_order(original, changed):
        return True
    original_gradients = _compute_luma_gradients(reference_views.images)
    changed_gradients = _compute_luma_gradients(reference_views.render_images(changed))
    edge_similarity = torch.cosine_similarity(original_gradients, changed_gradients, dim=0)
    if edge_similarity > _MIN_EDGE_SIMILARITY:
        return True
    coincident_fraction = _compute_coincident_fraction(original, changed)
    logger.debug("Edge similarity: %.3f; fraction of coincident means: %.3f", edge_similarity, coincident_fraction)
    return coincident_fraction > _MIN_COINCIDENT_FRACTION


def _has_same_order(original: Gaussians, changed: Gaussians) -> bool:
    """Return whether the first rows of `changed` are the Gaussians of `original`, in the same order."""
    if len(changed) < len(original):
        return False
    if changed.means is original.means:
        return True
    displacement = (changed.means[: len(original)] - original.means).norm(dim=1).median()
    center = original.means.median(0).values
    radius = (original.means - center).norm(dim=1).median()
    return bool(displacement <= _MAX_RELATIVE_DISPLACEMENT * radius)


def _compute_luma_gradients(images: Sequence[Tensor]) -> Tensor:
    """Return the vertical and horizontal luma differences of all `images` as one vector."""
    gradients = []
    for image in images:
        luma = compute_luma(image)[..., 0]  # [H, W]
        gradients += [luma.diff(dim=axis).flatten() for axis in (0, 1)]
    return torch.cat(gradients)


def _compute_coincident_fraction(original: Gaussians, changed: Gaussians) -> float:
    """Return the fraction of the means of `changed` that are much nearer to one original mean than to the others."""
    stride = max(len(changed) // _SAMPLE_COUNT, 1)
    sampled_means = changed.means.cpu().numpy()[::stride]
    distances, _ = find_nearest(sampled_means, original.means.cpu().numpy(), _NEIGHBOR_COUNT)
    return float(np.mean(distances[:, 0] <= _MAX_COINCIDENT_DISTANCE_RATIO * distances[:, -1]))
