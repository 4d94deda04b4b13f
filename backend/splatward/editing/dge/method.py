"""DGE's schedule: rounds of editing all views together, each followed by a part of one fit of the Gaussians."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera
from splatward_core.settings.edit import EditSettings

from ...engine.phase import Iterations, Phase, StateDict
from ...engine.state_loading import check_shape
from ...models.vgg import FeatureExtractor
from ...rendering import render
from ..gaussian_fitting import DENSIFICATION_INTERVAL, GaussianFittingPhase
from ..state import EditState
from .sampler import MultiViewSampler

_ROUND_TIMESTEPS = (999, 300, 300, 21)  # to which each round noises the renders; the last one repeats
_STEPS_PER_ROUND = 500 // DENSIFICATION_INTERVAL  # steps of `GaussianFittingPhase`


def unify_image_sizes(cameras: Sequence[Camera]) -> list[Camera]:
    """Crop or extend each camera's image about its center to the size of the first, so that views form a batch."""
    width, height = cameras[0].width, cameras[0].height
    return [item.with_crop((item.width - width) / 2, (item.height - height) / 2, width, height) for item in cameras]


def _get_round_timestep(round_index: int) -> int:
    return _ROUND_TIMESTEPS[min(round_index, len(_ROUND_TIMESTEPS) - 1)]


class DgePhase(Phase):
    """Each step is one of `GaussianFittingPhase`. The first step of a round edits the current renders before that.

    `create_target` maps a view's index and its edit [H, W, 3] to the image to fit.
    """

    name = "dge"

    def __init__(
        self,
        sampler: MultiViewSampler,
        state: EditState,
        cameras: Sequence[Camera],
        create_target: Callable[[int, Tensor], Tensor],
        perceptual: FeatureExtractor | None,
        settings: EditSettings,
    ) -> None:
        self._sampler = sampler
        self._cameras = cameras
        self._create_target = create_target
        self._seed = settings.seed
        self._targets: list[Tensor] = []  # The fit reads this list, so it is changed in place.
        rng = np.random.default_rng(settings.seed)
        self._fitting = GaussianFittingPhase(state, cameras, self._targets, perceptual, settings.update_steps, rng)
        self.step_count = self._fitting.step_count

    @property
    def state(self) -> EditState:
        """The asset as it has been fitted so far."""
        return self._fitting.state

    def count_iterations(self, step_count: int) -> int:
        timesteps = map(_get_round_timestep, range(math.ceil(step_count / _STEPS_PER_ROUND)))
        return self._fitting.count_iterations(step_count) + sum(map(self._sampler.count_iterations, timesteps))

    def step(self, index: int) -> Iterations:
        round_index, step_in_round = divmod(index, _STEPS_PER_ROUND)
        if step_in_round == 0:
            with torch.no_grad():
                renders = [render(self.state.gaussians, camera)[0] for camera in self._cameras]
            rng = np.random.default_rng([self._seed, round_index])
            yield from self._sampler.sample(renders, _get_round_timestep(round_index), rng)
            self._targets[:] = [self._create_target(*item) for item in enumerate(self._sampler.edited_images)]
        yield from self._fitting.step(index)

    def state_dict(self) -> StateDict:
        return self._fitting.state_dict() | {"dge_targets": self._targets}

    def load_state_dict(self, state: StateDict) -> None:
        self._fitting.load_state_dict(state)
        for camera, target in zip(self._cameras, state["dge_targets"], strict=True):
            check_shape(target, (camera.height, camera.width, 3))
        self._targets[:] = [target.to(self.state.gaussians.device) for target in state["dge_targets"]]
