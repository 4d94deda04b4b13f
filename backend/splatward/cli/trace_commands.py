"""The commands that trace a leak, and list who has received a fingerprinted file."""

import json
from argparse import Namespace
from typing import Any

from .. import api
from .arguments import SCENE_HELP, add_command
from .console import ProgressBar, print_lines


def _run_trace(arguments: Namespace) -> None:
    if arguments.json:
        print(json.dumps(api.trace(arguments.suspect, arguments.output).summary))
        return
    with ProgressBar() as progress_bar:
        result = api.trace(arguments.suspect, arguments.output, progress=progress_bar)
    print_lines(*result.summary["report"], *result.notices)
    if result.files:
        print_lines(f"Wrote {result.files[0]}")
    elif result.summary["assets"]:
        print_lines("For a page of evidence, add `-o evidence.html`.")


def _run_recipients(arguments: Namespace) -> None:
    result = api.recipients()
    if arguments.json:
        print(json.dumps(result.summary | {"notices": result.notices}))
        return
    print_lines(*result.summary["report"] or ["Nothing has been delivered with --recipient yet."])
    print_lines(*result.notices)
    print_lines(f"The registry is {result.summary['registry']}: keep it private, and keep a backup of it.")


def add_trace_commands(commands: Any) -> None:
    """Add `trace` and `recipients` to the subparsers `commands`."""
    parser = add_command(commands, "trace", "find which recipient's copy a leaked file derives from", _run_trace)
    parser.add_argument("suspect", metavar="SUSPECT", help=SCENE_HELP)
    parser.add_argument("-o", "--output", metavar="HTML", help="also write this self-contained page of evidence")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")

    parser = add_command(
        commands, "recipients", "list who has received a fingerprinted file, and locate the registry", _run_recipients
    )
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
