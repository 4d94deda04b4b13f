"""The entry point of the `splatward` command, which converts each kind of error to a message and an exit status."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence

from splatward_core import InternalError, SplatwardError, __version__, format_internal_error
from splatward_core.files import explain_path_errors
from splatward_core.logging_config import BACKEND_PACKAGES, configure_logging, escape_unprintable, set_backend_log_level

from .arguments import Parser, add_verbose_flag, join_negative_values
from .job_commands import add_job_commands
from .server_commands import add_server_commands
from .trace_commands import add_trace_commands
from .utility_commands import add_file_commands, add_setup_commands

EXIT_BROKEN_PIPE = 1
EXIT_USER_ERROR = 2
EXIT_INTERNAL_ERROR = 70  # EX_SOFTWARE in sysexits.h
EXIT_INTERRUPTED = 130

logger = logging.getLogger(__name__)


def create_parser() -> Parser:
    """Return the parser of every command. Its result's `run` attribute is the command's function."""
    parser = Parser(
        prog="splatward",
        description="Protect Gaussian-splat assets against AI editing, and edit your own.",
        epilog="Run `splatward COMMAND --help` for the options of a command, or `splatward demo` to try it out.",
    )
    parser.add_argument("--version", action="version", version=f"splatward {__version__}")
    add_verbose_flag(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_job_commands(commands)
    add_trace_commands(commands)
    add_file_commands(commands)
    add_server_commands(commands)
    add_setup_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or else in `sys.argv`, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A file name may be outside the console's code page.
    configure_logging(*BACKEND_PACKAGES)
    atexit.register(gc.freeze)  # The final collections would take a second to traverse torch's and diffusers' objects.
    try:
        arguments = create_parser().parse_args(join_negative_values(sys.argv[1:] if argv is None else argv))
        if "verbose" in arguments:
            set_backend_log_level("DEBUG")
        with explain_path_errors():
            arguments.run(arguments)
        sys.stdout.flush()
    except SplatwardError as error:
        logger.debug("The command failed.", exc_info=True)
        print(escape_unprintable(str(error)), file=sys.stderr)
        return EXIT_INTERNAL_ERROR if isinstance(error, InternalError) else EXIT_USER_ERROR
    except KeyboardInterrupt:
        print("Cancelled.", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as in `splatward info scan.ply | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except Exception as error:
        logger.info("The command hit an internal error.", exc_info=True)  # A server logs at this level by default.
        print(escape_unprintable(format_internal_error(error)), file=sys.stderr)
        return EXIT_INTERNAL_ERROR
    return 0
