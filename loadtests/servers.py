"""Starts a server with default settings and an empty store, and reads its resource usage."""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from gazeserve.processes import LOOPBACK_HOST, find_free_port

STARTUP_TIMEOUT_S = 300
READINESS_POLL_INTERVAL_S = 0.2


class ResourceUsage(NamedTuple):
    """Cumulative CPU time and current resident memory."""

    cpu_s: float
    memory_mb: float


@dataclass(frozen=True)
class Server:
    """A server under test."""

    url: str
    process: psutil.Process | None = None
    """None for a remote deployment."""

    def read_stage_durations_s(self) -> dict[str, float]:
        """Return the cumulative time in each pipeline stage. Empty if /metrics is not accessible."""
        response = httpx.get(f"{self.url}/metrics", trust_env=False, timeout=30)
        durations_s = defaultdict(float)
        for family in text_string_to_metric_families(response.text if response.is_success else ""):
            for sample in family.samples:
                if sample.name == "gazeserve_stage_seconds_sum":
                    durations_s[sample.labels["stage"]] += sample.value
        return durations_s

    def read_resource_usage(self) -> ResourceUsage:
        """Return the usage summed over the server's process tree. Zero for a remote deployment."""
        cpu_s = 0.0
        memory_mb = 0.0
        processes = [self.process, *self.process.children(recursive=True)] if self.process else []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                cpu_times = process.cpu_times()
                cpu_s += cpu_times.user + cpu_times.system + cpu_times.children_user + cpu_times.children_system
                memory_mb += process.memory_info().rss / 1e6
        return ResourceUsage(cpu_s, memory_mb)


@contextmanager
def start_server(use_redis: bool) -> Iterator[Server]:
    """Run a server on SQLite, or on a new Redis, and yield it once it is ready."""
    with ExitStack() as stack:
        state_directory = stack.enter_context(tempfile.TemporaryDirectory())
        port = find_free_port()
        command = [sys.executable, "-m", "gazeserve", "serve", "--port", str(port), "--state-dir", state_directory]
        command += ["--log-level", "error"]
        if use_redis:
            redis_port = find_free_port()
            redis_command = ["redis-server", "--bind", LOOPBACK_HOST, "--port", str(redis_port)]
            redis_command += ["--dir", state_directory, "--appendonly", "yes"]
            stack.enter_context(_run_process(redis_command))
            command += ["--redis-url", f"redis://{LOOPBACK_HOST}:{redis_port}"]
        server = Server(f"http://{LOOPBACK_HOST}:{port}", stack.enter_context(_run_process(command)))
        _wait_until_ready(server)
        yield server


@contextmanager
def _run_process(command: Sequence[str]) -> Iterator[psutil.Popen]:
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def _wait_until_ready(server: Server) -> None:
    deadline_s = time.monotonic() + STARTUP_TIMEOUT_S
    while time.monotonic() < deadline_s:
        if (exit_code := server.process.poll()) is not None:
            raise SystemExit(f"The server exited with status {exit_code} before it was ready.")
        with suppress(httpx.TransportError):
            if httpx.get(f"{server.url}/readyz", trust_env=False).is_success:
                return
        time.sleep(READINESS_POLL_INTERVAL_S)
    raise SystemExit(f"The server at {server.url} was not ready within {STARTUP_TIMEOUT_S} s.")
