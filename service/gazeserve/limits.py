"""Size limits for images and videos. They are separate from the decoders so that settings load without NumPy."""

from typing import NamedTuple

from gazeserve.errors import PayloadTooLarge

DEFAULT_MAX_PIXELS = 52_000_000  # Phones' 48- and 50-megapixel sensors give up to 8192x6144.
MAX_SIDE_PX = 16_384
MAX_VIDEO_PIXELS = 4096 * 2304
MAX_ANALYZED_VIDEO_PIXELS = 1920 * 1080  # Larger frames are downscaled, which bounds the memory of a clip.
MAX_FULL_LENGTH_FPS = 60  # A clip with a higher frame rate reaches `max_frames` before `max_duration_s`.


def validate_image_size(width_px: int, height_px: int, max_pixels: int) -> None:
    """Raise `PayloadTooLarge` if the image exceeds `max_pixels` or `MAX_SIDE_PX`."""
    if width_px * height_px > max_pixels or max(width_px, height_px) > MAX_SIDE_PX:
        raise PayloadTooLarge(
            f"The image is {width_px}x{height_px} pixels; "
            f"the limit is {max_pixels:,} pixels in total and {MAX_SIDE_PX:,} per side."
        )


class VideoLimits(NamedTuple):
    """Limits for decoding one video. `max_pixels` and `timeout_s` apply to each frame."""

    max_duration_s: float
    max_pixels: int
    timeout_s: float

    @property
    def max_frames(self) -> int:
        """The maximum number of frames in the video."""
        return round(self.max_duration_s * MAX_FULL_LENGTH_FPS)
