"""Finding the view that a GT image shows, and refusing an image that shows none."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from splatward_core import Camera, SplatwardError

from ..rendering import Gaussians, render
from .background import compute_max_norm
from .depth import MIN_SURFACE_ALPHA
from .input_image import InputImage
from .registration import REFERENCE_RESOLUTION, Registration, Warp, refine_warp, resize_array, search_warps

logger = logging.getLogger(__name__)

# benchmarks/registration.py measures the false accepts and the false refusals that these scores give.
MIN_SCORE = 0.2
MIN_REGISTERED_SIZE = 96  # pixels: an image that is smaller can match an unrelated view by chance
_CERTAIN_SCORE = 0.6  # with a higher one, no other view is searched
_CERTAIN_UNMIRRORED_SCORE = 0.85  # with a higher one, the mirrored image is not tried
_MIN_SCORE_RATIO = 1.1  # between a match and one that it rules out

_THUMBNAIL_RESOLUTION = 128  # pixels
_SEARCH_RESOLUTION = 96
_SEARCH_BATCH_SIZE = 32  # views
_SEARCH_SCALE_ERROR = 0.05
_MAX_REFINED_COUNT = 3
_MIN_REFINED_RATIO = 0.7  # of the best search score

_MAX_SPARSE_COVERAGE = 0.15  # relative to the asset's area
_MAX_LAYER_SPILL = 0.2  # paint beside the asset, relative to the asset's area: with more, the image is a cutout
_MIN_COMPARED_LEVEL = 0.1  # Black pixels are equal in unrelated images.
_MAX_EQUAL_DIFFERENCE = 3 / 255
_MIN_EQUAL_FRACTION = 0.5


@dataclass(frozen=True)
class View:
    """A camera that a GT image may show."""

    camera: Camera
    index: int | None  # the view's number in the job's rig, if it has one


class ViewMatch(NamedTuple):
    view: View
    registration: Registration


class _Proposal(NamedTuple):
    """The result of the coarse search in one view."""

    score: float
    warp: Warp
    view: View


def _rules_out(first: ViewMatch | None, second: ViewMatch | None) -> bool:
    """Return whether `first` is a match, and clearly better than `second`."""
    if first is None or first.registration.score < MIN_SCORE:
        return False
    return second is None or first.registration.score > _MIN_SCORE_RATIO * second.registration.score


def _is_paint_layer(pixels: np.ndarray, reference: np.ndarray) -> bool:
    """Return whether `pixels` [H, W, 4] are transparent, except for paint on the asset in `reference` [H, W, 4]."""
    asset_mask = reference[..., 3] >= MIN_SURFACE_ALPHA
    alpha = pixels[..., 3]
    return alpha[asset_mask].min(initial=1) < 1 / 2 and alpha[~asset_mask].sum() < _MAX_LAYER_SPILL * asset_mask.sum()


def _is_mostly_equal(pixels: np.ndarray, reference: np.ndarray) -> bool:
    """Return whether most of the asset in `reference` [H, W, 4] is unchanged in `pixels` [H, W, 4]."""
    compared_mask = compute_max_norm(reference[..., :3]) > _MIN_COMPARED_LEVEL
    differences = compute_max_norm((pixels - reference)[compared_mask, :3])
    return (differences < _MAX_EQUAL_DIFFERENCE).sum() > _MIN_EQUAL_FRACTION * len(differences)


class ViewMatcher:
    """Registers images with views of `gaussians`. `views` are those that are searched, and are rendered on demand."""

    def __init__(self, gaussians: Gaussians, views: Sequence[View], check_cancelled: Callable[[], None]) -> None:
        self._check_cancelled = check_cancelled
        self._gaussians = gaussians
        self._views = views
        self._renders: dict[tuple[Camera, int], np.ndarray] = {}

    @torch.no_grad()
    def _render(self, view: View, resolution: int) -> np.ndarray:
        """Return the premultiplied render [H, W, 4] of `view`."""
        key = (view.camera, resolution)
        if key not in self._renders:
            self._check_cancelled()
            rgba = torch.cat(render(self._gaussians, view.camera.with_resolution(resolution)), dim=2)
            self._renders[key] = rgba.clamp(0, 1).cpu().numpy()
        return self._renders[key]

    def render_reference(self, view: View) -> np.ndarray:
        """Return the premultiplied render [H, W, 4] of `view` at the resolution of the registration."""
        return self._render(view, REFERENCE_RESOLUTION)

    def _search(self, pixels: np.ndarray, views: Sequence[View], resolution: int) -> list[_Proposal]:
        """Return a proposal for each of `views`, the best one first."""
        groups = defaultdict(list)
        for view in views:
            groups[self._render(view, resolution).shape].append(view)
        proposals = []
        for group in groups.values():
            for start in range(0, len(group), _SEARCH_BATCH_SIZE):
                batch = group[start : start + _SEARCH_BATCH_SIZE]
                results = search_warps(pixels, [self._render(view, resolution) for view in batch], _SEARCH_RESOLUTION)
                proposals += [_Proposal(*result, view) for result, view in zip(results, batch, strict=True)]
        return sorted(proposals, key=lambda proposal: -proposal.score)

    def _register(self, pixels: np.ndarray, view: View, warp: Warp) -> Registration:
        """Refine `warp` against each resolution at which `view` may have been rendered, and return the best result.

        The renderer widens each Gaussian by a fraction of a pixel, which moves the edges of a small render outward.
        """
        extent = round((warp.scale * pixels.shape[1::-1]).max())  # of the view, in the image's pixels
        if abs(extent / max(pixels.shape[:2]) - 1) < _SEARCH_SCALE_ERROR:
            extent = max(pixels.shape[:2])
        camera_resolution = max(view.camera.width, view.camera.height)
        resolutions = sorted({min(resolution, REFERENCE_RESOLUTION) for resolution in (extent, camera_resolution)})
        registrations = (refine_warp(pixels, self._render(view, resolution), warp) for resolution in resolutions)
        return max(registrations, key=lambda registration: registration.score)

    def _refine(self, pixels: np.ndarray, proposals: Sequence[_Proposal], best_score: float) -> list[ViewMatch]:
        """Return the matches of those `proposals` that can compete with the search score `best_score`, best first."""
        matches = []
        for score, warp, view in proposals[:_MAX_REFINED_COUNT]:
            if score >= _MIN_REFINED_RATIO * best_score:
                registration = self._register(pixels, view, warp)
                logger.debug("View %s: search score %.2f, score %.2f.", view.index, score, registration.score)
                matches.append(ViewMatch(view, registration))
        return sorted(matches, key=lambda match: -match.registration.score)

    def _match_each(self, pixels: np.ndarray, views: Sequence[View]) -> tuple[list[ViewMatch], float]:
        """Return the match of each of `views`, in their order, and the best search score."""
        proposals = [self._search(pixels, [view], REFERENCE_RESOLUTION)[0] for view in views]
        matches = [self._refine(pixels, [proposal], best_score=0)[0] for proposal in proposals]
        return matches, max((proposal.score for proposal in proposals), default=0)

    def _check_not_mirrored(
        self, image: InputImage, best: ViewMatch | None, views: Sequence[View], resolution: int, search_score: float
    ) -> None:
        mirrored = np.ascontiguousarray(image.premultiplied[:, ::-1])
        matches = self._refine(mirrored, self._search(mirrored, views, resolution)[:1], search_score)
        if matches and _rules_out(matches[0], best):
            raise SplatwardError(
                f"{image.name} is mirrored: flip it horizontally, so that it shows the asset as it is."
            )

    def _is_sparse_layer(self, image: InputImage, view: View) -> bool:
        """Return whether `image` is too transparent to show the asset, so that searching other views is futile."""
        return float(image.alpha.mean()) < _MAX_SPARSE_COVERAGE * float(self.render_reference(view)[..., 3].mean())

    def find_match(self, image: InputImage, expected_views: Sequence[View]) -> ViewMatch | None:
        """Return the view that `image` shows, or None if it shows none.

        `expected_views` are tried first, and each is preferred to a later view unless that is clearly better.

        Raises:
            SplatwardError: The image is mirrored, or several views match it equally well and none is expected.
        """
        pixels = image.premultiplied
        matches, search_score = self._match_each(pixels, expected_views)
        best = None
        for match in matches:
            if _rules_out(match, best):
                best = match
        if best is not None and best.registration.score > _CERTAIN_SCORE:
            if best.registration.score < _CERTAIN_UNMIRRORED_SCORE:
                self._check_not_mirrored(image, best, [best.view], REFERENCE_RESOLUTION, search_score)
            return best

        if best is None and expected_views and self._is_sparse_layer(image, expected_views[0]):
            return None

        other_views = [view for view in self._views if view not in expected_views]
        proposals = self._search(pixels, other_views, _THUMBNAIL_RESOLUTION)
        search_score = max([search_score, *(proposal.score for proposal in proposals)])
        first, second, *_ = [*self._refine(pixels, proposals, search_score), None, None]
        is_unexpected = _rules_out(first, best)
        if is_unexpected:
            best = first
        if best is None or best.registration.score < _CERTAIN_UNMIRRORED_SCORE:
            views = [*expected_views, *other_views]
            if best is not None and best.registration.score > _CERTAIN_SCORE:
                views = [best.view]
            self._check_not_mirrored(image, best, views, _THUMBNAIL_RESOLUTION, search_score)
        if is_unexpected and not _rules_out(first, second):
            raise SplatwardError(f"It is not clear which view {image.name} shows: give its number (--gt-view).")
        return best

    def match_full_frame(self, image: InputImage, view: View, *, is_trusted: bool) -> ViewMatch | None:
        """Return `image` as the whole frame of `view`, if there is a reason to believe that without a registration.

        The image may be a transparent layer with only the paint, or the view may have too few edges to be matched.
        """
        if not image.has_aspect_ratio(view.camera):
            return None
        reference = self.render_reference(view)
        pixels = resize_array(image.premultiplied, reference.shape[1], reference.shape[0])
        if is_trusted or _is_paint_layer(pixels, reference) or _is_mostly_equal(pixels, reference):
            return ViewMatch(view, Registration.from_full_frame())
        return None
