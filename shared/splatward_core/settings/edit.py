"""The settings of the editing jobs: candidates, edit, select, recolour and delete."""

from dataclasses import dataclass
from typing import Any

from ..errors import SettingsError
from .base import COLOR_COMPONENTS, Numbers, declare_model_setting, declare_setting
from .common import EditorChoiceSettings, SceneSettings, declare_perceptual_setting
from .editors import INSTRUCT_PIX2PIX, EditorSpec, find_editor_spec

VIEW_SIZE = 512  # the longer side, in pixels, at which editors work
MAX_GT_IMAGE_COUNT = 16
MAX_CLICK_COUNT = 32
DGE_DENOISING_STEPS = 20
_MAX_VIEW_INDEX = 1_000_000
_FINE_TUNING_METHODS = ("anchored", "paper")
_TYPICAL_REFERENCE_EDIT_COUNT = 10
_DGE_SAMPLING_RUN_COUNT = 2  # one whole run, the key views, and the short runs of the later rounds
_EDITS_PER_TRAINING_ITERATION = 3  # the forward pass, its recomputation from checkpoints, and the backward pass


@dataclass(frozen=True, kw_only=True)
class ViewSettings(SceneSettings):
    """The settings of a job that works from one view, the ground-truth (GT) view."""

    gt_view: int | tuple[int, ...] | None = declare_setting(
        None,
        "Work from the view with this number, as in the file names that `render` writes. This is the ground-truth (GT)"
        " view. By default it is the one with the most detail",
        minimum=0,
        maximum=_MAX_VIEW_INDEX,
    )

    @property
    def gt_views(self) -> tuple[int, ...]:
        """Each view number that was given. Only `EditSettings` accepts several."""
        if self.gt_view is None:
            return ()
        return self.gt_view if isinstance(self.gt_view, tuple) else (self.gt_view,)


