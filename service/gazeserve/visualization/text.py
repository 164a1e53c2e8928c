"""Draws one line of text in any script of Unicode's Basic Multilingual Plane."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

FONT_SIZE_PX = 14  # Unifont's glyphs are bitmaps, which are sharp at this size
FONT_WEIGHT = 400
BASELINE_OFFSET_PX = 5  # below the center of a line
UNIFONT_PATH = Path(__file__).with_name("fonts") / "unifont.otf.gz"
# The Western and Central European Latin, Cyrillic, Hebrew and Arabic letters of OpenCV's font, which is more legible.
BUILTIN_FONT_PATTERN = re.compile(
    r"[ -~\xa0-\u0161\u0164-\u017e\u0400-\u045f\u05d0-\u05ea\u0621-\u063a\u0640-\u064a\u2013\u2014\u2018\u2019]*"
)


class TextRenderer:
    """Selects a font for each text. It is not thread-safe, because a `cv2.FontFace` is not."""

    def measure_width_px(self, text: str) -> int:
        """Return the width of `text`."""
        return cv2.getTextSize((0, 0), text, (0, 0), self._select_font(text), FONT_SIZE_PX, FONT_WEIGHT)[2]

    def draw_centered(self, pixels: np.ndarray, text: str, center_px: tuple[int, int], color: Sequence[int]) -> None:
        """Draw `text` into `pixels`, centered on `(x, y)`."""
        origin_px = (center_px[0] - self.measure_width_px(text) // 2, center_px[1] + BASELINE_OFFSET_PX)
        cv2.putText(pixels, text, origin_px, color, self._select_font(text), FONT_SIZE_PX, FONT_WEIGHT)

    def _select_font(self, text: str) -> cv2.FontFace:
        return self._builtin_font if BUILTIN_FONT_PATTERN.fullmatch(text) else self._unifont

    @cached_property
    def _builtin_font(self) -> cv2.FontFace:
        return cv2.FontFace("sans")

    @cached_property
    def _unifont(self) -> cv2.FontFace:
        return cv2.FontFace(str(UNIFONT_PATH))
