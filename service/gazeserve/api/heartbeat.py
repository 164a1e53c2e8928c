"""Lets the supervisor detect a server process whose event loop hangs, by the modification time of a file.

The kernel keeps assigning new connections to a hung process. Uvicorn's health check misses a blocked event loop,
because a thread responds to it, and its timeout must allow for a slow start.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from gazeserve.serving.metrics import MULTIPROCESS_DIRECTORY_VARIABLE

HEARTBEAT_INTERVAL_S = 0.5
MAX_MISSED_HEARTBEATS = 10


@asynccontextmanager
async def send_heartbeats(is_ready: Callable[[], bool]) -> AsyncIterator[None]:
    """Touch this process's heartbeat file from the event loop once `is_ready`. A lone process has no supervisor."""
    if MULTIPROCESS_DIRECTORY_VARIABLE not in os.environ:
        yield
        return
    path = _get_heartbeat_path(os.getpid())

    async def touch_periodically() -> None:
        while True:
            if is_ready():
                with suppress(OSError):  # without the file, the process is not monitored
                    path.touch()
            await asyncio.sleep(HEARTBEAT_INTERVAL_S)

    task = asyncio.create_task(touch_periodically())
    try:
        yield
    finally:
        task.cancel()
        remove_heartbeat(os.getpid())


def remove_heartbeat(pid: int) -> None:
    """Stop monitoring the process `pid`."""
    _get_heartbeat_path(pid).unlink(missing_ok=True)


class HeartbeatMonitor:
    """Counts polls instead of elapsed time, so that suspending the whole server is not mistaken for a hang."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[int, int]] = {}
        """By process id: the last modification time, and the number of polls since it changed."""

    def find_hung_pids(self, pids: list[int]) -> list[int]:
        """Return the processes that have missed `MAX_MISSED_HEARTBEATS`. Call it every `HEARTBEAT_INTERVAL_S`."""
        previous_states = self._states
        self._states = {}
        for pid in pids:
            with suppress(FileNotFoundError):
                modified_ns = _get_heartbeat_path(pid).stat().st_mtime_ns
                previous_ns, missed_count = previous_states.get(pid, (None, 0))
                self._states[pid] = (modified_ns, missed_count + 1 if modified_ns == previous_ns else 0)
        return [pid for pid, (_, missed_count) in self._states.items() if missed_count == MAX_MISSED_HEARTBEATS]


def _get_heartbeat_path(pid: int) -> Path:
    return Path(os.environ[MULTIPROCESS_DIRECTORY_VARIABLE]) / f"heartbeat-{pid}"
