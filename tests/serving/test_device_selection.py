"""The comparison that decides which batches a GPU gets. A CPU engine with altered behavior is the mock GPU."""

from copy import copy

import pytest

from gazeserve.pipeline.types import Frame
from gazeserve.serving import device_selection
from gazeserve.serving.device_selection import BatchTiming, open_device_router, select_cpu_batch_sizes
from gazeserve.settings import Settings


@pytest.fixture
def gpu_engine(engine, monkeypatch):
    """The engine that `device="auto"` finds beside the CPU's. It records the size of each batch in `batch_sizes`."""
    gpu_engine = copy(engine)
    gpu_engine.name = "cuda"
    gpu_engine.max_batch_size = 4
    gpu_engine.batch_sizes = []
    gpu_engine.load_batch = lambda sources: gpu_engine.batch_sizes.append(len(sources)) or engine.load_batch(sources)

    def open_mock_engine(registry, settings, auto_selects_gpu=False):
        return gpu_engine if auto_selects_gpu else engine

    monkeypatch.setattr(device_selection, "open_configured_engine", open_mock_engine)
    monkeypatch.setattr(device_selection, "should_use_cuda", lambda device: True)
    monkeypatch.setattr(device_selection, "TIMING_REPEAT_COUNT", 1)
    monkeypatch.setattr(device_selection, "select_cpu_batch_sizes", lambda *_: frozenset({1}))
    return gpu_engine


@pytest.mark.parametrize(
    ("core_count", "expected_sizes"),
    [
        pytest.param(1, {1, 2}, id="latency_decides"),
        pytest.param(8, {1, 2, 3, 4, 5}, id="throughput_decides"),
        pytest.param(64, set(range(1, 9)), id="cores_always_faster"),
    ],
)
def test_select_cpu_batch_sizes(core_count, expected_sizes):
    timings = {1: BatchTiming(4, 3), 2: BatchTiming(4.5, 3.5), 4: BatchTiming(5, 3.8), 8: BatchTiming(7, 5.6)}
    assert select_cpu_batch_sizes(timings, 2, core_count) == expected_sizes


def test_router_gives_gpu_only_the_batches_that_it_runs_faster(gpu_engine, store, model, portrait_jpeg):
    router = open_device_router(store, Settings(device="auto"))
    assert router.engine is gpu_engine
    gpu_engine.batch_sizes.clear()
    for batch_size in (1, 3):
        results = router.run_batch([Frame(portrait_jpeg, model)] * batch_size)
        assert [result.status for result in results] == ["ok"] * batch_size
    assert gpu_engine.batch_sizes == [3]


@pytest.mark.parametrize("fault", ["slower", "shifted_gaze", "reversed_rows", "error"])
def test_router_leaves_slow_or_faulty_gpu_unused(engine, gpu_engine, store, model, monkeypatch, fault):
    def run_with_fault(network, *inputs):
        outputs = engine.run(network, *inputs)
        if fault == "error":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        if fault == "shifted_gaze" and network == model:
            outputs[0] = outputs[0] + 0.5
        return [output[::-1] for output in outputs] if fault == "reversed_rows" else outputs

    gpu_engine.run = run_with_fault
    if fault == "slower":
        monkeypatch.setattr(device_selection, "select_cpu_batch_sizes", lambda *_: frozenset({1, 2, 3, 4}))
    assert open_device_router(store, Settings(device="auto")).engine is engine
