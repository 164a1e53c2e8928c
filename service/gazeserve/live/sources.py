"""Frame sources: a local camera, an RTSP camera or a video file."""

import asyncio
import multiprocessing
import re
import ssl
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import av

from gazeserve.client.transport import iter_backoff_delays_s
from gazeserve.errors import InvalidInput
from gazeserve.limits import MAX_VIDEO_PIXELS, VideoLimits
from gazeserve.live.capture import CapturedFrame, FfmpegInput, run_capture_process
from gazeserve.live.sinks import print_status
from gazeserve.media.containers import map_file
from gazeserve.media.video import DECODE_ERROR_MESSAGES, open_video_decoder
from gazeserve.processes import spawn_child

CAMERA_FORMAT = {"darwin": "avfoundation", "win32": "dshow"}.get(sys.platform, "v4l2")
# In order of preference. At 640x480 most faces at 2 m are `too_far`, and USB 2 cannot carry 720p at 30 fps raw.
CAMERA_MODES = (
    *([{"video_size": "1280x720", "framerate": "30", "input_format": "mjpeg"}] if CAMERA_FORMAT == "v4l2" else []),
    {"video_size": "1280x720", "framerate": "30"},
    {"video_size": "640x480", "framerate": "30"},
)
RTSP_OPTIONS = {"rtsp_transport": "tcp", "allowed_media_types": "video", "fpsprobesize": "0"}
DEBIAN_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"
SCREEN_DEVICE_PREFIX = "Capture screen"  # AVFoundation numbers the screens after the cameras
OPEN_TIMEOUT_S = 20  # covers the handshake and the wait for a key frame
POLL_INTERVAL_S = 0.1
MAX_FILE_DURATION_S = 30 * 86_400
URL_PATTERN = re.compile(r"\s*(?P<scheme>\w{2,}):[/\\]+(?P<rest>.*?)\s*", re.DOTALL)  # one letter is a Windows drive

FrameCallback = Callable[[CapturedFrame], None]


@dataclass
class CameraSource:
    """A local or RTSP camera, which is reopened with exponential backoff when it disconnects or stalls."""

    ffmpeg_input: FfmpegInput
    display_name: str
    """Never contains a password."""
    frame_timeout_s: float
    has_produced_frame: bool = False

    def read_frames(self, on_frame: FrameCallback, stop_event: threading.Event) -> None:
        """Call `on_frame` for each frame until `stop_event` is set. Raises only before the first frame."""
        backoff_delays_s = iter_backoff_delays_s()
        previous_reason = None
        while True:
            frame_count, stop_reason = self._run_capture(on_frame, stop_event)
            if stop_event.is_set():
                return
            if not self.has_produced_frame:
                raise InvalidInput(f"Cannot read {self.display_name}: {stop_reason}.")
            if frame_count or stop_reason != previous_reason:
                print_status(f"{self.display_name}: {stop_reason}. Reopening it.")
            if frame_count:
                backoff_delays_s = iter_backoff_delays_s()
            previous_reason = stop_reason
            if stop_event.wait(next(backoff_delays_s)):
                return

    def _run_capture(self, on_frame: FrameCallback, stop_event: threading.Event) -> tuple[int, str]:
        """Run one capture process. Return the number of frames that it produced and the reason why it stopped."""
        reader, writer = multiprocessing.Pipe(duplex=False)
        frame_count = 0
        timeout_s = OPEN_TIMEOUT_S + self.frame_timeout_s
        last_frame_s = time.monotonic()
        with reader, writer, spawn_child(run_capture_process, self.ffmpeg_input, writer, grace_period_s=0):
            writer.close()
            while not stop_event.is_set() and time.monotonic() - last_frame_s < timeout_s:
                if not reader.poll(POLL_INTERVAL_S):
                    continue
                try:
                    message = reader.recv()
                except EOFError, OSError:
                    return frame_count, "the decoder process crashed"
                if isinstance(message, str):
                    return frame_count, message
                on_frame(message)
                self.has_produced_frame = True
                frame_count += 1
                timeout_s = self.frame_timeout_s
                last_frame_s = time.monotonic()
        return frame_count, f"no frame arrived for {timeout_s:g} s"


