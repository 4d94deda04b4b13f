"""Edits whose result is known on every surface, and looks that are made in 2D as an artist would make them."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from torch import Tensor

from splatward.ops.image import LUMA_WEIGHTS, to_pil_image
from splatward.rendering import Gaussians
from splatward_core.scene.spherical_harmonics import evaluate_sh_rest_basis

# Maps colors [..., 3] at positions [..., 3] to new colors. The positions are z-up, with heights from 0 to 1.
ColorEdit = Callable[[Tensor, Tensor], Tensor]

BRONZE_STOPS = ((0.06, 0.03, 0.01), (0.35, 0.19, 0.07), (0.66, 0.43, 0.18), (0.95, 0.8, 0.5))
PATINA_COLOR = (0.25, 0.6, 0.5)
PART_TINT = (0.25, 0.45, 1.0)
PART_HEIGHT = 0.72
HUE_DEGREES = 120
SATURATION_RAMP = (0.04, 0.14)
WAVE_COUNT = 64
TEXTURE_FREQUENCY = 55  # radians per height of the asset
DIRECTION_COUNT = 128


def apply_gradient_map(colors: Tensor, positions: Tensor | None = None) -> Tensor:
    """Map the luma of `colors` to bronze."""
    luma = (colors @ torch.tensor(LUMA_WEIGHTS)).numpy()
    levels = np.linspace(0, 1, len(BRONZE_STOPS))
    return torch.from_numpy(
        np.stack([np.interp(luma, levels, stops) for stops in np.transpose(BRONZE_STOPS)], -1)
    ).float()


def rotate_hue(colors: Tensor, positions: Tensor | None = None) -> Tensor:
    """Rotate the hue of the saturated `colors` about the gray axis, and keep the others."""
    gray = colors.mean(-1, keepdim=True)
    chroma = colors - gray
    start, end = SATURATION_RAMP
    amount = ((chroma.norm(dim=-1, keepdim=True) - start) / (end - start)).clamp(0, 1)
    perpendicular = torch.linalg.cross(torch.full_like(chroma, 3**-0.5), chroma)
    angle = math.radians(HUE_DEGREES)
    return colors.lerp(gray + chroma * math.cos(angle) + perpendicular * math.sin(angle), amount).clamp_min(0)


def recolor_top(colors: Tensor, positions: Tensor) -> Tensor:
    """Tint the top part of the asset, such as a head, and keep its shading."""
    tinted = (0.15 + 0.85 * colors @ torch.tensor(LUMA_WEIGHTS))[..., None] * torch.tensor(PART_TINT)
    return torch.where(positions[..., 2:] > PART_HEIGHT, tinted, colors)


def add_patina(colors: Tensor, positions: Tensor) -> Tensor:
    """Map `colors` to bronze, with green blotches from a solid noise."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.nn.functional.normalize(torch.randn(3, WAVE_COUNT, generator=generator), dim=0)
    frequencies = TEXTURE_FREQUENCY * (0.6 + 1.4 * torch.rand(WAVE_COUNT, generator=generator) ** 2)
    phases = 2 * math.pi * torch.rand(WAVE_COUNT, generator=generator)
    noise = (positions @ (directions * frequencies) + phases).sin().sum(-1, keepdim=True) * (2 / WAVE_COUNT) ** 0.5
    return apply_gradient_map(colors).lerp(torch.tensor(PATINA_COLOR), (noise - 0.1).clamp(0, 0.8))


EDITS: dict[str, ColorEdit] = {
    "gradient map": apply_gradient_map,
    "hue": rotate_hue,
    "part": recolor_top,
    "texture": add_patina,
}


def normalize_positions(gaussians: Gaussians, z_up_rotation: np.ndarray) -> Tensor:
    """Return z-up positions [N, 3], scaled so that the heights of nearly all Gaussians span 0 to 1."""
    positions = gaussians.means @ torch.from_numpy(z_up_rotation).float().T
    bottom, top = np.quantile(positions[:, 2].numpy(), (0.01, 0.99))
    return (positions - torch.tensor([0, 0, bottom]).float()) / float(top - bottom)


def apply_edit(gaussians: Gaussians, edit: ColorEdit, positions: Tensor) -> Gaussians:
    """Apply `edit` to the color that each Gaussian shows in random directions, and fit the SH to the result."""
    rest_count = gaussians.sh_rest.shape[1]
    basis = torch.ones(1, 1)
    if rest_count:
        directions = torch.randn(3, DIRECTION_COUNT, generator=torch.Generator().manual_seed(0))
        rest_basis = evaluate_sh_rest_basis(*torch.nn.functional.normalize(directions, dim=0), rest_count)
        basis = torch.stack([torch.ones(DIRECTION_COUNT), *rest_basis], dim=1)
    coefficients = torch.cat([gaussians.base_colors[:, None], gaussians.sh_rest], dim=1)
    inverse_basis = torch.linalg.pinv(basis)
    for block, block_positions in zip(coefficients.split(4096), positions.split(4096), strict=True):
        colors = basis @ block
        edited = edit(colors.clamp_min(0), block_positions[:, None])
        block += inverse_basis @ torch.where(edited == colors.clamp_min(0), 0, edited - colors)
    return replace(gaussians, base_colors=coefficients[:, 0], sh_rest=coefficients[:, 1:])


