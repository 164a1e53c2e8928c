"""The `Client` class, with one method per API route."""

import io
import os
from collections.abc import Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter
from websockets.sync.client import connect

from gazeserve.client.stream import Stream
from gazeserve.client.stream_connection import CLOSE_TIMEOUT_S
from gazeserve.client.transport import ImageInput, read_image, request_with_retries
from gazeserve.schemas.attention import AttentionReply, Breakdown
from gazeserve.schemas.calibration import Calibration, Profile
from gazeserve.schemas.clips import ClipReply, ClipTable, TimedTarget
from gazeserve.schemas.face import EnhanceMethod, EnhanceMode
from gazeserve.schemas.installations import InstallationsResponse, InstallationSummary
from gazeserve.schemas.records import ScreenRegion, SessionMode
from gazeserve.schemas.responses import (
    GazeReply,
    InstallationResponse,
    ModelResponse,
    ModelsResponse,
    SampleResponse,
    SessionResponse,
    Target,
    TargetsResponse,
)
from gazeserve.schemas.screen import Screen

PING_INTERVAL_S = 5
PING_TIMEOUT_S = 10

VideoInput = bytes | Path | str
"""An MP4, MOV, WebM, MKV, AVI or MPEG-TS video, or the path of one."""

DateInput = date | str
"""A date, a datetime, or a string in a format that the API accepts."""


