"""Collects real and synthetic eye crops, as the gaze network receives them, for visual comparison."""

from collections.abc import Iterable

import numpy as np

from gazeserve.inference.engine import Engine
from gazeserve.pipeline.gaze_estimation import build_model_inputs
from gazeserve.pipeline.primary_faces import locate_primary_faces
from gazeserve.training.evaluation.predictions import RecordingPredictions
from gazeserve.training.synthetic.crop_dataset import INPUTS
from gazeserve.training.synthetic.subject import SyntheticSubject

COLUMN_COUNT = 10


def collect_eye_crops(
    engine: Engine, predictions_by_name: dict[str, RecordingPredictions]
) -> dict[str, list[np.ndarray]]:
    """Return two titled rows of right-eye crops per recording: its own, and a synthetic subject's at the same targets.

    The targets of a row go from the top of the screen to the bottom.
    """
    rows = {}
    for seed, (name, predictions) in enumerate(predictions_by_name.items()):
        gaze_indices = np.flatnonzero(predictions.has_gaze)
        if not len(gaze_indices):
            continue
        sorted_indices = gaze_indices[predictions.targets[gaze_indices, 1].argsort()]
        selected_indices = sorted_indices[np.linspace(0, len(sorted_indices) - 1, COLUMN_COUNT).astype(int)].tolist()
        recording = predictions.recording
        images_by_index = {index: pixels for index, pixels in recording.iter_images() if index in selected_indices}
        real_images = [images_by_index[index] for index in selected_indices]
        rotation_deg = predictions.geometry.camera_rotation_deg
        rows[name] = _crop_right_eyes(engine, real_images, rotation_deg, recording.metadata.mirrored)

        height_px, width_px, _ = np.rot90(real_images[0], rotation_deg // 90).shape
        subject = SyntheticSubject(seed, predictions.geometry, (width_px, height_px), randomize_conditions=True)
        subject.position_mm[2] = np.median([face.head.distance_mm for face in predictions.faces if face])
        synthetic_images = (subject.render_frame(x, y) for x, y in predictions.targets[selected_indices])
        rows[f"rendered like {name}"] = _crop_right_eyes(engine, synthetic_images)
    return rows


def _crop_right_eyes(
    engine: Engine, frames: Iterable[np.ndarray], rotation_deg: int = 0, mirrored: bool = False
) -> list[np.ndarray]:
    images = [engine.load(pixels, rotation_deg, mirrored) for pixels in frames]
    faces = [(face.image, face.pose) for face in locate_primary_faces(engine, images) if face]
    if not faces:
        return []
    [crops] = build_model_inputs(engine, INPUTS[:1], faces)
    return list(engine.to_numpy(crops)[..., 0])
