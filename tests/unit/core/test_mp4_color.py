"""FFmpeg reads the color tags that are added to an MP4 file."""

import av
import numpy as np
import pytest

from splatward_core.formats.mp4_color import tag_as_bt601


@pytest.mark.parametrize(("options", "expected_tags"), [({}, (1, 13, 6)), ({"movflags": "+faststart"}, (2, 2, 2))])
def test_tags_are_added_once_and_the_frames_still_decode(options, expected_tags, tmp_path):
    path = tmp_path / "untagged.mp4"
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", 24)
        for level in (50, 200):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 16, 3), level, np.uint8))))
        container.mux(stream.encode(None))
    tag_as_bt601(path)
    tag_as_bt601(path)
    assert path.read_bytes().count(b"colr") <= 1
    with av.open(path) as container:
        context = container.streams.video[0].codec_context
        assert (context.color_primaries, context.color_trc, context.colorspace) == expected_tags
        levels = [frame.to_ndarray(format="rgb24").mean() for frame in container.decode()]
    assert levels == pytest.approx([50, 200], abs=3)
