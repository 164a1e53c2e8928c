"""The study file, the discovery of videos, the cache's keys, resampling and area metrics."""

import numpy as np
import pandas as pd
import pymovements as pm
import pytest
from PIL import Image

from gazeserve.errors import InvalidInput
from gazeserve.studies.area_metrics import Trial, extract_trial
from gazeserve.studies.cache import ResultCache
from gazeserve.studies.report import create_aggregates, write_report
from gazeserve.studies.results import ParticipantResult
from gazeserve.studies.study import BACKGROUND_RGB, read_study
from gazeserve.studies.tables import TableWriter

VALID_TOML = """
screen = { width_mm = 530, height_mm = 300 }
[[stimuli]]
name = "poster"
start_s = 1
end_s = 3
areas = [{ name = "left", x = 0, y = 0, width = 0.5, height = 1 }]
"""


@pytest.fixture
def create_study(tmp_path):
    def create_study(toml=VALID_TOML, video_names=("p01.mp4",), directory=tmp_path / "study"):
        for name in video_names:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).touch()
        (directory / "study.toml").write_bytes(toml.encode())
        return read_study(directory)

    return create_study


def test_read_study_accepts_byte_order_mark_and_crlf(create_study):
    assert create_study("\ufeff" + VALID_TOML.replace("\n", "\r\n")).file == create_study().file


