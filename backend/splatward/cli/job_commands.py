"""The commands that run a job, and `batch`. Their flags derive from each job's `JobSpec`."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from splatward_core import WRITABLE_FORMATS, SplatwardError
from splatward_core.settings.registry import (
    ALIGNMENT_FILE_NAME,
    CAMERAS_FILE_NAME,
    COMPARISON_FILE_NAME,
    GT_IMAGE_ROLES,
    JOB_SPECS,
    MASK_FILE_NAME,
    PREVIEW_FILE_NAME,
    UNCOVERED_FILE_NAME,
    VIEWS_FILE_ROLES,
    JobSpec,
)

from .. import api
from ..batching import batch
from ..execution.dispatch import Result
from .arguments import (
    OUTPUT_FILE_HELP,
    SCENE_HELP,
    WORKFLOW_HELP,
    Parser,
    StoreOnce,
    add_command,
    add_recipient_flag,
    add_server_flag,
    add_setting_flags,
    format_flag,
    get_setting_values,
)
from .console import ProgressBar, print_lines, print_result


class _ArgumentHelp(NamedTuple):
    metavar: str
    text: str


# The flags that name a file, by the keyword argument of the API function. The last three are outputs.
_FILE_FLAGS = {
    "cameras": _ArgumentHelp(
        "FILE",
        "read cameras from this cameras.json, transforms.json or COLMAP directory (default: place them automatically)",
    ),
    "target": _ArgumentHelp(
        "PNG", "use this image as the target of `--objective targeted` (default: a pattern of blocks)"
    ),
    "prompts": _ArgumentHelp("FILE", "run AI editors with the instructions in this text file, one on each line"),
    "second_copy": _ArgumentHelp(
        "FILE", "test whether averaging with this other protected copy removes the protection"
    ),
    "original": _ArgumentHelp(
        "FILE", "measure how much protection the format keeps against this unprotected asset; none of it is written"
    ),
    "gt_image": _ArgumentHelp(
        "IMAGE",
        "make the asset match this ground-truth (GT) image, which is one view as it should look; without a prompt,"
        " what is painted on it is transferred to the asset; repeat the flag for up to"
        f" {len(GT_IMAGE_ROLES)} views",
    ),
    "mask": _ArgumentHelp(
        "FILE", "select the part in this mask: a .npy file from `select`, or a white-on-black image of the GT view"
    ),
    "workflow": _ArgumentHelp("FILE", WORKFLOW_HELP),
    "picture": _ArgumentHelp("PNG", "also write this image of the asset before and after, with their difference"),
    "alignment": _ArgumentHelp("PNG", "also write this image of how each GT image was aligned with its view"),
    "uncovered": _ArgumentHelp("MASK", "also write this .npy mask of the Gaussians that the cameras miss"),
}
_ROLES_WITHOUT_FLAG = (*GT_IMAGE_ROLES[1:], *VIEWS_FILE_ROLES)
# The inputs that are positional arguments, by role.
_SCENE_ARGUMENTS = {"scene": _ArgumentHelp("SCENE", SCENE_HELP)}
_COMPARISON_ARGUMENTS = {
    "scene": _ArgumentHelp("ORIGINAL", "read the original asset from this splat file"),
    "changed": _ArgumentHelp("CHANGED", "read its protected or edited copy from this splat file"),
}


def _add_file_flags(parser: Parser, keywords: Sequence[str]) -> None:
    for keyword in keywords:
        metavar, text = _FILE_FLAGS[keyword]
        action: Any = "append" if keyword in GT_IMAGE_ROLES else StoreOnce
        parser.add_argument(format_flag(keyword), action=action, metavar=metavar, help=text)


def _get_output_help(spec: JobSpec) -> _ArgumentHelp:
    if spec.name == "render":
        return _ArgumentHelp("DIR|FILE.mp4", "write the images in this directory, or a video to this file")
    if spec.writes_report or not spec.outputs:
        return _ArgumentHelp("DIR", "write the files in this directory")
    if CAMERAS_FILE_NAME in spec.outputs:
        return _ArgumentHelp("JSON", "write the cameras to this .json file")
    if PREVIEW_FILE_NAME in spec.outputs:
        return _ArgumentHelp("PNG", "write the image to this .png file")
    if MASK_FILE_NAME in spec.outputs:
        return _ArgumentHelp("MASK", "write the mask to this .npy file")
    return _ArgumentHelp("OUT", OUTPUT_FILE_HELP)


def _add_job_command(
    commands: Any,
    name: str,
    api_function: Callable[..., Result],
    description: str,
    positional_inputs: Mapping[str, _ArgumentHelp] = _SCENE_ARGUMENTS,
) -> None:
    """Add the command of the job `name`. `api_function` takes the positional inputs, then the output, then keywords."""
    spec = JOB_SPECS[name]
    file_keywords = [role for role in spec.inputs if role not in (*positional_inputs, *_ROLES_WITHOUT_FLAG)]
    if COMPARISON_FILE_NAME in spec.outputs:
        file_keywords.append("picture")
    if ALIGNMENT_FILE_NAME in spec.outputs:
        file_keywords.append("alignment")
    if UNCOVERED_FILE_NAME in spec.outputs:
        file_keywords.append("uncovered")

    def run_command(arguments: Namespace) -> None:
        input_paths = [getattr(arguments, role) for role in positional_inputs]
        keywords = {keyword: getattr(arguments, keyword) for keyword in file_keywords}
        keywords |= get_setting_values(arguments, spec.settings_class)
        if spec.writes_delivery:
            keywords["recipient"] = arguments.recipient
        with ProgressBar() as progress_bar:
            result = api_function(
                *input_paths, arguments.output, server=arguments.server, progress=progress_bar, **keywords
            )
        print_result(result)

    parser = add_command(commands, name, description, run_command)
    for role, (metavar, text) in positional_inputs.items():
        parser.add_argument(role, metavar=metavar, help=text)
    output_help = _get_output_help(spec)
    parser.add_argument("-o", "--output", required=True, metavar=output_help.metavar, help=output_help.text)
    if spec.writes_delivery:
        add_recipient_flag(parser)
    _add_file_flags(parser, file_keywords)
    add_server_flag(parser)
    add_setting_flags(parser, spec.settings_class)


def _run_batch(arguments: Namespace) -> None:
    with ProgressBar() as progress_bar:
        result = batch(
            arguments.input_directory,
            arguments.output,
            format=arguments.format,
            recipient=arguments.recipient,
            dry_run=arguments.dry_run,
            anyway=arguments.anyway,
            cameras=arguments.cameras,
            target=arguments.target,
            server=arguments.server,
            ray=arguments.ray,
            progress=progress_bar,
            **get_setting_values(arguments, JOB_SPECS["protect"].settings_class),
        )
    print_lines(*result.summary["report"])
    print_lines("Nothing was written." if arguments.dry_run else f"The table is {result.files[0]}")
    failed_count = result.summary["failed"]
    if failed_count:
        raise SplatwardError(f"{failed_count} of the assets could not be protected: the lines above say why.")


def _add_batch_command(commands: Any) -> None:
    parser = add_command(
        commands, "batch", "protect each asset in a directory tree, and skip those that are already done", _run_batch
    )
    parser.add_argument("input_directory", metavar="DIR", help="read the originals in this directory, at any depth")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="write the protected copies in this directory"
    )
    parser.add_argument(
        "--format",
        choices=WRITABLE_FORMATS,
        help="write this format (default: each asset's own, or ply if Splatward can't write that)",
    )
    add_recipient_flag(parser)
    parser.add_argument("--dry-run", action="store_true", help="print what would be done, and write nothing")
    parser.add_argument(
        "--anyway",
        action="store_true",
        help="also write protections that measured as unprotected, or that contain the original Gaussians",
    )
    _add_file_flags(parser, ["cameras", "target"])
    add_server_flag(parser)
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run on the Ray cluster at this address; `auto` is this machine's cluster"
    )
    add_setting_flags(parser, JOB_SPECS["protect"].settings_class)


def add_job_commands(commands: Any) -> None:
    """Add each job's command, and `batch`, to the subparsers `commands`."""
    _add_job_command(commands, "protect", api.protect, "write a copy of an asset that degrades AI editors")
    _add_job_command(commands, "preview", api.preview, "write an image of how each strength of `protect` looks")
    _add_job_command(
        commands,
        "evaluate",
        api.evaluate,
        "write a report on how visible, strong and robust a protection is, or on the quality of an edit",
        _COMPARISON_ARGUMENTS,
    )
    _add_job_command(
        commands, "deliver", api.deliver, "write a protected asset for a buyer, without its extra columns and comments"
    )
    _add_job_command(commands, "cameras", api.cameras, "write the cameras that jobs use, and print their coverage")
    _add_job_command(commands, "render", api.render, "write images or a video of an asset, from cameras or a turntable")
    _add_job_command(
        commands, "candidates", api.candidates, "edit single views with a prompt, to choose one for `edit --gt-image`"
    )
    _add_job_command(
        commands, "edit", api.edit, "write a copy of an asset that follows a prompt, or a restyled or painted view"
    )
    _add_job_command(commands, "select", api.select, "write the mask of a part, for another command's --mask")
    _add_job_command(commands, "recolour", api.recolour, "write a copy of an asset in which a part has a new colour")
    _add_job_command(commands, "delete", api.delete, "write a copy of an asset without a part")
    _add_batch_command(commands)
