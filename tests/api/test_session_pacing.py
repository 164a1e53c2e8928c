"""Pacing of one session's requests by their CPU time, on a simulated clock."""

import asyncio
from types import SimpleNamespace

import pytest

from gazeserve.api.middleware import session_pacing
from gazeserve.api.middleware.session_pacing import SessionPacingMiddleware
from gazeserve.serving import cpu_quota
from gazeserve.serving.cpu_quota import meter_function

pytestmark = pytest.mark.anyio

COMPLETE_BODY = {"type": "http.request", "body": b"{}"}


class PacingHarness:
    """An application whose requests use `step_cpu_s` on the event loop, and as much in a thread."""

    def __init__(self):
        self.now_s = 1000
        self.cpu_s = 0
        self.step_cpu_s = 1 / 8
        self.queue = SimpleNamespace(expects_live_frames=True)
        self.may_finish = asyncio.Event()
        self.may_finish.set()
        self.started_count = 0
        self._middleware = SessionPacingMiddleware(self._handle_request)

    async def advance_clock(self, duration_s):
        self.now_s += duration_s

    async def send_request(self, method="POST", path="/v1/sessions/a/calibration"):
        """Return how long the request was delayed."""
        start_s = self.now_s
        runtime = SimpleNamespace(batcher=self)
        await self._middleware({"type": "http", "method": method, "path": path, "state": {"runtime": runtime}}, 0, 0)
        return self.now_s - start_s

    def _use_cpu(self):
        self.cpu_s += self.step_cpu_s

    async def _handle_request(self, *_):
        self.started_count += 1
        self._use_cpu()
        await self.may_finish.wait()
        function = meter_function(self._use_cpu)
        loop = asyncio.get_running_loop()
        finished = loop.create_future()
        loop.call_soon(lambda: finished.set_result(function()))  # outside the request's steps, as a thread is
        await finished


@pytest.fixture
async def harness(monkeypatch):
    harness = PacingHarness()
    clock = SimpleNamespace(monotonic=lambda: harness.now_s, thread_time=lambda: harness.cpu_s)
    monkeypatch.setattr(cpu_quota, "time", clock)
    monkeypatch.setattr(session_pacing, "asyncio", SimpleNamespace(sleep=harness.advance_clock))
    return harness


async def test_requests_past_burst_wait_up_to_max_wait(harness):
    assert [await harness.send_request() for _ in range(5)] == [0, 0, 0, 2, 2]
    assert await harness.send_request(path="/v1/sessions/b/calibration") == 0
    assert await harness.send_request(path="/v1/sessions/a/calibration/samples") == 0
    assert await harness.send_request("DELETE") == 0


async def test_small_debt_is_repaid_at_cpu_fraction(harness):
    harness.step_cpu_s = 1 / 32
    assert [await harness.send_request() for _ in range(11)] == [0] * 9 + [1.25] * 2


async def test_requests_do_not_wait_without_live_frames(harness):
    harness.queue.expects_live_frames = False
    assert [await harness.send_request() for _ in range(8)] == [0] * 8


async def test_session_runs_one_request_at_a_time_and_cancellation_releases_it(harness):
    harness.may_finish.clear()
    first, second = (asyncio.create_task(harness.send_request()) for _ in range(2))
    await asyncio.sleep(0)
    assert harness.started_count == 1
    first.cancel()
    harness.may_finish.set()
    assert await second == 0
    assert first.cancelled()


async def call_middleware(middleware, method, received_messages):
    """Return the response's status."""
    sent_messages = asyncio.Queue()
    scope = {"type": "http", "method": method, "path": "/v1/sessions/a", "state": {}}
    await middleware(scope, received_messages.get, sent_messages.put)
    return sent_messages.get_nowait()["status"]


async def test_stalled_body_does_not_block_other_requests():
    async def handle_request(scope, receive, send):
        while scope["method"] == "PATCH" and (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": 200})

    middleware = SessionPacingMiddleware(handle_request)
    body_messages = asyncio.Queue()
    body_messages.put_nowait(COMPLETE_BODY | {"more_body": True})
    stalled_request = asyncio.create_task(call_middleware(middleware, "PATCH", body_messages))
    await asyncio.sleep(0)
    assert await asyncio.wait_for(call_middleware(middleware, "GET", asyncio.Queue()), 30) == 200
    body_messages.put_nowait(COMPLETE_BODY)
    assert await stalled_request == 200


async def test_queued_writes_share_one_store_timeout():
    store_calls = []

    async def handle_request(scope, receive, send):
        await receive()
        store_calls.append(scope["method"])
        await asyncio.sleep(0.01)
        await send({"type": "http.response.start", "status": 200 if scope["method"] == "GET" else 503})

    middleware = SessionPacingMiddleware(handle_request)
    body_messages = asyncio.Queue()
    for _ in range(11):
        body_messages.put_nowait(COMPLETE_BODY)
    requests = [call_middleware(middleware, method, body_messages) for method in ["PATCH"] * 9 + ["GET"]]
    assert await asyncio.gather(*requests) == [503] * 9 + [200]
    assert store_calls == ["PATCH", "GET"]
    await call_middleware(middleware, "PATCH", body_messages)
    assert store_calls == ["PATCH", "GET", "PATCH"]
