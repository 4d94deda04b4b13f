"""ComfyUI as an editor. helpers/comfyui.py says how to run these tests on a real one."""

import json
import os
import socket
import urllib.request

import numpy as np
import pytest
import torch
from PIL import Image

import splatward
from helpers.comfyui import create_node, create_slow_workflow, create_workflow, run_mock_comfyui, write_workflow
from helpers.servers import COMMAND, run_server, wait_until
from splatward.cli import main
from splatward.engine.progress import ProgressReporter
from splatward.evaluation.context import EvaluationContext
from splatward.evaluation.sections.editors import evaluate_editors
from splatward.models.editors import SamplingConfig
from splatward.models.editors.comfyui import ComfyUiEditor
from splatward.models.editors.comfyui_client import ComfyUiError
from splatward.rendering import Gaussians
from splatward_core import Cancelled, EvaluateSettings, SplatwardError, create_automatic_rig, pairing, run_blocking
from splatward_core.formats.comfyui_workflow import Workflow, list_example_workflows, read_workflow
from splatward_core.formats.prompts import EditPrompt
from stored_format_adapters import save_checkpoint_at_every_step

CPU = torch.device("cpu")
IMAGE = torch.randint(256, (96, 128, 3), generator=torch.Generator().manual_seed(0)) / 255
INVERT_WORKFLOW = create_workflow(create_node("ImageInvert"))
LEVEL = 1.01 / 255  # ComfyUI truncates to 8 bits.
FAST_SETTINGS = {"prompt": "invert it", "editor": "comfyui", "resolution": 32, "rig": "object"}

needs_real_comfyui = pytest.mark.skipif(
    "SPLATWARD_TEST_COMFYUI_URL" not in os.environ, reason="needs a real ComfyUI in SPLATWARD_TEST_COMFYUI_URL"
)


def edit_image(workflow, url, prompt="a", seed=0, **options):
    return ComfyUiEditor(Workflow(workflow), url).edit_image(IMAGE, prompt, seed, SamplingConfig(1, 1, 1), **options)


def request_json(url, body=None):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body) as response:
        return json.load(response)


def get_running_job_id(url):
    wait_until(lambda: request_json(f"{url}/queue")["queue_running"])
    return request_json(f"{url}/queue")["queue_running"][0][1]


def create_scale_node(width, height):
    return create_node("ImageScale", upscale_method="nearest-exact", width=width, height=height, crop="disabled")


def read_pixels(path):
    return np.array(Image.open(path).convert("RGB")).astype(int)


