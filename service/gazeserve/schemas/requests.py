"""Request types: query strings and JSON bodies."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from gazeserve.schemas.calibration import CameraId, Profile
from gazeserve.schemas.face import EnhanceMode
from gazeserve.schemas.records import (
    SECONDS_PER_DAY,
    ExclusionMasks,
    InstallationName,
    ScreenRegions,
    SessionMode,
    Slides,
)
from gazeserve.schemas.screen import Screen

MAX_FACES = 16
MAX_SESSION_TTL_S = 3650 * SECONDS_PER_DAY
READ_ONLY_INSTALLATION_FIELDS = ("name", "screen_assumed", "profile_stale", "min_region_mm", "etag")

ModelSpec = Annotated[str, Field(min_length=1, max_length=200, description="NAME or NAME@VERSION.")]
NormalizedCoordinate = Annotated[float, Field(description="A fraction of the screen, from its top left corner.")]


class ImageQuery(BaseModel):
    """The query parameters that control image preprocessing."""

    model_config = ConfigDict(allow_inf_nan=False)

    enhance: EnhanceMode = Field(
        "auto", description="`auto` brightens a dark face. `on` also passes the eyes through the GAN."
    )
    mirrored: bool | None = Field(None, description="Whether the frame is flipped. Default: the session's value.")


class SessionQuery(ImageQuery):
    """Adds the selection of a session and a model."""

    session_id: str | None = None
    model: ModelSpec | None = None


class GazeQuery(SessionQuery):
    """The query of `POST /v1/gaze`."""

    max_faces: int = Field(1, ge=1, le=MAX_FACES)


class StreamQuery(SessionQuery):
    """The query of the WebSocket `/v1/stream`."""

    max_faces: int | None = Field(None, ge=1, le=MAX_FACES, description="Default: 1, or 16 in a walk_up session.")
    live: bool = Field(True, description="False for a recording, which adds nothing to an installation's totals.")
    crop: bool = Field(False, description="Whether the client follows `crop` messages, to send only part of a frame.")


class SampleTarget(BaseModel):
    """The point that the viewer looks at, in normalized screen coordinates."""

    model_config = ConfigDict(allow_inf_nan=False)

    x: NormalizedCoordinate
    y: NormalizedCoordinate

    @field_validator("x", "y")
    @classmethod
    def _validate_coordinate(cls, value: float) -> float:
        if not -1 <= value <= 2:
            raise ValueError(f"expected a fraction of the screen (0 to 1 on screen, at most -1 to 2), got {value:g}")
        return value


class SampleQuery(ImageQuery, SampleTarget):
    """The query that adds a calibration sample."""


class JsonBody(BaseModel):
    """The base of JSON request bodies. Rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class CreateSessionRequest(JsonBody):
    """The body of `POST /v1/sessions`."""

    screen: Screen | None = None
    mirrored: bool = False
    camera_id: CameraId | None = None
    mode: SessionMode = "personal"
    installation: InstallationName | None = None
    model: ModelSpec | None = None
    ttl_s: float = Field(
        SECONDS_PER_DAY,
        gt=0,
        le=MAX_SESSION_TTL_S,
        description="The session expires after this long without use. If omitted, a calibration extends it to 90 days.",
    )

    @model_validator(mode="after")
    def _validate_screen_source(self) -> Self:
        if self.screen and self.installation:
            raise ValueError("expected screen or installation, not both: a session uses its installation's screen")
        return self


class UpdateSessionRequest(JsonBody):
    """The body of `PATCH /v1/sessions/{session_id}`."""

    screen: Screen | None = Field(None, description="Omitted fields keep their values. Null resets the screen.")
    mirrored: bool = False
    camera_id: CameraId | None = None


class PutInstallationRequest(JsonBody):
    """The body of `PUT /v1/installations/{name}`. An omitted field keeps its value."""

    screen: Screen = Screen()
    regions: ScreenRegions = []
    slides: Slides = Field([], description="The playlist. Removing a slide deletes its image.")
    exclusion_masks: ExclusionMasks = []
    pursuit_cue: bool = Field(False, description="Whether the page shows a moving cue to each arriving visitor.")
    stopped: bool = Field(False, description="While true, nothing is counted and the page turns its camera off.")
    viewing_distance_mm: float = Field(
        1000, ge=200, le=20_000, description="Where visitors stand, for `min_region_mm`."
    )
    profile: Profile | None = Field(None, description="If omitted, the profile is kept. Null deletes it.")

    @model_validator(mode="before")
    @classmethod
    def _drop_read_only_fields(cls, body: Any) -> Any:
        """Accept a GET response as the body."""
        if not isinstance(body, dict):
            return body
        return {key: value for key, value in body.items() if key not in READ_ONLY_INSTALLATION_FIELDS}
