"""`gazeserve simulate`: estimates the error of a screen and camera placement on synthetic visitors."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

import typer

from gazeserve.cli.extras import require_train_extra
from gazeserve.cli.options import JsonMetricsOption, PhotographsOption, ScreenOption, parse_measured_screen
from gazeserve.cli.settings_options import with_settings
from gazeserve.inference.configured_engine import open_configured_engine
from gazeserve.settings import Settings


@with_settings("model", "model_dir", "cache_dir", "device")
def simulate(
    screen_json: ScreenOption,
    distances_mm: Annotated[
        list[float], typer.Option("--distance-mm", min=200, max=10_000, help="From the screen. May be repeated.")
    ],
    eye_level_mm: Annotated[
        float, typer.Option(min=-5000, max=5000, help="The mean eye level, below the screen's top edge.")
    ],
    frame_width_px: Annotated[int, typer.Option(min=160, max=4096, help="Of the upright frame.")] = 1920,
    frame_height_px: Annotated[int, typer.Option(min=160, max=4096, help="Of the upright frame.")] = 1080,
    tilt_error_deg: Annotated[
        float,
        typer.Option("--unstated-tilt-deg", min=-30, max=30, help="The camera's upward tilt beyond that of --screen."),
    ] = 0,
    visitor_count: Annotated[
        int, typer.Option("--people", min=1, max=1000, help="Visitors, after ten who calibrate a profile.")
    ] = 30,
    photographs_directory: PhotographsOption = None,
    as_json: JsonMetricsOption = False,
    *,
    settings: Settings,
) -> None:
    """Estimate the error for a screen and camera placement, on synthetic visitors."""
    with require_train_extra():
        from gazeserve.cli.tables import print_table
        from gazeserve.models.registry import ModelRegistry
        from gazeserve.pipeline.pipeline import Pipeline
        from gazeserve.serving.cpu_allocation import count_usable_cores
        from gazeserve.training.evaluation.report import build_table
        from gazeserve.training.evaluation.simulation import (
            PROFILE_VISITOR_COUNT,
            SimulationConfig,
            evaluate_visits,
            simulate_visit,
        )
        from gazeserve.training.progress import track_progress
        from gazeserve.training.synthetic.photographs import list_photographs, load_head_models

    geometry = parse_measured_screen(screen_json).geometry
    registry = ModelRegistry(settings.model_dir)
    model_id = registry.resolve_model(settings.model).id
    pipeline = Pipeline(open_configured_engine(registry, settings), registry)
    head_models = []
    if photographs_directory:
        head_models = load_head_models(list_photographs(photographs_directory), settings.cache_dir)
    config = SimulationConfig(geometry, (frame_width_px, frame_height_px), eye_level_mm, tilt_error_deg, head_models)

    seeds = range(PROFILE_VISITOR_COUNT + visitor_count)
    metrics_by_distance = {}
    with ThreadPoolExecutor(count_usable_cores()) as executor:
        for distance_mm in distances_mm:
            pending_visits = executor.map(partial(simulate_visit, pipeline, model_id, config, distance_mm), seeds)
            visits = list(track_progress(pending_visits, "Visitors", len(seeds)))
            metrics_by_distance[f"{distance_mm:g} mm"] = evaluate_visits(visits, geometry, model_id)
    if as_json:
        typer.echo(json.dumps(metrics_by_distance, indent=2))
    else:
        metric_names = list(next(iter(metrics_by_distance.values())))
        print_table("Mean error on synthetic visitors", build_table(metrics_by_distance, metric_names))
