"""The cache of camera plans."""

import os

import numpy as np
import pytest

from splatward.planning import cache
from splatward_core import read_splats
from splatward_core.formats.cameras.cameras_json import serialize_camera


@pytest.fixture
def splats(scene):
    return read_splats(scene)


def serialize_plan(plan):
    cameras = [*plan.rig.training, *plan.rig.held_out, *plan.reference]
    return plan.rig.kind, plan.rig.coverage, [serialize_camera(camera) for camera in cameras]


def test_recolored_asset_reuses_the_stored_plan(splats, tmp_path, monkeypatch):
    plan = cache.load_plan(splats, tmp_path / "plans")
    monkeypatch.setattr(cache, "create_plan", lambda *_: pytest.fail("The asset was planned again."))
    recolored = splats.with_base_colors(np.zeros((len(splats), 3)))
    assert serialize_plan(cache.load_plan(recolored, tmp_path / "plans")) == serialize_plan(plan)


def test_changed_geometry_gets_a_new_plan_and_the_oldest_is_deleted(splats, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PLAN_COUNT", 1)
    cache.load_plan(splats, tmp_path / "plans")
    (old_path,) = (tmp_path / "plans").iterdir()
    os.utime(old_path, (0, 0))
    cache.load_plan(splats.with_columns(["opacity"], np.ones((len(splats), 1))), tmp_path / "plans")
    (new_path,) = (tmp_path / "plans").iterdir()
    assert new_path != old_path
    assert os.name == "nt" or not (new_path.stat().st_mode | new_path.parent.stat().st_mode) & 0o077


def test_damaged_plan_is_replaced(splats, tmp_path):
    plan = cache.load_plan(splats, tmp_path / "plans")
    (path,) = (tmp_path / "plans").iterdir()
    path.write_text('{"training": [{"width": 1}]}')
    assert serialize_plan(cache.load_plan(splats, tmp_path / "plans")) == serialize_plan(plan)


def test_planning_needs_no_writable_home(splats, scene, monkeypatch):
    monkeypatch.setenv("SPLATWARD_HOME", str(scene / "home"))  # below a regular file
    assert len(cache.load_plan(splats).rig.training) == 24
