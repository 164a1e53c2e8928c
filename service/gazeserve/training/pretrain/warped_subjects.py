"""Redirects the gaze of a photograph by warping it, so that real eyes appear in training with varied labels.

With the photographs' own label, (0, 0), alone, a network learns that real eyes always look at the camera.
"""

import cv2
import numpy as np

from gazeserve.training.pretrain.patch_format import (
    BACKGROUNDS_PER_SUBJECT,
    FRAMES_PER_SUBJECT,
    PATCH_MM_PER_PX,
    PATCH_SIZE_PX,
    encode_patches,
    to_luma,
)
from gazeserve.training.synthetic.head_model import (
    ALBEDO_STEP_MM,
    LEFT_MM,
    LID_POINT_COUNT,
    TOP_MM,
    EyeShape,
    HeadModel,
    smoothstep,
)

MAX_GAZE_DEG = (17, 14)  # Larger rotations would expose parts of the eyeball that the photograph does not show.
IRIS_MM_PER_DEG = (0.183, 0.14)
BLINK_PROBABILITY = 0.06  # per frame
MIN_BACKGROUND_DISTANCE_MM = 20  # From a background patch's center to either iris.

_STEPS_MM = (np.arange(PATCH_SIZE_PX, dtype=np.float32) + 0.5 - PATCH_SIZE_PX / 2) * PATCH_MM_PER_PX


def warp_subject(rng: np.random.Generator, head: HeadModel, record: np.void) -> None:
    """Fill the frames of `record`, a `SUBJECT_DTYPE`, with warps of the photograph that `head` was fitted to."""
    luma = to_luma(head.albedo)
    lid_mm_per_deg = rng.uniform((0.14, 0.05), (0.21, 0.1))
    skin_mm_per_deg = rng.uniform((0.01, 0.03), (0.04, 0.065))
    record["is_photograph"] = True
    record["skin_reflectance"] = to_luma(head.skin_albedo)
    record["head_deg"] = head.pose_deg
    record["gaze_deg"] = rng.uniform(-1, 1, (FRAMES_PER_SUBJECT, 2)) * MAX_GAZE_DEG
    for index, gaze_deg in enumerate(record["gaze_deg"]):
        # Positive yaw moves the iris toward the image's left, and positive pitch moves it up.
        iris_shift_mm = -gaze_deg * IRIS_MM_PER_DEG
        skin_shift_mm = -gaze_deg * skin_mm_per_deg
        # The lids also vary on their own, so that an undistorted eye does not imply a gaze of (0, 0).
        lid_shifts_mm = -gaze_deg[1] * lid_mm_per_deg + rng.normal(0, (0.25, 0.2))
        blink = record["blink"][index] = min(rng.uniform(0.4, 1.3), 1) * (rng.random() < BLINK_PROBABILITY)
        patches = []
        for side, eye in enumerate(head.eyes):
            center_mm = np.array([np.mean(eye.corners_x_mm), eye.upper_y_mm[[0, -1]].mean()])
            opening_mm = np.max(eye.lower_y_mm - eye.upper_y_mm) + lid_shifts_mm[1] - lid_shifts_mm[0]
            eye_lid_shifts_mm = np.add(lid_shifts_mm, (blink * opening_mm, 0))
            patches.append(_warp_eye(luma, eye, center_mm, iris_shift_mm, skin_shift_mm, eye_lid_shifts_mm))
            record["iris_mm"][index, side] = (eye.iris_mm + iris_shift_mm - center_mm) * (1 - 2 * side, 1)
        record["eyes"][index] = encode_patches(np.stack([patches[0], patches[1][:, ::-1]]))


