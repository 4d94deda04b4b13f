"""Simulated edits of a render, and the changes of framing with which editors return it. The true warp is known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

Edit = Callable[[np.ndarray, np.random.Generator], np.ndarray]  # maps straight colors [H, W, 3] to new ones

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_BRONZE_STOPS = np.array([[0.08, 0.04, 0.02], [0.45, 0.26, 0.1], [0.8, 0.55, 0.25], [1, 0.93, 0.7]])
_GOLD_STOPS = np.array([[0.2, 0.1, 0], [0.9, 0.7, 0.2], [0.45, 0.3, 0.05], [1, 0.95, 0.6], [0.7, 0.5, 0.1]])
_PATINA_COLOR = (0.25, 0.6, 0.5)
_DRIFT_WAVE_COUNT = 4


def _create_noise(shape: tuple[int, ...], sigma: float, generator: np.random.Generator) -> np.ndarray:
    """Return smooth noise [H, W, 1] of unit variance."""
    noise = ndimage.gaussian_filter(generator.standard_normal(shape[:2]), sigma)
    return (noise / noise.std())[..., None]


def _apply_gradient_map(colors: np.ndarray, stops: np.ndarray) -> np.ndarray:
    luma = colors @ _LUMA_WEIGHTS
    return np.dstack([np.interp(luma, np.linspace(0, 1, len(stops)), channel) for channel in stops.T])


def _add_patina(colors: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    coverage = (_create_noise(colors.shape, 5, generator) + 0.5 * _create_noise(colors.shape, 1, generator)).clip(
        0, 0.9
    )
    return _apply_gradient_map(colors, _BRONZE_STOPS) * (1 - coverage) + coverage * _PATINA_COLOR


def _redraw(colors: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Replace the fine detail and the lighting, as a generative editor does."""
    smoothed = ndimage.median_filter(colors, (5, 5, 1))
    lighting = 1 + 0.2 * _create_noise(colors.shape, 25, generator)
    return _apply_gradient_map(smoothed, _BRONZE_STOPS) * lighting + 0.03 * _create_noise(colors.shape, 1, generator)


EDITS: dict[str, Edit] = {
    "logo": lambda colors, generator: colors,  # `edit_view` adds it
    "gradient map": lambda colors, generator: _apply_gradient_map(colors, _BRONZE_STOPS),
    "inversion": lambda colors, generator: 1 - colors,
    "gilding": lambda colors, generator: _apply_gradient_map(colors, _GOLD_STOPS),
    "patina": _add_patina,
    "redrawing": _redraw,
}
BACKGROUNDS = ("black", "white", "gradient", "shadow", "scene")


