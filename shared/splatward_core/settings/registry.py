"""The settings class, input files and output files of each job. The backend's `jobs` package has their handlers."""

from dataclasses import dataclass

from .base import Settings
from .common import SceneSettings
from .deliver import DeliverSettings
from .edit import (
    MAX_GT_IMAGE_COUNT,
    CandidatesSettings,
    DeleteSettings,
    EditSettings,
    RecolorSettings,
    SelectionSettings,
)
from .evaluate import EvaluateSettings
from .protect import PreviewSettings, ProtectSettings
from .protection_presets import STRENGTH_PRESETS
from .render import RenderSettings

# The names of the files in a job's output directory. A server sends them to its clients.
ASSET_FILE_NAME = "result.ply"
COMPARISON_FILE_NAME = "comparison.png"
ALIGNMENT_FILE_NAME = "alignment.png"
PREVIEW_FILE_NAME = "preview.png"
PREVIEW_WINDOW_FILE_NAMES = {name: f"preview-{name}.png" for name in ("original", *STRENGTH_PRESETS)}
VIDEO_FILE_NAME = "video.mp4"
MASK_FILE_NAME = "mask.npy"
CAMERAS_FILE_NAME = "cameras.json"
UNCOVERED_FILE_NAME = "uncovered.npy"
DELIVERY_FILE_PREFIX = "delivery."  # followed by the `format` setting
REPORT_JSON_FILE_NAME = "report.json"
PRIVATE_REPORT_FILE_NAME = "report.html"
SHAREABLE_REPORT_FILE_NAME = "report-to-share.html"

PLAN_FILE_SUFFIX = ".plan"  # of a cached camera plan, which jobs write and a server deletes

# The input roles whose files are splat assets.
ASSET_ROLES = ("scene", "changed", "original", "second_copy")
# The input roles of an edit's GT images, in the user's order.
GT_IMAGE_ROLES = ("gt_image", *(f"gt_image_{number}" for number in range(2, MAX_GT_IMAGE_COUNT + 1)))
# The input roles of the cameras files that `render` wrote, which a client finds near the GT images.
VIEWS_FILE_ROLES = ("views", "views_2", "views_3", "views_4")


@dataclass(frozen=True)
class JobSpec:
    """What the command line, the server and the add-on need to know about a job."""

    name: str  # the job's `kind` in a request, and the name of its command and of its API function
    settings_class: type[Settings]
    inputs: tuple[str, ...]  # the role of each input file that the job accepts; every job requires "scene"
    outputs: tuple[str, ...]  # the output names, the main one first; empty if the job names an image for each view

    @property
    def writes_asset(self) -> bool:
        """Whether the main output is a changed copy of the asset."""
        return ASSET_FILE_NAME in self.outputs

    @property
    def writes_report(self) -> bool:
        """Whether the outputs are an evaluation report."""
        return REPORT_JSON_FILE_NAME in self.outputs

    @property
    def writes_delivery(self) -> bool:
        """Whether the output is a file for a recipient."""
        return DELIVERY_FILE_PREFIX in self.outputs

    @property
    def is_export(self) -> bool:
        """Whether the outputs are files for the user, which a client saves without changing its open scene."""
        return self.writes_report or self.writes_delivery

    @property
    def is_fetchable(self) -> bool:
        """Whether a client can use the outputs without the context in which it submitted the job."""
        return self.writes_asset or self.writes_report


_ASSET_OUTPUTS = (ASSET_FILE_NAME, COMPARISON_FILE_NAME)
_MASK_OUTPUTS = (MASK_FILE_NAME, COMPARISON_FILE_NAME)
_PREVIEW_OUTPUTS = (PREVIEW_FILE_NAME, *PREVIEW_WINDOW_FILE_NAMES.values())
_REPORT_OUTPUTS = (PRIVATE_REPORT_FILE_NAME, SHAREABLE_REPORT_FILE_NAME, REPORT_JSON_FILE_NAME)

JOB_SPECS = {
    spec.name: spec
    for spec in (
        JobSpec("protect", ProtectSettings, ("scene", "cameras", "target"), _ASSET_OUTPUTS),
        JobSpec("preview", PreviewSettings, ("scene", "cameras"), _PREVIEW_OUTPUTS),
        JobSpec(
            "evaluate",
            EvaluateSettings,
            ("scene", "changed", "cameras", "prompts", "second_copy", "workflow"),
            _REPORT_OUTPUTS,
        ),
        JobSpec("deliver", DeliverSettings, ("scene", "cameras", "original"), (DELIVERY_FILE_PREFIX,)),
        JobSpec("cameras", SceneSettings, ("scene", "cameras"), (CAMERAS_FILE_NAME, UNCOVERED_FILE_NAME)),
        JobSpec("render", RenderSettings, ("scene", "cameras"), ()),
        JobSpec("candidates", CandidatesSettings, ("scene", "cameras", "workflow"), ()),
        JobSpec(
            "edit",
            EditSettings,
            ("scene", "cameras", *GT_IMAGE_ROLES, "mask", "workflow", *VIEWS_FILE_ROLES),
            (*_ASSET_OUTPUTS, ALIGNMENT_FILE_NAME),
        ),
        JobSpec("select", SelectionSettings, ("scene", "cameras", "mask"), _MASK_OUTPUTS),
        JobSpec("recolour", RecolorSettings, ("scene", "cameras", "mask"), _ASSET_OUTPUTS),
        JobSpec("delete", DeleteSettings, ("scene", "cameras", "mask"), _ASSET_OUTPUTS),
    )
}
