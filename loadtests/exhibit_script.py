"""A seeded script of rendered visitors at an exhibit, with its ground truth, and the frames that show it."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from matplotlib import cbook
from PIL import Image

from gazeserve.schemas.records import ScreenRegion
from gazeserve.schemas.screen import Screen
from gazeserve.training.synthetic.subject import SyntheticSubject

SCREEN = Screen(width_mm=1200, height_mm=680)
WIDTH_PX = 960
HEIGHT_PX = 540
REGIONS = [
    ScreenRegion(name=f"row {row}, column {column}", x=column / 3, y=row / 2, width=1 / 3, height=1 / 2)
    for row in range(2)
    for column in range(3)
]
REGION_PROBABILITIES = (0.35, 0.1, 0.05, 0.1, 0.25, 0.15)
TARGET_RANGE = (0.15, 0.85)  # of a region's width and height
SLOT_OFFSETS_MM = (-330, 0, 330)
SUBJECT_COUNT = 24
WALKING_SPEED_PX_PER_S = 260
SWAY_PX = 3
OCCLUSION_S = 3
POSTER_HEIGHT_PX = 150
POSTER_POSITIONS_X_PX = (280, 540)
WALL_INTENSITY = 120


@dataclass(frozen=True)
class Sprite:
    """A rendered head, and the position of its top left corner."""

    pixels: np.ndarray
    x_px: int
    y_px: int


@dataclass(frozen=True)
class ScriptedFixation:
    """A look at a point of a region. `target` is in normalized screen coordinates."""

    region_index: int
    target: tuple[float, float]
    duration_s: float


@dataclass(frozen=True)
class ScriptedVisitor:
    """Someone who walks to a slot, looks at regions and walks out. Without `fixations`, a passer-by."""

    seed: int
    slot: int
    direction: int
    """1 enters at the frame's left side, and -1 at its right side."""
    arrival_s: float
    """When they reach the slot."""
    fixations: tuple[ScriptedFixation, ...] = ()
    occlusion_s: float = math.inf

    @property
    def departure_s(self) -> float:
        """When they leave the slot."""
        return self.arrival_s + sum(fixation.duration_s for fixation in self.fixations)

    def get_fixation(self, time_s: float) -> ScriptedFixation | None:
        """Return their fixation at `time_s`, or None while they walk."""
        start_s = self.arrival_s
        for fixation in self.fixations:
            if start_s <= time_s < start_s + fixation.duration_s:
                return fixation
            start_s += fixation.duration_s
        return None

    def is_occluded(self, time_s: float) -> bool:
        """Return whether an obstacle hides their face."""
        return 0 <= time_s - self.occlusion_s < OCCLUSION_S

    def draw(self, frame: np.ndarray, time_s: float) -> None:
        """Draw their head into `frame`, if it is in view at `time_s`."""
        walked_s = min(time_s - self.arrival_s, 0) + max(time_s - self.departure_s, 0)
        offset_px = self.direction * WALKING_SPEED_PX_PER_S * walked_s
        if abs(offset_px) > WIDTH_PX:
            return
        fixation = self.get_fixation(time_s)
        target = fixation.target if fixation else (0.5 - 2.5 * self.direction, 0.5)
        sprite = render_sprite(self.seed, self.slot, target, not self.fixations)
        pixels = np.full_like(sprite.pixels, 60) if self.is_occluded(time_s) else sprite.pixels
        x_px = sprite.x_px + round(offset_px + SWAY_PX * math.sin(time_s + self.seed))
        _paste(frame, pixels, x_px, sprite.y_px)


def generate_fixation(rng: np.random.Generator) -> ScriptedFixation:
    """Return a look of 2 to 5 s at a random point of a random region."""
    region_index = int(rng.choice(len(REGIONS), p=REGION_PROBABILITIES))
    region = REGIONS[region_index]
    x_fraction, y_fraction = rng.uniform(*TARGET_RANGE, 2).tolist()
    target = (region.x + x_fraction * region.width, region.y + y_fraction * region.height)
    return ScriptedFixation(region_index, target, rng.uniform(2, 5))


