from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from gazeserve.files import get_default_cache_dir
from gazeserve.models.networks.binocular2 import Binocular2
from gazeserve.models.networks.ensemble import BIN_COUNT, EnsembleHead
from gazeserve.models.networks.loader import load_module
from gazeserve.models.registry import ModelRegistry
from gazeserve.training.loop import TrainingSchedule, step_optimizer
from gazeserve.training.muon import Muon
from gazeserve.training.pretrain import trainer
from gazeserve.training.pretrain.dataset import generate_shards, plan_rendered_shards, plan_warped_shards
from gazeserve.training.pretrain.episode_sampler import EpisodeSampler
from gazeserve.training.pretrain.losses import compute_calibrated_errors
from gazeserve.training.pretrain.occlusion import apply_occluders
from gazeserve.training.pretrain.patch_format import PATCH_SIZE_PX
from gazeserve.training.pretrain.validation import compute_holdout_metrics
from images import encode_test_image, load_portrait
from processes import run_gazeserve


@pytest.fixture(scope="module")
def photographs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faces")
    (directory / "portrait.jpg").write_bytes(encode_test_image(load_portrait()))
    (directory / "wall.jpg").write_bytes(encode_test_image(np.full((240, 320, 3), 128, np.uint8)))
    return directory


@pytest.fixture(scope="module")
def subjects(tmp_path_factory, photographs_directory):
    """16 procedural subjects, one based on the portrait, and the portrait warped."""
    [procedural] = plan_rendered_shards(tmp_path_factory.mktemp("procedural"), (99,), (), get_default_cache_dir(), 16)
    photographs = tuple(sorted(photographs_directory.iterdir()))
    photographed = replace(procedural, path=procedural.path.with_stem("1"), photographs=photographs, subject_count=1)
    warped = plan_warped_shards(tmp_path_factory.mktemp("warped"), (99,), photographs, get_default_cache_dir())
    return trainer.load_subjects(generate_shards([procedural, photographed, *warped], 1), "cpu")


@pytest.fixture(scope="module")
def builtin_network(store):
    return load_module(store.resolve_model(None), get_default_cache_dir())


def select_subjects(subjects, selection):
    return {name: values[selection] for name, values in subjects.items()}


def train_network(subjects, checkpoint_path, epoch_count, interrupt_after=None):
    def record_loss(epoch, loss):
        losses.append(loss)
        if epoch == interrupt_after:
            raise KeyboardInterrupt

    losses = []
    torch.manual_seed(0)
    network = Binocular2(channels=(8, 8, 16, 16), features=32)
    trainer.train_gaze_network(network, subjects, TrainingSchedule(epoch_count), 4, checkpoint_path, record_loss)
    return network, losses


def test_builtin_weights_read_unseen_renders(subjects, builtin_network):
    metrics = compute_holdout_metrics(builtin_network, select_subjects(subjects, ~subjects["is_photograph"]))
    assert metrics["everyone"]["error_deg"] < 9  # Under the training augmentation, which includes very dim frames.
    assert metrics["everyone"]["calibrated_error_deg"] < metrics["everyone"]["error_deg"]
    assert metrics["everyone"]["answered"] > 0.9
    most_certain_deg, *_, least_certain_deg = metrics["error_deg_by_fifth_of_uncertainty"]
    assert least_certain_deg > 1.5 * most_certain_deg
    assert min(metrics["rejected"].values()) > 0.7


def test_warped_photograph_moves_the_gaze_as_labeled(subjects, builtin_network):
    photograph = select_subjects(subjects, subjects["is_photograph"])
    [patches] = photograph["eyes"]  # The image without a face is skipped.
    crops = torch.nn.functional.interpolate(patches[..., 16:72, 7:81].float(), (48, 64), mode="bilinear")
    with torch.no_grad():
        outputs = builtin_network(crops[:, 0, ..., None], crops[:, 1, ..., None], photograph["head_deg"][0])
    _, _, closed_probability, _, angles_deg, _ = outputs  # The personal angles follow one subject most closely.
    [is_open] = photograph["blink"] == 0
    assert (closed_probability[is_open] < 0.5).all()
    assert (closed_probability[photograph["blink"][0] == 1] > 0.5).all()
    for axis in (0, 1):
        slope, _ = np.polyfit(photograph["gaze_deg"][0, is_open, axis], angles_deg[is_open, axis], 1)
        assert 0.5 < slope < 1.4


