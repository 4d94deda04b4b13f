"""The report's Editors section: the same prompts on the original and on the changed asset, with AdLift's metrics."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from splatward_core import EditSettings, ModelLoadError, Splats
from splatward_core.formats.prompts import EditPrompt
from splatward_core.settings.editors import EDITOR_SPECS, INSTRUCT_PIX2PIX, EditorSpec
from splatward_core.settings.evaluate import EDITOR_DISPLAY_NAMES

from ...editing.pipeline import edit_with_prompt
from ...editing.state import EditState
from ...editing.view_selection import EditScene
from ...engine.loop import TrainingLoop
from ...models.clip import Clip, load_clip
from ...models.editors import (
    FineTunableEditor,
    ImageEditor,
    SamplingConfig,
    diffusers_adapter,
    identify_editor,
    prepare_editor,
)
from ...models.editors.comfyui_client import ComfyUiError
from ...models.inception import Inception, load_inception
from ...models.vgg import load_vgg
from ...rendering import Gaussians
from ..attacks.instruct_gs2gs import ROUND_COUNT, InstructGs2GsPhase
from ..context import EvaluationContext
from ..metrics.distribution import compute_frechet_distance, compute_prd_scores
from ..results import (
    Metrics,
    ReportImages,
    SectionResult,
    load_optional_model,
    mark_not_measured,
    try_measure,
    try_section,
)

logger = logging.getLogger(__name__)

Asset = Literal["original", "changed"]
SplitImages = dict[str, list[Tensor]]
EditViewsFn = Callable[[Asset, EditPrompt, int], SplitImages]  # returns the edited views, given a prompt and a seed
EditGaussiansFn = Callable[[EvaluationContext, ImageEditor, Gaussians, EditSettings], Gaussians]

_ASSETS: tuple[Asset, ...] = ("original", "changed")
_EDITS_PER_TRIAL = 3  # one of each asset, and the reference edit
_FULL_TRIAL_COUNT = 3  # per prompt, for a 2D editor
_MAX_ILLUSTRATED_PROMPT_COUNT = 3
_MIN_DISTRIBUTION_SAMPLE_COUNT = 4
_MIN_SEED_VARIATION = 0.01  # of a CLIP score: an editor that ignores its seed must not make every fall look large
_GS2GS_STEP_FACTOR = 5  # Instruct-GS2GS's fitting steps in all rounds together, as a multiple of `update_steps`


class EditSample(NamedTuple):
    """One view under one prompt. Each image is given as its features, by model ("clip" and "inception")."""

    prompt: EditPrompt
    source: dict[str, Tensor]  # the view before the edit
    edit: dict[str, Tensor]
    reference: dict[str, Tensor]  # the original's edit from another seed, which shows the effect of chance alone


class EditScorer:
    """Extracts image features, and scores edits by them. The metrics of a model that can't be loaded are skipped."""

    def __init__(self, context: EvaluationContext) -> None:
        # Each is the model, or else the placeholder that gives the reason.
        self._clip = try_measure(load_optional_model, load_clip, context.settings.clip)
        self._inception = try_measure(load_optional_model, load_inception, context.settings.inception)

    def extract_features(self, images: SplitImages) -> dict[str, list[dict[str, Tensor]]]:
        """Return the features of each image in each split."""
        return {split: [self._extract_image_features(image) for image in views] for split, views in images.items()}

    def compute_scores(self, samples: Sequence[EditSample]) -> Metrics:
        """Return CLIP_d, CLIP_s, FID, F8 and F1/8 over `samples`."""
        return {"pictures": len(samples)} | self._compute_clip_scores(samples) | self._compute_inception_scores(samples)

    def compute_effect(self, original_samples: Sequence[EditSample], changed_samples: Sequence[EditSample]) -> Metrics:
        """Return how far the change lowers CLIP_d and CLIP_s, in units of the original's variation between seeds."""
        if not isinstance(self._clip, Clip):
            return self._clip
        original = self._compute_clip_scores(original_samples)
        changed = self._compute_clip_scores(changed_samples)
        reseeded_samples = [sample._replace(edit=sample.reference) for sample in original_samples]
        first_clip_d = self._compute_clip_d(self._clip, original_samples)
        second_clip_d = self._compute_clip_d(self._clip, reseeded_samples)
        clip_d_variation = float((first_clip_d - second_clip_d).square().mean().sqrt())
        clip_s_variation = 1 - original["clip_s"]
        return {
            "clip_d_drop": (original["clip_d"] - changed["clip_d"]) / max(clip_d_variation, _MIN_SEED_VARIATION),
            "clip_s_drop": (original["clip_s"] - changed["clip_s"]) / max(clip_s_variation, _MIN_SEED_VARIATION),
        }

    def _extract_image_features(self, image: Tensor) -> dict[str, Tensor]:
        features = {}
        if isinstance(self._clip, Clip):
            features["clip"] = self._clip.encode_image(image)
        if isinstance(self._inception, Inception):
            features["inception"] = self._inception(image)
        return features

    def _compute_clip_scores(self, samples: Sequence[EditSample]) -> Metrics:
        if not isinstance(self._clip, Clip):
            return dict.fromkeys(("clip_d", "clip_s"), self._clip)
        clip_d_values = self._compute_clip_d(self._clip, samples)
        image_similarities = torch.stack([sample.edit["clip"] @ sample.reference["clip"] for sample in samples])
        return {"clip_d": float(clip_d_values.mean()), "clip_s": float(image_similarities.mean())}

    @staticmethod
    def _compute_clip_d(clip: Clip, samples: Sequence[EditSample]) -> Tensor:
        """Return the CLIP_d [S] of each sample's edit."""
        text_directions = {
            prompt: clip.encode_text(prompt.after) - clip.encode_text(prompt.before)
            for prompt in {sample.prompt for sample in samples}
        }
        similarities = []
        for sample in samples:
            image_direction = sample.edit["clip"] - sample.source["clip"]
            similarities.append(torch.cosine_similarity(image_direction, text_directions[sample.prompt], 0))
        return torch.stack(similarities)

    def _compute_inception_scores(self, samples: Sequence[EditSample]) -> Metrics:
        keys = ("fid", "f8", "f1_8")
        if not isinstance(self._inception, Inception):
            return dict.fromkeys(keys, self._inception)
        if len(samples) < _MIN_DISTRIBUTION_SAMPLE_COUNT:
            reason = f"This needs {_MIN_DISTRIBUTION_SAMPLE_COUNT} pictures or more: give more prompts."
            return dict.fromkeys(keys, mark_not_measured(reason))
        references = torch.stack([sample.reference["inception"] for sample in samples])
        edits = torch.stack([sample.edit["inception"] for sample in samples])
        prd_scores = compute_prd_scores(references, edits)
        return {"fid": compute_frechet_distance(references, edits), "f8": prd_scores.f8, "f1_8": prd_scores.f1_8}


