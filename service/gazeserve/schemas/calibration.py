"""Calibration samples and fitted corrections. They are stored and exported as JSON, so the field names are fixed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from gazeserve.schemas.face import Gaze, HeadPose
from gazeserve.schemas.screen import ScreenGeometry

MAX_REPORTED_TARGETS = 2000
MAX_PARAMETER_VALUE = 1000
MAX_FEATURE_COUNT = 256
POSE_INPUT_COUNT = 9
MIN_SHIFT_LIMIT_DEG = 0.001
MAX_SHIFT_LIMIT_DEG = 30
ASPECT_RATIO_TOLERANCE = 0.02  # relative; downscaling rounds a frame's sides to whole or even pixels

BoundedParameter = Annotated[float, Field(ge=-MAX_PARAMETER_VALUE, le=MAX_PARAMETER_VALUE)]
ParameterPair = tuple[BoundedParameter, BoundedParameter]
AffineRow = tuple[BoundedParameter, BoundedParameter, BoundedParameter]
FeatureVector = Annotated[
    tuple[Annotated[float, Field(ge=-1e30, le=1e30)], ...], Field(max_length=MAX_FEATURE_COUNT + POSE_INPUT_COUNT)
]
ShiftLimit = Annotated[float, Field(ge=MIN_SHIFT_LIMIT_DEG, le=MAX_SHIFT_LIMIT_DEG)]
CameraId = Annotated[str, Field(min_length=1, max_length=200, description="The client's name for the camera.")]
Quality = Literal["good", "fair", "poor"]


def is_same_aspect_ratio(first: float | None, second: float | None) -> bool:
    """Return whether two aspect ratios are equal within the tolerance. An unknown one equals any other."""
    return first is None or second is None or abs(first - second) <= ASPECT_RATIO_TOLERANCE * first


def is_same_camera_id(first: str | None, second: str | None) -> bool:
    """Return whether two camera ids are equal. An unknown one equals any other."""
    return first is None or second is None or first == second


def _is_none(value: object) -> bool:
    return value is None


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class QuantizedFeatures(_FrozenModel):
    """A gaze model's feature vector: the int8 `values`, multiplied by `step`."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    values: bytes
    step: float


class CalibrationSample(_FrozenModel):
    """One frame's gaze and head pose, labeled with the target `(x, y)` in normalized screen coordinates."""

    x: float
    y: float
    time_s: float
    gaze: Gaze
    head: HeadPose
    model: str
    features: QuantizedFeatures | None = None
    camera_id: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class _FeatureArrays:
    mean: np.ndarray
    scale: np.ndarray
    weights_deg: np.ndarray


class FeatureCorrection(_FrozenModel):
    """A linear map from the gaze model's features, as `(features - mean) * scale`, to a shift of yaw and pitch."""

    model_config = ConfigDict(extra="forbid")

    mean: FeatureVector
    scale: FeatureVector
    yaw_weights_deg: FeatureVector
    pitch_weights_deg: FeatureVector
    max_shift_deg: tuple[ShiftLimit, ShiftLimit] = Field(description="The yaw and pitch at which the shift saturates.")

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        lengths = [len(self.mean), len(self.scale), len(self.yaw_weights_deg), len(self.pitch_weights_deg)]
        if len(set(lengths)) > 1:
            raise ValueError(f"expected mean, scale and both weight lists to have one length, got {lengths}")
        return self

    @cached_property
    def arrays(self) -> _FeatureArrays:
        """The vectors as NumPy arrays, converted once instead of for every frame."""
        weights_deg = np.array([self.yaw_weights_deg, self.pitch_weights_deg])
        return _FeatureArrays(np.array(self.mean), np.array(self.scale), weights_deg)


class Correction(_FrozenModel):
    """Fitted calibration parameters, valid for one model version and one screen geometry."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    model: str
    layout: ScreenGeometry
    affine: tuple[AffineRow, AffineRow] = Field(
        description="Applied last, to the point: x' = ax + by + c, y' = dx + ey + f."
    )
    eye_offset_deg: ParameterPair = Field((0, 0), description="Added to the gaze's yaw and pitch.")
    eye_gain: ParameterPair = Field((1, 1), description="Multiplies the gaze's yaw and pitch.")
    head_gain: ParameterPair = Field((0, 0), description="The fraction of the head's yaw and pitch that is added.")
    personal_gain: ParameterPair = Field(
        (0, 0), description="The fraction of the network's personal output that is added."
    )
    lid_gain_deg_per_mm: ParameterPair = Field(
        (0, 0), description="Pitch added per millimeter of upper eyelid and eye corner displacement."
    )
    camera_turn_deg: ParameterPair = Field(
        (0, 0), description="The camera's pan, and its tilt in addition to the screen's camera_tilt_deg."
    )
    depth_scale: float = Field(1, ge=0.01, le=100, description="Multiplies the viewer's distance.")
    error_mm: float | None = Field(None, description="Mean cross-validation error; null with one target.")
    samples: int = 0
    feature_correction: FeatureCorrection | None = Field(
        None, exclude_if=_is_none, description="Shifts the gaze's yaw and pitch by the network's features."
    )
    frame_aspect_ratio: float | None = Field(
        None, gt=0, exclude_if=_is_none, description="The width over the height of the frames that were fitted."
    )
    camera_id: CameraId | None = Field(None, exclude_if=_is_none)

    def matches_camera(self, frame_aspect_ratio: float | None, camera_id: str | None) -> bool:
        """Return whether the correction was fitted on such frames from such a camera, as far as either is known."""
        has_same_aspect_ratio = is_same_aspect_ratio(self.frame_aspect_ratio, frame_aspect_ratio)
        return has_same_aspect_ratio and is_same_camera_id(self.camera_id, camera_id)


class TargetReport(_FrozenModel):
    """The accuracy and precision at one calibration target."""

    x: float
    y: float
    samples: int
    accuracy_mm: float = Field(description="From the target to the median point, with this target left out of the fit.")
    precision_mm: float = Field(description="The points' root-mean-square distance from their median.")


class Point(_FrozenModel):
    """A calibration target's position, in fractions of the screen."""

    x: float
    y: float


class Calibration(Correction):
    """One person's correction. It includes the profile that the fit started from."""

    quality: Quality | None = Field(
        None, exclude_if=_is_none, description="The error, compared with that of guessing the screen's center."
    )
    targets: list[TargetReport] = Field([], max_length=MAX_REPORTED_TARGETS)
    repeat: list[Point] = Field(
        [], max_length=MAX_REPORTED_TARGETS, description="Targets with an outlying error, which should be repeated."
    )

    def to_correction(self) -> Correction:
        """Return the fitted parameters without the report."""
        return Correction(**{name: getattr(self, name) for name in Correction.model_fields})


class Profile(Correction):
    """An installation's correction for all visitors. Its error is measured on people left out of the fit."""

    sessions: int = 0
