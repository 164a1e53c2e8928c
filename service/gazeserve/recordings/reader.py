"""Reads labeled recordings: `recording.json`, `frames.csv` and the image and video files that it lists."""

import asyncio
import csv
import io
import mmap
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from gazeserve.errors import GazeserveError, InvalidInput, format_validation_errors
from gazeserve.limits import MAX_VIDEO_PIXELS, VideoLimits
from gazeserve.media.containers import HEADER_BYTES
from gazeserve.media.images import decode_image, is_image
from gazeserve.media.video import SubprocessVideoDecoder, VideoFrame
from gazeserve.schemas.screen import Screen

LABELS_FILE = "frames.csv"
METADATA_FILE = "recording.json"
ENCODING = "utf-8-sig"
VIDEO_LIMITS = VideoLimits(max_duration_s=86_400, max_pixels=MAX_VIDEO_PIXELS, timeout_s=60)
DELIMITERS = ",;\t"
MISSPELLING_SIMILARITY_THRESHOLD = 0.8

# A normalized screen coordinate is far below 1000, so a comma can only be a decimal separator.
ScreenCoordinate = Annotated[float, Field(ge=-1, le=2), BeforeValidator(lambda text: text.replace(",", "."))]


def _reject_thousands_separator(cell: object) -> object:
    if re.fullmatch(r"[1-9]\d*([.,\s]\d{3})+", str(cell)):
        raise ValueError(f"{cell!r} may have a thousands separator. Format the column as plain integers")
    return cell


class FrameLabel(BaseModel):
    """One row of `frames.csv`: a frame of a file, and its gaze target in normalized screen coordinates."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    file: Annotated[str, Field(min_length=1), BeforeValidator(lambda text: text.replace("\\", "/"))]
    frame: Annotated[int, Field(ge=0), BeforeValidator(_reject_thousands_separator)]
    x: ScreenCoordinate
    y: ScreenCoordinate
    use: Annotated[Literal["calibrate", "test", "later"], BeforeValidator(str.lower)]


class RecordingMetadata(BaseModel):
    """The content of `recording.json`."""

    format: Literal[1] = 1
    source: str = ""
    person: str | int | None = None
    """Recordings of one person stay on one side of a split. If None, each directory counts as one person."""
    screen: Screen
    mirrored: bool = False

    @model_validator(mode="before")
    @classmethod
    def _reject_misspelled_fields(cls, data: Any) -> Any:
        """Allow unknown keys, such as notes, unless they resemble a field of this model or of `screen`."""
        if not isinstance(data, dict):
            return data
        field_paths = {name: name for name in cls.model_fields}
        field_paths |= {name: f"screen.{name}" for name in Screen.model_fields}
        for key in data:
            if key in cls.model_fields:
                continue
            if matches := get_close_matches(key.lower(), field_paths, 1, MISSPELLING_SIMILARITY_THRESHOLD):
                raise ValueError(f"unknown field {key!r}. Did you mean {field_paths[matches[0]]}?")
        return data


@dataclass(frozen=True)
class Recording:
    """A directory of labeled frames of one person. Frames are decoded on demand."""

    directory: Path
    metadata: RecordingMetadata
    labels: list[FrameLabel]

    @classmethod
    def read(cls, directory: Path) -> "Recording":
        """Read and validate the metadata and labels in `directory`."""
        metadata_path = directory / METADATA_FILE
        try:
            metadata = RecordingMetadata.model_validate_json(read_text_file(metadata_path))
        except ValidationError as error:
            raise InvalidInput(f"{metadata_path}: {format_validation_errors(error.errors())}") from None
        if metadata.screen.is_size_assumed:
            raise InvalidInput(f"{metadata_path}: screen.width_mm and screen.height_mm are required for errors in cm")
        return cls(directory, metadata, _read_labels(directory / LABELS_FILE))

    @property
    def name(self) -> str:
        """The name of the recording's directory."""
        return self.directory.resolve().name

    @property
    def person(self) -> str:
        """The case-insensitive subject ID: `metadata.person` or, without it, the directory's path."""
        subject_id = self.directory.resolve() if self.metadata.person is None else self.metadata.person
        return str(subject_id).strip().casefold()

    def iter_images(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each label's index and its (height, width, 3) RGB image, in an order that decodes every file once."""
        indices_by_file: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, label in enumerate(self.labels):
            indices_by_file[label.file][label.frame].append(index)
        for file_name, indices_by_frame in indices_by_file.items():
            path = self.directory / file_name
            frame_count = 0
            for frame_count, pixels in enumerate(iter_frames(path), 1):
                for index in indices_by_frame.pop(frame_count - 1, ()):
                    yield index, pixels
                if not indices_by_frame:
                    break
            if indices_by_frame:
                raise InvalidInput(
                    f"{path} has no frame {min(indices_by_frame)}: it has {frame_count} frames, numbered from 0"
                )


def iter_frames(path: Path) -> Iterator[np.ndarray]:
    """Yield the single RGB frame of an image file, or the frames of a video file as the service decodes them."""
    try:
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES)
            if not header:
                raise InvalidInput("the file is empty")
            if is_image(header):
                yield decode_image(header + file.read())
                return
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as video:
                yield from _iter_video_frames(video)
    except GazeserveError as error:
        raise InvalidInput(f"{path}: {error}") from None


