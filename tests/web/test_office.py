"""Running an exhibit from the office: two browser profiles, of which only the office has the API key."""

import pytest
from PIL import Image
from playwright.sync_api import expect

from browsers import API_KEY, get_button
from images import SCREEN, encode_test_image, load_portrait
from processes import wait_until

NAME = "Children's Art & Design 展示"
PATH = f"/v1/installations/{NAME}"
REGION = {"name": "زنابق الماء", "x": 0, "y": 0, "width": 0.5, "height": 1}


def open_office(open_page, server, name):
    """Open installation `name` in a profile that has the API key and no camera."""
    page = open_page(server.url, permissions=[])
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("API key").fill(API_KEY)
    get_button(page, "Unlock").click()
    get_button(page, "Exhibit").click()
    page.get_by_label("Installation", exact=True).fill(name)
    page.keyboard.press("Enter")
    expect(page.locator("#region-editor")).to_be_visible()
    return page


def add_picture(page, name, pixels):
    file = {"name": f"{name}.jpg", "mimeType": "image/jpeg", "buffer": encode_test_image(pixels)}
    with page.expect_response(lambda response: response.request.method == "GET" and response.url.endswith("/image")):
        page.locator("#background-file").set_input_files(file)


def test_office_runs_an_exhibit_in_another_profile(secured_server, open_page, camera, tmp_path):
    http = secured_server.http
    beside_region = {"name": "Beside", "x": 1.1, "y": 0.2, "width": 0.1, "height": 0.6}
    http.put(PATH, json={"screen": SCREEN, "regions": [REGION, beside_region], "viewing_distance_mm": 650})
    office = open_office(open_page, secured_server, NAME.upper())
    expect(office.get_by_label("Installation", exact=True)).to_have_value(NAME)
    expect(office.locator("#region-editor .too-small")).to_have_text(["Beside"])
    add_picture(office, "Portrait", load_portrait())
    get_button(office, "Make a link").click()

    exhibit = open_page(office.get_by_label("Link 1", exact=True).input_value())
    exhibit_image = exhibit.locator("#overlay-image")
    expect(exhibit_image).to_have_js_property("naturalWidth", 640)
    expect(office.locator("#installation-list [aria-current=true] small")).to_have_text("Live")
    camera.look_at(0.2, 0.38)
    wait_until(lambda: http.get(f"{PATH}/attention").json()["watchers"])
    get_button(office, "Report").click()
    expect(office.locator("#total-watchers")).to_have_text("1")
    office.get_by_text("All exhibits side by side").click()
    expect(office.locator("#comparison-rows")).to_contain_text(NAME)
    office.screenshot(path=tmp_path / "1-report.png", full_page=True)
    with office.expect_download() as download:
        get_button(office, "Download heat map").click()
    download.value.save_as(tmp_path / "2-heat-map.png")
    with Image.open(tmp_path / "2-heat-map.png") as heatmap:
        assert heatmap.width > 1600
    office.emulate_media(media="print")
    expect(office.get_by_role("navigation")).to_be_hidden()
    office.emulate_media(media="screen")
    office.get_by_label("From").fill("2999-01-02")
    office.get_by_label("To", exact=True).fill("2020-01-02")
    expect(office.get_by_role("alert")).to_contain_text("later than")
    expect(office.locator("#report")).to_be_hidden()
    get_button(office, "All time").click()

    get_button(office, "Exhibit").click()
    add_picture(office, "Detail", load_portrait()[:, :320])
    expect(office.locator("#region-editor .region")).to_have_text(["Beside"])
    for index in (1, 2):
        office.get_by_label(f"Seconds for picture {index}").fill("2")
    get_button(office, "Save regions").click()
    expect(exhibit_image).to_have_js_property("naturalWidth", 320)
    wait_until(lambda: all(slide["exposure_ms"] for slide in http.get(f"{PATH}/attention").json()["slides"]))
    office.screenshot(path=tmp_path / "3-editor.png", full_page=True)
    get_button(office, "Report").click()
    for name, expected_width_px, expected_regions in (("Portrait", 640, [REGION["name"]]), ("Detail", 320, [])):
        heatmap = office.get_by_role("img", name=f"Heat map of {name}")
        expect(heatmap.locator("img")).to_have_js_property("naturalWidth", expected_width_px)
        expect(heatmap.locator(".region")).to_have_text(expected_regions)
    office.screenshot(path=tmp_path / "4-playlist-report.png", full_page=True)

    get_button(office, "Exhibit").click()
    get_button(office, "Stop the exhibit").click()
    expect(exhibit.locator("#counting-title")).to_contain_text("The office has stopped the exhibit")
    expect(exhibit.locator("#connection-status")).to_have_text("Camera off")
    get_button(office, "Resume the exhibit").click()
    expect(exhibit_image).to_be_visible()
    get_button(office, "Revoke link 1").click()
    expect(exhibit.get_by_role("alert")).to_contain_text("Ask the operator for a new link")
    expect(office.locator("#connection-status")).to_have_text("Camera off")


