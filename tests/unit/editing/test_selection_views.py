"""The cache of a selection's views is bounded, and serves only the same owner and the same Gaussians."""

from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from splatward.editing.selection_views import SelectionViews, TensorCache
from splatward.rendering import Gaussians
from splatward_core import Camera, read_splats

CAMERA = Camera.from_look_at(np.array([0, 0, -4.0]), np.zeros(3), np.array([0, -1.0, 0]), size=16)


def test_cache_evicts_the_least_recently_used_value():
    cache = TensorCache(max_bytes=1000)
    for key in "ab":
        cache.store_value(key, (torch.zeros(50), [torch.zeros(50)]))
    cache.find_value("a")
    cache.store_value("c", torch.zeros(100))
    assert [cache.find_value(key) is not None for key in "abc"] == [True, False, True]


def test_value_above_the_limit_is_returned_and_not_stored():
    cache = TensorCache(max_bytes=10)
    assert len(cache.load_value("a", lambda: torch.zeros(100))) == 100
    assert cache.find_value("a") is None


@pytest.mark.parametrize(
    ("change", "expected_count"), [("nothing", 1), ("owner", 2), ("color", 2), ("camera", 2), ("model", 2)]
)
def test_embedding_is_reused_only_if_nothing_changed(change, expected_count, scene, tmp_path):
    model = MagicMock()
    gaussians = Gaussians.from_splats(read_splats(scene))
    SelectionViews(gaussians, tmp_path).load_embedding(model, "first", CAMERA)
    gaussians = gaussians.map(torch.clone)
    if change == "color":
        gaussians.base_colors[-1, 0] += 0.01
    views = SelectionViews(gaussians, tmp_path / "other" if change == "owner" else tmp_path)
    camera = CAMERA.with_zoom(1.01) if change == "camera" else replace(CAMERA)
    views.load_embedding(model, "second" if change == "model" else "first", camera)
    assert model.embed_image.call_count == expected_count
