"""The automatic rig: the orbit where it covers the asset, and otherwise cameras that are chosen by what they show."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from splatward_core import Camera, Splats
from splatward_core.formats.cameras.ply_camera import read_embedded_camera
from splatward_core.scene.camera_rig import HELD_OUT_VIEW_COUNT, TRAINING_VIEW_COUNT, CameraRig, create_automatic_rig

from .candidates import Candidate, sample_candidates, sample_source_candidates
from .coverage import compute_coverage
from .interior import Interior, is_interior
from .occupancy import OccupancyGrid
from .proxy import SceneProxy
from .selection import drop_blurred_views, rank_views
from .visibility import View, compute_utility, compute_views, sum_areas

logger = logging.getLogger(__name__)

_REFERENCE_SEED = 1
_REFERENCE_CANDIDATE_RANGE = (8, 32)  # the number of enclosed cameras, and that of open ones
_GAUSSIANS_PER_REFERENCE_CANDIDATE = 400  # so that an asset with little to show is planned sooner
_DRAWS_PER_REFERENCE_CANDIDATE = 32
_REFERENCE_VIEW_COUNT = 16
_HELD_OUT_CANDIDATE_COUNT = 6  # the best reference views, of which the sharpest are held out

# By `CameraRig.kind`. An object's orbit misses only crevices, and a room's misses whole surfaces behind furniture.
_MIN_ORBIT_COVERAGES = {"object": 0.75, "room": 0.95}
_MAX_CROPPED_FRACTION = 0.004  # of the Gaussians on surfaces, that may be outside every view of the orbit
_MAX_NEIGHBOR_DISTANCE = 8  # in sizes of a Gaussian: one whose neighbors are farther is a floater
_BASE_HEIGHT = 0.25  # of the asset's height
_MIN_BASE_FRACTION = 0.8  # of a view from below: a base that fills more is the ground
_MAX_BASE_UTILITY = 0.75  # relative to the best view: a base that shows more was captured from below too

_TRAINING_SEED = 2
_DRAWS_PER_BATCH = 1000
_MAX_DRAW_COUNT = 30_000
_POOL_SIZE_IN_ROUNDS = 5  # of the usable candidates from which a round takes its own
_MAX_ROUND_COUNT = 6
_MIN_ROUND_GAIN = 1.02  # the search ends after a round that raises the utility by a smaller factor
_ROUND_SIZE_RANGE = (40, 80)  # candidates
_GAUSSIANS_PER_ROUND_CANDIDATE = 200
_MIN_ANCHOR_WEIGHT = 0.01
_MAX_VIEW_COUNT = 144
_MIN_GAIN_FRACTION = 0.002  # a further camera must add this fraction of the utility of those before it
_MIN_SOURCE_FRUSTUM_FRACTION = 0.9  # an embedded camera that sees less of the asset is not in its coordinates


@dataclass(frozen=True)
class CameraPlan:
    """An asset's automatic rig, and the cameras against which the coverage of any rig is measured."""

    rig: CameraRig
    reference: list[Camera]  # planned from other candidates than `rig.training`


def _find_source_camera(splats: Splats, proxy: SceneProxy) -> Camera | None:
    camera = read_embedded_camera(splats)
    if camera is None or camera.compute_frustum_mask(proxy.positions).mean() < _MIN_SOURCE_FRUSTUM_FRACTION:
        return None
    return camera


def _name_cameras(cameras: Sequence[Camera], name_format: str) -> list[Camera]:
    return [replace(camera, name=name_format.format(index)) for index, camera in enumerate(cameras)]


