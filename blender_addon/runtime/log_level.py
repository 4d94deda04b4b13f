"""The Log Level preference, which applies to the add-on and to a backend that it starts."""

import logging

import bpy

from .. import core
from .addon_info import ADDON_ID, get_preferences

DEFAULT_LEVEL = "DEFAULT"  # leaves the choice to SPLATWARD_LOG_LEVEL


def get_level_name() -> str | None:
    """Return the `logging` level that the preference names, or None if it has its default value."""
    # A script can enable the add-on without adding it to the preferences.
    if ADDON_ID not in bpy.context.preferences.addons:
        return None
    level_name = get_preferences().log_level
    return None if level_name == DEFAULT_LEVEL else level_name


def apply_log_level() -> None:
    """Send the records of the add-on and of its copy of the core to the system console, at the preferred level."""
    core.configure_logging(ADDON_ID)
    if level_name := get_level_name():
        logging.getLogger(ADDON_ID).setLevel(level_name)


def get_backend_variables() -> dict[str, str]:
    """Return the environment variables that give a backend process the preferred level."""
    level_name = get_level_name()
    return {core.logging_config.LOG_LEVEL_VARIABLE: level_name} if level_name else {}
