"""`gazeserve rebuild-enhancer`: builds the dataset, trains and evaluates the enhancer, and saves it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gazeserve.errors import InvalidInput
from gazeserve.models.base import WEIGHTS_FILE
from gazeserve.models.enhancer_manifest import EnhancerManifest
from gazeserve.models.networks.binocular import Binocular
from gazeserve.models.networks.loader import load_module
from gazeserve.models.registry import ModelEntry
from gazeserve.training.enhancer.patches import extract_patches
from gazeserve.training.enhancer.trainer import EnhancerDataset, evaluate_enhancer, train_enhancer
from gazeserve.training.publishing import finalize_model, write_weights
from gazeserve.training.synthetic.crop_dataset import Shard, render_shards
from gazeserve.training.synthetic.photographs import compute_files_digest, load_head_models

EYE_CROP_SPLIT = 2  # a seed component that separates these subjects from the gaze network's training and holdout sets
EVALUATION_PATCH_COUNT = 300


@dataclass(frozen=True)
class EnhancerTrainingConfig:
    """The data and duration of an enhancer training run. `credit` is the attribution of the photographs and videos."""

    photographs: tuple[Path, ...]
    videos: tuple[Path, ...]
    credit: str
    subject_count: int
    step_count: int
    seed: int


def build_enhancer(
    config: EnhancerTrainingConfig, model: ModelEntry, output_directory: Path, work_dir: Path, cache_dir: Path
) -> EnhancerManifest:
    """Train an enhancer and write it to `output_directory`, whose name is the version number.

    The gaze model `model` provides the feature loss and the gaze consistency loss.
    """
    gaze_network = load_module(model, cache_dir)
    if not isinstance(gaze_network, Binocular):
        raise InvalidInput(
            f"training the enhancer requires a --model with architecture 'binocular', "
            f"got {model.id} with {model.manifest.architecture!r}"
        )
    rng = np.random.default_rng(config.seed)
    files = [*config.photographs, *config.videos]
    digest = compute_files_digest(files)
    work_dir /= f"enhancer-{digest[:12]}-{model.manifest.sha256[:12]}-{config.subject_count}-seed-{config.seed}"
    dataset = _build_dataset(config, rng, work_dir, cache_dir)
    generator = train_enhancer(dataset, gaze_network, config.step_count, config.seed, work_dir / "checkpoint")
    manifest = EnhancerManifest(
        version=int(output_directory.name),
        sha256=write_weights(output_directory / WEIGHTS_FILE, generator),
        licence="Apache-2.0",
        training={
            "data": "Patches of renders, photographs and videos: one half darkened by a camera model, the other not.",
            "files": {"count": len(files), "sha256": digest, "credit": config.credit},
            "features_from": model.manifest.sha256,
            "people": config.subject_count,
            "steps": config.step_count,
            "seed": config.seed,
        },
        measured=evaluate_enhancer(generator, rng.choice(dataset.reference_patches, EVALUATION_PATCH_COUNT)),
    )
    finalize_model(output_directory, manifest)
    return manifest


def _build_dataset(
    config: EnhancerTrainingConfig, rng: np.random.Generator, work_dir: Path, cache_dir: Path
) -> EnhancerDataset:
    """Render eye crops, and extract the source and reference patches from disjoint halves of the files."""
    seed = (config.seed, EYE_CROP_SPLIT)
    [records] = render_shards(
        [Shard(work_dir / "eyes.npy", seed, config.photographs, cache_dir, config.subject_count)], 1
    )

    def extract_half(photographs: Sequence[Path], videos: Sequence[Path]) -> np.ndarray:
        head_models = load_head_models(photographs, cache_dir)
        return extract_patches([*photographs, *videos], head_models, config.subject_count // 2, rng)

    split_index = len(config.photographs) // 4 * 2  # even, so that a subject's two photographs are in the same half
    return EnhancerDataset(
        source_patches=extract_half(config.photographs[:split_index], config.videos[1::2]),
        reference_patches=extract_half(config.photographs[split_index:], config.videos[::2]),
        eye_records=records[records["found"] & (records["blink"] == 0)],
    )
