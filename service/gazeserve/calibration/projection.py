"""Projects gaze rays onto the screen plane (ray-plane intersection), applying calibration parameters."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from gazeserve.calibration.feature_shift import compute_feature_shift_deg
from gazeserve.schemas.calibration import Correction
from gazeserve.schemas.face import Gaze, HeadPose
from gazeserve.schemas.screen import ScreenGeometry

# A ray that is parallel to the screen or points away from it projects far off screen instead of to infinity.
MIN_INCIDENCE_COSINE = 0.05
RADIANS_PER_DEGREE = np.pi / 180
# The NumPy functions that the projection uses, in versions that are faster on Python floats.
_SCALAR_MATH = SimpleNamespace(cos=math.cos, sin=math.sin, atan2=math.atan2, hypot=math.hypot, maximum=max)


class GazeRays(NamedTuple):
    """The inputs of the projection: floats for one ray, or `(N,)` arrays for N rays.

    `x_mm`, `y_mm` and `z_mm` are the ray's origin in camera coordinates.
    """

    x_mm: Any
    y_mm: Any
    z_mm: Any
    yaw_deg: Any
    pitch_deg: Any
    head_yaw_deg: Any
    head_pitch_deg: Any
    personal_yaw_deg: Any
    personal_pitch_deg: Any
    lid_mm: Any
    corner_mm: Any
    yaw_shift_deg: Any = 0.0
    """This and `pitch_shift_deg` come from the feature correction, and are added to the calibrated angles."""
    pitch_shift_deg: Any = 0.0

    @classmethod
    def from_gaze(
        cls, gaze: Gaze, head_pose: HeadPose, geometry: ScreenGeometry, shift_deg: tuple[float, float] = (0.0, 0.0)
    ) -> Self:
        """Build one ray, rescaling its depth to `geometry.camera_fov_deg` if that is set."""
        x_mm, y_mm, z_mm = gaze.origin_mm
        if geometry.camera_fov_deg:  # the field of view may have been configured after the gaze was estimated
            estimated_half_fov_rad = gaze.fov_deg * RADIANS_PER_DEGREE / 2
            configured_half_fov_rad = geometry.camera_fov_deg * RADIANS_PER_DEGREE / 2
            z_mm *= math.tan(estimated_half_fov_rad) / math.tan(configured_half_fov_rad)
        angles_deg = (gaze.yaw_deg, gaze.pitch_deg, head_pose.yaw_deg, head_pose.pitch_deg, *gaze.personal_deg)
        return cls(x_mm, y_mm, z_mm, *angles_deg, *gaze.lids_mm, *shift_deg)


class CalibrationParameters(NamedTuple):
    """A `Correction` as a flat vector of floats or of broadcastable arrays. The defaults are the identity."""

    x_scale: Any = 1.0
    x_shear: Any = 0.0
    x_translation: Any = 0.0
    y_shear: Any = 0.0
    y_scale: Any = 1.0
    y_translation: Any = 0.0
    yaw_offset_deg: Any = 0.0
    pitch_offset_deg: Any = 0.0
    yaw_gain: Any = 1.0
    pitch_gain: Any = 1.0
    head_yaw_gain: Any = 0.0
    head_pitch_gain: Any = 0.0
    personal_yaw_gain: Any = 0.0
    personal_pitch_gain: Any = 0.0
    lid_gain: Any = 0.0
    corner_gain: Any = 0.0
    pan_deg: Any = 0.0
    tilt_deg: Any = 0.0
    depth_scale: Any = 1.0

    @classmethod
    def from_correction(cls, correction: Correction | None) -> Self:
        """Flatten `correction`, or return the identity for None."""
        if correction is None:
            return cls()
        return cls(
            *correction.affine[0],
            *correction.affine[1],
            *correction.eye_offset_deg,
            *correction.eye_gain,
            *correction.head_gain,
            *correction.personal_gain,
            *correction.lid_gain_deg_per_mm,
            *correction.camera_turn_deg,
            correction.depth_scale,
        )

    def to_correction_fields(self) -> dict[str, Any]:
        """Return the parameters as keyword arguments of `Correction`."""
        return {
            "affine": (
                (self.x_scale, self.x_shear, self.x_translation),
                (self.y_shear, self.y_scale, self.y_translation),
            ),
            "eye_offset_deg": (self.yaw_offset_deg, self.pitch_offset_deg),
            "eye_gain": (self.yaw_gain, self.pitch_gain),
            "head_gain": (self.head_yaw_gain, self.head_pitch_gain),
            "personal_gain": (self.personal_yaw_gain, self.personal_pitch_gain),
            "lid_gain_deg_per_mm": (self.lid_gain, self.corner_gain),
            "camera_turn_deg": (self.pan_deg, self.tilt_deg),
            "depth_scale": self.depth_scale,
        }


YAW_OFFSET_INDEX = CalibrationParameters._fields.index("yaw_offset_deg")
PITCH_OFFSET_INDEX = CalibrationParameters._fields.index("pitch_offset_deg")
DEPTH_SCALE_INDEX = CalibrationParameters._fields.index("depth_scale")


def compute_corrected_angles_deg(rays: GazeRays, parameters: CalibrationParameters) -> tuple[Any, Any]:
    """Return the calibrated `(yaw_deg, pitch_deg)`, which are linear in `parameters`."""
    yaw_deg = (
        parameters.yaw_offset_deg
        + parameters.yaw_gain * rays.yaw_deg
        + parameters.head_yaw_gain * rays.head_yaw_deg
        + parameters.personal_yaw_gain * rays.personal_yaw_deg
    )
    eyelid_pitch_deg = parameters.lid_gain * rays.lid_mm + parameters.corner_gain * rays.corner_mm
    pitch_deg = (
        parameters.pitch_offset_deg
        + parameters.pitch_gain * rays.pitch_deg
        + parameters.head_pitch_gain * rays.head_pitch_deg
        + parameters.personal_pitch_gain * rays.personal_pitch_deg
        + eyelid_pitch_deg
    )
    return yaw_deg, pitch_deg


def project_rays_to_screen(
    rays: GazeRays, geometry: ScreenGeometry, parameters: CalibrationParameters, math_module: Any = np
) -> tuple[Any, Any]:
    """Apply calibration `parameters` to gaze `rays` and intersect them with the screen plane.

    Returns unclamped `(x, y)` in normalized screen coordinates. Array fields broadcast together, so serving and
    fitting share this function.
    """

    def rotate_2d(u: Any, v: Any, angle_rad: Any) -> tuple[Any, Any]:
        cosine = math_module.cos(angle_rad)
        sine = math_module.sin(angle_rad)
        return u * cosine + v * sine, v * cosine - u * sine

    yaw_deg, pitch_deg = compute_corrected_angles_deg(rays, parameters)
    yaw_rad = RADIANS_PER_DEGREE * (yaw_deg + rays.yaw_shift_deg)
    pitch_rad = RADIANS_PER_DEGREE * (pitch_deg + rays.pitch_shift_deg)
    pitch_cosine = math_module.cos(pitch_rad)
    direction_x = -pitch_cosine * math_module.sin(yaw_rad)
    direction_y = -math_module.sin(pitch_rad)
    direction_z = -pitch_cosine * math_module.cos(yaw_rad)

    # The gaze angles are relative to the line from the camera to the eyes. Rotate them into camera coordinates.
    depth_mm = rays.z_mm * parameters.depth_scale
    horizontal_distance_mm = math_module.hypot(rays.x_mm, depth_mm)
    elevation_rad = math_module.atan2(rays.y_mm, horizontal_distance_mm)
    direction_y, direction_z = rotate_2d(direction_y, direction_z, elevation_rad)

    # The camera's pan and tilt rotate the direction and the origin alike.
    azimuth_rad = math_module.atan2(rays.x_mm, depth_mm) + RADIANS_PER_DEGREE * parameters.pan_deg
    direction_x, direction_z = rotate_2d(direction_x, direction_z, azimuth_rad)
    origin_x_mm, origin_z_mm = rotate_2d(0, horizontal_distance_mm, azimuth_rad)
    tilt_rad = -RADIANS_PER_DEGREE * (geometry.camera_tilt_deg + parameters.tilt_deg)
    direction_y, direction_z = rotate_2d(direction_y, direction_z, tilt_rad)
    origin_y_mm, origin_z_mm = rotate_2d(rays.y_mm, origin_z_mm, tilt_rad)

    plane_distance_mm = math_module.maximum(origin_z_mm + geometry.camera_z_mm, 0)
    ray_length_mm = plane_distance_mm / math_module.maximum(-direction_z, MIN_INCIDENCE_COSINE)
    x = (geometry.camera_x_mm - origin_x_mm - direction_x * ray_length_mm) / geometry.width_mm
    y = (geometry.camera_y_mm + origin_y_mm + direction_y * ray_length_mm) / geometry.height_mm
    return (
        parameters.x_scale * x + parameters.x_shear * y + parameters.x_translation,
        parameters.y_shear * x + parameters.y_scale * y + parameters.y_translation,
    )


def project_gaze_to_screen(
    gaze: Gaze,
    head_pose: HeadPose,
    geometry: ScreenGeometry,
    correction: Correction | None,
    features: np.ndarray | None = None,
) -> tuple[float, float]:
    """Return one face's gaze point in unclamped normalized screen coordinates, applying `correction` if given.

    Without the face's `features`, only the parametric part of `correction` applies.
    """
    shift_deg = compute_feature_shift_deg(
        correction.feature_correction if correction else None, gaze, head_pose, features
    )
    ray = GazeRays.from_gaze(gaze, head_pose, geometry, shift_deg)
    parameters = CalibrationParameters.from_correction(correction)
    x, y = project_rays_to_screen(ray, geometry, parameters, _SCALAR_MATH)
    return float(x), float(y)
