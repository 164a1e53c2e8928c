"""Camera capture. It runs in a child process, since only SIGKILL interrupts a read that hangs in a driver."""

import math
import os
import threading
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from gazeserve.limits import MAX_ANALYZED_VIDEO_PIXELS
from gazeserve.processes import isolate_child, watch_parent

MAX_PACKET_BACKLOG = 8  # beyond this, a key frame discards the packets before it
MAX_BUFFERED_PACKETS = 1000
MAX_SEND_INTERVAL_S = 0.2  # while the decoder works off a backlog
MIN_PIXEL_ASPECT_RATIO = 0.25
MAX_PIXEL_ASPECT_RATIO = 4


class FfmpegInput(NamedTuple):
    """The arguments with which FFmpeg opens a camera."""

    url: str
    format: str
    option_sets: list[dict[str, str]]
    """Tried in order, until one opens the camera."""


class CapturedFrame(NamedTuple):
    """A frame and its capture time. The stream encodes only the part that it sends."""

    pixels: np.ndarray
    """RGB, uint8 of shape (height, width, 3)."""
    capture_ms: float


def run_capture_process(camera_input: FfmpegInput, pipe: Connection) -> None:
    """Send each `CapturedFrame` through `pipe`, and finally a string with the reason why capture stopped.

    The reason never contains the camera's URL, which may hold a password.
    """
    isolate_child()
    watch_parent(lambda: os._exit(1))
    with suppress(BrokenPipeError):  # the parent has exited
        stop_reason = _capture_frames(camera_input, pipe)
        pipe.send(stop_reason)


def open_camera(camera_input: FfmpegInput) -> av.container.InputContainer:
    """Open the camera with the first option set that it accepts, or raise FFmpeg's error for the last one."""
    *preferred_option_sets, last_options = camera_input.option_sets
    for options in preferred_option_sets:
        with suppress(av.FFmpegError):
            return av.open(camera_input.url, format=camera_input.format, options=options)
    return av.open(camera_input.url, format=camera_input.format, options=last_options)


def _capture_frames(camera_input: FfmpegInput, pipe: Connection) -> str:
    try:
        container = open_camera(camera_input)
        if not container.streams.video or container.streams.video[0].cctx is None:
            return "the source has no decodable video stream"
        _decode_frames(PacketBuffer(container), container.streams.video[0], pipe)
    except av.FFmpegError as error:
        return str(error.strerror)
    return "the video stream ended"


class PacketBuffer:
    """Demuxes packets on a thread as they arrive. A decoder that falls behind skips to the newest key frame."""

    def __init__(self, container: av.container.InputContainer) -> None:
        self.packets: deque[av.Packet] = deque(maxlen=MAX_BUFFERED_PACKETS)
        self._condition = threading.Condition()
        self._has_ended = False
        self._demux_error: av.FFmpegError | None = None
        threading.Thread(target=self._demux_packets, args=(container,), daemon=True).start()

    def pop_packet(self) -> av.Packet | None:
        """Wait for the next packet and return it. At the end of the input, return None or raise FFmpeg's error."""
        with self._condition:
            self._condition.wait_for(lambda: self.packets or self._has_ended)
            if self.packets:
                return self.packets.popleft()
        if self._demux_error:
            raise self._demux_error
        return None

    def _demux_packets(self, container: av.container.InputContainer) -> None:
        try:
            for packet in container.demux(video=0):
                with self._condition:
                    if packet.is_keyframe and len(self.packets) > MAX_PACKET_BACKLOG:
                        self.packets.clear()
                    self.packets.append(packet)
                    self._condition.notify()
        except av.FFmpegError as error:
            self._demux_error = error
        finally:
            with self._condition:
                self._has_ended = True
                self._condition.notify()


def _decode_frames(buffer: PacketBuffer, video_stream: av.VideoStream, pipe: Connection) -> None:
    reformatter = VideoReformatter()
    clock_offset_ms = None
    last_sent_s = time.monotonic()
    while (packet := buffer.pop_packet()) is not None:
        try:
            frames = video_stream.decode(packet)
        except av.FFmpegError:  # a packet was lost or corrupt; decoding recovers at the next key frame
            continue
        if not frames or (buffer.packets and time.monotonic() - last_sent_s < MAX_SEND_INTERVAL_S):
            continue
        frame = frames[-1]
        capture_ms = 1000 * time.time()
        if frame.time is not None:  # the camera's timestamps have less jitter than arrival times
            if clock_offset_ms is None:
                clock_offset_ms = capture_ms - 1000 * frame.time
            capture_ms = clock_offset_ms + 1000 * frame.time
        width_px, height_px = _compute_output_size(frame, video_stream)
        rgb_frame = reformatter.reformat(frame, width_px, height_px, "rgb24", threads=1)
        pipe.send(CapturedFrame(rgb_frame.to_ndarray(), round(capture_ms, 3)))
        last_sent_s = time.monotonic()


def _compute_output_size(frame: av.VideoFrame, video_stream: av.VideoStream) -> tuple[int, int]:
    """Return the width and height with square pixels, scaled down to at most `MAX_ANALYZED_VIDEO_PIXELS`."""
    pixel_aspect_ratio = float(video_stream.sample_aspect_ratio or 1)
    width_px = frame.width * min(max(pixel_aspect_ratio, MIN_PIXEL_ASPECT_RATIO), MAX_PIXEL_ASPECT_RATIO)
    scale = min(math.sqrt(MAX_ANALYZED_VIDEO_PIXELS / (width_px * frame.height)), 1)
    return int(width_px * scale), int(frame.height * scale)
