"""The scene that an editing job works on, and the choice of its views."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from splatward_core import Camera, Splats, SplatwardError
from splatward_core.scene.camera_rig import ASSET_NOT_VISIBLE_MESSAGE, sample_surface_points

from ..planning.cache import load_automatic_rig
from ..rendering import Gaussians, render

_MIN_ALL_SIDES_CAMERA_COUNT = 8  # fewer cameras cannot show an asset from every side
_DETAIL_CANDIDATE_COUNT = 24  # the views among which the most detailed one is chosen
_THUMBNAIL_RESOLUTION = 64  # pixels


@dataclass
class EditScene:
    """An asset with its cameras, and the GT view that the user works from."""

    splats: Splats
    gaussians: Gaussians
    cameras: list[Camera]  # in the order in which the `render` job numbers them
    rig_kind: str  # the `rig` setting
    gt_view: int | None  # None if the user gave none
    plan_directory: Path | None = None  # as in `load_plan`
    detection_camera: Camera | None = None  # the view in which a selection's words were found

    @cached_property
    def _surface_points(self) -> np.ndarray:
        return sample_surface_points(self.splats)

    @cached_property
    def _nonempty_view_indices(self) -> list[int]:
        indices = [index for index, camera in enumerate(self.cameras) if self.is_visible_from(camera)]
        if not indices:
            raise SplatwardError(ASSET_NOT_VISIBLE_MESSAGE)
        return indices

    def is_visible_from(self, camera: Camera) -> bool:
        """Return whether any part of the asset is in the frustum of `camera`."""
        return bool(camera.compute_frustum_mask(self._surface_points).any())

    def check_view(self, index: int) -> None:
        """Raise a SplatwardError if the view `index` either does not exist or does not see the asset."""
        if index >= len(self.cameras):
            raise SplatwardError(f"There is no view {index}: the views are numbered 0 to {len(self.cameras) - 1}.")
        if not self.is_visible_from(self.cameras[index]):
            raise SplatwardError(f"The GT view does not see the asset (gt_view={index}): choose another.")

    def set_gt_camera(self, camera: Camera) -> None:
        """Make `camera` the GT view, and append it to `cameras` if it is not one of them."""
        if camera not in self.cameras:
            self.cameras = [*self.cameras, camera]
        self.gt_view = self.cameras.index(camera)

    def get_required_gt_camera(self, input_description: str) -> Camera:
        """Return the camera for an input that is given in pixels. It is never guessed among several."""
        if self.gt_view is None and len(self.cameras) > 1:
            raise SplatwardError(f"{input_description} needs the number of its view (--gt-view).")
        return self.cameras[self.gt_view or 0]

    def select_gt_view(self) -> int:
        """Return `gt_view` if it is given, and otherwise the view with the most detail."""
        if self.gt_view is not None:
            return self.gt_view
        candidates = self.sample_farthest_cameras(self._nonempty_view_indices[0], _DETAIL_CANDIDATE_COUNT)
        return self.cameras.index(max(candidates, key=self._compute_detail))

    def select_part_camera(self) -> Camera:
        """Return a camera that shows the selected part."""
        return self.detection_camera or self.cameras[self.select_gt_view()]

    def sample_farthest_cameras(self, first_index: int, count: int, *, cover_all_sides: bool = False) -> list[Camera]:
        """Return up to `count` cameras that see the asset, by farthest point sampling from view `first_index`.

        With `cover_all_sides`, the automatic rig supplements too few cameras.
        """
        candidates = [self.cameras[index] for index in self._nonempty_view_indices if index != first_index]
        if cover_all_sides and len(candidates) + 1 < _MIN_ALL_SIDES_CAMERA_COUNT:
            candidates += load_automatic_rig(self.splats, self.rig_kind, self.plan_directory).training
        selected = [self.cameras[first_index]]
        min_distances = np.full(len(candidates), np.inf)  # from each candidate to the selected cameras
        for _ in range(min(count - 1, len(candidates))):
            distances = [np.linalg.norm(camera.position - selected[-1].position) for camera in candidates]
            min_distances = np.minimum(min_distances, distances)
            farthest_index = int(min_distances.argmax())
            selected.append(candidates[farthest_index])
            min_distances[farthest_index] = -1
        return selected

    @torch.no_grad()
    def _compute_detail(self, camera: Camera) -> float:
        """Return the mean absolute difference between horizontally adjacent pixels of a thumbnail."""
        image = render(self.gaussians, camera.with_resolution(_THUMBNAIL_RESOLUTION))[0].clamp(0, 1)
        return float(image.diff(dim=1).abs().mean())
