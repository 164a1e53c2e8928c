"""Tracks the people of a clip and collects one person's gaze samples, with several frames in flight."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Callable, Coroutine, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gazeserve.errors import InvalidInput
from gazeserve.eye_movements.samples import SampleCollector
from gazeserve.pipeline.types import Face, Frame, FrameResult
from gazeserve.schemas.clips import PersonSummary
from gazeserve.sessions.context import SessionContext
from gazeserve.tracking.clip_tracker import ClipPerson, ClipTracker

MAX_FRAMES_IN_FLIGHT = 8  # constant, so that a clip's result does not depend on the load or the worker count

AnalyzeFunction = Callable[[Frame], Coroutine[Any, Any, FrameResult]]


class _PendingFrame(NamedTuple):
    time_ms: float
    frame: Frame
    task: asyncio.Task[FrameResult]


@dataclass(frozen=True)
class TrackedClip:
    """Each frame's timestamp and result, and the people in them. It contains no pixels."""

    timestamps_ms: list[float]
    frame_results: list[FrameResult]
    people: list[ClipPerson]
    """In the order of `ClipTracker.find_people`."""

    def get_faces(self, person_number: int = 1) -> Mapping[int, Face]:
        """Return a person's faces by frame index. People are numbered from 1; a clip without any gives no faces."""
        if not self.people:
            return {}
        if person_number > len(self.people):
            raise InvalidInput(
                f"person: expected at most {len(self.people)}, the number of people in the video, got {person_number}."
            )
        return self.people[person_number - 1].faces_by_frame

    def summarize_people(self) -> list[PersonSummary]:
        """Return when and where each person was seen."""
        return [
            PersonSummary(
                person=number,
                frames=len(faces),
                first_ms=round(self.timestamps_ms[min(faces)], 3),
                last_ms=round(self.timestamps_ms[max(faces)], 3),
                box=faces[min(faces)].box,
            )
            for number, faces in enumerate((person.faces_by_frame for person in self.people), 1)
        ]

    def collect_samples(self, faces_by_frame: Mapping[int, Face], context: SessionContext) -> SampleCollector:
        """Project the gaze of `faces_by_frame` with the geometry and calibration of `context`."""
        collector = SampleCollector(context)
        for index, (timestamp_ms, frame_result) in enumerate(zip(self.timestamps_ms, self.frame_results, strict=True)):
            collector.add_frame(timestamp_ms, frame_result, faces_by_frame.get(index))
        return collector


def format_people_warning(person_count: int, person_number: int | None) -> str:
    """Return the warning for a clip that shows several people."""
    return (
        f"The video shows {person_count} people. This is the gaze of person {person_number}; `person` selects another."
    )


async def track_clip(
    frames: AsyncIterable[tuple[float, Frame]],
    analyze_frame: AnalyzeFunction,
    on_frame: Callable[[int], None] = lambda _: None,
) -> TrackedClip:
    """Analyze `(time_ms, frame)` pairs concurrently, and track the faces in order.

    `on_frame` receives the count of completed frames. An error or a cancellation cancels the frames in flight.
    """
    tracker = ClipTracker()
    timestamps_ms: list[float] = []
    frame_results: list[FrameResult] = []
    pending_frames: deque[_PendingFrame] = deque()

    async def collect_oldest_frame() -> None:
        time_ms, frame, task = pending_frames[0]
        result = await task
        pending_frames.popleft()  # only now, so that the cleanup below still finds the task after an error
        if retry_frame := tracker.prepare_retry(frame, result, time_ms):
            result = await analyze_frame(retry_frame)
        tracker.update(result, time_ms)
        timestamps_ms.append(time_ms)
        frame_results.append(replace(result, eye_patches={}, keyframes=()))
        on_frame(len(frame_results))

    try:
        async for time_ms, source_frame in frames:
            tracked_frame = tracker.prepare_frame(source_frame, time_ms)
            frame_index = len(frame_results) + len(pending_frames)
            task = asyncio.create_task(analyze_frame(tracked_frame))
            pending_frames.append(_PendingFrame(time_ms, tracked_frame, task))
            # The first frame is awaited immediately, because its result provides the ROI for the following frames.
            if len(pending_frames) == MAX_FRAMES_IN_FLIGHT or frame_index == 0:
                await collect_oldest_frame()
        while pending_frames:
            await collect_oldest_frame()
    finally:
        remaining_tasks = [pending_frame.task for pending_frame in pending_frames]
        for task in remaining_tasks:
            task.cancel()
        await asyncio.gather(*remaining_tasks, return_exceptions=True)
    return TrackedClip(timestamps_ms, frame_results, tracker.find_people())
