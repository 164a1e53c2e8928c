"""The load test scenarios. Each prepares its payloads and sessions, and returns the load to measure."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlencode

from gazeserve.client import Client, Screen, ScreenRegion
from gazeserve.processes import spawn_child
from loadtests.abuse import Attack, build_attacks, run_attacks
from loadtests.http_client import Endpoint
from loadtests.load_generators import (
    LoadResult,
    churn_connections,
    merge_results,
    post_closed_loop,
    post_open_loop,
    stream_closed_loop,
    stream_crops_closed_loop,
    stream_open_loop,
)
from loadtests.payloads import (
    SCREEN,
    FrameLibrary,
    get_clip_targets,
    render_calibration_samples,
    render_clip,
    render_photograph,
)

FACE_FOUND_STATUSES = (b'"ok"', b'"eyes_closed"')
INSTALLATION_NAME = "load test"
EXCLUSION_MASK = {"x": 0, "y": 0, "width": 0.2, "height": 0.2}
CHURN_CONNECTION_COUNT = 2000
DEFAULT_CLIENT_COUNT = 8
FLOOD_FRAMES_PER_S = 300
TARGET_OFFSETS = [0.002 * step for step in range(-6, 7)]  # 169 around each of 13 targets

Load = Callable[[float], Awaitable[LoadResult]]
"""Runs for the given duration in seconds."""


@dataclass
class ScenarioContext:
    """The server under test, the frames to send, and the resources that scenarios have created on the server."""

    endpoint: Endpoint
    frame_library: FrameLibrary
    peak_throughput_per_s: float = 0
    """Measured by the `frames` scenario. The `paced` scenarios set their rates relative to it."""
    _session_ids: list[str] = field(default_factory=list)
    _has_installation: bool = False

    def create_calibrated_session(self) -> str:
        """Create a personal session, calibrate it, and return its id."""
        with Client(self.endpoint.url) as client:
            session_id = client.create_session(Screen(**SCREEN)).id
            self._session_ids.append(session_id)
            for image, x, y in render_calibration_samples():
                client.add_sample(session_id, image, x, y)
            client.calibrate(session_id)
            return session_id

    def create_walk_up_session(self) -> str:
        """Create a walk-up session in an installation with three regions and an exclusion mask, and return its id."""
        regions = [
            ScreenRegion(name=f"third {index + 1}", x=index / 3, y=0, width=1 / 3, height=1) for index in range(3)
        ]
        with Client(self.endpoint.url) as client:
            client.put_installation(INSTALLATION_NAME, Screen(**SCREEN), regions, exclusion_masks=[EXCLUSION_MASK])
            self._has_installation = True
            return client.create_session(installation=INSTALLATION_NAME, mode="walk_up").id

    def encode_frame_requests(self, kind: str = "480p", path: str = "/v1/gaze") -> list[bytes]:
        """Return a serialized POST request for each frame of a kind."""
        return [self.endpoint.encode_post(path, frame) for frame in self.frame_library.get_frames(kind)]

    def encode_sample_requests(self) -> list[bytes]:
        """Return requests that add calibration samples to a new session."""
        path = f"/v1/sessions/{self.create_calibrated_session()}/calibration/samples"
        return [self.endpoint.encode_post(f"{path}?x={x}&y={y}", image) for image, x, y in render_calibration_samples()]

    def encode_fit_requests(self) -> list[bytes]:
        """Return a request that fits the calibration of a new session."""
        return [self.endpoint.encode_post(f"/v1/sessions/{self.create_calibrated_session()}/calibration")]

    def encode_clip_requests(self) -> list[bytes]:
        """Return a request that uploads the clip."""
        return [self.endpoint.encode_post("/v1/gaze/clip", render_clip())]

    def delete_resources(self) -> None:
        """Delete the sessions and the installation that scenarios created."""
        with Client(self.endpoint.url) as client:
            for session_id in self._session_ids:
                client.delete_session(session_id)
            if self._has_installation:
                client.delete_installation(INSTALLATION_NAME)


def combine_loads(*loads: Load) -> Load:
    """Run loads concurrently, and merge their results."""

    async def run_loads(duration_s: float) -> LoadResult:
        return merge_results(await asyncio.gather(*(load(duration_s) for load in loads)))

    return run_loads


def add_background_load(measured_load: Load, background_load: Load) -> Load:
    """Run two loads concurrently, and report only the first."""

    async def run_loads(duration_s: float) -> LoadResult:
        result, _ = await asyncio.gather(measured_load(duration_s), background_load(duration_s))
        return result

    return run_loads


def build_frame_load(
    context: ScenarioContext, kind: str = "480p", client_count: int = DEFAULT_CLIENT_COUNT, query: str = ""
) -> Load:
    """Post frames in a closed loop."""
    expected = (b'"no_face"',) if kind == "no_face" else FACE_FOUND_STATUSES
    requests = context.encode_frame_requests(kind, f"/v1/gaze{query}")
    return partial(post_closed_loop, context.endpoint, requests, client_count, expected=expected)


def build_paced_load(context: ScenarioContext, fraction_of_peak: float) -> Load:
    """Post frames in an open loop, at a fraction of the peak throughput."""
    rate_per_s = fraction_of_peak * context.peak_throughput_per_s
    requests = context.encode_frame_requests()
    return partial(post_open_loop, context.endpoint, requests, rate_per_s, expected=FACE_FOUND_STATUSES)


def build_stream_load(context: ScenarioContext, kind: str = "480p", query: str = "", crops: bool = False) -> Load:
    """Stream frames in a closed loop, over several WebSockets. With `crops`, send only what the server requests."""
    frames = context.frame_library.build_stream_frames(kind)
    load = partial(stream_crops_closed_loop if crops else stream_closed_loop, context.endpoint, frames, query=query)
    return combine_loads(*[load] * DEFAULT_CLIENT_COUNT)


def build_camera_load(
    context: ScenarioContext,
    camera_count: int,
    frames_per_s: float = 30,
    kind: str = "480p",
    walk_up: bool = False,
    has_cue: bool = False,
) -> Load:
    """Stream frames in an open loop, with one WebSocket per camera."""
    frames = context.frame_library.build_stream_frames(kind)
    loads = []
    for _ in range(camera_count):
        query = f"session_id={context.create_walk_up_session()}" if walk_up else ""
        loads.append(partial(stream_open_loop, context.endpoint, frames, frames_per_s, query=query, has_cue=has_cue))
    return combine_loads(*loads)


def build_flood_load(context: ScenarioContext, measure_flood: bool) -> Load:
    """Run six cameras and one that sends ten times their frame rate. Report either the six or the one."""
    camera_load = build_camera_load(context, 6)
    flood_load = build_camera_load(context, 1, FLOOD_FRAMES_PER_S)
    if measure_flood:
        return add_background_load(flood_load, camera_load)
    return add_background_load(camera_load, flood_load)


def prepare_attacks(context: ScenarioContext) -> dict[str, Attack]:
    """Create the abusive client's sessions, one of them with over 2,000 distinct targets, and return its attacks."""
    session_id = context.create_calibrated_session()
    fit_session_id = context.create_calibrated_session()
    with Client(context.endpoint.url) as client:
        for (image, x, y), dx, dy in itertools.product(render_calibration_samples(), TARGET_OFFSETS, TARGET_OFFSETS):
            client.add_sample(fit_session_id, image, x + dx, y + dy)
        calibration = client.calibrate(session_id).model_dump(mode="json")
    return build_attacks(context.endpoint, session_id, fit_session_id, calibration)


