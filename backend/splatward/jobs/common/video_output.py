"""H.264 video in an MP4 file, with the pixel format and the color tags that browsers and QuickTime expect."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation

from splatward_core.files import create_write_error

_PIXEL_FORMAT = "yuv420p"
_CONSTANT_RATE_FACTOR = 16
_MAX_RATE_DENOMINATOR = 1001
_CONVERSION_FLAGS = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP


@contextmanager
def open_video(path: Path, width: int, height: int, frame_rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that encodes the next frame [height, width, 3], in uint8 sRGB. Both sides must be even."""
    try:
        # With faststart the index precedes the frames, so that playback starts during the download.
        with av.open(str(path.absolute()), "w", format="mp4", options={"movflags": "+faststart"}) as container:
            rate = Fraction(frame_rate).limit_denominator(_MAX_RATE_DENOMINATOR)
            stream = container.add_stream("libx264", rate, {"crf": str(_CONSTANT_RATE_FACTOR)})
            encoder = stream.codec_context
            encoder.width = width
            encoder.height = height
            encoder.pix_fmt = _PIXEL_FORMAT
            encoder.colorspace = Colorspace.ITU709
            encoder.color_range = ColorRange.MPEG
            encoder.color_primaries = ColorPrimaries.BT709
            encoder.color_trc = ColorTrc.IEC61966_2_1  # sRGB

            def write_frame(rgb: np.ndarray) -> None:
                frame = av.VideoFrame.from_ndarray(rgb, format="rgb24").reformat(
                    format=_PIXEL_FORMAT,
                    dst_colorspace=Colorspace.ITU709,
                    dst_color_range=ColorRange.MPEG,
                    interpolation=_CONVERSION_FLAGS,
                )
                container.mux(stream.encode(frame))

            yield write_frame
            container.mux(stream.encode(None))
    except OSError as error:
        raise create_write_error(path.name, error) from error
