"""The read-only input of every report section."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from splatward_core import Camera, EvaluateSettings
from splatward_core.formats.comfyui_workflow import Workflow
from splatward_core.formats.prompts import EditPrompt
from splatward_core.scene.camera_rig import CameraRig

from ..engine.progress import ProgressReporter
from ..rendering import Gaussians
from .alignment import take_corresponding
from .metrics.image_quality import ViewComparison
from .noise_baseline import create_noise_baseline
from .reference_views import ReferenceViews
from .results import NotMeasurableError

QUICK_CROP_SIZE = 192  # pixels: of a larger view, an encoder gets only a crop around the asset's center
_FULL_CROP_SIZE = 768
_QUICK_VIEW_COUNTS = {"held_out": 3, "training": 1}
VERDICT_VIEW_COUNT = 4
_FULL_VIEW_COUNTS = {"held_out": VERDICT_VIEW_COUNT, "training": 4}
_VIEW_SIZE_MULTIPLE = 16  # pixels
FULL_CHECK_REASON = "Only the full check runs this."


def sample_cameras_evenly(cameras: Sequence[Camera], count: int) -> list[Camera]:
    """Return at most `count` of `cameras`, at evenly spaced indices."""
    count = min(count, len(cameras))
    return [cameras[index * len(cameras) // count] for index in range(count)]


@dataclass(frozen=True, eq=False)
class EvaluationContext:
    """Holds the assets to compare, and caches the renders that several sections use. A split is a set of views."""

    original: Gaussians
    changed: Gaussians  # the protected or edited copy, aligned with the original
    second_copy: Gaussians | None  # a separately protected copy, for the averaging attack
    rig: CameraRig
    surface_points: np.ndarray  # [M, 3] on the original's surfaces
    prompts: list[EditPrompt]
    settings: EvaluateSettings
    progress: ProgressReporter
    workflow: Workflow | None = None  # of the editor comfyui

    @cached_property
    def rig_cameras(self) -> dict[str, Sequence[Camera]]:
        """All cameras of each split."""
        return {"held_out": self.rig.held_out, "training": self.rig.training}

    @cached_property
    def cameras(self) -> dict[str, list[Camera]]:
        """The cameras of each split under which the viewing conditions and the attacks are measured."""
        view_counts = _FULL_VIEW_COUNTS if self.settings.full else _QUICK_VIEW_COUNTS
        return {split: sample_cameras_evenly(self.rig_cameras[split], count) for split, count in view_counts.items()}

    @property
    def view_count(self) -> int:
        """The number of uncropped views in all splits."""
        return sum(len(views.cameras) for views in self.reference_views.values())

    @cached_property
    def attacker_cameras(self) -> list[Camera]:
        """The cameras from which an attacker edits or refits the asset in 3D."""
        cameras = sample_cameras_evenly(self.rig.training, self.settings.views)
        return [camera.with_resolution(self.settings.resolution) for camera in cameras]

    @cached_property
    def reference_views(self) -> dict[str, ReferenceViews]:
        """The original's uncropped renders, for each split."""
        # A quick check keeps every held-out view of the verdict, so that both report the same visibility.
        held_out_cameras = sample_cameras_evenly(self.rig.held_out, _FULL_VIEW_COUNTS["held_out"])
        reference_views = {}
        for split, cameras in (self.cameras | {"held_out": held_out_cameras}).items():
            cameras = [camera.with_resolution(self.settings.resolution, _VIEW_SIZE_MULTIPLE) for camera in cameras]
            reference_views[split] = ReferenceViews(self.original, cameras)
        return reference_views

    @cached_property
    def changed_images(self) -> dict[str, list[Tensor]]:
        """The changed asset's renders in the same views."""
        return {split: views.render_images(self.changed) for split, views in self.reference_views.items()}

    @cached_property
    def comparisons(self) -> dict[str, ViewComparison]:
        """The comparison of those two sets of renders."""
        return {
            split: ViewComparison(self.reference_views[split], images) for split, images in self.changed_images.items()
        }

    @cached_property
    def noise_baseline(self) -> Gaussians:
        """The noise baseline of the changed asset."""
        return self.create_noise_baseline(self.changed)

    def create_noise_baseline(self, changed: Gaussians) -> Gaussians:
        """Return the noise baseline of `changed`, whose Gaussians may be in another order than the original's."""
        same_rows = len(changed) == len(self.original)
        if same_rows:
            changed = take_corresponding(self.original, changed)
        return create_noise_baseline(self.original, changed, same_rows=same_rows)

    def crop_camera(self, camera: Camera) -> Camera:
        """Crop the view of `camera` to the size that an encoder gets, around the median of the asset's points."""
        view_size = np.array([camera.width, camera.height])
        crop_size = view_size.clip(max=_FULL_CROP_SIZE if self.settings.full else QUICK_CROP_SIZE)
        visible_points = self.surface_points[camera.compute_frustum_mask(self.surface_points)]
        center = view_size / 2
        if len(visible_points):
            center = np.median(camera.project(visible_points)[0], axis=0)
        left, top = (center - crop_size / 2).clip(0, view_size - crop_size).round()
        return camera.with_crop(left, top, *crop_size.tolist())

    def require_full_check(self) -> None:
        """Raise `NotMeasurableError` in a quick check."""
        if not self.settings.full:
            raise NotMeasurableError(FULL_CHECK_REASON)
