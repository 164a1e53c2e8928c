"""Images that are slow to decode delay no small frame, and their concurrent pixels are bounded."""

import asyncio
import threading

import pytest

from gazeserve.limits import DEFAULT_MAX_PIXELS
from gazeserve.pipeline.types import Frame, FrameResult
from gazeserve.serving.batcher import Batcher
from gazeserve.serving.frame_queue import FrameJob, FrameQueue
from gazeserve.serving.large_frame_queue import LargeFrameQueue
from gazeserve.serving.metrics import Metrics
from images import build_png_with_declared_size

pytestmark = pytest.mark.anyio

LARGE_FRAME = Frame(build_png_with_declared_size(4000, 3000), "m@1")
SMALL_FRAME = Frame(build_png_with_declared_size(640, 480), "m@1")


async def test_batcher_runs_small_frame_while_large_frames_are_running():
    large_frames_may_finish = threading.Event()

    def run_batch(frames):
        if LARGE_FRAME in frames:
            large_frames_may_finish.wait()
        return [FrameResult("no_face", (), len(frames), 1)] * len(frames)

    metrics = Metrics()
    batcher = Batcher(FrameQueue(8, 8, metrics), metrics, deadline_s=20)
    large_tasks = [asyncio.create_task(batcher.analyze_frame(LARGE_FRAME, "heavy")) for _ in range(4)]
    small_task = asyncio.create_task(batcher.analyze_frame(SMALL_FRAME, "camera"))
    await asyncio.sleep(0)
    assert metrics.registry.get_sample_value("gazeserve_queue_depth") == 5
    batcher.start(run_batch, worker_count=2)
    try:
        assert (await small_task).width_px == 1
        assert not any(task.done() for task in large_tasks)
    finally:
        large_frames_may_finish.set()
    assert [result.width_px for result in await asyncio.gather(*large_tasks)] == [1] * 4
    await batcher.close()


async def test_queue_skips_client_whose_image_exceeds_pixel_budget():
    queue = LargeFrameQueue(8, Metrics())
    jobs = [
        FrameJob(LARGE_FRAME, asyncio.Future(), client_key, pixel_count=pixel_count)
        for client_key, pixel_count in [("a", DEFAULT_MAX_PIXELS), ("b", DEFAULT_MAX_PIXELS), ("c", 12_000_000)]
    ]
    for job in jobs:
        queue.put(job)
    assert [queue.take_batch(3) for _ in range(2)] == [[jobs[0]], [jobs[2]]]
    queue.finish_batch([jobs[0]])
    assert queue.take_batch(3) == [jobs[1]]
