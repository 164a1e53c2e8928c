"""The queue of images that are slow to decode, such as photographs. They never share a batch with a camera's frames."""

import os
import sys
import threading

from gazeserve.serving.frame_queue import FrameJob, FrameQueue
from gazeserve.serving.metrics import Metrics

MAX_SMALL_FRAME_WORK = 2_400_000  # a 1920x1200 baseline JPEG
MAX_RUNNING_PIXELS = 80_000_000  # one image at the default limit, and a smaller one from another client
NICE_INCREMENT = 10


class LargeFrameQueue(FrameQueue):
    """Serves clients round-robin, one image per batch, and bounds the memory of the images that run concurrently."""

    def __init__(self, max_frames: int, metrics: Metrics) -> None:
        super().__init__(max_frames, 1, metrics)
        self._running_pixel_count = 0
        self._state_changed = threading.Condition(self._lock)

    def put(self, job: FrameJob) -> None:
        """Enqueue `job` and wake the workers."""
        with self._lock:
            super().put(job)
            self._state_changed.notify_all()

    def drop_job(self, job: FrameJob, reason: str) -> None:
        """Remove `job`, and wake the workers, since its client's next job may be smaller."""
        with self._lock:
            super().drop_job(job, reason)
            self._state_changed.notify_all()

    def take_batch(self, worker_count: int) -> list[FrameJob]:
        """Block until a client's next job fits `MAX_RUNNING_PIXELS`, and return it. One job alone always fits."""
        with self._lock:
            while self._client_queues or not self._is_closed:
                if job := next(filter(self._fits_budget, (jobs[0] for jobs in self._client_queues.values())), None):
                    self._running_pixel_count += job.pixel_count
                    return [self._pop_client_job(job.client_key)]
                self._state_changed.wait()
            return []

    def finish_batch(self, batch: list[FrameJob]) -> None:
        """Release the batch's pixels."""
        with self._lock:
            self._running_pixel_count -= sum(job.pixel_count for job in batch)
            self._state_changed.notify_all()

    def close(self) -> None:
        """Make `take_batch` return an empty batch once the queue is drained."""
        with self._lock:
            super().close()
            self._state_changed.notify_all()

    def _fits_budget(self, job: FrameJob) -> bool:
        return not self._running_pixel_count or self._running_pixel_count + job.pixel_count <= MAX_RUNNING_PIXELS


def lower_thread_priority() -> None:
    """Lower the scheduling priority of the calling thread and its child processes. Only Linux sets it per thread."""
    if sys.platform == "linux":
        os.nice(NICE_INCREMENT)
