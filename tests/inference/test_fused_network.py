"""Compares the fixed-point CPU kernels with float32 references: torch, and ONNX Runtime."""

import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
import torch

from gazeserve.files import get_default_cache_dir
from gazeserve.inference.cpu.fused.network import FusedNetwork
from gazeserve.inference.cpu.fused.split_network import SplitNetwork, find_trunk, open_gaze_network
from gazeserve.inference.cpu.onnx_session import OnnxSession
from gazeserve.models.exports import find_export
from gazeserve.models.face_models import ALL_FACE_MODELS, LANDMARK_MODEL, SHORT_RANGE_DETECTOR
from gazeserve.models.networks.loader import load_module
from gazeserve.pipeline.gaze_estimation import build_model_inputs
from gazeserve.pipeline.primary_faces import locate_primary_faces
from images import load_portrait
from processes import build_clean_environment

GENERIC_CPU_SCRIPT = """
import numpy as np
from gazeserve.files import get_default_cache_dir
from gazeserve.inference.cpu.fused.network import FusedNetwork
from gazeserve.inference.cpu.fused.simd import HAS_AVX2
from gazeserve.models.face_models import ALL_FACE_MODELS

assert not HAS_AVX2
for model in ALL_FACE_MODELS:
    outputs = FusedNetwork(model, get_default_cache_dir()).run(np.load(f"{model.name}.npy"))
    np.savez(model.name, *outputs)
"""


def generate_crops(model):
    """Return noisy portraits. Unlike a uniform background, noise exposes padding errors at every edge."""
    portrait = cv2.resize(np.asarray(load_portrait()), (model.size_px, model.height_px), interpolation=cv2.INTER_AREA)
    noise = np.random.default_rng(0).integers(-40, 40, (3, *portrait.shape))
    return (portrait + noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("model", ALL_FACE_MODELS, ids=lambda model: model.name)
def test_fused_network_matches_torch(model):
    crops = generate_crops(model)
    with torch.inference_mode():
        expected_outputs = load_module(model, get_default_cache_dir())(torch.tensor(crops))
    actual_outputs = FusedNetwork(model, get_default_cache_dir()).run(crops)
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        tolerance = 0.02 * float(expected.abs().max())
        np.testing.assert_allclose(actual.ravel(), expected.numpy().ravel(), atol=tolerance)


@pytest.mark.parametrize("stripe_intensity", [0, 255], ids=["black", "stripes"])
def test_short_range_detector_logits_do_not_overflow(stripe_intensity):
    crops = np.zeros((1, SHORT_RANGE_DETECTOR.size_px, SHORT_RANGE_DETECTOR.size_px, 3), np.uint8)
    crops[:, :, np.arange(SHORT_RANGE_DETECTOR.size_px) % 4 >= 2] = stripe_intensity
    _, logits = FusedNetwork(SHORT_RANGE_DETECTOR, get_default_cache_dir()).run(crops)
    assert logits.max() < 1  # An overflow gives the output limit.


def test_fused_landmarks_are_within_a_tenth_of_a_pixel():
    crops = generate_crops(LANDMARK_MODEL)
    with torch.inference_mode():
        expected, _ = load_module(LANDMARK_MODEL, get_default_cache_dir())(torch.tensor(crops))
    actual, _ = FusedNetwork(LANDMARK_MODEL, get_default_cache_dir()).run(crops)
    np.testing.assert_allclose(actual.ravel(), expected.numpy().ravel(), atol=0.1)


@pytest.mark.parametrize("model", ALL_FACE_MODELS, ids=lambda model: model.name)
def test_fused_network_is_batch_invariant(model):
    network = FusedNetwork(model, get_default_cache_dir())
    crops = generate_crops(model)
    for batch_output, single_output in zip(network.run(crops), network.run(crops[2:]), strict=True):
        assert np.array_equal(batch_output[2:], single_output)


def test_fused_network_gives_identical_outputs_without_avx2(tmp_path):
    for model in ALL_FACE_MODELS:
        np.save(tmp_path / model.name, generate_crops(model))
    environment = build_clean_environment(NUMBA_CPU_NAME="generic")
    subprocess.run([sys.executable, "-c", GENERIC_CPU_SCRIPT], cwd=tmp_path, env=environment, check=True)
    for model in ALL_FACE_MODELS:
        expected_outputs = FusedNetwork(model, get_default_cache_dir()).run(generate_crops(model))
        with np.load(tmp_path / f"{model.name}.npz") as outputs:
            for actual, expected in zip(outputs.values(), expected_outputs, strict=True):
                assert np.array_equal(actual, expected)


def test_fused_network_rejects_wrong_crop_size():
    with pytest.raises(ValueError, match="192, 192, 3"):
        FusedNetwork(LANDMARK_MODEL, get_default_cache_dir()).run(np.zeros((1, 64, 64, 3), np.uint8))


@pytest.mark.parametrize("model_id", ["binocular@1", "binocular@2"])
def test_split_network_matches_onnx_runtime(engine, store, portrait_jpeg, model_id):
    entry = store.resolve_model(model_id)
    [face] = locate_primary_faces(engine, [engine.load(portrait_jpeg)])
    inputs = build_model_inputs(engine, entry.manifest.inputs, [(face.image, face.pose)] * 2)
    inputs[0][1] //= 8  # a dark eye with a glint, which gives the largest normalized input
    inputs[0][1, 20:23, 30:33] = 255
    path = find_export(entry, get_default_cache_dir())

    network = open_gaze_network(path, entry.manifest.inputs, get_default_cache_dir())

    assert isinstance(network, SplitNetwork)
    for actual, expected in zip(network.run(*inputs), OnnxSession(path).run(*inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.05)


@pytest.mark.parametrize(("attribute_name", "value"), [("group", 2), ("dilations", [2, 2]), ("pads", [0, 0, 1, 1])])
def test_find_trunk_rejects_unsupported_convolution(store, attribute_name, value):
    graph = onnx.load(find_export(store.resolve_model("binocular"), get_default_cache_dir())).graph
    *_, convolution = (node for node in graph.node if node.op_type == "Conv")
    [attribute] = [attribute for attribute in convolution.attribute if attribute.name == attribute_name]
    attribute.CopyFrom(onnx.helper.make_attribute(attribute_name, value))
    assert find_trunk(graph) is None
