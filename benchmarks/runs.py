"""The scenes that benchmarks protect."""

from pathlib import Path

from splatward.rendering import Gaussians, select_render_device
from splatward_core import create_automatic_rig, read_splats


class Scene:
    """An asset on the render device, with its automatic rig."""

    def __init__(self, path: Path) -> None:
        self.name = path.name.partition(".")[0]
        self.splats = read_splats(path)
        self.gaussians = Gaussians.from_splats(self.splats, select_render_device())
        self.rig = create_automatic_rig(self.splats)