class Client:
    """A thread-safe, synchronous client of the gazeserve API."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        timeout_s: float = 30,
        *,
        api_key: str | None = None,
        retry_s: float = 10,
        **options: Any,
    ) -> None:
        """Create a client. `api_key` defaults to GAZESERVE_API_KEY, and `options` go to `httpx.Client`.

        A request is retried for `retry_s` after a connection error or a 502 or 503 response.
        """
        headers = httpx.Headers(options.pop("headers", None))
        if api_key is None:
            api_key = os.environ.get("GAZESERVE_API_KEY", "")
        if api_key := api_key.strip():
            headers.setdefault("authorization", f"Bearer {api_key}")
        # Ignore the proxy variables, so that face images pass through a proxy only if the caller configures one.
        self._options = {"trust_env": False, "headers": headers, **options}
        self._http = httpx.Client(base_url=url, timeout=timeout_s, **self._options)
        self._timeout_s = timeout_s
        self._retry_s = retry_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the HTTP connections."""
        self._http.close()

    def gaze(
        self,
        image: ImageInput,
        session_id: str | None = None,
        *,
        max_faces: int | None = None,
        mirrored: bool | None = None,
        model: str | None = None,
        enhance: EnhanceMode | None = None,
    ) -> GazeReply:
        """Estimate the gaze of each face in one image."""
        query = _drop_none(session_id=session_id, max_faces=max_faces, mirrored=mirrored, model=model, enhance=enhance)
        return GazeReply(**self._request_json("POST", "gaze", content=read_image(image), params=query))

    def stream(
        self,
        session_id: str | None = None,
        *,
        max_faces: int | None = None,
        mirrored: bool | None = None,
        model: str | None = None,
        enhance: EnhanceMode | None = None,
        live: bool | None = None,
        crop: bool = True,
    ) -> Stream:
        """Open a stream, and return it once the service has accepted it. It reconnects until it is closed.

        `live=False` declares that the frames are a recording, which adds nothing to an installation's totals.
        With `crop`, most frames are sent only in the part that contains the tracked faces.
        """
        query = _drop_none(session_id=session_id, max_faces=max_faces, mirrored=mirrored, model=model, enhance=enhance)
        query |= _drop_none(live=live, crop=crop)
        url = self._http.build_request("GET", "/v1/stream", params=query).url
        options = self._options
        uses_tls = url.scheme == "https"
        tls_options = {"verify": options.get("verify", True), "trust_env": options["trust_env"]}
        open_websocket = partial(
            connect,
            str(url.copy_with(scheme="wss" if uses_tls else "ws")),
            ssl=httpx.create_ssl_context(**tls_options) if uses_tls else None,
            additional_headers=dict(options["headers"]),
            proxy=options.get("proxy") or options["trust_env"] or None,
            compression=None,
            open_timeout=min(self._timeout_s, PING_TIMEOUT_S),
            ping_interval=PING_INTERVAL_S,
            ping_timeout=PING_TIMEOUT_S,
            close_timeout=CLOSE_TIMEOUT_S,
        )
        return Stream(open_websocket, self._timeout_s, self._retry_s)

    def clip(
        self,
        video: VideoInput,
        session_id: str | None = None,
        *,
        mirrored: bool | None = None,
        model: str | None = None,
        enhance: EnhanceMode | None = None,
        person: int | None = None,
        targets: Sequence[TimedTarget] = (),
    ) -> ClipReply:
        """Analyze a video, calibrated on the `targets` in it. `timeout_s` does not apply to the wait for the result."""
        query = _drop_none(session_id=session_id, mirrored=mirrored, model=model, enhance=enhance, person=person)
        return ClipReply.model_validate_json(self._upload_clip(video, query, targets).content)

    def clip_csv(
        self,
        video: VideoInput,
        session_id: str | None = None,
        *,
        table: ClipTable = "frames",
        mirrored: bool | None = None,
        model: str | None = None,
        enhance: EnhanceMode | None = None,
        person: int | None = None,
        targets: Sequence[TimedTarget] = (),
    ) -> str:
        """Analyze a video, and return one `table` of the result as CSV."""
        query = _drop_none(session_id=session_id, mirrored=mirrored, model=model, enhance=enhance, person=person)
        return self._upload_clip(video, query | {"format": "csv", "table": table}, targets).text

    def enhance(self, image: ImageInput, method: EnhanceMethod = "gan", *, png: bool = False) -> bytes:
        """Brighten a low-light image, and return it as a JPEG, or as a PNG if `png` is set."""
        headers = {"accept": "image/png" if png else "image/jpeg"}
        query = {"method": method}
        return self._request("POST", "enhance", content=read_image(image), params=query, headers=headers).content

    def create_session(
        self,
        screen: Screen | None = None,
        *,
        mirrored: bool = False,
        mode: SessionMode = "personal",
        installation: str | None = None,
        model: str | None = None,
        ttl_s: float | None = None,
        camera_id: str | None = None,
    ) -> SessionResponse:
        """Create a session, which expires after `ttl_s` without use."""
        body = _drop_none(
            screen=screen,
            mirrored=mirrored,
            mode=mode,
            installation=installation,
            model=model,
            ttl_s=ttl_s,
            camera_id=camera_id,
        )
        return SessionResponse(**self._request_json("POST", "sessions", json=body))

    def session(self, session_id: str) -> SessionResponse:
        """Return a session."""
        return SessionResponse(**self._request_json("GET", "sessions", session_id))

    def change_session(
        self,
        session_id: str,
        screen: Screen | None = None,
        *,
        mirrored: bool | None = None,
        camera_id: str | None = None,
    ) -> SessionResponse:
        """Update a session's screen, mirroring or camera id. Fields that are not given keep their values."""
        body = _drop_none(screen=screen, mirrored=mirrored, camera_id=camera_id)
        return SessionResponse(**self._request_json("PATCH", "sessions", session_id, json=body))

    def delete_session(self, session_id: str) -> None:
        """Delete a session and its calibration."""
        self._request_json("DELETE", "sessions", session_id)

    def targets(self, count: int = 13) -> list[Target]:
        """Return the positions of 1, 5, 9 or 13 calibration targets, in normalized screen coordinates."""
        body = self._request_json("GET", "calibration", "targets", params={"count": count})
        return TargetsResponse(**body).targets

    def add_sample(
        self, session_id: str, image: ImageInput, x: float, y: float, *, enhance: EnhanceMode | None = None
    ) -> SampleResponse:
        """Add a calibration sample: an image of the viewer looking at `(x, y)`, in normalized screen coordinates."""
        path = ("sessions", session_id, "calibration", "samples")
        query = _drop_none(x=float(x), y=float(y), enhance=enhance)
        return SampleResponse(**self._request_json("POST", *path, content=read_image(image), params=query))

    def calibrate(self, session_id: str) -> Calibration:
        """Fit the session's calibration to its samples, and return it.

        Raises `ServiceError` with status 422, and keeps the earlier calibration, if the samples do not support a fit.
        """
        return Calibration(**self._request_json("POST", "sessions", session_id, "calibration"))

    def delete_samples(self, session_id: str) -> None:
        """Delete a session's samples, before calibrating again. The calibration applies until a new fit succeeds."""
        self._request_json("DELETE", "sessions", session_id, "calibration", "samples")

    def restore_calibration(self, session_id: str, calibration: Calibration) -> None:
        """Apply a previously exported calibration to a session."""
        self._request_json("PUT", "sessions", session_id, "calibration", json=calibration.model_dump(mode="json"))

    def delete_calibration(self, session_id: str) -> None:
        """Delete a session's calibration and samples."""
        self._request_json("DELETE", "sessions", session_id, "calibration")

    def put_installation(
        self,
        name: str,
        screen: Screen | None = None,
        regions: list[ScreenRegion] | None = None,
        *,
        if_match: str | None = None,
        **fields: Any,
    ) -> InstallationResponse:
        """Create an installation, or replace the fields that are given. `if_match` is the `etag` that was read."""
        body = _drop_none(screen=screen, regions=regions and [region.model_dump() for region in regions]) | fields
        headers = {"If-Match": if_match} if if_match else {}
        return InstallationResponse(**self._request_json("PUT", "installations", name, json=body, headers=headers))

    def list_installations(self) -> list[InstallationSummary]:
        """List the installations, with which are live."""
        return InstallationsResponse(**self._request_json("GET", "installations")).installations

    def show_slide(self, session_id: str, slide_id: str) -> None:
        """Say which of its installation's slides a session is showing."""
        self._request_json("PATCH", "sessions", session_id, "exhibit", json={"slide": slide_id})

    def installation(self, name: str) -> InstallationResponse:
        """Return an installation."""
        return InstallationResponse(**self._request_json("GET", "installations", name))

    def delete_installation(self, name: str) -> None:
        """Delete an installation and its attention data."""
        self._request_json("DELETE", "installations", name)

    def fit_profile(self, name: str) -> Profile:
        """Fit an installation's profile to the samples of its sessions, and return it."""
        return Profile(**self._request_json("POST", "installations", name, "profile"))

    def attention(
        self,
        name: str,
        start: DateInput | None = None,
        end: DateInput | None = None,
        *,
        tz: str | None = None,
        by: Breakdown | None = None,
    ) -> AttentionReply:
        """Return an installation's attention report. A date given as `end` is inclusive."""
        return AttentionReply.model_validate_json(self._request_report(name, start, end, tz=tz, by=by).content)

    def attention_csv(
        self,
        name: str,
        start: DateInput | None = None,
        end: DateInput | None = None,
        *,
        tz: str | None = None,
        by: Breakdown | None = None,
    ) -> bytes:
        """Return an installation's attention report as CSV."""
        return self._request_report(name, start, end, tz=tz, by=by, format="csv").content

    def attention_png(
        self,
        name: str,
        start: DateInput | None = None,
        end: DateInput | None = None,
        *,
        tz: str | None = None,
        slide: str | None = None,
    ) -> bytes:
        """Return an installation's attention heat map as a PNG. `slide` is the id of one slide of a playlist."""
        return self._request_report(name, start, end, tz=tz, slide=slide, format="png").content

    def models(self) -> list[ModelResponse]:
        """List the gaze models that the service serves."""
        return ModelsResponse(**self._request_json("GET", "models")).models

    def _request_report(
        self, name: str, start: DateInput | None, end: DateInput | None, **query: str | None
    ) -> httpx.Response:
        dates = {"from": start and str(start), "to": end and str(end)}
        return self._request("GET", "installations", name, "attention", params=_drop_none(**dates, **query))

    def _upload_clip(self, video: VideoInput, query: dict[str, Any], targets: Sequence[TimedTarget]) -> httpx.Response:
        if targets:
            query = query | {
                "targets": TypeAdapter(list[TimedTarget]).dump_json(list(targets), exclude_defaults=True).decode()
            }
        timeout = httpx.Timeout(**self._http.timeout.as_dict() | {"read": None})
        with io.BytesIO(video) if isinstance(video, bytes) else Path(video).open("rb") as file:
            return self._request("POST", "gaze", "clip", content=file, params=query, timeout=timeout)

    def _request_json(self, method: str, *segments: str, **options: Any) -> Any:
        response = self._request(method, *segments, **options)
        return response.json() if response.content else None

    def _request(self, method: str, *segments: str, **options: Any) -> httpx.Response:
        # Dots are escaped too, or a name of ".." would traverse the path.
        path = "/".join(quote(segment, safe="").replace(".", "%2E") for segment in segments)
        return request_with_retries(self._http, self._retry_s, method, f"/v1/{path}", **options)


def _drop_none(**fields: Any) -> dict[str, Any]:
    """Return the fields that are not None. A `Screen` becomes a dict of its explicitly set fields."""
    return {
        name: value.model_dump(exclude_unset=True) if isinstance(value, Screen) else value
        for name, value in fields.items()
        if value is not None
    }
