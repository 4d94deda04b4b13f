"""The decomposition of edited views into layers: regions that each follow one color map, and may carry a texture."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .atlas import Atlas
from .color_map import AFFINE_PENALTIES, TONE_PENALTIES, ColorMap, ColorRegression
from .filters import (
    compute_local_mean,
    compute_max_norm,
    count_components,
    dilate_mask,
    erode_mask,
    fill_holes,
    list_components,
)
from .regions import is_part, keeps_shading, measure_outline

logger = logging.getLogger(__name__)

_MAX_PART_COUNT = 4
_MAX_SEED_COUNT = 4  # the regions that are tried for each new part
_MAX_COMPONENT_COUNT = 24
_MIN_PART_AREA = 0.01  # of the asset in one view
_MIN_FRAGMENT_AREA = 12  # pixels
_MIN_PART_CHANGE = 0.015  # above the noise
_REFINEMENT_COUNT = 3
_COST_SIGMA = 1.0  # pixels
_EXPLAINED_RATIO = 0.4  # a model explains a pixel if it leaves less than this fraction of the error
_MIN_EXPLAINED_AREA = 0.01  # of the asset
_MIN_EXPLAINED_FRACTION = 0.6  # of the pixels that a rule on color changes
_MAX_CONTRADICTION_RATIO = 0.12  # of such a rule's change that is absent, to that which is present
_MIN_WHOLE_COVERAGE = 0.95  # of the asset: an edit that changes this much is a restyle, whatever it shows
_MAX_PART_ERROR_RATIO = 0.6
_MIN_LAYER_AREA = 0.003  # of the asset in one view

_TEXTURE_NOISE_FACTOR = 2.5
_TEXTURE_REACH = 0.07  # of the asset's width: marks that are closer than twice this belong to one texture
_MIN_TEXTURE_DENSITY = 0.06  # of the pixels that a texture spans
_MIN_TEXTURE_COVERAGE = 0.75  # of a layer, for a texture on all of it
_MIN_TEXTURE_AREA = 0.2  # of the asset in one view, for a texture on a part of a layer
_MIN_TEXTURE_NATURAL_FRACTION = 0.8
_MIN_TEXTURE_EDGE_DENSITY = 0.5  # the marks' edges that a line of the length `_TEXTURE_REACH` crosses
_MIN_MARK_COUNT = 30


@dataclass(frozen=True, eq=False)
class Layer:
    """One region's look."""

    color_map: ColorMap | None  # None keeps the colors
    has_texture: bool = False

    @property
    def is_unchanged(self) -> bool:
        return self.color_map is None and not self.has_texture


def _is_scattered(marks: Tensor, valid_mask: Tensor, span: Tensor, reach: float) -> bool:
    """Return whether `marks` [H, W] are many and small, unlike a patch of paint or a few letters."""
    edge_count = (marks & ~erode_mask(marks | ~valid_mask, 1)).sum()
    edge_density = float(edge_count * reach / (span & valid_mask).sum())
    return edge_density >= _MIN_TEXTURE_EDGE_DENSITY and count_components(marks) >= _MIN_MARK_COUNT