def build_abuse_load(context: ScenarioContext, attacks: dict[str, Attack]) -> Load:
    """Run six cameras beside `attacks`, and report the cameras."""
    camera_load = build_camera_load(context, 6)

    async def run_loads(duration_s: float) -> LoadResult:
        with spawn_child(run_attacks, context.endpoint, attacks, duration_s, grace_period_s=1) as process:
            result = await camera_load(duration_s)
            await asyncio.to_thread(process.join)
        return result

    return run_loads


def build_clip_load(context: ScenarioContext) -> Load:
    """Upload clips in a closed loop, from two clients."""
    return partial(post_closed_loop, context.endpoint, context.encode_clip_requests(), 2, expected=FACE_FOUND_STATUSES)


def build_calibrating_clip_load(context: ScenarioContext) -> Load:
    """Upload clips that are calibrated on their own targets, in a closed loop, from two clients."""
    query = urlencode({"session_id": context.create_calibrated_session(), "targets": json.dumps(get_clip_targets())})
    requests = [context.endpoint.encode_post(f"/v1/gaze/clip?{query}", render_clip())]
    return partial(post_closed_loop, context.endpoint, requests, 2, expected=FACE_FOUND_STATUSES)


def build_photograph_load(context: ScenarioContext, image_format: str) -> Load:
    """Post a 12-megapixel photograph in a closed loop, from one client."""
    requests = [context.endpoint.encode_post("/v1/gaze", render_photograph(image_format))]
    return partial(post_closed_loop, context.endpoint, requests, 1, expected=FACE_FOUND_STATUSES)


def build_enhancement_load(context: ScenarioContext, method: str) -> Load:
    """Enhance dark images in a closed loop, from two clients."""
    requests = context.encode_frame_requests("dark", f"/v1/enhance?method={method}")
    return partial(post_closed_loop, context.endpoint, requests, 2)


def build_sample_load(context: ScenarioContext) -> Load:
    """Add calibration samples in a closed loop."""
    requests = context.encode_sample_requests()
    return partial(post_closed_loop, context.endpoint, requests, DEFAULT_CLIENT_COUNT, expected=FACE_FOUND_STATUSES)


