"""Batching in the torch engine: operator counts, thread safety, out-of-memory recovery and device failure."""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gazeserve.errors import ServiceUnavailable
from gazeserve.files import get_default_cache_dir
from gazeserve.inference.cpu.onnx_session import OnnxSession
from gazeserve.inference.cuda import device as device_module
from gazeserve.inference.cuda.engine import TorchEngine
from gazeserve.inference.cuda.packed_pyramids import PackedPyramids
from gazeserve.inference.engine import DeviceOutOfMemory
from gazeserve.inference.factory import open_engine
from gazeserve.models.exports import find_export
from gazeserve.models.face_models import SERVED_FACE_MODELS
from gazeserve.pipeline.enhancement import enhance_image
from gazeserve.pipeline.pipeline import Pipeline
from gazeserve.pipeline.types import Frame
from gazeserve.serving import device_selection
from gazeserve.settings import Settings
from gazeserve.tracking.association import get_normalized_rois
from images import encode_test_image, load_portrait, render_gaze_jpeg

REPOSITORY_ROOT = Path(__file__).parents[3]

# A fatal CUDA error makes the device unusable for the whole process, so this runs in a subprocess.
CUDA_ERROR_SCRIPT = """
import contextlib, torch
from gazeserve.errors import ServiceUnavailable
from gazeserve.inference.cuda.device import Device

device = Device("cuda")
with contextlib.suppress(ServiceUnavailable), device.lock():
    torch.empty(2**42, device="cuda")
assert device.max_batch_size < device.full_batch_size and not device.has_failed
with contextlib.suppress(ServiceUnavailable), device.lock():
    device.start_download([torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]])()
print("has_failed:", device.has_failed, flush=True)
"""

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


class OperatorCounter(TorchDispatchMode):
    """Counts the calls of each torch operator."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[str(operator)] += 1
        return operator(*args, **(kwargs or {}))


class FatalErrorInjector(TorchDispatchMode):
    """Fails every torch operator, as CUDA does after a fatal error."""

    def __torch_dispatch__(self, *_, **__):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


@pytest.fixture
def frames(model):
    return [Frame(render_gaze_jpeg(x, 0.1), model) for x in (0.1, 0.5, 0.9)]


@pytest.fixture
def device(torch_engine, monkeypatch):
    """The engine's device. Its error state is restored after the test."""
    for name in ("has_failed", "_reduced_at_s"):
        monkeypatch.setattr(torch_engine.device, name, getattr(torch_engine.device, name))
    return torch_engine.device


def get_yaws_deg(results):
    return [result.faces[0].gaze.yaw_deg for result in results]


def inject_out_of_memory(monkeypatch, max_crop_count):
    read_pixels = PackedPyramids.read_pixels

    def read_pixels_with_limit(pyramids, addresses):
        if len(addresses) > max_crop_count:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return read_pixels(pyramids, addresses)

    monkeypatch.setattr(PackedPyramids, "read_pixels", read_pixels_with_limit)


@pytest.fixture
def count_calls(device, monkeypatch):
    """A function that calls its argument, and returns its result and the counts of operators and of `synchronize`."""
    synchronize = device.synchronize

    def call_and_count(function):
        counter = OperatorCounter()

        def count_and_synchronize(*arguments):
            counter.counts["synchronize"] += 1
            synchronize(*arguments)

        monkeypatch.setattr(device, "synchronize", count_and_synchronize)
        with counter:
            return function(), counter.counts

    return call_and_count


