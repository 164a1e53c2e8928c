"""Angular error on photographs of people who look into the camera: overall, by skin tone and by eye size."""

from pathlib import Path

import cv2
import numpy as np

from gazeserve.pipeline.pipeline import Pipeline
from gazeserve.pipeline.types import Face, Frame
from gazeserve.recordings.reader import iter_frames
from gazeserve.schemas.face import BoundingBox
from gazeserve.training.evaluation.metrics import MetricsDict, compute_portrait_metrics
from gazeserve.training.evaluation.predictions import predict_primary_face
from gazeserve.training.synthetic.photographs import list_photographs

FACE_TO_EYE_WIDTH_RATIO = 5.0
DOWNSCALED_EYE_WIDTHS_PX = (28, 20, 14)
SKIN_TONE_GROUPS = ("darkest third", "middle third", "lightest third")


def evaluate_portraits(pipeline: Pipeline, model: str, directory: Path) -> dict[str, MetricsDict]:
    """Return the portrait metrics by group: all photographs, skin tone terciles, and downscaled copies.

    Skin tone is the median intensity of the center of the face, so it is comparable only under equal lighting.
    """
    faces = []
    skin_tones = {}
    downscaled_faces: dict[int, list[Face | None]] = {width_px: [] for width_px in DOWNSCALED_EYE_WIDTHS_PX}
    for index, path in enumerate(list_photographs(directory)):
        pixels = next(iter_frames(path))
        face = predict_primary_face(pipeline, Frame(pixels, model))
        faces.append(face)
        if face is None:
            continue
        skin_tones[index] = _measure_skin_tone(pixels, face.box)
        for eye_width_px, group in downscaled_faces.items():
            scale = eye_width_px * FACE_TO_EYE_WIDTH_RATIO / face.box.width_px
            if scale < 1:
                downscaled_pixels = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
                group.append(predict_primary_face(pipeline, Frame(downscaled_pixels, model)))

    groups = {"everyone": faces}
    terciles = np.array_split(sorted(skin_tones, key=skin_tones.__getitem__), len(SKIN_TONE_GROUPS))
    for name, indices in zip(SKIN_TONE_GROUPS, terciles, strict=True):
        groups[name] = [faces[index] for index in indices]
    for eye_width_px, group in downscaled_faces.items():
        groups[f"shrunk to eyes of {eye_width_px} px"] = group
    return {name: compute_portrait_metrics(group) for name, group in groups.items() if group}


def _measure_skin_tone(pixels: np.ndarray, box: BoundingBox) -> float:
    top = max(box.y_px + box.height_px // 3, 0)
    left = max(box.x_px + box.width_px // 5, 0)
    return float(np.median(pixels[top : top + box.height_px // 4, left : left + 3 * box.width_px // 5]))
