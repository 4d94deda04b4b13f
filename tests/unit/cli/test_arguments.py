"""Argument parsing, and the agreement between the job registry, the API and the help."""

import inspect

import pytest

import splatward
from splatward.cli import main
from splatward_core import GT_IMAGE_ROLES, JOB_SPECS
from splatward_core.settings.registry import VIEWS_FILE_ROLES


@pytest.fixture
def calls(monkeypatch):
    """Replace the dispatch of jobs, and return the list of each call's setting values, inputs and outputs."""
    recorded_calls = []

    def record_call(kind, setting_values, inputs, outputs, server, on_progress, postprocess=None):
        recorded_calls.append({"settings": setting_values, "inputs": inputs, "outputs": outputs})
        return splatward.Result([], {}, [])

    monkeypatch.setattr("splatward.api.dispatch_job", record_call)
    return recorded_calls


@pytest.mark.parametrize("spec", JOB_SPECS.values(), ids=JOB_SPECS)
def test_command_sends_the_input_roles_of_its_spec(spec, calls):
    scenes = ["a.ply", "b.ply"] if "changed" in spec.inputs else ["a.ply"]
    output_name = {"select": "c.npy", "cameras": "c.json", "preview": "c.png"}.get(spec.name, "c.ply")
    assert main([spec.name, *scenes, "-o", output_name]) == 0
    assert calls[0]["inputs"].keys() == set(spec.inputs) - {*GT_IMAGE_ROLES[1:], *VIEWS_FILE_ROLES}


@pytest.mark.parametrize("name", JOB_SPECS)
def test_api_function_documents_each_parameter(name):
    function = getattr(splatward, name)
    for parameter_name in inspect.signature(function).parameters:
        assert f"{parameter_name}: " in function.__doc__


@pytest.mark.parametrize("spec", JOB_SPECS.values(), ids=JOB_SPECS)
def test_setting_help_is_capitalized_and_has_no_final_period(spec):
    for setting in spec.settings_class.list_specs():
        for text in (setting.help, *(setting.choices or {}).values()):
            assert text[0].isupper()
            assert not text.endswith(".")


@pytest.mark.parametrize("box_arguments", [["--box", "-1,-.5,0,1,1,1"], ["--box=-1,-.5,0,1,1,1"]])
def test_value_may_start_with_a_minus_sign(box_arguments, calls):
    assert main(["delete", "a.ply", *box_arguments, "-o", "b.ply"]) == 0
    assert calls[0]["settings"] == {"box": (-1, -0.5, 0, 1, 1, 1)}


def test_up_axis_may_be_negative(scene, tmp_path):
    assert main(["convert", str(scene), str(tmp_path / "b.ply"), "--up", "-z"]) == 0
    assert splatward.info(tmp_path / "b.ply")["up"] == [0, 0, -1]


def test_malformed_number_list_is_named(capsys):
    assert main(["delete", "a.ply", "-o", "b.ply", "--click", "1;2"]) == 2
    assert "--click: invalid value '1;2'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "edit a.ply -o b.ply --prompt bronze --prompt gold",
        "delete a.ply -o b.ply --mask 1.npy --mask 2.npy",
        "delete a.ply -o b.ply --box 0,0,0,1,1,1 --box 2,2,2,3,3,3",
        "deliver a.ply -o b.ply --original 1.ply --original 2.ply",
        "batch scans -o out --cameras 1.json --cameras 2.json",
    ],
)
def test_repeated_input_flag_is_refused(command, capsys):
    argv = command.split()
    assert main(argv) == 2
    assert f"{argv[-2]} takes one value" in capsys.readouterr().err


def test_list_of_masks_is_refused_in_python(scene, tmp_path):
    with pytest.raises(splatward.SplatwardError, match="`mask` must be the path of one file"):
        splatward.edit(scene, tmp_path / "b.ply", prompt="bronze", mask=["1.npy", "2.npy"])


def test_gt_image_count_is_limited(capsys):
    assert main(["edit", "a.ply", "-o", "b.ply", *["--gt-image", "1.png"] * 17]) == 2
    assert "has 17 images, and the limit is 16" in capsys.readouterr().err


def test_gt_view_count_must_equal_gt_image_count(scene, tmp_path, capsys):
    flags = ["--gt-image", "1.png", "--gt-image", "2.png", "--gt-image", "3.png", "--gt-view", "0", "--gt-view", "1"]
    assert main(["edit", str(scene), "-o", str(tmp_path / "b.ply"), "--rig", "object", *flags]) == 2
    assert "gt_view has 2 values for 3 GT images" in capsys.readouterr().err
