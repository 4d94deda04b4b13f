"""Fixtures of the integration tests."""

from contextlib import nullcontext

import pytest
import torch

from helpers import tiny_models
from splatward.batching import executors
from splatward.planning import cache


@pytest.fixture(scope="session")
def _plans_by_digest():
    return {}


@pytest.fixture(autouse=True)
def _share_camera_plans(monkeypatch, _plans_by_digest):
    """Plan each geometry once in this process, although many tests have an empty home and so an empty plan cache."""
    create_plan = cache.create_plan

    def create_plan_once(splats, check_cancelled):
        digest = cache._compute_digest(splats)
        if digest not in _plans_by_digest:
            _plans_by_digest[digest] = create_plan(splats, check_cancelled)
        return _plans_by_digest[digest]

    monkeypatch.setattr(cache, "create_plan", create_plan_once)


@pytest.fixture(scope="session")
def tiny_encoder_directory(tmp_path_factory):
    """Return a directory with a small VAE of random weights, for tests that do not depend on what an encoder sees."""
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("vae")
    tiny_models.create_vae(3).save_pretrained(directory)
    return directory


@pytest.fixture
def in_process_worker(monkeypatch):
    """Run a batch's jobs in the test's process, which saves the seconds that a worker takes to start."""
    monkeypatch.setattr("splatward.batching.runner.open_local_workers", lambda: nullcontext([executors.protect_asset]))
