"""Test videos, encoded with PyAV in the formats that browsers and phones produce."""

import io
from dataclasses import replace
from fractions import Fraction
from functools import cache

import av
import numpy as np

from gazeserve.schemas.screen import Screen
from images import SCREEN

FAST_ENCODER_OPTIONS = {
    "libx264": {"preset": "ultrafast", "crf": "14", "bf": "2"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx": {"deadline": "realtime", "cpu-used": "8", "b": "4M"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "b": "4M", "lag-in-frames": "0"},
    "mjpeg": {"qmax": "3"},
}
FRAGMENTED_MP4_OPTIONS = {"movflags": "empty_moov+default_base_moof", "frag_duration": "100000"}  # As in Safari.
LIVE_WEBM_OPTIONS = {"live": "1", "cluster_time_limit": "100"}  # As in Chrome.
FRAME_INTERVAL_MS = 40
AUDIO_SAMPLE_RATE_HZ = 48_000

FIXATION_TARGETS = [(0.07, 0.5), (0.93, 0.5), (0.5, 0.1)]
FRAMES_PER_FIXATION = 20
BLINK_FRAMES = range(28, 32)


class _UnseekableWriter:
    """Like MediaRecorder's output, it does not let the muxer seek back to write a duration or an index."""

    def __init__(self, buffer):
        self.write = buffer.write


def write_video(
    frames,
    container="mp4",
    codec="libx264",
    *,
    times_ms=None,
    options=None,
    audio_codec=None,
    display_rotation=None,
    pixel_format="yuv420p",
):
    """Encode RGB `frames`, which may differ in size, and return the file's bytes.

    `display_rotation` is `(counterclockwise degrees, mirrored)`, stored as metadata. `options` go to the muxer.
    """
    options = options or {}
    times_ms = times_ms or [FRAME_INTERVAL_MS * index for index in range(len(frames))]
    time_base = Fraction(FRAME_INTERVAL_MS if container == "avi" else 1, 1000)
    buffer = io.BytesIO()
    with av.open(_UnseekableWriter(buffer) if "live" in options else buffer, "w", container, options) as file:
        video_stream = file.add_stream(codec, 1 / time_base, FAST_ENCODER_OPTIONS[codec]) if frames else None
        audio_stream = file.add_stream(audio_codec, AUDIO_SAMPLE_RATE_HZ) if audio_codec else None
        if video_stream:
            if display_rotation:
                rotation_deg, mirrored = display_rotation
                video_stream.set_display_rotation(rotation_deg, hflip=mirrored)
            file.mux(list(_encode_frames(video_stream, frames, times_ms, time_base, pixel_format)))
        if audio_stream:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, AUDIO_SAMPLE_RATE_HZ), np.int16), "s16", "mono")
            silence.sample_rate = AUDIO_SAMPLE_RATE_HZ
            silence.pts = 0
            file.mux([*audio_stream.encode(silence), *audio_stream.encode(None)])
    return buffer.getvalue()


def _encode_frames(stream, frames, times_ms, time_base, pixel_format):
    """Yield the packets of `frames`. A change of frame size starts a new encoder."""
    encoder = None
    for pixels, time_ms in zip(frames, times_ms, strict=True):
        height_px, width_px, _ = pixels.shape
        if encoder is None or (encoder.width, encoder.height) != (width_px, height_px):
            if encoder is None:
                encoder = stream.cctx
            else:
                yield from _assign_stream(encoder.encode(None), stream)
                encoder = av.CodecContext.create(encoder.name, "w")
            encoder.width = width_px
            encoder.height = height_px
            encoder.pix_fmt = pixel_format
            encoder.time_base = time_base
            encoder.options = FAST_ENCODER_OPTIONS[encoder.name]
            encoder.thread_count = 1
            stream.container.start_encoding()
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        frame.pts = round(time_ms / 1000 / time_base)
        frame.time_base = time_base
        yield from _assign_stream(encoder.encode(frame), stream)
    yield from _assign_stream(encoder.encode(None), stream)


def _assign_stream(packets, stream):
    for packet in packets:
        packet.stream = stream
        yield packet


def remux_with_faststart(video, directory):
    """Return the MP4 `video` with its moov box first. FFmpeg does this only for a file, which goes in `directory`."""
    path = directory / "faststart.mp4"
    with av.open(io.BytesIO(video)) as source, av.open(path, "w", options={"movflags": "faststart"}) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        output.mux(list(_assign_stream(packets, stream)))
    return path.read_bytes()


@cache
def render_visit_frames():
    """Return noisy frames of a synthetic subject who fixates each of `FIXATION_TARGETS` and blinks once."""
    from gazeserve.training.synthetic.subject import SyntheticSubject

    subject = SyntheticSubject(1, Screen(**SCREEN).geometry)
    subject.webcam = replace(subject.webcam, full_well=800)
    frame_count = len(FIXATION_TARGETS) * FRAMES_PER_FIXATION
    return [
        subject.render_frame(*FIXATION_TARGETS[index // FRAMES_PER_FIXATION], eyes_closed=index in BLINK_FRAMES)
        for index in range(frame_count)
    ]


@cache
def render_visit_mp4():
    """Return `render_visit_frames` as an MP4."""
    return write_video(render_visit_frames())


@cache
def build_long_video(frame_count=6000):
    """Return a small MP4 that is slow to analyze, because each blank frame runs the whole detection cascade."""
    return write_video([np.full((48, 64, 3), 128, np.uint8)] * frame_count)
