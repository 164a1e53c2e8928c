"""Renders the videos and images of `examples/study`. It needs the `train` extra."""

from pathlib import Path

import av
from PIL import Image, ImageDraw

from gazeserve.studies.study_file import ParticipantOptions, Stimulus, StudyFile, read_study_file
from gazeserve.training.synthetic.subject import SyntheticSubject

STUDY_DIRECTORY = Path(__file__).parent / "study"
FRAMES_PER_S = 10
IMAGE_SIZE_PX = (1060, 600)
AREA_COLORS = ("#a8d5c2", "#f4d58d", "#b8c9ea")
# The area that each participant fixates in each second after the calibration.
AREA_NAMES_BY_PARTICIPANT = {
    "p01": ["picture", "headline", "price", "tea", "coffee", "coffee"],
    "p02": ["headline", "picture", "picture", "coffee", "tea", "coffee"],
    "p03": ["picture", "picture", "headline", "coffee", "coffee", "coffee"],
}


def render_stimulus(stimulus: Stimulus) -> None:
    """Draw each area as a labeled rectangle."""
    width_px, height_px = IMAGE_SIZE_PX
    image = Image.new("RGB", IMAGE_SIZE_PX, "#faf8f4")
    canvas = ImageDraw.Draw(image)
    for area, color in zip(stimulus.areas, AREA_COLORS, strict=False):
        top_left_px = (area.x * width_px, area.y * height_px)
        bottom_right_px = ((area.x + area.width) * width_px, (area.y + area.height) * height_px)
        canvas.rounded_rectangle((top_left_px, bottom_right_px), 20, color)
        label_px = ((area.x + area.width / 2) * width_px, bottom_right_px[1] - 30)
        canvas.text(label_px, area.name.upper(), "#333", anchor="ms", font_size=44)
    image.save(STUDY_DIRECTORY / f"{stimulus.name}.png", optimize=True)


def render_participant(study_file: StudyFile, name: str, seed: int) -> None:
    """Write a video with one fixation per second, and a blink in the middle of the last one."""
    areas = {area.name: area for stimulus in study_file.stimuli for area in stimulus.areas}
    options = study_file.participants.get(name, ParticipantOptions())
    points = [(0.5, 0.5)] * round(options.offset_s)
    points += [(target.x, target.y) for target in study_file.resolve_targets(options)]
    fixated_areas = [areas[area_name] for area_name in AREA_NAMES_BY_PARTICIPANT[name]]
    points += [(area.x + area.width / 2, area.y + area.height / 2) for area in fixated_areas]
    subject = SyntheticSubject(seed, study_file.screen.geometry)
    frames = [frame for point in points for frame in [subject.render_frame(*point)] * FRAMES_PER_S]
    frames[-FRAMES_PER_S // 2] = subject.render_frame(*points[-1], eyes_closed=True)
    with av.open(STUDY_DIRECTORY / f"{name}.mp4", "w") as file:
        stream = file.add_stream("libx264", FRAMES_PER_S, {"preset": "veryfast", "crf": "19", "threads": "1"})
        stream.cctx.width, stream.cctx.height = subject.size_px
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode(None))


if __name__ == "__main__":
    example_file = read_study_file(STUDY_DIRECTORY / "study.toml")
    for example_stimulus in example_file.stimuli:
        render_stimulus(example_stimulus)
    for participant_seed, participant_name in enumerate(AREA_NAMES_BY_PARTICIPANT, 1):
        render_participant(example_file, participant_name, participant_seed)
