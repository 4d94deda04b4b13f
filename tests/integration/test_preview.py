"""The preview of the strengths."""

import numpy as np
import pytest
import torch
from PIL import Image

import splatward
from helpers.scenes import create_ball_columns, write_ply
from helpers.tiny_models import create_vae
from splatward_core import SplatwardError

pytestmark = pytest.mark.network

WINDOW_SIZE = 64  # pixels
LABEL_HEIGHT = 12  # pixels of a window


@pytest.fixture(scope="module")
def preview_windows(tmp_path_factory):
    """Return the original's window [H, W, 3] and each strength's, without their labels."""
    directory = tmp_path_factory.mktemp("preview")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        create_vae(3).save_pretrained(directory / "vae")
    scene = write_ply(directory / "ball.ply", create_ball_columns(2000, 0))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("splatward.jobs.preview.WINDOW_SIZE", WINDOW_SIZE)
        splatward.preview(scene, directory / "preview.png", encoder=[str(directory / "vae")], steps=4)
    row = torch.from_numpy(np.array(Image.open(directory / "preview.png")))[::2, ::2] / 255
    return [window[LABEL_HEIGHT:] for window in row.chunk(4, dim=1)]


def test_each_strength_is_more_visible_than_the_one_before(preview_windows):
    original, *windows = preview_windows
    subtle, balanced, strong = (float((window - original).square().mean()) for window in windows)
    assert 0 < subtle < balanced < strong


def test_preview_of_another_file_type_is_refused(scene, tmp_path):
    with pytest.raises(SplatwardError, match=r"use a \.png name"):
        splatward.preview(scene, tmp_path / "preview.ply")