def evaluate_editors(context: EvaluationContext, original_splats: Splats) -> SectionResult:
    """Run each editor in the settings on both assets. The metrics are a list with one row per editor."""
    settings = context.settings
    spec = _identify_chosen_editor(context)
    # An editor's row runs the model in `editor` if that is of its kind, and otherwise its default model.
    model_names = {name: name for name in EDITOR_SPECS} | {spec.name: settings.editor}
    evaluate_2d = partial(_evaluate_2d_editor, context)
    load_image_editor = partial(_load_image_editor, context)
    edit_by_prompt = partial(_edit_with_splatward, original_splats)
    evaluators = {
        **{name: partial(evaluate_2d, load_image_editor, model_name) for name, model_name in model_names.items()},
        "magicbrush": partial(evaluate_2d, load_image_editor, settings.magicbrush),
        "sdxl": partial(evaluate_2d, diffusers_adapter.load_sdxl_instruct_pix2pix, settings.sdxl),
        "sdedit": partial(evaluate_2d, diffusers_adapter.load_sdedit, settings.sdedit),
        "instruct-gs2gs": partial(
            _evaluate_3d_editor, context, _edit_with_instruct_gs2gs, model_names[INSTRUCT_PIX2PIX]
        ),
        "dge": partial(_evaluate_3d_editor, context, edit_by_prompt, model_names[INSTRUCT_PIX2PIX], method="dge"),
        "splatward": partial(_evaluate_3d_editor, context, edit_by_prompt, settings.editor),
    }
    rows = []
    images = ReportImages()
    for editor_id in settings.select_editors(spec):
        try:
            result = try_section(evaluators[editor_id], editor_id)
        except ComfyUiError as error:  # Its URL and its file names do not belong on the shareable page.
            context.progress.add_notice(str(error))
            result = SectionResult(mark_not_measured("ComfyUI did not run the workflow."))
        logger.debug("Scores of editor %s: %s", editor_id, result.metrics)
        # Version 1 of report.json has "editor", which equals "id".
        rows.append({"id": editor_id, "editor": editor_id, "name": EDITOR_DISPLAY_NAMES[editor_id]} | result.metrics)
        images.update(result.images)
    return SectionResult(rows, images)


