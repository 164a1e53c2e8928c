"""Tells a server's processes, through shared memory, whether one of them leaves its core idle."""

import mmap
import os
import time
from pathlib import Path

import numpy as np

FILE_NAME = "activity"
SLOT_COUNT = 128  # Processes whose IDs share a slot count as one, which costs only some throughput.
MAX_BUSY_S = 1.0  # A process that died in a batch counts as idle after this time.
IDLE_DELAY_S = 0.003  # After a batch, the event loop needs the core for the responses and the next requests.


class ProcessActivity:
    """Each process has a slot with the time on the monotonic clock until which it is busy."""

    def __init__(self, directory: Path, process_count: int, pid: int | None = None) -> None:
        with (directory / FILE_NAME).open("a+b") as file:
            file.truncate(SLOT_COUNT * np.float64().itemsize)
            self._busy_until_s = np.frombuffer(mmap.mmap(file.fileno(), 0), np.float64)
        self._slot = (pid or os.getpid()) % SLOT_COUNT
        self._process_count = process_count

    def set_busy(self, is_busy: bool) -> None:
        """Publish whether this process is running a batch."""
        self._busy_until_s[self._slot] = time.monotonic() + (MAX_BUSY_S if is_busy else IDLE_DELAY_S)

    @property
    def has_idle_process(self) -> bool:
        """Whether any of the processes is idle."""
        return bool(np.count_nonzero(self._busy_until_s > time.monotonic()) < self._process_count)
