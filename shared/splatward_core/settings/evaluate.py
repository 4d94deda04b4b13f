"""The settings of the evaluate job."""

from dataclasses import dataclass

from .base import Names, declare_model_setting, declare_setting
from .common import (
    EditorChoiceSettings,
    declare_encoder_setting,
    declare_perceptual_setting,
    declare_sam_setting,
)
from .edit import VIEW_SIZE
from .editors import COMFYUI, EDITOR_SPECS, INSTRUCT_PIX2PIX, EditorSpec

# The display name of each editor, which is also stored in report.json.
EDITOR_DISPLAY_NAMES = {
    "instruct-pix2pix": "InstructPix2Pix",
    "magicbrush": "MagicBrush",
    "sdxl": "SDXL InstructPix2Pix",
    "sdedit": "SDEdit",
    "instruct-gs2gs": "Instruct-GS2GS, in 3D",
    "dge": "DGE, in 3D",
    "splatward": "Splatward's editor, in 3D",
    **{name: spec.display_name for name, spec in EDITOR_SPECS.items()},
}


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(EditorChoiceSettings):
    full: bool = declare_setting(
        False,
        "Run the slow, complete evaluation. It measures whole views and not crops, and adds SAM, a refit of the"
        " Gaussians, diffusion models and the 3D editors",
    )
    change: str = declare_setting(
        "auto",
        "Choose whether the changed asset is evaluated as a protection or as an edit",
        choices={
            "auto": "Treat a broad, clearly visible change as an edit, unless the asset is marked as protected",
            "protection": "Report which attacks remove the protection, and how it affects editors",
            "edit": "Report how well the edit follows the first prompt, and how consistent its views are",
        },
    )
    resolution: int = declare_setting(
        VIEW_SIZE,
        "Set the longer side of the views on which the verdict is measured",
        minimum=64,
        maximum=1024,
        unit="pixels",
    )
    editors: Names | None = declare_setting(
        None,
        "Choose the AI editors that run the prompts on both assets. By default they are `editor`, in 2D and in"
        " Splatward's 3D edit. If that is an InstructPix2Pix, the editors of the AdLift paper run too",
        choices={name: f"Run {display_name}" for name, display_name in EDITOR_DISPLAY_NAMES.items()},
    )
    views: int = declare_setting(
        24, "Set the number of views that each 3D editor and the refit attack train on", minimum=2, maximum=200
    )
    update_steps: int = declare_setting(
        1500,
        "Set the number of steps in which Splatward's editor and DGE fit the Gaussians. Instruct-GS2GS takes five"
        " times as many, and the refit attack a fifth",
        minimum=5,
        maximum=100_000,
    )
    encoder: Names = declare_encoder_setting()
    sam: str = declare_sam_setting()
    perceptual: str = declare_perceptual_setting()
    magicbrush: str = declare_model_setting(
        "vinesmsuic/magicbrush-jul7", "Set the InstructPix2Pix model that the magicbrush editor runs"
    )
    sdxl: str = declare_model_setting(
        "diffusers/sdxl-instructpix2pix-768", "Set the SDXL InstructPix2Pix model that the sdxl editor runs"
    )
    sdedit: str = declare_model_setting(
        "stable-diffusion-v1-5/stable-diffusion-v1-5", "Set the Stable Diffusion model that the sdedit editor runs"
    )
    upscaler: str = declare_model_setting(
        "stabilityai/stable-diffusion-x4-upscaler", "Set the diffusion upscaler that tries to remove the protection"
    )
    purifier: str = declare_model_setting(
        "google/ddpm-ema-church-256", "Set the DDPM that tries to remove the protection by diffusion purification"
    )
    clip: str = declare_model_setting(
        "openai/clip-vit-base-patch32", "Set the CLIP model that scores how well an edit follows its prompt"
    )
    inception: str = declare_model_setting(
        "timm/inception_v3.tv_in1k", "Set the Inception v3 model that compares sets of edited images (FID, F8 and F1/8)"
    )

    @property
    def uses_comfyui(self) -> bool:
        return super().uses_comfyui or COMFYUI in (self.editors or ())

    def list_models(self) -> set[str]:
        repositories = {EDITOR_SPECS[name].repository for name in self.editors or () if name in EDITOR_SPECS}
        return super().list_models() | repositories - {""}

    def select_editors(self, spec: EditorSpec) -> Names:
        """Return the ids of the editors to run. `spec` is that of `editor`."""
        if self.editors is not None:
            return self.editors
        if spec.name != INSTRUCT_PIX2PIX:
            return (spec.name, "splatward")
        return tuple(name for name in EDITOR_DISPLAY_NAMES if name == spec.name or name not in EDITOR_SPECS)
