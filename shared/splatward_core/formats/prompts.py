"""A text file of edit prompts. A line has an instruction, and optionally two tab-separated captions."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..errors import FileFormatError
from ..files import PathLike, open_for_reading

_MAX_PROMPT_COUNT = 100
_MAX_FILE_BYTES = 100_000
_STRUCTURED_TEXT_EXTENSIONS = (".json", ".csv", ".rtf")


@dataclass(frozen=True)
class EditPrompt:
    """An edit instruction, with captions for CLIP's directional similarity and for editors that take no instruction."""

    instruction: str
    before: str  # the caption of the image before the edit
    after: str  # the caption of the edited image

    @classmethod
    def from_instruction(cls, instruction: str) -> Self:
        """Return a prompt with generic captions."""
        return cls(instruction, "a photo", f"a photo, {instruction}")


def _read_lines(path: PathLike) -> list[str]:
    name = Path(path).name
    with open_for_reading(path) as stream:
        data = stream.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES or Path(path).suffix.lower() in _STRUCTURED_TEXT_EXTENSIONS:
        raise FileFormatError(
            f"{name} is not a list of prompts: give a plain text file of up to {_MAX_FILE_BYTES:,} bytes, with one"
            " prompt on each line."
        )
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32, with or without a byte order mark
    except UnicodeDecodeError as error:
        raise FileFormatError(f"{name} is not Unicode text: save it as UTF-8.") from error
    return text.splitlines()


def read_prompts(path: PathLike) -> list[EditPrompt]:
    """Read the prompts at `path`, and skip blank lines."""
    name = Path(path).name
    prompts = []
    for line_number, line in enumerate(_read_lines(path), 1):
        fields = [field.strip() for field in line.strip().split("\t")]
        match fields:
            case [""]:
                continue
            case [instruction]:
                prompts.append(EditPrompt.from_instruction(instruction))
            case [instruction, before, after]:
                prompts.append(EditPrompt(instruction, before, after))
            case _:
                raise FileFormatError(
                    f"Line {line_number} of {name} has {len(fields)} tab-separated fields: give an instruction alone,"
                    " or an instruction, a caption before the edit and a caption after it."
                )
    if not 0 < len(prompts) <= _MAX_PROMPT_COUNT:
        raise FileFormatError(
            f"{name} has {len(prompts)} prompts: give from 1 to {_MAX_PROMPT_COUNT}, one on each line."
        )
    return prompts