@dataclass
class VideoFileSource:
    """A video file, decoded like a clip. Capture times are the container's timestamps."""

    path: Path
    is_real_time: bool
    """Whether frames are paced by their timestamps, rather than read as fast as they are consumed."""
    frame_timeout_s: float

    def read_frames(self, on_frame: FrameCallback, stop_event: threading.Event) -> None:
        """Call `on_frame` for each frame until the file ends or `stop_event` is set."""
        asyncio.run(self._decode_frames(on_frame, stop_event))

    async def _decode_frames(self, on_frame: FrameCallback, stop_event: threading.Event) -> None:
        limits = VideoLimits(MAX_FILE_DURATION_S, MAX_VIDEO_PIXELS, OPEN_TIMEOUT_S + self.frame_timeout_s)
        clock_offset_s = None
        async with open_video_decoder(map_file(self.path), limits) as decoder:
            async for timestamp_ms, pixels in decoder:
                frame = CapturedFrame(pixels, round(timestamp_ms, 3))
                timestamp_s = timestamp_ms / 1000
                if clock_offset_s is None:
                    clock_offset_s = time.monotonic() - timestamp_s
                delay_s = clock_offset_s + timestamp_s - time.monotonic() if self.is_real_time else 0
                if stop_event.wait(delay_s):
                    return
                on_frame(frame)
        for error_code in sorted(decoder.errors):
            print_status(f"{self.path}: {DECODE_ERROR_MESSAGES[error_code]}")


FrameSource = CameraSource | VideoFileSource


def parse_source(spec: str, input_options: dict[str, str], is_real_time: bool, frame_timeout_s: float) -> FrameSource:
    """Create the source that `spec` names, without opening it: a camera index or device, an RTSP URL, or a file.

    `input_options` go to FFmpeg's camera input, and `is_real_time` applies to a file.
    """
    if url_match := URL_PATTERN.fullmatch(spec):
        scheme = url_match["scheme"].lower()
        if scheme not in ("rtsp", "rtsps"):
            raise InvalidInput(f"SOURCE: expected a camera, a video file or an rtsp:// URL, got {scheme}://")
        url = _build_rtsp_url(scheme, url_match["rest"])
        tls_options = _get_tls_options() if scheme == "rtsps" else {}
        ffmpeg_input = FfmpegInput(url, "rtsp", [RTSP_OPTIONS | tls_options | input_options])
        return CameraSource(ffmpeg_input, _format_rtsp_display_name(url_match["rest"]), frame_timeout_s)
    if spec.isdecimal() or Path(spec).is_char_device():
        device_name = _get_camera_device_name(int(spec)) if spec.isdecimal() else spec
        ffmpeg_input = FfmpegInput(device_name, CAMERA_FORMAT, [mode | input_options for mode in CAMERA_MODES])
        return CameraSource(ffmpeg_input, f"camera {spec}", frame_timeout_s)
    if not Path(spec).is_file():
        redacted_spec = re.sub(r"[?=].*", "", spec).rpartition("@")[2]  # a URL without a scheme may hold a password
        raise InvalidInput(
            f"SOURCE: there is no file or device {redacted_spec!r}. A camera is a number, and a URL begins with rtsp://"
        )
    return VideoFileSource(Path(spec), is_real_time, frame_timeout_s)


def _get_tls_options() -> dict[str, str]:
    """Select the system's CA file, or `SSL_CERT_FILE`. PyAV's FFmpeg looks for that of the system that built it."""
    ca_file = ssl.get_default_verify_paths().cafile or DEBIAN_CA_FILE
    return {"ca_file": ca_file} if Path(ca_file).is_file() else {}


def _build_rtsp_url(scheme: str, url_without_scheme: str) -> str:
    """Percent-encode the characters of a verbatim password that would end the URL's userinfo."""
    credentials, separator, location = url_without_scheme.rpartition("@")
    if not re.match(r"[^/]*:(?!\d+/)", credentials):  # the @ is in the path
        return f"{scheme}://{url_without_scheme}"
    escaped_credentials = re.sub("[/?#@ ]", lambda match: f"%{ord(match[0]):02X}", credentials)
    return f"{scheme}://{escaped_credentials}{separator}{location}"


def _format_rtsp_display_name(url_without_scheme: str) -> str:
    """Name a camera by its host alone, since some cameras take their password in the path or the query."""
    credentials, _, location = url_without_scheme.rpartition("@")
    host = re.split("[/?#]", location)[0]
    return "the RTSP camera" if re.search("[/?]", credentials) else f"the camera at {host}"


def _get_camera_device_name(index: int) -> str:
    if CAMERA_FORMAT == "v4l2":
        return f"/dev/video{index}"
    cameras = [
        device
        for device in av.enumerate_input_devices(CAMERA_FORMAT)
        if "video" in device.media_types and not device.description.startswith(SCREEN_DEVICE_PREFIX)
    ]
    if index >= len(cameras):
        raise InvalidInput(f"SOURCE: expected a camera index below {len(cameras)}, the number of cameras, got {index}.")
    return str(index) if CAMERA_FORMAT == "avfoundation" else f"video={cameras[index].name}"
