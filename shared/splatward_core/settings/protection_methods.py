"""The properties of each protection method. The backend's `protection/registry.py` maps the names to classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto


class LossLayer(Enum):
    """The output of the VAE encoder on which the untargeted loss is computed."""

    LATENTS = auto()  # as in AdLift eq. 8
    INNER = auto()  # the features before the last layers, whose gradients transfer better between views


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """What the settings, the objectives and the report need to know about a protection method."""

    name: str  # the value of the `method` setting
    description: str  # shown in `--help` and in Blender's tooltip
    budgets: Mapping[str, int]  # the default L∞ budget for each `strength`, in levels of 255
    adds_gaussians: bool  # if true, the original Gaussians remain, and deleting the added ones removes the protection
    loss_layer: LossLayer
    follows_paper: bool  # if true, only the budget limits it, and its loss against SAM has no clicks


_BAKED_BUDGETS = {"subtle": 16, "balanced": 24, "strong": 36}
# AdLift uses its whole budget on every pixel, so it gets a smaller budget for the same visibility.
_ADLIFT_BUDGETS = {"subtle": 4, "balanced": 8, "strong": 12}

METHOD_SPECS = {
    spec.name: spec
    for spec in (
        MethodSpec(
            name="baked",
            description="Change the base colours of the existing Gaussians",
            budgets=_BAKED_BUDGETS,
            adds_gaussians=False,
            loss_layer=LossLayer.INNER,
            follows_paper=False,
        ),
        MethodSpec(
            name="adlift",
            description="Add Gaussians, as in the AdLift paper. Deleting them removes the protection",
            budgets=_ADLIFT_BUDGETS,
            adds_gaussians=True,
            loss_layer=LossLayer.LATENTS,
            follows_paper=True,
        ),
        MethodSpec(
            name="adlift-warm",
            description="Add Gaussians as adlift does, starting from fit2d's result. This is the paper's AdLift*",
            budgets=_ADLIFT_BUDGETS,
            adds_gaussians=True,
            loss_layer=LossLayer.LATENTS,
            follows_paper=True,
        ),
        MethodSpec(
            name="fit2d",
            description="Add Gaussians that are fitted to separately protected views. This is the AdLift baseline",
            budgets=_ADLIFT_BUDGETS,
            adds_gaussians=True,
            loss_layer=LossLayer.LATENTS,
            follows_paper=True,
        ),
    )
}
