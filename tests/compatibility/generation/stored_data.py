"""Renders the inputs, and makes the release store sessions, totals, visitors and a recording."""

import csv
import hashlib
import json
import re
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path

import av
from generation.released_server import run_cli, run_server, stream_frames
from PIL import Image

SCREEN = {"width_mm": 530, "height_mm": 300}
DETAILED_SCREEN = SCREEN | {"width_px": 1920, "height_px": 1080, "camera_x_mm": 270, "camera_y_mm": -12}
DETAILED_SCREEN |= {"camera_z_mm": 5, "camera_fov_deg": 55, "camera_tilt_deg": 1}
LEFT_REGION = {"name": "Nymphéas", "x": 0, "y": 0, "width": 0.5, "height": 1}
RIGHT_REGION = {"name": "Irises", "x": 0.5, "y": 0, "width": 0.5, "height": 1}
EXPIRY_S = 7_258_118_400  # 2200-01-01T00:00:00Z
# Two quarter hours of one day and one of the next, so that the totals have closed chunks as well as an open one.
VISIT_TIMES = ["2026-03-02T10:01:00Z", "2026-03-02T15:31:00Z", "2026-03-03T09:01:00Z"]


def render_subjects(directory):
    """Render three synthetic subjects, write `inputs/`, and return each subject's labeled frames."""
    run_cli("render", directory, "--people", 3, "--looks", 4)
    subjects = []
    for labels_path in sorted(directory.glob("*/frames.csv")):
        frames = list(csv.DictReader(labels_path.read_text().splitlines()))
        for frame in frames:
            frame.update(file=labels_path.parent / frame["file"], x=float(frame["x"]), y=float(frame["y"]))
            Image.open(frame["file"]).save(frame["file"], quality=70)
        subjects.append(frames)

    Path("inputs").mkdir()
    for name, index in {"center": 0, "top_left": 2, "bottom_right": 8}.items():
        shutil.copy(subjects[0][index]["file"], f"inputs/{name}.jpg")
    Image.new("RGB", (640, 480), "gray").save("inputs/empty.jpg")
    with av.open("inputs/clip.mp4", "w") as container:
        video = container.add_stream("libx264", rate=25, width=640, height=480, pix_fmt="yuv420p")
        for name in ["top_left"] * 8 + ["bottom_right"] * 8:
            container.mux(video.encode(av.VideoFrame.from_image(Image.open(f"inputs/{name}.jpg"))))
        container.mux(video.encode())
    return subjects


def write_sessions(server, subjects):
    """Store a session in each state, and an installation with a profile. Return the session ids by name."""
    ids = {"calibrated": server.create_session(screen=DETAILED_SCREEN)}
    calibration = server.calibrate(ids["calibrated"], subjects[0])
    Path("calibration.json").write_text(json.dumps(calibration, indent=2) + "\n")

    ids["restored"] = server.create_session()
    server.request("PUT", f"/v1/sessions/{ids['restored']}/calibration", "calibration.json")

    ids["stale"] = server.create_session(screen=SCREEN)
    server.calibrate(ids["stale"], subjects[0][:10])
    server.request("PATCH", f"/v1/sessions/{ids['stale']}", body={"screen": {"camera_y_mm": 310}, "mirrored": True})

    installation = {"screen": DETAILED_SCREEN, "regions": [LEFT_REGION, RIGHT_REGION]}
    server.request("PUT", "/v1/installations/Salle Été", body=installation)
    for frames in subjects:
        server.calibrate(server.create_session(installation="Salle Été"), frames[:10])
    server.request("POST", "/v1/installations/Salle Été/profile")
    ids["member"] = server.create_session(installation="Salle Été")
    return ids


