"""The commands, run as a user runs them."""

import json
import logging
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import splatward
from helpers.producers import write_streamed_sog
from helpers.scenes import BAD_FILES, create_ball_columns, write_ply
from helpers.servers import run_server
from splatward.cli import demo, main
from splatward.jobs import load_job_handler
from splatward_core import JOB_SPECS, Camera, write_cameras

FAST_FLAGS = ["--resolution", "32", "--steps", "2"]
# This exits with the command's status, or with a message if torch was imported.
NO_TORCH_SCRIPT = """
import sys
from splatward.cli import main

try:
    status = main(sys.argv[1:])
except SystemExit as exit_request:
    status = exit_request.code
sys.exit("torch was imported" if "torch" in sys.modules else status)
"""


def run_main(*arguments):
    return main(list(map(str, arguments)))


def read_tree(directory):
    """Return the contents of each file under `directory`, and None for each subdirectory."""
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


@pytest.fixture
def run_failing_command(capsys, tmp_path):
    """Return a function that runs a command, which must fail with one line and change no file, and returns the line."""

    def run_command(*arguments):
        expected_tree = read_tree(tmp_path)
        assert run_main(*arguments) == 2
        stderr = capsys.readouterr().err
        assert stderr.count("\n") == 1
        assert read_tree(tmp_path) == expected_tree
        return stderr

    return run_command


def write_camera(directory, target_z, name="view"):
    """Write one 64×48 camera at z = -4 that looks at `target_z`, and return the file's path."""
    path = directory / "cameras.json"
    camera = Camera.from_look_at(np.array([0, 0, -4.0]), np.array([0, 0, target_z]), np.array([0, -1.0, 0]), size=64)
    write_cameras([camera.with_crop(0, 8, 64, 48)], path)
    (entry,) = json.loads(path.read_text())
    path.write_text(json.dumps([entry | {"img_name": name}]))
    return path


def get_renderer_line(capsys):
    assert main(["doctor"]) == 0
    return next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Renderer"))


@pytest.mark.parametrize("name", JOB_SPECS)
def test_each_job_has_its_own_handler(name):
    assert load_job_handler(name).__module__ == f"splatward.jobs.{name}"


def test_info_prints_json(scene, capsys):
    assert run_main("info", scene, "--json") == 0
    info = json.loads(capsys.readouterr().out)
    assert (info["count"], info["sh_degree"], info["protection"]) == (300, 1, "unprotected")


def test_info_escapes_control_characters_in_a_comment(tmp_path, capsys):
    assert run_main("info", write_ply(tmp_path / "a.ply", comments=["\x1b[2Jhello"])) == 0
    assert "\\x1b[2Jhello" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected_start"),
    [(["protect", "--help"], "usage: splatward protect"), (["info", "ball.ply"], "300 Gaussians")],
    ids=["help", "info"],
)
def test_command_succeeds_without_importing_torch(arguments, expected_start, scene):
    command = [sys.executable, "-c", NO_TORCH_SCRIPT, *arguments]
    assert subprocess.check_output(command, cwd=scene.parent, text=True).startswith(expected_start)


def test_convert_turns_an_ascii_ply_into_the_binary_one(scene, tmp_path):
    assert run_main("convert", write_ply(tmp_path / "text.ply", form="ascii"), tmp_path / "new/b.ply") == 0
    assert (tmp_path / "new/b.ply").read_bytes() == scene.read_bytes()


@pytest.mark.parametrize(
    ("flags", "expected_size", "expected_background"),
    [
        ([], (64, 48), (0, 0, 0)),
        (["--resolution", "32", "--background", "1,0.2,0"], (32, 24), (255, 51, 0)),
        (["--background", "255,51,0"], (64, 48), (255, 51, 0)),
    ],
)
def test_render_applies_resolution_and_background(flags, expected_size, expected_background, scene, tmp_path):
    assert run_main("render", scene, "-o", tmp_path / "out", "--cameras", write_camera(tmp_path, 0), *flags) == 0
    (path,) = (tmp_path / "out").glob("*.png")
    image = Image.open(path)
    assert image.size == expected_size
    assert image.getpixel((0, 0)) == expected_background


