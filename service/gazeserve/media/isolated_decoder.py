"""Decodes an image in a child process, which has limits on its CPU time and memory.

HEIC and AVIF embed video bitstreams, so no check of the header bounds the work of decoding them. For a large PNG or
WebP, Pillow holds the GIL for hundreds of milliseconds.

The child reads the file from stdin. It writes a line of JSON to stdout, followed by the RGB pixels if it succeeds.
"""

import io
import json
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress

from PIL import Image, ImageOps

from gazeserve.errors import DeadlineExceeded, GazeserveError, InvalidInput, PayloadTooLarge
from gazeserve.limits import validate_image_size
from gazeserve.processes import disable_core_dumps

MAX_CPU_TIME_S = 15  # not elapsed time, so that a busy server does not reject a valid photograph
HANG_TIMEOUT_S = 300
BASE_MEMORY_BYTES = 512 << 20
MEMORY_BYTES_PER_PIXEL = 20  # 10-bit planes, their RGB conversion, and a rotated copy
STRIP_PIXELS = 1 << 20


def decode_in_child_process(data: bytes, max_pixels: int) -> tuple[memoryview, int, int]:
    """Return the primary image's upright 8-bit RGB pixels in row-major order, its width and its height.

    Raises `InvalidInput` for corrupt data, and `PayloadTooLarge` above `max_pixels` or `MAX_CPU_TIME_S`.
    """
    command = [sys.executable, "-P", "-m", __name__, str(max_pixels), str(MAX_CPU_TIME_S)]
    try:
        result = subprocess.run(
            command, input=data, stdout=subprocess.PIPE, timeout=HANG_TIMEOUT_S, process_group=0, check=True
        )
    except subprocess.TimeoutExpired:
        raise DeadlineExceeded(f"The image was not decoded within {HANG_TIMEOUT_S} s.") from None
    except subprocess.CalledProcessError as error:
        if sys.platform != "win32" and error.returncode == -signal.SIGXCPU:
            raise PayloadTooLarge(
                f"Decoding the image exceeds the limit of {MAX_CPU_TIME_S} s of CPU time. Convert it to JPEG."
            ) from None
        raise InvalidInput(f"The image decoder exited with status {error.returncode}.") from None
    header_end = result.stdout.index(b"\n")
    header = json.loads(result.stdout[:header_end])
    if "detail" in header:
        raise (PayloadTooLarge if header["status"] == PayloadTooLarge.status else InvalidInput)(header["detail"])
    return memoryview(result.stdout)[header_end + 1 :], header["width_px"], header["height_px"]


def iter_rgb_strips(image: Image.Image) -> Iterator[Image.Image]:
    """Convert `image` to 8-bit RGB in horizontal strips, so that no step copies a whole large image."""
    row_count = max(1, STRIP_PIXELS // image.width)
    for top_px in range(0, image.height, row_count):
        bottom_px = min(top_px + row_count, image.height)
        strip = image.crop((0, top_px, image.width, bottom_px)) if row_count < image.height else image
        if strip.mode.startswith("I"):  # 16-bit grayscale, which Pillow would clip instead of scaling.
            strip = strip.point(lambda value: value / 256)
        yield strip if strip.mode == "RGB" else strip.convert("RGB")


def _limit_resources(max_pixels: int, max_cpu_time_s: int) -> None:
    disable_core_dumps()
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CPU: max_cpu_time_s}
        if sys.platform == "linux":
            limits[resource.RLIMIT_AS] = BASE_MEMORY_BYTES + MEMORY_BYTES_PER_PIXEL * max_pixels
        for kind, soft_limit in limits.items():
            with suppress(ValueError):  # the inherited hard limit is lower
                resource.setrlimit(kind, (soft_limit, resource.getrlimit(kind)[1]))


def _write_header(**fields: object) -> None:
    sys.stdout.buffer.write(json.dumps(fields).encode() + b"\n")


def _run_decoder(max_pixels: int, max_cpu_time_s: int) -> None:
    # Only the child loads the codecs.
    import pillow_heif
    from PIL import AvifImagePlugin

    pillow_heif.register_heif_opener(decode_threads=1, thumbnails=False, depth_images=False, aux_images=False)
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    Image.MAX_IMAGE_PIXELS = None  # `validate_image_size` applies the limit
    warnings.simplefilter("ignore")  # about the image's metadata
    _limit_resources(max_pixels, max_cpu_time_s)
    try:
        image = Image.open(io.BytesIO(sys.stdin.buffer.read()), formats=["PNG", "WEBP", "AVIF", "HEIF"])
        validate_image_size(*image.size, max_pixels)
        ImageOps.exif_transpose(image, in_place=True)
        validate_image_size(*image.size, max_pixels)  # the bitstream's size may differ from the header's
    except GazeserveError as error:
        _write_header(status=error.status, detail=str(error))
        return
    except Exception as error:  # The codecs raise many exception types.
        cause = "its header cannot be read" if isinstance(error, Image.UnidentifiedImageError) else str(error).strip()
        _write_header(status=InvalidInput.status, detail=f"The image is truncated or corrupt: {cause}")
        return
    _write_header(width_px=image.width, height_px=image.height)
    for strip in iter_rgb_strips(image):
        sys.stdout.buffer.write(strip.tobytes())


if __name__ == "__main__":
    _run_decoder(*map(int, sys.argv[1:]))
