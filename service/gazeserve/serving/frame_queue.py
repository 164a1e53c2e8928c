"""The bounded fair queue between the event loop and the worker threads, which provides backpressure."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from gazeserve.errors import ServiceUnavailable
from gazeserve.pipeline.types import Frame, FrameResult
from gazeserve.serving.metrics import Metrics
from gazeserve.serving.process_activity import ProcessActivity

MAX_QUEUE_BYTES = 256 << 20
LIVE_PRIORITY_WINDOW_S = 1.0  # for this long after a live frame, the scheduler expects another
QUEUE_FULL_MESSAGE = (
    "The frame queue is full (GAZESERVE_MAX_QUEUE), and this client has used its fair share of it."
    " Send fewer frames concurrently, or retry shortly."
)


@dataclass(slots=True, eq=False)
class FrameJob:
    """A queued frame and the future for its result."""

    frame: Frame
    future: asyncio.Future[FrameResult]
    client_key: Hashable = None
    enqueued_at_s: float = field(default_factory=time.perf_counter)
    is_live: bool = True
    """False for a clip's frame, which has low priority and does not count toward the queue's limits."""
    pixel_count: int = 0
    """From the encoded image's header."""

    @property
    def size_bytes(self) -> int:
        """The size of the encoded or decoded image."""
        image = self.frame.image
        return len(image) if isinstance(image, bytes) else image.nbytes


