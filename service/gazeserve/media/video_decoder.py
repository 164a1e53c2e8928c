"""The video decoder subprocess, which isolates FFmpeg's hangs and crashes. Usage: `CONTAINER SIZE_BYTES LIMITS_JSON`.

It writes JSON lines to stdout, each with a `kind`:

- `read` requests a byte range of the file, which the parent writes to stdin. The subprocess never holds the file.
- `start` has the frame count.
- `frame` is followed by the frame's planes, as `frame_transport` describes.
- `end` has the codes of recoverable errors, and `error` has the HTTP status and detail of a fatal one.
"""

import json
import os
import sys
from typing import Any

from gazeserve.errors import GazeserveError
from gazeserve.limits import VideoLimits
from gazeserve.media.frame_transport import FramePacker
from gazeserve.media.video_reader import RangeFile, VideoReader
from gazeserve.processes import disable_core_dumps

MAX_MEMORY_BYTES = 2 << 30
NICENESS = 5  # Live frames have priority over clips.


def decode_video(container: str, size_bytes: int, limits: VideoLimits) -> None:
    """Check the video against `limits`, then decode it and send each frame to the parent."""
    reader = VideoReader(container, RangeFile(size_bytes, _request_range), limits)
    _send_message("start", frame_count=reader.count_frames())
    packer = FramePacker()
    for timestamp_ms, frame, size_px, orientation in reader.decode_frames():
        layout, planes = packer.pack_frame(frame, *size_px)
        _send_message("frame", timestamp_ms=timestamp_ms, layout=layout, orientation=orientation)
        sys.stdout.buffer.writelines(planes)
        sys.stdout.buffer.flush()
    _send_message("end", errors=sorted(reader.errors))


def _request_range(offset: int, size: int) -> bytes:
    _send_message("read", offset=offset, size=size)
    return sys.stdin.buffer.read(size)


def _send_message(kind: str, **fields: Any) -> None:
    sys.stdout.buffer.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")
    sys.stdout.buffer.flush()


def _apply_resource_limits() -> None:
    disable_core_dumps()
    if sys.platform == "linux":
        import resource

        os.nice(NICENESS)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))


if __name__ == "__main__":
    _apply_resource_limits()
    try:
        decode_video(sys.argv[1], int(sys.argv[2]), VideoLimits(*json.loads(sys.argv[3])))
    except GazeserveError as error:
        _send_message("error", status=error.status, detail=str(error))
