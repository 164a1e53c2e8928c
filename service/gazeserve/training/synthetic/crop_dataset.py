"""Renders labeled eye crops through the serving pipeline's stages, for training the low-light enhancer."""

import io
import math
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from gazeserve.files import write_atomically
from gazeserve.geometry import angles_to_direction, compute_look_at_rotation, direction_to_angles
from gazeserve.inference.cpu.engine import CpuEngine
from gazeserve.inference.engine import Engine
from gazeserve.models.face_models import SERVED_FACE_MODELS
from gazeserve.models.manifest import build_binocular_inputs
from gazeserve.pipeline.gaze_estimation import build_model_inputs
from gazeserve.pipeline.head_pose import CameraIntrinsics, estimate_pose
from gazeserve.pipeline.landmarks import compute_face_roi, find_landmarks
from gazeserve.pipeline.types import FaceRoi
from gazeserve.training.progress import track_progress
from gazeserve.training.synthetic.head_model import HeadModel
from gazeserve.training.synthetic.person import Person, sample_person
from gazeserve.training.synthetic.photographs import load_head_models
from gazeserve.training.synthetic.scene import Expression, Scene, sample_environment
from gazeserve.training.synthetic.webcam import Webcam, sample_webcam

EYE_HEIGHT_PX = 48
EYE_WIDTH_PX = 64
EYE_MM_PER_PX = 0.7
INPUTS = build_binocular_inputs(EYE_WIDTH_PX)
SEGMENTS_PER_SUBJECT = 2
FRAMES_PER_SEGMENT = 8
FRAMES_PER_SUBJECT = SEGMENTS_PER_SUBJECT * FRAMES_PER_SEGMENT
SUBJECTS_PER_SHARD = 250
BLINK_PROBABILITY = 0.12  # per frame
SHARP_PROBABILITY = 0.12  # per subject
DIM_PROBABILITY = 0.12  # per segment
WINDOW_MM = 230  # the side of the rendered window at the face's depth
LANDMARK_ITERATIONS = 2
MAX_EYE_POSITION_ERROR_MM = 10

# In head coordinates: the face's center, the right and left eye's outer corners, and the midpoint between the eyes.
_REFERENCE_POINTS_MM = np.array([[0, 22, -8], [-44, 0, 0], [44, 0, 0], [0, 0, 0]])

RECORD_DTYPE = np.dtype(
    [
        ("eyes", np.uint8, (2, EYE_HEIGHT_PX, EYE_WIDTH_PX)),
        ("head_deg", np.float32, 2),
        ("lids_mm", np.float32, (2, 5)),
        ("gaze_deg", np.float32, 2),
        ("opening_mm", np.float32, 2),
        ("blink", np.float32),
        ("found", np.bool_),
        ("spectacles", np.bool_),
        ("skin_reflectance", np.float32),
        ("mm_per_px", np.float32),
        ("true_head_deg", np.float32, 2),
    ]
)
"""One frame: the model inputs (`eyes`, `head_deg`, `lids_mm`), then ground truth and subject attributes."""


@dataclass(frozen=True)
class Shard:
    """The parameters of one `.npy` file of the dataset."""

    path: Path
    seed: tuple[int, ...]
    photographs: tuple[Path, ...]
    cache_dir: Path
    subject_count: int = SUBJECTS_PER_SHARD


def render_shards(shards: Sequence[Shard], process_count: int) -> list[np.ndarray]:
    """Render the shards whose files are missing, and return all as memory-mapped (subjects, frames) records."""
    if missing_shards := [shard for shard in shards if not shard.path.exists()]:
        with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
            for _ in track_progress(pool.map(_render_shard, missing_shards), "Rendering", len(missing_shards)):
                pass
    return [np.load(shard.path, mmap_mode="r") for shard in shards]


@cache
def _initialize_worker(photographs: tuple[Path, ...], cache_dir: Path) -> tuple[Engine, list[HeadModel]]:
    threadpool_limits(1)
    return CpuEngine(SERVED_FACE_MODELS, cache_dir), load_head_models(photographs, cache_dir)


def _render_shard(shard: Shard) -> None:
    engine, head_models = _initialize_worker(shard.photographs, shard.cache_dir)
    records = np.zeros((shard.subject_count, FRAMES_PER_SUBJECT), RECORD_DTYPE)
    for subject_index, subject_records in enumerate(records):
        rng = np.random.default_rng([*shard.seed, subject_index])
        scenes = sample_scenes(rng, sample_person(rng, head_models))
        for record, (scene, webcam, mm_per_px) in zip(subject_records, scenes, strict=True):
            _fill_record(engine, rng, scene, webcam, mm_per_px, record)
    save_records(shard.path, records)


def save_records(path: Path, records: np.ndarray) -> None:
    """Write `records` to the `.npy` file `path` atomically."""
    buffer = io.BytesIO()
    np.save(buffer, records)
    write_atomically(path, buffer.getvalue())


