"""Exception handlers that convert every error to an RFC 9457 problem+json response."""

import json
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from gazeserve.api.key_verifier import THROTTLE_WINDOW_S
from gazeserve.errors import GazeserveError, format_validation_errors
from gazeserve.schemas.responses import ProblemDetails

PROBLEM_MEDIA_TYPE = "application/problem+json"
CLIENT_CLOSED_REQUEST = 499  # nginx's status code; it appears only in metrics and logs
HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": str(THROTTLE_WINDOW_S)},
    503: {"Retry-After": "1"},
}

_PROBLEM_CONTENT = {PROBLEM_MEDIA_TYPE: {"schema": ProblemDetails.model_json_schema()}}
OPENAPI_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "Client error.", "content": _PROBLEM_CONTENT},
    "5XX": {"description": "Overload, timeout or internal error.", "content": _PROBLEM_CONTENT},
}


def build_problem_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return a problem+json response, with the headers that `status` requires."""
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail}
    all_headers = {**HEADERS_BY_STATUS.get(status, {}), **(headers or {})}
    return Response(json.dumps(body), status, all_headers, PROBLEM_MEDIA_TYPE)


def register_exception_handlers(app: FastAPI) -> None:
    """Register a problem+json handler on `app` for each kind of exception."""

    @app.exception_handler(GazeserveError)
    async def handle_service_error(request: Request, error: GazeserveError) -> Response:
        request.state.error_detail = str(error)  # logged by MetricsMiddleware
        return build_problem_response(error.status, str(error))

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        return build_problem_response(422, format_validation_errors(_strip_location_prefix(error.errors())))

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        detail = f"{error.detail}. The routes are listed at /docs."
        return build_problem_response(error.status_code, detail, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def handle_client_disconnect(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=CLIENT_CLOSED_REQUEST)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, error: Exception) -> Response:
        return build_problem_response(500, "Internal server error. The service's log has the traceback.")


def _strip_location_prefix(errors: Sequence[Any]) -> list[Any]:
    """Remove the "body", "query" or "path" that FastAPI prepends to each error's location."""
    return [error | {"loc": error["loc"][1:] or error["loc"]} for error in errors]
