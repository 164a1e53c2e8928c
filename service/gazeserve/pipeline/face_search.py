"""Finds the landmarks of each frame's faces: from tracked ROIs first, then with a cascade of detectors."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched
from typing import NamedTuple

import numpy as np

from gazeserve.inference.engine import CropTransform, Engine, ImagePyramid
from gazeserve.models.face_models import FULL_RANGE_DETECTOR, SHORT_RANGE_DETECTOR, FaceModel
from gazeserve.pipeline.exposure import has_shadows, sample_intensities
from gazeserve.pipeline.face_detection import (
    detect_faces,
    get_full_frame_transforms,
    get_tile_transforms,
    select_short_range_detector,
)
from gazeserve.pipeline.landmark_passes import predict_detected_landmarks, predict_tracked_landmarks
from gazeserve.pipeline.types import DetectionLevel, FaceRoi

SILHOUETTE_GAMMA = 2.5
EXTRA_CANDIDATE_COUNT = 2  # A detection may be a false positive, or may not be the largest face.
DUPLICATE_DISTANCE_THRESHOLD = 0.25  # A fraction of the ROI size.

StageObserver = Callable[[str, float], None]
"""Receives the name of a pipeline stage and its duration in seconds."""


class FaceLandmarks(NamedTuple):
    """A `LandmarkPrediction`, and whether a detector proposed its input ROI."""

    landmarks: np.ndarray
    bounds_px: tuple[float, float, float, float]
    roi: FaceRoi
    presence_logit: float
    detected: bool


@dataclass(slots=True)
class FaceSearch:
    """The options of the search in one image, as `Frame` documents them, and its result in `faces`."""

    image: ImagePyramid
    max_faces: int = 1
    tracked_rois: Sequence[FaceRoi] = ()
    full_detection: bool = False
    detection_level: DetectionLevel = DetectionLevel.ALL
    for_calibration: bool = True
    crop_invariant: bool = False
    """From the gaze model's manifest."""
    faces: list[FaceLandmarks] = field(default_factory=list)

    @property
    def needs_precise_landmarks(self) -> bool:
        """Whether a detected face gets two landmark passes. In a stream, they set the bias of the tracked frames."""
        return self.for_calibration or not self.crop_invariant or bool(self.tracked_rois)


_Proposal = tuple[FaceSearch, FaceRoi]


class CascadeStage(NamedTuple):
    """One detector pass, which runs on the frames that still have fewer than `max_faces` faces."""

    level: DetectionLevel
    select_detector: Callable[[FaceSearch], FaceModel | None]
    """Returns None for a search that skips the stage."""
    get_transforms: Callable[[ImagePyramid, FaceModel], list[CropTransform]] = get_full_frame_transforms
    gamma: float = 1.0


def _select_near_detector(search: FaceSearch) -> FaceModel:
    # A landscape variant's detections differ slightly, which only a crop-invariant gaze model tolerates.
    return select_short_range_detector(search.image) if search.crop_invariant else SHORT_RANGE_DETECTOR


def _select_far_detector(_: FaceSearch) -> FaceModel:
    return FULL_RANGE_DETECTOR


def _select_padded_detector(search: FaceSearch) -> FaceModel | None:
    """A landscape variant has no padding around the frame, and so misses some faces that the frame's edge cuts."""
    has_run = _select_near_detector(search) is SHORT_RANGE_DETECTOR
    return None if has_run or search.faces else SHORT_RANGE_DETECTOR


DETECTION_CASCADE = (
    CascadeStage(DetectionLevel.NEAR, _select_near_detector),
    CascadeStage(DetectionLevel.FAR, _select_far_detector),
    CascadeStage(DetectionLevel.TILED, _select_far_detector, get_tile_transforms),
    # The next two stages find a face in the shadows of an otherwise bright frame.
    CascadeStage(DetectionLevel.TILED, _select_near_detector, gamma=SILHOUETTE_GAMMA),
    CascadeStage(DetectionLevel.TILED, _select_far_detector, gamma=SILHOUETTE_GAMMA),
    CascadeStage(DetectionLevel.ALL, _select_padded_detector),
)


