"""The interface of an instruction-guided image editor, and the narrower one of an editor that can be fine-tuned."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from splatward_core.settings.edit import EditorSettings
from splatward_core.settings.editors import EditorSpec

from ...ops.image import resize_image

StepCallback = Callable[[], None]  # is called while an editor works, and may raise `Cancelled`


@dataclass(frozen=True)
class SamplingConfig:
    """The length and the guidance scales of one sampling run."""

    num_inference_steps: int
    guidance_scale: float  # the weight of the prompt
    image_guidance_scale: float  # the weight of the source image, which only InstructPix2Pix has

    @classmethod
    def from_settings(cls, settings: EditorSettings, spec: EditorSpec) -> Self:
        """Return the values in `settings`, with the editor's own default for each that is None."""
        return cls(settings.get_denoising_steps(spec), settings.get_text_guidance(spec), settings.image_guidance)


def convert_output(output: Image.Image, source: Tensor) -> Tensor:
    """Return an editor's RGB `output` as a tensor with the shape [H, W, 3] and the device of `source`."""
    height, width = source.shape[:2]
    image = torch.from_numpy(np.array(output)) / 255
    return resize_image(image, height, width, "bicubic").clamp(0, 1).to(source.device)


class ImageEditor(Protocol):
    """What every editor can do."""

    spec: EditorSpec
    uses_reference: bool  # whether `edit_image` is affected by its `reference`

    def edit_image(
        self,
        image: Tensor,
        prompt: str,
        seed: int,
        config: SamplingConfig,
        *,
        reference: Tensor | None = None,
        on_step: StepCallback | None = None,
    ) -> Tensor:
        """Return the edit [H, W, 3] in [0, 1], on the device of `image`. Its content may be shifted or scaled.

        Args:
            image: The image [H, W, 3] to edit, of any size.
            prompt: The instruction, which the editor receives unchanged.
            seed: The seed of all noise.
            config: The step count and the guidance scales.
            reference: An image [H, W, 3] of the same view that the edit should resemble. An editor that takes several
                images receives it as the second one, and InstructPix2Pix starts its denoising from it.
            on_step: Is called after each denoising step, or periodically while another program works.
        """


@runtime_checkable
class FineTunableEditor(ImageEditor, Protocol):
    """A differentiable editor that can be fine-tuned. The layout of its embeddings and latents is private to it."""

    def encode_prompt(self, prompt: str, config: SamplingConfig) -> Tensor:
        """Return the `prompt_embeds` for `sample` calls with the same `config`."""

    def encode_image(self, image: Tensor) -> Tensor:
        """Return the `image_latents` that condition `sample` on the source `image` [H, W, 3]."""

    def sample(
        self,
        image_latents: Tensor,
        prompt_embeds: Tensor,
        image_shape: Sequence[int],
        config: SamplingConfig,
        generator: torch.Generator,
        *,
        inpaint_image: Tensor | None = None,
        inpaint_mask: Tensor | None = None,
        init_image: Tensor | None = None,
        strength: float = 1.0,
        on_step: StepCallback | None = None,
    ) -> Tensor:
        """Denoise one edited image [H, W, 3]. It is not clipped to [0, 1], and gradients flow through every step.

        Args:
            image_latents: The result of `encode_image`.
            prompt_embeds: The result of `encode_prompt`.
            image_shape: The source image's shape, starting with its height and width.
            config: The step count and the guidance scales.
            generator: A CPU generator, from which all noise is drawn.
            inpaint_image: An image [H, W, 3] that each step is reset to within `inpaint_mask`.
            inpaint_mask: The weight [H, W, 1] of `inpaint_image`: 1 preserves a pixel, and 0 generates it.
            init_image: An image [H, W, 3] whose noised latents replace the pure noise at the start.
            strength: The final fraction of the steps that is run from `init_image`.
            on_step: Is called after each denoising step.
        """

    def attach_lora_adapters(
        self, names: Sequence[str], rank: int, seed: int
    ) -> AbstractContextManager[dict[str, list[Tensor]]]:
        """Add one active, frozen LoRA adapter per name for the duration of the context, and give their parameters."""