def sample_scenes(rng: np.random.Generator, person: Person) -> Iterator[tuple[Scene, Webcam, float]]:
    """Yield `FRAMES_PER_SUBJECT` tuples of a scene, a webcam and the frame's mm per pixel at the face.

    The camera and its mounting are constant per subject; environment, distance and exposure are constant per segment.
    """
    webcam = sample_webcam(rng, person.skin_reflectance)
    mm_per_px = float(np.clip(np.exp(rng.normal(0.15, 0.33)), 0.6, 2.9))
    if rng.random() < SHARP_PROBABILITY:  # crops of any higher-resolution face are equivalent to these
        mm_per_px = rng.uniform(0.55, 0.8)
        webcam = replace(webcam, blur_px=0.3, smoothing_px=0.0, full_well=3e4, jpeg_quality=92)
    # The mean pitch is negative for a camera above the screen, and positive for one below it, as in a kiosk.
    mean_gaze_deg = np.array([rng.normal(0, 5), rng.choice([-12, -12, -4, 10]) + rng.normal(0, 4)])
    mean_head_deg = 0.4 * mean_gaze_deg + rng.normal(0, (13, 9))
    for _ in range(SEGMENTS_PER_SUBJECT):
        environment = sample_environment(rng)
        distance_mm = np.exp(rng.uniform(np.log(400), np.log(1500)))
        segment_webcam = replace(webcam, exposure=webcam.exposure * np.exp(rng.normal(0, 0.25)))
        if rng.random() < DIM_PROBABILITY:  # the noise of a low-light frame after gain correction
            segment_webcam = replace(segment_webcam, full_well=np.exp(rng.uniform(4.6, 6.4)), sharpening=0.0)
        mean_expression_mm = rng.normal(0, (0.33, 0.18, 0.6))
        for _ in range(FRAMES_PER_SEGMENT):
            gaze_deg, head_deg = _sample_gaze_and_head_deg(rng, mean_gaze_deg, mean_head_deg)
            position_mm = np.array([rng.normal(0, 0.15), rng.normal(0, 0.12), 1]) * distance_mm
            gaze_direction = angles_to_direction(*gaze_deg) @ compute_look_at_rotation(position_mm)
            target_mm = position_mm + gaze_direction * distance_mm * rng.uniform(0.9, 1.3)
            upper_lid_mm, lower_lid_mm, brow_mm = mean_expression_mm + rng.normal(0, (0.15, 0.1, 0.25))
            blink = min(rng.uniform(0.1, 1.15), 1) * (rng.random() < BLINK_PROBABILITY)
            eye_pitch_deg = gaze_deg[1] - head_deg[1]
            scene = Scene(
                person=person,
                environment=environment,
                position_mm=position_mm,
                head_deg=(head_deg[0], head_deg[1], rng.normal(0, 6)),
                target_mm=target_mm,
                expression=Expression(upper_lid_mm, lower_lid_mm, brow_mm - 0.03 * eye_pitch_deg, blink),
            )
            yield scene, segment_webcam, mm_per_px * rng.uniform(0.92, 1.08)


def _sample_gaze_and_head_deg(
    rng: np.random.Generator, mean_gaze_deg: np.ndarray, mean_head_deg: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rejection-sample the (yaw, pitch) of gaze and head, within the range past which people rotate the head."""
    while True:
        gaze_deg = mean_gaze_deg + rng.uniform(-1, 1, 2) * (32, 22)
        head_deg = mean_head_deg + 0.15 * (gaze_deg - mean_gaze_deg) + rng.normal(0, (6, 4))
        eye_yaw_deg, eye_pitch_deg = gaze_deg - head_deg
        if abs(eye_yaw_deg) < 40 and -rng.uniform(20, 42) < eye_pitch_deg < 28:
            return gaze_deg, head_deg


def _fill_record(
    engine: Engine, rng: np.random.Generator, scene: Scene, webcam: Webcam, mm_per_px: float, record: np.void
) -> None:
    """Render `scene` into `record`. If landmark estimation fails, only the subject attributes are set."""
    record["spectacles"] = scene.person.spectacles.rim_mm > 0
    record["skin_reflectance"] = scene.person.skin_reflectance
    record["mm_per_px"] = mm_per_px
    size_px = round(WINDOW_MM / mm_per_px)
    focal_px = scene.position_mm[2] / mm_per_px
    face_offset_px = scene.project_points(_REFERENCE_POINTS_MM, CameraIntrinsics(focal_px, 0, 0))[0]
    intrinsics = CameraIntrinsics(focal_px, *(size_px / 2 - face_offset_px + rng.random(2)))
    image = engine.load(webcam.capture(scene.render(intrinsics, size_px, size_px), rng))

    # The ground-truth ROI with added noise replaces the face detector.
    center_px, right_corner_px, left_corner_px, midpoint_px = scene.project_points(_REFERENCE_POINTS_MM, intrinsics)
    delta_x, delta_y = left_corner_px - right_corner_px
    roll_deg = math.degrees(math.atan2(delta_y, delta_x)) + rng.normal(0, 2)
    x_px, y_px = center_px + rng.normal(0, 3 / mm_per_px, 2)
    roi = FaceRoi(x_px, y_px, rng.normal(250, 10) / mm_per_px, roll_deg)
    for _ in range(LANDMARK_ITERATIONS):
        [landmarks] = find_landmarks(engine, [(image, roi)])
        if landmarks is None:
            return
        roi = compute_face_roi(landmarks)
    assert landmarks is not None
    pose = estimate_pose(landmarks, intrinsics)
    error_px = np.subtract(pose.midpoint_px, midpoint_px)
    if np.hypot(*error_px) * mm_per_px > MAX_EYE_POSITION_ERROR_MM:
        return

    right_eye, left_eye, head_deg, lids_mm = build_model_inputs(engine, INPUTS, [(image, pose)])
    camera_to_crop = pose.normalization_rotation @ compute_look_at_rotation(pose.origin_mm)
    record["eyes"] = np.concatenate([right_eye, left_eye])[..., 0]
    record["head_deg"] = head_deg[0]
    record["lids_mm"] = lids_mm[0]
    record["gaze_deg"] = direction_to_angles(camera_to_crop @ (scene.target_mm - scene.position_mm))
    record["opening_mm"] = scene.compute_eye_openings_mm()
    record["blink"] = scene.expression.blink
    record["found"] = True
    record["true_head_deg"] = direction_to_angles(camera_to_crop @ scene.rotation[:, 2])
