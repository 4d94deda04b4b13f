"""The output that the built-in rasterizers share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ..gaussians import Gaussians
from ..projection import ProjectedGaussians, project_gaussians


class Intersections(NamedTuple):
    """The E pairs of a pixel and a Gaussian that contributes to it. Those of one pixel are ordered front to back."""

    pixel_ids: Tensor  # [E] row-major
    projected_ids: Tensor  # [E] indices into the `ProjectedGaussians`
    weights: Tensor  # [E] alpha × transmittance


class ViewTensors(NamedTuple):
    """The tensors of a view's `BlendWeights`, in the order of its fields."""

    gaussian_ids: Tensor
    colors: Tensor
    depths: Tensor
    pixel_ids: Tensor
    local_gaussian_ids: Tensor
    weights: Tensor


def find_visible_ids(entry_ids: Tensor, id_count: int) -> tuple[Tensor, Tensor]:
    """Return the distinct `entry_ids` [E] in ascending order [V], and each entry's index [E] among them."""
    is_visible = torch.zeros(id_count, dtype=torch.bool, device=entry_ids.device)
    is_visible.index_put_((entry_ids,), is_visible.new_ones(()))
    return is_visible.nonzero()[:, 0], (is_visible.cumsum(0) - 1).int().index_select(0, entry_ids)


def compute_view_tensors(
    find_intersections: Callable[[ProjectedGaussians, Camera, float], Intersections],
    gaussians: Gaussians,
    camera: Camera,
    transmittance_cutoff: float,
) -> ViewTensors:
    """Project and shade the Gaussians with torch, and take the weights from a rasterizer's `find_intersections`."""
    projected = project_gaussians(gaussians, camera)
    pixel_ids, projected_ids, weights = find_intersections(projected, camera, transmittance_cutoff)
    visible_ids, local_ids = find_visible_ids(projected_ids, len(projected.gaussian_ids))
    gaussian_ids = projected.gaussian_ids[visible_ids]
    colors = gaussians.evaluate_sh(camera, gaussian_ids)
    return ViewTensors(gaussian_ids, colors, projected.depths[visible_ids], pixel_ids, local_ids, weights)
