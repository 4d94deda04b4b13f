"""The image editor of a job, and its ComfyUI workflow."""

from splatward_core import CandidatesSettings, EditSettings
from splatward_core.formats.comfyui_workflow import Workflow, read_workflow
from splatward_core.settings.common import EditorChoiceSettings

from ...models.editors import ImageEditor, identify_editor, prepare_editor
from .context import JobContext


def load_workflow(settings: EditorChoiceSettings, context: JobContext) -> Workflow | None:
    """Return the input "workflow", which a job has if and only if it uses ComfyUI."""
    settings.check_workflow_input(has_workflow="workflow" in context.inputs)
    return read_workflow(context.inputs["workflow"]) if "workflow" in context.inputs else None


def check_editor_request(settings: CandidatesSettings | EditSettings, context: JobContext) -> None:
    """Refuse an invalid workflow, or a method that the editor does not support, before any weights are downloaded."""
    load_workflow(settings, context)
    if isinstance(settings, EditSettings):
        settings.select_method(identify_editor(settings.editor))


def load_job_editor(settings: CandidatesSettings | EditSettings, context: JobContext) -> ImageEditor:
    """Tell the user what `settings.editor` needs for this job, and load it."""
    edit_count = settings.estimate_edit_count(identify_editor(settings.editor))
    return prepare_editor(settings, load_workflow(settings, context), context.progress, edit_count)
