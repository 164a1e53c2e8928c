"""The schema of `study.toml`. Times are seconds on the study's clock, and positions are fractions of the screen."""

import tomllib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from gazeserve.errors import InvalidInput, format_validation_errors
from gazeserve.recordings.reader import read_text_file
from gazeserve.schemas.clips import DEFAULT_SETTLE_MS, MAX_CALIBRATION_TARGETS, TimedTarget
from gazeserve.schemas.screen import Screen

STUDY_FILE = "study.toml"
MAX_STUDY_FILE_BYTES = 1 << 20
MAX_STIMULI = 500
MAX_AREAS_PER_STIMULUS = 100
EDGE_TOLERANCE = 0.011  # for fractions that were rounded to two decimals


def normalize_name(name: str) -> str:
    """Compose accents, which macOS stores decomposed, and escape a file name's bytes that are not UTF-8."""
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def _validate_fraction(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"expected a fraction of the screen from 0 to 1, not pixels or percent, got {value:g}")
    return value


Name = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(normalize_name)]
Seconds = Annotated[float, Field(strict=True, ge=0)]
ScreenFraction = Annotated[float, Field(strict=True), AfterValidator(_validate_fraction)]


class _Table(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, str_strip_whitespace=True, coerce_numbers_to_str=True
    )


class Interval(_Table):
    """A half-open time interval."""

    start_s: Seconds
    end_s: Seconds

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.end_s <= self.start_s:
            raise ValueError(f"expected end_s after start_s, got start_s={self.start_s:g} and end_s={self.end_s:g}")
        return self

    @property
    def start_ms(self) -> float:
        """`start_s` in milliseconds."""
        return round(1000 * self.start_s, 3)

    @property
    def end_ms(self) -> float:
        """`end_s` in milliseconds."""
        return round(1000 * self.end_s, 3)


class StudyTarget(Interval):
    """A calibration target and when it was shown."""

    x: ScreenFraction
    y: ScreenFraction


class CalibrationSegment(_Table):
    """The targets that every participant is calibrated on."""

    targets: list[StudyTarget] = Field(min_length=1, max_length=MAX_CALIBRATION_TARGETS)
    settle_s: Seconds = DEFAULT_SETTLE_MS / 1000


class Area(_Table):
    """A rectangular area of interest. `x` and `y` locate its top left corner."""

    name: Name
    x: ScreenFraction
    y: ScreenFraction
    width: ScreenFraction
    height: ScreenFraction

    @model_validator(mode="after")
    def _validate_extent(self) -> Self:
        right = self.x + self.width
        bottom = self.y + self.height
        if not (self.width and self.height) or max(right, bottom) > 1 + EDGE_TOLERANCE:
            raise ValueError(
                f"expected a nonempty area on the screen, got x from {self.x:g} to {right:g}"
                f" and y from {self.y:g} to {bottom:g}"
            )
        return self

    def contains_point(self, x: float, y: float) -> bool:
        """Return whether the point is inside, or on the left or top edge."""
        return self.x <= x < self.x + self.width and self.y <= y < self.y + self.height


class Stimulus(Interval):
    """What the screen showed during an interval."""

    name: Name
    image: Annotated[str, AfterValidator(lambda path: path.replace("\\", "/"))] | None = None
    areas: list[Area] = Field([], max_length=MAX_AREAS_PER_STIMULUS)

    @model_validator(mode="after")
    def _validate_areas(self) -> Self:
        _require_unique_names("areas", [area.name for area in self.areas])
        return self


class ParticipantOptions(_Table):
    """How one participant's video differs from the study's description."""

    offset_s: float = Field(default=0, strict=True)
    """The time in the video at which the study's clock starts."""
    person: int = Field(default=1, ge=1, strict=True)
    stimuli: dict[Name, Interval] = {}
    """Replaces the times of the named stimuli, for another order or self-paced viewing."""