def test_operator_and_synchronization_counts_do_not_grow_with_batch_size(torch_pipeline, count_calls, model):
    def count_batch(repeat_count):
        frames = []
        for index in range(repeat_count):
            pixels = load_portrait()[: 480 - 8 * index]  # like the crops of several streams, they differ in size
            frames += [Frame(pixels, model), Frame(pixels // 8, model, enhance="on"), Frame(pixels * 0, model)]
        results, counts = count_calls(lambda: torch_pipeline.run(frames))
        assert [result.enhanced for result in results[-3:]] == [False, True, False]
        assert [bool(result.faces) for result in results[-3:]] == [True, True, False]
        return counts

    assert count_batch(4) <= count_batch(1)


def test_batch_waits_once_per_network_pass(torch_pipeline, count_calls, frames):
    results, counts = count_calls(lambda: torch_pipeline.run([replace(frames[0], for_calibration=True)]))
    assert counts["synchronize"] == 4  # the detector, two landmark passes and the gaze model
    rois = {"tracked_rois": (results[0].faces[0].roi,), "eye_patch_rois": tuple(get_normalized_rois(results[0]))}
    _, counts = count_calls(lambda: torch_pipeline.run([replace(frames[0], **rois)] * 2))
    assert counts["synchronize"] == 2


def test_graphs_hold_crops_metering_and_networks_without_host_values(store, model, frames, monkeypatch):
    """A CUDA graph can neither copy a constant from the host, nor return a value or a shape to it."""
    host_operators = ("lift_fresh", "_local_scalar_dense", "item", "nonzero", "masked_select", "index.Tensor")
    captured_counter = OperatorCounter()

    def count_captured_operators(_, forward, capture_graph):
        def run_forward():
            with captured_counter:
                return forward()

        assert capture_graph
        return run_forward

    monkeypatch.setattr(device_module.Device, "warm_up", count_captured_operators)
    engine = TorchEngine([*SERVED_FACE_MODELS, store.resolve_model(model)], get_default_cache_dir(), "cpu")
    with OperatorCounter() as total_counter:
        Pipeline(engine, store).run(frames[:1])
    assert [name for name in captured_counter.counts if name.removeprefix("aten.").startswith(host_operators)] == []
    for name in ("aten.conv2d.default", "aten.lerp.Tensor", "aten.sort.default", "aten.addcmul.default"):
        assert captured_counter.counts[name] == total_counter.counts[name] > 0


def test_no_graph_is_captured_after_warm_up(torch_pipeline, torch_engine, store, frames, monkeypatch):
    """A capture synchronizes the device, and blocks every other request."""
    monkeypatch.setattr(device_module.Device, "warm_up", lambda *_: pytest.fail("a new crop format was warmed up"))
    assert torch_pipeline.run(frames[:1])[0].status == "ok"
    assert enhance_image(torch_engine, store, load_portrait() // 8, "gamma").mean() > load_portrait().mean() / 8


def test_frame_result_is_independent_of_batch_and_threads(torch_pipeline, frames):
    batch_yaws_deg = get_yaws_deg(torch_pipeline.run(frames))
    with ThreadPoolExecutor(3) as executor:
        single_yaws_deg = get_yaws_deg(executor.map(lambda frame: torch_pipeline.run([frame])[0], frames * 2))
    assert single_yaws_deg[:3] == single_yaws_deg[3:] == pytest.approx(batch_yaws_deg, abs=0.3)
    assert np.diff(batch_yaws_deg).min() > 5


def test_run_splits_input_larger_than_max_batch_size(torch_engine, store, model):
    rng = np.random.default_rng(0)
    row_count = torch_engine.max_batch_size + 3
    inputs = [
        rng.integers(0, 256, (row_count, *spec.shape), np.uint8)
        if spec.kind.endswith("_eye")
        else rng.random((row_count, *spec.shape), np.float32)
        for spec in store.resolve_model(model).manifest.inputs
    ]
    float32_session = OnnxSession(find_export(store.resolve_model(model), get_default_cache_dir()))
    np.testing.assert_allclose(torch_engine.run(model, *inputs)[0], float32_session.run(*inputs)[0], atol=0.01)


def test_out_of_memory_reduces_batch_size_temporarily(torch_pipeline, device, frames, monkeypatch):
    expected_yaws_deg = get_yaws_deg(torch_pipeline.run(frames))
    inject_out_of_memory(monkeypatch, max_crop_count=2)
    assert get_yaws_deg(torch_pipeline.run(frames)) == pytest.approx(expected_yaws_deg, abs=0.3)
    assert device.max_batch_size < device.full_batch_size
    assert not device.has_failed
    monkeypatch.setattr(device_module, "REDUCED_BATCH_DURATION_S", 0)
    assert device.max_batch_size == device.full_batch_size


def test_out_of_memory_at_batch_size_one_rejects_frame(torch_pipeline, device, frames, monkeypatch):
    inject_out_of_memory(monkeypatch, max_crop_count=0)
    assert [type(result) for result in torch_pipeline.run(frames)] == [DeviceOutOfMemory] * 3


def test_invalid_input_does_not_mark_device_failed(torch_engine, device, model):
    with pytest.raises(RuntimeError):
        torch_engine.run(model, *[np.zeros((1, 7), np.float32)] * 4)
    assert not torch_engine.has_failed


def test_fatal_error_marks_device_failed(torch_pipeline, torch_engine, device, frames):
    with FatalErrorInjector(), pytest.raises(ServiceUnavailable, match="GPU has failed"):
        torch_pipeline.run(frames)
    assert torch_engine.has_failed


@pytest.mark.gpu
@requires_cuda
def test_device_distinguishes_real_out_of_memory_from_fatal_error():
    result = subprocess.run([sys.executable, "-c", CUDA_ERROR_SCRIPT], capture_output=True, text=True, check=False)
    assert "has_failed: True" in result.stdout, result.stderr


@pytest.mark.gpu
@requires_cuda
def test_open_engine_selects_cuda_by_default(store):
    assert open_engine(store, get_default_cache_dir()).name == "cuda"


@pytest.mark.gpu
@requires_cuda
def test_gpu_passes_startup_comparison_of_answers(store, monkeypatch):
    monkeypatch.setattr(device_selection, "select_cpu_batch_sizes", lambda *_: frozenset())
    assert device_selection.open_device_router(store, Settings(device="auto")).engine.name == "cuda"


def test_pipeline_benchmark_runs_without_web_framework(tmp_path):
    for name in ("fastapi", "starlette", "uvicorn"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    (tmp_path / "face.jpg").write_bytes(encode_test_image(load_portrait()))
    options = ["--no-tests", "--device=cpu", "--processes=1", "--batch=2", "--seconds=0", f"--frames={tmp_path}"]
    result = subprocess.run(
        [sys.executable, "-m", "loadtests.pipeline", *options],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "frames_per_s" in result.stdout
    assert "mean_deg" in result.stdout
