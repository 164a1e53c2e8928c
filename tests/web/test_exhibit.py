"""The built-in page's operator workflow: from a new installation to its attention report."""

import csv
from itertools import cycle

import pytest
from playwright.sync_api import expect

from browsers import API_KEY, PHONE, get_button
from images import SCREEN, encode_test_image, load_portrait
from processes import wait_until

NAME_WITH_MARKUP = '<img src=x onerror="alert(1)">Lilies'
GET_HEATMAP_ALPHA = """(canvas, [x, y]) =>
  canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data[3]"""
DUMP_BROWSER_STORAGE = "JSON.stringify([localStorage, sessionStorage, document.cookie, location.href])"


def open_installation(page, name):
    page.get_by_label("Installation", exact=True).fill(name)
    page.keyboard.press("Enter")


def locate_in_editor(page, x, y):
    """Convert normalized screen coordinates to the client coordinates of that point in the region editor."""
    editor = page.locator("#region-editor")
    editor.scroll_into_view_if_needed()
    box = editor.bounding_box()
    return {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}


def draw_region(page, start, end, name):
    page.mouse.move(**locate_in_editor(page, *start))
    page.mouse.down()
    page.mouse.move(**locate_in_editor(page, *end))
    page.mouse.up()
    page.keyboard.type(name)


def assert_saved_regions(http, installation_name, expected_rects):
    """Assert that the installation has exactly the regions `{name: (x, y, width, height)}`."""
    regions = http.get(f"/v1/installations/{installation_name}").json()["regions"]
    rects = {region["name"]: (region["x"], region["y"], region["width"], region["height"]) for region in regions}
    assert rects == {name: pytest.approx(rect, abs=0.01) for name, rect in expected_rects.items()}


def test_operator_workflow_reports_dwell_time_by_region(secured_server, open_page, camera, tmp_path):
    page = open_page(secured_server.url)
    expect(get_button(page, "Start the camera")).to_be_disabled()
    page.get_by_label("API key").fill("not the key")
    get_button(page, "Unlock").click()
    expect(page.get_by_role("alert")).to_contain_text("That is not the key")
    page.get_by_label("API key").fill(f" {API_KEY} ")
    get_button(page, "Unlock").click()
    expect(get_button(page, "Start the camera")).to_be_enabled()

    get_button(page, "Screen").click()
    page.get_by_label("Size, corner to corner").fill("24")
    get_button(page, "Save and go on").click()
    get_button(page, "Exhibit").click()
    open_installation(page, "Salle Été 2")
    draw_region(page, (0.02, 0.05), (0.48, 0.95), NAME_WITH_MARKUP)
    draw_region(page, (0.98, 0.95), (0.52, 0.05), "Night Watch")
    background = {"name": "wall.jpg", "mimeType": "image/jpeg", "buffer": encode_test_image(load_portrait())}
    page.locator("#background-file").set_input_files(background)
    expect(page.locator("#editor-image")).to_be_visible()
    get_button(page, "Start counting visitors").click()
    expect(page.locator("#counting-title")).to_have_text("Counting visitors at Salle Été 2")
    expected_rects = {NAME_WITH_MARKUP: (0.02, 0.05, 0.46, 0.9), "Night Watch": (0.52, 0.05, 0.46, 0.9)}
    assert_saved_regions(secured_server.http, "Salle Été 2", expected_rects)
    page.screenshot(path=tmp_path / "1-counting.png", full_page=True)

    expect(page.locator("#page-markers .marker")).to_be_visible()
    get_button(page, "Live heat map").click()
    camera.look_at(0.2, 0.38)  # a face counts only after it shows liveness
    expect(page.locator("#overlay .region.active")).to_have_text(NAME_WITH_MARKUP)
    get_button(page, "Close").click()
    get_button(page, "See the report").click()
    expect(page.locator("#report-rows tr").first.locator("td").first).to_have_text("1")
    expect(page.locator("#report-rows th")).to_have_text([NAME_WITH_MARKUP, "Night Watch"])
    heatmap = page.locator("#report-heatmaps canvas")
    assert heatmap.evaluate(GET_HEATMAP_ALPHA, [0.2, 0.38]) > 0
    assert heatmap.evaluate(GET_HEATMAP_ALPHA, [0.8, 0.38]) == 0
    page.screenshot(path=tmp_path / "2-report.png", full_page=True)

    with page.expect_download() as download:
        get_button(page, "Download CSV").click()
    rows = list(csv.reader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert any(NAME_WITH_MARKUP in row for row in rows)
    page.get_by_label("From").fill("2020-01-01")
    page.get_by_label("To", exact=True).fill("2020-01-02")
    page.get_by_label("Chart by").select_option("hour")
    with page.expect_download() as download:
        get_button(page, "CSV by hour").click()
    periods = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert sum(row["scope"] == "screen" for row in periods) == 48
    expect(page.locator("#total-visitors")).to_have_text("0")
    assert API_KEY not in page.evaluate(DUMP_BROWSER_STORAGE)

    # After a reload, the exhibit resumes without the API key or any input.
    page.reload()
    expect(page.locator("#overlay .background-image")).to_be_visible()
    report_path = "/v1/installations/Salle Été 2/attention"
    gaze_targets = cycle([(0.8, 0.62), (0.2, 0.38)])

    def shift_gaze_and_check_dwell():
        camera.look_at(*next(gaze_targets))  # The new stream has to see the eyes move before it counts the face.
        page.wait_for_timeout(1500)
        return all(region["dwell_ms"] for region in secured_server.http.get(report_path).json()["regions"])

    wait_until(shift_gaze_and_check_dwell)
    get_button(page, "Close").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_region_editor_supports_touch_and_keyboard_and_preserves_the_screen(server, open_page, tmp_path):
    saved_screen = server.http.put("/v1/installations/touch", json={"screen": SCREEN}).json()["screen"]
    page = open_page(server.url, PHONE)
    get_button(page, "Exhibit").tap()
    open_installation(page, "touch")
    devtools = page.context.new_cdp_session(page)

    def drag_touch(start, end):
        points_by_event = {
            "touchStart": [locate_in_editor(page, *start)],
            "touchMove": [locate_in_editor(page, *end)],
            "touchEnd": [],
        }
        for event_type, points in points_by_event.items():
            devtools.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})

    drag_touch((0.1, 0.1), (0.4, 0.5))  # draws
    expect(page.get_by_label("Name of region 1")).to_be_focused()
    drag_touch((0.2, 0.3), (0.3, 0.5))  # moves
    drag_touch((0.5, 0.7), (0.6, 0.9))  # resizes
    get_button(page, "Add a region").press("Enter")
    page.keyboard.type("Region 1")
    for key in ["ArrowUp"] * 6 + ["ArrowRight", "Shift+ArrowDown"]:
        page.locator("#region-editor .region").last.press(key)
    get_button(page, "Save regions").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("more than one region is named 'Region 1'")
    page.get_by_label("Name of region 2").fill("Typed")
    get_button(page, "Save regions").press("Enter")
    expect(page.locator("#save-status")).to_have_text("Saved")
    assert_saved_regions(server.http, "touch", {"Region 1": (0.2, 0.3, 0.4, 0.6), "Typed": (0.36, 0, 0.3, 0.45)})
    assert server.http.get("/v1/installations/touch").json()["screen"] == saved_screen
    page.screenshot(path=tmp_path / "phone.png", full_page=True)

    for tab in page.get_by_role("navigation").get_by_role("button").all():
        tab.click()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
