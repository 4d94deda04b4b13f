"""Texture synthesis on Gaussians: patches of the views are quilted onto the surface (Efros and Freeman 2001).

Each patch lies in the surface's tangent plane, and is copied at the size that it has in the scene. Its vertical axis
follows the scene's, so streaks keep running down.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...ops.nearest import find_nearest
from ...rendering import Gaussians
from ...rendering.projection import compute_pixel_size
from ..depth import unproject
from .filters import blur_image, compute_local_mean, fill_from_nearest, sample_indices
from .observation import Observation
from .pigment import CHANNEL_COUNT, Pigment

_MIN_EXEMPLAR_QUALITY = 0.2
_MIN_EXEMPLAR_AREA = 64  # pixels
_MAX_LAG = 32  # pixels
_CORRELATION_LEVEL = 0.3  # The texture's scale is the lag at which its autocorrelation falls to this.
_SPACING_PER_SCALE = 4
_MIN_SPACING = 16  # pixels
_MAX_SPACING_FRACTION = 0.15  # of the exemplar's width
_MAX_PATCH_COUNT = 20_000  # Beyond this, the patches grow.
_SPACING_GROWTH = 1.3
_MAX_SURFACE_POINT_COUNT = 100_000
_NORMAL_NEIGHBOR_COUNT = 48
_NORMAL_RESOLUTION = 5  # points across a patch
_UP_TIE_BREAKER = (0.03, 0.02, 0.01)  # orients the patches on a horizontal surface
_SOURCE_COUNT = 2000
_SOURCE_EXPONENT = 6  # concentrates the sources where a whole patch is valid
_CANDIDATE_COUNT = 24
_MATCH_POINT_COUNT = 64
_CONTRAST_BONUS = 0.6  # Without it, the plainest patch would be the safest match.
_INVALID_COST = 2  # in variances of the texture
_GUIDE_COST = 4  # multiplies the squared difference of the colors under the texture
_OVERLAP_COUNT = 3  # the patches that contribute to a Gaussian
_BLEND_SHARPNESS = 12
_MIP_SIGMAS = (2, 4, 8)  # pixels
_MIN_REFERENCE_VISIBILITY = 0.9
_HISTOGRAM_SAMPLE_COUNT = 20_000
_HISTOGRAM_QUANTILES = torch.linspace(0.02, 0.98, 50)
_PARITY_CLASS_COUNT = 8
_SEARCH_TOLERANCE = 0.3
_BLOCK_SIZE = 1 << 16
_PATCH_BLOCK_SIZE = 512
_MAX_CELL_INDEX = (1 << 20) - 1
_MIN_DIVISOR = 1e-12


@dataclass(frozen=True, eq=False)
class TextureExemplar:
    """The texture that one view shows."""

    observation: Observation
    colors: Tensor  # [h, w, 3] without the texture
    changes: Tensor  # [h, w, 3] that the texture makes
    layer_map: Tensor  # [h, w] with -1 at the pixels that must not be copied


def _measure_scale(image: Tensor, mask: Tensor) -> float:
    """Return the lag in pixels at which `image` [H, W, 3] decorrelates in both directions within `mask` [H, W]."""
    image = (image - image[mask].mean(0)) * mask[..., None]
    variance = image.square().sum() / mask.sum()
    for lag in range(1, min(_MAX_LAG, *mask.shape)):
        vertical = (image[lag:] * image[:-lag]).sum() / (mask[lag:] & mask[:-lag]).sum().clamp_min(1)
        horizontal = (image[:, lag:] * image[:, :-lag]).sum() / (mask[:, lag:] & mask[:, :-lag]).sum().clamp_min(1)
        if max(vertical, horizontal) < _CORRELATION_LEVEL * variance:
            return lag
    return _MAX_LAG


def _sample_grid(points: Tensor, spacing: float) -> tuple[Tensor, Tensor]:
    """Return the index [J] of one of `points` [M, 3] in each occupied cell of a grid, and that cell [J, 3]."""
    coordinates = (points - points.median(0).values) / spacing
    cells = (coordinates.floor() + _MAX_CELL_INDEX // 2).clamp(0, _MAX_CELL_INDEX).long()
    keys = (cells * (_MAX_CELL_INDEX + 1) ** torch.arange(3)).sum(1)
    order = (coordinates - coordinates.floor() - 0.5).norm(dim=1).argsort(stable=True)  # Central points come first.
    indices = order[np.unique(keys[order].numpy(), return_index=True)[1]]
    return indices, cells[indices]


def _find_neighbors(queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    distances, indices = find_nearest(queries.numpy(), points.numpy(), count, _SEARCH_TOLERANCE)
    return torch.from_numpy(distances).float(), torch.from_numpy(indices)


def _compute_tangents(centers: Tensor, surface_points: Tensor, up: Tensor) -> Tensor:
    """Return a horizontal and an upward tangent [J, 2, 3] at `centers` [J, 3], from the nearby `surface_points`."""
    neighbors = surface_points[_find_neighbors(centers, surface_points, _NORMAL_NEIGHBOR_COUNT)[1]]
    neighbors = neighbors - neighbors.mean(1, keepdim=True)
    normals = torch.linalg.eigh(neighbors.mT @ neighbors)[1][..., 0]
    horizontal = torch.linalg.cross(normals, (up + torch.tensor(_UP_TIE_BREAKER)).expand_as(normals))
    horizontal = torch.nn.functional.normalize(horizontal, dim=1)
    return torch.stack([horizontal, torch.linalg.cross(horizontal, normals)], dim=1)


class _Sources:
    """The exemplars side by side, and S points in them from which a patch can be copied."""

    def __init__(self, exemplars: Sequence[TextureExemplar], masks: Sequence[Tensor], pigment: Pigment) -> None:
        self._exemplars = exemplars
        self._masks = masks
        height = max(mask.shape[0] for mask in masks)
        panels = []
        pixel_sizes = []
        for exemplar, mask in zip(exemplars, masks, strict=True):
            observation = exemplar.observation
            texture = pigment.encode(exemplar.colors, exemplar.changes)
            levels = [texture, *(compute_local_mean(texture, mask, sigma) for sigma in _MIP_SIGMAS)]
            panel = fill_from_nearest(torch.cat([exemplar.colors, *levels], dim=2), mask)
            panel = torch.cat([mask[..., None], panel], dim=2)
            panels.append(torch.nn.functional.pad(panel, (0, 0, 0, 0, 0, height - mask.shape[0])))
            pixel_sizes.append(compute_pixel_size(observation.view.camera, observation.depths[mask]))
        atlas = torch.cat(panels, dim=1)
        self._height, self._width = atlas.shape[:2]
        guides, textures = atlas.flatten(0, 1).tensor_split([4], dim=1)
        self.mip_table = textures.unflatten(1, (-1, CHANNEL_COUNT))  # [H × W, levels, 4]
        self.match_table = torch.cat([guides, self.mip_table[:, 0]], dim=1)  # [H × W, 8] validity, color and texture
        valid_texture = self.mip_table[guides[:, 0] > 0, 0]
        self.mean = valid_texture.mean(0)
        self.variance = float(valid_texture.var(0).sum())
        self.pixel_size = float(torch.cat(pixel_sizes).median())  # in scene units

    def select_points(self, spacing: float, surface_points: Tensor, up: Tensor) -> None:
        """Choose the points, for patches that are `spacing` scene units apart."""
        origins = []
        jacobians = []
        left = 0
        for exemplar, mask in zip(self._exemplars, self._masks, strict=True):
            observation = exemplar.observation
            camera = observation.view.camera
            weights = mask * blur_image(mask, spacing / self.pixel_size / 2) ** _SOURCE_EXPONENT
            indices = sample_indices(weights, min(_SOURCE_COUNT, int(mask.sum()) // 4))
            pixels = torch.stack([indices % camera.width, indices // camera.width], dim=1) + 0.5
            points = unproject(camera, pixels, observation.depths.flatten()[indices])
            ends = points[:, None] + self.pixel_size * _compute_tangents(points, surface_points, up)
            end_pixels = torch.from_numpy(camera.project(ends.flatten(0, 1).numpy())[0]).float().view(-1, 2, 2)
            jacobians.append((end_pixels - pixels[:, None]) / self.pixel_size)
            origins.append(pixels + torch.tensor([left, 0]))
            left += camera.width
        self._origins = torch.cat(origins)  # [S, 2] in pixels
        self._jacobians = torch.cat(jacobians)  # [S, 2, 2] from tangent coordinates to pixels

    def __len__(self) -> int:
        return len(self._origins)

    def locate(self, source_ids: Tensor, coordinates: Tensor) -> Tensor:
        """Return the tables' rows [...] at the tangent `coordinates` [..., 2] of the patches `source_ids` [...]."""
        jacobians = self._jacobians[source_ids]
        pixels = self._origins[source_ids] + coordinates[..., :1] * jacobians[..., 0, :]
        pixels = pixels + coordinates[..., 1:] * jacobians[..., 1, :]
        columns = pixels[..., 0].clamp(0, self._width - 1).long()
        rows = pixels[..., 1].clamp(0, self._height - 1).long()
        return rows * self._width + columns