def _iter_video_frames(video: mmap.mmap) -> Iterator[np.ndarray]:
    with asyncio.Runner() as runner:
        decoder = SubprocessVideoDecoder(video, VIDEO_LIMITS)
        frames = aiter(decoder)

        async def read_next_frame() -> VideoFrame | None:
            return await anext(frames, None)

        try:
            while frame := runner.run(read_next_frame()):
                yield frame.pixels
        finally:
            runner.run(decoder.close())


def read_text_file(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark. Raises `InvalidInput` if that fails."""
    try:
        return path.read_text(ENCODING)
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text. Save it again as UTF-8") from None


def parse_label(path: Path, line_number: int, cells: dict[str, str]) -> FrameLabel:
    """Validate the `cells` of one line of the labels file `path`, and check that the referenced file exists."""
    try:
        label = FrameLabel.model_validate(cells | {"frame": cells.get("frame") or "0"})
    except ValidationError as error:
        raise InvalidInput(f"{path}, line {line_number}: {format_validation_errors(error.errors())}") from None
    if not (path.parent / label.file).is_file():
        raise InvalidInput(f"{path}, line {line_number}: file {label.file!r} does not exist")
    if not cells.get("frame"):
        with (path.parent / label.file).open("rb") as file:
            if not is_image(file.read(HEADER_BYTES)):
                raise InvalidInput(
                    f"{path}, line {line_number}: frame may be empty only for an image, and {label.file!r} is not one"
                )
    return label


def _read_labels(path: Path) -> list[FrameLabel]:
    header, rows = _read_csv(path)
    labels = []
    for line_number, cells in rows:
        if any(cells[len(header) :]):
            raise InvalidInput(f"{path}, line {line_number}: expected {len(header)} values, got {len(cells)}")
        labels.append(parse_label(path, line_number, dict(zip(header, cells, strict=False))))
    if not labels:
        raise InvalidInput(f"{path} has no rows under its header")
    return labels


def _read_csv(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header and the `(line_number, cells)` rows under it, without blank rows and repeated headers.

    The delimiter is the first of `DELIMITERS` that yields a valid header.
    """
    text = read_text_file(path)
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InvalidInput(f"{path}, line {reader.line_num}: {error}") from None
        for row_index, (_, header_cells) in enumerate(rows):
            header = [cell.lower() for cell in header_cells]
            if all(header.count(name) == 1 for name in FrameLabel.model_fields):
                body = rows[row_index + 1 :]
                return header, [(number, cells) for number, cells in body if any(cells) and cells != header_cells]
    raise InvalidInput(f"{path} needs a header with the columns {', '.join(FrameLabel.model_fields)}, once each")
