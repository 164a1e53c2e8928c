"""Response types, shared by the service and the Python client."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from gazeserve.schemas.calibration import Calibration, Profile
from gazeserve.schemas.face import BoundingBox, FrameStatus, HeadPose, Hint
from gazeserve.schemas.records import ExclusionMask, ScreenRegion, SessionMode, Slide
from gazeserve.schemas.screen import Screen

PixelCoordinate = Annotated[
    float | None,
    Field(exclude_if=lambda value: value is None, description="Present if the screen's resolution is known."),
]


class Target(BaseModel):
    """A position in normalized screen coordinates: (0, 0) is the top left corner, (1, 1) the bottom right."""

    x: float
    y: float


class Point(Target):
    """A gaze point in normalized screen coordinates: (0, 0) is the top left corner. Never clamped."""

    on_screen: bool
    x_px: PixelCoordinate = None
    y_px: PixelCoordinate = None


class GazeAngles(BaseModel):
    """The gaze direction relative to the eye-to-camera line. Positive is toward the viewer's right, and up."""

    yaw_deg: float
    pitch_deg: float
    uncertainty_deg: float


class FaceResponse(BaseModel):
    """The result for one face. `gaze` and `point` are null unless `status` is `ok`."""

    status: FrameStatus
    box: BoundingBox
    head: HeadPose
    gaze: GazeAngles | None
    point: Point | None
    hints: tuple[Hint, ...]


class GazeReply(BaseModel):
    """The result for one frame. `status` and `point` are those of `faces[0]`, the primary viewer."""

    status: FrameStatus
    point: Point | None
    calibrated: bool = Field(description="Whether the session's calibration is valid. It corrects only `faces[0]`.")
    profiled: bool = Field(
        description="Whether the installation's profile is valid. It corrects the uncalibrated faces."
    )
    enhanced: bool
    screen_assumed: bool
    model: str
    hints: tuple[Hint, ...]
    faces: list[FaceResponse]


class SessionResponse(BaseModel):
    """The state of a session."""

    id: str
    expires_in_s: float
    model: str
    mode: SessionMode
    mirrored: bool
    camera_id: str | None = None
    installation: str | None
    link_id: str | None = Field(None, description="The session's `id` among its installation's links.")
    screen: Screen
    screen_assumed: bool
    profiled: bool
    samples: int
    calibration: Calibration | None
    calibration_stale: bool = Field(description="The screen or camera changed, and the calibration does not apply.")


class SampleResponse(BaseModel):
    """The status of a calibration frame, and the session's sample count."""

    status: FrameStatus
    samples: int
    hints: tuple[Hint, ...]


class TargetsResponse(BaseModel):
    """The positions of the calibration targets."""

    targets: list[Target]


class InstallationResponse(BaseModel):
    """The state of an installation."""

    name: str
    screen: Screen
    screen_assumed: bool
    regions: list[ScreenRegion]
    slides: list[Slide]
    exclusion_masks: list[ExclusionMask]
    pursuit_cue: bool
    stopped: bool
    viewing_distance_mm: float
    min_region_mm: float = Field(description="The shortest side of a region that this set-up can resolve.")
    etag: str = Field(description="The `ETag` header's value, for `If-Match`.")
    profile: Profile | None
    profile_stale: bool = Field(description="The screen changed after the profile was fitted. Fit it again.")


class ModelResponse(BaseModel):
    """One version of a served model."""

    id: str
    name: str
    version: int
    default: bool
    manifest: dict[str, Any]


class ModelsResponse(BaseModel):
    """The served models."""

    models: list[ModelResponse]


class HealthResponse(BaseModel):
    """The result of a liveness or readiness probe."""

    status: Literal["ok", "ready"]
    engine: str | None


class ProblemDetails(BaseModel):
    """An error, in the format of RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
