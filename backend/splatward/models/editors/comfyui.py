"""A ComfyUI workflow as an image editor."""

import io
import math

from PIL import Image
from torch import Tensor

from splatward_core.formats.comfyui_workflow import (
    IMAGE_TITLE,
    OUTPUT_TITLE,
    PROMPT_TITLE,
    REFERENCE_TITLE,
    SEED_TITLE,
    Workflow,
)
from splatward_core.settings.editors import COMFYUI, EDITOR_SPECS, describe_comfyui_destination

from ...ops.image import to_pil_image
from .base import SamplingConfig, StepCallback, convert_output
from .comfyui_client import ComfyUiClient, ComfyUiError

_MAX_OUTPUT_PIXEL_COUNT = 8192**2
_MAX_ASPECT_RATIO_CHANGE = 1.2  # Rounding a size changes the ratio by less. A fixed output size changes it by more.


class ComfyUiEditor:
    """The `ImageEditor` that runs `workflow` on the ComfyUI at `url`. The workflow has its own steps and guidance."""

    spec = EDITOR_SPECS[COMFYUI]

    def __init__(self, workflow: Workflow, url: str) -> None:
        self.uses_reference = bool(workflow.find_node_ids(REFERENCE_TITLE))
        self._workflow = workflow
        self._client = ComfyUiClient(url)

    def list_notices(self) -> list[str]:
        """Return what the user must know before any image is sent. Raise a ComfyUiError if the server is absent."""
        notices = [describe_comfyui_destination(self._client.url)]
        class_types = sorted({node["class_type"] for node in self._workflow.nodes.values()})
        api_class_types = list(filter(self._client.is_api_node, class_types))
        if api_class_types:
            notices.append(f"The workflow may pass the renders to an online service: {', '.join(api_class_types)}.")
        for title, setting_name in ((PROMPT_TITLE, "prompt"), (SEED_TITLE, "seed")):
            if not self._workflow.find_node_ids(title):
                notices.append(f"The workflow has no node titled {title!r}, so the {setting_name} has no effect on it.")
        return notices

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
        if on_step is not None:
            on_step()  # A job that is already cancelled sends nothing.
        image_name = self._upload_image(image)
        # A Load Image node needs a file, so without a reference it gets the image itself.
        reference_name = self._upload_image(reference) if reference is not None and self.uses_reference else image_name
        values = {IMAGE_TITLE: image_name, REFERENCE_TITLE: reference_name, PROMPT_TITLE: prompt}
        nodes = self._workflow.create_prompt({**values, SEED_TITLE: seed})
        (output_id,) = self._workflow.find_node_ids(OUTPUT_TITLE)
        output = _decode_output(self._client.run_prompt(nodes, output_id, on_step))

        height, width = image.shape[:2]
        if abs(math.log(output.width / output.height * height / width)) > math.log(_MAX_ASPECT_RATIO_CHANGE):
            raise ComfyUiError(
                f"The workflow turned a view of {width}×{height} px into {output.width}×{output.height} px: take its"
                f" output size from the node titled {IMAGE_TITLE!r}."
            )
        return convert_output(output, image)

    def _upload_image(self, image: Tensor) -> str:
        stream = io.BytesIO()
        to_pil_image(image).save(stream, "PNG")
        return self._client.upload_image(stream.getvalue())


def _decode_output(content: bytes) -> Image.Image:
    """Decode the output node's image file, and composite it over black, as views are rendered."""
    try:
        image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "WEBP"))
        if image.width * image.height > _MAX_OUTPUT_PIXEL_COUNT:
            raise ComfyUiError(f"The workflow's output is {image.width}×{image.height} px: output a smaller image.")
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA")).convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ComfyUiError(f"The workflow's output is not a whole PNG, JPEG or WebP image ({error}).") from error
