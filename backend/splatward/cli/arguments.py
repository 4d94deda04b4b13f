"""The parts that the commands' parsers share, including the flags that derive from each job's settings."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from splatward_core import READABLE_FORMATS, WRITABLE_FORMATS, Settings, SettingSpec, SplatwardError
from splatward_core.formats.comfyui_workflow import list_example_workflows
from splatward_core.settings.base import COLOR_COMPONENTS

SCENE_HELP = f"read this splat file (.{', .'.join(READABLE_FORMATS)}), or this directory of an unbundled SOG"
OUTPUT_FILE_HELP = f"write this file, in the format of its extension (.{', .'.join(WRITABLE_FORMATS)})"
WORKFLOW_HELP = (
    "with `--editor comfyui`, run this workflow: a file in API format, or one of the examples"
    f" {', '.join(list_example_workflows())}"
)

_LONG_FLAG_PATTERN = re.compile(r"--[\w-]+")
_NEGATIVE_VALUE_PATTERN = re.compile(r"-\.?\d|-[xyz]$")  # as in `--box -1,0,...` and `--up -y`
_METAVARS = {int: "N", float: "X", str: "TEXT"}
_MAX_COLOR_LEVEL = 255


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a SplatwardError of one line, and does not print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise SplatwardError(f"{message[0].upper()}{message[1:]}: see `{self.prog} --help`.")


class StoreOnce(argparse.Action):
    """Store a flag's value, and refuse a second one, which would silently replace the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        previous_value = getattr(namespace, self.dest, None)
        if previous_value is not None:
            parser.error(f"{option} takes one value, but got {previous_value!r} and {value!r}")
        setattr(namespace, self.dest, value)


class _StorePrivateOnce(argparse.Action):
    """Store a flag's value as `StoreOnce` does, but quote no value in the error, which may reach a log."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        if getattr(namespace, self.dest, None) is not None:
            parser.error(f"{option} takes one value, so run the command once for each")
        setattr(namespace, self.dest, value)


def join_negative_values(argv: Sequence[str]) -> list[str]:
    """Rewrite `--flag -1,0` as `--flag=-1,0`, since argparse would parse that value as another flag."""
    joined_argv: list[str] = []
    for argument in argv:
        follows_flag = bool(joined_argv) and _LONG_FLAG_PATTERN.fullmatch(joined_argv[-1])
        if follows_flag and _NEGATIVE_VALUE_PATTERN.match(argument):
            joined_argv[-1] += f"={argument}"
        else:
            joined_argv.append(argument)
    return joined_argv


def add_verbose_flag(parser: argparse.ArgumentParser) -> None:
    """Add --verbose. It has no default, because a command's default would override a flag before the command."""
    parser.add_argument(
        "--verbose", action="store_true", default=argparse.SUPPRESS, help="print debug logs, and tracebacks of errors"
    )


def add_command(commands: Any, name: str, description: str, run: Callable[[argparse.Namespace], None]) -> Parser:
    """Add a command to the subparsers `commands`, and return its parser. `run` receives the parsed arguments."""
    parser = commands.add_parser(name, help=description, description=f"{description[0].upper()}{description[1:]}.")
    parser.set_defaults(run=run)
    add_verbose_flag(parser)
    return parser


def add_server_flag(parser: Parser) -> None:
    parser.add_argument(
        "--server",
        metavar="NAME",
        help="use this backend: the name of one that you paired with, or `local`, which is started if necessary and"
        " keeps its models loaded",
    )


def add_recipient_flag(parser: Parser) -> None:
    parser.add_argument(
        "--recipient",
        action=_StorePrivateOnce,
        metavar="NAME",
        help="add this recipient's fingerprint, which `splatward trace` finds in a leaked copy; the name stays on this"
        " machine",
    )


def format_flag(name: str) -> str:
    """Return the flag of the keyword argument `name`."""
    return "--" + name.replace("_", "-")


def _parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid value {text!r} (expected numbers with commas between)") from None


def _parse_color(text: str) -> tuple[float, ...]:
    """Parse components from 0 to 1, or whole numbers from 0 to 255 if any component is above 1."""
    components = _parse_numbers(text)
    if max(components) > 1 and all(value.is_integer() and value <= _MAX_COLOR_LEVEL for value in components):
        return tuple(value / _MAX_COLOR_LEVEL for value in components)
    return components


def _format_help(spec: SettingSpec) -> str:
    sentences = [spec.help]
    sentences += [f"`{name}`: {text}" for name, text in (spec.choices or {}).items()]
    if spec.unit:
        sentences.append(f"The value is in {spec.unit}")
    if spec.component_names == COLOR_COMPONENTS:
        sentences.append(f"Components are from 0 to 1, or whole numbers up to {_MAX_COLOR_LEVEL}")
    if spec.value_type is list or spec.max_count > 1:
        sentences.append("Repeat the flag for several")
    has_implicit_default = spec.default is False or not spec.default_text
    if not has_implicit_default:
        sentences.append(f"Default: {spec.default_text}")
    return " ".join(f"{sentence}." for sentence in sentences).replace("%", "%%")


def _get_argparse_options(spec: SettingSpec) -> dict[str, Any]:
    if spec.value_type is bool:
        return {"action": argparse.BooleanOptionalAction if spec.default else "store_true"}
    if spec.value_type is tuple:
        parse = _parse_color if spec.component_names == COLOR_COMPONENTS else _parse_numbers
        return {"type": parse, "metavar": spec.component_names, "action": "append" if spec.max_count > 1 else StoreOnce}
    if spec.value_type is list:
        return {"action": "append", "metavar": "MODEL" if spec.is_model else "NAME"}
    if spec.choices:
        return {"metavar": "|".join(spec.choices)}
    if (
        spec.value_type is str
    ):  # This is an input, such as a prompt. A repeated number overrides the first, as is usual.
        return {"metavar": "MODEL" if spec.is_model else _METAVARS[str], "action": StoreOnce}
    action = "append" if spec.max_count > 1 else "store"
    return {"type": spec.value_type, "metavar": _METAVARS[spec.value_type], "action": action}


def add_setting_flags(
    parser: argparse.ArgumentParser,
    settings_class: type[Settings],
    exclude: Sequence[str] = (),
    title: str = "settings",
) -> None:
    """Add a flag for each setting. `settings_class` validates the values, so every interface gives the same errors."""
    group = parser.add_argument_group(title)
    for spec in settings_class.list_specs():
        if spec.name in exclude:
            continue
        group.add_argument(
            format_flag(spec.name), help=_format_help(spec), default=argparse.SUPPRESS, **_get_argparse_options(spec)
        )


def get_setting_values(arguments: argparse.Namespace, settings_class: type[Settings]) -> dict[str, Any]:
    """Return the value of each setting whose flag was given."""
    return {spec.name: getattr(arguments, spec.name) for spec in settings_class.list_specs() if spec.name in arguments}
