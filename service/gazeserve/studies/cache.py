"""Stores each participant's result under a hash of its inputs, so that a rerun analyzes only what changed."""

import gzip
import hashlib
import os
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from gazeserve.errors import InvalidInput
from gazeserve.files import write_atomically
from gazeserve.studies.results import ParticipantResult
from gazeserve.studies.study import CACHE_DIRECTORY, Participant, Study

OWNER_FILE = "study.txt"
OVERLAY_DIRECTORY = "overlays"


@dataclass(frozen=True)
class ResultCache:
    """The cache in a study's output directory. `analysis_key` identifies the model and the options of the analysis."""

    study: Study
    output_directory: Path
    analysis_key: str

    @property
    def directory(self) -> Path:
        """The directory of the cached files."""
        return self.output_directory / CACHE_DIRECTORY

    def claim_output_directory(self, output_names: list[str]) -> None:
        """Create the cache, or raise `InvalidInput` if one of `output_names` exists and is not this study's result."""
        study_directory = self.study.directory.resolve()
        if study_directory.is_relative_to(self.output_directory.resolve()):
            raise InvalidInput(
                f"--out-dir: {self.output_directory} contains the study. Use a directory of its own,"
                f" such as {self.study.directory / 'results'}"
            )
        owner = os.fsencode(os.path.relpath(study_directory, self.output_directory.resolve()))
        owner_path = self.directory / OWNER_FILE
        if owner_path.is_file() and owner_path.read_bytes() == owner:
            return
        for name in [*output_names, OVERLAY_DIRECTORY]:
            if (self.output_directory / name).exists():
                raise InvalidInput(
                    f"--out-dir: {self.output_directory / name} is not a result of this study, and would be"
                    " overwritten. Use another directory"
                )
        write_atomically(owner_path, owner)

    def get_result_path(self, participant: Participant) -> Path:
        """Return the file of the participant's result. The stimuli and areas do not affect it."""
        study_file = self.study.file
        options = participant.options
        inputs = (
            *(version("gazeserve"), self.analysis_key, study_file.screen, study_file.mirrored, study_file.calibration),
            *(participant.name, _get_file_version(participant.video_path), options.offset_s, options.person),
        )
        return self.directory / f"{_compute_key(inputs)}.json.gz"

    def get_overlay_path(self, participant: Participant) -> Path:
        """Return the file of the participant's overlay video."""
        return self._build_overlay_path(participant.name)

    def get_overlay_marker_path(self, participant: Participant) -> Path:
        """Return the file that names the participant while their overlay video matches the result and the stimuli."""
        stimuli = [
            (
                stimulus.start_s,
                stimulus.end_s,
                stimulus.image and _get_file_version(self.study.directory / stimulus.image),
            )
            for stimulus in self.study.file.resolve_stimuli(participant.options)
        ]
        return self.directory / f"{_compute_key((self.get_result_path(participant).name, stimuli))}.overlay"

    def has_overlay(self, participant: Participant) -> bool:
        """Return whether the participant's overlay video is up to date."""
        return self.get_overlay_marker_path(participant).exists() and self.get_overlay_path(participant).exists()

    def write_overlay(self, participant: Participant, video: bytes) -> None:
        """Store the participant's overlay video."""
        write_atomically(self.get_overlay_path(participant), video)
        write_atomically(self.get_overlay_marker_path(participant), participant.name.encode())

    def delete_stale_files(self) -> None:
        """Delete the results and overlay videos of removed participants and of earlier inputs."""
        current_paths = {
            get_path(participant)
            for participant in self.study.participants
            for get_path in (self.get_result_path, self.get_overlay_marker_path)
        }
        current_overlay_paths = set(map(self.get_overlay_path, filter(self.has_overlay, self.study.participants)))
        for path in {*self.directory.glob("*.json.gz"), *self.directory.glob("*.overlay")} - current_paths:
            if path.suffix == ".overlay":
                overlay_path = self._build_overlay_path(path.read_text("utf-8"))
                if overlay_path not in current_overlay_paths:
                    overlay_path.unlink(missing_ok=True)
            path.unlink()

    def _build_overlay_path(self, participant_name: str) -> Path:
        return self.output_directory / OVERLAY_DIRECTORY / f"{participant_name}.mp4"


def write_result(path: Path, result: ParticipantResult) -> None:
    """Store `result` atomically."""
    write_atomically(path, gzip.compress(result.model_dump_json().encode(), compresslevel=1))


def read_result(path: Path) -> ParticipantResult:
    """Load what `write_result` stored."""
    return ParticipantResult.model_validate_json(gzip.decompress(path.read_bytes()))


def _get_file_version(path: Path) -> tuple[int, int] | None:
    if not path.exists():  # a broken link, which the analysis reports
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _compute_key(inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
