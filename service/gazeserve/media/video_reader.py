"""Demuxes and decodes a video with FFmpeg, in the calling thread. `video` protects its callers from FFmpeg's faults."""

import math
import os
import struct
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Literal, NamedTuple, NoReturn

import av
from av.container import InputContainer
from av.stream import Disposition

from gazeserve.errors import InvalidInput, PayloadTooLarge
from gazeserve.limits import MAX_ANALYZED_VIDEO_PIXELS, MAX_SIDE_PX, VideoLimits
from gazeserve.media.containers import AUDIO_ONLY_MESSAGE
from gazeserve.media.tone_mapping import ToneMapper

READ_BYTES = 256 << 10
DEFAULT_FRAME_INTERVAL_MS = 1000 / 30
MAX_PIXEL_ASPECT_RATIO = 4
MAX_REORDERED_FRAMES = 17  # the decoded picture buffer of H.264 and HEVC, plus the current frame

DecodeErrorCode = Literal["truncated", "corrupt", "decoder_crashed", "decoder_hung"]
Orientation = tuple[bool, bool, bool]
"""`(transpose, flip_horizontal, flip_vertical)`, to apply in order. An angle cannot express mirroring."""


class DecodedFrame(NamedTuple):
    """A frame in FFmpeg's pixel format, and how to display it."""

    timestamp_ms: float
    frame: av.VideoFrame
    size_px: tuple[int, int]
    """The width and height with square pixels, downscaled to at most `MAX_ANALYZED_VIDEO_PIXELS`."""
    orientation: Orientation


