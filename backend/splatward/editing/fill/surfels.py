"""The visible surface around a hole as evenly spaced surfels, whatever the size and density of its Gaussians."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.spatial import KDTree

from ...rendering import BlendWeights, Gaussians, compute_blend_weights
from ..depth import find_surface_gaussians, unproject
from .chart import Chart

SURFEL_SIZE = 1.5  # chart pixels
_VIEW_ANGLES = ((0, 0), (45, 0), (-45, 0), (0, 45), (0, -45))  # degrees right and up from the chart's camera
_MIN_ALPHA = 0.6
_MIN_SHARE = 0.7  # of a pixel's alpha, for the pixel to belong to the remaining or to the deleted surface
_MIN_WEIGHT = 1e-6
_NORMAL_NEIGHBOR_COUNT = 32
_MIN_NEIGHBOR_COUNT = 8
_ISOLATION_RADIUS = 3.5  # chart pixels
_PALETTE_SIZE = 128
_THICKNESS_VARIANCE = 0.05  # squared pixels, added so that a flat Gaussian's covariance has an inverse


@dataclass(frozen=True, eq=False)
class Surfels:
    """Samples of a surface, in chart coordinates."""

    points: np.ndarray  # [S, 3]
    colors: np.ndarray  # [S, 3] blended base colors
    alphas: np.ndarray  # [S]
    view_directions: np.ndarray  # [S, 3] the mean direction to the cameras that saw each

    def __len__(self) -> int:
        return len(self.points)

    def take(self, selection: np.ndarray) -> "Surfels":
        """Return the surfels in `selection`, which is an index array or a mask."""
        arrays = (self.points, self.colors, self.alphas, self.view_directions)
        return Surfels(*(array[selection] for array in arrays))

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.points)

    @cached_property
    def smoothed(self) -> tuple[np.ndarray, np.ndarray]:
        """The points [S, 3] projected onto their local planes, and the outward normals [S, 3] of those."""
        return fit_local_planes(self.points, self.tree, self.view_directions)


def fit_local_planes(points: np.ndarray, tree: KDTree, outward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Project `points` [N, 3] onto the planes of their neighbors in `tree`; return them and the `outward` normals."""
    neighbors = tree.data[tree.query(points, min(_NORMAL_NEIGHBOR_COUNT, tree.n))[1]]  # [N, K, 3]
    centroids = neighbors.mean(1)
    offsets = neighbors - centroids[:, None]
    normals = np.linalg.eigh(offsets.transpose(0, 2, 1) @ offsets)[1][:, :, 0]
    normals = np.where((normals * outward).sum(1, keepdims=True) < 0, -normals, normals)
    return points - normals * ((points - centroids) * normals).sum(1, keepdims=True), normals


def compute_palette_distances(colors: np.ndarray, palette: np.ndarray, share: float) -> np.ndarray:
    """Return the distance [N] from each of `colors` [N, 3] within which a `share` of `palette` [M, 3] lies."""
    palette = palette[:: max(1, len(palette) // _PALETTE_SIZE)]
    return KDTree(palette).query(colors, [max(1, round(share * len(palette)))])[0][:, 0]


def blend_base_colors(
    gaussians: Gaussians, view: BlendWeights, mask: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean base colors [H, W, 3] and the summed weights [H, W] of the Gaussians in `mask` [N], or of all."""
    values = torch.nn.functional.pad(gaussians.base_colors[view.gaussian_ids].clamp_min(0), (0, 1), value=1)
    if mask is not None:
        values *= torch.from_numpy(mask)[view.gaussian_ids, None]
    sums = view.blend(values).numpy()  # [H, W, 4]
    return sums[..., :3] / sums[..., 3:].clip(_MIN_WEIGHT), sums[..., 3]


def _locate_surface(gaussians: Gaussians, view: BlendWeights, pixel_mask: np.ndarray) -> np.ndarray:
    """Return the world points [P, 3] where the rays of `pixel_mask` [H, W] are densest in their median Gaussians."""
    rows, columns = np.nonzero(pixel_mask)
    local_ids = find_surface_gaussians(view)[rows, columns]
    pixels = torch.from_numpy(np.stack([columns, rows], axis=1) + 0.5)
    points = unproject(view.camera, pixels, view.depths[local_ids].double()).numpy()
    visible = gaussians.take(view.gaussian_ids)
    pixel_size = 1 / view.camera.fx
    axes = visible.compute_scaled_axes().permute(2, 0, 1).double().numpy() / pixel_size
    covariances = axes @ axes.transpose(0, 2, 1) + _THICKNESS_VARIANCE * np.eye(3)
    direction = view.camera.rotation[:, 2]
    gradients = (np.linalg.inv(covariances) @ direction)[local_ids.numpy()]  # [P, 3]
    offsets = visible.means[local_ids].numpy() - points
    return points + direction * ((gradients * offsets).sum(1) / (gradients @ direction))[:, None]


def _merge_samples(samples: np.ndarray) -> Surfels:
    """Average the `samples` [P, 10] in each voxel. Their columns are the fields of `Surfels`."""
    voxels = np.floor(samples[:, :3] / SURFEL_SIZE).astype(np.int64)
    voxels -= voxels.min(0, initial=0)
    keys = np.ravel_multi_index(tuple(voxels.T), tuple(voxels.max(0, initial=0) + 1))
    _, voxel_ids, counts = np.unique(keys, return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(voxel_ids, column) for column in samples.T], axis=1) / counts[:, None]
    surfels = Surfels(means[:, :3], means[:, 3:6], means[:, 6], means[:, 7:])
    # An isolated surfel is a floater or a single hair, which would pull the continued surface towards it.
    distances = surfels.tree.query(surfels.points, [_MIN_NEIGHBOR_COUNT], distance_upper_bound=_ISOLATION_RADIUS)[0]
    return surfels.take(np.isfinite(distances[:, 0]))


def sample_surfels(gaussians: Gaussians, is_deleted: np.ndarray, chart: Chart) -> tuple[Surfels, Surfels]:
    """Return the remaining and the deleted surface, as they were seen from the outer side before the deletion."""
    remaining_samples = [np.empty((0, 10))]
    deleted_samples = [np.empty((0, 10))]
    for angles in _VIEW_ANGLES:
        camera = chart.create_camera().with_orbit(chart.center, *angles)
        view = compute_blend_weights(gaussians, camera, transmittance_cutoff=0.01)
        alpha = view.alpha[..., 0].numpy()
        is_opaque = alpha > _MIN_ALPHA
        if not is_opaque.any():
            continue
        points = chart.to_chart(_locate_surface(gaussians, view, is_opaque))
        directions = np.broadcast_to(-camera.rotation[:, 2] @ chart.axes, points.shape)
        is_inside = np.linalg.norm(points - chart.origin, axis=1) < chart.resolution / 2
        for mask, samples in ((~is_deleted, remaining_samples), (is_deleted, deleted_samples)):
            colors, weights = blend_base_colors(gaussians, view, mask)
            is_selected = is_inside & (weights > _MIN_SHARE * alpha)[is_opaque]
            samples.append(np.column_stack([points, colors[is_opaque], alpha[is_opaque], directions])[is_selected])
    return _merge_samples(np.concatenate(remaining_samples)), _merge_samples(np.concatenate(deleted_samples))
