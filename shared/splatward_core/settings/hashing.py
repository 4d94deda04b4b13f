"""The settings that enter the hash of a request, which names the request's checkpoint."""

from typing import Any

from .base import Settings
from .edit import EditSettings
from .editors import EDITOR_SPECS, INSTRUCT_PIX2PIX, find_editor_spec
from .protect import ProtectSettings

# Release 0.1.0 hashed these settings, in this order, even at their defaults. The lists are part of a stored format.
_ALWAYS_HASHED_NAMES = {
    "protect": "rig strength draft method objective budget resolution steps seed encoder sam again",
    "edit": (
        "rig gt_view prompt editor resolution seed denoising_steps text_guidance image_guidance click rectangle words"
        " box sam detector method views gt_iterations view_iterations view_order separate_loras lora_rank"
        " learning_rate own_weight neighbour_weight gt_weight update_steps perceptual"
    ),
}


def _get_released_edit_defaults(settings: EditSettings) -> dict[str, Any]:
    """Return InstructPix2Pix's values of the settings that are left to the editor. Release 0.1.0 hashed those."""
    spec = EDITOR_SPECS[INSTRUCT_PIX2PIX]
    if find_editor_spec(settings.editor) not in (None, spec):
        return {}
    defaults = {"denoising_steps": spec.denoising_steps, "text_guidance": spec.text_guidance, "method": "anchored"}
    return {name: value for name, value in defaults.items() if name not in settings.get_overrides()}


def select_hashed_settings(kind: str, settings: Settings) -> dict[str, Any]:
    """Return the values to hash for a job of `kind`. A newer setting is included only if it is not at its default."""
    always_hashed = {name: getattr(settings, name) for name in _ALWAYS_HASHED_NAMES.get(kind, "").split()}
    if isinstance(settings, EditSettings):
        always_hashed |= _get_released_edit_defaults(settings)
        if not settings.uses_sam and "sam" not in settings.get_overrides():
            always_hashed["sam"] = ProtectSettings.sam  # the default of release 0.1.0
    if isinstance(settings, ProtectSettings):
        always_hashed["objective"] = settings.resolved_objective  # Release 0.1.0 had no "auto".
    return always_hashed | dict(sorted(settings.get_overrides().items()))
