"""Paint-over: back-projection of one painted view onto the surfaces that it sees, without a diffusion model.

Gaussians that are coarser than the paint on them are split, and those under the paint are recolored. Detail that is
still too fine for them, such as the edge of a letter, goes into pixel-sized children that lie on the surface.
"""

import logging
import sys
from dataclasses import replace

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera
from splatward_core.scene.transforms import matrices_to_quats

from ..engine.phase import Iterations, SingleStepPhase
from ..ops.image import compute_clipped_error, dilate_with_square
from ..rendering import BlendWeights, Gaussians, compute_blend_weights, render
from ..rendering.projection import compute_pixel_size
from .densification import split_gaussians
from .depth import (
    MIN_SURFACE_ALPHA,
    compute_near_side_mask,
    compute_outer_depths,
    compute_shell_depths,
    compute_surface_mask,
    find_surface_gaussians,
    unproject,
)
from .sparse_training import Adam
from .state import EditState

logger = logging.getLogger(__name__)

_CROP_MARGIN = 6  # pixels around the paint that are constrained to stay unchanged

_SPLIT_ROUND_COUNT = 6
# Splitting may add a base number of Gaussians, plus a number for each painted pixel.
_BASE_SPLIT_BUDGET = 2000
_SPLIT_BUDGET_PER_PIXEL = 2
_MIN_SPLIT_SIGMA = 2.5  # pixels: a Gaussian with a larger standard deviation is split if the paint varies under it
_MAX_SPLIT_SIGMA = 20.0  # pixels
_MIN_SPLIT_COLOR_STD = 0.06  # the standard deviation of color from which the paint counts as varying
_MIN_SPLIT_WEIGHT = 0.1  # pixels of total blend weight

OPAQUE_PAINT_THRESHOLD = 0.25  # the color change from which paint hides what is under it
_MAX_RESIDUAL = 8 / 255  # a pixel that is further than this from the paint gets a child
_COARSE_RESIDUAL_FACTOR = 4  # multiplies that threshold in a coarse paint-over
_MAX_OPAQUE_PIXEL_COUNT = 40_000  # opaque paint gets a child at every pixel, unless it covers more than this

_MAX_DEPTH_GRADIENT = 2  # pixel widths per pixel: limits a child's tilt at a depth discontinuity
_CHILD_RADIUS = 0.5  # the standard deviation along the surface, in pixel footprints
_CHILD_THICKNESS = 0.2  # the standard deviation across the surface, relative to the footprint's shorter side
_MIN_CHILD_SCALE = 1e-12
_MIN_CHILD_OPACITY_LOGIT = -4  # a child that ends more transparent is dropped

_FITTING_STEP_COUNT = 40
_DRAFT_FITTING_STEP_COUNT = 4
_SHIFT_LR = 0.08  # pixels
_COLOR_LR = 0.05
_OPACITY_LR = 0.4
_LEARNING_RATES = (_SHIFT_LR, _COLOR_LR, _OPACITY_LR)
_FINAL_LR_FACTOR = 0.2
_ADAM_BETAS = (0.8, 0.99)
_ADAM_EPSILON = 1e-12
_CHILD_COLOR_RANGE = (1e-3, 1.3)
_MAX_SHIFT = 1  # pixels
_NEGLIGIBLE_WEIGHT_FRACTION = 1 / 255  # The fit omits the faintest Gaussians, which are most of those in a pixel.
_CHILD_REACH = 3  # pixels from its own that a child can affect


def solve_color_offsets(view: BlendWeights, target: Tensor, step_sizes: Tensor, iteration_count: int = 10) -> Tensor:
    """Return color offsets [V, 3] that move `view` toward `target` [H, W, 3].

    In each iteration, a Gaussian moves by its entry of `step_sizes` [V, 1] times the mean residual under it.
    """
    initial_colors = view.colors.clamp_min(0)
    max_colors = initial_colors.clamp_min(1)
    colors = initial_colors
    for _ in range(iteration_count):
        mean_residuals = view.compute_weighted_mean(target - view.blend(colors))
        colors = (colors + step_sizes * mean_residuals).clamp_min(0).minimum(max_colors)
    return torch.where(colors == initial_colors, 0, colors - view.colors)


def _find_paint_window(paint_mask: Tensor) -> tuple[slice, slice]:
    """Return the rows and columns of the bounding box of `paint_mask` [H, W], with a margin."""
    coordinates = paint_mask.nonzero()
    top, left = (coordinates.amin(0) - _CROP_MARGIN).clamp_min(0).tolist()
    bottom, right = (coordinates.amax(0) + 1 + _CROP_MARGIN).minimum(coordinates.new_tensor(paint_mask.shape)).tolist()
    return slice(top, bottom), slice(left, right)


