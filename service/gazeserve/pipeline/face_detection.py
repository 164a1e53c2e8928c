"""Face detection with MediaPipe's short-range and full-range BlazeFace models, on full frames or tiles."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from gazeserve.inference.engine import CropTransform, Engine, ImagePyramid
from gazeserve.models.face_models import FULL_RANGE_DETECTOR, LANDSCAPE_DETECTORS, SHORT_RANGE_DETECTOR, FaceModel
from gazeserve.pipeline.exposure import run_face_network
from gazeserve.pipeline.types import FaceRoi
from gazeserve.pipeline.virtual_camera import aim_at_region

TILE_PX = 640  # The full-range detector finds a 40 px face in a tile of this size.
TILE_OVERLAP = 0.15
TILES_PER_LONG_SIDE = 3  # Larger frames get larger tiles, which bounds the cost of detection.
ROI_SCALE = 1.5
NMS_IOU_THRESHOLD = 0.3
KEYPOINT_COUNT = 2  # The eyes, which are the first two of the detector's six keypoints.

# Per feature map: (cells per row, anchors per cell).
_ANCHOR_GRIDS = {SHORT_RANGE_DETECTOR.stem: ((16, 2), (8, 6)), FULL_RANGE_DETECTOR.stem: ((48, 1),)}

_Candidate = list[float]
"""`[score, center_x, center_y, width, height]`, then x and y of the right and the left eye, all in crop pixels.

