"""The 3D update with Splatward's anchors and learning rates, and with those of GaussianEditor's example scripts.

The true edit maps each Gaussian's color. The fit sees it either exactly, or with another tint and shift in each view,
as an editor returns it. The result is compared with the true edit on held-out views, at twice the resolution.
"""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from tests.helpers import tiny_editor
from torch import Tensor

from splatward.editing import gaussian_fitting
from splatward.editing.state import EditState
from splatward.engine.phase import run_phases
from splatward.ops.metrics import compute_psnr
from splatward.rendering import Gaussians, render
from splatward_core import Camera, create_automatic_rig, read_splats

from .tables import print_header, print_row

SCRIPT_ANCHOR_FACTOR = 0.05
SCRIPT_RATE_FACTOR = 5  # of the positions and the colors
COLOR_KEYS = ("colours", "rest")
TINT_STD = 0.1
PALETTE = (torch.tensor([0.3, 0.1, 0.05]), torch.tensor([1.0, 0.8, 0.3]))


@contextmanager
def use_script_values() -> Iterator[None]:
    """Give the fit weaker anchors, none on the colors or on the newest Gaussians, and higher learning rates."""
    configs = {
        key: config._replace(
            learning_rate=config.learning_rate * (SCRIPT_RATE_FACTOR if key in ("means", *COLOR_KEYS) else 1),
            anchor_loss_weight=0 if key in COLOR_KEYS else SCRIPT_ANCHOR_FACTOR * config.anchor_loss_weight,
        )
        for key, config in gaussian_fitting._PARAMETER_CONFIGS.items()
    }
    round_class = gaussian_fitting._DensificationRound

    def create_round(state: EditState, anchors: Gaussians, weights: Tensor, scene_scale: float) -> object:
        is_newest = weights < weights.max().clamp_max(gaussian_fitting._ANCHOR_WEIGHT_GROWTH)
        return round_class(state, anchors, weights.masked_fill(is_newest, 0), scene_scale)

    with mock.patch.multiple(gaussian_fitting, _PARAMETER_CONFIGS=configs, _DensificationRound=create_round):
        yield


def perturb_view(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Return `image` [H, W, 3] with a random tint, and shifted by up to one pixel along each axis."""
    tint = torch.from_numpy(rng.normal(1, TINT_STD, 3)).float()
    return (tint * image.roll(rng.integers(-1, 2, 2).tolist(), dims=(0, 1))).clamp(0, 1)


@torch.no_grad()
def render_rgba(gaussians: Gaussians, cameras: Sequence[Camera]) -> Tensor:
    """Return the views [V, H, W, 4]."""
    return torch.stack([torch.cat(render(gaussians, camera), dim=2).clamp(0, 1) for camera in cameras])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path)
    parser.add_argument("--resolution", type=int, default=48)
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    splats = read_splats(arguments.scene)
    original = Gaussians.from_splats(splats)
    edited = replace(original, base_colors=tiny_editor.apply_reference_edit(original.base_colors, *PALETTE))
    rig = create_automatic_rig(splats)
    cameras = [camera.with_resolution(arguments.resolution) for camera in rig.training]
    held_out_cameras = [camera.with_resolution(2 * arguments.resolution) for camera in rig.held_out]
    expected = render_rgba(edited, held_out_cameras)
    exact_targets = list(render_rgba(edited, cameras)[..., :3])
    rng = np.random.default_rng(0)
    conditions = {"exact": exact_targets, "inconsistent": [perturb_view(image, rng) for image in exact_targets]}

    def measure_fit(targets: Sequence[Tensor]) -> list[str]:
        state = EditState.from_gaussians(original)
        rng = np.random.default_rng(0)
        phase = gaussian_fitting.GaussianFittingPhase(state, cameras, targets, None, arguments.steps, rng)
        run_phases([phase])
        squared_errors = (render_rgba(phase.state.gaussians, held_out_cameras) - expected).square()
        return [f"{compute_psnr(errors):.1f}" for errors in squared_errors.split(3, dim=3)]

    print_header("views", "values", "color, dB", "alpha, dB")
    for name, targets in conditions.items():
        print_row(name, "Splatward's", *measure_fit(targets))
        with use_script_values():
            print_row(name, "the scripts'", *measure_fit(targets))


if __name__ == "__main__":
    main()
