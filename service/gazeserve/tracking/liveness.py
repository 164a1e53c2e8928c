"""Liveness detection: tells a person from a poster or painting by how the face changes over time.

A partial occlusion moves a poster's landmarks and gaze further than a still person's ever move, so these are
sufficient only for a large displacement. Otherwise the pixels of both eyes must change too: an occluder changes one
eye, or replaces it completely, and normalized cross-correlation (NCC) is invariant to lighting.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from gazeserve.pipeline.eye_patches import PATCH_HEIGHT_PX, PATCH_WIDTH_PX
from gazeserve.pipeline.types import Face, FaceRoi

HOLD_TIMEOUT_MS = 10_000  # after this long without evidence, counting waits for the next evidence
STATIC_TIMEOUT_MS = 30_000
MAX_STEP_MS = 2000
SAMPLE_INTERVAL_MS = 90
BLOCK_SAMPLE_COUNT = 3  # a block is the median of this many consecutive samples
MAX_REFERENCE_BLOCKS = 32

# In units of ROI size.
LARGE_DISPLACEMENT = 0.3
LARGE_UNREADABLE_DISPLACEMENT = 0.6  # an occluder can show one half of a poster, and then the other
SMALL_DISPLACEMENT = 0.015
MAX_ANCHOR_DISTANCE = 0.1

MIN_GAZE_CHANGE_DEG = 3.0

# An eye's dissimilarity is 1 - NCC.
MIN_DISSIMILARITY = 0.02
NOISE_FACTOR = 2.0  # times the dissimilarity of consecutive samples, which is added to MIN_DISSIMILARITY
OCCLUDED_DISSIMILARITY = 0.75
# A video codec's noise drifts slowly, so consecutive samples underestimate it. Unlike motion, it is no translation.
MAX_CODEC_DISSIMILARITY = 0.15
MIN_TRANSLATION_FRACTION = 0.12
MIN_BLINK_DISSIMILARITY = 0.04
MIN_BLINK_SYMMETRY = 0.4  # the ratio of the two eyes' dissimilarities

_EYE_WIDTH_PX = PATCH_WIDTH_PX // 2
_ROWS, _COLUMNS = np.indices((PATCH_HEIGHT_PX, _EYE_WIDTH_PX)).reshape(2, -1)
_PLANE_BASIS = np.linalg.qr(np.column_stack([np.ones(len(_ROWS)), _ROWS, _COLUMNS]))[0]


class _Sample(NamedTuple):
    patch: np.ndarray
    measurements: tuple[float, float, float, float, float]
    """The ROI's x and y in units of the anchor's size, gaze yaw and pitch (NaN if none), and 1 for closed eyes."""


class _Block(NamedTuple):
    """The median of consecutive samples."""

    eyes: np.ndarray
    """`(2, pixels)`: a unit vector for each eye."""
    noise: np.ndarray
    """`(2,)`: each eye's lowest dissimilarity between consecutive samples."""
    measurements: np.ndarray


