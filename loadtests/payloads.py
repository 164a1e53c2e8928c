"""Renders the images and the clip that the scenarios send."""

import io
from collections.abc import Callable
from functools import cache
from pathlib import Path

import av
import cv2
import numpy as np
import pillow_heif
from PIL import Image

from gazeserve.calibration.targets import get_calibration_targets
from gazeserve.schemas.screen import Screen
from gazeserve.training.synthetic.subject import SyntheticSubject

SCREEN = {"width_mm": 530.0, "height_mm": 300.0}
TARGETS = get_calibration_targets(13)
CLIP_FRAME_COUNT = 150
CLIP_FRAMES_PER_S = 30
FRAMES_PER_TARGET = 15
MOVING_FRAME_COUNT = 20
JPEG_QUALITY = 90
SENSOR_NOISE_STD = 2


def _encode_jpeg(pixels: np.ndarray) -> bytes:
    _, encoded = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])
    return encoded.tobytes()


@cache
def _render_target_frames(seed: int = 1) -> list[np.ndarray]:
    """Render one 640x480 RGB frame per target, of the subject that `seed` defines."""
    subject = SyntheticSubject(seed, Screen(**SCREEN).geometry)
    return [subject.render_frame(x, y) for x, y in TARGETS]


def _add_sensor_noise(pixels: np.ndarray, seed: int) -> np.ndarray:
    """Add Gaussian noise. Noise determines a JPEG's size, and so its decoding time."""
    noise = np.random.default_rng(seed).standard_normal((*pixels.shape[:2], 1), np.float32)
    return (pixels + SENSOR_NOISE_STD * noise).clip(0, 255).astype(np.uint8)


def _resize_and_pad(pixels: np.ndarray, width_px: int, height_px: int) -> np.ndarray:
    resized = cv2.resize(pixels, (height_px * 4 // 3, height_px), interpolation=cv2.INTER_CUBIC)
    padding_px = (width_px - resized.shape[1]) // 2
    return np.pad(resized, ((0, 0), (padding_px, padding_px), (0, 0)), "edge")


def _render_five_faces(index: int) -> np.ndarray:
    """Render a 1280x720 frame with five subjects side by side."""
    faces = np.hstack([_render_target_frames(seed)[index][:, 192:448] for seed in range(1, 6)])
    return np.pad(faces, ((120, 120), (0, 0), (0, 0)), "edge")


def _render_moving_face(index: int) -> np.ndarray:
    """Render a face that moves by 3 px a frame, so that a stream cannot reuse its landmarks."""
    return np.roll(_render_target_frames()[0], 3 * abs(index - MOVING_FRAME_COUNT // 2), axis=1)


def _render_background(_: int) -> np.ndarray:
    return cv2.resize(_render_target_frames()[0][:, :160], (640, 480))


# For each kind of frame: the number of distinct frames, and the function that renders one by its index.
_RENDERERS: dict[str, tuple[int, Callable[[int], np.ndarray]]] = {
    "480p": (len(TARGETS), lambda index: _render_target_frames()[index]),
    "1080p": (4, lambda index: _resize_and_pad(_render_target_frames()[index], 1920, 1080)),
    "12mp": (2, lambda index: _resize_and_pad(_render_target_frames()[index], 4000, 3000)),
    "48mp": (1, lambda index: _resize_and_pad(_render_target_frames()[index], 8064, 6048)),
    "moving": (MOVING_FRAME_COUNT, _render_moving_face),
    "five_faces": (4, _render_five_faces),
    "five_faces_1080p": (4, lambda index: cv2.resize(_render_five_faces(index), (1920, 1080))),
    "no_face": (4, _render_background),
    "dark": (4, lambda index: _render_target_frames()[index] // 5),
}


class FrameLibrary:
    """JPEG frames by kind, rendered on first use. The `.jpg` files of `directory`, if given, replace "480p"."""

    def __init__(self, directory: Path | None = None) -> None:
        self._has_custom_frames = directory is not None
        self._frames_by_kind: dict[str, list[bytes]] = {}
        if directory is not None:
            self._frames_by_kind["480p"] = [path.read_bytes() for path in sorted(directory.glob("*.jpg"))]

    def get_frames(self, kind: str) -> list[bytes]:
        """Return the distinct frames of a kind."""
        if kind not in self._frames_by_kind:
            frame_count, render_frame = _RENDERERS[kind]
            self._frames_by_kind[kind] = [
                _encode_jpeg(_add_sensor_noise(render_frame(index), index)) for index in range(frame_count)
            ]
        return self._frames_by_kind[kind]

    def build_stream_frames(self, kind: str) -> list[bytes]:
        """Return a sequence for streams, in which a rendered subject fixates each target for several frames.

        A trailing byte makes the repeats differ, so that the server does not detect a frozen camera.
        """
        repeat_count = 1 if kind == "moving" or (self._has_custom_frames and kind == "480p") else FRAMES_PER_TARGET
        return [frame + bytes([repeat]) for frame in self.get_frames(kind) for repeat in range(repeat_count)]


def render_photograph(image_format: str) -> bytes:
    """Return a 4000x3000 portrait as `HEIF` or `AVIF`, encoded with the encoder's fastest settings."""
    pillow_heif.register_heif_opener()
    pixels = _resize_and_pad(_add_sensor_noise(_render_target_frames()[0], 0), 4000, 3000)
    buffer = io.BytesIO()
    options = {"speed": 10} if image_format == "AVIF" else {"tile_size": 512, "enc_params": {"preset": "ultrafast"}}
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def get_clip_targets() -> list[dict[str, float]]:
    """Return the `targets` that the subject of `render_clip` looks at."""
    duration_ms = FRAMES_PER_TARGET * 1000 / CLIP_FRAMES_PER_S
    return [
        {"x": x, "y": y, "start_ms": index * duration_ms, "end_ms": (index + 1) * duration_ms}
        for index, (x, y) in enumerate(TARGETS[: CLIP_FRAME_COUNT // FRAMES_PER_TARGET])
    ]


@cache
def render_calibration_samples() -> list[tuple[bytes, float, float]]:
    """Return a JPEG and the target's `x` and `y`, for each calibration target."""
    return [(_encode_jpeg(pixels), x, y) for pixels, (x, y) in zip(_render_target_frames(), TARGETS, strict=True)]


@cache
def render_clip() -> bytes:
    """Return a 640x480 H.264 MP4 of `CLIP_FRAME_COUNT` frames."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream("libx264", CLIP_FRAMES_PER_S, {"preset": "veryfast"}, width=640, height=480)
        for index in range(CLIP_FRAME_COUNT):
            pixels = _render_target_frames()[index // FRAMES_PER_TARGET]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return buffer.getvalue()
