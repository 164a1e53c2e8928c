"""Positions the image of a cropped frame in its whole frame, so that later stages work in whole-frame coordinates."""

from gazeserve.errors import GazeserveError, InvalidInput
from gazeserve.inference.engine import ImagePyramid
from gazeserve.pipeline.types import Frame


def position_crop(frame: Frame, image: ImagePyramid | GazeserveError) -> ImagePyramid | GazeserveError:
    """Apply `frame.crop`, if any, to the loaded `image`. Return an error if their sizes disagree."""
    if frame.crop is None or isinstance(image, GazeserveError):
        return image
    crop = frame.crop.to_upright(frame.rotation_deg, frame.mirrored)
    expected_width_px = crop.width_px // crop.downscale
    expected_height_px = crop.height_px // crop.downscale
    if (image.width_px, image.height_px) != (expected_width_px, expected_height_px):
        return InvalidInput(
            f"crop: expected an upright image of {expected_width_px}x{expected_height_px} pixels, "
            f"got {image.width_px}x{image.height_px}."
        )
    image.crop = crop
    image.width_px, image.height_px = crop.frame_size_px
    return image
