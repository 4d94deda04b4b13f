"""The settings of the render job."""

from dataclasses import dataclass

from ..errors import SettingsError
from ..scene.camera import MAX_RESOLUTION
from .base import COLOR_COMPONENTS, Numbers, declare_setting
from .common import SceneSettings

TURNTABLE_RESOLUTION = 1080
MAX_TURNTABLE_FRAME_COUNT = 3600


@dataclass(frozen=True, kw_only=True)
class RenderSettings(SceneSettings):
    resolution: int | None = declare_setting(
        None,
        "Set the longer side of each image. By default each camera's own size is used, and an automatic turntable is"
        f" {TURNTABLE_RESOLUTION}×{TURNTABLE_RESOLUTION}",
        minimum=1,
        maximum=MAX_RESOLUTION,
        unit="pixels",
    )
    background: Numbers = declare_setting(
        (0.0, 0.0, 0.0), "Set the colour behind the asset", minimum=0, maximum=1, component_names=COLOR_COMPONENTS
    )
    transparent: bool = declare_setting(False, "Write images with an alpha channel instead of a background")
    turntable: int | None = declare_setting(
        None,
        "Render one revolution as a seamless loop of this length: around an object, or in place inside a room. If"
        " cameras are given, it starts at the first one",
        minimum=1,
        maximum=MAX_TURNTABLE_FRAME_COUNT,
        unit="frames",
    )
    video: bool = declare_setting(
        False, "Write one H.264 video instead of images. An output name that ends in .mp4 implies this"
    )
    frame_rate: float = declare_setting(
        30.0, "Set the frame rate of a video", minimum=1, maximum=240, unit="frames per second"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.video and self.transparent:
            raise SettingsError(
                "An .mp4 video has no alpha channel: write transparent images in a directory, or set background"
                " instead of transparent."
            )
