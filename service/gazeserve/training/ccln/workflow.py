"""`gazeserve rebuild-ccln`: renders sequences, trains and evaluates a CCLN for one frame model, and saves it."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gazeserve.errors import InvalidInput
from gazeserve.eye_movements.offline_filters import apply_gaussian_filter, apply_median_filter
from gazeserve.models.base import WEIGHTS_FILE
from gazeserve.models.ccln_manifest import CclnManifest
from gazeserve.models.registry import ModelEntry
from gazeserve.settings import Settings
from gazeserve.training.ccln.examples import Example, load_example
from gazeserve.training.ccln.metrics import (
    GAUSSIAN_SIGMAS_MS,
    MEDIAN_WINDOWS_MS,
    SmoothingMethod,
    compute_fixation_medians,
    compute_metrics,
    create_filter_method,
    create_network_method,
    tune_filter_size_ms,
)
from gazeserve.training.ccln.sequences import FORMAT_VERSION, SEQUENCE_FRAME_COUNT, SequenceSpec, render_sequence
from gazeserve.training.ccln.trainer import train_ccln
from gazeserve.training.progress import print_status, track_progress
from gazeserve.training.publishing import finalize_model, write_weights
from gazeserve.training.synthetic.photographs import compute_files_digest

TRAIN_SPLIT = 0
HOLDOUT_SPLIT = 1
HOLDOUT_FRACTION = 0.4  # holdout subjects per training subject


@dataclass(frozen=True)
class CclnTrainingConfig:
    """The data and duration of a CCLN training run. `credit` is the photographs' attribution."""

    photographs: tuple[Path, ...]
    credit: str
    subject_count: int
    step_count: int
    seed: int

    @property
    def digest(self) -> str:
        """The SHA-256 digest of the photographs."""
        return compute_files_digest(self.photographs)

    def create_sequence_specs(self, work_dir: Path, cache_dir: Path) -> tuple[list[SequenceSpec], list[SequenceSpec]]:
        """Return the specs of the training and the holdout sequences, which use disjoint photographs."""
        directory = work_dir / f"sequences-{FORMAT_VERSION}-{self.digest[:12]}-seed-{self.seed}"
        # A quarter is held out. The count is even, so that a subject's two photographs are in the same split.
        split_index = len(self.photographs) - len(self.photographs) // 8 * 2

        def create_specs(split: int, count: int, photographs: tuple[Path, ...]) -> list[SequenceSpec]:
            return [
                SequenceSpec(directory / f"{split}-{index}.npz", (self.seed, split, index), photographs, cache_dir)
                for index in range(count)
            ]

        return (
            create_specs(TRAIN_SPLIT, self.subject_count, self.photographs[:split_index]),
            create_specs(HOLDOUT_SPLIT, round(self.subject_count * HOLDOUT_FRACTION), self.photographs[split_index:]),
        )


def build_ccln(
    config: CclnTrainingConfig,
    model: ModelEntry,
    output_directory: Path,
    work_dir: Path,
    settings: Settings,
    process_count: int,
) -> CclnManifest:
    """Train a CCLN for the frame model `model`, and write it with its holdout metrics to `output_directory`.

    The rendered sequences are cached in `work_dir`, and are reused for any other frame model.
    """
    train_specs, holdout_specs = config.create_sequence_specs(work_dir, settings.cache_dir)
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
        if missing_specs := [spec for spec in train_specs + holdout_specs if not spec.path.exists()]:
            for _ in track_progress(pool.map(render_sequence, missing_specs), "Rendering", len(missing_specs)):
                pass
        train_examples = _load_examples(pool, train_specs, model, settings)
        holdout_examples = _load_examples(pool, holdout_specs, model, settings)
        if not (train_examples and holdout_examples):
            raise InvalidInput(
                f"{model.id} found a gaze in {len(train_examples)} training and {len(holdout_examples)} holdout "
                "sequences, expected at least 1 of each. Raise --people"
            )
        print_status("Training CCLN, and a one-way LSTM as a baseline")
        ccln_future, one_way_future = (
            pool.submit(train_ccln, train_examples, bidirectional, config.step_count, config.seed)
            for bidirectional in (True, False)
        )
        methods = _create_baseline_methods(train_examples)
        ccln = ccln_future.result()
        methods["one-way LSTM"] = create_network_method(one_way_future.result())
        methods["CCLN"] = create_network_method(ccln)

    metrics: dict[str, Any] = {
        "single frames": compute_metrics(holdout_examples, lambda example: example.samples.points, pooled=False)
    }
    metrics |= {name: compute_metrics(holdout_examples, method) for name, method in methods.items()}
    manifest = CclnManifest(
        frame_sha256=model.manifest.sha256,
        features=ccln.embed.in_features,
        sha256=write_weights(output_directory / WEIGHTS_FILE, ccln),
        licence=model.manifest.licence,
        training={
            "data": "Sequences drawn by gazeserve's own renderer. No recorded gaze data.",
            "people": len(train_examples),
            "frames": len(train_examples) * SEQUENCE_FRAME_COUNT,
            "photographs": {"count": len(config.photographs), "sha256": config.digest, "credit": config.credit},
            "steps": config.step_count,
            "seed": config.seed,
        },
        measured={
            "people": len(holdout_examples),
            "unreadable_people": len(holdout_specs) - len(holdout_examples),
            "methods": metrics,
        },
    )
    finalize_model(output_directory, manifest)
    return manifest


def _load_examples(
    pool: Executor, specs: Sequence[SequenceSpec], model: ModelEntry, settings: Settings
) -> list[Example]:
    load = partial(load_example, model=model.id, model_dir=settings.model_dir, cache_dir=settings.cache_dir)
    examples = track_progress(pool.map(load, [spec.path for spec in specs]), "Running the frame model", len(specs))
    return [example for example in examples if example]


def _create_baseline_methods(train_examples: Sequence[Example]) -> dict[str, SmoothingMethod]:
    """Return two oracles, and the median and Gaussian filters with sizes tuned on `train_examples`."""
    window_ms = tune_filter_size_ms(apply_median_filter, MEDIAN_WINDOWS_MS, train_examples)
    sigma_ms = tune_filter_size_ms(apply_gaussian_filter, GAUSSIAN_SIGMAS_MS, train_examples)
    return {
        "truth": lambda example: example.gaze_path["point"],
        "true fixations' medians": compute_fixation_medians,
        f"median, {window_ms} ms": create_filter_method(apply_median_filter, window_ms),
        f"Gaussian, sigma {sigma_ms} ms": create_filter_method(apply_gaussian_filter, sigma_ms),
    }
