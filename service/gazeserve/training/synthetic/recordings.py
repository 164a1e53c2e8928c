"""Renders synthetic subjects at one screen, and writes them in the labeled recording format."""

import csv
import hashlib
import io
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg

from gazeserve.calibration.targets import get_calibration_targets
from gazeserve.errors import InvalidInput
from gazeserve.eye_movements.screen_blocks import BLOCK_CENTERS
from gazeserve.files import write_atomically
from gazeserve.recordings.reader import LABELS_FILE, METADATA_FILE, FrameLabel, RecordingMetadata, read_text_file
from gazeserve.schemas.screen import Screen
from gazeserve.training.progress import track_progress
from gazeserve.training.synthetic.head_model import HeadModel
from gazeserve.training.synthetic.subject import SyntheticSubject
from gazeserve.training.synthetic.webcam import Webcam

MAX_SUBJECTS = 100_000
CALIBRATION_TARGET_COUNT = 13
LATER_FRACTION = 0.25  # of the fixations are in the second segment, labeled `later`
JPEG_QUALITY = 92
# Standard deviations of the head's position, as fractions of its distance, and of its yaw, pitch and roll.
SEGMENT_POSITION_STD = (0.06, 0.04, 0.07)
FIXATION_POSITION_STD = (0.02, 0.012, 0.02)
SEGMENT_ROTATION_STD_DEG = (4.0, 3.0, 2.0)
FIXATION_ROTATION_STD_DEG = (4.0, 3.0, 1.5)
FRAME_POSITION_STD_MM = 0.5

# Recordings store the hash of this text, so a change to it prevents extending any existing dataset.
_FINGERPRINT_TEMPLATE = (
    "(Plan(screen={0.screen!r}, people=0, looks={0.fixation_count}, seed={0.seed}, "
    "frames_per_look={0.frames_per_fixation}, frames_per_dot={0.frames_per_target}, distance_mm={0.distance_mm}, "
    "at_blocks={0.use_block_centers}, varied={0.randomize_conditions}, photographed=(), webcam={webcam}), {head_count})"
)


@dataclass(frozen=True)
class SyntheticDatasetConfig:
    """The parameters of a set of synthetic recordings."""

    screen: Screen
    subject_count: int
    fixation_count: int
    """Per subject, excluding the calibration targets."""
    seed: int = 0
    frames_per_fixation: int = 1
    frames_per_target: int = 2
    """Per calibration target."""
    distance_mm: float = 600
    use_block_centers: bool = False
    """Sample fixations from the centers of the 37 screen blocks, instead of uniformly."""
    randomize_conditions: bool = False
    head_models: Sequence[HeadModel] = ()
    webcam: Webcam | None = None

    @property
    def source(self) -> str:
        """The recordings' `source` metadata, with a fingerprint of every option except `subject_count`."""
        webcam = repr(self.webcam).replace("black_level=", "black=")
        options = _FINGERPRINT_TEMPLATE.format(self, webcam=webcam, head_count=len(self.head_models))
        return f"Rendered by gazeserve, plan {hashlib.sha256(options.encode()).hexdigest()[:8]}"


def render_dataset(config: SyntheticDatasetConfig, output_directory: Path, thread_count: int) -> None:
    """Write one recording per subject. Complete recordings are skipped, so an interrupted run resumes."""
    metadata_paths = output_directory.glob(f"person-{config.seed}-*/{METADATA_FILE}")
    if any(config.source not in read_text_file(path) for path in metadata_paths):
        raise InvalidInput(
            f"{output_directory} contains recordings of seed {config.seed} that were rendered with other options. "
            "Choose another directory or --seed"
        )
    with ThreadPoolExecutor(thread_count) as pool:
        results = pool.map(partial(_write_recording, config, output_directory), range(config.subject_count))
        for _ in track_progress(results, "Rendering", config.subject_count):
            pass


def _write_recording(config: SyntheticDatasetConfig, output_directory: Path, subject_index: int) -> None:
    directory = output_directory / f"person-{config.seed}-{subject_index:03}"
    if (directory / LABELS_FILE).exists():
        return
    directory.mkdir(parents=True, exist_ok=True)
    labels = io.StringIO()
    writer = csv.writer(labels, lineterminator="\n")
    writer.writerow(FrameLabel.model_fields)
    frames = _render_frames(config, config.seed * MAX_SUBJECTS + subject_index)
    for frame_index, (pixels, x, y, use) in enumerate(frames):
        file_name = f"{frame_index:05}.jpg"
        (directory / file_name).write_bytes(simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, colorsubsampling="420"))
        writer.writerow([file_name, 0, x, y, use])
    metadata = RecordingMetadata(source=config.source, screen=config.screen)
    write_atomically(directory / METADATA_FILE, metadata.model_dump_json(indent=2, exclude_none=True).encode() + b"\n")
    write_atomically(directory / LABELS_FILE, labels.getvalue().encode())


def _render_frames(config: SyntheticDatasetConfig, seed: int) -> Iterator[tuple[np.ndarray, float, float, str]]:
    """Yield one subject's frames, each with its label's x, y and use."""
    geometry = config.screen.geometry
    rng = np.random.default_rng([seed, 13])
    subject = SyntheticSubject(
        seed, geometry, head_models=config.head_models, randomize_conditions=config.randomize_conditions
    )
    if config.webcam:
        subject.webcam = replace(config.webcam, exposure=config.webcam.exposure * subject.webcam.exposure)
    # The mean head position is near the camera's optical axis.
    elevation_mm = config.distance_mm * (math.tan(math.radians(geometry.camera_tilt_deg)) - 0.04)
    mean_position_mm = np.array(
        [geometry.camera_x_mm, geometry.camera_y_mm - elevation_mm, geometry.camera_z_mm + config.distance_mm]
    )
    for segment in _sample_segments(rng, config):
        segment_position_mm = mean_position_mm + config.distance_mm * rng.normal(0, SEGMENT_POSITION_STD)
        segment_rotation_deg = rng.normal(0, SEGMENT_ROTATION_STD_DEG)
        for target, frame_count, use in segment:
            x, y = np.round(target, 4).tolist()
            subject.position_mm = segment_position_mm + config.distance_mm * rng.normal(0, FIXATION_POSITION_STD)
            subject.head_rotation_deg = tuple(rng.normal(segment_rotation_deg, FIXATION_ROTATION_STD_DEG))
            for _ in range(frame_count):
                subject.position_mm += rng.normal(0, FRAME_POSITION_STD_MM, 3)
                pixels = np.rot90(subject.render_frame(x, y), geometry.camera_rotation_deg // 90)
                yield np.ascontiguousarray(pixels), x, y, use


def _sample_segments(
    rng: np.random.Generator, config: SyntheticDatasetConfig
) -> list[list[tuple[np.ndarray, int, str]]]:
    """Return the two segments of a recording, each a list of (target, frame count, use)."""
    if config.use_block_centers:
        targets = rng.choice(BLOCK_CENTERS, config.fixation_count)
    else:
        targets = rng.uniform(0.02, 0.98, (config.fixation_count, 2))
    test_count = config.fixation_count - int(LATER_FRACTION * config.fixation_count)
    calibration_targets = np.array(get_calibration_targets(CALIBRATION_TARGET_COUNT))
    calibration_fixations = [(target, config.frames_per_target, "calibrate") for target in calibration_targets]
    test_fixations = [(target, config.frames_per_fixation, "test") for target in targets[:test_count]]
    later_fixations = [(target, config.frames_per_fixation, "later") for target in targets[test_count:]]
    return [calibration_fixations + test_fixations, later_fixations]
