"""A token bucket of CPU time, and the measurement of what a request uses on the event loop and in threads."""

import time
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

BURST_CPU_S = 0.5  # several calibration fits
CPU_FRACTION = 0.05
MAX_WAIT_S = 2  # so that one long fit on a slow machine does not make the next request time out


class CpuQuota:
    """Refills at `CPU_FRACTION` of one core, up to `BURST_CPU_S`. Debt beyond `MAX_WAIT_S` of refilling is dropped."""

    def __init__(self) -> None:
        self._repaid_at_s = 0.0

    @property
    def wait_s(self) -> float:
        """The time until the balance is no longer negative."""
        return max(0, self._repaid_at_s - time.monotonic() - BURST_CPU_S / CPU_FRACTION)

    def reset(self) -> None:
        """Refill the bucket."""
        self._repaid_at_s = 0.0

    @contextmanager
    def charge_thread_time(self) -> Iterator[None]:
        """Charge the CPU time that the calling thread uses within the block."""
        start_s = time.thread_time()
        try:
            yield
        finally:
            used_s = time.thread_time() - start_s
            self._repaid_at_s = max(self._repaid_at_s, time.monotonic()) + used_s / CPU_FRACTION
            self._repaid_at_s -= max(0, self.wait_s - MAX_WAIT_S)

    @types.coroutine
    def run_metered(self, awaitable: Awaitable[None]) -> Generator[Any, Any]:
        """Await `awaitable`, and charge each of its steps on the event loop, but not the time between them."""
        steps = awaitable.__await__()
        error: BaseException | None = None
        token = _current_quota.set(self)
        try:
            while True:
                with self.charge_thread_time():
                    try:
                        future = steps.throw(error) if error else steps.send(None)
                    except StopIteration:
                        return
                try:
                    error = None
                    yield future
                except BaseException as thrown_error:  # such as a cancellation, which `awaitable` handles
                    error = thrown_error
        finally:
            _current_quota.reset(token)


_current_quota: ContextVar[CpuQuota | None] = ContextVar("cpu_quota", default=None)


def meter_function[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wrap `function`, which will run in another thread, so that it is charged to the current request's quota."""
    quota = _current_quota.get()
    return quota.charge_thread_time()(function) if quota else function
