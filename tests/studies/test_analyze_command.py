"""`gazeserve analyze` on the example study, with the command that docs/studies.md shows."""

import re
import shlex
import shutil
from typing import NamedTuple

import av
import numpy as np
import pandas as pd
import pymovements as pm
import pytest

from doc_examples import REPOSITORY_DIRECTORY
from gazeserve.client import Client, Screen, ServiceError
from gazeserve.studies.study_file import ParticipantOptions, read_study_file
from images import SCREEN
from processes import run_gazeserve

EXAMPLE_DIRECTORY = REPOSITORY_DIRECTORY / "examples/study"
DOCUMENTATION = (REPOSITORY_DIRECTORY / "docs/studies.md").read_text("utf-8")
DOCUMENTED_ARGUMENTS = shlex.split(re.search(r"^gazeserve (analyze examples/.*)$", DOCUMENTATION, re.MULTILINE)[1])


class AnalysisRun(NamedTuple):
    directory: object
    process: object

    def read_table(self, name):
        return pd.read_csv(self.directory / f"results/{name}.csv")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The example study, plus a file that is not a video."""
    directory = tmp_path_factory.mktemp("analyze")
    shutil.copytree(EXAMPLE_DIRECTORY, directory / "examples/study")
    (directory / "examples/study/=broken<b>.mp4").write_text("not a video")
    return AnalysisRun(directory, run_gazeserve(directory, *DOCUMENTED_ARGUMENTS))


def test_analyze_calibrates_each_participant_and_continues_after_bad_file(first_run):
    assert first_run.process.returncode == 1, first_run.process.stderr
    assert "Traceback" not in first_run.process.stderr
    quality = first_run.read_table("quality").set_index("participant")
    assert quality.status.to_dict() == {"'=broken<b>": "failed", "p01": "ok", "p02": "ok", "p03": "ok"}
    assert "Not a video" in quality.notes.iloc[0]
    assert list(quality.calibration[1:]) == ["good"] * 3


def test_analyze_reports_rendered_area_metrics(first_run):
    summary = first_run.read_table("area_summary").set_index("area")
    assert summary.looked.to_dict() == {"picture": 3, "headline": 3, "price": 1, "tea": 2, "coffee": 3}
    areas = first_run.read_table("areas").set_index(["participant", "area"])
    assert areas.dwell_ms["p03", "coffee"] == pytest.approx(3000, abs=400)
    first_fixation_ms = areas.time_to_first_fixation_ms["p01"][["picture", "headline", "price"]]
    assert list(first_fixation_ms) == pytest.approx([0, 1000, 2000], abs=150)


def test_analyze_writes_frames_and_events_on_study_clock(first_run):
    frames = first_run.read_table("frames")
    assert frames.groupby("participant").time_ms.min().to_dict() == {"p01": 0, "p02": 0, "p03": -1000}
    assert frames[frames.status == "ok"].drop(columns="stimulus").notna().all(axis=None)
    assert list(first_run.read_table("blinks").start_ms) == [14_500] * 3
    saccades = first_run.read_table("saccades").query("participant == 'p01' and 9500 < start_ms < 11500")
    assert list(saccades.end_ms) == pytest.approx([10_000, 11_000], abs=100)
    assert list(saccades.end_y) == pytest.approx([0.25, 0.75], abs=0.15)


def test_pymovements_idt_detects_fixations_in_samples_table(first_run):
    gaze = pm.gaze.from_csv(
        first_run.directory / "results/samples.csv",
        trial_columns="participant",
        time_column="time_ms",
        time_unit="ms",
        position_columns=["x_deg", "y_deg"],
    )
    gaze.detect("idt", dispersion_threshold=3, minimum_duration=200)
    assert gaze.events.frame["participant"].to_list().count("p01") == 14  # nine targets, then five areas in turn


def test_analyze_report_has_maps_and_escapes_names(first_run):
    report = (first_run.directory / "results/report.html").read_text("utf-8")
    assert report.count('aria-label="Heat map') == 2
    assert report.count('aria-label="Scan path') == 6
    assert "=broken&lt;b&gt;" in report


def test_analyze_overlay_video_marks_gaze_on_stimulus(first_run):
    with av.open(first_run.directory / "results/overlays/p01.mp4") as file:
        pixels = next(frame for frame in file.decode(video=0) if frame.time >= 11.8).to_ndarray(format="rgb24")
    marker_pixels = np.argwhere((pixels[..., 0] > 170) & (pixels[..., 1] < 90))
    assert (marker_pixels.mean(axis=0) / pixels.shape[:2]).tolist() == pytest.approx([0.75, 0.75], abs=0.15)


def test_analyze_reuses_results_when_areas_change(first_run, tmp_path):
    directory = shutil.copytree(first_run.directory, tmp_path / "moved")
    (directory / "examples/study/=broken<b>.mp4").unlink()
    study_path = directory / "examples/study/study.toml"
    study_path.write_text(study_path.read_text().replace('"tea"', '"thé"'), "utf-8")
    run = AnalysisRun(directory, run_gazeserve(directory, *DOCUMENTED_ARGUMENTS))
    assert run.process.returncode == 0
    assert "3 are already analyzed" in run.process.stderr
    assert run.read_table("area_summary").set_index("area").looked["thé"] == 2


def test_analyze_retries_with_decoder_subprocess_after_timeout_kills_worker(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/study.toml").write_text("screen = { width_mm = 530, height_mm = 300 }")
    shutil.copy(EXAMPLE_DIRECTORY / "p01.mp4", tmp_path / "study/a.mp4")
    (tmp_path / "study/b.mp4").touch()
    arguments = ("analyze", "study", "--out-dir", "results", "--processes", "1")
    run = AnalysisRun(tmp_path, run_gazeserve(tmp_path, *arguments, GAZESERVE_DECODE_TIMEOUT_S="0.00001"))
    notes = run.read_table("quality").notes
    assert "The decoder hung" in notes[0]
    assert "The video is empty" in notes[1]


def test_client_calibrates_clip_like_analyze(first_run, server):
    targets = read_study_file(EXAMPLE_DIRECTORY / "study.toml").resolve_targets(ParticipantOptions())
    with Client(server.url) as client:
        session_id = client.create_session(Screen(**SCREEN)).id
        clip = client.clip(EXAMPLE_DIRECTORY / "p01.mp4", session_id, targets=targets)
        client.restore_calibration(session_id, clip.calibration)
        session_clip = client.clip(EXAMPLE_DIRECTORY / "p01.mp4", session_id)
        with pytest.raises(ServiceError, match=r"mirrored.*Check the targets' times"):
            client.clip(EXAMPLE_DIRECTORY / "p01.mp4", session_id, targets=targets, mirrored=True)
    assert (clip.calibrated, clip.calibration.quality) == (True, "good")
    assert [frame.point.y for frame in clip.frames] == pytest.approx(
        [frame.point.y for frame in session_clip.frames], abs=1e-3
    )
    expected_x = first_run.read_table("frames").query("participant == 'p01'").x
    assert [frame.point.x for frame in clip.frames] == pytest.approx(list(expected_x), abs=0.01)