def test_render_removes_path_separators_from_a_camera_name(scene, tmp_path):
    cameras_path = write_camera(tmp_path, 0, "../../up.jpg")
    assert run_main("render", scene, "-o", tmp_path / "out", "--cameras", cameras_path) == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"0000_up.png", "views.cameras.json"}


def test_render_backs_up_an_image_that_was_painted_on(scene, tmp_path, capsys):
    image_path = tmp_path / "out/0005_view_05.png"
    assert run_main("render", scene, "-o", tmp_path / "out", "--resolution", 16) == 0
    Image.new("RGB", (16, 16), "red").save(image_path)
    assert run_main("render", scene, "-o", tmp_path / "out", "--resolution", 24) == 0
    (backup_path,) = (tmp_path / "out/kept").iterdir()
    assert Image.open(backup_path).getpixel((0, 0)) == (255, 0, 0)
    assert backup_path.name in capsys.readouterr().out
    assert Image.open(image_path).size == (24, 24)


def test_server_job_reports_the_reader_notices_of_an_unbundled_sog(isolated_home, tmp_path):
    chunk_directory = write_streamed_sog(tmp_path / "scan") / "0_0"
    expected = splatward.render(chunk_directory, tmp_path / "expected", resolution=8).notices
    statuses = []
    with run_server():
        result = splatward.render(
            chunk_directory, tmp_path / "actual", resolution=8, server="local", progress=statuses.append
        )
    assert "one chunk of a streamed SOG" in expected[0]
    assert result.notices == expected
    assert statuses[-1].notices == expected


def test_job_logs_its_settings_and_devices_but_not_its_seed(scene, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("splatward.jobs.load_job_handler", lambda kind: lambda settings, context: {})
    monkeypatch.setattr(logging.getLogger("splatward"), "handlers", [caplog.handler])
    with caplog.at_level(logging.DEBUG, "splatward"):
        splatward.candidates(scene, tmp_path / "out", prompt="make it gold", seed=314159265)
    for expected in ("Starting job candidates", "make it gold", "device=", "dtype=", "renderer="):
        assert expected in caplog.text
    assert "314159265" not in caplog.text


def test_out_of_memory_error_is_one_line(scene, run_failing_command, tmp_path, monkeypatch):
    monkeypatch.setattr("splatward.rendering.render", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "ran out of memory" in run_failing_command("render", scene, "-o", tmp_path / "out")


@pytest.mark.network
def test_protect_prints_its_report_and_writes_the_comparison(scene, tmp_path, capsys):
    assert run_main("protect", scene, "-o", tmp_path / "b.ply", "--picture", tmp_path / "b.png", *FAST_FLAGS) == 0
    stdout, stderr = capsys.readouterr()
    assert "Visibility:" in stdout
    assert "Strength at 32 px:" in stdout
    assert not stderr
    assert Image.open(tmp_path / "b.png").size == (1536, 512)


@pytest.mark.network
def test_long_job_can_be_interrupted_at_its_time_estimate(scene, tmp_path, monkeypatch):
    printed_lines = []

    def interrupt_at_estimate(*lines):
        printed_lines.extend(lines)
        if "will take about" in printed_lines[-1]:
            raise KeyboardInterrupt

    monkeypatch.setattr("splatward.cli.console.print_lines", interrupt_at_estimate)
    assert run_main("protect", scene, "-o", tmp_path / "b.ply", "--resolution", 32, "--steps", 900_000) == 130
    assert "--draft" in printed_lines[-1]
    assert list(tmp_path.iterdir()) == [scene]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_doctor_names_the_cpu_renderer_without_cuda(capsys):
    assert get_renderer_line(capsys).startswith("Renderer: the built-in CPU rasteriser, because ")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_doctor_names_a_gpu_renderer_with_cuda(capsys):
    assert get_renderer_line(capsys).startswith(("Renderer: gsplat on CUDA", "Renderer: the built-in GPU rasteriser"))


@pytest.fixture
def stub_protection(monkeypatch):
    """Replace the demo's protection, which takes a minute, with a job that writes nothing."""
    monkeypatch.setattr(demo, "protect", lambda *arguments, **options: splatward.Result([], {}, []))


def test_demo_can_run_twice_in_one_directory(stub_protection, tmp_path):
    assert run_main("demo", "-o", tmp_path) == 0
    assert run_main("demo", "-o", tmp_path) == 0
    assert splatward.info(tmp_path / "vase.ply")["count"] == 40_000


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        ("vase.ply", write_ply),
        ("vase.ply", lambda path: splatward.write_splats(demo.create_vase(seed=1), path)),
        ("vase.ply", lambda path: path.write_text("not a scan")),
        ("comparison.png", lambda path: Image.new("RGB", (8, 8)).save(path)),
    ],
    ids=["scan", "modified vase", "other file", "image"],
)
def test_demo_does_not_replace_a_users_file(name, write_file, stub_protection, run_failing_command, tmp_path):
    write_file(tmp_path / name)
    assert f"{name} is not the demo's own file" in run_failing_command("demo", "-o", tmp_path)