def _compute_color_variance(view: BlendWeights, image: Tensor) -> Tensor:
    """Return the variance [V] of `image` [H, W, 3] under each Gaussian, averaged over the channels."""
    moments = view.compute_weighted_mean(torch.cat([image, image.square().sum(2, keepdim=True)], dim=2))  # [V, 4]
    return (moments[:, 3] - moments[:, :3].square().sum(1)) / 3


def _split_coarse_gaussians(
    state: EditState, view: BlendWeights, target: Tensor, change: Tensor, max_added_count: int
) -> EditState:
    """Split the Gaussians that are coarser than the paint. If there are none, `state` itself is returned."""
    visible = state.gaussians.take(view.gaussian_ids)
    image_axes = visible.means.new_tensor(view.camera.rotation[:, :2])
    projected_axes = torch.einsum("sar,sp->rap", visible.compute_scaled_axes(), image_axes)  # [V, 3, 2]
    sigmas, axis_indices = (projected_axes.norm(dim=2) / view.pixel_sizes[:, None]).max(1)
    # Flat paint over a texture needs no split, and neither does a tint that preserves the texture.
    variances = _compute_color_variance(view, target).minimum(_compute_color_variance(view, change))
    weight_sums = view.weight_sums[:, 0]

    split_mask = state.editable_mask[view.gaussian_ids] & (sigmas > _MIN_SPLIT_SIGMA)
    split_mask &= (variances > _MIN_SPLIT_COLOR_STD**2) & (weight_sums > _MIN_SPLIT_WEIGHT)
    # A split is never exact, so it is skipped where it would show far from the paint or from the other side.
    split_mask &= visible.log_scales.amax(1).exp() < _MAX_SPLIT_SIGMA * view.pixel_sizes
    split_mask &= compute_surface_mask(view)
    split_count = min(int(split_mask.sum()), max_added_count // 2)  # Each split adds two Gaussians.
    if not split_count:
        return state
    indices = (variances * weight_sums * split_mask).topk(split_count).indices
    return split_gaussians(state, view.gaussian_ids[indices], axis_indices[indices])


def recolor_under_paint(
    state: EditState, view: BlendWeights, target: Tensor, paint_mask: Tensor, depths: Tensor | None = None
) -> EditState:
    """Recolor the editable Gaussians that lie mostly under `paint_mask` [H, W], and pass `compute_near_side_mask`."""
    recolor_mask = view.compute_weighted_mean(paint_mask[..., None].float())[:, 0] > 0.5  # [V]
    recolor_mask &= state.editable_mask[view.gaussian_ids]
    recolor_mask &= compute_near_side_mask(state.gaussians, view, paint_mask, depths)
    offsets = solve_color_offsets(view, target, recolor_mask[:, None])[recolor_mask]
    indices = view.gaussian_ids[recolor_mask]
    painted = state.gaussians.take(indices)
    # Opaque paint is matte and removes the view-dependent color. A light tint preserves it.
    sh_scale = (1 - offsets.abs().amax(1, keepdim=True) / OPAQUE_PAINT_THRESHOLD).clamp_min(0)
    view_dependent_colors = view.colors[recolor_mask] - painted.base_colors
    base_colors = painted.base_colors + offsets + (1 - sh_scale) * view_dependent_colors
    return state.with_rows(
        indices, replace(painted, base_colors=base_colors, sh_rest=painted.sh_rest * sh_scale[..., None])
    )


def _create_children(view: BlendWeights, child_mask: Tensor, target: Tensor, *, antialiased: bool) -> Gaussians:
    """Return one disc without SH for each pixel of `child_mask` [H, W], tangent to the surface and just in front."""
    camera = view.camera
    depth_map = compute_outer_depths(view)
    max_gradient = _MAX_DEPTH_GRADIENT * compute_pixel_size(camera, depth_map)
    gradient_y, gradient_x = (
        gradient.clamp(-max_gradient, max_gradient)[child_mask] for gradient in torch.gradient(depth_map)
    )
    pixel_coordinates = child_mask.nonzero().flip(1) + 0.5  # [P, 2]
    depths = depth_map[child_mask]
    means = unproject(camera, pixel_coordinates, depths)
    tangent_x = unproject(camera, pixel_coordinates + pixel_coordinates.new_tensor([1, 0]), depths + gradient_x) - means
    tangent_y = unproject(camera, pixel_coordinates + pixel_coordinates.new_tensor([0, 1]), depths + gradient_y) - means

    # The SVD of a pixel's footprint [3, 2] gives the disc's axes and their lengths.
    axes, lengths, _ = torch.linalg.svd(torch.stack([tangent_x, tangent_y], dim=2).cpu())
    axes[:, :, 2] *= torch.linalg.det(axes)[:, None]  # This turns a reflection into a rotation.
    scales = torch.cat([_CHILD_RADIUS * lengths, _CHILD_THICKNESS * lengths[:, 1:]], dim=1).to(means.device)
    return Gaussians(
        means=means,
        quats=means.new_tensor(matrices_to_quats(axes.double().numpy())),
        log_scales=scales.clamp_min(_MIN_CHILD_SCALE).log(),
        opacity_logits=torch.ones_like(depths),
        base_colors=target[child_mask] / view.alpha[child_mask],  # The target is darkened by a translucent outline.
        sh_rest=means.new_zeros(len(means), 0, 3),
        antialiased=antialiased,
    )


def _find_significant_gaussians(view: BlendWeights, pixel_mask: Tensor) -> Tensor:
    """Return the ascending indices of the visible Gaussians that have nearly all the weight in `pixel_mask` [H, W]."""
    weights, order = view.backproject(pixel_mask[..., None].float())[:, 0].sort(stable=True)
    return order[weights.cumsum(0) > _NEGLIGIBLE_WEIGHT_FRACTION * weights.sum()].sort().values


class _ChildFitter:
    """Fits the colors, opacities and image-plane positions of `children` in front of `base`. Depths stay fixed.

    Only the pixels of `pixel_mask` [H, W] count, so `base` need not hold the Gaussians of the others.
    """

    def __init__(
        self, base: Gaussians, children: Gaussians, camera: Camera, target: Tensor, pixel_mask: Tensor
    ) -> None:
        self._pixel_mask = pixel_mask
        self._base = base
        self._children = children
        self._camera = camera
        self._target = target
        means = children.means
        depths = (means - means.new_tensor(camera.position)) @ means.new_tensor(camera.rotation[:, 2])
        self._pixel_sizes = compute_pixel_size(camera, depths)[:, None]  # [P, 1]
        self._image_axes = means.new_tensor(camera.rotation[:, :2].T)  # [2, 3]
        self._shifts = means.new_zeros(len(means), 2).requires_grad_()  # [P, 2] in pixels
        self._colors = children.base_colors.clone().requires_grad_()
        self._opacity_logits = children.opacity_logits.clone().requires_grad_()
        self._parameters = [self._shifts, self._colors, self._opacity_logits]
        self._optimizers = [Adam(tensor, len(tensor), _ADAM_BETAS, _ADAM_EPSILON) for tensor in self._parameters]

    def get_children(self) -> Gaussians:
        means = self._children.means + (self._shifts * self._pixel_sizes) @ self._image_axes
        return replace(self._children, means=means, base_colors=self._colors, opacity_logits=self._opacity_logits)

    def step(self, index: int) -> None:
        image = render(self._base.concatenate(self.get_children()), self._camera)[0]
        loss = compute_clipped_error(image, self._target)[self._pixel_mask].square().sum()
        gradients = torch.autograd.grad(loss, self._parameters)
        lr_factor = 1 - (1 - _FINAL_LR_FACTOR) * index / _FITTING_STEP_COUNT
        for optimizer, parameter, gradient, learning_rate in zip(
            self._optimizers, self._parameters, gradients, _LEARNING_RATES, strict=True
        ):
            optimizer.step(parameter, gradient, lr_factor * learning_rate)
        with torch.no_grad():
            self._colors.clamp_(*_CHILD_COLOR_RANGE)
            self._shifts.clamp_(-_MAX_SHIFT, _MAX_SHIFT)


class PaintOverPhase(SingleStepPhase):
    """Makes the asset show `image` [H, W, 3], which is on black, within `paint_mask` [H, W]. The result is in `state`.

    A `coarse` paint-over, which other views will refine, adds children only for detail that would otherwise be lost.
    A `draft` splits no Gaussians, and fits its children briefly. With `max_added_count`, the new Gaussians
    go where the error is largest.
    """

    name = "paint-over"
    iteration_count = _SPLIT_ROUND_COUNT + _FITTING_STEP_COUNT

    def __init__(
        self,
        state: EditState,
        camera: Camera,
        image: Tensor,
        paint_mask: Tensor,
        *,
        coarse: bool = False,
        draft: bool = False,
        max_added_count: int | None = None,
    ) -> None:
        self.state = state
        self._coarse = coarse
        self._draft = draft
        self._max_added_count = sys.maxsize if max_added_count is None else max_added_count
        rows, columns = _find_paint_window(paint_mask)
        self._camera = camera.with_crop(columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start)
        self._paint_mask = paint_mask[rows, columns]
        self._image = image[rows, columns]

    def step(self, index: int) -> Iterations:
        initial_count = len(self.state.gaussians)
        view = compute_blend_weights(self.state.gaussians, self._camera)
        original = view.render_image()
        target = torch.where(self._paint_mask[..., None], self._image, original)
        change = target - original

        split_budget = _BASE_SPLIT_BUDGET + _SPLIT_BUDGET_PER_PIXEL * int(self._paint_mask.sum())
        max_count = initial_count + min(split_budget, self._max_added_count // 2)
        for _ in range(0 if self._draft else _SPLIT_ROUND_COUNT):
            previous_count = len(self.state.gaussians)
            self.state = _split_coarse_gaussians(self.state, view, target, change, max_count - previous_count)
            if len(self.state.gaussians) > previous_count:
                view = compute_blend_weights(self.state.gaussians, self._camera)
            yield None

        # Broad paint also changes the reflections behind a glossy shell. Local paint would show there from other views.
        depths = None if self._coarse else compute_shell_depths(view)
        self.state = recolor_under_paint(self.state, view, target, self._paint_mask, depths)
        max_child_count = self._max_added_count - (len(self.state.gaussians) - initial_count)
        yield from self._add_children(view, target, change, max_child_count)
        logger.info("The paint-over added %d Gaussians.", len(self.state.gaussians) - initial_count)

    def _add_children(self, view: BlendWeights, target: Tensor, change: Tensor, max_count: int) -> Iterations:
        """Add and fit a child at each pixel that recoloring has not matched, up to `max_count`."""
        gaussians = self.state.gaussians
        visible = gaussians.take(view.gaussian_ids)
        # Only one camera is rendered, so the SH is evaluated once.
        visible = replace(visible, base_colors=visible.evaluate_sh(self._camera), sh_rest=visible.sh_rest[:, :0])
        parent_indices = view.gaussian_ids[find_surface_gaussians(view)]  # [H, W]
        image = view.blend(visible.base_colors.clamp_min(0))
        child_mask = self._find_unmatched_pixels(image, target, change)
        child_mask &= self.state.editable_mask[parent_indices]
        child_mask &= view.alpha[..., 0] >= MIN_SURFACE_ALPHA
        if child_mask.sum() > max_count:
            errors = (image - target).abs().amax(2)
            child_mask &= errors > errors[child_mask].topk(max_count + 1).values[-1]
        if not child_mask.any():
            return

        children = _create_children(view, child_mask, target, antialiased=gaussians.antialiased)
        reach_mask = dilate_with_square(child_mask, _CHILD_REACH)
        base = visible.take(_find_significant_gaussians(view, reach_mask))
        fitter = _ChildFitter(base, children, self._camera, target, reach_mask)
        for step_index in range(_DRAFT_FITTING_STEP_COUNT if self._draft else _FITTING_STEP_COUNT):
            fitter.step(step_index)
            yield None
        children = fitter.get_children()
        children = replace(children, sh_rest=gaussians.sh_rest.new_zeros(len(children), *gaussians.sh_rest.shape[1:]))
        kept_indices = (children.opacity_logits > _MIN_CHILD_OPACITY_LOGIT).nonzero()[:, 0]
        self.state = self.state.with_children(parent_indices[child_mask][kept_indices], children.take(kept_indices))

    def _find_unmatched_pixels(self, image: Tensor, target: Tensor, change: Tensor) -> Tensor:
        """Return the pixels [H, W] on or next to the paint that need a child, given the recolored `image`."""
        max_residual = _MAX_RESIDUAL * _COARSE_RESIDUAL_FACTOR if self._coarse else _MAX_RESIDUAL
        unmatched_mask = (image.clamp_max(1) - target.clamp_max(1)).abs().amax(2) > max_residual
        opaque_mask = change.abs().amax(2) > OPAQUE_PAINT_THRESHOLD
        if not self._coarse and int(opaque_mask.sum()) < _MAX_OPAQUE_PIXEL_COUNT:
            # From the side, Gaussians that are hidden in this view would otherwise show through opaque paint.
            unmatched_mask |= opaque_mask
        dilated_paint_mask = dilate_with_square(self._paint_mask, 1)
        return unmatched_mask & dilated_paint_mask
