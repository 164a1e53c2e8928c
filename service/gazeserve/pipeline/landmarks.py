"""Predicts the 468 MediaPipe Face Mesh landmarks of a face in a known ROI."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from gazeserve.inference.engine import AFFINE_LAST_ROW, CropTransform, Engine, ImagePyramid
from gazeserve.models.face_models import LANDMARK_MODEL
from gazeserve.pipeline.exposure import run_face_network
from gazeserve.pipeline.face_detection import ROI_SCALE
from gazeserve.pipeline.types import FaceRoi
from gazeserve.pipeline.virtual_camera import Homography, aim_at_region, build_homography

LANDMARK_COUNT = 468

# Landmark indices of the eye corners. The subject's right eye is on the left of an unmirrored image.
RIGHT_OUTER = 33
RIGHT_INNER = 133
LEFT_INNER = 362
LEFT_OUTER = 263

ImageRoi = tuple[ImagePyramid, FaceRoi]

_IDENTITY: Homography = ((1, 0, 0), (0, 1, 0), AFFINE_LAST_ROW)


class LandmarkPrediction(NamedTuple):
    """The landmarks of one face, with their bounding box and the ROI that encloses them."""

    landmarks: np.ndarray
    """(468, 3), in image pixels. Depth increases along the ray from the camera."""
    bounds_px: tuple[float, float, float, float]
    """Left, top, right, bottom."""
    roi: FaceRoi
    presence_logit: float
    """The network's confidence that the input ROI contains a face."""


def get_roi_transform(image: ImagePyramid, roi: FaceRoi, size_px: int) -> CropTransform:
    """Return the similarity transform that maps a square crop of `size_px` onto `roi`."""
    return CropTransform(image, np.array(_compute_similarity(roi, size_px)[:2]))


def find_landmarks(engine: Engine, image_rois: Sequence[ImageRoi]) -> list[np.ndarray | None]:
    """Return the (468, 3) landmarks in each ROI after a single pass, or None for an ROI without a face."""
    return [prediction.landmarks if prediction else None for prediction in predict_landmarks(engine, image_rois)]


def compute_face_roi(landmarks: np.ndarray) -> FaceRoi:
    """Return the ROI that encloses (468, 3) `landmarks`, rotated to the line between the outer eye corners."""
    points = landmarks[:, :2]
    eye_line = points[LEFT_OUTER] - points[RIGHT_OUTER]
    return _build_roi(points.min(0).tolist(), points.max(0).tolist(), eye_line.tolist(), _IDENTITY)


def predict_landmarks(engine: Engine, image_rois: Sequence[ImageRoi]) -> list[LandmarkPrediction | None]:
    """Return the prediction for each ROI, or None for an ROI without a face.

    The network sees a face that is off the optical axis through a virtual camera aimed at its ROI.
    """
    batches = batched(image_rois, engine.max_batch_size)
    return [prediction for batch in batches for prediction in _predict_batch(engine, batch)]


def _predict_batch(engine: Engine, image_rois: Sequence[ImageRoi]) -> list[LandmarkPrediction | None]:
    """Run one pass. The number of NumPy calls does not depend on the number of faces."""
    similarities = np.array([_compute_similarity(roi, LANDMARK_MODEL.size_px) for _, roi in image_rois])
    homographies = [_get_homography(image, roi) for image, roi in image_rois]
    matrices = np.array(homographies) @ similarities
    transforms = [
        CropTransform(image, matrix[:2] if homography is _IDENTITY else matrix)
        for (image, _), matrix, homography in zip(image_rois, matrices, homographies, strict=True)
    ]
    crop_points, logits = run_face_network(engine, LANDMARK_MODEL, transforms)

    # The last axis has the landmarks, so that the reductions read contiguous memory.
    crop_points = crop_points.reshape(-1, LANDMARK_COUNT, 3).transpose(0, 2, 1).astype(float, order="C")
    scales = [[roi.size_px / LANDMARK_MODEL.size_px] for _, roi in image_rois]
    depths = crop_points[:, 2] * scales
    crop_points[:, 2] = 1
    points = np.concatenate([similarities[:, :2], matrices], 1) @ crop_points  # virtual x, y; image x, y, divisor
    points[:, 2:4] /= points[:, 4:]
    points[:, 4] = depths
    eye_lines = (points[:, :2, LEFT_OUTER] - points[:, :2, RIGHT_OUTER]).tolist()
    rows = zip(points[:, :4].min(2).tolist(), points[:, :4].max(2).tolist(), logits.ravel().tolist(), strict=True)
    return [
        LandmarkPrediction(
            points[index, 2:].T,
            (minima[2], minima[3], maxima[2], maxima[3]),
            _build_roi(minima[:2], maxima[:2], eye_lines[index], homographies[index]),
            logit,
        )
        if logit > 0
        else None
        for index, (minima, maxima, logit) in enumerate(rows)
    ]


def _compute_similarity(roi: FaceRoi, size_px: int) -> Homography:
    roll_rad = math.radians(roi.roll_deg)
    scale = roi.size_px / size_px
    cos = scale * math.cos(roll_rad)
    sin = scale * math.sin(roll_rad)
    half_size_px = size_px / 2
    left_px = roi.x_px - half_size_px * (cos - sin)
    top_px = roi.y_px - half_size_px * (sin + cos)
    return (cos, -sin, left_px), (sin, cos, top_px), AFFINE_LAST_ROW


def _get_homography(image: ImagePyramid, roi: FaceRoi) -> Homography:
    """Return the map from virtual to image pixels that keeps the center of `roi`."""
    camera = aim_at_region(image, roi.x_px, roi.y_px, roi.size_px)
    center_px = (roi.x_px, roi.y_px)
    return build_homography(camera, center_px, center_px) if camera else _IDENTITY


def _build_roi(
    top_left: list[float], bottom_right: list[float], eye_line: list[float], homography: Homography
) -> FaceRoi:
    """Return the ROI of a bounding box in the virtual image. Only its center is mapped to the real one."""
    left, top = top_left
    right, bottom = bottom_right
    center = ((left + right) / 2, (top + bottom) / 2, 1)
    x, y, divisor = (math.sumprod(row, center) for row in homography)
    roll_deg = math.degrees(math.atan2(eye_line[1], eye_line[0]))
    return FaceRoi(x / divisor, y / divisor, max(right - left, bottom - top) * ROI_SCALE, roll_deg)
