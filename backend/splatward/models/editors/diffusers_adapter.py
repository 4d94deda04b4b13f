"""Inference-only editors for evaluation, and the adapter that runs any diffusers pipeline on an image tensor.

To evaluate against another editor, describe its pipeline in a `PipelineSpec` and wrap `DiffusersAdapter.run_pipeline`.
Adapters are not cached, because each pipeline takes gigabytes.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from splatward_core.errors import ModelLoadError
from splatward_core.formats.prompts import EditPrompt

from ...engine.device import select_model_device, select_model_dtype
from ...ops.image import resize_image
from ..loading import (
    WRONG_KIND_REASON,
    check_pipeline_weights,
    check_vocabulary,
    load_pretrained,
    log_model_load,
    suppress_library_logs,
)

# Maps an image [H, W, 3], a prompt and a seed to the edited image [H, W, 3].
EditFn = Callable[[Tensor, EditPrompt, int], Tensor]

NUM_INFERENCE_STEPS = 20
_SIZE_MULTIPLE = 64  # Every supported denoiser can downsample an image whose sides are multiples of this.
_SDXL_GUIDANCE_SCALE = 3.0
_SDEDIT_STRENGTH = 0.5


@dataclass(frozen=True)
class PipelineSpec:
    """How to load one kind of diffusers pipeline."""

    class_name: str
    description: str  # A noun phrase for error messages, such as "a DDPM".
    accepts_denoiser: Callable[[Any], bool]  # Takes the config of the UNet or the transformer.
    load_options: Mapping[str, Any] = field(default_factory=dict)  # Extra arguments of `from_pretrained`.


def get_denoiser(pipeline: Any) -> Any:
    """Return the pipeline's denoising network, which is a UNet or a diffusion transformer."""
    return pipeline.unet if "unet" in pipeline.components else pipeline.transformer


def compute_padded_size(image: Tensor) -> tuple[int, int]:
    """Return the height and width of `image` [H, W, 3], rounded up to a size that the denoisers accept."""
    height, width = image.shape[:2]
    return height + -height % _SIZE_MULTIPLE, width + -width % _SIZE_MULTIPLE


def pad_input(image: Tensor) -> Tensor:
    """Clip `image` [H, W, 3], and return it as a batch [1, 3, H', W'] with replicated bottom and right edges."""
    padded_height, padded_width = compute_padded_size(image)
    padding = (0, padded_width - image.shape[1], 0, padded_height - image.shape[0])
    batch = image.clamp(0, 1).permute(2, 0, 1)[None]
    return torch.nn.functional.pad(batch, padding, mode="replicate")


def crop_output(batch: Tensor, input_image: Tensor) -> Tensor:
    """Undo `pad_input(input_image)` on an output `batch` [1, 3, H', W'], which may also have been upscaled."""
    height, width = input_image.shape[:2]
    padded_image = resize_image(batch[0].float().permute(1, 2, 0), *compute_padded_size(input_image))
    return padded_image[:height, :width].clamp(0, 1).to(input_image.device)


def _load_pipeline(spec: PipelineSpec, name: str, **options: Any) -> Any:
    import diffusers

    pipeline = getattr(diffusers, spec.class_name).from_pretrained(name, **spec.load_options, **options)
    if not spec.accepts_denoiser(get_denoiser(pipeline).config):
        raise ModelLoadError(WRONG_KIND_REASON)
    check_pipeline_weights(pipeline)
    if getattr(pipeline, "tokenizer", None) is not None:
        check_vocabulary(pipeline.tokenizer, pipeline.text_encoder.config)
    return pipeline


class DiffusersAdapter:
    """A diffusers pipeline on the model device, which takes and returns image tensors of any size."""

    def __init__(self, spec: PipelineSpec, name: str) -> None:
        """Load the pipeline in the Hugging Face repository or the directory `name`."""
        device = select_model_device()
        dtype = select_model_dtype(device)
        log_model_load(spec.class_name, name, device, dtype)
        load_model = functools.partial(_load_pipeline, spec)
        pipeline = load_pretrained(load_model, name, spec.description, ["diffusers", "transformers"])
        with suppress_library_logs():  # diffusers warns about every cast, even if no module needs float32.
            self.pipeline = pipeline.to(device, dtype)
        self.pipeline.set_progress_bar_config(disable=True)

    def run_pipeline(self, image: Tensor, prompt: str, seed: int, **options: Any) -> Tensor:
        """Return the pipeline's output [H, W, 3] for `image` [H, W, 3]. `options` are passed to the pipeline."""
        output = self.pipeline(
            prompt=prompt,
            image=pad_input(image),
            num_inference_steps=NUM_INFERENCE_STEPS,
            generator=torch.Generator().manual_seed(seed),
            output_type="pt",
            **options,
        )
        return crop_output(output.images, image)


_SDXL_INSTRUCT_PIX2PIX = PipelineSpec(
    "StableDiffusionXLInstructPix2PixPipeline",
    "an SDXL InstructPix2Pix",
    lambda config: config.in_channels == 2 * config.out_channels and config.addition_embed_type == "text_time",
)
_SDEDIT = PipelineSpec(
    "StableDiffusionImg2ImgPipeline",
    "a Stable Diffusion",
    lambda config: config.in_channels == config.out_channels and not config.addition_embed_type,
    {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False},
)


def load_sdxl_instruct_pix2pix(name: str) -> EditFn:
    """Load an SDXL InstructPix2Pix checkpoint, which follows the prompt's instruction."""
    adapter = DiffusersAdapter(_SDXL_INSTRUCT_PIX2PIX, name)

    def edit_image(image: Tensor, prompt: EditPrompt, seed: int) -> Tensor:
        height, width = compute_padded_size(image)
        return adapter.run_pipeline(
            image, prompt.instruction, seed, height=height, width=width, guidance_scale=_SDXL_GUIDANCE_SCALE
        )

    return edit_image


def load_sdedit(name: str) -> EditFn:
    """Load Stable Diffusion for SDEdit (Meng et al. 2022), which denoises toward the prompt's target caption."""
    adapter = DiffusersAdapter(_SDEDIT, name)

    def edit_image(image: Tensor, prompt: EditPrompt, seed: int) -> Tensor:
        return adapter.run_pipeline(image, prompt.after, seed, strength=_SDEDIT_STRENGTH)

    return edit_image
