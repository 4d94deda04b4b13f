"""EWA projection of 3D Gaussians onto the image plane (Zwicker et al. 2001), with gsplat's conventions."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from .gaussians import COLOR_PARAMETERS, Gaussians

EPS_2D = 0.3  # Added to the diagonal of each 2D covariance, in px², so that no Gaussian is thinner than a pixel.
PACKED_COLUMN_COUNT = 6  # The width of `ProjectedGaussians.packed`.
_JACOBIAN_MARGIN = 0.15  # The Jacobian is evaluated at most this fraction of the image size outside the image.
RADIUS_IN_SIGMAS = 3.33  # Beyond this distance from the mean, alpha is below 1/255.
CULLING_MARGIN_PIXELS = 2  # Covers the radius that `EPS_2D` adds.
MIN_SQUARED_COMPENSATION = 1e-20  # Keeps the gradient of the square root finite.


@dataclass(frozen=True, eq=False)
class ProjectedGaussians:
    """The V Gaussians that pass frustum culling, in the scene's order. Lengths are in pixels."""

    gaussian_ids: Tensor  # [V] indices into the scene
    packed: Tensor  # [V, 6] `means2d`, `conics` and `opacities`, which the kernels read together
    variances: Tensor  # [V, 2] the diagonal of the 2D covariance, without gradients
    depths: Tensor  # [V] in scene units

    @property
    def means2d(self) -> Tensor:
        """The projected means [V, 2], as x and y."""
        return self.packed[:, :2]

    @property
    def conics(self) -> Tensor:
        """The inverse 2D covariances [V, 3], as xx, xy and yy."""
        return self.packed[:, 2:5]

    @property
    def opacities(self) -> Tensor:
        """The opacities [V], including the antialiasing compensation."""
        return self.packed[:, 5]

    def argsort_by_depth(self) -> np.ndarray:
        """Return the indices [V] from front to back. Gaussians of equal depth keep their order."""
        # Positive floats order as their bits do, and one sort of packed integers is far faster than a stable argsort.
        depth_bits = self.depths.detach().float().contiguous().numpy().view(np.int32)
        keys = depth_bits.astype(np.int64) << 32
        keys |= np.arange(len(keys))
        keys.sort()
        return keys.astype(np.int32)  # The low 32 bits are the index.


class ImageAxis(NamedTuple):
    """The intrinsics of a camera along x or y, in pixels."""

    focal_length: float
    principal_point: float
    size: int

    @property
    def tangent_limits(self) -> tuple[float, float]:
        """The range to which x / z or y / z is clamped in the Jacobian."""
        minimum = (-_JACOBIAN_MARGIN * self.size - self.principal_point) / self.focal_length
        maximum = ((1 + _JACOBIAN_MARGIN) * self.size - self.principal_point) / self.focal_length
        return minimum, maximum

    @property
    def max_stretch(self) -> float:
        """An upper bound on how much perspective elongates a sphere that is off the optical axis."""
        return math.hypot(1, max(map(abs, self.tangent_limits)))


def get_image_axes(camera: Camera) -> tuple[ImageAxis, ImageAxis]:
    """Return the intrinsics of `camera` along x and along y."""
    return ImageAxis(camera.fx, camera.cx, camera.width), ImageAxis(camera.fy, camera.cy, camera.height)


def _transform_means_to_camera(gaussians: Gaussians, camera: Camera) -> Tensor:
    """Return the means [3, N] in camera coordinates."""
    means = gaussians.means
    return means.new_tensor(camera.rotation.T.tolist()) @ (means - means.new_tensor(camera.position.tolist())).T


