"""Gaze as an input in Chromium: the example kiosk, DOM targets, and calibration from use. No page has the API key."""

import pytest
from playwright.sync_api import expect

from api_calls import calibrate_session, create_session
from browsers import PHONE, build_launch_options, get_button
from processes import wait_until

START_TARGETS = """async ([url, sessionId]) => {
  const { GazeTargets, ImplicitCalibrator, Tracker } = await import(`${url}/gazeserve.js`);
  document.body.innerHTML = `<button id="first">First</button><button id="second">Second</button><dialog>Busy</dialog>`;
  first.style.cssText = "position: fixed; left: 0; top: 0; width: 50%; height: 100%";
  second.style.cssText = "position: fixed; left: 50%; top: 0; width: 50%; height: 100%";
  window.tracker = await new Tracker({ sessionId, maxFps: 10 }).start();
  const targets = new GazeTargets(tracker, "button", { dwellMs: 300 });
  window.calibrator = new ImplicitCalibrator(tracker, { refitInterval: 1 });
  window.events = [];
  window.fits = [];
  for (const type of ["enter", "select", "leave"]) {
    targets.on(type, ({ element }) => events.push(`${type}:${element.id}`));
  }
  targets.on("select", (selection) => (window.lastSelection = selection));
  for (const type of ["calibrated", "error"]) calibrator.on(type, (result) => fits.push(result.message ?? type));
  window.waitForResults = async (count) => {
    for (let index = 0; index < count; index++) await new Promise((resolve) => tracker.on("gaze", resolve));
  };
}"""


@pytest.fixture
def session_path(secured_server):
    session_path = create_session(secured_server.http)
    calibrate_session(secured_server.http, session_path)
    return session_path


def wait_for_events(page, expected_events):
    wait_until(lambda: page.evaluate("events.length") >= len(expected_events))
    assert page.evaluate("events.splice(0)") == expected_events


def test_kiosk_selects_and_confirms_by_gaze(secured_server, session_path, open_page, camera, tmp_path):
    sample_count = secured_server.http.get(session_path).json()["samples"]
    camera.look_at(0.83, 0.32)
    page = open_page(f"{secured_server.url}/static/kiosk.html#session={session_path.rpartition('/')[2]}")
    page.screenshot(path=tmp_path / "1-welcome.png")
    get_button(page, "Start").click()
    expect(page.locator("#question")).to_have_text("Tea?")
    page.screenshot(path=tmp_path / "2-confirmation.png")
    assert secured_server.http.get(session_path).json()["samples"] == sample_count

    camera.look_at(0.25, 0.77)
    expect(page.get_by_role("status")).to_contain_text("Tea is ordered.")
    wait_until(lambda: secured_server.http.get(session_path).json()["samples"] > sample_count)
    targets = secured_server.http.post(f"{session_path}/calibration").json()["targets"]
    assert pytest.approx((0.83, 0.32), abs=0.02) in [(target["x"], target["y"]) for target in targets]
    page.screenshot(path=tmp_path / "3-menu.png")
    page.set_viewport_size(PHONE["viewport"])
    page.screenshot(path=tmp_path / "4-phone.png")


def test_targets_follow_the_layout_and_calibrator_learns_from_use(
    secured_server, session_path, open_page, third_party_origin, camera
):
    camera.look_at(0.25, 0.5)
    page = open_page(third_party_origin)
    page.evaluate(START_TARGETS, [secured_server.url, session_path.rpartition("/")[2]])
    wait_for_events(page, ["enter:first", "select:first"])
    page.evaluate("calibrator.confirm(lastSelection)")
    assert page.evaluate("fits.splice(0)") == ["calibrated"]
    calibration = secured_server.http.get(session_path).json()["calibration"]
    assert page.evaluate("tracker.session.calibration") == calibration
    assert pytest.approx((0.25, 0.5), abs=0.01) in [(target["x"], target["y"]) for target in calibration["targets"]]

    # A press has no sample if the latest result is over 400 ms old, as it can be on a loaded machine.
    def click_until_refitted():
        page.evaluate("waitForResults(2)")
        page.mouse.click(318, 360)
        return page.evaluate("fits.length")

    wait_until(click_until_refitted)
    assert page.evaluate("fits[0]") == "calibrated"
    assert page.evaluate("tracker.session.calibration.samples") > calibration["samples"]

    page.evaluate("document.querySelector('dialog').showModal()")
    wait_for_events(page, ["leave:first"])
    camera.look_at(0.75, 0.5)
    page.evaluate("waitForResults(12)")
    assert page.evaluate("events") == []

    page.evaluate("first.style.left = '50%'; second.style.left = '0'; document.querySelector('dialog').close()")
    wait_for_events(page, ["enter:first", "select:first"])


@pytest.mark.parametrize("is_iterator", [False, True], ids=["selector", "iterator"])
def test_targets_use_the_screen_size_of_a_restored_calibration(
    secured_server, open_page, third_party_origin, is_iterator
):
    selection_count = open_page(third_party_origin).evaluate(
        """async ([url, isIterator]) => {
          const { GazeTargets } = await import(`${url}/gazeserve.js`);
          const renderButton = (left) => `<button style="position: fixed; inset: 0 ${left}; width: 33%; height: 50%">`;
          document.body.innerHTML = renderButton("0") + renderButton("33%");
          const calibration = { error_mm: 100, quality: "good", layout: { width_mm: 1600, height_mm: 900 } };
          const listeners = {};
          const on = (type, listener) => (listeners[type] = listener);
          const tracker = { session: { screen: {}, calibration }, cameraState: "ok", on };
          let selectionCount = 0;
          const elements = isIterator ? document.querySelectorAll("button").values() : "button";
          new GazeTargets(tracker, elements).on("select", () => selectionCount++);
          const faces = [{ head: { distance_mm: 1500 } }];
          const gaze = { status: "ok", calibrated: true, visitor: 1, faces, smoothed: { x: 0.2, y: 0.25 } };
          for (let capture_ms = 0; capture_ms < 2000; capture_ms += 100) listeners.gaze({ ...gaze, capture_ms });
          return selectionCount;
        }""",
        [secured_server.url, is_iterator],
    )
    assert selection_count == 1


def test_service_names_a_denied_local_network_permission(secured_server, third_party_origin, playwright, tmp_path):
    (tmp_path / "gazeserve.js").write_bytes(secured_server.http.get("/gazeserve.js").content)
    port = third_party_origin.rpartition(":")[2]
    options = build_launch_options(f"--ip-address-space-overrides=127.0.0.1:{port}=public")
    with playwright.chromium.launch(**options) as browser:
        page = browser.new_page(permissions=["camera"])  # denies every other permission
        page.route("**/gazeserve.js", lambda route: route.fulfill(path=tmp_path / "gazeserve.js"))
        page.goto(f"http://localhost:{port}")
        error = page.evaluate(
            """async (url) => {
              const { Service } = await import("/gazeserve.js");
              return new Service({ url }).call("GET", "/v1/features").catch(({ code, message }) => ({ code, message }));
            }""",
            secured_server.url,
        )
    assert error["code"] == "network_denied"
    assert "Allow local network access" in error["message"]
