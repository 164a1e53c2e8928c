"""Head pose estimation from landmarks, and the normalized crop transforms that follow from it.

Data normalization: crops show the face as seen by a virtual camera that looks at the midpoint between the eyes, is
rolled so that the eyes are horizontal, and has a fixed resolution in millimeters per pixel.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from gazeserve.geometry import Vector, compute_focal_length_px, direction_to_angles
from gazeserve.inference.engine import ImagePyramid
from gazeserve.models.manifest import CropInput
from gazeserve.pipeline.landmarks import LANDMARK_COUNT, LEFT_INNER, LEFT_OUTER, RIGHT_INNER, RIGHT_OUTER
from gazeserve.pipeline.virtual_camera import (
    VirtualCamera,
    aim_virtual_camera,
    build_homography,
    compute_correction_weight,
)
from gazeserve.schemas.face import HeadPose

# Landmarks that are nearly invariant to expression: eye corners, temples and cheekbones.
_RIGHT_SIDE = [33, 133, 130, 226, 143, 116, 117, 118, 71, 68, 104, 111]
_LEFT_SIDE = [263, 362, 359, 446, 372, 345, 346, 347, 301, 298, 333, 340]
# Pitch comes from the ear-to-nose vector, which is less sensitive to smiles and to noise than the face plane is.
_EARS = [234, 454, 127, 356, 93, 323]
_NOSE = [1, 4, 5, 195, 197, 6]
_NOSE_BRIDGE = [6, 168, 197, 195]
# For the right eye, then the left: upper eyelid, lower eyelid, corners, eyelid crease, eyebrow.
_EYELID_GROUPS = [
    *([160, 159, 158], [144, 145, 153], [33, 133], [28, 27, 29], [52, 65, 53]),
    *([385, 386, 387], [380, 374, 373], [362, 263], [258, 257, 259], [282, 295, 283]),
]

MEAN_SPAN_MM = 100.0  # From _RIGHT_SIDE to _LEFT_SIDE, on a face whose outer eye corners are 90 mm apart.
MAX_CROP_SPANS = 3  # An upper bound of the size of a crop, in units of MEAN_SPAN_MM.
NEUTRAL_PITCH_DEG = 3.0  # The pitch of the ear-to-nose vector of a subject who faces the camera.
_NEUTRAL_PITCH_COS = math.cos(math.radians(NEUTRAL_PITCH_DEG))
_NEUTRAL_PITCH_SIN = math.sin(math.radians(NEUTRAL_PITCH_DEG))


def _build_mean_weights(indices: list[int]) -> np.ndarray:
    return np.bincount(indices, minlength=LANDMARK_COUNT) / len(indices)


# Each measurement is a linear combination of landmarks, so one matrix product computes all of them.
_MEASUREMENT_WEIGHTS = np.array(
    [
        # Vectors: lateral, ear-to-nose, and from the nose bridge to each eyelid group.
        _build_mean_weights(_LEFT_SIDE) - _build_mean_weights(_RIGHT_SIDE),
        _build_mean_weights(_NOSE) - _build_mean_weights(_EARS),
        *(_build_mean_weights(group) - _build_mean_weights(_NOSE_BRIDGE) for group in _EYELID_GROUPS),
        # Points: right eye, left eye, midpoint between the eyes, nose.
        _build_mean_weights([RIGHT_OUTER, RIGHT_INNER]),
        _build_mean_weights([LEFT_OUTER, LEFT_INNER]),
        _build_mean_weights([RIGHT_OUTER, RIGHT_INNER, LEFT_OUTER, LEFT_INNER]),
        _build_mean_weights(_NOSE),
    ]
)
_USED_INDICES = np.flatnonzero(_MEASUREMENT_WEIGHTS.any(0))
_USED_WEIGHTS = _MEASUREMENT_WEIGHTS[:, _USED_INDICES].T.copy()


@dataclass(frozen=True, slots=True)
class CameraIntrinsics:
    """The focal length and the principal point of a pinhole camera."""

    focal_px: float
    center_x_px: float
    center_y_px: float

    @classmethod
    def from_image(cls, image: ImagePyramid, fov_deg: float | None = None) -> Self:
        """Return intrinsics with the principal point at the center of `image`. `fov_deg` spans its longer side."""
        focal_px = compute_focal_length_px(image.width_px, image.height_px, fov_deg)
        return cls(focal_px, image.width_px / 2, image.height_px / 2)


@dataclass(frozen=True, slots=True)
class FacePose:
    """The head pose of one face, and the parameters of its data normalization."""

    head: HeadPose
    origin_mm: np.ndarray
    """(3,): the midpoint between the eyes, in camera coordinates."""
    normalization_rotation: np.ndarray
    """(3, 3): the roll from the virtual camera that looks at `origin_mm` to normalized crop coordinates."""
    normalized_head_deg: tuple[float, float]
    """The head's yaw and pitch in normalized crop coordinates."""
    lids_mm: np.ndarray
    """(2, 5): per eye, the distance of each eyelid group below the nose bridge, in head coordinates."""
    px_per_mm: np.ndarray
    """(2, 2): the linear map from millimeters along the crop's x and y axes to image pixels, between the eyes."""
    anchors_px: dict[str, tuple[float, float]]
    """The image position of the center of each crop, by `CropInput.kind`."""
    mm_per_px: float
    perspective: tuple[float, float] = (0, 0)
    """The gradient of the homography's divisor, per millimeter along the crop's axes. Zero near the optical axis."""

    @property
    def midpoint_px(self) -> tuple[float, float]:
        """The image position of the midpoint between the eyes."""
        right_x, right_y = self.anchors_px["right_eye"]
        left_x, left_y = self.anchors_px["left_eye"]
        return (right_x + left_x) / 2, (right_y + left_y) / 2

    def compute_crop_matrix(self, crop: CropInput, corrects_perspective: bool) -> np.ndarray:
        """Return the matrix from the pixels of `crop` to image pixels, as `CropTransform` defines it."""
        center_x, center_y = self.anchors_px[crop.kind]
        (m00, m01), (m10, m11) = self.px_per_mm.tolist()
        is_projective = corrects_perspective and any(self.perspective)
        camera = VirtualCamera((m00, m01, m10, m11), self.perspective if is_projective else (0, 0))
        if is_projective:
            midpoint_x, midpoint_y = self.midpoint_px
            camera = camera.recenter(center_x - midpoint_x, center_y - midpoint_y)
        cos, sin, _ = self.normalization_rotation[0].tolist() if crop.upright else (1, 0, 0)
        x_step_mm = -crop.mm_per_px if crop.mirrored else crop.mm_per_px
        y_step_mm = crop.mm_per_px
        camera = camera.change_axes((cos * x_step_mm, -sin * x_step_mm), (sin * y_step_mm, cos * y_step_mm))
        matrix = build_homography(camera, (center_x, center_y), (crop.width_px / 2, crop.height_px / 2))
        return np.array(matrix if is_projective else matrix[:2])


