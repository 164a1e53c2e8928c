"""HTTP requests with retries and exponential backoff, which survive a restart of the service or of one replica."""

import io
import random
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import httpx

ImageInput = bytes | Path | str
"""An encoded JPEG, PNG, WebP, HEIC or AVIF image, or the path of one."""

INITIAL_BACKOFF_S = 0.1
MAX_BACKOFF_S = 4
RETRYABLE_ERRORS = (httpx.NetworkError, httpx.ConnectTimeout, httpx.RemoteProtocolError)
RETRYABLE_STATUS_CODES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)


class ServiceError(Exception):
    """An error response of the service. A failure to reach the service raises `httpx.TransportError` instead."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}"


def read_image(image: ImageInput) -> bytes:
    """Return the encoded image, reading it from disk if `image` is a path."""
    return Path(image).read_bytes() if isinstance(image, str | Path) else bytes(image)


def iter_backoff_delays_s() -> Iterator[float]:
    """Yield delays for exponential backoff, without end.

    The jitter keeps clients that were disconnected together from reconnecting together.
    """
    max_delay_s = INITIAL_BACKOFF_S
    while True:
        yield max_delay_s * random.uniform(0.5, 1)
        max_delay_s = min(2 * max_delay_s, MAX_BACKOFF_S)


def request_with_retries(http: httpx.Client, retry_s: float, method: str, path: str, **options: Any) -> httpx.Response:
    """Send a request and return its successful response, retrying until `retry_s` after the first failure.

    Raises `ServiceError` or `httpx.TransportError` for a failure that is not retryable or outlasts `retry_s`.
    """
    backoff_delays_s = iter_backoff_delays_s()
    deadline_s = None
    may_have_executed = False
    while True:
        delay_s = next(backoff_delays_s)
        try:
            response = http.request(method, path, **options)
        except RETRYABLE_ERRORS as error:
            last_error: Exception = error
            may_have_executed |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        else:
            if response.is_success:
                return response
            if may_have_executed and method == "DELETE" and response.status_code == HTTPStatus.NOT_FOUND:
                return httpx.Response(HTTPStatus.NO_CONTENT)  # an earlier attempt deleted it
            last_error = _to_service_error(response)
            if response.status_code not in RETRYABLE_STATUS_CODES:
                raise last_error
            may_have_executed = True
            retry_after = response.headers.get("retry-after", "")
            if retry_after.isdecimal():
                delay_s += int(retry_after)
        if deadline_s is None:
            deadline_s = time.monotonic() + retry_s
        if time.monotonic() + delay_s > deadline_s:
            raise last_error
        time.sleep(delay_s)
        if isinstance(body := options.get("content"), io.IOBase):
            body.seek(0)


def _to_service_error(response: httpx.Response) -> ServiceError:
    is_problem = response.headers.get("content-type") == "application/problem+json"
    detail = response.json()["detail"] if is_problem else response.reason_phrase
    return ServiceError(response.status_code, detail)