def _identify_chosen_editor(context: EvaluationContext) -> EditorSpec:
    try:
        return identify_editor(context.settings.editor)
    except ModelLoadError:  # The rows that need it then report why it can't be loaded.
        return EDITOR_SPECS[INSTRUCT_PIX2PIX]


def _count_trials(context: EvaluationContext) -> int:
    """Return the trials of each prompt for a 2D editor."""
    return _FULL_TRIAL_COUNT if context.settings.full else 1


def _count_2d_edits(context: EvaluationContext) -> int:
    return _EDITS_PER_TRIAL * _count_trials(context) * len(context.prompts) * context.view_count


def _create_edit_settings(context: EvaluationContext, model_name: str) -> EditSettings:
    settings = context.settings
    return EditSettings(
        rig=settings.rig,
        editor=model_name,
        comfyui_url=settings.comfyui_url,
        perceptual=settings.perceptual,
        resolution=settings.resolution,
        views=settings.views,
        update_steps=settings.update_steps,
    )


def _load_image_editor(context: EvaluationContext, model_name: str) -> diffusers_adapter.EditFn:
    """Load an `ImageEditor` with its own defaults. InstructPix2Pix gets more steps, as an attacker would."""
    settings = _create_edit_settings(context, model_name)
    if identify_editor(model_name).name == INSTRUCT_PIX2PIX:
        settings = replace(settings, denoising_steps=diffusers_adapter.NUM_INFERENCE_STEPS)
    editor = prepare_editor(settings, context.workflow, context.progress, _count_2d_edits(context))
    config = SamplingConfig.from_settings(settings, editor.spec)

    def edit_image(image: Tensor, prompt: EditPrompt, seed: int) -> Tensor:
        return editor.edit_image(image, prompt.instruction, seed, config, on_step=context.progress.check_cancelled)

    return edit_image


def _get_source_images(context: EvaluationContext, asset: Asset) -> SplitImages:
    if asset == "changed":
        return context.changed_images
    return {split: views.images for split, views in context.reference_views.items()}


def _compare_edits(
    context: EvaluationContext, editor_id: str, edit_views: EditViewsFn, prompts: Sequence[EditPrompt], trial_count: int
) -> SectionResult:
    """Edit both assets `trial_count` times per prompt, and score the edits against those of the original."""
    scorer = EditScorer(context)
    sources = {asset: scorer.extract_features(_get_source_images(context, asset)) for asset in _ASSETS}
    samples: dict[tuple[Asset, str], list[EditSample]] = defaultdict(list)
    images = ReportImages()
    for prompt_index, prompt in enumerate(prompts):
        for trial in range(trial_count):
            seed = 2 * trial
            references = scorer.extract_features(edit_views("original", prompt, seed + 1))
            for asset in _ASSETS:
                edited_images = edit_views(asset, prompt, seed)
                if trial == 0 and prompt_index < _MAX_ILLUSTRATED_PROMPT_COUNT:
                    destination = images.shareable if asset == "changed" else images.private
                    destination[f"editors/{editor_id}/{prompt_index}/{asset}"] = edited_images["held_out"][0]
                for split, edits in scorer.extract_features(edited_images).items():
                    for source, edit, reference in zip(sources[asset][split], edits, references[split], strict=True):
                        samples[asset, split].append(EditSample(prompt, source, edit, reference))
    metrics: Metrics = {}
    for split in context.cameras:
        metrics[split] = {asset: scorer.compute_scores(samples[asset, split]) for asset in _ASSETS}
    metrics["effect"] = scorer.compute_effect(samples["original", "held_out"], samples["changed", "held_out"])
    return SectionResult(metrics, images)


