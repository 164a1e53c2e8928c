"""One holder of a session id sends every kind of expensive, stalled or invalid request at once.

It runs in a low-priority process of its own, as a substitute for another machine.
"""

import asyncio
import io
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pillow_heif
import uvloop
from PIL import Image

from loadtests.http_client import ConnectionPool, Endpoint

MIB = 1 << 20
PHOTOGRAPH_SIZE_PX = (8064, 6048)
CALIBRATION_TARGET_COUNT = 2000
DISTINCT_CALIBRATION_COUNT = 100  # three times what the session cache holds
REQUEST_INTERVAL_S = 0.02
RECONNECT_INTERVAL_S = 1


class Attack(NamedTuple):
    """Requests that each of `client_count` clients sends in turn, `interval_s` after the previous response."""

    requests: Sequence[bytes]
    client_count: int = 1
    interval_s: float = REQUEST_INTERVAL_S


def build_attacks(endpoint: Endpoint, session_id: str, fit_session_id: str, calibration: dict) -> dict[str, Attack]:
    """Return the attacks by name. `calibration` is valid for the first session, and the second has many targets."""

    def encode_request(method: str, path: str, body: bytes = b"", **headers: object) -> bytes:
        headers = {"Content-Length": len(body)} | {name.replace("_", "-"): value for name, value in headers.items()}
        return endpoint.encode_request(method, path, body, headers)

    def encode_frame(image: bytes, **headers: object) -> bytes:
        return encode_request("POST", f"/v1/gaze?session_id={session_id}", image, **headers)

    session_path = f"/v1/sessions/{session_id}"
    targets = calibration["targets"][:1] * CALIBRATION_TARGET_COUNT
    calibrations = [
        json.dumps(calibration | {"targets": targets, "error_mm": 10 + index / 1000}).encode()
        for index in range(DISTINCT_CALIBRATION_COUNT)
    ]
    large_images = [
        _encode_progressive_jpeg(PHOTOGRAPH_SIZE_PX, repeat_count=22),  # 32 scans, which is the limit
        _encode_gradient(PHOTOGRAPH_SIZE_PX, "PNG", compress_level=1),
        _encode_gradient(PHOTOGRAPH_SIZE_PX, "HEIF", tile_size=512, enc_params={"preset": "ultrafast"}),
    ]
    empty_clip = encode_request("POST", f"/v1/gaze/clip?session_id={session_id}", Content_Length=1024 * MIB)
    return {
        "scan_bombs": Attack([encode_frame(_encode_progressive_jpeg((5000, 5000), repeat_count=20_000))], 2),
        "large_images": Attack([encode_frame(image) for image in large_images], 4),
        "calibrations": Attack([encode_request("PUT", f"{session_path}/calibration", body) for body in calibrations]),
        "empty_clips": Attack([empty_clip], 2, RECONNECT_INTERVAL_S),
        "stalled_frames": Attack([encode_frame(bytes(32 * MIB - 1), Content_Length=32 * MIB)], 8, RECONNECT_INTERVAL_S),
        "fits": Attack([encode_request("POST", f"/v1/sessions/{fit_session_id}/calibration")]),
        "null_width": Attack([encode_request("PATCH", session_path, b'{"screen": {"width_mm": null}}')]),
        "wrong_keys": Attack([encode_request("GET", "/v1/models", Authorization=f"Bearer {key}") for key in range(99)]),
    }


def run_attacks(endpoint: Endpoint, attacks: dict[str, Attack], duration_s: float) -> None:
    """Run all `attacks` concurrently, and print each one's counts by status code to stderr."""
    os.nice(19)
    status_counts = {name: Counter() for name in attacks}

    async def run_client(name: str, attack: Attack) -> None:
        pool = ConnectionPool(endpoint)
        for request in itertools.cycle(attack.requests):
            status, _ = await pool.send_request(request)
            status_counts[name][status] += 1
            if status == 503:  # the server may not have read the whole body
                pool.close()
            await asyncio.sleep(attack.interval_s)

    async def run_clients() -> None:
        clients = [run_client(name, attack) for name, attack in attacks.items() for _ in range(attack.client_count)]
        await asyncio.wait(map(asyncio.create_task, clients), timeout=duration_s)

    uvloop.run(run_clients())
    print(f"abuse for {duration_s:g} s:", json.dumps(status_counts), file=sys.stderr)


def _encode_gradient(size_px: tuple[int, int], image_format: str, **options: object) -> bytes:
    pillow_heif.register_heif_opener()
    buffer = io.BytesIO()
    Image.linear_gradient("L").convert("RGB").resize(size_px, Image.NEAREST).save(buffer, image_format, **options)
    return buffer.getvalue()


def _encode_progressive_jpeg(size_px: tuple[int, int], repeat_count: int) -> bytes:
    """Encode a blank progressive JPEG whose last scan is repeated. Each scan is a pass over all pixels."""
    buffer = io.BytesIO()
    Image.new("RGB", size_px).save(buffer, "JPEG", progressive=True)
    jpeg = buffer.getvalue()
    return jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * repeat_count + jpeg[-2:]
