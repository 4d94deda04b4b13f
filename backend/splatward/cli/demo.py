"""The `demo` command: a generated scene, and a draft of its protection."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from splatward_core import ProgressCallback, Splats, SplatwardError, read_splats, write_splats
from splatward_core.files import PathLike, check_path

from ..api import protect
from ..execution.dispatch import Result
from ..jobs.common.provenance import is_unmodified_output

_GOLDEN_ANGLE_FACTOR = 3 - np.sqrt(5)  # times π
_DERIVATIVE_STEP = 1e-4
_RELATIVE_SCALES = (0.7, 0.7, 0.1)  # of the spacing between Gaussians
_LOG_SCALE_NOISE = 0.1
_OPACITY_LOGIT = 2.0
_BAND_COLOR = (0.7, 0.36, 0.2)
_VINE_COLOR = (0.13, 0.25, 0.55)
_GLAZE_COLOR = (0.84, 0.8, 0.7)
_AMBIENT_INTENSITY = 0.78
_DIFFUSE_INTENSITY = 0.22
_LIGHT_DIRECTION = (0.5, -0.7, -0.5)
_COLOR_NOISE = 0.025
_COMPARISON_TOLERANCE = 1e-5  # numpy's sines differ in their last bits between machines


def _compute_radii(heights: np.ndarray) -> np.ndarray:
    """Return the vase's profile at `heights` from 0 to 1."""
    return 0.24 + 0.12 * np.sin(6.6 * heights - 0.7) - 0.03 * heights


def _compute_albedos(heights: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return the colors [N, 3] of the vase's pattern: bands, and vines on a plain glaze."""
    is_vine = np.sin(7 * angles + 4 * np.sin(18 * heights)) * np.sin(22 * heights) > 0.45
    is_band = (np.abs(heights - 0.5) > 0.42) | (np.abs(heights - 0.68) < 0.02)
    return np.where(is_band[:, None], _BAND_COLOR, np.where(is_vine[:, None], _VINE_COLOR, _GLAZE_COLOR))


def create_vase(count: int = 40_000, seed: int = 0) -> Splats:
    """Return a glazed vase of `count` flat Gaussians on a Fibonacci spiral. It is one unit tall, with -Y up."""
    rng = np.random.default_rng(seed)
    heights = (np.arange(count) + 0.5) / count
    angles = np.arange(count) * np.pi * _GOLDEN_ANGLE_FACTOR
    radii = _compute_radii(heights)
    radius_derivatives = (_compute_radii(heights + _DERIVATIVE_STEP) - radii) / _DERIVATIVE_STEP
    arc_lengths = np.hypot(1, radius_derivatives)  # of the profile, for each unit of height

    positions = np.stack([radii * np.cos(angles), 0.5 - heights, radii * np.sin(angles)], axis=1)
    normals = np.stack([np.cos(angles), radius_derivatives, np.sin(angles)], axis=1) / arc_lengths[:, None]
    # This is the shortest rotation from +Z, each Gaussian's thin axis, to its normal. It is never all zeros.
    quats = np.stack([1.0001 + normals[:, 2], -normals[:, 1], normals[:, 0], np.zeros(count)], axis=1)
    spacings = np.sqrt(2 * np.pi * radii * arc_lengths / count)
    log_scales = np.log(spacings[:, None] * _RELATIVE_SCALES) + rng.normal(0, _LOG_SCALE_NOISE, (count, 3))

    shading = _AMBIENT_INTENSITY + _DIFFUSE_INTENSITY * normals @ _LIGHT_DIRECTION
    colors = _compute_albedos(heights, angles) * shading[:, None] + rng.normal(0, _COLOR_NOISE, (count, 1))
    return Splats.from_arrays(positions, quats, log_scales, np.full(count, _OPACITY_LOGIT), colors)


def _has_same_rows(path: Path, expected: Splats) -> bool:
    try:
        actual = read_splats(path)
    except SplatwardError:
        return False
    if len(actual) != len(expected) or actual.column_names != expected.column_names:
        return False
    return all(
        np.allclose(actual.rows[name], expected.rows[name], atol=_COMPARISON_TOLERANCE)
        for name in expected.column_names
    )


def _create_overwrite_error(path: Path) -> SplatwardError:
    return SplatwardError(f"{path} is not the demo's own file, and would be lost: choose another directory with -o.")


def run_demo(output_directory: PathLike, on_progress: ProgressCallback | None = None) -> Result:
    """Write the vase, a draft of its protection and a comparison image. An earlier demo's files are reused."""
    check_path(output_directory)
    scene_path = Path(output_directory, "vase.ply")
    draft_path = Path(output_directory, "vase-draft.ply")
    comparison_path = Path(output_directory, "comparison.png")
    if comparison_path.exists() and not is_unmodified_output(comparison_path):
        raise _create_overwrite_error(comparison_path)
    if not scene_path.exists():
        write_splats(create_vase(), scene_path)
    elif not _has_same_rows(scene_path, create_vase()):
        raise _create_overwrite_error(scene_path)
    result = protect(scene_path, draft_path, picture=comparison_path, progress=on_progress, draft=True)
    return replace(result, files=[scene_path, *result.files])
