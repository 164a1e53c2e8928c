"""`gazeserve render`: labeled recordings of synthetic subjects."""

from pathlib import Path
from typing import Annotated

import typer

from gazeserve.cli.extras import require_train_extra
from gazeserve.cli.options import PhotographsOption, ScreenOption, SeedOption, parse_measured_screen
from gazeserve.cli.settings_options import with_settings
from gazeserve.settings import Settings


@with_settings("cache_dir")
def render(
    output_directory: Annotated[
        Path, typer.Argument(metavar="OUT", file_okay=False, help="Gets one subdirectory per subject.")
    ],
    subject_count: Annotated[int, typer.Option("--people", min=1, max=100_000, help="Subjects to render.")] = 12,
    fixation_count: Annotated[
        int, typer.Option("--looks", min=1, help="Targets per subject, after 13 calibration targets.")
    ] = 100,
    frames_per_fixation: Annotated[
        int, typer.Option("--frames-per-look", min=1, help="Frames per target. More than one gives data for clips.")
    ] = 1,
    screen_json: ScreenOption = '{"width_mm": 530, "height_mm": 300}',
    distance_mm: Annotated[float, typer.Option(min=300, max=1500, help="From the camera.")] = 600,
    randomize_conditions: Annotated[
        bool, typer.Option("--varied", help="Randomize each subject's lighting, webcam and glasses.")
    ] = False,
    photographs_directory: PhotographsOption = None,
    seed: SeedOption = 0,
    *,
    settings: Settings,
) -> None:
    """Write recordings of synthetic subjects, to try training and evaluation without real data."""
    with require_train_extra():
        from gazeserve.serving.cpu_allocation import count_usable_cores
        from gazeserve.training.synthetic.photographs import list_photographs, load_head_models
        from gazeserve.training.synthetic.recordings import SyntheticDatasetConfig, render_dataset

    screen = parse_measured_screen(screen_json)
    head_models = []
    if photographs_directory:
        head_models = load_head_models(list_photographs(photographs_directory), settings.cache_dir)
    config = SyntheticDatasetConfig(
        screen,
        subject_count,
        fixation_count,
        seed,
        frames_per_fixation,
        distance_mm=distance_mm,
        randomize_conditions=randomize_conditions,
        head_models=head_models,
    )
    render_dataset(config, output_directory, count_usable_cores())
    typer.echo(output_directory)
