"""gazeserve.js in Chromium, imported by a third-party site."""

import json
import re
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from playwright.sync_api import Page

from api_calls import create_session
from browsers import API_KEY, build_launch_options, write_zoomed_profile
from gazeserve.schemas import responses, stream_messages
from gazeserve.schemas.frame_crop import FrameCrop
from gazeserve.schemas.screen import Screen
from images import SCREEN
from processes import wait_until

# In density-independent pixels.
SCREEN_WIDTH = 1908
SCREEN_HEIGHT = 1080
WINDOW_LEFT = 520
WINDOW_TOP = 200
WINDOW_WIDTH = 1200
WINDOW_HEIGHT = 800

MAX_FRAMES_IN_FLIGHT = 2
HEARTBEAT_TIMEOUT_MS = 8000
IFRAME_HTML = (
    '<iframe src="/?framed" style="position: fixed; left: 200px; top: 100px; width: 500px; height: 300px; border: 0">'
)
IMPORT_CLIENT = "async (url) => { window.gazeserve = await import(`${url}/gazeserve.js`); }"
START_TRACKER = """async (sessionId) => {
  window.tracker = new gazeserve.Tracker({ sessionId });
  window.states = [];
  window.waitForEvent = (type) => new Promise((resolve) => tracker.on(type, resolve));
  tracker.on("state", ({ state, error }) => states.push(error?.status ?? state));
  await tracker.start();
  await waitForEvent("gaze");
}"""
WAIT_FOR_CAMERA_FRAMES = """async (frameCount) => {
  for (let index = 0; index < frameCount; index++) {
    await new Promise((resolve) => tracker.video.requestVideoFrameCallback(resolve));
  }
}"""


def start_tracker(page, server):
    """Create a session with the API key, as a backend would, and start a tracker on it. Return the session's path."""
    session_path = create_session(server.http)
    page.evaluate(IMPORT_CLIENT, server.url)
    page.evaluate(START_TRACKER, session_path.rpartition("/")[2])
    return session_path


@dataclass
class BrowserWindow:
    page: Page
    zoom: float
    viewport_top: float

    def to_screen_point(self, client_x, client_y):
        """Return the true normalized screen coordinates of a point in client coordinates."""
        x = (WINDOW_LEFT + client_x * self.zoom) / SCREEN_WIDTH
        y = (self.viewport_top + client_y * self.zoom) / SCREEN_HEIGHT
        return x, y


class SocketMonitor:
    """Counts the frames that one of the page's WebSockets has sent and the service has not acknowledged."""

    def __init__(self, socket):
        self._sent_count = 0
        self._acknowledged_count = 0
        socket.on("framesent", lambda payload: self._record_sent(payload))
        socket.on("framereceived", lambda payload: self._record_received(json.loads(payload)))

    @property
    def in_flight_count(self):
        return self._sent_count - self._acknowledged_count

    def _record_sent(self, payload):
        self._sent_count += isinstance(payload, bytes)

    def _record_received(self, message):
        if message["type"] == "gaze":
            self._acknowledged_count = message["frame"] + 1


@pytest.fixture
def open_window(playwright, camera, third_party_origin, tmp_path):
    """Return a function that opens a window on part of a screen, with real browser zoom and no viewport emulation."""
    with ExitStack() as stack:

        def open_window(zoom, density):
            screen_size_px = f"{round(SCREEN_WIDTH * density)}x{round(SCREEN_HEIGHT * density)}"
            options = build_launch_options(
                *camera.chromium_flags,
                f"--screen-info={{{screen_size_px} devicePixelRatio={density}}}",
                f"--window-position={WINDOW_LEFT},{WINDOW_TOP}",
                f"--window-size={WINDOW_WIDTH},{WINDOW_HEIGHT}",
            )
            write_zoomed_profile(tmp_path, zoom)
            context = playwright.chromium.launch_persistent_context(
                tmp_path, no_viewport=True, permissions=["camera"], **options
            )
            page = stack.enter_context(context).pages[0]
            page.goto(third_party_origin)
            assert page.evaluate("devicePixelRatio") == pytest.approx(zoom * density)
            # The viewport extends to the window's bottom edge.
            return BrowserWindow(page, zoom, WINDOW_TOP + WINDOW_HEIGHT - page.evaluate("innerHeight") * zoom)

        yield open_window


