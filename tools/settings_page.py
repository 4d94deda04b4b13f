"""Generate docs/settings.md from the declarations in `splatward_core.settings`."""

from pathlib import Path

from splatward.cli.arguments import format_flag
from splatward_core import JOB_SPECS, SettingSpec, write_bytes
from splatward_core.settings.clean import CLEAN_SETTINGS_CLASSES
from splatward_core.settings.protection_methods import METHOD_SPECS

PAGE_PATH = Path(__file__).resolve().parent.parent / "docs/settings.md"
_INTRODUCTION = """# Settings

A setting has one name: `--resolution 256` in a terminal, and `resolution=256` in Python and in Blender's operators.
`python tools/settings_page.py` generates this page."""


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, separator, *rows])


def _format_setting_cells(spec: SettingSpec) -> list[str]:
    allowed_values = spec.allowed_values_text
    description = f"{spec.help}."
    if spec.choices:
        allowed_values = "one or more choices" if spec.value_type is list else "one choice"
        description += "".join(f"<br>`{name}`: {text}." for name, text in spec.choices.items())
    return [f"`{format_flag(spec.name)}`", allowed_values, spec.default_text, description]


def _format_job_sections() -> list[str]:
    """Return the paragraphs of each job's section. A setting that an earlier section describes is only named."""
    paragraphs = []
    latest_specs: dict[str, SettingSpec] = {}
    for job in JOB_SPECS.values():
        paragraphs.append(f"## {job.name}")
        specs = job.settings_class.list_specs()
        new_specs = [spec for spec in specs if latest_specs.get(spec.name) != spec]
        repeated_flags = [f"`{format_flag(spec.name)}`" for spec in specs if spec not in new_specs]
        if repeated_flags:
            paragraphs.append(f"As above: {', '.join(repeated_flags)}.")
        if new_specs:
            rows = [_format_setting_cells(spec) for spec in new_specs]
            paragraphs.append(_format_table(["Setting", "Values", "Default", "Description"], rows))
        latest_specs |= {spec.name: spec for spec in new_specs}
    return paragraphs


def _format_clean_section() -> list[str]:
    specs = [spec for settings_class in CLEAN_SETTINGS_CLASSES for spec in settings_class.list_specs()]
    rows = [_format_setting_cells(spec) for spec in specs]
    return ["## clean", _format_table(["Setting", "Values", "Default", "Description"], rows)]


def _format_budget_section() -> list[str]:
    strengths = list(METHOD_SPECS["baked"].budgets)
    rows = [
        [f"`{method.name}`", *(str(method.budgets[strength]) for strength in strengths)]
        for method in METHOD_SPECS.values()
    ]
    return [
        "## The budget of each strength",
        "This is the default `--budget` of `protect`, in levels of 255.",
        _format_table(["Method", *strengths], rows),
    ]


def format_page() -> str:
    """Return the contents of docs/settings.md."""
    return (
        "\n\n".join([_INTRODUCTION, *_format_job_sections(), *_format_clean_section(), *_format_budget_section()])
        + "\n"
    )


if __name__ == "__main__":
    write_bytes(PAGE_PATH, format_page().encode())
