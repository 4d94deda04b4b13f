"""An edit from GT images alone: their look is carried to every surface, and their local paint stays where it is."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from splatward_core import Splats
from splatward_core.scene.turntable import turn_camera

from ..engine.phase import Iterations, SingleStepPhase
from ..rendering import Gaussians, render
from ..rendering.projection import compute_pixel_size
from .densification import split_visible_gaussians
from .field import EditField, Observation, TrainingView, fit_edit_field, observe_view
from .field.filters import compute_max_norm, dilate_mask, erode_mask, resize_mask
from .field.lettering import remove_lettering
from .field.lighting import apply_lighting, estimate_lighting, relight_observation
from .field.residual import compute_residual_offsets, find_mismatch, find_rare_colors
from .field.texture import Quilt
from .gt_image import GtImage
from .state import EditState

_MIN_PAINT_CONFIDENCE = 0.8
_MIN_PAINT_QUALITY = 0.2
_PAINT_REACH = 3  # pixels of the observation
_SILHOUETTE_MARGIN = 1.5  # pixels in which a mismatch may be misalignment
_LAYER_MARGIN = 4  # pixels around a restyled layer, into which compression bleeds its color
_RARE_COLOR_MARGIN = 2  # pixels
_MIN_FAINT_PAINT = 3 / 255
_TURNTABLE_ANGLES = (0, 90, 180, 270)  # degrees
_MAX_TEXTURED_SIGMA = 2.5  # pixels of the GT view
_MAX_TEXTURE_GROWTH = 0.22  # the Gaussians that a texture may add, relative to the asset's


def observe_gt_images(
    state: EditState, gt_images: Sequence[GtImage], check_cancelled: Callable[[], None] = lambda: None
) -> dict[int, Observation]:
    """Return the observation of each of `gt_images` that shows editable Gaussians, by its index."""
    observations = {}
    for index, gt in enumerate(gt_images):
        check_cancelled()
        observation = observe_view(
            state.gaussians, TrainingView(gt.camera, gt.image, gt.confidence), state.editable_mask
        )
        if observation is not None:
            observations[index] = observation
    return observations


@torch.no_grad()
def find_remaining_paint(state: EditState, gt: GtImage, observation: Observation) -> tuple[Tensor, Tensor]:
    """Return the pixels [H, W] of `gt` that `state` clearly does not match, and its error [H, W] at every pixel."""
    image = render(state.gaussians, gt.camera)[0].cpu()
    target = gt.image.cpu()
    interior = erode_mask(gt.confidence.cpu() > _MIN_PAINT_CONFIDENCE, _SILHOUETTE_MARGIN)
    # A mismatch at an occluding edge may be misalignment, and Gaussians that were added there would float.
    is_reliable = observation.quality >= _MIN_PAINT_QUALITY
    # An image that was enlarged from a smaller render differs in all fine detail, but not at the observation's size.
    small_mask = find_mismatch(
        observation.target, observation.render_colors(state.gaussians), observation.weights > 0, is_reliable
    )
    seed_mask = resize_mask(small_mask & is_reliable, interior.shape)
    interior &= resize_mask(dilate_mask(small_mask, _PAINT_REACH), interior.shape)
    return find_mismatch(target, image, interior, seed_mask), compute_max_norm(target - image.clamp_max(1))


def _find_local_paint(
    state: EditState, gt: GtImage, observation: Observation, field: EditField, layer_map: Tensor
) -> Tensor:
    """Return the pixels [H, W] of `gt` that are paint on top of `state`, which has the colors of `field`."""
    paint_mask, errors = find_remaining_paint(state, gt, observation)
    is_allowed = observation.weights > 0
    is_restyled = torch.zeros_like(is_allowed)
    for layer_id, layer in enumerate(field.layers):
        region = layer_map == layer_id
        if layer.has_texture:
            is_allowed &= ~region | dilate_mask(
                find_rare_colors(observation, state.gaussians, region), _RARE_COLOR_MARGIN
            )
        if not layer.is_unchanged:
            is_restyled |= region
    is_unchanged = ~resize_mask(dilate_mask(is_restyled, _LAYER_MARGIN), errors.shape)
    paint_mask |= is_unchanged & gt.paint_mask.cpu() & (errors > _MIN_FAINT_PAINT)
    return paint_mask & resize_mask(is_allowed, errors.shape)


class RestylePhase(SingleStepPhase):
    """Fits an edit field to `gt_images` and applies it. With `is_restyle`, even local paint sets the asset's look.

    Afterwards `state` has the new look, and `paint_masks` hold the local paint [H, W] that it still lacks. If the
    images show no restyle, `field` is None and `state` is unchanged. A `draft` splits no Gaussians.
    """

    name = "restyle"
    iteration_count = 6

    def __init__(
        self,
        state: EditState,
        gt_images: Sequence[GtImage],
        splats: Splats,
        *,
        is_restyle: bool,
        draft: bool,
        check_cancelled: Callable[[], None],
    ) -> None:
        self.state = state
        self.field: EditField | None = None
        self.observations: dict[int, Observation] = {}
        self.paint_masks = [torch.zeros(gt.paint_mask.shape, dtype=torch.bool) for gt in gt_images]
        self._gt_images = gt_images
        self._splats = splats
        self._draft = draft
        self._is_restyle = is_restyle
        self._check_cancelled = check_cancelled

    def _observe_views(self) -> None:
        self.observations = observe_gt_images(self.state, self._gt_images, self._check_cancelled)

    def _densify_for_texture(self, field: EditField) -> EditField:
        """Split the Gaussians that are too coarse for a texture, and return the field of the result."""
        observation = next(iter(self.observations.values()))
        camera = observation.view.camera
        pixel_size = float(compute_pixel_size(camera, observation.depths[observation.weights > 0]).median())
        state = self.state
        split_state = split_visible_gaussians(
            state,
            turn_camera(self._splats, camera, _TURNTABLE_ANGLES),
            field.get_texture_mask().to(state.gaussians.device),
            max_scale=_MAX_TEXTURED_SIGMA * pixel_size,
            max_added_count=int(_MAX_TEXTURE_GROWTH * len(state.gaussians)),
        )
        previous_observations = self.observations
        self.state = split_state
        self._observe_views()
        if self.observations.keys() != previous_observations.keys():  # A view had hardly any evidence.
            self.state = state
            self.observations = previous_observations
            return field
        return field.take(split_state.parent_indices.cpu())

    def _relight(self) -> bool:
        """Apply the lighting that a single GT image shows to `state`, and return whether there is any."""
        if len(self.observations) > 1:
            return False
        ((gt_index, observation),) = self.observations.items()
        gains = estimate_lighting(observation, self.state.gaussians.means.cpu())
        if gains is None:
            return False
        gains = torch.where(self.state.editable_mask.cpu()[:, None], gains, 1)
        self.state = replace(self.state, gaussians=apply_lighting(self.state.gaussians, gains))
        self.observations = {gt_index: relight_observation(observation, gains)}
        return True

    def _fit_field(self, observations: Sequence[Observation], *, is_relit: bool) -> EditField:
        return fit_edit_field(
            self.state.gaussians,
            observations,
            self.state.editable_mask,
            self._splats.up,
            is_restyle=self._is_restyle,
            is_whole_asset=is_relit,
            check_cancelled=self._check_cancelled,
        )

    def _fit_and_apply_field(self) -> tuple[EditField, Gaussians]:
        """Return the field of the observations without their lettering, and the Gaussians in its colors."""
        is_relit = self._relight()
        observations = list(self.observations.values())
        field = self._fit_field(observations, is_relit=is_relit)
        restyled = field.apply(self.state.gaussians)
        if field.get_texture_mask().any() and not self._is_restyle:
            cleaned = [remove_lettering(item, item.render_colors(restyled)) for item in observations]
            if cleaned != observations:
                field = self._fit_field(cleaned, is_relit=is_relit)
                restyled = field.apply(self.state.gaussians)
        return field, restyled

    def _compute_offsets(self, field: EditField, quilts: dict[int, Quilt | None]) -> Tensor:
        return compute_residual_offsets(
            field,
            self.state.gaussians.to("cpu"),
            list(self.observations.values()),
            [self.paint_masks[gt_index] for gt_index in self.observations],
            torch.tensor(self._splats.up, dtype=torch.float),
            quilts,
        )

    def step(self, index: int) -> Iterations:
        self._observe_views()
        if not self.observations:
            return
        yield None
        field, restyled = self._fit_and_apply_field()
        if field.is_identity:
            return
        self.state = replace(self.state, gaussians=restyled)
        yield None
        for (gt_index, observation), layer_map in zip(self.observations.items(), field.layer_maps, strict=True):
            gt = self._gt_images[gt_index]
            self.paint_masks[gt_index] = _find_local_paint(self.state, gt, observation, field, layer_map)
            self._check_cancelled()
        yield None
        # The texture is laid out before densification, so a draft shows it where the full edit puts it.
        quilts: dict[int, Quilt | None] = {}
        offsets = self._compute_offsets(field, quilts)
        yield None
        if quilts and not self._draft:
            field = self._densify_for_texture(field)
            offsets = self._compute_offsets(field, quilts)
        yield None
        self.field = field
        self.state = replace(self.state, gaussians=self.state.gaussians.with_color_offsets(offsets))
        yield None
