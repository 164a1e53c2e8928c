"""Runs the application under uvicorn, in one process or in several supervised ones that share a port."""

import asyncio
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from contextlib import closing, suppress
from functools import partial
from typing import Any, cast

import structlog
import uvicorn
from prometheus_client.multiprocess import mark_process_dead
from starlette.types import ASGIApp
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from gazeserve.api.heartbeat import HEARTBEAT_INTERVAL_S, HeartbeatMonitor, remove_heartbeat
from gazeserve.api.server.listeners import create_multiprocess_listener
from gazeserve.logging_config import configure_logging
from gazeserve.processes import disable_core_dumps, watch_parent
from gazeserve.serving.cpu_allocation import allocate_cores, count_usable_cores
from gazeserve.serving.metrics import MULTIPROCESS_DIRECTORY_VARIABLE
from gazeserve.settings import Settings, check_unauthenticated_access, find_unknown_variables

log = structlog.get_logger(__name__)

KEEP_ALIVE_TIMEOUT_S = 100  # exceeds a proxy's, so that the proxy never reuses a connection that is being closed
WORKER_HEALTHCHECK_TIMEOUT_S = 60
PING_INTERVAL_S = 20
PONG_TIMEOUT_S = 20


def run_server(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, then shut down gracefully."""
    check_unauthenticated_access(settings)
    configure_logging(settings)
    for name in find_unknown_variables():
        log.warning("unknown_setting", name=name, detail="This variable has no effect.")
    if settings.allow_unauthenticated and not settings.api_key:
        log.warning("unauthenticated", detail="Anyone who reaches the service can use it.")
    disable_core_dumps()
    # The workers use every core, so a BLAS thread pool per worker would only busy-wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    process_count, _ = allocate_cores(count_usable_cores(), settings.processes, settings.workers)
    config = _build_uvicorn_config(settings, process_count)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    store = "redis" if settings.redis_url else str(settings.state_dir)
    log.info("starting", url=f"http://{host}:{settings.port}", processes=process_count, store=store)
    if process_count > 1:
        _run_supervisor(config)
    else:
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run()


def _build_uvicorn_config(settings: Settings, process_count: int) -> uvicorn.Config:
    return uvicorn.Config(
        partial(_create_process_app, settings),
        factory=True,
        host=settings.host,
        port=settings.port,
        workers=process_count,
        lifespan="on",
        log_config=None,
        access_log=False,  # paths and queries contain session IDs
        proxy_headers=False,
        server_header=False,
        http=cast(type[asyncio.Protocol], partial(_create_http_protocol, settings)),
        ws="gazeserve.api.server.websocket_protocol:ClosingProtocol",
        ws_max_size=settings.max_message_bytes,
        ws_per_message_deflate=False,  # frames are compressed already
        ws_ping_interval=PING_INTERVAL_S,
        ws_ping_timeout=PONG_TIMEOUT_S,
        timeout_lame_duck=settings.drain_s,
        timeout_graceful_shutdown=settings.shutdown_timeout_s,
        timeout_keep_alive=KEEP_ALIVE_TIMEOUT_S,
        timeout_worker_healthcheck=WORKER_HEALTHCHECK_TIMEOUT_S,
    )


def _create_process_app(settings: Settings) -> ASGIApp:
    from gazeserve.api.app import create_app  # a lazy import saves memory in the supervisor

    if multiprocessing.parent_process():
        configure_logging(settings)
        # After `kill -9` of the supervisor, orphaned processes would hold the port and block a restart.
        watch_parent(partial(signal.raise_signal, signal.SIGTERM))
    return create_app(settings)


def _create_http_protocol(settings: Settings, **arguments: Any) -> asyncio.Protocol:
    from gazeserve.api.server.http_protocol import LimitedHttpProtocol

    return LimitedHttpProtocol(settings, **arguments)


class _Supervisor(Multiprocess):
    """Uvicorn's supervisor, extended to detect exits and hangs promptly, log replacements and close the listener."""

    def init_processes(self) -> None:
        super().init_processes()
        # This needs a thread, because uvicorn's loop waits for a stopped process's health check.
        threading.Thread(target=self._kill_hung_processes, name="heartbeat-monitor", daemon=True).start()

    def _kill_hung_processes(self) -> None:
        monitor = HeartbeatMonitor()
        while True:  # also during the shutdown, which waits for every process
            time.sleep(HEARTBEAT_INTERVAL_S)
            processes_by_pid = {process.pid: process.process for process in self.processes if process.pid}
            for pid in monitor.find_hung_pids(list(processes_by_pid)):
                log.error("process_hung", pid=pid)
                processes_by_pid[pid].kill()

    def keep_subprocess_alive(self) -> None:
        # Uvicorn keeps the child's end of the health check pipe open here too. A process that exited during a ping
        # would then cause no EOF, and be replaced only after WORKER_HEALTHCHECK_TIMEOUT_S.
        for process in self.processes:
            process.child_conn.close()
        previous_pids = {process.pid for process in self.processes}
        super().keep_subprocess_alive()
        for pid in previous_pids - {process.pid for process in self.processes}:
            log.warning("process_replaced", pid=pid)
            mark_process_dead(pid)  # removes its gauges from the totals and keeps its counters
            remove_heartbeat(cast(int, pid))

    def terminate_all(self) -> None:
        super().terminate_all()
        for listener in self.sockets:
            listener.close()  # otherwise new connections wait in its backlog until the last request ends


def _run_supervisor(config: uvicorn.Config) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="gazeserve-metrics-") as metrics_directory,
        closing(create_multiprocess_listener(config)) as listener,
    ):
        os.environ[MULTIPROCESS_DIRECTORY_VARIABLE] = metrics_directory
        supervisor = _Supervisor(config, [listener])
        supervisor.run()
    if any(process.exitcode == STARTUP_FAILURE for process in supervisor.processes):
        raise SystemExit(STARTUP_FAILURE)
