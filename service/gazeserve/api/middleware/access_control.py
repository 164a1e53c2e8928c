"""Access control by host, origin, API key and session ID, before any request body is read.

A route requires the API key unless this module lists it.
"""

import re
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from urllib.parse import parse_qsl

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gazeserve.api.errors import build_problem_response
from gazeserve.api.key_verifier import MAX_WRONG_KEYS, THROTTLE_WINDOW_S, KeyStatus, KeyVerifier
from gazeserve.api.stream_handler import close_with_error
from gazeserve.errors import Forbidden, GazeserveError, ServiceUnavailable, TooManyRequests, Unauthorized
from gazeserve.origins import WILDCARD, normalize_origin, parse_hostname, parse_ip_address
from gazeserve.settings import Settings

PROBE_PATHS = frozenset({"/healthz", "/readyz", "/metrics"})
PUBLIC_PATHS = frozenset(
    {"/", "/gazeserve.js", "/gazeserve.d.ts", "/docs", "/openapi.json", "/v1/calibration/targets", "/v1/features"}
)
PUBLIC_PATH_PREFIXES = ("/static/", "/static-offline-docs/")
SESSION_QUERY_ROUTE_LIMITS = {"/v1/gaze": 32, "/v1/gaze/clip": 1, "/v1/stream": 4}
"""Routes that take `session_id` in the query, with their concurrency limits per session.

These routes load the session before anything else, so the middleware does not verify that it exists.
"""
SESSION_PATH_PATTERN = re.compile(r"/v1/sessions/([^/]+)")
DEFAULT_SESSION_CONCURRENCY_LIMIT = 32

LOCAL_HOSTS = ("localhost", "*.localhost")
EXPOSED_HEADERS = (
    "ETag",
    "Retry-After",
    "Content-Disposition",
    "Gazeserve-Truncated",
    "Gazeserve-Smoothing",
    "Gazeserve-People",
)
HEADER_CACHE_SIZE = 64
MAX_QUOTED_HEADER_BYTES = 100


def is_public_route(method: str, path: str) -> bool:
    """Return whether the route needs no credentials."""
    if method not in ("GET", "HEAD"):
        return False
    return path in PUBLIC_PATHS or path in PROBE_PATHS or path.startswith(PUBLIC_PATH_PREFIXES)