@dataclass(frozen=True, eq=False)
class _Patches:
    """J overlapping discs that cover the surface."""

    centers: Tensor  # [J, 3]
    tangents: Tensor  # [J, 2, 3]
    spacing: float  # in scene units

    def compute_coordinates(self, patch_ids: Tensor, points: Tensor) -> Tensor:
        """Return the tangent coordinates [..., 2] of `points` [..., 3] in the patches `patch_ids` [...]."""
        return (self.tangents[patch_ids] * (points - self.centers[patch_ids])[..., None, :]).sum(-1)


def _match_patches(
    sources: _Sources, coordinates: Tensor, guides: Tensor, values: Tensor, known: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the best of a few random sources [J] for each patch, and its texture [J, K, 4] at the K match points.

    The points have tangent `coordinates` [J, K, 2], colors `guides` [J, K, 3], and `values` [J, K, 4] that
    count as far as they are `known` [J, K].
    """
    candidate_ids = torch.randint(len(sources), (len(coordinates), _CANDIDATE_COUNT), generator=generator)
    samples = sources.match_table[sources.locate(candidate_ids[..., None], coordinates[:, None])]  # [J, C, K, 8]
    validity, source_guides, textures = samples.split([1, 3, CHANNEL_COUNT], dim=3)
    errors = (textures - values[:, None]).square().sum(3) - _CONTRAST_BONUS * (textures - sources.mean).square().sum(3)
    costs = known[:, None] * errors / max(sources.variance, _MIN_DIVISOR)
    costs += _INVALID_COST * (1 - validity[..., 0])
    costs += _GUIDE_COST * (source_guides - guides[:, None]).square().sum(3)
    best = (torch.arange(len(coordinates)), costs.sum(2).argmin(1))
    return candidate_ids[best], textures[best]


def _copy_patches(gaussians: Gaussians, sources: _Sources, patches: _Patches, source_ids: Tensor) -> Tensor:
    """Return the texture [M, 4] of `gaussians`, when each patch shows its entry of `source_ids` [J]."""
    distances, patch_ids = _find_neighbors(gaussians.means, patches.centers, _OVERLAP_COUNT)
    weights = (-_BLEND_SHARPNESS * (distances / patches.spacing).square()).softmax(1)
    # A Gaussian shows the texture's mean over its footprint.
    sigmas = gaussians.log_scales.topk(2, dim=1).values.mean(1).exp() / sources.pixel_size
    levels = torch.bucketize(sigmas, 2 * torch.tensor(_MIP_SIGMAS, dtype=torch.float))
    textures = []
    for rows in torch.arange(len(gaussians)).split(_BLOCK_SIZE):
        ids = patch_ids[rows]
        coordinates = patches.compute_coordinates(ids, gaussians.means[rows, None])
        samples = sources.mip_table[sources.locate(source_ids[ids], coordinates), levels[rows, None]]
        textures.append((weights[rows, :, None] * samples).sum(1))
    return torch.cat(textures)


def _match_histograms(texture: Tensor, seen_texture: Tensor, visibility: Tensor) -> Tensor:
    """Give the hidden part of `texture` [M, 4] the distribution of the visible `seen_texture` [M, 4].

    This restores the density and the contrast that choosing and blending patches has changed. Only the first
    principal component is matched, since the others would gain colors that the texture does not have.
    """
    seen = seen_texture[sample_indices(visibility > _MIN_REFERENCE_VISIBILITY, _HISTOGRAM_SAMPLE_COUNT)]
    hidden = texture[sample_indices(1 - visibility, _HISTOGRAM_SAMPLE_COUNT)]
    if min(len(seen), len(hidden)) < len(_HISTOGRAM_QUANTILES):
        return texture
    axis = torch.linalg.eigh(hidden.T.cov())[1][:, -1]
    hidden_levels, seen_levels = ((values @ axis).quantile(_HISTOGRAM_QUANTILES) for values in (hidden, seen))
    components = texture @ axis
    matched = torch.from_numpy(np.interp(components, hidden_levels, seen_levels)).float()
    return texture + (matched - components)[:, None] * axis


@dataclass(frozen=True, eq=False)
class Quilt:
    """A texture that is laid out on a surface, and can be sampled by any Gaussians of that surface."""

    pigment: Pigment
    sources: _Sources
    patches: _Patches
    source_ids: Tensor  # [J] the source of each patch

    def sample_changes(self, gaussians: Gaussians, seen_changes: Tensor, visibility: Tensor) -> Tensor:
        """Return changes of color [M, 3], distributed like `seen_changes` [M, 3] where `visibility` [M] is high."""
        colors = gaussians.base_colors.clamp(0, 1)
        texture = _copy_patches(gaussians, self.sources, self.patches, self.source_ids)
        seen_texture = self.pigment.encode(colors, seen_changes)
        return self.pigment.decode(colors, _match_histograms(texture, seen_texture, visibility))


def create_quilt(
    gaussians: Gaussians,
    seen_changes: Tensor,
    visibility: Tensor,
    exemplars: Sequence[TextureExemplar],
    layer_id: int,
    up: Tensor,
) -> Quilt | None:
    """Lay out the texture of the layer `layer_id` on `gaussians`, or return None if `exemplars` show too little of it.

    It agrees with `seen_changes` [M, 3] as far as the `visibility` [M] asks, and so continues it.
    """
    masks = [(item.layer_map == layer_id) & (item.observation.quality > _MIN_EXEMPLAR_QUALITY) for item in exemplars]
    exemplars = [item for item, mask in zip(exemplars, masks, strict=True) if mask.sum() >= _MIN_EXEMPLAR_AREA]
    masks = [mask for mask in masks if mask.sum() >= _MIN_EXEMPLAR_AREA]
    point_ids = sample_indices(gaussians.opacity_logits.sigmoid(), _MAX_SURFACE_POINT_COUNT)
    if not exemplars or not len(point_ids):
        return None
    pigment = Pigment.from_changes(exemplars[0].colors[masks[0]], exemplars[0].changes[masks[0]])
    colors = gaussians.base_colors.clamp(0, 1)
    seen_texture = pigment.encode(colors, seen_changes)
    sources = _Sources(exemplars, masks, pigment)
    scale = _measure_scale(exemplars[0].changes, masks[0])
    max_spacing = _MAX_SPACING_FRACTION * float(masks[0].sum()) ** 0.5
    spacing = sources.pixel_size * max(_MIN_SPACING, min(_SPACING_PER_SCALE * scale, max_spacing))
    points = gaussians.means[point_ids]
    while len((grid := _sample_grid(points, spacing))[0]) > _MAX_PATCH_COUNT:
        spacing *= _SPACING_GROWTH
    center_indices, cells = grid
    centers = points[center_indices]

    # Evenly spaced points make a patch's neighborhood the same size wherever the Gaussians are dense.
    point_ids = point_ids[_sample_grid(points, spacing / _NORMAL_RESOLUTION)[0]]
    points = gaussians.means[point_ids]
    patches = _Patches(centers, _compute_tangents(centers, points, up), spacing)
    sources.select_points(spacing, points, up)
    match_indices = _find_neighbors(centers, points, _MATCH_POINT_COUNT)[1]  # [J, K]
    guides = colors[point_ids]
    values = seen_texture[point_ids]
    known = visibility[point_ids]

    generator = torch.Generator().manual_seed(layer_id)
    source_ids = torch.zeros(len(centers), dtype=torch.long)
    parity_classes = (cells % 2 * 2 ** torch.arange(3)).sum(1)  # The patches of one class hardly overlap.
    for parity_class in range(_PARITY_CLASS_COUNT):
        for ids in (parity_classes == parity_class).nonzero()[:, 0].split(_PATCH_BLOCK_SIZE):
            indices = match_indices[ids]
            coordinates = patches.compute_coordinates(ids[:, None], points[indices])
            source_ids[ids], textures = _match_patches(
                sources, coordinates, guides[indices], values[indices], known[indices], generator
            )
            is_new = (known[indices] < 0.5) & (coordinates.norm(dim=2) < spacing)
            values[indices[is_new]] = textures[is_new]
            known[indices[is_new]] = 1
    return Quilt(pigment, sources, patches, source_ids)
