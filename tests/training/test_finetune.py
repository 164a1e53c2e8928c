"""`gazeserve train` and leave-one-subject-out cross-validation, on synthetic recordings."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from gazeserve.calibration.targets import get_calibration_targets
from gazeserve.cli import app
from gazeserve.errors import GazeserveError, InvalidInput
from gazeserve.files import get_default_cache_dir
from gazeserve.inference.cuda.engine import TorchEngine
from gazeserve.models import face_models
from gazeserve.models.networks.backbones import BACKBONE_NAMES
from gazeserve.models.registry import ModelRegistry
from gazeserve.pipeline.pipeline import Pipeline
from gazeserve.pipeline.types import Frame
from gazeserve.recordings.discovery import find_recordings
from gazeserve.training import publishing
from gazeserve.training.evaluation.metrics import compute_errors_cm
from gazeserve.training.evaluation.predictions import predict_primary_face, project_faces_to_screen
from gazeserve.training.finetune import landmark_cache, splits
from gazeserve.training.finetune.config import FinetuneConfig, initialize_network, load_weights
from gazeserve.training.finetune.dataset import TrainingContext, open_crop_dataset
from gazeserve.training.finetune.trainer import train_network
from gazeserve.training.finetune.validation import predict_recording
from gazeserve.training.finetune.workflow import cross_validate, train_model
from gazeserve.training.loop import TrainingSchedule
from images import SCREEN, render_gaze_jpeg
from videos import write_video


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], env={"GAZESERVE_DEVICE": "cpu"}, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def compute_mean_error_cm(points, labels, recording):
    targets = np.array([(label.x, label.y) for label in labels])
    return compute_errors_cm(points, targets, recording.metadata.screen.geometry).mean()


def compute_center_baseline_cm(recording):
    """The mean error of always predicting the center of the screen."""
    return compute_mean_error_cm(np.full((len(recording.labels), 2), 0.5), recording.labels, recording)


def update_metadata(recording, **fields):
    return replace(recording, metadata=recording.metadata.model_copy(update=fields))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recordings")
    invoke_cli("render", directory, "--people", 8, "--looks", 24)
    return directory


@pytest.fixture(scope="module")
def context(engine, store, tmp_path_factory):
    return TrainingContext(engine, store.resolve_model(None), tmp_path_factory.mktemp("work"), thread_count=1)


@pytest.fixture(scope="module")
def recordings(data_directory):
    """The recordings of two subjects."""
    return dict(list(find_recordings(data_directory).items())[:2])


@pytest.fixture
def skip_onnx_export(monkeypatch):
    """Publish models without an export, which takes longer than their training. Other tests serve an exported one."""
    monkeypatch.setattr(publishing, "export_model", lambda entry: None)


def test_trained_model_is_evaluated_and_served_end_to_end(data_directory, context, launch, tmp_path):
    model_directory = tmp_path / "store/hall"
    options = ["--backbone", "binocular", "--protocol", "from-nothing", "--affine", "--epochs", 8]
    training = invoke_cli("train", data_directory, "--out", model_directory, "--work-dir", context.work_dir, *options)
    assert training.stdout.splitlines()[-1] == str(model_directory / "1")
    assert "no better than the built-in model" in training.stderr
    assert [path.name for path in context.work_dir.iterdir()] == ["landmarks-1"]

    test_directory = tmp_path / "unseen"
    invoke_cli("render", test_directory, "--people", 1, "--looks", 20, "--seed", 1)
    options = ["--model", model_directory, "--json", "--report", tmp_path / "report.html"]
    results = json.loads(invoke_cli("evaluate", test_directory, *options).stdout)
    [(name, recording)] = find_recordings(test_directory).items()
    assert results["trained_on"] == []

    http = launch(model_dir=model_directory.parent).wait_until_ready().http
    session_id = http.post("/v1/sessions", json={"screen": SCREEN, "model": "hall"}).json()["id"]
    images = [(recording.directory / label.file).read_bytes() for label in recording.labels]
    responses = [http.post(f"/v1/gaze?session_id={session_id}", content=image).json() for image in images]
    assert {response["model"] for response in responses} == {results["model"]} == {"hall@1"}
    points = np.array([(response["point"]["x"], response["point"]["y"]) for response in responses])
    served_error_cm = compute_mean_error_cm(points, recording.labels, recording)
    assert served_error_cm < compute_center_baseline_cm(recording) / 2
    assert served_error_cm == pytest.approx(results["recordings"][name]["uncalibrated_cm"], abs=0.1)

    uncertainties_deg = [response["faces"][0]["gaze"]["uncertainty_deg"] for response in responses]
    assert np.ptp(uncertainties_deg) > 0.2
    assert 0.4 < np.mean(uncertainties_deg) / results["scores"]["uncalibrated"]["error_deg"] < 2.5
    blink_response = http.post("/v1/gaze?model=hall", content=render_gaze_jpeg(0.5, 0.5, eyes_closed=True))
    assert blink_response.json()["status"] == "eyes_closed"

    calibration_path = f"/v1/sessions/{session_id}/calibration"
    for image, (x, y) in zip(images[:26:2], get_calibration_targets(13), strict=True):
        http.post(f"{calibration_path}/samples?x={x}&y={y}", content=image).raise_for_status()
    assert http.post(calibration_path).json()["error_mm"] < 10 * served_error_cm
    _, pixels = next(recording.iter_images())
    clip = http.post(f"/v1/gaze/clip?session_id={session_id}", content=write_video([pixels] * 12)).json()
    assert clip["model"] == "hall@1"
    assert clip["fixations"][0]["block_confidence"] > 0


@pytest.mark.parametrize("backbone", BACKBONE_NAMES)
def test_backbone_fits_training_data(backbone, context, recordings):
    loss = ("plain", "ensemble")[BACKBONE_NAMES.index(backbone) % 2]
    config = FinetuneConfig(backbone, 48, loss, affine=False, protocol="from-nothing", epochs=12)
    name, recording = next(iter(recordings.items()))
    with open_crop_dataset(context, recordings, config.build_network().backbone) as dataset:
        network = train_network(context, config, None, dataset, dataset.get_row_groups([name]))
        points = predict_recording(network, dataset, name).uncalibrated
    assert compute_mean_error_cm(points, recording.labels, recording) < 0.7 * compute_center_baseline_cm(recording)


def test_point_model_has_own_lstm_and_served_error_matches_validation(context, recordings, tmp_path):
    config = FinetuneConfig("ccln", 48, "ensemble", affine=True, protocol="from-nothing", epochs=4)
    tilted_recordings = {}
    for name, recording in recordings.items():
        screen = recording.metadata.screen.model_copy(update={"camera_tilt_deg": -10, "camera_z_mm": 30})
        tilted_recordings[name] = update_metadata(recording, screen=screen)
    entry = train_model(context, config, None, tilted_recordings, tmp_path / "own/1", "own")
    registry = ModelRegistry(tmp_path)
    assert registry.cclns["own@1"].manifest.features == 128

    engine = TorchEngine([*face_models.SERVED_FACE_MODELS, entry], get_default_cache_dir(), "cpu")
    pipeline = Pipeline(engine, registry)
    [name] = splits.split_by_subject(tilted_recordings, 0).validation_names
    recording = tilted_recordings[name]
    labels = [label for label in recording.labels if label.use == "later"]
    frames = [Frame((recording.directory / label.file).read_bytes(), "own@1") for label in labels]
    faces = [predict_primary_face(pipeline, frame) for frame in frames]
    points = project_faces_to_screen(faces, recording.metadata.screen.geometry, None)
    validation_error_cm = entry.manifest.measured["validation"]["trained"]["uncalibrated_later_cm"]
    assert compute_mean_error_cm(points, labels, recording) == pytest.approx(validation_error_cm, abs=0.2)


@pytest.mark.usefixtures("skip_onnx_export")
def test_interrupted_training_resumes_to_same_weights_from_cached_landmarks(context, recordings, monkeypatch, tmp_path):
    config = FinetuneConfig("binocular2", 64, "ensemble", affine=False, protocol="fine-tune", epochs=3, dots=True)

    def train_version(version):
        directory = tmp_path / f"own/{version}"
        return train_model(context, config, context.builtin_model, recordings, directory, "own").manifest

    def raise_interrupt(self, epoch, loss):
        raise KeyboardInterrupt

    uninterrupted_manifest = train_version(1)
    errors_cm = uninterrupted_manifest.measured["validation"]
    assert errors_cm["trained"]["uncalibrated_test_cm"] < errors_cm["shipped"]["uncalibrated_test_cm"]
    assert uninterrupted_manifest.training["frames"] == 52

    monkeypatch.setattr(landmark_cache, "locate_primary_faces", None)
    monkeypatch.setattr(TrainingSchedule, "log_epoch", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_version(2)
    logged_epochs = []
    monkeypatch.setattr(TrainingSchedule, "log_epoch", lambda self, epoch, loss: logged_epochs.append(epoch))
    assert train_version(2).sha256 == uninterrupted_manifest.sha256
    assert logged_epochs == [2, 3]


@pytest.mark.usefixtures("skip_onnx_export")
def test_validation_excludes_subjects_seen_by_base_model(context, recordings, tmp_path):
    config = FinetuneConfig("binocular2", 64, "plain", affine=False, protocol="frozen", epochs=1)
    first_model = train_model(context, config, context.builtin_model, recordings, tmp_path / "own/1", "own")
    [seen_name] = splits.find_seen_recordings(first_model, recordings)
    for seed in range(8):
        assert splits.split_by_subject(recordings, seed, [seen_name]).train_names == [seen_name]
    with pytest.raises(InvalidInput, match=f"was trained on {seen_name}"):
        cross_validate(context, config, first_model, recordings)

    # The requested version exists, so the next one is used.
    second_model = train_model(
        context, replace(config, dots=True), first_model, recordings, first_model.directory, "own"
    )
    assert [entry.id for entry in ModelRegistry(tmp_path).models[2:]] == ["own@1", "own@2"]
    with pytest.raises(InvalidInput, match="was trained on all 2 subjects"):
        train_model(context, config, second_model, recordings, tmp_path / "own/3", "own")


def test_render_resumes_and_rejects_changed_options(tmp_path):
    labels_path = tmp_path / "person-0-000/frames.csv"
    invoke_cli("render", tmp_path, "--people", 1, "--looks", 1)
    expected_labels = labels_path.read_text()
    labels_path.unlink()
    invoke_cli("render", tmp_path, "--people", 1, "--looks", 1)
    assert labels_path.read_text() == expected_labels
    with pytest.raises(InvalidInput, match="with other options"):
        invoke_cli("render", tmp_path, "--people", 1, "--looks", 2)


def test_frozen_protocol_updates_only_output_and_affine_layers(context, recordings):
    config = FinetuneConfig("binocular2", 64, "ensemble", affine=True, protocol="frozen", epochs=1)
    base_weights = load_weights(context.builtin_model)
    initial_network, _ = initialize_network(config, base_weights, context.builtin_model)
    with open_crop_dataset(context, recordings, config.build_network().backbone) as dataset:
        trained_network = train_network(context, config, base_weights, dataset, dataset.get_row_groups(recordings))
    trained_weights = trained_network.state_dict()
    changed_layers = {
        name.rsplit(".", 1)[0]
        for name, tensor in initial_network.state_dict().items()
        if not torch.equal(tensor, trained_weights[name])
    }
    assert changed_layers == {"backbone.head.coordinates", "backbone.head.bins", "affine.change"}


def test_pretrained_weights_load_only_in_initialize_network(context):
    config = FinetuneConfig("ccln-mobilenet", 48, "plain", affine=False, protocol="frozen", epochs=1)
    network, _ = initialize_network(config, None, context.builtin_model)
    assert not config.build_network().backbone.block.bn1.running_mean.any()
    assert network.backbone.block.bn1.running_mean.any()
    parameters = network.backbone.named_parameters()
    trainable_modules = {name.split(".")[0] for name, parameter in parameters if parameter.requires_grad}
    assert trainable_modules == {"head", "place", "joint"}


def test_cross_validation_fold_equals_independent_training_without_its_subject(context, recordings):
    config = FinetuneConfig("preact-resnet", 48, "plain", affine=False, protocol="from-nothing", epochs=1)
    train_name, validation_name = recordings
    predictions_by_name = cross_validate(context, config, None, recordings)
    with open_crop_dataset(context, recordings, config.build_network().backbone) as dataset:
        network = train_network(context, config, None, dataset, dataset.get_row_groups([train_name]))
        expected = predict_recording(network, dataset, validation_name)
    np.testing.assert_array_equal(predictions_by_name[validation_name].uncalibrated, expected.uncalibrated)


def test_evaluate_leave_one_out_reports_every_recording(data_directory, context, tmp_path):
    for directory in sorted(data_directory.iterdir())[:2]:
        (tmp_path / directory.name).symlink_to(directory)
    options = ["--leave-one-out", "--epochs", 1, "--work-dir", context.work_dir, "--report", tmp_path / "report.html"]
    results = json.loads(invoke_cli("evaluate", tmp_path, "--json", *options).stdout)
    assert len(results["recordings"]) == 2
    assert results["scores"]["calibrated"]["error_cm"] < 4


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        pytest.param(["--backbone", "vgg"], "the backbones are: aff-net", id="unknown_backbone"),
        pytest.param(["--backbone", "itracker", "--protocol", "frozen"], "needs --from", id="frozen_without_weights"),
        pytest.param(
            ["--backbone", "itracker", "--from", "binocular"], "is binocular2, not itracker", id="backbone_mismatch"
        ),
        pytest.param(["--backbone", "resnet18", "--dots"], "needs --from", id="dots_without_base"),
        pytest.param(["--size-px", "96"], "takes 64 px, got --size-px 96", id="size_mismatch"),
        pytest.param(["--from", "no/where"], "no model in no/where", id="missing_base"),
        pytest.param(["--out", "store/binocular/1"], "is a built-in model", id="builtin_version"),
        pytest.param(["--out", "store/Hall"], "model name must consist of", id="invalid_name"),
    ],
)
def test_train_rejects_invalid_options_before_writing(options, expected_message, data_directory, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GazeserveError, match=expected_message):
        invoke_cli("train", data_directory, "--out", "store/own", *options)
    assert not list(tmp_path.iterdir())


def test_train_rejects_recordings_of_single_subject(context, recordings, tmp_path):
    config = FinetuneConfig("itracker", 48, "plain", affine=False, protocol="from-nothing", epochs=1)
    single_subject_recordings = {
        name: update_metadata(recording, person=person)
        for (name, recording), person in zip(recordings.items(), ("Ada", " ada"), strict=True)
    }
    with pytest.raises(InvalidInput, match="of one person"):
        train_model(context, config, None, single_subject_recordings, tmp_path, "own")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("backbone", BACKBONE_NAMES)
def test_backbone_trains_on_cuda(backbone, context, recordings, tmp_path):
    engine = TorchEngine([*face_models.SERVED_FACE_MODELS, context.builtin_model], get_default_cache_dir(), "cuda")
    config = FinetuneConfig(backbone, 64, "ensemble", affine=True, protocol="from-nothing", epochs=30)
    entry = train_model(replace(context, engine=engine), config, None, recordings, tmp_path / "own/1", "own")
    assert entry.manifest.measured["validation"]["trained"]["calibrated_test_cm"] < 16