def test_mask_drawn_over_camera_is_saved_until_removed(secured_server, open_page, tmp_path):
    office = open_office(open_page, secured_server, "mirror")
    office.context.grant_permissions(["camera"])
    office.get_by_text("Ignore faces in mirrors").click()
    get_button(office, "Start the camera").click()
    expect(office.locator("#connection-status")).to_have_text("Live")
    expect(office.locator("#mask-camera-note")).to_be_visible()  # this camera is not yet the exhibit's
    get_button(office, "Start counting visitors").click()
    expect(office.locator("#mask-video")).to_have_js_property("videoWidth", 640)
    editor = office.locator("#mask-editor")
    editor.scroll_into_view_if_needed()
    box = editor.bounding_box()
    office.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 0.2 * box["height"])
    office.mouse.down()
    office.mouse.move(box["x"] + 0.8 * box["width"], box["y"] + 0.9 * box["height"])
    office.mouse.up()
    office.keyboard.press("ArrowLeft")
    get_button(office, "Save regions").click()
    expect(office.locator("#save-status")).to_have_text("Saved")
    [mask] = secured_server.http.get("/v1/installations/mirror").json()["exclusion_masks"]
    assert mask == pytest.approx({"x": 0.29, "y": 0.2, "width": 0.5, "height": 0.7}, abs=0.005)
    office.screenshot(path=tmp_path / "1-mask.png", full_page=True)
    get_button(office, "Remove mask 1").click()
    get_button(office, "Save regions").click()
    expect(office.locator("#save-status")).to_have_text("Saved")
    assert secured_server.http.get("/v1/installations/mirror").json()["exclusion_masks"] == []


def test_stale_page_neither_overwrites_nor_recreates_nor_credits_another_installation(secured_server, open_page):
    http = secured_server.http
    path = "/v1/installations/stale"
    office = open_office(open_page, secured_server, "stale")
    http.put(path, json={"regions": [REGION]})
    get_button(office, "Add a region").click()
    get_button(office, "Start counting visitors").click()
    expect(office.get_by_role("alert")).to_contain_text("changed elsewhere")
    assert [region["name"] for region in http.get(path).json()["regions"]] == [REGION["name"]]
    http.delete(path)
    get_button(office, "Start counting visitors").click()
    expect(office.get_by_role("alert")).to_contain_text("has been deleted")
    assert http.get(path).status_code == 404

    office.context.grant_permissions(["camera"])
    get_button(office, "Create or open").click()
    expect(office.locator("#save-status")).to_have_text("Saved")
    get_button(office, "Start counting visitors").click()
    expect(office.locator("#counting-title")).to_have_text("Counting visitors at stale")
    office.get_by_label("Installation", exact=True).fill("second")
    office.keyboard.press("Enter")
    expect(office.get_by_role("alert")).to_contain_text("stopped counting at stale")
    expect(office.locator("#connection-status")).to_have_text("Camera off")
