"""Renders synthetic subjects at a screen as small H.264 videos. They store pixels, so they suit any frame model."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Self

import av
import numpy as np
from scipy.ndimage import gaussian_filter1d
from threadpoolctl import threadpool_limits

from gazeserve.calibration.targets import get_calibration_targets
from gazeserve.eye_movements.samples import compute_screen_size_deg
from gazeserve.files import write_atomically
from gazeserve.geometry import compute_focal_length_px, compute_look_at_rotation, direction_to_angles
from gazeserve.pipeline.head_pose import CameraIntrinsics
from gazeserve.schemas.screen import Screen, ScreenGeometry
from gazeserve.training.ccln.gaze_simulation import (
    GAZE_PATH_DTYPE,
    sample_ar1_noise,
    sample_blinks,
    sample_frame_times_ms,
    sample_gaze_path,
    sample_smooth_motion,
)
from gazeserve.training.synthetic.head_model import HeadModel
from gazeserve.training.synthetic.person import sample_person
from gazeserve.training.synthetic.photographs import load_head_models
from gazeserve.training.synthetic.scene import Expression, Scene, sample_environment
from gazeserve.training.synthetic.webcam import sample_webcam

FORMAT_VERSION = 1
SEQUENCE_FRAME_COUNT = 160
CALIBRATION_TARGETS = np.repeat(get_calibration_targets(13), 2, axis=0)
"""Each video starts with one frame per row, before its `SEQUENCE_FRAME_COUNT` frames."""
TARGET_INTERVAL_MS = 200
VIEW_MM = 250  # the frame's side at the face's depth; the rest of a full frame would only add rendering time
OCCLUSION_PROBABILITY = 0.25  # per sequence
HEAD_LAG_SIGMA_MS = 300

_load_cached_head_models = cache(load_head_models)


@dataclass(frozen=True)
class SequenceSpec:
    """The parameters of one subject's sequence, which is written to `path`."""

    path: Path
    seed: tuple[int, ...]
    photographs: tuple[Path, ...]
    cache_dir: Path


