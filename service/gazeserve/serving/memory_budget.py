"""A memory limit that concurrent uploads share."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from gazeserve.errors import ServiceUnavailable
from gazeserve.serving.metrics import Metrics

MAX_CLIP_UPLOADS = 64


class MemoryBudget:
    """Tracks the bytes that uploads hold, up to `max_bytes` in total. Not thread-safe: use it on the event loop.

    When it is exhausted, the largest incomplete upload of the client that holds the most is rejected. A complete
    upload cannot be, so one client's complete uploads may only hold `max_client_fraction` of the budget.

    The defaults are those of the clip budget. `metrics` receives the total as the gauge `clip_bytes`, and
    `variable_name` is the setting that the error message names.
    """

    def __init__(
        self,
        max_bytes: int,
        metrics: Metrics | None = None,
        *,
        variable_name: str = "GAZESERVE_CLIP_BUDGET_BYTES",
        max_reservations: int | None = MAX_CLIP_UPLOADS,
        max_client_fraction: float = 1,
    ) -> None:
        self._max_client_bytes = max_client_fraction * max_bytes
        self._max_bytes = max_bytes
        self._metrics = metrics
        self._variable_name = variable_name
        self._max_reservations = max_reservations
        self._reserved_bytes: dict[Reservation, int] = {}
        self._total_bytes = 0

    @contextmanager
    def open_reservation(self) -> Iterator[Reservation]:
        """Yield an empty reservation for one upload, and release it on exit."""
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            self._release_reservation(reservation)

    def resize_reservation(self, reservation: Reservation, size_bytes: int) -> None:
        """Set the reservation's size, evicting other uploads if necessary. The only one may exceed `max_bytes`.

        Raises `ServiceUnavailable` instead of waiting, because uploads that wait for each other could deadlock.
        """
        self._release_reservation(reservation)
        if self._max_reservations is not None and len(self._reserved_bytes) >= self._max_reservations:
            raise ServiceUnavailable(
                f"This process has reached its limit of {self._max_reservations} concurrent uploads."
                " Retry when one has finished."
            )
        complete_bytes = self._count_complete_bytes(reservation.client_key)
        if complete_bytes and complete_bytes + size_bytes > self._max_client_bytes:
            raise self.build_exhausted_error()
        while self._reserved_bytes and self._total_bytes + size_bytes > self._max_bytes:
            rejected = self._select_rejected_reservation(reservation, size_bytes)
            if rejected is reservation:
                raise self.build_exhausted_error()
            self._release_reservation(rejected)
            rejected.evict()
        self._reserved_bytes[reservation] = size_bytes
        self._add_to_total(size_bytes)

    def build_exhausted_error(self) -> ServiceUnavailable:
        """Return the error for a rejected upload."""
        return ServiceUnavailable(
            f"Concurrent uploads exceed the memory budget of {self._max_bytes:,} bytes ({self._variable_name})."
            " Retry when one has finished."
        )

    def _count_complete_bytes(self, client_key: str) -> int:
        return sum(
            size_bytes
            for reservation, size_bytes in self._reserved_bytes.items()
            if reservation.client_key == client_key and not reservation.is_evictable
        )

    def _select_rejected_reservation(self, growing: Reservation, size_bytes: int) -> Reservation:
        sizes = {growing: size_bytes} | self._reserved_bytes  # a tie rejects the first, which is `growing`
        client_bytes: Counter[str] = Counter()
        for reservation, reserved_bytes in sizes.items():
            client_bytes[reservation.client_key] += reserved_bytes
        candidates = [reservation for reservation in sizes if reservation is growing or reservation.is_evictable]
        return max(candidates, key=lambda reservation: (client_bytes[reservation.client_key], sizes[reservation]))

    def _release_reservation(self, reservation: Reservation) -> None:
        if reservation in self._reserved_bytes:
            self._add_to_total(-self._reserved_bytes.pop(reservation))

    def _add_to_total(self, growth_bytes: int) -> None:
        self._total_bytes += growth_bytes
        if self._metrics:
            self._metrics.clip_bytes.set(self._total_bytes)


class Reservation:
    """One upload's part of a `MemoryBudget`. Reservations with the same `client_key` belong to one client."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.client_key = ""
        self._budget = budget
        self._cancel_scope: asyncio.Timeout | None = None
        self._is_evicted = False

    @property
    def is_evictable(self) -> bool:
        """Whether the upload is inside `allow_eviction`."""
        return self._cancel_scope is not None

    def resize(self, size_bytes: int) -> None:
        """Set the upload's size in bytes, or raise `ServiceUnavailable`."""
        if self._is_evicted:
            raise self._budget.build_exhausted_error()
        self._budget.resize_reservation(self, size_bytes)

    @asynccontextmanager
    async def allow_eviction(self) -> AsyncIterator[None]:
        """Wrap a wait for more of the body. An eviction cancels the wait and raises `ServiceUnavailable`."""
        try:
            async with asyncio.timeout(None) as self._cancel_scope:
                yield
        except TimeoutError:
            if not self._is_evicted:
                raise
        finally:
            self._cancel_scope = None
        if self._is_evicted:
            raise self._budget.build_exhausted_error()

    def evict(self) -> None:
        """Interrupt the upload, so that it frees its memory."""
        self._is_evicted = True
        if self._cancel_scope:
            self._cancel_scope.reschedule(0)
