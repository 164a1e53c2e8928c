"""Streams a video's frames from a decoder subprocess, `video_decoder`, or from a thread. Nothing is written to disk."""

import asyncio
import json
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from io import BufferedReader
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np

from gazeserve.errors import InvalidInput, PayloadTooLarge
from gazeserve.limits import VideoLimits
from gazeserve.media.containers import VideoBuffer, is_truncated, require_container
from gazeserve.media.frame_buffers import FrameUnpacker, RgbConverter
from gazeserve.media.frame_transport import FrameLayout
from gazeserve.media.video_reader import DecodeErrorCode, Orientation, RangeFile, VideoReader

PIPE_BYTES = 1 << 20  # Holds two 640x480 frames, so that decoding overlaps with analysis.
MAX_LINE_BYTES = 4096

DECODE_ERROR_MESSAGES: dict[DecodeErrorCode, str] = {
    "truncated": "The video is cut short.",
    "corrupt": "The video is damaged: some frames are missing or corrupt.",
    "decoder_crashed": "The decoder crashed on this video.",
    "decoder_hung": "The decoder hung on this video, and was stopped.",
}


class VideoFrame(NamedTuple):
    """A decoded frame and its presentation timestamp."""

    timestamp_ms: float
    pixels: np.ndarray
    """(height, width, 3) uint8 RGB, with the container's display matrix applied."""


class VideoDecoder(ABC):
    """A single-use async iterable over the frames of a video.

    Iteration raises `InvalidInput` if no frame is decodable. After a partial decode, `errors` holds the causes.
    Frames become available `batch_size` at a time, and the timeout applies to each batch.
    """

    def __init__(self, video: VideoBuffer, limits: VideoLimits, batch_size: int = 1) -> None:
        self.expected_frame_count = 0
        self.errors: set[DecodeErrorCode] = set()
        self._video = video
        self._batch_size = batch_size
        self._decoded_frames: deque[VideoFrame] = deque()
        self._timeout_s = limits.timeout_s
        self._container = require_container(video)
        self._executor = ThreadPoolExecutor(1, "video")

    async def __aiter__(self) -> AsyncIterator[VideoFrame]:
        has_frames = False
        is_finished = False
        while not is_finished:
            is_finished = await self._read_batch_with_timeout()
            while self._decoded_frames:
                has_frames = True
                yield self._decoded_frames.popleft()
        if is_truncated(self._video):
            self.errors.add("truncated")
        if "truncated" in self.errors:
            self.errors.discard("corrupt")  # Truncation also corrupts the last frame.
        if not has_frames:
            causes = [DECODE_ERROR_MESSAGES[code] for code in sorted(self.errors)]
            raise InvalidInput(" ".join(["No frame could be decoded.", *causes]))

    async def close(self) -> None:
        """Wait until the decoder's thread has stopped."""
        await asyncio.to_thread(self._executor.shutdown)

    @abstractmethod
    async def _read_batch_with_timeout(self) -> bool:
        """Add up to a batch of frames to `_decoded_frames`, and return whether the video ended."""


class SubprocessVideoDecoder(VideoDecoder):
    """Decodes in a subprocess, whose crash or hang only ends the video."""

    def __init__(self, video: VideoBuffer, limits: VideoLimits, batch_size: int = 1) -> None:
        super().__init__(video, limits, batch_size)
        arguments = (self._container, str(len(video)), json.dumps(limits))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gazeserve.media.video_decoder", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pipesize=PIPE_BYTES,
            start_new_session=True,  # Ctrl-C must not reach the decoder, so that accepted clips can finish.
        )
        assert self._process.stdin and isinstance(self._process.stdout, BufferedReader)
        self._stdin = self._process.stdin
        self._stdout = self._process.stdout
        self._unpacker = FrameUnpacker(self._stdout)

    async def close(self) -> None:
        """Kill the subprocess, and wait until it is reaped and its pipes are closed."""
        self._process.kill()
        self._executor.submit(self._reap_process)
        await super().close()

    def _reap_process(self) -> None:
        with suppress(BrokenPipeError), self._process:  # `Popen.__exit__` closes the pipes and waits.
            pass

    async def _read_batch_with_timeout(self) -> bool:
        try:
            async with asyncio.timeout(self._timeout_s):
                return await asyncio.wrap_future(self._executor.submit(self._read_batch))
        except TimeoutError:
            self.errors.add("decoder_hung")
        except (BrokenPipeError, ValueError):  # The subprocess exited in the middle of a message.
            self.errors.add("decoder_crashed")
        return True

    def _read_batch(self) -> bool:
        """Handle the subprocess's messages until a batch of frames is decoded. Return whether the video ended."""
        while len(self._decoded_frames) < self._batch_size:
            message = json.loads(self._stdout.readline(MAX_LINE_BYTES))
            match message["kind"]:
                case "read":
                    offset = message["offset"]
                    self._stdin.write(self._video[offset : offset + message["size"]])
                    self._stdin.flush()
                case "start":
                    self.expected_frame_count = message["frame_count"]
                case "frame":
                    pixels = self._unpacker.read_pixels(FrameLayout(*message["layout"]))
                    pixels = _apply_orientation(pixels, message["orientation"])
                    self._decoded_frames.append(VideoFrame(message["timestamp_ms"], pixels))
                case "end":
                    self.errors.update(message["errors"])
                    return True
                case _:
                    error_class = PayloadTooLarge if message["status"] == PayloadTooLarge.status else InvalidInput
                    raise error_class(message["detail"])
        return False


class InProcessVideoDecoder(VideoDecoder):
    """Decodes in a thread, which saves piping the frames. Use it only in a process that its parent can replace.

    A crash of FFmpeg ends the process, and so does the timeout, by SIGALRM.
    """

    def __init__(self, video: VideoBuffer, limits: VideoLimits, batch_size: int = 1) -> None:
        super().__init__(video, limits, batch_size)
        source = RangeFile(len(video), lambda offset, size: bytes(video[offset : offset + size]))
        self._frames = self._decode_frames(VideoReader(self._container, source, limits))

    async def _read_batch_with_timeout(self) -> bool:
        signal.setitimer(signal.ITIMER_REAL, self._timeout_s)
        try:
            batch = await asyncio.wrap_future(self._executor.submit(list, islice(self._frames, self._batch_size)))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        self._decoded_frames.extend(batch)
        return len(batch) < self._batch_size

    def _decode_frames(self, reader: VideoReader) -> Iterator[VideoFrame]:
        self.expected_frame_count = reader.count_frames()
        converter = RgbConverter()
        for timestamp_ms, frame, size_px, orientation in reader.decode_frames():
            yield VideoFrame(timestamp_ms, _apply_orientation(converter.convert_frame(frame, *size_px), orientation))
        self.errors.update(reader.errors)


@asynccontextmanager
async def open_video_decoder(
    video: VideoBuffer,
    limits: VideoLimits,
    batch_size: int = 1,
    decoder_class: type[VideoDecoder] = SubprocessVideoDecoder,
) -> AsyncIterator[VideoDecoder]:
    """Start a decoder for `video`, and close it on exit."""
    decoder = decoder_class(video, limits, batch_size)
    try:
        yield decoder
    finally:
        await decoder.close()


def _apply_orientation(pixels: np.ndarray, orientation: Orientation) -> np.ndarray:
    transpose, flip_horizontal, flip_vertical = orientation
    if transpose:
        pixels = cv2.transpose(pixels)
    if flip_horizontal or flip_vertical:
        flip_code = -1 if flip_horizontal and flip_vertical else int(flip_horizontal)
        pixels = cv2.flip(pixels, flip_code)
    return pixels
