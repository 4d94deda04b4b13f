"""ComfyUI workflow files, ComfyUI's URL, and the settings that choose an editor."""

import json

import pytest

from helpers.comfyui import create_node, create_workflow, write_workflow
from splatward_core import CandidatesSettings, EditSettings, EvaluateSettings, FileFormatError, SettingsError
from splatward_core.formats.comfyui_workflow import list_example_workflows, read_workflow
from splatward_core.settings.editors import EDITOR_SPECS, describe_comfyui_destination

WORKFLOW = create_workflow()


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ({"last_node_id": 2, "nodes": [{"id": 1, "type": "LoadImage"}], "links": []}, r"UI format.*Export \(API\)"),
        ("\x89PNG", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ([WORKFLOW], "not a workflow in API format"),
        ({"1": {"class_type": "LoadImage"}}, "not a workflow in API format"),
        (WORKFLOW | {"1": create_node("Any", value=json.loads("[" * 40 + "]" * 40))}, "nests its values"),
        ({"out": WORKFLOW["out"]}, "no node titled 'Splatward Image'"),
        ({"0": WORKFLOW["0"]}, "0 nodes titled 'Splatward Output'"),
        (WORKFLOW | {"1": WORKFLOW["out"]}, "2 nodes titled 'Splatward Output'"),
        (WORKFLOW | {"1": create_node("CLIPTextEncode", "Splatward Prompt", text=["2", 0])}, "no unconnected input"),
    ],
    ids=range(10),
)
def test_invalid_workflow_is_refused_with_its_cause(content, expected_message, tmp_path):
    (tmp_path / "mine.json").write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    with pytest.raises(FileFormatError, match=expected_message):
        read_workflow(tmp_path / "mine.json")


def test_value_reaches_every_node_with_its_title_and_no_other(tmp_path):
    nodes = WORKFLOW | {
        "a": create_node("KSampler", "Splatward Seed", seed=1, steps=4),
        "b": create_node("RandomNoise", " splatward seed", noise_seed=1),
        "c": create_node("KSampler", "Refiner", seed=1),
    }
    workflow = read_workflow(write_workflow(nodes, tmp_path / "mine.json"))
    actual = workflow.create_prompt({"Splatward Seed": 7})
    assert [actual[key]["inputs"] for key in "abc"] == [{"seed": 7, "steps": 4}, {"noise_seed": 7}, {"seed": 1}]
    assert workflow.nodes == nodes


@pytest.mark.parametrize("name", ["flux2-klein", "flux-kontext", "qwen-image-edit"])
def test_example_takes_a_prompt_and_a_seed(name):
    workflow = read_workflow(list_example_workflows()[name])
    assert workflow.find_node_ids("Splatward Prompt") and workflow.find_node_ids("Splatward Seed")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("Studio.example:8000/", "http://studio.example:8000"),
        (" HTTPS://studio.example/Comfy ", "https://studio.example/Comfy"),
        ("http://[::1]:8000", "http://[::1]:8000"),
    ],
)
def test_url_is_normalized(url, expected):
    assert EditSettings(comfyui_url=url).comfyui_url == expected


@pytest.mark.parametrize(
    "url",
    ["", "file:///a", "http://me:secret@a", "http://a?b", "http://a#b", "a:99999", "a/../b", "a\r\nb", "[:]", "a..b"],
)
def test_invalid_url_is_refused_without_being_quoted(url):
    with pytest.raises(SettingsError, match="comfyui_url must be") as error:
        EditSettings(comfyui_url=url)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("url", "expected_phrase"),
    [
        ("http://localhost:8000", "on the machine that runs the job"),
        ("http://[::1]:8000", "on the machine that runs the job"),
        ("http://127.0.0.1.example", "over the network and unencrypted"),
        ("https://studio.example", "over the network."),
    ],
)
def test_destination_says_whether_the_renders_leave_the_machine(url, expected_phrase):
    assert f"{url}, {expected_phrase}" in describe_comfyui_destination(url)


@pytest.mark.parametrize("editor", ["flux2-klein", "Qwen/Qwen-Image-Edit-2511", "comfyui"])
@pytest.mark.parametrize("method", ["anchored", "paper"])
def test_fine_tuning_method_is_refused_for_other_editors(editor, method):
    with pytest.raises(SettingsError, match=f"method={method} fine-tunes"):
        EditSettings(prompt="a", editor=editor, method=method)


def test_default_method_of_instruct_pix2pix_is_anchored():
    assert EditSettings().select_method(EDITOR_SPECS["instruct-pix2pix"]) == "anchored"


@pytest.mark.parametrize("editor", ["flux2-klein", "flux-kontext", "qwen-image-edit", "comfyui"])
def test_default_method_of_other_editors_is_reference(editor):
    assert EditSettings().select_method(EDITOR_SPECS[editor]) == "reference"


def test_models_of_a_request_are_listed_by_repository():
    assert CandidatesSettings(prompt="a", editor="flux2-klein").list_models() == {"black-forest-labs/FLUX.2-klein-4B"}
    assert CandidatesSettings(prompt="a", editor="comfyui").list_models() == set()
    assert "Qwen/Qwen-Image-Edit-2511" in EvaluateSettings(editors=["qwen-image-edit"]).list_models()
