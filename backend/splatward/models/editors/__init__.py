"""Instruction-guided image editors: their identification by name, and their loading.

`diffusers_adapter` is not among them: it runs the pipelines that only `evaluate` samples from.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from splatward_core import ModelLoadError, Notice, NoticeCode, SettingsError
from splatward_core.formats.comfyui_workflow import Workflow
from splatward_core.settings import editors
from splatward_core.settings.edit import EditorSettings
from splatward_core.settings.editors import EDITOR_SPECS, EditorSpec, find_editor_spec, resolve_editor_name

from ...engine import memory
from ...engine.device import configure_malloc, select_model_device, select_model_dtype
from ...engine.progress import ProgressReporter
from ..loading import check_pipeline_weights, check_vocabulary, load_pretrained, log_model_load
from . import instruct_pix2pix, pipeline_editors, requirements
from .base import FineTunableEditor, ImageEditor, SamplingConfig
from .comfyui import ComfyUiEditor

__all__ = [
    "FineTunableEditor",
    "ImageEditor",
    "SamplingConfig",
    "describe_editor",
    "identify_editor",
    "load_editor",
    "prepare_editor",
]

_DESCRIPTION = "an image editor"
_LIBRARIES = ("diffusers", "transformers")
_PIPELINE_EDITORS: dict[str, type[pipeline_editors.PipelineEditor]] = {
    editors.FLUX2_KLEIN: pipeline_editors.Flux2KleinEditor,
    editors.FLUX_KONTEXT: pipeline_editors.FluxKontextEditor,
    editors.QWEN_IMAGE_EDIT: pipeline_editors.QwenImageEditor,
}
# The keys are values of `_class_name` in a model's `model_index.json`.
_SHORT_NAMES = {
    "StableDiffusionInstructPix2PixPipeline": editors.INSTRUCT_PIX2PIX,
    # A converted InstructPix2Pix checkpoint may carry this name. `load_pipeline` checks the UNet's input channels.
    "StableDiffusionPipeline": editors.INSTRUCT_PIX2PIX,
    **{editor_class.pipeline_class_name: name for name, editor_class in _PIPELINE_EDITORS.items()},
}
# The defaults of `Flux2KleinPipeline`, which are those of the checkpoints that are not distilled.
_KLEIN_BASE_STEP_COUNT = 50
_KLEIN_BASE_GUIDANCE_SCALE = 4.0


def _read_spec(name: str, **options: Any) -> EditorSpec:
    import diffusers

    config = diffusers.DiffusionPipeline.load_config(name, **options)
    class_name = str(config.get("_class_name"))
    if class_name not in _SHORT_NAMES:
        names = ", ".join(dict.fromkeys(_SHORT_NAMES.values()))
        raise ModelLoadError(f"its pipeline class is {class_name}, which is not that of {names}")
    spec = replace(EDITOR_SPECS[_SHORT_NAMES[class_name]], repository=name, licence="", is_gated=False)
    if Path(name).is_dir():
        spec = requirements.with_directory_size(spec, Path(name))
    if spec.name == editors.FLUX2_KLEIN and not config.get("is_distilled"):
        return replace(spec, denoising_steps=_KLEIN_BASE_STEP_COUNT, text_guidance=_KLEIN_BASE_GUIDANCE_SCALE)
    return spec


def identify_editor(name: str) -> EditorSpec:
    """Return the spec of a short name, a repository or a directory. At most its `model_index.json` is downloaded."""
    if not name.strip():
        raise SettingsError(f"The setting editor is empty: give a model, or one of {', '.join(EDITOR_SPECS)}.")
    return find_editor_spec(name) or load_pretrained(_read_spec, name, _DESCRIPTION, _LIBRARIES)


def _load_pipeline(spec: EditorSpec, name: str, **options: Any) -> Any:
    if spec.name == editors.INSTRUCT_PIX2PIX:
        pipeline = instruct_pix2pix.load_pipeline(name, **options)
    else:
        pipeline = _PIPELINE_EDITORS[spec.name].load_pipeline(name, **options)
    check_vocabulary(pipeline.tokenizer, pipeline.text_encoder.config.get_text_config())
    check_pipeline_weights(pipeline)
    return pipeline


def _select_dtype(spec: EditorSpec, device: torch.device) -> torch.dtype:
    return select_model_dtype(device) if spec.name == editors.INSTRUCT_PIX2PIX else pipeline_editors.PIPELINE_DTYPE


@memory.cache_model(1)
def _load_local_editor(name: str) -> ImageEditor:
    spec = identify_editor(name)
    # The cache would release the previous editor only after this one is loaded, and the two may not fit together.
    memory.unload_cached_model(_load_local_editor)
    configure_malloc()
    device = select_model_device()
    dtype = _select_dtype(spec, device)
    log_model_load("editor", name, device, dtype)
    pipeline = load_pretrained(functools.partial(_load_pipeline, spec), name, _DESCRIPTION, _LIBRARIES)
    if spec.name == editors.INSTRUCT_PIX2PIX:
        return instruct_pix2pix.InstructPix2PixEditor(pipeline, device, dtype)
    pipeline_editors.move_pipeline(pipeline, device)
    return _PIPELINE_EDITORS[spec.name](pipeline, spec)


def load_editor(name: str) -> ImageEditor:
    """Load the model that has the short name, the Hugging Face repository or the directory `name`."""
    return _load_local_editor(resolve_editor_name(name))


def _is_on_disk(name: str) -> bool:
    return Path(name).is_dir() or isinstance(try_to_load_from_cache(name, "model_index.json"), str)


def describe_editor(settings: EditorSettings, edit_count: int) -> str:
    """Return the size, memory need and licence of the model `settings.editor`, and the time of `edit_count` edits."""
    spec = identify_editor(settings.editor)
    sentences = [spec.describe_requirements(), requirements.describe_duration(spec, settings, edit_count)]
    if find_editor_spec(settings.editor) is None and not Path(settings.editor).is_dir():
        sentences.append(f"These figures are those of {EDITOR_SPECS[spec.name].repository}, and may differ.")
    return " ".join(sentences)


def _open_comfyui(settings: EditorSettings, workflow: Workflow, progress: ProgressReporter) -> ImageEditor:
    progress.start_stage("Connecting to ComfyUI")
    editor = ComfyUiEditor(workflow, settings.comfyui_url)
    for notice in editor.list_notices():
        progress.add_notice(notice)
    if settings.denoising_steps is not None or settings.text_guidance is not None:
        progress.add_notice("The workflow has its own steps and guidance, so those settings have no effect on it.")
    return editor


def prepare_editor(
    settings: EditorSettings, workflow: Workflow | None, progress: ProgressReporter, edit_count: int
) -> ImageEditor:
    """Tell the user what `settings.editor` needs, or where it sends the renders, and only then load it.

    Args:
        settings: They name the editor, and give its sampling options and ComfyUI's URL.
        workflow: The workflow, which only ComfyUI needs.
        progress: Receives the notices.
        edit_count: The job's work, in edits of one view.
    """
    if settings.editor == editors.COMFYUI:
        if workflow is None:  # Only the setting `editor` can be comfyui, and `check_workflow_input` covers that.
            raise ModelLoadError("comfyui is not a model: give a Hugging Face name or a directory.")
        return _open_comfyui(settings, workflow, progress)
    spec = identify_editor(settings.editor)
    progress.add_notice(Notice(describe_editor(settings, edit_count), NoticeCode.TIME_ESTIMATE))
    if not _is_on_disk(spec.repository):
        requirements.check_model_fits(spec, select_model_device())
    progress.start_stage(f"Loading {spec.display_name}, which is downloaded on first use")
    return load_editor(settings.editor)
