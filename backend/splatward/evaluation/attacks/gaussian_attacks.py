"""Attacks on the Gaussians of a protected asset."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from splatward_core.scene.camera import Camera

from ...editing.gaussian_fitting import GaussianFittingPhase
from ...editing.state import EditState
from ...engine.loop import TrainingLoop
from ...ops.nearest import find_nearest
from ...rendering import Gaussians, compute_blend_weights
from ..alignment import take_corresponding

_SMOOTHING_NEIGHBOR_COUNT = 8  # includes the Gaussian itself
_REFIT_JITTER_SIGMA = 0.5  # of the initial means, relative to each Gaussian's scale along each of its axes
_MIN_WEIGHT_SUM = 1e-9  # avoids a division by zero for a Gaussian that no view shows


def quantize_colors(gaussians: Gaussians) -> Gaussians:
    """Clip the base colors to [0, 1], and round them to 8 bits."""
    levels = (gaussians.base_colors.clamp(0, 1) * 255).round()
    return replace(gaussians, base_colors=levels / 255)


def drop_sh(gaussians: Gaussians) -> Gaussians:
    """Remove the spherical harmonics above degree 0, which hold the view-dependent color."""
    if not gaussians.sh_rest.numel():
        return gaussians
    return replace(gaussians, sh_rest=gaussians.sh_rest[:, :0])


def decimate_gaussians(gaussians: Gaussians) -> Gaussians:
    """Keep the half of the Gaussians with the largest product of opacity and area, in their order."""
    log_areas = gaussians.log_scales.sum(1) - gaussians.log_scales.amin(1)  # [N], from the two longest axes
    log_importances = log_areas + torch.nn.functional.logsigmoid(gaussians.opacity_logits)
    indices = log_importances.topk((len(gaussians) + 1) // 2).indices
    return gaussians.take(indices.sort().values)


def strip_added_gaussians(gaussians: Gaussians, original: Gaussians) -> Gaussians:
    """Remove the Gaussians that `original` lacks. An attacker can do this without it, since they are the last rows."""
    if len(gaussians) <= len(original):
        return gaussians
    return take_corresponding(original, gaussians)


def average_copies(gaussians: Gaussians, second_copy: Gaussians) -> Gaussians:
    """Average the parameters of corresponding Gaussians in two copies of an asset, except for their rotations."""
    second_parameters = take_corresponding(gaussians, second_copy).parameters()
    averages = {
        name: (values + second_parameters[name]) / 2
        for name, values in gaussians.parameters().items()
        if name != "quats" and second_parameters[name].shape == values.shape
    }
    return replace(gaussians, **averages)  # type: ignore[arg-type]


class ColorSmoother:
    """Averages each base color with those of its nearest neighbors, in any asset with the geometry of `gaussians`.

    It leaves out the Gaussians that `cameras` do not show, which are most of a large scene.
    """

    def __init__(self, gaussians: Gaussians, cameras: Sequence[Camera]) -> None:
        visible_ids = [compute_blend_weights(gaussians, camera).gaussian_ids for camera in cameras]
        self._gaussian_ids = torch.cat(visible_ids).unique()  # [V]
        queries = gaussians.means[self._gaussian_ids].cpu().numpy()
        _, neighbor_ids = find_nearest(queries, gaussians.means.cpu().numpy(), _SMOOTHING_NEIGHBOR_COUNT)
        self._neighbor_ids = torch.from_numpy(neighbor_ids).to(gaussians.device)  # [V, K]

    def smooth_colors(self, gaussians: Gaussians) -> Gaussians:
        """Return `gaussians` with the smoothed colors."""
        mean_colors = gaussians.base_colors[self._neighbor_ids].mean(1)  # [V, 3]
        return replace(gaussians, base_colors=gaussians.base_colors.index_copy(0, self._gaussian_ids, mean_colors))


def refit_gaussians(gaussians: Gaussians, cameras: Sequence[Camera], step_count: int, loop: TrainingLoop) -> Gaussians:
    """Train new Gaussians on renders of `gaussians`. They start near the old ones, which avoids a long training."""
    target_images = []
    color_sums = torch.zeros_like(gaussians.base_colors)  # [N, 3]
    weight_sums = torch.zeros_like(gaussians.base_colors[:, :1])  # [N, 1]
    for camera in cameras:
        view = compute_blend_weights(gaussians, camera)
        image = view.render_image().clamp(0, 1)
        target_images.append(image)
        color_sums[view.gaussian_ids] += view.backproject(image)
        weight_sums[view.gaussian_ids] += view.backproject(view.alpha)

    rng = np.random.default_rng(0)
    jitter = torch.from_numpy(rng.normal(0, _REFIT_JITTER_SIGMA, (3, len(gaussians)))).to(color_sums)
    displacements = (gaussians.compute_scaled_axes() * jitter).sum(1).T  # [N, 3]
    initial_gaussians = replace(
        drop_sh(gaussians),
        means=gaussians.means + displacements,
        base_colors=color_sums / weight_sums.clamp_min(_MIN_WEIGHT_SUM),
    )
    state = EditState.from_gaussians(initial_gaussians)
    fitting = GaussianFittingPhase(state, cameras, target_images, None, step_count, rng, anchored=False)
    loop.run_nested(fitting)
    return fitting.state.gaussians
