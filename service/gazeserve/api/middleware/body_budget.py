"""Limits the total memory of the request bodies in a process."""

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gazeserve.api.uploads import get_client_key
from gazeserve.serving.memory_budget import MemoryBudget

MAX_CLIENT_FRACTION = 0.75  # by default, the rest holds another client's largest body
EXEMPT_BODY_BYTES = 256 << 10  # per body, so that large uploads cannot starve webcam frames
CLIP_PATH = "/v1/gaze/clip"  # has a separate budget


class BodyBudgetMiddleware:
    """Charges a body's received bytes to a `MemoryBudget` until the response is sent.

    `Content-Length` is not charged, because a client can declare any size at no cost.
    """

    def __init__(self, app: ASGIApp, budget_bytes: int) -> None:
        self._app = app
        self._budget = MemoryBudget(
            budget_bytes,
            variable_name="GAZESERVE_BODY_BUDGET_BYTES",
            max_reservations=None,
            max_client_fraction=MAX_CLIENT_FRACTION,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == CLIP_PATH:
            return await self._app(scope, receive, send)
        received_bytes = 0
        is_evictable = False
        with self._budget.open_reservation() as reservation:

            async def receive_within_budget() -> Message:
                nonlocal received_bytes, is_evictable
                if is_evictable:
                    async with reservation.allow_eviction():
                        message = await receive()
                else:
                    message = await receive()
                received_bytes += len(message.get("body", b""))
                if received_bytes > EXEMPT_BODY_BYTES and message["type"] == "http.request":
                    reservation.client_key = reservation.client_key or get_client_key(Request(scope))
                    reservation.resize(received_bytes - EXEMPT_BODY_BYTES)
                    is_evictable = message.get("more_body", False)
                return message

            return await self._app(scope, receive_within_budget, send)
