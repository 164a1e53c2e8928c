"""Keeps one session's fits, restores and edits from taking the event loop and the GIL from the cameras."""

import asyncio
import re
from collections import Counter
from dataclasses import dataclass, field

from cachetools import LRUCache
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gazeserve.api.errors import build_problem_response
from gazeserve.errors import ServiceUnavailable
from gazeserve.serving.cpu_quota import CpuQuota

PACED_PATH_PATTERN = re.compile(r"/v1/sessions/([\w-]{1,64})(/calibration|/exhibit)?")  # frames have a fair queue
MAX_TRACKED_SESSIONS = 10_000
RECHECK_INTERVAL_S = 0.25


@dataclass
class _SessionState:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    quota: CpuQuota = field(default_factory=CpuQuota)
    failure_counts: Counter[str] = field(default_factory=Counter)
    """The 503 responses by method, since a store that rejects writes may still serve reads."""
    failure_detail: str = ""


class SessionPacingMiddleware:
    """Runs a session's requests one at a time and, while live frames arrive, within its `CpuQuota`.

    A deletion is never delayed.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._states: LRUCache[str, _SessionState] = LRUCache(MAX_TRACKED_SESSIONS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path_match = scope["type"] == "http" and PACED_PATH_PATTERN.fullmatch(scope["path"])
        if not path_match or scope["method"] == "DELETE":
            return await self._app(scope, receive, send)
        state = self._states.setdefault(path_match[1], _SessionState())
        request = _PacedRequest(state, scope, receive, send)
        try:
            await request.acquire_lock()
            await state.quota.run_metered(self._app(scope, request.receive_message, request.send_message))
        except ServiceUnavailable as error:
            scope["state"]["error_detail"] = str(error)  # logged by MetricsMiddleware
            await build_problem_response(error.status, str(error))(scope, receive, send)
        finally:
            request.release_lock()


class _PacedRequest:
    """Holds the session's lock, except while it waits for its client, whose connection may have stalled."""

    def __init__(self, state: _SessionState, scope: Scope, receive: Receive, send: Send) -> None:
        self._state = state
        self._scope = scope
        self._receive = receive
        self._send = send
        self._holds_lock = False

    async def acquire_lock(self) -> None:
        """Wait for the lock and the quota.

        Raises `ServiceUnavailable` if a request with the same method got a 503 meanwhile. Otherwise, during a store
        outage, each queued request would add its own store timeout to the wait of the next.
        """
        state = self._state
        method = self._scope["method"]
        failure_count = state.failure_counts[method]
        await state.lock.acquire()
        if state.failure_counts[method] != failure_count:
            state.lock.release()
            raise ServiceUnavailable(state.failure_detail)
        self._holds_lock = True
        while wait_s := state.quota.wait_s:
            if self._scope["state"]["runtime"].batcher.queue.expects_live_frames:
                await asyncio.sleep(min(wait_s, RECHECK_INTERVAL_S))
            else:
                state.quota.reset()

    def release_lock(self) -> None:
        """Release the lock if this request holds it."""
        if self._holds_lock:
            self._holds_lock = False
            self._state.lock.release()

    async def receive_message(self) -> Message:
        """Receive without the lock, and acquire it again once the body is complete."""
        self.release_lock()
        message = await self._receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            await self.acquire_lock()
        return message

    async def send_message(self, message: Message) -> None:
        """Record a 503 for the queued requests, and send without the lock."""
        if self._holds_lock and message.get("status") == ServiceUnavailable.status:
            self._state.failure_counts[self._scope["method"]] += 1
            self._state.failure_detail = self._scope["state"].get("error_detail", "")
        self.release_lock()
        await self._send(message)
