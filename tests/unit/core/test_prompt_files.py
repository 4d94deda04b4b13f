"""Reading a text file of edit prompts."""

import pytest

from splatward_core import SplatwardError
from splatward_core.formats.prompts import EditPrompt, read_prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_are_read_in_each_unicode_encoding(encoding, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes("\r\n make it café \r\n\t\t\r\nage him\ta man\tan old man\r\n".encode(encoding))
    assert read_prompts(path) == [
        EditPrompt("make it café", "a photo", "a photo, make it café"),
        EditPrompt("age him", "a man", "an old man"),
    ]


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [(b"", "has 0 prompts"), (b"caf\xe9", "not Unicode"), (b"a\nb\tc", "Line 2"), (b"a\n" * 101, "101 prompts")],
    ids=["empty", "Latin-1", "one tab", "too many"],
)
def test_invalid_prompt_file_is_rejected(data, expected_message, tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes(data)
    with pytest.raises(SplatwardError, match=expected_message):
        read_prompts(path)
