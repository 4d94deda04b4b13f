"""Every command, flag, function and keyword that a release has documented still exists."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import splatward
from splatward.cli import main
from splatward_core import JOB_SPECS

LINES = Path(__file__).with_name("released_interface.txt").read_text("utf-8").splitlines()


def parametrize_entries(entry_type):
    """Run a test once for each line of `entry_type`, with the line's second word and the words after that."""
    entries = [line.split()[1:] for line in LINES if line.startswith(f"{entry_type} ")]
    assert entries
    return pytest.mark.parametrize(("name", "words"), [pytest.param(name, words, id=name) for name, *words in entries])


def get_setting_specs(function_name):
    """Return the specs, by name, of the settings that a function takes as keywords."""
    job_name = "protect" if function_name == "batch" else function_name
    if job_name not in JOB_SPECS:
        return {}
    return {spec.name: spec for spec in JOB_SPECS[job_name].settings_class.list_specs()}


@parametrize_entries("command")
def test_command_has_its_released_flags(name, words, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")  # Each flag's help then stays on the flag's line, or on the next.
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    flag_lists = re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    actual_flags = {word.rstrip(",") for flag_list in flag_lists for word in flag_list.split()}
    assert set(words) <= actual_flags


@parametrize_entries("function")
def test_function_has_its_released_parameters(name, words):
    separator_index = words.index("*")
    expected_positionals = words[:separator_index]
    expected_keywords = words[separator_index + 1 :]
    parameters = inspect.signature(getattr(splatward, name)).parameters
    positionals = [key for key, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert positionals[: len(expected_positionals)] == expected_positionals
    assert set(expected_keywords) <= {*parameters, *get_setting_specs(name)}


@parametrize_entries("choices")
def test_setting_has_its_released_choices(name, words):
    setting_name, *expected_choices = words
    assert set(expected_choices) <= set(get_setting_specs(name)[setting_name].choices)


@parametrize_entries("attributes")
def test_class_has_its_released_attributes(name, words):
    assert set(words) <= {field.name for field in dataclasses.fields(getattr(splatward, name))}


def test_cancelled_is_a_splatward_error():
    assert issubclass(splatward.Cancelled, splatward.SplatwardError)
