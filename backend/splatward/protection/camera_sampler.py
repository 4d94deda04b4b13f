"""Random training cameras near the input cameras. A perturbation that is fitted to fixed views fails between them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from splatward_core.scene.camera import Camera
from splatward_core.scene.camera_rig import compute_focus_point

from ..planning.visible_surface import VisibleSurface

_ASSET_BOUNDS_QUANTILES = (0.01, 0.99)  # of the projected points, so that outliers do not widen the asset's bounds
_MAX_CLEARANCE_FRACTION = 0.6  # the jitter moves a camera at most this part of the way to the nearest surface


class _JitteredView(NamedTuple):
    camera: Camera  # orbited and zoomed at random
    base_camera: Camera  # the input camera that it comes from, at the training resolution
    points: np.ndarray  # [P, 3] on the surfaces of that camera


@dataclass
class CameraSampler:
    """Draws jittered copies of `cameras`, using each once per epoch in random order."""

    cameras: Sequence[Camera]  # each sees some of the `surface_points`
    surface_points: np.ndarray  # [M, 3]
    resolution: int  # the longer side of an uncropped view, in pixels
    vae_scale_factor: int  # each side of a view is a multiple of it
    rng: np.random.Generator
    max_crop_size: int = 256  # pixels: a larger view is cropped, which bounds the memory of a step
    grid_size: int = 2  # tiles per side of a batch of tiles, each from a different view
    other_resolutions: Sequence[int] = ()  # a random view has one of these as often as it has `resolution`
    jitter_degrees: float = 8.0  # the maximum orbit in azimuth and in elevation
    zoom_range: tuple[float, float] = (0.9, 1.25)
    remaining_camera_indices: list[int] = field(default_factory=list)  # in the current epoch
    # If it is set, it replaces `surface_points`, among which a frustum can't tell those behind a wall.
    find_surface: Callable[[Camera], VisibleSurface] | None = None

    def set_remaining_camera_indices(self, indices: Sequence[int]) -> None:
        """Restore the current epoch from a checkpoint."""
        if not set(indices) <= set(range(len(self.cameras))):
            raise ValueError(f"indices={indices} are not all indices of the {len(self.cameras)} cameras.")
        self.remaining_camera_indices = list(indices)

    def sample_camera(self) -> Camera:
        """Return a new random camera, cropped to at most `max_crop_size`."""
        view = self._sample_view(self.zoom_range)
        return self._crop_randomly(view.camera, view.points, self._compute_crop_size(view.base_camera))

    def sample_tile_cameras(self, zoom_range: tuple[float, float]) -> list[Camera]:
        """Return `grid_size`² crops of new views. The asset fills them, and together they have the size of one crop."""
        views = [self._sample_view(zoom_range) for _ in range(self.grid_size**2)]
        batch_size = self._compute_crop_size(views[0].base_camera)
        latent_size = np.maximum(batch_size // (self.grid_size * self.vae_scale_factor), 1)
        tile_size = latent_size * self.vae_scale_factor
        return [self._crop_randomly(view.camera, view.points, tile_size, within_asset=True) for view in views]

    def select_fixed_cameras(self, count: int) -> list[Camera]:
        """Return up to `count` evenly spaced input cameras without jitter. A large view gives a new crop each time."""
        needs_crop = self.resolution > self.max_crop_size
        if not needs_crop:
            count = min(count, len(self.cameras))
        selected = []
        for index in range(count):
            input_camera = self.cameras[index * len(self.cameras) // count]
            camera = input_camera.with_resolution(self.resolution, self.vae_scale_factor)
            if needs_crop:
                points = self.get_surface(input_camera).points
                camera = self._crop_randomly(camera, points, self._compute_crop_size(camera))
            selected.append(camera)
        return selected

    def get_surface(self, camera: Camera) -> VisibleSurface:
        """Return the points that `camera` may show, and how far it is from the nearest surface."""
        if self.find_surface is None:
            return VisibleSurface(self.surface_points, clearance=math.inf)
        return self.find_surface(camera)

    def _jitter_camera(self, camera: Camera, surface: VisibleSurface) -> Camera:
        """Orbit `camera` at random around its focus point, by an angle that keeps it clear of the surfaces."""
        pivot = compute_focus_point(camera, surface.points)
        if pivot is None:
            return camera
        max_radians = _MAX_CLEARANCE_FRACTION * surface.clearance / np.linalg.norm(pivot - camera.position)
        max_degrees = min(self.jitter_degrees, math.degrees(max_radians) / math.sqrt(2))  # on each of two axes
        jittered_camera = camera.with_orbit(pivot, *self.rng.uniform(-max_degrees, max_degrees, 2))
        return jittered_camera if jittered_camera.compute_frustum_mask(surface.points).any() else camera

    def _sample_view(self, zoom_range: tuple[float, float]) -> _JitteredView:
        if not self.remaining_camera_indices:
            self.remaining_camera_indices = self.rng.permutation(len(self.cameras)).tolist()
        input_camera = self.cameras[self.remaining_camera_indices.pop()]
        surface = self.get_surface(input_camera)
        camera = self._jitter_camera(input_camera, surface)
        zoom = np.exp(self.rng.uniform(*np.log(zoom_range)))
        resolution = self.resolution
        if self.other_resolutions:
            resolution = int(self.rng.choice([resolution, *self.other_resolutions]))
        return _JitteredView(
            camera=camera.with_resolution(round(resolution * zoom)),
            base_camera=input_camera.with_resolution(self.resolution, self.vae_scale_factor),
            points=surface.points,
        )

    def _compute_crop_size(self, camera: Camera) -> np.ndarray:
        """Return the [width, height] of `camera`, limited to `max_crop_size`."""
        return np.minimum([camera.width, camera.height], self.max_crop_size)

    def _crop_randomly(
        self, camera: Camera, points: np.ndarray, crop_size: np.ndarray, *, within_asset: bool = False
    ) -> Camera:
        """Crop `camera` around one of `points` [P, 3]. The crop stays within the view, or the asset's bounds."""
        lower = np.array([0, 0])
        upper = np.array([camera.width, camera.height])
        visible_points = points[camera.compute_frustum_mask(points)]
        pixel_coordinates = camera.project(visible_points)[0]  # [P, 2]
        center = self.rng.choice(pixel_coordinates) if len(pixel_coordinates) else upper / 2
        if within_asset and len(pixel_coordinates):
            lower, upper = np.quantile(pixel_coordinates, _ASSET_BOUNDS_QUANTILES, axis=0)
        slack = upper - lower - crop_size  # negative on an axis where the crop is larger than the bounds
        corner = lower + (center - lower - crop_size / 2).clip(slack.clip(max=0), slack.clip(min=0))
        # The latent grid can have any sub-cell offset on an attacker's render.
        left, top = corner + self.rng.uniform(-0.5, 0.5, 2) * self.vae_scale_factor
        return camera.with_crop(left, top, *crop_size.tolist())