def build_fit_load(context: ScenarioContext) -> Load:
    """Fit a calibration in a closed loop, from one client."""
    return partial(post_closed_loop, context.endpoint, context.encode_fit_requests(), 1)


def build_churn_load(context: ScenarioContext) -> Load:
    """Open and abort a fixed number of WebSockets, regardless of the duration."""
    frame = context.frame_library.get_frames("480p")[0]
    return lambda _: churn_connections(context.endpoint, frame, CHURN_CONNECTION_COUNT)


def build_mixed_load(context: ScenarioContext) -> Load:
    """Send every kind of request at a low rate, for a soak test."""
    session_id = context.create_calibrated_session()
    assorted_requests = [
        *context.encode_frame_requests("1080p"),
        *context.encode_frame_requests("no_face"),
        *context.encode_frame_requests("dark"),
        *context.encode_frame_requests("five_faces", "/v1/gaze?max_faces=5"),
    ]
    requests_and_rates = [
        (context.encode_frame_requests("480p", f"/v1/gaze?session_id={session_id}"), 10),
        (assorted_requests, 2),
        (context.encode_sample_requests(), 1),
        (context.encode_fit_requests(), 0.1),
        (context.encode_frame_requests("dark", "/v1/enhance"), 0.2),
        (context.encode_clip_requests(), 1 / 30),
    ]
    http_loads = [
        partial(post_open_loop, context.endpoint, requests, rate_per_s) for requests, rate_per_s in requests_and_rates
    ]
    return combine_loads(build_camera_load(context, 1, walk_up=True), *http_loads)


Scenario = Callable[[ScenarioContext], Load]

DEFAULT_SCENARIOS: dict[str, Scenario] = {
    "frames": build_frame_load,
    "frames-1-client": partial(build_frame_load, client_count=1),
    "frames-calibrated": lambda context: build_frame_load(
        context, query=f"?session_id={context.create_calibrated_session()}"
    ),
    "frames-1080p": partial(build_frame_load, kind="1080p"),
    "frames-12mp": partial(build_frame_load, kind="12mp", client_count=4),
    "frames-48mp": partial(build_frame_load, kind="48mp", client_count=1),
    "frames-heic": partial(build_photograph_load, image_format="HEIF"),
    "frames-avif": partial(build_photograph_load, image_format="AVIF"),
    "frames-binocular-1": partial(build_frame_load, query="?model=binocular@1"),
    "frames-5-faces": partial(build_frame_load, kind="five_faces", query="?max_faces=5"),
    "frames-no-face": partial(build_frame_load, kind="no_face"),
    "frames-dark": partial(build_frame_load, kind="dark"),
    "paced-70%": partial(build_paced_load, fraction_of_peak=0.7),
    "paced-500%": partial(build_paced_load, fraction_of_peak=5),
    "streams": build_stream_load,
    "streams-calibrated": lambda context: build_stream_load(
        context, query=f"session_id={context.create_calibrated_session()}"
    ),
    "streams-cropped": partial(build_stream_load, crops=True),
    "streams-moving": partial(build_stream_load, kind="moving"),
    "streams-1080p": partial(build_stream_load, kind="1080p"),
    "streams-1080p-cropped": partial(build_stream_load, kind="1080p", crops=True),
    "streams-1080p-5-faces": partial(build_stream_load, kind="five_faces_1080p", query="max_faces=5"),
    "streams-5-faces": partial(build_stream_load, kind="five_faces", query="max_faces=5"),
    "cameras-6": partial(build_camera_load, camera_count=6),
    "cameras-6-cue": partial(build_camera_load, camera_count=6, walk_up=True, has_cue=True),
    "cameras-20-walk-up": partial(build_camera_load, camera_count=20, walk_up=True),
    "cameras-20-empty": partial(build_camera_load, camera_count=20, kind="no_face"),
    "cameras-6-beside-flood": partial(build_flood_load, measure_flood=False),
    "flood-beside-cameras-6": partial(build_flood_load, measure_flood=True),
    "clips": build_clip_load,
    "clips-targets": build_calibrating_clip_load,
    "enhance-gan": partial(build_enhancement_load, method="gan"),
    "enhance-clahe": partial(build_enhancement_load, method="clahe"),
    "calibration-samples": build_sample_load,
    "calibration-fits": build_fit_load,
}
ALL_SCENARIOS: dict[str, Scenario] = DEFAULT_SCENARIOS | {
    "churn": build_churn_load,
    "mixed": build_mixed_load,
    "cameras-6-beside-abuse": lambda context: build_abuse_load(context, prepare_attacks(context)),
}
STORE_SCENARIO_NAMES = ("frames-calibrated", "streams-calibrated", "cameras-20-walk-up", "calibration-samples")
PEER_SCENARIO_NAMES = ("frames", "frames-1-client")