def _list_points(value: Any) -> tuple[Numbers, ...]:
    """Return the points of a setting that holds none, one or several."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value[0], tuple) else (value,)


@dataclass(frozen=True, kw_only=True)
class SelectionSettings(ViewSettings):
    """The settings that select a part of the asset."""

    click: Numbers | tuple[Numbers, ...] | None = declare_setting(
        None,
        "Select the part at this pixel of the GT view, at its camera's own size, with SAM. Each click adds a part",
        component_names="X,Y",
        max_count=MAX_CLICK_COUNT,
    )
    subtract_click: Numbers | tuple[Numbers, ...] | None = declare_setting(
        None,
        "Remove the part at this pixel of the GT view from the selection, or from the whole asset if there is none",
        component_names="X,Y",
        max_count=MAX_CLICK_COUNT,
    )
    rectangle: Numbers | None = declare_setting(
        None,
        "Select the part within this rectangle of the GT view, in pixels, with SAM",
        component_names="LEFT,TOP,RIGHT,BOTTOM",
    )
    words: str = declare_setting("", "Select the part that these words describe, such as `a helmet`")
    box: Numbers | None = declare_setting(
        None,
        "Select the Gaussians whose centres lie between two corners, in the file's coordinates",
        component_names="X,Y,Z,X,Y,Z",
    )
    track: bool = declare_setting(
        True, "Follow the part through ten views around it. Otherwise its hidden side is guessed from the first view"
    )
    sam: str = declare_model_setting(
        "facebook/sam2.1-hiera-tiny",
        "Set the Segment Anything model (SAM or SAM 2) that outlines a part; a segment-anything checkpoint also works",
    )
    detector: str = declare_model_setting(
        "google/owlvit-base-patch32", "Set the OWL-ViT model that finds a part from its description in words"
    )

    @property
    def clicks(self) -> tuple[Numbers, ...]:
        """Each point of `click`."""
        return _list_points(self.click)

    @property
    def subtract_clicks(self) -> tuple[Numbers, ...]:
        """Each point of `subtract_click`."""
        return _list_points(self.subtract_click)

    @property
    def uses_sam(self) -> bool:
        """Whether the selection needs SAM."""
        return bool(self.click or self.subtract_click or self.rectangle or self.words.strip())


@dataclass(frozen=True, kw_only=True)
class RecolorSettings(SelectionSettings):
    colour: Numbers | None = declare_setting(
        None, "Set the new sRGB colour of the selected part", minimum=0, maximum=1, component_names=COLOR_COMPONENTS
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.colour is None:
            raise SettingsError("There is no colour to give the part: set `colour` (--colour R,G,B).")


@dataclass(frozen=True, kw_only=True)
class DeleteSettings(SelectionSettings):
    fill: bool = declare_setting(
        False, "Close the hole with new Gaussians that continue the surrounding surface and its texture"
    )


@dataclass(frozen=True, kw_only=True)
class EditorSettings(EditorChoiceSettings, ViewSettings):
    """The settings of the diffusion model that edits a view."""

    prompt: str = declare_setting("", "Describe the edit as an instruction, such as `make it bronze`")
    resolution: int = declare_setting(
        VIEW_SIZE, "Set the longer side of the views that the editor receives", minimum=16, maximum=1024, unit="pixels"
    )
    seed: int = declare_setting(
        0, "Set the editor's random seed. Another seed gives another edit", minimum=0, maximum=2**31 - 1
    )
    denoising_steps: int | None = declare_setting(
        None,
        "Set the number of denoising steps with which the editor edits one view. By default it is the editor's own,"
        " which is 5 for InstructPix2Pix, or 20 in DGE",
        minimum=1,
        maximum=100,
    )
    text_guidance: float | None = declare_setting(
        None,
        "Set the text guidance scale. A higher value follows the prompt more strongly. By default it is the editor's"
        " own, which is 7.5 for InstructPix2Pix",
        minimum=0,
        maximum=30,
    )
    image_guidance: float = declare_setting(
        1.5,
        "Set InstructPix2Pix's image guidance scale. A higher value stays closer to the original view",
        minimum=0,
        maximum=10,
    )

    def get_denoising_steps(self, spec: EditorSpec) -> int:
        """Return `denoising_steps`, or the default of the editor `spec`."""
        return self.denoising_steps or spec.denoising_steps

    def get_text_guidance(self, spec: EditorSpec) -> float:
        """Return `text_guidance`, or the default of the editor `spec`."""
        return spec.text_guidance if self.text_guidance is None else self.text_guidance


@dataclass(frozen=True, kw_only=True)
class CandidatesSettings(EditorSettings):
    count: int = declare_setting(
        6,
        "Set the number of candidates. If a GT view is given, all show that view; otherwise each shows another view",
        minimum=1,
        maximum=100,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prompt.strip():
            raise SettingsError("There is no prompt to make candidates from: type one, such as `make it bronze`.")

    def estimate_edit_count(self, spec: EditorSpec) -> int:
        """Return the job's work for the editor `spec`, in edits of one view."""
        return self.count