@dataclass(frozen=True)
class RenderedSequence:
    """An encoded video, with the timestamps and ground truth of its frames after the calibration frames."""

    screen: Screen
    times_ms: np.ndarray
    gaze_path: np.ndarray
    video: bytes

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file that `render_sequence` wrote."""
        with np.load(path) as archive:
            return cls(
                screen=Screen.model_validate_json(str(archive["screen"])),
                times_ms=archive["times_ms"],
                gaze_path=archive["path"].astype(GAZE_PATH_DTYPE),  # matches fields by position, not by name
                video=archive["video"].tobytes(),
            )

    def decode_frames(self) -> Iterator[np.ndarray]:
        """Yield every frame as uint8 RGB, starting with the calibration frames."""
        with av.open(io.BytesIO(self.video), "r") as container:
            yield from (frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0))


def render_sequence(spec: SequenceSpec) -> None:
    """Sample a subject, a camera and a gaze path from `spec.seed`, and write the video to `spec.path` as `.npz`."""
    threadpool_limits(1)
    rng = np.random.default_rng(spec.seed)
    distance_mm = rng.uniform(480, 750)
    screen = Screen(
        width_mm=530,
        height_mm=300,
        camera_tilt_deg=rng.uniform(-14, 2),
        camera_fov_deg=2 * math.degrees(math.atan(VIEW_MM / 2 / distance_mm)),
    )
    times_ms = sample_frame_times_ms(rng, SEQUENCE_FRAME_COUNT)
    gaze_path = sample_gaze_path(rng, times_ms, compute_screen_size_deg(screen.geometry, distance_mm))
    head_models = _load_cached_head_models(spec.photographs, spec.cache_dir)
    rate_factor = int(rng.integers(15, 25))
    frames = list(_render_frames(rng, head_models, screen.geometry, distance_mm, times_ms, gaze_path["point"]))
    video = np.frombuffer(_encode_video(frames, rate_factor), np.uint8)
    buffer = io.BytesIO()
    np.savez(buffer, screen=screen.model_dump_json(), times_ms=times_ms, path=gaze_path, video=video)
    write_atomically(spec.path, buffer.getvalue())


def _render_frames(
    rng: np.random.Generator,
    head_models: Sequence[HeadModel],
    geometry: ScreenGeometry,
    distance_mm: float,
    times_ms: np.ndarray,
    points: np.ndarray,
) -> Iterator[np.ndarray]:
    """Yield the calibration frames, then one frame per element of `points`, with head motion, blinks and occlusion."""
    person = sample_person(rng, head_models)
    environment = sample_environment(rng)
    webcam = sample_webcam(rng, person.skin_reflectance)
    mm_per_px = np.clip(rng.lognormal(0.25, 0.3), 0.8, 2.4)
    side_px = 2 * round(VIEW_MM / mm_per_px / 2)
    focal_px = compute_focal_length_px(side_px, side_px, geometry.camera_fov_deg)
    intrinsics = CameraIntrinsics(focal_px, side_px / 2, side_px / 2)

    target_count = len(CALIBRATION_TARGETS)
    gaze_targets = np.r_[CALIBRATION_TARGETS, points]
    frame_count = len(gaze_targets)
    closures = np.r_[np.zeros(target_count), sample_blinks(rng, times_ms)]
    occlusion_start = rng.integers(target_count, frame_count) if rng.random() < OCCLUSION_PROBABILITY else frame_count
    occluded_frames = range(occlusion_start, occlusion_start + rng.integers(1, 20))

    # The head follows a low-pass filtered gaze, by a fraction of its angle.
    sigma_frames = HEAD_LAG_SIGMA_MS * len(times_ms) / times_ms[-1]
    filtered_points = gaussian_filter1d(points, sigma_frames, axis=0, mode="nearest")
    head_targets = 0.5 + rng.uniform(0.05, 0.4) * (np.r_[CALIBRATION_TARGETS, filtered_points] - 0.5)
    all_times_ms = np.r_[TARGET_INTERVAL_MS * np.arange(-target_count, 0), times_ms]
    motion_scale = rng.uniform(0.2, 1.5)
    positions_mm = (0, -22, distance_mm) + motion_scale * sample_smooth_motion(rng, all_times_ms, 3) * (10, 5, 12)
    rotations_deg = rng.normal(0, (5, 4, 3)) + motion_scale * sample_smooth_motion(rng, all_times_ms, 3) * (3, 2, 1.5)
    expressions_mm = sample_ar1_noise(rng, all_times_ms, 1500, 3) * (0.12, 0.08, 0.25)

    for index, position_mm in enumerate(positions_mm):
        head_direction = geometry.compute_point_mm(*head_targets[index]) - position_mm
        head_angles_deg = direction_to_angles(compute_look_at_rotation(position_mm) @ head_direction)
        scene = Scene(
            person=person,
            environment=environment,
            position_mm=position_mm,
            head_deg=tuple(np.r_[head_angles_deg, 0] + rotations_deg[index]),
            target_mm=geometry.compute_point_mm(*gaze_targets[index]),
            expression=Expression(*np.r_[expressions_mm[index], closures[index]].tolist()),
        )
        radiance = scene.render(intrinsics, side_px, side_px)
        if index in occluded_frames:
            radiance = np.full_like(radiance, radiance.mean())
        yield webcam.capture(radiance, rng)


def _encode_video(frames: Sequence[np.ndarray], rate_factor: int) -> bytes:
    """Encode `frames` as H.264, whose artifacts are correlated between frames as in real clips."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "matroska") as container:
        options = {"crf": str(rate_factor), "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264", Fraction(30), options)
        stream.cctx.height, stream.cctx.width, _ = frames[0].shape
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode(None))
    return buffer.getvalue()
