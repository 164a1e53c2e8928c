"""Downloads and verifies MediaPipe's face models. They come from its wheel, which is never installed or imported."""

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock
from rich.console import Console

from gazeserve.errors import ModelUnavailable
from gazeserve.files import compute_file_sha256, write_atomically

MEDIAPIPE_VERSION = "0.10.21"
MEDIAPIPE_REQUIREMENT = f"mediapipe=={MEDIAPIPE_VERSION}"
# The model files are the same in every wheel, so every platform downloads one that is known to exist.
WHEEL_SELECTION_OPTIONS = ("--only-binary=:all:", "--platform=manylinux_2_28_x86_64", "--python-version=3.11")
STDERR_FILE_DESCRIPTOR = 2


@dataclass(frozen=True)
class FaceModel:
    """One TensorFlow Lite model in MediaPipe's wheel."""

    module: str
    """Its directory under `mediapipe/modules`."""
    stem: str
    """The name of its file, without the extension."""
    sha256: str
    size_px: int
    """The width of its input, and the height in its file."""
    value_range: tuple[float, float]
    """The input values that correspond to the intensities 0 and 255."""
    height_fraction: float = 1
    """The fraction of the input's rows that it runs on. A detector is convolutional, so it takes any height."""

    @property
    def height_px(self) -> int:
        """The height of its input."""
        return round(self.size_px * self.height_fraction)

    @property
    def is_detector(self) -> bool:
        """Whether its input is a region to search, and not a face."""
        return self.module == "face_detection"

    @property
    def name(self) -> str:
        """Its name in an engine."""
        return self.stem if self.height_fraction == 1 else f"{self.stem}_{self.height_px}"

    @property
    def file_name(self) -> str:
        """The name of its `.tflite` file."""
        return f"{self.stem}.tflite"


SHORT_RANGE_DETECTOR = FaceModel(
    module="face_detection",
    stem="face_detection_short_range",
    sha256="bbff11cebd1eb27a1e004cae0b0e63ec8c551cbf34a4451148b4908b8db3eca8",
    size_px=128,
    value_range=(-1, 1),
)
LANDSCAPE_DETECTORS = tuple(replace(SHORT_RANGE_DETECTOR, height_fraction=fraction) for fraction in (5 / 8, 3 / 4))
"""The short-range detector for 16:9 and 4:3 frames, without the rows that would only be black padding."""
FULL_RANGE_DETECTOR = FaceModel(
    module="face_detection",
    stem="face_detection_full_range_sparse",
    sha256="2c3728e6da56f21e21a320433396fb06d40d9088f2247c05e5635a688d45dfe1",
    size_px=192,
    value_range=(-1, 1),
)
LANDMARK_MODEL = FaceModel(
    module="face_landmark",
    stem="face_landmark",
    sha256="1055cb9d4a9ca8b8c688902a3a5194311138ba256bcc94e336d8373a5f30c814",
    size_px=192,
    value_range=(0, 1),
)
IRIS_MODEL = FaceModel(
    module="iris_landmark",
    stem="iris_landmark",
    sha256="d1744d2a09c25f501d39eba4faff47e53ecca8852c5ce19bce8eeac39357521f",
    size_px=64,
    value_range=(0, 1),
)
"""Only the renderer uses it, to measure the eyes in photographs."""

SERVED_FACE_MODELS = (SHORT_RANGE_DETECTOR, *LANDSCAPE_DETECTORS, FULL_RANGE_DETECTOR, LANDMARK_MODEL)
ALL_FACE_MODELS = (*SERVED_FACE_MODELS, IRIS_MODEL)
PUBLISHED_FACE_MODELS = (SHORT_RANGE_DETECTOR, FULL_RANGE_DETECTOR, LANDMARK_MODEL, IRIS_MODEL)
"""One for each file in the wheel."""


def pull_face_models(cache_dir: Path, source: Path | None = None) -> Path:
    """Return the cache directory with the verified face models, fetching those that are missing or corrupt.

    `source` is a directory with the `.tflite` files or with MediaPipe's wheel. Without it, pip downloads the wheel.
    """
    directory = cache_dir / "mediapipe"
    if not _list_missing_models(directory):
        return directory
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"), tempfile.TemporaryDirectory() as download_directory:
        if missing_models := _list_missing_models(directory):  # another process may have fetched them meanwhile
            source = source or _download_wheel(Path(download_directory))
            for model in missing_models:
                write_atomically(directory / model.file_name, _read_verified_model(model, source))
    return directory


def _list_missing_models(directory: Path) -> list[FaceModel]:
    paths = {model: directory / model.file_name for model in PUBLISHED_FACE_MODELS}
    return [model for model, path in paths.items() if not path.is_file() or compute_file_sha256(path) != model.sha256]


def _download_wheel(output_directory: Path) -> Path:
    Console(stderr=True).print(f"Downloading the face models ({MEDIAPIPE_REQUIREMENT}, 36 MB), once")
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-input", "--disable-pip-version-check"]
    command += [*WHEEL_SELECTION_OPTIONS, f"--dest={output_directory}", MEDIAPIPE_REQUIREMENT]
    if subprocess.run(command, stdout=STDERR_FILE_DESCRIPTOR, check=False).returncode:
        raise ModelUnavailable(
            f"pip could not download {MEDIAPIPE_REQUIREMENT}. Without a network, copy that wheel into a directory "
            "and run `gazeserve models pull --from DIRECTORY`"
        )
    return output_directory


def _read_verified_model(model: FaceModel, source: Path) -> bytes:
    model_path = source / model.file_name
    wheel_path = next(source.glob(f"mediapipe-{MEDIAPIPE_VERSION}-*.whl"), None)
    try:
        if model_path.is_file() or not wheel_path:
            content = model_path.read_bytes()
        else:
            with zipfile.ZipFile(wheel_path) as archive:
                content = archive.read(f"mediapipe/modules/{model.module}/{model.file_name}")
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise ModelUnavailable(
            f"{source} contains neither {model.file_name} nor a valid {MEDIAPIPE_REQUIREMENT} wheel: {error}"
        ) from error
    actual_sha256 = hashlib.sha256(content).hexdigest()
    if actual_sha256 != model.sha256:
        raise ModelUnavailable(f"{model.file_name} from {source} has SHA-256 {actual_sha256}, expected {model.sha256}")
    return content
