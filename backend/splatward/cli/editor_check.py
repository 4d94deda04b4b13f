"""`doctor --editor`, which runs one short edit of a generated scene, so that a user can verify an editor."""

import tempfile
import time
from pathlib import Path
from typing import Any

from splatward_core import ProgressCallback, create_automatic_rig, format_duration, write_cameras, write_splats
from splatward_core.files import PathLike
from splatward_core.settings.edit import VIEW_SIZE
from splatward_core.settings.editors import COMFYUI

from .. import api
from ..execution.dispatch import Result
from .demo import create_vase

DEFAULT_PROMPT = "make the vase bronze"
MAX_STEP_COUNT = 8  # Fewer steps than an editor's own give a softer image, which still shows that it works.


def run_editor_check(
    editor: str, output_directory: PathLike, on_progress: ProgressCallback | None = None, **options: Any
) -> Result:
    """Write a view of a vase, and its edit by `editor`. `options` are keywords of `api.candidates`."""
    from ..models.editors import identify_editor  # This imports torch.

    defaults: dict[str, Any] = {"prompt": DEFAULT_PROMPT, "resolution": VIEW_SIZE}
    if editor != COMFYUI:
        defaults["denoising_steps"] = min(identify_editor(editor).denoising_steps, MAX_STEP_COUNT)
    options = defaults | options
    with tempfile.TemporaryDirectory() as directory:
        scene_path = Path(directory, "vase.ply")
        camera_path = Path(directory, "camera.json")
        vase = create_vase()
        write_splats(vase, scene_path)
        write_cameras(create_automatic_rig(vase).held_out[:1], camera_path)
        shared_options: dict[str, Any] = {"cameras": camera_path, "progress": on_progress}
        start_time = time.monotonic()
        edit = api.candidates(scene_path, output_directory, editor=editor, count=1, **shared_options, **options)
        seconds = time.monotonic() - start_time
        original = api.render(scene_path, output_directory, resolution=options["resolution"], **shared_options)
    report = [
        f"The editor ran, in about {format_duration(seconds)} with its loading. Check that {edit.files[0].name} shows"
        f" {original.files[0].name}, changed as in the prompt `{options['prompt']}`."
    ]
    return Result([*original.files, *edit.files], {"report": report}, edit.notices)