@dataclass(frozen=True, kw_only=True)
class EditSettings(SelectionSettings, EditorSettings):
    gt_view: int | tuple[int, ...] | None = declare_setting(
        None,
        "Give the number of each GT image's view, in the same order, as in the file names that `render` writes. By"
        " default each image's view is recognised. Without a GT image, this is the view that the edit starts from",
        minimum=0,
        maximum=_MAX_VIEW_INDEX,
        max_count=MAX_GT_IMAGE_COUNT,
    )
    propagate: str = declare_setting(
        "auto",
        "Choose which surfaces take the look of the GT image, in an edit without a prompt",
        choices={
            "auto": "Carry a restyle to every surface, and keep local paint, such as a logo, where it was painted",
            "all": "Carry the look to every surface, within the mask if there is one",
            "visible": "Change only the surfaces that the GT view shows",
        },
    )
    draft: bool = declare_setting(
        False, "Make a quick preview of an edit without a prompt: its colours all round, without the finest detail"
    )
    method: str = declare_setting(
        "auto",
        "Choose how the edited views are made consistent with each other",
        choices={
            "anchored": "Fine-tune the editor on the GT image, reprojected into each view through the geometry",
            "paper": "Fine-tune the editor as in the C3Editor paper",
            "independent": "Edit each view separately, without fine-tuning",
            "reference": "Carry the GT image round the asset, and let the editor add detail to a few views of the rest",
            "dge": "Edit all views together with InstructPix2Pix, as in the DGE paper. It takes no GT image",
            "auto": "Use `anchored` with InstructPix2Pix, and `reference` with any other editor",
        },
    )
    views: int = declare_setting(24, "Limit the number of views to edit, including the GT view", minimum=2, maximum=200)
    gt_iterations: int = declare_setting(
        30,
        "Set the number of iterations that fine-tune the editor to reproduce the GT image",
        minimum=0,
        maximum=10_000,
    )
    view_iterations: int = declare_setting(
        3,
        "Set the number of iterations that fine-tune the editor on each view, in each of the two passes over the views",
        minimum=0,
        maximum=1000,
    )
    view_order: str = declare_setting(
        "distance",
        "Choose the order in which the editor is fine-tuned on the views. The second pass reverses it",
        choices={"distance": "Start with the view nearest to the GT view", "random": "Shuffle the views"},
    )
    separate_loras: bool = declare_setting(
        True, "Train one LoRA adapter for the GT image and another for the other views"
    )
    lora_rank: int = declare_setting(
        4,
        "Set the rank of the LoRA adapters that fine-tune the editor. Their alpha gets the same value",
        minimum=1,
        maximum=128,
    )
    learning_rate: float = declare_setting(
        1e-4, "Set the learning rate of the LoRA adapters that fine-tune the editor", minimum=0, maximum=1
    )
    own_weight: float = declare_setting(
        1.0, "Weight the loss between a view and its own earlier edit, in the `paper` method", minimum=0, maximum=100
    )
    neighbour_weight: float = declare_setting(
        1.0, "Weight the loss between a view and the nearest edited view, in the `paper` method", minimum=0, maximum=100
    )
    gt_weight: float = declare_setting(
        1.0, "Weight the loss between a view and the GT image, in the `paper` method", minimum=0, maximum=100
    )
    update_steps: int = declare_setting(
        1500, "Set the number of steps that fit the Gaussians to the edited views", minimum=1, maximum=100_000
    )
    perceptual: str = declare_perceptual_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        spec = find_editor_spec(self.editor)
        if spec is not None and self.prompt.strip():
            self.select_method(spec)

    def select_method(self, spec: EditorSpec) -> str:
        """Return the method to run with the editor `spec`, or raise a SettingsError if it does not support `method`."""
        if self.method == "auto":
            return "anchored" if spec.is_fine_tunable else "reference"
        if self.method in _FINE_TUNING_METHODS and not spec.is_fine_tunable:
            raise SettingsError(
                f"method={self.method} fine-tunes the editor, which {spec.display_name} does not support: use"
                " method=auto, or an InstructPix2Pix editor."
            )
        if self.method == "dge" and spec.name != INSTRUCT_PIX2PIX:
            raise SettingsError(
                f"method=dge changes InstructPix2Pix's attention, and can't run {spec.display_name}: use method=auto,"
                " or an InstructPix2Pix editor."
            )
        return self.method

    def estimate_edit_count(self, spec: EditorSpec) -> int:
        """Return the job's work for the editor `spec`, in edits of one view. Raise as `select_method` does."""
        method = self.select_method(spec)
        if method == "reference":
            return min(self.views, _TYPICAL_REFERENCE_EDIT_COUNT)
        if method == "dge":
            step_ratio = 1 if self.denoising_steps else DGE_DENOISING_STEPS // spec.denoising_steps
            return _DGE_SAMPLING_RUN_COUNT * step_ratio * self.views
        if method not in _FINE_TUNING_METHODS:
            return self.views
        visit_count = 2 * (self.views - 1) if self.view_iterations else 0
        iteration_count = self.gt_iterations + visit_count * self.view_iterations
        return self.views + 2 * visit_count + _EDITS_PER_TRAINING_ITERATION * iteration_count

    def check_gt_image_count(self, spec: EditorSpec, count: int) -> None:
        """Raise a SettingsError if the method for the editor `spec` can't follow `count` GT images."""
        method = self.select_method(spec)
        if count and method == "dge":
            raise SettingsError("method=dge follows only the prompt: give no GT image, or choose another method.")
        if count > 1 and method != "reference":
            raise SettingsError(
                f"A prompt follows one GT image with method={method}, not {count}: give one, or use method=reference."
            )

    def check_inputs(self, *, has_gt_image: bool) -> None:
        """Raise a SettingsError if there is neither a prompt nor a GT image."""
        if not (self.prompt.strip() or has_gt_image):
            raise SettingsError("The edit is not specified: give a prompt, a GT image to follow, or both.")