class LivenessDetector:
    """The liveness of one tracked face. ROIs are normalized by the frame's longer side."""

    def __init__(self, roi: FaceRoi, is_live: bool = False) -> None:
        self.anchor_roi = roi
        """The fixed position at which the eye patch is cropped."""
        self.is_live = is_live
        """Whether the face has shown evidence of liveness, and has not been static since."""
        self.idle_ms = 0.0
        """For how long the face has been observed since the last evidence, or since it appeared."""
        self._origin_roi = roi
        self._is_origin_readable = True
        self._was_displaced = False
        self._previous_patch: np.ndarray | None = None
        self._since_sample_ms = 0.0
        self._samples: list[_Sample] = []
        self._references: deque[_Block] = deque(maxlen=MAX_REFERENCE_BLOCKS)

    @property
    def is_static(self) -> bool:
        """Whether the face is a poster or painting."""
        return self.idle_ms > STATIC_TIMEOUT_MS

    @property
    def is_recently_live(self) -> bool:
        """Whether the face has shown evidence within `HOLD_TIMEOUT_MS`."""
        return self.is_live and self.idle_ms <= HOLD_TIMEOUT_MS

    def is_repeated(self, eye_patch: np.ndarray | None) -> bool:
        """Return whether `eye_patch` equals the one of the last `update`."""
        previous_patch = self._previous_patch
        return eye_patch is not None and previous_patch is not None and np.array_equal(eye_patch, previous_patch)

    def update(self, face: Face, roi: FaceRoi, eye_patch: np.ndarray | None, step_ms: float) -> None:
        """Record an observation `step_ms` after the previous one. `eye_patch` was cropped at `anchor_roi`."""
        self.idle_ms += min(step_ms, MAX_STEP_MS)
        self._since_sample_ms += step_ms
        self._previous_patch = eye_patch
        # A half-hidden face has a smaller, shifted ROI, so the displacement is in units of the larger of the two.
        displacement = min(self._origin_roi.compute_center_distance(roi), roi.compute_center_distance(self._origin_roi))
        if roi is self._origin_roi:
            self._is_origin_readable = face.status == "ok"
        is_readable = self._is_origin_readable and face.status == "ok"
        is_displaced = displacement > (LARGE_DISPLACEMENT if is_readable else LARGE_UNREADABLE_DISPLACEMENT)
        has_evidence = is_displaced and self._was_displaced
        self._was_displaced = is_displaced and not has_evidence
        if eye_patch is not None and face.status == "eyes_closed":
            has_evidence = has_evidence or self._is_blink(eye_patch)
        if eye_patch is not None and not has_evidence and self._since_sample_ms >= SAMPLE_INTERVAL_MS:
            self._since_sample_ms = 0
            has_evidence = self._add_sample(face, roi, eye_patch)
        if has_evidence:
            self.is_live = True
            self.idle_ms = 0
            self._origin_roi = roi
            self._is_origin_readable = face.status == "ok"
        elif self.is_static:
            self.is_live = False
        if has_evidence or self.anchor_roi.compute_center_distance(roi) > MAX_ANCHOR_DISTANCE:
            self.anchor_roi = roi
            self._samples.clear()
            self._references.clear()

    def _is_blink(self, eye_patch: np.ndarray) -> bool:
        """Return whether both eyes of a frame with closed eyes differ alike from the last block. It needs no median."""
        if not self._references:
            return False
        reference_eyes, noise, _ = self._references[-1]
        dissimilarity = 1 - (reference_eyes * _normalize_eyes(eye_patch[None])[0]).sum(axis=-1)
        threshold = np.maximum(MIN_BLINK_DISSIMILARITY + NOISE_FACTOR * noise, MIN_BLINK_SYMMETRY * dissimilarity.max())
        return bool((dissimilarity > threshold).all())

    def _add_sample(self, face: Face, roi: FaceRoi, eye_patch: np.ndarray) -> bool:
        """Return whether the sample completes a block that differs from an earlier one as a live face does."""
        size = self.anchor_roi.size_px
        yaw_deg, pitch_deg = (face.gaze.yaw_deg, face.gaze.pitch_deg) if face.gaze else (np.nan, np.nan)
        measurements = (roi.x_px / size, roi.y_px / size, yaw_deg, pitch_deg, float(face.status == "eyes_closed"))
        self._samples.append(_Sample(eye_patch, measurements))
        if len(self._samples) < BLOCK_SAMPLE_COUNT:
            return False
        sample_eyes = _normalize_eyes(np.array([sample.patch for sample in self._samples]))
        noise = (1 - (sample_eyes[1:] * sample_eyes[:-1]).sum(axis=-1)).min(axis=0)
        eyes = _normalize_vectors(np.sort(sample_eyes, axis=0)[BLOCK_SAMPLE_COUNT // 2])
        medians = np.sort([sample.measurements for sample in self._samples], axis=0)[BLOCK_SAMPLE_COUNT // 2]
        self._samples.clear()
        has_evidence = bool(self._references) and self._differs_from_reference(eyes, noise, medians)
        self._references.append(_Block(eyes, noise, medians))
        return has_evidence

    def _differs_from_reference(self, eyes: np.ndarray, noise: np.ndarray, measurements: np.ndarray) -> bool:
        reference_eyes, reference_noise, reference_measurements = map(np.array, zip(*self._references, strict=True))
        dissimilarity = 1 - (reference_eyes * eyes).sum(axis=-1)
        threshold = MIN_DISSIMILARITY + NOISE_FACTOR * (noise + reference_noise) / 2
        have_pixels_changed = ((dissimilarity > threshold) & (dissimilarity < OCCLUDED_DISSIMILARITY)).all(axis=1)
        x_change, y_change, yaw_change_deg, pitch_change_deg, eyelid_change = (reference_measurements - measurements).T
        has_face_changed = (
            (np.hypot(x_change, y_change) > SMALL_DISPLACEMENT)
            | (np.hypot(yaw_change_deg, pitch_change_deg) > MIN_GAZE_CHANGE_DEG)
            | (eyelid_change != 0)
        )
        return any(
            dissimilarity[index].min() > MAX_CODEC_DISSIMILARITY
            or _compute_translation_fraction(reference_eyes[index], eyes) > MIN_TRANSLATION_FRACTION
            for index in np.flatnonzero(have_pixels_changed & has_face_changed)
        )


def _compute_translation_fraction(first_eyes: np.ndarray, second_eyes: np.ndarray) -> float:
    """Return the fraction of the squared difference that one translation of both eyes explains (Lucas-Kanade)."""
    mean_eyes = (first_eyes + second_eyes).reshape(2, PATCH_HEIGHT_PX, _EYE_WIDTH_PX) / 2
    gradients = np.column_stack([gradient.ravel() for gradient in np.gradient(mean_eyes, axis=(1, 2))])
    difference = (second_eyes - first_eyes).ravel()
    explained = gradients @ np.linalg.lstsq(gradients, difference)[0]
    return float(explained @ explained / (difference @ difference))


def _normalize_eyes(patches: np.ndarray) -> np.ndarray:
    """Split `(N, height, width)` patches into `(N, 2, pixels)` unit vectors, without their linear shading."""
    eyes = patches.reshape(-1, PATCH_HEIGHT_PX, 2, _EYE_WIDTH_PX).transpose(0, 2, 1, 3).reshape(len(patches), 2, -1)
    return _normalize_vectors(eyes - eyes @ _PLANE_BASIS @ _PLANE_BASIS.T)


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    unit_vectors: np.ndarray = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)
    return unit_vectors