class RangeFile:
    """A read-only, seekable file object whose bytes come from `read_range(offset, size)`."""

    def __init__(self, size_bytes: int, read_range: Callable[[int, int], bytes]) -> None:
        self._size_bytes = size_bytes
        self._read_range = read_range
        self._offset = 0

    def tell(self) -> int:
        """Return the current offset."""
        return self._offset

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Set and return the offset, which may be past the end."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._offset, os.SEEK_END: self._size_bytes}
        self._offset = max(origins[whence] + offset, 0)
        return self._offset

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes."""
        size = min(size, self._size_bytes - self._offset)
        if size <= 0:
            return b""
        self._offset += size
        return self._read_range(self._offset - size, size)


class VideoReader:
    """Reads `source` with the demuxer `container`. `errors` collects the codes of recoverable errors."""

    def __init__(self, container: str, source: RangeFile, limits: VideoLimits) -> None:
        self.errors: set[DecodeErrorCode] = set()
        self._container = container
        self._source = source
        self._limits = limits

    def count_frames(self) -> int:
        """Demux the whole video, which checks it against the limits. Call it before `decode_frames`."""
        av.logging.set_level(av.logging.ERROR)
        av.logging.set_skip_repeated(False)
        try:
            with av.logging.Capture() as log_records:
                file, stream = _open_video(self._container, self._source, self._limits)
                with file:
                    frame_count = _count_frames(file, stream, self._limits, self.errors)
        finally:
            av.logging.set_level(None)
        for _, source, message in log_records:
            if source.startswith("matroska"):  # This demuxer skips unreadable data, and reports it only in the log.
                self.errors.add("truncated" if "ended prematurely" in message else "corrupt")
        return frame_count

    def decode_frames(self) -> Iterator[DecodedFrame]:
        """Yield the frames in presentation order, with HDR converted to SDR."""
        file, stream = _open_video(self._container, self._source, self._limits)
        pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        pixel_aspect_ratio = min(max(pixel_aspect_ratio, 1 / MAX_PIXEL_ASPECT_RATIO), MAX_PIXEL_ASPECT_RATIO)
        time_base = stream.time_base
        tone_mapper = ToneMapper()
        timestamp_ms = -DEFAULT_FRAME_INTERVAL_MS
        with file:
            for frame in _decode_frames(file, stream, self.errors):
                _validate_size(frame.width, frame.height, self._limits)
                if frame.is_corrupt:
                    self.errors.add("corrupt")
                if frame.pts is None:
                    timestamp_ms += DEFAULT_FRAME_INTERVAL_MS
                else:
                    timestamp_ms = float(1000 * frame.pts * time_base)
                size_px = _compute_analyzed_size_px(frame, pixel_aspect_ratio)
                yield DecodedFrame(timestamp_ms, tone_mapper.convert_frame(frame), size_px, _read_orientation(frame))


def _compute_analyzed_size_px(frame: av.VideoFrame, pixel_aspect_ratio: float) -> tuple[int, int]:
    display_width_px = frame.width * pixel_aspect_ratio
    scale = min(math.sqrt(MAX_ANALYZED_VIDEO_PIXELS / (display_width_px * frame.height)), 1)
    return max(int(display_width_px * scale), 1), max(int(frame.height * scale), 1)


def _reject_external_reference(*_: object) -> NoReturn:
    raise InvalidInput("The video references other files or URLs, which the service never opens.")


def _open_video(container: str, source: RangeFile, limits: VideoLimits) -> tuple[InputContainer, av.VideoStream]:
    # FFmpeg counts a frame's pixels after padding it. `_validate_size` checks the exact limit, with a clearer message.
    max_padded_pixels = str(2 * limits.max_pixels + 2**16)
    options = {"max_pixels": max_padded_pixels, "protocol_whitelist": "none"}
    source.seek(0)
    try:
        file = av.open(source, "r", container, options, buffer_size=READ_BYTES, io_open=_reject_external_reference)
    except (av.FFmpegError, UnicodeError):
        missing_part = "index (the moov box, which is often written last)" if container == "mov" else "header"
        raise InvalidInput(
            f"The video is truncated or corrupt, and cannot be decoded without its {missing_part}."
        ) from None
    stream = next((track for track in file.streams.video if not track.disposition & Disposition.attached_pic), None)
    if stream is None:
        raise InvalidInput(
            AUDIO_ONLY_MESSAGE if file.streams.audio else "The file has no video track. It may be truncated."
        )
    if stream.cctx is None:
        raise InvalidInput("The video's codec is not supported. Use H.264, HEVC, VP8, VP9, AV1 or MJPEG.")
    _validate_size(stream.cctx.width, stream.cctx.height, limits)
    stream.cctx.options = {"max_pixels": max_padded_pixels}
    stream.cctx.thread_count = 1
    return file, stream


def _validate_size(width_px: int, height_px: int, limits: VideoLimits) -> None:
    if width_px * height_px > limits.max_pixels or max(width_px, height_px) > MAX_SIDE_PX:
        raise PayloadTooLarge(
            f"The video is {width_px}x{height_px} pixels; "
            f"the limit is {limits.max_pixels:,} pixels per frame and {MAX_SIDE_PX:,} per side."
        )


def _demux_packets(file: InputContainer, stream: av.VideoStream, errors: set[DecodeErrorCode]) -> Iterator[av.Packet]:
    try:
        yield from (packet for packet in file.demux(stream) if packet.size)
    except av.FFmpegError:
        errors.add("truncated")


def _count_frames(
    file: InputContainer, stream: av.VideoStream, limits: VideoLimits, errors: set[DecodeErrorCode]
) -> int:
    """Count packets without decoding them, because a browser's recording has no duration in its header."""
    frame_count = 0
    start_s = math.inf
    end_s = -math.inf
    for packet in _demux_packets(file, stream, errors):
        frame_count += 1
        ticks = packet.dts if packet.pts is None else packet.pts
        if ticks is not None and not packet.is_discard:
            time_s = float(ticks * packet.time_base)
            start_s = min(start_s, time_s)
            end_s = max(end_s, time_s)
        if end_s - start_s > limits.max_duration_s or frame_count > limits.max_frames:
            raise PayloadTooLarge(
                f"The video is too long; the limit is {limits.max_duration_s:g} s and {limits.max_frames:,} frames."
            )
    return frame_count


def _decode_frames(
    file: InputContainer, stream: av.VideoStream, errors: set[DecodeErrorCode]
) -> Iterator[av.VideoFrame]:
    """Yield the frames in presentation order.

    AVI stores no presentation timestamps, and those that FFmpeg infers are out of order with B-frames. So the Nth frame
    of an AVI gets the decoding timestamp of the Nth packet.
    """
    is_avi = file.format.name == "avi"
    pending_ticks: deque[int | None] = deque(maxlen=MAX_REORDERED_FRAMES)
    for packet in chain(_demux_packets(file, stream, errors), [None]):  # None flushes the decoder.
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            errors.add("corrupt")
            continue
        if packet is not None:
            pending_ticks.append(packet.dts)
        for frame in frames:
            if is_avi:
                frame.pts = pending_ticks.popleft() if pending_ticks else None
            yield frame


def _read_orientation(frame: av.VideoFrame) -> Orientation:
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    if display_matrix is None:
        return False, False, False
    m00, m01, _, m10, m11 = struct.unpack_from("5i", bytes(display_matrix))
    if abs(m01) > abs(m00):
        return True, m10 < 0, m01 < 0
    return False, m00 < 0, m11 < 0