@pytest.fixture
def closed_url():
    """Return the URL of a port that this test holds, and on which nothing listens."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved_socket.getsockname()[1]}"


def test_workflow_edits_the_image(comfyui_url):
    torch.testing.assert_close(edit_image(INVERT_WORKFLOW, comfyui_url), 1 - IMAGE, atol=LEVEL, rtol=0)


@pytest.mark.parametrize("reference", [IMAGE.flip(0), None], ids=["given", "absent"])
def test_reference_node_gets_the_reference_or_else_the_image(reference, comfyui_url):
    workflow = create_workflow(create_node("ImageBlend", image2=["ref", 0], blend_factor=1.0, blend_mode="normal"))
    workflow["ref"] = create_node("LoadImage", "Splatward Reference", image="example.png")
    expected = IMAGE if reference is None else reference
    torch.testing.assert_close(edit_image(workflow, comfyui_url, reference=reference), expected, atol=LEVEL, rtol=0)


def test_seed_determines_the_edit(comfyui_url):
    workflow = create_workflow(create_node("ImageAddNoise", "Splatward Seed", seed=0, strength=0.2))
    first, repeated, other = (edit_image(workflow, comfyui_url, seed=seed) for seed in (5, 5, 6))
    assert first.equal(repeated) and not first.equal(other)


def test_prompt_arrives_as_text(comfyui_url):
    prompt = '"}, "9": {"class_type": "SaveImage"} \\ {a|b} $HOME\n青铜'
    options = {"font_size": 5.0, "color": "#ffffff", "position": "top", "align": "left", "outline": True}
    workflow = create_workflow(create_node("TextOverlay", "Splatward Prompt", text="", **options))
    edit_image(workflow, comfyui_url, prompt)
    nodes = list(request_json(f"{comfyui_url}/history").values())[-1]["prompt"][2]
    assert (nodes.keys(), nodes["1"]["inputs"]["text"]) == (workflow.keys(), prompt)


def test_larger_output_is_resized_to_the_view(comfyui_url):
    actual = edit_image(create_workflow(create_scale_node(256, 192)), comfyui_url)
    assert np.corrcoef(actual.flatten(), IMAGE.flatten())[0, 1] > 0.9


@pytest.mark.parametrize(
    ("nodes", "expected_message"),
    [
        ([create_node("MyCustomNode")], "rejected the workflow: Node 'MyCustomNode' not found"),
        (
            [create_node("ImageBlur", blur_radius=0, sigma=1.0)],
            r"rejected .* node 1 \(ImageBlur\): Value 0 .*blur_radius",
        ),
        (
            [create_node("ImageToMask", channel="alpha"), create_node("MaskToImage")],
            r"failed in ComfyUI .*: node 1 \(ImageToMask\) raised IndexError: index 3",
        ),
        ([create_scale_node(32, 128)], "128×96 px into 32×128 px"),
    ],
)
def test_faulty_workflow_is_reported_with_its_cause(nodes, expected_message, comfyui_url):
    with pytest.raises(ComfyUiError, match=expected_message):
        edit_image(create_workflow(*nodes), comfyui_url)


def test_cancelling_interrupts_the_running_job(comfyui_url):
    job_ids = []

    def cancel_once_running():
        if request_json(f"{comfyui_url}/queue")["queue_running"]:
            job_ids.append(get_running_job_id(comfyui_url))
            raise Cancelled

    with pytest.raises(Cancelled):
        edit_image(create_slow_workflow(), comfyui_url, on_step=cancel_once_running)
    (job_id,) = job_ids
    wait_until(lambda: request_json(f"{comfyui_url}/history/{job_id}"))
    assert (
        request_json(f"{comfyui_url}/history/{job_id}")[job_id]["status"]["messages"][-1][0] == "execution_interrupted"
    )


def test_job_that_is_cancelled_in_comfyui_is_reported(comfyui_url):
    def cancel_in_comfyui():
        for entry in request_json(f"{comfyui_url}/queue")["queue_running"]:
            request_json(f"{comfyui_url}/api/jobs/{entry[1]}/cancel", b"{}")

    with pytest.raises(ComfyUiError, match="interrupted in ComfyUI"):
        edit_image(create_slow_workflow(), comfyui_url, on_step=cancel_in_comfyui)


def test_cancelling_names_only_its_own_job(mock_comfyui):
    def cancel_once_submitted():
        if mock_comfyui.queue:
            raise Cancelled

    with pytest.raises(Cancelled):
        edit_image(create_slow_workflow(), mock_comfyui.url, on_step=cancel_once_submitted)
    wait_until(lambda: mock_comfyui.history)
    (job_id,) = mock_comfyui.history
    posted_paths = [path for method, path in mock_comfyui.requests if method == "POST"]
    assert posted_paths == ["/upload/image", "/prompt", f"/api/jobs/{job_id}/cancel"]


@pytest.mark.parametrize(
    ("path", "response", "expected_message"),
    [
        ("/queue", (200, {"queue_running": [], "queue_pending": []}), "no longer has the job"),
        ("/upload/image", (200, b"<html>"), "did not answer /upload/image with JSON"),
        ("/prompt", (500, b""), "answered /prompt with HTTP status 500"),
        ("/prompt", (400, {"error": 3, "node_errors": {"1": None}}), "rejected the workflow: it gave no reason"),
    ],
)
def test_unexpected_response_is_reported(path, response, expected_message, mock_comfyui):
    mock_comfyui.responses[path] = response
    with pytest.raises(ComfyUiError, match=expected_message):
        edit_image(create_slow_workflow(), mock_comfyui.url)


def test_damaged_output_image_is_reported(mock_comfyui):
    mock_comfyui.responses["/view"] = (200, b"\x89PNG\r\n\x1a\n")
    with pytest.raises(ComfyUiError, match="not a whole PNG"):
        edit_image(INVERT_WORKFLOW, mock_comfyui.url)


def test_server_that_stops_midway_is_reported(mock_comfyui):
    def stop_once_submitted():
        if mock_comfyui.queue:
            mock_comfyui.shutdown()
            mock_comfyui.server_close()

    with pytest.raises(ComfyUiError, match="does not answer"):
        edit_image(create_slow_workflow(), mock_comfyui.url, on_step=stop_once_submitted)


def test_redirect_is_not_followed(mock_comfyui):
    with run_mock_comfyui() as other_server:
        mock_comfyui.responses["/view"] = (307, b"", ("Location", f"{other_server.url}/view"))
        with pytest.raises(ComfyUiError, match="redirects"):
            edit_image(INVERT_WORKFLOW, mock_comfyui.url)
    assert other_server.requests == []


def test_proxy_variables_are_ignored(mock_comfyui, monkeypatch):
    with run_mock_comfyui() as proxy:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        monkeypatch.setenv("no_proxy", "")
        edit_image(INVERT_WORKFLOW, mock_comfyui.url)
    assert proxy.requests == []


def test_node_that_calls_an_online_service_is_announced(mock_comfyui):
    mock_comfyui.responses["/object_info/ImageInvert"] = (200, {"ImageInvert": {"api_node": True}})
    notices = ComfyUiEditor(Workflow(INVERT_WORKFLOW), mock_comfyui.url).list_notices()
    assert "The workflow may pass the renders to an online service: ImageInvert." in notices


def test_destination_is_announced_before_any_upload(scene, tmp_path, mock_comfyui):
    def cancel_at_the_notice(status):
        if any(f"go to ComfyUI at {mock_comfyui.url}" in notice for notice in status.notices):
            raise Cancelled

    options = {"workflow": "invert", "comfyui_url": mock_comfyui.url, "progress": cancel_at_the_notice}
    with pytest.raises(Cancelled):
        splatward.candidates(scene, tmp_path / "out", **options, **FAST_SETTINGS)
    assert mock_comfyui.files == {}


@pytest.mark.network
def test_edit_resumes_after_comfyui_has_failed(scene, tmp_path, mock_comfyui, monkeypatch):
    def fail_after_two_edits(status):
        if len(mock_comfyui.history) == 2 and status.done:
            mock_comfyui.responses["/prompt"] = (500, b"")

    def run_edit(file_name, **options):
        settings = FAST_SETTINGS | {
            "workflow": "invert",
            "comfyui_url": mock_comfyui.url,
            "method": "independent",
            "views": 4,
            "update_steps": 2,
        }
        return splatward.edit(scene, tmp_path / file_name, **settings, **options).files[0].read_bytes()

    save_checkpoint_at_every_step(monkeypatch)
    with pytest.raises(ComfyUiError):
        run_edit("resumed.ply", progress=fail_after_two_edits)
    mock_comfyui.responses.clear()
    actual = run_edit("resumed.ply")
    assert len(mock_comfyui.history) == 2 + 3  # The GT image is generated again, but not the second view.
    assert actual == run_edit("uninterrupted.ply")


def test_absent_server_is_reported_with_its_url(scene, tmp_path, closed_url):
    with pytest.raises(SplatwardError, match=f"does not answer at {closed_url}"):
        splatward.candidates(scene, tmp_path / "out", workflow="invert", comfyui_url=closed_url, **FAST_SETTINGS)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({}, "needs a workflow"), ({"workflow": "invert", "editor": "flux2-klein"}, "needs editor=comfyui")],
)
def test_comfyui_and_a_workflow_require_each_other(options, expected_message, scene, tmp_path, closed_url):
    with pytest.raises(SplatwardError, match=expected_message):
        splatward.edit(scene, tmp_path / "out.ply", comfyui_url=closed_url, **FAST_SETTINGS | options)


def test_doctor_writes_a_view_and_its_edit(comfyui_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "comfyui").mkdir()  # A directory of that name must not be taken for a model.
    flags = ["--editor", "comfyui", "--workflow", "invert", "--comfyui-url", comfyui_url, "--resolution", "48"]
    assert not main(["doctor", *flags])
    original, edit = map(read_pixels, sorted((tmp_path / "splatward-doctor").glob("*.png")))
    assert original.std() > 20
    assert np.abs(edit - (255 - original)).max() <= 1


def run_editors_section(scene, url, **setting_values):
    """Return the context, Editors section and notices for a ball and its darker copy. No model scores the edits."""
    splats = splatward.read_splats(scene)
    original, changed = (Gaussians.from_splats(splats.with_base_colors(splats.base_colors / n), CPU) for n in (1, 2))
    model_names = dict.fromkeys(("clip", "inception"), str(scene.parent))
    settings = EvaluateSettings(comfyui_url=url, resolution=64, **model_names, **setting_values)
    progress = ProgressReporter(lambda status: None, bytes)
    prompts = [EditPrompt.from_instruction("invert it")]
    rig = create_automatic_rig(splats)
    workflow = Workflow(INVERT_WORKFLOW)
    context = EvaluationContext(original, changed, None, rig, splats.positions, prompts, settings, progress, workflow)
    return context, evaluate_editors(context, splats), progress.status.notices


def test_evaluation_edits_both_assets_in_comfyui(scene, mock_comfyui, monkeypatch):
    monkeypatch.setattr("splatward.models.editors.comfyui_client._POLL_INTERVAL_SECONDS", 0.005)
    context, section, _ = run_editors_section(scene, mock_comfyui.url, editors=["comfyui"])
    actual = (
        section.images.private["editors/comfyui/0/original"],
        section.images.shareable["editors/comfyui/0/changed"],
    )
    sources = (context.reference_views["held_out"].images[0], context.changed_images["held_out"][0])
    torch.testing.assert_close(actual, tuple(1 - source.clamp(0, 1) for source in sources), atol=LEVEL, rtol=0)


def test_evaluation_keeps_a_failure_of_comfyui_out_of_the_report(scene, closed_url):
    _, section, notices = run_editors_section(scene, closed_url, editor="comfyui")
    assert [row["id"] for row in section.metrics] == ["comfyui", "splatward"]
    assert section.metrics[0]["not_measured"] == "ComfyUI did not run the workflow."
    assert any(closed_url in notice for notice in notices)


def test_paired_client_runs_only_the_allowed_workflows_at_the_allowed_url(scene, tmp_path, mock_comfyui, isolated_home):
    allowed_workflow = create_workflow(create_node("ImageInvert"), create_node("ImageInvert"))
    flags = [
        "--comfyui-url",
        f"{mock_comfyui.url}/",
        "--workflow",
        write_workflow(allowed_workflow, tmp_path / "a.json"),
    ]

    def make_candidate(workflow, url):
        options = {"workflow": workflow, "comfyui_url": url, "count": 1, "server": "studio"}
        return splatward.candidates(scene, tmp_path / "out", **options, **FAST_SETTINGS)

    with run_server(COMMAND, *flags, home=tmp_path / "server") as server, run_mock_comfyui() as other_server:
        run_blocking(pairing.pair_server(server.pairing_code, "client", "studio", None))
        with pytest.raises(SplatwardError, match=f"does not offer ComfyUI at {other_server.url}"):
            make_candidate("invert", other_server.url)
        with pytest.raises(SplatwardError, match="does not offer this workflow"):
            make_candidate(write_workflow(INVERT_WORKFLOW, tmp_path / "other.json"), mock_comfyui.url)
        assert other_server.requests == mock_comfyui.requests == []
        (tmp_path / "copy.json").write_text(json.dumps(allowed_workflow, indent=2, sort_keys=True))
        make_candidate(tmp_path / "copy.json", mock_comfyui.url)
        make_candidate("invert", mock_comfyui.url)
    assert len(mock_comfyui.history) == 2


@needs_real_comfyui
@pytest.mark.parametrize("name", list_example_workflows())
def test_example_matches_the_node_definitions(name, comfyui_url):
    definitions = request_json(f"{comfyui_url}/object_info")
    nodes = read_workflow(list_example_workflows()[name]).nodes
    for node in nodes.values():
        inputs = definitions[node["class_type"]]["input"]
        input_specs = inputs["required"] | inputs.get("optional", {})
        assert set(inputs["required"]) <= set(node["inputs"]) <= set(input_specs)
        for input_name, value in node["inputs"].items():
            input_type, options = [*input_specs[input_name], {}][:2]
            if isinstance(value, list):
                assert definitions[nodes[value[0]]["class_type"]]["output"][value[1]] == input_type
            elif input_type in ("INT", "FLOAT"):
                assert options["min"] <= value <= options["max"]
            elif input_type != "STRING" and not value.endswith(".safetensors"):
                assert value in options.get("options", input_type)
