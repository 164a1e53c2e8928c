"""The options that `train` and `evaluate --leave-one-out` share, and their conversion to a training configuration."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from gazeserve.errors import InvalidInput
from gazeserve.inference.configured_engine import open_configured_engine
from gazeserve.models.networks.backbones import BACKBONE_NAMES
from gazeserve.settings import Settings

if TYPE_CHECKING:
    from gazeserve.models.registry import ModelEntry, ModelRegistry
    from gazeserve.training.finetune.config import FinetuneConfig
    from gazeserve.training.finetune.dataset import TrainingContext

DEFAULT_EPOCHS = 10


def _define_option(flag: str, help_text: str, **constraints: Any) -> Any:
    return typer.Option(flag, help=help_text, rich_help_panel="Training", **constraints)


BackboneOption = Annotated[
    str | None,
    _define_option("--backbone", f"{', '.join(BACKBONE_NAMES)}. Default: the built-in network, or that of --from."),
]
BaseModelOption = Annotated[str | None, _define_option("--from", "Start from this model: a name or a directory.")]
LossOption = Annotated[
    Literal["ensemble", "plain"], _define_option("--loss", "Squared error, with or without 40 bins per axis.")
]
AffineOption = Annotated[bool, _define_option("--affine", "Add AffNet's learned affine layer.")]
ProtocolOption = Annotated[
    Literal["fine-tune", "frozen", "from-nothing"] | None,
    _define_option("--protocol", "Default: fine-tune if there are pretrained weights."),
]
EpochsOption = Annotated[int, _define_option("--epochs", "Passes over the training frames.", min=1)]
CropSizeOption = Annotated[
    int | None, _define_option("--size-px", "The crop width. Default: 64. The papers use 224.", min=48, max=448)
]
SeedOption = Annotated[
    int, _define_option("--seed", "Seeds the weights, the frame order and the validation split.", min=0, max=2**32)
]
WorkDirOption = Annotated[Path, _define_option("--work-dir", "Caches landmarks and checkpoints.", file_okay=False)]


@dataclass(frozen=True)
class FinetuneOptions:
    """The training options as given on the command line, before the defaults of the base model are applied."""

    backbone: BackboneOption = None
    base_model: BaseModelOption = None
    loss: LossOption = "ensemble"
    affine: AffineOption = False
    protocol: ProtocolOption = None
    epochs: EpochsOption = DEFAULT_EPOCHS
    size_px: CropSizeOption = None
    seed: SeedOption = 0
    calibration_only: bool = False


def find_model(spec: str | None, model_dir: Path | None) -> tuple[ModelRegistry, ModelEntry]:
    """Return the model that `spec` names, and a registry that contains it.

    `spec` is `NAME[@VERSION]`, a directory that `gazeserve train` wrote, or None for the default model.
    """
    from gazeserve.models.registry import MANIFEST_FILE, ModelEntry, ModelRegistry

    if spec:
        directory = Path(spec).expanduser()
        manifest_paths = list(directory.glob(MANIFEST_FILE)) or list(directory.glob(f"[0-9]*/{MANIFEST_FILE}"))
        if manifest_paths:
            entries = (ModelEntry.read(path.parent) for path in manifest_paths)
            newest_entry = max(entries, key=lambda entry: entry.manifest.version)
            return ModelRegistry(newest_entry.directory), newest_entry
        if len(directory.parts) > 1:
            raise InvalidInput(f"there is no model in {directory}: expected a {MANIFEST_FILE} there or in VERSION/")
    registry = ModelRegistry(model_dir)
    return registry, registry.resolve_model(spec)


def open_training_context(settings: Settings, work_dir: Path) -> TrainingContext:
    """Open an engine with the built-in models, and limit torch's threads to the usable cores."""
    import torch

    from gazeserve.models.registry import ModelRegistry
    from gazeserve.serving.cpu_allocation import count_usable_cores
    from gazeserve.training.finetune.dataset import TrainingContext

    thread_count = min(torch.get_num_threads(), count_usable_cores())
    torch.set_num_threads(thread_count)
    registry = ModelRegistry()
    engine = open_configured_engine(registry, settings, auto_selects_gpu=True)
    return TrainingContext(engine, registry.resolve_model(None), work_dir, thread_count)


def build_finetune_config(options: FinetuneOptions, settings: Settings) -> tuple[FinetuneConfig, ModelEntry | None]:
    """Resolve `options` to a training configuration and the model to start from, if any."""
    from gazeserve.models.registry import ModelRegistry
    from gazeserve.training.finetune.config import FinetuneConfig, resolve_options

    requested_entry = None
    if options.base_model:
        _, requested_entry = find_model(options.base_model, settings.model_dir)
    base_entry, backbone, size_px, protocol = resolve_options(
        ModelRegistry(), requested_entry, options.backbone, options.size_px, options.protocol
    )
    if options.calibration_only and not base_entry:
        raise InvalidInput(f"--dots fine-tunes a trained gaze model, so --backbone {backbone} needs --from MODEL")
    affine = options.affine or bool(base_entry and base_entry.manifest.options.get("affine"))
    config = FinetuneConfig(
        backbone, size_px, options.loss, affine, protocol, options.epochs, options.seed, options.calibration_only
    )
    return config, base_entry
