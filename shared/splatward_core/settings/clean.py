"""The settings of cleaning up and grading. These operations run in the core, so they are not jobs."""

from dataclasses import dataclass

from ..scene.splats import MAX_GAUSSIANS
from .base import COLOR_COMPONENTS, Numbers, Settings, declare_setting

_SIZE_UNIT = "percent of the asset's diameter"


@dataclass(frozen=True, kw_only=True)
class FloaterSettings(Settings):
    """The settings of floater and haze detection."""

    gap: float = declare_setting(
        2.0, "Set the distance that separates a floater from the rest", minimum=0.1, maximum=25, unit=_SIZE_UNIT
    )
    largest: float = declare_setting(
        1.0,
        "Set the size of the largest cluster that counts as a floater",
        minimum=0,
        maximum=50,
        unit="percent of the Gaussians",
    )
    haze: float = declare_setting(
        1.0, "Set how dense haze may be. A higher value finds more of it, and 0 finds none", minimum=0, maximum=4
    )

    def to_arguments(self) -> tuple[float, float, float]:
        """Return the arguments of `find_floaters` that follow the asset."""
        return self.gap / 100, self.largest / 100, self.haze


@dataclass(frozen=True, kw_only=True)
class FilterSettings(Settings):
    """The criteria of a selection by attributes. A Gaussian must meet all of those that are given."""

    size_above: float | None = declare_setting(
        None, "Match Gaussians whose largest standard deviation is above this", minimum=0, maximum=100, unit=_SIZE_UNIT
    )
    size_below: float | None = declare_setting(
        None, "Match Gaussians whose largest standard deviation is below this", minimum=0, maximum=100, unit=_SIZE_UNIT
    )
    opacity_above: float | None = declare_setting(
        None, "Match Gaussians whose opacity is above this", minimum=0, maximum=1
    )
    opacity_below: float | None = declare_setting(
        None, "Match Gaussians whose opacity is below this", minimum=0, maximum=1
    )
    elongation_above: float | None = declare_setting(
        None,
        "Match needles: Gaussians whose longest axis is over this many times their second longest",
        minimum=0,
        maximum=1000,
    )
    colour: Numbers | None = declare_setting(
        None, "Match Gaussians of this base colour", minimum=0, maximum=1, component_names=COLOR_COMPONENTS
    )
    colour_tolerance: float = declare_setting(
        0.15, "Set how far each channel of a matching Gaussian may be from the colour", minimum=0, maximum=1
    )

    @property
    def has_criteria(self) -> bool:
        """Whether any criterion is given."""
        return bool(self.get_overrides().keys() - {"colour_tolerance"})


@dataclass(frozen=True, kw_only=True)
class ColorGradeSettings(Settings):
    """The settings of a color grade."""

    exposure: float = declare_setting(0.0, "Brighten or darken the asset", minimum=-5, maximum=5, unit="stops")
    temperature: float = declare_setting(
        0.0, "Shift the white balance toward blue, if negative, or toward orange", minimum=-1, maximum=1
    )
    tint: float = declare_setting(
        0.0, "Shift the white balance toward green, if negative, or toward magenta", minimum=-1, maximum=1
    )
    saturation: float = declare_setting(1.0, "Multiply the saturation; 0 gives grey", minimum=0, maximum=2)


@dataclass(frozen=True, kw_only=True)
class DecimateSettings(Settings):
    """The settings of decimation."""

    count: int | None = declare_setting(
        None, "Decimate the asset to this many Gaussians, by merging similar ones", minimum=1, maximum=MAX_GAUSSIANS
    )


@dataclass(frozen=True, kw_only=True)
class CleanSettings(Settings):
    """The steps of the clean command that the classes above do not turn on."""

    crop: Numbers | None = declare_setting(
        None,
        "Delete the Gaussians whose centres are outside this box, given by two corners in the file's coordinates",
        component_names="X,Y,Z,X,Y,Z",
    )
    floaters: bool = declare_setting(False, "Delete floaters and haze")
    level: bool = declare_setting(False, "Rotate and move the asset so that its ground or base is level at height 0")


# Each class of the clean command's settings, and its heading in the command's help.
CLEAN_SETTINGS_CLASSES: dict[type[Settings], str] = {
    CleanSettings: "steps",
    FloaterSettings: "with --floaters",
    FilterSettings: "delete the Gaussians that meet all of these criteria",
    ColorGradeSettings: "colour",
    DecimateSettings: "decimation",
}
