"""Converts a video clip to a gaze trajectory: decoding, analysis on the shared workers, and smoothing."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gazeserve.errors import InvalidInput, ModelUnavailable
from gazeserve.eye_movements.ccln_smoothing import smooth_samples
from gazeserve.eye_movements.samples import compute_elapsed_ms
from gazeserve.eye_movements.trajectory import GazeTrajectory, build_trajectory
from gazeserve.inference.engine import Engine
from gazeserve.limits import MAX_VIDEO_PIXELS, VideoLimits
from gazeserve.media.containers import VideoBuffer
from gazeserve.media.video import SubprocessVideoDecoder, VideoDecoder, open_video_decoder
from gazeserve.media.video_reader import DecodeErrorCode
from gazeserve.models.ccln_manifest import SIGNAL_COLUMN_COUNT, WINDOW_FRAMES
from gazeserve.models.registry import ModelRegistry
from gazeserve.pipeline.types import Face, Frame
from gazeserve.schemas.calibration import Calibration
from gazeserve.schemas.clips import PersonSummary, TimedTarget
from gazeserve.serving.batcher import Batcher
from gazeserve.serving.clip_analysis import TrackedClip, format_people_warning, track_clip
from gazeserve.serving.clip_calibration import fit_clip_calibration
from gazeserve.sessions.context import SessionContext
from gazeserve.settings import Settings

DECODED_BATCH_SIZE = 4  # Frames that arrive together are analyzed as one batch, which takes less CPU time for each.

ProgressCallback = Callable[[int, int], None]
"""Receives the completed and the expected frame count."""


@dataclass(frozen=True)
class ClipOptions:
    """Selects one of a clip's people, numbered from 1, and the targets to calibrate that person on."""

    person: int = 1
    targets: Sequence[TimedTarget] = ()


@dataclass(frozen=True)
class ClipResult:
    """The analysis of one clip."""

    trajectory: GazeTrajectory
    ccln_id: str | None
    """The CCLN that smoothed the points, or None if a median filter did."""
    decode_warnings: list[DecodeErrorCode]
    enhanced: bool
    is_calibrated: bool
    calibration: Calibration | None
    """The fit to `ClipOptions.targets`."""
    person: int | None
    people: list[PersonSummary]
    faces_by_frame: Mapping[int, Face]
    """The faces of `person`."""


class ClipRunner:
    """Analyzes up to `settings.max_clips` clips concurrently, on the workers that also serve live frames."""

    def __init__(
        self,
        batcher: Batcher,
        models: ModelRegistry,
        settings: Settings,
        decoder_class: type[VideoDecoder] = SubprocessVideoDecoder,
    ) -> None:
        self._engine: Engine | None = None
        self._batcher = batcher
        self._models = models
        self._decoder_class = decoder_class
        max_pixels = min(settings.max_pixels, MAX_VIDEO_PIXELS)
        self._video_limits = VideoLimits(settings.max_clip_s, max_pixels, settings.decode_timeout_s)
        self._clip_semaphore = asyncio.Semaphore(settings.max_clips)

    def warm_up(self, engine: Engine) -> None:
        """Run every CCLN once on `engine` and check its outputs. Call it before the batcher starts."""
        for ccln in self._models.cclns.values():
            signals = np.ones((1, WINDOW_FRAMES, SIGNAL_COLUMN_COUNT), np.float32)
            features = np.ones((1, WINDOW_FRAMES, ccln.manifest.features), np.float32)
            outputs = engine.run(ccln.id, signals, features)
            if not all(np.isfinite(output).all() for output in outputs):
                raise ModelUnavailable(f"The CCLN in {ccln.directory} produced NaN or infinity on {engine.name}.")
        self._engine = engine

    async def analyze_clip(
        self,
        video: VideoBuffer,
        context: SessionContext,
        build_frame: Callable[[np.ndarray], Frame],
        options: ClipOptions,
        on_progress: ProgressCallback | None = None,
    ) -> ClipResult:
        """Decode and analyze `video`. Cancellation stops the decoder and drops the clip's queued frames.

        `build_frame` converts each decoded image to a pipeline input.
        """

        def report_progress(frame_count: int) -> None:
            if on_progress:
                on_progress(frame_count, decoder.expected_frame_count)

        def build_clip_frame(pixels: np.ndarray) -> Frame:
            frame = build_frame(pixels)
            return replace(frame, for_calibration=True) if options.targets else frame

        async with self._clip_semaphore:
            async with open_video_decoder(
                video, self._video_limits, DECODED_BATCH_SIZE, self._decoder_class
            ) as decoder:
                frames = ((time_ms, build_clip_frame(pixels)) async for time_ms, pixels in decoder)
                clip = await track_clip(frames, self._batcher.analyze_clip_frame, report_progress)
            return await asyncio.to_thread(self._build_result, clip, context, options, sorted(decoder.errors))

    def _build_result(
        self, clip: TrackedClip, context: SessionContext, options: ClipOptions, decode_warnings: list[DecodeErrorCode]
    ) -> ClipResult:
        assert self._engine
        faces_by_frame = clip.get_faces(options.person)
        calibration = None
        if options.targets:
            elapsed_ms = compute_elapsed_ms(np.array(clip.timestamps_ms))
            try:
                calibration = fit_clip_calibration(elapsed_ms, faces_by_frame, options.targets, context)
            except InvalidInput as error:
                if len(clip.people) < 2:
                    raise
                raise InvalidInput(f"{error} {format_people_warning(len(clip.people), options.person)}") from None
            context = replace(context, session=context.session.model_copy(update={"calibration": calibration}))
        collector = clip.collect_samples(faces_by_frame, context)
        samples = collector.build_samples()
        ccln = self._models.cclns.get(context.session.model)
        run_ccln = partial(self._engine.run, ccln.id) if ccln else None
        return ClipResult(
            trajectory=build_trajectory(samples, smooth_samples(samples, run_ccln)),
            ccln_id=ccln.id if ccln else None,
            decode_warnings=decode_warnings,
            enhanced=collector.enhanced,
            is_calibrated=collector.is_calibrated,
            calibration=calibration,
            person=options.person if clip.people else None,
            people=clip.summarize_people(),
            faces_by_frame=faces_by_frame,
        )
