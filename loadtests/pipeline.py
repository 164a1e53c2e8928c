"""Tests the torch engine and benchmarks the pipeline on it, without a server: `python -m loadtests.pipeline`."""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import cycle, islice, product
from multiprocessing import get_context
from pathlib import Path
from threading import Barrier
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import typer

from gazeserve.files import get_default_cache_dir
from gazeserve.inference.cuda.engine import TorchEngine
from gazeserve.inference.factory import list_served_models, open_engine
from gazeserve.models.registry import ModelRegistry
from gazeserve.pipeline.pipeline import Pipeline
from gazeserve.pipeline.types import Frame, FrameResult
from gazeserve.serving.cpu_allocation import MAX_DEFAULT_PROCESSES, count_usable_cores
from gazeserve.serving.device_selection import compare_results
from gazeserve.tracking.association import get_normalized_rois
from loadtests.payloads import FrameLibrary

TESTS_DIRECTORY = Path(__file__).parents[1] / "tests/inference/cuda"
STAGES = ("decode", "detect", "landmarks", "gaze", "host")
DECODERS = ("host", "device")
MAX_FRAME_COUNT = 256
STARTUP_TIMEOUT_S = 600


class BenchmarkCase(NamedTuple):
    """One row of the benchmark, in the order of its columns."""

    decoder: str
    frame_kind: str
    process_count: int
    batch_size: int


@cache
def _get_engine(device: str) -> TorchEngine:
    torch.set_num_threads(1)
    registry = ModelRegistry()
    engine = TorchEngine(list_served_models(registry), get_default_cache_dir(), device)
    if engine.device.is_cuda:  # otherwise a timed row may have to capture a graph
        Pipeline(engine, registry).warm_up()
    return engine


def _run_worker(
    device: str, case: BenchmarkCase, frames: list[Frame], duration_s: float, start_barrier: Barrier
) -> tuple[float, Counter[str]]:
    """Return one process's throughput in frames/s, and its milliseconds per frame in each stage.

    The "host" stage is the thread's CPU time outside the device lock. It includes decoding on the host.
    """
    engine = _get_engine(device)
    engine.device_decodes = case.decoder == "device"
    stage_durations_s = Counter[str]()
    pipeline = Pipeline(engine, ModelRegistry(), lambda stage, elapsed_s: stage_durations_s.update({stage: elapsed_s}))
    lock_device = type(engine.device).lock
    frame_cycle = cycle(frames)

    @contextmanager
    def lock_and_exclude_from_host_time() -> Iterator[None]:
        lock_start_s = time.thread_time()
        with lock_device(engine.device):
            yield
        stage_durations_s["host"] -= time.thread_time() - lock_start_s

    engine.device.lock = lock_and_exclude_from_host_time
    pipeline.run(list(islice(frame_cycle, case.batch_size)))  # warmup
    start_barrier.wait(STARTUP_TIMEOUT_S)
    stage_durations_s.clear()
    frame_count = 0
    start_s = time.perf_counter()
    start_cpu_s = time.thread_time()
    while not frame_count or time.perf_counter() - start_s < duration_s:
        for result in pipeline.run(list(islice(frame_cycle, case.batch_size))):
            if not isinstance(result, FrameResult):
                raise result
        frame_count += case.batch_size
    elapsed_s = time.perf_counter() - start_s
    stage_durations_s["host"] += time.thread_time() - start_cpu_s
    stage_ms_per_frame = Counter({stage: 1000 * total_s / frame_count for stage, total_s in stage_durations_s.items()})
    return frame_count / elapsed_s, stage_ms_per_frame


def _analyze_frames(device: str, decoder: str, frames: list[Frame]) -> list[FrameResult]:
    engine = _get_engine(device)
    engine.device_decodes = decoder == "device"
    return Pipeline(engine, ModelRegistry()).run(frames)


def _add_tracked_rois(frame: Frame, result: FrameResult) -> Frame:
    """Return `frame` as a stream passes it, but without keyframes, so that it reuses no landmarks."""
    rois = tuple(face.roi for face in result.faces)
    return replace(frame, tracked_rois=rois, eye_patch_rois=tuple(get_normalized_rois(result)))


