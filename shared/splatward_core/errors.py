"""The exceptions that Splatward reports to its user."""

TRACEBACK_HINT = "Run the command with --verbose, or set SPLATWARD_LOG_LEVEL=DEBUG, to get the traceback."


class SplatwardError(Exception):
    """An operation failed, and the message gives the user the cause and the remedy."""


class SettingsError(SplatwardError):
    """A setting is unknown, or its value is invalid."""


class FileFormatError(SplatwardError):
    """A file is damaged, or its format is not supported."""


class ModelLoadError(SplatwardError):
    """A model can't be downloaded or loaded."""


class ProtocolError(SplatwardError):
    """A message is malformed, or comes from another version of Splatward."""


class InternalError(SplatwardError):
    """A server or a worker process hit a bug, and has logged the traceback."""


class Cancelled(SplatwardError):
    """The user cancelled the job."""

    def __init__(self, message: str = "The job was cancelled.") -> None:
        super().__init__(message)


def format_internal_error(error: BaseException, traceback_hint: str = TRACEBACK_HINT) -> str:
    """Describe an unexpected exception as a bug. `traceback_hint` is a sentence that says how to get the traceback."""
    return f"Splatward hit an internal error: {error!r:.500}. {traceback_hint}"
