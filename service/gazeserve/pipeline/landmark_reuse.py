"""Skips the landmark network for a tracked face whose eyes have not moved since its last landmarks, its keyframe.

The gaze model still reads the current frame. A saccade or a blink changes the eye patch, and so gets new landmarks.
"""

from collections.abc import Sequence

import cv2

from gazeserve.pipeline.eye_patches import EyePatches
from gazeserve.pipeline.face_search import FaceLandmarks, FaceSearch
from gazeserve.pipeline.types import LandmarkKeyframe

MAX_REUSE_COUNT = 3
# An eye patch may differ from its keyframe's as much as a shift by this many of its pixels would, each about 2 mm.
MAX_PATCH_SHIFT_PX = 0.3
SAME_FACE_DISTANCE = 0.15  # between ROI centers, in units of ROI size


def reuse_landmarks(
    search: FaceSearch, keyframes: Sequence[LandmarkKeyframe], eye_patches: EyePatches
) -> list[LandmarkKeyframe]:
    """Move each motionless face from the tracked ROIs of `search` to its faces, and return their keyframes."""
    reused_keyframes: list[LandmarkKeyframe] = []
    if search.full_detection:
        return reused_keyframes
    for keyframe in keyframes:
        patch = eye_patches.get(keyframe.patch_roi)
        if (
            patch is None
            or keyframe.reuse_count >= MAX_REUSE_COUNT
            or keyframe.frame_size_px != (search.image.width_px, search.image.height_px)
            or cv2.norm(patch, keyframe.patch, cv2.NORM_L2SQR) > keyframe.max_squared_difference
        ):
            continue
        other_rois = [
            roi for roi in search.tracked_rois if keyframe.roi.compute_center_distance(roi) > SAME_FACE_DISTANCE
        ]
        if len(other_rois) == len(search.tracked_rois) - 1:
            search.tracked_rois = other_rois
            search.faces.append(FaceLandmarks(keyframe.landmarks, keyframe.bounds_px, keyframe.roi, 0, detected=False))
            reused_keyframes.append(keyframe._replace(reuse_count=keyframe.reuse_count + 1))
    return reused_keyframes


def update_keyframes(
    search: FaceSearch, reused_keyframes: list[LandmarkKeyframe], eye_patches: EyePatches
) -> tuple[LandmarkKeyframe, ...]:
    """Return `reused_keyframes`, and a new keyframe for each other face of `search` that has an eye patch."""
    image = search.image
    if image.brightened or not eye_patches:  # Only the landmark pass meters a face's exposure.
        return ()
    keyframes = list(reused_keyframes)
    long_side_px = max(image.width_px, image.height_px)
    for face in search.faces:
        roi = face.roi
        if any(roi is keyframe.roi for keyframe in reused_keyframes):
            continue
        normalized_roi = roi.scale_by(1 / long_side_px)
        patch_roi = min(eye_patches, key=normalized_roi.compute_center_distance)
        if normalized_roi.compute_center_distance(patch_roi) <= SAME_FACE_DISTANCE:
            patch = eye_patches[patch_roi]
            max_squared_difference = MAX_PATCH_SHIFT_PX**2 * cv2.norm(patch[:, 1:], patch[:, :-1], cv2.NORM_L2SQR)
            size_px = (image.width_px, image.height_px)
            keyframes.append(
                LandmarkKeyframe(face.landmarks, face.bounds_px, roi, size_px, patch_roi, patch, max_squared_difference)
            )
    return tuple(keyframes)