class StudyFile(_Table):
    """The content of `study.toml`."""

    screen: Screen
    mirrored: bool = False
    calibration: CalibrationSegment | None = None
    stimuli: list[Stimulus] = Field([], max_length=MAX_STIMULI)
    participants: dict[Annotated[str, AfterValidator(normalize_name)], ParticipantOptions] = {}

    @model_validator(mode="after")
    def _validate_study(self) -> Self:
        if self.screen.is_size_assumed:
            raise ValueError("screen: width_mm and height_mm are required")
        stimulus_names = [stimulus.name for stimulus in self.stimuli]
        _require_unique_names("stimuli", stimulus_names)
        _require_disjoint_intervals("calibration.targets", self.calibration.targets if self.calibration else [])
        _require_disjoint_intervals("stimuli", self.stimuli)
        for name, options in self.participants.items():
            if unknown_names := sorted(options.stimuli.keys() - stimulus_names):
                raise ValueError(f"participants.{name}.stimuli: there is no stimulus named {unknown_names[0]!r}")
            _require_disjoint_intervals(f"participants.{name}.stimuli", self.resolve_stimuli(options))
        return self

    def resolve_stimuli(self, options: ParticipantOptions) -> list[Stimulus]:
        """Return the stimuli with one participant's times."""
        return [stimulus.model_copy(update=dict(options.stimuli.get(stimulus.name) or {})) for stimulus in self.stimuli]

    def resolve_targets(self, options: ParticipantOptions) -> list[TimedTarget]:
        """Return the calibration targets, timed from the first frame of one participant's video."""
        if self.calibration is None:
            return []
        offset_ms = 1000 * options.offset_s
        return [
            TimedTarget(
                x=target.x,
                y=target.y,
                start_ms=target.start_ms + offset_ms,
                end_ms=target.end_ms + offset_ms,
                settle_ms=1000 * self.calibration.settle_s,
            )
            for target in self.calibration.targets
        ]


def read_study_file(path: Path) -> StudyFile:
    """Parse and validate the study file `path`. Raises `InvalidInput` with the line or the key of an error."""
    if not path.is_file():
        raise InvalidInput(f"{path} does not exist. A study needs this file; docs/studies.md describes it")
    if (size_bytes := path.stat().st_size) > MAX_STUDY_FILE_BYTES:
        raise InvalidInput(f"{path}: expected at most {MAX_STUDY_FILE_BYTES:,} bytes, got {size_bytes:,}")
    try:
        document = tomllib.loads(read_text_file(path))
        return StudyFile.model_validate(document)
    except tomllib.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip()
        raise InvalidInput(f"{path} is not valid TOML: {error}: {line[:100]!a}") from None
    except RecursionError:
        raise InvalidInput(f"{path}: its arrays or tables are nested too deeply") from None
    except ValidationError as error:
        errors = [details | {"loc": _label_location(document, details["loc"])} for details in error.errors()]
        raise InvalidInput(f"{path}: {format_validation_errors(errors)}") from None


def _label_location(document: Any, location: Sequence[str | int]) -> list[str]:
    """Replace each array index in `location` by its element's name, or else by its number counted from 1."""
    labels = []
    for key in location:
        if isinstance(key, int):
            document = document[key]
            name = document.get("name") if isinstance(document, dict) else None
            labels.append(name if name and isinstance(name, str) else f"#{key + 1}")
        else:
            document = document.get(key) if isinstance(document, dict) else None
            labels.append(key)
    return labels


def _require_unique_names(key: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{key}: expected unique names, got {name!r} {count} times")


def _require_disjoint_intervals(key: str, intervals: Sequence[Interval]) -> None:
    for earlier, later in pairwise(sorted(intervals, key=lambda interval: interval.start_s)):
        if later.start_ms < earlier.end_ms:
            raise ValueError(
                f"{key}: expected no overlap, got start_s={later.start_s:g} before end_s={earlier.end_s:g}"
            )
