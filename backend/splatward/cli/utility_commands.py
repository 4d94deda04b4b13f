"""The commands that inspect, convert or clean a file, and those that set up and check an installation."""

import json
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from splatward_core import UP_AXES, CandidatesSettings, Marker, SplatwardError
from splatward_core.settings.clean import CLEAN_SETTINGS_CLASSES

from .. import api
from .arguments import OUTPUT_FILE_HELP, SCENE_HELP, WORKFLOW_HELP, add_command, add_setting_flags, get_setting_values
from .console import ProgressBar, print_lines, print_result
from .demo import run_demo
from .editor_check import run_editor_check

_DEFAULT_DEMO_DIRECTORY = "splatward-demo"
_DEFAULT_DOCTOR_DIRECTORY = "splatward-doctor"
# From this magnitude, four significant digits would hide the size of an asset at map coordinates.
_MIN_FIXED_POINT_COORDINATE = 100
_LABEL_WIDTH = 10


def _format_direction(direction: Sequence[float]) -> str:
    """Return an axis, such as "-Y", or the components of any other direction."""
    axes = [f"{'-' if value < 0 else '+'}{axis}" for axis, value in zip("XYZ", direction, strict=True) if value]
    if len(axes) == 1:
        return axes[0]
    return "(" + ", ".join(f"{value:.3g}" for value in direction) + ")"


def _format_position(position: Sequence[float]) -> str:
    return ", ".join(
        f"{value:.4g}" if abs(value) < _MIN_FIXED_POINT_COORDINATE else f"{value:.2f}" for value in position
    )


def _run_info(arguments: Namespace) -> None:
    info = api.info(arguments.scene)
    if arguments.json:
        print(json.dumps(info))
        return
    print_lines(f"{info['count']:,} Gaussians, SH degree {info['sh_degree']}")
    print_lines(f"Protection: {Marker(info['protection'], info['grade']).describe()}")
    if info["bounds"]:
        minimum, maximum = info["bounds"]
        print_lines(f"Bounds: {_format_position(minimum)} to {_format_position(maximum)}")
    print_lines(f"Up: {_format_direction(info['up'])}")
    print_lines(*(f"Comment: {comment}" for comment in info["comments"]))
    print_lines(*info["notices"])


def _run_convert(arguments: Namespace) -> None:
    result = api.convert(arguments.scene, arguments.output, up=arguments.up)
    print_lines(*result.notices)
    print_result(result)


def _run_clean(arguments: Namespace) -> None:
    settings: dict[str, Any] = {}
    for settings_class in CLEAN_SETTINGS_CLASSES:
        settings |= get_setting_values(arguments, settings_class)
    result = api.clean(arguments.scene, arguments.output, **settings)
    print_lines(*result.notices)
    print_result(result)


def _run_fetch(arguments: Namespace) -> None:
    from .download_models import download_models  # This imports torch.

    download_models(include_editing=arguments.all)


def _run_doctor(arguments: Namespace) -> None:
    options = get_setting_values(arguments, CandidatesSettings)
    if "editor" not in options and (options or arguments.workflow):
        raise SplatwardError("Those flags test an editor: name it with --editor.")
    from .doctor import collect_diagnostics  # This imports torch.

    for label, description in collect_diagnostics():
        print_lines(f"{label + ':':<{_LABEL_WIDTH}}{description}")
    if "editor" in options:
        with ProgressBar() as progress_bar:
            editor = options.pop("editor")
            result = run_editor_check(editor, arguments.output, progress_bar, workflow=arguments.workflow, **options)
        print_result(result)


def _run_demo(arguments: Namespace) -> None:
    with ProgressBar() as progress_bar:
        result = run_demo(arguments.output, progress_bar)
    print_result(result)


def add_file_commands(commands: Any) -> None:
    """Add `info`, `convert` and `clean` to the subparsers `commands`."""
    parser = add_command(commands, "info", "describe a splat file, and say whether it is protected", _run_info)
    parser.add_argument("scene", metavar="SCENE", help=SCENE_HELP)
    parser.add_argument("--json", action="store_true", help="print the description as JSON")

    parser = add_command(commands, "convert", "write a splat file in another format", _run_convert)
    parser.add_argument("scene", metavar="SCENE", help=SCENE_HELP)
    parser.add_argument("output", metavar="OUT", help=OUTPUT_FILE_HELP)
    parser.add_argument("--up", choices=UP_AXES, help="set the up axis, if the file states none or the wrong one")

    description = "crop a scan, delete its floaters and matching Gaussians, then level, grade and decimate it"
    parser = add_command(commands, "clean", description, _run_clean)
    parser.add_argument("scene", metavar="SCENE", help=SCENE_HELP)
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help=OUTPUT_FILE_HELP)
    for settings_class, title in CLEAN_SETTINGS_CLASSES.items():
        add_setting_flags(parser, settings_class, title=title)


def _add_doctor_command(commands: Any) -> None:
    description = "print which device and renderer are in use, and why; with --editor, also run one short edit"
    parser = add_command(commands, "doctor", description, _run_doctor)
    parser.add_argument("--workflow", metavar="FILE", help=WORKFLOW_HELP)
    parser.add_argument(
        "-o",
        "--output",
        default=_DEFAULT_DOCTOR_DIRECTORY,
        metavar="DIR",
        help="with --editor, write the view and its edit in this directory (default: %(default)s)",
    )
    add_setting_flags(parser, CandidatesSettings, exclude=("rig", "gt_view", "count"))


def add_setup_commands(commands: Any) -> None:
    """Add `fetch`, `doctor` and `demo` to the subparsers `commands`."""
    parser = add_command(commands, "fetch", "download the default models now, to work offline later", _run_fetch)
    parser.add_argument(
        "--all", action="store_true", help="also download the models for selecting and for editing by prompt (5 GB)"
    )

    _add_doctor_command(commands)

    parser = add_command(commands, "demo", "protect a generated scene, and write an image of the result", _run_demo)
    parser.add_argument(
        "-o",
        "--output",
        default=_DEFAULT_DEMO_DIRECTORY,
        metavar="DIR",
        help="write the files in this directory (default: %(default)s)",
    )
