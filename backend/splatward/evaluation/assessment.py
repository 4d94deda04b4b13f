"""The measurements on held-out views behind a verdict. `protect` and `evaluate` share them, so that they agree."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from splatward_core.scene.camera_rig import CameraRig

from ..engine.progress import ProgressReporter
from ..models.sam.segmenter import load_segmenter
from ..models.vae_decoder import VaeDecoder, load_decoder
from ..models.vae_encoder import VaeEncoder, load_encoder
from ..models.vgg import MIN_LPIPS_RESOLUTION, Vgg, load_vgg
from ..rendering import Gaussians
from .context import VERDICT_VIEW_COUNT, sample_cameras_evenly
from .metrics.image_quality import ImageQualityMetrics, ViewComparison
from .metrics.latent_shift import LatentShiftEvaluator, StrengthMetrics
from .metrics.mask_iou import MaskComparison, MaskIouEvaluator
from .metrics.round_trip import RoundTrip, RoundTripEvaluator
from .reference_views import ReferenceViews
from .results import NotMeasurableError, load_optional_model
from .windows import Window, find_filled_window

_Model = TypeVar("_Model")

# Window sizes are in pixels, and are multiples of every VAE's scale factor.
_SHIFT_WINDOW_SIZE = 256  # a smaller one samples too little of the asset to decide that a protection has failed
_ROUND_TRIP_WINDOW_SIZE = 128  # a decoder is slower than an encoder
_MIN_ROUND_TRIP_RESOLUTION = MIN_LPIPS_RESOLUTION
_COMPARED_ASSET_COUNT = 2  # each model runs on the changed asset's views, and on the noise baseline's
_ROUND_TRIP_STEP_COUNT = 2  # for each image: encoding and decoding


@dataclass(frozen=True)
class AssessmentOptions:
    """The resolution and the models of an assessment."""

    resolution: int  # the longer side of the views, in pixels
    encoders: Sequence[str]  # the first is required, and only its round trip is measured
    perceptual: str
    sam: str | None  # None leaves SAM out


@dataclass(frozen=True)
class Assessment:
    """What a change does on the held-out views."""

    resolution: int
    view_count: int
    first_view: tuple[Tensor, Tensor]  # the original's image [H, W, 3], and the changed asset's
    image_quality: ImageQualityMetrics  # on whole views
    strengths: Mapping[str, StrengthMetrics]  # on the windows, by encoder
    round_trip: RoundTrip | None  # on the windows
    masks: MaskComparison | None  # on whole views
    missing_reasons: Mapping[str, str]  # why "round_trip", "sam" or an encoder was not measured


class ProtectionAssessor:
    """Measures changed copies of `original`. Construction loads every model, and measures the original.

    `known_views` are the caller's renders of the verdict's views, which are reused if they have the right size.
    """

    def __init__(
        self,
        original: Gaussians,
        rig: CameraRig,
        options: AssessmentOptions,
        progress: ProgressReporter,
        known_views: ReferenceViews | None = None,
    ) -> None:
        self._options = options
        self._progress = progress
        self.missing_reasons: dict[str, str] = {}

        progress.start_stage("Loading the models of the check, which are downloaded on first use")
        encoders = {options.encoders[0]: load_encoder(options.encoders[0])}
        for name in options.encoders[1:]:
            if encoder := self._try_load(name, load_encoder, name):
                encoders[name] = encoder
        segmenter = self._try_load("sam", load_segmenter, options.sam) if options.sam else None
        self._vgg, decoder = self._load_round_trip_models()

        cameras = sample_cameras_evenly(rig.held_out, VERDICT_VIEW_COUNT)
        size_multiple = math.lcm(*(encoder.vae_scale_factor for encoder in encoders.values()))
        cameras = [camera.with_resolution(options.resolution, size_multiple) for camera in cameras]
        model_count = len(encoders) + int(segmenter is not None)
        steps_per_image = model_count + (0 if decoder is None else _ROUND_TRIP_STEP_COUNT)
        original_step_count = steps_per_image * len(cameras)
        progress.start_stage("Measuring the original", original_step_count, seconds_after=None)
        start_time = time.monotonic()
        self.views = (
            known_views if known_views and known_views.has_cameras(cameras) else ReferenceViews(original, cameras)
        )
        self._shift_windows = self._find_windows(_SHIFT_WINDOW_SIZE)
        self.latent_evaluators = {
            name: self._create_window_evaluator(self._shift_windows, encoder) for name, encoder in encoders.items()
        }
        self._mask_evaluator = None
        if segmenter is not None and not self.views.is_empty:
            self._mask_evaluator = MaskIouEvaluator(segmenter, self.views, progress.advance)
        self._round_trip_evaluator = None
        if decoder is not None:
            windows = self._find_windows(_ROUND_TRIP_WINDOW_SIZE)
            window_views = self._create_window_evaluator(windows, encoders[options.encoders[0]])
            self._round_trip_evaluator = RoundTripEvaluator(window_views, decoder, progress.advance)
        self._step_count = _COMPARED_ASSET_COUNT * original_step_count
        self.estimated_seconds = _COMPARED_ASSET_COUNT * (time.monotonic() - start_time)  # of `assess`

    @property
    def is_missing_damage_model(self) -> bool:
        """Whether the round trip is left out because a model can't be loaded."""
        return self._round_trip_evaluator is None and self._options.resolution >= _MIN_ROUND_TRIP_RESOLUTION

    def crop_windows(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Crop an image [H, W, 3] of each whole view to the window in which the latent shift is measured."""
        return [window.crop_image(image) for window, image in zip(self._shift_windows, images, strict=True)]

    def assess(
        self, changed: Gaussians, noise_baseline: Gaussians, comparison: ViewComparison | None = None
    ) -> Assessment:
        """Measure `changed` against the original and its `noise_baseline`. `comparison` has it in `known_views`."""
        self._progress.start_stage("Measuring on held-out views", self._step_count, seconds=self.estimated_seconds)
        if comparison is None or comparison.views is not self.views:
            comparison = ViewComparison(self.views, self.views.render_images(changed))
        images = comparison.images
        window_images = self.latent_evaluators[self._options.encoders[0]].render_images(changed)
        strengths = {
            name: evaluator.measure_strength(window_images, noise_baseline)
            for name, evaluator in self.latent_evaluators.items()
        }
        masks = None
        if self._mask_evaluator is not None:
            masks = self._mask_evaluator.compare_with_noise(images, noise_baseline)
        round_trip = self._measure_round_trip(changed, noise_baseline)
        return Assessment(
            resolution=self._options.resolution,
            view_count=len(images),
            first_view=(self.views.images[0], images[0]),
            image_quality=comparison.compute_image_quality(),
            strengths=strengths,
            round_trip=round_trip,
            masks=masks,
            missing_reasons=self.missing_reasons,
        )

    def _find_windows(self, size: int) -> list[Window]:
        renders = zip(self.views.images, self.views.alphas, strict=True)
        return [find_filled_window(image, alpha, size) for image, alpha in renders]

    def _create_window_evaluator(self, windows: Sequence[Window], encoder: VaeEncoder) -> LatentShiftEvaluator:
        cameras = [window.crop_camera(camera) for window, camera in zip(windows, self.views.cameras, strict=True)]
        return LatentShiftEvaluator(self.views.original, cameras, encoder, self._progress.advance)

    def _try_load(self, key: str, load: Callable[[str], _Model], name: str) -> _Model | None:
        """Return the model `name`, or record under `key` why it can't be loaded and return None."""
        try:
            return load_optional_model(load, name)
        except NotMeasurableError as error:
            self.missing_reasons[key] = str(error)
            return None

    def _load_round_trip_models(self) -> tuple[Vgg | None, VaeDecoder | None]:
        if self._options.resolution < _MIN_ROUND_TRIP_RESOLUTION:
            self.missing_reasons["round_trip"] = f"LPIPS needs views of {_MIN_ROUND_TRIP_RESOLUTION} px or more."
            return None, None
        vgg = self._try_load("round_trip", load_vgg, self._options.perceptual)
        if vgg is None:
            return None, None
        return vgg, self._try_load("round_trip", load_decoder, self._options.encoders[0])

    def _measure_round_trip(self, changed: Gaussians, noise_baseline: Gaussians) -> RoundTrip | None:
        if self._round_trip_evaluator is None or self._vgg is None:
            return None
        # The decoder was released after the original's views. If its files have gone since, the job still finishes.
        decoder = self._try_load("round_trip", load_decoder, self._options.encoders[0])
        if decoder is None:
            return None
        return self._round_trip_evaluator.measure_damage(changed, noise_baseline, decoder, self._vgg)
