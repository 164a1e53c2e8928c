"""Combines the cached results into the tables and the report, with one participant in memory at a time."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from gazeserve.schemas.clips import PersonSummary
from gazeserve.studies.area_metrics import MIN_COVERAGE, Trial, extract_trial
from gazeserve.studies.cache import ResultCache, read_result
from gazeserve.studies.report import create_aggregates, write_report
from gazeserve.studies.results import ParticipantResult, Row
from gazeserve.studies.tables import COLUMNS_BY_TABLE, TableWriter

MAX_DESCRIBED_PEOPLE = 5
REPORT_FILE = "report.html"
OUTPUT_NAMES = [REPORT_FILE, *(f"{table}.csv" for table in COLUMNS_BY_TABLE)]


def write_outputs(cache: ResultCache, errors_by_name: Mapping[str, str]) -> list[Row]:
    """Replace the files of `OUTPUT_NAMES`, each atomically, and return the rows of the quality table."""
    study = cache.study
    aggregates = create_aggregates(study)
    names_by_column = {
        "participant": [participant.name for participant in study.participants],
        "stimulus": [stimulus.name for stimulus in study.file.stimuli],
        "area": [area.name for stimulus in study.file.stimuli for area in stimulus.areas],
    }
    quality_rows = []
    with tempfile.TemporaryDirectory(dir=cache.directory) as staging_directory:
        with TableWriter(Path(staging_directory), names_by_column) as tables:
            for participant in study.participants:
                name = participant.name
                result_path = cache.get_result_path(participant)
                if name in errors_by_name or not result_path.exists():
                    error = errors_by_name.get(name, "The video changed during the analysis. Run it again.")
                    quality_rows.append({"participant": name, "status": "failed", "notes": error})
                    continue
                result = read_result(result_path)
                stimuli = study.file.resolve_stimuli(participant.options)
                tables.write_gaze_tables(name, result, stimuli)
                times_ms, points = result.resample_points()
                trials = [extract_trial(stimulus, times_ms, points, result.fixations) for stimulus in stimuli]
                for trial, aggregate in zip(trials, aggregates, strict=True):
                    tables.write_rows("areas", _build_area_rows(name, trial))
                    if trial.is_included:
                        aggregate.add_trial(name, trial)
                quality_rows.append({"participant": name} | _build_quality_cells(result, trials))
            tables.write_rows("quality", quality_rows)
            for aggregate in aggregates:
                tables.write_rows("area_summary", aggregate.summarize_areas())
        write_report(Path(staging_directory, REPORT_FILE), study, aggregates, quality_rows)
        for file_name in OUTPUT_NAMES:
            Path(staging_directory, file_name).replace(cache.output_directory / file_name)
    return quality_rows


def _build_area_rows(participant: str, trial: Trial) -> list[Row]:
    cells = {
        "participant": participant,
        "stimulus": trial.stimulus.name,
        "coverage": trial.coverage,
        "included": trial.is_included,
    }
    return [cells | {"area": area.name} | trial.compute_area_metrics(area) for area in trial.stimulus.areas]


def _describe_person(summary: PersonSummary) -> str:
    box = summary.box
    return (
        f"Person {summary.person}: {summary.frames} frames from {summary.first_ms / 1000:.1f} to"
        f" {summary.last_ms / 1000:.1f} s, first seen {box.width_px} px wide at x={box.x_px}, y={box.y_px}."
    )


def _build_quality_cells(result: ParticipantResult, trials: Sequence[Trial]) -> Row:
    clip = result.clip
    calibration = clip.calibration
    notes = list(clip.warnings)
    if len(clip.people) > 1:
        notes += map(_describe_person, clip.people[:MAX_DESCRIBED_PEOPLE])
    if calibration and calibration.quality == "poor":
        notes.append("The calibration is poor, so only large areas are reliable.")
    if excluded_names := [trial.stimulus.name for trial in trials if not trial.is_included]:
        notes.append(
            f"Left out of {', '.join(excluded_names)}: gaze covers less than {MIN_COVERAGE:.0%} of the time."
            f" The video ends at {result.frames[-1]['time_ms'] / 1000:.1f} s."
        )
    return clip.quality.model_dump() | {
        "status": "ok",
        "calibration": calibration.quality if calibration else "uncalibrated",
        "calibration_error_mm": calibration and calibration.error_mm and round(calibration.error_mm, 1),
        "people": len(clip.people),
        "model": clip.model,
        "notes": " ".join(notes),
    }
