"""Decides when the landmark network runs again on a face: if its ROI was far off, or may have been upside down."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gazeserve.inference.engine import Engine
from gazeserve.pipeline.landmarks import ImageRoi, LandmarkPrediction, predict_landmarks
from gazeserve.pipeline.types import FaceRoi, RoiOffset

# Landmarks are biased toward their input ROI. A pass is repeated if their own ROI is farther than this from the
# expected one. Up to `MAX_TRACKED_DISTANCE`, the eyes are within about 1 mm of where more passes would put them.
MAX_DETECTED_DISTANCE = 0.25
MAX_TRACKED_DISTANCE = 0.12
MAX_ROI_ROLL_DEG = 10
MAX_TRACKED_PASSES = 3
# The network fits an upright face to an inverted one too, but with a presence logit under 11. A clear face has over 20.
CONFIDENT_LOGIT = 12
ROTATED_LOGIT_MARGIN = 3


def predict_detected_landmarks(
    engine: Engine, image_rois: Sequence[ImageRoi], precise_flags: Sequence[bool]
) -> list[LandmarkPrediction | None]:
    """Predict the landmarks in each detected ROI, and again in their own ROI if one pass is too imprecise.

    A face with a flag in `precise_flags` always gets both passes, and so does a dim one, whose detection is noisy.
    """
    inputs = list(image_rois)
    predictions = predict_landmarks(engine, inputs)
    repeated_indices = []
    for index, ((image, roi), prediction) in enumerate(zip(image_rois, predictions, strict=True)):
        if prediction and (
            precise_flags[index] or image.brightened or _exceeds_tolerance(roi, prediction.roi, MAX_DETECTED_DISTANCE)
        ):
            inputs[index] = (image, prediction.roi)
            repeated_indices.append(index)
    repeated = predict_landmarks(engine, [inputs[index] for index in repeated_indices])
    for index, prediction in zip(repeated_indices, repeated, strict=True):
        predictions[index] = prediction
    predictions = [
        prediction and _set_input_offset(prediction, prediction.roi.compute_offset(input_roi))
        for prediction, (_, input_roi) in zip(predictions, inputs, strict=True)
    ]
    _refit_inverted_faces(engine, image_rois, predictions)
    return predictions


def predict_tracked_landmarks(engine: Engine, image_rois: Sequence[ImageRoi]) -> list[LandmarkPrediction | None]:
    """Predict the landmarks of each tracked ROI, and again for as long as the face has moved too far from it.

    The input keeps the `input_offset` of the last detection, so that the landmarks have a detected face's bias.
    """
    predictions: list[LandmarkPrediction | None] = [None] * len(image_rois)
    pending = dict(enumerate(image_rois))
    for _ in range(MAX_TRACKED_PASSES):
        inputs = [(image, roi.apply_input_offset()) for image, roi in pending.values()]
        for index, prediction in zip(list(pending), predict_landmarks(engine, inputs), strict=True):
            image, roi = pending.pop(index)
            prediction = predictions[index] = prediction and _set_input_offset(prediction, roi.input_offset)
            if prediction and _exceeds_tolerance(roi, prediction.roi, MAX_TRACKED_DISTANCE):
                pending[index] = (image, prediction.roi)
        if not pending:
            break
    return predictions


def _set_input_offset(prediction: LandmarkPrediction, offset: RoiOffset) -> LandmarkPrediction:
    landmarks, bounds_px, roi, presence_logit = prediction
    offset_roi = FaceRoi(roi.x_px, roi.y_px, roi.size_px, roi.roll_deg, offset)
    return LandmarkPrediction(landmarks, bounds_px, offset_roi, presence_logit)


def _refit_inverted_faces(
    engine: Engine, image_rois: Sequence[ImageRoi], predictions: list[LandmarkPrediction | None]
) -> None:
    """Replace each missing or low-confidence prediction by a confident one from its ROI rotated by 180 degrees."""
    rotated_rois = {}
    for index, ((image, input_roi), prediction) in enumerate(zip(image_rois, predictions, strict=True)):
        if not prediction or prediction.presence_logit < CONFIDENT_LOGIT:
            roi = prediction.roi if prediction else input_roi
            rotated_rois[index] = (image, replace(roi, roll_deg=roi.roll_deg + 180))
    for index, rotated in zip(rotated_rois, predict_landmarks(engine, list(rotated_rois.values())), strict=True):
        original = predictions[index]
        min_logit = max(CONFIDENT_LOGIT, original.presence_logit + ROTATED_LOGIT_MARGIN if original else 0)
        if rotated and rotated.presence_logit > min_logit:
            predictions[index] = rotated


def _exceeds_tolerance(input_roi: FaceRoi, output_roi: FaceRoi, max_distance: float) -> bool:
    roll_error_deg = math.remainder(output_roi.roll_deg - input_roi.roll_deg, 360)
    return output_roi.compute_distance(input_roi) > max_distance or abs(roll_error_deg) > MAX_ROI_ROLL_DEG
