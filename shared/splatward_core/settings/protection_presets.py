"""What each value of the `strength` setting optimizes, and how visible it may be."""

from typing import NamedTuple


class VisibilityLimits(NamedTuple):
    """The limits on a perturbation's mean visibility, over the asset's pixels in its renders."""

    min_psnr: float  # dB
    max_lpips: float


class StrengthPreset(NamedTuple):
    """One value of `strength`. Each method has its own budget for it, in `MethodSpec.budgets`."""

    description: str  # shown in `--help` and in Blender's tooltip
    objective: str  # what `objective="auto"` means
    limits: VisibilityLimits  # of the baked method


STRENGTH_PRESETS = {
    "subtle": StrengthPreset(
        "The change is the hardest to see, and the protection is the weakest",
        "untargeted",
        VisibilityLimits(min_psnr=41, max_lpips=0.05),
    ),
    "balanced": StrengthPreset(
        "The change is visible close up",
        "untargeted",
        VisibilityLimits(min_psnr=36, max_lpips=0.1),
    ),
    # AdLift's Table 1 implies 31 dB between its protected and unprotected renders.
    "strong": StrengthPreset(
        "The change is visible. It uses the AdLift paper's targeted loss, at that paper's visibility",
        "targeted",
        VisibilityLimits(min_psnr=31, max_lpips=0.2),
    ),
}
