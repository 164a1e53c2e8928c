"""Analyzes clips without a server, on a batcher of its own."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gazeserve.inference.engine import Engine
from gazeserve.media.containers import VideoBuffer
from gazeserve.media.video import SubprocessVideoDecoder, VideoDecoder
from gazeserve.models.registry import ModelRegistry
from gazeserve.pipeline.pipeline import Pipeline
from gazeserve.pipeline.types import Frame
from gazeserve.serving.batcher import Batcher
from gazeserve.serving.clip_runner import ClipOptions, ClipResult, ClipRunner, ProgressCallback
from gazeserve.serving.cpu_allocation import allocate_cores, count_usable_cores
from gazeserve.serving.frame_queue import FrameQueue
from gazeserve.serving.metrics import Metrics
from gazeserve.sessions.context import SessionContext
from gazeserve.settings import Settings


@dataclass(frozen=True)
class LocalClipRunner:
    """A blocking counterpart of `ClipRunner`, with `settings.workers` threads."""

    engine: Engine
    registry: ModelRegistry
    settings: Settings

    def analyze_clip(
        self,
        video: VideoBuffer,
        context: SessionContext,
        build_frame: Callable[[np.ndarray], Frame],
        options: ClipOptions,
        on_progress: ProgressCallback,
        decoder_class: type[VideoDecoder] = SubprocessVideoDecoder,
    ) -> ClipResult:
        """Return the result of `ClipRunner.analyze_clip`."""
        settings = self.settings

        async def run_with_batcher() -> ClipResult:
            metrics = Metrics()
            frame_queue = FrameQueue(settings.max_queue, settings.max_batch, metrics)
            batcher = Batcher(frame_queue, metrics, settings.deadline_ms / 1000)
            runner = ClipRunner(batcher, self.registry, settings, decoder_class)
            runner.warm_up(self.engine)
            _, worker_count = allocate_cores(count_usable_cores(), 1, settings.workers)
            batcher.start(Pipeline(self.engine, self.registry).run, worker_count)
            try:
                return await runner.analyze_clip(video, context, build_frame, options, on_progress)
            finally:
                await batcher.close()

        return asyncio.run(run_with_batcher())
