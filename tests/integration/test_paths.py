"""File names at and over the file system's limit, and loops of symbolic links."""

import shutil
from pathlib import Path

import pytest

import splatward
from splatward.cli import main
from splatward_core import WRITABLE_FORMATS, SplatwardError, read_splats

BOX_FLAGS = "--box -2,-2,0,2,2,2 --gt-view 0"
# {} is the unusable path, without its suffix.
COMMANDS = [
    "info {}.ply",
    "convert {}.ply b.ply",
    "convert a.ply {}.ply",
    "render {}.ply -o views",
    "render a.ply -o {}.dir",
    "render a.ply -o views --cameras {}.txt",
    "protect {}.ply -o b.ply",
    "protect a.ply -o {}.ply",
    "protect a.ply -o b.ply --picture {}.png",
    "protect a.ply -o b.ply --objective targeted --target {}.png",
    "protect a.ply -o b.ply --encoder {}.dir",
    "deliver {}.ply -o b.ply",
    "deliver a.ply -o {}.ply --anyway",
    "deliver a.ply -o b.ply --anyway --original {}.ply",
    "evaluate a.ply {}.ply -o report",
    "evaluate a.ply a.ply -o {}.dir",
    "evaluate a.ply a.ply -o report --prompts {}.txt",
    "candidates a.ply -o {}.dir --prompt gold",
    "edit a.ply -o b.ply --gt-image {}.png",
    f"select a.ply -o {{}}.npy {BOX_FLAGS}",
    f"recolour a.ply -o {{}}.ply --colour 1,0,0 {BOX_FLAGS}",
    "delete a.ply -o b.ply --mask {}.npy",
    "batch {}.dir -o sold",
    "batch . -o {}.dir",
    "collect 0 -o {}.ply",
    "demo -o {}.dir",
]
# The stem of each kind of unusable path, and the cause that its error gives.
UNUSABLE_STEMS = {
    "long": ("n" * 253, "too long"),
    "long in a new directory": ("new/" + "n" * 253, "too long"),
    "loop": ("loop", "loop of symbolic links"),
    "through a loop": ("loop.dir/a", "loop of symbolic links"),
}


@pytest.fixture(autouse=True)
def _enter_working_directory(scene, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    shutil.copy(scene, "a.ply")
    for suffix in ("ply", "png", "npy", "txt", "dir"):
        Path(f"loop.{suffix}").symlink_to(f"loop.{suffix}")


@pytest.mark.parametrize("fault", UNUSABLE_STEMS)
@pytest.mark.parametrize("command", COMMANDS)
def test_unusable_path_is_refused_with_its_cause(command, fault, capsys):
    stem, expected_cause = UNUSABLE_STEMS[fault]
    assert main([argument.format(stem) for argument in command.split()]) == 2
    assert expected_cause in capsys.readouterr().err


@pytest.mark.parametrize("fault", UNUSABLE_STEMS)
@pytest.mark.parametrize(
    "call",
    [
        splatward.info,
        lambda path: splatward.convert("a.ply", path),
        lambda path: splatward.render("a.ply", path),
        lambda path: splatward.protect(path, "b.ply"),
        lambda path: splatward.batch(path, "sold"),
        lambda path: splatward.batch(".", path),
        lambda path: splatward.collect("0", path),
    ],
)
def test_python_callers_get_a_splatward_error(call, fault):
    stem, expected_cause = UNUSABLE_STEMS[fault]
    with pytest.raises(SplatwardError, match=expected_cause):
        call(f"{stem}.ply")


@pytest.mark.parametrize("extension", WRITABLE_FORMATS)
def test_job_reads_and_writes_names_of_255_bytes(extension):
    source = Path("a.ply").rename("s" * 251 + ".ply")
    output = "o" * (254 - len(extension)) + f".{extension}"
    assert main(["delete", str(source), "-o", output, *BOX_FLAGS.split()]) == 0
    assert 0 < len(read_splats(output)) < 300


@pytest.mark.network
@pytest.mark.usefixtures("in_process_worker")
def test_batch_counts_a_loop_as_one_failure_and_writes_a_name_of_255_bytes():
    source = Path("a.ply").rename("s" * 251 + ".ply")
    result = splatward.batch(".", "../sold", resolution=32, steps=1, draft=True, anyway=True)
    assert (result.summary["protected"], result.summary["failed"]) == (1, 1)
    assert len(read_splats("../sold" / source)) == 300