@pytest.mark.parametrize("fault", ["empty", "truncated", "plain cloud"])
@pytest.mark.parametrize("command", [["info"], ["protect", "-o", "old.ply"], ["render", "-o", "out"]])
def test_invalid_scene_is_refused_with_its_cause(fault, command, run_failing_command, tmp_path, monkeypatch):
    contents, expected_cause = BAD_FILES[fault]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scan.ply").write_bytes(contents)
    (tmp_path / "old.ply").write_bytes(b"an earlier result")
    assert expected_cause in run_failing_command(*command, "scan.ply")
    assert "does not exist" in run_failing_command(*command, "missing.ply")


@pytest.mark.parametrize("command", ["protect", "render"])
def test_cameras_that_see_nothing_are_refused(command, scene, run_failing_command, tmp_path):
    stderr = run_failing_command(command, scene, "-o", tmp_path / "b.ply", "--cameras", write_camera(tmp_path, -9))
    assert "None of the cameras sees" in stderr


@pytest.mark.network
def test_transparent_asset_is_refused(run_failing_command, tmp_path):
    scene = write_ply(tmp_path / "a.ply", create_ball_columns() | {"opacity": np.full(300, -np.inf, "f4")})
    assert "transparent" in run_failing_command("protect", scene, "-o", tmp_path / "b.ply", *FAST_FLAGS)


@pytest.mark.parametrize(
    "command",
    ["protect ball.ply -o link.ply", "protect ball.ply -o b.ply --picture ball.ply", "convert ball.ply ball.ply"],
)
def test_output_that_is_the_input_is_refused(command, scene, run_failing_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.ply").symlink_to(scene)
    assert "also the input" in run_failing_command(*command.split())


@pytest.mark.parametrize(
    ("flags", "expected_cause"),
    [
        (["--steps", "0"], "steps must be a whole number from 1"),
        (["--budget", "nan"], "budget must be a number"),
        (["--strength", "huge"], "one of subtle, balanced, strong"),
        (["--steps", "many"], "--steps"),
        (["-o", "b.ksplat"], "does not write"),
    ],
)
def test_invalid_setting_is_named(flags, expected_cause, scene, run_failing_command, tmp_path):
    assert expected_cause in run_failing_command("protect", scene, "-o", tmp_path / "b.ply", *flags)


def test_encoder_directory_without_a_vae_is_refused(scene, run_failing_command, tmp_path):
    stderr = run_failing_command("protect", scene, "-o", tmp_path / "b.ply", "--encoder", tmp_path)
    assert "does not hold a VAE" in stderr


def test_failed_download_is_one_line(scene, tmp_path):
    with socket.socket() as closed_socket:  # It is bound but does not listen, so connections are refused.
        closed_socket.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_socket.getsockname()[1]}",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-m", "splatward", "protect", scene, "-o", tmp_path / "b.ply"]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr.count("\n") == 1
    assert "sd-vae-ft-mse, a VAE, could not be fetched" in process.stderr
    assert not (tmp_path / "b.ply").exists()
