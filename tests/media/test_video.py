"""Video decoding: containers and codecs, timestamps, orientation, corrupt data, limits and subprocess failures."""

import io
import signal
import wave

import av
import cv2
import numpy as np
import psutil
import pytest

from gazeserve.errors import InvalidInput, PayloadTooLarge
from gazeserve.limits import VideoLimits
from gazeserve.media.video import InProcessVideoDecoder, SubprocessVideoDecoder, open_video_decoder
from images import encode_test_image, load_portrait
from videos import (
    FRAGMENTED_MP4_OPTIONS,
    FRAME_INTERVAL_MS,
    LIVE_WEBM_OPTIONS,
    build_long_video,
    remux_with_faststart,
    write_video,
)

pytestmark = pytest.mark.anyio

LIMITS = VideoLimits(max_duration_s=600, max_pixels=4096 * 2304, timeout_s=60)
IMAGE = cv2.resize(load_portrait(), (170, 128), interpolation=cv2.INTER_AREA)  # This width requires row padding.
FRAMES = [np.roll(IMAGE, 12 * index, axis=1) for index in range(12)]
CONSTANT_RATE_TIMES_MS = [FRAME_INTERVAL_MS * index for index in range(12)]
VARIABLE_RATE_TIMES_MS = [0, 31, 68, 99, 180, 214, 245, 400, 433, 470, 501, 533]
SAFARI_OPTIONS = FRAGMENTED_MP4_OPTIONS | {"movflags": FRAGMENTED_MP4_OPTIONS["movflags"] + "+delay_moov"}
CHROME_ENCODING = {"container": "webm", "options": LIVE_WEBM_OPTIONS, "times_ms": VARIABLE_RATE_TIMES_MS}
ENCODINGS = {
    "mp4_with_audio": {"audio_codec": "aac", "times_ms": VARIABLE_RATE_TIMES_MS},
    "iphone_hevc": {"container": "mov", "codec": "libx265", "pixel_format": "yuv420p10le", "audio_codec": "aac"},
    "safari": {"options": SAFARI_OPTIONS, "times_ms": VARIABLE_RATE_TIMES_MS},
    "chrome_vp8": CHROME_ENCODING | {"codec": "libvpx", "audio_codec": "libopus"},
    "chrome_vp9": CHROME_ENCODING | {"codec": "libvpx-vp9"},
    "mkv_with_offset": {"container": "matroska", "times_ms": [5000 + time_ms for time_ms in VARIABLE_RATE_TIMES_MS]},
    "h264_avi_with_b_frames": {"container": "avi"},
    "mpeg_ts": {"container": "mpegts", "times_ms": [5000 + time_ms for time_ms in VARIABLE_RATE_TIMES_MS]},
    "mjpeg_avi": {"container": "avi", "codec": "mjpeg", "pixel_format": "yuvj420p"},
}

WEBM_CLUSTER_ID = b"\x1f\x43\xb6\x75"
HLS_PLAYLIST = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nface.mp4\n#EXT-X-ENDLIST\n"
DASH_MANIFEST = b'<?xml version="1.0"?>\n<MPD><BaseURL>face.mp4</BaseURL></MPD>'
CHUNK_MESSAGE = "MediaRecorder chunk without its header"


async def decode_all_frames(video, decoder_class=SubprocessVideoDecoder):
    async with open_video_decoder(video, LIMITS, 5, decoder_class) as decoder:
        return [frame async for frame in decoder], decoder.errors


