"""The settings of the deliver job."""

from dataclasses import dataclass

from .base import Names, declare_setting
from .common import SceneSettings, declare_encoder_setting


@dataclass(frozen=True, kw_only=True)
class DeliverSettings(SceneSettings):
    format: str = declare_setting(
        "ply",
        "Choose the format of the delivered file. In a terminal and in Python, the output's extension sets it",
        choices={
            "ply": "PLY is lossless and large, and every viewer reads it",
            "compressed.ply": "Compressed PLY is about a quarter of the size of PLY",
            "sog": "SOG is the smallest format, and is made for the web",
            "spz": "SPZ is small, and is made for Niantic's tools and the web",
            "splat": "The .splat format is simple, and has no view-dependent colour",
            "glb": "GLB is the Khronos standard for engines and 3D viewers, and is as precise and as large as PLY",
        },
    )
    credit: str = declare_setting(
        "", "Store this line in the file, such as your name and licence. SPZ and .splat files can't store it"
    )
    anyway: bool = declare_setting(
        False,
        "Deliver the asset even if it is unprotected, is a draft, measured as unprotected, has changed since it was"
        " protected, or contains the original Gaussians",
    )
    encoder: Names = declare_encoder_setting()