def write_totals(server, visit_index):
    """Stream one visit. The last visit's installation has a renamed region, which retires the old one."""
    is_last = visit_index == len(VISIT_TIMES) - 1
    regions = [LEFT_REGION, RIGHT_REGION | {"name": "Sunflowers"} if is_last else RIGHT_REGION]
    server.request("PUT", "/v1/installations/gallery", body={"screen": SCREEN, "regions": regions})
    # Uncalibrated, "bottom_right" is off the screen and "center" is in the right region.
    names = ["center"] * 5 + ["bottom_right"] * 5 + ["empty"] * 3 + ["top_left"] * (6 + visit_index)
    with server.open_stream(server.create_session(installation="gallery", mode="walk_up")) as stream:
        stream_frames(stream, [f"inputs/{name}.jpg" for name in names])


def write_present_visitors(server, subjects):
    """Kill the server while a calibrated visitor is in front of each of two cameras. Return the session ids."""
    ids = {}
    names = ["center"] * 5 + ["empty"] * 25 + ["top_left"] * 30  # the visitor who stays is not the first
    with ExitStack() as stack:
        for name in ("lapsed", "present"):
            installation = {"screen": SCREEN, "regions": [LEFT_REGION, RIGHT_REGION]}
            server.request("PUT", f"/v1/installations/{name}", body=installation)
            ids[name] = server.create_session(installation=name, mode="walk_up")
            stream = stack.enter_context(server.open_stream(ids[name]))
            stream_frames(stream, [f"inputs/{name}.jpg" for name in names])
            time.sleep(2.1)  # the next frame is then due to renew the visitor's lease
            stream_frames(stream, ["inputs/top_left.jpg"] * 2, start_index=len(names))
            server.calibrate(ids[name], subjects[0][:10])
            server.request("GET", f"/v1/installations/{name}/attention")  # flushes the totals
        server.process.kill()
        server.process.wait()
    return ids


def write_recording(server, frames):
    session_id = server.create_session(screen=SCREEN)
    path = f"/v1/sessions/{session_id}/recording"
    server.request("POST", path, body={"consent": True})
    for frame in frames[:18:2] + frames[-4:]:
        server.request("POST", f"{path}/frames?x={frame['x']}&y={frame['y']}&use={frame['use']}", frame["file"])
    return session_id


def write_store(flags, subjects, with_files):
    """Fill a store over several server runs. `with_files` adds the sessions of a recording and of the trained model."""
    for visit_index, start_time in enumerate(VISIT_TIMES):
        with run_server(flags, start_time) as server:
            write_totals(server, visit_index)
            if start_time != VISIT_TIMES[-1]:
                continue
            ids = write_sessions(server, subjects)
            if with_files:
                ids["recording"] = write_recording(server, subjects[1])
                ids["trained"] = server.create_session(screen=SCREEN, model="hall")
                server.calibrate(ids["trained"], subjects[0][:10])
            ids |= write_present_visitors(server, subjects)
    return ids


def extend_visitor_lease(record):
    record, replacement_count = re.subn(r'"until_s":[\d.]+', f'"until_s":{EXPIRY_S}.0', record)
    assert replacement_count == 1
    return record


def extend_sqlite_expiry(path, present_id):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("UPDATE sessions SET expires_s = ?", [EXPIRY_S])
        [record] = database.execute("SELECT record FROM sessions WHERE id = ?", [present_id]).fetchone()
        database.execute("UPDATE sessions SET record = ? WHERE id = ?", [extend_visitor_lease(record), present_id])


def extend_redis_expiry(client, present_id):
    for key in client.keys("*"):
        if client.ttl(key) > 0:
            client.expireat(key, EXPIRY_S)
        if client.type(key) == "zset":
            client.zadd(key, dict.fromkeys(client.zrange(key, 0, -1), EXPIRY_S * 1000))
    key = f"gazeserve:1:session:{present_id}"
    record = extend_visitor_lease(client.hget(key, "record"))
    client.hset(key, mapping={"record": record, "digest": hashlib.sha1(record.encode()).hexdigest()})
