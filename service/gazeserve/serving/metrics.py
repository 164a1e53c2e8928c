"""Prometheus metrics. Every label has a small, fixed set of values."""

import os
import time
from functools import cache
from typing import Literal, get_args

import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from gazeserve.schemas.face import FrameStatus

log = structlog.get_logger(__name__)

MIN_WARNING_INTERVAL_S = 1.0  # rate-limits the log during an overload
MULTIPROCESS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
LATENCY_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """The metrics of one server process, in a registry of their own."""

    def __init__(self) -> None:
        disable_created_metrics()  # multiprocess mode has no _created series, and both modes should export the same
        registry = CollectorRegistry()
        self.registry = registry
        self._next_warning_times_s: dict[str, float] = {}
        self.requests = Counter(
            "gazeserve_requests", "Completed HTTP requests.", ["method", "route", "status"], registry=registry
        )
        self.rejected_connections = Counter(
            "gazeserve_rejected_connections",
            "Connections and streams that were closed with an error.",
            ["kind", "status"],
            registry=registry,
        )
        self.request_seconds = Histogram(
            "gazeserve_request_seconds",
            "HTTP request latency.",
            ["route"],
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.stage_seconds = Histogram(
            "gazeserve_stage_seconds",
            "Time that a batch spends in a stage, or a frame in the queue.",
            ["stage"],
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self._get_stage_histogram = cache(self.stage_seconds.labels)
        self.queue_depth = Gauge(
            "gazeserve_queue_depth", "Frames waiting for a worker.", multiprocess_mode="livesum", registry=registry
        )
        self.batch_size = Histogram(
            "gazeserve_batch_size", "Frames in a batch.", buckets=(1, 2, 3, 4, 6, 8, 16, 32, 64), registry=registry
        )
        self.frames = Counter("gazeserve_frames", "Analyzed frames, by status.", ["status"], registry=registry)
        self.dropped_frames = Counter(
            "gazeserve_dropped_frames", "Frames dropped before inference.", ["reason"], registry=registry
        )
        self.ready_processes = Gauge(
            "gazeserve_ready_processes",
            "Processes that have warmed up.",
            multiprocess_mode="livesum",
            registry=registry,
        )
        self.clip_bytes = Gauge(
            "gazeserve_clip_bytes", "Memory held for uploaded clips.", multiprocess_mode="livesum", registry=registry
        )
        self.streams = Gauge("gazeserve_streams", "Open streams.", multiprocess_mode="livesum", registry=registry)
        self.silent_cameras = Gauge(
            "gazeserve_silent_cameras",
            "Open streams whose camera is frozen or stalled.",
            multiprocess_mode="livesum",
            registry=registry,
        )
        self.stream_seconds = Histogram(
            "gazeserve_stream_seconds",
            "Latency from a streamed frame's arrival to its response.",
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.store_failures = Counter("gazeserve_store_failures", "Failed session store calls.", registry=registry)
        self.info = Gauge(
            "gazeserve_info",
            "The release and default model.",
            ["version", "model"],
            multiprocess_mode="livemax",
            registry=registry,
        )
        Gauge(
            "gazeserve_start_time_seconds",
            "When the newest process started.",
            multiprocess_mode="livemax",
            registry=registry,
        ).set_to_current_time()
        # Initialize each labeled series to zero, so that rate() includes its first increment.
        for status in (*get_args(FrameStatus), "invalid", "failed"):
            self.frames.labels(status)
        for reason in ("queue_full", "deadline", "abandoned", "superseded", "crop_rejected"):
            self.dropped_frames.labels(reason)
        for kind in ("connection", "stream"):
            self.rejected_connections.labels(kind, 503)

    def record_rejection(self, kind: Literal["connection", "stream"], status: int, detail: str | None) -> None:
        """Count a connection or stream that was closed with an error, and log at most one a second of each kind."""
        self.rejected_connections.labels(kind, status).inc()
        now_s = time.monotonic()
        if now_s >= self._next_warning_times_s.get(kind, 0):
            self._next_warning_times_s[kind] = now_s + MIN_WARNING_INTERVAL_S
            # The detail of a client error may quote the request, and so a session ID.
            log.warning(f"{kind}_rejected", status=status, detail=detail if status >= 500 else None)

    def observe_stage(self, stage: str, seconds: float) -> None:
        """Record the duration of a pipeline stage or of a wait in the queue."""
        self._get_stage_histogram(stage).observe(seconds)

    def render_exposition(self) -> bytes:
        """Return the metrics in the Prometheus text format, aggregated over all of the server's processes."""
        if MULTIPROCESS_DIRECTORY_VARIABLE not in os.environ:
            return generate_latest(self.registry)
        registry = CollectorRegistry()
        MultiProcessCollector(registry)
        return generate_latest(registry)
