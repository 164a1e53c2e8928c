"""Lists, identifies and loads the photographs that synthetic subjects are based on."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from gazeserve.errors import InvalidInput
from gazeserve.files import compute_file_sha256
from gazeserve.inference.cpu.engine import CpuEngine
from gazeserve.models.face_models import ALL_FACE_MODELS
from gazeserve.training.synthetic.head_model import HeadModel
from gazeserve.training.synthetic.photograph_head import fit_head_model

PHOTOGRAPH_SUFFIXES = (".jpg", ".jpeg", ".png")


def list_photographs(directory: Path) -> tuple[Path, ...]:
    """Return the JPEG and PNG files in `directory`, sorted by name. Raises `InvalidInput` if there are none."""
    paths = tuple(sorted(path for path in directory.glob("*") if path.suffix.lower() in PHOTOGRAPH_SUFFIXES))
    if not paths:
        raise InvalidInput(f"there are no JPEG or PNG photographs in {directory}")
    return paths


def compute_files_digest(paths: Sequence[Path]) -> str:
    """Return one SHA-256 hex digest of the files' contents and order."""
    return hashlib.sha256("".join(map(compute_file_sha256, paths)).encode()).hexdigest()


def load_head_models(photographs: Sequence[Path], cache_dir: Path) -> list[HeadModel]:
    """Fit two head models to each photograph: one to the original and one to its mirror image."""
    engine = CpuEngine(ALL_FACE_MODELS, cache_dir)
    return [fit_head_model(engine, path, mirrored) for path in photographs for mirrored in (False, True)]