class AccessControlMiddleware:
    """Checks `Host` (against DNS rebinding), then `Origin` (against cross-site requests), then credentials."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._key_verifier = KeyVerifier(settings.api_key.get_secret_value().encode()) if settings.api_key else None
        self._allowed_origins = settings.cors_origins
        # With an API key any host is safe: a page that uses DNS rebinding still lacks the key.
        default_hosts = [WILDCARD] if settings.api_key else []
        self._host_patterns = (*LOCAL_HOSTS, *(settings.allowed_hosts or default_hosts))
        self._is_allowed_host = lru_cache(maxsize=HEADER_CACHE_SIZE)(self._match_host)
        self._is_allowed_origin = lru_cache(maxsize=HEADER_CACHE_SIZE)(self._match_origin)
        self._active_request_counts: Counter[tuple[str, str]] = Counter()
        self._authenticated_app: ASGIApp = self._authenticate_request if settings.api_key else app
        if self._allowed_origins:  # CORS wraps authentication, so that an allowed origin can read a 401 response
            self._authenticated_app = CORSMiddleware(
                self._authenticated_app,
                self._allowed_origins,
                allow_methods=[WILDCARD],
                allow_headers=[WILDCARD],
                allow_private_network=True,
                expose_headers=EXPOSED_HEADERS,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            self._check_host_and_origin(scope)
        except Forbidden as error:
            return await _reject_request(error, scope, receive, send)
        return await self._authenticated_app(scope, receive, send)

    def _check_host_and_origin(self, scope: Scope) -> None:
        headers = dict(scope["headers"])
        host = headers.get(b"host")
        if host and not self._is_allowed_host(host) and scope["path"] not in PROBE_PATHS:
            raise Forbidden(f"Host {_quote_header(host)} is not allowed. Add its name to GAZESERVE_ALLOWED_HOSTS.")
        if is_public_route(scope.get("method", ""), scope["path"]):
            return
        origin = headers.get(b"origin")
        if origin is None:
            # Browsers send no Origin for the images, scripts and frames that a page embeds.
            is_cross_origin = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
            if is_cross_origin and headers.get(b"sec-fetch-dest") != b"document":
                raise Forbidden(
                    "Cross-origin embedding is not allowed. Use fetch(), from an origin in GAZESERVE_CORS_ORIGINS."
                )
        elif not self._is_allowed_origin(origin, host, headers.get(b"x-forwarded-host")):
            raise Forbidden(f"Origin {_quote_header(origin)} is not allowed. Add it to GAZESERVE_CORS_ORIGINS.")

    def _match_host(self, host_header: bytes) -> bool:
        """Accept an allowed hostname or any IP address, since DNS rebinding needs a name."""
        hostname = parse_hostname(host_header.decode("latin-1")) or ""
        if parse_ip_address(hostname):
            return True
        return any(fnmatchcase(hostname, pattern) for pattern in self._host_patterns)

    def _match_origin(self, origin_header: bytes, *host_headers: bytes | None) -> bool:
        """Accept an allowed origin, or the service's own as `Host` or `X-Forwarded-Host` gives it.

        The scheme is taken from the origin, since a proxy may terminate TLS. No page can set either host header.
        """
        origin = origin_header.decode("latin-1").lower()
        if origin in self._allowed_origins or WILDCARD in self._allowed_origins:
            return True
        scheme = origin.partition(":")[0]
        for host_header in filter(None, host_headers):
            first_host = host_header.decode("latin-1").partition(",")[0]
            with suppress(ValueError):
                if origin == normalize_origin(f"{scheme}://{first_host}"):
                    return True
        return False

    async def _authenticate_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        assert self._key_verifier
        key_status = self._key_verifier.verify_key(_get_bearer_token(scope), scope)
        if key_status is KeyStatus.CORRECT or is_public_route(scope.get("method", ""), path):
            return await self._app(scope, receive, send)
        try:
            session_id = await _authenticate_session(scope, key_status)
            route_name = path if path in SESSION_QUERY_ROUTE_LIMITS else "the session routes"
            counter_key = (session_id, route_name)
            limit = SESSION_QUERY_ROUTE_LIMITS.get(path, DEFAULT_SESSION_CONCURRENCY_LIMIT)
            if self._active_request_counts[counter_key] >= limit:
                raise ServiceUnavailable(
                    f"Without the API key, a session is limited to {limit} concurrent requests to {route_name}."
                )
        except GazeserveError as error:
            return await _reject_request(error, scope, receive, send)
        self._active_request_counts[counter_key] += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._active_request_counts[counter_key] -= 1
            if not self._active_request_counts[counter_key]:
                del self._active_request_counts[counter_key]


async def _authenticate_session(scope: Scope, key_status: KeyStatus) -> str:
    """Return the session ID that serves as the request's credential in place of the API key."""
    path = scope["path"]
    accepts_query_session = path in SESSION_QUERY_ROUTE_LIMITS
    if accepts_query_session and (session_id := _get_unique_session_id(scope["query_string"])):
        return session_id
    if path_match := SESSION_PATH_PATTERN.match(path):
        session_id = path_match[1]
        # Consent to a recording can be withdrawn after its session has expired.
        withdraws_consent = scope.get("method") == "DELETE" and path == f"{path_match[0]}/recording"
        if not withdraws_consent:
            await scope["state"]["runtime"].store.require_session(session_id)
        return session_id
    if key_status is KeyStatus.THROTTLED:
        raise TooManyRequests(f"This address has sent {MAX_WRONG_KEYS} wrong API keys. Retry in {THROTTLE_WINDOW_S} s.")
    alternative = ", or one session_id in the query" if accepts_query_session else ""
    requirement = f"This route requires the header `Authorization: Bearer` with the service's API key{alternative}."
    raise Unauthorized(f"The API key is wrong. {requirement}" if key_status is KeyStatus.WRONG else requirement)


def _get_bearer_token(scope: Scope) -> bytes:
    authorization = dict(scope["headers"]).get(b"authorization", b"")
    scheme, _, token = authorization.partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""


def _get_unique_session_id(query_string: bytes) -> str:
    """Return `session_id` if it occurs exactly once, so that all query parsers agree on it. Otherwise return ""."""
    parameters = parse_qsl(query_string.decode("latin-1"), keep_blank_values=True)
    session_ids = [value for name, value in parameters if name == "session_id"]
    return session_ids[0] if len(session_ids) == 1 else ""


def _quote_header(value: bytes) -> str:
    return repr(value[:MAX_QUOTED_HEADER_BYTES].decode("latin-1"))


async def _reject_request(error: GazeserveError, scope: Scope, receive: Receive, send: Send) -> None:
    scope["state"]["error_detail"] = str(error)  # logged by MetricsMiddleware
    if scope["type"] == "http":
        await build_problem_response(error.status, str(error))(scope, receive, send)
        return
    # A browser cannot read why a handshake failed, so accept the WebSocket, send the error and close it.
    await send({"type": "websocket.accept"})
    await close_with_error(error, send)
