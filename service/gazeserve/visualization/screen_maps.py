"""Draws scan paths, heat maps and attention maps as PNG.

Points are in normalized screen coordinates. `aspect` is the screen's width divided by its height.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from gazeserve.eye_movements.fixations import Fixation
from gazeserve.eye_movements.screen_blocks import BLOCK_CENTERS, BLOCK_HALF_SIZES
from gazeserve.schemas.records import ScreenRegion
from gazeserve.visualization.text import TextRenderer

SCREEN_PX = 1100  # the longer side
MARGIN_PX = 90  # shows gaze points slightly off the screen
MAX_OFF_SCREEN_PX = 0.7 * MARGIN_PX
BACKGROUND_BGR = (232, 232, 232)
SCREEN_BGR = (255, 255, 255)
GRID_BGR = (205, 205, 205)
PATH_BGR = (150, 150, 150)
FOREGROUND_BGR = (40, 40, 40)
RADIUS_PX_AT_1_S = 30
MAX_RADIUS_PX = 70
MAX_NUMBERED_FIXATIONS = 150
HEAT_SIGMA_PX = 24
LINE_HEIGHT_PX = 20
LABEL_PADDING_PX = 8
ARTWORK_HEAT_ALPHA = 0.7
MIN_ATTENTION_WIDTH_PX = 480  # fits the caption


class _ScreenCanvas:
    """A BGR image of the screen's outline with a margin and, optionally, the numbered block grid."""

    def __init__(self, aspect: float, show_blocks: bool = True) -> None:
        self._text_renderer = TextRenderer()
        self.screen_px = np.array([min(aspect, 1), min(1 / aspect, 1)]) * SCREEN_PX
        width_px, height_px = (self.screen_px + 2 * MARGIN_PX).astype(int)
        self.pixels = np.full((height_px, width_px, 3), BACKGROUND_BGR, np.uint8)
        top_left_px = self.to_pixel((0, 0))
        bottom_right_px = self.to_pixel((1, 1))
        cv2.rectangle(self.pixels, top_left_px, bottom_right_px, SCREEN_BGR, cv2.FILLED)
        if show_blocks:
            self._draw_block_grid()
        cv2.rectangle(self.pixels, top_left_px, bottom_right_px, FOREGROUND_BGR, 2)

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        """Convert `points`, (..., 2), to integer pixel coordinates, clamped to the margin."""
        points_px: np.ndarray = (points * self.screen_px).clip(-MAX_OFF_SCREEN_PX, self.screen_px + MAX_OFF_SCREEN_PX)
        return np.rint(points_px + MARGIN_PX).astype(int)

    def to_pixel(self, point: Sequence[float] | np.ndarray) -> tuple[int, int]:
        x_px, y_px = self.to_pixels(np.array(point)).tolist()
        return x_px, y_px

    def draw_text(self, text: str, center_px: tuple[int, int], color: Sequence[int]) -> None:
        self._text_renderer.draw_centered(self.pixels, text, center_px, color)

    def draw_label(self, text: str, top_left_px: tuple[int, int], max_width_px: int) -> None:
        """Draw `text` on a white background, truncated to `max_width_px`."""
        while len(text) > 3 and self._text_renderer.measure_width_px(text) + LABEL_PADDING_PX > max_width_px:
            text = text.removesuffix("..")[:-1] + ".."
        left_px, top_px = top_left_px
        width_px = self._text_renderer.measure_width_px(text) + LABEL_PADDING_PX
        cv2.rectangle(self.pixels, (left_px, top_px, width_px, LINE_HEIGHT_PX), SCREEN_BGR, cv2.FILLED)
        self.draw_text(text, (left_px + width_px // 2, top_px + LINE_HEIGHT_PX // 2), FOREGROUND_BGR)

    def encode_png(self, *caption_lines: str) -> bytes:
        """Draw `caption_lines` in the bottom margin, and encode the canvas."""
        height_px, width_px, _ = self.pixels.shape
        for index, line in enumerate(reversed(caption_lines)):
            self.draw_text(line, (width_px // 2, height_px - 12 - index * LINE_HEIGHT_PX), FOREGROUND_BGR)
        return cv2.imencode(".png", self.pixels)[1].tobytes()

    def _draw_block_grid(self) -> None:
        for block_index, (center, half_size) in enumerate(zip(BLOCK_CENTERS, BLOCK_HALF_SIZES, strict=True)):
            left_px, top_px = self.to_pixel(center - half_size)
            cv2.rectangle(self.pixels, (left_px, top_px), self.to_pixel(center + half_size), GRID_BGR)
            self.draw_text(str(block_index), (left_px + 14, top_px + 12), GRID_BGR)


def blend_density(pixels: np.ndarray, density: np.ndarray, max_alpha: float = 0.9) -> np.ndarray:
    """Alpha-blend `density`, one value per pixel, over the BGR `pixels`, through the reversed inferno color map."""
    normalized = density / (density.max() or 1)
    colors = cv2.applyColorMap((230 * (1 - normalized)).astype(np.uint8), cv2.COLORMAP_INFERNO)
    alpha = max_alpha * np.minimum(5 * normalized, 1)[..., None]
    return np.asarray(alpha * colors + (1 - alpha) * pixels, np.uint8)


def draw_scan_path(points: np.ndarray, fixations: Sequence[Fixation], aspect: float) -> bytes:
    """Draw `points`, (frames, 2), as a polyline with gaps at NaN, and `fixations` as circles with area by duration."""
    canvas = _ScreenCanvas(aspect)
    has_point = ~np.isnan(points[:, 0])
    points_px = canvas.to_pixels(np.nan_to_num(points))
    segments_px = np.stack([points_px[:-1], points_px[1:]], axis=1)[has_point[:-1] & has_point[1:]]
    cv2.polylines(canvas.pixels, list(segments_px.astype(np.int32)), False, PATH_BGR, 1, cv2.LINE_AA)
    color_indices = np.linspace(0, 190, len(fixations) + 1).astype(np.uint8)
    colors = cv2.applyColorMap(color_indices, cv2.COLORMAP_VIRIDIS).reshape(-1, 3).tolist()
    for number, (fixation, color) in enumerate(zip(fixations, colors, strict=False), 1):
        center_px = canvas.to_pixel((fixation.x, fixation.y))
        radius_px = round(min(RADIUS_PX_AT_1_S * math.sqrt(fixation.duration_ms / 1000), MAX_RADIUS_PX))
        cv2.circle(canvas.pixels, center_px, radius_px + 1, SCREEN_BGR, cv2.FILLED, cv2.LINE_AA)
        cv2.circle(canvas.pixels, center_px, radius_px, color, cv2.FILLED, cv2.LINE_AA)
        if len(fixations) <= MAX_NUMBERED_FIXATIONS:
            canvas.draw_text(str(number), center_px, SCREEN_BGR)
    return canvas.encode_png(f"Fixations: {len(fixations)}, from purple to green. Area shows duration.")


def draw_heat_map(points: np.ndarray, durations_ms: np.ndarray, aspect: float) -> bytes:
    """Draw a Gaussian kernel density estimate of `points`, (N, 2), weighted by `durations_ms`, (N,)."""
    canvas = _ScreenCanvas(aspect)
    histogram_ms = np.zeros(canvas.pixels.shape[:2], np.float32)
    columns, rows = canvas.to_pixels(points).T
    np.add.at(histogram_ms, (rows, columns), durations_ms)
    canvas.pixels = blend_density(
        canvas.pixels, cv2.GaussianBlur(histogram_ms, (0, 0), HEAT_SIGMA_PX, borderType=cv2.BORDER_CONSTANT)
    )
    return canvas.encode_png(f"Gaze over {durations_ms.sum() / 1000:.1f} s. Darker is longer.")


def draw_attention_map(
    heat_ms: np.ndarray,
    aspect: float,
    regions: Sequence[tuple[ScreenRegion, str]],
    title: str,
    caption: Sequence[str],
    artwork: np.ndarray | None = None,
) -> bytes:
    """Draw the grid `heat_ms`, (rows, columns), over the RGB `artwork`, and outline each annotated region."""
    canvas = _ScreenCanvas(aspect, show_blocks=False)
    left_px, top_px = canvas.to_pixel((0, 0))
    right_px, bottom_px = canvas.to_pixel((1, 1))
    size_px = (right_px - left_px, bottom_px - top_px)
    if min(size_px) > 0:
        blurred_ms = cv2.GaussianBlur(heat_ms.astype(np.float32), (0, 0), 0.7)
        upsampled_ms = cv2.resize(blurred_ms, size_px, interpolation=cv2.INTER_CUBIC)
        density = np.zeros(canvas.pixels.shape[:2], np.float32)
        density[top_px:bottom_px, left_px:right_px] = upsampled_ms.clip(min=0)
        if artwork is None:
            canvas.pixels = blend_density(canvas.pixels, density)
        else:
            _draw_artwork(canvas.pixels[top_px:bottom_px, left_px:right_px], artwork)
            canvas.pixels = blend_density(canvas.pixels, density, ARTWORK_HEAT_ALPHA)
    for number, (region, annotation) in enumerate(regions, 1):
        _draw_region(canvas, region, [f"{number}. {' '.join(region.name.split())}", annotation])
    padding_px = max(MIN_ATTENTION_WIDTH_PX - canvas.pixels.shape[1], 0) // 2
    canvas.pixels = cv2.copyMakeBorder(canvas.pixels, 0, 0, padding_px, padding_px, cv2.BORDER_REPLICATE)
    canvas.draw_text(title, (canvas.pixels.shape[1] // 2, MARGIN_PX // 2), FOREGROUND_BGR)
    return canvas.encode_png(*caption)


def _draw_artwork(screen_pixels: np.ndarray, artwork: np.ndarray) -> None:
    """Scale the RGB `artwork` to fit the BGR `screen_pixels`, and center it there, as the exhibit page does."""
    screen_shape = np.array(screen_pixels.shape[:2])
    scale = (screen_shape / artwork.shape[:2]).min()
    height_px, width_px = np.maximum(np.multiply(artwork.shape[:2], scale).astype(int), 1)
    top_px, left_px = (screen_shape - (height_px, width_px)) // 2
    resized = cv2.resize(artwork, (width_px, height_px), interpolation=cv2.INTER_AREA)
    screen_pixels[top_px : top_px + height_px, left_px : left_px + width_px] = resized[..., ::-1]


def _draw_region(canvas: _ScreenCanvas, region: ScreenRegion, label_lines: Sequence[str]) -> None:
    left_px, top_px = canvas.to_pixel((region.x, region.y))
    right_px, bottom_px = canvas.to_pixel((region.x + region.width, region.y + region.height))
    for color, thickness_px in ((SCREEN_BGR, 3), (FOREGROUND_BGR, 1)):
        cv2.rectangle(canvas.pixels, (left_px, top_px), (right_px, bottom_px), color, thickness_px)
    max_line_count = max((bottom_px - top_px) // (2 * LINE_HEIGHT_PX), 1)
    for index, line in enumerate(label_lines[:max_line_count]):
        canvas.draw_label(line, (left_px + 2, top_px + 2 + index * LINE_HEIGHT_PX), right_px - left_px - 4)
