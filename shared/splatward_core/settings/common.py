"""The settings that several jobs share."""

from dataclasses import dataclass, replace
from typing import Any

from ..errors import SettingsError
from ..formats.comfyui_workflow import list_example_workflows
from .base import Settings, declare_model_setting, declare_setting
from .editor_families import ENCODER_ALIASES
from .editors import (
    COMFYUI,
    DEFAULT_COMFYUI_URL,
    EDITOR_SPECS,
    INSTRUCT_PIX2PIX,
    normalize_comfyui_url,
    resolve_editor_name,
)


@dataclass(frozen=True, kw_only=True)
class SceneSettings(Settings):
    """The settings of every job that renders an asset."""

    rig: str = declare_setting(
        "auto",
        "Choose where cameras are placed when none are given",
        choices={
            "auto": "Plan the cameras by what they show, so that they cover the asset",
            "object": "Place the cameras around the asset",
            "room": "Place the cameras inside the asset",
        },
    )


@dataclass(frozen=True, kw_only=True)
class EditorChoiceSettings(SceneSettings):
    """The settings of a job that can run an image editor."""

    editor: str = declare_setting(
        EDITOR_SPECS[INSTRUCT_PIX2PIX].repository,
        f"Choose the image editor: {', '.join(EDITOR_SPECS)}. For another checkpoint of one of these models, give a"
        " Hugging Face name or a directory",
        is_model=True,
    )
    comfyui_url: str = declare_setting(
        DEFAULT_COMFYUI_URL,
        "Set the address of ComfyUI, as seen from the machine that runs the job. With the editor comfyui, it receives"
        " renders of the unprotected asset",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "comfyui_url", normalize_comfyui_url(self.comfyui_url))

    @property
    def uses_comfyui(self) -> bool:
        """Whether the job may send renders to `comfyui_url`."""
        return self.editor == COMFYUI

    def list_models(self) -> set[str]:
        return Settings.list_models(replace(self, editor=resolve_editor_name(self.editor)))

    def check_workflow_input(self, *, has_workflow: bool) -> None:
        """Raise a SettingsError unless there is a workflow if and only if the job uses ComfyUI."""
        if self.uses_comfyui and not has_workflow:
            raise SettingsError(
                "The editor comfyui needs a workflow: give a file in API format (--workflow), or one of the examples"
                f" {', '.join(list_example_workflows())}."
            )
        if has_workflow and not self.uses_comfyui:
            raise SettingsError(f"A workflow needs editor=comfyui (--editor comfyui), but editor={self.editor}.")


def declare_encoder_setting() -> Any:
    return declare_setting(
        (ENCODER_ALIASES["sd1"],),
        f"Choose the AI editors that the protection is for: {', '.join(ENCODER_ALIASES)}, or the Hugging Face name or"
        " the directory of another editor or of its VAE. Only the VAE is downloaded",
        is_model=True,
        aliases=ENCODER_ALIASES,
    )


def declare_sam_setting() -> Any:
    return declare_model_setting(
        "facebook/sam-vit-base",
        "Set the Segment Anything model (SAM) that finds masks; a segment-anything checkpoint file also works",
    )


def declare_perceptual_setting() -> Any:
    return declare_model_setting("timm/vgg16.tv_in1k", "Set the VGG-16 model that measures perceptual distance (LPIPS)")
