"""The fill of each hole of a deletion, in turn."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from splatward_core import Camera

from ...engine.progress import ProgressReporter
from ...rendering import Gaussians
from .chart import Chart, compute_overhead_mask, create_chart, orient_chart
from .cloning import Clones, clone_patches, create_backing, fit_colors
from .hole import compute_distances, find_hole
from .quilting import synthesize_quilt
from .residue import cover_residue, find_exposed, find_residue
from .rims import Rim, find_rims
from .surfels import sample_surfels

logger = logging.getLogger(__name__)

MAX_RIM_COUNT = 64
_MIN_OPACITY_LOGIT = -3.0  # A fainter Gaussian does not mark a surface.
_SAME_HOLE_DISTANCE = 1.5  # neighborhood radii between a rim and a filled hole that it borders
_SAME_HOLE_SHARE = 0.6  # of the rim's points


@dataclass(eq=False)
class FillResult:
    """The new Gaussians, whose parents are indices into the scene, and what became of each rim."""

    clones: Clones
    filled_count: int = 0  # holes
    closed_count: int = 0  # rims within which no missing surface was found
    skipped_count: int = 0  # rims beyond `MAX_RIM_COUNT`
    residue_count: int = 0  # remaining Gaussians of the deleted part or its inside, which the fill covers


class _HoleFill(NamedTuple):
    clones: Clones
    points: np.ndarray  # [P, 3] on the new surface, in the scene's coordinates
    residue_count: int


def _take(gaussians: Gaussians, ids: np.ndarray) -> Gaussians:
    return gaussians.take(torch.from_numpy(ids))


def _fill_chart(gaussians: Gaussians, is_deleted: np.ndarray, rim: Rim, chart: Chart) -> _HoleFill | None:
    """Close the hole within `rim` from the `gaussians` of its chart, or return None if there is no hole."""
    surfels, deleted_surfels = sample_surfels(gaussians, is_deleted, chart)
    is_residue = np.zeros_like(is_deleted)
    if rim.gap == 0:
        is_residue = find_residue(gaussians, is_deleted, chart, surfels, deleted_surfels)
    is_replaced = is_deleted | is_residue
    if is_residue.any():
        surfels, deleted_surfels = sample_surfels(gaussians, is_replaced, chart)
    if not len(surfels):
        return None
    source_ids = np.flatnonzero(~is_replaced)
    source = _take(gaussians, source_ids)
    deleted_centers = chart.to_chart(gaussians.means.numpy()[is_replaced])
    hole = find_hole(chart, rim, surfels, deleted_surfels, source, deleted_centers)
    if hole is None:
        return None

    quilt = synthesize_quilt(hole, surfels)
    clones = clone_patches(source, chart, hole, surfels, quilt)
    clones = clones.concatenate(create_backing(source, clones, chart, hole, quilt))
    is_residue[source_ids] = find_exposed(source, chart, hole, surfels, quilt)
    residue_ids = np.flatnonzero(is_residue)
    covers = cover_residue(_take(gaussians, residue_ids), chart, hole, quilt).with_parents_in(residue_ids)
    clones = clones.with_parents_in(source_ids).concatenate(covers)
    layer = hole.take_layer(_take(gaussians, np.flatnonzero(~is_deleted)), chart)
    clones = fit_colors(clones, layer, chart, hole, quilt)
    return _HoleFill(clones, chart.to_world(hole.points), len(np.unique(covers.parent_ids)))


def _fill_rim(gaussians: Gaussians, is_deleted: np.ndarray, rim: Rim, cameras: Sequence[Camera]) -> _HoleFill | None:
    """Crop the scene to the surroundings of `rim`, so that the cost follows the hole, and fill that."""
    chart = create_chart(rim)
    means = gaussians.means.numpy()
    ids = np.flatnonzero(np.abs(means[:, 0] - np.float32(chart.center[0])) < chart.radius)
    ids = ids[np.linalg.norm(means[ids] - chart.center, axis=1) < chart.radius]
    is_deleted = is_deleted[ids]
    if not is_deleted.any():
        return None
    chart = orient_chart(chart, rim, _take(gaussians, ids), is_deleted, cameras)
    is_used = is_deleted | ~compute_overhead_mask(chart, rim, means[ids])
    ids = ids[is_used]
    fill = _fill_chart(_take(gaussians, ids), is_deleted[is_used], rim, chart)
    logger.debug("Rim of %d Gaussians at %s: filled=%s", len(rim.points), chart.center, fill is not None)
    if fill is None or not len(fill.clones.gaussians):
        return None
    return fill._replace(clones=fill.clones.with_parents_in(ids))


def _borders_fill(rim: Rim, fill: _HoleFill) -> bool:
    """Return whether `rim` is a fragment of the boundary of a hole that is already filled."""
    distances = compute_distances(rim.points, fill.points, _SAME_HOLE_DISTANCE * rim.neighborhood_radius)
    return bool(np.isfinite(distances).mean() > _SAME_HOLE_SHARE)


@torch.no_grad()
def fill_holes(
    gaussians: Gaussians, is_deleted: np.ndarray, cameras: Sequence[Camera], progress: ProgressReporter
) -> FillResult:
    """Close the holes that deleting `is_deleted` [N] leaves. The `cameras` tell the outer side of a surface."""
    gaussians = gaussians.to("cpu")
    means = gaussians.means.numpy()
    is_solid = gaussians.opacity_logits.numpy() > _MIN_OPACITY_LOGIT
    no_ids = np.empty(0, int)
    result = FillResult(Clones(_take(gaussians, no_ids), no_ids))
    fills: list[_HoleFill] = []
    for across_gap in (False, True):
        rims = find_rims(means[is_solid & ~is_deleted], means[is_solid & is_deleted], across_gap=across_gap)
        max_count = 1 if across_gap else MAX_RIM_COUNT
        progress.start_stage("Filling the holes", len(rims[:max_count]))
        for rim in rims[:max_count]:
            if not any(_borders_fill(rim, fill) for fill in fills):
                fill = _fill_rim(gaussians, is_deleted, rim, cameras)
                if fill is not None:
                    fills.append(fill)
                elif not across_gap:
                    result.closed_count += 1
            progress.advance()
        if not across_gap:
            result.skipped_count = len(rims[max_count:])
        if fills:
            break
    for fill in fills:
        result.clones = result.clones.concatenate(fill.clones)
        result.residue_count += fill.residue_count
    result.filled_count = len(fills)
    return result
