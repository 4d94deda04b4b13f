"""The render job's turntables, transparent images and videos."""

import cv2
import numpy as np
import pytest
from av import open as open_container
from PIL import Image

import splatward
from splatward.cli import main
from splatward_core import SplatwardError, read_cameras

BACKGROUND = (0.9, 0.2, 0.1)  # saturated, so that a wrong color matrix changes it


def read_images(paths):
    return np.array([np.asarray(Image.open(path)) for path in paths]) / 255


def test_transparent_image_over_a_color_equals_the_render_on_it(scene, tmp_path):
    options = {"turntable": 2, "resolution": 48}
    rgba = read_images(splatward.render(scene, tmp_path / "clear", transparent=True, **options).files)
    expected = read_images(splatward.render(scene, tmp_path / "opaque", background=BACKGROUND, **options).files)
    alpha = rgba[..., 3:]
    assert alpha.min() == 0
    assert ((alpha > 0.2) & (alpha < 0.8)).mean() > 0.02
    assert np.abs(rgba[..., :3] * alpha + (1 - alpha) * BACKGROUND - expected).mean() < 0.002


def test_video_has_the_frames_and_the_tags_that_players_need(scene, tmp_path):
    path = tmp_path / "loop.MP4"
    main(["render", str(scene), "-o", str(path), "--turntable", "4", "--resolution", "95", "--background", ".9,.2,.1"])
    result = splatward.render(scene, tmp_path / "images", turntable=4, resolution=95, background=BACKGROUND)
    with open_container(path) as container:
        context = container.streams.video[0].codec_context
        assert (context.name, context.pix_fmt, context.width, context.height) == ("h264", "yuv420p", 96, 96)
        # ITU-T H.273: the BT.709 primaries and matrix, and the sRGB transfer function.
        assert (context.color_primaries, context.colorspace, context.color_trc) == (1, 1, 13)
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()]) / 255
    assert frames[0, 2, 2] == pytest.approx(BACKGROUND, abs=0.015)
    errors = np.abs(frames[:, None, :95, :95] - read_images(result.files)).mean(axis=(2, 3, 4))  # [frames, images]
    assert errors.argmin(axis=1).tolist() == [0, 1, 2, 3]
    content = path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    assert cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FPS) == 30


def test_turntable_starts_at_the_first_given_camera(scene, tmp_path):
    splatward.render(scene, tmp_path / "rig", rig="object", resolution=8)
    given_path = tmp_path / "rig/views.cameras.json"
    splatward.render(scene, tmp_path / "loop", cameras=given_path, turntable=3, resolution=8)
    cameras = read_cameras(tmp_path / "loop/views.cameras.json")
    assert len(cameras) == 3
    assert cameras[0].has_same_view(read_cameras(given_path)[0])


@pytest.mark.parametrize(
    ("name", "options", "message"), [("a.mp4", {"transparent": True}, "no alpha"), ("a.mov", {}, "extension .mp4")]
)
def test_impossible_video_is_refused(name, options, message, scene, tmp_path):
    with pytest.raises(SplatwardError, match=message):
        splatward.render(scene, tmp_path / name, **options)
    assert not (tmp_path / name).exists()
