"""Gradients and optimizer state for only the Gaussians that the views show, with the results of dense training.

Most Gaussians in the frustum of a large scene are hidden, and autograd would store several copies of each.
"""

from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from splatward_core.scene.camera import Camera

from ..rendering import Gaussians, render
from ..rendering.projection import project_gaussians
from ..rendering.rasterizers import cell_backend, select_rasterizer

_BLOCK_SIZE = 1 << 15  # Gaussians


class SparseGradient(NamedTuple):
    """The gradient of a loss on one view. It is zero for the editable Gaussians that are not listed."""

    image: Tensor  # [H, W, 3] the render on black
    gaussian_ids: Tensor  # [V]
    gradients: Gaussians  # V of them, whose parameters hold the gradients


def _get_gradients(leaves: Gaussians) -> Gaussians:
    return leaves.map(lambda tensor: torch.zeros_like(tensor) if tensor.grad is None else tensor.grad)


def _compute_dense_gradient(
    gaussians: Gaussians, editable_mask: Tensor, camera: Camera, compute_loss: Callable[[Tensor], Tensor]
) -> SparseGradient:
    leaves = gaussians.map(lambda tensor: tensor.detach().requires_grad_())
    image = render(leaves, camera)[0]
    compute_loss(image).backward()
    gradients = _get_gradients(leaves)
    is_visible = gradients.base_colors.any(1) | (gradients.opacity_logits != 0)
    gaussian_ids = (is_visible & editable_mask).nonzero()[:, 0]
    return SparseGradient(image.detach(), gaussian_ids, gradients.take(gaussian_ids))


def _backpropagate_projection(gaussians: Gaussians, camera: Camera, packed_grad: Tensor, color_grad: Tensor) -> None:
    """Overwrite the parameters of the V `gaussians` with their gradients, given those of their projection."""
    for start in range(0, len(gaussians), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        block = gaussians.map(itemgetter(rows))
        leaves = block.map(lambda tensor: tensor.detach().requires_grad_())
        projected = project_gaussians(leaves, camera)
        outputs = [projected.packed, leaves.evaluate_sh(camera).clamp_min(0)]
        torch.autograd.backward(outputs, [packed_grad[rows][projected.gaussian_ids], color_grad[rows]])
        for name, gradient in _get_gradients(leaves).parameters().items():
            getattr(block, name).copy_(gradient)


def compute_sparse_gradient(
    gaussians: Gaussians, editable_mask: Tensor, camera: Camera, compute_loss: Callable[[Tensor], Tensor]
) -> SparseGradient:
    """Return the gradient of `compute_loss` of the render [H, W, 3] from `camera`, within `editable_mask` [N]."""
    if gaussians.device.type != "cpu":  # There, `render` has fused kernels, and a second projection would cost more.
        return _compute_dense_gradient(gaussians, editable_mask, camera, compute_loss)
    projected = project_gaussians(gaussians, camera, cell_backend.find_visible_gaussians(gaussians, camera))
    packed = projected.packed.detach().requires_grad_()
    colors = gaussians.evaluate_sh(camera, projected.gaussian_ids).clamp_min(0).requires_grad_()
    rgba = select_rasterizer(gaussians.device).rasterize_colors(replace(projected, packed=packed), colors, camera)
    image = rgba[..., :3]
    packed_grad, color_grad = torch.autograd.grad(compute_loss(image), [packed, colors])

    # The editable Gaussians are projected and shaded again, with autograd, in blocks that bound its saved tensors.
    is_editable = editable_mask[projected.gaussian_ids]
    gaussian_ids = projected.gaussian_ids[is_editable]
    gradients = gaussians.take(gaussian_ids)
    _backpropagate_projection(gradients, camera, packed_grad[is_editable], color_grad[is_editable])
    return SparseGradient(image.detach(), gaussian_ids, gradients)


class Adam:
    """Adam for one tensor, of which only the first rows may be in use. A row starts with zero moments.

    Unlike `torch.optim.Adam`, it does not import torch's compiler, which takes over a second.
    """

    def __init__(self, parameter: Tensor, row_count: int, betas: tuple[float, float], epsilon: float) -> None:
        # On a CPU, the rows take no memory until they are written.
        self._moments = [parameter.new_empty(row_count, *parameter.shape[1:]) for _ in betas]
        self._used_row_count = 0
        self._step_count = torch.zeros((), device=parameter.device)
        self._betas = betas
        self._epsilon = epsilon

    @torch.no_grad()
    def step(self, values: Tensor, gradient: Tensor, learning_rate: float) -> None:
        """Update the contiguous `values` [A, ...] in place. A may grow between steps."""
        for moment in self._moments:
            moment[self._used_row_count : len(values)] = 0
        self._used_row_count = len(values)
        first_moment, second_moment = (moment[: len(values)] for moment in self._moments)
        adam(
            [values],
            [gradient.contiguous()],
            [first_moment],
            [second_moment],
            [],
            [self._step_count],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=learning_rate,
            weight_decay=0,
            eps=self._epsilon,
            maximize=False,
        )


class ActiveSet:
    """The Gaussians that have had a gradient, in the order of their first one. Adam would not move any other."""

    def __init__(self, initial_mask: Tensor) -> None:
        self.gaussian_ids = initial_mask.nonzero()[:, 0]  # [A]
        self._slots = torch.where(initial_mask, initial_mask.cumsum(0) - 1, -1)  # [M] indices into `gaussian_ids`

    def add(self, gaussian_ids: Tensor) -> Tensor:
        """Add those of the distinct `gaussian_ids` [V] that are new, and return the index [V] of each in the set."""
        new_ids = gaussian_ids[self._slots[gaussian_ids] < 0]
        self._slots[new_ids] = len(self.gaussian_ids) + torch.arange(len(new_ids), device=new_ids.device)
        self.gaussian_ids = torch.cat([self.gaussian_ids, new_ids])
        return self._slots[gaussian_ids]
