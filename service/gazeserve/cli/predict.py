"""`gazeserve predict`: the service's responses for image and video files, without a server."""

import json
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from gazeserve.cli.options import EnhanceOption, MirroredOption, ScreenOption, parse_screen
from gazeserve.cli.settings_options import with_settings
from gazeserve.errors import GazeserveError
from gazeserve.inference.configured_engine import open_configured_engine
from gazeserve.settings import Settings


@with_settings("model", "model_dir", "cache_dir", "device", "gpu_decodes", "max_pixels", "max_clip_s", "workers")
def predict(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="JPEG, PNG, WebP, HEIC or AVIF images; MP4, MOV, WebM, MKV, AVI or MPEG-TS videos.", readable=False
        ),
    ],
    draw: Annotated[
        bool, typer.Option("--draw", help="Also draw an image's gaze ray, or a video's scan path and heat map.")
    ] = False,
    write_csv: Annotated[
        bool, typer.Option("--csv", help="Write a video's tables as CSV files instead of JSON.")
    ] = False,
    output_directory: Annotated[
        Path, typer.Option("--out-dir", file_okay=False, help="The directory for the files of --draw and --csv.")
    ] = Path(),
    screen_json: ScreenOption = "{}",
    calibration_path: Annotated[
        Path | None,
        typer.Option("--calibration", exists=True, dir_okay=False, help="A calibration that the API exported."),
    ] = None,
    max_faces: Annotated[int, typer.Option(min=1, help="Per image. In a video, one face is tracked.")] = 1,
    person: Annotated[int, typer.Option(min=1, help="Whose gaze to track in a video. 1 is the one seen longest.")] = 1,
    mirrored: MirroredOption = False,
    enhance: EnhanceOption = "auto",
    *,
    settings: Settings,
) -> None:
    """Estimate the gaze in each image or video, and print one line of JSON per file."""
    from gazeserve.cli.file_predictor import FilePredictor, create_session_context
    from gazeserve.models.registry import ModelRegistry

    registry = ModelRegistry(settings.model_dir)
    model_id = registry.resolve_model(settings.model).id
    is_version_named = "@" in (settings.model or "")
    context = create_session_context(
        model_id, parse_screen(screen_json), calibration_path, None if is_version_named else registry
    )
    build_frame = partial(context.build_frame, max_faces=max_faces, mirrored=mirrored, enhance=enhance)
    engine = open_configured_engine(registry, settings)
    predictor = FilePredictor(engine, registry, settings, context, build_frame, draw, write_csv, person)

    exit_code = 0
    for path in files:
        try:
            prediction = predictor.predict_file(path)
            fields = prediction.fields
            output_paths = _write_outputs(output_directory, path.stem, prediction.output_files)
            if output_paths:
                fields |= {"files": output_paths} if prediction.is_video else {"drawing": output_paths[0]}
        except (OSError, GazeserveError) as error:
            fields = {"error": str(error)}
            exit_code = 1
            typer.echo(f"gazeserve: {path}: {error}", err=True)
        typer.echo(json.dumps({"file": str(path)} | fields))
    raise typer.Exit(exit_code)


def _write_outputs(directory: Path, stem: str, content_by_suffix: dict[str, bytes]) -> list[str]:
    """Write each `STEM.SUFFIX` and return the paths. If one exists, all get the first number with which none does."""
    stems = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    candidates = ([directory / f"{name}.{suffix}" for suffix in content_by_suffix] for name in stems)
    paths = next(paths for paths in candidates if not any(path.exists() for path in paths))
    for path, content in zip(paths, content_by_suffix.values(), strict=True):
        directory.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
    return [str(path) for path in paths]
