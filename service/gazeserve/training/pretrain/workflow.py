"""Pretrains the built-in gaze network on synthetic subjects, and publishes it to a model store."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from gazeserve.models.manifest import build_binocular2_inputs
from gazeserve.models.networks.binocular2 import Binocular2
from gazeserve.models.registry import WEIGHTS_FILE, ModelEntry, ModelRegistry
from gazeserve.training.loop import TrainingSchedule
from gazeserve.training.pretrain.dataset import PatchShard, generate_shards, plan_rendered_shards, plan_warped_shards
from gazeserve.training.pretrain.patch_format import FRAMES_PER_SUBJECT
from gazeserve.training.pretrain.trainer import load_subjects, train_gaze_network
from gazeserve.training.pretrain.validation import compute_holdout_metrics
from gazeserve.training.publishing import publish_model
from gazeserve.training.synthetic.photographs import compute_files_digest

TRAIN_SPLIT = 0
HOLDOUT_SPLIT = 1
WARPED_SPLIT = 2
MAX_HOLDOUT_SUBJECTS = 120
WARM_START_MODEL = "binocular@1"
WARM_START_MODULES = ("tower", "mix", "head", "personal")
WARM_START_POSE_SCALE = 0.1


@dataclass(frozen=True)
class PretrainConfig:
    """The data and schedule of a pretraining run. `credit` is the photographs' attribution."""

    photographs: tuple[Path, ...]
    credit: str
    subject_count: int
    subjects_per_batch: int
    schedule: TrainingSchedule
    warm_start: bool
    """Whether the layers that `WARM_START_MODEL` also has start from its weights."""


def pretrain_gaze_model(
    config: PretrainConfig, output_directory: Path, work_dir: Path, cache_dir: Path, core_count: int, device: str
) -> ModelEntry:
    """Train on the torch `device`, and publish to `output_directory`, which ends in NAME/VERSION.

    Shards and checkpoints stay in `work_dir`, so an interrupted run resumes.
    """
    schedule = config.schedule
    digest = compute_files_digest(config.photographs)
    work_dir /= f"patches-{digest[:12]}-{config.subject_count}-seed-{schedule.seed}"

    def plan_split(split: int, subject_count: int) -> list[PatchShard]:
        seed = (schedule.seed, split)
        return plan_rendered_shards(work_dir / str(split), seed, config.photographs, cache_dir, subject_count)

    warped_seed = (schedule.seed, WARPED_SPLIT)
    warped_shards = plan_warped_shards(work_dir / str(WARPED_SPLIT), warped_seed, config.photographs, cache_dir)
    shards = plan_split(TRAIN_SPLIT, config.subject_count) + warped_shards
    subjects = load_subjects(generate_shards(shards, core_count), device)
    torch.set_num_threads(core_count)
    torch.manual_seed(schedule.seed)
    network = Binocular2()
    if config.warm_start:
        _load_warm_start_weights(network)
    checkpoint_path = work_dir / f"{schedule.loss}-{'warm' if config.warm_start else 'cold'}.checkpoint"
    train_gaze_network(network, subjects, schedule, config.subjects_per_batch, checkpoint_path, schedule.log_epoch)

    holdout_shards = plan_split(HOLDOUT_SPLIT, min(config.subject_count, MAX_HOLDOUT_SUBJECTS))
    metrics = compute_holdout_metrics(network, load_subjects(generate_shards(holdout_shards, core_count), device))
    provenance = {
        "data": "Subjects drawn by gazeserve's own renderer, and warped photographs. No recorded gaze data.",
        "people": config.subject_count,
        "frames": len(subjects["eyes"]) * FRAMES_PER_SUBJECT,
        "photographs": {"count": len(config.photographs), "sha256": digest, "credit": config.credit},
        "from": WARM_START_MODEL if config.warm_start else None,
        "device": device,
        "batch_size": config.subjects_per_batch,
    }
    return publish_model(
        output_directory,
        network.cpu(),
        name=output_directory.parent.name,
        version=int(output_directory.name),
        architecture="binocular2",
        inputs=build_binocular2_inputs(),
        output="angles",
        crop_invariant=True,
        licence="Apache-2.0",
        training=provenance | {name: value for name, value in asdict(schedule).items() if name != "bias_share"},
        measured={"fresh_renders": metrics},
    )


def _load_warm_start_weights(network: Binocular2) -> None:
    weights = load_file(ModelRegistry().resolve_model(WARM_START_MODEL).directory / WEIGHTS_FILE)
    state = {name: tensor for name, tensor in weights.items() if name.split(".")[0] in WARM_START_MODULES}
    # The new pose layer starts at the old one's output for an average pose, and with little dependence on the pose.
    state["pose.bias"] = weights["pose.1.bias"] + weights["pose.1.weight"] @ weights["pose.0.bias"]
    state["pose.weight"] = network.pose.weight.detach() * WARM_START_POSE_SCALE
    network.load_state_dict(state, strict=False)
