"""Chooses the device for each batch of a server. With `device="auto"`, a GPU gets only those that it runs faster."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import structlog

from gazeserve.errors import GazeserveError
from gazeserve.inference.configured_engine import open_configured_engine
from gazeserve.inference.engine import Engine
from gazeserve.inference.factory import should_use_cuda
from gazeserve.models.registry import ModelRegistry
from gazeserve.pipeline.face_search import StageObserver
from gazeserve.pipeline.pipeline import Pipeline
from gazeserve.pipeline.types import Frame, FrameResult
from gazeserve.schemas.face import Gaze
from gazeserve.serving.batcher import ResultOrError
from gazeserve.serving.cpu_allocation import count_usable_cores
from gazeserve.settings import Settings

log = structlog.get_logger(__name__)

PROBE_FRAME_PATH = Path(__file__).with_name("probe_frame.jpg")  # 640x480, of a synthetic subject
PROBE_FOVS_DEG = (50, 65, 80, 95)  # each gives another result, which exposes rows that are mixed up
MAX_MEAN_DIFFERENCE_DEG = 0.3
TIMING_REPEAT_COUNT = 4


class BatchTiming(NamedTuple):
    """The duration of one batch, and the CPU time that its thread used."""

    elapsed_s: float
    cpu_s: float


@dataclass(frozen=True)
class DeviceRouter:
    """Runs each batch on `engine`, unless the CPU is faster at its size."""

    engine: Engine
    pipeline: Pipeline
    cpu_pipeline: Pipeline | None = None
    cpu_batch_sizes: frozenset[int] = frozenset()

    def run_batch(self, frames: Sequence[Frame]) -> list[ResultOrError]:
        """Return one result per frame, in order."""
        if self.cpu_pipeline and len(frames) in self.cpu_batch_sizes:
            return self.cpu_pipeline.run(frames)
        return self.pipeline.run(frames)


def open_device_router(
    registry: ModelRegistry, settings: Settings, observe: StageObserver | None = None
) -> DeviceRouter:
    """Open and warm up the engines that `settings` select. With `auto`, a GPU that fails a check is left unused."""
    engine = open_configured_engine(registry, settings)
    Pipeline(engine, registry).warm_up()  # without `observe`, which the slow first runs would skew
    router = DeviceRouter(engine, Pipeline(engine, registry, observe))
    if settings.device != "auto" or not should_use_cuda("auto"):
        return router
    try:
        gpu_engine = open_configured_engine(registry, settings, auto_selects_gpu=True)
        cpu_batch_sizes = _compare_engines(registry, settings, engine, gpu_engine)
    except Exception as error:  # a driver's and torch's errors have many types
        log.warning("gpu_unused", detail=str(error), exc_info=not isinstance(error, GazeserveError))
        return router
    log.info("gpu_compared", cpu_batch_sizes=sorted(cpu_batch_sizes))
    return DeviceRouter(gpu_engine, Pipeline(gpu_engine, registry, observe), router.pipeline, cpu_batch_sizes)


def compare_results(expected: Sequence[ResultOrError], actual: Sequence[ResultOrError]) -> tuple[np.ndarray, int]:
    """Return the gaze difference in degrees for each frame that is `ok` in both, and the count of other statuses."""
    differences_deg = []
    mismatch_count = 0
    for expected_result, actual_result in zip(expected, actual, strict=True):
        mismatch_count += expected_result.status != actual_result.status
        first = _get_primary_gaze(expected_result)
        second = _get_primary_gaze(actual_result)
        if first and second:
            differences_deg.append(math.hypot(first.yaw_deg - second.yaw_deg, first.pitch_deg - second.pitch_deg))
    return np.array(differences_deg), mismatch_count


def select_cpu_batch_sizes(gpu_timings: dict[int, BatchTiming], cpu_frame_s: float, core_count: int) -> frozenset[int]:
    """Return the batch sizes at which the GPU has a higher latency than one core, or a lower throughput than all.

    A batch is padded to the next size in `gpu_timings`. All processes share the GPU, for which a thread waits whenever
    it uses no CPU time.
    """
    cpu_batch_sizes = set()
    for batch_size in range(1, max(gpu_timings) + 1):
        elapsed_s, cpu_s = gpu_timings[min(size for size in gpu_timings if size >= batch_size)]
        if max(elapsed_s, (elapsed_s - cpu_s) * core_count) >= batch_size * cpu_frame_s:
            cpu_batch_sizes.add(batch_size)
    return frozenset(cpu_batch_sizes)


def _get_primary_gaze(result: ResultOrError) -> Gaze | None:
    return result.faces[0].gaze if isinstance(result, FrameResult) and result.faces else None


def _compare_engines(
    registry: ModelRegistry, settings: Settings, cpu_engine: Engine, gpu_engine: Engine
) -> frozenset[int]:
    """Return the batch sizes to keep on the CPU. Raise `GazeserveError` if the GPU disagrees or is never faster."""
    jpeg = PROBE_FRAME_PATH.read_bytes()
    model_id = registry.resolve_model(settings.model).id
    probes = [
        Frame(jpeg, model_id, mirrored=mirrored, fov_deg=fov) for fov in PROBE_FOVS_DEG for mirrored in (False, True)
    ]
    cpu_pipeline = Pipeline(cpu_engine, registry)
    gpu_pipeline = Pipeline(gpu_engine, registry)
    gpu_pipeline.warm_up()
    expected, cpu_timing = _time_batch(cpu_pipeline, probes)
    # `gpu_decodes` is an explicit choice of other pixels.
    max_difference_deg = math.inf if settings.gpu_decodes else MAX_MEAN_DIFFERENCE_DEG
    gpu_timings = {}
    all_expected: list[ResultOrError] = []
    all_actual: list[ResultOrError] = []
    for exponent in range(gpu_engine.max_batch_size.bit_length()):
        batch_size = 2**exponent
        actual, gpu_timings[batch_size] = _time_batch(gpu_pipeline, list(islice(cycle(probes), batch_size)))
        all_expected += islice(cycle(expected), batch_size)
        all_actual += actual
    differences_deg, mismatch_count = compare_results(all_expected, all_actual)
    mean_difference_deg = differences_deg.mean() if differences_deg.size else math.nan
    if mismatch_count or not mean_difference_deg <= max_difference_deg:
        raise GazeserveError(
            f"Expected the CPU's statuses, and its gaze within {max_difference_deg} degrees, "
            f"got {mismatch_count} other statuses and a mean difference of {mean_difference_deg:.2f} degrees."
        )
    cpu_batch_sizes = select_cpu_batch_sizes(gpu_timings, cpu_timing.cpu_s / len(probes), count_usable_cores())
    if gpu_engine.max_batch_size in cpu_batch_sizes:
        elapsed_s, cpu_s = gpu_timings[gpu_engine.max_batch_size]
        raise GazeserveError(
            f"The {count_usable_cores()} cores, at {cpu_timing.cpu_s / len(probes) * 1000:.1f} ms a frame, are faster: "
            f"a batch of {gpu_engine.max_batch_size} took {elapsed_s * 1000:.0f} ms on the GPU, "
            f"with {cpu_s * 1000:.0f} ms of CPU time."
        )
    return cpu_batch_sizes


def _time_batch(pipeline: Pipeline, frames: list[Frame]) -> tuple[list[ResultOrError], BatchTiming]:
    """Return the results and the fastest of several runs, since the other processes start at the same time."""
    timings = []
    for _ in range(TIMING_REPEAT_COUNT):
        start_s = time.perf_counter()
        start_cpu_s = time.thread_time()
        results = pipeline.run(frames)
        timings.append(BatchTiming(time.perf_counter() - start_s, time.thread_time() - start_cpu_s))
    return results, min(timings)
