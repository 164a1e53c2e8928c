"""The checks that a face must pass to get a gaze. Serving and training apply the same ones."""

from gazeserve.inference.engine import ImagePyramid
from gazeserve.pipeline.head_pose import FacePose
from gazeserve.pipeline.quality_hints import MAX_MM_PER_PX, EyeLighting, EyeVisibility
from gazeserve.schemas.face import FrameStatus

EYES_CLOSED_THRESHOLD = 0.5
# Clipped highlights over both eyes are strong evidence of reflections, so little is needed from the model.
GLARE_OCCLUSION_THRESHOLD = 0.1
COVERED_EYE_THRESHOLD = 0.9
UPSIDE_DOWN_ROLL_DEG = 135


def is_inside_frame(image: ImagePyramid, pose: FacePose) -> bool:
    """Return whether both eyes and the face center are in `image`. Landmarks outside it are extrapolated."""
    return all(0 < x < image.width_px and 0 < y < image.height_px for x, y in pose.anchors_px.values())


def has_sufficient_resolution(pose: FacePose) -> bool:
    """Return whether the eyes span enough pixels for gaze estimation. Otherwise the status is `too_far`."""
    return pose.mm_per_px <= MAX_MM_PER_PX


def is_upside_down(pose: FacePose) -> bool:
    """Return whether the face is inverted. The camera then is too, so a gaze would map to the wrong screen point."""
    return abs(pose.head.roll_deg) > UPSIDE_DOWN_ROLL_DEG


def has_covered_eye(visibility: EyeVisibility) -> bool:
    """Return whether an eye is certainly covered, in which case only a calibrated gaze is reliable.

    Each eye's own bias is about 4 degrees, and is mirrored in the other eye, so it cancels only when both are read.
    """
    return visibility.either_occluded_probability > COVERED_EYE_THRESHOLD


def classify_eye_state(lighting: EyeLighting, visibility: EyeVisibility, closed_probability: float) -> FrameStatus:
    """Return the status of a face with a prediction: `too_dark`, `eyes_hidden`, `eyes_closed` or `ok`."""
    if lighting.black or (lighting.dim and visibility.is_hidden):
        return "too_dark"
    if visibility.is_hidden:  # first, because `closed_probability` is also high for occluded eyes
        return "eyes_hidden"
    if lighting.glare_on_both_eyes and visibility.either_occluded_probability > GLARE_OCCLUSION_THRESHOLD:
        return "eyes_hidden"
    return "eyes_closed" if closed_probability > EYES_CLOSED_THRESHOLD else "ok"