def estimate_pose(landmarks: np.ndarray, intrinsics: CameraIntrinsics) -> FacePose:
    """Estimate the pose of a face from its (468, 3) `landmarks`, in closed form under weak perspective.

    Depth follows from the assumption that the face has the mean width, `MEAN_SPAN_MM`.
    """
    measurements = (landmarks.T.take(_USED_INDICES, 1) @ _USED_WEIGHTS).T
    *image_vectors, right_eye, left_eye, (midpoint_x, midpoint_y, _), (nose_x, nose_y, _) = measurements.tolist()
    ray_x = (midpoint_x - intrinsics.center_x_px) / intrinsics.focal_px
    ray_y = (midpoint_y - intrinsics.center_y_px) / intrinsics.focal_px

    # Perspective stretches a face that is off the optical axis. The inverse of the Jacobian removes the stretch.
    max_crop_px = MAX_CROP_SPANS * math.hypot(*image_vectors[0])
    camera = aim_virtual_camera(ray_x, ray_y, intrinsics.focal_px, max_crop_px)
    lateral, ear_to_nose, *eyelid_vectors = [(*camera.unproject_vector(x, y), z) for x, y, z in image_vectors]

    mm_per_px = MEAN_SPAN_MM / math.hypot(*lateral)
    depth_mm = intrinsics.focal_px * mm_per_px
    distance_mm = depth_mm * math.hypot(ray_x, ray_y, 1)
    roll_rad = math.atan2(lateral[1], lateral[0])
    cos = math.cos(roll_rad)
    sin = math.sin(roll_rad)
    forward, (head_down_x, head_down_y, head_down_z) = _compute_head_axes(lateral, ear_to_nose)
    forward_x, forward_y, forward_z = forward
    normalized_forward = (cos * forward_x + sin * forward_y, cos * forward_y - sin * forward_x, forward_z)
    lids_mm = [(x * head_down_x + y * head_down_y + z * head_down_z) * mm_per_px for x, y, z in eyelid_vectors]
    camera = camera.change_axes((cos / mm_per_px, sin / mm_per_px), (-sin / mm_per_px, cos / mm_per_px))
    weight = compute_correction_weight(ray_x, ray_y)
    anchors_px = {
        "right_eye": (right_eye[0], right_eye[1]),
        "left_eye": (left_eye[0], left_eye[1]),
        "face": ((midpoint_x + nose_x) / 2, (midpoint_y + nose_y) / 2),
    }
    return FacePose(
        HeadPose(*direction_to_angles(forward), -math.degrees(roll_rad), distance_mm),
        np.array([ray_x * depth_mm, ray_y * depth_mm, depth_mm]),
        np.array([cos, sin, 0.0, -sin, cos, 0.0, 0.0, 0.0, 1.0]).reshape(3, 3),
        direction_to_angles(normalized_forward),
        np.array(lids_mm).reshape(2, -1),
        np.array(camera.jacobian).reshape(2, 2),
        anchors_px,
        mm_per_px,
        (weight * camera.perspective[0], weight * camera.perspective[1]),
    )


def _compute_head_axes(lateral: Vector, ear_to_nose: Vector) -> tuple[Vector, Vector]:
    """Return the head's forward unit vector, corrected by `NEUTRAL_PITCH_DEG`, and its downward unit vector."""
    down = _compute_unit_normal(lateral, ear_to_nose)
    down_x, down_y, down_z = down
    forward_x, forward_y, forward_z = _compute_unit_normal(down, lateral)
    forward = (
        forward_x * _NEUTRAL_PITCH_COS + down_x * _NEUTRAL_PITCH_SIN,
        forward_y * _NEUTRAL_PITCH_COS + down_y * _NEUTRAL_PITCH_SIN,
        forward_z * _NEUTRAL_PITCH_COS + down_z * _NEUTRAL_PITCH_SIN,
    )
    return forward, down


def _compute_unit_normal(first: Vector, second: Vector) -> Vector:
    """Return the normalized cross product, or the zero vector if the inputs are parallel."""
    x1, y1, z1 = first
    x2, y2, z2 = second
    x = y1 * z2 - z1 * y2
    y = z1 * x2 - x1 * z2
    z = x1 * y2 - y1 * x2
    length = math.hypot(x, y, z) or 1
    return x / length, y / length, z / length
