"""The routes that run an exhibit: its links, its artwork, and what its session is showing."""

import asyncio
import io
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from PIL import Image
from pydantic import Field

from gazeserve.api.dependencies import get_runtime
from gazeserve.api.routes.installations import InstallationNameParameter
from gazeserve.api.uploads import JsonRoute, read_image
from gazeserve.errors import Conflict, InvalidInput, NotFound, PayloadTooLarge
from gazeserve.media.images import decode_image, is_heif
from gazeserve.schemas.installations import ExhibitResponse, Link, LinksResponse
from gazeserve.schemas.records import Identifier, Installation
from gazeserve.schemas.requests import JsonBody
from gazeserve.schemas.responses import InstallationResponse
from gazeserve.serving.serializers.responses import serialize_installation
from gazeserve.sessions import artwork
from gazeserve.sessions.context import SessionContext

MAX_IMAGE_PIXELS = 25_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP")
IMAGE_CONTENT: dict[str, Any] = {f"image/{image_format.lower()}": {} for image_format in IMAGE_FORMATS}

SlideIdParameter = Annotated[Identifier, Path()]

router = APIRouter(prefix="/v1", tags=["exhibits"], route_class=JsonRoute)


class ShowSlideRequest(JsonBody):
    """The body with which a frontend says which content it is showing."""

    slide: str = Field(max_length=100, description="The id of one of the installation's slides.")


@router.get("/installations/{name}/links")
async def list_links(request: Request, name: InstallationNameParameter) -> LinksResponse:
    """List the installation's sessions. POST /v1/sessions creates one, and returns its `link_id`."""
    store = get_runtime(request).store
    await store.get_installation(name)
    sessions = sorted(await store.list_installation_sessions(name), key=lambda session: session.created_s)
    links = [
        Link(id=session.id, mode=session.mode, created_at=datetime.fromtimestamp(session.created_s, UTC))
        for session in sessions
    ]
    return LinksResponse(links=links)


@router.delete("/installations/{name}/links/{link_id}", status_code=204)
async def revoke_link(request: Request, name: InstallationNameParameter, link_id: str) -> None:
    """Delete one of the installation's sessions, which also closes its streams."""
    store = get_runtime(request).store
    session = next((session for session in await store.list_installation_sessions(name) if session.id == link_id), None)
    if session is None:
        raise NotFound(
            f"Installation {name!r} has no link with that id. GET /v1/installations/{{name}}/links lists them."
        )
    await store.delete_session(session.id)


@router.put(
    "/installations/{name}/slides/{slide_id}/image",
    openapi_extra={"requestBody": {"required": True, "content": IMAGE_CONTENT}},
)
async def put_slide_image(
    request: Request, name: InstallationNameParameter, slide_id: SlideIdParameter
) -> InstallationResponse:
    """Store a slide's JPEG, PNG or WebP image. An unknown slide is appended to the playlist."""
    image = bytes(await read_image(request, ()))
    if len(image) > artwork.MAX_IMAGE_BYTES:
        raise PayloadTooLarge(f"A slide's image may have {artwork.MAX_IMAGE_BYTES:,} bytes, got {len(image):,}.")
    if is_heif(image):
        raise InvalidInput("A slide's image must be JPEG, PNG or WebP, which every browser shows, got HEIC or AVIF.")
    await asyncio.to_thread(decode_image, image, MAX_IMAGE_PIXELS)
    return serialize_installation(await artwork.write_image(get_runtime(request).store, name, slide_id, image))


@router.get(
    "/installations/{name}/slides/{slide_id}/image",
    response_class=Response,
    responses={200: {"content": IMAGE_CONTENT}},
)
async def read_slide_image(request: Request, name: InstallationNameParameter, slide_id: SlideIdParameter) -> Response:
    """Return a slide's image as it was uploaded."""
    image = await artwork.read_image(get_runtime(request).store, name, slide_id)
    with Image.open(io.BytesIO(image), formats=IMAGE_FORMATS) as opened_image:
        media_type = opened_image.get_format_mimetype()
    return Response(image, media_type=media_type, headers={"X-Content-Type-Options": "nosniff"})


@router.get(
    "/sessions/{session_id}/exhibit/slides/{slide_id}/image",
    response_class=Response,
    responses={200: {"content": IMAGE_CONTENT}},
)
async def read_session_slide_image(request: Request, session_id: str, slide_id: SlideIdParameter) -> Response:
    """Return the image of a slide of the session's installation."""
    context = await get_runtime(request).store.get_and_renew_session(session_id)
    return await read_slide_image(request, _require_installation(context).name, slide_id)


@router.get("/sessions/{session_id}/exhibit")
async def read_exhibit(request: Request, session_id: str) -> ExhibitResponse:
    """Return what the session's installation shows. A frontend polls it to pick up edits."""
    return _serialize_exhibit(await get_runtime(request).store.get_and_renew_session(session_id))


@router.patch("/sessions/{session_id}/exhibit")
async def show_slide(request: Request, session_id: str, body: ShowSlideRequest) -> ExhibitResponse:
    """Set the slide that the session is showing, which selects its regions and accrues its exposure time."""

    def compute_update(context: SessionContext) -> dict[str, Any]:
        slide_ids = [slide.id for slide in _require_installation(context).slides]
        if body.slide not in slide_ids:
            raise InvalidInput(f"slide: expected one of the installation's slide ids {slide_ids}, got {body.slide!r}")
        return {"slide": body.slide}

    return _serialize_exhibit(await get_runtime(request).store.update_session(session_id, compute_update))


def _require_installation(context: SessionContext) -> Installation:
    if context.installation is None:
        raise Conflict("The session has no exhibit, because it was created without `installation`.")
    return context.installation


def _serialize_exhibit(context: SessionContext) -> ExhibitResponse:
    installation = _require_installation(context)
    return ExhibitResponse(**dict(installation), slide=context.slide, etag=installation.etag)
