"""When a stream on Redis reads its session."""

from types import SimpleNamespace

import pytest
from redis import Redis

from gazeserve.errors import NotFound
from gazeserve.schemas.records import Installation, Session
from gazeserve.schemas.screen import Screen
from gazeserve.serving import stream_session
from gazeserve.serving.stream_session import StreamSession
from gazeserve.sessions.backends.redis import RedisBackend
from gazeserve.sessions.store import SessionStore

pytestmark = pytest.mark.anyio

INSTALLATION = Installation(name="hall", screen=Screen())


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s, time=stream_session.time.time)
    monkeypatch.setattr(stream_session, "time", clock)
    return clock


@pytest.fixture
async def stores(own_redis):
    """The stream's store, and another replica's."""
    stores = [SessionStore(RedisBackend(own_redis.url, timeout_s=30), 10, 10) for _ in range(2)]
    yield stores
    for store in stores:
        await store.backend.close()


@pytest.fixture
async def stream(stores, clock, monkeypatch):
    """A stream in an installation, which has written its visitor lease."""
    monkeypatch.setattr(stream_session, "resolve_session_model", lambda *_: None)
    monkeypatch.setattr(stream_session, "STORE_WAIT_TIMEOUT_S", 30)
    await stores[0].put_installation("hall", lambda _: INSTALLATION)
    context = await stores[0].create_session(Session(model="m@1", installation="hall"))
    stream = StreamSession(SimpleNamespace(store=stores[0], settings=SimpleNamespace(store_timeout_s=30)), context)
    stream.save_visitors([], primary_left=False)
    await stream.close(is_final=False)  # waits for the write
    return stream


@pytest.mark.parametrize("frames_per_s", [4, 64])
async def test_redis_calls_do_not_depend_on_frame_rate(stream, clock, own_redis, frames_per_s):
    with Redis.from_url(own_redis.url) as client:
        client.config_resetstat()
        for _ in range(5 * frames_per_s):
            clock.now_s += 1 / frames_per_s
            await stream.refresh_context()
        assert client.info("commandstats")["cmdstat_evalsha"]["calls"] == 10


@pytest.mark.parametrize(
    ("store_index", "delay_s"), [pytest.param(0, 0, id="same_process"), pytest.param(1, 0.5, id="other_replica")]
)
async def test_changes_apply_within_delay(stream, stores, clock, store_index, delay_s):
    store = stores[store_index]
    session_id = stream.context.session.id

    async def read_context_after_delay():
        clock.now_s += delay_s
        await stream.refresh_context()
        return stream.context

    await store.update_session(session_id, lambda _: {"mirrored": True})
    assert (await read_context_after_delay()).session.mirrored
    await store.put_installation("hall", lambda _: INSTALLATION.model_copy(update={"stopped": True}))
    assert (await read_context_after_delay()).installation.stopped
    await store.delete_session(session_id)
    with pytest.raises(NotFound):
        await read_context_after_delay()
