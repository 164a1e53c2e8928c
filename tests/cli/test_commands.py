"""`gazeserve predict` on images, `gazeserve models`, and the reporting of usage errors."""

import json
from functools import partial

import pytest
from typer.testing import CliRunner

from api_calls import assert_success
from gazeserve.cli import app
from gazeserve.inference import factory
from gazeserve.media.images import decode_image
from processes import run_gazeserve


@pytest.fixture
def run_command(tmp_path):
    return partial(run_gazeserve, tmp_path)


def test_predict_matches_service_and_continues_after_invalid_file(run_command, tmp_path, server, portrait_jpeg):
    (tmp_path / "my face.jpg").write_bytes(portrait_jpeg)
    (tmp_path / "notes.txt").write_text("hello")
    result = run_command("predict", "notes.txt", "absent.jpg", "my face.jpg")
    text_output, missing_output, face_output = map(json.loads, result.stdout.splitlines())
    expected = assert_success(server.http.post("/v1/gaze", content=portrait_jpeg))
    assert face_output == {"file": "my face.jpg"} | expected
    assert "Not an image" in text_output["error"]
    assert "No such file" in missing_output["error"]
    assert result.returncode == 1
    assert "Traceback" not in result.stderr


def test_predict_draws_each_image_without_overwriting_inputs(run_command, tmp_path, portrait_jpeg):
    input_names = ["face.jpg", "face.gaze.jpg"]
    for name in input_names:
        (tmp_path / name).write_bytes(portrait_jpeg)
    lines = run_command("predict", "--draw", *input_names).stdout.splitlines()
    assert len(lines) == 2
    for line in lines:
        drawing = decode_image((tmp_path / json.loads(line)["drawing"]).read_bytes())
        assert abs(drawing.astype(int) - decode_image(portrait_jpeg)).max() > 100
    assert [(tmp_path / name).read_bytes() for name in input_names] == [portrait_jpeg] * 2


@pytest.mark.parametrize(
    ("variable", "options", "expected_gpu_decodes"),
    [
        pytest.param(None, [], False, id="default"),
        pytest.param("true", [], True, id="environment_variable"),
        pytest.param(None, ["--gpu-decodes", "true"], True, id="flag"),
    ],
)
def test_predict_passes_gpu_decodes_to_engine(
    monkeypatch, tmp_path, engine, portrait_jpeg, variable, options, expected_gpu_decodes
):
    received_values = []

    def open_shared_engine(registry, cache_dir, device, max_pixels, gpu_decodes):
        received_values.append(gpu_decodes)
        return engine

    monkeypatch.setattr(factory, "open_engine", open_shared_engine)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "face.jpg").write_bytes(portrait_jpeg)
    result = CliRunner().invoke(app, ["predict", "face.jpg", *options], env={"GAZESERVE_GPU_DECODES": variable})
    assert result.exit_code == 0, result.output
    assert received_values == [expected_gpu_decodes]


def test_models_lists_same_models_as_service(run_command, server):
    expected = assert_success(server.http.get("/v1/models"))
    assert json.loads(run_command("models", "--json").stdout) == expected
    listed_ids = [line.split()[0] for line in run_command("models").stdout.splitlines()]
    assert listed_ids == [model["id"] for model in expected["models"]]


def test_models_pull_copies_from_directory_without_network(run_command, tmp_path):
    source_directory = run_command("models", "pull").stdout.strip()
    result = run_command("models", "pull", "--from", source_directory, "--cache-dir", "copy", PIP_NO_INDEX="1")
    assert result.returncode == 0
    assert list((tmp_path / "copy").rglob("*.tflite"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        pytest.param(["serve", "--port", "eighty"], "GAZESERVE_PORT (--port)", id="invalid_setting"),
        pytest.param(["serve", "--model", "absent"], "no model 'absent'", id="unknown_model"),
        pytest.param(["predict", "face.jpg", "--screen", '{"width_mm": 530}'], "go together", id="incomplete_screen"),
    ],
)
def test_usage_error_prints_message_without_traceback(run_command, arguments, expected_message):
    result = run_command(*arguments)
    assert result.returncode != 0
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr


def test_predict_keeps_earlier_results_and_explains_directory(run_command, tmp_path, portrait_jpeg):
    (tmp_path / "webcam.jpg").write_bytes(portrait_jpeg)
    (tmp_path / "webcam.gaze.jpg").write_bytes(b"earlier")
    (tmp_path / "videos").mkdir()
    image_output, directory_output = map(
        json.loads, run_command("predict", "--draw", "webcam.jpg", "videos").stdout.splitlines()
    )
    assert image_output["drawing"] == "webcam-2.gaze.jpg"
    assert (tmp_path / "webcam.gaze.jpg").read_bytes() == b"earlier"
    assert "got a directory" in directory_output["error"]