def find_innermost_pixel(mask: Tensor) -> tuple[int, int]:
    """Return the pixel (x, y) of `mask` [H, W] that is farthest from its boundary."""
    distances = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    y, x = np.unravel_index(distances.argmax(), distances.shape)
    return int(x), int(y)


def paint_test_pattern(image: Tensor, x: int, y: int) -> Image.Image:
    """Return `image` [H, W, 3] with a disc and two lines of text around the pixel (x, y)."""
    painted_image = to_pil_image(image)
    draw = ImageDraw.Draw(painted_image)
    draw.ellipse((x - 22, y - 46, x + 22, y - 2), fill=(225, 25, 40))
    draw.text((x, y + 14), "SPLAT", fill=(255, 235, 40), font_size=26, anchor="mm")
    draw.text((x, y + 37), "ward 42", fill=(10, 30, 140), font_size=17, anchor="mm")
    return painted_image


def _create_noise(image: Tensor, sigma: float, seed: int = 0) -> Tensor:
    """Return smooth noise [H, W, 1] of unit variance."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(image.shape[:2]), sigma)
    return torch.from_numpy(noise / noise.std()).float()[..., None]


def _add_logo(image: Tensor, alpha: Tensor) -> Tensor:
    return torch.from_numpy(np.array(paint_test_pattern(image, *find_innermost_pixel(alpha[..., 0] > 0.9)))) / 255


def _get_row_mask(alpha: Tensor, start: float, end: float) -> Tensor:
    """Return the rows [H, 1, 1] between two fractions of the asset's area."""
    fractions = alpha.sum((1, 2)).cumsum(0) / alpha.sum()
    return ((fractions > start) & (fractions < end))[:, None, None]


def _add_patch(image: Tensor, alpha: Tensor) -> Tensor:
    x, y = find_innermost_pixel(alpha[..., 0] > 0.9)
    distances = (torch.arange(len(image))[:, None] - y).square() + (torch.arange(image.shape[1]) - x).square()
    is_inside = distances < distances[alpha[..., 0] > 0.9].float().quantile(0.4)
    return torch.where(is_inside[..., None], torch.tensor([0.1, 0.3, 0.8]) * alpha, image)


def _gild(image: Tensor, alpha: Tensor) -> Tensor:
    """Apply a gradient map to the render, with grain and stronger highlights."""
    luma = (image @ torch.tensor(LUMA_WEIGHTS)).numpy()
    highlights = torch.from_numpy(luma - ndimage.gaussian_filter(luma, 4)).clamp_min(0)[..., None] * alpha.pow(8)
    gilded = apply_gradient_map(image / alpha.clamp_min(1e-3)) + 0.6 * highlights
    return (gilded + 0.015 * _create_noise(image, 0.6)) * alpha


def _add_rust(image: Tensor, alpha: Tensor) -> Tensor:
    coverage = (2 * (_create_noise(image, 3) + 0.4 * _create_noise(image, 1, seed=1)) - 1.2).clamp(0, 0.85)
    return image.lerp(torch.tensor([0.55, 0.22, 0.08]) * alpha, coverage)


def _add_brushwork(image: Tensor, alpha: Tensor) -> Tensor:
    strokes = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(image.shape[:2]), (9, 1.5))
    return _gild(image, alpha) * (1 + 0.2 * torch.from_numpy(strokes / strokes.std()).float()[..., None])


# Each maps a render [H, W, 3] and its alpha [H, W, 1] to a GT image, and says whether that should reach the far side.
PAINTINGS: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], bool]] = {
    "lettering": (_add_logo, False),
    "patch": (_add_patch, False),
    "stripe": (
        lambda image, alpha: image.where(~_get_row_mask(alpha, 0.3, 0.45), torch.tensor([0.9, 0.1, 0.1]) * alpha),
        False,
    ),
    "gilding": (_gild, True),
    "gilding and lettering": (lambda image, alpha: _add_logo(_gild(image, alpha), alpha), True),
    "subtle grade": (lambda image, alpha: image * torch.tensor([1.05, 1, 0.93]), True),
    "rust": (_add_rust, True),
    "brushwork": (_add_brushwork, True),
}
