"""What a paired client may ask of ComfyUI. A workflow is a program: its nodes read files, and may run any code."""

from pathlib import Path

from splatward_core import Settings, SplatwardError
from splatward_core.formats.comfyui_workflow import list_example_workflows, read_workflow
from splatward_core.settings.common import EditorChoiceSettings

from .config import ServerConfig


def check_comfyui_url(settings: Settings, config: ServerConfig) -> None:
    """Raise a SplatwardError if a job with `settings` would call a URL that the server's owner has not allowed."""
    if not isinstance(settings, EditorChoiceSettings) or not settings.uses_comfyui:
        return
    if settings.comfyui_url not in config.comfyui_urls:
        remedy = "have it started with --comfyui-url and that URL"
        if config.comfyui_urls:
            remedy = f"set `comfyui_url` to {' or '.join(config.comfyui_urls)}"
        raise SplatwardError(f"The backend does not offer ComfyUI at {settings.comfyui_url}: {remedy}.")


def check_workflow(path: Path, config: ServerConfig) -> None:
    """Raise a SplatwardError unless the workflow at `path` equals an example, or one that the owner has allowed."""
    examples = map(read_workflow, list_example_workflows().values())
    if read_workflow(path, "The workflow") not in (*config.workflows, *examples):
        raise SplatwardError(
            "The backend does not offer this workflow: use an example, or have the backend started with --workflow and"
            " a copy of the file."
        )