def generate_visitors(start_s: float, end_s: float, rng: np.random.Generator) -> list[ScriptedVisitor]:
    """Return groups of one to three watchers, and passers-by, who all come and go between the two times."""
    visitors = []
    time_s = start_s + 5
    while time_s < end_s - 45:
        direction = int(rng.choice([-1, 1]))
        seeds = rng.permutation(SUBJECT_COUNT).tolist()
        group = []
        for slot in rng.permutation(len(SLOT_OFFSETS_MM))[: rng.choice([1, 1, 2, 3])].tolist():
            fixations = tuple(generate_fixation(rng) for _ in range(rng.integers(3, 7)))
            occlusion_s = time_s + 2 if rng.random() < 0.25 else math.inf
            group.append(ScriptedVisitor(seeds.pop(), slot, direction, time_s, fixations, occlusion_s))
        departure_s = max(visitor.departure_s for visitor in group)
        time_s = departure_s + rng.uniform(12, 18)
        visitors += group
        if rng.random() < 0.7:  # in front of the group, or after it
            passing_s = rng.choice([group[0].arrival_s + 5, departure_s + 6])
            visitors.append(ScriptedVisitor(seeds.pop(), 1, int(rng.choice([-1, 1])), passing_s))
    return visitors


def draw_scene(visitors: list[ScriptedVisitor], time_s: float) -> np.ndarray:
    """Return the noise-free RGB frame at `time_s`. An obstacle crosses the posters once a minute."""
    frame = _render_wall().copy()
    obstacle_x_px = round(time_s % 60 * 100) - 300
    _paste(frame, np.full((POSTER_HEIGHT_PX + 10, 300, 3), 70, np.uint8), obstacle_x_px, 0)
    for visitor in sorted(visitors, key=lambda visitor: not visitor.fixations):
        visitor.draw(frame, time_s)
    return frame


@cache
def render_sprite(seed: int, slot: int, target: tuple[float, float], is_near: bool) -> Sprite:
    """Render the head of a subject at `slot` who looks at `target`, in normalized screen coordinates."""
    offset_mm = SLOT_OFFSETS_MM[slot]
    subject = _create_subject(seed)
    subject.position_mm = np.array([SCREEN.geometry.camera_x_mm + offset_mm, 130, 780 if is_near else 1000])
    frame = subject.render_frame(*target)
    is_head = np.abs(frame - np.median(frame[0], axis=0)).max(axis=2) > 30
    rows = np.flatnonzero(is_head.sum(axis=1) > 10)
    columns = np.flatnonzero(is_head.sum(axis=0) > 10)
    return Sprite(frame[rows[0] : rows[-1], columns[0] : columns[-1]].copy(), int(columns[0]), int(rows[0]))


@cache
def _create_subject(seed: int) -> SyntheticSubject:
    subject = SyntheticSubject(seed, SCREEN.geometry, (WIDTH_PX, HEIGHT_PX))
    subject.environment = replace(subject.environment, background=np.full_like(subject.environment.background, 0.2))
    return subject


@cache
def _render_wall() -> np.ndarray:
    frame = np.full((HEIGHT_PX, WIDTH_PX, 3), WALL_INTENSITY, np.uint8)
    with Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as photograph:
        posters = [photograph.crop((100, 60, 420, 400)), Image.fromarray(render_sprite(99, 1, (0.5, 0.5), True).pixels)]
    for poster, x_px in zip(posters, POSTER_POSITIONS_X_PX, strict=True):
        width_px = poster.width * POSTER_HEIGHT_PX // poster.height
        _paste(frame, np.asarray(poster.resize((width_px, POSTER_HEIGHT_PX))), x_px, 5)
    return frame


def _paste(frame: np.ndarray, pixels: np.ndarray, x_px: int, y_px: int) -> None:
    left_px = max(x_px, 0)
    right_px = min(x_px + pixels.shape[1], WIDTH_PX)
    if right_px > left_px:
        frame[y_px : y_px + len(pixels), left_px:right_px] = pixels[:, left_px - x_px : right_px - x_px]
