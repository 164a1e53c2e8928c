"""Detects a video's container format from its signature. FFmpeg never probes, so it never follows a playlist."""

import mmap
import re
from pathlib import Path

from gazeserve.errors import InvalidInput
from gazeserve.media.image_structure import HEIF_SIGNATURE_PATTERN

VideoBuffer = bytes | bytearray | mmap.mmap

HEADER_BYTES = 256
MAX_BOXES = 200_000
TRANSPORT_PACKET_BYTES = (188, 192)
AUDIO_ONLY_MESSAGE = "Expected a video track, got a file with only audio."

_STILL_IMAGE_SIGNATURE = rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|" + HEIF_SIGNATURE_PATTERN.pattern
_DEMUXER_SIGNATURES = {
    "mov": rb"....(ftyp|moov|mdat|wide|free|skip)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "mpegts": rb"\x47.{187}\x47|.{4}\x47.{191}\x47",  # the sync bytes of two packets; AVCHD prefixes each by 4 bytes
}
_CHUNK_REMEDY = "Only a recording's first chunk has the header: join all of them in order, as new Blob(chunks) does."
_ERROR_MESSAGES_BY_SIGNATURE = {
    rb"\Z": "The video is empty. In a browser, wait for MediaRecorder's stop event before you send its chunks.",
    _STILL_IMAGE_SIGNATURE: "Expected a video, got a still image. Send it to /v1/gaze.",
    rb"(?i)(\xef\xbb\xbf)?\s*(#EXTM3U|ffconcat|file\s|\[playlist]|v=0\s|(<\?xml.*)?<(MPD|smil|asx|playlist))": (
        "Expected a video, got a playlist. The service never opens referenced files or URLs. Send the video itself."
    ),
    rb"RIFF....WAVE|ID3|fLaC|OggS.*(OpusHead|vorbis)|FORM....AIF|caff|\xff[\xf1\xf3\xf9\xfb]": AUDIO_ONLY_MESSAGE,
    rb".{0,8}\x43\xb6\x75|....(moof|styp|sidx)": f"Got a MediaRecorder chunk without its header. {_CHUNK_REMEDY}",
}


def detect_container(video: VideoBuffer) -> str | None:
    """Return the name of the FFmpeg demuxer for `video`, or None if it is not a supported video."""
    if _has_signature(video, _STILL_IMAGE_SIGNATURE):
        return None
    return next((name for name, signature in _DEMUXER_SIGNATURES.items() if _has_signature(video, signature)), None)


def require_container(video: VideoBuffer) -> str:
    """Return the name of the FFmpeg demuxer for `video`, or raise `InvalidInput` naming what the data is instead."""
    if container := detect_container(video):
        return container
    for signature, message in _ERROR_MESSAGES_BY_SIGNATURE.items():
        if _has_signature(video, signature):
            raise InvalidInput(message)
    raise InvalidInput(
        f"Not a video: expected MP4, MOV, WebM, MKV, AVI or MPEG-TS, got data that starts with "
        f"{bytes(video[:12])!r}. It may be a MediaRecorder chunk without its header. {_CHUNK_REMEDY}"
    )


def is_truncated(video: VideoBuffer) -> bool:
    """Return whether the last box, chunk or packet extends past the end of `video`. FFmpeg may not report this."""
    container = "mov" if HEIF_SIGNATURE_PATTERN.match(video) else detect_container(video)  # HEIF has the same boxes
    if container == "mpegts":
        return all(len(video) % packet_bytes for packet_bytes in TRANSPORT_PACKET_BYTES)
    offset = 0
    for _ in range(MAX_BOXES):
        header = video[offset : offset + 16]
        if container == "avi" and header[:4] == b"RIFF":
            box_bytes = int.from_bytes(header[4:8], "little") + 8
        elif container == "mov" and header[4:8].isalpha():
            box_bytes = int.from_bytes(header[:4])
            if box_bytes == 1:  # A 64-bit size follows the box type.
                box_bytes = int.from_bytes(header[8:])
        else:  # The end of the file, or a trailer that some phones append.
            break
        if box_bytes < 8:  # The box extends to the end of the file.
            break
        offset += box_bytes
    return offset > len(video)


def map_file(path: Path) -> VideoBuffer:
    """Memory-map `path`, so that a long video is not read at once. A pipe, whose size is 0, is read instead."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else file.read()


def _has_signature(video: VideoBuffer, signature: bytes) -> bool:
    return re.match(signature, video[:HEADER_BYTES], re.DOTALL) is not None