def _create_background(kind: str, alpha: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    height, width = alpha.shape[:2]
    if kind == "gradient":
        return np.linspace((0.2, 0.4, 0.8), (0.9, 0.9, 0.8), height)[:, None].repeat(width, axis=1)
    if kind == "shadow":
        shadow = ndimage.gaussian_filter(ndimage.shift(alpha[..., 0], (height / 30, width / 20), order=0), width / 60)
        return np.dstack([0.9 - 0.7 * shadow] * 3)
    if kind == "scene":
        regions = np.dstack([_create_noise(alpha.shape, width / 50, generator) > 0 for _ in range(3)])
        return 0.25 + 0.5 * regions + 0.05 * _create_noise(alpha.shape, 1, generator)
    return np.full((height, width, 3), float(kind == "white"))


def create_logo_mask(alpha: np.ndarray) -> np.ndarray:
    """Return the coverage [H, W, 1] of a word on the thickest part of the asset, whose `alpha` is [H, W, 1]."""
    distances = ndimage.distance_transform_edt(np.pad(alpha[..., 0] > 0.9, 1))
    row, column = np.unravel_index(distances.argmax(), distances.shape)
    mask = Image.new("L", alpha.shape[1::-1])
    ImageDraw.Draw(mask).text(
        (int(column), int(row)), "SOLD", 255, anchor="mm", font_size=len(alpha) / 20, stroke_width=1
    )
    return np.asarray(mask)[..., None] / 255 * (alpha > 0.9)


def edit_view(view: np.ndarray, edit: str, background: str, generator: np.random.Generator) -> np.ndarray:
    """Return the premultiplied `view` [H, W, 4] with one of `EDITS`, over one of `BACKGROUNDS`, as [H, W, 3]."""
    alpha = view[..., 3:]
    colors = EDITS[edit]((view[..., :3] / np.maximum(alpha, 1e-4)).clip(0, 1), generator)
    if edit == "logo":
        colors = colors + create_logo_mask(alpha) * ((0.9, 0.05, 0.6) - colors)
    return colors.clip(0, 1) * alpha + (1 - alpha) * _create_background(background, alpha, generator)


@dataclass(frozen=True)
class Framing:
    """How an image frames a view. Lengths are fractions of the view's sides."""

    zoom: float = 1
    shift: tuple[float, float] = (0, 0)
    canvas: tuple[float, float] = (1, 1)  # Below 1 it crops the zoomed view, and above 1 it pads it.
    resize: tuple[float, float] = (1, 1)  # of the canvas
    degrees: float = 0
    drift: float = 0  # the root mean square along each axis
    seed: int = 0

    def to_view_points(self, image_points: np.ndarray) -> np.ndarray:
        """Return the view coordinates [..., 2] of `image_points` [..., 2]. Both are normalized to the unit square."""
        cosine, sine = np.cos(np.radians(self.degrees)), np.sin(np.radians(self.degrees))
        points = ((image_points - 0.5) * self.canvas - self.shift) @ [[cosine, -sine], [sine, cosine]] / self.zoom
        generator = np.random.default_rng(self.seed)
        frequencies = generator.uniform(-2.5, 2.5, (2, _DRIFT_WAVE_COUNT))  # periods across the view
        phases = generator.random(_DRIFT_WAVE_COUNT)
        amplitudes = generator.choice([-1, 1], (_DRIFT_WAVE_COUNT, 2)) * self.drift * np.sqrt(2 / _DRIFT_WAVE_COUNT)
        return 0.5 + points + np.sin(2 * np.pi * (points @ frequencies + phases)) @ amplitudes

    def apply(self, image: np.ndarray, padding: float = 1) -> Image.Image:
        """Return `image` [H, W, 3] in this framing. `padding` is the gray level where there is no image."""
        view_size = np.array(image.shape[1::-1])
        width, height = np.round(view_size * self.canvas * self.resize).astype(int)
        image_points = np.dstack(np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height))
        view_points = self.to_view_points(image_points)
        coordinates = (view_points * view_size - 0.5).transpose(2, 0, 1)[::-1]
        pixels = np.dstack(
            [ndimage.map_coordinates(image[..., index], coordinates, mode="nearest") for index in range(3)]
        )
        is_outside_canvas = (np.abs(image_points - 0.5) * self.canvas > 0.5).any(axis=2)
        is_outside_view = (np.abs(view_points - 0.5) > 0.5).any(axis=2)
        pixels[is_outside_canvas | is_outside_view] = padding
        return Image.fromarray((255 * pixels.clip(0, 1)).round().astype(np.uint8))


FRAMINGS = {
    "unchanged": Framing(),
    "zoomed 3%, shifted, padded to 3:2": Framing(zoom=1.03, shift=(0.013, -0.009), canvas=(1.5, 1)),
    "stretched to 1024×992": Framing(resize=(2, 1.9375)),
    "stretched to 3:2, zoomed 5%": Framing(zoom=1.05, resize=(1.5, 1)),
    "cropped to 60% × 50%": Framing(shift=(0.04, 0.03), canvas=(0.6, 0.5), resize=(1.7, 1.7)),
    "reduced to 60%, rotated 2°": Framing(zoom=0.6, shift=(-0.1, 0.05), degrees=2),
    "drift of 2 px": Framing(zoom=1.015, drift=2 / 512),
}
