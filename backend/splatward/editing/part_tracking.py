"""Segmentation of the prompted parts in one view, and their tracking through views around each."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from splatward_core import Camera
from splatward_core.scene.camera_rig import compute_z_up_rotation

from ..engine.phase import Iterations, SingleStepPhase
from ..models.sam.sam2 import INPUT_SIZE, Sam2Segmenter
from ..models.sam.segmenter import Point, SamPrompt, Segmenter
from .mask_voting import MaskVoteAccumulator, VotingView
from .selection_views import SelectionViews, Sphere, get_camera_key

MAX_BACKGROUND_ALPHA = 0.1  # a pixel with less alpha shows only the background

# The tracking views as (azimuth from the first view, elevation) in degrees.
ORBIT_ANGLES = ((45, 30), (-45, 5), (90, 5), (-90, 30), (135, 30), (-135, 5), (180, 20), (20, -35), (200, -35), (0, 75))
# These are in diagonals of the part's bounding box.
_ORBIT_DISTANCE = 4
_ORBIT_VIEW_WIDTH = 2.0
_ORBIT_CLIP_DISTANCE = 1.0  # Anything further from the center toward the camera is clipped, so that it hides nothing.
_ORBIT_CROP_RADIUS = 1.25
_MIN_SHARED_DIAGONAL = 1 / 8  # a smaller part gets an orbit of its own
_MAX_ORBIT_FOV_DEGREES = 60
_MIN_DIAGONAL_FRACTION = 0.01  # of the first camera's distance: limits the zoom on a part of a few Gaussians
_ORBIT_FAR_TO_NEAR_RATIO = 100  # the camera's distance over the least distance of its near plane
_PART_BOUNDS_QUANTILES = (0.03, 0.97)

_WHOLE_FRACTION = 0.85  # a mask that covers more of the asset than this is the whole asset, or selection
_FIRST_VIEW_WEIGHT = 3  # the vote weight of the view that the user prompted
_OCCLUDED_VIEW_WEIGHT = 0.1  # the vote weight of a view in which the part is hidden
_MIN_LABEL_WEIGHT = 0.6  # the blend weight from which a pixel counts as inside or outside the part
_MIN_IOU = 0.6  # between SAM's mask and the earlier votes, for the mask to count
# A mask's quality is that IoU, plus this times SAM's own score, which is low for a mask that ends within a surface.
_SCORE_WEIGHT = 0.5
_SUFFICIENT_QUALITY = 1.3  # no further prompt is tried on a view
_MIN_VOTE_WEIGHT = 0.05  # a mask votes with its squared score, or at least this
_BOX_QUANTILES = (0.005, 0.995)
_PROMPT_POINT_COUNT = 3
_MIN_POINT_DEPTH = 1.5  # pixels between a prompt point and the region's boundary
_POINT_DEPTH_DIVISOR = 3  # a prompt point is also at least the region's maximum depth divided by this
_NEGATIVE_POINT_RADIUS = 20  # pixels around the part in which negative points are placed


class PartPrompts(NamedTuple):
    """What the user pointed at, in the pixels of `camera`."""

    camera: Camera
    parts: tuple[SamPrompt, ...]  # one for each part
    subtracted_points: tuple[Point, ...] = ()  # one on each part to remove


@dataclass(frozen=True)
class _Orbit:
    """The bounding sphere of a part, which its tracking views frame."""

    center: tuple[float, ...]
    diagonal: float

    @classmethod
    def from_points(cls, points: np.ndarray, first_camera: Camera) -> Self:
        lower, upper = np.quantile(points, _PART_BOUNDS_QUANTILES, axis=0)
        center = (lower + upper) / 2
        min_diagonal = _MIN_DIAGONAL_FRACTION * np.linalg.norm(first_camera.position - center)
        if first_camera.orthographic:
            min_diagonal = _MIN_DIAGONAL_FRACTION * first_camera.width / first_camera.fx
        return cls(tuple(center.tolist()), float(max(np.linalg.norm(upper - lower), min_diagonal)))

    @property
    def crop(self) -> Sphere:
        """The region that the views show."""
        return Sphere(self.center, _ORBIT_CROP_RADIUS * self.diagonal)

    def can_replace(self, other: Self) -> bool:
        """Return whether this orbit's views show all of the part that `other` frames, and resolve it."""
        offset = np.linalg.norm(np.subtract(other.center, self.center))
        is_inside = 2 * offset + other.diagonal <= _ORBIT_VIEW_WIDTH * self.diagonal
        return bool(is_inside) and other.diagonal >= _MIN_SHARED_DIAGONAL * self.diagonal

    def create_cameras(self, first_camera: Camera, up: np.ndarray) -> list[Camera]:
        """Return one camera for each of `ORBIT_ANGLES`."""
        center = np.array(self.center)
        frame = compute_z_up_rotation(up)
        east, north, _ = frame @ (first_camera.position - center)
        distance = min(_ORBIT_DISTANCE * self.diagonal, float(np.linalg.norm(first_camera.position - center)))
        fov = min(2 * np.degrees(np.arctan2(_ORBIT_VIEW_WIDTH * self.diagonal / 2, distance)), _MAX_ORBIT_FOV_DEGREES)
        near = max(distance - _ORBIT_CLIP_DISTANCE * self.diagonal, distance / _ORBIT_FAR_TO_NEAR_RATIO)
        cameras = []
        for azimuth, elevation in np.radians(ORBIT_ANGLES) + np.array([np.arctan2(north, east), 0]):
            horizontal = np.cos(elevation)
            direction = np.array([np.cos(azimuth) * horizontal, np.sin(azimuth) * horizontal, np.sin(elevation)])
            camera = Camera.from_look_at(center + distance * direction @ frame, center, up, size=INPUT_SIZE, fov=fov)
            cameras.append(replace(camera, near=near))
        return cameras


