"""Serializes a stream's frame results and visitor events to its WebSocket messages."""

from dataclasses import replace

import numpy as np

from gazeserve.eye_movements.screen_blocks import get_block_indices
from gazeserve.pipeline.types import FrameResult
from gazeserve.schemas.screen import Screen
from gazeserve.schemas.stream_messages import (
    Dwell,
    FixationEnded,
    StreamEvent,
    StreamFace,
    StreamGaze,
    VisitorCalibrated,
    VisitorEntered,
    VisitorLeft,
)
from gazeserve.serving.serializers.responses import build_face_fields, build_frame_fields, serialize_point
from gazeserve.serving.stream_processor import StreamProcessor
from gazeserve.tracking.visit import CalibratedEvent, DwellEvent, EnterEvent, LeaveEvent, VisitorEvent
from gazeserve.tracking.visit_manager import VisitManager


def serialize_stream_frame(
    stream: StreamProcessor, result: FrameResult, frame_index: int, dropped_count: int, sample_count: int | None
) -> StreamGaze:
    """Build the gaze message for the frame that `stream` processed last."""
    context = stream.session.context
    tracks = stream.visit_manager.reported_tracks
    faces = _serialize_visitor_faces(stream.visit_manager, result, context.screen)
    if result.faces:
        # The frame's own status is reported only if no visitor is visible, and then its faces belong to no visitor.
        result = replace(result, status="no_face", hints=())
    fields = build_frame_fields(result, faces, context)
    if faces and not context.calibration:
        fields["calibrated"] = faces[0].calibrated
    return StreamGaze(
        **fields,
        frame=frame_index,
        dropped=dropped_count,
        capture_ms=stream.clock.timing.capture_ms,
        visitor=tracks[0].track_id if tracks else None,
        smoothed=faces[0].smoothed if faces else None,
        samples=sample_count,
    )


def serialize_visitor_event(stream: StreamProcessor, visitor_id: int, event: VisitorEvent) -> StreamEvent:
    """Build the message for a visitor event, with its times on the client's clock."""
    to_client_time_ms = stream.clock.timing.to_client_time_ms
    if isinstance(event, CalibratedEvent):
        return VisitorCalibrated(visitor=visitor_id)
    if isinstance(event, EnterEvent):
        return VisitorEntered(visitor=visitor_id, capture_ms=to_client_time_ms(event.time_ms))
    duration_ms = round(event.duration_ms, 3)
    if isinstance(event, LeaveEvent):
        return VisitorLeft(visitor=visitor_id, capture_ms=to_client_time_ms(event.time_ms), duration_ms=duration_ms)
    start_ms = to_client_time_ms(event.start_ms)
    if isinstance(event, DwellEvent):
        return Dwell(
            visitor=visitor_id,
            region=event.region,
            phase="end" if event.ended else "start",
            start_ms=start_ms,
            duration_ms=duration_ms,
        )
    return FixationEnded(
        visitor=visitor_id,
        start_ms=start_ms,
        duration_ms=duration_ms,
        point=serialize_point(event.x, event.y, stream.session.context.screen),
        block=int(get_block_indices(np.array([event.x, event.y]))),
        block_confidence=None,
    )


def _serialize_visitor_faces(visit_manager: VisitManager, result: FrameResult, screen: Screen) -> list[StreamFace]:
    """Return the visible visitors' faces, or an empty list if there are none.

    A hidden primary viewer keeps index 0, with status `no_face`, so that no other visitor is mistaken for them.
    """
    tracks = visit_manager.reported_tracks
    if not any(track.motion.is_visible for track in tracks):
        return []
    faces = []
    for index, track in enumerate(tracks):
        if index > 0 and not track.motion.is_visible:
            continue
        face = track.face or result.faces[0]
        if not track.motion.is_visible:
            face = replace(face, status="no_face", gaze=None, hints=())
        visit = visit_manager.visits[track]
        smoothed_point = serialize_point(*visit.smoothed_point, screen) if visit.smoothed_point else None
        fields = build_face_fields(face, visit.point, screen)
        faces.append(
            StreamFace(
                **fields,
                visitor=track.track_id,
                smoothed=smoothed_point,
                region=visit.current_region_name,
                live=track.liveness.is_live,
                calibrated=visit.is_calibrated,
            )
        )
    return faces
