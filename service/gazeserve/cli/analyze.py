"""`gazeserve analyze`: a study's tables and report, without a server."""

from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from gazeserve.cli.options import EnhanceOption
from gazeserve.cli.settings_options import with_settings
from gazeserve.settings import Settings


@with_settings("model", "model_dir", "cache_dir", "device", "max_pixels", "max_clip_s", "processes")
def analyze(
    study_path: Annotated[
        Path,
        typer.Argument(metavar="STUDY", exists=True, help="A directory of videos with a study.toml, or that file."),
    ],
    output_directory: Annotated[
        Path, typer.Option("--out-dir", file_okay=False, help="The directory for the results. A rerun resumes in it.")
    ],
    renders_overlay: Annotated[
        bool, typer.Option("--overlay", help="Also render each participant's gaze over the stimuli as a video.")
    ] = False,
    enhance: EnhanceOption = "auto",
    *,
    settings: Settings,
) -> None:
    """Calibrate and analyze each participant's video, and write CSV tables and an HTML report."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from gazeserve.models.registry import ModelRegistry
    from gazeserve.studies.cache import ResultCache
    from gazeserve.studies.outputs import OUTPUT_NAMES, REPORT_FILE, write_outputs
    from gazeserve.studies.study import Participant, read_study
    from gazeserve.studies.workers import AnalysisConfig, analyze_participants

    study = read_study(study_path)
    registry = ModelRegistry(settings.model_dir)
    model = registry.resolve_model(settings.model)
    ccln = registry.cclns.get(model.id)
    analysis_key = f"{model.id} {model.manifest.sha256} {ccln and ccln.manifest.sha256} {enhance}"
    cache = ResultCache(study, output_directory, analysis_key)
    cache.claim_output_directory(OUTPUT_NAMES)
    config = AnalysisConfig(cache, model.id, enhance, renders_overlay)
    pending = [participant for participant in study.participants if not config.is_complete(participant)]
    total_count = len(study.participants)
    cached_count = total_count - len(pending)

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"Videos: {total_count}, of which {cached_count} are already analyzed.")
    errors_by_name: dict[str, str] = {}
    finished_counts = count(cached_count + 1)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task_id = progress.add_task("Analyzing", total=total_count)

        def report_progress(finished_count: float) -> None:
            progress.update(task_id, completed=cached_count + finished_count)

        def report_finish(participant: Participant, error: str | None) -> None:
            outcome = "failed" if error else "done"
            console.print(f"[{next(finished_counts)}/{total_count}] {participant.name}: {outcome}")
            if error:
                errors_by_name[participant.name] = error

        analyze_participants(config, settings, pending, report_progress, report_finish)

    quality_rows = write_outputs(cache, errors_by_name)
    cache.delete_stale_files()
    for row in quality_rows:
        if row["notes"]:
            console.print(f"gazeserve: {row['participant']}: {row['notes']}")
    typer.echo(output_directory / REPORT_FILE)
    raise typer.Exit(any(row["status"] == "failed" for row in quality_rows))
