"""Finds the command that starts a local backend."""

import os
import shutil
from pathlib import Path

import bpy

from .. import core
from ..runtime.addon_info import get_preferences
from ..runtime.log_level import get_backend_variables
from ..runtime.state import runtime_state
from .installer import Installation

_PROGRAM_NAME = "splatward"


def _search_program(directory: Path | None) -> Path | None:
    """Search `directory` and the virtual environment that it is or holds, or search the PATH if it is None."""
    search_path = None
    if directory is not None:
        directories = [directory / venv / scripts for venv in ("", ".venv") for scripts in ("", "bin", "Scripts")]
        search_path = os.pathsep.join(map(str, directories))
    program = shutil.which(_PROGRAM_NAME, path=search_path)
    return Path(program).absolute() if program else None


def get_launch_config() -> core.local_server.LaunchConfig | None:
    """Return how to start the Own Backend, or else the installed one, or else one on the PATH, or None."""
    log_variables = get_backend_variables()
    own_backend = get_preferences().backend.strip().strip('"')
    if own_backend:
        path = Path(bpy.path.abspath(own_backend)).expanduser()
        program = _search_program(path) if path.is_dir() else path
    else:
        installation = Installation.from_preferences()
        if installation.state == "ready" and runtime_state.install_task is None:
            return core.local_server.LaunchConfig(installation.command, installation.variables | log_variables)
        program = _search_program(None)
    return core.local_server.LaunchConfig([str(program)], log_variables) if program else None
