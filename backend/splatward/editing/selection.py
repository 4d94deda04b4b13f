"""Selection of Gaussians by a box or a mask image, and the prompts for SAM from clicks, a rectangle or words."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from splatward_core import Camera, SelectionSettings, SplatwardError, compute_box_mask
from splatward_core.settings.edit import VIEW_SIZE

from ..engine.phase import Iterations, SingleStepPhase
from ..models.owl_vit import Detector
from ..models.sam.segmenter import Point, SamPrompt
from ..ops.image import resize_image
from ..planning.search_views import extend_cameras
from ..rendering import Gaussians, compute_blend_weights
from .depth import MIN_SURFACE_ALPHA, compute_near_side_mask
from .input_image import InputImage
from .part_tracking import MAX_BACKGROUND_ALPHA, PartPrompts, sample_masks
from .selection_views import SelectionViews, get_camera_key
from .view_selection import EditScene

_SEARCHED_VIEW_COUNT = 6  # enough for an object
_MAX_SEARCHED_VIEW_COUNT = 48
_MIN_DETECTION_SCORE = 0.08
_SUFFICIENT_DETECTION_SCORE = 0.25  # ends the search, once an object's views have been searched


def select_in_box(scene: EditScene, box: Sequence[float]) -> Tensor:
    """Return [N] whether each Gaussian's mean is between the two corners in `box`, which are in file coordinates."""
    corners = np.reshape(box, (2, 3)) - scene.splats.origin
    return torch.from_numpy(compute_box_mask(scene.gaussians.means.cpu().numpy(), corners.astype(np.float32)))


def select_from_mask_image(gaussians: Gaussians, camera: Camera, image: InputImage) -> Tensor:
    """Return [N] whether each Gaussian is on the near side and has most of its blend weight inside the mask `image`."""
    image.check_aspect_ratio(camera)
    view = compute_blend_weights(gaussians, camera.with_resolution(VIEW_SIZE))
    # The mask is either strokes on a transparent layer, or white on black.
    coverage = image.alpha if image.alpha.min() < 0.5 else image.rgb.amax(2, keepdim=True)
    pixel_mask = resize_image(coverage, view.camera.height, view.camera.width)[..., 0] > 0.5
    pixel_mask = pixel_mask.to(view.alpha.device)

    selection_mask = torch.zeros(len(gaussians), dtype=torch.bool)
    covered_mask = pixel_mask & (view.alpha[..., 0] >= MIN_SURFACE_ALPHA)
    if covered_mask.any():
        is_inside = view.compute_weighted_mean(pixel_mask[..., None].float())[:, 0] > 0.5
        is_selected = is_inside & compute_near_side_mask(gaussians, view, covered_mask)
        selection_mask[view.gaussian_ids[is_selected].cpu()] = True
    return selection_mask


def _convert_clicks(scene: EditScene, camera: Camera, name: str, clicks: Sequence[Point]) -> tuple[Point, ...]:
    """Convert `clicks`, the values of the setting `name`, from the GT camera's pixels to those of `camera`."""
    gt_camera = scene.cameras[scene.gt_view or 0]
    for x, y in clicks:
        if not (0 <= x < gt_camera.width and 0 <= y < gt_camera.height):
            raise SplatwardError(
                f"{name}=({x:g}, {y:g}) is outside view {scene.gt_view or 0} ({gt_camera.width}×{gt_camera.height} px)."
            )
    scale = camera.fx / gt_camera.fx
    return tuple((scale * x, scale * y) for x, y in clicks)


def create_pointer_prompts(scene: EditScene, settings: SelectionSettings) -> PartPrompts:
    """Convert the clicks and the rectangle in `settings` to prompts at SAM's resolution.

    Each click is one part, except that the clicks within the rectangle describe the rectangle's part.
    """
    gt_camera = scene.get_required_gt_camera("A click or a rectangle")
    camera = gt_camera.with_resolution(VIEW_SIZE)
    points = _convert_clicks(scene, camera, "click", settings.clicks)
    parts = []
    if settings.rectangle:
        corners = np.sort(np.reshape(settings.rectangle, (2, 2)), axis=0).clip(0, (gt_camera.width, gt_camera.height))
        lower, upper = corners * camera.fx / gt_camera.fx
        inner_points = tuple(point for point in points if ((lower <= point) & (point <= upper)).all())
        parts.append(SamPrompt(inner_points, box=(*lower.tolist(), *upper.tolist())))
        points = tuple(point for point in points if point not in inner_points)
    parts += [SamPrompt((point,)) for point in points]
    return PartPrompts(camera, tuple(parts), _convert_clicks(scene, camera, "subtract_click", settings.subtract_clicks))


def check_clicks_hit_asset(views: SelectionViews, prompts: PartPrompts) -> None:
    """Raise a SplatwardError if a click of `prompts` is on the background."""
    camera = prompts.camera
    alpha = resize_image(views.load_voting_view(camera).weights.alpha, camera.height, camera.width)[..., 0]
    points = [point for part in prompts.parts for point in part.positive_points] + list(prompts.subtracted_points)
    if (sample_masks(alpha, points) < MAX_BACKGROUND_ALPHA).any():
        raise SplatwardError("The click is on the empty background, so it selects no part: click on the asset.")


class TextSearchPhase(SingleStepPhase):
    """Searches several views for `settings.words`. The most confident detection is in `result`."""

    name = "text search"
    result: PartPrompts

    def __init__(self, scene: EditScene, views: SelectionViews, detector: Detector, settings: SelectionSettings):
        self._views = views
        self._detector = detector
        self._settings = settings
        key = ("searched cameras", scene.gt_view, scene.rig_kind, *map(get_camera_key, scene.cameras))
        self._cameras = views.cache.load_value(key, lambda: _select_searched_cameras(scene))
        self.iteration_count = len(self._cameras)

    def step(self, index: int) -> Iterations:
        words = self._settings.words
        query_embedding = self._detector.embed_query(words)
        best_score = -np.inf
        for view_index, camera in enumerate(self._cameras):
            if view_index >= _SEARCHED_VIEW_COUNT and best_score >= _SUFFICIENT_DETECTION_SCORE:
                break
            embedding = self._views.load_embedding(self._detector, self._settings.detector, camera)
            score, rectangle = self._detector.detect_box(embedding, query_embedding)
            if score > best_score:
                best_score = score
                self.result = PartPrompts(camera, (SamPrompt(box=rectangle),))
            yield None
        if best_score < _MIN_DETECTION_SCORE:
            raise SplatwardError(
                f"Nothing like “{words}” was found, so the mask is empty: try other words, or a click."
            )


def _select_searched_cameras(scene: EditScene) -> list[Camera]:
    cameras = scene.sample_farthest_cameras(scene.select_gt_view(), _SEARCHED_VIEW_COUNT, cover_all_sides=True)
    cameras = extend_cameras(scene.splats, cameras, scene.cameras, _MAX_SEARCHED_VIEW_COUNT)
    return [camera.with_resolution(VIEW_SIZE) for camera in cameras]
