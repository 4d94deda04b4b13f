"""The camera in a PNG's text chunk. Pillow is the independent reader and writer."""

import io
import json

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from splatward_core import Camera, FileFormatError, embed_camera, read_embedded_camera, serialize_camera

KEY = "splatward-camera"
CAMERA = Camera.from_look_at(np.array([4e6 + 0.001, 2, 3]), np.array([4e6, 0, 0]), np.array([0, 0, 1]))


def encode_image(image_format="PNG", **options):
    stream = io.BytesIO()
    Image.new("RGB", (4, 3), "red").save(stream, image_format, **options)
    return stream.getvalue()


def encode_with_text(text, method="add_text", **options):
    info = PngImagePlugin.PngInfo()
    getattr(info, method)(KEY, text, **options)
    return encode_image(pnginfo=info)


def test_chunk_is_valid_and_has_no_camera_name():
    png = embed_camera(encode_image(), CAMERA)
    Image.open(io.BytesIO(png)).verify()
    record = json.loads(Image.open(io.BytesIO(png)).text[KEY])
    assert record["camera"]["position"] == [4e6 + 0.001, 2, 3]
    assert "img_name" not in record["camera"]


def test_second_camera_replaces_the_first():
    png = embed_camera(embed_camera(encode_image(), CAMERA), CAMERA.with_zoom(2))
    assert png.count(KEY.encode()) == 1
    assert read_embedded_camera(png).fx == 2 * CAMERA.fx


@pytest.mark.parametrize("method", ["add_text", "add_itxt"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_camera_is_read_from_every_kind_of_text_chunk(method, is_compressed):
    text = json.dumps({"version": 1, "camera": serialize_camera(CAMERA)})
    actual = read_embedded_camera(encode_with_text(text, method, zip=is_compressed))
    assert np.array_equal(actual.world_to_camera, CAMERA.world_to_camera)


@pytest.mark.parametrize("content", [encode_image(), encode_image("JPEG"), encode_image()[:20], b""])
def test_image_without_a_camera_gives_none(content):
    assert read_embedded_camera(content) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "damaged"), ("[]", "damaged"), ('{"version": 1, "camera": {}}', "damaged"), ('{"version": 2}', "newer")],
)
def test_invalid_camera_is_refused(text, message):
    with pytest.raises(FileFormatError, match=f"a.png has .*{message}"):
        read_embedded_camera(encode_with_text(text), "a.png")