class PartTrackingPhase(SingleStepPhase):
    """Segments each prompted part, and with `track` follows it around the asset.

    `selection_mask` [N] starts as `initial_mask`. It is intersected with the union of the parts, if there are any, and
    loses the subtracted ones. A part's views follow from the prompts before it, so the cache never changes the result.
    """

    name = "part tracking"

    def __init__(
        self,
        views: SelectionViews,
        segmenter: Sam2Segmenter | Segmenter,
        segmenter_name: str,
        prompts: PartPrompts,
        initial_mask: Tensor,
        up: np.ndarray,
        *,
        track: bool,
    ) -> None:
        self._views = views
        self._segmenter = segmenter
        self._segmenter_name = segmenter_name
        self._prompts = prompts
        self._up = up
        self._track = track
        self._first_view = views.load_voting_view(prompts.camera)
        self._orbits: list[_Orbit] = []
        self.selection_mask = initial_mask
        part_count = len(prompts.parts) + len(prompts.subtracted_points)
        self.iteration_count = part_count * (1 + 2 * len(ORBIT_ANGLES) if track else 1)

    @torch.no_grad()
    def step(self, index: int) -> Iterations:
        parts = self._prompts.parts
        asset_mask = torch.ones_like(self.selection_mask)
        union_mask = ~asset_mask if parts else asset_mask
        for prompt in parts:
            union_mask = union_mask | (yield from self._select_part(self._segment_part(prompt, asset_mask)))
        self.selection_mask = self.selection_mask & union_mask

        kept_points = [point for prompt in parts for point in prompt.positive_points]
        for point in self._prompts.subtracted_points:
            first_mask = self._segment_part(SamPrompt((point,)), self.selection_mask, kept_points)
            self.selection_mask = self.selection_mask & ~(yield from self._select_part(first_mask))

    def _predict_masks(self, camera: Camera, prompt: SamPrompt, crop: Sphere | None = None) -> tuple[Tensor, Tensor]:
        """Return SAM's candidate masks [B, H, W] in the pixels of `camera`, and their scores [B]."""
        embedding = self._views.load_embedding(self._segmenter, self._segmenter_name, camera, crop)
        logits, scores = self._segmenter.predict_mask_logits(embedding, prompt)
        return logits.cpu() > 0, scores.cpu()

    def _segment_part(self, prompt: SamPrompt, whole_mask: Tensor, avoided_points: Sequence[Point] = ()) -> Tensor:
        """Return SAM's best mask [H, W] in the first view.

        A click asks for a part, so a mask that covers the Gaussians `whole_mask` [N] ranks last, as does a mask that
        contains one of `avoided_points`.
        """
        masks, scores = self._predict_masks(self._prompts.camera, prompt)
        if prompt.box is None:
            whole_pixels = self._first_view.render_labels(whole_mask[:, None])[..., 0] > 0.5
            covered_areas = (self._first_view.resize_masks(masks) * whole_pixels).sum((1, 2))
            is_whole = covered_areas > _WHOLE_FRACTION * whole_pixels.sum()
            scores = scores - is_whole.float() - sample_masks(masks, avoided_points).any(1).float()
        return masks[scores.argmax()]

    def _select_orbit(self, points: np.ndarray) -> _Orbit:
        """Return the first orbit so far that suits the part at `points` [P, 3], or else a new one."""
        own_orbit = _Orbit.from_points(points, self._prompts.camera)
        for orbit in self._orbits:
            if orbit.can_replace(own_orbit):
                return orbit
        self._orbits.append(own_orbit)
        return own_orbit

    def _select_part(self, first_mask: Tensor) -> Generator[None, None, Tensor]:
        """Return the Gaussians [N] of the part that has `first_mask` [H, W], and yield after each view."""
        first_camera = self._prompts.camera
        votes = MaskVoteAccumulator(self._views.gaussians)
        votes.add_mask(self._first_view, first_mask, _FIRST_VIEW_WEIGHT)
        yield None
        points = votes.selected_points
        orbit = self._select_orbit(points) if self._track and len(points) else None
        cameras = orbit.create_cameras(first_camera, self._up) if orbit else []
        crop = orbit.crop if orbit else None
        camera_keys = map(get_camera_key, [first_camera, *cameras])
        key = ("part", self._segmenter_name, np.packbits(first_mask.numpy()).tobytes(), crop, *camera_keys)
        part_mask: Tensor | None = self._views.cache.find_value(key)
        if part_mask is None:
            yield from self._track_in_views(votes, cameras, crop)
            part_mask = votes.complete_selection()
            self._views.cache.store_value(key, part_mask)
        return part_mask

    def _track_in_views(
        self, votes: MaskVoteAccumulator, cameras: Sequence[Camera], crop: Sphere | None
    ) -> Iterator[None]:
        """Add the votes of each camera. The one that shows most of the selection so far is next.

        SAM outlines only a fragment in a view that shows little, and later views would be prompted to agree with it.
        """
        views = {}
        for camera in cameras:
            views[camera] = self._views.load_voting_view(camera, crop)
            yield None
        while views:
            selection_mask = votes.selection_mask
            camera = max(views, key=lambda camera: views[camera].measure_area(selection_mask))
            self._track_in_view(votes, views.pop(camera), camera, crop)
            yield None

    def _track_in_view(self, votes: MaskVoteAccumulator, view: VotingView, camera: Camera, crop: Sphere | None) -> None:
        """Prompt SAM from the `votes` so far, and add its mask if it agrees with them."""
        labels = torch.stack([votes.selection_mask, votes.rejection_mask], dim=1)  # [N, 2]
        inside_mask, outside_mask = (view.render_labels(labels) > _MIN_LABEL_WEIGHT).unbind(2)
        scale = camera.width / view.weights.camera.width
        positive_points = _sample_interior_points(inside_mask.numpy(), scale)
        if not positive_points:  # The part is hidden in this view, so what is visible is probably not part of it.
            votes.add_mask(view, inside_mask, _OCCLUDED_VIEW_WEIGHT)
            return
        is_near = ndimage.maximum_filter(inside_mask.numpy(), 2 * _NEGATIVE_POINT_RADIUS + 1)
        negative_points = _sample_interior_points(outside_mask.numpy() & is_near, scale)
        pixels, _ = camera.project(votes.selected_points)
        box = tuple(np.quantile(pixels, _BOX_QUANTILES, axis=0).clip(0, camera.width).ravel().tolist())
        prompts = (
            SamPrompt(positive_points, negative_points),
            SamPrompt(positive_points, box=box),
            SamPrompt(positive_points[:1]),
            SamPrompt(positive_points),
        )

        # The IoU ignores the asset's pixels that have no label yet.
        negative_mask = outside_mask | (view.weights.alpha[..., 0] < MAX_BACKGROUND_ALPHA)
        best_quality = 0.0
        for prompt in dict.fromkeys(prompts):
            candidates, scores = self._predict_masks(camera, prompt, crop)
            masks = view.resize_masks(candidates) > 0.5
            ious = (masks & inside_mask).sum((1, 2)) / (inside_mask | (masks & negative_mask)).sum((1, 2))
            quality, index = ((ious + _SCORE_WEIGHT * scores) * (ious >= _MIN_IOU)).max(0)
            if quality > best_quality:
                best_quality = float(quality)
                best_mask = candidates[index]
                vote_weight = max(float(scores[index]) ** 2, _MIN_VOTE_WEIGHT)
            if best_quality >= _SUFFICIENT_QUALITY:
                break
        if best_quality > 0:
            votes.add_mask(view, best_mask, vote_weight)


def sample_masks(masks: Tensor, points: Sequence[Point]) -> Tensor:
    """Return the values [..., P] of `masks` [..., H, W] at `points`."""
    height, width = masks.shape[-2:]
    rows = [min(int(y), height - 1) for _, y in points]
    columns = [min(int(x), width - 1) for x, _ in points]
    return masks[..., rows, columns]


def _sample_interior_points(mask: np.ndarray, scale: float) -> tuple[Point, ...]:
    """Return a few points, times `scale`, that are far from the boundary of `mask` [H, W] and from each other."""
    distances = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    rows, columns = np.nonzero(mask)
    distances = distances[rows, columns]
    min_distance = max(distances.max(initial=0) / _POINT_DEPTH_DIVISOR, _MIN_POINT_DEPTH)
    points: list[Point] = []
    while len(points) < _PROMPT_POINT_COUNT and distances.max(initial=0) >= min_distance:
        index = distances.argmax()
        points.append((scale * (float(columns[index]) + 0.5), scale * (float(rows[index]) + 0.5)))
        distances = np.minimum(distances, np.hypot(rows - rows[index], columns - columns[index]) / 2)
    return tuple(points)
