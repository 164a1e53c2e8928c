"""Writes labeled frames in the recording format, one directory per consenting subject."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from gazeserve.errors import Conflict, GazeserveError, NotFound, ServiceUnavailable
from gazeserve.files import write_atomically
from gazeserve.sessions.context import SessionContext

SampleUse = Literal["calibrate", "test", "later"]

LABELS_FILE = "frames.csv"
METADATA_FILE = "recording.json"
# The only file in a recording's directory until the first frame, so that readers never find an empty recording.
CONSENT_FILE = "consent.json"
LABELS_HEADER = "file,frame,x,y,use"
MAX_FRAME_BYTES = 1 << 20
LOCK_TIMEOUT_S = 10
DIGEST_LENGTH = 16  # hexadecimal digits in directory and image names
# The first byte suffices, because an image is only stored after it has been decoded.
EXTENSION_BY_FIRST_BYTE = {b"\xff": "jpg", b"\x89": "png", b"R": "webp", b"\0": "heif"}


class InsufficientStorage(GazeserveError):
    """The recording directory is full, at its recording limit, or not writable."""

    status = 507


@dataclass(frozen=True)
class RecordingWriter:
    """Manages the recordings under `root_directory`. Methods block, and a file lock serializes all processes.

    A recording is addressed by a secret token. Where `token` is optional, its default is the session's id.
    """

    root_directory: Path
    max_frames: int = 2000
    max_recordings: int = 200
    min_free_bytes: int = 1 << 30

    @staticmethod
    def compute_recording_code(token: str) -> str:
        """Return the name of a recording's directory: a one-way hash, which does not reveal the token."""
        return _compute_digest(token.encode())

    def start_recording(self, context: SessionContext, token: str | None = None) -> int:
        """Store the subject's consent, or resume a recording that already has frames. Return its frame count."""
        if context.session.mode != "personal":
            raise Conflict(
                "A recording holds one person and requires a session with mode='personal',"
                f" got mode={context.session.mode!r}."
            )
        if context.screen.is_size_assumed:
            raise Conflict("A recording requires the screen's size. Set the session's width_mm and height_mm.")
        directory = self._get_recording_directory(token or context.session.id)
        with self._lock_root_directory():
            if (directory / LABELS_FILE).exists():
                _require_same_setup(directory, context)
                return len(_read_label_rows(directory))
            if not directory.exists():
                self._require_recording_capacity()
            self._require_free_space()
            directory.mkdir(mode=0o700, exist_ok=True)
            metadata = {
                "format": 1,
                "source": "gazeserve's recording mode",
                "agreed_at": datetime.now(UTC).isoformat(timespec="seconds"),
                **_serialize_setup(context),
            }
            write_atomically(directory / CONSENT_FILE, json.dumps(metadata, indent=2).encode())
            return 0

    def count_frames(self, token: str) -> int:
        """Return the recording's frame count, or raise `NotFound`."""
        with self._lock_root_directory():
            return len(_read_label_rows(self._require_recording(token)))

    def add_frame(
        self, context: SessionContext, image: bytes, x: float, y: float, use: SampleUse, token: str | None = None
    ) -> int:
        """Store an encoded `image` labeled with the target `(x, y)`, and return the recording's frame count.

        It is idempotent: an identical image is stored once.
        """
        image_name = f"{_compute_digest(image)}.{EXTENSION_BY_FIRST_BYTE[image[:1]]}"
        with self._lock_root_directory():
            directory = self._require_recording(token or context.session.id)
            _require_same_setup(directory, context)
            rows = _read_label_rows(directory)
            if any(row.startswith(image_name) for row in rows):
                return len(rows)
            if len(rows) >= self.max_frames:
                raise Conflict(f"The recording has reached its limit of {self.max_frames:,} frames.")
            self._require_free_space()
            rows.append(f"{image_name},0,{x:.5f},{y:.5f},{use}")
            # The labels are replaced atomically after the image is written, so the directory is always consistent.
            write_atomically(directory / image_name, image)
            write_atomically(directory / LABELS_FILE, "\n".join([LABELS_HEADER, *rows, ""]).encode())
            if not (directory / METADATA_FILE).exists():
                write_atomically(directory / METADATA_FILE, (directory / CONSENT_FILE).read_bytes())
            return len(rows)

    def delete_recording(self, token: str) -> bool:
        """Delete the recording with its consent file, and return whether it existed."""
        directory = self._get_recording_directory(token)
        if not directory.exists():
            return False
        with self._lock_root_directory():
            if directory.exists():
                shutil.rmtree(directory)
        return True

    def _get_recording_directory(self, token: str) -> Path:
        return self.root_directory / self.compute_recording_code(token)

    def _require_recording(self, token: str) -> Path:
        directory = self._get_recording_directory(token)
        if not (directory / CONSENT_FILE).exists():
            raise NotFound(
                "The recording does not exist, or was withdrawn. After the person consents, start one with"
                " POST /v1/sessions/{id}/recordings."
            )
        return directory

    def _require_recording_capacity(self) -> None:
        recording_count = sum(path.is_dir() for path in self.root_directory.iterdir())
        if recording_count >= self.max_recordings:
            raise InsufficientStorage(
                f"GAZESERVE_RECORD_DIR has reached its limit of {self.max_recordings} recordings."
                " Move some to another directory."
            )

    def _require_free_space(self) -> None:
        free_bytes = shutil.disk_usage(self.root_directory).free
        if free_bytes < self.min_free_bytes:
            raise InsufficientStorage(
                f"The disk of GAZESERVE_RECORD_DIR has {free_bytes >> 20:,} MiB free,"
                f" but recording requires {self.min_free_bytes >> 20:,} MiB."
            )

    @contextmanager
    def _lock_root_directory(self) -> Iterator[None]:
        """Hold the lock, and convert an `OSError` in the block to `InsufficientStorage`."""
        try:
            self.root_directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root_directory / ".lock", timeout=LOCK_TIMEOUT_S):
                yield
        except Timeout:
            raise ServiceUnavailable(
                f"Timed out after {LOCK_TIMEOUT_S} s waiting for another process to unlock GAZESERVE_RECORD_DIR."
            ) from None
        except OSError as error:
            raise InsufficientStorage(f"GAZESERVE_RECORD_DIR cannot be written: {error.strerror}.") from None


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def _serialize_setup(context: SessionContext) -> dict[str, Any]:
    return {"screen": context.screen.model_dump(exclude_defaults=True), "mirrored": context.session.mirrored}


def _require_same_setup(directory: Path, context: SessionContext) -> None:
    metadata = json.loads((directory / CONSENT_FILE).read_bytes())
    if any(metadata.get(key) != value for key, value in _serialize_setup(context).items()):
        raise Conflict(
            "The session's screen has changed since this recording started. Restore it, or use a new session."
        )


def _read_label_rows(directory: Path) -> list[str]:
    path = directory / LABELS_FILE
    return path.read_text("utf-8").splitlines()[1:] if path.exists() else []
