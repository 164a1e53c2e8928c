"""The routes of the web page: static files, the browser client and feature discovery."""

import hashlib
import mimetypes
from pathlib import Path

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.staticfiles import StaticFiles

from gazeserve.api.browser_client import join_modules
from gazeserve.api.dependencies import get_runtime

WEB_DIRECTORY = Path(__file__).parents[2] / "web"
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".ts": "text/plain",
    ".svg": "image/svg+xml",
}
STATIC_FILE_HEADERS = {
    "Cache-Control": "no-cache",  # revalidated by ETag, so that an upgrade never mixes old and new scripts
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Permissions-Policy": "camera=(self), microphone=()",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

# Override the system's table: the Windows registry can map .js to text/plain, which browsers refuse to execute.
for _extension, _media_type in MEDIA_TYPES.items():
    mimetypes.add_type(_media_type, _extension)

# Some installers populate site-packages with symlinks.
_root_files = StaticFiles(directory=WEB_DIRECTORY, follow_symlink=True)
_static_files = StaticFiles(directory=WEB_DIRECTORY / "static", follow_symlink=True)

_client_source = join_modules(WEB_DIRECTORY / "client").encode()
_client_headers = STATIC_FILE_HEADERS | {"ETag": f'"{hashlib.sha256(_client_source).hexdigest()}"'}

router = APIRouter()


class FeaturesResponse(BaseModel):
    """The parts of the service's configuration that a page needs."""

    key_required: bool = Field(description="Whether creating a session and all installation routes need the API key.")
    recording: bool = Field(description="Whether people who consent may record labeled frames.")


@router.get("/v1/features", tags=["operations"])
async def get_features(request: Request) -> FeaturesResponse:
    """Return what a page needs to know before it has a session or the API key."""
    settings = get_runtime(request).settings
    return FeaturesResponse(key_required=settings.api_key is not None, recording=settings.record_dir is not None)


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def get_index_page(request: Request) -> Response:
    """Serve the page's HTML."""
    return await _serve_file(request, _root_files, "index.html")


@router.api_route("/gazeserve.js", methods=["GET", "HEAD"], include_in_schema=False)
async def get_browser_client(request: Request) -> Response:
    """Serve the browser client module."""
    response = Response(_client_source, headers=_client_headers, media_type=MEDIA_TYPES[".js"])
    if _root_files.is_not_modified(response.headers, request.headers):
        return Response(status_code=304, headers=_client_headers)
    return response


@router.api_route("/gazeserve.d.ts", methods=["GET", "HEAD"], include_in_schema=False)
async def get_browser_client_types(request: Request) -> Response:
    """Serve the browser client's TypeScript declarations."""
    return await _serve_file(request, _root_files, "gazeserve.d.ts")


@router.api_route("/static/{name}", methods=["GET", "HEAD"], include_in_schema=False)
async def get_static_file(request: Request, name: str) -> Response:
    """Serve one of the page's scripts, style sheets or icons."""
    return await _serve_file(request, _static_files, name)


async def _serve_file(request: Request, files: StaticFiles, name: str) -> Response:
    response = await files.get_response(name, request.scope)
    response.headers.update(STATIC_FILE_HEADERS)
    return response
