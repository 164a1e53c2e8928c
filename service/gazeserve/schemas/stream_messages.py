"""The JSON messages of a stream's WebSocket, shared by the service and the Python client."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from gazeserve.schemas.clips import Fixation
from gazeserve.schemas.frame_crop import FrameCrop
from gazeserve.schemas.requests import JsonBody, SampleTarget
from gazeserve.schemas.responses import FaceResponse, GazeReply, Point

CLOSE_CODE_BASE = 4000  # plus the HTTP status
MAX_CAPTURE_MS = 1e15  # a Unix timestamp fits, and sums of such values stay exact to a millisecond

CameraState = Literal["ok", "frozen", "stalled"]


class FrameMetadata(JsonBody):
    """The client's metadata for the next binary frame."""

    type: Literal["frame"]
    capture_ms: float | None = Field(None, ge=-MAX_CAPTURE_MS, le=MAX_CAPTURE_MS, description="On any monotonic clock.")
    target: SampleTarget | None = Field(
        None, description="Stores the primary viewer's gaze ray as a calibration sample."
    )
    cue: SampleTarget | None = Field(
        None, description="Where a moving cue was drawn. Each visitor whose gaze follows it is calibrated."
    )
    crop: FrameCrop | None = Field(None, description="The part of the camera's frame that the image shows.")


class Ping(JsonBody):
    """An application-level ping, because browsers cannot send WebSocket ping frames."""

    type: Literal["ping"]


class Pong(BaseModel):
    """The response to a `Ping`."""

    type: Literal["pong"] = "pong"


class CropRequest(BaseModel):
    """Tells a client that opened the stream with `crop=true` which part of its next frames to send."""

    type: Literal["crop"] = "crop"
    crop: FrameCrop | None = Field(description="Null for whole frames. It holds until the next request.")
    whole_frame: bool = Field(False, description="Whether to send one whole frame first, to find newcomers.")
    rejected_frame: int | None = Field(
        None, description="A frame whose crop was insufficient. It gets no other response, and may be sent again whole."
    )


class StreamFace(FaceResponse):
    """The result for one tracked face."""

    visitor: int
    smoothed: Point | None
    region: str | None = Field(description="The region that this visitor dwells on.")
    live: bool = Field(description="Whether the face has shown that it is a person rather than a poster.")
    calibrated: bool = Field(description="Whether the point uses a correction fitted to this visitor.")


class StreamGaze(GazeReply):
    """The result for one frame. If the primary viewer is hidden and others are not, `faces[0]` is `no_face`."""

    type: Literal["gaze"] = "gaze"
    frame: int = Field(description="The index of the frame among those received, from 0.")
    dropped: int = Field(description="Frames superseded by a newer one, since the socket opened.")
    capture_ms: float = Field(description="The client's timestamp, or else the arrival time since the socket opened.")
    visitor: int | None = Field(description="The primary viewer.")
    smoothed: Point | None
    samples: int | None = Field(description="The session's sample count, if the frame had a `target`.")
    faces: list[StreamFace]  # type: ignore[assignment]


class VisitorEntered(BaseModel):
    """The event that a visit has started."""

    type: Literal["visitor_entered"] = "visitor_entered"
    visitor: int
    capture_ms: float


class VisitorLeft(BaseModel):
    """The event that a visit has ended."""

    type: Literal["visitor_left"] = "visitor_left"
    visitor: int
    capture_ms: float = Field(description="When they were last seen.")
    duration_ms: float


class VisitorCalibrated(BaseModel):
    """The event that a visitor followed a moving cue, and is calibrated until they leave."""

    type: Literal["calibrated"] = "calibrated"
    visitor: int


class FixationEnded(Fixation):
    """The event that a visitor's fixation has ended."""

    type: Literal["fixation"] = "fixation"
    visitor: int


class Dwell(BaseModel):
    """The event that a visitor's dwell on a region has started or ended."""

    type: Literal["dwell"] = "dwell"
    visitor: int
    region: str
    phase: Literal["start", "end"]
    start_ms: float
    duration_ms: float


class CameraChanged(BaseModel):
    """The event that the camera's state has changed. `frozen`: a repeated image. `stalled`: no frames."""

    type: Literal["camera"] = "camera"
    state: CameraState


class StreamError(BaseModel):
    """An error. The WebSocket stays open, unless a close frame follows."""

    type: Literal["error"] = "error"
    frame: int | None = Field(description="The index of the frame that caused the error, if any.")
    status: int = Field(description="The equivalent HTTP status code.")
    detail: str


ClientMessage = Annotated[FrameMetadata | Ping, Field(discriminator="type")]
StreamEvent = VisitorEntered | VisitorLeft | VisitorCalibrated | FixationEnded | Dwell | CameraChanged
ServerMessage = Annotated[StreamGaze | StreamEvent | StreamError | CropRequest | Pong, Field(discriminator="type")]
