"""Converts video frames to RGB arrays in reused buffers, because the page faults of a new one cost about as much."""

import math
import weakref
from io import BufferedReader

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from gazeserve.media.frame_transport import PLANAR_FORMAT, RGB_FORMAT, FrameLayout

ROW_ALIGNMENT_PX = 16  # which `reformat_to` requires


class BufferPool:
    """Reuses the buffers of arrays of the most recent size. One thread allocates; any may hold the arrays."""

    def __init__(self) -> None:
        self._size_bytes = 0
        self._free_buffers: list[bytearray] = []

    def allocate_array(self, *shape: int) -> np.ndarray:
        """Return an uninitialized uint8 array, whose buffer is reused once it has no view left."""
        if (size_bytes := math.prod(shape)) != self._size_bytes:
            self._size_bytes = size_bytes
            self._free_buffers = []
        buffer = self._free_buffers.pop() if self._free_buffers else bytearray(size_bytes)
        array = np.frombuffer(buffer, np.uint8)  # the `base` of every view
        weakref.finalize(array, self._free_buffers.append, buffer)
        return array.reshape(shape)


class RgbConverter:
    """Converts the frames of one video."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._pool = BufferPool()

    def convert_frame(self, frame: av.VideoFrame, width_px: int, height_px: int) -> np.ndarray:
        """Return `frame` as uint8 RGB, scaled to (height_px, width_px, 3)."""
        if width_px % ROW_ALIGNMENT_PX:
            return self._reformatter.reformat(frame, width_px, height_px, RGB_FORMAT, threads=1).to_ndarray()
        pixels = self._pool.allocate_array(height_px, width_px, 3)
        self._reformatter.reformat_to(frame, av.VideoFrame.from_numpy_buffer(pixels, RGB_FORMAT), threads=1)
        return pixels


class FrameUnpacker:
    """Reads what `FramePacker` wrote to `pipe`."""

    def __init__(self, pipe: BufferedReader) -> None:
        self._pipe = pipe
        self._pool = BufferPool()
        self._converter = RgbConverter()

    def read_pixels(self, layout: FrameLayout) -> np.ndarray:
        """Return the next frame as (height, width, 3) uint8 RGB. Raises `ValueError` if the pipe ends before it."""
        pixel_format, width_px, height_px, row_bytes, colorspace, color_range = layout
        if pixel_format == RGB_FORMAT:
            return self._read_rows(height_px, row_bytes)[:, : 3 * width_px].reshape(height_px, width_px, 3)
        frame = av.VideoFrame.from_numpy_buffer(self._read_rows(height_px * 3 // 2, row_bytes), PLANAR_FORMAT, width_px)
        frame.colorspace = colorspace
        frame.color_range = color_range
        return self._converter.convert_frame(frame, width_px, height_px)

    def _read_rows(self, row_count: int, row_bytes: int) -> np.ndarray:
        rows = self._pool.allocate_array(row_count, row_bytes)
        if (size_bytes := self._pipe.readinto(rows.data)) < rows.nbytes:
            raise ValueError(f"expected a frame of {rows.nbytes} bytes, got {size_bytes}")
        return rows