class _Planner:
    def __init__(self, splats: Splats, check_cancelled: Callable[[], None]) -> None:
        self._splats = splats
        self._orbit = create_automatic_rig(splats)  # first, since it raises if no Gaussian is valid
        self._proxy = SceneProxy.from_splats(splats)
        self._check_cancelled = check_cancelled
        self._grid = OccupancyGrid(self._proxy)
        self._source = _find_source_camera(splats, self._proxy)
        self._interior: Interior | None = None

    def create_plan(self) -> CameraPlan:
        orbit = self._orbit
        reference_views = self._plan_reference_views(is_room=orbit.kind == "room")
        reference = [view.camera for view in reference_views]
        # Too few candidates are usable in a transparent or degenerate asset, and the orbit is then its own reference.
        is_degenerate = len(reference) < HELD_OUT_VIEW_COUNT
        if is_degenerate:
            reference = orbit.held_out
            reference_views = self._compute_views(reference)
        orbit_views = self._compute_views(orbit.training)
        coverage = compute_coverage(self._proxy, orbit_views, reference_views)
        logger.debug("Orbit: kind=%s, coverage=%.3f, interior=%s.", orbit.kind, coverage, self._interior is not None)
        keeps_orbit = is_degenerate or (
            coverage >= _MIN_ORBIT_COVERAGES[orbit.kind]
            and self._is_orbit_suitable(orbit)
            and not _has_views_under_ground(self._proxy, orbit_views)
        )
        training_views = [] if keeps_orbit else self._plan_training_views()
        if not training_views:
            interior_view_count = len(orbit.training) if orbit.kind == "room" else None
            return CameraPlan(replace(orbit, coverage=coverage, required_view_count=interior_view_count), reference)

        rig = CameraRig(
            training=_name_cameras([view.camera for view in training_views], "view_{:02}"),
            held_out=_name_cameras(_select_held_out_cameras(reference_views), "held_out_{}"),
            kind="planned",
            coverage=compute_coverage(self._proxy, training_views, reference_views),
            required_view_count=len(training_views),
        )
        return CameraPlan(rig, reference)

    def _compute_views(self, cameras: Sequence[Camera]) -> list[View]:
        """Return the view of each of `cameras` that shows something."""
        views = []
        for view in compute_views(self._proxy, cameras):
            self._check_cancelled()
            if len(view.gaussian_ids):
                views.append(view)
        return views

    def _sample_candidates(self, draws: range, seed: int) -> list[Candidate]:
        if self._source is not None:
            return sample_source_candidates(self._proxy, self._source, draws, seed)
        return sample_candidates(self._proxy, self._grid, draws, seed)

    def _filter_candidates(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return the candidates that stand on an interior's floors, or else those outside the asset's cavities."""
        if self._interior is None:
            return [candidate for candidate in candidates if not candidate.is_enclosed]
        return [candidate for candidate in candidates if candidate.has_floor]

    def _compute_captured_views(self, candidates: Sequence[Candidate]) -> list[View]:
        """Return the views of `candidates`, without those that show an interior from outside."""
        views = self._compute_views([candidate.camera for candidate in candidates if candidate.is_enclosed])
        for view in self._compute_views([candidate.camera for candidate in candidates if not candidate.is_enclosed]):
            if self._interior is None or not self._interior.is_seen_from_behind(view):
                views.append(view)
        return views

    def _plan_reference_views(self, *, is_room: bool) -> list[View]:
        """Decide whether the asset is an interior, and return the best views of a small set of candidates."""
        count = int(np.clip(len(self._proxy) // _GAUSSIANS_PER_REFERENCE_CANDIDATE, *_REFERENCE_CANDIDATE_RANGE))
        candidates = self._sample_candidates(range(count * _DRAWS_PER_REFERENCE_CANDIDATE), _REFERENCE_SEED)
        enclosed_cameras = [candidate.camera for candidate in candidates if candidate.is_enclosed]
        open_candidates = [candidate for candidate in candidates if not candidate.is_enclosed][:count]
        enclosed_views = self._compute_views(enclosed_cameras[:count])
        views = self._compute_captured_views(open_candidates)
        if enclosed_views and (is_room or is_interior(self._proxy, self._grid, enclosed_views, views)):
            self._interior = Interior.from_views(self._proxy, enclosed_views)
            views = enclosed_views + self._compute_captured_views(self._filter_candidates(open_candidates))
        return [view for view, _ in rank_views(self._proxy, drop_blurred_views(views), _REFERENCE_VIEW_COUNT)]

    def _is_orbit_suitable(self, orbit: CameraRig) -> bool:
        """Return whether `orbit` is on the side that was captured, and leaves no surface outside all of its views."""
        if self._source is not None or (self._interior is not None and orbit.kind == "object"):
            return False
        proxy = self._proxy
        points = proxy.positions[proxy.surface_ids]
        neighbor_distances = np.linalg.norm(proxy.positions[proxy.neighbor_ids[proxy.surface_ids, -1]] - points, axis=1)
        sizes = proxy.gaussians.log_scales.numpy()[proxy.surface_ids].max(axis=1)
        is_on_surface = neighbor_distances < _MAX_NEIGHBOR_DISTANCE * np.exp(sizes)
        is_framed = np.any([camera.compute_frustum_mask(points) for camera in orbit.training], axis=0)
        return bool(np.mean(is_on_surface & ~is_framed) <= _MAX_CROPPED_FRACTION)

    def _plan_training_views(self) -> list[View]:
        """Select views in rounds. Each round adds candidates that face what the selected views show least."""
        batches = [range(start, start + _DRAWS_PER_BATCH) for start in range(0, _MAX_DRAW_COUNT, _DRAWS_PER_BATCH)]
        round_size = int(np.clip(len(self._proxy) // _GAUSSIANS_PER_ROUND_CANDIDATE, *_ROUND_SIZE_RANGE))
        candidates: list[Candidate] = []
        views: list[View] = []
        selected_views: list[View] = []
        utilities = np.zeros(len(self._proxy))
        for _ in range(_MAX_ROUND_COUNT):
            while batches and len(candidates) < _POOL_SIZE_IN_ROUNDS * round_size:
                self._check_cancelled()
                candidates += self._filter_candidates(self._sample_candidates(batches.pop(0), _TRAINING_SEED))
            previous_total = utilities @ self._proxy.multiplicities
            local_utilities = utilities[self._proxy.neighbor_ids].mean(axis=1)
            views += self._compute_captured_views(_take_candidates(candidates, local_utilities, round_size))
            selected_views = _select_views(self._proxy, drop_blurred_views(views))
            utilities = compute_utility(sum_areas(self._proxy, selected_views).sum(axis=1))
            if utilities @ self._proxy.multiplicities < _MIN_ROUND_GAIN * previous_total:
                break
        if self._source is not None:
            return self._compute_views([self._source]) + selected_views[:-1]
        return selected_views


def _has_views_under_ground(proxy: SceneProxy, views: Sequence[View]) -> bool:
    """Return whether the lowest of `views` is below the asset, and shows little but the uncaptured back of its base."""
    if not views:
        return False
    index = int(np.argmin([view.camera.position @ proxy.up for view in views]))
    lowest_view = views[index]
    min_height, max_height = proxy.height_range
    if lowest_view.camera.position @ proxy.up > min_height:
        return False
    is_base = proxy.positions[lowest_view.gaussian_ids] @ proxy.up < min_height + _BASE_HEIGHT * (
        max_height - min_height
    )
    if np.average(is_base, weights=lowest_view.image_fractions) < _MIN_BASE_FRACTION:
        return False
    utilities = [compute_utility(view.areas) @ proxy.multiplicities[view.gaussian_ids] for view in views]
    return bool(utilities[index] < _MAX_BASE_UTILITY * max(utilities))


def _take_candidates(candidates: list[Candidate], utilities: np.ndarray, count: int) -> list[Candidate]:
    """Remove and return `count` of `candidates`, preferring anchors of low `utilities` [M]."""
    # The candidates are in random order, so this is a weighted sample. A strict order would take only hidden anchors.
    ranks = np.arange(1, len(candidates) + 1)
    weights = (1 - utilities[[candidate.anchor_id for candidate in candidates]]) ** 2 + _MIN_ANCHOR_WEIGHT
    indices = np.sort(np.argsort(ranks / weights, kind="stable")[:count])
    return [candidates.pop(index) for index in indices[::-1]]


def _select_views(proxy: SceneProxy, views: Sequence[View]) -> list[View]:
    """Return the best of `views`: at least as many as an orbit has, and more while each adds enough."""
    selected_views: list[View] = []
    total_gain = 0.0
    for view, gain in rank_views(proxy, views, _MAX_VIEW_COUNT):
        if len(selected_views) >= TRAINING_VIEW_COUNT and gain < _MIN_GAIN_FRACTION * total_gain:
            break
        selected_views.append(view)
        total_gain += gain
    return selected_views


def _select_held_out_cameras(reference_views: Sequence[View]) -> list[Camera]:
    """Return the cameras of the sharpest of the best `reference_views`, in their order."""
    blurs = [view.blur for view in reference_views[:_HELD_OUT_CANDIDATE_COUNT]]
    return [reference_views[index].camera for index in sorted(np.argsort(blurs)[:HELD_OUT_VIEW_COUNT])]


def create_plan(splats: Splats, check_cancelled: Callable[[], None] = lambda: None) -> CameraPlan:
    """Plan the cameras of `splats`. `check_cancelled` is called after each render, and may raise."""
    return _Planner(splats, check_cancelled).create_plan()


def measure_rig(splats: Splats, rig: CameraRig, plan: CameraPlan) -> CameraRig:
    """Return `rig`, which is not the plan's own, with its coverage and the number of views that the asset needs."""
    proxy = SceneProxy.from_splats(splats)
    coverage = compute_coverage(proxy, compute_views(proxy, rig.training), compute_views(proxy, plan.reference))
    return replace(rig, coverage=coverage, required_view_count=plan.rig.required_view_count)
