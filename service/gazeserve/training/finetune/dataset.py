"""An on-disk dataset of network inputs and labels, preprocessed by the stages of the serving pipeline."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from gazeserve.geometry import compute_fov_deg
from gazeserve.inference.engine import Engine
from gazeserve.models.manifest import CropInput, OutputKind
from gazeserve.models.networks.backbones._backbone import Backbone
from gazeserve.models.registry import ModelEntry
from gazeserve.pipeline.acceptance import classify_eye_state, has_sufficient_resolution, is_inside_frame, is_upside_down
from gazeserve.pipeline.gaze_estimation import build_model_inputs, run_gaze_model
from gazeserve.pipeline.head_pose import CameraIntrinsics, estimate_pose
from gazeserve.recordings.reader import Recording
from gazeserve.training.finetune.labels import encode_target
from gazeserve.training.finetune.landmark_cache import delete_orphaned_caches, get_landmarks, open_landmark_cache
from gazeserve.training.finetune.record_file import RecordFile
from gazeserve.training.finetune.splits import ALL_USES
from gazeserve.training.progress import track_progress

FRAMES_PER_THREAD = 4
# The float32 fields that follow the inputs: the label, what decoding an output needs, and the built-in model's outputs.
ANNOTATION_SHAPES: dict[str, tuple[int, ...]] = {
    "label": (2,),
    "origin_mm": (3,),
    "normalization_rotation": (3, 3),
    "head": (4,),
    "lids_mm": (2, 5),
    "fov_deg": (),
    "builtin_angles_deg": (2,),
    "builtin_personal_offset_deg": (2,),
    "builtin_uncertainty_deg": (),
}


@dataclass(frozen=True)
class TrainingContext:
    """The resources of a training run. `work_dir` holds caches and checkpoints."""

    engine: Engine
    builtin_model: ModelEntry
    work_dir: Path
    thread_count: int

    @property
    def device(self) -> str:
        """The torch device to train on, which is the engine's."""
        return self.engine.name


class CropDataset:
    """One row for each label of each recording, in order. A row is readable if the service would return a gaze."""

    def __init__(self, recordings: dict[str, Recording], output_kind: OutputKind, record_file: RecordFile) -> None:
        self.recordings = recordings
        self.output_kind = output_kind
        self.input_fields = [name for name in record_file.dtype.names or () if name not in ANNOTATION_SHAPES]
        self.row_offsets: dict[str, int] = {}
        row_count = 0
        for name, recording in recordings.items():
            self.row_offsets[name] = row_count
            row_count += len(recording.labels)
        self.labels = np.full((row_count, 2), np.nan, np.float32)
        """NaN for unreadable rows: no face, too far, too dark or closed eyes."""
        self._record_file = record_file

    def write_row(self, row: int, fields: dict[str, Any]) -> None:
        """Store the inputs and annotations of a readable frame."""
        self._record_file.write_row(row, tuple(fields[name] for name in (*self.input_fields, *ANNOTATION_SHAPES)))
        self.labels[row] = fields["label"]

    def read_rows(self, rows: Iterable[int]) -> np.ndarray:
        """Return a structured array with `input_fields` and the fields of `ANNOTATION_SHAPES`."""
        return self._record_file.read_rows(rows)

    def get_readable_rows(self, name: str, uses: Sequence[str] = ALL_USES) -> np.ndarray:
        """Return the indices of the readable rows of recording `name` whose `use` is in `uses`."""
        rows = self.row_offsets[name] + np.flatnonzero([label.use in uses for label in self.recordings[name].labels])
        return rows[~np.isnan(self.labels[rows, 0])]

    def get_row_groups(self, names: Iterable[str], uses: Sequence[str] = ALL_USES) -> list[np.ndarray]:
        """Return `get_readable_rows` for each of the recordings `names`."""
        return [self.get_readable_rows(name, uses) for name in names]