There are few candidates, so lists are faster than NumPy.
"""


def select_short_range_detector(image: ImagePyramid) -> FaceModel:
    """Return the smallest variant of the short-range detector whose input contains all of `image`."""
    variants = (
        variant for variant in LANDSCAPE_DETECTORS if image.height_px <= image.width_px * variant.height_fraction
    )
    return next(variants, SHORT_RANGE_DETECTOR)


def get_full_frame_transforms(image: ImagePyramid, detector: FaceModel) -> list[CropTransform]:
    """Return the single transform that letterboxes `image` into the input of `detector`."""
    size_px = max(image.width_px, image.height_px)
    left_px = (image.width_px - size_px) / 2
    top_px = (image.height_px - size_px * detector.height_fraction) / 2
    return [_get_scaling_transform(image, detector, left_px, top_px, size_px)]


def get_tile_transforms(image: ImagePyramid, detector: FaceModel) -> list[CropTransform]:
    """Return the transforms of overlapping square tiles that cover `image`, or none if it fits in one tile."""
    long_side_px = max(image.width_px, image.height_px)
    if long_side_px <= TILE_PX:
        return []
    size_px = max(TILE_PX, long_side_px / TILES_PER_LONG_SIDE)
    x_offsets_px = _compute_tile_offsets_px(image.width_px, size_px)
    y_offsets_px = _compute_tile_offsets_px(image.height_px, size_px)
    return [_get_scaling_transform(image, detector, x, y, size_px) for y in y_offsets_px for x in x_offsets_px]


def detect_faces(
    engine: Engine, detector: FaceModel, transforms: Sequence[CropTransform], gamma: float = 1.0
) -> list[list[FaceRoi]]:
    """Return the face ROIs in each crop, in image pixels and by descending confidence.

    A `gamma` above 1 brightens the crops of images that allow it.
    """
    boxes, logits = run_face_network(engine, detector, transforms, gamma)
    return [
        [_convert_to_roi(box, transform) for box in _apply_weighted_nms(candidates)]
        for transform, candidates in zip(transforms, _decode_candidates(detector, boxes, logits), strict=True)
    ]


def _get_scaling_transform(
    image: ImagePyramid, detector: FaceModel, left_px: float, top_px: float, size_px: float
) -> CropTransform:
    scale = size_px / detector.size_px
    return CropTransform(image, np.array([[scale, 0, left_px], [0, scale, top_px]]))


def _compute_tile_offsets_px(side_px: int, tile_px: float) -> np.ndarray:
    max_offset_px = max(side_px - tile_px, 0)
    max_stride_px = tile_px * (1 - TILE_OVERLAP)
    return np.linspace(0, max_offset_px, math.ceil(max_offset_px / max_stride_px) + 1)


@cache
def _generate_anchors_px(detector: FaceModel) -> np.ndarray:
    """Return the (anchors, 8) origins of the detector's outputs: each SSD anchor's center, and zero for the size."""
    grids = []
    for cell_count, anchors_per_cell in _ANCHOR_GRIDS[detector.stem]:
        cells = np.indices((round(cell_count * detector.height_fraction), cell_count))[::-1].reshape(2, -1).T
        grids.append(np.repeat((cells + 0.5) / cell_count, anchors_per_cell, axis=0))
    anchors_px = np.tile(np.concatenate(grids) * detector.size_px, 2 + KEYPOINT_COUNT)
    anchors_px[:, 2:4] = 0
    return anchors_px


def _decode_candidates(detector: FaceModel, boxes: np.ndarray, logits: np.ndarray) -> list[list[_Candidate]]:
    """Return, for each crop, the boxes of the anchors whose score exceeds 0.5."""
    crop_indices, anchor_indices = (logits[..., 0] > 0).nonzero()
    anchors_px = _generate_anchors_px(detector)
    selected_boxes = boxes[crop_indices, anchor_indices, : anchors_px.shape[1]] + anchors_px[anchor_indices]
    selected_logits = logits[crop_indices, anchor_indices, 0].tolist()
    candidates: list[list[_Candidate]] = [[] for _ in range(len(logits))]
    for crop_index, box, logit in zip(crop_indices.tolist(), selected_boxes.tolist(), selected_logits, strict=True):
        candidates[crop_index].append([1 / (1 + math.exp(-logit)), *box])
    return candidates


def _apply_weighted_nms(candidates: list[_Candidate]) -> Iterator[list[float]]:
    """Weighted non-maximum suppression: yield the score-weighted mean of each cluster, without its score."""
    while candidates:
        best = max(candidates)
        best_x, best_y, best_width, best_height = best[1:5]
        cluster = []
        remaining = []
        for candidate in candidates:
            x, y, width, height = candidate[1:5]
            overlap_width = min(width, best_width, (width + best_width) / 2 - abs(x - best_x))
            overlap_height = min(height, best_height, (height + best_height) / 2 - abs(y - best_y))
            intersection = overlap_width * overlap_height if overlap_width > 0 and overlap_height > 0 else 0
            union = width * height + best_width * best_height - intersection
            if candidate is best or intersection > NMS_IOU_THRESHOLD * union:
                cluster.append(candidate)
            else:
                remaining.append(candidate)
        scores, *columns = zip(*cluster, strict=True)
        total_score = sum(scores)
        yield [math.sumprod(scores, column) / total_score for column in columns]
        candidates = remaining


def _convert_to_roi(box: list[float], transform: CropTransform) -> FaceRoi:
    """Convert `box` to image pixels, with the size and roll that a virtual camera aimed at it sees."""
    x, y, width, height, right_eye_x, right_eye_y, left_eye_x, left_eye_y = box
    (scale, _, left_px), (_, _, top_px) = transform.matrix.tolist()
    x_px = left_px + x * scale
    y_px = top_px + y * scale
    size = max(width, height, 1) * ROI_SCALE
    eye_dx = left_eye_x - right_eye_x
    eye_dy = left_eye_y - right_eye_y
    if camera := aim_at_region(transform.image, x_px, y_px, size * scale):
        eye_dx, eye_dy = camera.unproject_vector(eye_dx, eye_dy)
        size /= math.sqrt(camera.determinant)
    return FaceRoi(x_px, y_px, size * scale, math.degrees(math.atan2(eye_dy, eye_dx)))
