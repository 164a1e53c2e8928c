"""Serializes frame results, sessions, installations and models to HTTP response schemas."""

from collections.abc import Sequence
from typing import Any

from gazeserve.models.registry import ModelRegistry
from gazeserve.pipeline.types import Face, FrameResult
from gazeserve.schemas.face import Gaze, HeadPose
from gazeserve.schemas.records import Installation
from gazeserve.schemas.responses import (
    FaceResponse,
    GazeAngles,
    GazeReply,
    InstallationResponse,
    ModelResponse,
    ModelsResponse,
    Point,
    SessionResponse,
)
from gazeserve.schemas.screen import Screen
from gazeserve.sessions.context import SessionContext
from gazeserve.sessions.session_keys import compute_session_key

# A square holds 80% of the points of a look at its center if its side is about 3 mean errors (docs/placement.md).
MIN_REGION_SIDE_PER_ERROR = 3
MIN_REGION_SIDE_PER_DISTANCE = 0.35  # without a profile


def serialize_gaze(result: FrameResult, context: SessionContext) -> GazeReply:
    """Build the response for one frame. The first face is the primary viewer, to whom the calibration applies."""
    faces = []
    for index, face in enumerate(result.faces):
        point = context.compute_gaze_point(face, is_primary=index == 0)
        faces.append(FaceResponse(**build_face_fields(face, point, context.screen)))
    return GazeReply(**build_frame_fields(result, faces, context))


def build_frame_fields(result: FrameResult, faces: Sequence[FaceResponse], context: SessionContext) -> dict[str, Any]:
    """Return the fields of `GazeReply`, which stream messages share. The top-level ones repeat the first face's."""
    is_calibrated = context.is_calibrated_for(result.width_px, result.height_px)
    hints = faces[0].hints if faces else result.hints
    if context.calibration and not is_calibrated:
        hints = (*hints, "camera_changed")
    return {
        "status": faces[0].status if faces else result.status,
        "point": faces[0].point if faces else None,
        "calibrated": is_calibrated,
        "profiled": context.profile is not None,
        "enhanced": result.enhanced,
        "screen_assumed": context.is_screen_assumed,
        "model": context.session.model,
        "hints": hints,
        "faces": faces,
    }


def build_face_fields(face: Face, point: tuple[float, float] | None, screen: Screen) -> dict[str, Any]:
    """Return the fields of `FaceResponse`, rounded for the wire. `point` is in normalized screen coordinates."""
    return {
        "status": face.status,
        "box": face.box,
        "head": _serialize_head_pose(face.head),
        "gaze": _serialize_gaze_angles(face.gaze) if face.gaze else None,
        "point": serialize_point(*point, screen) if point else None,
        "hints": face.hints,
    }


def serialize_point(x: float, y: float, screen: Screen) -> Point:
    """Round a point in normalized screen coordinates, and add pixel coordinates if `screen` has a resolution."""
    x = round(x, 5)
    y = round(y, 5)
    return Point(
        x=x,
        y=y,
        on_screen=0 <= x <= 1 and 0 <= y <= 1,
        x_px=round(x * screen.width_px, 2) if screen.width_px else None,
        y_px=round(y * screen.height_px, 2) if screen.height_px else None,
    )


def serialize_session(context: SessionContext, sample_count: int) -> SessionResponse:
    """Build the response for a session that was just renewed."""
    session = context.session
    return SessionResponse(
        id=session.id,
        expires_in_s=session.ttl_s,  # every read renews the TTL
        model=session.model,
        mode=session.mode,
        mirrored=session.mirrored,
        camera_id=session.camera_id,
        installation=session.installation,
        link_id=compute_session_key(session.id) if session.installation else None,
        screen=context.screen,
        screen_assumed=context.is_screen_assumed,
        profiled=context.profile is not None,
        samples=sample_count,
        calibration=context.calibration,
        calibration_stale=session.calibration is not None and context.calibration is None,
    )


def serialize_installation(installation: Installation) -> InstallationResponse:
    """Build the response for an installation. A profile fitted for another geometry is reported as stale."""
    profile = installation.valid_profile
    min_region_mm = MIN_REGION_SIDE_PER_DISTANCE * installation.viewing_distance_mm
    if profile and profile.error_mm is not None:
        min_region_mm = MIN_REGION_SIDE_PER_ERROR * profile.error_mm
    return InstallationResponse(
        name=installation.name,
        screen=installation.screen,
        screen_assumed=installation.screen.is_size_assumed,
        regions=installation.regions,
        slides=installation.slides,
        exclusion_masks=installation.exclusion_masks,
        pursuit_cue=installation.pursuit_cue,
        stopped=installation.stopped,
        viewing_distance_mm=installation.viewing_distance_mm,
        min_region_mm=round(min_region_mm),
        etag=installation.etag,
        profile=profile,
        profile_stale=installation.profile is not None and installation.valid_profile is None,
    )


def serialize_models(registry: ModelRegistry, default_spec: str | None) -> ModelsResponse:
    """List the gaze models, marking the one that `default_spec` resolves to."""
    default_model = registry.resolve_model(default_spec)
    return ModelsResponse(
        models=[
            ModelResponse(
                id=model.id,
                name=model.manifest.name,
                version=model.manifest.version,
                default=model is default_model,
                manifest=model.manifest.model_dump(mode="json"),
            )
            for model in registry.models
        ]
    )


def _serialize_head_pose(pose: HeadPose) -> HeadPose:
    return HeadPose(
        round(pose.yaw_deg, 2), round(pose.pitch_deg, 2), round(pose.roll_deg, 2), round(pose.distance_mm, 2)
    )


def _serialize_gaze_angles(gaze: Gaze) -> GazeAngles:
    return GazeAngles(
        yaw_deg=round(gaze.yaw_deg, 2),
        pitch_deg=round(gaze.pitch_deg, 2),
        uncertainty_deg=round(gaze.uncertainty_deg, 2),
    )
