"""Compares an exhibit's totals with a script's ground truth: `python -m loadtests.exhibit_simulation [MINUTES [SEED]]`.

The script has groups, passers-by, occlusions and two posters. The server is killed during a visit, and the camera
freezes under a clock overlay during another. The script does not run in real time, so the next server starts early.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

import cv2
import numpy as np

from gazeserve.client import Client, StreamGaze
from gazeserve.client.frame_encoding import encode_jpeg
from gazeserve.processes import LOOPBACK_HOST, find_free_port
from loadtests.exhibit_script import (
    HEIGHT_PX,
    POSTER_HEIGHT_PX,
    REGIONS,
    SCREEN,
    WIDTH_PX,
    ScriptedVisitor,
    draw_scene,
    generate_visitors,
)

FRAME_RATE_HZ = 4
FREEZE_FRACTION = 1 / 12  # of the script: five minutes of an hour
NOISE_STD = 3
NOISE_MARGIN_PX = 64
STARTUP_TIMEOUT_S = 300
CHECKPOINT_LEAD_S = 3  # before a group arrives, when all earlier dwells have been counted


def iter_frames(
    visitors: list[ScriptedVisitor], duration_s: float, freeze_s: tuple[float, float], rng: np.random.Generator
) -> Iterator[tuple[float, bytes, bool]]:
    """Yield each frame's time, its JPEG, and whether it is frozen. `freeze_s` is the freeze's start and end."""
    noise = rng.normal(0, NOISE_STD, (HEIGHT_PX + NOISE_MARGIN_PX, WIDTH_PX + NOISE_MARGIN_PX, 3)).astype(np.int16)
    for frame_index in range(round(duration_s * FRAME_RATE_HZ)):
        time_s = frame_index / FRAME_RATE_HZ
        is_frozen = freeze_s[0] < time_s < freeze_s[1]
        if not is_frozen:
            top_px, left_px = rng.integers(NOISE_MARGIN_PX, size=2)
            frame_noise = noise[top_px:, left_px:][:HEIGHT_PX, :WIDTH_PX]
            frame = cv2.add(draw_scene(visitors, time_s), frame_noise, dtype=cv2.CV_8U)
        frame[-16:, :96] = frame_index % 16 * 16  # the clock overlay
        yield time_s, encode_jpeg(frame), is_frozen


def count_live_posters(response: StreamGaze) -> int:
    """Return how many live faces are in the posters' part of the frame."""
    return sum(face.live and face.box.y_px + face.box.height_px / 2 < POSTER_HEIGHT_PX for face in response.faces)


def start_server(stack: ExitStack, state_directory: str, duration_s: float) -> tuple[subprocess.Popen[bytes], Client]:
    """Start a server that counts `duration_s` at any speed, and return it with a client. `stack` ends both."""
    port = find_free_port()
    command = [sys.executable, "-m", "gazeserve", "serve", "--port", str(port), "--log-level", "error"]
    command += ["--state-dir", state_directory, "--processes", "1", "--max-clock-lead-s", str(duration_s)]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
    stack.callback(process.terminate)
    return process, stack.enter_context(Client(f"http://{LOOPBACK_HOST}:{port}", retry_s=STARTUP_TIMEOUT_S))


def read_dwell_bounds_s(client: Client) -> np.ndarray:
    """Return the `(2, regions)` lower and upper bounds of the dwell times so far."""
    regions = client.attention("simulation").regions
    return np.array([(region.dwell_low_ms, region.dwell_high_ms) for region in regions]).T / 1000


def print_coverage(checkpoints: np.ndarray, group_count: int) -> None:
    """Print how often a region's interval has its true dwell time, in periods of `group_count` groups.

    `checkpoints` is `(groups + 1, 3, regions)`: the cumulative lower bounds, upper bounds and true times.
    """
    low_s, high_s, expected_s = np.diff(checkpoints[::group_count], axis=0).transpose(1, 0, 2)
    is_covered = ((low_s <= expected_s) & (expected_s <= high_s))[(expected_s > 0) | (low_s > 0)]
    relative_width = (high_s - low_s).sum() / expected_s.sum()
    print(
        f"intervals over {group_count} groups: {is_covered.sum()} of {is_covered.size} cover the truth,"
        f" at a mean width of {relative_width:.0%} of it"
    )


def run_simulation(duration_min: int = 60, seed: int = 0) -> None:
    """Stream the script to a new server, and print the expected and the reported totals."""
    duration_s = 60 * duration_min
    rng = np.random.default_rng(seed)
    visitors = generate_visitors(0, 0.6 * duration_s, rng)
    watcher_arrivals_s = [visitor.arrival_s for visitor in visitors if visitor.fixations]
    restart_s = round(watcher_arrivals_s[len(watcher_arrivals_s) // 2] + 6)
    freeze_start_s = watcher_arrivals_s[-1] + 6
    freeze_s = (freeze_start_s, freeze_start_s + max(FREEZE_FRACTION * duration_s, 30))
    visitors = [visitor for visitor in visitors if visitor.arrival_s < freeze_start_s]
    visitors += generate_visitors(freeze_s[1], duration_s, rng)
    expected_dwell_s = np.zeros(len(REGIONS))
    live_poster_count = 0
    checkpoint_times_s = {int(visitor.arrival_s) - CHECKPOINT_LEAD_S for visitor in visitors if visitor.fixations}
    checkpoints = []

    with ExitStack() as stack:
        state_directory = stack.enter_context(tempfile.TemporaryDirectory())
        first_server, client = start_server(stack, state_directory, duration_s)
        _, next_client = start_server(stack, state_directory, duration_s)
        client.put_installation("simulation", SCREEN, REGIONS)
        session_id = client.create_session(installation="simulation", mode="walk_up").id
        stream = stack.enter_context(client.stream(session_id))
        for time_s, jpeg, is_frozen in iter_frames(visitors, duration_s, freeze_s, rng):
            if time_s == restart_s:
                first_server.kill()
                first_server.wait()
                stream.close()
                client = next_client
                stream = stack.enter_context(client.stream(session_id))
            if time_s in checkpoint_times_s:
                checkpoints.append([*read_dwell_bounds_s(client), expected_dwell_s.copy()])
            live_poster_count += count_live_posters(stream.gaze(jpeg, 1000 * time_s))
            for visitor in visitors:
                fixation = visitor.get_fixation(time_s)
                if fixation and not (is_frozen or visitor.is_occluded(time_s)):
                    expected_dwell_s[fixation.region_index] += 1 / FRAME_RATE_HZ
        checkpoints.append([*read_dwell_bounds_s(client), expected_dwell_s])
        report = client.attention("simulation")

    dwell_s = np.array([region.dwell_ms / 1000 for region in report.regions])
    print(f"visitors: {report.visitors}, expected {len(visitors)}")
    print(f"watchers: {report.watchers}, expected {sum(bool(visitor.fixations) for visitor in visitors)}")
    print(f"dwell: {dwell_s.sum():.0f} s, expected {expected_dwell_s.sum():.0f} s")
    expected_shares = expected_dwell_s / expected_dwell_s.sum()
    print(f"shares: {np.round(dwell_s / dwell_s.sum(), 3)}, expected {np.round(expected_shares, 3)}")
    print(f"live posters, summed over frames: {live_poster_count}, expected 0")
    for group_count in (1, 10, len(checkpoints) - 1):
        if group_count < len(checkpoints):
            print_coverage(np.array(checkpoints), group_count)


if __name__ == "__main__":
    run_simulation(*map(int, sys.argv[1:]))
