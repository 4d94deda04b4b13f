"""Detection of lines of text, which may be as scattered as a texture but must stay where it was painted."""

import logging
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from .atlas import compute_residual
from .filters import compute_local_mean, compute_max_norm, dilate_mask, erode_mask
from .observation import MIN_PIXEL_WEIGHT, Observation

logger = logging.getLogger(__name__)

_MIN_MARK_CONTRAST = 0.12
_INK_WINDOW = 5  # pixels: a mark ends where its contrast falls to half of the maximum in this window
_MIN_GLYPH_AREA = 10  # pixels
_MIN_GLYPH_SPREAD = 1.5  # This is 1 for a disc, less for a straight line, and higher for a curved or branched stroke.
_MAX_GLYPH_SIZE = 0.06  # the standard deviation along the minor axis, relative to the asset's width
_MIN_GLYPH_FRACTION = 0.4  # of the marks' area
_DENSITY_SIGMA = 12  # pixels
_ROW_ANGLES = np.radians(np.arange(0, 180, 1.5))
_MIN_ROW_CONTRAST = 5  # A texture without a direction has under 2, or under 4 on a thin asset.
_INK_MARGIN = 2  # pixels of antialiasing and chroma subsampling
_INPAINTING_SIGMA = 6  # pixels
_PIXEL_VARIANCE = 1 / 12


def _measure_glyph_fraction(marks: Tensor, asset_width: float) -> float:
    """Return the fraction of `marks` [h, w] in components that are small and made of thin, bent strokes."""
    component_map = ndimage.label(marks.numpy(), np.ones((3, 3)))[0]
    component_ids = component_map[marks.numpy()] - 1
    areas = np.bincount(component_ids)

    def compute_means(values: np.ndarray) -> np.ndarray:
        return np.bincount(component_ids, values) / areas

    y, x = (values - compute_means(values)[component_ids] for values in marks.numpy().nonzero())
    covariances = np.stack([compute_means(product) for product in (x * x, x * y, x * y, y * y)], axis=1)
    minor_sigmas = np.sqrt(np.linalg.eigvalsh(covariances.reshape(-1, 2, 2))[:, 0] + _PIXEL_VARIANCE)
    gradients = np.gradient(np.pad(marks.numpy(), 1).astype(np.float32))
    edge_lengths = np.hypot(*gradients)[1:-1, 1:-1]
    perimeters = np.bincount(ndimage.maximum_filter(component_map, 3).ravel(), edge_lengths.ravel(), len(areas) + 1)[1:]
    is_glyph = (areas >= _MIN_GLYPH_AREA) & (minor_sigmas < _MAX_GLYPH_SIZE * asset_width)
    is_glyph &= minor_sigmas * perimeters > _MIN_GLYPH_SPREAD * areas
    return float(areas[is_glyph].sum() / areas.sum())


def _measure_row_contrast(marks: Tensor, mask: Tensor) -> float:
    """Return the largest variance of the projection profile of `marks` [h, w], relative to that at a typical angle."""
    deviations = (marks.float() - compute_local_mean(marks.float(), mask, _DENSITY_SIGMA))[mask].numpy()
    y, x = mask.numpy().nonzero()
    offset = sum(mask.shape)
    profiles = (
        np.bincount((x * np.sin(angle) + y * np.cos(angle) + offset).astype(int), deviations) for angle in _ROW_ANGLES
    )
    energies = [np.square(profile).sum() for profile in profiles]
    return float(max(energies) / max(np.median(energies), 1))


def remove_lettering(observation: Observation, image: Tensor) -> Observation:
    """Inpaint what the target adds to `image` [h, w, 3], if that is lettering. Otherwise return `observation` itself.

    Lettering lies in rows, unlike rust or cracks. Much of it is glyphs, unlike stripes or a grid of dots.
    """
    mask = observation.weights > MIN_PIXEL_WEIGHT
    residual = compute_residual(observation.target, image)
    magnitudes = compute_max_norm(residual) * mask
    peaks = torch.from_numpy(ndimage.maximum_filter(magnitudes.numpy(), _INK_WINDOW))
    ink_mask = (magnitudes > peaks / 2) & (peaks > _MIN_MARK_CONTRAST)
    marks = ink_mask & erode_mask(mask & ~observation.occlusion_mask, 1)  # Misalignment leaves lines at the edges.
    if not marks.any():
        return observation
    glyph_fraction = _measure_glyph_fraction(marks, float(mask.sum()) ** 0.5)
    row_contrast = _measure_row_contrast(ink_mask, mask)
    logger.debug("The marks have a glyph fraction of %.2f and a row contrast of %.1f.", glyph_fraction, row_contrast)
    if glyph_fraction < _MIN_GLYPH_FRACTION or row_contrast < _MIN_ROW_CONTRAST:
        return observation
    covered_mask = dilate_mask(ink_mask, _INK_MARGIN)
    inpainted = image + compute_local_mean(residual, mask & ~covered_mask, _INPAINTING_SIGMA)
    return replace(observation, target=torch.where(covered_mask[..., None], inpainted.clamp(0, 1), observation.target))
