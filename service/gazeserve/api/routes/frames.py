"""The routes that analyze a single frame: gaze estimation and calibration samples."""

from fastapi import APIRouter, Request, Response

from gazeserve.api.dependencies import get_runtime, load_session_context, parse_query, resolve_session_context
from gazeserve.api.openapi import build_upload_openapi
from gazeserve.api.uploads import RawRoute, cancel_on_disconnect, get_client_key, read_image
from gazeserve.schemas.requests import GazeQuery, SampleQuery
from gazeserve.schemas.responses import GazeReply, SampleResponse
from gazeserve.serving.calibration import store_calibration_sample
from gazeserve.serving.serializers.responses import serialize_gaze

QUERY_NAMES = frozenset(GazeQuery.model_fields | SampleQuery.model_fields)

router = APIRouter(prefix="/v1")


async def estimate_gaze(request: Request) -> Response:
    """Estimate where the people in a frame look. A frame without a usable face is not an error."""
    runtime = get_runtime(request)
    query = parse_query(request, GazeQuery)
    client_key = get_client_key(request)
    runtime.batcher.queue.check_capacity(client_key)
    context = await resolve_session_context(runtime, query)
    image = await read_image(request, QUERY_NAMES)
    frame = context.build_frame(image, query.max_faces, query.mirrored, query.enhance)
    result = await cancel_on_disconnect(request, runtime.batcher.analyze_frame(frame, client_key))
    return Response(serialize_gaze(result, context).model_dump_json(), media_type="application/json")


router.add_api_route(
    "/gaze",
    estimate_gaze,
    methods=["POST"],
    tags=["frames"],
    response_model=GazeReply,
    openapi_extra=build_upload_openapi(GazeQuery),
    route_class_override=RawRoute,
)


@router.post(
    "/sessions/{session_id}/calibration/samples", tags=["calibration"], openapi_extra=build_upload_openapi(SampleQuery)
)
async def add_sample(request: Request, session_id: str) -> SampleResponse:
    """Add a calibration sample from a frame of the viewer looking at (x, y).

    Only `ok` frames are stored, as a gaze ray, a head pose and the network's features. The image is never stored.
    """
    runtime = get_runtime(request)
    query = parse_query(request, SampleQuery)
    runtime.batcher.queue.check_capacity(session_id)
    context = await load_session_context(runtime, session_id)
    image = await read_image(request, QUERY_NAMES)
    frame = context.build_frame(image, mirrored=query.mirrored, enhance=query.enhance, is_sample=True)
    result = await cancel_on_disconnect(request, runtime.batcher.analyze_frame(frame, session_id))
    primary_face = next(iter(result.faces), None)
    sample_count = await store_calibration_sample(runtime, context.session, primary_face, query.x, query.y)
    return SampleResponse(status=result.status, samples=sample_count, hints=result.hints)
