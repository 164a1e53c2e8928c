"""A study directory: its study file, its stimulus images and one video per participant."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from gazeserve.errors import GazeserveError, InvalidInput
from gazeserve.media.images import decode_image
from gazeserve.studies.study_file import (
    STUDY_FILE,
    ParticipantOptions,
    Stimulus,
    StudyFile,
    normalize_name,
    read_study_file,
)

CACHE_DIRECTORY = ".gazeserve-cache"  # in the output directory
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".ts", ".mts", ".m2ts")
UNSUPPORTED_VIDEO_SUFFIXES = (".wmv", ".flv", ".mpg", ".mpeg", ".ogv", ".3gp")  # reported, instead of overlooked
CANVAS_LONG_SIDE_PX = 960
BACKGROUND_RGB = (235, 235, 235)


@dataclass(frozen=True)
class Participant:
    """A video, named by its path in the study directory."""

    name: str
    video_path: Path
    options: ParticipantOptions


@dataclass(frozen=True)
class Study:
    """A validated study directory."""

    directory: Path
    file: StudyFile
    participants: list[Participant]

    @property
    def canvas_size_px(self) -> tuple[int, int]:
        """The even width and height at which the screen is drawn."""
        geometry = self.file.screen.geometry
        scale = CANVAS_LONG_SIDE_PX / 2 / max(geometry.width_mm, geometry.height_mm)
        return 2 * max(round(geometry.width_mm * scale), 1), 2 * max(round(geometry.height_mm * scale), 1)

    def render_stimulus(self, stimulus: Stimulus | None) -> np.ndarray:
        """Return the screen as RGB, with the stimulus's image centered and scaled to fit. Without one, it is blank."""
        if stimulus is None or stimulus.image is None:
            return np.array(Image.new("RGB", self.canvas_size_px, BACKGROUND_RGB))
        try:
            image = _read_stimulus_image(self.directory / stimulus.image)
        except (OSError, ValueError, GazeserveError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InvalidInput(f"The image {stimulus.image!r} of stimulus {stimulus.name!r}: {cause}") from None
        return np.array(ImageOps.pad(image, self.canvas_size_px, color=BACKGROUND_RGB))


def _read_stimulus_image(path: Path) -> Image.Image:
    """Return the image as RGB. Its transparent parts, whose color is usually black, show the background."""
    image = Image.fromarray(decode_image(path.read_bytes()))
    with suppress(UnidentifiedImageError), Image.open(path, formats=("PNG", "WEBP")) as source:
        if source.has_transparency_data:
            alpha = ImageOps.exif_transpose(source).convert("RGBA").getchannel("A").resize(image.size)
            return Image.composite(image, Image.new("RGB", image.size, BACKGROUND_RGB), alpha)
    return image


def read_study(path: Path) -> Study:
    """Read the study in the directory `path`, or the one that the study file `path` describes."""
    study_path = path / STUDY_FILE if path.is_dir() else path
    study_file = read_study_file(study_path)
    directory = study_path.parent
    paths_by_name = _name_videos(directory, sorted(_find_videos(directory), key=_compute_natural_sort_key))
    if not paths_by_name:
        raise InvalidInput(f"{directory} has no video: expected files that end in {', '.join(VIDEO_SUFFIXES)}")
    options_by_name = study_file.participants
    if unknown_names := sorted(options_by_name.keys() - paths_by_name.keys()):
        raise InvalidInput(
            f"{study_path}: participants: there is no video for {unknown_names[0]!r}."
            f" A name is a video's path without its extension, such as {next(iter(paths_by_name))!r}"
        )
    participants = [
        Participant(name, video_path, options_by_name.get(name, ParticipantOptions()))
        for name, video_path in paths_by_name.items()
    ]
    study = Study(directory, study_file, participants)
    for stimulus in study_file.stimuli:
        study.render_stimulus(stimulus)  # a bad image fails now, instead of after the analysis
    return study


def _find_videos(directory: Path) -> Iterator[Path]:
    """Yield the videos under `directory`, except hidden ones and those in an output directory."""
    for parent, directory_names, file_names in directory.walk():
        # `walk` lists a link to a directory as a file.
        linked_names = [name for name in file_names if (parent / name).is_dir()]
        directory_names[:] = [
            name
            for name in directory_names + linked_names
            if not (name.startswith(".") or (parent / name / CACHE_DIRECTORY).is_dir())
            and not parent.resolve().is_relative_to((parent / name).resolve())
        ]
        for name in file_names:
            if not name.startswith(".") and name.lower().endswith(VIDEO_SUFFIXES + UNSUPPORTED_VIDEO_SUFFIXES):
                yield parent / name


def _compute_natural_sort_key(path: Path) -> tuple[list[str | int], Path]:
    """Order `p2` before `p10`."""
    parts = re.split(r"([0-9]+)", path.as_posix())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path


def _name_videos(directory: Path, paths: list[Path]) -> dict[str, Path]:
    """Map each relative path to its video. The extension is dropped unless that makes two names equal."""
    relative_paths = [path.relative_to(directory) for path in paths]
    stem_counts = Counter(path.with_suffix("") for path in relative_paths)
    names = (path if stem_counts[path.with_suffix("")] > 1 else path.with_suffix("") for path in relative_paths)
    return {normalize_name(name.as_posix()): path for name, path in zip(names, paths, strict=True)}