def _evaluate_2d_editor(
    context: EvaluationContext, load: Callable[[str], diffusers_adapter.EditFn], model_name: str, editor_id: str
) -> SectionResult:
    """Evaluate an editor that edits each view independently."""
    progress = context.progress
    progress.start_stage(f"Loading {EDITOR_DISPLAY_NAMES[editor_id]}, which is downloaded on first use")
    editor = load_optional_model(load, model_name)
    progress.start_stage(f"Editing with {EDITOR_DISPLAY_NAMES[editor_id]}", _count_2d_edits(context))

    def edit_image(image: Tensor, prompt: EditPrompt, seed: int) -> Tensor:
        progress.advance()
        progress.announce_duration()
        with torch.no_grad():
            return editor(image, prompt, seed)

    def edit_views(asset: Asset, prompt: EditPrompt, seed: int) -> SplitImages:
        source_images = _get_source_images(context, asset)
        return {split: [edit_image(image, prompt, seed) for image in views] for split, views in source_images.items()}

    return _compare_edits(context, editor_id, edit_views, context.prompts, _count_trials(context))


def _evaluate_3d_editor(
    context: EvaluationContext, edit_gaussians: EditGaussiansFn, model_name: str, editor_id: str, method: str = "auto"
) -> SectionResult:
    """Evaluate an editor of Gaussians. It gets one trial of the first prompt, because each edit is a training run."""
    context.require_full_check()
    settings = replace(_create_edit_settings(context, model_name), method=method)

    def load_model(name: str) -> ImageEditor:
        edit_count = _EDITS_PER_TRIAL * settings.estimate_edit_count(identify_editor(name))
        return prepare_editor(settings, context.workflow, context.progress, edit_count)

    editor = load_optional_model(load_model, model_name)
    load_optional_model(load_vgg, context.settings.perceptual)

    def edit_views(asset: Asset, prompt: EditPrompt, seed: int) -> SplitImages:
        gaussians = context.changed if asset == "changed" else context.original
        edited_gaussians = edit_gaussians(
            context, editor, gaussians, replace(settings, prompt=prompt.instruction, seed=seed)
        )
        return {split: views.render_images(edited_gaussians) for split, views in context.reference_views.items()}

    return _compare_edits(context, editor_id, edit_views, context.prompts[:1], trial_count=1)


def _edit_with_instruct_gs2gs(
    context: EvaluationContext, editor: ImageEditor, gaussians: Gaussians, settings: EditSettings
) -> Gaussians:
    assert isinstance(editor, FineTunableEditor)  # Its model is an InstructPix2Pix.
    phase = InstructGs2GsPhase(
        gaussians,
        context.attacker_cameras,
        editor,
        load_vgg(settings.perceptual),
        settings.prompt,
        fitting_step_count=_GS2GS_STEP_FACTOR * settings.update_steps // ROUND_COUNT,
        seed=settings.seed,
    )
    TrainingLoop(context.progress).run_stage("Editing with Instruct-GS2GS", [phase])
    return phase.state.gaussians


def _edit_with_splatward(
    splats: Splats, context: EvaluationContext, editor: ImageEditor, gaussians: Gaussians, settings: EditSettings
) -> Gaussians:
    scene = EditScene(splats, gaussians, context.rig.training, settings.rig, gt_view=0)
    state = EditState.from_gaussians(gaussians)
    result = edit_with_prompt(editor, scene, state, 0, [], settings, TrainingLoop(context.progress))
    return result.state.gaussians
