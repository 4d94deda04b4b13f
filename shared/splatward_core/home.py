"""The user's private directory, SPLATWARD_HOME."""

import os
from pathlib import Path

from .errors import SplatwardError


def get_home_directory() -> Path:
    """Return the directory that holds keys, stored assets, checkpoints, delivery records and the log."""
    return Path(os.environ.get("SPLATWARD_HOME") or Path.home() / ".splatward").absolute()


def create_home_directory() -> Path:
    """Create the home directory if it is missing, and return it."""
    home_directory = get_home_directory()
    try:
        home_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SplatwardError(
            f"{home_directory} can't be created ({error.strerror}): set SPLATWARD_HOME to a writable directory."
        ) from error
    return home_directory