@pytest.fixture
def page(open_page, third_party_origin):
    return open_page(third_party_origin)


@pytest.mark.parametrize(
    ("zoom", "density"), [pytest.param(1, 2, id="high_density"), pytest.param(0.8, 1.25, id="zoomed_out")]
)
def test_to_page_accounts_for_zoom_density_scroll_iframe_and_pinch(open_window, secured_server, zoom, density):
    window = open_window(zoom, density)
    page = window.page
    page.evaluate(IMPORT_CLIENT, secured_server.url)
    expected_screen = SCREEN | {"width_px": SCREEN_WIDTH * density, "height_px": SCREEN_HEIGHT * density}
    assert page.evaluate("gazeserve.describeScreen(609)") == expected_screen

    page.evaluate("scrollTo(0, 240)")
    to_page = "([x, y]) => gazeserve.toPage({ x, y })"
    expected_point = pytest.approx({"clientX": 300, "clientY": 120, "pageX": 300, "pageY": 360}, abs=2)
    assert page.evaluate(to_page, window.to_screen_point(300, 120)) == expected_point

    # An iframe can derive its position only from pointer events.
    page.evaluate("(html) => document.body.insertAdjacentHTML('beforeend', html)", IFRAME_HTML)
    iframe = page.wait_for_selector("iframe").content_frame()
    iframe.wait_for_url("**/?framed")
    iframe.evaluate(IMPORT_CLIENT, secured_server.url)
    page.mouse.move(220, 120)
    page.mouse.move(650, 350)
    expected_iframe_point = pytest.approx({"clientX": 100, "clientY": 20, "pageX": 100, "pageY": 20}, abs=2)
    assert iframe.evaluate(to_page, window.to_screen_point(300, 120)) == expected_iframe_point

    page.context.new_cdp_session(page).send("Emulation.setPageScaleFactor", {"pageScaleFactor": 2})
    wait_until(lambda: page.evaluate("visualViewport.scale") == 2)
    assert page.evaluate(to_page, window.to_screen_point(600, 240)) == expected_point


def test_calibrate_labels_targets_in_screen_coordinates_in_a_zoomed_window(open_window, secured_server, camera):
    window = open_window(zoom=1.5, density=2)
    page = window.page
    displayed_targets = []

    def look_at(client_x, client_y):
        target = window.to_screen_point(client_x, client_y)
        displayed_targets.append(target)
        camera.look_at(*target)

    page.expose_function("lookAt", look_at)
    start_tracker(page, secured_server)
    calibration = page.evaluate("""() => {
      const show = ({ clientX, clientY }) => lookAt(clientX, clientY);
      return tracker.calibrate({ count: 5, frames: 3, settleMs: 300, show });
    }""")
    labels = [(target["x"], target["y"]) for target in calibration["targets"]]
    assert len(labels) == 5
    for target in displayed_targets:
        assert pytest.approx(target, abs=0.002) in labels

    look_at(560, 150)
    gaze = page.evaluate("tracker.look({ clientX: 560, clientY: 150 }, { frames: 3 })")[-1]
    assert gaze["calibrated"]
    for point in (gaze["point"], gaze["smoothed"]):
        assert (point["clientX"], point["clientY"]) == pytest.approx((560, 150), abs=50)  # 2 cm