class LayerDecomposition:
    """Explains an atlas by `layers`. `layer_ids` [H, W] assigns its pixels, and what no layer explains is paint."""

    def __init__(self, atlas: Atlas, regression: ColorRegression) -> None:
        self._atlas = atlas
        self._regression = regression
        self._change_magnitudes = atlas.measure_difference(atlas.compute_residual())
        self.layers = [Layer(None)]
        self.layer_ids = torch.zeros(atlas.mask.shape, dtype=torch.long)

    def get_region(self, layer_id: int) -> Tensor:
        """Return the evidence pixels [H, W] of a layer."""
        return (self.layer_ids == layer_id) & self._atlas.mask

    def compute_residual(self) -> Tensor:
        """Return what the layers' color maps leave [H, W, 3] of the edit."""
        changes = torch.stack([self._regression.predict_change(layer.color_map) for layer in self.layers])
        return self._atlas.compute_residual(changes.take_along_dim(self.layer_ids[None, :, :, None], dim=0)[0])

    def _fit_layer(self, region: Tensor) -> Layer:
        """Fit the pixels of `region` [H, W]. Those at its border mix two layers, so they are left out if possible."""
        interior = region & ~dilate_mask(self._atlas.mask & ~region, 1)
        if 2 * interior.sum() > region.sum():
            region = interior
        color_map, _ = self._regression.fit_validated(region)
        magnitudes = self._atlas.measure_difference(self._regression.predict_change(color_map))
        changed_count = (magnitudes > self._atlas.noise)[region].sum()
        confirmed_count = (magnitudes.minimum(self._change_magnitudes) > self._atlas.noise)[region].sum()
        is_changed = confirmed_count > max(_MIN_EXPLAINED_AREA * region.sum(), changed_count / 2)
        return Layer(color_map if is_changed else None)

    def fit_whole_asset(self, *, is_required: bool) -> None:
        """Start from one color map for all pixels, if it `is_required` or predicts the edit in held-out blocks."""
        atlas = self._atlas
        color_map, held_out_change = self._regression.fit_validated(atlas.mask)
        predicted = atlas.measure_difference(held_out_change)
        errors = atlas.measure_difference(atlas.compute_residual(held_out_change))
        is_predicted = predicted > atlas.noise
        is_explained = is_predicted & (errors < _EXPLAINED_RATIO * self._change_magnitudes)
        is_contradicted = is_predicted & (self._change_magnitudes < _EXPLAINED_RATIO * predicted)
        explained_count = int(is_explained.sum())
        logger.debug(
            "A rule on color changes %d of %d pixels: %d are explained and %d contradicted.",
            *(is_predicted.sum(), atlas.area, explained_count, is_contradicted.sum()),
        )
        is_changed = self._change_magnitudes > atlas.noise
        is_required |= bool(is_changed.sum() > _MIN_WHOLE_COVERAGE * atlas.area)
        if is_required or (
            explained_count > max(_MIN_EXPLAINED_AREA * atlas.area, _MIN_EXPLAINED_FRACTION * int(is_predicted.sum()))
            and predicted[is_contradicted].sum() < _MAX_CONTRADICTION_RATIO * predicted[is_explained].sum()
            and keeps_shading(atlas, is_explained)
        ):
            self.layers = [Layer(color_map)]

    def _compute_costs(self, residual: Tensor) -> Tensor:
        return compute_local_mean(compute_max_norm(residual), self._atlas.mask, _COST_SIGMA)

    def _compute_map_costs(self, color_map: ColorMap | None) -> Tensor:
        return self._compute_costs(self._atlas.compute_residual(self._regression.predict_change(color_map)))

    def _grow_part(self, seed: Tensor) -> Tensor | None:
        """Return the region [H, W] in which a map that starts from `seed` beats the layers, if that is a part."""
        atlas = self._atlas
        min_area = _MIN_PART_AREA * atlas.view_area
        initial_costs = costs = self._compute_costs(self.compute_residual())
        region = seed
        for iteration in range(_REFINEMENT_COUNT):
            # A flexible map could explain two parts at once by their colors, so the maps compete with few terms.
            penalties = TONE_PENALTIES if iteration else AFFINE_PENALTIES
            part_costs = self._compute_map_costs(self._regression.fit(region, penalties))
            for layer_id, layer in enumerate(self.layers):
                remainder = self.get_region(layer_id) & ~region
                if layer.color_map is not None and remainder.sum() > min_area:
                    remainder_costs = self._compute_map_costs(self._regression.fit(remainder, penalties))
                    costs = torch.where(self.layer_ids == layer_id, remainder_costs, costs)
            region = atlas.mask & (part_costs + atlas.noise / 2 < costs)
            if region.sum() < min_area:
                return None

        largest, *others = list_components(region, 1, _MAX_COMPONENT_COUNT)
        part = largest
        for component in others:  # Occlusion cuts a part into fragments, such as two hands.
            is_explained = part_costs[component].mean() < _MAX_PART_ERROR_RATIO * costs[component].mean()
            if component.sum() >= _MIN_FRAGMENT_AREA and is_explained:
                part = part | component
        is_better = part_costs[part].mean() < _MAX_PART_ERROR_RATIO * initial_costs[part].mean()
        logger.debug("A part of %d pixels: %s, is_better=%s.", part.sum(), measure_outline(atlas, part), is_better)
        if not (is_better and part.sum() >= min_area and is_part(atlas, part)):
            return None
        # What neither side explains within the part, such as a logo or a patina, lies on top of it.
        return part | (fill_holes(part) & atlas.mask & (costs > atlas.noise + _MIN_PART_CHANGE))

    def _list_seeds(self) -> list[Tensor]:
        """Return the largest regions [H, W] that the layers do not explain."""
        atlas = self._atlas
        errors = atlas.measure_difference(self.compute_residual())
        outlier_mask = errors > atlas.noise + _MIN_PART_CHANGE
        return list_components(outlier_mask, _MIN_PART_AREA * atlas.view_area, _MAX_SEED_COUNT)

    def _add_layer(self, region: Tensor) -> None:
        """Move `region` [H, W] to a new last layer, drop the layers that this empties, and fit the rest again."""
        atlas = self._atlas
        self.layer_ids[region] = len(self.layers)
        regions = [self.get_region(layer_id) for layer_id in range(len(self.layers))]
        layers: list[Layer] = []
        layer_ids = torch.full_like(self.layer_ids, -1)
        for layer, layer_region in zip(self.layers, regions, strict=True):
            if erode_mask(layer_region, 1).sum() < _MIN_LAYER_AREA * atlas.view_area:
                continue
            layer_ids[layer_region] = len(layers)
            if layer.color_map is not None:
                layer = replace(self._fit_layer(layer_region), has_texture=layer.has_texture)
            layers.append(layer)
        self.layer_ids = torch.where(layer_ids < 0, len(layers), layer_ids)
        self.layers = [*layers, self._fit_layer(region)]

    def find_parts(self, check_cancelled: Callable[[], None]) -> None:
        """Add a layer for each part of the asset that has a look of its own."""
        for _ in range(_MAX_PART_COUNT):
            for seed in self._list_seeds():
                check_cancelled()
                part = self._grow_part(seed)
                if part is not None:
                    self._add_layer(part)
                    break
            else:
                return

    def find_textures(self) -> None:
        """Mark the layers, or parts of them, over which the residual is scattered rather than concentrated."""
        atlas = self._atlas
        reach = _TEXTURE_REACH * atlas.view_area**0.5
        is_mark = atlas.measure_difference(self.compute_residual()) > _TEXTURE_NOISE_FACTOR * atlas.noise
        is_reliable = erode_mask(atlas.mask & ~atlas.occlusion_mask, 1)
        for layer_id, layer in enumerate(list(self.layers)):
            region = self.get_region(layer_id)
            interior = region & is_reliable & ~dilate_mask(atlas.mask & ~region, 2)
            marks = is_mark & interior
            density = compute_local_mean(marks.float(), interior, reach)
            span = dilate_mask(marks & (density > _MIN_TEXTURE_DENSITY), reach) & region
            if not span.any():
                continue
            is_whole_layer = span.sum() >= _MIN_TEXTURE_COVERAGE * (dilate_mask(interior, reach) & region).sum()
            logger.debug("In layer %d, marks span %d of %d pixels.", layer_id, span.sum(), region.sum())
            # What varies all over a restyle is its texture. Elsewhere, the marks must also differ from paint.
            if not (is_whole_layer and layer.color_map) and not _is_scattered(marks, interior, span, reach):
                continue
            if is_whole_layer:
                self.layers[layer_id] = replace(layer, has_texture=True)
            elif (
                span.sum() >= _MIN_TEXTURE_AREA * atlas.view_area
                and measure_outline(atlas, span).natural >= _MIN_TEXTURE_NATURAL_FRACTION
            ):
                self.layer_ids[span] = len(self.layers)
                self.layers.append(replace(layer, has_texture=True))

    def spread_paint(self) -> None:
        """Replace the layers by one that gives the whole asset the look of the changed pixels."""
        is_changed = self._change_magnitudes > self._atlas.noise
        if is_changed.any():
            is_changed &= self._change_magnitudes >= self._change_magnitudes[is_changed].median() / 2
            self.layers = [self._fit_layer(is_changed)]
            self.layer_ids = torch.zeros_like(self.layer_ids)


def decompose_atlas(
    atlas: Atlas,
    regression: ColorRegression,
    *,
    allow_parts: bool,
    is_restyle: bool,
    is_whole_asset: bool,
    check_cancelled: Callable[[], None],
) -> LayerDecomposition:
    """Find the layers of `atlas`. With `is_restyle`, paint sets the look if nothing else does."""
    decomposition = LayerDecomposition(atlas, regression)
    decomposition.fit_whole_asset(is_required=is_whole_asset)
    if allow_parts:
        decomposition.find_parts(check_cancelled)
    decomposition.find_textures()
    if is_restyle and all(layer.is_unchanged for layer in decomposition.layers):
        decomposition.spread_paint()
    return decomposition
