"""Records the release's responses when it reads the stored data back."""

import json
import shutil
from pathlib import Path

from generation.released_server import FRAME_INTERVAL_MS, run_cli, stream_frames

MODEL = "binocular@1"


def record_exchanges(server, ids):
    """Return `{name: {"request", "response"}}`. Exchanges whose names share a prefix depend on their order."""
    exchanges = {}

    def record(name, method, path, **content):
        request = {"method": method, "path": path, **content}
        exchanges[name] = {"request": request, "response": server.request(**request)}

    def record_gaze(name, session_name):
        record(name, "POST", f"/v1/gaze?session_id={ids[session_name]}", file="inputs/top_left.jpg")

    paths = {name: f"/v1/sessions/{session_id}" for name, session_id in ids.items()}
    for name, path in paths.items():
        record(f"{name}.session", "GET", path)
        record_gaze(f"{name}.gaze", name)

    record("calibrated.refit", "POST", f"{paths['calibrated']}/calibration")
    record_gaze("calibrated.refit_gaze", "calibrated")
    record("restored.sample", "POST", f"{paths['restored']}/calibration/samples?x=0.6&y=0.37", file="inputs/center.jpg")
    record("restored.refit", "POST", f"{paths['restored']}/calibration")
    record_gaze("restored.refit_gaze", "restored")
    record("stale.revert", "PATCH", paths["stale"], body={"screen": {"camera_y_mm": -10}, "mirrored": False})
    record("member.installation", "GET", "/v1/installations/Salle Été")
    record("member.refit", "POST", "/v1/installations/Salle Été/profile")
    record_gaze("member.refit_gaze", "member")

    record("totals.all_time", "GET", "/v1/installations/gallery/attention?to=2026")
    for period in ("hour", "day"):
        query = f"from=2026-03-02&to=2026-03-03&tz=Asia/Kolkata&by={period}"
        record(f"totals.by_{period}", "GET", f"/v1/installations/gallery/attention?{query}")
    query = "from=2026-03-02T15:30&to=2026-03-02T15:45"
    record("totals.quarter_hour", "GET", f"/v1/installations/gallery/attention?{query}")

    record("present.totals", "GET", "/v1/installations/present/attention?to=2026")
    files = ["inputs/top_left.jpg"] * 8 + ["inputs/empty.jpg"] * 25
    with server.open_stream(ids["present"]) as stream:
        request = {"session_id": ids["present"], "files": files, "interval_ms": FRAME_INTERVAL_MS}
        exchanges["present.stream"] = {"request": request, "response": stream_frames(stream, files)}
    record("present.resumed_totals", "GET", "/v1/installations/present/attention")

    if "recording" in ids:
        path = f"{paths['recording']}/recording"
        record("recording.status", "GET", path)
        record("recording.append", "POST", f"{path}/frames?x=0.5&y=0.5&use=test", file="inputs/center.jpg")
        record("trained.models", "GET", "/v1/models")
        record("trained.uncalibrated_gaze", "POST", "/v1/gaze?model=hall", file="inputs/bottom_right.jpg")
        record("trained.clip", "POST", f"/v1/gaze/clip?session_id={ids['trained']}", file="inputs/clip.mp4")
    return exchanges


def write_responses(name, exchanges):
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in exchanges.items()]
    Path("responses").mkdir(exist_ok=True)
    Path(f"responses/{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_commands(work_directory):
    commands = {
        "predict": ["predict", "inputs/top_left.jpg", "--calibration", "calibration.json", "--model", MODEL],
        "evaluate": ["evaluate", "recordings", "--model", MODEL, "--json", "--report", "report.html"],
    }
    exchanges = {name: {"request": args, "response": json.loads(run_cli(*args))} for name, args in commands.items()}
    shutil.move("report.html", work_directory)
    write_responses("cli", exchanges)