@torch.no_grad()
def compute_frustum_mask(gaussians: Gaussians, camera: Camera) -> Tensor:
    """Return whether each Gaussian's bounding sphere may overlap the image, as a mask [N]."""
    x, y, z = _transform_means_to_camera(gaussians, camera)
    log_scale_x, log_scale_y, log_scale_z = gaussians.log_scales.T
    radii = RADIUS_IN_SIGMAS * log_scale_x.maximum(log_scale_y).maximum(log_scale_z).exp()
    inverse_depths = 1.0 if camera.orthographic else 1 / z
    mask = z > camera.near
    for coordinates, axis in zip((x, y), get_image_axes(camera), strict=True):
        max_stretch = 1.0 if camera.orthographic else axis.max_stretch
        half_size = axis.size / 2
        distances = (axis.focal_length * coordinates * inverse_depths + axis.principal_point - half_size).abs()
        distances -= axis.focal_length * max_stretch * radii * inverse_depths  # from the image center to the sphere
        mask &= distances < half_size + CULLING_MARGIN_PIXELS
    return mask


def _project_block(gaussians: Gaussians, camera: Camera) -> Tensor:
    """Return the columns [V, 9] of `ProjectedGaussians`: `packed`, `variances` and `depths`."""
    x, y, z = _transform_means_to_camera(gaussians, camera)
    world_to_camera = gaussians.means.new_tensor(camera.rotation.T.tolist())
    camera_axes = world_to_camera @ gaussians.compute_scaled_axes().flatten(1)
    axes_x, axes_y, axes_z = camera_axes.view(3, 3, len(gaussians))  # [3, V] each: one coordinate of the three axes

    # Apply the Jacobian J of the projection to the axes M. The 2D covariance is then (J M)(J M)ᵀ.
    if not camera.orthographic:
        horizontal, vertical = get_image_axes(camera)
        x = x / z
        y = y / z
        axes_x = (axes_x - x.clamp(*horizontal.tangent_limits) * axes_z) / z
        axes_y = (axes_y - y.clamp(*vertical.tangent_limits) * axes_z) / z
    axes_x = axes_x * camera.fx
    axes_y = axes_y * camera.fy
    variance_x = axes_x.square().sum(0)
    covariance_xy = (axes_x * axes_y).sum(0)
    variance_y = axes_y.square().sum(0)

    # As a sum of squared minors (Cauchy-Binet), the determinant stays accurate for needles, where xx yy - xy² cancels.
    minors = (axes_x[index - 1] * axes_y[index] - axes_x[index] * axes_y[index - 1] for index in range(3))
    unfiltered_determinant = sum(minor.square() for minor in minors)
    determinant = unfiltered_determinant + EPS_2D * (variance_x + variance_y + EPS_2D)
    opacities = gaussians.opacity_logits.sigmoid()
    if gaussians.antialiased:
        compensations = (unfiltered_determinant / determinant).clamp_min(MIN_SQUARED_COMPENSATION).sqrt()
        opacities = opacities * compensations
    variance_x = variance_x + EPS_2D
    variance_y = variance_y + EPS_2D
    means2d = [camera.fx * x + camera.cx, camera.fy * y + camera.cy]
    conics = [variance_y / determinant, -covariance_xy / determinant, variance_x / determinant]
    return torch.stack([*means2d, *conics, opacities, variance_x, variance_y, z], dim=1)


def project_gaussians(gaussians: Gaussians, camera: Camera, gaussian_ids: Tensor | None = None) -> ProjectedGaussians:
    """Project the Gaussians at `gaussian_ids` [V], or else all in the frustum, differentiably in their geometry."""
    if gaussian_ids is None:
        gaussian_ids = compute_frustum_mask(gaussians, camera).nonzero()[:, 0]
    columns = gaussians.map_blocks(gaussian_ids, lambda block: _project_block(block, camera), COLOR_PARAMETERS)
    return ProjectedGaussians(
        gaussian_ids,
        packed=columns[:, :PACKED_COLUMN_COUNT],
        variances=columns[:, PACKED_COLUMN_COUNT:-1].detach(),
        depths=columns[:, -1],
    )


def compute_pixel_size(camera: Camera, depths: Tensor) -> Tensor:
    """Return the width of a pixel at each of `depths`, in scene units."""
    if camera.orthographic:
        return torch.ones_like(depths) / camera.fx
    return depths / camera.fx