def test_calibrate_keeps_the_previous_calibration_when_aborted(page, secured_server):
    session_path = start_tracker(page, secured_server)
    previous_calibration = page.evaluate("tracker.calibrate({ count: 1, frames: 2, settleMs: 0, show() {} })")
    error_name = page.evaluate("""() => {
      const controller = new AbortController();
      const show = (position, index) => index === 2 && controller.abort();
      return tracker.calibrate({ frames: 2, settleMs: 0, show, signal: controller.signal }).catch(({ name }) => name);
    }""")
    assert error_name == "AbortError"
    assert secured_server.http.get(session_path).json()["calibration"] == previous_calibration


def test_tracker_limits_frames_in_flight_and_reconnects_when_the_service_hangs(page, secured_server):
    monitors = []
    page.on("websocket", lambda socket: monitors.append(SocketMonitor(socket)))
    page.clock.install()
    start_tracker(page, secured_server)

    def is_at_limit():
        page.evaluate(WAIT_FOR_CAMERA_FRAMES, 1)
        return monitors[0].in_flight_count >= MAX_FRAMES_IN_FLIGHT

    secured_server.process.suspend()
    try:
        wait_until(is_at_limit)
        page.evaluate(WAIT_FOR_CAMERA_FRAMES, 10)
        assert monitors[0].in_flight_count == MAX_FRAMES_IN_FLIGHT
        page.clock.run_for(HEARTBEAT_TIMEOUT_MS)
        assert page.evaluate("tracker.state") == "reconnecting"
    finally:
        secured_server.process.resume()
    wait_until(lambda: page.evaluate("tracker.state") == "live")
    assert len(monitors) == 2


def test_tracker_retries_calls_and_reconnects_across_a_restart(page, secured_server):
    session_path = start_tracker(page, secured_server)
    secured_server.process.terminate()
    secured_server.process.wait()
    call_once = "new gazeserve.Service({ patienceMs: 0 }).call('GET', '/v1/features').catch(({ code }) => code)"
    assert page.evaluate(call_once) == "unreachable"
    page.evaluate("""() => {
      tracker.service.patienceMs = 120_000;
      window.pendingCalibration = tracker.calibrate({ count: 1, frames: 2, settleMs: 0, show() {} });
    }""")
    secured_server.launch().wait_until_ready()
    assert page.evaluate("pendingCalibration") == secured_server.http.get(session_path).json()["calibration"]
    assert page.evaluate("states") == ["connecting", "live", "reconnecting", "live"]


def test_tracker_ends_and_releases_the_camera_when_its_session_is_deleted(page, secured_server):
    session_path = start_tracker(page, secured_server)
    page.evaluate("() => { window.track = tracker.video.srcObject.getTracks()[0]; }")
    secured_server.http.delete(session_path)
    wait_until(lambda: page.evaluate("tracker.state") == "ended")
    assert page.evaluate("states") == ["connecting", "live", 404]
    assert page.evaluate("track.readyState") == "ended"


def test_tracker_reopens_a_disconnected_camera(page, secured_server):
    start_tracker(page, secured_server)
    camera_states = page.evaluate("""async () => {
      const [track] = tracker.video.srcObject.getTracks();
      const firstEvent = waitForEvent("camera");
      track.stop();
      track.dispatchEvent(new Event("ended"));
      return [(await firstEvent).state, (await waitForEvent("camera")).state];
    }""")
    assert camera_states == ["lost", "ok"]
    assert len(page.evaluate("tracker.look({ clientX: 0, clientY: 0 }, { frames: 2, settleMs: 100 })")) == 2


@pytest.mark.parametrize("moment", ["camera_opening", "video_starting"])
def test_tracker_stopped_while_starting_rejects_with_ended_and_creates_no_session(page, secured_server, moment):
    page.evaluate(IMPORT_CLIENT, secured_server.url)
    start_and_stop = """async ([moment, key]) => {
      const tracker = new gazeserve.Tracker({ service: new gazeserve.Service({ key }) });
      const result = tracker.start().catch((error) => error.code);
      if (moment === "camera_opening") tracker.stop();
      else tracker.video.onplay = () => tracker.stop();
      return { code: await result, session: tracker.session };
    }"""
    assert page.evaluate(start_and_stop, [moment, API_KEY]) == {"code": "ended", "session": None}


