"""The input that a job needs for its image editor: a ComfyUI workflow."""

import bpy
from bpy.types import Operator, PropertyGroup

from .. import core
from .connection import LOCAL_SERVER_NAME, check_online_access, get_server_name
from .job_io import read_file
from .job_runner import JobInput


def collect_workflow_input(
    settings: core.EditorChoiceSettings, operator: Operator, group: PropertyGroup
) -> dict[str, JobInput]:
    """Return the input "workflow" from the operator's argument or else from `group`, if the job uses ComfyUI."""
    workflow = operator.workflow or (group.workflow if settings.uses_comfyui else "")
    settings.check_workflow_input(has_workflow=bool(workflow))
    if not workflow:
        return {}
    if get_server_name() == LOCAL_SERVER_NAME and not core.editors.is_loopback_url(settings.comfyui_url):
        check_online_access()
    path = bpy.path.abspath(str(core.comfyui_workflow.resolve_workflow_path(workflow)))
    core.comfyui_workflow.read_workflow(path)  # An error then names the user's file, and precedes the upload.
    return {"workflow": read_file(path)}