class FrameQueue:
    """Serves clients in round-robin order.

    When it is full, it drops from the longest client queue, so a client that overloads it affects only itself.
    """

    def __init__(self, max_frames: int, max_batch_size: int, metrics: Metrics) -> None:
        self.max_frames = max_frames
        self.max_batch_size = max_batch_size
        self.process_activity: ProcessActivity | None = None
        """Set if the process has one core. Its workers then run several live batches only while another is idle."""
        self._metrics = metrics
        self._client_queues: dict[Hashable, deque[FrameJob]] = {}
        """The live jobs by client key, in round-robin order. No queue in it is empty."""
        self._live_job_count = 0
        self._live_size_bytes = 0
        self._live_priority_until_s = 0.0
        self._clip_jobs: deque[FrameJob] = deque()
        self._running_job_count = 0
        self._running_live_batch_count = 0
        self._running_clip_batch_count = 0
        self._lock = threading.RLock()
        self._idle_worker_conditions: list[threading.Condition] = []
        """A stack: the most recently active worker is woken first, because its CPU caches are warm."""
        self._is_closed = False

    def check_capacity(self, client_key: Hashable = None) -> deque[FrameJob] | None:
        """Raise `ServiceUnavailable` if the client's next frame would be rejected.

        Returns the client queue from which a job must be evicted to admit the frame, or None if there is capacity.
        """
        if self._live_job_count < self.max_frames and self._live_size_bytes < MAX_QUEUE_BYTES:
            return None
        with self._lock:
            longest_queue = max(self._client_queues.values(), key=len, default=None)
            client_job_count = len(self._client_queues.get(client_key, ()))
            if longest_queue is None or len(longest_queue) > client_job_count + 1:
                return longest_queue
        self._metrics.dropped_frames.labels("queue_full").inc()
        raise ServiceUnavailable(QUEUE_FULL_MESSAGE)

    def put(self, job: FrameJob) -> None:
        """Enqueue `job` and wake a worker. Call it on the event loop, because it may fail an evicted job's future."""
        with self._lock:
            if job.is_live:
                self._put_live_job(job)
            else:
                self._clip_jobs.append(job)
            if self._idle_worker_conditions and (not job.is_live or self._can_run_live_batch()):
                self._idle_worker_conditions.pop().notify()

    def drop_job(self, job: FrameJob, reason: str) -> None:
        """Remove `job` and count it as dropped for `reason`. It does nothing if a worker has already taken the job."""
        with self._lock:
            jobs = self._client_queues.get(job.client_key) if job.is_live else self._clip_jobs
            if not jobs or job not in jobs:
                return
            jobs.remove(job)
            self._metrics.dropped_frames.labels(reason).inc()
            if job.is_live:
                self._update_live_counts(job, -1)
                if not jobs:
                    del self._client_queues[job.client_key]

    def take_batch(self, worker_count: int) -> list[FrameJob]:
        """Block until a job is available and return a batch. The batch is empty once the queue is closed and drained.

        A batch holds at most `1 / worker_count` of all queued and running jobs. Otherwise clients that each wait for
        their response would converge into one worker's batch while the other cores are idle.

        Clip frames run only when no live frame is queued. While live frames keep arriving, clip batches have one frame
        and leave one worker idle, so that the next live frame does not wait for a long batch.
        """
        with self._lock:
            while not (self._can_run_live_batch() or self._is_closed or self._can_run_clip_batch(worker_count)):
                condition = threading.Condition(self._lock)
                self._idle_worker_conditions.append(condition)
                condition.wait()
            if self._live_job_count:
                live_worker_count = worker_count if self.has_spare_core else 1
                batch_size = self._compute_batch_size(self._live_job_count, self.max_batch_size, live_worker_count)
                batch = [self._pop_round_robin() for _ in range(batch_size)]
            else:
                max_batch_size = 1 if self.expects_live_frames else self.max_batch_size
                batch_size = self._compute_batch_size(len(self._clip_jobs), max_batch_size, worker_count)
                batch = [self._clip_jobs.popleft() for _ in range(batch_size)]
            self._update_running_counts(batch, 1)
            # Another worker may be waiting for the live jobs to leave the queue, and no `put` would wake it.
            if self._idle_worker_conditions and self._can_run_clip_batch(worker_count):
                self._idle_worker_conditions.pop().notify()
            return batch

    def finish_batch(self, batch: list[FrameJob]) -> None:
        """Record that a batch from `take_batch` is no longer running."""
        with self._lock:
            self._update_running_counts(batch, -1)

    def close(self) -> None:
        """Wake all idle workers, and make `take_batch` return without blocking from now on."""
        with self._lock:
            self._is_closed = True
            while self._idle_worker_conditions:
                self._idle_worker_conditions.pop().notify()

    @property
    def has_spare_core(self) -> bool:
        """Whether a thread that runs beside a worker gets a core of its own."""
        return self.process_activity is None or self.process_activity.has_idle_process

    @property
    def has_full_batch(self) -> bool:
        """Whether at least `max_batch_size` live frames are queued."""
        return self._live_job_count >= self.max_batch_size

    @property
    def expects_live_frames(self) -> bool:
        """Whether a live frame has arrived within `LIVE_PRIORITY_WINDOW_S`."""
        return time.perf_counter() < self._live_priority_until_s

    def _put_live_job(self, job: FrameJob) -> None:
        if longest_queue := self.check_capacity(job.client_key):
            evicted_job = longest_queue[-1]
            self.drop_job(evicted_job, "queue_full")
            if not evicted_job.future.done():
                evicted_job.future.set_exception(ServiceUnavailable(QUEUE_FULL_MESSAGE))
        self._client_queues.setdefault(job.client_key, deque()).append(job)
        self._update_live_counts(job, 1)
        self._live_priority_until_s = job.enqueued_at_s + LIVE_PRIORITY_WINDOW_S

    def _can_run_live_batch(self) -> bool:
        # Two batches on one core evict each other's data from its caches, which costs a tenth of the throughput.
        return bool(self._live_job_count) and (not self._running_live_batch_count or self.has_spare_core)

    def _can_run_clip_batch(self, worker_count: int) -> bool:
        if self._live_job_count or not self._clip_jobs:
            return False
        return not self.expects_live_frames or self._running_clip_batch_count < max(worker_count - 1, 1)

    def _compute_batch_size(self, queued_count: int, max_batch_size: int, worker_count: int) -> int:
        jobs_per_worker = math.ceil((queued_count + self._running_job_count) / worker_count)
        return min(queued_count, jobs_per_worker, max_batch_size)

    def _pop_round_robin(self) -> FrameJob:
        return self._pop_client_job(next(iter(self._client_queues)))

    def _pop_client_job(self, client_key: Hashable) -> FrameJob:
        client_queue = self._client_queues.pop(client_key)
        job = client_queue.popleft()
        if client_queue:
            self._client_queues[client_key] = client_queue  # reinsertion moves the client to the end
        self._update_live_counts(job, -1)
        return job

    def _update_live_counts(self, job: FrameJob, sign: int) -> None:
        self._live_job_count += sign
        self._live_size_bytes += sign * job.size_bytes
        self._metrics.queue_depth.inc(sign)

    def _update_running_counts(self, batch: list[FrameJob], sign: int) -> None:
        self._running_job_count += sign * len(batch)
        if any(not job.is_live for job in batch):
            self._running_clip_batch_count += sign
        elif batch:
            self._running_live_batch_count += sign
        if self.process_activity:
            self.process_activity.set_busy(self._running_job_count > 0)