def test_service_call_rejects_with_401_unless_it_has_the_api_key(page, secured_server):
    page.evaluate(IMPORT_CLIENT, secured_server.url)
    post_session = """(key) =>
      new gazeserve.Service({ key }).call("POST", "/v1/sessions", {}).catch((error) => ({ ...error }))"""
    expected_error = {"name": "GazeError", "code": "refused", "status": 401, "gazeStatus": None}
    assert page.evaluate(post_session, None) == expected_error
    assert page.evaluate(post_session, API_KEY)["mode"] == "personal"


@pytest.mark.parametrize(
    ("interface_name", "schema", "client_fields"),
    [
        pytest.param("Gaze", stream_messages.StreamGaze, {"jpeg", "crop", "target"}, id="Gaze"),
        pytest.param("FrameCrop", FrameCrop, set(), id="FrameCrop"),
        pytest.param("Face", stream_messages.StreamFace, set(), id="Face"),
        pytest.param("Fixation", stream_messages.FixationEnded, set(), id="Fixation"),
        pytest.param("VisitorEntered", stream_messages.VisitorEntered, set(), id="VisitorEntered"),
        pytest.param("VisitorLeft", stream_messages.VisitorLeft, set(), id="VisitorLeft"),
        pytest.param("Dwell", stream_messages.Dwell, set(), id="Dwell"),
        pytest.param("CameraChanged", stream_messages.CameraChanged, set(), id="CameraChanged"),
        pytest.param("StreamError", stream_messages.StreamError, set(), id="StreamError"),
        pytest.param("Screen", Screen, set(), id="Screen"),
        pytest.param("Session", responses.SessionResponse, set(), id="Session"),
    ],
)
def test_declared_interface_has_the_fields_of_its_schema(secured_server, interface_name, schema, client_fields):
    declarations = secured_server.http.get("/gazeserve.d.ts").text
    [body] = re.findall(rf"^export interface {interface_name} [^\n]*\n(.*?)^}}", declarations, re.MULTILINE | re.DOTALL)
    declared_fields = re.findall(r"^  (\w+)\??:", body, re.MULTILINE)
    assert set(declared_fields) == set(schema.model_fields) | client_fields


def test_tracker_sends_crops_except_for_look_and_after_the_face_leaves(page, secured_server, camera):
    start_tracker(page, secured_server)
    collect_gazes = """async (count) => {
      const gazes = [];
      while (gazes.length < count) gazes.push(await waitForEvent("gaze"));
      return Promise.all(gazes.map(async ({ jpeg, crop, status, point }) => {
        const { width, height } = await createImageBitmap(new Blob([jpeg]));
        return { size: [width, height], crop, status, x: point?.x, y: point?.y };
      }));
    }"""
    gazes = page.evaluate(collect_gazes, 16)
    cropped_gazes = [gaze for gaze in gazes if gaze["crop"]]
    whole_gazes = [gaze for gaze in gazes if not gaze["crop"]]
    assert len(cropped_gazes) > len(whole_gazes) > 0
    assert whole_gazes[0]["size"] == [640, 480]
    for gaze in cropped_gazes:
        assert gaze["size"] == [gaze["crop"]["width_px"], gaze["crop"]["height_px"]]
        assert (gaze["x"], gaze["y"]) == pytest.approx((whole_gazes[0]["x"], whole_gazes[0]["y"]), abs=0.08)

    look = "tracker.look({ clientX: 9, clientY: 9 }, { frames: 3, settleMs: 0 }).then((all) => all.map((g) => g.crop))"
    assert page.evaluate(look) == [None] * 3

    camera.remove_subject()
    wait_until(lambda: page.evaluate(collect_gazes, 1)[0]["size"] == [160, 120])
    camera.look_at(0.5, 0.5)
    wait_until(lambda: page.evaluate(collect_gazes, 1)[0]["status"] == "ok")
    assert page.evaluate("states") == ["connecting", "live"]
