"""The pixel format in which the decoder subprocess pipes a frame to its parent.

An 8-bit 4:2:0 frame is sent as it was decoded, at half the size of RGB, and the parent converts it.
Any other frame is converted and scaled by the subprocess. The parent's side is in `frame_buffers`, so that the
subprocess does not import NumPy.
"""

from typing import NamedTuple

import av
from av.video.reformatter import VideoReformatter

PLANAR_FORMAT = "yuv420p"
RGB_FORMAT = "rgb24"


class FrameLayout(NamedTuple):
    """Describes the bytes of one frame. A chroma row has half of `row_bytes`."""

    pixel_format: str
    width_px: int
    height_px: int
    row_bytes: int
    colorspace: int
    color_range: int


class FramePacker:
    """Prepares decoded frames for the pipe."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()

    def pack_frame(self, frame: av.VideoFrame, width_px: int, height_px: int) -> tuple[FrameLayout, list[memoryview]]:
        """Return the layout and the planes of `frame`, scaled to `width_px` by `height_px`."""
        if (frame.width, frame.height) != (width_px, height_px) or not _has_planar_layout(frame):
            frame = self._reformatter.reformat(frame, width_px, height_px, RGB_FORMAT, threads=1)
        planes = frame.planes
        row_bytes = planes[0].line_size
        layout = FrameLayout(frame.format.name, width_px, height_px, row_bytes, frame.colorspace, frame.color_range)
        return layout, [memoryview(plane)[: plane.line_size * plane.height] for plane in planes]


def _has_planar_layout(frame: av.VideoFrame) -> bool:
    if frame.format.name != PLANAR_FORMAT or frame.width % 2 or frame.height % 2:
        return False
    luma, *chroma_planes = frame.planes
    return all(2 * plane.line_size == luma.line_size for plane in chroma_planes)