@contextmanager
def measure_stage(observe: StageObserver | None, stage: str) -> Iterator[None]:
    """Report the duration of the `with` block to `observe`, unless the block raises."""
    start_s = time.perf_counter()
    yield
    if observe:
        observe(stage, time.perf_counter() - start_s)


def find_faces(engine: Engine, searches: Sequence[FaceSearch], observe: StageObserver | None = None) -> None:
    """Fill the `faces` of each search, by descending size."""
    tracked = [(search, roi) for search in searches if not search.full_detection for roi in search.tracked_rois]
    _refine_landmarks(engine, tracked, observe, detected=False)

    for stage in DETECTION_CASCADE:
        pending = [
            search
            for search in searches
            if len(search.faces) < search.max_faces and stage.level <= search.detection_level
        ]
        if not pending:
            break
        _run_cascade_stage(engine, stage, pending, observe)

    undetected = [
        (search, roi)
        for search in searches
        if search.full_detection
        for roi in _select_new_rois(search, search.tracked_rois)
    ]
    _refine_landmarks(engine, undetected, observe, detected=False)
    for search in searches:
        search.faces.sort(key=lambda face: -face.roi.size_px)
        if not search.full_detection:
            del search.faces[search.max_faces :]


def _run_cascade_stage(
    engine: Engine, stage: CascadeStage, searches: list[FaceSearch], observe: StageObserver | None
) -> None:
    if stage.gamma != 1:
        searches = [search for search in searches if search.image.may_brighten and not search.faces]
        sample_intensities(engine, [search.image for search in searches])
        searches = [search for search in searches if has_shadows(search.image)]
    crops_by_detector: dict[FaceModel, list[tuple[FaceSearch, CropTransform]]] = defaultdict(list)
    for search in searches:
        if detector := stage.select_detector(search):
            transforms = stage.get_transforms(search.image, detector)
            crops_by_detector[detector] += [(search, transform) for transform in transforms]
    if not any(crops_by_detector.values()):
        return
    rois_by_search: dict[int, list[FaceRoi]] = {id(search): [] for search in searches}
    with measure_stage(observe, "detect"):
        for detector, crops in crops_by_detector.items():
            for batch in batched(crops, engine.max_batch_size):
                results = detect_faces(engine, detector, [transform for _, transform in batch], stage.gamma)
                for (search, _), rois in zip(batch, results, strict=True):
                    rois_by_search[id(search)] += rois
    proposals = [(search, roi) for search in searches for roi in _select_new_rois(search, rois_by_search[id(search)])]
    _refine_landmarks(engine, proposals, observe, detected=True)


def _refine_landmarks(
    engine: Engine, proposals: list[_Proposal], observe: StageObserver | None, *, detected: bool
) -> None:
    """Predict landmarks in each proposed ROI, and add each new face to its search."""
    if not proposals:
        return
    image_rois = [(search.image, roi) for search, roi in proposals]
    with measure_stage(observe, "landmarks"):
        if detected:
            precise_flags = [search.needs_precise_landmarks for search, _ in proposals]
            predictions = predict_detected_landmarks(engine, image_rois, precise_flags)
        else:
            predictions = predict_tracked_landmarks(engine, image_rois)
    for (search, _), prediction in zip(proposals, predictions, strict=True):
        if prediction and not any(_is_duplicate(prediction.roi, other.roi) for other in search.faces):
            search.faces.append(FaceLandmarks(*prediction, detected))


def _select_new_rois(search: FaceSearch, rois: Sequence[FaceRoi]) -> list[FaceRoi]:
    """Return the largest of `rois` that duplicate neither each other nor a face that `search` already has."""
    selected = [face.roi for face in search.faces]
    max_count = search.max_faces + EXTRA_CANDIDATE_COUNT
    for roi in sorted(rois, key=lambda roi: -roi.size_px):
        if len(selected) < max_count and not any(_is_duplicate(roi, other) for other in selected):
            selected.append(roi)
    return selected[len(search.faces) :]


def _is_duplicate(roi: FaceRoi, other: FaceRoi) -> bool:
    distance_px = math.hypot(roi.x_px - other.x_px, roi.y_px - other.y_px)
    return distance_px < DUPLICATE_DISTANCE_THRESHOLD * max(roi.size_px, other.size_px)