@contextmanager
def open_crop_dataset(
    context: TrainingContext, recordings: dict[str, Recording], backbone: Backbone
) -> Iterator[CropDataset]:
    """Preprocess `recordings` for `backbone`.

    The crops are images of faces, so they go to an unlinked file, which disappears even if the process is killed.
    """
    input_fields = [
        (f"input_{index}", np.uint8 if isinstance(spec, CropInput) else np.float32, spec.shape)
        for index, spec in enumerate(backbone.inputs)
    ]
    annotation_fields = [(name, np.float32, shape) for name, shape in ANNOTATION_SHAPES.items()]
    dtype = np.dtype([*input_fields, *annotation_fields])
    context.work_dir.mkdir(parents=True, exist_ok=True)
    delete_orphaned_caches(context.work_dir)
    with tempfile.TemporaryFile(dir=context.work_dir) as file:
        dataset = CropDataset(recordings, backbone.output, RecordFile(file, dtype))
        preprocessed_rows = _preprocess_recordings(context, dataset, backbone)
        for row, fields in track_progress(preprocessed_rows, "Reading frames", len(dataset.labels)):
            if fields:
                dataset.write_row(row, fields)
        yield dataset


def _preprocess_recordings(
    context: TrainingContext, dataset: CropDataset, backbone: Backbone
) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each row's index and fields. Frames are decoded in chunks, which bounds the memory in use."""
    with ThreadPoolExecutor(context.thread_count) as executor:
        for name, recording in dataset.recordings.items():
            with open_landmark_cache(recording, context.work_dir, backbone.crop_invariant) as cache:
                preprocess_frame = partial(_preprocess_frame, context, backbone, recording, cache)
                for chunk in batched(recording.iter_images(), FRAMES_PER_THREAD * context.thread_count):
                    futures = {index: executor.submit(preprocess_frame, index, pixels) for index, pixels in chunk}
                    yield from [
                        (dataset.row_offsets[name] + index, future.result()) for index, future in futures.items()
                    ]


def _preprocess_frame(
    context: TrainingContext,
    backbone: Backbone,
    recording: Recording,
    cache: RecordFile,
    label_index: int,
    pixels: np.ndarray,
) -> dict[str, Any] | None:
    """Return the record's fields, or None if the frame fails one of the pipeline's acceptance checks."""
    engine = context.engine
    geometry = recording.metadata.screen.geometry
    image = engine.load(pixels, geometry.camera_rotation_deg, recording.metadata.mirrored)
    landmarks = get_landmarks(engine, image, cache, label_index, geometry.camera_fov_deg, backbone.crop_invariant)
    if landmarks is None:
        return None
    pose = estimate_pose(landmarks, CameraIntrinsics.from_image(image, geometry.camera_fov_deg))
    if not (is_inside_frame(image, pose) and has_sufficient_resolution(pose)) or is_upside_down(pose):
        return None
    builtin = run_gaze_model(engine, context.builtin_model, [(image, pose)])
    if classify_eye_state(builtin.lighting[0], builtin.visibility[0], builtin.closed_probability[0]) != "ok":
        return None

    label = recording.labels[label_index]
    target_mm = geometry.compute_point_mm(label.x, label.y)
    fields = {
        "label": encode_target(backbone.output, target_mm, pose.origin_mm, pose.normalization_rotation),
        "origin_mm": pose.origin_mm,
        "normalization_rotation": pose.normalization_rotation,
        "head": astuple(pose.head),
        "lids_mm": pose.lids_mm,
        "fov_deg": compute_fov_deg(image.width_px, image.height_px, geometry.camera_fov_deg),
        "builtin_angles_deg": builtin.outputs[0],
        "builtin_personal_offset_deg": builtin.personal_outputs[0] - builtin.outputs[0],
        "builtin_uncertainty_deg": builtin.uncertainty_deg[0],
    }
    batches = build_model_inputs(engine, backbone.inputs, [(image, pose)])
    for index, (spec, batch) in enumerate(zip(backbone.inputs, batches, strict=True)):
        fields[f"input_{index}"] = (engine.to_numpy(batch) if isinstance(spec, CropInput) else batch)[0]
    return fields