def sample_backgrounds(rng: np.random.Generator, head: HeadModel) -> np.ndarray:
    """Return `BACKGROUNDS_PER_SUBJECT` uint8 patches of `head` that have no eye near their center."""
    luma = to_luma(head.albedo)
    patches: list[np.ndarray] = []
    while len(patches) < BACKGROUNDS_PER_SUBJECT:
        center_mm = rng.normal((0, 25), (40, 50))
        if min(np.hypot(*(center_mm - eye.iris_mm)) for eye in head.eyes) > MIN_BACKGROUND_DISTANCE_MM:
            x_mm, y_mm = np.meshgrid(center_mm[0] + _STEPS_MM, center_mm[1] + _STEPS_MM)
            patch = _sample_texture(luma, x_mm, y_mm)
            patches.append(encode_patches(patch[::-1] if rng.random() < 0.5 else patch))
    return np.stack(patches)


def _sample_texture(luma: np.ndarray, x_mm: np.ndarray, y_mm: np.ndarray) -> np.ndarray:
    columns = ((x_mm - LEFT_MM) / ALBEDO_STEP_MM).astype(np.float32)
    rows = ((y_mm - TOP_MM) / ALBEDO_STEP_MM).astype(np.float32)
    return cv2.remap(luma, columns, rows, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def _warp_eye(
    luma: np.ndarray,
    eye: EyeShape,
    center_mm: np.ndarray,
    iris_shift_mm: np.ndarray,
    skin_shift_mm: np.ndarray,
    lid_shifts_mm: np.ndarray,
) -> np.ndarray:
    """Composite two layers by inverse warping: the eyeball, shifted rigidly around the iris, under the moved lids."""
    min_x, max_x = eye.corners_x_mm
    lid_x = np.linspace(min_x, max_x, LID_POINT_COUNT)
    x, y = np.meshgrid(center_mm[0] + _STEPS_MM, center_mm[1] + _STEPS_MM)
    proximity = smoothstep(1.25 - np.hypot((x - center_mm[0]) / 24, (y - center_mm[1]) / 21))
    x = x - skin_shift_mm[0] * proximity
    y = y - skin_shift_mm[1] * proximity

    upper_y = np.interp(x, lid_x, eye.upper_y_mm)
    lower_y = np.interp(x, lid_x, eye.lower_y_mm)
    opening_fraction = np.maximum(lower_y - upper_y, 0) / np.max(eye.lower_y_mm - eye.upper_y_mm)
    upper_shift, lower_shift = ((shift_mm - skin_shift_mm[1]) * opening_fraction for shift_mm in lid_shifts_mm)
    above_mm = upper_y + upper_shift - y
    below_mm = y - lower_y - lower_shift
    # A lowered lid stretches the skin above it. The falloff grows with the shift, so that the warp never folds.
    upper_falloff = 1 - smoothstep(above_mm / (8 + 1.5 * np.maximum(upper_shift, 0)))
    lower_falloff = 1 - smoothstep(below_mm / 12)
    lid_shift = np.where(above_mm > below_mm, upper_shift * upper_falloff, lower_shift * lower_falloff)
    skin = _sample_texture(luma, x, y - lid_shift)

    shift_x, shift_y = iris_shift_mm - skin_shift_mm
    iris_x = np.clip(eye.iris_mm[0] + np.array([-6.3, 6.3]), min_x + 0.5, max_x - 0.5)
    moved_iris_x = np.clip(iris_x + shift_x, min_x + 0.1, max_x - 0.1)
    source_x = np.interp(x, [min_x, *moved_iris_x, max_x], [min_x, *iris_x, max_x])
    source_upper_y = np.interp(source_x, lid_x, eye.upper_y_mm)
    source_lower_y = np.interp(source_x, lid_x, eye.lower_y_mm)
    source_y = np.clip(y - shift_y * opening_fraction, source_upper_y + 0.2, source_lower_y - 0.7)
    eyeball = _sample_texture(luma, source_x, source_y)
    alpha = smoothstep(-np.maximum(above_mm, below_mm) / 0.8)
    patch: np.ndarray = skin + alpha * (eyeball - skin)
    return patch
