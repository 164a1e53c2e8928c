"""Sharing of cores among a server's processes, through `ProcessActivity`."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from gazeserve.pipeline.types import Frame
from gazeserve.serving import process_activity
from gazeserve.serving.frame_queue import FrameJob, FrameQueue
from gazeserve.serving.metrics import Metrics
from gazeserve.serving.process_activity import IDLE_DELAY_S, MAX_BUSY_S, ProcessActivity
from processes import wait_until

pytestmark = pytest.mark.anyio

WORKER_COUNT = 2


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=100.0)
    monkeypatch.setattr(process_activity, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    return clock


@pytest.fixture
def activities(tmp_path, clock):
    return [ProcessActivity(tmp_path, process_count=2, pid=pid) for pid in (1, 2)]


@pytest.fixture
def queue(activities):
    queue = FrameQueue(max_frames=8, max_batch_size=8, metrics=Metrics())
    queue.process_activity = activities[0]
    activities[0].set_busy(False)
    return queue


def put_jobs(queue, count, is_live=True):
    loop = asyncio.get_running_loop()
    jobs = [FrameJob(Frame(b"x", "model@1"), loop.create_future(), is_live=is_live) for _ in range(count)]
    for job in jobs:
        queue.put(job)
    return jobs


def start_blocked_worker(queue):
    """Return a thread that is blocked in `take_batch`, and the list to which it appends its batch."""
    batches = []
    worker = threading.Thread(target=lambda: batches.append(queue.take_batch(WORKER_COUNT)), daemon=True)
    worker.start()
    wait_until(lambda: batches or queue._idle_worker_conditions)
    assert batches == []
    return worker, batches


@pytest.mark.parametrize(
    ("is_busy", "duration_s"), [(False, IDLE_DELAY_S), (True, MAX_BUSY_S)], ids=["finished", "died_in_batch"]
)
def test_other_process_becomes_idle(activities, clock, is_busy, duration_s):
    own, other = activities
    other.set_busy(is_busy)
    clock.now_s += duration_s / 2
    own.set_busy(True)
    assert not own.has_idle_process
    clock.now_s += duration_s
    own.set_busy(True)
    assert own.has_idle_process


@pytest.mark.parametrize(("is_other_busy", "expected_size"), [(True, 4), (False, 2)])
async def test_batch_is_split_only_if_other_process_is_idle(queue, activities, is_other_busy, expected_size):
    if is_other_busy:
        activities[1].set_busy(True)
    put_jobs(queue, 4)
    assert len(queue.take_batch(WORKER_COUNT)) == expected_size


async def test_second_worker_waits_until_a_process_is_idle(queue, activities, clock):
    activities[1].set_busy(True)
    put_jobs(queue, 1)
    queue.take_batch(WORKER_COUNT)
    waiting_jobs = put_jobs(queue, 1)
    worker, batches = start_blocked_worker(queue)

    activities[1].set_busy(False)
    clock.now_s += 2 * IDLE_DELAY_S
    waiting_jobs += put_jobs(queue, 1)
    await asyncio.to_thread(worker.join, 10)
    assert batches == [waiting_jobs]


async def test_live_frame_does_not_wait_for_clip_batch(queue, activities):
    activities[1].set_busy(True)
    put_jobs(queue, 1, is_live=False)
    queue.take_batch(WORKER_COUNT)
    live_jobs = put_jobs(queue, 1)
    assert queue.take_batch(WORKER_COUNT) == live_jobs


async def test_clip_frame_runs_once_live_frames_leave_queue(queue, activities):
    activities[1].set_busy(True)
    put_jobs(queue, 1)
    first_batch = queue.take_batch(WORKER_COUNT)
    live_jobs = put_jobs(queue, 1)
    clip_jobs = put_jobs(queue, 1, is_live=False)
    worker, batches = start_blocked_worker(queue)

    queue.finish_batch(first_batch)
    assert queue.take_batch(WORKER_COUNT) == live_jobs
    await asyncio.to_thread(worker.join, 10)
    assert batches == [clip_jobs]