def assert_images_similar(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean() < 10


@pytest.mark.parametrize(
    ("transfer_characteristic", "white_level"), [pytest.param(18, 0.75, id="hlg"), pytest.param(16, 0.58, id="pq")]
)
async def test_decoder_maps_hdr_reference_white_to_white(transfer_characteristic, white_level):
    levels = np.repeat([0, 0.38, white_level], 32)  # ITU-R BT.2408: black, 18% gray and reference white
    pixels = np.broadcast_to(np.rint(255 * levels).astype(np.uint8)[:, None], (64, 96, 3)).copy()
    buffer = io.BytesIO()
    with av.open(buffer, "w", "matroska") as file:
        stream = file.add_stream("libx264", 25, width=96, height=64, pix_fmt="yuv420p10le")
        stream.cctx.color_trc = transfer_characteristic
        stream.cctx.color_primaries = 9  # BT.2020
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")), *stream.encode(None)])
    [frame], _ = await decode_all_frames(buffer.getvalue())
    assert frame.pixels[32, 16::32, 1].tolist() == pytest.approx([0, 108, 255], abs=6)


@pytest.mark.parametrize(
    ("colorspace", "color_range", "width_px"),
    [
        pytest.param(2, 0, 170, id="unspecified"),
        pytest.param(1, 1, 128, id="bt709"),
        pytest.param(5, 2, 170, id="bt601_full_range"),
        pytest.param(1, 1, 169, id="odd_width"),
    ],
)
async def test_decoder_converts_colors_like_ffmpeg(colorspace, color_range, width_px):
    buffer = io.BytesIO()
    with av.open(buffer, "w", "webm") as file:
        stream = file.add_stream("libvpx-vp9", 25, width=width_px, height=128, pix_fmt="yuv420p")
        stream.cctx.colorspace = colorspace
        stream.cctx.color_range = color_range
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(IMAGE, "rgb24")), *stream.encode(None)])
    [frame], _ = await decode_all_frames(buffer.getvalue())
    with av.open(io.BytesIO(buffer.getvalue())) as file:
        expected_pixels = next(file.decode(video=0)).to_ndarray(format="rgb24")
    np.testing.assert_array_equal(frame.pixels, expected_pixels)


def build_wav():
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(800))
    return buffer.getvalue()


def build_last_chunk(encoding, marker, preceding_bytes):
    """Return the end of a video, from `preceding_bytes` before the last occurrence of `marker`."""
    video = write_video(FRAMES, **ENCODINGS[encoding])
    return video[video.rindex(marker) - preceding_bytes :]


@pytest.mark.parametrize("encoding", ENCODINGS)
async def test_decoder_yields_all_frames_with_container_timestamps(encoding):
    frames, errors = await decode_all_frames(write_video(FRAMES, **ENCODINGS[encoding]))
    expected_times_ms = ENCODINGS[encoding].get("times_ms", CONSTANT_RATE_TIMES_MS)
    assert [frame.timestamp_ms for frame in frames] == pytest.approx(expected_times_ms)
    for frame, expected in zip(frames, FRAMES, strict=True):
        assert_images_similar(frame.pixels, expected)
    assert not errors


@pytest.mark.parametrize(
    "build_video",
    [
        pytest.param(lambda: write_video([frame[:, :160] for frame in FRAMES]), id="reused_buffers"),
        pytest.param(lambda: write_video(FRAMES[:10], "mov", display_rotation=(90, True)), id="rotated"),
        pytest.param(lambda: write_video(FRAMES, **ENCODINGS["chrome_vp8"])[:-3000], id="truncated"),
    ],
)
async def test_in_process_decoder_matches_subprocess_decoder(build_video):
    video = build_video()
    np.testing.assert_equal(await decode_all_frames(video, InProcessVideoDecoder), await decode_all_frames(video))


