"""DGE's joint denoising of all views."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera
from splatward_core.scene.camera_rig import compute_z_up_rotation

from ...models.editors import SamplingConfig
from ...models.editors.instruct_pix2pix import InstructPix2PixEditor
from .attention import attach_key_view_attention

_GROUP_SIZE = 5  # views, of which one is a key at each step
_MIN_SHARED_TIMESTEP = 100  # below it, the attention is ordinary


def group_by_azimuth(cameras: Sequence[Camera], up: np.ndarray) -> list[list[int]]:
    """Return the indices of `cameras` in the order of their azimuth about `up` [3], in consecutive groups."""
    directions = np.array([camera.rotation[:, 2] for camera in cameras]) @ compute_z_up_rotation(up).T
    order = np.arctan2(directions[:, 1], directions[:, 0]).argsort(kind="stable").tolist()
    return [order[start : start + _GROUP_SIZE] for start in range(0, len(order), _GROUP_SIZE)]


class MultiViewSampler:
    """Edits `originals` [H, W, 3] together by DDIM. They are the views of `cameras`, and all have one size."""

    def __init__(
        self,
        editor: InstructPix2PixEditor,
        cameras: Sequence[Camera],
        originals: Sequence[Tensor],
        up: np.ndarray,
        prompt: str,
        config: SamplingConfig,
    ) -> None:
        self.edited_images: list[Tensor] = []  # [H, W, 3] each; `sample` fills it
        self._editor = editor
        self._cameras = cameras
        self._originals = originals
        self._config = config
        self._groups = group_by_azimuth(cameras, up)
        self._prompt_embeds = editor.encode_prompt(prompt, config)
        self._scheduler = editor.create_ddim_scheduler(config.num_inference_steps)

    def count_iterations(self, max_timestep: int) -> int:
        """Return how often `sample` yields."""
        return len(self._select_timesteps(max_timestep)) * len(self._cameras)

    @torch.no_grad()
    def sample(self, images: Sequence[Tensor], max_timestep: int, rng: np.random.Generator) -> Iterator[None]:
        """Noise `images` [H, W, 3] to `max_timestep`, and denoise them. Yield after each step of each view."""
        editor = self._editor
        timesteps = self._select_timesteps(max_timestep)
        image_latents = torch.cat([editor.encode_image(image) for image in self._originals])  # [V, 4, h, w]
        latents = torch.cat([editor.encode_scaled_latents(image) for image in images])
        noise = torch.from_numpy(rng.standard_normal(latents.shape, np.float32)).to(latents.device)
        latents = self._scheduler.add_noise(latents, noise, timesteps[0])

        def predict_noise(indices: list[int], timestep: Tensor) -> Tensor:
            return editor.predict_batch_noise(
                latents[indices], timestep, image_latents[indices], self._prompt_embeds, self._config
            )

        with attach_key_view_attention(editor.unet, (latents.shape[2], latents.shape[3])) as attention:
            for timestep in timesteps:
                attention.reset()
                if timestep >= _MIN_SHARED_TIMESTEP:
                    key_indices = [int(rng.choice(group)) for group in self._groups]
                    attention.start_key_pass([self._cameras[index] for index in key_indices])
                    predict_noise(key_indices, timestep)
                predictions = []
                for index, camera in enumerate(self._cameras):
                    attention.start_view_pass(camera)
                    predictions.append(predict_noise([index], timestep))
                    yield None
                latents = self._scheduler.step(torch.cat(predictions), timestep, latents).prev_sample
        height, width = images[0].shape[:2]
        self.edited_images = [
            editor.decode_latents(view_latents, height, width).clamp(0, 1).to(images[0].device)
            for view_latents in latents.split(1)
        ]

    def _select_timesteps(self, max_timestep: int) -> Tensor:
        """Return the schedule's timesteps up to `max_timestep`, and at least the last one."""
        timesteps = self._scheduler.timesteps
        return timesteps[timesteps <= max(max_timestep, int(timesteps[-1]))]
