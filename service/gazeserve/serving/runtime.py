"""The components of one server process, with their startup, warm-up and graceful shutdown."""

import asyncio
import gc
import os
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

import structlog
from uvicorn.config import STARTUP_FAILURE

from gazeserve.attention.writer import AttentionWriter
from gazeserve.errors import GazeserveError, ServiceUnavailable
from gazeserve.models.registry import ModelRegistry
from gazeserve.serving.batcher import Batcher
from gazeserve.serving.clip_runner import ClipRunner
from gazeserve.serving.cpu_allocation import allocate_cores, count_usable_cores
from gazeserve.serving.device_selection import open_device_router
from gazeserve.serving.enhancer import EnhancementRunner
from gazeserve.serving.frame_queue import FrameQueue
from gazeserve.serving.memory_budget import MemoryBudget
from gazeserve.serving.metrics import MULTIPROCESS_DIRECTORY_VARIABLE, Metrics
from gazeserve.serving.process_activity import ProcessActivity
from gazeserve.sessions.backends.base import StoreBackend
from gazeserve.sessions.backends.sqlite import SqliteBackend
from gazeserve.sessions.store import SessionStore
from gazeserve.settings import Settings

log = structlog.get_logger(__name__)

SESSION_CLEANUP_INTERVAL_S = 60
GPU_QUEUE_BATCHES = 4  # the default queue capacity on a GPU, in full batches


@dataclass
class Runtime:
    """The components that a process's requests and streams share."""

    settings: Settings
    metrics: Metrics
    models: ModelRegistry
    store: SessionStore
    batcher: Batcher
    clip_runner: ClipRunner
    clip_budget: MemoryBudget
    enhancement_runner: EnhancementRunner
    attention_writer: AttentionWriter
    engine_name: str | None = None
    """None until the warm-up has finished."""
    stream_count: int = 0

    def resolve_model(self, spec: str | None) -> str:
        """Return the `name@version` id that `spec` resolves to. None selects the configured default model."""
        return self.models.resolve_model(spec or self.settings.model).id


@asynccontextmanager
async def open_runtime(settings: Settings, metrics: Metrics) -> AsyncIterator[Runtime]:
    """Start the runtime, and shut it down gracefully on exit.

    It yields before the warm-up has finished, so that liveness probes succeed during a long first start.
    """
    try:
        models = ModelRegistry(settings.model_dir)
        metrics.info.labels(version("gazeserve"), models.resolve_model(settings.model).id).set(1)
        backend = open_backend(settings)
    except GazeserveError as error:
        _abort_startup(error)
    queue = FrameQueue(settings.max_queue, settings.max_batch, metrics)
    batcher = Batcher(queue, metrics, settings.deadline_ms / 1000)
    store = SessionStore(backend, settings.max_sessions, settings.max_samples, metrics.store_failures.inc)
    attention_writer = AttentionWriter(store)
    runtime = Runtime(
        settings=settings,
        metrics=metrics,
        models=models,
        store=store,
        batcher=batcher,
        clip_runner=ClipRunner(batcher, models, settings),
        clip_budget=MemoryBudget(settings.clip_budget_bytes, metrics),
        enhancement_runner=EnhancementRunner(models, settings.max_pixels),
        attention_writer=attention_writer,
    )
    threading.Thread(target=_warm_up, args=(runtime,), name="warm-up", daemon=True).start()
    background_tasks = [
        asyncio.create_task(_delete_expired_sessions_periodically(backend)),
        asyncio.create_task(attention_writer.flush_periodically()),
    ]
    try:
        yield runtime
    finally:
        for task in background_tasks:
            task.cancel()
        await asyncio.wait(background_tasks)
        await attention_writer.close()
        await batcher.close()
        await backend.close()
        log.info("stopped")


def open_backend(settings: Settings) -> StoreBackend:
    """Open the Redis backend if `settings.redis_url` is set, and otherwise the SQLite backend."""
    if not settings.redis_url:
        return SqliteBackend(settings.state_dir, settings.store_timeout_s)
    from gazeserve.sessions.backends.redis import RedisBackend  # slow to import

    return RedisBackend(settings.redis_url.get_secret_value(), settings.store_timeout_s)


def _warm_up(runtime: Runtime) -> None:
    """Load the engine, run each network once and start the workers. A failure exits the process."""
    settings = runtime.settings
    start_time_s = time.perf_counter()
    try:
        router = open_device_router(runtime.models, settings, runtime.metrics.observe_stage)
        engine = router.engine
        runtime.clip_runner.warm_up(engine)
    except Exception as error:
        _abort_startup(error)
    gc.freeze()  # otherwise each full collection traverses every imported module and delays frames
    core_count = count_usable_cores()
    process_count, worker_count = allocate_cores(core_count, settings.processes, settings.workers)
    shared_directory = os.environ.get(MULTIPROCESS_DIRECTORY_VARIABLE)
    if engine.name == "cuda":
        _apply_gpu_queue_defaults(runtime.batcher.queue, settings, engine.max_batch_size)
    elif shared_directory and process_count == core_count and not settings.workers:
        runtime.batcher.queue.process_activity = ProcessActivity(Path(shared_directory), process_count)
    runtime.engine_name = engine.name
    runtime.enhancement_runner.engine = engine
    runtime.metrics.ready_processes.set(1)
    runtime.batcher.start(router.run_batch, worker_count, lambda: engine.has_failed)
    warm_up_s = round(time.perf_counter() - start_time_s, 2)
    log.info("ready", engine=engine.name, workers=worker_count, warm_up_s=warm_up_s)


def _apply_gpu_queue_defaults(queue: FrameQueue, settings: Settings, engine_max_batch_size: int) -> None:
    """Scale the queue's limits to the GPU's batch size, except those that were set explicitly."""
    if "max_batch" not in settings.model_fields_set:
        queue.max_batch_size = engine_max_batch_size
    if "max_queue" not in settings.model_fields_set:
        queue.max_frames = GPU_QUEUE_BATCHES * queue.max_batch_size


def _abort_startup(error: Exception) -> NoReturn:
    """Log `error` and exit with the status that tells the supervisor not to restart the process."""
    log.error("start_failed", detail=str(error), exc_info=not isinstance(error, GazeserveError))
    os._exit(STARTUP_FAILURE)


async def _delete_expired_sessions_periodically(backend: StoreBackend) -> None:
    while True:
        try:
            await backend.delete_expired_sessions()
        except ServiceUnavailable as error:
            log.warning("store_unavailable", detail=str(error), cause=str(error.__cause__))
        await asyncio.sleep(SESSION_CLEANUP_INTERVAL_S)
