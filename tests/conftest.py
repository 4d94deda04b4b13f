"""Fixtures that several test directories share. Imports are local, since the Blender tests have no torch."""

import json
import math
import os

import pytest

from helpers.scenes import write_ply


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests on a CPU without bfloat16 too")


def is_cpu_without_bfloat16():
    import torch

    from splatward.engine.device import select_model_device, select_model_dtype

    device = select_model_device()
    return device.type == "cpu" and select_model_dtype(device) == torch.float32


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow") and is_cpu_without_bfloat16():
        pytest.skip("takes minutes on a CPU without bfloat16: add --slow")


@pytest.fixture
def scene(tmp_path):
    """Return the path of a PLY with a ball of 300 random Gaussians."""
    return write_ply(tmp_path / "ball.ply")


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """Set SPLATWARD_HOME, so that no test reaches the user's own backend."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPLATWARD_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def isolated_home(tmp_path, monkeypatch):
    """Give one test an empty SPLATWARD_HOME."""
    monkeypatch.setenv("SPLATWARD_HOME", str(tmp_path / "home"))


@pytest.fixture
def skip_round_trip(monkeypatch):
    """Leave the round trip out of each job's closing check, since decoding takes seconds."""
    monkeypatch.setattr("splatward.evaluation.assessment._MIN_ROUND_TRIP_RESOLUTION", math.inf)


@pytest.fixture(scope="session")
def encoder():
    from splatward.models.vae_encoder import load_encoder

    return load_encoder("stabilityai/sd-vae-ft-mse")


@pytest.fixture(scope="session")
def protected_vase(tmp_path_factory):
    """Return the paths of a vase and of its protection at 64 px, and the job's summary. All workers share them."""
    from filelock import FileLock

    import splatward
    from splatward.cli.demo import create_vase

    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    original_path = directory / "vase.ply"
    protected_path = directory / "protected-vase.ply"
    summary_path = directory / "summary.json"
    with FileLock(directory / "vase.lock"):
        if not summary_path.exists():
            splatward.write_splats(create_vase(6000), original_path)
            result = splatward.protect(original_path, protected_path, resolution=64, steps=60, seed=0)
            summary_path.write_text(json.dumps(result.summary))
    return original_path, protected_path, json.loads(summary_path.read_text())


@pytest.fixture(scope="session")
def editor_directory(tmp_path_factory):
    """Return a directory with small random weights of InstructPix2Pix's architecture, in the hub's layout."""
    from helpers import tiny_editor

    directory = tmp_path_factory.mktemp("editor")
    tiny_editor.create_pipeline().save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def vase_view(tmp_path_factory):
    """Return the path of a scene, the path of a file with one camera, and that camera's image."""
    from PIL import Image

    import splatward
    from splatward.cli.demo import create_vase
    from splatward_core import create_automatic_rig, write_cameras

    directory = tmp_path_factory.mktemp("vase")
    scene_path = directory / "vase.ply"
    camera_path = directory / "camera.json"
    splats = create_vase(12_000)
    splatward.write_splats(splats, scene_path)
    camera = create_automatic_rig(splats).held_out[0].with_resolution(256).with_crop(32, 0, 192, 256)
    write_cameras([camera], camera_path)
    (image_path,) = splatward.render(scene_path, directory, cameras=camera_path).files
    return scene_path, camera_path, Image.open(image_path).convert("RGB")


@pytest.fixture
def mock_comfyui():
    from helpers.comfyui import run_mock_comfyui

    with run_mock_comfyui() as server:
        yield server


@pytest.fixture
def comfyui_url(request):
    """Return the URL of a mock ComfyUI, or of the real one in SPLATWARD_TEST_COMFYUI_URL."""
    return os.environ.get("SPLATWARD_TEST_COMFYUI_URL") or request.getfixturevalue("mock_comfyui").url
