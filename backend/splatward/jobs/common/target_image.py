"""The user's target image for the targeted objective."""

from torch import Tensor

from splatward_core import ProtectSettings, SettingsError

from .context import JobContext
from .image_input import read_image


def load_target_image(settings: ProtectSettings, context: JobContext) -> Tensor | None:
    """Return the input "target" [H, W, 3], composited on white as a logo usually is, or None."""
    if "target" not in context.inputs:
        return None
    if settings.resolved_objective != "targeted":
        raise SettingsError(
            f"A target image is for the targeted objective, but the objective is {settings.resolved_objective}: choose"
            " the targeted objective, or leave the image out."
        )
    image = read_image(context.inputs["target"])
    return 1 + (image.rgb - 1) * image.alpha
