"""An on-disk cache of each labeled frame's landmarks, shared by all runs with the same number of landmark passes."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import numpy as np

from gazeserve.inference.engine import Engine, ImagePyramid
from gazeserve.pipeline.landmarks import LANDMARK_COUNT
from gazeserve.pipeline.primary_faces import locate_primary_faces
from gazeserve.pipeline.virtual_camera import configure_perspective_correction
from gazeserve.recordings.reader import Recording
from gazeserve.training.finetune.record_file import RecordFile

CACHE_DIRECTORY = "landmarks-1"  # the suffix is the format version
SOURCE_FILE = "source"  # holds the path of the cached recording
NOT_CACHED, NO_FACE, FACE_FOUND = range(3)
# `state` is last, so that a record truncated by a crash reads as NOT_CACHED.
LANDMARKS_DTYPE = np.dtype([("landmarks", np.float32, (LANDMARK_COUNT, 3)), ("state", np.uint8)])


def compute_frames_digest(recording: Recording) -> str:
    """Hash everything that the landmarks depend on: the version, the camera, and each file's size and mtime."""
    metadata = recording.metadata
    settings = (
        version("gazeserve"),
        metadata.mirrored,
        metadata.screen.camera_rotation_deg,
        metadata.screen.camera_fov_deg,
    )
    digest = hashlib.sha256(repr(settings).encode())
    for label in recording.labels:
        path = recording.directory / label.file
        file_stat = path.stat()
        digest.update(repr((str(path.absolute()), label.frame, file_stat.st_size, file_stat.st_mtime_ns)).encode())
    return digest.hexdigest()


@contextmanager
def open_landmark_cache(recording: Recording, work_dir: Path, crop_invariant: bool) -> Iterator[RecordFile]:
    """Open the cache of `recording`, which has one row per label. A stale cache is replaced by an empty one."""
    source_path = os.fsencode(recording.directory.absolute())
    directory = work_dir / CACHE_DIRECTORY / f"{hashlib.sha256(source_path).hexdigest()[:32]}-{crop_invariant:d}"
    cache_path = directory / compute_frames_digest(recording)
    if not cache_path.exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(0o700, parents=True, exist_ok=True)
        (directory / SOURCE_FILE).write_bytes(source_path)
        cache_path.touch()
    with cache_path.open("r+b") as file:
        yield RecordFile(file, LANDMARKS_DTYPE)


def delete_orphaned_caches(work_dir: Path) -> None:
    """Delete the landmarks of recordings that no longer exist, as after a withdrawal of consent."""
    for source_file in list(work_dir.glob(f"{CACHE_DIRECTORY}/*/{SOURCE_FILE}")):
        if not Path(os.fsdecode(source_file.read_bytes())).exists():
            shutil.rmtree(source_file.parent, ignore_errors=True)


def get_landmarks(
    engine: Engine, image: ImagePyramid, cache: RecordFile, row: int, fov_deg: float | None, crop_invariant: bool
) -> np.ndarray | None:
    """Return the primary face's (468, 3) landmarks, or None without a face. A cache miss runs face detection."""
    configure_perspective_correction(image, fov_deg, crop_invariant)
    if cache.read_rows([row])["state"] == NOT_CACHED:
        image.may_brighten = True
        [face] = locate_primary_faces(engine, [image], fov_deg, crop_invariant)
        cache.write_row(row, (face.landmarks, FACE_FOUND) if face else (0, NO_FACE))
    [record] = cache.read_rows([row])
    return record["landmarks"].astype(float) if record["state"] == FACE_FOUND else None
