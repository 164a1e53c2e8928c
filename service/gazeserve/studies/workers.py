"""Analyzes a study's videos in parallel, one per worker process at a time.

A worker decodes in its own process, which takes less CPU time. If it dies, its replacement retries the video with a
decoder subprocess, which gives the frames before a crash or a hang.
"""

import multiprocessing
import os
from collections.abc import Callable, MutableSequence, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from gazeserve.errors import GazeserveError, ModelUnavailable, PayloadTooLarge
from gazeserve.inference.configured_engine import open_configured_engine
from gazeserve.media.containers import map_file
from gazeserve.media.video import InProcessVideoDecoder, SubprocessVideoDecoder
from gazeserve.models.registry import ModelRegistry
from gazeserve.processes import isolate_child, watch_parent
from gazeserve.schemas.face import EnhanceMode
from gazeserve.serving.clip_runner import ClipOptions
from gazeserve.serving.cpu_allocation import allocate_cores, count_usable_cores
from gazeserve.serving.local_clip_runner import LocalClipRunner
from gazeserve.sessions.context import SessionContext
from gazeserve.settings import Settings
from gazeserve.studies.cache import ResultCache, read_result, write_result
from gazeserve.studies.overlay_video import render_overlay_video
from gazeserve.studies.results import ParticipantResult
from gazeserve.studies.study import Participant

MAX_CPU_PROCESSES = 16  # each holds the models; further cores get worker threads
PROGRESS_INTERVAL_S = 0.25


@dataclass(frozen=True)
class AnalysisConfig:
    """What every worker needs besides the participant."""

    cache: ResultCache
    model_id: str
    enhance: EnhanceMode
    renders_overlay: bool

    def is_complete(self, participant: Participant) -> bool:
        """Return whether an earlier run has done all of the participant's work."""
        has_result = self.cache.get_result_path(participant).exists()
        return has_result and (not self.renders_overlay or self.cache.has_overlay(participant))


@dataclass
class _Worker:
    config: AnalysisConfig
    settings: Settings
    participants: Sequence[Participant]
    progress_fractions: MutableSequence[float]
    """One per participant, in shared memory."""

    @cached_property
    def _runner(self) -> LocalClipRunner:
        registry = ModelRegistry(self.settings.model_dir)
        return LocalClipRunner(open_configured_engine(registry, self.settings), registry, self.settings)

    def process_participant(self, index: int, is_retry: bool) -> None:
        participant = self.participants[index]
        cache = self.config.cache
        result_path = cache.get_result_path(participant)
        if not result_path.exists():
            write_result(result_path, self._analyze_video(index, is_retry))
        if self.config.renders_overlay:
            cache.write_overlay(participant, render_overlay_video(cache.study, participant, read_result(result_path)))

    def _analyze_video(self, index: int, is_retry: bool) -> ParticipantResult:
        participant = self.participants[index]
        study_file = self.config.cache.study.file
        context = SessionContext.create_transient(self.config.model_id, study_file.screen)
        build_frame = partial(context.build_frame, mirrored=study_file.mirrored, enhance=self.config.enhance)
        options = ClipOptions(participant.options.person, study_file.resolve_targets(participant.options))

        def report_progress(frame_count: int, expected_frame_count: int) -> None:
            self.progress_fractions[index] = frame_count / max(expected_frame_count, frame_count)

        video = map_file(participant.video_path)
        decoder_class = SubprocessVideoDecoder if is_retry else InProcessVideoDecoder
        result = self._runner.analyze_clip(video, context, build_frame, options, report_progress, decoder_class)
        return ParticipantResult.from_clip(result, context, 1000 * participant.options.offset_s)


class _Task(NamedTuple):
    executor_index: int
    participant_index: int
    is_retry: bool = False


_worker: _Worker


def _initialize_worker(worker: _Worker) -> None:
    global _worker
    _worker = worker
    isolate_child()
    watch_parent(partial(os._exit, 1))


def _process_participant(index: int, is_retry: bool) -> None:
    _worker.process_participant(index, is_retry)


def analyze_participants(
    config: AnalysisConfig,
    settings: Settings,
    participants: Sequence[Participant],
    on_progress: Callable[[float], None],
    on_finish: Callable[[Participant, str | None], None],
) -> None:
    """Cache each participant's result. A participant's failure does not stop the others.

    `on_progress` receives the fractional count of finished videos, and `on_finish` a participant's error or None.
    """
    if not participants:
        return
    process_count, worker_count = _allocate_workers(settings, len(participants))
    spawn_context = multiprocessing.get_context("spawn")
    fractions = spawn_context.RawArray("d", len(participants))
    worker = _Worker(config, settings.model_copy(update={"workers": worker_count}), participants, fractions)
    # One executor per process, because a process that dies breaks every future of its executor.
    create_executor = partial(ProcessPoolExecutor, 1, spawn_context, _initialize_worker, (worker,))
    executors = [create_executor() for _ in range(process_count)]
    queued_indices = iter(range(len(participants)))
    tasks_by_future: dict[Future[None], _Task] = {}

    def submit_task(task: _Task) -> None:
        future = executors[task.executor_index].submit(_process_participant, task.participant_index, task.is_retry)
        tasks_by_future[future] = task

    def submit_next_participant(executor_index: int) -> None:
        if (index := next(queued_indices, None)) is not None:
            submit_task(_Task(executor_index, index))

    try:
        for executor_index in range(process_count):
            submit_next_participant(executor_index)
        while tasks_by_future:
            for future in wait(tasks_by_future, PROGRESS_INTERVAL_S, FIRST_COMPLETED).done:
                executor_index, index, is_retry = tasks_by_future.pop(future)
                error = future.exception()
                if isinstance(error, ModelUnavailable):
                    raise error
                if isinstance(error, BrokenExecutor):
                    executors[executor_index].shutdown()
                    executors[executor_index] = create_executor()
                    if not is_retry:
                        submit_task(_Task(executor_index, index, is_retry=True))
                        continue
                submit_next_participant(executor_index)
                fractions[index] = 1
                on_finish(participants[index], _format_error(error) if error else None)
            on_progress(sum(fractions))
    except BaseException:
        for executor in executors:
            executor.terminate_workers()
        raise
    for executor in executors:
        executor.shutdown()


def _allocate_workers(settings: Settings, video_count: int) -> tuple[int, int]:
    """Return the process count and the threads per process. On a CPU, a process per core avoids GIL contention."""
    core_count = count_usable_cores()
    uses_gpu = settings.device == "cuda"
    max_processes = allocate_cores(core_count, None, None)[0] if uses_gpu else min(core_count, MAX_CPU_PROCESSES)
    process_count = min(settings.processes or max_processes, video_count)
    return allocate_cores(core_count, process_count, settings.workers)


def _format_error(error: BaseException) -> str:
    if isinstance(error, BrokenExecutor):
        return "The worker process was killed, possibly for lack of memory. Run again, with a lower --processes."
    if isinstance(error, PayloadTooLarge) and "too long" in str(error):
        return f"{error} Raise --max-clip-s."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    return str(error) if isinstance(error, GazeserveError) else f"{type(error).__name__}: {error}"
