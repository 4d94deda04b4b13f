"""Logging setup for the entry points: the command line, the worker process and the add-on.

The Python API configures nothing. Seeds, keys and pairing codes must never be logged, and so neither must settings,
requests or command lines.
"""

import logging
import os
import sys

LOG_LEVEL_VARIABLE = "SPLATWARD_LOG_LEVEL"
BACKEND_PACKAGES = ("splatward", "splatward_core")
_LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"
_HANDLER_NAME = "splatward"


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a file's name or comment can't move the cursor or recolor the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which Blender's console and test runners replace."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            lines = self.format(record).split("\n")
            print("\n".join(map(escape_unprintable, lines)), file=sys.stderr, flush=True)
        except (OSError, ValueError):  # a full disk or a closed terminal must not fail the caller
            self.handleError(record)


def configure_logging(*package_names: str) -> None:
    """Log the named packages to stderr at the level in SPLATWARD_LOG_LEVEL, or at WARNING if it names none.

    The root logger is left unchanged, because Blender's other add-ons share it. Repeated calls only update the level.
    """
    level_name = os.environ.get(LOG_LEVEL_VARIABLE, "").upper()
    level = logging.getLevelNamesMapping().get(level_name, logging.WARNING)
    for package_name in package_names:
        package_logger = logging.getLogger(package_name)
        package_logger.setLevel(level)
        if all(handler.name != _HANDLER_NAME for handler in package_logger.handlers):
            handler = _StderrHandler()
            handler.name = _HANDLER_NAME
            handler.setFormatter(logging.Formatter(_LOG_FORMAT))
            package_logger.addHandler(handler)


def set_backend_log_level(level_name: str) -> None:
    """Set the log level of this process, and of the workers and the local server that it starts."""
    os.environ[LOG_LEVEL_VARIABLE] = level_name
    configure_logging(*BACKEND_PACKAGES)
