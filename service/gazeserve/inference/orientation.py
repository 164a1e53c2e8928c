"""Makes host pixels upright, for every engine."""

import cv2
import numpy as np

_ROTATION_FLAGS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


def orient_pixels(pixels: np.ndarray, rotation_deg: int, mirrored: bool) -> np.ndarray:
    """Rotate `pixels` clockwise by `rotation_deg`, and then mirror them if `mirrored`."""
    if rotation_deg:
        pixels = cv2.rotate(pixels, _ROTATION_FLAGS[rotation_deg])
    return cv2.flip(pixels, 1) if mirrored else pixels