def test_read_study_composes_accents_in_names(create_study):
    toml = VALID_TOML.replace("poster", "cafe\u0301") + '[participants."Zo\u00eb"]\noffset_s = 2'
    study = create_study(toml, ["Zoe\u0308.mp4"])
    assert (study.file.stimuli[0].name, study.participants[0].options.offset_s) == ("caf\u00e9", 2)


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        pytest.param("width = 0.5", "width = 960", "stimuli.poster.areas.left.width: .*not pixels.*960", id="pixels"),
        pytest.param('name = "poster"', "", "stimuli.#1.name: Field required", id="missing_name"),
        pytest.param("start_s = 1", "start_s = 1,5", "line 5.*start_s = 1,5", id="decimal_comma"),
        pytest.param("start_s = 1", "start_ms = 1", "start_ms: Extra inputs", id="unknown_key"),
        pytest.param("end_s = 3", "end_s = 1", "end_s after start_s", id="empty_interval"),
        pytest.param("end_s = 3", "end_s = 3\nimage = 'a.png'", "'a.png' of stimulus 'poster'", id="missing_image"),
        pytest.param("[[", "participants.p1.offset_s = 1\n[[", "no video for 'p1'", id="unknown_participant"),
        pytest.param("[[", "[[stimuli]]\nname = 'a'\nstart_s = 0\nend_s = 2\n[[", "no overlap", id="overlap"),
    ],
)
def test_read_study_names_cause_of_invalid_file(create_study, old, new, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        create_study(VALID_TOML.replace(old, new))


def test_read_study_gives_videos_unique_names_and_skips_outputs(create_study):
    skipped_names = ["._c.mp4", "results/overlays/c.mp4", "results/.gazeserve-cache/study.txt"]
    study = create_study(video_names=["a/webcam.mp4", "b/webcam.MOV", "c.mp4", "c.webm", *skipped_names])
    assert [participant.name for participant in study.participants] == ["a/webcam", "b/webcam", "c.mp4", "c.webm"]


def test_read_study_sorts_participants_by_number(create_study):
    study = create_study(video_names=["p10.mp4", "p2.mp4", "1.mp4"])
    assert [participant.name for participant in study.participants] == ["1", "p2", "p10"]


def test_render_stimulus_shows_background_through_transparent_pixels(create_study, tmp_path):
    image = Image.new("RGBA", (53, 30))
    image.paste((200, 0, 0, 255), (0, 0, 26, 30))
    image.save(tmp_path / "poster.png")
    study = create_study(VALID_TOML + "image = '../poster.png'")
    pixels = study.render_stimulus(study.file.stimuli[0])
    assert pixels[270, [200, 700]].tolist() == [[200, 0, 0], list(BACKGROUND_RGB)]


def test_report_collapses_scan_paths_after_twelve(create_study, tmp_path):
    study = create_study()
    [aggregate] = create_aggregates(study)
    for index in range(20):
        aggregate.add_trial(f"p{index}", Trial(aggregate.stimulus, np.full((1, 2), 0.5), []))
    write_report(tmp_path / "report.html", study, [aggregate], [])
    sections = (tmp_path / "report.html").read_text("utf-8").split("<details>")
    assert [section.count('aria-label="Scan path') for section in sections] == [12, 8]


@pytest.mark.parametrize(
    ("names", "expected_names"),
    [
        pytest.param(["7", "101"], [7, 101], id="integers"),
        pytest.param(["07", "10"], ["'07", "'10"], id="leading_zero"),
        pytest.param(["NA", "JB"], ["'NA", "JB"], id="initials"),
    ],
)
def test_pandas_reads_distinct_participant_names(tmp_path, names, expected_names):
    with TableWriter(tmp_path, {"participant": names}) as tables:
        tables.write_rows("quality", [{"participant": name} for name in names])
    assert pd.read_csv(tmp_path / "quality.csv").participant.tolist() == expected_names


def test_result_cache_deletes_only_overlays_that_are_outdated(create_study, tmp_path):
    cache = ResultCache(create_study(video_names=["a.mp4", "b.mp4", "c.mp4", "d.mp4"]), tmp_path / "out", "")
    for participant in cache.study.participants:
        cache.write_overlay(participant, b"")
    (tmp_path / "out/overlays/edited.mp4").touch()
    (tmp_path / "study/b.mp4").unlink()
    (tmp_path / "study/c.mp4").write_text("changed")
    (tmp_path / "study/d.mp4").write_text("changed")
    cache = ResultCache(create_study(video_names=[]), tmp_path / "out", "")
    cache.write_overlay(cache.study.participants[-1], b"")
    cache.delete_stale_files()
    assert {path.stem for path in (tmp_path / "out/overlays").iterdir()} == {"a", "d", "edited"}


def test_resolve_stimuli_applies_participant_times(create_study):
    study = create_study(VALID_TOML + "[participants.p01.stimuli]\nposter = { start_s = 5, end_s = 6 }")
    [stimulus] = study.file.resolve_stimuli(study.participants[0].options)
    assert (stimulus.start_ms, stimulus.end_ms, len(stimulus.areas)) == (5000, 6000, 1)


def test_result_cache_key_changes_with_video_and_screen(create_study, tmp_path):
    studies = [create_study(), create_study(VALID_TOML.replace("530", "600"))]
    paths = [ResultCache(study, tmp_path, "").get_result_path(study.participants[0]) for study in studies]
    studies[0].participants[0].video_path.write_text("changed")
    paths.append(ResultCache(studies[0], tmp_path, "").get_result_path(studies[0].participants[0]))
    assert len(set(paths)) == 3


def test_result_cache_refuses_output_directory_of_another_study(create_study, tmp_path):
    ResultCache(create_study(), tmp_path / "out", "").claim_output_directory(["frames.csv"])
    (tmp_path / "out/frames.csv").touch()
    other_cache = ResultCache(create_study(directory=tmp_path / "other"), tmp_path / "out", "")
    with pytest.raises(InvalidInput, match="not a result of this study"):
        other_cache.claim_output_directory(["frames.csv"])


def test_resample_points_interpolates_only_between_adjacent_points():
    x_by_time_ms = {-5: 0.0, 45: 1.0, 70: None, 100: 0.5, 500: 0.5}
    frames = [{"time_ms": time_ms, "x": x, "y": x} for time_ms, x in x_by_time_ms.items()]
    times_ms, points = ParticipantResult.model_construct(frames=frames).resample_points()
    assert times_ms.tolist() == list(range(0, 501, 20))
    np.testing.assert_allclose(points[:, 0], [0.1, 0.5, 0.9, np.nan, np.nan, 0.5, *[np.nan] * 19, 0.5])


@pytest.mark.filterwarnings("ignore:All-NaN slice:RuntimeWarning")  # from the dispersion of a window without gaze
def test_pymovements_reads_tables_that_begin_without_gaze(tmp_path):
    x_values = [None] * 130 + [0.5] * 10
    frames = [{"time_ms": 100 * index, "x": x, "y": x} for index, x in enumerate(x_values)]
    result = ParticipantResult.model_construct(frames=frames, screen_deg=(50, 30), fixations=[], saccades=[], blinks=[])
    with TableWriter(tmp_path, {}) as tables:
        tables.write_gaze_tables("007", result, [])
    gaze = pm.gaze.from_csv(tmp_path / "samples.csv", time_column="time_ms", position_columns=["x_deg", "y_deg"])
    gaze.detect("idt")
    assert gaze.events.frame["onset"].to_list() == [13_000]
    gaze = pm.gaze.from_csv(tmp_path / "frames.csv", time_column="time_ms", position_columns=["x", "y"])
    assert gaze.samples["position"][-1].to_list() == [0.5, 0.5]


def test_trial_cuts_fixations_to_stimulus_and_needs_coverage(create_study):
    [stimulus] = create_study().file.stimuli
    fixations = [
        {"start_ms": start_ms, "end_ms": end_ms, "x": x, "y": 0.5}
        for start_ms, end_ms, x in [(0, 1050, 0.2), (1100, 1400, 0.7), (1500, 1700, 0.2), (2600, 4000, 0.2)]
    ]
    times_ms = np.arange(0, 1800, 20)
    trial = extract_trial(stimulus, times_ms, np.zeros((len(times_ms), 2)), fixations)
    expected_metrics = {"looked": True, "dwell_ms": 600, "fixation_count": 2, "time_to_first_fixation_ms": 500}
    assert trial.compute_area_metrics(stimulus.areas[0]) == expected_metrics
    assert (trial.coverage, trial.is_included) == (0.4, False)
