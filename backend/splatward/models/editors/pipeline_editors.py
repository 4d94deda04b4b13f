"""FLUX.2 klein, FLUX.1 Kontext and Qwen-Image-Edit, each through its own diffusers pipeline and sampler."""

import logging
import math
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from splatward_core.settings.editors import EditorSpec

from ...engine import memory
from ...ops.image import to_pil_image
from ..loading import suppress_library_logs
from .base import SamplingConfig, StepCallback, convert_output

logger = logging.getLogger(__name__)

# The weights are published in this precision. In float32 they would take twice the memory.
PIPELINE_DTYPE = torch.bfloat16
_ACTIVATION_BYTES = 4e9  # the GPU memory to leave free for one edit of a megapixel


def _count_weight_bytes(pipeline: Any) -> list[int]:
    """Return the size of each network in `pipeline`."""
    networks = [component for component in pipeline.components.values() if isinstance(component, torch.nn.Module)]
    return [sum(parameter.nbytes for parameter in network.parameters()) for network in networks]


def move_pipeline(pipeline: Any, device: torch.device) -> None:
    """Move `pipeline` to `device`. A CUDA device that is too small for it gets one network, or one layer, at a time."""
    if device.type != "cuda":  # The CPU and an Apple GPU share their memory, so offloading would free none.
        pipeline.to(device)
        return
    weight_bytes = _count_weight_bytes(pipeline)
    available_bytes = torch.cuda.mem_get_info(device)[0] - _ACTIVATION_BYTES
    if memory.is_low_memory_mode() or max(weight_bytes) > available_bytes:
        logger.info("Offloading the editor by layer.")
        pipeline.enable_sequential_cpu_offload(device=device)
    elif sum(weight_bytes) > available_bytes:
        logger.info("Offloading the editor by network.")
        pipeline.enable_model_cpu_offload(device=device)
    else:
        pipeline.to(device)


class PipelineEditor:
    """An `ImageEditor` that calls a diffusers pipeline. A subclass gives the arguments that are particular to it."""

    pipeline_class_name: ClassVar[str]
    uses_reference = True

    def __init__(self, pipeline: Any, spec: EditorSpec) -> None:
        self.spec = spec
        self._pipeline = pipeline
        pipeline.set_progress_bar_config(disable=True)

    @classmethod
    def load_pipeline(cls, name: str, **options: Any) -> Any:
        """Load the diffusers pipeline `name`, with the `options` of `from_pretrained`."""
        import diffusers

        return getattr(diffusers, cls.pipeline_class_name).from_pretrained(name, torch_dtype=PIPELINE_DTYPE, **options)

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
        """Return the edit [H, W, 3] of `image` [H, W, 3]. `ImageEditor.edit_image` describes the arguments."""
        images = [image] if reference is None or not self.uses_reference else [image, reference]

        def report_step(*_: object) -> dict[str, Tensor]:
            if on_step is not None:
                on_step()
            return {}  # the tensors to replace

        with suppress_library_logs():
            output = self._pipeline(
                prompt=prompt,
                num_inference_steps=config.num_inference_steps,
                generator=torch.Generator().manual_seed(seed),
                callback_on_step_end=report_step,
                **self._create_arguments([to_pil_image(tensor) for tensor in images], config),
            )
        return convert_output(output.images[0], image)

    def _create_arguments(self, images: list[Image.Image], config: SamplingConfig) -> dict[str, Any]:
        """Return the pipeline's arguments for the image to edit, which any reference image follows."""
        raise NotImplementedError


class Flux2KleinEditor(PipelineEditor):
    """FLUX.2 klein, which edits at the size of its input."""

    pipeline_class_name = "Flux2KleinPipeline"
    # The limits of `Flux2ImageProcessor.check_image_input`.
    _MIN_SIDE = 64
    _MAX_ASPECT_RATIO = 8

    def _create_arguments(self, images: list[Image.Image], config: SamplingConfig) -> dict[str, Any]:
        # The pipeline would crop an image to a multiple of its patch size, and so shift the edit against the view.
        patch_size = 2 * self._pipeline.vae_scale_factor
        min_side = max(self._MIN_SIDE, (max(images[0].size) + patch_size) / self._MAX_ASPECT_RATIO)
        width, height = (patch_size * math.ceil(max(side, min_side) / patch_size) for side in images[0].size)
        return {"image": [image.resize((width, height)) for image in images], "guidance_scale": config.guidance_scale}


class FluxKontextEditor(PipelineEditor):
    """FLUX.1 Kontext, which takes one image, at one of the sizes that it was trained on."""

    pipeline_class_name = "FluxKontextPipeline"
    uses_reference = False

    def _create_arguments(self, images: list[Image.Image], config: SamplingConfig) -> dict[str, Any]:
        from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS

        # The pipeline resizes its input to this size, but by default it would generate a square image from that.
        aspect_ratio = images[0].width / images[0].height
        width, height = min(PREFERRED_KONTEXT_RESOLUTIONS, key=lambda size: abs(size[0] / size[1] - aspect_ratio))
        size_arguments = {"width": width, "height": height, "max_area": width * height}
        return {"image": images[0], "guidance_scale": config.guidance_scale, **size_arguments}


class QwenImageEditor(PipelineEditor):
    """Qwen-Image-Edit from version 2509, which resizes each image to a megapixel."""

    pipeline_class_name = "QwenImageEditPlusPipeline"

    @classmethod
    def load_pipeline(cls, name: str, **options: Any) -> Any:
        import transformers

        class ImageOnlyProcessor(transformers.Qwen2VLProcessor):
            """The processor without its video part, which needs torchvision. Its parts are read from this signature."""

            def __init__(self, image_processor: Any, tokenizer: Any) -> None:
                super().__init__(image_processor, tokenizer)

        # The processor's own `from_pretrained` asks for a config.json that the hub lacks, and so it fails offline.
        part_classes = (transformers.Qwen2VLImageProcessor, transformers.Qwen2Tokenizer)
        processor = ImageOnlyProcessor(
            *(part.from_pretrained(name, subfolder="processor", **options) for part in part_classes)
        )
        return super().load_pipeline(name, processor=processor, **options)

    def _create_arguments(self, images: list[Image.Image], config: SamplingConfig) -> dict[str, Any]:
        # Without a negative prompt, the pipeline ignores `true_cfg_scale`.
        return {"image": images, "true_cfg_scale": config.guidance_scale, "negative_prompt": " "}
