"""Loading of an original asset, and of the protected or edited copies that are compared with it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from splatward_core import Splats, SplatwardError
from splatward_core.scene.camera_rig import ASSET_NOT_VISIBLE_MESSAGE, CameraRig, sample_surface_points
from splatward_core.scene.origin import ZERO_ORIGIN, Origin

from ...engine.progress import ProgressReporter
from ...evaluation.alignment import align_to_original, convert_with_shared_tensors, is_same_scene
from ...evaluation.reference_views import ReferenceViews
from ...rendering import Gaussians, select_render_device
from .context import JobContext
from .inputs import load_rig, load_scene

_THUMBNAIL_SIZE = 128  # pixels


def check_asset_is_visible(views: ReferenceViews, inputs: Mapping[str, Path]) -> None:
    """Raise a SplatwardError if every view is empty. It blames the cameras only if the user gave them."""
    if not views.is_empty:
        return
    if "cameras" in inputs:
        raise SplatwardError(ASSET_NOT_VISIBLE_MESSAGE)
    raise SplatwardError("The asset is fully transparent, so its views are empty: check its opacities.")


class ChangedCopy(NamedTuple):
    """A protected or edited copy of an original."""

    splats: Splats  # where the file has them
    gaussians: Gaussians  # aligned to the original


@dataclass(frozen=True)
class OriginalAsset:
    """An original asset with its cameras. It omits the file's rows, which take as much memory as its Gaussians."""

    name: str
    origin: Origin
    positions: np.ndarray  # [N, 3] of all rows of the file, relative to `origin`
    surface_points: np.ndarray  # [M, 3]
    gaussians: Gaussians
    rig: CameraRig
    thumbnail_views: ReferenceViews  # by which an unrelated scene is detected

    @classmethod
    def load(cls, role: str, rig_kind: str, context: JobContext) -> tuple[Self, Splats]:
        """Read the input `role`, and check that its cameras see it. The second result is the file's content."""
        path = context.inputs[role]
        splats = load_scene(path, context.progress)
        rig = load_rig(splats, rig_kind, context)
        gaussians = Gaussians.from_splats(splats, select_render_device())
        thumbnail_cameras = [camera.with_resolution(_THUMBNAIL_SIZE) for camera in rig.held_out]
        thumbnail_views = ReferenceViews(gaussians, thumbnail_cameras)
        check_asset_is_visible(thumbnail_views, context.inputs)
        surface_points = sample_surface_points(splats)
        return cls(path.name, splats.origin, splats.positions, surface_points, gaussians, rig, thumbnail_views), splats

    def load_changed_copy(self, path: Path, progress: ProgressReporter) -> ChangedCopy:
        """Read a copy and align it to the original, or raise a SplatwardError if it is another scene."""
        splats = replace(load_scene(path, progress), origin=ZERO_ORIGIN)
        if self.origin != ZERO_ORIGIN:
            # A copy that a packed format has recentered keeps a zero origin, and so lies on the original too.
            splats = splats.with_local_origin([self.origin, ZERO_ORIGIN])
        aligned_splats = align_to_original(self.positions, splats)
        if aligned_splats is not splats:
            progress.add_notice(f"{path.name} had been moved as a whole, and was aligned with the original.")
        if splats.valid_mask.any():
            gaussians = convert_with_shared_tensors(aligned_splats, self.gaussians)
            if is_same_scene(self.thumbnail_views, gaussians):
                return ChangedCopy(splats, gaussians)
        raise SplatwardError(
            f"{self.name} and {path.name} are unrelated scenes, or can't be aligned: give an asset and a protected or"
            " edited copy of it."
        )
