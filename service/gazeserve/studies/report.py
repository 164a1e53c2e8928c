"""A study's self-contained HTML report: heat maps and scan paths over each stimulus, area metrics and data quality."""

import base64
import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader

from gazeserve.media.images import encode_image
from gazeserve.studies.area_metrics import MIN_COVERAGE, AreaAggregate, Trial
from gazeserve.studies.results import Row
from gazeserve.studies.study import Study
from gazeserve.studies.study_file import Stimulus
from gazeserve.visualization.screen_maps import HEAT_SIGMA_PX, blend_density

HEAT_CELL_PX = 8
VISIBLE_SCAN_PATHS = 12  # per stimulus; further ones are collapsed
MAX_SCAN_PATHS = 1000  # per report, unless that leaves a stimulus fewer than the visible ones
MAX_SCAN_PATH_FIXATIONS = 100
RADIUS_PX_AT_1_S = 30
MIN_RADIUS_PX = 14  # fits the fixation's number
MAX_RADIUS_PX = 60


class StimulusAggregate:
    """Accumulates the included trials of one stimulus."""

    def __init__(self, stimulus: Stimulus, canvas_size_px: tuple[int, int], max_scan_paths: int) -> None:
        self.stimulus = stimulus
        self.participant_count = 0
        self.scan_paths: dict[str, list[tuple[int, int, int]]] = {}
        """By participant: each fixation's x, y and radius in pixels."""
        self._max_scan_paths = max_scan_paths
        self._size_px = canvas_size_px
        self._histogram = np.zeros([math.ceil(side_px / HEAT_CELL_PX) for side_px in canvas_size_px], np.float32)
        self._areas = [(area, AreaAggregate()) for area in stimulus.areas]

    def add_trial(self, participant: str, trial: Trial) -> None:
        """Add one participant's trial."""
        self.participant_count += 1
        x, y = trial.points.T
        self._histogram += np.histogram2d(x, y, self._histogram.shape, [(0, 1), (0, 1)])[0]
        for area, aggregate in self._areas:
            aggregate.add_metrics(trial.compute_area_metrics(area))
        if len(self.scan_paths) < self._max_scan_paths:
            self.scan_paths[participant] = list(map(self._to_circle, trial.fixations[:MAX_SCAN_PATH_FIXATIONS]))

    def summarize_areas(self) -> list[Row]:
        """Return this stimulus's rows of the area summary."""
        return [
            {"stimulus": self.stimulus.name, "area": area.name} | aggregate.compute_summary()
            for area, aggregate in self._areas
        ]

    def draw_heat_map(self, background: np.ndarray) -> np.ndarray:
        """Return the RGB `background` under a Gaussian kernel density estimate of the gaze."""
        density = cv2.GaussianBlur(self._histogram.T.copy(), (0, 0), HEAT_SIGMA_PX / HEAT_CELL_PX)
        density = cv2.resize(density, self._size_px, interpolation=cv2.INTER_CUBIC).clip(min=0)
        return blend_density(background[..., ::-1], density, max_alpha=0.7)[..., ::-1]

    def _to_circle(self, fixation: Row) -> tuple[int, int, int]:
        x_px, y_px = (np.clip([fixation["x"], fixation["y"]], 0, 1) * self._size_px).tolist()
        radius_px = RADIUS_PX_AT_1_S * math.sqrt((fixation["end_ms"] - fixation["start_ms"]) / 1000)
        return round(x_px), round(y_px), round(min(max(radius_px, MIN_RADIUS_PX), MAX_RADIUS_PX))


def create_aggregates(study: Study) -> list[StimulusAggregate]:
    """Return an empty aggregate for each of the study's stimuli."""
    stimuli = study.file.stimuli
    return [
        StimulusAggregate(stimulus, study.canvas_size_px, max(MAX_SCAN_PATHS // len(stimuli), VISIBLE_SCAN_PATHS))
        for stimulus in stimuli
    ]


def write_report(path: Path, study: Study, aggregates: Sequence[StimulusAggregate], quality_rows: list[Row]) -> None:
    """Write the report to `path`. The template escapes all text."""
    environment = Environment(loader=PackageLoader("gazeserve.studies"), autoescape=True, trim_blocks=True)
    environment.filters["to_data_url"] = _to_data_url
    environment.get_template("report.html").stream(
        study=study,
        title=study.directory.resolve().name,
        aggregates=aggregates,
        quality_rows=quality_rows,
        min_coverage=MIN_COVERAGE,
        visible_scan_paths=VISIBLE_SCAN_PATHS,
        max_fixations=MAX_SCAN_PATH_FIXATIONS,
    ).dump(str(path), "utf-8", "backslashreplace")


def _to_data_url(pixels: np.ndarray) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(encode_image(pixels, 'jpeg')).decode()}"
