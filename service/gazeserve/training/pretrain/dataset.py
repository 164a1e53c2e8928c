"""Generates the pretraining dataset in parallel, as shards of `SUBJECT_DTYPE` records that are kept on disk."""

import math
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import batched, groupby
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from gazeserve.errors import InvalidInput
from gazeserve.inference.cpu.engine import CpuEngine
from gazeserve.models.face_models import ALL_FACE_MODELS
from gazeserve.training.pretrain.patch_format import SUBJECT_DTYPE
from gazeserve.training.pretrain.rendered_subjects import render_subject
from gazeserve.training.pretrain.warped_subjects import sample_backgrounds, warp_subject
from gazeserve.training.progress import track_progress
from gazeserve.training.synthetic.crop_dataset import save_records
from gazeserve.training.synthetic.head_model import HeadModel
from gazeserve.training.synthetic.photograph_head import fit_head_model
from gazeserve.training.synthetic.procedural_head import generate_head_model

SUBJECTS_PER_PHOTOGRAPH = 6
SUBJECTS_PER_SHARD = 60
WARPED_PHOTOGRAPHS_PER_SHARD = 24
PROCEDURAL_PROBABILITY = 0.08
MAX_PHOTOGRAPH_YAW_DEG = 22
MIN_PHOTOGRAPH_OPENING_MM = 5.0
IRIS_MM_PER_HEAD_DEG = 0.1
"""How far the irises move from the middle of the eyes as the head turns while the gaze stays on the camera."""
MAX_IRIS_OFFSET_MM = 1.4


@dataclass(frozen=True)
class PatchShard:
    """The parameters of one `.npy` file: `subject_count` rendered subjects, or without any, warped photographs."""

    path: Path
    seed: tuple[int, ...]
    photographs: tuple[Path, ...]
    cache_dir: Path
    subject_count: int


def plan_rendered_shards(
    directory: Path, seed: tuple[int, ...], photographs: Sequence[Path], cache_dir: Path, subject_count: int
) -> list[PatchShard]:
    """Split `subject_count` subjects into shards, and assign each a few of `photographs`.

    Each directory of photographs is used in proportion to the square root of its size, so that a small collection
    of young, neutral faces is not lost beside a large one of older, smiling faces.
    """
    collections = _group_by_directory(photographs)
    total_weight = sum(math.sqrt(len(paths)) for paths in collections)
    rng = np.random.default_rng(seed)
    assigned: list[Path] = []
    for paths in collections:
        use_count = math.ceil(subject_count / SUBJECTS_PER_PHOTOGRAPH * math.sqrt(len(paths)) / total_weight)
        assigned += [paths[index] for index in np.resize(rng.permutation(len(paths)), use_count)]
    assigned = [assigned[index] for index in rng.permutation(len(assigned))]
    sizes = [len(subjects) for subjects in batched(range(subject_count), SUBJECTS_PER_SHARD)]
    return [
        PatchShard(directory / f"{index}.npy", (*seed, index), tuple(assigned[index :: len(sizes)]), cache_dir, size)
        for index, size in enumerate(sizes)
    ]


def plan_warped_shards(
    directory: Path, seed: tuple[int, ...], photographs: Sequence[Path], cache_dir: Path
) -> list[PatchShard]:
    """Plan a warped subject for each of `photographs`. Those of a small directory are repeated, as for rendering."""
    collections = _group_by_directory(photographs)
    max_size = max(map(len, collections), default=0)
    groups = [
        group * round(math.sqrt(max_size / len(paths)))
        for paths in collections
        for group in batched(paths, WARPED_PHOTOGRAPHS_PER_SHARD)
    ]
    return [
        PatchShard(directory / f"{index}.npy", (*seed, index), group, cache_dir, 0)
        for index, group in enumerate(groups)
    ]


def _group_by_directory(photographs: Sequence[Path]) -> list[list[Path]]:
    return [list(paths) for _, paths in groupby(photographs, lambda path: path.parent)]


def generate_shards(shards: Sequence[PatchShard], process_count: int) -> list[np.ndarray]:
    """Generate the shards whose files are missing, and return all of them, memory-mapped."""
    if missing_shards := [shard for shard in shards if not shard.path.exists()]:
        _open_engine(missing_shards[0].cache_dir)  # Downloads and compiles once, not in every process.
        with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
            list(track_progress(pool.map(_generate_shard, missing_shards), "Rendering", len(missing_shards)))
    return [np.load(shard.path, mmap_mode="r") for shard in shards]


@cache
def _open_engine(cache_dir: Path) -> CpuEngine:
    return CpuEngine(ALL_FACE_MODELS, cache_dir)


def _generate_shard(shard: PatchShard) -> None:
    threadpool_limits(1)
    heads_by_path = {path: _fit_usable_head(path, shard.cache_dir) for path in set(shard.photographs)}
    heads = [head for path in shard.photographs if (head := heads_by_path[path])]
    is_rendered = shard.subject_count > 0
    records = np.zeros(shard.subject_count or len(heads), SUBJECT_DTYPE)
    for index, record in enumerate(records):
        rng = np.random.default_rng([*shard.seed, index])
        is_procedural = is_rendered and (not heads or rng.random() < PROCEDURAL_PROBABILITY)
        head = generate_head_model(rng) if is_procedural else heads[index % len(heads)]
        if is_rendered:
            render_subject(rng, head, is_procedural, record)
        else:
            warp_subject(rng, head, record)
        record["backgrounds"] = sample_backgrounds(rng, head)
    save_records(shard.path, records)


def _fit_usable_head(path: Path, cache_dir: Path) -> HeadModel | None:
    """Return None for a photograph without a face, or whose subject squints, turns away or looks past the camera."""
    try:
        head = fit_head_model(_open_engine(cache_dir), path)
    except InvalidInput:
        return None
    yaw_deg, _ = head.pose_deg
    opening_mm = min(np.max(eye.lower_y_mm - eye.upper_y_mm) for eye in head.eyes)
    iris_offset_mm = np.mean([eye.iris_mm[0] - np.mean(eye.corners_x_mm) for eye in head.eyes])
    faces_camera = abs(yaw_deg) < MAX_PHOTOGRAPH_YAW_DEG
    looks_at_camera = abs(iris_offset_mm - IRIS_MM_PER_HEAD_DEG * yaw_deg) < MAX_IRIS_OFFSET_MM
    return head if faces_camera and looks_at_camera and opening_mm > MIN_PHOTOGRAPH_OPENING_MM else None