@pytest.mark.parametrize(("rotation_deg", "mirrored"), [(90, False), (180, False), (270, False), (0, True), (90, True)])
async def test_decoder_applies_display_matrix(rotation_deg, mirrored):
    stored = np.rot90(IMAGE[:, ::-1] if mirrored else IMAGE, -rotation_deg // 90)
    [frame], _ = await decode_all_frames(write_video([stored], "mov", display_rotation=(rotation_deg, mirrored)))
    assert_images_similar(frame.pixels, IMAGE)


async def test_decoder_downscales_4k_to_1080p():
    [frame], _ = await decode_all_frames(write_video([np.zeros((2160, 3840, 3), np.uint8)]))
    assert frame.pixels.shape == (1080, 1920, 3)


@pytest.mark.parametrize("encoding", ["faststart_mp4", "safari", "chrome_vp8", "mkv_with_offset", "mjpeg_avi"])
async def test_decoder_yields_prefix_of_truncated_file(encoding, tmp_path):
    if encoding == "faststart_mp4":
        video = remux_with_faststart(write_video(FRAMES), tmp_path)
    else:
        video = write_video(FRAMES, **ENCODINGS[encoding])
    frames, errors = await decode_all_frames(video[: len(video) * 3 // 4])
    assert 1 < len(frames) < len(FRAMES)
    assert_images_similar(frames[0].pixels, FRAMES[0])
    assert errors == {"truncated"}


async def test_decoder_skips_only_corrupt_frame():
    video = write_video(FRAMES, **ENCODINGS["mjpeg_avi"])
    start = video.index(b"\xff\xd8", len(video) // 2)
    end = video.index(b"\xff\xd9", start)
    frames, errors = await decode_all_frames(video[:start] + bytes(end - start) + video[end:])
    assert len(frames) == len(FRAMES) - 1
    assert errors == {"corrupt"}


@pytest.mark.parametrize(
    ("build_data", "expected_message"),
    [
        pytest.param(lambda: b"", "empty", id="empty"),
        pytest.param(lambda: encode_test_image(IMAGE), "still image", id="jpeg"),
        pytest.param(build_wav, "only audio", id="wav"),
        pytest.param(lambda: write_video([], audio_codec="aac"), "only audio", id="audio_mp4"),
        pytest.param(lambda: write_video([], "webm", audio_codec="libopus"), "only audio", id="audio_webm"),
        pytest.param(lambda: build_last_chunk("chrome_vp9", WEBM_CLUSTER_ID, 0), f"Got a {CHUNK_MESSAGE}", id="webm"),
        pytest.param(lambda: build_last_chunk("chrome_vp9", WEBM_CLUSTER_ID, 50), CHUNK_MESSAGE, id="unaligned_webm"),
        pytest.param(lambda: build_last_chunk("safari", b"moof", 4), f"Got a {CHUNK_MESSAGE}", id="mp4_fragment"),
        pytest.param(lambda: write_video(FRAMES)[:-2000], "truncated.*index", id="mp4_without_index"),
        pytest.param(lambda: HLS_PLAYLIST, "playlist", id="hls"),
        pytest.param(lambda: b"ffconcat version 1.0\nfile face.mp4\n", "playlist", id="ffconcat"),
        pytest.param(lambda: DASH_MANIFEST, "playlist", id="dash"),
    ],
)
async def test_decoder_identifies_invalid_data(build_data, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        await decode_all_frames(build_data())


@pytest.mark.parametrize(
    ("limit_overrides", "times_ms", "expected_message"),
    [
        pytest.param({"max_duration_s": 0.5}, VARIABLE_RATE_TIMES_MS, "too long", id="duration"),
        pytest.param({"max_duration_s": 0.1}, list(range(12)), "6 frames", id="frame_count"),
        pytest.param({"max_pixels": 20_000}, VARIABLE_RATE_TIMES_MS, "170x128", id="pixels"),
    ],
)
async def test_decoder_enforces_limits_before_first_frame(limit_overrides, times_ms, expected_message):
    video = write_video(FRAMES, "webm", "libvpx", options=LIVE_WEBM_OPTIONS, times_ms=times_ms)
    with pytest.raises(PayloadTooLarge, match=expected_message):
        async with open_video_decoder(video, LIMITS._replace(**limit_overrides)) as decoder:
            async for _ in decoder:
                pytest.fail("Expected PayloadTooLarge, got a decoded frame.")


@pytest.mark.parametrize(
    ("signal_number", "expected_error"),
    [
        pytest.param(signal.SIGSEGV, "decoder_crashed", id="crash"),
        pytest.param(signal.SIGSTOP, "decoder_hung", id="hang"),
    ],
)
async def test_decoder_reports_subprocess_failure_and_reaps_it(signal_number, expected_error):
    video = build_long_video()
    existing_children = set(psutil.Process().children())
    frame_count = 0
    async with open_video_decoder(video, LIMITS._replace(timeout_s=3), batch_size=4) as decoder:
        [decoder_process] = set(psutil.Process().children()) - existing_children
        async for _ in decoder:
            frame_count += 1
            if frame_count == 1:
                decoder_process.send_signal(signal_number)
    assert decoder.errors == {expected_error}
    assert 1 <= frame_count < decoder.expected_frame_count
    assert not decoder_process.is_running()
