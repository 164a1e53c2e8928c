"""`gazeserve rebuild`, `rebuild-ccln` and `rebuild-enhancer`: reproduce the built-in weights from a seed."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gazeserve.cli.extras import require_train_extra
from gazeserve.cli.options import (
    BUILTIN_PHOTOGRAPHS_CREDIT,
    DEFAULT_WORK_DIR,
    LONDON_SET_CITATION,
    LONDON_SET_CREDIT,
    CreditOption,
    PhotographsOption,
    SeedOption,
    StepCountOption,
    VersionOption,
    WorkDirOption,
)
from gazeserve.cli.settings_options import with_settings
from gazeserve.settings import Settings

DEFAULT_STEP_COUNT = 4000
GAZE_LEARNING_RATE = 2e-3
ENHANCER_FEATURE_MODEL = "binocular@1"
ENHANCER_CREDIT = (
    f"Photographs: {LONDON_SET_CITATION} "
    "Videos: intel-iot-devkit/sample-videos, CC BY 4.0. Changed: cut into patches, darkened, and used for renders."
)


def _define_store_argument(subdirectory: str) -> Any:
    return typer.Argument(metavar="OUT", file_okay=False, help=f"A model store. The result goes in {subdirectory}.")


@with_settings("cache_dir", "device")
def rebuild(
    store_directory: Annotated[Path, _define_store_argument("NAME/VERSION")],
    photographs_directories: Annotated[
        list[Path] | None,
        typer.Option(
            "--faces",
            exists=True,
            file_okay=False,
            help="Photographs of people who look into the camera. May be repeated. Default: procedural heads.",
        ),
    ] = None,
    credit: CreditOption = BUILTIN_PHOTOGRAPHS_CREDIT,
    name: str = "binocular",
    version: VersionOption = None,
    subject_count: Annotated[int, typer.Option("--people", min=8, help="Subjects to render, 32 frames each.")] = 3000,
    epochs: Annotated[int, typer.Option(min=1)] = 20,
    subjects_per_batch: Annotated[int, typer.Option("--batch-size", min=2, help="Subjects in each step.")] = 12,
    loss: Literal["ensemble", "plain"] = "ensemble",
    warm_start: Annotated[bool, typer.Option(help="Start from the weights of binocular@1.")] = True,
    seed: SeedOption = 0,
    work_dir: WorkDirOption = DEFAULT_WORK_DIR,
    *,
    settings: Settings,
) -> None:
    """Render synthetic subjects and pretrain the gaze network on them. Rerun it to resume."""
    with require_train_extra():
        from gazeserve.inference.factory import should_use_cuda
        from gazeserve.models.manifest import validate_model_name
        from gazeserve.serving.cpu_allocation import count_usable_cores
        from gazeserve.training.loop import TrainingSchedule
        from gazeserve.training.pretrain.workflow import PretrainConfig, pretrain_gaze_model
        from gazeserve.training.publishing import find_free_version_directory

    output_directory = find_free_version_directory(store_directory, validate_model_name(name), version)
    photographs = tuple(path for directory in photographs_directories or () for path in _list_photographs(directory))
    schedule = TrainingSchedule(epochs, seed, loss, learning_rate=GAZE_LEARNING_RATE)
    credit = credit if photographs else ""
    config = PretrainConfig(photographs, credit, subject_count, subjects_per_batch, schedule, warm_start)
    device = "cuda" if should_use_cuda(settings.device) else "cpu"
    entry = pretrain_gaze_model(config, output_directory, work_dir, settings.cache_dir, count_usable_cores(), device)
    typer.echo(entry.directory)


@with_settings("model", "model_dir", "cache_dir", "processes")
def rebuild_ccln(
    store_directory: Annotated[Path, _define_store_argument("NAME/VERSION/ccln")],
    photographs_directory: PhotographsOption = None,
    credit: CreditOption = LONDON_SET_CREDIT,
    subject_count: Annotated[
        int, typer.Option("--people", min=4, help="Subjects to render, one sequence each, plus 40% for validation.")
    ] = 200,
    step_count: StepCountOption = DEFAULT_STEP_COUNT,
    seed: SeedOption = 0,
    work_dir: WorkDirOption = DEFAULT_WORK_DIR,
    *,
    settings: Settings,
) -> None:
    """Render sequences, train the clip network (CCLN) for a frame model, and evaluate it on unseen subjects."""
    with require_train_extra():
        from gazeserve.cli.tables import print_table
        from gazeserve.models.ccln_manifest import CCLN_DIRECTORY_NAME
        from gazeserve.models.registry import ModelRegistry
        from gazeserve.serving.cpu_allocation import count_usable_cores
        from gazeserve.training.ccln.workflow import CclnTrainingConfig, build_ccln

    model = ModelRegistry(settings.model_dir).resolve_model(settings.model)
    output_directory = store_directory / model.manifest.name / str(model.manifest.version) / CCLN_DIRECTORY_NAME
    photographs = _list_photographs(photographs_directory)
    config = CclnTrainingConfig(photographs, credit if photographs else "", subject_count, step_count, seed)
    process_count = settings.processes or count_usable_cores()
    manifest = build_ccln(config, model, output_directory, work_dir, settings, process_count)

    validation: dict[str, Any] = manifest.measured
    header = ["", *(name.replace("_", " ") for name in validation["methods"]["CCLN"])]
    rows = [[method, *map("{:.3f}".format, metrics.values())] for method, metrics in validation["methods"].items()]
    print_table(f"{validation['people']} synthetic subjects held out from training", [header, *rows])
    typer.echo(output_directory)


@with_settings("model", "model_dir", "cache_dir")
def rebuild_enhancer(
    store_directory: Annotated[Path, _define_store_argument("enlighten/VERSION")],
    photographs_directory: PhotographsOption = None,
    video_paths: Annotated[
        list[Path] | None,
        typer.Option("--video", exists=True, dir_okay=False, help="A well-lit video. May be repeated."),
    ] = None,
    credit: CreditOption = ENHANCER_CREDIT,
    version: VersionOption = None,
    subject_count: Annotated[int, typer.Option("--people", min=8, help="Subjects to render.")] = 200,
    step_count: StepCountOption = DEFAULT_STEP_COUNT,
    seed: SeedOption = 0,
    work_dir: WorkDirOption = DEFAULT_WORK_DIR,
    *,
    settings: Settings,
) -> None:
    """Train the low-light enhancer on unpaired images. Rerun it to resume."""
    with require_train_extra():
        from gazeserve.models.enhancer_manifest import ENHANCER_NAME
        from gazeserve.models.registry import ModelRegistry
        from gazeserve.training.enhancer.workflow import EnhancerTrainingConfig, build_enhancer
        from gazeserve.training.publishing import find_free_version_directory

    output_directory = find_free_version_directory(store_directory, ENHANCER_NAME, version)
    model = ModelRegistry(settings.model_dir).resolve_model(settings.model or ENHANCER_FEATURE_MODEL)
    photographs = _list_photographs(photographs_directory)
    videos = tuple(video_paths or ())
    if not (photographs or videos):
        credit = ""
    config = EnhancerTrainingConfig(photographs, videos, credit, subject_count, step_count, seed)
    build_enhancer(config, model, output_directory, work_dir, settings.cache_dir)
    typer.echo(output_directory)


def _list_photographs(directory: Path | None) -> tuple[Path, ...]:
    from gazeserve.training.synthetic.photographs import list_photographs

    return list_photographs(directory) if directory else ()
