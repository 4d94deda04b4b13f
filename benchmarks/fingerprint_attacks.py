"""What a recipient might do to a fingerprinted copy. Each function returns the suspect file's Gaussians."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from splatward.editing.gaussian_fitting import GaussianFittingPhase
from splatward.editing.state import EditState
from splatward.models.vgg import load_vgg
from splatward.rendering import Gaussians, render, select_render_device
from splatward_core import POSITION_COLUMNS, EditSettings, Splats, create_automatic_rig, transform_splats
from splatward_core.scene.transforms import quats_to_matrices

_LUMINANCE_WEIGHTS = (0.299, 0.587, 0.114)
_BRONZE = (1.1, 0.72, 0.35)
_INITIAL_OPACITY_LOGIT = -2.2  # an opacity of 0.1, as in 3DGS


def apply_similarity(splats: Splats, rng: np.random.Generator) -> Splats:
    """Mirror, rotate, scale, translate and reorder the Gaussians at random."""
    matrix = np.eye(4)
    matrix[:3, :3] = -Rotation.random(random_state=rng).as_matrix() * rng.uniform(0.3, 3)
    matrix[:3, 3] = rng.normal(size=3)
    return transform_splats(splats, matrix).take(rng.permutation(len(splats)))


def crop_to_fraction(splats: Splats, fraction: float, rng: np.random.Generator) -> Splats:
    """Keep the `fraction` of the Gaussians that lie nearest to a random one."""
    distances = np.linalg.norm(splats.positions - splats.positions[rng.integers(len(splats))], axis=1)
    return splats.take(distances <= np.quantile(distances, fraction))


def add_jitter(splats: Splats, scale_fraction: float, rng: np.random.Generator) -> Splats:
    """Move each Gaussian along each of its axes by normal noise of `scale_fraction` times its scale on that axis."""
    local_offsets = rng.normal(0, scale_fraction, (len(splats), 3)) * np.exp(splats.log_scales)
    offsets = np.einsum("nij,nj->ni", quats_to_matrices(splats.quats), local_offsets)
    return splats.with_columns(POSITION_COLUMNS, splats.file_positions + offsets)


def map_to_bronze(colors: Tensor) -> Tensor:
    """Return `colors` [..., 3] as shades of bronze."""
    return (colors @ colors.new_tensor(_LUMINANCE_WEIGHTS))[..., None] * colors.new_tensor(_BRONZE)


def _fit_gaussians(splats: Splats, initial: Gaussians, resolution: int, step_count: int, *, is_edit: bool) -> EditState:
    """Fit `initial` to the renders of `splats`. An edit has bronze targets, the perceptual loss and the anchors."""
    gaussians = Gaussians.from_splats(splats, initial.device)
    cameras = [camera.with_resolution(resolution) for camera in create_automatic_rig(splats).training]
    with torch.no_grad():
        targets = [render(gaussians, camera)[0].clamp(0, 1) for camera in cameras]
    perceptual = None
    if is_edit:
        targets = [map_to_bronze(target).clamp(0, 1) for target in targets]
        perceptual = load_vgg(EditSettings().perceptual)
    state = EditState.from_gaussians(initial)
    rng = np.random.default_rng(0)
    phase = GaussianFittingPhase(state, cameras, targets, perceptual, step_count, rng, anchored=is_edit)
    for _ in phase.iterate():
        pass
    return phase.state


def run_3d_update(splats: Splats, resolution: int, step_count: int) -> Splats:
    """Restyle the asset to bronze with the edit job's 3D update, in which every parameter is trained."""
    gaussians = Gaussians.from_splats(splats, select_render_device())
    return _fit_gaussians(splats, gaussians, resolution, step_count, is_edit=True).to_splats(splats, gaussians)


def retrain_from_renders(splats: Splats, resolution: int, step_count: int, gaussian_count: int) -> Splats:
    """Train new Gaussians on the asset's renders. They start as spheres at points that are drawn from its density."""
    rng = np.random.default_rng(0)
    parents = add_jitter(splats.take(rng.integers(len(splats), size=gaussian_count)), 1, rng)
    sampled = Gaussians.from_splats(parents, select_render_device())
    log_radius = float(sampled.log_scales.max(1).values.median()) + math.log(len(splats) / gaussian_count) / 2
    initial = replace(
        sampled,
        log_scales=torch.full_like(sampled.log_scales, log_radius),
        opacity_logits=torch.full_like(sampled.opacity_logits, _INITIAL_OPACITY_LOGIT),
    )
    return _fit_gaussians(splats, initial, resolution, step_count, is_edit=False).to_splats(parents, sampled)