def _list_cases(frame_kinds: list[str], batch_sizes: list[int], max_process_count: int) -> list[BenchmarkCase]:
    """List every batch size in one process, and the largest batch size in 2, 4, 8 and the most processes."""
    process_counts = [count for count in sorted({2, 4, 8, max_process_count}) if 1 < count <= max_process_count]
    sizes = [(1, batch_size) for batch_size in batch_sizes]
    sizes += [(process_count, max(batch_sizes)) for process_count in process_counts]
    return [BenchmarkCase(decoder, kind, *size) for decoder, kind, size in product(DECODERS, frame_kinds, sizes)]


def _run_tests(device: str) -> int:
    marker = "not gpu" if device == "cpu" else "gpu"
    return subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", marker, TESTS_DIRECTORY])


def _print_row(*cells: Any) -> None:
    print(" ".join(f"{cell:12.3f}" if isinstance(cell, float) else f"{cell:>12}" for cell in cells), flush=True)


def main(
    device: Annotated[Literal["cuda", "cpu"], typer.Option(help="CUDA_VISIBLE_DEVICES selects a GPU.")] = "cuda",
    tests: Annotated[bool, typer.Option(help="Run tests/inference/cuda on that device first.")] = True,
    max_process_count: Annotated[
        int | None, typer.Option("--processes", min=1, help="The maximum per device. Default: one per core, up to 8.")
    ] = None,
    batch_sizes: Annotated[
        list[int] | None, typer.Option("--batch", min=1, help="May be repeated. Default: 1, 16 and, on CUDA, 64.")
    ] = None,
    duration_s: Annotated[float, typer.Option("--seconds", min=0, help="The duration of each row.")] = 2,
    frames_directory: Annotated[
        Path | None, typer.Option("--frames", exists=True, help="A directory of .jpg files. Default: synthetic frames.")
    ] = None,
) -> None:
    """Run the engine's tests, compare its gaze with the CPU engine's, and measure its throughput."""
    if device != "cpu" and not torch.cuda.is_available():
        raise typer.BadParameter(f"--device {device}: torch finds no usable GPU. `--device cpu` runs the same code.")
    jpegs = FrameLibrary(frames_directory).get_frames("480p")
    if not jpegs:
        raise typer.BadParameter(f"--frames: {frames_directory} has no .jpg files.")
    exit_code = _run_tests(device) if tests else 0

    registry = ModelRegistry()
    model_id = registry.resolve_model(None).id
    single_frames = [Frame(jpeg, model_id) for jpeg in jpegs[:MAX_FRAME_COUNT]]
    expected = Pipeline(open_engine(registry, get_default_cache_dir(), "cpu"), registry).run(single_frames)
    streamed_frames = list(map(_add_tracked_rois, single_frames, expected))
    frames_by_kind = {"single": single_frames, "streamed": streamed_frames}
    max_process_count = max_process_count or min(count_usable_cores(), MAX_DEFAULT_PROCESSES)
    batch_sizes = batch_sizes or ([1, 16] if device == "cpu" else [1, 16, 64])

    device_name = "The CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"\n{device_name}, {count_usable_cores()} cores\n")
    spawn_context = get_context("spawn")
    with spawn_context.Manager() as manager, ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn_context)) for _ in range(max_process_count)]
        _print_row("decoder", "compared", "mean_deg", "max_deg", "other_status")
        for decoder in DECODERS:
            actual = workers[0].submit(_analyze_frames, device, decoder, single_frames).result()
            differences_deg, mismatch_count = compare_results(expected, actual)
            statistics_deg = (differences_deg.mean(), differences_deg.max()) if differences_deg.size else ("-", "-")
            _print_row(decoder, len(single_frames), *statistics_deg, mismatch_count)
        print()
        _print_row("decoder", "frames", "processes", "batch", "frames_per_s", *(f"{stage}_ms" for stage in STAGES))
        for case in _list_cases(list(frames_by_kind), batch_sizes, max_process_count):
            start_barrier = manager.Barrier(case.process_count)
            frames = frames_by_kind[case.frame_kind]
            futures = [
                worker.submit(_run_worker, device, case, frames, duration_s, start_barrier)
                for worker in workers[: case.process_count]
            ]
            finished_futures, _ = wait(futures, return_when=FIRST_EXCEPTION)
            start_barrier.abort()  # releases the other workers if one has failed
            throughputs, worker_stages_ms = zip(*(future.result() for future in finished_futures), strict=True)
            mean_stages_ms = [np.mean([stages_ms[stage] for stages_ms in worker_stages_ms]) for stage in STAGES]
            _print_row(*case, round(sum(throughputs)), *mean_stages_ms)
    raise typer.Exit(exit_code)


if __name__ == "__main__":
    typer.run(main)
