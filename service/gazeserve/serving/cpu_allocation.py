"""Chooses the number of server processes and worker threads from the available CPU cores."""

import math
import os
from contextlib import suppress
from pathlib import Path

MAX_DEFAULT_WORKERS = 3  # the GIL keeps one interpreter from using more
MAX_DEFAULT_PROCESSES = 8
CGROUP_V2_QUOTA_FILES = ("cpu.max",)
CGROUP_V1_QUOTA_FILES = ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def count_usable_cores(cgroup_directory: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores in this process's CPU affinity, limited by its cgroup's CPU quota."""
    # Training and the pipeline benchmark also run on GPU hosts with Python 3.12, which lacks `process_cpu_count`.
    core_count = (os.process_cpu_count() or 1) if hasattr(os, "process_cpu_count") else len(os.sched_getaffinity(0))
    for file_names in (CGROUP_V2_QUOTA_FILES, CGROUP_V1_QUOTA_FILES):
        with suppress(OSError, ValueError):  # this cgroup version is absent, or its quota is "max"
            quota_text = " ".join((cgroup_directory / file_name).read_text() for file_name in file_names)
            quota_us, period_us = map(int, quota_text.split())
            if quota_us > 0:
                return min(core_count, math.ceil(quota_us / period_us))
    return core_count


def allocate_cores(core_count: int, process_count: int | None, worker_count: int | None) -> tuple[int, int]:
    """Return `(process_count, worker_count)`, choosing a default for each that is None. Workers are per process."""
    # A process for each core avoids contention for the GIL. A second worker lets one clip or client use two cores.
    min_worker_count = 1 if process_count else min(core_count, 2)
    process_count = process_count or min(core_count, MAX_DEFAULT_PROCESSES)
    allocated_core_count = max(math.ceil(core_count / process_count), min_worker_count)
    worker_count = worker_count or min(allocated_core_count, MAX_DEFAULT_WORKERS)
    return process_count, worker_count
