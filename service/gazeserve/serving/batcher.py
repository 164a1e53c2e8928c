"""Dynamic batching: worker threads run the frames that are waiting in the queue as one batch."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence

import structlog

from gazeserve.errors import DeadlineExceeded, GazeserveError, ServiceUnavailable
from gazeserve.media.decode_cost import estimate_decode_cost
from gazeserve.pipeline.types import Frame, FrameResult
from gazeserve.serving.frame_queue import FrameJob, FrameQueue
from gazeserve.serving.large_frame_queue import MAX_SMALL_FRAME_WORK, LargeFrameQueue, lower_thread_priority
from gazeserve.serving.metrics import Metrics

log = structlog.get_logger(__name__)

ResultOrError = FrameResult | GazeserveError
BatchFunction = Callable[[Sequence[Frame]], Sequence[ResultOrError]]

WORKER_HANG_TIMEOUT_S = 60.0
EVENT_LOOP_S_PER_FRAME = 0.0005
LARGE_FRAME_TIMEOUT_FACTOR = 10  # a low-priority worker gets about a tenth of a busy core
WARMING_UP_MESSAGE = "The service is still warming up. Retry when /readyz returns 200."


class Batcher:
    """Connects coroutines on the event loop to the worker threads.

    Frames that arrive before `start` wait in the queue, so a process that is still warming up does not reject them.
    Images that are slow to decode have their own queue and low-priority workers, so that they delay no other frame.
    """

    def __init__(self, queue: FrameQueue, metrics: Metrics, deadline_s: float) -> None:
        self.queue = queue
        self._large_frame_queue = LargeFrameQueue(queue.max_frames, metrics)
        self.is_started = False
        self._metrics = metrics
        self._deadline_s = deadline_s
        self._loop = asyncio.get_running_loop()
        self._has_device_failed: Callable[[], bool] = lambda: False
        self._worker_threads: list[threading.Thread] = []
        self._hang_deadlines_s: dict[int, float] = {}
        """By thread id, for the workers that are running a batch."""

    def start(
        self, run_batch: BatchFunction, worker_count: int, has_device_failed: Callable[[], bool] = lambda: False
    ) -> None:
        """Start `worker_count` threads per queue. They call `run_batch`, which returns a result or error per frame."""
        self._has_device_failed = has_device_failed
        for name, queue in (("batch", self.queue), ("large-frame", self._large_frame_queue)):
            for index in range(worker_count):
                arguments = (queue, run_batch, worker_count)
                thread = threading.Thread(target=self._run_worker, args=arguments, name=f"{name}-{index}", daemon=True)
                thread.start()
                self._worker_threads.append(thread)
        self.is_started = True

    @property
    def has_failed(self) -> bool:
        """Whether the device has failed, or a worker has exited or exceeded `WORKER_HANG_TIMEOUT_S` on one batch."""
        if self._has_device_failed():
            return True
        has_hung_worker = time.perf_counter() > min(self._hang_deadlines_s.copy().values(), default=math.inf)
        return has_hung_worker or not all(thread.is_alive() for thread in self._worker_threads)

    async def analyze_frame(self, frame: Frame, client_key: Hashable = None) -> FrameResult:
        """Queue a live frame under `client_key` and return its result.

        Raises `ServiceUnavailable` if the queue rejects it, and `DeadlineExceeded` after the deadline.
        """
        job = FrameJob(frame, self._loop.create_future(), client_key)
        queue = self.queue
        if isinstance(frame.image, bytes):
            job.pixel_count, decode_work = estimate_decode_cost(frame.image)
            if decode_work > MAX_SMALL_FRAME_WORK:
                queue = self._large_frame_queue
        queue.put(job)
        try:
            async with asyncio.timeout(self._deadline_s):
                return await job.future
        except asyncio.CancelledError:
            queue.drop_job(job, "abandoned")
            raise
        except TimeoutError:
            queue.drop_job(job, "deadline")
            if not self.is_started:
                raise ServiceUnavailable(WARMING_UP_MESSAGE) from None
            raise DeadlineExceeded(
                f"The frame was not analyzed within {self._deadline_s * 1000:g} ms (GAZESERVE_DEADLINE_MS)."
            ) from None

    async def analyze_clip_frame(self, frame: Frame) -> FrameResult:
        """Queue a clip's frame at low priority and without a deadline. The caller must bound the frames in flight."""
        job = FrameJob(frame, self._loop.create_future(), is_live=False)
        self.queue.put(job)
        try:
            return await job.future
        except asyncio.CancelledError:
            self.queue.drop_job(job, "abandoned")
            raise

    async def close(self) -> None:
        """Close the queues and wait, up to the deadline for each worker, until the workers have drained them."""
        self.queue.close()
        self._large_frame_queue.close()
        for thread in self._worker_threads:
            await asyncio.to_thread(thread.join, self._deadline_s)

    def _run_worker(self, queue: FrameQueue, run_batch: BatchFunction, worker_count: int) -> None:
        thread_id = threading.get_ident()
        hang_timeout_s = WORKER_HANG_TIMEOUT_S
        if queue is self._large_frame_queue:
            lower_thread_priority()
            hang_timeout_s *= LARGE_FRAME_TIMEOUT_FACTOR
        while jobs := queue.take_batch(worker_count):
            self._hang_deadlines_s[thread_id] = time.perf_counter() + hang_timeout_s
            self._process_batch(queue, run_batch, jobs)
            del self._hang_deadlines_s[thread_id]
            del jobs  # an idle worker must not keep images in memory

    def _process_batch(self, queue: FrameQueue, run_batch: BatchFunction, jobs: list[FrameJob]) -> None:
        self._metrics.batch_size.observe(len(jobs))
        for job in jobs:
            stage = "queue" if job.is_live else "clip_queue"
            self._metrics.observe_stage(stage, time.perf_counter() - job.enqueued_at_s)
        results = _run_with_error_isolation(run_batch, [job.frame for job in jobs])
        for job, result in zip(jobs, results, strict=True):
            if not job.frame.is_retry or isinstance(result, Exception):
                self._metrics.frames.labels(_get_status_label(result)).inc()
        self._loop.call_soon_threadsafe(_resolve_futures, jobs, results)
        if not (queue.has_spare_core or queue.has_full_batch):
            # The event loop needs this core for the responses. Unless it is preempted, its code stays cached, and
            # the clients' next frames join one batch. Together, that raises the throughput by a tenth.
            time.sleep(EVENT_LOOP_S_PER_FRAME * len(jobs))
        queue.finish_batch(jobs)


def _run_with_error_isolation(run_batch: BatchFunction, frames: list[Frame]) -> Sequence[ResultOrError]:
    """Run a batch. If it raises, rerun its frames one at a time, so that only the frame that caused the error fails."""
    try:
        return run_batch(frames)
    except Exception as error:
        if len(frames) > 1:
            return [result for frame in frames for result in _run_with_error_isolation(run_batch, [frame])]
        if isinstance(error, GazeserveError):
            return [error]
        log.exception("frame_failed")
        return [GazeserveError("Frame analysis failed with an internal error. See frame_failed in the server's log.")]


def _get_status_label(result: ResultOrError) -> str:
    if isinstance(result, FrameResult):
        return result.status
    return "invalid" if result.status < 500 else "failed"


def _resolve_futures(jobs: list[FrameJob], results: Sequence[ResultOrError]) -> None:
    for job, result in zip(jobs, results, strict=True):
        if job.future.done():
            continue
        if isinstance(result, FrameResult):
            job.future.set_result(result)
        else:
            job.future.set_exception(result)
