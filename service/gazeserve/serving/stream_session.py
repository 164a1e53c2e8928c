"""A stream's access to its session: a cached `SessionContext`, and background writes of the visitor lease."""

import asyncio
import secrets
import time

from gazeserve.errors import GazeserveError, ServiceUnavailable
from gazeserve.schemas.records import VisitorLease, VisitorSnapshot
from gazeserve.serving.calibration import resolve_session_model
from gazeserve.serving.runtime import Runtime
from gazeserve.sessions.context import SessionContext
from gazeserve.sessions.updates import CLEARED_CALIBRATION_FIELDS, SessionUpdates, reset_calibration

VISITOR_LEASE_TTL_S = 60  # covers a restart of the service and the client's reconnection backoff
LEASE_TAKEOVER_S = 5  # a standby stream takes over a lease that was not renewed for this long
LEASE_RENEWAL_INTERVAL_S = 2
STORE_WAIT_TIMEOUT_S = 0.25  # the longest that one store call may delay a frame
STORE_BACKOFF_S = 1.0


class StreamSession:
    """Keeps one stream's session up to date. During a store outage, the stream continues with the cached context."""

    def __init__(self, runtime: Runtime, context: SessionContext) -> None:
        self._runtime = runtime
        self._cached_context = context
        self._is_walk_up = context.session.mode == "walk_up"
        self.uses_visitor_lease = self._is_walk_up or context.installation is not None
        self._stream_id = secrets.token_urlsafe(6)
        self._change_counter = runtime.store.watch_session(context.session.id)
        self._applied_change_count = self._change_counter.value
        self._next_poll_s = 0.0
        self._backoff_until_s = 0.0
        self._next_renewal_s = 0.0
        self._unsaved_visitors: list[VisitorSnapshot] | None = None
        self._pending_reset_count = 0
        """Calibration resets that apply in this stream but have not reached the store."""
        self._has_written_lease = False
        self._is_released = False
        self._flushed_counts: set[tuple[int, int]] = set()
        """Per counted visitor in the stored lease: the track ID, and how many regions they have viewed."""
        self._save_task: asyncio.Task[None] | None = None

    @property
    def context(self) -> SessionContext:
        """The context for the next frame, without the calibration if that may belong to another visitor."""
        context = self._cached_context
        if self._pending_reset_count or (self._is_walk_up and self._has_lost_lease(context)):
            return SessionContext(context.session.model_copy(update=CLEARED_CALIBRATION_FIELDS), context.installation)
        return context

    @property
    def is_lease_renewal_due(self) -> bool:
        """Whether `LEASE_RENEWAL_INTERVAL_S` has elapsed since the last `save_visitors`."""
        return time.monotonic() > self._next_renewal_s

    @property
    def is_standby(self) -> bool:
        """Whether another stream of the session holds the lease, as a second tab does. Only the holder counts."""
        return self._has_lost_lease(self._cached_context)

    def take_over_stale_lease(self) -> None:
        """Leave standby if the holder has stopped renewing the lease. Call it only while the camera works."""
        lease = self._cached_context.session.visitor_lease
        if lease and self.is_standby and time.time() > lease.expires_at_s - VISITOR_LEASE_TTL_S + LEASE_TAKEOVER_S:
            self._has_written_lease = False
            self._next_renewal_s = 0

    async def refresh_context(self) -> None:
        """Reload and renew the session, backing off if the store is slow or unavailable.

        It reads only after a write by this process or after the backend's poll interval, so that store traffic does not
        depend on the frame rate.

        Raises `NotFound` if the session has ended, and `Conflict` if its model is no longer served.
        """
        session_id = self._cached_context.session.id
        if not session_id or time.monotonic() < self._backoff_until_s:
            return
        change_count = self._change_counter.value
        is_current = change_count == self._applied_change_count and time.monotonic() < self._next_poll_s
        is_restoring_visitors = self.uses_visitor_lease and self._save_task is None  # needs the latest lease
        if is_current and not is_restoring_visitors:
            return
        try:
            async with asyncio.timeout(STORE_WAIT_TIMEOUT_S):
                context = await self._runtime.store.get_and_renew_session(session_id, self._stream_id)
        except (ServiceUnavailable, TimeoutError) as error:
            if isinstance(error, TimeoutError):  # the store counts its own failures
                self._runtime.metrics.store_failures.inc()
            self._backoff_until_s = time.monotonic() + STORE_BACKOFF_S
        else:
            resolve_session_model(self._runtime, context.session)
            self._set_context(context, change_count)

    def save_visitors(self, visitors: list[VisitorSnapshot], primary_left: bool) -> None:
        """Write the visitor lease in the background. In walk-up mode, `primary_left` also resets the calibration."""
        self._unsaved_visitors = visitors
        self._next_renewal_s = time.monotonic() + LEASE_RENEWAL_INTERVAL_S
        if primary_left and self._is_walk_up:
            self._pending_reset_count += 1
        if self._save_task is None or self._save_task.done():
            self._save_task = asyncio.create_task(self._save_with_retries())

    async def wait_for_pending_resets(self) -> bool:
        """Wait up to `STORE_WAIT_TIMEOUT_S` for calibration resets to reach the store, and return whether all have."""
        if self._save_task and self._pending_reset_count and time.monotonic() > self._backoff_until_s:
            await asyncio.wait([self._save_task], timeout=STORE_WAIT_TIMEOUT_S)
        return not self._pending_reset_count

    async def close(self, is_final: bool) -> None:
        """Release the lease if `is_final`, and wait up to the store timeout. A lease that is left expires by itself."""
        if is_final and self._save_task:
            self._is_released = True
            self.save_visitors([], primary_left=False)
        if self._save_task:
            await asyncio.wait([self._save_task], timeout=self._runtime.settings.store_timeout_s)
            self._save_task.cancel()

    def _set_context(self, context: SessionContext, change_count: int) -> None:
        self._cached_context = context
        self._applied_change_count = change_count
        self._next_poll_s = time.monotonic() + self._runtime.store.backend.poll_interval_s

    def _has_lost_lease(self, context: SessionContext) -> bool:
        """Return whether a newer stream holds the lease, as when a client reconnects before this socket times out."""
        lease = context.session.visitor_lease
        return self._has_written_lease and lease is not None and lease.stream_id != self._stream_id

    async def _save_with_retries(self) -> None:
        while (visitors := self._unsaved_visitors) is not None:
            reset_count = self._pending_reset_count
            try:
                await self._flush_counts(visitors)
                await self._write_lease(visitors, reset_count)
            except ServiceUnavailable:
                await asyncio.sleep(STORE_BACKOFF_S)
            except GazeserveError:
                return  # the session has ended, which the next `refresh_context` reports

    async def _flush_counts(self, visitors: list[VisitorSnapshot]) -> None:
        """Store the visitor counts before the lease that marks them as counted, so that a crash loses neither."""
        counts = {(visitor.track_id, len(visitor.viewed_regions)) for visitor in visitors if visitor.counted}
        if self._cached_context.installation and not counts <= self._flushed_counts:
            await self._runtime.attention_writer.flush()
        self._flushed_counts = counts

    async def _write_lease(self, visitors: list[VisitorSnapshot], reset_count: int) -> None:
        def compute_updates(context: SessionContext) -> SessionUpdates:
            if self._has_lost_lease(context):
                return {}
            expires_at_s = time.time() + VISITOR_LEASE_TTL_S
            lease = VisitorLease(stream_id=self._stream_id, expires_at_s=expires_at_s, visitors=visitors)
            updates: SessionUpdates = {"visitor_lease": None if self._is_released else lease}
            if reset_count:
                updates |= reset_calibration(context)
            return updates

        session_id = self._cached_context.session.id
        change_count = self._change_counter.value + 1  # includes this write
        context = await self._runtime.store.update_session(session_id, compute_updates, self._stream_id)
        self._set_context(context, change_count)
        self._has_written_lease = True
        self._pending_reset_count -= reset_count
        if self._unsaved_visitors is visitors:  # otherwise a newer snapshot arrived during the write
            self._unsaved_visitors = None
