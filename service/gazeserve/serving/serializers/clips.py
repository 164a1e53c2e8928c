"""Serializes a clip's gaze trajectory to its response, and a response's tables to CSV."""

import csv
import io
import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from gazeserve.eye_movements.trajectory import GazeTrajectory
from gazeserve.media.video import DECODE_ERROR_MESSAGES
from gazeserve.schemas.clips import Blink, ClipFrame, ClipQuality, ClipReply, ClipTable, Fixation
from gazeserve.schemas.responses import Point
from gazeserve.serving.clip_analysis import format_people_warning
from gazeserve.serving.clip_runner import ClipResult
from gazeserve.serving.serializers.responses import serialize_point
from gazeserve.sessions.context import SessionContext

_ROW_TYPE_BY_TABLE: dict[ClipTable, type[BaseModel]] = {
    "frames": ClipFrame,
    "fixations": Fixation,
    "blinks": Blink,
    "quality": ClipQuality,
}


def serialize_clip(clip: ClipResult, context: SessionContext) -> ClipReply:
    """Build the response for `clip`, with per-frame points, fixations, blinks and data quality metrics."""
    trajectory = clip.trajectory
    samples = trajectory.samples
    screen = context.screen
    timestamps_ms = samples.timestamps_ms.round(3).tolist()
    warnings = [DECODE_ERROR_MESSAGES[error_code] for error_code in clip.decode_warnings]
    if clip.ccln_id is None:
        warnings.append(f"No CCLN was trained on {context.session.model}, so a median filter smoothed the points.")
    if (clip.calibration or context.calibration) and not clip.is_calibrated:
        warnings.append("The video's aspect ratio is not that of the calibration's frames, so the points may be off.")
    if len(clip.people) > 1:
        warnings.append(format_people_warning(len(clip.people), clip.person))
    fixations = [
        Fixation(
            start_ms=timestamps_ms[frame_range.start],
            duration_ms=round(fixation.duration_ms, 3),
            point=serialize_point(fixation.x, fixation.y, screen),
            block=block_index,
            block_confidence=_round_optional(block_confidence),
        )
        for fixation, frame_range, block_index, block_confidence in trajectory.labeled_fixations
    ]
    blinks = [
        Blink(
            start_ms=timestamps_ms[frame_range.start],
            duration_ms=round(samples.times_ms[frame_range.stop] - samples.times_ms[frame_range.start], 3),
        )
        for frame_range in trajectory.blinks
    ]
    points = [None if math.isnan(x) else serialize_point(x, y, screen) for x, y in trajectory.points.tolist()]
    frames = [
        ClipFrame(timestamp_ms=timestamp_ms, status=status, point=point)
        for timestamp_ms, status, point in zip(timestamps_ms, samples.statuses.tolist(), points, strict=True)
    ]
    return ClipReply(
        model=context.session.model,
        smoothing="ccln" if clip.ccln_id else "median",
        calibrated=clip.is_calibrated,
        profiled=context.profile is not None,
        enhanced=clip.enhanced,
        screen_assumed=context.is_screen_assumed,
        truncated=bool(clip.decode_warnings),
        warnings=warnings,
        person=clip.person,
        people=clip.people,
        calibration=clip.calibration,
        quality=_serialize_quality(trajectory),
        fixations=fixations,
        blinks=blinks,
        frames=frames,
    )


def format_clip_csv(response: ClipReply, table: ClipTable) -> str:
    """Format one of the response's tables as CSV. A point becomes several columns, which are empty if it is null.

    No cell contains user-supplied text, so none needs escaping against CSV injection.
    """
    columns: list[str] = []
    for field_name in _ROW_TYPE_BY_TABLE[table].model_fields:
        columns.extend(Point.model_fields if field_name == "point" else [field_name])
    if table == "quality":
        columns.append("truncated")
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, columns)
    writer.writeheader()
    writer.writerows(_iter_csv_rows(response, table))
    return buffer.getvalue()


def _serialize_quality(trajectory: GazeTrajectory) -> ClipQuality:
    samples = trajectory.samples
    frame_count = len(samples.points)
    duration_ms = samples.times_ms[-1] - samples.times_ms[0]
    rms_deg, std_deg = trajectory.compute_precision_deg(trajectory.points)
    raw_rms_deg, _ = trajectory.compute_precision_deg(samples.points)
    return ClipQuality(
        frames=frame_count,
        duration_ms=round(duration_ms, 3),
        frames_per_s=round(1000 * (frame_count - 1) / duration_ms, 2) if duration_ms else None,
        data_loss=round(1 - samples.valid_mask.mean(), 4),
        precision_rms_deg=_round_optional(rms_deg),
        precision_sd_deg=_round_optional(std_deg),
        raw_precision_rms_deg=_round_optional(raw_rms_deg),
    )


def _iter_csv_rows(response: ClipReply, table: ClipTable) -> Iterator[dict[str, Any]]:
    rows = [response.quality] if table == "quality" else getattr(response, table)
    for row in rows:
        cells: dict[str, Any] = row.model_dump()
        if table == "quality":
            cells["truncated"] = response.truncated
        cells.update(cells.pop("point", None) or {})
        yield {column: str(value).lower() if isinstance(value, bool) else value for column, value in cells.items()}


def _round_optional(value: float | None) -> float | None:
    return None if value is None else round(value, 3)
