"""Exceptions for errors that a user can act on. Each has an HTTP status, and its message names the cause."""

from collections.abc import Mapping, Sequence
from typing import Any

MAX_REPORTED_ERRORS = 8
MAX_FIELD_PATH_LENGTH = 100
MAX_VALUE_LENGTH = 40


class GazeserveError(Exception):
    """The base class. Its message is sent to the client or printed without a traceback."""

    status = 500


class Unauthorized(GazeserveError):
    """The API key is missing or wrong."""

    status = 401


class Forbidden(GazeserveError):
    """The request's host or origin is not allowed."""

    status = 403


class NotFound(GazeserveError):
    """A resource, such as a session, an installation or a model, does not exist."""

    status = 404


class RequestTimeout(GazeserveError):
    """The client did not send its data in time."""

    status = 408


class Conflict(GazeserveError):
    """The request is incompatible with the resource's current state."""

    status = 409


class PreconditionFailed(GazeserveError):
    """The resource does not satisfy the request's `If-Match` or `If-None-Match`."""

    status = 412


class PayloadTooLarge(GazeserveError):
    """The input exceeds a limit on its bytes, pixels or duration."""

    status = 413


class InvalidInput(GazeserveError):
    """The input is malformed or out of range."""

    status = 422


class TooManyRequests(GazeserveError):
    """The client has sent too many wrong API keys."""

    status = 429


class ModelUnavailable(GazeserveError):
    """A model's files are missing or corrupt, or its device cannot run it."""


class ServiceUnavailable(GazeserveError):
    """A transient error that the client may retry: a full queue, a store outage or a service that is warming up."""

    status = 503


class DeadlineExceeded(GazeserveError):
    """The service did not finish the work within its deadline."""

    status = 504


def format_validation_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """Format pydantic's errors as one line that names each field, its constraint and the rejected value."""
    messages = []
    for error in errors[:MAX_REPORTED_ERRORS]:
        message = error["msg"].removeprefix("Value error, ")
        if field_path := ".".join(map(str, error["loc"])):
            message = f"{field_path[:MAX_FIELD_PATH_LENGTH]}: {message}"
        value = error.get("input")
        # A custom validator (type "value_error") includes the value in its own message.
        if isinstance(value, str | float | int) and error["type"] != "value_error":
            message += f" (got {value!r:.{MAX_VALUE_LENGTH}})"
        messages.append(message)
    return "; ".join(messages)