def test_resumed_training_ends_with_the_same_weights(subjects, tmp_path):
    uninterrupted, losses = train_network(subjects, tmp_path / "uninterrupted", 6)
    assert losses[-1] < losses[0]
    with pytest.raises(KeyboardInterrupt):
        train_network(subjects, tmp_path / "interrupted", 6, interrupt_after=4)
    resumed, remaining_losses = train_network(subjects, tmp_path / "interrupted", 6)
    assert remaining_losses == losses[4:]
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_rebuild_writes_a_model_and_never_replaces_one(tmp_path, photographs_directory):
    command = ["rebuild", "own", "--faces", str(photographs_directory), "--credit", "US Navy", "--name", "tiny"]
    result = run_gazeserve(tmp_path, *command, "--people", "8", "--epochs", "1")
    assert result.returncode == 0, result.stderr
    entry = ModelRegistry(tmp_path / "own").resolve_model("tiny@1")
    assert entry.manifest.training["photographs"]["credit"] == "US Navy"
    assert entry.manifest.training["frames"] == (8 + 1) * 32
    assert isinstance(load_module(entry, get_default_cache_dir()), Binocular2)
    assert "Choose another version" in run_gazeserve(tmp_path, *command, "--version", "1").stderr


def test_small_directory_of_photographs_is_warped_repeatedly(tmp_path):
    few = [tmp_path / "few" / f"{index}.jpg" for index in range(10)]
    many = [tmp_path / "many" / f"{index}.jpg" for index in range(90)]
    shards = plan_warped_shards(tmp_path, (0,), few + many, tmp_path)
    use_counts = Counter(path for shard in shards for path in shard.photographs)
    assert use_counts == dict.fromkeys(few, 3) | dict.fromkeys(many, 1)


def test_muon_equalizes_the_singular_values_of_an_update():
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(4, 8, 3)
    initial_weight = layer.weight.detach().clone()
    loss = (layer.weight * torch.randn(8, 4, 3, 3) * torch.logspace(0, -1.5, 8).view(8, 1, 1, 1)).sum()
    step_optimizer(Muon(layer, weight_decay=0), loss, learning_rate=1)
    singular_values = torch.linalg.svdvals((layer.weight.detach() - initial_weight).flatten(1))
    assert singular_values.max() < 2 * singular_values.min()


def test_occlusion_label_is_set_only_where_the_iris_is_covered():
    torch.manual_seed(0)
    radiance = torch.full((2 * 20 * 2 * 8, 1, PATCH_SIZE_PX, PATCH_SIZE_PX), 7.0)
    sampler = EpisodeSampler(20, 8, radiance.device)
    occluded, labels = apply_occluders(radiance, torch.zeros(len(radiance), 2), torch.ones_like(radiance), sampler)
    iris_radiance = occluded[:, 0, 40:48, 40:48].mean((1, 2))
    assert (labels == 1).sum() > 10
    assert (iris_radiance[labels == 1] < 6).all()
    assert (labels[(occluded == 7).flatten(1).all(1)] == 0).all()


def test_calibrated_errors_remove_what_the_features_explain():
    features = torch.randn(32, 2, generator=torch.manual_seed(0))
    target_deg = 4 * features + 3
    errors = compute_calibrated_errors(features, torch.zeros(32, 2), target_deg, torch.ones(32), 32)
    for errors_deg in errors:
        assert errors_deg.norm(dim=1).mean() < 0.2 * target_deg.norm(dim=1).mean()


def test_ensemble_head_has_separate_bins_for_each_axis():
    head = EnsembleHead(1, max_output=60)
    with torch.no_grad():
        head.bins.weight.zero_()
        logits = head.bins.bias.view(BIN_COUNT, 2).zero_()
        logits[0, 0] = 50
        logits[30, 1] = 50
        losses = head.compute_bin_loss(torch.zeros(3, 1), torch.tensor([[-58.0, 31.0], [-90.0, 32.9], [-58.0, 33.1]]))
    np.testing.assert_allclose(losses, [0, 0, 50], atol=1e-4)


@pytest.mark.parametrize("model_id", ["binocular@1", "binocular@2"])
def test_mirrored_face_gets_the_mirrored_gaze(store, model_id):
    entry = store.resolve_model(model_id)
    network = load_module(entry, get_default_cache_dir())
    right, left = torch.randint(256, (2, 3, 48, 64, 1), generator=torch.manual_seed(0), dtype=torch.uint8)
    head_deg = 10 * torch.randn(3, 2)
    lids_mm = torch.randn(3, 2, 5)
    signs = torch.tensor([-1.0, 1.0])
    input_count = len(entry.manifest.inputs)
    with torch.no_grad():
        expected_deg = network(*(right, left, head_deg, lids_mm)[:input_count])[0]
        mirrored_deg = network(*(left, right, head_deg * signs, lids_mm.flip(1))[:input_count])[0]
    torch.testing.assert_close(mirrored_deg * signs, expected_deg, atol=1e-3, rtol=1e-4)
