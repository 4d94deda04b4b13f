"""Instruct-GS2GS as an attacker would run it: edit every view, fit the Gaussians to the edits, and repeat."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ...editing.gaussian_fitting import GaussianFittingPhase
from ...editing.state import EditState
from ...engine.phase import Iterations, SingleStepPhase
from ...models.editors import FineTunableEditor, SamplingConfig
from ...models.vgg import FeatureExtractor
from ...rendering import Gaussians, render

ROUND_COUNT = 3
_SAMPLING_CONFIG = SamplingConfig(num_inference_steps=20, guidance_scale=12.5, image_guidance_scale=1.5)
_STRENGTH_RANGE = (0.7, 0.98)  # each edit runs a random final fraction of the denoising steps


class InstructGs2GsPhase(SingleStepPhase):
    """Edits `gaussians` by `prompt`, with `fitting_step_count` steps per round. The result is in `state`."""

    name = "instruct-gs2gs"

    def __init__(
        self,
        gaussians: Gaussians,
        cameras: Sequence[Camera],
        editor: FineTunableEditor,
        perceptual: FeatureExtractor,
        prompt: str,
        fitting_step_count: int,
        seed: int,
    ) -> None:
        self.state = EditState.from_gaussians(gaussians)
        self._cameras = cameras
        self._editor = editor
        self._perceptual = perceptual
        self._fitting_step_count = fitting_step_count
        self._rng = np.random.default_rng(seed)
        self._generator = torch.Generator().manual_seed(seed)
        self._prompt_embeds = editor.encode_prompt(prompt, _SAMPLING_CONFIG)
        # Each edit starts from the current render, but is conditioned on the original one.
        self._image_latents = [editor.encode_image(render(gaussians, camera)[0]) for camera in cameras]
        self.iteration_count = ROUND_COUNT * (len(cameras) + fitting_step_count)

    def step(self, index: int) -> Iterations:
        for _ in range(ROUND_COUNT):
            targets = []
            for view_index in range(len(self._cameras)):
                targets.append(self._edit_view(view_index))
                yield None
            fitting = GaussianFittingPhase(
                self.state,
                self._cameras,
                targets,
                self._perceptual,
                self._fitting_step_count,
                self._rng,
                anchored=False,
            )
            for _ in fitting.iterate():
                yield None
            self.state = fitting.state

    @torch.no_grad()
    def _edit_view(self, view_index: int) -> Tensor:
        image = render(self.state.gaussians, self._cameras[view_index])[0]
        edited_image = self._editor.sample(
            self._image_latents[view_index],
            self._prompt_embeds,
            image.shape,
            _SAMPLING_CONFIG,
            self._generator,
            init_image=image,
            strength=self._rng.uniform(*_STRENGTH_RANGE),
        )
        return edited_image.clamp(0, 1).to(image.device)
