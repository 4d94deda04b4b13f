"""Strict loading of checkpoints, and the progress that a resumed job reports."""

import hashlib
import json

import pytest
import torch

import splatward
from splatward.engine import loop
from splatward_core import NoticeCode, get_home_directory, get_notice_code, hash_path

STEP_COUNT = 4
KILLED_STEP = 3  # The checkpoint then holds the two steps before it.


class SimulatedKill(BaseException):
    """Ends a job without its cleanup, so that its checkpoint stays."""


def kill_during_training(status):
    if (status.stage, status.done) == ("Protecting", KILLED_STEP):
        raise SimulatedKill


@pytest.fixture(scope="module")
def settings(tiny_encoder_directory):
    return {"resolution": 32, "steps": STEP_COUNT, "seed": 5, "encoder": tiny_encoder_directory}


@pytest.fixture
def checkpoint_path(settings, scene, isolated_home, tmp_path, monkeypatch):
    """The checkpoint of a killed protection whose output is `resumed.ply`."""
    monkeypatch.setattr(loop, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(loop, "MAX_SAVE_TIME_FRACTION", float("inf"))
    with pytest.raises(SimulatedKill):
        splatward.protect(scene, tmp_path / "resumed.ply", progress=kill_during_training, **settings)
    (path,) = get_home_directory().glob("checkpoints/*")
    return path


def test_duration_is_announced_before_the_first_step_and_the_probe_keeps_the_result(
    settings, scene, tmp_path, monkeypatch
):
    settings = settings | {"steps": loop.MIN_PROBED_ITERATION_COUNT}
    monkeypatch.setattr("splatward.engine.progress._MIN_ANNOUNCED_SECONDS", 0)
    statuses = []
    actual = splatward.protect(scene, tmp_path / "probed.ply", progress=statuses.append, **settings)
    status = next(status for status in statuses if NoticeCode.TIME_ESTIMATE in map(get_notice_code, status.notices))
    assert (status.stage, status.done) == ("Protecting", 0)
    assert next(status.stage for status in statuses if status.seconds_left) == "Protecting"
    monkeypatch.setattr(loop.TrainingLoop, "estimate_seconds", lambda *_: None)
    expected = splatward.protect(scene, tmp_path / "unprobed.ply", **settings)
    assert actual.files[0].read_bytes() == expected.files[0].read_bytes()


def test_resumed_job_reports_progress_from_the_saved_step(checkpoint_path, settings, scene, tmp_path):
    statuses = []
    splatward.protect(scene, tmp_path / "resumed.ply", progress=statuses.append, **settings)
    assert {status.done for status in statuses if status.stage == "Protecting"} == {0, 2, 3, 4}


MODIFICATIONS = {
    "missing key": lambda contents: contents["kept"].pop("offsets"),
    "unexpected key": lambda contents: contents["kept"].update(momentum=torch.zeros(3)),
    "missing nested key": lambda contents: contents["kept"]["random"].pop("state"),
    "broadcastable shape": lambda contents: contents["kept"].update(offsets=torch.zeros(1, 3)),
    "other phase": lambda contents: contents.update(loop="lifting"),
    "later phase": lambda contents: contents.update(ended=[contents["loop"]], loop="lifting"),
    "step out of range": lambda contents: contents.update(done=STEP_COUNT + 1),
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_mismatched_checkpoint_restarts_the_job(modification, checkpoint_path, settings, scene, tmp_path):
    contents = torch.load(checkpoint_path)
    MODIFICATIONS[modification](contents)
    torch.save(contents, checkpoint_path)
    actual = splatward.protect(scene, tmp_path / "resumed.ply", **settings)
    expected = splatward.protect(scene, tmp_path / "uninterrupted.ply", **settings)
    assert actual.files[0].read_bytes() == expected.files[0].read_bytes()
    assert "the job restarts" in " ".join(actual.notices)
    assert "from its checkpoint" not in " ".join(actual.notices)


def test_checkpoint_has_the_name_that_release_0_1_0_gave_it(checkpoint_path, settings, scene, tmp_path):
    released_settings = {
        "rig": "auto",
        "strength": "balanced",
        "draft": False,
        "method": "baked",
        "objective": "untargeted",
        "budget": None,
        "resolution": 32,
        "steps": STEP_COUNT,
        "seed": 5,
        "encoder": [str(settings["encoder"])],
        "sam": "facebook/sam-vit-base",
        "again": False,
    }
    files = [("scene", hash_path(scene), scene.stat().st_size, scene.stat().st_mtime_ns)]
    results_directory = tmp_path / f".splatward-{hash_path(tmp_path / 'resumed.ply')[:16]}" / "results"
    request = json.dumps(["protect", released_settings, files, hash_path(results_directory)])
    assert checkpoint_path.name == hashlib.sha256(request.encode()).hexdigest()
