"""Trains and publishes a model from recordings, or cross-validates a training configuration on them."""

import hashlib
from dataclasses import asdict
from pathlib import Path

from gazeserve.errors import InvalidInput
from gazeserve.models.ccln_manifest import CCLN_DIRECTORY_NAME, CclnEntry
from gazeserve.models.networks.backbones._network import BUILTIN_ARCHITECTURE, GazeNetwork
from gazeserve.models.networks.ccln import Ccln
from gazeserve.models.networks.loader import load_module
from gazeserve.models.registry import ModelEntry
from gazeserve.recordings.reader import Recording
from gazeserve.training.evaluation.metrics import MetricsDict
from gazeserve.training.evaluation.pooled_metrics import compute_errors_by_use
from gazeserve.training.evaluation.predictions import RecordingPredictions
from gazeserve.training.finetune import splits
from gazeserve.training.finetune.ccln_trainer import publish_lstm, train_lstm
from gazeserve.training.finetune.config import FinetuneConfig, load_weights
from gazeserve.training.finetune.dataset import CropDataset, TrainingContext, open_crop_dataset
from gazeserve.training.finetune.landmark_cache import compute_frames_digest
from gazeserve.training.finetune.trainer import train_network
from gazeserve.training.finetune.validation import fit_uncertainty_scale, predict_recording
from gazeserve.training.progress import print_status
from gazeserve.training.publishing import publish_model, reserve_version_directory

MIN_READABLE_FRACTION = 0.5  # a recording below it gets a warning


def train_model(
    context: TrainingContext,
    config: FinetuneConfig,
    base: ModelEntry | None,
    recordings: dict[str, Recording],
    output_directory: Path,
    name: str,
) -> ModelEntry:
    """Train, validate and publish the model `name` with its LSTM. An interrupted run resumes from its checkpoint.

    The name of `output_directory` is the version. If another run takes it meanwhile, the next free one is used.
    """
    split = _create_split(config, base, recordings)
    fingerprints = set(splits.get_training_fingerprints(base))
    fingerprints.update(splits.compute_fingerprint(recordings[train_name]) for train_name in split.train_names)
    checkpoint_path = _compute_checkpoint_path(context, config, base, recordings)
    builtin_lstm = CclnEntry.read(context.builtin_model.directory / CCLN_DIRECTORY_NAME)

    with open_crop_dataset(context, recordings, config.build_network().backbone) as dataset:
        _warn_about_unreadable_frames(dataset)
        train_rows = dataset.get_row_groups(split.train_names, split.train_uses)
        validation_rows = dataset.get_row_groups(split.validation_names, split.validation_uses)
        train_frame_count = sum(map(len, train_rows))
        validation_frame_count = sum(map(len, validation_rows))
        validation_names = ", ".join(split.validation_names)
        if not validation_frame_count:
            raise InvalidInput(f"expected at least one validation frame with status 'ok', got 0 in {validation_names}")
        print_status(
            f"Training {config.backbone} ({config.protocol}) on {train_frame_count} frames, on {context.device}"
        )
        print_status(f"Validating on {validation_frame_count} frames of {validation_names}")

        base_weights = load_weights(base) if base else None
        log_epoch = config.create_schedule(from_gaze_model=bool(base)).log_epoch
        network = train_network(context, config, base_weights, dataset, train_rows, checkpoint_path, log_epoch)
        fit_uncertainty_scale(network, dataset, validation_rows)
        validation_metrics: MetricsDict = {
            "trained": _compute_validation_errors(network, dataset, split),
            "shipped": _compute_validation_errors(None, dataset, split),
        }

        initial_lstm = load_module(builtin_lstm, context.work_dir)
        assert isinstance(initial_lstm, Ccln)
        retrain_lstm = network.backbone.feeds_lstm
        lstm = train_lstm(network, dataset, split, initial_lstm, config.seed) if retrain_lstm else initial_lstm

    provenance = asdict(config) | {
        "from": base.id if base else None,
        "frames": train_frame_count,
        "carries": context.builtin_model.manifest.training,
        "people": len({recordings[train_name].person for train_name in split.train_names}),
        "recordings": sorted(fingerprints),
    }
    output_directory = reserve_version_directory(output_directory)
    entry = publish_model(
        output_directory,
        network.cpu(),
        name=name,
        version=int(output_directory.name),
        architecture=config.backbone,
        options={"size_px": config.size_px, "affine": config.affine, "auxiliary": BUILTIN_ARCHITECTURE},
        inputs=network.inputs,
        output=network.backbone.output,
        crop_invariant=network.backbone.crop_invariant,
        blinks_from=context.builtin_model.id,
        licence="As its recordings and starting weights allow",
        training=provenance,
        measured={"frames": validation_frame_count, "validation": validation_metrics},
    )
    if lstm:
        publish_lstm(entry, lstm, builtin_lstm, retrain_lstm)
    checkpoint_path.unlink()
    return entry


def cross_validate(
    context: TrainingContext, config: FinetuneConfig, base: ModelEntry | None, recordings: dict[str, Recording]
) -> dict[str, RecordingPredictions]:
    """Run leave-one-subject-out cross-validation, and return each recording's out-of-fold predictions."""
    folds = splits.split_leave_one_subject_out(recordings, splits.find_seen_recordings(base, recordings))
    base_weights = load_weights(base) if base else None
    predictions_by_name = {}
    with open_crop_dataset(context, recordings, config.build_network().backbone) as dataset:
        _warn_about_unreadable_frames(dataset)
        for fold_number, fold in enumerate(folds, 1):
            print_status(f"Fold {fold_number} of {len(folds)}: without {', '.join(fold.validation_names)}")
            network = train_network(context, config, base_weights, dataset, dataset.get_row_groups(fold.train_names))
            for name in fold.validation_names:
                predictions_by_name[name] = predict_recording(network, dataset, name)
    return predictions_by_name


def _create_split(config: FinetuneConfig, base: ModelEntry | None, recordings: dict[str, Recording]) -> splits.Split:
    seen_names = splits.find_seen_recordings(base, recordings)
    if not config.dots:
        return splits.split_by_subject(recordings, config.seed, seen_names)
    split = splits.split_by_use(recordings)
    if seen_names:
        print_status(
            f"Warning: the --from model was trained on {', '.join(seen_names)}, so the validation error will be too low"
        )
    return split


def _compute_validation_errors(network: GazeNetwork | None, dataset: CropDataset, split: splits.Split) -> MetricsDict:
    return compute_errors_by_use(predict_recording(network, dataset, name) for name in split.validation_names)


def _warn_about_unreadable_frames(dataset: CropDataset) -> None:
    for name, recording in dataset.recordings.items():
        readable_count = len(dataset.get_readable_rows(name))
        frame_count = len(recording.labels)
        if readable_count < MIN_READABLE_FRACTION * frame_count:
            print_status(
                f"Warning: only {readable_count} of the {frame_count} frames of {name} show readable, open eyes"
            )


def _compute_checkpoint_path(
    context: TrainingContext, config: FinetuneConfig, base: ModelEntry | None, recordings: dict[str, Recording]
) -> Path:
    """Return a path whose name hashes everything that the trained weights depend on."""
    digest = hashlib.sha256(repr((config, base and base.manifest.sha256)).encode())
    for recording in recordings.values():
        digest.update(repr((compute_frames_digest(recording), recording.metadata, recording.labels)).encode())
    return context.work_dir / f"{config.backbone}-{digest.hexdigest()[:16]}.checkpoint"
