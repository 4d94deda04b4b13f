"""The settings of the protect job and of its preview."""

from dataclasses import dataclass
from typing import Any

from ..scene.camera_rig import TRAINING_VIEW_COUNT, CameraRig
from .base import Names, declare_setting
from .common import SceneSettings, declare_encoder_setting, declare_perceptual_setting, declare_sam_setting
from .editor_families import select_editor_families
from .protection_methods import METHOD_SPECS, MethodSpec
from .protection_presets import STRENGTH_PRESETS

FULL_RESOLUTION = 512
FULL_STEPS = 200
DRAFT_RESOLUTION = 128
DRAFT_STEPS = 24


@dataclass(frozen=True, kw_only=True)
class ProtectSettings(SceneSettings):
    strength: str = declare_setting(
        "balanced",
        "Choose how far colours may change. A stronger protection is more visible",
        choices={name: preset.description for name, preset in STRENGTH_PRESETS.items()},
    )
    draft: bool = declare_setting(False, "Make a quick, weak protection to try the workflow. It is marked as a draft")
    method: str = declare_setting(
        "baked",
        "Choose how the protection is stored in the asset",
        choices={name: spec.description for name, spec in METHOD_SPECS.items()},
    )
    objective: str = declare_setting(
        "auto",
        "Choose what the protection does to an AI editor",
        choices={
            "untargeted": "Move the editor's encoding of each view away from the original's",
            "targeted": "Move the editor's encoding of each view towards that of a target image",
            "segmentation": "Mislead SAM, with which editors find the part to edit. This is slow without a GPU",
            "auto": "Use the targeted objective if the strength is strong, and otherwise the untargeted one",
        },
    )
    budget: float | None = declare_setting(
        None,
        "Limit how far each colour channel may change. By default the strength and the method set the limit. The"
        " mean change scales with it",
        minimum=1,
        maximum=128,
        unit="levels of 255",
    )
    resolution: int | None = declare_setting(
        None,
        f"Set the longer side of the views to protect. The default is {FULL_RESOLUTION} together with the size at which"
        f" the chosen editors work, or {DRAFT_RESOLUTION} for a draft",
        minimum=32,
        maximum=2048,
        unit="pixels",
    )
    steps: int | None = declare_setting(
        None,
        "Set the number of optimization steps, each of which takes one gradient of the encoder. The default is"
        f" {FULL_STEPS}, or more for a scene that needs over {TRAINING_VIEW_COUNT} cameras, or {DRAFT_STEPS} for a"
        " draft",
        minimum=1,
        maximum=1_000_000,
    )
    seed: int | None = declare_setting(
        None,
        "Fix the random seed to make a run repeatable, for tests. Anyone who guesses the seed can undo part of the"
        " protection, so by default it is random. It is never stored in the result",
        minimum=0,
        maximum=2**32 - 1,
    )
    encoder: Names = declare_encoder_setting()
    sam: str = declare_sam_setting()
    perceptual: str = declare_perceptual_setting()
    again: bool = declare_setting(
        False, "Protect an asset that is already protected, which makes the change more visible"
    )

    @property
    def method_spec(self) -> MethodSpec:
        return METHOD_SPECS[self.method]

    @property
    def resolved_objective(self) -> str:
        """The value of `objective`, with "auto" replaced by the objective of `strength`."""
        return STRENGTH_PRESETS[self.strength].objective if self.objective == "auto" else self.objective

    @property
    def budget_levels(self) -> float:
        """The L∞ budget in levels of 255: `budget`, or else the method's budget for `strength`."""
        return self.budget or self.method_spec.budgets[self.strength]

    @property
    def view_size(self) -> int:
        """The longer side of the views in pixels: `resolution`, or else its default."""
        return self.resolution or (DRAFT_RESOLUTION if self.draft else FULL_RESOLUTION)

    @property
    def training_resolutions(self) -> list[int]:
        """The longer sides of the training views in pixels: `view_size`, and by default each editor's working size."""
        if self.resolution or self.draft:
            return [self.view_size]
        families = select_editor_families(self.encoder).values()
        return sorted({FULL_RESOLUTION, *(family.working_resolution for family in families)})

    @property
    def step_count(self) -> int:
        """The number of encoder gradients: `steps`, or else its default for an orbit."""
        return self.steps or (DRAFT_STEPS if self.draft else FULL_STEPS)

    def get_overrides(self) -> dict[str, Any]:
        """Leave out an untargeted `objective` that "auto" would give too. It was the default of release 0.1.0."""
        overrides = super().get_overrides()
        if self.objective == STRENGTH_PRESETS[self.strength].objective == "untargeted":
            del overrides["objective"]
        return overrides

    def compute_step_count(self, rig: CameraRig) -> int:
        """Return the number of encoder gradients on `rig`. The default gives each required view an orbit's share."""
        if self.steps or self.draft or rig.required_view_count is None:
            return self.step_count
        view_count = min(len(rig.training), rig.required_view_count)
        return max(FULL_STEPS, FULL_STEPS * view_count // TRAINING_VIEW_COUNT)


@dataclass(frozen=True, kw_only=True)
class PreviewSettings(SceneSettings):
    """The settings of the preview job. Each is passed on to the `ProtectSettings` of every strength."""

    steps: int = declare_setting(
        16, "Set the number of optimization steps on the window, for each strength", minimum=1, maximum=1000
    )
    encoder: Names = declare_encoder_setting()
    perceptual: str = declare_perceptual_setting()
